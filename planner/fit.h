/* The fastest plan of one strategy that fits in memory. */
#ifndef SBP_PLANNER_FIT_H
#define SBP_PLANNER_FIT_H

#include "planner/schedule/schedule.h"
#include "planner/search.h"

typedef struct {
    sbp_arena *arena; /* that holds it, inside the space's */
    sbp_found found;
    sbp_schedule schedule;
    bool is_squeezed; /* the fastest plan of all does not fit */
} sbp_candidate;

/* If nothing fits, it gives the smallest plan that it saw. Without `squeezes` it gives the fastest,
 * whatever its size. */
sbp_status sbp_fit(sbp_candidate *out, sbp_space *space, sbp_strategy strategy, bool squeezes,
                   sbp_error *err);

/* Of two that fit the faster is better, and otherwise the smaller. */
bool sbp_schedule_beats(const sbp_schedule *a, const sbp_schedule *b, const sbp_cluster *cluster);

#endif
