/* The passes that find what a graph's source has not declared: roles, fused kernels and layers. */
#ifndef SBP_LIBSBP_PASSES_PASSES_H
#define SBP_LIBSBP_PASSES_PASSES_H

#include "libsbp/graph.h"

/* Gives the batch's role to every dimension that shares a factor with it, upstream too. */
void sbp_graph_spread_batch(sbp_graph *graph);

/* Then gives the others: heads and positions by attention, the vocabulary by the loss, and
 * feed-forward units by an activation between two products of a layer. */
void sbp_graph_find_roles(sbp_graph *graph);

/* Fails if an op works across the samples, or its shapes do not follow their number. */
sbp_status sbp_graph_resample(sbp_graph **out, sbp_arena *arena, const sbp_graph *graph,
                              int64_t samples, sbp_error *err);

/* Which ops a compiler would run as one kernel: the elementwise ops behind a product or a
 * convolution, through forks that merge again; and those that make up one node of a model file.
 * For each op it gives the first of its group. That is the op itself if it is in none. */
int *sbp_fusion_groups(sbp_arena *arena, const sbp_graph *graph);

/* Marks what stays inside a group, so that the cost model charges no traffic for it. */
void sbp_graph_fuse(sbp_graph *graph);

/* Finds the runs of ops that repeat, and makes each repetition a layer. */
void sbp_graph_find_layers(sbp_graph *graph);

/* Whether it is a parameter that matches `glob`, or lies in a module that does. */
bool sbp_glob_has_parameter(sbp_arena *scratch, const char *glob, const sbp_tensor *tensor);

/* Makes those frozen, and returns how many they are. */
int sbp_graph_freeze(sbp_graph *graph, const char *glob);

/* Puts the layers' products with weights into fp8, where its kernels take their shapes. */
void sbp_graph_use_fp8(sbp_graph *graph);

/* Every graph goes through this before it is planned, whatever its source. A graph that updates
 * itself gets no layers, since a stage would have to hold a layer's forward and backward ops. */
static inline void sbp_graph_prepare(sbp_graph *graph)
{
    sbp_graph_spread_batch(graph);
    if (!graph->has_kernels)
        sbp_graph_fuse(graph);
    if (!graph->layers && !graph->updates && graph->ops.count)
        sbp_graph_find_layers(graph);
}

#endif
