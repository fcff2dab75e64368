/* The ops' fast kernels, written over a device's primitives. The device's table is that of the
 * first input that is no index, and indices are int32. A kernel sees only its rank's views, and so
 * is the same under every plan. */
#ifndef SBP_RUNTIME_KERNELS_H
#define SBP_RUNTIME_KERNELS_H

#include "device/device.h"
#include "libsbp/op.h"

typedef void sbp_kernel_function(const sbp_device *dev, const sbp_call *call);

typedef struct {
    const char *op;
    sbp_kernel_function *forward;
    sbp_kernel_function *backward; /* overwrites each input's gradient that is not NULL */
} sbp_kernel;

/* The type of that input, among `types` of all. */
sbp_dtype sbp_kernel_type(const sbp_op_def *def, const sbp_dtype *types);

/* NULL if no kernel runs this op on these shapes. */
const sbp_kernel *sbp_kernel_find(const sbp_op_def *def, const sbp_rule *rule);

sbp_kernel_function sbp_attention_forward, sbp_attention_backward;

#endif
