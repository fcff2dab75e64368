#include "planner/search/screen/stages.h"

#include <math.h>

#include "planner/search/screen/arranging.h"

enum { WORK_OF_A_BLOCK = 60, WORK_OF_A_CHUNK = 300 };

static void add_up(sbp_arranging *a)
{
    a->before = SBP_NEW(a->arena, struct sbp_block_sums, a->blocks + 1);
    a->next_unlike = SBP_NEW(a->arena, int, a->blocks);
    for (int b = a->blocks - 1; b >= 0; b--) {
        const int *stand_in = a->reduced->stand_in;
        a->next_unlike[b] =
            b + 1 < a->blocks && stand_in[b + 1] == stand_in[b] ? a->next_unlike[b + 1] : b + 1;
    }
    for (int b = 0; b < a->blocks; b++) {
        struct sbp_block_sums *sums = &a->before[b + 1];
        *sums = a->before[b];
        sums->lasting_bytes +=
            (double)(sbp_block_at(a, 0, b)->lasting_bytes + sbp_block_at(a, 0, b)->late_bytes);
        for (int mode = 0; mode < a->modes; mode++) {
            const sbp_block_cost *c = sbp_block_at(a, mode, b);
            sums->ns[mode] += (double)(c->took_ns[SBP_FORWARD] + c->took_ns[SBP_BACKWARD]) +
                              a->share_of_step * (double)(c->reduce_ns + c->update_ns);
            sums->held_bytes[mode] += (double)c->held_bytes;
            sums->deferred_bytes[mode] += (double)c->deferred_bytes;
        }
    }
}

/* The blocks' own costs have one holder's copy: that of the first user. */
static void add_copies(sbp_arranging *a, int sharing)
{
    const sbp_pipeline *p = &a->pipeline;
    const sbp_sharing *s = &a->reduced->sharings.at[sharing];
    const sbp_block_cost *copy = &a->profile->of_mode->copy[sharing];
    bool *holds = SBP_NEW(a->arena, bool, p->stages);
    int holders = 0;
    int ends[2] = {p->stages, 0};
    for (int c = 0; c < sbp_pipeline_chunks(p); c++) {
        int stage = c % p->stages;
        if (holds[stage] ||
            s->users_before[p->first_block[c + 1]] == s->users_before[p->first_block[c]])
            continue;
        holds[stage] = true;
        ends[0] = (int)sbp_min(ends[0], stage);
        ends[1] = (int)sbp_max(ends[1], stage);
        if (holders++ > 0) {
            a->copies[stage].lasting_bytes += copy->lasting_bytes;
            a->copies[stage].reduce_ns += copy->reduce_ns;
            a->copies[stage].update_ns += copy->update_ns;
        }
    }
    if (holders < 2)
        return;
    int64_t sum_ns = sbp_sum_of_copies_ns(a->profile, sharing, holders, ends[0], ends[1]);
    for (int stage = 0; stage < p->stages; stage++)
        a->copies[stage].update_ns += holds[stage] ? sum_ns : 0;
}

/* A stage as it recomputes more. */
typedef struct {
    double bytes;
    int mode, chunk, block; /* its next step */
} climber;

static void step_on(climber *c, const sbp_arranging *a, int stage)
{
    const int *first = a->pipeline.first_block;
    while (c->mode < 3 && c->block >= sbp_min(first[c->chunk + 1], a->blocks - 1)) {
        c->chunk += a->pipeline.stages;
        if (c->chunk >= sbp_pipeline_chunks(&a->pipeline)) {
            c->chunk = stage;
            c->mode++;
        }
        c->block = first[c->chunk];
    }
}

/* Each level relieves the stage that is then the fullest. */
static int *order_recomputation(const sbp_arranging *a)
{
    const sbp_pipeline *p = &a->pipeline;
    int levels = 2 * (a->blocks - 1);
    int *order = SBP_NEW(a->arena, int, levels);
    climber *stage = SBP_NEW(a->arena, climber, p->stages);
    for (int c = 0; c < sbp_pipeline_chunks(p); c++) {
        const struct sbp_block_sums *from = &a->before[p->first_block[c]];
        const struct sbp_block_sums *to = &a->before[p->first_block[c + 1]];
        climber *own = &stage[c % p->stages];
        if (c < p->stages) {
            *own = (climber){.bytes = (double)a->copies[c].lasting_bytes,
                             .mode = 1,
                             .chunk = c,
                             .block = p->first_block[c]};
            step_on(own, a, c);
        }
        own->bytes +=
            to->lasting_bytes - from->lasting_bytes +
            sbp_lag_at(a, c) * (to->deferred_bytes[0] - from->deferred_bytes[0]) +
            (to->held_bytes[0] - from->held_bytes[0] + sbp_received_bytes(a, p->first_block[c])) *
                sbp_in_flight_at(a, c);
        if (c + p->stages >= sbp_pipeline_chunks(p))
            own->bytes += (double)sbp_block_at(a, 0, p->first_block[c + 1] - 1)->working_bytes;
    }
    for (int level = 0; level < levels; level++) {
        climber *fullest = stage;
        for (climber *c = stage; c < stage + p->stages; c++)
            if (c->mode < 3 && (fullest->mode == 3 || c->bytes > fullest->bytes))
                fullest = c;
        int layer = order[level] = fullest->block++;
        fullest->bytes -= (double)(sbp_block_at(a, fullest->mode - 1, layer)->held_bytes -
                                   sbp_block_at(a, fullest->mode, layer)->held_bytes) *
                          sbp_in_flight_at(a, fullest->chunk);
        step_on(fullest, a, (int)(fullest - stage));
    }
    return order;
}

static void choose_modes(const sbp_block_cost **cost, const sbp_arranging *a, const int *order,
                         int level)
{
    if (a->modes > 1)
        sbp_recompute_modes(a->mode_of, a->request, &a->pipeline, order, level);
    for (int b = 0; b < a->blocks; b++)
        cost[b] = sbp_block_at(a, (int)a->mode_of[b], b);
}

/* Alone, a stage frees a block's activations as it goes back. In a pipeline their slots stay. */
static int64_t peak_bytes(const sbp_arranging *a, const sbp_block_cost *const *cost)
{
    const sbp_pipeline *p = &a->pipeline;
    double peak = 0;
    for (int s = 0; s < p->stages; s++) {
        double lasting = (double)a->copies[s].lasting_bytes;
        double varying = 0;
        double most = 0;
        for (int c = s; c < sbp_pipeline_chunks(p); c += p->stages) {
            double in_flight = sbp_in_flight_at(a, c);
            lasting += in_flight * sbp_received_bytes(a, p->first_block[c]);
            for (int b = p->first_block[c]; b < p->first_block[c + 1]; b++) {
                lasting += (double)(cost[b]->lasting_bytes + cost[b]->late_bytes);
                if (p->splits_backward)
                    lasting += (sbp_lag_at(a, c) + 1) * (double)cost[b]->deferred_bytes -
                               (double)cost[b]->deferred_held_bytes;
                if (p->stages > 1)
                    lasting += in_flight * (double)cost[b]->held_bytes;
                else
                    varying += (double)(cost[b]->held_bytes - cost[b]->late_bytes);
                most = fmax(most, varying + (double)cost[b]->working_bytes);
            }
        }
        peak = fmax(peak, lasting + most);
    }
    return (int64_t)fmin(peak, 1e18);
}

static int64_t hand_over_ns(const sbp_arranging *a, int chunk)
{
    if (chunk < 0 || chunk + 1 == sbp_pipeline_chunks(&a->pipeline))
        return 0;
    return sbp_crossing_ns(a, chunk, a->pipeline.first_block[chunk + 1]);
}

/* A block's backward pass inside a chunk. No block comes after the last to hide its gathers, and
 * none before the first. A gradient takes two blocks to arrive, so the last two wait for none. */
static int64_t backward_in_chunk_ns(const sbp_block_cost *block, int pass, int from_first,
                                    int to_last)
{
    int64_t own_ns = block->front_ns[1] + block->copy_ns[1];
    if (to_last == 0)
        return own_ns + block->gather_ns[1];
    int64_t ns = block->took_ns[pass];
    if (from_first == 0)
        ns = sbp_max(block->front_ns[1], ns - sbp_min(block->gather_ns[1], block->front_ns[1]));
    int64_t unqueued_ns =
        sbp_max(block->front_ns[1] + block->of_weights.device_ns[pass], block->gather_ns[1]);
    return to_last == 1 ? sbp_min(ns, unqueued_ns) : ns;
}

/* A chunk sums the gradients of a sharing's users, and takes that sum to its stage's buffer. The
 * blocks' own costs have that way once, at the first user. */
static void time_sharings(sbp_chunk_cost *own, const sbp_arranging *a, int first, int stop)
{
    for (int i = 0; i < a->reduced->sharings.count && a->pipeline.stages > 1; i++) {
        const sbp_sharing *s = &a->reduced->sharings.at[i];
        const sbp_block_cost *copy = &a->profile->of_mode->copy[i];
        int users = s->users_before[stop] - s->users_before[first];
        bool is_hidden = s->users_before[first + 1] == s->users_before[first];
        int64_t way_ns = is_hidden ? copy->of_weights.device_ns[SBP_BACKWARD] : copy->scatter_ns;
        for (int is_last = 0; is_last < 2 && users; is_last++) {
            own->backward_ns[is_last] += (users - 1) * copy->sum_ns;
            if (s->first_block < first)
                (is_hidden ? own->backward_ns : own->after_ns)[is_last] += way_ns;
        }
    }
}

/* What the links have not done of a chunk's gradients by the end of backward comes after it. */
static void time_chunk(sbp_chunk_cost *all, const sbp_arranging *a,
                       const sbp_block_cost *const *cost, int c)
{
    int first = a->pipeline.first_block[c];
    int last = a->pipeline.first_block[c + 1] - 1;
    bool puts_off = c > 0 && c < a->pipeline.stages; /* as schedule/optimizer.c explains */
    /* The model's own ends are as they were profiled. */
    int start = c > 0 ? first : -1;
    int end = last + 1 < a->blocks || start == last ? last : last + 2;
    const sbp_chunk_cost *whole = &a->profile->of_mode[a->mode_of[0]].whole;
    sbp_chunk_cost *own = &all[c];
    own->forward_ns = hand_over_ns(a, c);
    for (int b = first; b <= last; b++) {
        own->forward_ns += b == start
                               ? cost[b]->front_ns[0] + cost[b]->copy_ns[0] + cost[b]->gather_ns[0]
                               : cost[b]->took_ns[SBP_FORWARD];
        own->reduce_ns += puts_off ? cost[b]->reduce_ns : 0;
        all[c % a->pipeline.stages].update_ns += cost[b]->update_ns;
    }
    for (int is_last = 0; is_last < 2; is_last++) {
        int pass = is_last && !puts_off ? SBP_LAST_BACKWARD : SBP_BACKWARD;
        int64_t ns = 0;
        int64_t link_ns = 0;
        for (int b = first; b <= last; b++) {
            ns += backward_in_chunk_ns(cost[b], pass, b - start, end - b);
            link_ns += cost[b]->of_weights.link_ns[SBP_OUTER_LINKS][pass] +
                       cost[b]->of_activations.link_ns[SBP_OUTER_LINKS][pass];
        }
        int64_t after_ns = a->pipeline.stages == 1
                               ? whole->after_ns[is_last]
                               : cost[first]->scatter_ns +
                                     (pass == SBP_LAST_BACKWARD ? cost[first]->reduce_ns : 0);
        own->backward_ns[is_last] = hand_over_ns(a, c - 1) + ns;
        own->after_ns[is_last] =
            a->pipeline.stages > 1 ? sbp_max(after_ns, link_ns - ns) : after_ns;
    }
    time_sharings(own, a, first, last + 1);
}

/* A chunk's pass takes at least what its device is busy, and what each level of links is. Only the
 * activations' part of backward holds up the stage before. */
static void bound_chunk(sbp_chunk_cost *all, const sbp_arranging *a,
                        const sbp_block_cost *const *cost, int c)
{
    sbp_least_times sum = {0};
    int64_t front_ns = 0;
    for (int b = a->pipeline.first_block[c]; b < a->pipeline.first_block[c + 1]; b++) {
        front_ns += cost[b]->front_ns[1];
        all[c % a->pipeline.stages].update_ns += cost[b]->update_ns;
        for (int pass = 0; pass < SBP_PASSES; pass++) {
            sum.device_ns[pass] += cost[b]->took_ns[pass];
            for (int link = 0; link < SBP_LINKS; link++)
                sum.link_ns[link][pass] += cost[b]->of_weights.link_ns[link][pass];
        }
    }
    for (int pass = 0; pass < SBP_PASSES; pass++)
        for (int link = 0; link < SBP_LINKS; link++)
            sum.device_ns[pass] = sbp_max(sum.device_ns[pass], sum.link_ns[link][pass]);
    all[c].forward_ns = hand_over_ns(a, c) + sum.device_ns[SBP_FORWARD];
    for (int is_last = 0; is_last < 2; is_last++) {
        all[c].backward_ns[is_last] = hand_over_ns(a, c - 1) + front_ns;
        all[c].after_ns[is_last] = sum.device_ns[SBP_BACKWARD + is_last] - front_ns;
    }
}

/* Leaves in backward only the activations' gradients, and the gathers that they wait for. */
static void defer_weights(sbp_chunk_cost *own, const sbp_arranging *a,
                          const sbp_block_cost *const *cost, int c)
{
    int last = a->pipeline.first_block[c + 1] - 1;
    int64_t ns = hand_over_ns(a, c - 1);
    for (int b = a->pipeline.first_block[c]; b <= last; b++) {
        int64_t own_ns = sbp_max(0, cost[b]->front_ns[1] - cost[b]->weights_ns);
        ns += b == last ? own_ns + cost[b]->gather_ns[1] : sbp_max(own_ns, cost[b]->gather_ns[1]);
    }
    for (int is_last = 0; is_last < 2; is_last++) {
        int64_t moved_ns = sbp_max(0, own->backward_ns[is_last] - ns);
        own->backward_ns[is_last] -= moved_ns;
        own->after_ns[is_last] += moved_ns;
    }
}

static int64_t step_ns(const sbp_arranging *a, const sbp_block_cost *const *cost, int64_t cutoff_ns)
{
    const sbp_pipeline *p = &a->pipeline;
    sbp_chunk_cost *chunk = SBP_NEW(a->arena, sbp_chunk_cost, sbp_pipeline_chunks(p));
    for (int c = 0; c < sbp_pipeline_chunks(p); c++)
        (a->profile->is_floor ? bound_chunk : time_chunk)(chunk, a, cost, c);
    for (int c = 0; c < p->stages && p->splits_backward; c++)
        defer_weights(&chunk[c], a, cost, c);
    int64_t bound = 0;
    int64_t lead = 0; /* a stage waits for the first micro-batch, and the last one goes back */
    for (int s = 0; s < p->stages; s++) {
        chunk[s].reduce_ns += a->copies[s].reduce_ns;
        chunk[s].update_ns +=
            a->copies[s].update_ns + (int64_t)(a->request->software.constant[SBP_STEP_TIME] * 1e9);
        bound = sbp_max(bound, lead + sbp_pipeline_busy_ns(p, a->request->accumulation, s, chunk) -
                                   chunk[s].reduce_ns - chunk[s].after_ns[1] -
                                   (int64_t)sbp_lag_at(a, s) * chunk[s].after_ns[0]);
        lead += chunk[s].forward_ns + chunk[s].backward_ns[1];
    }
    if (bound > cutoff_ns)
        return bound;
    a->profile->topology->work += sbp_pipeline_work(p, a->request->accumulation);
    return sbp_pipeline_step_ns(a->arena, p, a->request->accumulation, chunk);
}

static void arrange(sbp_candidate *candidate, sbp_arena *arena, const sbp_profiles *profiles,
                    double share_of_step, int64_t cutoff_ns)
{
    const sbp_request *request = profiles->request;
    int blocks = profiles->reduced->blocks;
    sbp_arranging a = {.profile = profiles,
                       .reduced = profiles->reduced,
                       .request = request,
                       .arena = arena,
                       .blocks = blocks,
                       .modes = profiles->of_mode[1].block ? 3 : 1,
                       .mode_of = SBP_NEW(arena, sbp_recompute, blocks),
                       .pipeline = candidate->pipeline,
                       .share_of_step = share_of_step,
                       .copies = SBP_NEW(arena, sbp_block_cost, request->stages)};
    const sbp_block_cost **cost = SBP_NEW(arena, const sbp_block_cost *, blocks);
    add_up(&a);
    profiles->topology->work +=
        (int64_t)a.modes *
        (WORK_OF_A_BLOCK * blocks + WORK_OF_A_CHUNK * sbp_pipeline_chunks(&a.pipeline));
    if (!a.pipeline.first_block)
        sbp_cut_pipeline(&a);
    for (int i = 0; i < profiles->reduced->sharings.count; i++)
        add_copies(&a, i);
    sbp_recompute_levels levels =
        a.modes > 1 ? sbp_recompute_levels_of(request, &a.pipeline) : (sbp_recompute_levels){0};
    if (profiles->is_floor && a.modes > 1) {
        choose_modes(cost, &a, NULL, 0);
        if (peak_bytes(&a, cost) <= sbp_estimate_limit_bytes(&request->cluster))
            levels =
                (sbp_recompute_levels){.is_frameworks = true}; /* it needs none, and no order */
    }
    const int *order = a.modes > 1 && !levels.is_frameworks ? order_recomputation(&a) : NULL;
    int high = levels.highest;
    choose_modes(cost, &a, order, high);
    candidate->pipeline = a.pipeline;
    candidate->recompute_order = order;
    candidate->least_bytes = peak_bytes(&a, cost);
    for (int low = -1; high - low > 1;) {
        int level = (low + high) / 2;
        choose_modes(cost, &a, order, level);
        if (peak_bytes(&a, cost) <= sbp_estimate_limit_bytes(&request->cluster))
            high = level;
        else
            low = level;
    }
    choose_modes(cost, &a, order, high);
    candidate->level = candidate->estimated_level = high;
    candidate->cost = (sbp_step_cost){step_ns(&a, cost, cutoff_ns), peak_bytes(&a, cost)};
    if (levels.has_selective &&
        (high || candidate->cost.peak_bytes > sbp_estimate_limit_bytes(&request->cluster))) {
        choose_modes(cost, &a, NULL, SBP_SELECTIVE_LEVEL);
        const sbp_step_cost other = {step_ns(&a, cost, cutoff_ns), peak_bytes(&a, cost)};
        candidate->least_bytes = sbp_min(candidate->least_bytes, other.peak_bytes);
        if (sbp_step_cost_beats(other, candidate->cost,
                                sbp_estimate_limit_bytes(&request->cluster)))
            candidate->cost = other;
    }
}

static void keep_better(sbp_candidate *candidate, sbp_candidate other)
{
    int64_t least_bytes = sbp_min(candidate->least_bytes, other.least_bytes);
    if (sbp_step_cost_beats(other.cost, candidate->cost,
                            sbp_estimate_limit_bytes(&candidate->request->cluster)))
        *candidate = other;
    candidate->least_bytes = least_bytes;
}

/* Whether the gradients' reduction and the update take much of a step, as on a slow network. */
static bool has_long_update(const sbp_profiles *profiles)
{
    double turn_ns = 0;
    double once_ns = 0;
    for (int b = 0; b <= profiles->reduced->graph->layers; b++) {
        const sbp_block_cost *own = &profiles->of_mode->block[b];
        double repeats = profiles->reduced->repeats[b];
        turn_ns += repeats * (double)(own->took_ns[SBP_FORWARD] + own->took_ns[SBP_BACKWARD]);
        once_ns += repeats * (double)(own->reduce_ns + own->update_ns);
    }
    for (int i = 0; i < profiles->reduced->sharings.count; i++)
        once_ns += (double)profiles->request->stages *
                   (double)sbp_sum_of_copies_ns(profiles, i, 2, 0, profiles->request->stages - 1);
    return once_ns * SBP_LONG_UPDATE_ONE_IN > turn_ns * (double)profiles->request->accumulation;
}

/* The cuts even out the turns, so where much comes once a step, those that count it are tried too.
 * They take each stage to recompute only what it must, but a framework may have all do the same. So
 * there the cuts for each such mode are tried too. */
void sbp_stages_arrange(sbp_candidate *candidate, sbp_arena *arena, const sbp_profiles *profiles,
                        int64_t cutoff_ns)
{
    const sbp_request *request = profiles->request;
    const sbp_candidate uncut = *candidate;
    arrange(candidate, arena, profiles, 0, cutoff_ns);
    if (!uncut.pipeline.first_block && request->stages > 1 && has_long_update(profiles)) {
        sbp_candidate other = uncut;
        arrange(&other, arena, profiles, 1 / (double)request->accumulation, cutoff_ns);
        keep_better(candidate, other);
    }
    if (uncut.pipeline.first_block || request->stages == 1 || uncut.pipeline.interleave > 1 ||
        !candidate->level || !sbp_recompute_levels_of(request, &candidate->pipeline).is_frameworks)
        return;
    for (int mode = SBP_RECOMPUTE_SELECTIVE; mode <= SBP_RECOMPUTE_FULL; mode++) {
        sbp_request fixed = *request;
        sbp_profiles own = {.request = &fixed,
                            .reduced = profiles->reduced,
                            .topology = profiles->topology,
                            .is_floor = profiles->is_floor,
                            .of_mode = {profiles->of_mode[mode]}};
        sbp_candidate other = uncut;
        fixed.recompute = mode;
        arrange(&other, arena, &own, 0, cutoff_ns);
        arrange(&other, arena, profiles, 0, cutoff_ns);
        keep_better(candidate, other);
    }
}
