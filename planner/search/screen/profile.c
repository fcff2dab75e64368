#include "planner/search/screen/profile.h"

#include "planner/search/screen/deferred.h"

/* A gradient's way belongs to its parameter's block, whenever it runs. */
static void add_times(sbp_block_cost *cost, const sbp_schedule *schedule, const int *block_of,
                      const sbp_request *request)
{
    double launch_ns = request->software.constant[SBP_HOST_TIME] * 1e9;
    const int *start = schedule->chunk->phase_start;
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        sbp_block_cost *own = &cost[in->block];
        bool is_backward = i >= start[SBP_PHASE_BACKWARD];
        if (!is_backward) {
            sbp_block_add(&own->took_ns[SBP_FORWARD], in->took_ns[1]);
        } else if (i < start[SBP_PHASE_DRAIN]) {
            sbp_block_add(&own->took_ns[SBP_BACKWARD], in->took_ns[0]);
            sbp_block_add(&own->took_ns[SBP_LAST_BACKWARD], in->took_ns[1]);
        }
        if (i >= start[SBP_PHASE_REDUCE])
            sbp_block_add(&own->update_ns, in->took_ns[1]);
        else if (in->once)
            sbp_block_add(&cost[block_of[in->tensor]].reduce_ns, in->ns);
        else if (in->action == SBP_DO_COPY)
            sbp_block_add(&own->copy_ns[is_backward], in->ns);
        else if (in->stream == SBP_STREAM_SCATTER || in->action == SBP_DO_ACCUMULATE)
            sbp_block_add(&cost[block_of[in->tensor]].scatter_ns, in->ns);
        else if (in->stream == SBP_STREAM_GATHER)
            sbp_block_add(&own->gather_ns[is_backward], in->ns);
        else {
            sbp_block_add(&own->front_ns[is_backward],
                          in->stream == SBP_STREAM_RING
                              ? in->took_ns[1]
                              : sbp_uncovered_ns(in, request->cluster.device.overlap));
            sbp_block_add(&own->host_ns[is_backward], (int64_t)(in->launches * launch_ns));
        }
    }
    for (int b = 0; b <= request->graph->layers; b++)
        for (int pass = 0; pass < 2; pass++)
            cost[b].front_ns[pass] =
                sbp_with_host_ns(cost[b].front_ns[pass], cost[b].host_ns[pass]);
}

/* A model's small blocks share a bucket, and so its latency. */
static int64_t least_ns_of(const sbp_instruction *in, const sbp_space *space)
{
    if (!in->route || in->stream == SBP_STREAM_COMPUTE || space->request->software.runtime ||
        !in->ns)
        return in->ns;
    return sbp_topology_bucketed_ns(&space->routers->topology, in->route->steps.at[in->step],
                                    in->route->dtype);
}

static void add_least(sbp_least_times *times, int pass, const sbp_instruction *in,
                      const sbp_space *space)
{
    const sbp_request *request = space->request;
    const sbp_step *step = in->route ? &in->route->steps.at[in->step] : NULL;
    double overlap = request->cluster.device.overlap;
    int64_t ns = least_ns_of(in, space);
    if (!step || sbp_step_is_local(step)) {
        sbp_block_add(&times->device_ns[pass], ns);
        return;
    }
    bool is_waited_for = in->stream == SBP_STREAM_COMPUTE || in->blocks;
    if (is_waited_for)
        ns = sbp_min(ns, sbp_uncovered_ns(in, overlap));
    sbp_block_add(&times->device_ns[pass],
                  is_waited_for ? ns : ns - (int64_t)(overlap * (double)ns));
    if (step->level == 0 || step->level == request->cluster.levels - 1)
        sbp_block_add(&times->link_ns[step->level ? SBP_INNER_LINKS : SBP_OUTER_LINKS][pass], ns);
}

/* One reshard serves all blocks that read a tensor, as a decoder's do the encoder's output. So the
 * blocks that its own stands in for do not repeat it. */
static bool is_once_for_many(const sbp_instruction *in, const sbp_reduced *reduced)
{
    return in->route && in->tensor >= 0 && reduced->is_read_widely[in->tensor] &&
           reduced->repeats[in->block] > 1;
}

static void add_least_times(sbp_block_cost *cost, const sbp_schedule *schedule, const int *block_of,
                            const sbp_reduced *reduced, const sbp_space *space)
{
    const sbp_request *request = space->request;
    const int *start = schedule->chunk->phase_start;
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        if (sbp_sums_shared(in, reduced->sharing_of) || is_once_for_many(in, reduced))
            continue;
        bool is_gradient =
            in->once || in->stream == SBP_STREAM_SCATTER || in->action == SBP_DO_ACCUMULATE;
        bool is_weight = in->stream == SBP_STREAM_GATHER || in->action == SBP_DO_COPY;
        sbp_least_times *times = is_gradient
                                     ? &cost[in->tensor < 0 ? 0 : block_of[in->tensor]].of_weights
                                 : is_weight ? &cost[in->block].of_weights
                                             : &cost[in->block].of_activations;
        if (i >= start[SBP_PHASE_REDUCE]) {
            double hidden = in->cover_ns ? request->cluster.device.overlap : 0;
            sbp_block_add(&times->update_ns, (int64_t)((double)in->ns * (1 - hidden)));
        } else if (i < start[SBP_PHASE_BACKWARD]) {
            add_least(times, SBP_FORWARD, in, space);
        } else {
            for (int pass = in->once ? SBP_LAST_BACKWARD : SBP_BACKWARD; pass < SBP_PASSES; pass++)
                add_least(times, pass, in, space);
        }
    }
}

/* One kernel's operands are there together, wherever the cuts are. */
static void add_least_working(sbp_block_cost *cost, const sbp_schedule *schedule)
{
    for (const sbp_instruction *in = schedule->instructions.at;
         in < SBP_END(schedule->instructions); in++) {
        int64_t bytes = 0;
        if (in->op < 0)
            continue;
        SBP_EACH_SLOT (slot, in) {
            const sbp_buffer *buffer = &schedule->buffers.at[in->buffer[slot]];
            bool is_first = true;
            for (int before = 0; before < slot; before++)
                is_first &= in->buffer[before] != in->buffer[slot];
            if (is_first && buffer->use == SBP_USE_WORKING)
                sbp_block_add(&bytes, buffer->size_bytes);
        }
        cost[in->block].least_working_bytes = sbp_max(cost[in->block].least_working_bytes, bytes);
    }
}

/* Where a link cannot keep up with backward, its queue grows for more blocks than the reduced graph
 * has. In the end each block takes as long as its busiest link. */
static void saturate(sbp_block_cost *cost, const sbp_reduced *reduced, const sbp_schedule *schedule,
                     const int *block_of, sbp_arena *arena)
{
    int blocks = reduced->graph->layers + 1;
    int64_t *busy_ns = SBP_NEW(arena, int64_t, blocks * SBP_MAX_LEVELS);
    const int *repeats = reduced->repeats;
    const int *start = schedule->chunk->phase_start;
    for (int i = start[SBP_PHASE_BACKWARD]; i < start[SBP_PHASE_REDUCE]; i++) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        const sbp_step *step = in->route ? &in->route->steps.at[in->step] : NULL;
        if (!step || in->once || sbp_step_is_local(step))
            continue;
        int b = in->stream == SBP_STREAM_SCATTER ? block_of[in->tensor] : in->block;
        sbp_block_add(&busy_ns[b * SBP_MAX_LEVELS + step->level], in->ns);
    }
    for (int i = 0; i < blocks * SBP_MAX_LEVELS; i++) {
        int b = i / SBP_MAX_LEVELS;
        int64_t *took_ns = cost[b].took_ns;
        for (int pass = SBP_BACKWARD; pass < SBP_PASSES && repeats[b] > 1; pass++)
            took_ns[pass] += sbp_max(0, busy_ns[i] - took_ns[pass]) * (repeats[b] - 1) / repeats[b];
    }
}

static void add_memory(sbp_block_cost *cost, const sbp_schedule *schedule, const int *block_of,
                       sbp_arena *arena)
{
    const sbp_instruction *list = schedule->instructions.at;
    int update = schedule->chunk->phase_start[SBP_PHASE_UPDATE];
    int64_t *change = SBP_NEW(arena, int64_t, schedule->instructions.count + 1);
    for (const sbp_buffer *b = schedule->buffers.at; b < SBP_END(schedule->buffers); b++) {
        int64_t bytes = sbp_min(sbp_buffer_padded_bytes(b), SBP_MOST_OF_A_BLOCK);
        if (b->use < SBP_USE_ACTIVATIONS) {
            cost[b->block].lasting_bytes += b->is_bucket ? 0 : bytes;
        } else if (b->use == SBP_USE_ACTIVATIONS) {
            cost[b->block].held_bytes += bytes;
        } else if (b->taken_at < update && b->freed_at > update) {
            cost[block_of[list[b->taken_at].tensor]].late_bytes += bytes;
        } else {
            change[b->taken_at] += bytes;
            change[b->freed_at] -= bytes;
        }
    }
    int64_t live = 0;
    for (int i = 0; i < update; i++) {
        live += change[i];
        cost[list[i].block].working_bytes = sbp_max(cost[list[i].block].working_bytes, live);
    }
}

/* The ends of a run wait for the traffic of the unlike block beside them, and hold its buffers. A
 * cut may come between, so in a pipeline that block is charged with the waits, and has its own
 * buffers. */
static void charge_neighbours(sbp_block_cost *cost, const int *steady, int blocks)
{
    for (int b = 0; b < blocks; b++) {
        int cause = b;
        while (cause >= 0 && cause < blocks && steady[b] != b && steady[cause] == steady[b])
            cause += b < steady[b] ? -1 : 1;
        if (cause == b || cause < 0 || cause == blocks)
            continue;
        const sbp_block_cost *usual = &cost[steady[b]];
        for (int pass = 0; pass < SBP_PASSES; pass++) {
            cost[cause].took_ns[pass] += cost[b].took_ns[pass] - usual->took_ns[pass];
            cost[b].took_ns[pass] = usual->took_ns[pass];
        }
        cost[b].working_bytes = usual->working_bytes;
    }
}

static int64_t bytes_of(const sbp_buffer *buffers, int buffer)
{
    return buffer < 0 ? 0 : sbp_min(buffers[buffer].size_bytes, SBP_MOST_OF_A_BLOCK);
}

static void add_copies(sbp_block_cost *copy, const sbp_schedule *schedule, const int *sharing_of,
                       const sbp_space *space)
{
    const sbp_buffer *buffers = schedule->buffers.at;
    for (int p = 0; p < schedule->stage->parameters.count; p++) {
        const sbp_parameter_buffers *own = &schedule->stage->parameters.at[p];
        if (!sharing_of[own->tensor])
            continue;
        sbp_block_cost *sharing = &copy[sharing_of[own->tensor] - 1];
        const int all[] = {own->moments, own->row_moments, own->stored, own->gradient,
                           own->master == own->stored ? -1 : own->master};
        for (int i = 0; i < SBP_COUNT(all); i++)
            sharing->lasting_bytes += bytes_of(buffers, all[i]);
        sharing->summed_bytes +=
            own->sums >= 0 ? bytes_of(buffers, own->master) : bytes_of(buffers, own->moments) / 2;
    }
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        if (in->tensor < 0 || !sharing_of[in->tensor])
            continue;
        sbp_block_cost *own = &copy[sharing_of[in->tensor] - 1];
        if (in->once) {
            sbp_block_add(in->stream == SBP_STREAM_REDUCE ? &own->reduce_ns : &own->update_ns,
                          in->ns);
        } else if (in->stream == SBP_STREAM_SCATTER || in->action == SBP_DO_ACCUMULATE) {
            sbp_block_add(&own->scatter_ns, in->ns);
            add_least(&own->of_weights, SBP_BACKWARD, in, space);
        }
    }
}

/* The cuts decide where the gradients of a sharing's users are summed. */
static void take_out_sums(const sbp_profile *profile, const sbp_schedule *schedule,
                          const int *sharing_of, const int *block_of)
{
    for (const sbp_instruction *in = schedule->instructions.at;
         in < SBP_END(schedule->instructions); in++) {
        if (!sbp_sums_shared(in, sharing_of))
            continue;
        sbp_block_cost *own = &profile->block[in->block];
        own->took_ns[SBP_BACKWARD] -= in->ns;
        own->took_ns[SBP_LAST_BACKWARD] -= in->ns;
        own->front_ns[1] -= in->ns;
        if (in->block == block_of[in->tensor])
            sbp_block_add(&profile->copy[sharing_of[in->tensor] - 1].sum_ns, in->ns);
    }
}

static sbp_profile read_profile(sbp_arena *arena, sbp_arena *scratch, const sbp_reduced *reduced,
                                const sbp_space *space, const sbp_schedule *schedule)
{
    const sbp_request *request = space->request;
    const sbp_graph *graph = request->graph;
    int *block_of = SBP_NEW(scratch, int, graph->tensors.count);
    for (int p = 0; p < schedule->stage->parameters.count; p++) {
        const sbp_parameter_buffers *own = &schedule->stage->parameters.at[p];
        block_of[own->tensor] = schedule->buffers.at[own->stored].block;
    }
    const sbp_profile profile = {.block = SBP_NEW(arena, sbp_block_cost, graph->layers + 1),
                                 .copy = SBP_NEW(arena, sbp_block_cost, reduced->sharings.count),
                                 .whole = *schedule->chunk_cost};
    add_times(profile.block, schedule, block_of, request);
    add_least_times(profile.block, schedule, block_of, reduced, space);
    add_memory(profile.block, schedule, block_of, scratch);
    add_copies(profile.copy, schedule, reduced->sharing_of, space);
    add_least_working(profile.block, schedule);
    if (sbp_has(request->schedules, SBP_ZERO_BUBBLE)) /* one stage's floors serve pipelines too */
        sbp_add_deferred(profile.block, schedule, reduced, request, scratch);
    if (request->stages > 1) {
        take_out_sums(&profile, schedule, reduced->sharing_of, block_of);
        charge_neighbours(profile.block, reduced->steady, graph->layers + 1);
        return profile;
    }
    saturate(profile.block, reduced, schedule, block_of, scratch);
    /* The peak is at the head, with the holes among activations. */
    int64_t *at_head = &profile.block[graph->layers].working_bytes;
    *at_head = sbp_max(*at_head, schedule->bytes_for[SBP_USE_WORKING]);
    return profile;
}

sbp_profile sbp_profile_of(sbp_arena *arena, const sbp_reduced *reduced, sbp_space *space,
                           const sbp_candidate *candidate, sbp_recompute mode)
{
    const sbp_graph *graph = space->request->graph;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_recompute *modes = SBP_NEW(scratch, sbp_recompute, graph->layers);
    for (int layer = 0; layer < graph->layers; layer++)
        modes[layer] = mode;
    const sbp_goal goal = {.strategy = candidate->strategy,
                           .zero = candidate->zero,
                           .flow = sbp_flow_of(scratch, graph, modes, SBP_NO_PIPELINE),
                           .exposure = candidate->exposure,
                           .rent = candidate->rent,
                           .widest_bytes = candidate->widest_bytes,
                           .in_flight = sbp_first_in_flight(&candidate->parallel),
                           .interleave = candidate->pipeline.interleave};
    sbp_found found;
    sbp_profile profile = {0};
    if (sbp_layouts_solve(&found, scratch, space, &goal, NULL) == SBP_OK) {
        const sbp_schedule schedule = sbp_schedule_of(scratch, space, &found.layouts, NULL);
        profile = read_profile(arena, scratch, reduced, space, &schedule);
        profile.exposure = candidate->exposure;
        profile.is_misjudged = sbp_correct_exposure(&profile.exposure, &schedule);
        profile.is_network_bound = sbp_is_network_bound(&schedule);
        profile.widest_bytes = found.widest_bytes;
    }
    sbp_arena_free(scratch);
    return profile;
}
