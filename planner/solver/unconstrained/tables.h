/* The algebra of edges that elimination needs, with every result remembered.
 *
 * Cost vectors and index maps are interned, and tables are remembered by what they were made from.
 * So a model's repeated layers ask for the same operations on the same pointers, and each distinct
 * one is done once. Every edge given back is compact: its maps exist, and reach all of its table.
 */
#ifndef SBP_PLANNER_SOLVER_UNCONSTRAINED_TABLES_H
#define SBP_PLANNER_SOLVER_UNCONSTRAINED_TABLES_H

#include "libsbp/base/map.h"
#include "planner/solver/problem.h"

typedef struct sbp_tables {
    sbp_arena *arena;
    sbp_map vectors, memo;
    int64_t work;    /* additions done so far */
    int64_t entries; /* of its tables */
} sbp_tables;

sbp_tables sbp_tables_in(sbp_arena *arena);
const int64_t *sbp_tables_intern(sbp_tables *tables, const int64_t *cost, int choices);

/* `choices` are those of the edge's two nodes. Its index maps are known by their addresses from
 * then on, so they must last unchanged. All other functions take compact edges. */
sbp_edge sbp_tables_compact(sbp_tables *tables, const sbp_edge *edge, const int choices[2]);

/* One edge in place of two between the same nodes; `choices` follow `a`. */
sbp_edge sbp_tables_merge(sbp_tables *tables, const sbp_edge *a, const sbp_edge *b,
                          const int choices[2]);

/* The costs of node `to` once it has absorbed the edge and node `from`, which is at end `side`.
 * A NULL `from->cost` counts as zeros. */
const int64_t *sbp_tables_absorb(sbp_tables *tables, const sbp_edge *edge, int side,
                                 const sbp_node *from, const sbp_node *to);

/* The edge that replaces node `middle`, numbered `id`, and its two edges. */
sbp_edge sbp_tables_bridge(sbp_tables *tables, const sbp_edge *a, const sbp_edge *b, int id,
                           const sbp_node *middle);

/* What sbp_tables_bridge() costs the first time, in additions. */
int64_t sbp_tables_bridge_work(const sbp_edge *a, const sbp_edge *b, int id, int choices);

#endif
