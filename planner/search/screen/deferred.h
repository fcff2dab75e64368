/* What a split backward pass leaves for the weights' turn, as read from one that is not split. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_DEFERRED_H
#define SBP_PLANNER_SEARCH_SCREEN_DEFERRED_H

#include "planner/search/screen/profile.h"

/* Sets each block's weights_ns, deferred_bytes and deferred_held_bytes. */
void sbp_add_deferred(sbp_block_cost *cost, const sbp_schedule *schedule,
                      const sbp_reduced *reduced, const sbp_request *request, sbp_arena *arena);

#endif
