/* The solver's problem, with where each of its nodes came from. */
#ifndef SBP_PLANNER_LAYOUTS_BUILDER_H
#define SBP_PLANNER_LAYOUTS_BUILDER_H

#include "planner/layouts/problem.h"

/* A node, as one tensor sees it. */
typedef struct {
    int node, choices;
    const int *layout; /* under each choice; NULL if the tensor has no such station */
} sbp_node_view;

/* What makes a node, which like layers share. */
typedef struct {
    sbp_node node;
    const int *layout; /* NULL until it is made */
    const int *of_operand[SBP_MAX_OPERANDS];
} sbp_node_template;

typedef struct {
    sbp_space *space;
    const sbp_request *request;
    const sbp_graph *graph;
    const sbp_goal *goal;
    const sbp_strategy *strategy;
    sbp_flow flow;
    sbp_arena *arena, *scratch;
    sbp_problem problem;
    sbp_node_view (*station)[SBP_STATIONS]; /* of each tensor */
    sbp_node_view *op; /* of each op; its `layout` holds numbers of signatures */
    SBP_LIST(int) edge_tensor;
    int block;      /* of the op that is being added */
    int64_t bubble; /* as in sbp_edge_traffic */
    sbp_map templates;
    /* Room for the node that is being made. */
    SBP_LIST(int) allowed;
    sbp_node_template own_template;
    int *index;
    int64_t *cost, *usage;
} sbp_problem_builder;

/* Expects the members up to the arenas, and fills in the others. */
void sbp_problem_build(sbp_problem_builder *b);

static inline const void *sbp_builder_share(const sbp_problem_builder *b, const void *values,
                                            size_t size_each, int count)
{
    return sbp_intern(&b->space->vectors, values, (size_t)count * size_each);
}

#endif
