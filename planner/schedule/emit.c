/* Buffers, instructions and reshards, as lowering makes them. */
#include <assert.h>
#include <math.h>

#include "planner/schedule/lowering.h"

const char *const sbp_purpose_names[] = {"forward", "backward", "gradient",
                                         "reduce",  "update",   NULL};

const char *const sbp_use_names[SBP_USES] = {"weights", "gradients", "optimizer", "activations",
                                             "working"};

enum { LAUNCHES_OF_A_COLLECTIVE = 2 }; /* what it takes of a host that runs Python */

typedef struct {
    int tensor, purpose;
    sbp_layout from, to;
} route_key;

void sbp_prescribe_route(sbp_map *prescribed, int tensor, sbp_purpose purpose,
                         const sbp_route *route)
{
    route_key key = {
        .tensor = tensor, .purpose = (int)purpose, .from = route->from, .to = route->to};
    *sbp_map_slot(prescribed, &key, sizeof key) = (void *)route;
}

void sbp_lower_phase(sbp_lowering *l, sbp_phase phase)
{
    for (; phase <= SBP_PHASES; phase++)
        l->out.chunk[l->chunk].phase_start[phase] = l->out.instructions.count;
}

int sbp_lower_buffer(sbp_lowering *l, int64_t elements, sbp_dtype dtype, sbp_use use)
{
    double factor = l->space->request->software.constant[SBP_ACTIVATION_FACTOR];
    if (use >= SBP_USE_ACTIVATIONS && factor != 1)
        elements = (int64_t)fmin(factor * (double)elements, 1e18);
    *SBP_PUSH(l->arena, l->out.buffers) =
        (sbp_buffer){.size_bytes = elements * sbp_dtype_bytes(dtype),
                     .use = use,
                     .block = l->block,
                     .within = SBP_NONE};
    return l->out.buffers.count - 1;
}

int64_t sbp_lower_elements(const sbp_lowering *l, int t, const sbp_layout *layout)
{
    return sbp_tensor_elements(&l->graph->tensors.at[t], l->mesh, layout);
}

int64_t sbp_lower_parts(const sbp_lowering *l, int t)
{
    const sbp_tensor *tensor = &l->graph->tensors.at[t];
    bool is_logits = tensor->kind == SBP_TENSOR_ACTIVATION && tensor->shape.dims > 0 &&
                     tensor->role[tensor->shape.dims - 1] == SBP_ROLE_VOCABULARY;
    return is_logits ? sbp_max(1, l->space->request->software.loss_chunks) : 1;
}

sbp_resident sbp_lower_value(sbp_lowering *l, int t, sbp_layout layout)
{
    int64_t elements = sbp_lower_elements(l, t, &layout);
    if (l->runtime)
        elements /= sbp_lower_parts(l, t);
    return (sbp_resident){
        sbp_lower_buffer(l, elements, l->graph->tensors.at[t].dtype, SBP_USE_WORKING), layout};
}

sbp_instruction sbp_lower_blank(sbp_action action, int op, int tensor)
{
    sbp_instruction made = {.action = action, .op = op, .tensor = tensor, .launches = 1};
    for (int slot = 0; slot < SBP_SLOTS; slot++)
        made.buffer[slot] = SBP_NONE;
    return made;
}

bool sbp_instruction_writes(const sbp_instruction *instruction, const sbp_graph *graph, int slot)
{
    if (slot == SBP_SLOT_SCRATCH)
        return true;
    if (instruction->op < 0)
        return slot >= SBP_SLOT_OUT ||
               ((instruction->action == SBP_DO_UPDATE || instruction->action == SBP_DO_FACTOR) &&
                slot == SBP_SLOT_OTHER);
    int inputs = graph->ops.at[instruction->op].rule->inputs;
    return instruction->action == SBP_DO_FORWARD
               ? slot >= inputs
               : slot >= SBP_SLOT_GRADIENTS && slot < SBP_SLOT_GRADIENTS + inputs;
}

sbp_instruction *sbp_lower_emit(sbp_lowering *l, const sbp_instruction *made)
{
    sbp_instruction *emitted = SBP_PUSH(l->arena, l->out.instructions);
    *emitted = *made;
    emitted->once = l->once;
    emitted->block = l->block;
    return emitted;
}

sbp_instruction *sbp_lower_pass(sbp_lowering *l, sbp_action action, sbp_pass pass, int t,
                                sbp_resident in, int out)
{
    sbp_instruction made = sbp_lower_blank(action, SBP_NONE, t);
    sbp_dtype dtype = t == l->graph->loss ? SBP_FP32 : l->graph->tensors.at[t].dtype;
    made.layout = in.layout;
    made.buffer[SBP_SLOT_IN] = in.buffer;
    made.buffer[SBP_SLOT_OUT] = out;
    made.ns = sbp_cost_pass(l->device, pass, sbp_lower_elements(l, t, &in.layout), dtype);
    return sbp_lower_emit(l, &made);
}

void sbp_lower_record(sbp_lowering *l, int t, const sbp_route *route, sbp_purpose purpose)
{
    int64_t count = purpose < SBP_FOR_REDUCE ? l->space->request->accumulation : 1;
    *SBP_PUSH(l->arena, l->out.moves) = (sbp_move){.tensor = t,
                                                   .purpose = purpose,
                                                   .route = route,
                                                   .count = count,
                                                   .stage = (int)(l->stage - l->out.stage)};
}

const sbp_route *sbp_lower_route(sbp_lowering *l, int t, sbp_layout from, sbp_layout to,
                                 sbp_purpose purpose)
{
    if (sbp_layout_equal(&from, &to))
        return NULL;
    route_key key = {.tensor = t, .purpose = (int)purpose, .from = from, .to = to};
    const sbp_route *route = l->prescribed ? sbp_map_find(l->prescribed, &key, sizeof key) : NULL;
    if (!route)
        route = sbp_router_route(purpose == SBP_FOR_REDUCE ? sbp_space_gradient_router(l->space, t)
                                                           : l->space->router[t],
                                 &from, &to);
    assert(route);
    sbp_lower_record(l, t, route, purpose);
    return route;
}

static void begin_step(sbp_lowering *l, sbp_flight *f, int s)
{
    const sbp_route *route = f->route;
    const sbp_step *step = &route->steps.at[s];
    sbp_instruction *made = &f->begun;
    *made = sbp_lower_blank(SBP_DO_RESHARD_BEGIN, SBP_NONE, f->tensor);
    made->route = route;
    made->step = s;
    made->transfer = l->out.transfers++;
    made->stream = f->stream;
    made->purpose = f->purpose;
    made->launches = sbp_step_is_local(step) ? 1 : LAUNCHES_OF_A_COLLECTIVE;
    made->ns = step->ns;
    made->buffer[SBP_SLOT_IN] = f->buffer;
    if (step->collective == SBP_SEND_RECEIVE ||
        (s == route->steps.count - 1 && f->into != SBP_NONE))
        f->buffer = f->into;
    else if (step->collective != SBP_ALL_REDUCE || (s == 0 && !f->expendable))
        f->buffer = sbp_lower_buffer(l, step->to_elements, route->dtype, SBP_USE_WORKING);
    made->buffer[SBP_SLOT_OUT] = f->buffer;
    if (sbp_step_scratch_elements(step) && f->stream != SBP_STREAM_RING)
        made->buffer[SBP_SLOT_SCRATCH] =
            sbp_lower_buffer(l, sbp_step_scratch_elements(step), route->dtype, SBP_USE_WORKING);
    sbp_lower_emit(l, made);
}

void sbp_lower_start(sbp_lowering *l, sbp_flight *flight)
{
    if (flight->route && flight->route->steps.count)
        begin_step(l, flight, 0);
}

bool sbp_lower_advance(sbp_lowering *l, sbp_flight *flight)
{
    while (flight->begun.action == SBP_DO_RESHARD_BEGIN) {
        int next = flight->begun.step + 1;
        flight->begun.action = SBP_DO_RESHARD_END;
        flight->begun.ns = 0;
        flight->begun.launches = 0;
        sbp_lower_emit(l, &flight->begun);
        if (next == flight->route->steps.count)
            break;
        begin_step(l, flight, next);
        if (!sbp_step_is_local(&flight->route->steps.at[next]))
            return true;
    }
    return false;
}

int sbp_lower_finish(sbp_lowering *l, sbp_flight *flight)
{
    while (sbp_lower_advance(l, flight))
        continue;
    return flight->buffer;
}

static bool communicates(const sbp_route *route)
{
    bool found = false;
    for (int s = 0; route && s < route->steps.count; s++)
        found |= !sbp_step_is_local(&route->steps.at[s]);
    return found;
}

sbp_resident sbp_lower_move(sbp_lowering *l, int t, sbp_resident from, sbp_layout to,
                            sbp_purpose purpose)
{
    sbp_flight flight = {.tensor = t,
                         .route = sbp_lower_route(l, t, from.layout, to, purpose),
                         .buffer = from.buffer,
                         .purpose = purpose,
                         .into =
                             purpose == SBP_FOR_UPDATE ? sbp_lower_own(l, t)->stored : SBP_NONE};
    if (l->out.buffers.at[from.buffer].use == SBP_USE_WEIGHTS && purpose != SBP_FOR_UPDATE &&
        communicates(flight.route))
        flight.stream = SBP_STREAM_GATHER;
    const sbp_tensor *tensor = &l->graph->tensors.at[t];
    if (flight.route && tensor->is_fused && purpose == SBP_FOR_FORWARD)
        l->unfusing_ns += sbp_cost_unfusing(l->device, sbp_lower_elements(l, t, &from.layout),
                                            sbp_lower_elements(l, t, &to), tensor->dtype);
    sbp_lower_start(l, &flight);
    return (sbp_resident){sbp_lower_finish(l, &flight), to};
}
