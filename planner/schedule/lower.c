/* Lowers layouts to instructions. It walks the arrows of flow.h exactly as search.c charges them.
 * Each buffer is written once, by the instruction that makes it, so views and passed-on gradients
 * can share memory freely. Only the buffers that last the whole run are updated in place. */
#include <assert.h>

#include "planner/cost.h"
#include "planner/schedule/schedule.h"

const char *const sbp_purpose_names[] = {"forward", "backward", "gradient",
                                         "reduce",  "update",   NULL};

enum { NONE = -1 };

/* A tensor in some layout, or its gradient. */
typedef struct {
    int buffer;
    sbp_layout layout;
} value;

/* Where a tensor is, as the walk stands. */
typedef struct {
    value kept, hub;
    value hub_again; /* in backward */
    value gradient;  /* in the dual of the hub, or of its one consumer's layout */
    int gradients_due;
} whereabouts;

typedef struct {
    const sbp_space *space;
    const sbp_graph *graph;
    const sbp_mesh *mesh;
    const sbp_device_rates *device;
    const sbp_layouts *layouts;
    const sbp_map *prescribed;
    whereabouts *at;
    sbp_schedule out;
} lowering;

typedef struct {
    int tensor, purpose;
    sbp_layout from, to;
} route_key;

void sbp_prescribe_route(sbp_map *prescribed, int tensor, sbp_purpose purpose,
                         const sbp_route *route)
{
    route_key key = {tensor, (int)purpose, route->from, route->to};
    *sbp_map_slot(prescribed, &key, sizeof key) = (void *)route;
}

static int new_buffer(lowering *l, int64_t elements, sbp_dtype dtype, sbp_use use)
{
    *SBP_PUSH(l->space->arena, l->out.buffers) =
        (sbp_buffer){.size_bytes = elements * sbp_dtype_bytes(dtype), .use = use};
    return l->out.buffers.count - 1;
}

static int64_t elements_of(const lowering *l, int t, const sbp_layout *layout)
{
    return sbp_largest_elements(&l->graph->tensors.at[t].shape, l->mesh, layout);
}

static value new_value(lowering *l, int t, sbp_layout layout)
{
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    return (value){new_buffer(l, elements_of(l, t, &layout), dtype, SBP_USE_ACTIVATIONS), layout};
}

static sbp_instruction instruction(sbp_action action, int op, int tensor)
{
    sbp_instruction made = {.action = action, .op = op, .tensor = tensor};
    for (int slot = 0; slot < SBP_SLOTS; slot++)
        made.buffer[slot] = NONE;
    return made;
}

static sbp_instruction *emit(lowering *l, const sbp_instruction *made)
{
    sbp_instruction *emitted = SBP_PUSH(l->space->arena, l->out.instructions);
    *emitted = *made;
    return emitted;
}

/* A kernel over one tensor. The result holds until the next instruction is emitted. */
static sbp_instruction *emit_pass(lowering *l, sbp_action action, sbp_pass pass, int t, value in,
                                  int out)
{
    sbp_instruction made = instruction(action, NONE, t);
    sbp_dtype dtype = t == l->graph->loss ? SBP_FP32 : l->graph->tensors.at[t].dtype;
    made.layout = in.layout;
    made.buffer[SBP_SLOT_IN] = in.buffer;
    made.buffer[SBP_SLOT_OUT] = out;
    made.ns = sbp_cost_pass(l->device, pass, elements_of(l, t, &in.layout), dtype);
    return emit(l, &made);
}

/* Ends in buffer `into`, or a new one. If the source is `expendable`, all-reduces work in place. */
static int emit_route(lowering *l, int t, const sbp_route *route, int buffer, int into,
                      bool expendable)
{
    for (int s = 0; s < route->steps.count; s++) {
        const sbp_step *step = &route->steps.at[s];
        sbp_instruction made = instruction(SBP_DO_RESHARD_BEGIN, NONE, t);
        made.route = route;
        made.step = s;
        made.ns = step->ns;
        made.buffer[SBP_SLOT_IN] = buffer;
        if (s == route->steps.count - 1 && into != NONE)
            buffer = into;
        else if (step->collective != SBP_ALL_REDUCE || (s == 0 && !expendable))
            buffer = new_buffer(l, step->to_elements, route->dtype, SBP_USE_ACTIVATIONS);
        made.buffer[SBP_SLOT_OUT] = buffer;
        if (sbp_step_scratch_elements(step))
            made.buffer[SBP_SLOT_SCRATCH] =
                new_buffer(l, sbp_step_scratch_elements(step), route->dtype, SBP_USE_ACTIVATIONS);
        emit(l, &made);
        made.action = SBP_DO_RESHARD_END;
        made.ns = 0;
        emit(l, &made);
    }
    return buffer;
}

static value move(lowering *l, int t, value from, sbp_layout to, sbp_purpose purpose)
{
    if (sbp_layout_equal(&from.layout, &to))
        return from;
    route_key key = {t, (int)purpose, from.layout, to};
    const sbp_route *route = l->prescribed ? sbp_map_find(l->prescribed, &key, sizeof key) : NULL;
    if (!route)
        route = sbp_router_route(purpose == SBP_FOR_REDUCE ? sbp_space_gradient_router(l->space, t)
                                                           : l->space->router[t],
                                 &from.layout, &to);
    assert(route);
    int64_t count = purpose < SBP_FOR_REDUCE ? l->space->request->accumulation : 1;
    *SBP_PUSH(l->space->arena, l->out.moves) = (sbp_move){t, purpose, route, count};
    int into = purpose == SBP_FOR_UPDATE ? l->out.parameter[t].stored : NONE;
    return (value){emit_route(l, t, route, from.buffer, into, purpose == SBP_FOR_REDUCE), to};
}

static sbp_layout dual(const lowering *l, sbp_layout layout)
{
    return sbp_layout_dual(&layout, l->mesh);
}

static void allocate_parameter(lowering *l, int t)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    sbp_parameter_buffers *own = &l->out.parameter[t];
    own->stored = new_buffer(l, elements_of(l, t, &layout[SBP_AT_SOURCE]), dtype, SBP_USE_WEIGHTS);
    if (!l->space->flow.tensor[t].is_trained)
        return;
    int64_t state = elements_of(l, t, &layout[SBP_AT_STATE]);
    bool is_master =
        dtype == SBP_FP32 && sbp_layout_equal(&layout[SBP_AT_SOURCE], &layout[SBP_AT_STATE]);
    own->gradient =
        new_buffer(l, elements_of(l, t, &layout[SBP_AT_GRADIENT]), SBP_FP32, SBP_USE_GRADIENTS);
    own->master = is_master ? own->stored : new_buffer(l, state, SBP_FP32, SBP_USE_OPTIMIZER);
    own->moments = new_buffer(l, 2 * state, SBP_FP32, SBP_USE_OPTIMIZER);
}

/* Takes a tensor that has just come into being on to its hub. */
static void publish(lowering *l, int t, value made)
{
    whereabouts *at = &l->at[t];
    at->kept = move(l, t, made, l->layouts->tensor[t][SBP_AT_KEPT], SBP_FOR_FORWARD);
    at->hub = move(l, t, at->kept, l->layouts->tensor[t][SBP_AT_HUB], SBP_FOR_FORWARD);
    l->out.buffers.at[at->kept.buffer].is_result |= l->space->flow.tensor[t].is_result;
}

/* Inputs and parameters come into being at their first use. */
static value fetch(lowering *l, int t, sbp_layout layout)
{
    if (l->at[t].hub.buffer == NONE) {
        value source = {l->out.parameter[t].stored, l->layouts->tensor[t][SBP_AT_SOURCE]};
        if (l->graph->tensors.at[t].kind == SBP_TENSOR_INPUT) {
            source = new_value(l, t, source.layout);
            sbp_instruction load = instruction(SBP_DO_LOAD, NONE, t);
            load.layout = source.layout;
            load.buffer[SBP_SLOT_OUT] = source.buffer;
            emit(l, &load);
        }
        publish(l, t, source);
    }
    return move(l, t, l->at[t].hub, layout, SBP_FOR_FORWARD);
}

static void emit_kernel(lowering *l, sbp_instruction *kernel)
{
    const sbp_op *op = &l->graph->ops.at[kernel->op];
    sbp_shape local[SBP_MAX_OPERANDS];
    for (int o = 0; o < op->rule->operands; o++)
        local[o] =
            sbp_largest_shard(&op->rule->shape[o], l->mesh, &l->layouts->op[kernel->op].layout[o]);
    if (op->def->scratch_floats)
        kernel->buffer[SBP_SLOT_SCRATCH] =
            new_buffer(l, op->def->scratch_floats(local), SBP_FP32, SBP_USE_ACTIVATIONS);
    kernel->ns = kernel->action == SBP_DO_FORWARD
                     ? sbp_cost_forward(l->device, l->graph, op, local)
                     : sbp_cost_backward(l->device, l->graph, op, local,
                                         l->space->flow.op[kernel->op].computed);
    emit(l, kernel);
}

static void lower_forward(lowering *l, int index)
{
    const sbp_op *op = &l->graph->ops.at[index];
    const sbp_layout *layout = l->layouts->op[index].layout;
    sbp_instruction kernel = instruction(SBP_DO_FORWARD, index, NONE);
    for (int o = 0; o < op->rule->operands; o++)
        kernel.buffer[o] = o < op->rule->inputs ? fetch(l, op->tensor[o], layout[o]).buffer
                           : op->def->is_view   ? kernel.buffer[0]
                                                : new_value(l, op->tensor[o], layout[o]).buffer;
    if (!op->def->is_view)
        emit_kernel(l, &kernel);
    for (int o = op->rule->inputs; o < op->rule->operands; o++) {
        int t = op->tensor[o];
        value made = {kernel.buffer[o], layout[o]};
        if (t == l->graph->loss)
            emit_pass(l, SBP_DO_ADD_LOSS, SBP_PASS_ACCUMULATE, t, made, l->out.totals);
        publish(l, t, made);
    }
}

/* Takes one consumer's gradient for tensor `t`. A parameter's last one sends the sum to its buffer.
 */
static void deliver(lowering *l, int t, value gradient)
{
    const sbp_tensor_flow *flow = &l->space->flow.tensor[t];
    const sbp_layout *layout = l->layouts->tensor[t];
    whereabouts *at = &l->at[t];
    if (flow->has_hub || !flow->is_trained)
        gradient = move(l, t, gradient, dual(l, layout[SBP_AT_HUB]), SBP_FOR_GRADIENT);
    if (at->gradient.buffer != NONE) {
        value sum = new_value(l, t, gradient.layout);
        emit_pass(l, SBP_DO_SUM, SBP_PASS_SUM, t, gradient, sum.buffer)->buffer[SBP_SLOT_OTHER] =
            at->gradient.buffer;
        gradient = sum;
    }
    at->gradient = gradient;
    if (--at->gradients_due == 0 && flow->is_trained) {
        gradient = move(l, t, gradient, layout[SBP_AT_GRADIENT], SBP_FOR_GRADIENT);
        emit_pass(l, SBP_DO_ACCUMULATE, SBP_PASS_ACCUMULATE, t, gradient,
                  l->out.parameter[t].gradient);
    }
}

/* The gradient of an op's output, in the dual of the layout in which it was produced. */
static int collect(lowering *l, int t)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    value gradient = move(l, t, l->at[t].gradient, dual(l, layout[SBP_AT_KEPT]), SBP_FOR_GRADIENT);
    return move(l, t, gradient, dual(l, layout[SBP_AT_SOURCE]), SBP_FOR_GRADIENT).buffer;
}

/* A saved operand, brought back from its kept copy. */
static int recall(lowering *l, int t, sbp_layout layout, bool is_input)
{
    whereabouts *at = &l->at[t];
    if (is_input && at->hub_again.buffer == NONE)
        at->hub_again = move(l, t, at->kept, at->hub.layout, SBP_FOR_BACKWARD);
    return move(l, t, is_input ? at->hub_again : at->kept, layout, SBP_FOR_BACKWARD).buffer;
}

static void lower_backward(lowering *l, int index)
{
    const sbp_op *op = &l->graph->ops.at[index];
    const sbp_op_flow *flow = &l->space->flow.op[index];
    const sbp_layout *layout = l->layouts->op[index].layout;
    int inputs = op->rule->inputs;
    sbp_instruction kernel = instruction(SBP_DO_BACKWARD, index, NONE);
    int *gradient = &kernel.buffer[SBP_SLOT_GRADIENTS];
    for (int o = op->rule->operands - 1; o >= 0; o--) {
        int t = op->tensor[o];
        if (o >= inputs && l->space->flow.tensor[t].has_gradient)
            gradient[o] = collect(l, t);
        if (sbp_has(flow->saved, o))
            kernel.buffer[o] = recall(l, t, layout[o], o < inputs);
        if (sbp_has(flow->computed, o))
            gradient[o] = new_value(l, t, layout[o]).buffer;
    }
    if (flow->computed)
        emit_kernel(l, &kernel);
    for (int i = 0; i < inputs; i++)
        if (sbp_has(flow->wanted, i))
            deliver(l, op->tensor[i],
                    (value){gradient[sbp_has(flow->computed, i) ? i : inputs], dual(l, layout[i])});
}

static void lower_micro_batch(lowering *l)
{
    int loss = l->graph->loss;
    for (int o = 0; o < l->graph->ops.count; o++)
        lower_forward(l, o);
    l->out.phase_start[SBP_PHASE_BACKWARD] = l->out.instructions.count;
    if (loss < 0)
        return;
    value seed = l->at[loss].gradient =
        new_value(l, loss, dual(l, l->layouts->tensor[loss][SBP_AT_HUB]));
    emit_pass(l, SBP_DO_SEED, SBP_PASS_FILL, loss, (value){NONE, seed.layout}, seed.buffer);
    for (int o = l->graph->ops.count - 1; o >= 0; o--)
        if (l->space->flow.op[o].wanted)
            lower_backward(l, o);
}

static void lower_reduce(lowering *l)
{
    for (int t = 0; t < l->graph->tensors.count; t++) {
        if (!l->space->flow.tensor[t].is_trained)
            continue;
        const sbp_layout *layout = l->layouts->tensor[t];
        value buffer = {l->out.parameter[t].gradient, layout[SBP_AT_GRADIENT]};
        l->at[t].gradient = move(l, t, buffer, layout[SBP_AT_STATE], SBP_FOR_REDUCE);
        emit_pass(l, SBP_DO_SQUARE, SBP_PASS_SQUARE, t, l->at[t].gradient, l->out.totals);
    }
    if (l->graph->loss >= 0)
        emit_route(l, NONE, sbp_space_totals_route(l->space), l->out.totals, NONE, true);
}

static void lower_update(lowering *l, int t)
{
    const sbp_layout *layout = l->layouts->tensor[t];
    const sbp_parameter_buffers *own = &l->out.parameter[t];
    value weights = {own->master, layout[SBP_AT_STATE]};
    int narrow = NONE;
    if (l->graph->tensors.at[t].dtype != SBP_FP32) {
        bool in_place = sbp_layout_equal(&weights.layout, &layout[SBP_AT_SOURCE]);
        narrow = weights.buffer = in_place ? own->stored : new_value(l, t, weights.layout).buffer;
    }
    sbp_instruction *update =
        emit_pass(l, SBP_DO_UPDATE, SBP_PASS_UPDATE, t, l->at[t].gradient, own->master);
    update->buffer[SBP_SLOT_OTHER] = own->moments;
    update->buffer[SBP_SLOT_NARROW] = narrow;
    move(l, t, weights, layout[SBP_AT_SOURCE], SBP_FOR_UPDATE);
}

sbp_schedule sbp_schedule_of(const sbp_space *space, const sbp_layouts *layouts,
                             const sbp_map *prescribed)
{
    const sbp_request *request = space->request;
    int tensors = request->graph->tensors.count;
    sbp_arena *scratch = sbp_arena_child(space->arena);
    lowering l = {space,
                  request->graph,
                  &request->mesh,
                  &request->cluster.device,
                  layouts,
                  prescribed,
                  .at = SBP_NEW(scratch, whereabouts, tensors)};
    l.out.parameter = SBP_NEW(space->arena, sbp_parameter_buffers, tensors);
    l.out.totals = l.graph->loss >= 0 ? new_buffer(&l, 2, SBP_FP32, SBP_USE_OPTIMIZER) : NONE;
    for (int t = 0; t < tensors; t++) {
        l.at[t].hub.buffer = l.at[t].hub_again.buffer = l.at[t].gradient.buffer = NONE;
        l.at[t].gradients_due = space->flow.tensor[t].gradient_uses;
        l.out.parameter[t] = (sbp_parameter_buffers){NONE, NONE, NONE, NONE};
        if (l.graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER)
            allocate_parameter(&l, t);
    }
    lower_micro_batch(&l);
    l.out.phase_start[SBP_PHASE_REDUCE] = l.out.instructions.count;
    lower_reduce(&l);
    l.out.phase_start[SBP_PHASE_UPDATE] = l.out.instructions.count;
    for (int t = 0; t < tensors; t++)
        if (space->flow.tensor[t].is_trained)
            lower_update(&l, t);
    l.out.phase_start[SBP_PHASES] = l.out.instructions.count;

    sbp_schedule_place(&l.out, scratch);
    sbp_schedule_time(&l.out, space);
    sbp_arena_free(scratch);
    return l.out;
}
