/* The fastest plan of one candidate that fits in memory. */
#ifndef SBP_PLANNER_SEARCH_FIT_H
#define SBP_PLANNER_SEARCH_FIT_H

#include "planner/layouts/problem.h"
#include "planner/schedule/schedule.h"
#include "planner/search/candidates.h"
#include "planner/search/tuning.h"

typedef struct {
    sbp_arena *arena;        /* that holds it, inside the space's */
    sbp_candidate candidate; /* as it was solved, with its simulation's cost */
    sbp_found found;
    sbp_schedule schedule;
    bool is_squeezed; /* the fastest plan of all does not fit */
    /* A step that none of the solver's plans can beat, however their traffic is overlapped. If it
     * is proved, no layouts can that hold as much memory and recompute the same. */
    int64_t bound_ns;
    bool is_proved;
} sbp_fitted;

typedef enum {
    SBP_FIT_ROUGHLY, /* as it was estimated, with the recomputation that it then needs */
    SBP_FIT_TIGHTLY, /* and then with the layouts and the recomputation that fill the memory best */
    SBP_FIT_WIDELY   /* and with other cuts, ZeRO stages and guesses of what traffic is hidden */
} sbp_fit_depth;

typedef struct {
    int64_t usable_bytes; /* with 0 it gives the fastest plan, whatever its size */
    sbp_fit_depth depth;
    bool resumes;       /* the candidate is that of a rough plan, so its level is known */
    int64_t slowest_ns; /* a rough plan that takes longer is left so; 0 for no limit */
    int64_t work;       /* after which it is, too; 0 for no limit */
} sbp_fitting;

/* If nothing fits, it gives the smallest plan that it saw. */
sbp_status sbp_fit_in_memory(sbp_fitted *out, sbp_space *space, const sbp_candidate *candidate,
                             sbp_fitting how, sbp_error *err);

/* Raises each stream's parts to those that were exposed. Returns whether that matters. */
bool sbp_correct_exposure(sbp_exposure *exposure, const sbp_schedule *schedule);

static inline bool sbp_is_network_bound(const sbp_schedule *schedule)
{
    return schedule->network_ns / schedule->pipeline.stages >
           sbp_schedule_step_ns(schedule) / SBP_BUSY_ONE_IN;
}

static inline sbp_step_cost sbp_step_cost_of(const sbp_schedule *schedule)
{
    return (sbp_step_cost){sbp_schedule_step_ns(schedule), schedule->peak_bytes};
}

#endif
