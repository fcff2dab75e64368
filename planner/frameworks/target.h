/* What Megatron-LM can run, for a plan that is meant for it. That is less than sbp can: a hand
 * strategy with even shards, one ZeRO stage for all parameters, and its own kinds of recomputation.
 * Without that target, nothing here restricts anything. */
#ifndef SBP_PLANNER_FRAMEWORKS_TARGET_H
#define SBP_PLANNER_FRAMEWORKS_TARGET_H

#include "planner/search/configs.h"

/* Into how many parts a hand strategy splits the batch, the sequence throughout, and the tensors.
 */
typedef struct {
    int data, context, tensor;
} sbp_degrees;

sbp_degrees sbp_degrees_of(sbp_strategy strategy, const sbp_mesh *mesh);

/* SBP_ERR_INPUT, with the cause, if the target cannot run the strategy in this frame. */
sbp_status sbp_target_check(const sbp_request *request, const sbp_parallel *frame,
                            sbp_strategy strategy, sbp_error *err);

/* The cause where it passes no frame: that of the request's own, unless the mesh was open. */
sbp_status sbp_target_refuse(const sbp_request *request, sbp_strategy strategy, bool is_mesh_open,
                             sbp_error *err);

/* The highest ZeRO stage that is worth trying there. */
int sbp_target_most_zero(const sbp_request *request, const sbp_parallel *frame,
                         sbp_strategy strategy);

/* Its ladder of recomputation takes the place of sbp's own. On rung n, the first n layers of each
 * block are recomputed in full. A block is a chunk, or T5's encoder or decoder. Beside the ladder,
 * all layers may replay their stored scores. */
enum { SBP_RUNG_OF_SCORES = -1 };

static inline bool sbp_target_has_ladder(const sbp_request *request)
{
    return request->target.is_megatron && request->recompute == SBP_AUTO;
}

/* `encoder_layers` is 0 for a model of one stack. */
int sbp_target_top_rung(const sbp_pipeline *pipeline, int layers, int encoder_layers);
sbp_recompute sbp_target_mode(const sbp_pipeline *pipeline, int encoder_layers, int rung,
                              int layer);

#endif
