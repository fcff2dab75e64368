#include "planner/search/solved.h"

#include <string.h>

#include "planner/layouts/scheme.h"
#include "planner/search/tuning.h"

bool sbp_solved_fits(const sbp_solved *s, sbp_step_cost cost)
{
    return cost.step_ns && cost.peak_bytes <= s->room_bytes;
}

bool sbp_solved_beats(const sbp_solved *s, sbp_step_cost a, sbp_step_cost b)
{
    return a.step_ns && (!b.step_ns || sbp_step_cost_beats(a, b, s->room_bytes));
}

/* Data parallelism with ZeRO 3 is FSDP. */
static bool are_same_strategy(const sbp_candidate *a, const sbp_candidate *b)
{
    const sbp_strategy *x = a->strategy;
    const sbp_strategy *y = b->strategy;
    return x->is_baseline == y->is_baseline && memcmp(&x->axes, &y->axes, sizeof x->axes) == 0 &&
           sbp_strategy_zero(x, a->zero) == sbp_strategy_zero(y, b->zero);
}

const sbp_candidate *sbp_solved_find(const sbp_solved *s, const sbp_candidate *wanted)
{
    for (const sbp_candidate *c = s->tried.at; c < SBP_END(s->tried); c++)
        if (sbp_parallel_equal(&c->parallel, &wanted->parallel) &&
            c->pipeline.interleave == wanted->pipeline.interleave && are_same_strategy(c, wanted))
            return c;
    return NULL;
}

/* On so many axes, all layouts take too long to list for a baseline's few. */
static sbp_status find_space(sbp_space **out, sbp_solved *s, const sbp_candidate *candidate,
                             sbp_error *err)
{
    const sbp_parallel *parallel = &candidate->parallel;
    bool is_narrow = candidate->strategy->is_baseline && s->request->open.mesh &&
                     !s->request->constraints.count &&
                     sbp_mesh_split_axes(&parallel->mesh) > SBP_MOST_SEARCHED_AXES;
    const sbp_strategy *narrowed_to = is_narrow ? candidate->strategy : NULL;
    for (int i = 0; i < s->spaces.count; i++) {
        *out = s->spaces.at[i];
        const sbp_parallel own = sbp_parallel_of((*out)->request);
        if (sbp_parallel_equal(&own, parallel) && (*out)->narrowed_to == narrowed_to)
            return SBP_OK;
    }
    SBP_TRY(sbp_space_of(out, s->arena, s->request, parallel, narrowed_to, err));
    *SBP_PUSH(s->arena, s->spaces) = *out;
    return SBP_OK;
}

/* Where a baseline all but meets the bound of auto's problem, that problem and its bound stay. */
static void replace_best(sbp_winner *best, sbp_winner next)
{
    sbp_found *found = &next.plan.found;
    int64_t bound = best->plan.found.lower_bound_ns;
    if (best->space == next.space && best->strategy == SBP_AUTO_STRATEGY &&
        next.strategy != SBP_AUTO_STRATEGY && next.candidate.parallel.stages == 1 &&
        !best->plan.is_squeezed && !next.plan.is_squeezed &&
        memcmp(&next.plan.exposure, &best->plan.exposure, sizeof(sbp_exposure)) == 0 &&
        found->objective_ns >= bound &&
        found->objective_ns <= bound + bound / SBP_SAME_OBJECTIVE_ONE_IN) {
        found->problem = best->plan.found.problem;
        found->lower_bound_ns = bound;
        next.strategy = SBP_AUTO_STRATEGY;
    } else {
        sbp_arena_free(best->plan.arena);
    }
    *best = next;
}

/* Takes a block from the fullest stage, towards the emptiest. Returns false if it has none to
 * spare. */
static bool move_block(sbp_pipeline *pipeline, sbp_arena *arena, const sbp_stage *stage, int blocks)
{
    int chunks = sbp_pipeline_chunks(pipeline);
    int *first = SBP_NEW(arena, int, chunks + 1);
    memcpy(first, pipeline->first_block, (size_t)chunks * sizeof *first);
    first[chunks] = blocks;
    int from = 0;
    int to = 0;
    for (int c = 0; c < chunks; c++) {
        int64_t over =
            stage[c % pipeline->stages].peak_bytes - stage[from % pipeline->stages].peak_bytes;
        if (over > 0 || (over == 0 && first[c + 1] - first[c] > first[from + 1] - first[from]))
            from = c;
        if (stage[c % pipeline->stages].peak_bytes < stage[to].peak_bytes)
            to = c;
    }
    if (first[from + 1] - first[from] < 2 || from % pipeline->stages == to)
        return false;
    to += from - from % pipeline->stages; /* in the same round of chunks */
    for (int c = (int)sbp_min(from, to) + 1; c <= sbp_max(from, to); c++)
        first[c] += from < to ? -1 : 1;
    pipeline->first_block = first;
    return true;
}

/* The cuts were chosen by estimates, so where a plan just misses, other cuts may fit. */
static sbp_status fit_pipeline(sbp_winner *w, const sbp_solved *s, sbp_error *err)
{
    sbp_candidate cut = w->candidate;
    SBP_TRY(sbp_fit_in_memory(&w->plan, w->space, &cut, s->room_bytes, err));
    for (int i = 0; i < SBP_MOST_RECUTS && cut.pipeline.stages > 1 &&
                    !sbp_splits_evenly(s->request, &cut.pipeline, s->request->graph->layers);
         i++) {
        int64_t peak = w->plan.schedule.peak_bytes;
        sbp_fitted other;
        if (peak <= s->room_bytes || (double)peak > (double)s->room_bytes * SBP_RECUT_MARGIN ||
            !move_block(&cut.pipeline, s->arena, w->plan.schedule.stage,
                        s->request->graph->layers + 1))
            break;
        SBP_TRY(sbp_fit_in_memory(&other, w->space, &cut, s->room_bytes, err));
        bool is_smaller = other.schedule.peak_bytes < peak;
        sbp_arena_free(is_smaller ? w->plan.arena : other.arena);
        if (!is_smaller)
            break;
        w->plan = other;
        w->candidate = cut;
    }
    return SBP_OK;
}

/* Left to itself, the solver may share out the samples otherwise than the user has asked. */
static sbp_status describe(sbp_winner *w, const sbp_solved *s, sbp_error *err)
{
    const sbp_scheme scheme =
        sbp_scheme_of(w->plan.arena, w->space->request, &w->plan.found.layouts,
                      w->candidate.strategy, w->candidate.zero);
    int64_t asked = s->request->micro_batch;
    w->candidate.about = sbp_print(s->arena, "%s%s", scheme.is_standard ? "" : "nearest to ",
                                   sbp_scheme_text(&scheme).text);
    if (!asked || scheme.micro_batch == asked)
        return SBP_OK;
    sbp_arena_free(w->plan.arena);
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "%s: no plan has this micro-batch; remove train.micro_batch",
                    s->request->micro_batch_where);
}

/* Gives the candidate its cost, which is 0 if it has no plan. */
static void solve(sbp_solved *s, sbp_standing *standing, sbp_candidate *candidate)
{
    sbp_winner next = {.candidate = *candidate, .strategy = candidate->strategy};
    sbp_error err = {0};
    sbp_request_tell(s->request, "solving %s: %s", candidate->strategy->name,
                     sbp_parallel_text(&candidate->parallel, candidate->pipeline.interleave).text);
    if (find_space(&next.space, s, candidate, &err) != SBP_OK ||
        fit_pipeline(&next, s, &err) != SBP_OK || describe(&next, s, &err) != SBP_OK) {
        s->ran_out |= err.status == SBP_ERR_NOMEM;
        if (!standing->refusal.status)
            standing->refusal = err;
        candidate->cost = (sbp_step_cost){0};
        return;
    }
    candidate->cost = next.candidate.cost = sbp_step_cost_of(&next.plan.schedule);
    candidate->about = next.candidate.about;
    if (sbp_strategy_may_win(candidate->strategy, s->request) &&
        sbp_solved_beats(s, next.candidate.cost, s->best.candidate.cost))
        replace_best(&s->best, next);
    else
        sbp_arena_free(next.plan.arena);
}

void sbp_solved_add(sbp_solved *s, sbp_standing *standing, sbp_candidate candidate)
{
    const sbp_candidate *known = sbp_solved_find(s, &candidate);
    if (known && known->cost.step_ns) {
        candidate.cost = known->cost;
        candidate.about = known->about;
    } else {
        solve(s, standing, &candidate);
        *SBP_PUSH(s->arena, s->tried) = candidate;
    }
    standing->solves++;
    standing->misses += !sbp_solved_fits(s, candidate.cost);
    if (sbp_solved_beats(s, candidate.cost, standing->best.cost))
        standing->best = candidate;
}

/* The best estimates lie close together, so a larger graph makes do with fewer, down to a third. */
int sbp_solved_afford(const sbp_solved *s, int solves)
{
    return (int)sbp_max((solves + 2) / 3, (int64_t)solves * SBP_MOST_OPS /
                                              sbp_max(SBP_MOST_OPS, s->request->graph->ops.count));
}

/* Axes of one device serve only to place a baseline's roles. */
sbp_candidate sbp_candidate_for_auto(const sbp_request *request, sbp_candidate candidate)
{
    sbp_mesh kept = {0};
    for (int a = 0; a < candidate.parallel.mesh.axes; a++)
        if (candidate.parallel.mesh.size[a] > 1)
            kept.size[kept.axes++] = candidate.parallel.mesh.size[a];
    if (request->open.mesh && kept.axes > SBP_MOST_SEARCHED_AXES)
        return candidate;
    candidate.parallel.mesh = !request->open.mesh ? request->mesh
                              : kept.axes         ? kept
                                                  : (sbp_mesh){1, {1}};
    candidate.strategy = request->strategy;
    candidate.zero = request->zero;
    return candidate;
}
