/* The parameters' first values, for training from scratch. */
#include "formats/file.h"
#include "models/model.h"

/* The terms that an op sums for each element of its output, among those of one input. */
static double fan_in(const sbp_op *op, int input)
{
    double terms = 1;
    for (const sbp_factor *f = op->rule->factor; f < op->rule->factor + op->rule->factors; f++)
        if (f->dim[input] >= 0 && f->dim[op->rule->inputs] < 0)
            terms *= (double)f->size;
    return terms;
}

static bool is_norm(const sbp_op *op)
{
    return strcmp(op->def->name, "rms_norm") == 0 || strcmp(op->def->name, "layer_norm") == 0;
}

/* PEFT draws lora_A uniformly, with this variance. GPT-2 shrinks what adds to the residuals. */
static double deviation(const sbp_model *model, const sbp_tensor *weight, const sbp_op *op,
                        int input)
{
    const sbp_model_facts *m = &model->facts;
    if (!model->family)
        return weight->shape.dims < 2     ? 0
               : op->def->gathered_inputs ? 1
                                          : 1 / sqrt(fan_in(op, input));
    if (sbp_model_adds(model, weight))
        return strstr(weight->name, ".lora_A.") ? 1 / sqrt(3 * fan_in(op, input)) : 0;
    if (model->family->architecture == &sbp_t5_architecture) /* its builder has said */
        return weight->initial_std;
    if (is_norm(op) || sbp_path_ends_with(weight->name, "bias"))
        return 0;
    return m->initializer_range /
           (sbp_path_ends_with(weight->name, ".c_proj.weight") ? sqrt(2 * (double)m->layers) : 1);
}

/* By the first op that reads each. A norm's attribute 1 is added to its gain. */
void sbp_model_set_initial(sbp_graph *graph, const sbp_model *model)
{
    bool has_gains = model->family && model->family->architecture == &sbp_t5_architecture;
    for (const sbp_op *op = SBP_END(graph->ops); op-- > graph->ops.at;)
        for (int i = 0; i < op->rule->inputs; i++) {
            sbp_tensor *weight = &graph->tensors.at[op->tensor[i]];
            if (weight->kind != SBP_TENSOR_PARAMETER)
                continue;
            weight->initial_std = deviation(model, weight, op, i);
            if (is_norm(op) && i == 1 && !has_gains)
                weight->initial_mean = 1 - op->attr[1];
        }
}
