/* Parameters, as the frameworks on PyTorch treat them: in flat units, with one collective for each
 * unit. A unit is a layer, or the ops between two layers, such as the embedding or the head.
 *
 * Weights that are stored in shards are gathered for each pass, under the unit before. Otherwise
 * they are gathered once, after the update. A unit's gradients leave as its backward pass ends, and
 * must have arrived when the next one's does. */
#include <math.h>

#include "planner/schedule/lowering.h"

/* What the host does, in launches of a kernel. */
enum { HOST_FOR_COLLECTIVE = 10, HOST_FOR_PARAMETER = 1 };

/* The parameters of a unit that travel together. Experts have other peers than the rest. */
typedef struct {
    unsigned shards, replicas; /* the axes along which they have copies: sharded, and not */
    int64_t elements, trained; /* of one copy */
    sbp_dtype dtype;
    SBP_LIST(int) tensors;
    sbp_flight gather;
    int weights;      /* the buffer that ops read, while there is one */
    bool joins_later; /* its gradient is only a term of another group's */
} parameter_group;

typedef struct {
    int tensor, buffer;
} waiting_gradient;

typedef struct sbp_unit {
    int block;
    SBP_LIST(parameter_group) groups;
    bool stays; /* gathered, from forward to backward */
    SBP_LIST(waiting_gradient) gradients;
} parameter_unit;

/* A group's gradients, on their way to the optimizer or there. */
typedef struct sbp_reduction {
    const parameter_group *group;
    int block;
    sbp_flight flight;
    int input; /* which stays until it has arrived */
} reduction;

static const sbp_request *request_of(const sbp_lowering *l)
{
    return l->space->request;
}

/* PyTorch's pipelines keep FSDP2's weights gathered, and its gradients whole, for the whole step. A
 * loss in parts undoes that for the head. */
static bool is_whole_in_pipeline(const sbp_lowering *l, int block)
{
    return request_of(l)->stages > 1 &&
           (block < l->graph->layers || request_of(l)->software.loss_chunks <= 1);
}

static bool keeps_weights_whole(const sbp_lowering *l, int block)
{
    return l->runtime->is_fsdp2 ? is_whole_in_pipeline(l, block) : l->layouts->zero < 3;
}

static bool keeps_gradients_whole(const sbp_lowering *l, int block)
{
    return l->runtime->is_fsdp2 ? is_whole_in_pipeline(l, block) : l->layouts->zero < 2;
}

static sbp_dtype gradient_type(const sbp_lowering *l, sbp_dtype own)
{
    return request_of(l)->software.has_half_gradients ? own : SBP_FP32;
}

static const sbp_layout *layout_in_use(const sbp_lowering *l, int t)
{
    return &l->holding[t].in_use;
}

/* Tensor parallelism leaves some parameters whole, and no framework shards those along its axes. */
static unsigned copy_axes(const sbp_lowering *l, int t)
{
    bool is_experts = l->graph->tensors.at[t].role[0] == SBP_ROLE_EXPERT;
    unsigned axes = sbp_layout_axes(layout_in_use(l, t), SBP_BROADCAST);
    for (int a = 0; a < l->mesh->axes; a++)
        if (l->mesh->size[a] == 1 || (!is_experts && sbp_has(l->tensor_axes, a)))
            axes &= ~(1U << a);
    return axes;
}

static unsigned shard_axes(const sbp_lowering *l, int t)
{
    const sbp_layout *state = &l->layouts->tensor[t][SBP_AT_STATE];
    if (!l->flow->tensor[t].is_trained)
        state = &l->layouts->tensor[t][SBP_AT_SOURCE];
    return copy_axes(l, t) & ~sbp_layout_axes(state, SBP_BROADCAST);
}

static int64_t shard_of(const sbp_lowering *l, int64_t elements, unsigned axes)
{
    int64_t parts = sbp_group_size(l->mesh, axes);
    return (elements + parts - 1) / parts;
}

void sbp_units_prepare(sbp_lowering *l)
{
    for (int o = 0; o < l->graph->ops.count; o++) {
        const sbp_op *op = &l->graph->ops.at[o];
        for (int i = 0; i < op->rule->inputs; i++) {
            const sbp_tensor *tensor = &l->graph->tensors.at[op->tensor[i]];
            const sbp_layout *layout = &l->layouts->op[o].layout[i];
            if (tensor->kind != SBP_TENSOR_PARAMETER)
                continue;
            l->holding[op->tensor[i]].in_use = *layout;
            l->holding[op->tensor[i]].is_tied |=
                l->holding[op->tensor[i]].is_used && l->holding[op->tensor[i]].block != op->block;
            l->holding[op->tensor[i]].is_used = true;
            l->holding[op->tensor[i]].block = op->block;
            l->holding[op->tensor[i]].is_fp8 |= op->is_fp8;
            if (op->def->unit == SBP_UNIT_MATMUL && tensor->role[0] != SBP_ROLE_EXPERT)
                l->tensor_axes |= ~sbp_layout_axes(layout, SBP_BROADCAST);
        }
    }
}

static int lasting(sbp_lowering *l, int64_t bytes, sbp_use use)
{
    return bytes ? sbp_lower_buffer(l, bytes, SBP_BYTES, use) : SBP_NONE;
}

void sbp_units_parameter(sbp_lowering *l, int t, sbp_parameter_buffers *own)
{
    const sbp_runtime *runtime = l->runtime;
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    bool is_trained = l->flow->tensor[t].is_trained;
    int64_t whole = sbp_lower_elements(l, t, layout_in_use(l, t));
    int64_t shard = shard_of(l, whole, shard_axes(l, t));
    int64_t width = sbp_dtype_bytes(dtype);
    int block = l->holding[t].block;
    int64_t stored = keeps_weights_whole(l, block) ? whole * width
                     : runtime->is_fsdp2           ? 0
                                                   : shard * width;
    if (runtime->is_fsdp2)
        stored += shard * (is_trained || runtime->stores_frozen_fp32 ? 4 : width);
    if (l->holding[t].is_fp8 && keeps_weights_whole(l, block))
        stored += whole * runtime->fp8_weight_copies;
    own->stored = lasting(l, stored, SBP_USE_WEIGHTS);
    if (l->holding[t].index == 0)
        lasting(l, runtime->bucket_elements[l->layouts->zero] * width, SBP_USE_GRADIENTS);
    if (!is_trained)
        return;
    bool is_late = runtime->is_fsdp2 && request_of(l)->accumulation == 1;
    int64_t gradients = keeps_gradients_whole(l, block) ? whole : is_late ? 0 : shard;
    if (runtime->gathers_tied_twice && l->holding[t].is_tied)
        gradients *= 2; /* each module's is a view of its own reduction */
    bool is_master = runtime->is_fsdp2 || dtype == SBP_FP32;
    own->gradient =
        lasting(l, gradients * sbp_dtype_bytes(gradient_type(l, dtype)), SBP_USE_GRADIENTS);
    own->master = is_master ? own->stored : lasting(l, 4 * shard, SBP_USE_OPTIMIZER);
    own->moments = lasting(l, 8 * shard, SBP_USE_OPTIMIZER);
}

static parameter_group *group_of(const sbp_lowering *l, int t)
{
    return &l->holding[t].unit->groups.at[l->holding[t].group];
}

static void add_to_unit(sbp_lowering *l, parameter_unit *unit, int t)
{
    unsigned shards = shard_axes(l, t);
    unsigned replicas = copy_axes(l, t) & ~shards;
    parameter_group *group = unit->groups.at;
    while (group < SBP_END(unit->groups) &&
           (group->shards != shards || group->replicas != replicas))
        group++;
    if (group == SBP_END(unit->groups)) {
        group = SBP_PUSH(l->scratch, unit->groups);
        *group = (parameter_group){.shards = shards,
                                   .replicas = replicas,
                                   .dtype = l->graph->tensors.at[t].dtype,
                                   .weights = SBP_NONE};
    }
    int64_t elements = sbp_lower_elements(l, t, layout_in_use(l, t));
    group->elements += elements;
    group->trained += l->flow->tensor[t].is_trained ? elements : 0;
    *SBP_PUSH(l->scratch, group->tensors) = t;
    l->holding[t].unit = unit;
    l->holding[t].group = (int)(group - unit->groups.at);
    l->holding[t].unit_chunk = l->chunk;
}

/* A parameter belongs to the first unit that uses it, which stays if a later one does too. */
void sbp_units_of_chunk(sbp_lowering *l)
{
    const sbp_op *ops = l->graph->ops.at;
    int first = l->first_op[l->chunk];
    int stop = l->first_op[l->chunk + 1];
    l->units =
        SBP_NEW(l->scratch, parameter_unit, 2 * (ops[stop - 1].block - ops[first].block + 1));
    l->unit_count = 0;
    for (int o = first; o < stop; o++) {
        if (o == first || !sbp_share_unit(&ops[o - 1], &ops[o]))
            l->units[l->unit_count++] = (parameter_unit){
                .block = ops[o].block,
                .stays = l->layouts->zero == 2 || ops[o].block == l->graph->layers ||
                         (o == 0 && ops[o].layer < 0 && l->runtime->keeps_embedding)};
        parameter_unit *unit = &l->units[l->unit_count - 1];
        for (int i = 0; i < ops[o].rule->inputs; i++) {
            int t = ops[o].tensor[i];
            if (l->graph->tensors.at[t].kind != SBP_TENSOR_PARAMETER)
                continue;
            if (!l->holding[t].unit || l->holding[t].unit_chunk != l->chunk)
                add_to_unit(l, unit, t);
            if (l->holding[t].unit == unit)
                continue;
            l->holding[t].unit->stays = true;
            if (l->runtime->gathers_tied_twice)
                group_of(l, t)->elements += sbp_lower_elements(l, t, layout_in_use(l, t));
        }
    }
}

static void add_step(sbp_lowering *l, sbp_route *route, sbp_step step)
{
    if (!step.axes)
        return;
    sbp_topology_price(&l->space->routers->topology, &step, route->dtype);
    route->ns += step.ns;
    *SBP_PUSH(l->arena, route->steps) = step;
}

static sbp_layout on_axes(sbp_layout layout, unsigned axes, int state)
{
    for (int a = 0; a < layout.axes; a++)
        if (sbp_has(axes, a))
            layout.on[a] = state;
    return layout;
}

static bool travels(const sbp_lowering *l, int t, sbp_purpose purpose)
{
    return purpose <= SBP_FOR_BACKWARD ||
           (l->flow->tensor[t].is_trained && !l->holding[t].is_reduced);
}

/* Reports speak of tensors, so each gets its share of the group's route. */
static void record_shares(sbp_lowering *l, const parameter_group *group, const sbp_route *route,
                          sbp_purpose purpose)
{
    bool is_gradient = purpose == SBP_FOR_GRADIENT || purpose == SBP_FOR_REDUCE;
    double elements = 0;
    for (const int *t = group->tensors.at; t < SBP_END(group->tensors); t++)
        elements +=
            travels(l, *t, purpose) ? (double)sbp_lower_elements(l, *t, layout_in_use(l, *t)) : 0;
    for (const int *t = group->tensors.at; t < SBP_END(group->tensors); t++) {
        const sbp_layout *used = layout_in_use(l, *t);
        if (!travels(l, *t, purpose))
            continue;
        double share = (double)sbp_lower_elements(l, *t, used) / elements;
        sbp_layout at = is_gradient ? on_axes(*used, group->shards | group->replicas, SBP_PARTIAL)
                                    : on_axes(*used, group->shards, 0);
        sbp_route *own = SBP_NEW(l->arena, sbp_route, 1);
        *own =
            (sbp_route){.shape = l->graph->tensors.at[*t].shape, .dtype = route->dtype, .from = at};
        for (const sbp_step *whole = route->steps.at; whole < SBP_END(route->steps); whole++) {
            sbp_step *step = SBP_PUSH(l->arena, own->steps);
            *step = *whole;
            step->from = at;
            at =
                on_axes(at, step->axes, step->collective == SBP_REDUCE_SCATTER ? 0 : SBP_BROADCAST);
            own->to = step->to = at;
            step->bytes = llround(share * (double)step->bytes);
            step->ns = llround(share * (double)step->ns);
            own->ns += step->ns;
        }
        sbp_lower_record(l, *t, own, purpose);
    }
}

/* These two give NULL where there is no traffic. */
static const sbp_route *gather_route(sbp_lowering *l, const parameter_group *group,
                                     int64_t elements, sbp_purpose purpose)
{
    if (!group->shards || !elements)
        return NULL;
    sbp_route *route = SBP_NEW(l->arena, sbp_route, 1);
    *route = (sbp_route){.shape = {1, {elements}}, .dtype = group->dtype};
    add_step(l, route,
             (sbp_step){.collective = SBP_ALL_GATHER,
                        .axes = group->shards,
                        .from_elements = shard_of(l, elements, group->shards),
                        .to_elements = elements});
    record_shares(l, group, route, purpose);
    return route;
}

static const sbp_route *reduce_route(sbp_lowering *l, const parameter_group *group,
                                     sbp_purpose purpose)
{
    unsigned scattered = l->runtime->all_reduces && l->layouts->zero < 3 ? 0 : group->shards;
    int64_t shard = shard_of(l, group->trained, scattered);
    if (!(group->shards | group->replicas))
        return NULL;
    sbp_route *route = SBP_NEW(l->arena, sbp_route, 1);
    *route = (sbp_route){.shape = {1, {group->trained}}, .dtype = gradient_type(l, group->dtype)};
    add_step(l, route,
             (sbp_step){.collective = SBP_REDUCE_SCATTER,
                        .axes = scattered,
                        .from_elements = group->trained,
                        .to_elements = shard});
    add_step(l, route,
             (sbp_step){.collective = SBP_ALL_REDUCE,
                        .axes = (group->shards | group->replicas) & ~scattered,
                        .from_elements = shard,
                        .to_elements = shard});
    record_shares(l, group, route, purpose);
    return route;
}

/* Of the last instruction. */
static void set_launches(sbp_lowering *l, int launches)
{
    l->out.instructions.at[l->out.instructions.count - 1].launches = launches;
}

static void start(sbp_lowering *l, sbp_flight *flight, const parameter_group *group)
{
    sbp_lower_start(l, flight);
    if (flight->route)
        set_launches(l, HOST_FOR_COLLECTIVE + HOST_FOR_PARAMETER * group->tensors.count);
}

/* A kernel that reads and writes so many bytes of a group. With none, it only holds its buffers. */
static void touch(sbp_lowering *l, sbp_action action, const parameter_group *group, int in, int out,
                  int64_t bytes)
{
    sbp_instruction made = sbp_lower_blank(action, SBP_NONE, group->tensors.at[0]);
    made.buffer[SBP_SLOT_IN] = in;
    made.buffer[SBP_SLOT_OUT] = out;
    made.ns = bytes ? sbp_cost_pass(l->device, SBP_PASS_FILL, bytes, SBP_BYTES) : 0;
    made.launches = bytes > 0;
    sbp_lower_emit(l, &made);
}

static int working(sbp_lowering *l, int64_t elements, sbp_dtype dtype)
{
    return sbp_lower_buffer(l, elements, dtype, SBP_USE_WORKING);
}

static bool is_gathered_for(const sbp_lowering *l, const parameter_unit *unit, bool is_backward)
{
    return !keeps_weights_whole(l, unit->block) && !(is_backward && unit->stays);
}

/* The instructions belong to the block whose weights they bring. */
static void begin_gather(sbp_lowering *l, parameter_unit *unit, sbp_purpose purpose)
{
    int block = l->block;
    l->block = unit->block;
    for (parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++) {
        g->gather = (sbp_flight){.tensor = g->tensors.at[0],
                                 .route = gather_route(l, g, g->elements, purpose),
                                 .buffer = sbp_lower_own(l, g->tensors.at[0])->stored,
                                 .into = SBP_NONE,
                                 .stream = SBP_STREAM_GATHER};
        start(l, &g->gather, g);
    }
    l->block = block;
}

static void end_gather(sbp_lowering *l, parameter_unit *unit)
{
    for (parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++) {
        g->weights = sbp_lower_finish(l, &g->gather);
        if (!l->runtime->is_fsdp2)
            continue;
        int gathered = g->weights;
        g->weights = working(l, g->elements, g->dtype);
        touch(l, SBP_DO_COPY, g, gathered, g->weights, 2 * g->elements * sbp_dtype_bytes(g->dtype));
    }
}

static void release(sbp_lowering *l, parameter_unit *unit)
{
    for (parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++)
        if (g->weights != SBP_NONE) {
            touch(l, SBP_DO_COPY, g, g->weights, SBP_NONE, 0);
            g->weights = SBP_NONE;
        }
}

int sbp_units_weights(const sbp_lowering *l, int t)
{
    int gathered = group_of(l, t)->weights;
    return gathered == SBP_NONE ? sbp_lower_own(l, t)->stored : gathered;
}

void sbp_unit_begin(sbp_lowering *l, int index, bool is_backward)
{
    if (!is_gathered_for(l, &l->units[index], is_backward))
        return;
    if (index == (is_backward ? l->unit_count - 1 : 0))
        begin_gather(l, &l->units[index], is_backward ? SBP_FOR_BACKWARD : SBP_FOR_FORWARD);
    end_gather(l, &l->units[index]);
}

void sbp_unit_prefetch(sbp_lowering *l, int index, bool is_backward)
{
    int next = is_backward ? index - 1 : index + 1;
    if (next >= 0 && next < l->unit_count && is_gathered_for(l, &l->units[next], is_backward))
        begin_gather(l, &l->units[next], is_backward ? SBP_FOR_BACKWARD : SBP_FOR_FORWARD);
}

/* Adds a parameter's gradient to its whole buffer. A product that does it reads and writes that
 * under its arithmetic, and about half of it shows. */
static void accumulate(sbp_lowering *l, int t, int buffer)
{
    const sbp_resident gradient = {buffer, *layout_in_use(l, t)};
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    bool is_half = gradient_type(l, dtype) != SBP_FP32;
    bool is_fused = l->runtime->adds_in_products;
    if (l->runtime->is_fsdp2 && dtype != SBP_FP32) { /* it casts first */
        int64_t elements = sbp_lower_elements(l, t, &gradient.layout);
        int cast = working(l, elements, SBP_FP32);
        touch(l, SBP_DO_COPY, group_of(l, t), buffer, cast, 6 * elements);
        touch(l, SBP_DO_COPY, group_of(l, t), cast, sbp_lower_own(l, t)->gradient, 12 * elements);
        return;
    }
    sbp_instruction *made = sbp_lower_pass(l, is_fused ? SBP_DO_ACCUMULATE : SBP_DO_COPY,
                                           is_half ? SBP_PASS_SUM : SBP_PASS_ACCUMULATE, t,
                                           gradient, sbp_lower_own(l, t)->gradient);
    if (is_fused && l->graph->tensors.at[t].shape.dims > 1) {
        made->ns =
            sbp_cost_pass(l->device, SBP_PASS_FILL, sbp_lower_elements(l, t, &gradient.layout),
                          gradient_type(l, dtype));
        made->launches = 0;
    }
}

void sbp_units_gradient(sbp_lowering *l, int t, int buffer)
{
    if (keeps_gradients_whole(l, l->holding[t].block) && !l->runtime->is_fsdp2)
        accumulate(l, t, buffer);
    else
        *SBP_PUSH(l->scratch, l->holding[t].unit->gradients) = (waiting_gradient){t, buffer};
}

/* Each micro-batch's shard is added to the step's, unless that is all there is. */
static void arrive(sbp_lowering *l, reduction *r)
{
    const parameter_group *g = r->group;
    int sum = SBP_NONE;
    for (const int *t = g->tensors.at; t < SBP_END(g->tensors) && sum == SBP_NONE; t++)
        sum = sbp_lower_own(l, *t)->gradient;
    touch(l, SBP_DO_COPY, g, r->input, SBP_NONE, 0);
    if (sum != SBP_NONE && !keeps_gradients_whole(l, r->block)) {
        touch(l, SBP_DO_ACCUMULATE, g, r->flight.buffer, sum,
              3 * shard_of(l, g->trained, g->shards) * sbp_dtype_bytes(gradient_type(l, g->dtype)));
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
    for (reduction *r = old.at; r < SBP_END(old); r++) {
        l->once = keeps_gradients_whole(l, r->block);
        if (sbp_lower_advance(l, &r->flight)) {
            r->input = SBP_NONE;
            *SBP_PUSH(l->scratch, l->reducing) = *r;
        } else {
            arrive(l, r);
        }
    }
    l->once = once;
}

/* `input` has the group's gradients; without one they are reduced where they lie. */
static void begin_reduction(sbp_lowering *l, const parameter_group *g, int block, int input)
{
    bool once = l->once;
    int own = sbp_lower_own(l, g->tensors.at[0])->stored;
    l->once = keeps_gradients_whole(l, block);
    reduction r = {
        .group = g,
        .block = block,
        .input = input,
        .flight = {.tensor = g->tensors.at[0],
                   .route = reduce_route(l, g, l->once ? SBP_FOR_REDUCE : SBP_FOR_GRADIENT),
                   .buffer = input == SBP_NONE ? own : input,
                   .into = input == SBP_NONE ? own : SBP_NONE,
                   .expendable = true,
                   .stream = l->once ? SBP_STREAM_REDUCE : SBP_STREAM_SCATTER}};
    start(l, &r.flight, g);
    *SBP_PUSH(l->scratch, l->reducing) = r;
    l->once = once;
}

/* Copies a group's gradients into one buffer, and gives that. */
static int flatten(sbp_lowering *l, const parameter_unit *unit, const parameter_group *g)
{
    sbp_dtype dtype = gradient_type(l, g->dtype);
    int flat = working(l, g->trained, dtype);
    touch(l, SBP_DO_COPY, g, SBP_NONE, flat,
          g->trained * (sbp_dtype_bytes(g->dtype) + sbp_dtype_bytes(dtype)));
    for (const waiting_gradient *w = unit->gradients.at; w < SBP_END(unit->gradients); w++)
        if (group_of(l, w->tensor) == g)
            touch(l, SBP_DO_COPY, g, w->buffer, SBP_NONE, 0);
    if (g->shards || !l->runtime->is_fsdp2)
        return flat;
    int shard = working(l, g->trained, dtype); /* the only one, and yet a copy */
    touch(l, SBP_DO_COPY, g, flat, shard, 2 * g->trained * sbp_dtype_bytes(dtype));
    return shard;
}

static void gather_again(sbp_lowering *l, parameter_unit *unit, sbp_purpose purpose)
{
    release(l, unit);
    begin_gather(l, unit, purpose);
    end_gather(l, unit);
}

/* A loss in parts lets go of the head's weights on either side of it, where the last norm needs
 * them. It runs the head's backward pass for each part, and sums the weight's gradients in fp32. */
void sbp_units_begin_parts(sbp_lowering *l, int head)
{
    const sbp_op *op = &l->graph->ops.at[head];
    const sbp_layout *layout = l->layouts->op[head].layout;
    int t = op->tensor[1];
    int out = op->rule->inputs;
    int64_t width = sbp_dtype_bytes(l->graph->tensors.at[t].dtype);
    bool is_copied = sbp_largest_shard(&op->rule->shape[0], l->mesh, &layout[0]).extent[0] > 1;
    /* The input in parts, its gradient in fp32, and the last part's logits. */
    int64_t bytes = sbp_lower_elements(l, op->tensor[0], &layout[0]) * (4 + is_copied * width) +
                    sbp_lower_elements(l, op->tensor[out], &layout[out]) * width /
                        request_of(l)->software.loss_chunks;
    if (request_of(l)->stages == 1)
        gather_again(l, l->holding[t].unit, SBP_FOR_FORWARD);
    else if (l->flow->tensor[t]
                 .is_trained) /* the last reduction's input stays, or a part's gradient */
        bytes +=
            (group_of(l, t)->shards ? 4 : width) * sbp_lower_elements(l, t, layout_in_use(l, t));
    l->held_by_parts = working(l, bytes, SBP_BYTES);
    l->sum_of_parts = l->flow->tensor[t].is_trained
                          ? working(l, sbp_lower_elements(l, t, layout_in_use(l, t)), SBP_FP32)
                          : SBP_NONE;
    touch(l, SBP_DO_COPY, group_of(l, t), l->held_by_parts, l->sum_of_parts, 0);
}

static void reduce_sum_of_parts(sbp_lowering *l, int t, int gradient)
{
    parameter_group *g = group_of(l, t);
    parameter_group *part = sbp_copy(l->scratch, g, sizeof *g);
    int64_t elements = sbp_lower_elements(l, t, layout_in_use(l, t));
    int flat = working(l, elements, SBP_FP32);
    part->tensors.at = sbp_copy(l->scratch, &t, sizeof t);
    part->tensors.count = 1;
    part->trained = elements;
    part->joins_later = l->at[t].gradients_due > 0;
    g->trained -= part->joins_later ? 0 : elements;
    touch(l, SBP_DO_ACCUMULATE, g, gradient, l->sum_of_parts,
          request_of(l)->software.loss_chunks * elements * (8 + sbp_dtype_bytes(g->dtype)));
    touch(l, SBP_DO_COPY, g, l->sum_of_parts, flat, 8 * elements);
    touch(l, SBP_DO_COPY, g, l->held_by_parts, SBP_NONE, 0);
    begin_reduction(l, part, l->block, flat);
    l->holding[t].is_reduced = !part->joins_later;
}

void sbp_units_end_parts(sbp_lowering *l, int t, int gradient)
{
    if (l->flow->tensor[t].is_trained)
        reduce_sum_of_parts(l, t, gradient);
    else
        touch(l, SBP_DO_COPY, group_of(l, t), l->held_by_parts, SBP_NONE, 0);
    gather_again(l, l->holding[t].unit, SBP_FOR_BACKWARD);
}

/* As optimizer.c explains, later stages put their reductions off. PyTorch's pipelines all do. */
static bool puts_off(const sbp_lowering *l, int block)
{
    return keeps_gradients_whole(l, block) &&
           (l->runtime->is_fsdp2 || (l->chunk > 0 && l->chunk < l->out.pipeline.stages));
}

void sbp_unit_end(sbp_lowering *l, int index, bool is_backward)
{
    parameter_unit *unit = &l->units[index];
    for (parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++)
        if (!is_backward && index + 1 == l->unit_count && l->runtime->has_loss_inside &&
            g->weights != SBP_NONE)
            touch(l, SBP_DO_COPY, g, g->gather.buffer, SBP_NONE, 0);
    if (is_backward || !unit->stays)
        release(l, unit);
    if (!is_backward)
        return;
    advance_reductions(l);
    for (int i = 0; keeps_gradients_whole(l, unit->block) && i < unit->gradients.count; i++)
        accumulate(l, unit->gradients.at[i].tensor, unit->gradients.at[i].buffer);
    for (const parameter_group *g = unit->groups.at; g < SBP_END(unit->groups); g++)
        if (g->trained && puts_off(l, unit->block))
            *SBP_PUSH(l->scratch, l->unreduced) = (reduction){.group = g, .block = unit->block};
        else if (g->trained)
            begin_reduction(l, g, unit->block,
                            keeps_gradients_whole(l, unit->block) ? SBP_NONE : flatten(l, unit, g));
}

void sbp_units_drain(sbp_lowering *l)
{
    while (l->reducing.count)
        advance_reductions(l);
}

/* The norm, the clipping and AdamW, each one kernel over many tensors. Gradients in half precision
 * are first copied to fp32. */
static void take_norm(sbp_lowering *l, reduction *r)
{
    const parameter_group *g = r->group;
    int64_t shard = shard_of(l, g->trained, g->shards);
    if (gradient_type(l, g->dtype) != SBP_FP32 && keeps_weights_whole(l, r->block)) {
        r->flight.buffer = working(l, shard * (l->runtime->norms_in_fp64 ? 2 : 1), SBP_FP32);
        touch(l, SBP_DO_COPY, g, SBP_NONE, r->flight.buffer, 6 * shard);
    }
    touch(l, SBP_DO_SQUARE, g, r->flight.buffer, l->stage->totals, 12 * shard);
}

static void update(sbp_lowering *l, const reduction *r)
{
    const parameter_group *g = r->group;
    int stored = sbp_lower_own(l, g->tensors.at[0])->stored;
    int64_t shard = shard_of(l, g->trained, g->shards);
    touch(l, SBP_DO_UPDATE, g, r->flight.buffer, stored, (l->runtime->is_fsdp2 ? 28 : 34) * shard);
    set_launches(l, g->tensors.count);
    if (!keeps_weights_whole(l, r->block))
        return;
    sbp_flight gather = {.tensor = g->tensors.at[0],
                         .route = gather_route(
                             l, g, l->runtime->is_fsdp2 ? g->elements : g->trained, SBP_FOR_UPDATE),
                         .buffer = stored,
                         .into = stored};
    start(l, &gather, g);
    sbp_lower_finish(l, &gather);
}

void sbp_units_step_end(sbp_lowering *l)
{
    const sbp_parameter_buffers *own = l->stage->parameters.at;
    l->once = true;
    sbp_lower_phase(l, SBP_PHASE_REDUCE);
    for (const reduction *r = l->unreduced.at; r < SBP_END(l->unreduced); r++) {
        l->block = r->block;
        begin_reduction(l, r->group, r->block, SBP_NONE);
        sbp_units_drain(l);
    }
    sbp_lower_phase(l, SBP_PHASE_TOTAL);
    for (int i = 0; i < l->stage->parameters.count; i++)
        if (own[i].master >= 0)
            sbp_lower_sum_stages(l, own[i].tensor, own[i].gradient,
                                 l->out.buffers.at[own[i].moments].size_bytes / 8,
                                 &l->holding[own[i].tensor].stages);
    for (reduction *r = l->reduced.at; r < SBP_END(l->reduced); r++) {
        l->block = r->block;
        take_norm(l, r);
    }
    sbp_lower_totals(l);
    sbp_lower_phase(l, SBP_PHASE_UPDATE);
    for (const reduction *r = l->reduced.at; r < SBP_END(l->reduced); r++) {
        l->block = r->block;
        update(l, r);
    }
    l->unreduced.count = l->reduced.count = 0;
    l->once = false;
}
