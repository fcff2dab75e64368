/* Lowers a chunk to instructions, along the arrows of flow.h as layouts/problem.c charges them. */
#include <string.h>

#include "planner/schedule/units/units.h"

static sbp_layout dual(const sbp_lowering *l, sbp_layout layout)
{
    return sbp_layout_dual(&layout, l->mesh);
}

/* Takes a tensor that has just come into being to where it is kept. */
static void publish(sbp_lowering *l, int t, sbp_resident made)
{
    sbp_whereabouts *at = &l->at[t];
    at->kept = sbp_lower_move(l, t, made, l->layouts->tensor[t][SBP_AT_KEPT], SBP_FOR_FORWARD);
    l->out.buffers.at[at->kept.buffer].is_result |= l->flow->tensor[t].is_result;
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
        publish(l, t, source);
    }
    if (at->hub.buffer == SBP_NONE)
        at->hub =
            sbp_lower_move(l, t, at->kept, l->layouts->tensor[t][SBP_AT_HUB], SBP_FOR_FORWARD);
    return at->hub;
}

static void emit_kernel(sbp_lowering *l, sbp_instruction *kernel)
{
    const sbp_op *op = &l->graph->ops.at[kernel->op];
    sbp_shape local[SBP_MAX_OPERANDS];
    for (int o = 0; o < op->rule->operands; o++)
        local[o] =
            sbp_largest_shard(&op->rule->shape[o], l->mesh, &l->layouts->op[kernel->op].layout[o]);
    if (l->runtime)
        sbp_autograd_add_buffers(l, kernel);
    else if (op->def->scratch_floats)
        kernel->buffer[SBP_SLOT_SCRATCH] = sbp_lower_buffer(
            l, op->def->scratch_floats(local, op->attr), SBP_FP32, SBP_USE_WORKING);
    kernel->ns =
        kernel->action == SBP_DO_FORWARD
            ? sbp_cost_forward(l->device, l->graph, op, local)
            : sbp_cost_backward(l->device, l->graph, op, local, l->flow->op[kernel->op].computed);
    kernel->ns += l->unfusing_ns;
    l->unfusing_ns = 0;
    sbp_lower_emit(l, kernel);
    if (op->def->ring_inputs)
        sbp_lower_end_rings(l);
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
        emit_kernel(l, &kernel);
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

static void fetch_inputs(sbp_lowering *l, int index, int buffer[SBP_MAX_OPERANDS])
{
    const sbp_op *op = &l->graph->ops.at[index];
    for (int i = 0; i < op->rule->inputs; i++) {
        int t = op->tensor[i];
        if (is_in_unit(l, t))
            buffer[i] = sbp_units_weights(l, t);
        else if (i == 0 && op->def->updates)
            buffer[i] = sbp_lower_own(l, t)->stored;
        else
            buffer[i] = sbp_lower_input(l, index, i, fetch(l, t), SBP_FOR_FORWARD).buffer;
    }
}

/* In a replay, it `is_kept` if its first outputs still exist. */
static void lower_forward(sbp_lowering *l, int index, bool is_kept)
{
    const sbp_op *op = &l->graph->ops.at[index];
    const sbp_layout *layout = l->layouts->op[index].layout;
    int own[SBP_MAX_OPERANDS] = {0};
    int *buffer = saves_as_seen(l) ? l->recalled[index] : own;
    fetch_inputs(l, index, buffer);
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
        publish(l, t, made);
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
        gradient = sbp_lower_move(l, t, gradient, dual(l, layout[SBP_AT_HUB]), SBP_FOR_GRADIENT);
    at->gradient = add_gradients(l, t, gradient, at->gradient);
    if (--at->gradients_due > 0 || !flow->is_trained)
        return;
    if (l->runtime)
        sbp_units_gradient(l, t, at->gradient.buffer);
    else
        sbp_lower_gradient(l, t, at->gradient);
}

/* The gradient from this chunk's consumers and from all later ones, in the dual of kept. */
static sbp_resident kept_gradient(sbp_lowering *l, int t)
{
    sbp_resident own = l->at[t].gradient;
    if (own.buffer != SBP_NONE)
        own = sbp_lower_move(l, t, own, dual(l, l->layouts->tensor[t][SBP_AT_KEPT]),
                             SBP_FOR_GRADIENT);
    return add_gradients(l, t, own, l->at[t].returned);
}

/* The gradient of an op's output, in the dual of the layout in which it was produced. */
static int collect(sbp_lowering *l, int t)
{
    sbp_layout produced = dual(l, l->layouts->tensor[t][SBP_AT_SOURCE]);
    return sbp_lower_move(l, t, kept_gradient(l, t), produced, SBP_FOR_GRADIENT).buffer;
}

static int recall(sbp_lowering *l, int index, int operand);

/* Runs an op again, the first time that backward asks for one of its outputs. */
static void replay(sbp_lowering *l, int index)
{
    const sbp_op *op = &l->graph->ops.at[index];
    int *buffer = l->recalled[index];
    if (buffer[op->rule->inputs] != SBP_NONE)
        return;
    for (int i = 0; i < op->rule->inputs; i++)
        recall(l, index, i);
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
static int recall(sbp_lowering *l, int index, int operand)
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

static void lower_backward(sbp_lowering *l, int index)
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
    for (int o = op->rule->operands - 1; o >= 0; o--) {
        int t = op->tensor[o];
        if (o >= inputs && l->flow->tensor[t].has_gradient)
            gradient[o] = collect(l, t);
        if (sbp_has(flow->saved, o))
            kernel.buffer[o] = recall(l, index, o);
        if (sbp_has(flow->computed, o))
            gradient[o] = sbp_lower_input_gradient(l, index, o, &arrived[o]);
    }
    if (flow->computed)
        emit_kernel(l, &kernel);
    int in_parts = sbp_autograd_weight_in_parts(l, index);
    for (int i = 0; i < inputs; i++)
        if (op->tensor[i] == in_parts) {
            l->at[op->tensor[i]].gradients_due -= sbp_has(flow->wanted, i);
            sbp_units_end_parts(l, op->tensor[i], arrived[i].buffer);
        } else if (sbp_has(flow->wanted, i))
            deliver(l, op->tensor[i],
                    sbp_has(flow->computed, i)
                        ? arrived[i]
                        : (sbp_resident){gradient[inputs], dual(l, layout[i])});
}

/* A framework runs a checkpointed layer again as its backward pass begins. It may stop at the last
 * op that saves anything. */
static void replay_layer(sbp_lowering *l, int first, int stop)
{
    int products = 0;
    while (!l->runtime->replays_to_the_end && stop > first &&
           !sbp_autograd_saves(l, stop - 1, false))
        stop--;
    for (int o = first; o < stop; o++) {
        const sbp_op *op = &l->graph->ops.at[o];
        for (int i = op->rule->inputs; i < op->rule->operands; i++)
            l->at[op->tensor[i]].hub.buffer = SBP_NONE;
        if (o + 1 < stop || l->runtime->replays_to_the_end || sbp_autograd_saves(l, o, true))
            lower_forward(l, o, sbp_autograd_keeps_output(l, o, &products));
        else
            fetch_inputs(l, o, l->recalled[o]);
    }
}

/* The next unit's weights are asked for as a module's backward pass begins. The loss is none. */
static void unit_backward(sbp_lowering *l, int unit, int first, int stop)
{
    const sbp_op *ops = l->graph->ops.at;
    int module = stop; /* the ops from here on come before that */
    for (int o = first; o < stop && ops[o].block == l->graph->layers; o++) {
        module = ops[o].def->unit == SBP_UNIT_MATMUL ? o : module;
        if (sbp_autograd_weight_in_parts(l, o) != SBP_NONE)
            sbp_units_begin_parts(l, o);
    }
    for (int o = stop - 1; o >= module; o--)
        lower_backward(l, o);
    sbp_unit_prefetch(l, unit, true);
    if (sbp_autograd_replays_layer(l, &ops[first]))
        replay_layer(l, first, stop);
    for (int o = module - 1; o >= first; o--)
        lower_backward(l, o);
}

static void unit_forward(sbp_lowering *l, int unit, int first, int stop)
{
    sbp_unit_prefetch(l, unit, false);
    for (int o = first; o < stop; o++)
        lower_forward(l, o, false);
}

/* A framework's pass over the chunk, a unit at a time. */
static void lower_units(sbp_lowering *l, bool is_backward)
{
    for (int i = 0; i < l->unit_count; i++) {
        int unit = is_backward ? l->unit_count - 1 - i : i;
        l->block = l->units[unit].block;
        sbp_unit_begin(l, unit, is_backward);
        (is_backward ? unit_backward : unit_forward)(l, unit, l->units[unit].first,
                                                     l->units[unit].stop);
        sbp_unit_end(l, unit, is_backward);
    }
}

/* sbp's own. */
static void lower_ops(sbp_lowering *l, bool is_backward)
{
    for (int o = l->first_op[l->chunk]; o < l->first_op[l->chunk + 1] && !is_backward; o++) {
        l->block = l->graph->ops.at[o].block;
        lower_forward(l, o, false);
    }
    for (int o = l->first_op[l->chunk + 1] - 1; o >= l->first_op[l->chunk] && is_backward; o--) {
        if (l->block != l->graph->ops.at[o].block)
            sbp_lower_block_end(l);
        l->block = l->graph->ops.at[o].block;
        lower_backward(l, o);
    }
}

/* Whether the tensor, or its gradient, passes between `chunk` and the next. */
static bool passes(const sbp_lowering *l, int t, int chunk, bool gradient)
{
    const sbp_tensor_flow *flow = &l->flow->tensor[t];
    return flow->first_chunk <= chunk &&
           chunk < (gradient ? flow->last_gradient_chunk : flow->last_chunk);
}

static void forward_pass(sbp_lowering *l)
{
    l->block = l->graph->ops.at[l->first_op[l->chunk]].block;
    sbp_lower_phase(l, SBP_PHASE_RECEIVE);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk - 1, false))
            l->at[*t].kept =
                sbp_lower_receive(l, *t, l->layouts->tensor[*t][SBP_AT_KEPT], l->chunk - 1);
    sbp_lower_phase(l, SBP_PHASE_FORWARD);
    (l->runtime ? lower_units : lower_ops)(l, false);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk, false))
            sbp_lower_send(l, *t, l->at[*t].kept, l->chunk + 1);
}

static void seed_loss(sbp_lowering *l, int loss)
{
    sbp_resident seed = l->at[loss].gradient =
        sbp_lower_value(l, loss, dual(l, l->layouts->tensor[loss][SBP_AT_HUB]));
    sbp_lower_pass(l, SBP_DO_SEED, SBP_PASS_FILL, loss, (sbp_resident){SBP_NONE, seed.layout},
                   seed.buffer);
}

static void backward_pass(sbp_lowering *l)
{
    int loss = l->graph->loss;
    sbp_lower_phase(l, SBP_PHASE_BACKWARD);
    if (loss >= 0 && l->flow->tensor[loss].first_chunk == l->chunk)
        seed_loss(l, loss);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk, true))
            l->at[*t].returned =
                sbp_lower_receive(l, *t, dual(l, l->at[*t].kept.layout), l->chunk + 1);
    (l->runtime ? lower_units : lower_ops)(l, true);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk - 1, true))
            l->at[*t].gradient = kept_gradient(l, *t);
    sbp_lower_phase(l, SBP_PHASE_RETURN);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk - 1, true))
            sbp_lower_send(l, *t, l->at[*t].gradient, l->chunk - 1);
    sbp_lower_phase(l, SBP_PHASE_DRAIN);
    (l->runtime ? sbp_units_drain : sbp_lower_drain)(l);
    sbp_lower_phase(l, SBP_PHASE_REDUCE);
}

void sbp_lower_chunk(sbp_lowering *l)
{
    const sbp_resident absent = {.buffer = SBP_NONE};
    const sbp_whereabouts nowhere = {
        .kept = absent, .hub = absent, .hub_again = absent, .gradient = absent, .returned = absent};
    const sbp_op *ops = l->graph->ops.at;
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        l->at[*t] = nowhere;
    for (int o = l->first_op[l->chunk]; o < l->first_op[l->chunk + 1]; o++)
        for (int i = 0; i < ops[o].rule->operands; i++)
            l->at[ops[o].tensor[i]] = nowhere;
    for (int o = l->first_op[l->chunk]; o < l->first_op[l->chunk + 1]; o++)
        for (int i = 0; i < ops[o].rule->inputs; i++)
            l->at[ops[o].tensor[i]].gradients_due += sbp_has(l->flow->op[o].wanted, i);
    if (l->runtime)
        sbp_units_of_chunk(l);
    forward_pass(l);
    backward_pass(l);
}
