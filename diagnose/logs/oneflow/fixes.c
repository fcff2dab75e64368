/* Fixes, as OneFlow's calls. */
#include <inttypes.h>

#include "diagnose/logs/oneflow/oneflow.h"
#include "diagnose/logs/scan.h"

static const char *state_code(sbp_arena *arena, int state)
{
    if (sbp_is_split(state))
        return sbp_print(arena, "flow.sbp.split(%d)", state);
    return state == SBP_BROADCAST ? "flow.sbp.broadcast" : "flow.sbp.partial_sum";
}

static const char *states_code(sbp_arena *arena, const sbp_layout *layout)
{
    const char *states = "";
    for (int a = 0; a < layout->axes; a++)
        states = sbp_join(arena, states, ", ", state_code(arena, layout->on[a]));
    return states;
}

const char *sbp_to_global(sbp_arena *arena, const char *name, const char *placement,
                          const sbp_layout *layout)
{
    const char *arguments = placement ? sbp_print(arena, "placement=%s", placement) : "";
    if (layout)
        arguments = sbp_join(arena, arguments, ", ",
                             sbp_print(arena, "sbp=[%s]", states_code(arena, layout)));
    char *variable = sbp_print(arena, "%s", name);
    for (char *c = variable; *c; c++)
        if (!sbp_is_identifier_part(*c))
            *c = '_';
    return sbp_print(arena, "%s = %s.to_global(%s)", variable, variable, arguments);
}

static const char *layout_text(const sbp_case *c, const sbp_layout *layout,
                               const sbp_spec_order *order)
{
    (void)order;
    return sbp_print(c->arena, "%s", sbp_layout_text(layout).text);
}

static const char *reshard(const sbp_case *c, const char *tensor, const sbp_layout *layout,
                           const sbp_spec_order *order)
{
    (void)order;
    return sbp_to_global(c->arena, tensor, NULL, layout);
}

/* Where the way out of a layout is what fails, the tensor must never have it. */
static const char *declare(const sbp_case *c, const sbp_layout *layout)
{
    if (c->incident->layout[1].axes)
        return sbp_print(c->arena, "sbp = [%s]", states_code(c->scratch, layout));
    return sbp_to_global(c->arena, "x", NULL, layout);
}

/* The amounts start at the last dimension. */
static const char *pad(const sbp_case *c, const sbp_shape *from, const sbp_shape *to)
{
    const char *amounts = "";
    for (int d = from->dims - 1; d >= 0; d--)
        amounts = sbp_join(c->scratch, amounts, ", ",
                           sbp_print(c->scratch, "0, %" PRId64, to->extent[d] - from->extent[d]));
    return sbp_print(c->arena, "x = flow.nn.functional.pad(x, (%s))", amounts);
}

/* nn.Graph's slice boxing aborts on most reshards of an uneven split on several axes. */
const sbp_log_dialect sbp_oneflow_log = {
    .name = "oneflow",
    .title = "OneFlow",
    .axis = "mesh axis",
    .axes = "mesh axes",
    .splits = SBP_SPLITS_FILLED,
    .layout = layout_text,
    .reshard = reshard,
    .declare = declare,
    .pad = pad,
    .replicate = "x = x.to_global(sbp=[flow.sbp.broadcast] * len(x.sbp))"};
