#include "runtime/executor/kernels.h"

#include <assert.h>
#include <string.h>

#include "libsbp/base/arena.h"
#include "libsbp/ops/attention.h"

#define VALUE(index) (call->operand[index].data)
#define GRADIENT(index) (call->operand[index].gradient)
#define ELEMENTS(index) sbp_view_elements(&call->operand[index])

/* An operand as rows of its last dimension. The rows are counted even if they are empty. */
static sbp_rows rows_of(const sbp_call *call, int operand)
{
    const sbp_shard *shard = &call->operand[operand].shard;
    int last = shard->shape.dims - 1;
    sbp_rows rows = {
        .rows = 1, .columns = shard->shape.extent[last], .first_column = shard->start[last]};
    for (int d = 0; d < last; d++)
        rows.rows *= shard->shape.extent[d];
    return rows;
}

sbp_gradient sbp_call_gradient(const sbp_call *call, int input)
{
    return (sbp_gradient){.data = GRADIENT(input),
                          .adds = sbp_has(call->added_gradients, input),
                          .is_fp32 = sbp_has(call->fp32_gradients, input)};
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

static void add(sbp_chain *chain, const sbp_call *call)
{
    sbp_chain_add(chain, (sbp_link){.kind = SBP_LINK_ADD}, VALUE(2), VALUE(0), VALUE(1));
}

static void mul(sbp_chain *chain, const sbp_call *call)
{
    sbp_chain_add(chain, (sbp_link){.kind = SBP_LINK_MULTIPLY}, VALUE(2), VALUE(0), VALUE(1));
}

static void mul_backward(sbp_chain *chain, const sbp_call *call)
{
    for (int i = 0; i < 2; i++)
        if (GRADIENT(i))
            sbp_chain_add(chain, (sbp_link){.kind = SBP_LINK_MULTIPLY}, GRADIENT(i), GRADIENT(2),
                          VALUE(1 - i));
}

static sbp_link scaling(const sbp_call *call)
{
    return (sbp_link){.kind = SBP_LINK_SCALE, .factor = (float)call->attr[0]};
}

static void scale(sbp_chain *chain, const sbp_call *call)
{
    sbp_chain_add(chain, scaling(call), VALUE(1), VALUE(0), NULL);
}

static void scale_backward(sbp_chain *chain, const sbp_call *call)
{
    sbp_chain_add(chain, scaling(call), GRADIENT(0), GRADIENT(1), NULL);
}

#define ACTIVATION(name, function)                                                                 \
    static void name(sbp_chain *chain, const sbp_call *call)                                       \
    {                                                                                              \
        const sbp_link link = {.kind = SBP_LINK_ACTIVATE, .activation = (function)};               \
        sbp_chain_add(chain, link, VALUE(1), VALUE(0), NULL);                                      \
    }                                                                                              \
    static void name##_backward(sbp_chain *chain, const sbp_call *call)                            \
    {                                                                                              \
        const sbp_link link = {.kind = SBP_LINK_ACTIVATE_BACKWARD, .activation = (function)};      \
        sbp_chain_add(chain, link, GRADIENT(0), VALUE(0), GRADIENT(1));                            \
    }

ACTIVATION(relu, SBP_RELU)
ACTIVATION(gelu, SBP_GELU)
ACTIVATION(gelu_new, SBP_GELU_TANH)
ACTIVATION(silu, SBP_SILU)

static void drop(sbp_chain *chain, const sbp_call *call, void *out, const void *in)
{
    const sbp_dropout dropout = {call->random_key, call->is_evaluating ? 0 : call->attr[0]};
    chain->shard = &call->operand[0].shard;
    chain->whole = &call->operand[0].whole;
    sbp_chain_add(chain, (sbp_link){.kind = SBP_LINK_DROPOUT, .dropout = dropout}, out, in, NULL);
}

static void dropout(sbp_chain *chain, const sbp_call *call)
{
    drop(chain, call, VALUE(1), VALUE(0));
}

static void dropout_backward(sbp_chain *chain, const sbp_call *call)
{
    drop(chain, call, GRADIENT(0), GRADIENT(1));
}

/* y (m, n) = x (m, k) w (n, k) transposed */
static void linear(const sbp_device *dev, const sbp_call *call)
{
    sbp_rows y = rows_of(call, 2);
    int64_t k = rows_of(call, 0).columns;
    dev->gemm(dev, &(sbp_gemm){.c = {.data = VALUE(2), .stride = y.columns},
                               .a = {.data = VALUE(0), .stride = k},
                               .b = {.data = VALUE(1), .stride = k, .transposed = true},
                               .m = y.rows,
                               .n = y.columns,
                               .k = k,
                               .scale = 1,
                               .dtype = dev->dtype});
}

/* Completes the product with where it goes: an input's gradient, whose rows are its own. */
static void multiply_into(const sbp_device *dev, sbp_gradient out, sbp_gemm product)
{
    product.c = (sbp_gemm_operand){.data = out.data, .stride = product.n};
    product.scale = 1;
    product.adds = out.adds;
    product.dtype = dev->dtype;
    product.c_is_fp32 = out.is_fp32;
    if (out.data)
        dev->gemm(dev, &product);
}

static void linear_backward(const sbp_device *dev, const sbp_call *call)
{
    int64_t m = rows_of(call, 2).rows;
    int64_t n = rows_of(call, 2).columns;
    int64_t k = rows_of(call, 0).columns;
    multiply_into(dev, sbp_call_gradient(call, 0),
                  (sbp_gemm){.a = {GRADIENT(2), n, false},
                             .b = {.data = VALUE(1), .stride = k},
                             .m = m,
                             .n = k,
                             .k = n});
    multiply_into(dev, sbp_call_gradient(call, 1),
                  (sbp_gemm){.a = {GRADIENT(2), n, true},
                             .b = {.data = VALUE(0), .stride = k},
                             .m = n,
                             .n = k,
                             .k = m});
}

static sbp_lookup lookup_of(const sbp_call *call)
{
    const sbp_shard *table = &call->operand[1].shard;
    return (sbp_lookup){.first_row = table->start[0],
                        .rows = table->shape.extent[0],
                        .width = table->shape.extent[1],
                        .count = ELEMENTS(0)};
}

static void embedding(const sbp_device *dev, const sbp_call *call)
{
    dev->lookup(dev, VALUE(2), VALUE(1), VALUE(0), lookup_of(call));
}

static void embedding_backward(const sbp_device *dev, const sbp_call *call)
{
    dev->lookup_backward(dev, sbp_call_gradient(call, 1), GRADIENT(2), VALUE(0), lookup_of(call));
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
    dev->rms_norm_backward(dev, sbp_call_gradient(call, 0), sbp_call_gradient(call, 1), GRADIENT(2),
                           VALUE(0), VALUE(1), rows_of(call, 0), (float)call->attr[0]);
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

// clang-format off
#define BOTH(name) {.op = #name, .forward = (name), .backward = name##_backward}
#define LINKS(name) {.op = #name, .forward_links = (name), .backward_links = name##_backward}
// clang-format on

static const sbp_kernel kernels[] = {
    {.op = "add", .forward_links = add}, /* the gradient passes as it is */
    {.op = "row_max", .forward = row_max},
    {.op = "attention", .forward = sbp_attention_forward, .backward = sbp_attention_backward},
    LINKS(mul),
    LINKS(scale),
    LINKS(relu),
    LINKS(gelu),
    LINKS(gelu_new),
    LINKS(silu),
    LINKS(dropout),
    BOTH(linear),
    BOTH(embedding),
    BOTH(relative_bias),
    BOTH(rms_norm),
    BOTH(softmax_terms),
    BOTH(cross_entropy),
};

void sbp_kernel_run(const sbp_kernel *kernel, bool is_backward, const sbp_device *dev,
                    const sbp_call *call)
{
    if (kernel->forward) {
        (is_backward ? kernel->backward : kernel->forward)(dev, call);
        return;
    }
    sbp_chain chain = {.elements = ELEMENTS(0)};
    (is_backward ? kernel->backward_links : kernel->forward_links)(&chain, call);
    dev->chain(dev, &chain);
}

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
