/* What a plan's step comes to, in the terms that people compare runs by. */
#ifndef SBP_REPORT_THROUGHPUT_H
#define SBP_REPORT_THROUGHPUT_H

#include "planner/plan.h"

typedef struct {
    double samples_per_s, tokens_per_s; /* 0 if the graph has no batch, or no sequence */
    double mfu;
    double days, device_hours,
        cost; /* of the whole run; 0 without train.tokens, or cluster.price */
} sbp_throughput;

sbp_throughput sbp_throughput_of(const sbp_plan *plan);

/* On another number of nodes: of the run, or without its tokens of 1,000 steps. */
double sbp_device_hours_on(const sbp_plan *plan, sbp_cluster_step other);

#endif
