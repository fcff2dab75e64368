#include "planner/topology.h"

#include <math.h>

#include "planner/cost.h"

/* How the groups of `axes` lie over blocks of consecutive ranks: the members of one level. */
typedef struct {
    int blocks;   /* the most that a group touches */
    int sharers;  /* the most groups that leave one block, and so share its link */
    int leavers;  /* the most devices of one block that belong to such groups */
    bool crosses; /* whether any group uses this level's links at all */
} spread;

static spread find_spread(const sbp_topology *topology, unsigned axes, int block, int parent)
{
    const sbp_mesh *mesh = &topology->mesh;
    int devices = sbp_mesh_devices(mesh);
    int size = sbp_group_size(mesh, axes);
    sbp_arena *scratch = sbp_arena_child(topology->arena);
    int *sharers = SBP_NEW(scratch, int, devices / block);
    int *leavers = SBP_NEW(scratch, int, devices / block);
    int *member = SBP_NEW(scratch, int, size);
    spread worst = {.blocks = 1};
    for (int group = 0; group < devices / size; group++) {
        int first = sbp_group_member(mesh, ~axes, 0, group);
        int blocks = 0;
        int parents = 0;
        for (int i = 0; i < size; i++) {
            member[i] = sbp_group_member(mesh, axes, first, i);
            blocks += i == 0 || member[i] / block != member[i - 1] / block;
            parents += i == 0 || member[i] / parent != member[i - 1] / parent;
        }
        worst.blocks = (int)sbp_max(worst.blocks, blocks);
        if (blocks == parents)
            continue;
        worst.crosses = true;
        for (int i = 0; i < size; i++) {
            int b = member[i] / block;
            sharers[b] += i == 0 || b != member[i - 1] / block;
            worst.sharers = (int)sbp_max(worst.sharers, sharers[b]);
            worst.leavers = (int)sbp_max(worst.leavers, ++leavers[b]);
        }
    }
    sbp_arena_free(scratch);
    return worst;
}

/* A ring leaves each block once, so a link carries one rank's traffic for each group that shares
 * it. In an all-to-all it carries, for every device behind it, the part that goes to other blocks.
 */
static sbp_group_speed find_speed(const sbp_topology *topology, unsigned axes)
{
    int size = sbp_group_size(&topology->mesh, axes);
    sbp_group_speed speed = {.size = size};
    int parent = sbp_mesh_devices(&topology->mesh);
    int outer_blocks = 1;
    for (int l = 0; l < topology->cluster.levels; l++) {
        const sbp_level *level = &topology->cluster.level[l];
        spread s = find_spread(topology, axes, parent / level->size, parent);
        if (s.crosses) {
            double leaving = (1 - 1.0 / s.blocks) / (1 - 1.0 / size);
            speed.latency_s += (s.blocks - outer_blocks) * level->latency_s;
            speed.ring_s = fmax(speed.ring_s, s.sharers / level->bytes_per_s);
            speed.scattered_s = fmax(speed.scattered_s, s.leavers * leaving / level->bytes_per_s);
        }
        outer_blocks = s.blocks;
        parent /= level->size;
    }
    return speed;
}

/* The most elements that a rank sends or receives. */
static double traffic(const sbp_step *step, const sbp_mesh *mesh, int size)
{
    double from = (double)step->from_elements;
    double to = (double)step->to_elements;
    double others = 1 - 1.0 / size;
    switch (step->collective) {
    case SBP_ALL_REDUCE:
        return 2 * from * others;
    case SBP_REDUCE_SCATTER:
        return to * (size - 1);
    case SBP_ALL_GATHER:
        return from * (size - 1);
    case SBP_ALL_TO_ALL:
        return fmax(from, to) * others;
    default: { /* a rank may keep nothing, and sends each element to every replica of its owner */
        int replicas = sbp_group_size(mesh, step->axes & sbp_layout_axes(&step->to, SBP_BROADCAST));
        return fmin(fmax(from * replicas, to), from * (size - 1));
    }
    }
}

void sbp_topology_price(sbp_topology *topology, sbp_step *step, sbp_dtype dtype)
{
    const sbp_device_rates *device = &topology->cluster.device;
    if (sbp_step_is_local(step)) {
        step->ns = sbp_cost_pass(device, SBP_PASS_COPY, step->to_elements, dtype);
        return;
    }
    sbp_group_speed *speed = &topology->speed[step->axes];
    if (!speed->size)
        *speed = find_speed(topology, step->axes);
    double width = (double)sbp_dtype_bytes(dtype);
    double bytes = ceil(traffic(step, &topology->mesh, speed->size)) * width;
    bool ring = step->collective != SBP_ALL_TO_ALL && step->collective != SBP_EXCHANGE;
    double packing =
        2 * (double)sbp_step_scratch_elements(step) * width / device->memory_bytes_per_s;
    step->bytes = (int64_t)fmin(bytes, 1e18);
    step->ns = sbp_cost_ns(device->collective_s +
                           speed->latency_s * (step->collective == SBP_ALL_REDUCE ? 2 : 1) +
                           bytes * (ring ? speed->ring_s : speed->scattered_s) + packing);
}
