/* The cheapest route of one tensor, also from one placement to another. */
#ifndef SBP_PLANNER_RESHARD_REROUTE_H
#define SBP_PLANNER_RESHARD_REROUTE_H

#include "planner/cost/topology.h"

/* Fills in the steps of a route that has its shape, type, placements and ends, all valid and inside
 * the cluster. Returns false if there is none, which needs P(max) at an end. */
bool sbp_route_search(sbp_route *route, sbp_arena *arena, const sbp_cluster *cluster);

#endif
