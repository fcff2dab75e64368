/* A gradient's way from the backward pass to its buffer, on to the optimizer's state, and back as
 * new weights.
 *
 * Gradients gather in a bucket as backward finishes them. When a block ends, a full bucket begins
 * its reshards together, and those under way move on by a step. So each step runs under a block's
 * kernels. The way to the state is taken in the last micro-batch only. A bucket's all-reduces along
 * the same axes become one, over buffers that lie side by side.
 *
 * A stage's last backward pass holds up all stages before it. So but for the first stage, it puts
 * the way to the state off until it has handed its gradients back. */
#include "planner/schedule/lowering.h"

typedef struct sbp_gradient_way {
    int tensor;
    sbp_flight flight;
    bool is_early; /* the flight leads to the gradient buffer, and not from it */
    bool is_merged;
} gradient_way;

/* With one micro-batch there is nothing to add up, and the gradient's own memory is the buffer. */
static bool is_direct(const sbp_lowering *l, int t)
{
    return sbp_gradient_is_direct(l->space->request, l->flow, t);
}

void sbp_lower_parameter(sbp_lowering *l, int t, sbp_parameter_buffers *own)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    own->stored =
        sbp_lower_buffer(l, sbp_lower_elements(l, t, &layout[SBP_AT_SOURCE]), dtype,
                         l->graph->tensors.at[t].is_state ? SBP_USE_OPTIMIZER : SBP_USE_WEIGHTS);
    if (!l->flow->tensor[t].is_trained)
        return;
    int64_t state = sbp_lower_elements(l, t, &layout[SBP_AT_STATE]);
    bool is_master =
        dtype == SBP_FP32 && sbp_layout_equal(&layout[SBP_AT_SOURCE], &layout[SBP_AT_STATE]);
    if (!is_direct(l, t))
        own->gradient = sbp_lower_buffer(l, sbp_lower_elements(l, t, &layout[SBP_AT_GRADIENT]),
                                         SBP_FP32, SBP_USE_GRADIENTS);
    own->master = is_master ? own->stored : sbp_lower_buffer(l, state, SBP_FP32, SBP_USE_OPTIMIZER);
    if (l->space->request->is_factored)
        sbp_adafactor_parameter(l, t, own);
    else
        own->moments = sbp_lower_buffer(l, 2 * state, SBP_FP32, SBP_USE_OPTIMIZER);
}

static int store(sbp_lowering *l, int t, int buffer)
{
    int *own = &sbp_lower_own(l, t)->gradient;
    if (is_direct(l, t))
        l->out.buffers.at[ *own = buffer].use = SBP_USE_GRADIENTS;
    else
        sbp_lower_pass(l, SBP_DO_ACCUMULATE, SBP_PASS_ACCUMULATE, t,
                       (sbp_resident){buffer, l->layouts->tensor[t][SBP_AT_GRADIENT]}, *own)
            ->added = l->holding[t].has_sum;
    l->holding[t].has_sum = true;
    return *own;
}

/* The axes of a route that is one all-reduce; else none. */
static unsigned all_reduce_axes(const sbp_route *route)
{
    return route && route->steps.count == 1 && route->steps.at[0].collective == SBP_ALL_REDUCE
               ? route->steps.at[0].axes
               : 0;
}

/* A buffer can be a part of one bucket only. */
static unsigned mergeable_axes(const sbp_lowering *l, const gradient_way *e)
{
    return e->flight.expendable && !e->is_merged && l->out.buffers.at[e->flight.buffer].within < 0
               ? all_reduce_axes(e->flight.route)
               : 0;
}

/* Makes `first`'s flight that of all the entries from it on that can join. */
static void merge(sbp_lowering *l, gradient_way *first, const gradient_way *end)
{
    unsigned axes = mergeable_axes(l, first);
    int whole = sbp_lower_buffer(l, 0, SBP_FP32, SBP_USE_GRADIENTS);
    int64_t size_bytes = 0;
    for (gradient_way *e = first; e < end; e++) {
        sbp_buffer *part = &l->out.buffers.at[e->flight.buffer];
        if (mergeable_axes(l, e) != axes)
            continue;
        part->within = whole;
        part->offset_bytes = size_bytes;
        size_bytes += sbp_buffer_padded_bytes(part);
        l->out.overcharged_ns += e->flight.route->ns;
        e->is_merged = true;
        e->flight.route = NULL;
    }
    l->out.buffers.at[whole].size_bytes = size_bytes;
    l->out.buffers.at[whole].is_bucket = true;
    first->flight.route = sbp_space_sum_route(l->space, size_bytes / (int64_t)sizeof(float), axes);
    first->flight.buffer = whole;
    l->out.overcharged_ns -= first->flight.route->ns;
}

static void add_to_bucket(sbp_lowering *l, const gradient_way *e, const sbp_layout *from)
{
    const sbp_route *route = e->flight.route;
    if (all_reduce_axes(route) && !e->is_early)
        l->out.overcharged_ns +=
            sbp_topology_bucketed_ns(&l->space->routers->topology, route->steps.at[0], SBP_FP32) -
            route->ns;
    *SBP_PUSH(l->scratch, l->bucket) = *e;
    l->bucket_bytes += sbp_lower_elements(l, e->tensor, from) * (int64_t)sizeof(float);
}

/* For a gradient that has reached its buffer. */
static void send_to_state(sbp_lowering *l, int t)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    if (l->chunk != l->holding[t].last_chunk)
        return;
    const gradient_way e = {
        .tensor = t,
        .flight = {.tensor = t,
                   .route = sbp_lower_route(l, t, layout[SBP_AT_GRADIENT], layout[SBP_AT_STATE],
                                            SBP_FOR_REDUCE),
                   .buffer = sbp_lower_own(l, t)->gradient,
                   .into = SBP_NONE,
                   .expendable = true,
                   .stream = SBP_STREAM_REDUCE}};
    if (l->chunk > 0 && l->chunk < l->out.pipeline.stages)
        *SBP_PUSH(l->scratch, l->put_off) = e;
    else
        add_to_bucket(l, &e, &layout[SBP_AT_GRADIENT]);
}

static sbp_resident reduced(const sbp_lowering *l, int t)
{
    return (sbp_resident){l->holding[t].reduced, l->layouts->tensor[t][SBP_AT_STATE]};
}

static void square(sbp_lowering *l, int t)
{
    sbp_lower_pass(l, SBP_DO_SQUARE, SBP_PASS_SQUARE, t, reduced(l, t), l->stage->totals);
}

static void arrive(sbp_lowering *l, const gradient_way *e)
{
    int t = e->tensor;
    int buffer = e->is_merged ? sbp_lower_own(l, t)->gradient : e->flight.buffer;
    if (e->is_early) {
        store(l, t, buffer);
        send_to_state(l, t);
        return;
    }
    l->holding[t].reduced = buffer;
    if (l->holding[t].stages.count == 1)
        square(l, t);
}

static void turn_buckets(sbp_lowering *l)
{
    sbp_gradient_ways old = l->under_way;
    sbp_gradient_ways *ways = &l->under_way;
    bool once = l->once;
    *ways = l->bucket;
    l->bucket = (sbp_gradient_ways){0};
    l->bucket_bytes = 0;
    for (int i = 0; i < ways->count; i++) {
        gradient_way *e = &ways->at[i];
        if (mergeable_axes(l, e))
            merge(l, e, SBP_END(*ways));
        l->once = !e->is_early;
        sbp_lower_start(l, &e->flight);
    }
    for (int i = 0; i < old.count; i++) {
        l->once = !old.at[i].is_early;
        if (sbp_lower_advance(l, &old.at[i].flight))
            *SBP_PUSH(l->scratch, *ways) = old.at[i];
        else
            arrive(l, &old.at[i]);
    }
    l->once = once;
}

static int64_t bucket_limit_bytes(const sbp_lowering *l)
{
    return sbp_min(SBP_BUCKET_BYTES, l->parameters / 2);
}

static bool is_full(const sbp_lowering *l)
{
    return l->bucket_bytes >= bucket_limit_bytes(l);
}

/* A reduced graph's blocks each stand for many, so they share no bucket. */
void sbp_lower_block_end(sbp_lowering *l)
{
    if (is_full(l) || l->graph->is_reduced)
        turn_buckets(l);
}

void sbp_lower_drain(sbp_lowering *l)
{
    while (l->bucket.count || l->under_way.count)
        turn_buckets(l);
}

void sbp_lower_gradient(sbp_lowering *l, int t, sbp_resident gradient)
{
    const sbp_route *route = sbp_lower_route(
        l, t, gradient.layout, l->layouts->tensor[t][SBP_AT_GRADIENT], SBP_FOR_GRADIENT);
    gradient_way e = {.tensor = t,
                      .flight = {.tensor = t,
                                 .route = route,
                                 .buffer = gradient.buffer,
                                 .into = SBP_NONE,
                                 .stream = SBP_STREAM_SCATTER},
                      .is_early = true};
    e.flight.expendable = is_direct(l, t) && all_reduce_axes(route);
    if (!route || e.flight.expendable)
        store(l, t, gradient.buffer);
    if (route)
        add_to_bucket(l, &e, &gradient.layout);
    else
        send_to_state(l, t);
    bool waits = (l->device->overlap > 0 || l->graph->is_reduced) && l->graph->layers > 0;
    if (!waits && is_full(l))
        turn_buckets(l);
}

/* Gives the new weights, in the parameter's type. */
static sbp_resident update(sbp_lowering *l, int t)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    const sbp_parameter_buffers *own = sbp_lower_own(l, t);
    sbp_resident weights = {own->master, layout[SBP_AT_STATE]};
    int narrow = SBP_NONE;
    if (l->graph->tensors.at[t].dtype != SBP_FP32) {
        bool in_place = sbp_layout_equal(&weights.layout, &layout[SBP_AT_SOURCE]);
        narrow = weights.buffer =
            in_place ? own->stored : sbp_lower_value(l, t, weights.layout).buffer;
    }
    sbp_instruction *made =
        l->space->request->is_factored
            ? sbp_adafactor_pass_of(l, SBP_DO_UPDATE, SBP_PASS_FACTORED_UPDATE, t)
            : sbp_lower_pass(l, SBP_DO_UPDATE, SBP_PASS_UPDATE, t, reduced(l, t), own->master);
    made->buffer[SBP_SLOT_OTHER] = own->moments;
    made->buffer[SBP_SLOT_NARROW] = narrow;
    return weights;
}

/* Updates follow each other, so that they form a chain, until the new weights that wait for their
 * reshards fill a bucket. */
static void update_all(sbp_lowering *l)
{
    const sbp_parameter_buffers *own = l->stage->parameters.at;
    int count = l->stage->parameters.count;
    sbp_resident *weights = SBP_NEW(l->scratch, sbp_resident, count);
    for (int first = 0, stop = 0; first < count; first = stop) {
        for (int64_t waiting_bytes = 0; stop < count && waiting_bytes <= bucket_limit_bytes(l);
             stop++) {
            l->block = l->out.buffers.at[own[stop].stored].block;
            if (own[stop].master < 0)
                continue;
            weights[stop] = update(l, own[stop].tensor);
            const sbp_buffer *made = &l->out.buffers.at[weights[stop].buffer];
            waiting_bytes += made->use == SBP_USE_WORKING ? made->size_bytes : 0;
        }
        for (int i = first; i < stop; i++) {
            int t = own[i].tensor;
            l->block = l->out.buffers.at[own[i].stored].block;
            if (own[i].master >= 0)
                sbp_lower_move(l, t, weights[i], l->layouts->tensor[t][SBP_AT_SOURCE],
                               SBP_FOR_UPDATE);
        }
    }
}

void sbp_lower_step_end(sbp_lowering *l)
{
    const sbp_parameter_buffers *own = l->stage->parameters.at;
    l->once = true;
    sbp_lower_phase(l, SBP_PHASE_REDUCE);
    for (int i = 0; i < l->put_off.count; i++) {
        add_to_bucket(l, &l->put_off.at[i],
                      &l->layouts->tensor[l->put_off.at[i].tensor][SBP_AT_GRADIENT]);
        sbp_lower_block_end(l);
    }
    l->put_off.count = 0;
    sbp_lower_drain(l);

    sbp_lower_phase(l, SBP_PHASE_TOTAL);
    for (int i = 0; i < l->stage->parameters.count; i++) {
        int t = own[i].tensor;
        sbp_resident gradient = reduced(l, t);
        if (own[i].master < 0 || l->holding[t].stages.count == 1)
            continue;
        sbp_lower_sum_stages(l, t, gradient.buffer, sbp_lower_elements(l, t, &gradient.layout),
                             &l->holding[t].stages);
        if (!own[i].is_copy)
            square(l, t);
    }
    if (l->graph->loss >= 0)
        sbp_lower_totals(l);

    sbp_lower_phase(l, SBP_PHASE_UPDATE);
    if (l->space->request->is_factored && l->graph->loss >= 0)
        sbp_adafactor_prepare_updates(l);
    update_all(l);
    l->once = false;
}
