/* What each block of a model takes under a candidate's layouts. Every figure is read from the
 * schedule of the reduced graph, so time and memory have one account. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_PROFILE_H
#define SBP_PLANNER_SEARCH_SCREEN_PROFILE_H

#include "planner/search/fit.h"
#include "planner/search/screen/reduced.h"

/* The passes of a micro-batch. The last one's backward also reduces the step's gradients. */
enum { SBP_FORWARD, SBP_BACKWARD, SBP_LAST_BACKWARD, SBP_PASSES };

enum { SBP_OUTER_LINKS, SBP_INNER_LINKS, SBP_LINKS };

/* What a part of a block's work takes at least in each pass, however well it is overlapped. */
typedef struct {
    int64_t device_ns[SBP_PASSES]; /* its kernels, and what its transfers take from them */
    int64_t link_ns[SBP_LINKS][SBP_PASSES];
    int64_t update_ns;
} sbp_least_times;

typedef struct {
    int64_t took_ns[SBP_PASSES]; /* between its neighbours, with what they hide of its traffic */
    /* At the end of a chunk nothing is hidden. So these are plain sums: of its kernels with the
     * compute stream, and of its weights' gathers, forward and backward; and of its gradients' way
     * to their buffers, and on to the optimizer. */
    int64_t front_ns[2], gather_ns[2], scatter_ns, reduce_ns;
    int64_t copy_ns[2], host_ns[2]; /* a framework's copies of parameters; the front's launches */
    int64_t update_ns;
    int64_t lasting_bytes, held_bytes, working_bytes;
    /* If backward is split: the part of its front that can wait, what that needs, and how much of
     * this it holds anyway. */
    int64_t weights_ns, deferred_bytes, deferred_held_bytes;
    int64_t late_bytes; /* made in the last backward pass, for the update */
    /* Of a sharing: the gradients that its copies add up, and adding one user's to another's. */
    int64_t summed_bytes, sum_ns;
    /* For floors. The working bytes are those that no placement and no cut can save. */
    sbp_least_times of_activations, of_weights;
    int64_t least_working_bytes;
} sbp_block_cost;

static inline void sbp_block_add(int64_t *total, int64_t amount)
{
    *total = sbp_min(*total + sbp_min(amount, SBP_MOST_OF_A_BLOCK), SBP_MOST_OF_A_BLOCK);
}

/* Whether it adds up the gradients of a parameter that several blocks use. A cut between them saves
 * that, so it is no part of a floor. */
static inline bool sbp_sums_shared(const sbp_instruction *instruction, const int *sharing_of)
{
    return instruction->action == SBP_DO_SUM && instruction->tensor >= 0 &&
           sharing_of[instruction->tensor];
}

typedef struct {
    sbp_block_cost *block; /* of the reduced graph; NULL if there is no plan */
    sbp_block_cost *copy;  /* of each sharing */
    sbp_chunk_cost whole;  /* of the reduced graph, as one chunk */
    sbp_exposure exposure; /* as it was simulated, where that is more than was assumed */
    int64_t widest_bytes;  /* as in sbp_found */
    bool is_network_bound;
    bool is_misjudged; /* by enough to matter */
} sbp_profile;

/* `space` is the reduced graph's. */
sbp_profile sbp_profile_of(sbp_arena *arena, const sbp_reduced *reduced, sbp_space *space,
                           const sbp_candidate *candidate, sbp_recompute mode);

#endif
