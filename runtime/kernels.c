#include "runtime/kernels.h"

#include <string.h>

#include "libsbp/arena.h"
#include "libsbp/ops/attention.h"

#define VALUE(index) (call->operand[index].data)
#define GRADIENT(index) (call->operand[index].gradient)
#define ELEMENTS(index) sbp_view_elements(&call->operand[index])

/* The part that an elementwise kernel is to do. */
#define PART(data) ((char *)(data) + call->first * sbp_dtype_bytes(dev->dtype))
#define LENGTH (call->count ? call->count : ELEMENTS(0))

/* An operand as rows of its last dimension. The rows are counted even if they are empty. */
static sbp_rows rows_of(const sbp_call *call, int operand)
{
    const sbp_shard *shard = &call->operand[operand].shard;
    int last = shard->shape.dims - 1;
    sbp_rows rows = {1, shard->shape.extent[last], shard->start[last]};
    for (int d = 0; d < last; d++)
        rows.rows *= shard->shape.extent[d];
    return rows;
}

static void add(const sbp_device *dev, const sbp_call *call)
{
    dev->add(dev, PART(VALUE(2)), PART(VALUE(0)), PART(VALUE(1)), LENGTH);
}

static void mul(const sbp_device *dev, const sbp_call *call)
{
    dev->multiply(dev, PART(VALUE(2)), PART(VALUE(0)), PART(VALUE(1)), LENGTH);
}

static void mul_backward(const sbp_device *dev, const sbp_call *call)
{
    for (int i = 0; i < 2; i++)
        if (GRADIENT(i))
            dev->multiply(dev, PART(GRADIENT(i)), PART(GRADIENT(2)), PART(VALUE(1 - i)), LENGTH);
}

static void scale(const sbp_device *dev, const sbp_call *call)
{
    dev->scale(dev, PART(VALUE(1)), PART(VALUE(0)), (float)call->attr[0], LENGTH);
}

static void scale_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->scale(dev, PART(GRADIENT(0)), PART(GRADIENT(1)), (float)call->attr[0], LENGTH);
}

#define ACTIVATION(name, function)                                                                 \
    static void name(const sbp_device *dev, const sbp_call *call)                                  \
    {                                                                                              \
        dev->activate(dev, PART(VALUE(1)), PART(VALUE(0)), NULL, function, LENGTH);                \
    }                                                                                              \
    static void name##_backward(const sbp_device *dev, const sbp_call *call)                       \
    {                                                                                              \
        dev->activate(dev, PART(GRADIENT(0)), PART(VALUE(0)), PART(GRADIENT(1)), function,         \
                      LENGTH);                                                                     \
    }

ACTIVATION(relu, SBP_RELU)
ACTIVATION(gelu, SBP_GELU)
ACTIVATION(gelu_new, SBP_GELU_TANH)
ACTIVATION(silu, SBP_SILU)

static void drop(const sbp_device *dev, const sbp_call *call, void *out, const void *in)
{
    const sbp_view *x = &call->operand[0];
    dev->dropout(dev, PART(out), PART(in), &x->shard, &x->whole,
                 (sbp_dropout){call->random_key, call->is_evaluating ? 0 : call->attr[0]},
                 call->first, LENGTH);
}

static void dropout(const sbp_device *dev, const sbp_call *call)
{
    drop(dev, call, VALUE(1), VALUE(0));
}

static void dropout_backward(const sbp_device *dev, const sbp_call *call)
{
    drop(dev, call, GRADIENT(0), GRADIENT(1));
}

/* y (m, n) = x (m, k) w (n, k) transposed */
static void linear(const sbp_device *dev, const sbp_call *call)
{
    sbp_rows y = rows_of(call, 2);
    int64_t k = rows_of(call, 0).columns;
    dev->gemm(dev, &(sbp_gemm){{VALUE(2), y.columns, false},
                               {VALUE(0), k, false},
                               {VALUE(1), k, true},
                               y.rows,
                               y.columns,
                               k,
                               .scale = 1,
                               .dtype = dev->dtype});
}

static void linear_backward(const sbp_device *dev, const sbp_call *call)
{
    int64_t m = rows_of(call, 2).rows;
    int64_t n = rows_of(call, 2).columns;
    int64_t k = rows_of(call, 0).columns;
    if (GRADIENT(0))
        dev->gemm(dev, &(sbp_gemm){{GRADIENT(0), k, false},
                                   {GRADIENT(2), n, false},
                                   {VALUE(1), k, false},
                                   m,
                                   k,
                                   n,
                                   .scale = 1,
                                   .dtype = dev->dtype});
    if (GRADIENT(1))
        dev->gemm(dev, &(sbp_gemm){{GRADIENT(1), k, false},
                                   {GRADIENT(2), n, true},
                                   {VALUE(0), k, false},
                                   n,
                                   k,
                                   m,
                                   .scale = 1,
                                   .dtype = dev->dtype});
}

static sbp_lookup lookup_of(const sbp_call *call)
{
    const sbp_shard *table = &call->operand[1].shard;
    return (sbp_lookup){table->start[0], table->shape.extent[0], table->shape.extent[1],
                        ELEMENTS(0)};
}

static void embedding(const sbp_device *dev, const sbp_call *call)
{
    dev->lookup(dev, VALUE(2), VALUE(1), VALUE(0), lookup_of(call));
}

static void embedding_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->lookup_backward(dev, GRADIENT(1), GRADIENT(2), VALUE(0), lookup_of(call));
}

static sbp_position_bias bias_range(const sbp_call *call)
{
    const sbp_view *table = &call->operand[0];
    const sbp_view *bias = &call->operand[1];
    return (sbp_position_bias){.heads = table->shard.shape.extent[1],
                               .first_bucket = table->shard.start[0],
                               .buckets = table->shard.shape.extent[0],
                               .first_offset =
                                   bias->shard.start[1] - bias->whole.shape.extent[1] / 2,
                               .offsets = bias->shard.shape.extent[1],
                               .all_buckets = table->whole.shape.extent[0],
                               .max_distance = (int64_t)call->attr[SBP_BIAS_MAX_DISTANCE],
                               .bidirectional = call->attr[SBP_BIAS_BIDIRECTIONAL] != 0};
}

static void relative_bias(const sbp_device *dev, const sbp_call *call)
{
    sbp_position_bias range = bias_range(call);
    dev->position_bias(dev, VALUE(1), VALUE(0), &range);
}

static void relative_bias_backward(const sbp_device *dev, const sbp_call *call)
{
    sbp_position_bias range = bias_range(call);
    dev->position_bias_backward(dev, GRADIENT(0), GRADIENT(1), &range);
}

static void rms_norm(const sbp_device *dev, const sbp_call *call)
{
    dev->rms_norm(dev, VALUE(2), VALUE(0), VALUE(1), rows_of(call, 0), (float)call->attr[0]);
}

static void rms_norm_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->rms_norm_backward(dev, GRADIENT(0), GRADIENT(1), GRADIENT(2), VALUE(0), VALUE(1),
                           rows_of(call, 0), (float)call->attr[0]);
}

static void row_max(const sbp_device *dev, const sbp_call *call)
{
    dev->row_max(dev, VALUE(1), VALUE(0), rows_of(call, 0));
}

static void softmax_terms(const sbp_device *dev, const sbp_call *call)
{
    dev->sum_exp(dev, VALUE(3), VALUE(0), VALUE(1), rows_of(call, 0));
    dev->pick(dev, VALUE(4), VALUE(0), VALUE(2), rows_of(call, 0));
}

static void softmax_terms_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->logits_backward(dev, GRADIENT(0), GRADIENT(3), GRADIENT(4), VALUE(0), VALUE(1), VALUE(2),
                         rows_of(call, 0));
}

static void cross_entropy(const sbp_device *dev, const sbp_call *call)
{
    dev->cross_entropy(dev, VALUE(5), VALUE(0), VALUE(1), VALUE(2), VALUE(3), VALUE(4),
                       ELEMENTS(0));
}

static void cross_entropy_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->cross_entropy_backward(dev, GRADIENT(1), GRADIENT(2), GRADIENT(5), VALUE(1), VALUE(3),
                                VALUE(4), ELEMENTS(0));
}

#define BOTH(name)                                                                                 \
    {                                                                                              \
#name, name, name##_backward                                                               \
    }

static const sbp_kernel kernels[] = {
    {"add", add, NULL}, /* the gradient passes as it is */
    {"row_max", row_max, NULL},
    {"attention", sbp_attention_forward, sbp_attention_backward},
    BOTH(mul),
    BOTH(scale),
    BOTH(relu),
    BOTH(gelu),
    BOTH(gelu_new),
    BOTH(silu),
    BOTH(dropout),
    BOTH(linear),
    BOTH(embedding),
    BOTH(relative_bias),
    BOTH(rms_norm),
    BOTH(softmax_terms),
    BOTH(cross_entropy),
};

sbp_dtype sbp_kernel_type(const sbp_op_def *def, const sbp_dtype *types)
{
    return types[__builtin_ctz(~def->index_inputs)];
}

const sbp_kernel *sbp_kernel_find(const sbp_op_def *def, const sbp_rule *rule)
{
    if (def->rule.broadcasts && !sbp_shape_equal(&rule->shape[0], &rule->shape[1]))
        return NULL;
    if (def->unit == SBP_UNIT_ATTENTION &&
        rule->shape[SBP_ATTENTION_K].extent[2] != rule->shape[SBP_ATTENTION_Q].extent[2])
        return NULL;
    for (int k = 0; k < SBP_COUNT(kernels); k++)
        if (strcmp(kernels[k].op, def->name) == 0)
            return &kernels[k];
    return NULL;
}
