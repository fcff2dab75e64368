#include "tests/support/proof.h"

#include <math.h>

#include <string.h>

#include "formats/op_text.h"
#include "libsbp/base/random.h"

#define SEGMENTS                                                                                   \
    {                                                                                              \
        0, 3                                                                                       \
    }

static const op_case cases[] = {
    {.op = "add", .shape = {"3,4", "3,4"}},
    {.op = "add", .shape = {"5,3", "3"}},         /* a bias */
    {.op = "add", .shape = {"2,4,2,3", "4,2,3"}}, /* a bias for each head */
    {.op = "add", .shape = {"3,1", "1,4"}},
    {.op = "add", .shape = {"()", "()"}},
    {.op = "mul", .shape = {"3,4", "3,4"}},
    {.op = "mul", .shape = {"1,3,2", "3,1"}},
    {.op = "scale", .shape = {"3,5"}, .attr = {-0.7}},
    {.op = "relu", .shape = {"3,5"}},
    {.op = "gelu", .shape = {"3,5"}},
    {.op = "gelu_new", .shape = {"3,5"}},
    {.op = "silu", .shape = {"3,5"}},
    {.op = "tanh", .shape = {"3,5"}},
    {.op = "rotary theta=100", .shape = {"2,5,3,4"}},
    {.op = "rotary interleaved=1 first=1 depth=4 gain=1.2", .shape = {"1,5,2,6"}},
    {.op = "position_scale period=2", .shape = {"2,5,2,2"}},
    {.op = "relu2", .shape = {"3,2"}},
    {.op = "soft_cap cap=1.5", .shape = {"3,2"}},
    {.op = "log_decay", .shape = {"2,3", "3"}},
    {.op = "split at=2", .shape = {"2,3,5"}},
    {.op = "split_heads depth=2 value_depth=1 queries=2 values=3", .shape = {"1,2,18"}},
    {.op = "split_heads depth=1", .shape = {"2,1,18"}},
    {.op = "extend_heads", .shape = {"2,2,3,2", "2,2,1"}},
    {.op = "glu", .shape = {"3,12"}},
    {.op = "glu function=clamped limit=1", .shape = {"2,3,4", "2,3"}},
    {.op = "route top_k=2", .shape = {"3,5"}},
    {.op = "route top_k=2 groups=3 top_groups=1", .shape = {"3,6"}},
    {.op = "route top_k=2 scoring=sigmoid normalize=1", .shape = {"3,4"}},
    {.op = "route top_k=2 normalize=1", .shape = {"2,3,4"}},
    {.op = "route top_k=2 scoring=sigmoid scale=2.5 groups=3 top_groups=2", .shape = {"3,6", "6"}},
    {.op = "spread experts=5", .shape = {"3,2,2", "3,2,2"}},
    /* Two tokens choose one of five experts each, so three get none. */
    {.op = "dispatch", .shape = {"2,1,3", "2,1,5"}, .routed = 2},
    {.op = "expert_linear", .shape = {"2,1,5,2", "5,2,2"}, .routed = 1},
    {.op = "expert_linear transposed=1", .shape = {"3,2,3,3", "3,3,2"}, .routed = 1},
    {.op = "add", .shape = {"3,2,3,2", "3,2"}, .routed = 1 | 4},
    {.op = "glu function=gelu_new", .shape = {"3,2,3,4", "3,2,3"}, .routed = 3},
    {.op = "combine", .shape = {"2,1,5,2", "2,1,5"}, .routed = 3},
    {.op = "dispatch", .shape = {"2,3,2", "2,3,3"}},
    {.op = "expert_linear transposed=1", .shape = {"3,2,3", "2,3,2"}},
    {.op = "combine", .shape = {"3,3,2", "3,3"}},
    {.op = "routing_load top_k=2", .shape = {"2,3,4", "2,3"}, .range = {[1] = SEGMENTS}},
    {.op = "balance_loss top_k=2", .shape = {"2,4"}, .range = {{0.5, 3}}},
    {.op = "causal_conv", .shape = {"2,4,3", "3,1,3", "2,4"}, .range = {[2] = SEGMENTS}},
    {.op = "gated_delta",
     .shape = {"2,3,2,2", "2,3,2,2", "2,3,4,1", "2,3,4", "2,3,4", "2,3"},
     .range = {[3] = {-2, -0.1}, [5] = {1, 2.3}}},
    {.op = "rms_norm offset=1", .shape = {"3,4", "4"}},
    {.op = "rms_norm", .shape = {"3,4"}},
    {.op = "layer_norm offset=1", .shape = {"3,4", "4", "4"}},
    {.op = "layer_norm", .shape = {"3,4", "4"}},
    {.op = "scores cap=1.5 alibi=1", .shape = {"1,3,3,2", "1,3,3,2"}},
    {.op = "masked_softmax causal=1 chunk=2",
     .shape = {"1,3,4,4", "1,4", "1,4", "3"},
     .range = {[1] = {1, 2}, {1, 2}}},
    {.op = "attention causal=1 chunk=2 cap=1.5 alibi=1",
     .shape = {"1,4,3,2", "1,4,3,2", "1,4,3,1", "1,4", "1,4"},
     .range = {[3] = {1, 2}, {1, 2}}},
    {.op = "attention causal=1",
     .shape = {"2,3,4,1", "2,3,2,1", "2,3,2,2", "2,3", "2,3", "4"},
     .range = {[3] = SEGMENTS, SEGMENTS}}, /* sinks */
    {.op = "attention causal=1 window=3 cap=1.5 alibi=1",
     .shape = {"1,5,6,2", "1,5,2,2", "1,5,2,1", "1,5", "1,5"},
     .range = {[3] = {1, 2}, {1, 2}}},
    {.op = "mul", .shape = {"2,3,4", "2,3,1"}},
    {.op = "mul", .shape = {"4", "2,3,4"}},
    {.op = "matmul transpose_a=1 transpose_b=1", .shape = {"2,3,2", "2,4,3"}},
    {.op = "reduce_sum axes=0", .shape = {"3,2,3"}},
    {.op = "first_token", .shape = {"3,3,2"}},
    {.op = "unpack", .shape = {"2,3,3,2"}},
    {.op = "layer_norm", .shape = {"2,3,5", "5", "5"}, .attr = {1e-3}},
    {.op = "dropout", .shape = {"3,4,5"}, .attr = {0.4}},
    {.op = "stored_dropout", .shape = {"3,4,2"}, .attr = {0.4}},
    {.op = "scores", .shape = {"2,3,2,2", "2,2,2,2"}, .attr = {0.5}},
    {.op = "scores", .shape = {"1,2,6,1", "1,2,2,1", "6,3"}, .attr = {1}},
    {.op = "masked_softmax",
     .shape = {"2,2,3,3", "2,3", "2,3"},
     .attr = {1},
     .range = {[1] = SEGMENTS, SEGMENTS}},
    {.op = "masked_softmax causal=1 window=2",
     .shape = {"1,2,4,4", "1,4", "1,4"},
     .range = {[1] = {1, 2}, {1, 2}}},
    {.op = "attend", .shape = {"2,2,3,2", "2,2,2,2"}},
    {.op = "attend", .shape = {"1,6,2,2", "1,2,2,1"}},
    {.op = "reshape", .shape = {"2,12"}, .to = "2,6,2"},
    {.op = "reshape", .shape = {"6"}, .to = "2,3"},
    {.op = "reshape", .shape = {"4,4,4"}, .to = "8,8"},
    {.op = "reshape", .shape = {"6,1,4"}, .to = "4,6,1"},
    {.op = "matmul", .shape = {"3,4", "4,5"}},
    {.op = "matmul", .shape = {"2,3,2", "2,3"}},
    {.op = "matmul", .shape = {"2,1,2,3", "2,3,1"}},
    {.op = "linear", .shape = {"2,3,4", "3,4"}},
    {.op = "linear", .shape = {"1,1", "1,1"}},
    {.op = "embedding", .shape = {"2,3", "5,3"}, .range = {{0, 5}}},
    {.op = "sum", .shape = {"3,4"}},
    {.op = "sum", .shape = {"1,4"}},
    {.op = "softmax", .shape = {"3,2,4"}},
    {.op = "rms_norm", .shape = {"2,3,5", "5"}, .attr = {1e-3}},
    {.op = "row_max", .shape = {"2,3,5"}},
    {.op = "row_max",
     .shape = {"2,3"},
     .range = {{-202, -198}}}, /* an empty shard must not give 0 */
    {.op = "softmax_terms", .shape = {"2,3,3", "2,3", "2,3"}, .range = {[2] = {-1, 3}}},
    {.op = "cross_entropy",
     .shape = {"3,2", "3,2", "3,2", "3,2", "()"},
     .attr = {0.1},
     .range = {[1] = {0.5, 3}, [3] = {-1, 3}, [4] = {3, 9}}},
    {.op = "relative_bias", .shape = {"8,3"}, .to = "3,11", .attr = {1, 4}},
    {.op = "relative_bias", .shape = {"4,2"}, .to = "2,9", .attr = {0, 4}},
    {.op = "attention",
     .shape = {"2,3,2,2", "2,4,2,2", "2,4,2,2", "2,3", "2,4"},
     .attr = {0, 0, 0.5},
     .range = {[3] = SEGMENTS, SEGMENTS}},
    {.op = "attention",
     .shape = {"2,4,3,1", "2,4,3,1", "2,4,3,1", "2,4", "2,4", "3,7"},
     .attr = {1, 0.3, 1},
     .range = {[3] = {1, 2}, {0.8, 2}}},
    {.op = "attention",
     .shape = {"1,2,6,1", "1,2,2,1", "1,2,2,1", "1,2", "1,2", "6,3"},
     .attr = {1, 0.3, 1},
     .range = {[3] = {1, 2}, {1, 2}}}, /* grouped queries */
    {.op = "attention causal=1 window=2",
     .shape = {"1,4,2,1", "1,4,1,1", "1,4,1,1", "1,4", "1,4"},
     .range = {[3] = {1, 2}, {1, 2}}},
    {.op = "attention window=2",
     .shape = {"1,4,2,1", "1,4,1,1", "1,4,1,1", "1,4", "1,4"},
     .range = {[3] = {1, 2}, {1, 2}}},
    {.op = "attention",
     .shape = {"1,1,8,1", "1,2,4,1", "1,2,4,1", "1,1", "1,2"},
     .attr = {0, 0, 1},
     .range = {[3] = {1, 2}, {1, 2}}},
    {.op = "attention",
     .shape = {"2,1,3,2", "2,2,1,2", "2,2,1,2", "2,1", "2,2"},
     .attr = {0, 0, 1},
     .range = {[3] = {1, 2}, {1, 2}}},
    {.op = "attention",
     .shape = {"1,70,1,2", "1,9,1,2", "1,9,1,2", "1,70", "1,9", "1,78"},
     .attr = {1, 0.2, 1},
     .range = {[3] = SEGMENTS, SEGMENTS},
     .large = true}, /* more than one tile */
    {.op = "cast", .shape = {"3,2"}},
    {.op = "shift by=3", .shape = {"3,2"}},
    {.op = "abs", .shape = {"3,2"}},
    {.op = "exp", .shape = {"3,2"}},
    {.op = "sin", .shape = {"3,2"}},
    {.op = "cos", .shape = {"3,2"}},
    {.op = "erf", .shape = {"3,2"}},
    {.op = "sigmoid", .shape = {"3,2"}},
    {.op = "softplus", .shape = {"3,2"}},
    {.op = "leaky_relu slope=0.1", .shape = {"3,2"}},
    {.op = "elu alpha=0.5", .shape = {"3,2"}},
    {.op = "clip min=-1 max=0.5", .shape = {"3,2"}},
    {.op = "hard_sigmoid slope=0.5", .shape = {"3,2"}},
    {.op = "floor", .shape = {"3,2"}},
    {.op = "ceil", .shape = {"3,2"}},
    {.op = "round", .shape = {"3,2"}},
    {.op = "sign", .shape = {"3,2"}},
    {.op = "power exponent=-0.5", .shape = {"3,2"}, .range = {{0.5, 2}}},
    {.op = "sqrt", .shape = {"3,2"}, .range = {{0.5, 2}}},
    {.op = "log", .shape = {"3,2"}, .range = {{0.5, 2}}},
    {.op = "sub", .shape = {"3,2", "2"}},
    {.op = "maximum", .shape = {"3,2", "2"}},
    {.op = "minimum", .shape = {"3,2", "2"}},
    {.op = "squared_difference", .shape = {"3,2", "2"}},
    {.op = "equal", .shape = {"3,2", "2"}},
    {.op = "not_equal", .shape = {"3,2", "2"}},
    {.op = "less", .shape = {"3,2", "2"}},
    {.op = "less_equal", .shape = {"3,2", "2"}},
    {.op = "and", .shape = {"3,2", "2"}},
    {.op = "or", .shape = {"3,2", "2"}},
    {.op = "relu_gradient", .shape = {"3,2", "2"}},
    {.op = "tanh_gradient", .shape = {"3,2", "2"}},
    {.op = "sigmoid_gradient", .shape = {"3,2", "2"}},
    {.op = "rsqrt_gradient", .shape = {"3,2", "2"}},
    {.op = "div", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {.op = "pow", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {.op = "floor_div", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {.op = "mod", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {.op = "select", .shape = {"3,1", "3,2", "2"}, .range = {{0, 2}}},
    {.op = "assign", .shape = {"3,2", "3,2"}},
    {.op = "bias_add axis=1", .shape = {"2,3,2", "3"}},
    {.op = "batch_norm axis=1", .shape = {"2,3,2", "3", "3", "3", "3"}, .range = {[4] = {0.5, 2}}},
    {.op = "matmul transpose_a=1", .shape = {"2,3,2", "3,4"}},
    {.op = "matmul transpose_a=1 transpose_b=1", .shape = {"3,2", "2,4,3"}},
    {.op = "bij,bjk,k->ib", .shape = {"2,3,2", "2,2,3", "3"}},
    {.op = "transpose perm=2,0,1", .shape = {"2,3,4"}},
    {.op = "expand", .shape = {"3,1"}, .to = "2,3,3"},
    {.op = "slice starts=0,4,1 steps=1,-2,1", .shape = {"3,5,3"}, .to = "3,2,2"},
    {.op = "slice starts=0,2 steps=1,-1", .shape = {"3,3"}, .to = "3,3"}, /* a reversal */
    {.op = "unslice starts=0,1 steps=1,2", .shape = {"3,2"}, .to = "3,5"},
    {.op = "pad before=0,1 after=0,2", .shape = {"3,3"}},
    {.op = "pad before=0,1 after=0,-1 value=5", .shape = {"3,3"}}, /* a shift, and not linear */
    {.op = "pad before=2,0 mode=reflect", .shape = {"3,3"}},
    {.op = "concat axis=1", .shape = {"3,2", "3,1", "3,2"}},
    {.op = "band lowest=-1 highest=0", .shape = {"2,3,4"}},
    {.op = "gather axis=1", .shape = {"2,4,2", "3"}, .range = {[1] = {-4, 4}}},
    {.op = "gather axis=1 batch_dims=1", .shape = {"3,4", "3,2"}, .range = {[1] = {0, 4}}},
    {.op = "gather_nd", .shape = {"3,3,2", "3,2"}, .range = {[1] = {0, 3}}},
    {.op = "gather_nd batch_dims=1", .shape = {"3,3,2", "3,2,1"}, .range = {[1] = {0, 3}}},
    {.op = "gather_elements axis=1", .shape = {"3,3,3", "3,3,2"}, .range = {[1] = {0, 3}}},
    {.op = "scatter_nd", .shape = {"4,3", "3,1", "3,3"}, .range = {[1] = {0, 4}}},
    {.op = "scatter_nd adds=1", .shape = {"3,3", "4,2", "4"}, .range = {[1] = {0, 3}}},
    {.op = "scatter_elements axis=1", .shape = {"3,3", "3,2", "3,2"}, .range = {[1] = {0, 3}}},
    {.op = "segment_sum segments=3", .shape = {"2,3,2", "2,3"}, .range = {[1] = {-1, 3}}},
    {.op = "one_hot depth=5 on=2 off=-1", .shape = {"3,2"}, .range = {{-1, 5}}},
    {.op = "reduce_sum axes=0,2", .shape = {"3,2,3"}},
    {.op = "reduce_mean axes=0 keep=1", .shape = {"3,4"}}, /* uneven shards weigh alike */
    {.op = "reduce_mean axes=0,1", .shape = {"1,4"}},
    {.op = "reduce_prod axes=1", .shape = {"3,3"}},
    {.op = "reduce_max axes=-1", .shape = {"3,3"}},
    {.op = "reduce_min axes=0 keep=1", .shape = {"3,3"}},
    {.op = "arg_max axis=0", .shape = {"4,3"}},
    {.op = "softmax axis=-1", .shape = {"3,4"}},
    {.op = "log_softmax axis=1", .shape = {"2,3,2"}},
    {.op = "cumsum axis=0 reverse=1", .shape = {"3,3"}},
    {.op = "top_k k=2", .shape = {"3,4"}},
    {.op = "normalize axes=0,2", .shape = {"2,3,2"}},
    {.op = "conv strides=2 pads=1,1", .shape = {"2,3,4", "3,3,2"}},
    {.op = "conv groups=2", .shape = {"1,4,2", "4,2,2"}},
    {.op = "conv groups=3 channels_last=1 dilations=2,1", .shape = {"2,3,1,3", "2,1,1,3"}},
    {.op = "conv_transpose strides=2", .shape = {"2,3,2", "3,2,2"}},
    {.op = "conv_transpose groups=2 channels_last=1", .shape = {"1,1,4", "2,2,4"}},
    {.op = "conv_filter_gradient pads=1,0", .shape = {"3,2,2", "3,3,2"}, .to = "3,2,2"},
    {.op = "conv_filter_gradient groups=2", .shape = {"2,4,2", "2,4,1"}, .to = "4,2,2"},
    {.op = "max_pool kernel=2 strides=2 ceil=1", .shape = {"2,3,3"}},
    {.op = "average_pool kernel=2,2 pads=1,0,0,1 channels_last=1", .shape = {"2,2,2,2"}},
    {.op = "max_pool_gradient kernel=2", .shape = {"2,3,3", "2,3,2"}},
    {.op = "average_pool_gradient kernel=2", .shape = {"2,3,2"}, .to = "2,3,3"},
    {.op = "resize mode=cubic", .shape = {"3,3"}, .to = "3,5"},
    {.op = "dot_attention causal=1 past=1", .shape = {"2,2,3,1", "2,2,4,1", "2,2,4,1", "2,1,1,4"}},
    {.op = "dot_attention heads_last=1 window=1",
     .shape = {"1,2,4,1", "1,2,2,1", "1,2,2,2", "4,2,2"}},
};

const op_case *op_case_at(int index)
{
    return index < SBP_COUNT(cases) ? &cases[index] : NULL;
}

static bool has_gradient(const proof *p, int operand)
{
    const sbp_op_def *def = p->def;
    if (operand >= p->rule.inputs)
        return !sbp_has(def->constant_outputs, operand - p->rule.inputs);
    return !sbp_has(def->index_inputs | def->constant_inputs, operand) &&
           !sbp_has(def->constant_outputs, 0);
}

/* The outputs, weighted by their gradients. */
static double weighted_output(const proof *p, const sbp_call *call)
{
    double sum = 0;
    p->def->reference(call);
    for (int o = call->inputs; o < p->rule.operands; o++) {
        const sbp_view *out = &call->operand[o];
        for (int64_t i = 0; out->gradient && i < sbp_view_elements(out); i++)
            sum += ((double *)out->data)[i] * ((double *)out->gradient)[i];
    }
    return sum;
}

static void run_both_ways(const proof *p, const sbp_call *call)
{
    const double step = 1e-5;
    for (int i = 0; i < call->inputs; i++) {
        double *x = call->operand[i].data;
        double *gradient = call->operand[i].gradient;
        for (int64_t j = 0; gradient && j < sbp_view_elements(&call->operand[i]); j++) {
            double value = x[j];
            x[j] = value + step;
            double above = weighted_output(p, call);
            x[j] = value - step;
            gradient[j] = (above - weighted_output(p, call)) / (2 * step);
            x[j] = value;
        }
    }
    p->def->reference(call);
}

static sbp_call empty_call(const proof *p, const sbp_signature *signature, int rank,
                           sbp_arena *arena)
{
    sbp_call call = {
        .inputs = p->rule.inputs, .attr = p->attrs.slot, .rule = &p->rule, .random_key = 7};
    for (int o = 0; o < p->rule.operands; o++) {
        sbp_view *view = &call.operand[o];
        view->whole.shape = p->rule.shape[o];
        view->shard = signature
                          ? sbp_shard_of(&p->rule.shape[o], &p->mesh, &signature->layout[o], rank)
                          : view->whole;
        view->data = SBP_NEW(arena, double, sbp_view_elements(view));
        view->gradient =
            has_gradient(p, o) ? SBP_NEW(arena, double, sbp_view_elements(view)) : NULL;
    }
    return call;
}

/* Of an element of (samples, positions, experts, ...): token n chooses expert 2n + 1, counting
 * round. */
static bool is_routed(const sbp_shape *shape, int64_t index)
{
    int64_t row = shape->dims > 3 ? index / shape->extent[3] : index;
    return row % shape->extent[2] == (2 * (row / shape->extent[2]) + 1) % shape->extent[2];
}

static void run_whole(proof *p)
{
    p->whole = empty_call(p, NULL, 0, p->arena);
    for (int o = 0; o < p->rule.operands; o++) {
        bool input = o < p->rule.inputs;
        bool ranged = input && p->spec->range[o].high != 0;
        double low = ranged ? p->spec->range[o].low : -2;
        double high = ranged ? p->spec->range[o].high : 2;
        double *values = input ? p->whole.operand[o].data : p->whole.operand[o].gradient;
        for (int64_t i = 0; values && i < sbp_shape_elements(&p->rule.shape[o]); i++) {
            double value =
                low + (high - low) * sbp_random_uniform(sbp_random_key(1, (uint64_t)o, p->spec->op),
                                                        (uint64_t)i);
            if (sbp_has(p->spec->routed, o) && !is_routed(&p->rule.shape[o], i))
                value = 0;
            values[i] = input && sbp_has(p->def->index_inputs, o) ? floor(value) : value;
        }
    }
    run_both_ways(p, &p->whole);
}

sbp_call run_on_shard(const proof *p, const sbp_signature *signature, int rank, sbp_arena *arena)
{
    sbp_call call = empty_call(p, signature, rank, arena);
    for (int o = 0; o < p->rule.operands; o++) {
        bool input = o < p->rule.inputs;
        const sbp_view *view = &call.operand[o];
        sbp_layout layout =
            input ? signature->layout[o] : sbp_layout_dual(&signature->layout[o], &p->mesh);
        const double *whole = input ? p->whole.operand[o].data : p->whole.operand[o].gradient;
        double *local = input ? view->data : view->gradient;
        for (int64_t i = 0; local && i < sbp_view_elements(view); i++) {
            int64_t index = whole_index(&view->shard, &view->whole.shape, i);
            local[i] = share_of(whole[index], index, &p->mesh, &layout, rank);
        }
    }
    run_both_ways(p, &call);
    return call;
}

void assert_close(const proof *p, const sbp_signature *signature, const char *what, int operand,
                  double got, double expected, double tolerance)
{
    if (got == expected || fabs(got - expected) <= tolerance * (1 + fabs(expected)))
        return;
    sbp_text layouts = {0};
    for (int o = 0; o < p->rule.operands; o++)
        sbp_text_add(&layouts, " %s", sbp_layout_text(&signature->layout[o]).text);
    fail_msg("%s %s on mesh %s with%s: the %s of operand %d is %.9g, not %.9g", p->spec->op,
             p->spec->shape[0], sbp_mesh_text(&p->mesh).text, layouts.text, what, operand, got,
             expected);
}

typedef struct {
    const proof *p;
    signature_check *check;
    int count;
} visit;

static void visit_signature(void *context, const sbp_signature *signature, const char *rejection)
{
    visit *v = context;
    assert_null(rejection);
    v->check(v->p, signature);
    v->count++;
}

void for_each_signature(const op_case *spec, signature_check *check)
{
    static const char *const meshes[] = {"2", "3", "4", "2x2", "3x2", "2x1x3", "2x2x2"};
    proof p = {.spec = spec, .arena = sbp_arena_child(test_arena())};
    sbp_shape shapes[SBP_MAX_INPUTS];
    sbp_shape to = shape_of(spec->to ? spec->to : "()");
    int inputs = 0;
    for (; inputs < SBP_MAX_INPUTS && spec->shape[inputs]; inputs++)
        shapes[inputs] = shape_of(spec->shape[inputs]);
    if (strstr(spec->op, "->"))
        assert_ok(sbp_op_einsum(&p.def, p.arena, spec->op, &test_error));
    else
        assert_ok(sbp_op_parse(&p.def, &p.attrs, p.arena, NULL, spec->op, &test_error));
    if (!strchr(spec->op, '='))
        memcpy(p.attrs.slot, spec->attr, sizeof spec->attr);
    assert_ok(sbp_op_bind(&p.rule, p.def, shapes, inputs, spec->to ? &to : NULL, p.attrs.slot,
                          &test_error));
    run_whole(&p);
    for (int m = 0; m < (spec->large ? 1 : SBP_COUNT(meshes)); m++) {
        visit v = {.p = &p, .check = check, .count = 0};
        p.mesh = mesh_of(meshes[m]);
        sbp_signatures_visit(&p.rule, &p.mesh, false, visit_signature, &v);
        assert_true(v.count > 1 || strncmp(spec->op, "balance_loss", strlen("balance_loss")) == 0);
    }
    sbp_arena_free(p.arena);
}
