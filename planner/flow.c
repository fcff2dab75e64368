#include "planner/flow.h"

const char *const sbp_recompute_names[] = {"none", "selective", "full", NULL};

static bool differentiable(const sbp_op *op, int operand)
{
    const sbp_op_def *def = op->def;
    int inputs = op->rule->inputs;
    return operand < inputs ? !sbp_has(def->index_inputs | def->constant_inputs, operand)
                            : !sbp_has(def->constant_outputs, operand - inputs);
}

/* Which tensors depend on a parameter that is not frozen. */
static bool *find_variable(sbp_arena *arena, const sbp_graph *graph)
{
    bool *variable = SBP_NEW(arena, bool, graph->tensors.count);
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        variable[t] =
            tensor->kind == SBP_TENSOR_PARAMETER && !tensor->is_state && !tensor->is_frozen;
        if (tensor->kind != SBP_TENSOR_ACTIVATION || sbp_dtype_is_integer(tensor->dtype))
            continue;
        const sbp_op *op = &graph->ops.at[tensor->op];
        for (int i = 0; i < op->rule->inputs && differentiable(op, tensor->operand); i++)
            variable[t] |= differentiable(op, i) && variable[op->tensor[i]];
    }
    return variable;
}

static sbp_op_flow trace_op(const sbp_op *op, const bool *variable, sbp_tensor_flow *tensors)
{
    const sbp_rule *rule = op->rule;
    sbp_op_flow flow = {0};
    bool reached = false;
    for (int o = rule->inputs; o < rule->operands; o++)
        reached |= tensors[op->tensor[o]].has_gradient;
    for (int i = 0; i < rule->inputs; i++) {
        sbp_tensor_flow *input = &tensors[op->tensor[i]];
        input->uses += i > 0 || !op->def->updates;
        if (!reached || !differentiable(op, i) || !variable[op->tensor[i]])
            continue;
        input->has_gradient = true;
        input->gradient_uses++;
        flow.wanted |= 1U << i;
        /* Even along a dimension of one element, an input may be whole where the output is split.
         */
        if (!op->def->passes_gradient ||
            !(op->def->is_view || sbp_shape_equal(&rule->shape[i], &rule->shape[rule->inputs])))
            flow.computed |= 1U << i;
        input->shares_gradient = input->gradient_uses == 1 && !sbp_has(flow.computed, i);
    }
    unsigned saved_inputs =
        sbp_op_saved_inputs(op->def, flow.computed) & ((1U << rule->inputs) - 1);
    if (flow.computed)
        flow.saved = saved_inputs | op->def->saved_outputs << rule->inputs;
    for (int o = 0; o < rule->operands; o++) {
        sbp_tensor_flow *operand = &tensors[op->tensor[o]];
        operand->saved_by_consumer |= o < rule->inputs && sbp_has(flow.saved, o);
        operand->saved_by_producer |= o >= rule->inputs && sbp_has(flow.saved, o);
        for (int f = 0; f < rule->factors && o >= rule->inputs; f++)
            operand->may_be_max |= rule->factor[f].kind == SBP_FACTOR_MAXED;
    }
    return flow;
}

/* Which tensors an op of another layer than their producer's reads. */
static bool *find_leaving(sbp_arena *arena, const sbp_graph *graph)
{
    bool *leaves = SBP_NEW(arena, bool, graph->tensors.count);
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        for (int i = 0; i < op->rule->inputs; i++) {
            const sbp_tensor *input = &graph->tensors.at[op->tensor[i]];
            leaves[op->tensor[i]] |=
                input->kind == SBP_TENSOR_ACTIVATION && graph->ops.at[input->op].layer != op->layer;
        }
    return leaves;
}

/* Whether it makes something for each pair of positions. */
static bool makes_scores(const sbp_graph *graph, const sbp_op *op)
{
    const sbp_tensor *output = &graph->tensors.at[op->tensor[op->rule->inputs]];
    int sequences = 0;
    for (int d = 0; d < output->shape.dims; d++)
        sequences += output->role[d] == SBP_ROLE_SEQUENCE;
    return sequences > 1;
}

/* What selective recomputation replays. A sum or a view would hold its inputs in place of its
 * output, and gain nothing. */
static bool *find_cheap(sbp_arena *arena, const sbp_graph *graph)
{
    bool *cheap = SBP_NEW(arena, bool, graph->ops.count);
    bool has_scores = false;
    for (int o = 0; o < graph->ops.count; o++)
        has_scores |= cheap[o] = makes_scores(graph, &graph->ops.at[o]);
    for (int o = 0; o < graph->ops.count && !has_scores; o++)
        cheap[o] =
            graph->ops.at[o].def->unit == SBP_UNIT_VECTOR && !graph->ops.at[o].def->passes_gradient;
    return cheap;
}

static void decide_replay(sbp_flow *flow, const sbp_op *op, int index, bool is_cheap,
                          const bool *leaves)
{
    sbp_recompute mode = op->layer >= 0 ? flow->recompute[op->layer] : SBP_RECOMPUTE_NONE;
    if (mode != SBP_RECOMPUTE_FULL && (mode != SBP_RECOMPUTE_SELECTIVE || !is_cheap))
        return;
    for (int o = op->rule->inputs; o < op->rule->operands; o++) {
        sbp_tensor_flow *output = &flow->tensor[op->tensor[o]];
        output->is_replayed =
            !leaves[op->tensor[o]] && (output->saved_by_consumer || output->saved_by_producer);
        flow->op[index].is_replayed |= output->is_replayed;
    }
    for (int o = 0; o < op->rule->operands && flow->op[index].is_replayed; o++)
        if (o < op->rule->inputs)
            flow->tensor[op->tensor[o]].saved_by_consumer = true;
        else
            flow->tensor[op->tensor[o]].saved_by_producer = false;
}

static void assign_chunks(const sbp_flow *flow, const sbp_graph *graph)
{
    for (int o = 0, chunk = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        chunk += chunk + 1 < sbp_pipeline_chunks(&flow->pipeline) &&
                 op->block == flow->pipeline.first_block[chunk + 1];
        flow->op[o].chunk = chunk;
        for (int i = 0; i < op->rule->operands; i++) {
            sbp_tensor_flow *tensor = &flow->tensor[op->tensor[i]];
            tensor->last_chunk = chunk;
            if (sbp_has(flow->op[o].wanted, i))
                tensor->last_gradient_chunk = chunk;
        }
    }
    for (int o = graph->ops.count - 1; o >= 0; o--)
        for (int i = 0; i < graph->ops.at[o].rule->operands; i++)
            flow->tensor[graph->ops.at[o].tensor[i]].first_chunk = flow->op[o].chunk;
}

sbp_flow sbp_flow_of(sbp_arena *arena, const sbp_graph *graph, const sbp_recompute *recompute,
                     sbp_pipeline pipeline)
{
    sbp_flow flow = {.tensor = SBP_NEW(arena, sbp_tensor_flow, graph->tensors.count),
                     .op = SBP_NEW(arena, sbp_op_flow, graph->ops.count),
                     .recompute =
                         recompute ? recompute : SBP_NEW(arena, sbp_recompute, graph->layers),
                     .pipeline = pipeline};
    const bool *cheap = find_cheap(arena, graph);
    const bool *leaves = find_leaving(arena, graph);
    const bool *variable = find_variable(arena, graph);
    if (graph->loss >= 0)
        flow.tensor[graph->loss].has_gradient = variable[graph->loss];
    for (int o = graph->ops.count - 1; o >= 0; o--) {
        flow.op[o] = trace_op(&graph->ops.at[o], variable, flow.tensor);
        decide_replay(&flow, &graph->ops.at[o], o, cheap[o], leaves);
    }
    assign_chunks(&flow, graph);
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        sbp_tensor_flow *f = &flow.tensor[t];
        bool produced = tensor->kind == SBP_TENSOR_ACTIVATION;
        f->is_trained = f->has_gradient && tensor->kind == SBP_TENSOR_PARAMETER;
        f->is_result =
            graph->loss < 0 && produced &&
            (tensor->is_output || (!graph->is_imported && f->uses == 0 &&
                                   tensor->operand == graph->ops.at[tensor->op].rule->inputs));
        f->crosses = produced && f->first_chunk < f->last_chunk;
        f->has_kept = produced &&
                      (f->crosses || f->saved_by_consumer || f->saved_by_producer || f->is_result);
        f->has_hub = f->uses > 1 && !(tensor->is_constant && tensor->shape.dims == 0);
    }
    return flow;
}
