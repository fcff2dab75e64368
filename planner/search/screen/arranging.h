/* What stages.c and cuts.c share: a profiled model, as it is laid on a pipeline. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_ARRANGING_H
#define SBP_PLANNER_SEARCH_SCREEN_ARRANGING_H

#include "planner/recompute.h"
#include "planner/search/screen/stages.h"

typedef struct {
    const sbp_profiles *profile;
    const sbp_reduced *reduced;
    const sbp_request *request;
    sbp_arena *arena;
    int blocks, modes;
    sbp_recompute *mode_of; /* by block */
    sbp_pipeline pipeline;
    double share_of_step; /* of the work that comes once a step, which the cuts count in a turn */
    struct sbp_block_sums {
        double ns[3], held_bytes[3], deferred_bytes[3], lasting_bytes;
    } * before;             /* each block */
    int *next_unlike;       /* by block: the first after it that has another stand-in */
    sbp_block_cost *copies; /* by stage: what it adds for parameters that it shares with others */
} sbp_arranging;

static inline const sbp_block_cost *sbp_block_at(const sbp_arranging *a, int mode, int block)
{
    return &a->profile->of_mode[mode].block[a->reduced->stand_in[block]];
}

static inline double sbp_in_flight_at(const sbp_arranging *a, int chunk)
{
    return (double)sbp_pipeline_in_flight(&a->pipeline, a->request->accumulation, chunk);
}

/* The micro-batches that wait for their weights' turn, but for the one whose backward pass runs. */
static inline double sbp_lag_at(const sbp_arranging *a, int chunk)
{
    return (double)sbp_pipeline_lag(&a->pipeline, a->request->accumulation, chunk);
}

/* Each rank is taken to have an equal part of what crosses. */
static inline int64_t sbp_part_of(const sbp_arranging *a, int64_t bytes)
{
    return bytes / sbp_mesh_devices(&a->request->mesh);
}

/* What a chunk that starts with this block holds of a micro-batch, besides its blocks' own. */
static inline double sbp_received_bytes(const sbp_arranging *a, int block)
{
    return block ? (double)sbp_part_of(a, a->reduced->crossing[block - 1].far_bytes) : 0;
}

/* Of adding up the gradients of a sharing's copies, on stages from one to another. */
static inline int64_t sbp_sum_of_copies_ns(const sbp_profiles *profiles, int sharing, int holders,
                                           int from, int to)
{
    int64_t bytes = profiles->of_mode->copy[sharing].summed_bytes;
    sbp_step sum = {.bytes = 2 * (bytes - bytes / holders)};
    sbp_topology_price_peers(profiles->topology, &sum, from, to, 2 * (holders - 1));
    return sum.ns;
}

/* From a chunk that ends before the block `stop` to the next, or back. */
static inline int64_t sbp_crossing_ns(const sbp_arranging *a, int chunk, int stop)
{
    int stages = a->pipeline.stages;
    sbp_step step = {.bytes = sbp_part_of(a, a->reduced->crossing[stop - 1].bytes)};
    sbp_topology_price_peers(a->profile->topology, &step, chunk % stages, (chunk + 1) % stages, 1);
    return sbp_handover_ns(&a->request->software, &a->request->cluster.device,
                           a->pipeline.interleave, step.ns);
}

/* cuts.c: gives the pipeline its chunks' first blocks. */
void sbp_cut_pipeline(sbp_arranging *a);

#endif
