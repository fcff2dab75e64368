/* A standard scheme of given degrees, laid on a mesh as Megatron-LM lays it: tensor parallelism
 * innermost, then context, then data; and for the experts, expert-tensor and then expert. */
#ifndef SBP_PLANNER_SEARCH_VARIANTS_H
#define SBP_PLANNER_SEARCH_VARIANTS_H

#include "planner/layouts/strategy.h"

typedef struct {
    sbp_mesh mesh;
    sbp_axis_roles axes;
} sbp_variant;

/* Each degree's group must be a run of `mesh`'s axes. If it `may_split`, it cuts those to make it
 * so. Returns false if the groups do not nest, or take more axes than planning does. */
bool sbp_variant_of(sbp_variant *out, sbp_mesh mesh, bool may_split, sbp_degrees degrees);

#endif
