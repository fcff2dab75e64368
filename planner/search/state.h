/* The state of a search: its branches, each of which is an estimated candidate, and the best plan.
 */
#ifndef SBP_PLANNER_SEARCH_STATE_H
#define SBP_PLANNER_SEARCH_STATE_H

#include "planner/plan.h"
#include "planner/search/screen/screen.h"
#include "planner/search/solve.h"

typedef struct sbp_branch {
    sbp_candidate estimate;
    sbp_candidate solved; /* its step is 0 until then, and if it has no plan */
    bool is_opened;       /* from a baseline's plan, so it needs no rough one */
    bool is_begun, is_polished, is_proved;
    bool is_repeat[2];        /* of another branch, as a rough plan and as a polished one */
    int64_t layouts_bound_ns; /* as in sbp_fitted */
} sbp_branch;

typedef struct {
    sbp_arena *arena; /* of the search, inside `keep`, which is the plan's */
    sbp_arena *keep;
    const sbp_request *request;
    sbp_workers *workers; /* of the solves; the screen has its own */
    sbp_screen *screen;
    SBP_LIST(sbp_branch *) branches;
    int grown_to;        /* of the screen's estimates */
    int64_t room_bytes;  /* that a plan may take */
    sbp_solving *best;   /* NULL until there is a plan; it may not fit */
    sbp_solving *proved; /* auto's best, if a baseline has beaten it */
    sbp_error *refusal;  /* the first of each row of strategies */
    int solves, refusals;
    int64_t work;
    double kernels_ns; /* the least bound of any listed baseline's */
} sbp_searching;

static inline int64_t sbp_effort_of(const sbp_request *request, int64_t work)
{
    return (int64_t)(request->effort * (double)work);
}

static inline bool sbp_search_is_large(const sbp_searching *s)
{
    return s->request->graph->ops.count > 2 * SBP_OPS_OF_FULL_BUDGET;
}

bool sbp_search_fits(const sbp_searching *s, sbp_step_cost cost);
bool sbp_search_beats(const sbp_searching *s, sbp_step_cost a, sbp_step_cost b);
double sbp_search_best_ns(const sbp_searching *s); /* INFINITY unless a plan fits */

/* So much work at the request's effort, or a share of it where there is little to gain. */
double sbp_search_share(const sbp_searching *s);
int64_t sbp_search_budget(const sbp_searching *s, int64_t work);

sbp_branch *sbp_search_add(sbp_searching *s, const sbp_candidate *estimate);
void sbp_search_grow(sbp_searching *s); /* by the screen's new estimates */

/* A baseline's parallel config, cuts and recomputation, under the request's own strategy. */
sbp_candidate sbp_candidate_opened(sbp_candidate candidate);

/* Two estimates of the same plan, as on a mesh whose axes a baseline treats alike and a coarser
 * one. */
bool sbp_candidates_are_twins(const sbp_candidate *a, const sbp_candidate *b);

/* Begins to solve a branch, from its plan if it has one. The memory is the search's. */
void sbp_search_start(sbp_searching *s, sbp_branch *branch, sbp_fitting how);

/* Takes in the oldest solve. It becomes the best plan, if it may win and is better. */
void sbp_search_finish(sbp_searching *s);
void sbp_search_finish_all(sbp_searching *s);

void sbp_search_drop_plans(sbp_searching *s);

/* The branch with the best plan, among the baselines of `row`; NULL if none has one. */
sbp_branch *sbp_search_best_of(const sbp_searching *s, const sbp_strategy *row);

/* branch.c: finds the best plan, and then the step that nothing which was searched can beat. */
void sbp_branch_and_bound(sbp_searching *s);
int64_t sbp_search_bound_ns(const sbp_searching *s);

/* Whether its like was solved, and is too large by more than they differ. */
bool sbp_search_would_miss(const sbp_searching *s, const sbp_candidate *estimate);

/* For where no estimate fits: begins to solve the smallest of `row`, or with NULL of those that may
 * win. Without any estimate, one config gives the plan or the reason why there is none. */
void sbp_search_start_smallest(sbp_searching *s, const sbp_strategy *row, int count);
void sbp_search_start_as_asked(sbp_searching *s, const sbp_strategy *row);

/* compare.c: solves each baseline's best estimates; and lists their plans and the runners-up. */
void sbp_search_solve_baselines(sbp_searching *s);
void sbp_search_list_others(const sbp_searching *s, sbp_plan *plan);

/* headroom.c: once the best plan is known. It may replace that, and the baselines' best. Returns
 * the memory that the plan then keeps to. */
int64_t sbp_search_make_room(sbp_searching *s);

/* smaller.c: the request's smaller clusters that may be faster, the most likely first. It clears
 * the screen. */
sbp_status sbp_search_find_smaller(sbp_searching *s, sbp_plan *plan, sbp_error *err);

#endif
