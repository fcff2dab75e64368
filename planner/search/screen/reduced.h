/* A model's reduced graph: of each run of like blocks only the first and the last few are left, and
 * the last of the first stands in for those between. Where layers alternate, a whole period does.
 * It is planned and scheduled as the model is.
 */
#ifndef SBP_PLANNER_SEARCH_SCREEN_REDUCED_H
#define SBP_PLANNER_SEARCH_SCREEN_REDUCED_H

#include "libsbp/graph.h"

/* In bytes or nanoseconds. It keeps sums over all blocks in range. */
#define SBP_MOST_OF_A_BLOCK (INT64_C(1) << 46)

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
    int *stand_in;                /* the reduced's block, */
    sbp_crossing_bytes *crossing; /* and what leaves it */
    int *repeats; /* by its own blocks: how many of the model's each stands in for */
    int *steady;  /* by its own blocks: the one that stands in for that run, if it is long enough;
                     else itself */
    SBP_LIST(sbp_sharing) sharings;
    int *sharing_of;      /* by the reduced's tensors: the number of one, plus 1 */
    bool *is_read_widely; /* by those too: an activation that several blocks read */
} sbp_reduced;

/* Keeps no pointer to the model. */
sbp_reduced sbp_reduced_of(sbp_arena *arena, const sbp_graph *model, int leading, int trailing);

#endif
