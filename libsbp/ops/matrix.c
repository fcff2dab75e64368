/* Matrix products. A table lookup is one too: a sum over the table's rows, of which one counts. */
#include "libsbp/ops/families.h"

/* (..., m, k) x (..., k, n), either of which may lie transposed. */
static void matmul(const sbp_call *call)
{
    const sbp_view *out = &call->operand[2];
    bool turned[2] = {call->attr[0] != 0, call->attr[1] != 0};
    int64_t m = sbp_extent(call, 2, -2);
    int64_t n = sbp_extent(call, 2, -1);
    int64_t k = sbp_extent(call, 0, turned[0] ? -2 : -1);
    for (int64_t i = 0; i < sbp_view_elements(out); i++) {
        const double *a = sbp_values(call, 0) +
                          sbp_broadcast_index(&call->operand[0], 2, out, 2, i / (m * n)) * m * k;
        const double *b = sbp_values(call, 1) +
                          sbp_broadcast_index(&call->operand[1], 2, out, 2, i / (m * n)) * k * n;
        double sum = 0;
        for (int64_t j = 0, row = i / n % m, column = i % n; j < k; j++)
            sum += a[turned[0] ? j * m + row : row * k + j] *
                   b[turned[1] ? column * k + j : j * n + column];
        sbp_values(call, 2)[i] = sum;
    }
}

SBP_BINDER(bind_matmul)
{
    static const char *const turned[] = {"...km,...kn->...mn", "...mk,...nk->...mn",
                                         "...km,...nk->...mn"};
    int which = (attr[0] != 0) + 2 * (attr[1] != 0);
    sbp_rule_text own = *text;
    if (which)
        own.text = turned[which - 1];
    return sbp_rule_bind(rule, &own, to, err);
}

static double matmul_flops(const sbp_shape *local, const double *attr)
{
    return 2.0 * (double)sbp_shape_elements(&local[2]) *
           (double)local[0].extent[local[0].dims - (attr[0] != 0 ? 2 : 1)];
}

/* (..., k) x (n, k): the weight lies as PyTorch stores it. */
static void linear(const sbp_call *call)
{
    int64_t n = sbp_extent(call, 1, 0);
    int64_t k = sbp_extent(call, 1, 1);
    for (int64_t i = 0; i < sbp_elements(call, 2); i++) {
        double sum = 0;
        for (int64_t j = 0; j < k; j++)
            sum += sbp_values(call, 0)[i / n * k + j] * sbp_values(call, 1)[i % n * k + j];
        sbp_values(call, 2)[i] = sum;
    }
}

/* ids (...), table (v, d). An id whose row another rank holds gives zeros. As in PyTorch,
 * the id `padding` gives its row no gradient. */
static void embedding(const sbp_call *call)
{
    int64_t d = sbp_extent(call, 1, 1);
    for (int64_t i = 0; i < sbp_elements(call, 2); i++) {
        int64_t row = (int64_t)sbp_values(call, 0)[i / d] - call->operand[1].shard.start[0];
        bool held = row >= 0 && row < sbp_extent(call, 1, 0);
        sbp_values(call, 2)[i] = held ? sbp_values(call, 1)[row * d + i % d] : 0;
    }
}

const sbp_op_def sbp_matrix_ops[] = {
    {SBP_OP(matmul, 2), .attr = {SBP_FLAG("transpose_a"), SBP_FLAG("transpose_b")},
     .rule = {.text = "...mk,...kn->...mn", .summed = "k", .broadcasts = true}, .bind = bind_matmul,
     .takes_any_type = true, .linear = 3, SBP_PRODUCT(matmul_flops)},
    {SBP_OP(linear, 2), .rule = {.text = "...k,nk->...n", .summed = "k"}, .linear = 3,
     SBP_PRODUCT(matmul_flops), .adds_gradients = 3},
    {SBP_OP(embedding, 2), .attr = {SBP_COUNTER("padding", -1, -1)},
     .rule = {.text = "...,vd->...d", .summed = "v"}, .linear = 2, .index_inputs = 1,
     .saved_inputs = 1, .gathered_inputs = 2, .adds_gradients = 2},
    {0},
};
