/* The room that is left at each moment, with changes and minima over spans in logarithmic time. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_ROOM_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_ROOM_H

#include "planner/solver/problem.h"

typedef struct {
    int moments, leaves;
    sbp_total *least; /* of each subtree, less what its ancestors add */
    sbp_total *added; /* to all of it */
} sbp_room;

sbp_room sbp_room_new(sbp_arena *arena, int moments);
void sbp_room_set(sbp_room *room, const sbp_total *left);

/* Spans are half-open, and not empty. */
void sbp_room_add(sbp_room *room, int begin, int end, sbp_total amount);
sbp_total sbp_room_least(const sbp_room *room, int begin, int end);

#endif
