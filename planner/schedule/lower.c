/* Lowers a chunk to instructions, phase by phase. */
#include "planner/schedule/units/units.h"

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
            sbp_lower_forward(l, o, sbp_autograd_keeps_output(l, o, &products));
        else
            for (int i = 0; i < op->rule->inputs; i++)
                l->recalled[o][i] = sbp_lower_fetch(l, o, i);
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
        sbp_lower_backward(l, o);
    sbp_unit_prefetch(l, unit, true);
    if (sbp_autograd_replays_layer(l, &ops[first]))
        replay_layer(l, first, stop);
    for (int o = module - 1; o >= first; o--)
        sbp_lower_backward(l, o);
}

static void unit_forward(sbp_lowering *l, int unit, int first, int stop)
{
    sbp_unit_prefetch(l, unit, false);
    for (int o = first; o < stop; o++)
        sbp_lower_forward(l, o, false);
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

/* Of the backward pass, or of the weights' turn. */
static void enter_block(sbp_lowering *l, int op)
{
    if (l->block != l->graph->ops.at[op].block)
        sbp_lower_block_end(l);
    l->block = l->graph->ops.at[op].block;
}

/* sbp's own. */
static void lower_ops(sbp_lowering *l, bool is_backward)
{
    for (int o = l->first_op[l->chunk]; o < l->first_op[l->chunk + 1] && !is_backward; o++) {
        l->block = l->graph->ops.at[o].block;
        if (o == l->first_tiled)
            sbp_tiles_forward(l);
        else if (!sbp_lower_is_tiled(l, o))
            sbp_lower_forward(l, o, false);
    }
    for (int o = l->first_op[l->chunk + 1] - 1; o >= l->first_op[l->chunk] && is_backward; o--) {
        enter_block(l, o);
        if (o == l->last_tiled)
            sbp_tiles_backward(l);
        else if (!sbp_lower_is_tiled(l, o))
            sbp_lower_backward(l, o);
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
    sbp_lower_phase(l, SBP_PHASE_SEND);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk, false))
            sbp_lower_send(l, *t, l->at[*t].kept, l->chunk + 1);
}

static void seed_loss(sbp_lowering *l, int loss)
{
    sbp_resident seed = l->at[loss].gradient =
        sbp_lower_value(l, loss, sbp_lower_dual(l, l->layouts->tensor[loss][SBP_AT_HUB]));
    sbp_lower_pass(l, SBP_DO_SEED, SBP_PASS_FILL, loss, (sbp_resident){SBP_NONE, seed.layout},
                   seed.buffer);
}

static void backward_pass(sbp_lowering *l)
{
    int loss = l->graph->loss;
    sbp_lower_phase(l, SBP_PHASE_AWAIT);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk, true))
            l->at[*t].returned =
                sbp_lower_receive(l, *t, sbp_lower_dual(l, l->at[*t].kept.layout), l->chunk + 1);
    sbp_lower_phase(l, SBP_PHASE_BACKWARD);
    if (loss >= 0 && l->flow->tensor[loss].first_chunk == l->chunk)
        seed_loss(l, loss);
    (l->runtime ? lower_units : lower_ops)(l, true);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk - 1, true))
            l->at[*t].gradient = sbp_lower_kept_gradient(l, *t);
    sbp_lower_phase(l, SBP_PHASE_RETURN);
    for (const int *t = l->crossing.at; t < SBP_END(l->crossing); t++)
        if (passes(l, *t, l->chunk - 1, true))
            sbp_lower_send(l, *t, l->at[*t].gradient, l->chunk - 1);
    sbp_lower_phase(l, SBP_PHASE_WEIGHTS);
    for (const sbp_deferred *d = l->deferred.at; d < SBP_END(l->deferred); d++) {
        enter_block(l, d->op);
        sbp_lower_deferred(l, d);
    }
    l->deferred.count = 0;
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
