#include "planner/cost/topology.h"

#include <math.h>

#include "planner/cost/cost.h"

/* How the groups of `axes` lie over blocks of consecutive ranks: the members of one level. */
typedef struct {
    int blocks;   /* the most that a group touches */
    int sharers;  /* the most groups that leave one block, and so share its link */
    int leavers;  /* the most devices of one block that belong to such groups */
    bool crosses; /* whether any group uses this level's links at all */
} spread;

/* The members that a group has in each block that it touches; 0 if they are not always as many. */
static int members_in(const sbp_mesh *mesh, unsigned axes, int block)
{
    int members = 1;
    for (int a = mesh->axes - 1; a >= 0 && block > 1; a--) {
        int inside = (int)sbp_min(block, mesh->size[a]);
        if (sbp_max(block, mesh->size[a]) % inside != 0)
            return 0;
        members *= sbp_has(axes, a) ? inside : 1;
        block /= inside;
    }
    return members;
}

static spread walk_groups(sbp_topology *topology, unsigned axes, int block, int parent)
{
    enum { WORK_OF_A_RANK = 15 };
    const sbp_mesh *mesh = &topology->mesh;
    int devices = sbp_mesh_devices(mesh);
    int size = sbp_group_size(mesh, axes);
    sbp_arena *scratch = sbp_arena_child(topology->arena);
    const sbp_placement placement = {*mesh, topology->ranks};
    int all = sbp_cluster_devices(&topology->cluster);
    int *sharers = SBP_NEW(scratch, int, all / block);
    int *leavers = SBP_NEW(scratch, int, all / block);
    int *member = SBP_NEW(scratch, int, size);
    spread worst = {.blocks = 1};
    int groups = devices / size;
    int stages = 1; /* until they lie over the blocks as the first does */
    while (stages < topology->stages && stages * devices % (parent == all ? block : parent) != 0)
        stages++;
    topology->work += (int64_t)WORK_OF_A_RANK * stages * devices;
    int *offset = SBP_NEW(scratch, int, size);
    for (int i = 0; i < size; i++)
        offset[i] = sbp_group_member(mesh, axes, 0, i);
    for (int group = 0; group < stages * groups; group++) {
        int first = group / groups * devices + sbp_group_member(mesh, ~axes, 0, group % groups);
        int blocks = 0;
        int parents = 0;
        for (int i = 0; i < size; i++) {
            member[i] = sbp_placement_rank(&placement, first + offset[i]);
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

static spread find_spread(sbp_topology *topology, unsigned axes, int block, int parent)
{
    int in_block = members_in(&topology->mesh, axes, block);
    int in_parent = members_in(&topology->mesh, axes, parent);
    if (topology->ranks || !in_block || !in_parent)
        return walk_groups(topology, axes, block, parent);
    return (spread){.blocks = sbp_group_size(&topology->mesh, axes) / in_block,
                    .sharers = block / in_block,
                    .leavers = block,
                    .crosses = in_block < in_parent};
}

/* Out of one of so many members that talk to each other. Pairwise links to the rest lie idle. */
static double bandwidth_among(const sbp_level *level, int members)
{
    return level->peers
               ? level->bytes_per_s * fmin(1, (double)sbp_max(1, members - 1) / level->peers)
               : level->bytes_per_s;
}

/* A transfer is a pipeline of chunks. Filling it costs a chunk, and each chunk has an overhead.
 * With the best size of chunk, both grow as the square root of the bytes. */
static double ramp_of(const sbp_level *level)
{
    return sqrt(level->ramp_bytes) / level->bytes_per_s;
}

/* A ring leaves each block once, so a link carries one rank's traffic for each group that shares
 * it. In an all-to-all it carries, for every device behind it, what goes to other blocks. */
static sbp_group_speed find_speed(sbp_topology *topology, unsigned axes)
{
    int size = sbp_group_size(&topology->mesh, axes);
    sbp_group_speed speed = {.size = size};
    int parent = sbp_cluster_devices(&topology->cluster);
    int outer_blocks = 1;
    for (int l = 0; l < topology->cluster.levels; l++) {
        const sbp_level *level = &topology->cluster.level[l];
        spread s = find_spread(topology, axes, parent / level->size, parent);
        if (s.crosses) {
            double leaving = (1 - 1.0 / s.blocks) / (1 - 1.0 / size);
            int members = (s.blocks + outer_blocks - 1) / outer_blocks;
            double bandwidth = bandwidth_among(level, members);
            if (outer_blocks == 1)
                speed.level = l;
            speed.latency_s += (s.blocks - outer_blocks) * level->latency_s;
            speed.tree_s += (l + 1 < topology->cluster.levels ? ceil(log2(members)) : members - 1) *
                            level->latency_s;
            speed.ramp_s = fmax(speed.ramp_s, ramp_of(level));
            speed.ring_s = fmax(speed.ring_s, s.sharers / bandwidth);
            speed.scattered_s = fmax(speed.scattered_s, s.leavers * leaving / bandwidth);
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

/* Across nodes NCCL picks the fastest of three protocols: LL, LL128 and Simple. Their latencies and
 * bandwidths, as multiples of a level's, are those of its own model for H100s. */
static double ring_across_nodes_s(double latency_s, double transfer_s)
{
    static const struct {
        double latency, bandwidth;
    } protocols[] = {{0.87, 0.053}, {1.55, 0.77}, {3.3, 1}};
    double least = INFINITY;
    for (int p = 0; p < SBP_COUNT(protocols); p++)
        least = fmin(least, latency_s * protocols[p].latency + transfer_s / protocols[p].bandwidth);
    return least;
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
    step->level = speed->level;
    double latency = speed->latency_s;
    if (step->collective == SBP_ALL_REDUCE)
        latency = 2 * fmin(speed->tree_s, latency);
    double transfer = bytes * (ring ? speed->ring_s : speed->scattered_s);
    double travel = ring && topology->cluster.level[speed->level].has_protocols
                        ? ring_across_nodes_s(latency, transfer)
                        : latency + transfer;
    step->ns = sbp_cost_ns(device->collective_s + travel + sqrt(bytes) * speed->ramp_s + packing);
}

int64_t sbp_topology_bucketed_ns(sbp_topology *topology, sbp_step step, sbp_dtype dtype)
{
    int64_t own = step.from_elements;
    int64_t bucket = SBP_BUCKET_BYTES / sbp_dtype_bytes(dtype);
    if (step.collective != SBP_ALL_REDUCE || own >= bucket)
        return step.ns;
    step.to_elements = step.from_elements += bucket;
    sbp_topology_price(topology, &step, dtype);
    return (int64_t)((double)step.ns * (double)own / (double)step.from_elements);
}

void sbp_topology_price_peers(const sbp_topology *topology, sbp_step *step, int stage, int other,
                              int hops)
{
    const sbp_cluster *cluster = &topology->cluster;
    int64_t each = sbp_mesh_devices(&topology->mesh);
    int64_t first = sbp_min(stage, other) * each;
    int64_t last = (sbp_max(stage, other) + 1) * each - 1;
    int64_t block = sbp_cluster_devices(cluster) / cluster->level[0].size;
    for (step->level = 0; first / block == last / block && block > 1;)
        block /= cluster->level[++step->level].size;
    const sbp_level *level = &cluster->level[step->level];
    double bytes = (double)step->bytes;
    step->ns = sbp_cost_ns(cluster->device.collective_s + hops * level->latency_s +
                           bytes * (double)sbp_min(each, block) / bandwidth_among(level, 2) +
                           sqrt(bytes) * ramp_of(level));
}

/* A level counts if the ranks of both placements together lie in more than one of its members, and
 * a member's link is shared by the most ranks that one placement has inside it. */
sbp_crossing sbp_crossing_of(sbp_arena *arena, const sbp_cluster *cluster, const sbp_route *route)
{
    int devices = sbp_cluster_devices(cluster);
    sbp_crossing crossing = {.route = route,
                             .device = cluster->device,
                             .source_index =
                                 sbp_placement_indices(arena, &route->placement[0], devices)};
    for (int l = 0, block = devices, outer = 1; l < cluster->levels; l++) {
        block /= cluster->level[l].size;
        int(*inside)[2] = sbp_alloc(arena, (size_t)(devices / block), sizeof *inside);
        int touched = 0;
        int64_t sharers = 0;
        for (int side = 0; side < 2; side++)
            for (int i = sbp_mesh_devices(&route->placement[side].mesh) - 1; i >= 0; i--) {
                int *count = inside[sbp_placement_rank(&route->placement[side], i) / block];
                touched += count[0] + count[1] == 0;
                sharers = sbp_max(sharers, ++count[side]);
            }
        if (touched > outer) {
            crossing.latency_s = fmax(crossing.latency_s, cluster->level[l].latency_s);
            crossing.ramp_s = fmax(crossing.ramp_s, ramp_of(&cluster->level[l]));
            crossing.byte_s =
                fmax(crossing.byte_s,
                     (double)sharers / bandwidth_among(&cluster->level[l], touched / outer));
        }
        outer = touched;
    }
    return crossing;
}

/* What the target's ranks receive, the source's send in equal parts. */
void sbp_crossing_price(const sbp_crossing *crossing, sbp_step *step, int sampled)
{
    const sbp_route *route = crossing->route;
    const sbp_mesh *source = &route->placement[0].mesh;
    const sbp_mesh *target = &route->placement[1].mesh;
    int64_t receivers = sbp_mesh_devices(target);
    int64_t count = sbp_min(sampled, receivers);
    double most = 0;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        int index = (int)(i * receivers / count);
        int own = crossing->source_index[sbp_placement_rank(&route->placement[1], index)];
        sbp_shard wanted = sbp_shard_of(&route->shape, target, &step->to, index);
        int64_t lacking = sbp_shape_elements(&wanted.shape);
        if (own >= 0) {
            sbp_shard held = sbp_shard_of(&route->shape, source, &step->from, own);
            sbp_shard kept = sbp_shard_overlap(&held, &wanted);
            lacking -= sbp_shape_elements(&kept.shape);
        }
        most = fmax(most, (double)lacking);
        sum += (double)lacking;
    }
    double bytes =
        ceil(fmax(most, sum / (double)count * (double)receivers / sbp_mesh_devices(source))) *
        (double)sbp_dtype_bytes(route->dtype);
    double travel = crossing->device.collective_s + crossing->latency_s + bytes * crossing->byte_s +
                    sqrt(bytes) * crossing->ramp_s;
    step->bytes = (int64_t)fmin(bytes, 1e18);
    step->ns = sbp_cost_pass(&crossing->device, SBP_PASS_COPY, step->to_elements, route->dtype) +
               (bytes > 0 ? sbp_cost_ns(travel) : 0);
}
