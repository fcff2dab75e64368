#include "planner/solver/incumbent.h"

#include <string.h>

static bool fits(const sbp_problem *problem, sbp_total usage)
{
    return !problem->usage_limit || usage <= problem->usage_limit;
}

bool sbp_solution_is_feasible(const sbp_solution *solution, const sbp_problem *problem)
{
    return solution->cost < SBP_FORBIDDEN && fits(problem, solution->usage);
}

bool sbp_solution_suffices(const sbp_solution *solution, const sbp_problem *problem,
                           sbp_effort effort)
{
    sbp_total tolerance = effort.gap_one_in ? solution->cost / effort.gap_one_in : 0;
    return solution->lower_bound >= (effort.cutoff ? effort.cutoff : SBP_FORBIDDEN) ||
           (sbp_solution_is_feasible(solution, problem) &&
            solution->cost - solution->lower_bound <= tolerance);
}

sbp_solution sbp_solution_of(sbp_arena *arena, const sbp_problem *problem, const int *choice)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_solution own = {.choice = (int *)choice,
                        .cost = sbp_problem_cost(problem, choice),
                        .usage = sbp_problem_peak(scratch, problem, choice).usage};
    sbp_arena_free(scratch);
    return own;
}

static void keep_better(sbp_solution *best, const sbp_problem *problem, const sbp_solution *other)
{
    bool improves = fits(problem, best->usage)
                        ? fits(problem, other->usage) && other->cost < best->cost
                        : other->usage < best->usage;
    if (best->cost < SBP_FORBIDDEN && (other->cost >= SBP_FORBIDDEN || !improves))
        return;
    memcpy(best->choice, other->choice, (size_t)problem->nodes.count * sizeof(int));
    best->cost = other->cost;
    best->usage = other->usage;
}

void sbp_solution_offer(sbp_solution *best, sbp_arena *arena, const sbp_problem *problem,
                        const int *choice)
{
    sbp_solution other = sbp_solution_of(arena, problem, choice);
    keep_better(best, problem, &other);
}

static void destroy_lock(void *lock)
{
    pthread_mutex_destroy(lock);
}

sbp_incumbent *sbp_incumbent_new(sbp_arena *arena, const sbp_problem *problem)
{
    sbp_incumbent *incumbent = SBP_NEW(arena, sbp_incumbent, 1);
    *incumbent = (sbp_incumbent){
        .problem = problem,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .best = {.choice = SBP_NEW(arena, int, problem->nodes.count), .cost = SBP_FORBIDDEN}};
    sbp_arena_defer(arena, destroy_lock, &incumbent->lock);
    return incumbent;
}

/* Nothing allocates under the lock, since running out of memory unwinds. */
void sbp_incumbent_offer(sbp_incumbent *incumbent, const sbp_solution *news)
{
    pthread_mutex_lock(&incumbent->lock);
    if (news->choice)
        keep_better(&incumbent->best, incumbent->problem, news);
    if (news->lower_bound > incumbent->best.lower_bound)
        incumbent->best.lower_bound = news->lower_bound;
    if (news->price > 0)
        incumbent->best.price = news->price;
    pthread_mutex_unlock(&incumbent->lock);
}

sbp_solution sbp_incumbent_read(sbp_incumbent *incumbent, int *choice)
{
    pthread_mutex_lock(&incumbent->lock);
    sbp_solution best = incumbent->best;
    if (choice)
        memcpy(choice, best.choice, (size_t)incumbent->problem->nodes.count * sizeof *choice);
    pthread_mutex_unlock(&incumbent->lock);
    best.choice = choice;
    return best;
}
