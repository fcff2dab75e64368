#include "planner/flow.h"

static bool differentiable(const sbp_op *op, int operand)
{
    const sbp_op_def *def = op->def;
    int inputs = op->rule->inputs;
    return operand < inputs ? !sbp_has(def->index_inputs | def->constant_inputs, operand)
                            : !sbp_has(def->constant_outputs, operand - inputs);
}

/* Which tensors depend on a parameter. */
static bool *find_variable(sbp_arena *arena, const sbp_graph *graph)
{
    bool *variable = SBP_NEW(arena, bool, graph->tensors.count);
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        variable[t] = tensor->kind == SBP_TENSOR_PARAMETER;
        if (tensor->kind != SBP_TENSOR_ACTIVATION)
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
        input->uses++;
        if (!reached || !differentiable(op, i) || !variable[op->tensor[i]])
            continue;
        input->has_gradient = true;
        input->gradient_uses++;
        flow.wanted |= 1U << i;
        if (!op->def->passes_gradient ||
            sbp_shape_elements(&rule->shape[i]) != sbp_shape_elements(&rule->shape[rule->inputs]))
            flow.computed |= 1U << i;
    }
    if (flow.computed)
        flow.saved = (op->def->saved_inputs & ((1U << rule->inputs) - 1)) | op->def->saved_outputs
                                                                                << rule->inputs;
    for (int o = 0; o < rule->operands; o++) {
        sbp_tensor_flow *operand = &tensors[op->tensor[o]];
        *(o < rule->inputs ? &operand->saved_by_consumer : &operand->saved_by_producer) |=
            sbp_has(flow.saved, o);
        for (int f = 0; f < rule->factors && o >= rule->inputs; f++)
            operand->may_be_max |= rule->factor[f].kind == SBP_FACTOR_MAXED;
    }
    return flow;
}

sbp_flow sbp_flow_of(sbp_arena *arena, const sbp_graph *graph)
{
    sbp_flow flow = {SBP_NEW(arena, sbp_tensor_flow, graph->tensors.count),
                     SBP_NEW(arena, sbp_op_flow, graph->ops.count)};
    const bool *variable = find_variable(arena, graph);
    if (graph->loss >= 0)
        flow.tensor[graph->loss].has_gradient = variable[graph->loss];
    for (int o = graph->ops.count - 1; o >= 0; o--)
        flow.op[o] = trace_op(&graph->ops.at[o], variable, flow.tensor);
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        sbp_tensor_flow *f = &flow.tensor[t];
        bool produced = tensor->kind == SBP_TENSOR_ACTIVATION;
        f->is_trained = f->has_gradient && tensor->kind == SBP_TENSOR_PARAMETER;
        f->is_result = graph->loss < 0 && produced && f->uses == 0 &&
                       tensor->operand == graph->ops.at[tensor->op].rule->inputs;
        f->has_kept = produced && (f->saved_by_consumer || f->saved_by_producer || f->is_result);
        f->has_hub = f->uses > 1;
    }
    return flow;
}
