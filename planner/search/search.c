/* From a request to its plan, or to the reason why there is none. branch.c has the search itself.
 */
#include <inttypes.h>
#include <math.h>

#include "planner/frameworks/framework.h"
#include "planner/search/state.h"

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
    if (!request->has_degrees || !sbp_has(request->schedules, SBP_1F1B))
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
    if (request->interleave <= 1 && !sbp_has(request->schedules, SBP_1F1B))
        return SBP_BAD_INPUT(err,
                             "parallel.schedule: no pipeline of that kind suits these %d devices, "
                             "%d layers and %" PRId64
                             " samples%s; use --set parallel.schedule=auto",
                             sbp_cluster_devices(&request->cluster), request->graph->layers,
                             sbp_graph_samples(request->graph) * request->accumulation,
                             sbp_has(request->schedules, SBP_INTERLEAVED)
                                 ? ", since it needs 2 chunks a stage, and micro-batches that are "
                                   "a multiple of the stages"
                                 : "");
    return SBP_BAD_INPUT(
        err,
        "parallel.interleave: %d chunks a stage need 2 to %d stages, for the %d layers, and "
        "their number must divide both the %d devices and the micro-batches of the %" PRId64
        " samples; none does, so use --set parallel.interleave=auto",
        request->interleave, (int)sbp_max(2, (request->graph->layers + 1) / request->interleave),
        request->graph->layers, sbp_cluster_devices(&request->cluster),
        sbp_graph_samples(request->graph) * request->accumulation);
}

/* The request's own strategy speaks first. */
static sbp_status refuse(const sbp_searching *s, sbp_error *err)
{
    const sbp_error *refusal = &s->refusal[s->request->strategy - sbp_strategies];
    for (int row = 0; row < sbp_strategy_count && !refusal->status; row++)
        refusal = &s->refusal[row];
    return refusal->status ? SBP_FAIL(err, refusal->status, "%s", refusal->message)
                           : refuse_configs(s->arena, s->request, err);
}

/* Where a baseline all but meets the bound of auto's problem, that problem and its bound stay. */
static bool inherits_proof(const sbp_solving *best, const sbp_solving *proved)
{
    if (!proved)
        return false;
    const sbp_candidate *own = &best->plan.candidate;
    const sbp_candidate *other = &proved->plan.candidate;
    int64_t bound = proved->plan.found.lower_bound_ns;
    int64_t objective = best->plan.found.objective_ns;
    return sbp_parallel_equal(&own->parallel, &other->parallel) && own->parallel.stages == 1 &&
           !best->plan.is_squeezed && !proved->plan.is_squeezed &&
           other->zero == other->request->zero &&
           sbp_exposure_equal(&own->exposure, &other->exposure) && objective >= bound &&
           objective <= bound + bound / SBP_SAME_OBJECTIVE_ONE_IN;
}

static void take_best(sbp_plan *plan, const sbp_searching *s)
{
    const sbp_solving *best = s->best;
    const sbp_solving *proof = inherits_proof(best, s->proved) ? s->proved : best;
    plan->request = *best->space->request;
    plan->space = best->space;
    plan->chosen = best->plan.candidate;
    plan->chosen.request = &plan->request;
    plan->winner = sbp_strategy_row(proof->asked.strategy);
    plan->found = best->plan.found;
    plan->found.problem = proof->plan.found.problem;
    plan->found.lower_bound_ns = proof->plan.found.lower_bound_ns;
    plan->is_guided = proof->space->part.guide;
    plan->schedule = best->plan.schedule;
    plan->is_squeezed = best->plan.is_squeezed;
    plan->bound_ns = sbp_min(plan->bound_ns, plan->chosen.cost.step_ns);
    plan->scheme = sbp_scheme_of(plan->arena, &plan->request, &plan->found.layouts,
                                 plan->chosen.strategy, plan->chosen.zero);
}

static sbp_search_record record_of(const sbp_searching *s)
{
    const sbp_screen *screen = s->screen;
    sbp_search_record record = {.of_meshes = s->request->open.mesh,
                                .is_open = s->request->open.mesh || s->request->open.accumulation};
    for (int i = 0; i < screen->standard.count; i++)
        record.listed += sbp_candidate_is_of(&screen->standard.at[i]->candidate, NULL);
    sbp_map seen = {.arena = s->arena};
    for (int b = 0; b < s->branches.count; b++) {
        const sbp_branch *branch = s->branches.at[b];
        if (!branch->is_proved || branch->estimate.strategy->is_baseline)
            continue;
        void **known = sbp_parallel_slot(&seen, &branch->estimate.parallel);
        record.proved += !*known;
        *known = &seen;
    }
    record.configs = (int)sbp_max(screen->open.count, record.proved);
    return record;
}

static sbp_status search(sbp_plan *plan, sbp_searching *s, sbp_error *err)
{
    const sbp_request *request = s->request;
    bool is_among_baselines = request->is_standard && !request->strategy->is_baseline;
    SBP_TRY(sbp_screen_list(s->screen, request, INFINITY, err));
    if (!s->screen->standard.count &&
        (request->is_standard || request->micro_batch || request->open.mesh || request->stages > 1))
        return refuse_configs(s->arena, request, err);
    s->kernels_ns = INFINITY;
    for (int i = 0; i < s->screen->standard.count; i++)
        s->kernels_ns =
            fmin(s->kernels_ns, (double)s->screen->standard.at[i]->candidate.kernels_ns);
    sbp_branch_and_bound(s);
    bool fits = isfinite(sbp_search_best_ns(s));
    if (s->best ? fits && request->compares && !request->takes_any_fit && !request->is_hasty
                : is_among_baselines || request->micro_batch)
        sbp_search_solve_baselines(s);
    if (!s->best)
        return refuse(s, err);
    const sbp_step_cost fastest = s->best->plan.candidate.cost;
    plan->bound_ns = sbp_search_bound_ns(s);
    plan->search = record_of(s);
    plan->room_bytes = sbp_search_make_room(s);
    if (plan->room_bytes < s->room_bytes)
        plan->fastest = fastest;
    take_best(plan, s);
    sbp_search_list_others(s, plan);
    if (fits && request->smaller.count)
        SBP_TRY(sbp_search_find_smaller(s, plan, err));
    plan->search.is_interrupted = sbp_request_is_stopped(request);
    return SBP_OK;
}

sbp_status sbp_search(sbp_plan **out, sbp_arena *arena, const sbp_request *request, sbp_error *err)
{
    SBP_TRY(sbp_plan_new(out, arena, request, err));
    sbp_searching *s = SBP_NEW(arena, sbp_searching, 1);
    *s = (sbp_searching){.arena = sbp_arena_child(arena),
                         .keep = arena,
                         .request = request,
                         .room_bytes = sbp_cluster_usable_bytes(&request->cluster)};
    s->refusal = SBP_NEW(s->arena, sbp_error, sbp_strategy_count);
    s->workers = sbp_workers_new(s->arena, request);
    s->screen = sbp_screen_new(s->arena, arena, sbp_workers_new(s->arena, request));
    sbp_status status;
    SBP_GUARD(status, arena, err, search(*out, s, err));
    sbp_workers_end(s->workers);
    sbp_workers_end(s->screen->workers);
    sbp_arena_free(s->arena);
    return status;
}
