/* Matrix arithmetic in which "times" is + and "plus" is min. Nearly all planning time is spent
 * here. Operands lie in [-SBP_FORBIDDEN, SBP_FORBIDDEN], and results are capped at SBP_FORBIDDEN.
 */
#ifndef SBP_PLANNER_SOLVER_UNCONSTRAINED_MINPLUS_H
#define SBP_PLANNER_SOLVER_UNCONSTRAINED_MINPLUS_H

#include "planner/solver/problem.h"

/* A table, or its transpose. */
typedef struct {
    const int64_t *cost;
    int64_t rows, columns, row_stride, column_stride;
} sbp_matrix;

/* The table with the edge end `side` along the rows. */
static inline sbp_matrix sbp_matrix_from(const sbp_table *table, int side)
{
    int64_t width = table->size[1];
    return (sbp_matrix){.cost = table->cost,
                        .rows = table->size[side],
                        .columns = table->size[!side],
                        .row_stride = side ? 1 : width,
                        .column_stride = side ? width : 1};
}

static inline int64_t sbp_matrix_at(const sbp_matrix *m, int64_t row, int64_t column)
{
    return m->cost[row * m->row_stride + column * m->column_stride];
}

/* out[j] = min(out[j], offset + row[j]) */
void sbp_minplus_relax(int64_t *restrict out, const int64_t *restrict row, int64_t offset, int n);

/* out[j] = min over i of in[i] + table(i, j), where i runs along the edge end `side`. */
void sbp_minplus_send(int64_t *out, const int64_t *in, const sbp_table *table, int side);

/* out = a times b, where `a` is dense with `rows` rows. */
void sbp_minplus_product(int64_t *out, const int64_t *a, int64_t rows, const sbp_matrix *b,
                         sbp_arena *scratch);

#endif
