/* Dijkstra's algorithm over the layouts of the source placement, and those of the target if that is
 * another. The two are joined by one step that sends slices across. The planner's router finds the
 * same routes on one mesh, for all pairs at once; this needs no table, so it takes 8 axes. */
#include "planner/reshard/router.h"

#include "planner/solver/problem.h"

/* The most layouts of one placement that are searched in full. Every pair of them is priced. */
enum { MOST_ALONE = 1500, MOST_WITH_CROSSING = 256, SAMPLED_RANKS = 16 };

typedef struct {
    sbp_stop stop;
    int side;
    int64_t ns;
    int previous;
    bool settled;
} node;

typedef struct {
    sbp_route *route;
    sbp_arena *arena;
    sbp_topology topology[2];
    sbp_crossing crossing;
    bool crosses;
    SBP_LIST(node) nodes;
} search;

/* Without `all`, an axis is B, as it is at an end, or split along the longest dimension. */
static bool is_worth_trying(const search *s, int side, int axis, int state, bool all)
{
    const sbp_route *route = s->route;
    bool at_start = (side == 0) && route->from.on[axis] == state;
    bool at_goal = (side == 1 || !s->crosses) && route->to.on[axis] == state;
    if (at_start || at_goal || state == SBP_BROADCAST)
        return true;
    if (route->placement[side].mesh.size[axis] == 1 || state == SBP_PARTIAL_MAX)
        return false;
    bool reduces = side == 0 && s->crosses && sbp_is_partial(route->from.on[axis]);
    int longest = 0;
    for (int d = 1; d < route->shape.dims; d++)
        if (route->shape.extent[d] > route->shape.extent[longest])
            longest = d;
    return all ? sbp_is_split(state) || !s->crosses : reduces && state == longest;
}

static void add_nodes(search *s, int side, sbp_layout layout, int axis, bool all)
{
    const sbp_mesh *mesh = &s->route->placement[side].mesh;
    if (axis == mesh->axes) {
        *SBP_PUSH(s->arena, s->nodes) = (node){.stop = sbp_stop_at(&s->route->shape, mesh, &layout),
                                               .side = side,
                                               .ns = SBP_FORBIDDEN,
                                               .previous = -1};
        return;
    }
    for (layout.on[axis] = SBP_PARTIAL_MAX; layout.on[axis] < s->route->shape.dims;
         layout.on[axis]++)
        if (is_worth_trying(s, side, axis, layout.on[axis], all))
            add_nodes(s, side, layout, axis + 1, all);
}

static void add_side(search *s, int side, const sbp_cluster *cluster)
{
    const sbp_placement *placement = &s->route->placement[side];
    int64_t layouts = 1;
    for (int a = 0; a < placement->mesh.axes; a++)
        layouts *= placement->mesh.size[a] > 1 ? s->route->shape.dims + (s->crosses ? 1 : 2) : 1;
    s->topology[side] = (sbp_topology){
        .arena = s->arena, .cluster = *cluster, .mesh = placement->mesh, .ranks = placement->ranks};
    add_nodes(s, side, (sbp_layout){.axes = placement->mesh.axes}, 0,
              layouts <= (s->crosses ? MOST_WITH_CROSSING : MOST_ALONE));
}

static int find_node(const search *s, int side, const sbp_layout *layout)
{
    int n = 0;
    while (s->nodes.at[n].side != side || !sbp_layout_equal(&s->nodes.at[n].stop.layout, layout))
        n++;
    return n;
}

static bool priced_step(sbp_step *out, search *s, const node *from, const node *to, int sampled)
{
    if (from->side == to->side) {
        if (!sbp_step_between(out, &from->stop, &to->stop))
            return false;
        out->side = from->side;
        sbp_topology_price(&s->topology[from->side], out, s->route->dtype);
        return true;
    }
    if (from->side == 1 || from->stop.sum || from->stop.max || to->stop.sum || to->stop.max)
        return false;
    *out = sbp_step_across(&from->stop, &to->stop);
    sbp_crossing_price(&s->crossing, out, sampled);
    return true;
}

static bool find_path(search *s, int start, int goal)
{
    node *nodes = s->nodes.at;
    int64_t whole = sbp_shape_elements(&s->route->shape);
    bool may_gather = nodes[start].stop.elements == whole || nodes[goal].stop.elements == whole;
    nodes[start].ns = 0;
    for (int at = start; at != goal;) {
        int next = goal;
        nodes[at].settled = true;
        for (int n = 0; n < s->nodes.count; n++) {
            sbp_step step;
            if (nodes[n].settled || (nodes[n].stop.elements == whole && !may_gather))
                continue;
            if (priced_step(&step, s, &nodes[at], &nodes[n], SAMPLED_RANKS) &&
                nodes[at].ns + step.ns < nodes[n].ns) {
                nodes[n].ns = nodes[at].ns + step.ns;
                nodes[n].previous = at;
            }
            if (nodes[n].ns < nodes[next].ns)
                next = n;
        }
        if (nodes[next].ns >= SBP_FORBIDDEN)
            return false;
        at = next;
    }
    return true;
}

static void record_path(search *s, sbp_arena *arena, int at)
{
    int previous = s->nodes.at[at].previous;
    if (previous < 0)
        return;
    record_path(s, arena, previous);
    sbp_step *step = SBP_PUSH(arena, s->route->steps);
    priced_step(step, s, &s->nodes.at[previous], &s->nodes.at[at], SBP_MAX_DEVICES);
    s->route->ns += step->ns;
}

bool sbp_route_search(sbp_route *route, sbp_arena *arena, const sbp_cluster *cluster)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    search *s = SBP_NEW(scratch, search, 1);
    s->route = route;
    s->arena = scratch;
    s->crosses = !sbp_placement_equal(&route->placement[0], &route->placement[1]);
    for (int side = 0; side <= s->crosses; side++)
        add_side(s, side, cluster);
    if (s->crosses)
        s->crossing = sbp_crossing_of(scratch, cluster, route);
    int goal = find_node(s, s->crosses, &route->to);
    bool found = find_path(s, find_node(s, 0, &route->from), goal);
    if (found)
        record_path(s, arena, goal);
    sbp_arena_free(scratch);
    return found;
}
