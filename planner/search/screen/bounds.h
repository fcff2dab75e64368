/* Lower bounds on a step that hold for any layouts. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_BOUNDS_H
#define SBP_PLANNER_SEARCH_SCREEN_BOUNDS_H

#include "planner/search/candidates.h"
#include "planner/search/screen/reduced.h"

/* Of a micro-batch on one device: what no split shrinks, and the rest. */
typedef struct {
    double launches_ns, work_ns;
} sbp_kernel_times;

sbp_kernel_times sbp_kernel_times_of(const sbp_reduced *outline, const sbp_device_rates *device,
                                     sbp_arena *arena);
double sbp_kernels_ns(sbp_kernel_times times, const sbp_mesh *mesh); /* shared out evenly */

double sbp_least_step_ns(const sbp_request *request, const sbp_parallel *parallel, double all_ns);

/* In all blocks: its time, and the part that a split backward pass cannot put off. */
typedef struct {
    double all_ns, urgent_ns;
} sbp_micro_batch_time;

/* The same under one schedule, with cuts near an even share. */
double sbp_least_cut_step_ns(const sbp_parallel *parallel, const sbp_pipeline *pipeline,
                             sbp_micro_batch_time time);

#endif
