/* The ops' fast kernels, written over a device's primitives. The device's table is that of the
 * first input that is no index, and indices are int32. A kernel sees only its rank's views, and so
 * is the same under every plan. */
#ifndef SBP_RUNTIME_EXECUTOR_KERNELS_H
#define SBP_RUNTIME_EXECUTOR_KERNELS_H

#include "comm/packing.h"
#include "device/device.h"
#include "libsbp/op.h"

typedef void sbp_kernel_function(const sbp_device *dev, const sbp_call *call);

enum { SBP_ALL_OR_NONE = 1 << SBP_MAX_INPUTS }; /* of the inputs are sparse */

/* For the files that hold kernels. */
#define SBP_DATA(index) (call->operand[index].data)
#define SBP_GRADIENT(index) (call->operand[index].gradient)
#define SBP_KERNEL(name) .op = #name, .forward = (name), .backward = name##_backward

/* Backward leaves each input's gradient that is not NULL. A mask has no data: the call's packing
 * says all that it would. */
typedef struct {
    const char *op;
    sbp_kernel_function *forward, *backward;
    sbp_link link; /* in place of both, for an elementwise op */
    bool (*takes)(const sbp_rule *rule, const double *attr); /* NULL if it runs every form */
    unsigned sparse;                                         /* the inputs that it takes packed */
    bool needs_cpu, needs_gpu;
} sbp_kernel;

/* The type of that input, among `types` of all. */
sbp_dtype sbp_kernel_type(const sbp_op_def *def, const sbp_dtype *types);

/* NULL if no kernel runs this op on these shapes and attributes. */
const sbp_kernel *sbp_kernel_find(const sbp_op_def *def, const sbp_rule *rule, const double *attr,
                                  unsigned sparse_inputs);

bool sbp_kernel_has_backward(const sbp_kernel *kernel, const sbp_op_def *def);

/* An elementwise op runs as a chain of its own. */
void sbp_kernel_run(const sbp_kernel *kernel, bool is_backward, const sbp_device *dev,
                    const sbp_call *call);

void sbp_kernel_add_links(sbp_chain *chain, const sbp_kernel *kernel, bool is_backward,
                          const sbp_call *call);

/* Operands are named by their memory, which may be an earlier link's `out`. `b` may be NULL. */
void sbp_chain_add(sbp_chain *chain, sbp_link link, void *out, const void *a, const void *b);

/* operands.c */

sbp_gradient sbp_call_gradient(const sbp_call *call, int input);

/* An operand as rows of its last dimension, which are counted even if they are empty. A sparse one
 * has its packed rows, and gates have one column. */
sbp_rows sbp_call_rows(const sbp_call *call, int operand);
int64_t sbp_call_elements(const sbp_call *call, int operand);

/* So many elements of a type further on; NULL stays. */
void *sbp_elements_after(const void *data, sbp_dtype dtype, int64_t count);
sbp_gradient sbp_gradient_after(sbp_gradient gradient, const sbp_device *dev, int64_t count);

typedef struct {
    sbp_gemm_operand at;
    int64_t rows, columns;
    const sbp_packing *packing; /* of the rows that it is stored in; or NULL */
} sbp_matrix_view;

sbp_matrix_view sbp_transposed(sbp_matrix_view matrix);

/* Leaves scale * a b in `out`, if that is wanted, with `stride` elements from row to row. With a
 * packed `a`, it does so for each expert. */
void sbp_multiply(const sbp_device *dev, sbp_gradient out, int64_t stride, float scale,
                  sbp_matrix_view a, sbp_matrix_view b);

/* The kernels of each file, ended by a row without an op. */
extern const sbp_kernel sbp_product_kernels[], sbp_row_kernels[], sbp_attention_kernels[],
    sbp_broadcast_kernels[], sbp_packed_kernels[], sbp_expert_kernels[];

/* general.c: on a CPU, any elementwise op by its reference function. NULL if it is none such. */
const sbp_kernel *sbp_general_kernel(const sbp_op_def *def, const sbp_rule *rule);

/* given.c: a caller's own. NULL if it has given none. */
const sbp_kernel *sbp_given_kernel(const sbp_op_def *def);

/* experts.c: the first half of a route, before there is a packing. */
void sbp_kernel_choose(int32_t *staged_choices, const sbp_device *dev, const sbp_call *call);

#endif
