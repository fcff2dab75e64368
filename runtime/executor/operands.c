/* A call's operands, in the forms that a device's primitives take. */
#include "runtime/executor/kernels.h"

sbp_gradient sbp_call_gradient(const sbp_call *call, int input)
{
    return (sbp_gradient){.data = call->operand[input].gradient,
                          .adds = sbp_has(call->added_gradients, input),
                          .is_fp32 = sbp_has(call->fp32_gradients, input)};
}

sbp_matrix_view sbp_transposed(sbp_matrix_view matrix)
{
    matrix.at.transposed = !matrix.at.transposed;
    return (sbp_matrix_view){.at = matrix.at, .rows = matrix.columns, .columns = matrix.rows};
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
                              .c_is_fp32 = out.is_fp32};
    if (out.data)
        dev->gemm(dev, &product);
}
