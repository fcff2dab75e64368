/* Recompute levels: the ways to checkpoint activations that are tried, from the least to the most.
 *
 * sbp's own levels each make one layer recompute more, from none to selective to full. A framework
 * with levels of its own says from which one it recomputes each layer in full. Beside those, it
 * may have a selective recomputation, of all its layers. */
#ifndef SBP_PLANNER_RECOMPUTE_H
#define SBP_PLANNER_RECOMPUTE_H

#include "planner/frameworks/framework.h"

enum { SBP_SELECTIVE_LEVEL = -1 };

typedef struct {
    int lowest, highest;
    bool is_frameworks, has_selective;
} sbp_recompute_levels;

sbp_recompute_levels sbp_recompute_levels_of(const sbp_request *request,
                                             const sbp_pipeline *pipeline);

/* Fills in each layer's mode. `order` names each layer twice, as they recompute more. With NULL,
 * all become selective and then all full, the early ones first, since they are held longest. */
void sbp_recompute_modes(sbp_recompute *modes, const sbp_request *request,
                         const sbp_pipeline *pipeline, const int *order, int level);

/* For a framework's levels. */
int sbp_top_level(int (*level_of)(const sbp_pipeline *, const sbp_model_facts *, int),
                  const sbp_pipeline *pipeline, const sbp_model_facts *model, int layers);

static inline sbp_recompute sbp_mode_at(int level, int level_of_layer)
{
    return level == SBP_SELECTIVE_LEVEL ? SBP_RECOMPUTE_SELECTIVE
           : level >= level_of_layer    ? SBP_RECOMPUTE_FULL
                                        : SBP_RECOMPUTE_NONE;
}

#endif
