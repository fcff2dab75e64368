/* Cuts a profiled model into a pipeline's chunks, decides which layers recompute, and estimates the
 * step. One stage is a pipeline too. */
#ifndef SBP_PLANNER_SEARCH_STAGES_H
#define SBP_PLANNER_SEARCH_STAGES_H

#include "planner/search/profile.h"

typedef struct {
    const sbp_space *space; /* of the sketch */
    const sbp_sketch *sketch;
    /* The first is for the least recomputation that is allowed. The others are NULL, or for
     * selective and full. */
    const sbp_block_cost *cost[3];
} sbp_profile;

typedef struct {
    sbp_pipeline pipeline;
    const int *ladder; /* as in sbp_approach */
    sbp_step_cost cost;
    int64_t least_bytes; /* the peak at the top of the ladder */
} sbp_staging;

/* A step that must take more than `cutoff_ns` is not simulated, and gets a lower bound. */
sbp_staging sbp_stages_arrange(sbp_arena *arena, const sbp_profile *profile, int interleave,
                               int64_t cutoff_ns);

/* Estimates of memory are a little off, so one within this is given the benefit of the doubt. */
static inline int64_t sbp_estimate_limit_bytes(const sbp_cluster *cluster)
{
    return sbp_cluster_usable_bytes(cluster) + sbp_cluster_usable_bytes(cluster) / 128;
}

#endif
