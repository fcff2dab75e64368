/* A plan: layouts for a whole step, their schedule, and how they compare. */
#ifndef SBP_PLANNER_PLAN_H
#define SBP_PLANNER_PLAN_H

#include "planner/fit.h"

/* What a hand strategy makes of the same request. */
typedef struct {
    const char *name;
    const char *about;   /* what it is, unless the name says so */
    const char *refusal; /* NULL if it has a plan */
    int64_t step_ns, peak_bytes;
} sbp_rival;

/* The memory that a device would need, where nothing fits. */
typedef struct {
    int64_t need_bytes;
    bool is_bound; /* no plan needs less, and none was tried; else it is the smallest plan's */
} sbp_shortfall;

struct sbp_plan {
    sbp_arena *arena;
    sbp_request request;
    const char *model;    /* its type, for reports */
    const char *warnings; /* a line each */
    sbp_space *space;
    sbp_found found;     /* read from a file, it has layouts only */
    sbp_strategy winner; /* under auto, a hand strategy if that did better under the limit */
    bool is_squeezed;    /* the fastest plan does not fit */
    sbp_schedule schedule;
    SBP_LIST(sbp_rival) rivals;
    sbp_shortfall shortfall;
};

/* Both expect the plan's arena and request. The first prepares the space, for a caller that brings
 * its own layouts; the second also searches it, as sbp_fit() does, and may end with a plan that
 * does not fit. */
sbp_status sbp_plan_prepare(sbp_plan *plan, sbp_error *err);
sbp_status sbp_plan_search(sbp_plan *plan, bool squeezes, sbp_error *err);

/* Adds the hand strategies to a plan that has been searched. Under auto, a better one takes its
 * place. */
void sbp_plan_compare(sbp_plan *plan);

bool sbp_plan_fits(const sbp_plan *plan);

/* SBP_ERR_INFEASIBLE, with the figures of a plan that does not fit, and the `fix`. */
sbp_status sbp_plan_refuse_memory(const sbp_plan *plan, const char *fix, sbp_error *err);

/* The samples in one micro-batch; 0 if no input has a batch dimension. */
int64_t sbp_plan_samples(const sbp_plan *plan);

sbp_text sbp_memory_uses_text(const sbp_schedule *schedule);

#endif
