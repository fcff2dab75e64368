/* Memory is traded for time in two ways. The solver picks layouts under a limit, which gives ZeRO
 * and split activations. Around it, recomputation climbs a ladder: on rung k of L layers the first
 * k are selective, and past L the first k - L are full. Early layers go first, since they are held
 * longest.
 *
 * The solver counts only what lasts until the backward pass. The schedule knows the true peak, so
 * the solver's limit is corrected by the difference, and it solves again. */
#include "planner/fit.h"

enum {
    MOST_CORRECTIONS = 5,
    SNUG = 256 /* a plan within this part of the limit is not loosened */
};

typedef struct {
    sbp_space *space;
    sbp_strategy strategy;
    int64_t usable;
    sbp_candidate best;

    int best_rung;
    bool *squeezed; /* by rung */
    int64_t limit;  /* that would just suit the best plan, as a guess for other rungs */
} search;

bool sbp_schedule_beats(const sbp_schedule *a, const sbp_schedule *b, const sbp_cluster *cluster)
{
    if (sbp_max(a->peak_bytes, b->peak_bytes) <= sbp_cluster_usable_bytes(cluster))
        return sbp_schedule_step_ns(a) < sbp_schedule_step_ns(b);
    return a->peak_bytes < b->peak_bytes;
}

static const sbp_recompute *modes_on(sbp_arena *arena, int layers, int rung)
{
    sbp_recompute *modes = SBP_NEW(arena, sbp_recompute, layers);
    for (int layer = 0; layer < layers; layer++)
        modes[layer] = (sbp_recompute)((layer < rung) + (layer < rung - layers));
    return modes;
}

/* What one solve gave. */
typedef struct {
    int64_t peak_bytes, usage, bound_ns;
} outcome;

static int64_t time_to_beat(const search *s)
{
    return s->best.arena && s->best.schedule.peak_bytes <= s->usable ? s->best.found.objective_ns
                                                                     : 0;
}

/* `limit` is the solver's; 0 for none. */
static sbp_status attempt(outcome *out, search *s, int rung, int64_t limit, sbp_error *err)
{
    const sbp_request *request = s->space->request;
    sbp_arena *arena = sbp_arena_child(s->space->arena);
    sbp_candidate tried = {.arena = arena};
    sbp_flow flow =
        sbp_flow_of(arena, request->graph, modes_on(arena, request->graph->layers, rung));
    SBP_TRY(sbp_search(&tried.found, arena, s->space,
                       &(sbp_search_goal){s->strategy, flow, limit, time_to_beat(s),
                                          time_to_beat(s) ? s->best.found.price : 0},
                       err));
    tried.schedule = sbp_schedule_of(arena, s->space, &tried.found.layouts, NULL);
    *out =
        (outcome){tried.schedule.peak_bytes, tried.found.usage_bytes, tried.found.lower_bound_ns};
    if (s->best.arena &&
        !sbp_schedule_beats(&tried.schedule, &s->best.schedule, &request->cluster)) {
        sbp_arena_free(arena);
        return SBP_OK;
    }
    sbp_arena_free(s->best.arena);
    s->best = tried;

    s->best_rung = rung;
    s->limit =
        time_to_beat(s) ? tried.found.usage_bytes + s->usable - tried.schedule.peak_bytes : 0;
    return SBP_OK;
}

static sbp_status squeeze(search *s, int rung, sbp_error *err)
{
    outcome last;
    if (s->squeezed[rung])
        return SBP_OK;
    s->squeezed[rung] = true;
    int64_t limit = s->limit;
    SBP_TRY(attempt(&last, s, rung, limit, err));
    for (int i = 0; i < MOST_CORRECTIONS; i++) {
        int64_t spare = s->usable - last.peak_bytes;
        bool is_smallest = limit && last.usage > limit;
        bool is_hopeless = time_to_beat(s) && last.bound_ns >= time_to_beat(s);
        if (is_hopeless || (spare >= 0 ? !limit || spare < s->usable / SNUG : is_smallest))
            break;
        /* Each miss is corrected by more, since the difference moves too. */
        int64_t next = sbp_max(1, last.usage + (spare < 0 ? spare * (1 + i) : spare) -
                                      i * (s->usable / SNUG / 4));
        if (spare >= 0 && next <= limit)
            break;
        SBP_TRY(attempt(&last, s, rung, limit = next, err));
    }
    return SBP_OK;
}

/* Finds the lowest rung on which the fastest layouts fit. Then it walks from the best rung in ever
 * shorter strides, since time against the rung has roughly one valley. */
static sbp_status climb(search *s, int lowest, int highest, sbp_error *err)
{
    const sbp_layout split = sbp_layout_uniform(&s->space->request->mesh, 0);
    /* A solve on four axes takes most of a second, so there it stops at an eighth of the ladder. */
    int shortest =
        __builtin_popcount(sbp_layout_axes(&split, 0)) < 4 ? 1 : 1 + (highest - lowest) / 8;
    int top = highest;
    for (int low = lowest; top - low > shortest || (top == highest && low < top);) {
        int rung = top - low > shortest ? (low + top) / 2 : top;
        outcome result;
        SBP_TRY(attempt(&result, s, rung, 0, err));
        *(result.peak_bytes <= s->usable ? &top : &low) = rung;
        if (rung == highest)
            break;
    }
    SBP_TRY(squeeze(s, top, err));
    for (int stride = top - lowest; stride >= shortest;
         stride = stride > 1 ? (stride + 1) / 2 : 0) {
        int from = s->best_rung;
        SBP_TRY(squeeze(s, (int)sbp_max(lowest, from - stride), err));
        if (s->best_rung == from)
            SBP_TRY(squeeze(s, (int)sbp_min(top, from + stride), err));
        if (!time_to_beat(s))
            break;
    }
    return SBP_OK;
}

sbp_status sbp_fit(sbp_candidate *out, sbp_space *space, sbp_strategy strategy, bool squeezes,
                   sbp_error *err)
{
    const sbp_request *request = space->request;
    int layers = request->graph->layers;
    int lowest = request->recompute == SBP_AUTO ? 0 : request->recompute * layers;
    int highest = request->recompute == SBP_AUTO ? 2 * layers : lowest;
    search s = {space, strategy, sbp_cluster_usable_bytes(&request->cluster),
                .squeezed = SBP_NEW(space->arena, bool, highest + 1)};
    outcome fastest;
    SBP_TRY(attempt(&fastest, &s, lowest, 0, err));
    if (fastest.peak_bytes > s.usable && squeezes)
        SBP_TRY(climb(&s, lowest, highest, err));
    *out = s.best;
    out->is_squeezed = fastest.peak_bytes > s.usable;
    return SBP_OK;
}
