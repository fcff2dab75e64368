/* What the profiles of some candidates prove of others, which then need none. */
#ifndef SBP_PLANNER_SEARCH_FLOORS_H
#define SBP_PLANNER_SEARCH_FLOORS_H

#include "libsbp/base/map.h"
#include "planner/search/stages.h"

typedef struct {
    sbp_map outlines, weights;
} sbp_floors;

/* Each is for a micro-batch in all stages together, and 0 where nothing is known. */
typedef struct {
    double front_ns;      /* kernels, and transfers in the compute stream */
    bool is_exact;        /* that is from an outline of this very size */
    double weights_ns;    /* the gathers of weights, or the scatters of gradients */
    double lasting_bytes; /* weights, gradients and optimizer state */
} sbp_floor;

/* `samples` are those of a micro-batch, on all replicas. */
sbp_floor sbp_floor_of(sbp_floors *floors, const sbp_candidate *candidate, int64_t samples);

/* Fills in the modes of `out`, whose graph is the outline, with blocks that take no more time or
 * memory than the candidate's. Returns false if too little is known. */
bool sbp_floor_profiles(sbp_profiles *out, sbp_arena *arena, sbp_floors *floors,
                        const sbp_candidate *candidate, int64_t samples);

/* The profiles must outlive the floors. Gives the outline's profiles by mode, to add more to. */
sbp_profile *sbp_floors_add_outline(sbp_floors *floors, const sbp_candidate *candidate,
                                    int64_t samples, const sbp_profiles *outline);
void sbp_floors_add_weights(sbp_floors *floors, const sbp_candidate *candidate,
                            const sbp_profiles *profiles);

#endif
