/* A plan in its users' terms: the standard scheme that it follows, or that is nearest to it, and
 * how it departs from that. */
#ifndef SBP_PLANNER_LAYOUTS_SCHEME_H
#define SBP_PLANNER_LAYOUTS_SCHEME_H

#include "planner/layouts/strategy.h"

typedef struct {
    bool is_standard; /* else it is only the nearest */
    sbp_axis_roles axes;
    sbp_degrees degrees;
    int stages, zero;
    int64_t micro_batch; /* for each data-parallel replica; 0 if the graph has no batch */
    bool is_sequence_parallel, has_ring, has_experts;
    int exchanged; /* of the context's devices, those between which heads go by all-to-all */
    int checkpointed[SBP_RECOMPUTE_FULL + 1]; /* the layers of each mode */
    sbp_words departures;                     /* in `arena` */
} sbp_scheme;

/* `strategy` and `zero` are what the layouts were solved under. A baseline is its own scheme, and
 * any other plan's is read off its layouts. */
sbp_scheme sbp_scheme_of(sbp_arena *arena, const sbp_request *request, const sbp_layouts *layouts,
                         const sbp_strategy *strategy, int zero);

/* "FSDP 32 x DP 2, micro-batch 2, 14 layers checkpointed" */
sbp_text sbp_scheme_text(const sbp_scheme *scheme);

/* "ring", "all_to_all" or "all_gather"; NULL unless it splits the context. Of a mixture, what is
 * not the all-to-all. */
const char *sbp_scheme_context(const sbp_scheme *scheme);

/* sharding.c: the ZeRO stage and the replicas of most parameters, with the departures of the rest.
 * The scheme has its other axes. If `is_known`, it has those two already. */
void sbp_scheme_read_sharding(sbp_scheme *scheme, sbp_arena *arena, const sbp_request *request,
                              const sbp_layouts *layouts, bool is_known);

/* A name with * for its layer's number. */
const char *sbp_name_in_any_layer(sbp_arena *arena, const char *name);

#endif
