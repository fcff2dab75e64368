/* The fastest plan of one candidate that fits in memory. */
#ifndef SBP_PLANNER_SEARCH_FIT_H
#define SBP_PLANNER_SEARCH_FIT_H

#include "planner/layouts/problem.h"
#include "planner/schedule/schedule.h"
#include "planner/search/candidates.h"

typedef struct {
    sbp_arena *arena; /* that holds it, inside the space's */
    sbp_found found;
    sbp_schedule schedule;
    sbp_exposure exposure; /* that the solver assumed */
    bool is_squeezed;      /* the fastest plan of all does not fit */
} sbp_fitted;

/* If nothing fits, it gives the smallest plan that it saw. With `usable_bytes` of 0 it gives the
 * fastest, whatever its size. */
sbp_status sbp_fit_in_memory(sbp_fitted *out, sbp_space *space, const sbp_candidate *candidate,
                             int64_t usable_bytes, sbp_error *err);

static inline sbp_step_cost sbp_step_cost_of(const sbp_schedule *schedule)
{
    return (sbp_step_cost){sbp_schedule_step_ns(schedule), schedule->peak_bytes};
}

#endif
