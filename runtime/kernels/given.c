/* The kernels that a caller gave with its op. */
#include "runtime/kernels/kernels.h"

static void run(sbp_op_kernel *kernel, const sbp_device *dev, const sbp_call *call)
{
    sbp_operand operands[SBP_MAX_OPERANDS] = {0};
    for (int o = 0; o < call->rule->operands; o++)
        operands[o] = (sbp_operand){
            .data = SBP_DATA(o), .gradient = SBP_GRADIENT(o), .shard = call->operand[o].shard};
    kernel(operands, dev->stream, call->def->given->context);
}

static void given(const sbp_device *dev, const sbp_call *call)
{
    run(call->def->given->forward, dev, call);
}

static void given_backward(const sbp_device *dev, const sbp_call *call)
{
    run(call->def->given->backward, dev, call);
}

const sbp_kernel *sbp_given_kernel(const sbp_op_def *def)
{
    static const sbp_kernel kernels[] = {{SBP_KERNEL(given), .needs_cpu = true},
                                         {SBP_KERNEL(given), .needs_gpu = true}};
    return def->given->forward ? &kernels[def->given->runs_on_gpu != 0] : NULL;
}
