/* The solver picks the layouts of the reduced graph, first with memory free. If they need
 * recomputation, memory is worth about what that costs, and it picks them again under rising rents.
 * If traffic turns out to be exposed, it does all of that again, charging it. */
#include <math.h>

#include "planner/search/guide.h"
#include "planner/search/screen/look.h"

typedef struct {
    sbp_looking *looking;
    sbp_listed *listed;
    sbp_candidate candidate;
    sbp_arena *arena;
    sbp_space *space;
    sbp_profiles profiles; /* of the candidate as it is */
    double dearest;        /* of the rents that are tried */
    sbp_profile last;      /* whose exposure is to be followed */
    double slow_ns;        /* the least floor that has cut it short */
    bool is_hopeless;      /* it does not fit under any rent */
} open_look;

static bool add_profile(open_look *l, int index)
{
    const sbp_recompute mode = sbp_mode_of(l->candidate.request, index);
    l->profiles.of_mode[index] =
        sbp_profile_of(l->arena, l->profiles.reduced, l->space, &l->candidate, mode);
    return l->profiles.of_mode[index].block;
}

static bool start_profiles(open_look *l)
{
    memset(l->profiles.of_mode, 0, sizeof l->profiles.of_mode);
    return add_profile(l, 0);
}

/* Over all schedules, as the profiles are so far. */
typedef struct {
    int64_t least_ns;
    bool all_are_roomy; /* of those that are fast enough */
} first_glance;

static first_glance glance_at(const open_look *l)
{
    const sbp_profiles floors = sbp_floors_of(l->arena, &l->profiles);
    first_glance g = {.least_ns = INT64_MAX, .all_are_roomy = true};
    sbp_candidate c = l->candidate;
    for (c.pipeline = (sbp_pipeline){0}; sbp_next_pipeline(&c.pipeline, c.request, &c.parallel);) {
        sbp_stages_arrange(&c, l->arena, &floors, 0);
        g.least_ns = sbp_min(g.least_ns, c.cost.step_ns);
        if ((double)c.cost.step_ns >= l->looking->cutoff.ns)
            continue;
        sbp_stages_arrange(&c, l->arena, &l->profiles, 0);
        g.all_are_roomy &= sbp_is_roomy(&c);
    }
    return g;
}

/* Returns the best. */
static sbp_candidate estimate(open_look *l)
{
    sbp_candidate c = l->candidate;
    sbp_candidate best = {0};
    int64_t limit = sbp_estimate_limit_bytes(&c.request->cluster);
    for (c.pipeline = (sbp_pipeline){0}; sbp_next_pipeline(&c.pipeline, c.request, &c.parallel);) {
        const sbp_candidate made =
            sbp_look_estimate(l->looking, l->arena, l->listed, c, &l->profiles);
        if (!best.cost.step_ns || sbp_step_cost_beats(made.cost, best.cost, limit))
            best = made;
    }
    return best;
}

/* The nanoseconds of a step that it costs to save a byte by running forward again. */
static double rent_of_recomputing(const open_look *l)
{
    const sbp_reduced *reduced = l->profiles.reduced;
    const sbp_parallel *parallel = &l->candidate.parallel;
    double ns = 0;
    double bytes = 1;
    for (int b = 0; b <= reduced->graph->layers; b++) {
        ns += reduced->repeats[b] * (double)l->profiles.of_mode->block[b].front_ns[0];
        bytes += reduced->repeats[b] * (double)l->profiles.of_mode->block[b].held_bytes;
    }
    double turns = (double)parallel->accumulation +
                   (parallel->stages - 1.0) / l->candidate.pipeline.interleave;
    return ns * turns / (bytes * (double)sbp_first_in_flight(parallel));
}

/* Estimates the candidate as it is. Its step is 0 if it has no plan, or a floor rules it out. */
static sbp_candidate look_once(open_look *l, bool wants_room)
{
    if (!start_profiles(l))
        return (sbp_candidate){0};
    const first_glance g = glance_at(l);
    if ((double)g.least_ns >= l->looking->cutoff.ns) {
        l->listed->likely_ns = fmin(l->listed->likely_ns, (double)g.least_ns * SBP_NEAR_BEST);
        l->slow_ns = fmin(l->slow_ns, (double)g.least_ns);
        return (sbp_candidate){0};
    }
    if (!g.all_are_roomy && wants_room)
        return (sbp_candidate){.cost = {g.least_ns, INT64_MAX}};
    if (!g.all_are_roomy && l->candidate.request->recompute == SBP_AUTO &&
        !(add_profile(l, SBP_RECOMPUTE_SELECTIVE) && add_profile(l, SBP_RECOMPUTE_FULL)))
        return (sbp_candidate){0};
    return estimate(l);
}

/* Whether the candidate, as it is, is better than `best`, which it then replaces. */
static bool improves(open_look *l, sbp_candidate *best)
{
    const sbp_candidate made = look_once(l, false);
    int64_t limit = sbp_estimate_limit_bytes(&l->candidate.request->cluster);
    if (!made.cost.step_ns ||
        (best->cost.step_ns && !sbp_step_cost_beats(made.cost, best->cost, limit)))
        return false;
    *best = made;
    l->last = l->profiles.of_mode[0];
    return true;
}

static int64_t most_working_bytes(const sbp_profile *profile, const sbp_reduced *reduced)
{
    int64_t most = 0;
    for (int b = 0; b <= reduced->graph->layers; b++)
        most = sbp_max(most, profile->block[b].working_bytes);
    return most;
}

/* While nothing fits, it halves the largest operands if those could make the difference, and else
 * raises the rent. It gives up on either once that saves nothing. */
static void shrink(open_look *l, sbp_candidate *best, int64_t limit)
{
    sbp_candidate *c = &l->candidate;
    int narrowings = SBP_MOST_ESTIMATED_NARROWINGS;
    bool may_raise = true;
    while (best->cost.peak_bytes > limit) {
        int64_t before = best->cost.peak_bytes;
        bool narrows = narrowings > 0 && l->last.widest_bytes > 1 &&
                       most_working_bytes(&l->last, l->profiles.reduced) >
                           (before - limit) * (may_raise ? 4 : 2) / 2;
        if (!narrows && (!may_raise || c->rent >= l->dearest))
            return;
        if (narrows)
            c->widest_bytes = l->last.widest_bytes / 2;
        else
            c->rent *= before > 2 * limit ? 32 : 4;
        bool has_saved =
            improves(l, best) && best->cost.peak_bytes < before - before / SBP_SNUG_ONE_IN;
        if (narrows)
            narrowings = has_saved ? narrowings - 1 : 0;
        may_raise &= narrows || has_saved;
        c->widest_bytes = best->widest_bytes;
    }
}

/* Selective recomputation costs about a quarter of the rent of full, so it starts there. The rent
 * leaps while nothing fits. From a rent that fits it goes down, or else up, while that helps. The
 * candidate is left with the best. */
static void climb_rents(open_look *l)
{
    int64_t limit = sbp_estimate_limit_bytes(&l->candidate.request->cluster);
    sbp_candidate *c = &l->candidate;
    bool is_again = c->rent > 0;
    double first = is_again ? c->rent : rent_of_recomputing(l) / 4;
    l->dearest = is_again ? l->dearest : first * SBP_DEAREST_RENT;
    sbp_candidate best = {0};
    c->rent = first;
    if (!improves(l, &best)) {
        c->rent = first / 16; /* it was too slow */
        if (!is_again)
            improves(l, &best);
        return;
    }
    shrink(l, &best, limit);
    l->is_hopeless = best.cost.peak_bytes > limit;
    double fitting = c->rent;
    for (int i = 0; i < 2 && fitting == first && !l->is_hopeless; i++) {
        c->rent /= 4;
        if (!improves(l, &best))
            break;
    }
    for (c->rent = fitting;
         best.rent == c->rent && best.level && !l->is_hopeless && c->rent < l->dearest;) {
        c->rent *= 2;
        improves(l, &best);
    }
    c->rent = best.rent;
    c->widest_bytes = best.widest_bytes;
}

/* Once memory has had a rent, that is where the next search for one starts. */
static void look_as_it_is(open_look *l)
{
    bool lacks_room = l->candidate.rent > 0 || look_once(l, true).cost.peak_bytes == INT64_MAX;
    l->last = l->candidate.rent > 0 ? (sbp_profile){0} : l->profiles.of_mode[0];
    if (lacks_room)
        climb_rents(l);
}

/* With the exposure that was found, and then with the network's own time, where it is busy. */
static void look_at_exposures(open_look *l)
{
    const sbp_profile *last = &l->last;
    const sbp_exposure least = l->candidate.exposure;
    for (int round = 0; round < SBP_MOST_ESTIMATED_EXPOSURES && last->block && last->is_misjudged &&
                        sbp_space_work(l->space) < SBP_WORK_OF_ONE_LOOK;
         round++) {
        l->candidate.exposure = last->exposure;
        if (round == 1 && last->is_network_bound) {
            l->candidate.exposure = least;
            l->candidate.exposure.network = SBP_EXPOSURE_PARTS * 7 / 8;
        }
        look_as_it_is(l);
    }
}

/* The bubble's weight in the objective is guessed before the interleaving is chosen. */
static int usual_interleave(const sbp_candidate *c)
{
    int usual = 0;
    for (sbp_pipeline p = {0}; sbp_next_pipeline(&p, c->request, &c->parallel) &&
                               (!usual || p.interleave <= SBP_USUAL_INTERLEAVE);)
        usual = p.interleave;
    return usual;
}

void sbp_look_at_open(sbp_looking *looking, sbp_listed *listed)
{
    open_look l = {.looking = looking,
                   .listed = listed,
                   .candidate = listed->candidate,
                   .arena = sbp_arena_child(looking->arena),
                   .slow_ns = INFINITY};
    const sbp_request *request = l.candidate.request;
    l.candidate.zero = request->zero;
    l.candidate.exposure = sbp_least_exposure(&request->cluster.device);
    l.candidate.pipeline.interleave = usual_interleave(&l.candidate);
    l.profiles = sbp_no_profiles(l.arena, &l.candidate, &listed->model->reduced);
    if (sbp_guided_space(&l.space, l.arena, l.profiles.request, listed->model->outline.graph,
                         NULL) == SBP_OK) {
        l.profiles.topology = &l.space->routers->topology;
        look_as_it_is(&l);
        if (!l.is_hopeless)
            look_at_exposures(&l);
        looking->work += sbp_space_work(l.space);
    }
    /* If the best plan turns out slower than its estimate, what was cut short is looked at again.
     */
    listed->slow_ns = looking->estimates.count
                          ? l.slow_ns
                          : fmax(looking->cutoff.ns, listed->likely_ns / SBP_NEAR_BEST);
    sbp_arena_free(l.arena);
}
