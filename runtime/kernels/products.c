/* Matrix products, and lookups in a table. */
#include "runtime/kernels/kernels.h"

static sbp_matrix_view matrix_of(const sbp_call *call, int operand, void *data)
{
    sbp_rows shape = sbp_call_rows(call, operand);
    return (sbp_matrix_view){.at = {.data = data, .stride = shape.columns},
                             .rows = shape.rows,
                             .columns = shape.columns};
}

/* y (m, n) = x (m, k) w (n, k) transposed */
static void linear(const sbp_device *dev, const sbp_call *call)
{
    sbp_matrix_view x = matrix_of(call, 0, SBP_DATA(0));
    sbp_matrix_view w = matrix_of(call, 1, SBP_DATA(1));
    sbp_multiply(dev, (sbp_gradient){.data = SBP_DATA(2)}, w.rows, 1, x, sbp_transposed(w));
}

static void linear_backward(const sbp_device *dev, const sbp_call *call)
{
    sbp_matrix_view x = matrix_of(call, 0, SBP_DATA(0));
    sbp_matrix_view w = matrix_of(call, 1, SBP_DATA(1));
    sbp_matrix_view dy = matrix_of(call, 2, SBP_GRADIENT(2));
    sbp_multiply(dev, sbp_call_gradient(call, 0), x.columns, 1, dy, w);
    sbp_multiply(dev, sbp_call_gradient(call, 1), w.columns, 1, sbp_transposed(dy), x);
}

/* A product c = a b of matrices that may be stored transposed, with its gradients. */
typedef struct {
    sbp_matrix_view a, b; /* as they are stored */
    bool is_turned[2];
    void *c;             /* or in backward, its gradient */
    sbp_gradient da, db; /* in backward */
} product;

static sbp_matrix_view turned_if(bool is_turned, sbp_matrix_view matrix)
{
    return is_turned ? sbp_transposed(matrix) : matrix;
}

static void run_product(const sbp_device *dev, const product *p, bool is_backward)
{
    const sbp_matrix_view a = turned_if(p->is_turned[0], p->a);
    const sbp_matrix_view b = turned_if(p->is_turned[1], p->b);
    const sbp_matrix_view c = {.at = {.data = p->c, .stride = b.columns},
                               .rows = a.rows,
                               .columns = b.columns,
                               .packing = a.packing};
    if (!is_backward) {
        sbp_multiply(dev, (sbp_gradient){.data = p->c}, b.columns, 1, a, b);
        return;
    }
    if (p->is_turned[0])
        sbp_multiply(dev, p->da, p->a.columns, 1, b, sbp_transposed(c));
    else
        sbp_multiply(dev, p->da, p->a.columns, 1, c, sbp_transposed(b));
    if (p->is_turned[1])
        sbp_multiply(dev, p->db, p->b.columns, 1, sbp_transposed(c), a);
    else
        sbp_multiply(dev, p->db, p->b.columns, 1, sbp_transposed(a), c);
}

/* Matrix number `index` of a stack of such. */
static sbp_matrix_view stacked(const sbp_device *dev, const sbp_call *call, int operand,
                               int64_t index)
{
    const sbp_shape *shape = &call->operand[operand].shard.shape;
    int64_t rows = shape->extent[shape->dims - 2];
    int64_t columns = shape->extent[shape->dims - 1];
    return (sbp_matrix_view){
        .at = {.data = sbp_elements_after(SBP_DATA(operand), dev->dtype, index * rows * columns),
               .stride = columns},
        .rows = rows,
        .columns = columns};
}

/* Against a single matrix, all rows go at once. */
static void run_matmul(const sbp_device *dev, const sbp_call *call, bool is_backward)
{
    const sbp_shape *out = &call->operand[2].shard.shape;
    bool is_flat = call->operand[1].shard.shape.dims == 2;
    int64_t count = 1;
    for (int d = 0; d < out->dims - 2 && !is_flat; d++)
        count *= out->extent[d];
    for (int64_t i = 0; i < count; i++) {
        product p = {.a = is_flat ? matrix_of(call, 0, SBP_DATA(0)) : stacked(dev, call, 0, i),
                     .b = stacked(dev, call, 1, i),
                     .is_turned = {call->attr[0] != 0, call->attr[1] != 0}};
        p.c = sbp_elements_after(is_backward ? SBP_GRADIENT(2) : SBP_DATA(2), dev->dtype,
                                 i * out->extent[out->dims - 2] * out->extent[out->dims - 1]);
        p.da = sbp_gradient_after(sbp_call_gradient(call, 0), dev, i * p.a.rows * p.a.columns);
        p.db = sbp_gradient_after(sbp_call_gradient(call, 1), dev, i * p.b.rows * p.b.columns);
        run_product(dev, &p, is_backward);
    }
}

static void matmul(const sbp_device *dev, const sbp_call *call)
{
    run_matmul(dev, call, false);
}

static void matmul_backward(const sbp_device *dev, const sbp_call *call)
{
    run_matmul(dev, call, true);
}

static bool broadcasts_little(const sbp_rule *rule, const double *attr)
{
    const sbp_shape *shape = rule->shape;
    bool is_paired = shape[0].dims == shape[1].dims;
    for (int d = 0; is_paired && d < shape[0].dims - 2; d++)
        is_paired = shape[0].extent[d] == shape[1].extent[d];
    return is_paired || (shape[1].dims == 2 && attr[0] == 0);
}

/* An expert without rows has a sum of nothing for its weights' gradient. */
static void run_experts(const sbp_device *dev, const sbp_call *call, bool is_backward)
{
    product p = {.a = matrix_of(call, 0, SBP_DATA(0)),
                 .b = stacked(dev, call, 1, 0),
                 .is_turned = {false, call->attr[0] == 0},
                 .c = is_backward ? SBP_GRADIENT(2) : SBP_DATA(2),
                 .da = sbp_call_gradient(call, 0),
                 .db = sbp_call_gradient(call, 1)};
    p.a.packing = call->packing;
    run_product(dev, &p, is_backward);
}

static void expert_linear(const sbp_device *dev, const sbp_call *call)
{
    run_experts(dev, call, false);
}

static void expert_linear_backward(const sbp_device *dev, const sbp_call *call)
{
    run_experts(dev, call, true);
}

static sbp_lookup lookup_of(const sbp_call *call)
{
    const sbp_shard *table = &call->operand[1].shard;
    return (sbp_lookup){.first_row = table->start[0],
                        .rows = table->shape.extent[0],
                        .width = table->shape.extent[1],
                        .count = sbp_call_elements(call, 0),
                        .has_padding = call->attr[0] >= 0,
                        .padding = (int64_t)call->attr[0]};
}

static void embedding(const sbp_device *dev, const sbp_call *call)
{
    dev->lookup(dev, SBP_DATA(2), SBP_DATA(1), SBP_DATA(0), lookup_of(call));
}

static void embedding_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->lookup_backward(dev, sbp_call_gradient(call, 1), SBP_GRADIENT(2), SBP_DATA(0),
                         lookup_of(call));
}

const sbp_kernel sbp_product_kernels[] = {
    {SBP_KERNEL(linear)},
    {SBP_KERNEL(matmul), .takes = broadcasts_little},
    {SBP_KERNEL(expert_linear), .sparse = 1},
    {SBP_KERNEL(embedding)},
    {0},
};
