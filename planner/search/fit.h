/* The fastest plan of one strategy that fits in memory, on one mesh and pipeline. */
#ifndef SBP_PLANNER_SEARCH_FIT_H
#define SBP_PLANNER_SEARCH_FIT_H

#include "planner/layouts/problem.h"
#include "planner/schedule/schedule.h"

/* What is settled before the layouts are. */
typedef struct {
    sbp_strategy strategy;
    int zero;
    sbp_pipeline pipeline;
    /* The order in which layers recompute more: each is named twice. NULL: first all become
     * selective and then all full, the early ones first, since they are held longest. */
    const int *ladder;
} sbp_approach;

typedef struct {
    sbp_arena *arena; /* that holds it, inside the space's */
    sbp_found found;
    sbp_schedule schedule;
    sbp_exposure exposure; /* that the solver assumed */
    bool is_squeezed;      /* the fastest plan of all does not fit */
} sbp_candidate;

/* If nothing fits, it gives the smallest plan that it saw. With `usable_bytes` of 0 it gives the
 * fastest, whatever its size. */
sbp_status sbp_fit(sbp_candidate *out, sbp_space *space, const sbp_approach *approach,
                   int64_t usable_bytes, sbp_error *err);

/* What a plan takes. */
typedef struct {
    int64_t step_ns, peak_bytes;
} sbp_step_cost;

static inline sbp_step_cost sbp_step_cost_of(const sbp_schedule *schedule)
{
    return (sbp_step_cost){sbp_schedule_step_ns(schedule), schedule->peak_bytes};
}

/* Of two that fit the faster is better, and otherwise the smaller. */
bool sbp_step_cost_beats(sbp_step_cost a, sbp_step_cost b, int64_t usable_bytes);

#endif
