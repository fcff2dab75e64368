/* A step's loss is the sum of its micro-batches' losses. This checks that a graph's sum is what it
 * would give on the whole batch at once. */
#include "runtime/executor/executor.h"

/* What a micro-batch's tensor is to the whole batch's. */
typedef enum { THE_SAME, SOME_ROWS, A_TERM, UNRELATED } share_kind;

/* An op on rows must be one that could be split along the batch. */
static share_kind of_rows(const sbp_graph *graph, const sbp_op *op, int output)
{
    for (int f = 0; f < op->rule->factors; f++) {
        const sbp_factor *factor = &op->rule->factor[f];
        if (sbp_graph_factor_role(graph, op, f) != SBP_ROLE_BATCH ||
            factor->kind == SBP_FACTOR_WHOLE)
            continue;
        if (factor->dim[output] >= 0)
            return sbp_batch_dim(&graph->tensors.at[op->tensor[output]]) >= 0 ? SOME_ROWS
                                                                              : UNRELATED;
        return factor->kind == SBP_FACTOR_SUMMED ? A_TERM : UNRELATED;
    }
    return UNRELATED;
}

static share_kind of_output(const sbp_graph *graph, const sbp_op *op, int output,
                            const share_kind *kinds)
{
    const sbp_rule *rule = op->rule;
    unsigned inputs[UNRELATED + 1] = {0};
    for (int i = 0; i < rule->inputs; i++)
        inputs[kinds[op->tensor[i]]] |= 1U << i;
    unsigned terms = inputs[A_TERM];
    unsigned linear = rule->linear & ((1U << rule->inputs) - 1);
    if (!terms)
        return inputs[SOME_ROWS] ? of_rows(graph, op, output) : THE_SAME;
    bool is_linear =
        rule->linear_jointly ? terms == linear : (terms & linear) && !(terms & (terms - 1));
    return is_linear && !inputs[SOME_ROWS] ? A_TERM : UNRELATED;
}

sbp_status sbp_accumulation_check(const sbp_graph *graph, sbp_arena *scratch, sbp_error *err)
{
    const char *advice = "make the loss a sum or a mean over the samples, or set "
                         "train.accumulation to 1";
    share_kind *kinds = SBP_NEW(scratch, share_kind, graph->tensors.count);
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        if (tensor->kind != SBP_TENSOR_ACTIVATION) {
            kinds[t] = tensor->kind == SBP_TENSOR_INPUT && sbp_batch_dim(tensor) >= 0 ? SOME_ROWS
                                                                                      : THE_SAME;
            continue;
        }
        const sbp_op *op = &graph->ops.at[tensor->op];
        kinds[t] = of_output(graph, op, tensor->operand, kinds);
        if (kinds[t] == UNRELATED)
            return SBP_BAD_INPUT(err, "%s: this %s would give another result in micro-batches; %s",
                                 op->name, op->def->name, advice);
    }
    if (kinds[graph->loss] != A_TERM)
        return SBP_BAD_INPUT(err,
                             "the loss depends on no input with SBP_ROLE_BATCH, so there are "
                             "no micro-batches; give that role, or set train.accumulation to 1");
    return SBP_OK;
}
