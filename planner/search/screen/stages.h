/* Cuts a profiled model into a pipeline's chunks, decides which layers recompute, and estimates the
 * step. One stage is a pipeline too. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_STAGES_H
#define SBP_PLANNER_SEARCH_SCREEN_STAGES_H

#include "planner/search/screen/profile.h"
#include "planner/search/tuning.h"

typedef struct {
    const sbp_request *request; /* in the candidate's parallel config */
    sbp_topology *topology;
    const sbp_reduced *reduced;
    /* The first is for the least recomputation that is allowed. The others are empty, or for
     * selective and full. */
    sbp_profile of_mode[3];
    bool is_floor; /* its blocks are those of sbp_floor_block() */
} sbp_profiles;

/* Expects the pipeline's stages and interleaving, and gives the candidate its recompute order and
 * level, its costs, and its cuts unless it has some. A step that must take more than `cutoff_ns`
 * gets only a lower bound. */
void sbp_stages_arrange(sbp_candidate *candidate, sbp_arena *arena, const sbp_profiles *profiles,
                        int64_t cutoff_ns);

/* An estimate within this is taken to fit without more recomputation. */
static inline int64_t sbp_estimate_limit_bytes(const sbp_cluster *cluster)
{
    return sbp_cluster_usable_bytes(cluster) +
           sbp_cluster_usable_bytes(cluster) / SBP_MEMORY_SLACK_ONE_IN;
}

#endif
