/* Kernels that reduce rows: norms, and the parts of the loss. */
#include "libsbp/ops/attributes.h"
#include "runtime/kernels/kernels.h"

static sbp_norm norm_of(const sbp_call *call, bool centers)
{
    return (sbp_norm){.x = SBP_DATA(0),
                      .gain = call->inputs > 1 ? SBP_DATA(1) : NULL,
                      .bias = call->inputs > 2 ? SBP_DATA(2) : NULL,
                      .rows = sbp_call_rows(call, 0),
                      .epsilon = (float)call->attr[SBP_NORM_EPSILON],
                      .offset = (float)call->attr[SBP_NORM_OFFSET],
                      .centers = centers};
}

static void differentiate_norm(const sbp_device *dev, const sbp_call *call, bool centers)
{
    const sbp_norm norm = norm_of(call, centers);
    const sbp_gradient dgain = call->inputs > 1 ? sbp_call_gradient(call, 1) : (sbp_gradient){0};
    if (SBP_GRADIENT(0) || dgain.data)
        dev->norm_backward(dev, sbp_call_gradient(call, 0), dgain, SBP_GRADIENT(call->inputs),
                           &norm);
    if (call->inputs > 2 && SBP_GRADIENT(2))
        dev->fold(dev, sbp_call_gradient(call, 2), SBP_GRADIENT(3), NULL,
                  (sbp_folding){.outer = norm.rows.rows, .middle = norm.rows.columns, .inner = 1});
}

static void rms_norm(const sbp_device *dev, const sbp_call *call)
{
    const sbp_norm norm = norm_of(call, false);
    dev->norm(dev, SBP_DATA(call->inputs), &norm);
}

static void rms_norm_backward(const sbp_device *dev, const sbp_call *call)
{
    differentiate_norm(dev, call, false);
}

static void layer_norm(const sbp_device *dev, const sbp_call *call)
{
    const sbp_norm norm = norm_of(call, true);
    dev->norm(dev, SBP_DATA(call->inputs), &norm);
}

static void layer_norm_backward(const sbp_device *dev, const sbp_call *call)
{
    differentiate_norm(dev, call, true);
}

static void row_max(const sbp_device *dev, const sbp_call *call)
{
    dev->row_max(dev, SBP_DATA(1), SBP_DATA(0), sbp_call_rows(call, 0));
}

static void softmax_terms(const sbp_device *dev, const sbp_call *call)
{
    dev->sum_exp(dev, SBP_DATA(3), SBP_DATA(0), SBP_DATA(1), sbp_call_rows(call, 0));
    dev->pick(dev, SBP_DATA(4), SBP_DATA(0), SBP_DATA(2), sbp_call_rows(call, 0));
}

static void softmax_terms_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->logits_backward(dev, SBP_GRADIENT(0), SBP_GRADIENT(3), SBP_GRADIENT(4), SBP_DATA(0),
                         SBP_DATA(1), SBP_DATA(2), sbp_call_rows(call, 0));
}

static sbp_loss_terms loss_terms(const sbp_call *call)
{
    return (sbp_loss_terms){.shift = SBP_DATA(0),
                            .sum = SBP_DATA(1),
                            .labels = SBP_DATA(3),
                            .count = SBP_DATA(4),
                            .rows = sbp_call_elements(call, 0),
                            .z_loss = call->is_evaluating ? 0 : (float)call->attr[0]};
}

static void cross_entropy(const sbp_device *dev, const sbp_call *call)
{
    const sbp_loss_terms terms = loss_terms(call);
    dev->cross_entropy(dev, SBP_DATA(5), SBP_DATA(2), &terms);
}

static void cross_entropy_backward(const sbp_device *dev, const sbp_call *call)
{
    const sbp_loss_terms terms = loss_terms(call);
    dev->cross_entropy_backward(dev, SBP_GRADIENT(1), SBP_GRADIENT(2), SBP_GRADIENT(5), &terms);
}

const sbp_kernel sbp_row_kernels[] = {
    {SBP_KERNEL(rms_norm)},      {SBP_KERNEL(layer_norm)},    {.op = "row_max", .forward = row_max},
    {SBP_KERNEL(softmax_terms)}, {SBP_KERNEL(cross_entropy)}, {0},
};
