/* What each block of a model takes under a hand strategy, found from a sketch of the model: one
 * block stands in for each run of like ones. It is planned and lowered as the model would be. */
#ifndef SBP_PLANNER_SEARCH_PROFILE_H
#define SBP_PLANNER_SEARCH_PROFILE_H

#include "planner/search/fit.h"

/* The parameters that one set of several blocks uses. Each stage with such a block has a copy. */
typedef struct {
    int first_block;
    int *users_before; /* each block of the model, and the end */
} sbp_sharing;

/* Whole tensors that a chunk hands over if it ends with a block. */
typedef struct {
    int64_t bytes;
    int64_t far_bytes; /* those of them that go beyond one block, as an encoder's output does */
} sbp_crossing_bytes;

typedef struct {
    const sbp_graph *graph;       /* without names */
    int blocks;                   /* of the model; for each of those: */
    int *stand_in;                /* the sketch's block, */
    sbp_crossing_bytes *crossing; /* and what leaves it */
    SBP_LIST(sbp_sharing) sharings;
    int *sharing_of; /* by the sketch's tensors: the number of one, plus 1 */
} sbp_sketch;

/* Keeps no pointer to the model. */
sbp_sketch sbp_sketch_of(sbp_arena *arena, const sbp_graph *model);

typedef struct {
    /* Of a micro-batch, forward and backward: kernels with the compute stream, and the gather
     * stream. */
    int64_t front_ns[2], gather_ns[2];
    int64_t scatter_ns;
    double busiest; /* the share of its background traffic that is on one level of links */
    int64_t reduce_ns, update_ns; /* of a step */
    int64_t lasting_bytes, held_bytes, working_bytes;
    int64_t late_bytes;   /* made in the last backward pass, for the update */
    int64_t summed_bytes; /* of a sharing: the gradients that its copies add up */
} sbp_block_cost;

/* What the sketch is planned for. Where ZeRO is open, the exposure decides the mixture. */
typedef struct {
    int zero;
    sbp_exposure exposure;
} sbp_recipe;

/* `space` is the sketch's, and narrow. Gives an entry for each of its blocks, and then one for a
 * copy of each sharing; or NULL if the strategy has no plan there. */
const sbp_block_cost *sbp_profile_blocks(sbp_arena *arena, const sbp_sketch *sketch,
                                         sbp_space *space, const sbp_recipe *recipe,
                                         sbp_recompute mode);

#endif
