/* Tames meshes of three and four axes, whose layouts are tens and hundreds of times as many as on
 * two. Each way to merge the axes into two is solved for one layer of each kind, and an axis may
 * then split only what one of those plans splits there. */
#ifndef SBP_PLANNER_SEARCH_GUIDE_H
#define SBP_PLANNER_SEARCH_GUIDE_H

#include "planner/layouts/problem.h"

/* A space for the request's graph, of which `outline` has one layer of each kind. On two axes or
 * fewer it is the whole. */
sbp_status sbp_guided_space(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                            const sbp_graph *outline, sbp_error *err);

#endif
