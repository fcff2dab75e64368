/* A unit's gradients leave as its backward pass ends, and must have arrived when the next one's
 * does. The step ends with their norm and the update. */
#include "planner/schedule/units/units.h"

/* Adds a parameter's gradient to its whole buffer. A product that does it reads and writes that
 * under its arithmetic, and about half of it shows. */
static void accumulate(sbp_lowering *l, int t, int buffer)
{
    const sbp_resident gradient = {buffer, *sbp_layout_in_use(l, t)};
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    bool is_half = sbp_gradient_type(l, dtype) != SBP_FP32;
    bool is_fused = l->runtime->adds_in_products;
    if (l->runtime->is_fsdp2 && dtype != SBP_FP32) { /* it casts first */
        int64_t elements = sbp_lower_elements(l, t, &gradient.layout);
        int cast = sbp_lower_working(l, elements, SBP_FP32);
        sbp_group_touch(l, SBP_DO_COPY, sbp_group_of(l, t), buffer, cast, 6 * elements);
        sbp_group_touch(l, SBP_DO_COPY, sbp_group_of(l, t), cast, sbp_lower_own(l, t)->gradient,
                        12 * elements);
        return;
    }
    sbp_instruction *made = sbp_lower_pass(l, is_fused ? SBP_DO_ACCUMULATE : SBP_DO_COPY,
                                           is_half ? SBP_PASS_SUM : SBP_PASS_ACCUMULATE, t,
                                           gradient, sbp_lower_own(l, t)->gradient);
    if (is_fused && l->graph->tensors.at[t].shape.dims > 1) {
        made->ns =
            sbp_cost_pass(l->device, SBP_PASS_FILL, sbp_lower_elements(l, t, &gradient.layout),
                          sbp_gradient_type(l, dtype));
        made->launches = 0;
    }
}

void sbp_units_gradient(sbp_lowering *l, int t, int buffer)
{
    if (sbp_keeps_gradients_whole(l, l->holding[t].block) && !l->runtime->is_fsdp2)
        accumulate(l, t, buffer);
    else
        *SBP_PUSH(l->scratch, l->holding[t].unit->gradients) = (sbp_waiting_gradient){t, buffer};
}

/* Each micro-batch's shard is added to the step's, unless that is all there is. */
static void arrive(sbp_lowering *l, sbp_group_reduction *r)
{
    const sbp_parameter_group *g = r->group;
    int sum = SBP_NONE;
    for (const int *t = g->tensors.at; t < SBP_END(g->tensors) && sum == SBP_NONE; t++)
        sum = sbp_lower_own(l, *t)->gradient;
    sbp_group_touch(l, SBP_DO_COPY, g, r->input, SBP_NONE, 0);
    if (sum != SBP_NONE && !sbp_keeps_gradients_whole(l, r->block)) {
        sbp_group_touch(l, SBP_DO_ACCUMULATE, g, r->flight.buffer, sum,
                        3 * sbp_shard_elements(l, g->trained, g->shards) *
                            sbp_dtype_bytes(sbp_gradient_type(l, g->dtype)));
        r->flight.buffer = sum;
    }
    if (!g->joins_later)
        *SBP_PUSH(l->scratch, l->reduced) = *r;
}

/* Moves those under way on by a step. Only their first step holds their input. */
static void advance_reductions(sbp_lowering *l)
{
    const sbp_reductions old = l->reducing;
    bool once = l->once;
    l->reducing = (sbp_reductions){0};
    for (sbp_group_reduction *r = old.at; r < SBP_END(old); r++) {
        l->once = sbp_keeps_gradients_whole(l, r->block);
        if (sbp_lower_advance(l, &r->flight)) {
            r->input = SBP_NONE;
            *SBP_PUSH(l->scratch, l->reducing) = *r;
        } else {
            arrive(l, r);
        }
    }
    l->once = once;
}

void sbp_group_begin_reduction(sbp_lowering *l, const sbp_parameter_group *g, int block, int input)
{
    bool once = l->once;
    int own = sbp_lower_own(l, g->tensors.at[0])->stored;
    l->once = sbp_keeps_gradients_whole(l, block);
    sbp_group_reduction r = {
        .group = g,
        .block = block,
        .input = input,
        .flight = {.tensor = g->tensors.at[0],
                   .route =
                       sbp_group_reduce_route(l, g, l->once ? SBP_FOR_REDUCE : SBP_FOR_GRADIENT),
                   .buffer = input == SBP_NONE ? own : input,
                   .into = input == SBP_NONE ? own : SBP_NONE,
                   .expendable = true,
                   .stream = l->once ? SBP_STREAM_REDUCE : SBP_STREAM_SCATTER}};
    sbp_group_start(l, &r.flight, g);
    *SBP_PUSH(l->scratch, l->reducing) = r;
    l->once = once;
}

/* Copies a group's gradients into one buffer, and gives that. */
static int flatten(sbp_lowering *l, const sbp_parameter_unit *unit, const sbp_parameter_group *g)
{
    sbp_dtype dtype = sbp_gradient_type(l, g->dtype);
    int flat = sbp_lower_working(l, g->trained, dtype);
    sbp_group_touch(l, SBP_DO_COPY, g, SBP_NONE, flat,
                    g->trained * (sbp_dtype_bytes(g->dtype) + sbp_dtype_bytes(dtype)));
    for (const sbp_waiting_gradient *w = unit->gradients.at; w < SBP_END(unit->gradients); w++)
        if (sbp_group_of(l, w->tensor) == g)
            sbp_group_touch(l, SBP_DO_COPY, g, w->buffer, SBP_NONE, 0);
    if (g->shards || !l->runtime->is_fsdp2)
        return flat;
    int shard = sbp_lower_working(l, g->trained, dtype); /* the only one, and yet a copy */
    sbp_group_touch(l, SBP_DO_COPY, g, flat, shard, 2 * g->trained * sbp_dtype_bytes(dtype));
    return shard;
}

/* As optimizer.c explains, later stages put their reductions off. PyTorch's pipelines all do. */
static bool puts_off(const sbp_lowering *l, int block)
{
    return sbp_keeps_gradients_whole(l, block) &&
           (l->runtime->is_fsdp2 || (l->chunk > 0 && l->chunk < l->out.pipeline.stages));
}

void sbp_unit_end(sbp_lowering *l, int index, bool is_backward)
{
    sbp_parameter_unit *unit = &l->units[index];
    for (sbp_parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++)
        if (!is_backward && index + 1 == l->unit_count && l->runtime->has_loss_inside &&
            g->weights != SBP_NONE)
            sbp_group_touch(l, SBP_DO_COPY, g, g->gather.buffer, SBP_NONE, 0);
    if (is_backward || !unit->stays)
        sbp_unit_release(l, unit);
    if (!is_backward)
        return;
    advance_reductions(l);
    for (int i = 0; sbp_keeps_gradients_whole(l, unit->block) && i < unit->gradients.count; i++)
        accumulate(l, unit->gradients.at[i].tensor, unit->gradients.at[i].buffer);
    for (const sbp_parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++)
        if (g->trained && puts_off(l, unit->block))
            *SBP_PUSH(l->scratch, l->unreduced) =
                (sbp_group_reduction){.group = g, .block = unit->block};
        else if (g->trained)
            sbp_group_begin_reduction(
                l, g, unit->block,
                sbp_keeps_gradients_whole(l, unit->block) ? SBP_NONE : flatten(l, unit, g));
}

void sbp_units_drain(sbp_lowering *l)
{
    while (l->reducing.count)
        advance_reductions(l);
}

/* The norm, the clipping and AdamW, each one kernel over many tensors. Gradients in half precision
 * are first copied to fp32. */
static void take_norm(sbp_lowering *l, sbp_group_reduction *r)
{
    const sbp_parameter_group *g = r->group;
    int64_t shard = sbp_shard_elements(l, g->trained, g->shards);
    if (sbp_gradient_type(l, g->dtype) != SBP_FP32 && sbp_keeps_weights_whole(l, r->block)) {
        r->flight.buffer =
            sbp_lower_working(l, shard * (l->runtime->norms_in_fp64 ? 2 : 1), SBP_FP32);
        sbp_group_touch(l, SBP_DO_COPY, g, SBP_NONE, r->flight.buffer, 6 * shard);
    }
    sbp_group_touch(l, SBP_DO_SQUARE, g, r->flight.buffer, l->stage->totals, 12 * shard);
}

static void update(sbp_lowering *l, const sbp_group_reduction *r)
{
    const sbp_parameter_group *g = r->group;
    int stored = sbp_lower_own(l, g->tensors.at[0])->stored;
    int64_t shard = sbp_shard_elements(l, g->trained, g->shards);
    sbp_group_touch(l, SBP_DO_UPDATE, g, r->flight.buffer, stored,
                    (l->runtime->is_fsdp2 ? 28 : 34) * shard);
    sbp_set_launches(l, g->tensors.count);
    if (!sbp_keeps_weights_whole(l, r->block))
        return;
    sbp_flight gather = {.tensor = g->tensors.at[0],
                         .route = sbp_group_gather_route(
                             l, g, l->runtime->is_fsdp2 ? g->elements : g->trained, SBP_FOR_UPDATE),
                         .buffer = stored,
                         .into = stored};
    sbp_group_start(l, &gather, g);
    sbp_lower_finish(l, &gather);
}

void sbp_units_step_end(sbp_lowering *l)
{
    const sbp_parameter_buffers *own = l->stage->parameters.at;
    l->once = true;
    sbp_lower_phase(l, SBP_PHASE_REDUCE);
    for (const sbp_group_reduction *r = l->unreduced.at; r < SBP_END(l->unreduced); r++) {
        l->block = r->block;
        sbp_group_begin_reduction(l, r->group, r->block, SBP_NONE);
        sbp_units_drain(l);
    }
    sbp_lower_phase(l, SBP_PHASE_TOTAL);
    for (int i = 0; i < l->stage->parameters.count; i++)
        if (own[i].master >= 0)
            sbp_lower_sum_stages(l, own[i].tensor, own[i].gradient,
                                 l->out.buffers.at[own[i].moments].size_bytes / 8,
                                 &l->holding[own[i].tensor].stages);
    for (sbp_group_reduction *r = l->reduced.at; r < SBP_END(l->reduced); r++) {
        l->block = r->block;
        take_norm(l, r);
    }
    sbp_lower_totals(l);
    sbp_lower_phase(l, SBP_PHASE_UPDATE);
    for (const sbp_group_reduction *r = l->reduced.at; r < SBP_END(l->reduced); r++) {
        l->block = r->block;
        update(l, r);
    }
    l->unreduced.count = l->reduced.count = 0;
    l->once = false;
}
