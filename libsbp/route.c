#include "libsbp/route.h"

#include "libsbp/base/random.h"

const char *sbp_collective_name(sbp_collective collective)
{
    static const char *const names[] = {"slice",      "zero_fill",  "all_reduce", "reduce_scatter",
                                        "all_gather", "all_to_all", "exchange",   "send_receive"};
    return names[collective];
}

sbp_text sbp_step_text(const sbp_step *step)
{
    sbp_text text = sbp_text_of("%s", sbp_collective_name(step->collective));
    for (int a = 0, listed = 0; a < step->from.axes; a++)
        if (sbp_has(step->axes, a))
            sbp_text_add(&text, "%s%d", listed++ ? "," : "[", a);
    sbp_text_add(&text, "%s", step->axes ? "]" : "");
    return text;
}

int sbp_route_ranks(const sbp_route *route)
{
    int64_t highest = 0;
    for (int side = 0; side < 2; side++)
        for (int i = sbp_mesh_devices(&route->placement[side].mesh) - 1; i >= 0; i--)
            highest = sbp_max(highest, sbp_placement_rank(&route->placement[side], i));
    return (int)highest + 1;
}

sbp_shard sbp_route_shard(const sbp_route *route, int side, const sbp_layout *layout, int index)
{
    return index < 0 ? (sbp_shard){.shape.dims = 1}
                     : sbp_shard_of(&route->shape, &route->placement[side].mesh, layout, index);
}

static uint64_t mix(uint64_t digest, const int *values, int count)
{
    for (int i = 0; i < count; i++)
        digest = sbp_random(digest, (uint64_t)values[i]);
    return sbp_random(digest, (uint64_t)count);
}

uint64_t sbp_route_digest(const sbp_route *route)
{
    uint64_t digest = mix(route->dtype, route->from.on, route->from.axes);
    for (int d = 0; d < route->shape.dims; d++)
        digest = sbp_random(digest, (uint64_t)route->shape.extent[d]);
    for (int side = 0; side < 2; side++) {
        const sbp_placement *placement = &route->placement[side];
        digest = mix(digest, placement->mesh.size, placement->mesh.axes);
        for (int i = sbp_mesh_devices(&placement->mesh) - 1; i >= 0; i--)
            digest = sbp_random(digest, (uint64_t)sbp_placement_rank(placement, i));
    }
    for (const sbp_step *step = route->steps.at; step < SBP_END(route->steps); step++)
        digest = mix(digest + step->collective, step->to.on, step->to.axes);
    return digest;
}

sbp_route_buffers sbp_route_buffers_of(const sbp_route *route)
{
    sbp_route_buffers buffers = {0};
    int64_t width = sbp_dtype_bytes(route->dtype);
    for (int s = 0; s < route->steps.count; s++) {
        const sbp_step *step = &route->steps.at[s];
        buffers.scratch_bytes =
            sbp_max(buffers.scratch_bytes, sbp_step_scratch_elements(step) * width);
        if (s + 1 < route->steps.count)
            buffers.between_bytes[s % 2] =
                sbp_max(buffers.between_bytes[s % 2], step->to_elements * width);
    }
    return buffers;
}

sbp_stop sbp_stop_at(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout)
{
    sbp_shape largest = sbp_largest_shard(shape, mesh, layout);
    sbp_stop stop = {.layout = *layout,
                     .elements = sbp_shape_elements(&largest),
                     .broadcast = sbp_layout_axes(layout, SBP_BROADCAST),
                     .sum = sbp_layout_axes(layout, SBP_PARTIAL),
                     .max = sbp_layout_axes(layout, SBP_PARTIAL_MAX)};
    for (int d = 0; d < shape->dims && (d == 0 || largest.extent[d - 1] == 1); d++)
        stop.outer_dims |= 1U << d;
    return stop;
}

/* How two layouts differ. */
typedef struct {
    unsigned changed; /* axes */
    /* Unchanged axes that split a dimension after a changed axis did. Splits are nested, so their
     * ranks' ranges move too, and no plain collective will do. */
    unsigned disturbed;
    unsigned joined, cut; /* the dimensions that changed axes split before, and after */
} difference;

static difference compare(const sbp_layout *from, const sbp_layout *to)
{
    difference diff = {0};
    for (int a = 0; a < from->axes; a++) {
        int before = from->on[a];
        int after = to->on[a];
        if (before != after) {
            diff.changed |= 1U << a;
            diff.joined |= sbp_is_split(before) ? 1U << before : 0;
            diff.cut |= sbp_is_split(after) ? 1U << after : 0;
        } else if (sbp_is_split(before) && sbp_has(diff.joined | diff.cut, before)) {
            diff.disturbed |= 1U << a;
        }
    }
    return diff;
}

static bool all_in(unsigned axes, unsigned set)
{
    return (axes & ~set) == 0;
}

/* Steps that make or resolve partial values. */
static bool classify_partial(sbp_step *step, const sbp_stop *from, const sbp_stop *to,
                             const difference *diff)
{
    /* Sums and maxima do not commute, so a layout never holds both; and nothing makes maxima. */
    if (diff->disturbed || (from->max && (from->sum || to->sum)) || !all_in(to->max, from->max))
        return false;
    if (all_in(diff->changed, to->sum)) {
        step->collective = SBP_ZERO_FILL;
        return true;
    }
    bool gathers = diff->changed & to->broadcast;
    step->collective = gathers ? SBP_ALL_REDUCE : SBP_REDUCE_SCATTER;
    return all_in(diff->changed, from->sum | from->max) &&
           (!gathers || all_in(diff->changed, to->broadcast));
}

static void classify_move(sbp_step *step, const sbp_stop *from, const sbp_stop *to,
                          const difference *diff)
{
    bool nested = !diff->disturbed;
    if (nested && all_in(diff->changed, from->broadcast)) {
        step->collective = SBP_SLICE;
    } else if (nested && all_in(diff->changed, to->broadcast)) {
        step->collective = SBP_ALL_GATHER;
    } else if (nested && !(diff->changed & (from->broadcast | to->broadcast)) &&
               !(diff->joined & diff->cut)) {
        step->collective = SBP_ALL_TO_ALL;
    } else {
        /* Along an axis on which the source is broadcast, a rank's own side has all that it needs.
         */
        step->collective = SBP_EXCHANGE;
        step->axes = (diff->changed | diff->disturbed) & ~from->broadcast;
    }
}

/* Pieces cut along `dims` lie in a shard one after another, in the order of the peers, if that is
 * one of its outer dimensions. */
static bool scattered(unsigned dims, const sbp_stop *stop)
{
    return dims && ((dims & (dims - 1)) || dims & ~stop->outer_dims);
}

bool sbp_step_between(sbp_step *out, const sbp_stop *from, const sbp_stop *to)
{
    difference diff = compare(&from->layout, &to->layout);
    out->axes = diff.changed;
    if (!diff.changed)
        return false;
    if (from->sum == to->sum && from->max == to->max)
        classify_move(out, from, to, &diff);
    else if (!classify_partial(out, from, to, &diff))
        return false;
    out->from = from->layout;
    out->to = to->layout;
    out->from_elements = from->elements;
    out->to_elements = to->elements;
    bool exchange = out->collective == SBP_EXCHANGE;
    out->packs = !sbp_step_is_local(out) && (exchange || scattered(diff.cut, from));
    out->unpacks = !sbp_step_is_local(out) && (exchange || scattered(diff.joined, to));
    out->bytes = out->ns = out->side = 0;
    return true;
}

static unsigned split_dims(const sbp_layout *layout)
{
    unsigned dims = 0;
    for (int a = 0; a < layout->axes; a++)
        dims |= sbp_is_split(layout->on[a]) ? 1U << layout->on[a] : 0;
    return dims;
}

sbp_step sbp_step_across(const sbp_stop *from, const sbp_stop *to)
{
    return (sbp_step){.collective = SBP_SEND_RECEIVE,
                      .from = from->layout,
                      .to = to->layout,
                      .from_elements = from->elements,
                      .to_elements = to->elements,
                      .packs = scattered(split_dims(&to->layout), from),
                      .unpacks = scattered(split_dims(&from->layout), to)};
}

sbp_text sbp_route_text(const sbp_route *route)
{
    sbp_text text = sbp_text_of("%s -> %s by", sbp_layout_text(&route->from).text,
                                sbp_layout_text(&route->to).text);
    for (int s = 0; s < route->steps.count; s++)
        sbp_text_add(&text, "%s %s", s ? "," : "", sbp_step_text(&route->steps.at[s]).text);
    return text;
}
