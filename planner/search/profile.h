/* What each block of a model takes under a baseline. Every figure is read from the schedule of the
 * reduced graph, so time and memory have one account. */
#ifndef SBP_PLANNER_SEARCH_PROFILE_H
#define SBP_PLANNER_SEARCH_PROFILE_H

#include "planner/search/fit.h"
#include "planner/search/reduced.h"

/* The passes of a micro-batch. The last one's backward also reduces the step's gradients. */
enum { SBP_FORWARD, SBP_BACKWARD, SBP_LAST_BACKWARD, SBP_PASSES };

typedef struct {
    int64_t took_ns[SBP_PASSES]; /* between its neighbours, with what they hide of its traffic */
    /* At the end of a chunk nothing is hidden. So these are plain sums: of its kernels with the
     * compute stream, and of its weights' gathers, forward and backward; and of its gradients' way
     * to their buffers, and on to the optimizer. */
    int64_t front_ns[2], gather_ns[2], scatter_ns, reduce_ns;
    int64_t copy_ns[2], host_ns[2]; /* a framework's copies of parameters; the front's launches */
    int64_t update_ns;
    int64_t lasting_bytes, held_bytes, working_bytes;
    int64_t late_bytes;   /* made in the last backward pass, for the update */
    int64_t summed_bytes; /* of a sharing: the gradients that its copies add up */
} sbp_block_cost;

typedef struct {
    sbp_block_cost *block; /* of the reduced graph; NULL if the baseline has no plan */
    sbp_block_cost *copy;  /* of each sharing */
    sbp_chunk_cost whole;  /* of the reduced graph, as one chunk */
} sbp_profile;

/* `space` is the reduced graph's, and narrow. Where ZeRO is open, the exposure decides the mixture.
 */
sbp_profile sbp_profile_of(sbp_arena *arena, const sbp_reduced *reduced, sbp_space *space, int zero,
                           sbp_exposure exposure, sbp_recompute mode);

#endif
