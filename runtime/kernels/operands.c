/* A call's operands, in the forms that a device's primitives take. */
#include "runtime/kernels/kernels.h"

#include <assert.h>

sbp_gradient sbp_call_gradient(const sbp_call *call, int input)
{
    return (sbp_gradient){.data = call->operand[input].gradient,
                          .adds = sbp_has(call->added_gradients, input),
                          .is_fp32 = sbp_has(call->fp32_gradients, input)};
}

sbp_rows sbp_call_rows(const sbp_call *call, int operand)
{
    const sbp_shard *shard = &call->operand[operand].shard;
    int last = shard->shape.dims - 1;
    bool is_sparse = sbp_has(call->sparse, operand);
    if (last < 0 || (is_sparse && last == call->packing->token_dims))
        return (sbp_rows){.rows = is_sparse ? call->packing->rows : 1, .columns = 1};
    sbp_rows rows = {
        .rows = 1, .columns = shard->shape.extent[last], .first_column = shard->start[last]};
    for (int d = 0; d < last; d++)
        rows.rows *= shard->shape.extent[d];
    if (is_sparse)
        rows.rows = call->packing->rows;
    return rows;
}

int64_t sbp_call_elements(const sbp_call *call, int operand)
{
    const sbp_rows rows = sbp_call_rows(call, operand);
    return rows.rows * rows.columns;
}

void *sbp_elements_after(const void *data, sbp_dtype dtype, int64_t count)
{
    return data ? (char *)data + count * sbp_dtype_bytes(dtype) : NULL;
}

sbp_gradient sbp_gradient_after(sbp_gradient gradient, const sbp_device *dev, int64_t count)
{
    gradient.data =
        sbp_elements_after(gradient.data, gradient.is_fp32 ? SBP_FP32 : dev->dtype, count);
    return gradient;
}

sbp_matrix_view sbp_transposed(sbp_matrix_view matrix)
{
    matrix.at.transposed = !matrix.at.transposed;
    return (sbp_matrix_view){
        .at = matrix.at, .rows = matrix.columns, .columns = matrix.rows, .packing = matrix.packing};
}

void sbp_multiply(const sbp_device *dev, sbp_gradient out, int64_t stride, float scale,
                  sbp_matrix_view a, sbp_matrix_view b)
{
    const sbp_gemm product = {.c = {.data = out.data, .stride = stride},
                              .a = a.at,
                              .b = b.at,
                              .m = a.rows,
                              .n = b.columns,
                              .k = a.columns,
                              .scale = scale,
                              .adds = out.adds,
                              .dtype = dev->dtype,
                              .c_is_fp32 = out.is_fp32,
                              .first_row = a.packing ? a.packing->first_row : NULL,
                              .groups = a.packing ? a.packing->experts : 0};
    if (out.data)
        dev->gemm(dev, &product);
}

static int operand_of(sbp_chain *chain, const void *data)
{
    for (int l = chain->links - 1; l >= 0; l--)
        if (chain->link[l].out == data)
            return l;
    for (int i = 0; i < chain->inputs; i++)
        if (chain->input[i] == data)
            return ~i;
    assert(chain->inputs < SBP_MOST_CHAIN_INPUTS);
    chain->input[chain->inputs] = data;
    return ~chain->inputs++;
}

void sbp_chain_add(sbp_chain *chain, sbp_link link, void *out, const void *a, const void *b)
{
    assert(chain->links < SBP_MOST_LINKS);
    link.a = operand_of(chain, a);
    link.b = b ? operand_of(chain, b) : link.a;
    link.out = out;
    link.is_stored = true;
    chain->link[chain->links++] = link;
}
