/* Lowers one op, along the arrows of flow.h as layouts/problem.c charges them. */
#include <string.h>

#include "planner/schedule/lowering.h"

/* Takes a tensor that has just come into being to where it is kept. */
void sbp_lower_publish(sbp_lowering *l, int t, sbp_resident made)
{
    sbp_whereabouts *at = &l->at[t];
    at->kept = sbp_lower_move(l, t, made, l->layouts->tensor[t][SBP_AT_KEPT], SBP_FOR_FORWARD);
    l->out.buffers.at[at->kept.buffer].is_result |= l->flow->tensor[t].is_result;
    if (l->graph->tensors.at[t].is_output)
        *SBP_PUSH(l->arena, l->out.outputs) =
            (sbp_output_buffer){.tensor = t, .buffer = at->kept.buffer};
}

/* Gives a tensor's hub. Inputs and parameters come into being at their first use. */
static sbp_resident fetch(sbp_lowering *l, int t)
{
    sbp_whereabouts *at = &l->at[t];
    if (at->kept.buffer == SBP_NONE) {
        sbp_resident source = {.layout = l->layouts->tensor[t][SBP_AT_SOURCE]};
        if (l->graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER) {
            source.buffer = sbp_lower_own(l, t)->stored;
        } else {
            source = sbp_lower_value(l, t, source.layout);
            sbp_instruction load = sbp_lower_blank(SBP_DO_LOAD, SBP_NONE, t);
            load.layout = source.layout;
            load.buffer[SBP_SLOT_OUT] = source.buffer;
            sbp_lower_emit(l, &load);
        }
        sbp_lower_publish(l, t, source);
    }
    if (at->hub.buffer == SBP_NONE)
        at->hub =
            sbp_lower_move(l, t, at->kept, l->layouts->tensor[t][SBP_AT_HUB], SBP_FOR_FORWARD);
    return at->hub;
}

static unsigned gradients_of(const sbp_instruction *kernel, int inputs)
{
    unsigned computed = 0;
    for (int i = 0; i < inputs; i++)
        computed |= (unsigned)(kernel->buffer[SBP_SLOT_GRADIENTS + i] != SBP_NONE) << i;
    return computed;
}

static void find_shards(sbp_shape local[SBP_MAX_OPERANDS], const sbp_lowering *l, int index)
{
    const sbp_rule *rule = l->graph->ops.at[index].rule;
    for (int o = 0; o < rule->operands; o++)
        local[o] = sbp_largest_shard(&rule->shape[o], l->mesh, &l->layouts->op[index].layout[o]);
}

int64_t sbp_lower_kernel(sbp_lowering *l, sbp_instruction *kernel)
{
    const sbp_op *op = &l->graph->ops.at[kernel->op];
    sbp_shape local[SBP_MAX_OPERANDS];
    find_shards(local, l, kernel->op);
    if (l->stash)
        sbp_autograd_add_buffers(l, kernel);
    else if (op->def->scratch_floats)
        kernel->buffer[SBP_SLOT_SCRATCH] = sbp_lower_buffer(
            l, op->def->scratch_floats(local, op->attr), SBP_FP32, SBP_USE_WORKING);
    kernel->ns = kernel->action == SBP_DO_FORWARD
                     ? sbp_cost_forward(l->device, l->graph, op, local)
                     : sbp_cost_backward(l->device, l->graph, op, local,
                                         gradients_of(kernel, op->rule->inputs));
    kernel->ns += l->unfusing_ns;
    l->unfusing_ns = 0;
    sbp_lower_emit(l, kernel);
    if (op->def->ring_inputs)
        sbp_lower_end_rings(l);
    return kernel->ns;
}

/* `buffer` has the inputs', and gets the outputs'. */
static void run_forward(sbp_lowering *l, int index, int buffer[SBP_MAX_OPERANDS])
{
    const sbp_op *op = &l->graph->ops.at[index];
    sbp_instruction kernel = sbp_lower_blank(SBP_DO_FORWARD, index, SBP_NONE);
    for (int o = op->rule->inputs; o < op->rule->operands; o++)
        buffer[o] = op->def->is_view || op->def->updates
                        ? buffer[0]
                        : sbp_lower_value(l, op->tensor[o], l->layouts->op[index].layout[o]).buffer;
    memcpy(kernel.buffer, buffer, (size_t)op->rule->operands * sizeof *buffer);
    if (!op->def->is_view)
        sbp_lower_kernel(l, &kernel);
}

static bool is_in_unit(const sbp_lowering *l, int t)
{
    return l->runtime && l->graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER;
}

/* Autograd saves what an op has seen, so nothing is resharded for backward. */
static bool saves_as_seen(const sbp_lowering *l)
{
    return l->runtime && !l->runtime->gathers_inputs_again;
}

int sbp_lower_fetch(sbp_lowering *l, int index, int input)
{
    const sbp_op *op = &l->graph->ops.at[index];
    int t = op->tensor[input];
    if (is_in_unit(l, t))
        return sbp_units_weights(l, t);
    if (input == 0 && op->def->updates)
        return sbp_lower_own(l, t)->stored;
    return sbp_lower_input(l, index, input, fetch(l, t), SBP_FOR_FORWARD).buffer;
}

void sbp_lower_forward(sbp_lowering *l, int index, bool is_kept)
{
    const sbp_op *op = &l->graph->ops.at[index];
    const sbp_layout *layout = l->layouts->op[index].layout;
    int own[SBP_MAX_OPERANDS] = {0};
    int *buffer = saves_as_seen(l) ? l->recalled[index] : own;
    for (int i = 0; i < op->rule->inputs; i++)
        buffer[i] = sbp_lower_fetch(l, index, i);
    if (!is_kept)
        run_forward(l, index, buffer);
    for (int i = 0; i < op->rule->inputs; i++)
        if (sbp_may_ring(l->space->request, op, i)) /* it sees a piece at a time, in each pass */
            buffer[i] = SBP_NONE;
    for (int o = op->rule->inputs; o < op->rule->operands; o++) {
        int t = op->tensor[o];
        sbp_resident made = {buffer[o], layout[o]};
        if (t == l->graph->loss)
            sbp_lower_pass(l, SBP_DO_ADD_LOSS, SBP_PASS_ACCUMULATE, t, made, l->stage->totals);
        sbp_lower_publish(l, t, made);
    }
}

/* Either may be absent. */
static sbp_resident add_gradients(sbp_lowering *l, int t, sbp_resident a, sbp_resident b)
{
    if (a.buffer == SBP_NONE || b.buffer == SBP_NONE)
        return a.buffer == SBP_NONE ? b : a;
    sbp_resident sum = sbp_lower_value(l, t, a.layout);
    sbp_lower_pass(l, SBP_DO_SUM, SBP_PASS_SUM, t, a, sum.buffer)->buffer[SBP_SLOT_OTHER] =
        b.buffer;
    return sum;
}

/* Takes one consumer's gradient for tensor `t`. A parameter's last one sends the sum on. */
static void deliver(sbp_lowering *l, int t, sbp_resident gradient)
{
    const sbp_tensor_flow *flow = &l->flow->tensor[t];
    const sbp_layout *layout = l->layouts->tensor[t];
    sbp_whereabouts *at = &l->at[t];
    if (!is_in_unit(l, t) && (flow->has_hub || !flow->is_trained))
        gradient =
            sbp_lower_move(l, t, gradient, sbp_lower_dual(l, layout[SBP_AT_HUB]), SBP_FOR_GRADIENT);
    at->gradient = add_gradients(l, t, gradient, at->gradient);
    if (--at->gradients_due > 0 || !flow->is_trained)
        return;
    if (l->runtime)
        sbp_units_gradient(l, t, at->gradient.buffer);
    else
        sbp_lower_gradient(l, t, at->gradient);
}

static bool waits_for_weights_turn(const sbp_lowering *l, int t)
{
    return l->out.pipeline.splits_backward && l->graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER;
}

/* A parameter's gradient may set reshards going, and those must end in the turn that began them. */
void sbp_lower_deliver(sbp_lowering *l, int index, int input, sbp_resident gradient)
{
    int t = l->graph->ops.at[index].tensor[input];
    if (waits_for_weights_turn(l, t))
        *SBP_PUSH(l->scratch, l->deferred) =
            (sbp_deferred){.op = index, .input = input, .gradient = gradient};
    else
        deliver(l, t, gradient);
}

/* The gradient from this chunk's consumers and from all later ones, in the dual of kept. */
sbp_resident sbp_lower_kept_gradient(sbp_lowering *l, int t)
{
    sbp_resident own = l->at[t].gradient;
    if (own.buffer != SBP_NONE)
        own = sbp_lower_move(l, t, own, sbp_lower_dual(l, l->layouts->tensor[t][SBP_AT_KEPT]),
                             SBP_FOR_GRADIENT);
    return add_gradients(l, t, own, l->at[t].returned);
}

/* The gradient of an op's output, in the dual of the layout in which it was produced. */
int sbp_lower_collect(sbp_lowering *l, int t)
{
    sbp_layout produced = sbp_lower_dual(l, l->layouts->tensor[t][SBP_AT_SOURCE]);
    return sbp_lower_move(l, t, sbp_lower_kept_gradient(l, t), produced, SBP_FOR_GRADIENT).buffer;
}

/* Runs an op again, the first time that backward asks for one of its outputs. */
static void replay(sbp_lowering *l, int index)
{
    const sbp_op *op = &l->graph->ops.at[index];
    int *buffer = l->recalled[index];
    if (buffer[op->rule->inputs] != SBP_NONE)
        return;
    for (int i = 0; i < op->rule->inputs; i++)
        sbp_lower_recall(l, index, i);
    run_forward(l, index, buffer);
    for (int o = op->rule->inputs; o < op->rule->operands; o++) {
        int t = op->tensor[o];
        if (l->flow->tensor[t].is_replayed && l->flow->tensor[t].has_kept)
            l->at[t].kept =
                sbp_lower_move(l, t, (sbp_resident){buffer[o], l->layouts->op[index].layout[o]},
                               l->at[t].kept.layout, SBP_FOR_BACKWARD);
    }
}

/* An op's operand, brought back from its kept copy or computed again. */
int sbp_lower_recall(sbp_lowering *l, int index, int operand)
{
    const sbp_op *op = &l->graph->ops.at[index];
    int t = op->tensor[operand];
    bool is_input = operand < op->rule->inputs;
    sbp_whereabouts *at = &l->at[t];
    int *buffer = &l->recalled[index][operand];
    if (is_in_unit(l, t))
        return *buffer = sbp_units_weights(l, t);
    if (saves_as_seen(l) && !sbp_may_ring(l->space->request, op, operand))
        return *buffer;
    if (is_input ? l->flow->tensor[t].is_replayed : l->flow->op[index].is_replayed)
        replay(l, l->graph->tensors.at[t].op);
    if (is_input && at->hub_again.buffer == SBP_NONE)
        at->hub_again = sbp_lower_move(l, t, at->kept, at->hub.layout, SBP_FOR_BACKWARD);
    if (*buffer == SBP_NONE && is_input)
        *buffer = sbp_lower_input(l, index, operand, at->hub_again, SBP_FOR_BACKWARD).buffer;
    if (*buffer == SBP_NONE)
        *buffer =
            sbp_lower_move(l, t, at->kept, l->layouts->op[index].layout[operand], SBP_FOR_BACKWARD)
                .buffer;
    return *buffer;
}

/* The inputs whose gradients are products that can wait. The solver has charged one kernel. */
static unsigned split_off(sbp_lowering *l, int index)
{
    const sbp_op *op = &l->graph->ops.at[index];
    unsigned computed = l->flow->op[index].computed;
    unsigned later = 0;
    if (!l->out.pipeline.splits_backward || op->def->unit != SBP_UNIT_MATMUL ||
        op->rule->operands > op->rule->inputs + 1 || op->def->saved_outputs)
        return 0;
    sbp_shape local[SBP_MAX_OPERANDS];
    find_shards(local, l, index);
    int64_t ns = sbp_cost_backward(l->device, l->graph, op, local, computed);
    for (int i = 0; i < op->rule->inputs; i++)
        if (sbp_has(computed, i) && waits_for_weights_turn(l, op->tensor[i])) {
            later |= 1U << i;
            ns -= sbp_cost_backward(l->device, l->graph, op, local, 1U << i);
        }
    ns -= sbp_cost_backward(l->device, l->graph, op, local, computed & ~later);
    l->out.overcharged_ns += ns * l->space->request->accumulation;
    return later;
}

static unsigned saved_for(const sbp_op *op, unsigned computed)
{
    return computed ? sbp_op_saved_inputs(op->def, computed) & ((1U << op->rule->inputs) - 1) : 0;
}

void sbp_lower_backward(sbp_lowering *l, int index)
{
    const sbp_op *op = &l->graph->ops.at[index];
    const sbp_op_flow *flow = &l->flow->op[index];
    const sbp_layout *layout = l->layouts->op[index].layout;
    int inputs = op->rule->inputs;
    sbp_instruction kernel = sbp_lower_blank(SBP_DO_BACKWARD, index, SBP_NONE);
    int *gradient = &kernel.buffer[SBP_SLOT_GRADIENTS];
    sbp_resident arrived[SBP_MAX_OPERANDS] = {0};
    if (!flow->wanted)
        return;
    unsigned later = split_off(l, index);
    unsigned computed = flow->computed & ~later;
    unsigned saved = later ? saved_for(op, computed) : flow->saved;
    for (int o = op->rule->operands - 1; o >= 0; o--) {
        int t = op->tensor[o];
        if (o >= inputs && l->flow->tensor[t].has_gradient)
            gradient[o] = sbp_lower_collect(l, t);
        if (sbp_has(saved, o))
            kernel.buffer[o] = sbp_lower_recall(l, index, o);
        if (sbp_has(computed, o))
            gradient[o] = sbp_lower_input_gradient(l, index, o, &arrived[o]);
    }
    if (computed)
        sbp_lower_kernel(l, &kernel);
    int in_parts = sbp_autograd_weight_in_parts(l, index);
    for (int i = 0; i < inputs; i++)
        if (op->tensor[i] == in_parts) {
            l->at[op->tensor[i]].gradients_due -= sbp_has(flow->wanted, i);
            sbp_units_end_parts(l, op->tensor[i], arrived[i].buffer);
        } else if (sbp_has(later, i)) {
            *SBP_PUSH(l->scratch, l->deferred) =
                (sbp_deferred){.op = index,
                               .input = i,
                               .gradient.buffer = SBP_NONE,
                               .output_gradient = gradient[inputs]};
        } else if (sbp_has(flow->wanted, i)) {
            const sbp_resident passed = {gradient[inputs], sbp_lower_dual(l, layout[i])};
            sbp_lower_deliver(l, index, i, sbp_has(computed, i) ? arrived[i] : passed);
        }
}

void sbp_lower_deferred(sbp_lowering *l, const sbp_deferred *deferred)
{
    const sbp_op *op = &l->graph->ops.at[deferred->op];
    sbp_resident gradient = deferred->gradient;
    if (gradient.buffer == SBP_NONE) {
        sbp_instruction kernel = sbp_lower_blank(SBP_DO_BACKWARD, deferred->op, SBP_NONE);
        for (int i = 0; i < op->rule->inputs; i++)
            if (sbp_has(saved_for(op, 1U << deferred->input), i))
                kernel.buffer[i] = sbp_lower_recall(l, deferred->op, i);
        kernel.buffer[SBP_SLOT_GRADIENTS + op->rule->inputs] = deferred->output_gradient;
        kernel.buffer[SBP_SLOT_GRADIENTS + deferred->input] =
            sbp_lower_input_gradient(l, deferred->op, deferred->input, &gradient);
        sbp_lower_kernel(l, &kernel);
    }
    deliver(l, op->tensor[deferred->input], gradient);
}
