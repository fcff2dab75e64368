/* What the solver solves: pick one choice for each node so that the costs of nodes and edges add up
 * to the least. This is the problem of the IOPDDL contest, and it knows nothing of layouts. */
#ifndef SBP_PLANNER_SOLVER_PROBLEM_H
#define SBP_PLANNER_SOLVER_PROBLEM_H

#include "libsbp/mesh.h"
#include "sbp/solve.h"

/* Costs lie in [0, SBP_FORBIDDEN]. A total that reaches SBP_FORBIDDEN means "not allowed". */
__extension__ typedef __int128 sbp_total;

static inline sbp_total sbp_total_min(sbp_total a, sbp_total b)
{
    return a < b ? a : b;
}

sbp_text sbp_total_text(sbp_total total, bool has_commas); /* of one that is not negative */

typedef struct {
    int size[2];         /* rows, columns */
    const int64_t *cost; /* row-major */
} sbp_table;

/* Many choices of a node look alike to an edge (they give an operand the same layout), and many
 * edges are alike, so an edge is a shared table and a map into it for each end. */
typedef struct {
    int node[2];
    const sbp_table *table;
    const int *index[2]; /* choice -> row, and choice -> column; NULL: the choice itself */
} sbp_edge;

struct sbp_problem {
    SBP_LIST(sbp_node) nodes;
    SBP_LIST(sbp_edge) edges;
    int64_t usage_limit; /* on the sum over the nodes, at every time; 0 for none */
};

static inline int64_t sbp_cost_add(int64_t a, int64_t b)
{
    return a + b < SBP_FORBIDDEN ? a + b : SBP_FORBIDDEN;
}

static inline int64_t sbp_cost_times(int64_t cost, int64_t count)
{
    int64_t product = 0;
    bool overflows = __builtin_mul_overflow(cost, count, &product);
    return overflows || product > SBP_FORBIDDEN ? SBP_FORBIDDEN : product;
}

static inline int64_t sbp_table_entries(const sbp_table *table)
{
    return (int64_t)table->size[0] * table->size[1];
}

static inline int64_t sbp_edge_cost(const sbp_edge *edge, int first, int second)
{
    int row = edge->index[0] ? edge->index[0][first] : first;
    int column = edge->index[1] ? edge->index[1][second] : second;
    return edge->table->cost[(int64_t)row * edge->table->size[1] + column];
}

/* The same, with the end `side` at `own` and the other end at `other`. */
static inline int64_t sbp_edge_cost_from(const sbp_edge *edge, int side, int own, int other)
{
    return side ? sbp_edge_cost(edge, other, own) : sbp_edge_cost(edge, own, other);
}

sbp_total sbp_problem_cost(const sbp_problem *problem, const int *choice);

/* Without its limit, and with each node's usage added to its cost at `price` times the node's
 * weight, or with NULL at `price`. Nodes that shared their costs and usage still share their costs.
 */
sbp_problem sbp_problem_priced(sbp_arena *arena, const sbp_problem *problem, double price,
                               const int *weight);

typedef struct {
    sbp_total usage;
    int64_t time;
} sbp_peak;

/* Every time at which usage has risen and is about to fall, the highest first. */
typedef SBP_LIST(sbp_peak) sbp_peaks;
sbp_peaks sbp_problem_peaks(sbp_arena *arena, const sbp_problem *problem, const int *choice);
sbp_peak sbp_problem_peak(sbp_arena *arena, const sbp_problem *problem, const int *choice);

/* Those if every node uses its most, or else its least. */
sbp_peaks sbp_problem_extreme_peaks(sbp_arena *arena, const sbp_problem *problem, bool at_most);

bool sbp_node_holds_something(const sbp_node *node); /* under some choice, at some time */

/* The edges at node u are ends[first[u]] up to ends[first[u + 1]], each as 2 * edge + side. */
typedef struct {
    int *first, *ends;
} sbp_incidence;

sbp_incidence sbp_problem_incidence(sbp_arena *arena, const sbp_problem *problem);

/* The other end of that edge is `end ^ 1`. */
static inline int sbp_node_at(const sbp_problem *problem, int end)
{
    return problem->edges.at[end / 2].node[end % 2];
}

#endif
