/* Sums and products with a smaller operand, and reductions. Each takes the forms in which the
 * dimensions that the smaller one has lie side by side, as a bias's do. */
#include "libsbp/ops/attributes.h"
#include "runtime/kernels/kernels.h"

/* The set of `large`'s dimensions that `small` has too, counting from the last. */
static unsigned shared_dims(const sbp_shape *large, const sbp_shape *small)
{
    unsigned dims = 0;
    for (int d = 0; d < small->dims; d++)
        dims |= (unsigned)(small->extent[d] > 1) << (d + large->dims - small->dims);
    return dims;
}

static bool are_side_by_side(const sbp_shape *shape, unsigned kept)
{
    for (int d = 0; d < shape->dims; d++)
        if (!sbp_has(kept, d) && shape->extent[d] > 1 && kept & ((1U << d) - 1) && kept >> d)
            return false;
    return true;
}

static sbp_folding folding_of(const sbp_shape *local, unsigned kept)
{
    sbp_folding shape = {.outer = 1, .middle = 1, .inner = 1};
    for (int d = 0; d < local->dims; d++)
        *(sbp_has(kept, d) ? &shape.middle
          : kept >> d      ? &shape.outer
                           : &shape.inner) *= local->extent[d];
    return shape;
}

/* The input that is broadcast. */
static int smaller_of(const sbp_rule *rule)
{
    return sbp_shape_elements(&rule->shape[0]) < sbp_shape_elements(&rule->shape[2]) ? 0 : 1;
}

static bool broadcasts_a_vector(const sbp_rule *rule, const double *attr)
{
    (void)attr;
    const sbp_shape *out = &rule->shape[2];
    int small = smaller_of(rule);
    return sbp_shape_elements(&rule->shape[1 - small]) == sbp_shape_elements(out) &&
           are_side_by_side(out, shared_dims(out, &rule->shape[small]));
}

static sbp_folding binary_folding(const sbp_call *call)
{
    const sbp_shape *shape = call->rule->shape;
    int small = smaller_of(call->rule);
    sbp_folding folding =
        folding_of(&call->operand[2].shard.shape, shared_dims(&shape[2], &shape[small]));
    if (!sbp_call_elements(call, small)) /* a dimension of 1 may be split too */
        folding.middle = 0;
    return folding;
}

static void join(const sbp_device *dev, const sbp_call *call, bool multiplies)
{
    int small = smaller_of(call->rule);
    dev->broadcast(dev, SBP_DATA(2), SBP_DATA(1 - small), SBP_DATA(small), multiplies,
                   binary_folding(call));
}

static void add(const sbp_device *dev, const sbp_call *call)
{
    join(dev, call, false);
}

/* The larger input gets the output's gradient as it is. */
static void add_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->fold(dev, sbp_call_gradient(call, smaller_of(call->rule)), SBP_GRADIENT(2), NULL,
              binary_folding(call));
}

static void mul(const sbp_device *dev, const sbp_call *call)
{
    join(dev, call, true);
}

static void mul_backward(const sbp_device *dev, const sbp_call *call)
{
    int small = smaller_of(call->rule);
    const sbp_folding shape = binary_folding(call);
    if (SBP_GRADIENT(1 - small))
        dev->broadcast(dev, SBP_GRADIENT(1 - small), SBP_GRADIENT(2), SBP_DATA(small), true, shape);
    dev->fold(dev, sbp_call_gradient(call, small), SBP_GRADIENT(2), SBP_DATA(1 - small), shape);
}

static unsigned kept_dims(const sbp_shape *shape, const double *attr)
{
    return ((1U << shape->dims) - 1) & ~sbp_reduced_axes(attr, shape);
}

static bool keeps_a_vector(const sbp_rule *rule, const double *attr)
{
    return are_side_by_side(rule->shape, kept_dims(rule->shape, attr));
}

/* `sum` has no list, and so reduces all, into fp32. */
static sbp_folding reduction_of(const sbp_call *call)
{
    const sbp_shape *local = &call->operand[0].shard.shape;
    sbp_folding shape = folding_of(local, kept_dims(local, call->attr));
    shape.vector_is_fp32 = call->def->fp32_outputs;
    return shape;
}

static void reduce_sum(const sbp_device *dev, const sbp_call *call)
{
    const sbp_folding shape = reduction_of(call);
    dev->fold(dev, (sbp_gradient){.data = SBP_DATA(1), .is_fp32 = shape.vector_is_fp32},
              SBP_DATA(0), NULL, shape);
}

static void reduce_sum_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->broadcast(dev, SBP_GRADIENT(0), NULL, SBP_GRADIENT(1), false, reduction_of(call));
}

/* Over the whole step, so that the micro-batches' means add up. */
static float count_terms(const sbp_call *call)
{
    const sbp_shape *whole = &call->operand[0].whole.shape;
    const sbp_folding all = folding_of(whole, kept_dims(whole, call->attr));
    return (float)(all.outer * all.inner);
}

static void reduce_mean(const sbp_device *dev, const sbp_call *call)
{
    sbp_folding shape = reduction_of(call);
    shape.divisor = count_terms(call);
    dev->fold(dev, (sbp_gradient){.data = SBP_DATA(1)}, SBP_DATA(0), NULL, shape);
}

static void reduce_mean_backward(const sbp_device *dev, const sbp_call *call)
{
    sbp_chain chain = {.elements = sbp_call_elements(call, 0)};
    reduce_sum_backward(dev, call);
    sbp_chain_add(&chain, (sbp_link){.kind = SBP_LINK_SCALE, .factor = 1 / count_terms(call)},
                  SBP_GRADIENT(0), SBP_GRADIENT(0), NULL);
    dev->chain(dev, &chain);
}

const sbp_kernel sbp_broadcast_kernels[] = {
    {SBP_KERNEL(add), .takes = broadcasts_a_vector},
    {SBP_KERNEL(mul), .takes = broadcasts_a_vector},
    {SBP_KERNEL(reduce_sum), .takes = keeps_a_vector},
    {SBP_KERNEL(reduce_mean), .takes = keeps_a_vector},
    {.op = "sum", .forward = reduce_sum, .backward = reduce_sum_backward},
    {0},
};
