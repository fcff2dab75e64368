/* A problem in the form that the search under a limit works on. Time is cut down to the moments at
 * which usage can peak above the limit, and a node may stand for several of the original's. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_LOADED_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_LOADED_H

#include "planner/solver/problem.h"

/* What a node holds under each choice, over a half-open span of moments. */
typedef struct {
    int begin, end;
    const int64_t *usage;
} sbp_load;

typedef struct sbp_loaded {
    sbp_problem graph; /* without usages or a limit; its edges are compact (see tables.h) */
    sbp_incidence at;
    int64_t constant; /* what every plan costs besides */
    int64_t unit;     /* what a cost of 1 in the original is here, so that prices can be finer */
    int64_t ceiling;  /* every allowed plan costs less */

    int moments;
    const sbp_total *room; /* for the loads, at each moment */
    /* Those of node u are loads[first_load[u]] up to loads[first_load[u + 1]]. */
    const int *first_load;
    const sbp_load *loads;

    /* Node v of the parent takes choice source[v][x] when node owner[v] here takes x. With an owner
     * of -1 it takes source[v][0]. Without a parent, the nodes are the original's. */
    const struct sbp_loaded *parent;
    const int *owner;
    const int *const *source;
    const int *moment_of; /* for each of the parent's; -1 if it can no longer overflow */
} sbp_loaded;

/* The sum of each node's and edge's dearest allowed cost, each at most `clip`. */
sbp_total sbp_problem_ceiling(sbp_arena *arena, const sbp_problem *problem, int64_t clip);

/* The problem with its allowed costs cut to `clip`, and then times 2^`power`, rounded down. */
sbp_problem sbp_problem_scale(sbp_arena *arena, const sbp_problem *problem, int64_t clip,
                              int power);

const sbp_loaded *sbp_loaded_new(sbp_arena *arena, const sbp_problem *problem, int64_t constant);

/* SBP_FORBIDDEN if the choices are not allowed. */
int64_t sbp_loaded_cost(const sbp_loaded *problem, const int *choice);

/* The room that the choices leave at each moment. Returns whether they fit. */
bool sbp_loaded_room(sbp_total *left, const sbp_loaded *problem, const int *choice);

/* The choices for `ancestor`, or for the original if that is NULL. */
int *sbp_loaded_expand(sbp_arena *arena, const sbp_loaded *problem, const int *choice,
                       const sbp_loaded *ancestor);

/* The reverse, for the original's choices. They must not have been ruled out on the way. */
const int *sbp_loaded_contract(sbp_arena *arena, const sbp_loaded *problem, const int *original);

/* For a problem that is being made, whose room and loads may lie in `scratch`: drops the moments
 * that cannot overflow, and joins those between which no load begins or ends. Sets `moment_of`. */
void sbp_loaded_trim(sbp_loaded *problem, sbp_arena *arena, sbp_arena *scratch);

#endif
