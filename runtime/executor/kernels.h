/* The ops' fast kernels, written over a device's primitives. The device's table is that of the
 * first input that is no index, and indices are int32. A kernel sees only its rank's views, and so
 * is the same under every plan. */
#ifndef SBP_RUNTIME_EXECUTOR_KERNELS_H
#define SBP_RUNTIME_EXECUTOR_KERNELS_H

#include "device/device.h"
#include "libsbp/op.h"

typedef void sbp_kernel_function(const sbp_device *dev, const sbp_call *call);

/* Backward leaves each input's gradient that is not NULL. */
typedef struct {
    const char *op;
    sbp_kernel_function *forward, *backward;
    sbp_link link; /* in place of both, for an elementwise op */
    bool (*takes)(const sbp_rule *rule, const double *attr); /* NULL if it runs every form */
} sbp_kernel;

/* The type of that input, among `types` of all. */
sbp_dtype sbp_kernel_type(const sbp_op_def *def, const sbp_dtype *types);

/* NULL if no kernel runs this op on these shapes and attributes. */
const sbp_kernel *sbp_kernel_find(const sbp_op_def *def, const sbp_rule *rule, const double *attr);

/* A sum needs none: its gradient passes as it is. */
static inline bool sbp_kernel_has_backward(const sbp_kernel *kernel)
{
    return kernel->forward ? kernel->backward != NULL : kernel->link.kind != SBP_LINK_ADD;
}

/* An elementwise op runs as a chain of its own. */
void sbp_kernel_run(const sbp_kernel *kernel, bool is_backward, const sbp_device *dev,
                    const sbp_call *call);

void sbp_kernel_add_links(sbp_chain *chain, const sbp_kernel *kernel, bool is_backward,
                          const sbp_call *call);

/* Operands are named by their memory, which may be an earlier link's `out`. `b` may be NULL. */
void sbp_chain_add(sbp_chain *chain, sbp_link link, void *out, const void *a, const void *b);

sbp_gradient sbp_call_gradient(const sbp_call *call, int input);

typedef struct {
    sbp_gemm_operand at;
    int64_t rows, columns;
} sbp_matrix_view;

sbp_matrix_view sbp_transposed(sbp_matrix_view matrix);

/* Leaves scale * a b in `out`, if that is wanted, with `stride` elements from row to row. */
void sbp_multiply(const sbp_device *dev, sbp_gradient out, int64_t stride, float scale,
                  sbp_matrix_view a, sbp_matrix_view b);

sbp_kernel_function sbp_attention_forward, sbp_attention_backward;

#endif
