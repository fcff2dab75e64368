/* Chooses the plan. The candidates with the best estimates are solved in full: first under the
 * request's own strategy, and then under each baseline, for comparison. Under auto those may win
 * too, and for a framework that runs only baselines only they do. */
#include "planner/plan.h"

#include <inttypes.h>
#include <string.h>

#include "planner/frameworks/framework.h"
#include "planner/search/bounds.h"
#include "planner/search/solved.h"
#include "planner/search/tuning.h"

static bool is_hopeful(const sbp_solved *s, const sbp_candidate *candidate, sbp_step_cost best,
                       double margin)
{
    return !sbp_solved_fits(s, best) ||
           (candidate->fits && (double)candidate->cost.step_ns <= (double)best.step_ns * margin);
}

static bool is_worth_solving(const sbp_standing *standing, const sbp_candidate *candidate)
{
    return candidate->fits && (candidate->is_sure || standing->misses < SBP_MOST_MISSES);
}

/* What auto gained on the best estimate, it may gain on another. So while solves are quick, which
 * they are on two axes and with memory to spare, it is estimates that are compared. */
static bool may_gain(const sbp_solved *s, const sbp_standing *standing,
                     const sbp_candidate *candidate)
{
    sbp_step_cost best = standing->best.cost;
    if (best.step_ns && candidate->parallel.mesh.axes < 3 && !s->best.plan.is_squeezed)
        best.step_ns = sbp_max(best.step_ns, s->estimates.kept.at[0].cost.step_ns);
    return is_hopeful(s, candidate, best, SBP_AUTO_MARGIN);
}

/* Where the best estimate has a third axis and gains little by it, a plan on two comes first, and
 * may rule out that slow solve. Returns the effort. */
static int run_two_axes_first(sbp_solved *s, sbp_standing *standing)
{
    const sbp_candidate *kept = s->estimates.kept.at;
    for (int i = 0; i < s->estimates.kept.count && !s->request->strategy->is_random; i++) {
        const sbp_candidate candidate = sbp_candidate_for_auto(s->request, kept[i]);
        if ((double)candidate.cost.step_ns > (double)kept[0].cost.step_ns * SBP_GAIN_OF_THIRD_AXIS)
            break;
        if (candidate.parallel.mesh.axes >= 3)
            continue;
        if (i == 0 || !candidate.fits || !candidate.is_sure)
            break;
        sbp_solved_add(s, standing, candidate);
        return candidate.parallel.mesh.axes;
    }
    return 0;
}

/* Until some plan fits, it may spend its budget twice over. */
static void run_auto(sbp_solved *s, sbp_standing *standing)
{
    for (int i = 0, spent = run_two_axes_first(s, standing); i < s->estimates.kept.count; i++) {
        const sbp_candidate candidate = sbp_candidate_for_auto(s->request, s->estimates.kept.at[i]);
        int effort =
            candidate.parallel.mesh.axes < 3 ? candidate.parallel.mesh.axes : SBP_EFFORT_OF_3_AXES;
        int budget = sbp_solved_afford(s, SBP_AUTO_BUDGET) *
                     (sbp_solved_fits(s, standing->best.cost) ? 1 : 2);
        if (spent && s->request->strategy->is_random)
            return;
        if (!may_gain(s, standing, &candidate) || candidate.strategy->is_baseline ||
            !is_worth_solving(standing, &candidate) || sbp_solved_find(s, &candidate) ||
            (spent && spent + effort > budget))
            continue;
        sbp_solved_add(s, standing, candidate);
        spent += effort;
    }
}

/* Without a baseline that splits weights, no estimate shows what auto can do on all devices at
 * once, and any pipeline looks better. */
static void run_unpiped(sbp_solved *s, sbp_standing *standing)
{
    if (s->request->strategy != SBP_AUTO_STRATEGY || s->request->stages > 1 ||
        sbp_strategy_check(sbp_strategy_find("megatron"), s->request->graph, NULL) == SBP_OK)
        return;
    for (const sbp_candidate *c = s->tried.at; c < SBP_END(s->tried); c++)
        if (c->parallel.stages == 1)
            return;
    if (standing->solves)
        sbp_solved_add(s, standing, sbp_candidate_as_asked(s->arena, s->request));
}

/* ZeRO is left to the solver. */
static void reopen(sbp_solved *s, sbp_standing *standing, sbp_candidate candidate)
{
    candidate.zero = sbp_strategy_zero(candidate.strategy, s->request->zero);
    if (!s->request->is_standard && !sbp_solved_find(s, &candidate))
        sbp_solved_add(s, standing, candidate);
}

/* A baseline that is far from winning gets one plan that fits, for the comparison. */
static void run_baseline(sbp_solved *s, sbp_standing *standing, const sbp_strategy *strategy)
{
    for (int i = 0, solved = 0;
         i < s->estimates.kept.count && solved < sbp_solved_afford(s, SBP_MOST_OF_A_BASELINE);
         i++) {
        const sbp_candidate *candidate = &s->estimates.kept.at[i];
        if (sbp_strategy_row(candidate->strategy) != strategy ||
            !is_worth_solving(standing, candidate))
            continue;
        bool may_win = sbp_strategy_may_win(strategy, s->request) &&
                       is_hopeful(s, candidate, s->best.candidate.cost, SBP_BASELINE_MARGIN);
        if (!may_win && (sbp_solved_fits(s, standing->best.cost) || !strategy->is_compared))
            return;
        int misses = standing->misses;
        sbp_solved_add(s, standing, *candidate);
        bool is_miss = standing->misses > misses && !candidate->is_sure;
        if ((may_win || !s->request->open.mesh) && solved < SBP_MOST_REOPENED && !is_miss)
            reopen(s, standing, *candidate);
        solved += !is_miss;
    }
}

static void run_smallest(sbp_solved *s, sbp_standing *standing, const sbp_strategy *strategy)
{
    for (int i = 0; i < SBP_MOST_SMALLEST && !sbp_solved_fits(s, standing->best.cost); i++) {
        sbp_candidate smallest = {.least_bytes = INT64_MAX};
        for (const sbp_candidate *kept = s->estimates.kept.at; kept < SBP_END(s->estimates.kept);
             kept++) {
            const sbp_candidate candidate =
                strategy->is_baseline ? *kept : sbp_candidate_for_auto(s->request, *kept);
            if (sbp_strategy_row(candidate.strategy) == strategy &&
                candidate.least_bytes < smallest.least_bytes &&
                (!sbp_solved_find(s, &candidate) || !standing->solves))
                smallest = candidate;
        }
        if (smallest.least_bytes == INT64_MAX)
            return;
        sbp_solved_add(s, standing, smallest);
        if (strategy->is_baseline && i == 0)
            reopen(s, standing, smallest);
    }
}

/* Some baselines have no meaning on the request's own mesh. */
static bool needs_listing(const sbp_request *request, const sbp_strategy *strategy)
{
    return strategy->is_baseline && (request->has_degrees || request->micro_batch ||
                                     strategy->axes.experts || strategy->axes.context);
}

static const sbp_candidate *first_listed(const sbp_solved *s, const sbp_strategy *strategy)
{
    const sbp_candidate *first = s->estimates.first;
    return first && first[strategy - sbp_strategies].strategy ? &first[strategy - sbp_strategies]
                                                              : NULL;
}

/* Without an estimate, one config gives the plan, or the reason why there is none. */
static void run_unestimated(sbp_solved *s, sbp_standing *standing, const sbp_strategy *strategy)
{
    sbp_request asked = *s->request;
    if (needs_listing(s->request, strategy)) {
        const sbp_candidate *first = first_listed(s, strategy);
        if (!first)
            return;
        asked.stages = first->parallel.stages;
        asked.mesh = first->parallel.mesh;
        asked.accumulation = first->parallel.accumulation;
        strategy = first->strategy;
    } else if (sbp_framework_refuse(s->request, strategy, &standing->refusal) != SBP_OK) {
        return;
    }
    asked.strategy = strategy;
    sbp_solved_add(s, standing, sbp_candidate_as_asked(s->arena, &asked));
}

static sbp_standing run_strategy(sbp_solved *s, const sbp_strategy *strategy)
{
    sbp_standing standing = {.best.strategy = strategy};
    if (strategy->is_baseline) {
        run_baseline(s, &standing, strategy);
    } else {
        run_auto(s, &standing);
        run_unpiped(s, &standing);
    }
    bool is_needed =
        !s->best.space || (s->request->is_standard && !sbp_solved_fits(s, s->best.candidate.cost));
    if (strategy->is_baseline && !strategy->is_compared && !is_needed)
        return standing;
    run_smallest(s, &standing, strategy);
    if (!standing.solves)
        run_unestimated(s, &standing, strategy);
    return standing;
}

static void add_comparison(sbp_plan *plan, const sbp_standing *standing)
{
    const sbp_candidate *best = &standing->best;
    sbp_comparison own = {.name = best->strategy->name, .about = best->about, .cost = best->cost};
    if (!best->cost.step_ns)
        own.refusal = sbp_print(plan->arena, "%s", standing->refusal.message);
    for (int b = plan->baselines.count - 1; b >= 0 && !own.refusal; b--) {
        const sbp_comparison *other = &plan->baselines.at[b];
        if (!other->refusal && strcmp(other->about, own.about) == 0 &&
            other->cost.step_ns == own.cost.step_ns &&
            other->cost.peak_bytes == own.cost.peak_bytes)
            own.same_as = other->name;
    }
    *SBP_PUSH(plan->arena, plan->baselines) = own;
}

static bool is_listed(const sbp_plan *plan, const sbp_request *request,
                      const sbp_candidate *candidate)
{
    const sbp_parallel own = sbp_candidate_for_auto(request, *candidate).parallel;
    for (int i = -1; i < plan->runners_up.count; i++) {
        const sbp_candidate *listed = i < 0 ? &plan->chosen : &plan->runners_up.at[i];
        const sbp_parallel other = sbp_candidate_for_auto(request, *listed).parallel;
        if (sbp_parallel_equal(&own, &other) || strcmp(listed->about, candidate->about) == 0)
            return true;
    }
    return false;
}

/* Whether the parallel config had a faster plan, without the headroom. */
static bool was_given_up(const sbp_solved *s, const sbp_parallel *parallel)
{
    for (const sbp_candidate *c = s->tried.at; c < SBP_END(s->tried); c++)
        if (sbp_parallel_equal(&c->parallel, parallel) && sbp_solved_fits(s, c->cost) &&
            sbp_strategy_may_win(c->strategy, s->request) &&
            c->cost.step_ns < s->best.candidate.cost.step_ns)
            return true;
    return false;
}

/* The best plan in each of the next best parallel configs, but for those that read the same. */
static void list_runners_up(sbp_plan *plan, const sbp_solved *s)
{
    enum { MOST_RUNNERS_UP = 3 };
    const double far_behind_ns = 1.5 * (double)plan->chosen.cost.step_ns;
    while (plan->runners_up.count < MOST_RUNNERS_UP) {
        const sbp_candidate *next = NULL;
        for (const sbp_candidate *c = s->tried.at; c < SBP_END(s->tried); c++)
            if (sbp_solved_fits(s, c->cost) && sbp_strategy_may_win(c->strategy, s->request) &&
                !was_given_up(s, &c->parallel) && !is_listed(plan, s->request, c) &&
                (!next || sbp_solved_beats(s, c->cost, next->cost)))
                next = c;
        if (!next || (double)next->cost.step_ns > far_behind_ns)
            return;
        *SBP_PUSH(plan->arena, plan->runners_up) = *next;
    }
}

/* A plan may beat the baseline of its own scheme by many small things. */
static void note_small_departures(sbp_plan *plan)
{
    for (const sbp_comparison *b = plan->baselines.at; b < SBP_END(plan->baselines); b++) {
        double saving =
            100 * (1 - (double)plan->chosen.cost.step_ns / (double)sbp_max(1, b->cost.step_ns));
        if (!plan->scheme.departures.count && saving >= 2 &&
            strcmp(b->about, plan->chosen.about) == 0)
            *SBP_PUSH(plan->arena, plan->scheme.departures) = sbp_print(
                plan->arena, "small ops and the routes of reshards differ, which saves %.0f%%",
                saving);
    }
}

static void finish(sbp_plan *plan, const sbp_solved *s)
{
    const sbp_estimates *estimates = &s->estimates;
    plan->request = *s->best.space->request;
    plan->space = s->best.space;
    plan->chosen = s->best.candidate;
    plan->winner = sbp_strategy_row(s->best.strategy);
    plan->found = s->best.plan.found;
    plan->schedule = s->best.plan.schedule;
    plan->is_squeezed = s->best.plan.is_squeezed;
    if (s->request->open.mesh || s->request->open.accumulation)
        plan->search = (sbp_search_record){.of_meshes = s->request->open.mesh,
                                           .listed = estimates->listed,
                                           .bounded = estimates->bounded,
                                           .solved = s->tried.count + s->solved_again};
    plan->bound_ns = sbp_kernels_bound_ns(plan->arena, &plan->request);
    if (estimates->listed)
        plan->bound_ns = sbp_min(plan->bound_ns, estimates->bound_ns);
    plan->scheme = sbp_scheme_of(plan->arena, &plan->request, &plan->found.layouts,
                                 plan->chosen.strategy, plan->chosen.zero);
    note_small_departures(plan);
    list_runners_up(plan, s);
    for (int i = 0; i < s->spaces.count; i++)
        if (s->spaces.at[i] != plan->space)
            sbp_arena_free(s->spaces.at[i]->arena);
}

/* The cause, if only the framework's own check rules out the given degrees. Of the candidates with
 * the fewest stages, the last splits the sequence, and so has the fewest other faults. */
static sbp_status blame_framework(sbp_arena *scratch, const sbp_request *request, sbp_error *err)
{
    sbp_framework lenient = *request->framework;
    sbp_request open = *request;
    lenient.check = NULL;
    open.framework = &lenient;
    const sbp_candidates all = sbp_candidates_of(scratch, scratch, &open);
    if (!all.count)
        return SBP_OK;
    int last = 0;
    while (last + 1 < all.count && all.at[last + 1].parallel.stages == all.at[0].parallel.stages)
        last++;
    return sbp_framework_check(request, &all.at[last].parallel, all.at[last].strategy, err);
}

/* driver/degrees.c has refused the degrees that fail one by one. */
static sbp_status refuse_degrees(sbp_arena *scratch, const sbp_request *request, sbp_error *err)
{
    sbp_request open = *request;
    open.micro_batch = 0;
    bool blames_batch = request->micro_batch && sbp_candidates_of(scratch, scratch, &open).count;
    if (blames_batch)
        return SBP_BAD_INPUT(
            err,
            "%s: the %" PRId64 " samples of a step are not %s micro-batches of %" PRId64
            " for each data-parallel replica; change train.micro_batch or train.global_batch%s",
            request->micro_batch_where, sbp_graph_samples(request->graph) * request->accumulation,
            request->open.accumulation ? "whole" : sbp_count_text(request->accumulation).text,
            request->micro_batch,
            request->open.accumulation ? "" : ", or remove train.accumulation");
    if (!request->has_degrees || request->interleave > 1)
        return SBP_OK;
    SBP_TRY_AT(request->degrees_where, blame_framework(scratch, request, err), err);
    return SBP_BAD_INPUT(
        err,
        "%s: these degrees do not lie on %s: of tp, tp x cp, tp x cp x dp_shard, etp and etp x ep, "
        "each must divide the larger ones, and %s",
        request->degrees_where, request->open.mesh ? "one mesh" : "parallel.mesh",
        request->open.mesh ? "they may cut it into at most 4 axes; change one, or leave it open"
                           : "be the product of its last axes; remove parallel.mesh");
}

/* Why there is no way at all to use the cluster. */
static sbp_status refuse_configs(sbp_arena *scratch, const sbp_request *request, sbp_error *err)
{
    SBP_TRY(refuse_degrees(scratch, request, err));
    const char *widest =
        sbp_framework_has(request->framework, SBP_HAS_TENSOR) ? "megatron+sp" : "data";
    const sbp_strategy *strategy =
        request->strategy->is_baseline ? request->strategy : sbp_strategy_find(widest);
    SBP_TRY_AT("parallel.target", sbp_framework_refuse(request, strategy, err), err);
    return SBP_BAD_INPUT(
        err,
        "parallel.interleave: %d chunks a stage need 2 to %d stages, for the %d layers, and "
        "their number must divide both the %d devices and the micro-batches of the %" PRId64
        " samples; none does, so use --set parallel.interleave=auto",
        request->interleave, (int)sbp_max(2, (request->graph->layers + 1) / request->interleave),
        request->graph->layers, sbp_cluster_devices(&request->cluster),
        sbp_graph_samples(request->graph) * request->accumulation);
}

static bool suits_framework(const sbp_strategy *baseline, const sbp_framework *framework)
{
    if (baseline->axes.context) /* its variants may have no tensor axis */
        return !framework->runs_only_baselines || framework->contexts;
    return (!baseline->axes.tensor || sbp_framework_has(framework, SBP_HAS_TENSOR)) &&
           (!baseline->axes.experts || sbp_framework_has(framework, SBP_HAS_EXPERT));
}

static bool needs_estimates(const sbp_request *request)
{
    return request->open.mesh || request->open.accumulation || request->stages > 1 ||
           request->is_standard || request->micro_batch ||
           (request->zero == SBP_AUTO && (request->compares || !request->strategy->is_random));
}

sbp_status sbp_search(sbp_plan **out, sbp_arena *arena, const sbp_request *request, sbp_error *err)
{
    const sbp_strategy *end = sbp_strategies + sbp_strategy_count;
    sbp_solved s = {.arena = arena,
                    .request = request,
                    .room_bytes = sbp_cluster_usable_bytes(&request->cluster)};
    SBP_TRY(sbp_plan_new(out, arena, request, err));
    sbp_plan *plan = *out;
    *SBP_PUSH(arena, s.spaces) = plan->space;
    if (needs_estimates(request)) {
        SBP_TRY(sbp_estimates_of(&s.estimates, arena, request, err));
        if (!s.estimates.listed)
            return refuse_configs(arena, request, err);
    }
    bool is_among_baselines = request->is_standard && !request->strategy->is_baseline;
    sbp_standing own = is_among_baselines ? (sbp_standing){0} : run_strategy(&s, request->strategy);
    SBP_LIST(sbp_standing) compared = {0};
    bool compares = is_among_baselines ||
                    (request->compares && (own.best.cost.step_ns || request->micro_batch));
    for (const sbp_strategy *b = sbp_strategies; b < end && compares; b++) {
        if (!b->is_baseline || !suits_framework(b, request->framework) ||
            sbp_strategy_check(b, request->graph, NULL) != SBP_OK)
            continue;
        const sbp_standing standing = b == request->strategy ? own : run_strategy(&s, b);
        if (standing.best.cost.step_ns || (standing.refusal.status && b->is_compared))
            *SBP_PUSH(arena, compared) = standing;
        if (!own.refusal.status)
            own.refusal = standing.refusal;
    }
    const sbp_step_cost fastest = s.best.candidate.cost;
    plan->room_bytes = sbp_solved_make_room(&s, compared.at, compared.count);
    if (plan->room_bytes < s.room_bytes)
        plan->fastest = fastest;
    if (s.ran_out)
        return SBP_OUT_OF_MEMORY(err);
    if (!s.best.space && !own.refusal.status)
        return refuse_configs(arena, request, err);
    if (!s.best.space)
        return SBP_FAIL(err, own.refusal.status, "%s", own.refusal.message);
    for (int i = 0; i < compared.count; i++)
        add_comparison(plan, &compared.at[i]);
    finish(plan, &s);
    return SBP_OK;
}
