/* The candidates that have been solved in full, and the best plan among them. */
#ifndef SBP_PLANNER_SEARCH_SOLVED_H
#define SBP_PLANNER_SEARCH_SOLVED_H

#include "planner/search/estimate.h"

typedef struct {
    sbp_candidate candidate;
    const sbp_strategy *strategy; /* whose problem and bound it has */
    sbp_space *space;             /* NULL until there is a plan */
    sbp_fitted plan;
} sbp_winner;

typedef struct {
    sbp_arena *arena;
    const sbp_request *request;
    sbp_estimates estimates;
    SBP_LIST(sbp_space *) spaces; /* one for each parallel config */
    sbp_candidates tried;
    sbp_winner best;
    int64_t room_bytes; /* that a plan may take */
    int solved_again;   /* for headroom */
    bool ran_out;       /* of memory, in some solve */
} sbp_solved;

/* How one strategy has done. */
typedef struct {
    sbp_candidate best;
    sbp_error refusal;  /* the first */
    int solves, misses; /* which gave no plan that fits */
} sbp_standing;

bool sbp_solved_fits(const sbp_solved *s, sbp_step_cost cost);
bool sbp_solved_beats(const sbp_solved *s, sbp_step_cost a, sbp_step_cost b);
const sbp_candidate *sbp_solved_find(const sbp_solved *s,
                                     const sbp_candidate *wanted); /* or NULL */

/* Solves it. The result becomes the best plan, if it may win and is better. */
void sbp_solved_add(sbp_solved *s, sbp_standing *standing, sbp_candidate candidate);

int sbp_solved_afford(const sbp_solved *s, int solves); /* fewer for a large graph */

/* A baseline's parallel config and pipeline, with the request's own strategy; or on more axes than
 * that is given, the baseline itself. */
sbp_candidate sbp_candidate_for_auto(const sbp_request *request, sbp_candidate candidate);

/* headroom.c: once the best plan is known. It may replace that, and the baselines' best.
 * Returns the memory that the plan then keeps to. */
int64_t sbp_solved_make_room(sbp_solved *s, sbp_standing *baselines, int count);

#endif
