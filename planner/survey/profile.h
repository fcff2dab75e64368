/* What each block of a model takes under a hand strategy, found from a sketch of the model: one
 * block stands in for each run of like ones. It is planned and lowered as the model would be. */
#ifndef SBP_PLANNER_SURVEY_PROFILE_H
#define SBP_PLANNER_SURVEY_PROFILE_H

#include "planner/fit.h"

typedef struct {
    const sbp_graph *graph; /* without names */
    int blocks;             /* of the model */
    int *stand_in;          /* for each of those */
} sbp_sketch;

/* Keeps no pointer to the model. */
sbp_sketch sbp_sketch_of(sbp_arena *arena, const sbp_graph *model);

typedef struct {
    /* Of a micro-batch, forward and backward: kernels with the front lane, and the gather lane. */
    int64_t front_ns[2], gather_ns[2];
    int64_t scatter_ns;
    int64_t reduce_ns, update_ns; /* of a step */
    int64_t lasting_bytes, held_bytes, working_bytes;
    int64_t late_bytes;      /* made in the last backward pass, for the update */
    int64_t hand_over_bytes; /* if a chunk ends with it */
} sbp_block_cost;

/* `space` is the sketch's, and narrow. Gives an entry for each of its blocks, or NULL if the
 * strategy has no plan there. */
const sbp_block_cost *sbp_profile_blocks(sbp_arena *arena, sbp_space *space, int zero,
                                         sbp_recompute mode);

#endif
