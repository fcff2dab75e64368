/* Ring attention. Each device works on one piece of the keys and values while the next arrives, so
 * their all-gather runs under the kernel, and only two pieces are held at a time. In backward their
 * gradient goes round with them. */
#include "planner/schedule/lowering.h"

static const sbp_route *ring_of(const sbp_lowering *l, int index, int input, bool is_gradient)
{
    const sbp_op *op = &l->graph->ops.at[index];
    int t = op->tensor[input];
    sbp_router *router = l->space->router[t];
    if (!sbp_may_ring(l->space->request, op, input))
        return NULL;
    return sbp_router_ring(router, sbp_router_index(router, &l->layouts->tensor[t][SBP_AT_HUB]),
                           sbp_router_index(router, &l->layouts->op[index].layout[input]),
                           is_gradient);
}

static int two_pieces(sbp_lowering *l, const sbp_route *route)
{
    const sbp_step *step = route->steps.at;
    int64_t piece = sbp_min(step->from_elements, step->to_elements);
    return sbp_lower_buffer(l, 2 * piece, route->dtype, SBP_USE_WORKING);
}

static void begin(sbp_lowering *l, sbp_flight flight, sbp_purpose purpose)
{
    flight.stream = SBP_STREAM_RING;
    sbp_lower_record(l, flight.tensor, flight.route, purpose);
    sbp_lower_start(l, &flight);
    *SBP_PUSH(l->scratch, l->rings) = flight;
}

sbp_resident sbp_lower_input(sbp_lowering *l, int op, int input, sbp_resident from,
                             sbp_purpose purpose)
{
    int t = l->graph->ops.at[op].tensor[input];
    const sbp_route *route = ring_of(l, op, input, false);
    if (!route)
        return sbp_lower_move(l, t, from, l->layouts->op[op].layout[input], purpose);
    int pieces = two_pieces(l, route);
    begin(l, (sbp_flight){.tensor = t, .route = route, .buffer = from.buffer, .into = pieces},
          purpose);
    return (sbp_resident){pieces, route->to};
}

int sbp_lower_input_gradient(sbp_lowering *l, int op, int input, sbp_resident *arrived)
{
    int t = l->graph->ops.at[op].tensor[input];
    const sbp_layout *layout = &l->layouts->op[op].layout[input];
    const sbp_route *route = ring_of(l, op, input, true);
    *arrived = sbp_lower_value(l, t, route ? route->to : sbp_layout_dual(layout, l->mesh));
    if (!route)
        return arrived->buffer;
    int pieces = two_pieces(l, route);
    begin(l, (sbp_flight){.tensor = t, .route = route, .buffer = pieces, .into = arrived->buffer},
          SBP_FOR_GRADIENT);
    return pieces;
}

void sbp_lower_end_rings(sbp_lowering *l)
{
    for (int i = 0; i < l->rings.count; i++)
        sbp_lower_finish(l, &l->rings.at[i]);
    l->rings.count = 0;
}
