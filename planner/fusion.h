/* Which ops a compiler would run as one kernel: the elementwise ops behind a product or a
 * convolution, through forks that merge again; and those that make up one node of a model file. */
#ifndef SBP_PLANNER_FUSION_H
#define SBP_PLANNER_FUSION_H

#include "libsbp/graph.h"

/* For each op, the first of its group. That is the op itself if it is in none. */
int *sbp_fusion_groups(sbp_arena *arena, const sbp_graph *graph);

/* Marks what stays inside a group, so that the cost model charges no traffic for it. */
void sbp_graph_fuse(sbp_graph *graph);

#endif
