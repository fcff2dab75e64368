/* The public solver: the search runs on other threads while the caller's watches the clock.
 *
 * The search needs costs whose sum fits in 56 bits. Rounding them all for a few that are huge would
 * lose the small ones, so those few are clipped. That changes no answer which costs less than the
 * clip. If the bound reaches it, the search starts again with a higher clip, and only then rounds.
 */
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <time.h>

#include "planner/solver/constrained/loaded.h"
#include "planner/solver/solve.h"
#include "planner/solver/store.h"
#include "planner/solver/team.h"

enum { MOST_THREADS = 1024, EXACT_BITS = 56, CLIP_OVER_BOUND = 16 };

typedef struct {
    sbp_answer answer; /* first: the public handle points here */
    sbp_arena *arena;
} owned_answer;

typedef struct {
    const sbp_problem *given;
    sbp_solve_options options;
    int64_t clip; /* the search's costs are the given ones cut to this, */
    int shift;    /* over 2^shift */
    sbp_incumbent *incumbent;
    sbp_effort effort;
    double start_s;
    int *latest;       /* room for the incumbent's choices */
    sbp_solution best; /* of all searches, in the given costs */
    bool is_found, is_impossible, is_stopped;
    atomic_bool has_ended;
} solve_job;

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static sbp_wide wide_of(sbp_total total)
{
    return (sbp_wide){(uint64_t)(total >> 64), (uint64_t)total};
}

/* A limit of 0 means none to the solver, so here it forbids what uses anything. */
static void forbid_usage(sbp_problem *problem, sbp_arena *arena)
{
    for (int u = 0; u < problem->nodes.count; u++) {
        sbp_node *node = &problem->nodes.at[u];
        int64_t *cost = SBP_COPY(arena, node->cost, node->choices);
        for (int x = 0; node->usage && node->begin < node->end && x < node->choices; x++)
            if (node->usage[x])
                cost[x] = SBP_FORBIDDEN;
        node->cost = cost;
    }
}

static void prepare(solve_job *j, sbp_arena *arena)
{
    enum { FIRST_SWEEPS = 12, FIRST_ADDITIONS = 10000000 };
    int64_t limit = ((const sbp_store *)j->given)->usage_limit;
    j->shift = 0;
    j->has_ended = false;
    for (sbp_total ceiling = sbp_problem_ceiling(arena, j->given, j->clip);
         ceiling >> j->shift >> EXACT_BITS;)
        j->shift++;
    sbp_problem *problem = SBP_NEW(arena, sbp_problem, 1);
    *problem = sbp_problem_scale(arena, j->given, j->clip, -j->shift);
    problem->usage_limit = sbp_max(limit, 0);
    if (limit == 0)
        forbid_usage(problem, arena);
    j->incumbent = sbp_incumbent_new(arena, problem);
    int64_t work = j->options.work ? sbp_min(j->options.work, INT64_MAX / 2) : INT64_MAX / 2;
    double elimination = j->options.seconds ? fmin(j->options.seconds, 1e6) * 1e9 : 1e15;
    j->effort = (sbp_effort){.elimination = sbp_min(work, (int64_t)elimination),
                             .sweeps = FIRST_SWEEPS,
                             .additions = FIRST_ADDITIONS,
                             .anytime = work,
                             .threads = j->options.threads ? j->options.threads : sbp_team_cores(),
                             .cutoff = j->clip < SBP_FORBIDDEN ? j->clip >> j->shift : 0};
}

static sbp_answer answer_of(solve_job *j)
{
    sbp_solution *best = &j->best;
    const sbp_solution news = sbp_incumbent_read(j->incumbent, j->latest);
    bool is_exact = !j->shift && j->clip == SBP_FORBIDDEN;
    j->is_impossible = news.lower_bound >= SBP_FORBIDDEN;
    if (news.lower_bound << j->shift > best->lower_bound)
        best->lower_bound = news.lower_bound << j->shift;
    if (sbp_solution_is_feasible(&news, j->incumbent->problem)) {
        sbp_total cost = is_exact ? news.cost : sbp_problem_cost(j->given, j->latest);
        if (!j->is_found || cost < best->cost) {
            memcpy(best->choice, j->latest, (size_t)j->given->nodes.count * sizeof(int));
            best->cost = cost;
            best->usage = news.usage;
        }
        j->is_found = true;
    }
    return (sbp_answer){.found = j->is_found,
                        .cost = wide_of(best->cost),
                        .lower_bound = wide_of(best->lower_bound),
                        .seconds = now_s() - j->start_s,
                        .nodes = j->given->nodes.count};
}

static void watch(solve_job *j)
{
    const double between_calls_s = 0.05;
    double next_s = between_calls_s;
    while (!atomic_load(&j->has_ended) && !atomic_load(&j->incumbent->stop)) {
        double seconds = now_s() - j->start_s;
        nanosleep(&(struct timespec){0, (long)(1e9 * fmin(1e-4 + seconds / 16, 0.01))}, NULL);
        bool goes_on = !j->options.seconds || now_s() - j->start_s < j->options.seconds;
        if (goes_on && j->options.watch && seconds >= next_s) {
            sbp_answer so_far = answer_of(j);
            goes_on = j->is_impossible || j->options.watch(j->options.context, &so_far);
            next_s = seconds + between_calls_s;
        }
        j->is_stopped = !goes_on;
        if (!goes_on)
            atomic_store(&j->incumbent->stop, true);
    }
}

static void search_or_watch(void *context, sbp_arena *arena, int index)
{
    solve_job *j = context;
    if (index == 0) {
        watch(j);
        return;
    }
    sbp_solve_on(j->incumbent, arena, j->effort);
    atomic_store(&j->has_ended, true);
}

static sbp_answer search(solve_job *j, sbp_arena *arena)
{
    const sbp_problem *given = j->given;
    bool fits = !(sbp_problem_ceiling(arena, given, SBP_FORBIDDEN) >> EXACT_BITS);
    j->clip =
        fits ? SBP_FORBIDDEN
             : (INT64_C(1) << EXACT_BITS) / (INT64_C(1) + given->nodes.count + given->edges.count);
    j->latest = SBP_NEW(arena, int, given->nodes.count);
    j->best.choice = SBP_NEW(arena, int, given->nodes.count);
    for (;;) {
        sbp_arena *scratch = sbp_arena_child(arena);
        prepare(j, scratch);
        sbp_team_run(scratch, 2, 2, search_or_watch, j, &j->incumbent->stop);
        const sbp_answer answer = answer_of(j);
        sbp_total bound = j->best.lower_bound;
        bool is_done = j->is_stopped || j->is_impossible || j->clip == SBP_FORBIDDEN ||
                       bound >> j->shift < j->effort.cutoff ||
                       (j->is_found && bound == j->best.cost);
        sbp_arena_free(scratch);
        if (is_done)
            return answer;
        j->clip = bound < SBP_FORBIDDEN / CLIP_OVER_BOUND ? (int64_t)bound * CLIP_OVER_BOUND
                                                          : SBP_FORBIDDEN;
    }
}

static sbp_status explain_failure(const solve_job *j, sbp_arena *arena, sbp_error *err)
{
    int64_t limit = ((const sbp_store *)j->given)->usage_limit;
    const sbp_peaks peaks = sbp_problem_extreme_peaks(arena, j->given, false);
    sbp_peak least = peaks.count ? peaks.at[0] : (sbp_peak){0};
    if (limit != SBP_NO_LIMIT && least.usage > limit)
        return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                        "no feasible choice exists: at time %" PRId64
                        " the live nodes use at least %s, and the limit is %s",
                        least.time, sbp_total_text(least.usage, true).text,
                        sbp_count_text(limit).text);
    if (j->is_impossible)
        return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                        "no feasible choice exists: each has a forbidden cost%s",
                        limit == SBP_NO_LIMIT ? "" : " or passes the limit on usage");
    return SBP_FAIL(err, SBP_ERR_UNSOLVED,
                    "no feasible choice was found in %s, though one may exist, at a cost of at "
                    "least %s; search for longer",
                    sbp_duration_text((now_s() - j->start_s) * 1e9).text,
                    sbp_total_text(j->best.lower_bound, true).text);
}

static sbp_status solve(sbp_answer **out, sbp_arena *arena, solve_job *j, sbp_error *err)
{
    const sbp_solve_options *o = &j->options;
    SBP_TRY(sbp_version_check(o->version, "SBP_SOLVE_OPTIONS_INIT", err));
    if (!(o->seconds >= 0) || o->work < 0 || o->threads < 0 || o->threads > MOST_THREADS)
        return SBP_BAD_INPUT(err,
                             "seconds and work may not be negative, and threads lie from 0 to %d",
                             MOST_THREADS);
    owned_answer *own = SBP_NEW(arena, owned_answer, 1);
    *own = (owned_answer){search(j, arena), arena};
    if (!own->answer.found)
        return explain_failure(j, arena, err);
    own->answer.choices = j->best.choice;
    own->answer.peak_usage = (int64_t)sbp_total_min(j->best.usage, INT64_MAX);
    *out = &own->answer;
    return SBP_OK;
}

sbp_status sbp_problem_solve(sbp_answer **out, const sbp_problem *problem,
                             const sbp_solve_options *opts, sbp_error *err)
{
    solve_job j = {.given = problem,
                   .options = opts ? *opts : (sbp_solve_options)SBP_SOLVE_OPTIONS_INIT,
                   .start_s = now_s()};
    SBP_RETURN_CREATED(out, arena, err, solve(out, arena, &j, err));
}

void sbp_answer_free(sbp_answer *answer)
{
    if (answer)
        sbp_arena_free(((owned_answer *)answer)->arena);
}
