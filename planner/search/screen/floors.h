/* Floors: profiles whose blocks take no more time or memory than a baseline's. A block's floor has
 * two parts, and each is shared by many candidates, which then need no profile of their own. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_FLOORS_H
#define SBP_PLANNER_SEARCH_SCREEN_FLOORS_H

#include "planner/search/screen/stages.h"

/* What an outline's profiles show of activations. */
typedef struct {
    double samples; /* of a replica */
    int zero;
    const sbp_block_cost *of_mode[3]; /* NULL until they are needed */
} sbp_known_outline;

/* Of the candidates that split a replica in one way. */
typedef struct {
    sbp_map weights; /* set its arena, and leave the rest zero */
    SBP_LIST(sbp_known_outline) outlines;
    bool has_experts;
} sbp_floors;

/* The outline of this very share of a micro-batch's `samples`; NULL if there is none. */
sbp_known_outline *sbp_floors_outline(sbp_floors *floors, const sbp_candidate *candidate,
                                      int64_t samples);
void sbp_floors_add_outline(sbp_floors *floors, const sbp_candidate *candidate, int64_t samples,
                            const sbp_block_cost *blocks);

/* The place of the outline's blocks that show the candidate's weights. They are NULL at first. */
const sbp_block_cost **sbp_floors_weights(sbp_floors *floors, const sbp_candidate *candidate);

/* Fills in the modes of `out`, whose graph is the outline, from what is known. A candidate whose
 * ZeRO stage is open gets no weights. Returns false if too little is known. */
bool sbp_floors_recall(sbp_profiles *out, sbp_arena *arena, sbp_floors *floors,
                       const sbp_candidate *candidate, int64_t samples);

/* The floors of a candidate's own profiles. */
sbp_profiles sbp_floors_of(sbp_arena *arena, const sbp_profiles *profiles);

#endif
