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
    bool is_better =
        best->cost >= SBP_FORBIDDEN ||
        (other->cost < SBP_FORBIDDEN &&
         (fits(problem, best->usage) ? fits(problem, other->usage) && other->cost < best->cost
                                     : other->usage < best->usage));
    if (!is_better)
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

sbp_board *sbp_board_new(sbp_arena *arena, const sbp_problem *problem)
{
    sbp_board *board = SBP_NEW(arena, sbp_board, 1);
    *board = (sbp_board){
        .problem = problem,

        .lock = PTHREAD_MUTEX_INITIALIZER,
        .best = {.choice = SBP_NEW(arena, int, problem->nodes.count), .cost = SBP_FORBIDDEN}};
    sbp_arena_defer(arena, destroy_lock, &board->lock);
    return board;
}

/* Nothing allocates under the lock, since running out of memory unwinds. */
void sbp_board_post(sbp_board *board, const sbp_solution *news)
{
    pthread_mutex_lock(&board->lock);
    if (news->choice)
        keep_better(&board->best, board->problem, news);
    if (news->lower_bound > board->best.lower_bound)
        board->best.lower_bound = news->lower_bound;
    board->best.price = news->price > 0 ? news->price : board->best.price;
    pthread_mutex_unlock(&board->lock);
}

sbp_solution sbp_board_read(sbp_board *board, int *choice)
{
    pthread_mutex_lock(&board->lock);
    sbp_solution best = board->best;
    if (choice)
        memcpy(choice, best.choice, (size_t)board->problem->nodes.count * sizeof *choice);
    pthread_mutex_unlock(&board->lock);
    best.choice = choice;
    return best;
}
