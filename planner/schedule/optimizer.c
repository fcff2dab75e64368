/* A gradient's way from the backward pass to its buffer, on to the optimizer's state, and back as
 * new weights.
 *
 * Gradients gather in a bucket as backward finishes them. A full bucket begins its reshards
 * together, and they end when the next is full, so a transport can run them under the kernels
 * between. The way to the state is taken in the last micro-batch only. A bucket's all-reduces along
 * the same axes become one, over buffers that lie side by side. */
#include "planner/schedule/lowering.h"

/* Enough to hide a network's latency. Two are held at a time, so a small model's are an eighth of
 * it. */
enum { BUCKET_BYTES = 16 << 20 };

typedef struct sbp_bucket_entry {
    int tensor;
    sbp_flight flight;
    bool is_early; /* the flight leads to the gradient buffer, and not from it */
    bool is_merged;
} entry;

/* With one micro-batch there is nothing to add up, and the gradient's own memory is the buffer. */
static bool is_direct(const sbp_lowering *l, int t)
{
    return sbp_gradient_is_direct(l->space->request, &l->layouts->flow, t);
}

void sbp_lower_parameter(sbp_lowering *l, int t)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    sbp_parameter_buffers *own = &l->out.parameter[t];
    l->parameters += sbp_shape_elements(&l->graph->tensors.at[t].shape);
    own->stored = sbp_lower_buffer(l, sbp_lower_elements(l, t, &layout[SBP_AT_SOURCE]), dtype,
                                   SBP_USE_WEIGHTS);
    if (!l->layouts->flow.tensor[t].is_trained)
        return;
    int64_t state = sbp_lower_elements(l, t, &layout[SBP_AT_STATE]);
    bool is_master =
        dtype == SBP_FP32 && sbp_layout_equal(&layout[SBP_AT_SOURCE], &layout[SBP_AT_STATE]);
    if (!is_direct(l, t))
        own->gradient = sbp_lower_buffer(l, sbp_lower_elements(l, t, &layout[SBP_AT_GRADIENT]),
                                         SBP_FP32, SBP_USE_GRADIENTS);
    own->master = is_master ? own->stored : sbp_lower_buffer(l, state, SBP_FP32, SBP_USE_OPTIMIZER);
    own->moments = sbp_lower_buffer(l, 2 * state, SBP_FP32, SBP_USE_OPTIMIZER);
}

static int store(sbp_lowering *l, int t, int buffer)
{
    int *own = &l->out.parameter[t].gradient;
    if (is_direct(l, t))
        l->out.buffers.at[ *own = buffer].use = SBP_USE_GRADIENTS;
    else
        sbp_lower_pass(l, SBP_DO_ACCUMULATE, SBP_PASS_ACCUMULATE, t,
                       (sbp_placed){buffer, l->layouts->tensor[t][SBP_AT_GRADIENT]}, *own);
    return *own;
}

/* The axes of a route that is one all-reduce; else none. */
static unsigned all_reduce_axes(const sbp_route *route)
{
    return route && route->steps.count == 1 && route->steps.at[0].collective == SBP_ALL_REDUCE
               ? route->steps.at[0].axes
               : 0;
}

static unsigned mergeable_axes(const entry *e)
{
    return e->flight.expendable && !e->is_merged ? all_reduce_axes(e->flight.route) : 0;
}

/* Makes `first`'s flight that of all the entries from it on that can join. */
static void merge(sbp_lowering *l, entry *first, const entry *end)
{
    unsigned axes = mergeable_axes(first);
    int whole = sbp_lower_buffer(l, 0, SBP_FP32, SBP_USE_GRADIENTS);
    int64_t size_bytes = 0;
    for (entry *e = first; e < end; e++) {
        sbp_buffer *part = &l->out.buffers.at[e->flight.buffer];
        if (mergeable_axes(e) != axes)
            continue;
        part->within = whole;
        part->offset_bytes = size_bytes;
        size_bytes += sbp_buffer_padded_bytes(part);
        l->out.merging_saves_ns += e->flight.route->ns;
        e->is_merged = true;
        e->flight.route = NULL;
    }
    l->out.buffers.at[whole].size_bytes = size_bytes;
    first->flight.route = sbp_space_sum_route(l->space, size_bytes / (int64_t)sizeof(float), axes);
    first->flight.buffer = whole;
    l->out.merging_saves_ns -= first->flight.route->ns;
}

static void finish_entry(sbp_lowering *l, entry *e)
{
    int t = e->tensor;
    const sbp_layout *layout = l->layouts->tensor[t];
    l->once = !e->is_early;
    int buffer = sbp_lower_finish(l, &e->flight);
    buffer = e->is_merged ? l->out.parameter[t].gradient : buffer;
    sbp_placed *gradient = &l->at[t].gradient;
    *gradient = (sbp_placed){e->is_early ? store(l, t, buffer) : buffer,
                             layout[e->is_early ? SBP_AT_GRADIENT : SBP_AT_STATE]};
    l->once = true;
    *gradient = sbp_lower_move(l, t, *gradient, layout[SBP_AT_STATE], SBP_FOR_REDUCE);
    sbp_lower_pass(l, SBP_DO_SQUARE, SBP_PASS_SQUARE, t, *gradient, l->out.totals);
}

static void turn_buckets(sbp_lowering *l)
{
    for (int i = 0; i < l->filling.entries.count; i++) {
        entry *e = &l->filling.entries.at[i];
        if (mergeable_axes(e))
            merge(l, e, l->filling.entries.at + l->filling.entries.count);
        l->once = !e->is_early;
        sbp_lower_start(l, &e->flight);
    }
    for (int i = 0; i < l->under_way.entries.count; i++)
        finish_entry(l, &l->under_way.entries.at[i]);
    l->once = false;
    l->under_way = l->filling;
    l->filling = (sbp_bucket){0};
}

void sbp_lower_gradient(sbp_lowering *l, int t, sbp_placed gradient)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    const sbp_route *route =
        sbp_lower_route(l, t, gradient.layout, layout[SBP_AT_GRADIENT], SBP_FOR_GRADIENT);
    entry e = {t, {t, route, gradient.buffer, .into = SBP_NONE}, .is_early = route != NULL};
    if (!route)
        e.flight.route =
            sbp_lower_route(l, t, gradient.layout, layout[SBP_AT_STATE], SBP_FOR_REDUCE);
    if (!route || (is_direct(l, t) && all_reduce_axes(route))) {
        e.flight.buffer = store(l, t, gradient.buffer);
        e.flight.expendable = true;
    }
    *SBP_PUSH(l->scratch, l->filling.entries) = e;
    l->filling.size_bytes += sbp_lower_elements(l, t, &gradient.layout) * (int64_t)sizeof(float);
    if (l->filling.size_bytes >= sbp_min(BUCKET_BYTES, l->parameters / 2))
        turn_buckets(l);
}

static void update(sbp_lowering *l, int t)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    const sbp_parameter_buffers *own = &l->out.parameter[t];
    sbp_placed weights = {own->master, layout[SBP_AT_STATE]};
    int narrow = SBP_NONE;
    if (l->graph->tensors.at[t].dtype != SBP_FP32) {
        bool in_place = sbp_layout_equal(&weights.layout, &layout[SBP_AT_SOURCE]);
        narrow = weights.buffer =
            in_place ? own->stored : sbp_lower_value(l, t, weights.layout).buffer;
    }
    sbp_instruction *made =
        sbp_lower_pass(l, SBP_DO_UPDATE, SBP_PASS_UPDATE, t, l->at[t].gradient, own->master);
    made->buffer[SBP_SLOT_OTHER] = own->moments;
    made->buffer[SBP_SLOT_NARROW] = narrow;
    sbp_lower_move(l, t, weights, layout[SBP_AT_SOURCE], SBP_FOR_UPDATE);
}

void sbp_lower_step_end(sbp_lowering *l)
{
    turn_buckets(l);
    turn_buckets(l);
    l->once = true;
    l->out.phase_start[SBP_PHASE_REDUCE] = l->out.instructions.count;
    if (l->graph->loss >= 0) {
        sbp_flight totals = {SBP_NONE, sbp_space_totals_route(l->space), l->out.totals, SBP_NONE,
                             .expendable = true};
        sbp_lower_start(l, &totals);
        sbp_lower_finish(l, &totals);
    }
    l->out.phase_start[SBP_PHASE_UPDATE] = l->out.instructions.count;
    for (int t = 0; t < l->graph->tensors.count; t++)
        if (l->layouts->flow.tensor[t].is_trained)
            update(l, t);
    l->out.phase_start[SBP_PHASES] = l->out.instructions.count;
}
