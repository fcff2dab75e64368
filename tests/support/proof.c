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
    {"add", .shape = {"3,4", "3,4"}},
    {"add", .shape = {"5,3", "3"}},         /* a bias */
    {"add", .shape = {"2,4,2,3", "4,2,3"}}, /* a bias for each head */
    {"add", .shape = {"3,1", "1,4"}},
    {"add", .shape = {"()", "()"}},
    {"mul", .shape = {"3,4", "3,4"}},
    {"mul", .shape = {"1,3,2", "3,1"}},
    {"scale", .shape = {"3,5"}, .attr = {-0.7}},
    {"relu", .shape = {"3,5"}},
    {"gelu", .shape = {"3,5"}},
    {"gelu_new", .shape = {"3,5"}},
    {"silu", .shape = {"3,5"}},
    {"tanh", .shape = {"3,5"}},
    {"rotary", .shape = {"2,5,3,4"}, .attr = {100}},
    {"first_token", .shape = {"3,3,2"}},
    {"unpack", .shape = {"2,3,3,2"}},
    {"layer_norm", .shape = {"2,3,5", "5", "5"}, .attr = {1e-3}},
    {"dropout", .shape = {"3,4,5"}, .attr = {0.4}},
    {"stored_dropout", .shape = {"3,4,2"}, .attr = {0.4}},
    {"scores", .shape = {"2,3,2,2", "2,2,2,2"}, .attr = {0.5}},
    {"scores", .shape = {"1,2,6,1", "1,2,2,1", "6,3"}, .attr = {1}},
    {"masked_softmax", .shape = {"2,2,3,3", "2,3", "2,3"}, .attr = {1},
     .range = {[1] = SEGMENTS, SEGMENTS}},
    {"masked_softmax causal=1 window=2", .shape = {"1,2,4,4", "1,4", "1,4"},
     .range = {[1] = {1, 2}, {1, 2}}},
    {"attend", .shape = {"2,2,3,2", "2,2,2,2"}},
    {"attend", .shape = {"1,6,2,2", "1,2,2,1"}},
    {"reshape", .shape = {"2,12"}, .to = "2,6,2"},
    {"reshape", .shape = {"6"}, .to = "2,3"},
    {"reshape", .shape = {"4,4,4"}, .to = "8,8"},
    {"reshape", .shape = {"6,1,4"}, .to = "4,6,1"},
    {"matmul", .shape = {"3,4", "4,5"}},
    {"matmul", .shape = {"2,3,2", "2,3"}},
    {"matmul", .shape = {"2,1,2,3", "2,3,1"}},
    {"linear", .shape = {"2,3,4", "3,4"}},
    {"linear", .shape = {"1,1", "1,1"}},
    {"embedding", .shape = {"2,3", "5,3"}, .range = {{0, 5}}},
    {"sum", .shape = {"3,4"}},
    {"sum", .shape = {"1,4"}},
    {"softmax", .shape = {"3,2,4"}},
    {"rms_norm", .shape = {"2,3,5", "5"}, .attr = {1e-3}},
    {"row_max", .shape = {"2,3,5"}},
    {"row_max", .shape = {"2,3"}, .range = {{-202, -198}}}, /* an empty shard must not give 0 */
    {"softmax_terms", .shape = {"2,3,3", "2,3", "2,3"}, .range = {[2] = {-1, 3}}},
    {"cross_entropy", .shape = {"3,2", "3,2", "3,2", "3,2", "()"},
     .range = {[1] = {0.5, 3}, [3] = {-1, 3}, [4] = {3, 9}}},
    {"relative_bias", .shape = {"8,3"}, .to = "3,11", .attr = {1, 4}},
    {"relative_bias", .shape = {"4,2"}, .to = "2,9", .attr = {0, 4}},
    {"attention", .shape = {"2,3,2,2", "2,4,2,2", "2,4,2,2", "2,3", "2,4"}, .attr = {0, 0, 0.5},
     .range = {[3] = SEGMENTS, SEGMENTS}},
    {"attention", .shape = {"2,4,3,1", "2,4,3,1", "2,4,3,1", "2,4", "2,4", "3,7"},
     .attr = {1, 0.3, 1}, .range = {[3] = {1, 2}, {0.8, 2}}},
    {"attention", .shape = {"1,2,6,1", "1,2,2,1", "1,2,2,1", "1,2", "1,2", "6,3"},
     .attr = {1, 0.3, 1}, .range = {[3] = {1, 2}, {1, 2}}}, /* grouped queries */
    {"attention causal=1 window=2", .shape = {"1,4,2,1", "1,4,1,1", "1,4,1,1", "1,4", "1,4"},
     .range = {[3] = {1, 2}, {1, 2}}},
    {"attention window=2", .shape = {"1,4,2,1", "1,4,1,1", "1,4,1,1", "1,4", "1,4"},
     .range = {[3] = {1, 2}, {1, 2}}},
    {"attention", .shape = {"1,1,8,1", "1,2,4,1", "1,2,4,1", "1,1", "1,2"}, .attr = {0, 0, 1},
     .range = {[3] = {1, 2}, {1, 2}}},
    {"attention", .shape = {"2,1,3,2", "2,2,1,2", "2,2,1,2", "2,1", "2,2"}, .attr = {0, 0, 1},
     .range = {[3] = {1, 2}, {1, 2}}},
    {"attention", .shape = {"1,70,1,2", "1,9,1,2", "1,9,1,2", "1,70", "1,9", "1,78"},
     .attr = {1, 0.2, 1}, .range = {[3] = SEGMENTS, SEGMENTS},
     .large = true}, /* more than one tile */
    {"cast", .shape = {"3,2"}},
    {"shift by=3", .shape = {"3,2"}},
    {"abs", .shape = {"3,2"}},
    {"exp", .shape = {"3,2"}},
    {"sin", .shape = {"3,2"}},
    {"cos", .shape = {"3,2"}},
    {"erf", .shape = {"3,2"}},
    {"sigmoid", .shape = {"3,2"}},
    {"softplus", .shape = {"3,2"}},
    {"leaky_relu slope=0.1", .shape = {"3,2"}},
    {"elu alpha=0.5", .shape = {"3,2"}},
    {"clip min=-1 max=0.5", .shape = {"3,2"}},
    {"hard_sigmoid slope=0.5", .shape = {"3,2"}},
    {"floor", .shape = {"3,2"}},
    {"ceil", .shape = {"3,2"}},
    {"round", .shape = {"3,2"}},
    {"sign", .shape = {"3,2"}},
    {"power exponent=-0.5", .shape = {"3,2"}, .range = {{0.5, 2}}},
    {"sqrt", .shape = {"3,2"}, .range = {{0.5, 2}}},
    {"log", .shape = {"3,2"}, .range = {{0.5, 2}}},
    {"sub", .shape = {"3,2", "2"}},
    {"maximum", .shape = {"3,2", "2"}},
    {"minimum", .shape = {"3,2", "2"}},
    {"squared_difference", .shape = {"3,2", "2"}},
    {"equal", .shape = {"3,2", "2"}},
    {"not_equal", .shape = {"3,2", "2"}},
    {"less", .shape = {"3,2", "2"}},
    {"less_equal", .shape = {"3,2", "2"}},
    {"and", .shape = {"3,2", "2"}},
    {"or", .shape = {"3,2", "2"}},
    {"relu_gradient", .shape = {"3,2", "2"}},
    {"tanh_gradient", .shape = {"3,2", "2"}},
    {"sigmoid_gradient", .shape = {"3,2", "2"}},
    {"rsqrt_gradient", .shape = {"3,2", "2"}},
    {"div", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {"pow", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {"floor_div", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {"mod", .shape = {"3,2", "2"}, .range = {{0.5, 2}, {0.5, 2}}},
    {"select", .shape = {"3,1", "3,2", "2"}, .range = {{0, 2}}},
    {"assign", .shape = {"3,2", "3,2"}},
    {"bias_add axis=1", .shape = {"2,3,2", "3"}},
    {"batch_norm axis=1", .shape = {"2,3,2", "3", "3", "3", "3"}, .range = {[4] = {0.5, 2}}},
    {"matmul transpose_a=1", .shape = {"2,3,2", "3,4"}},
    {"matmul transpose_a=1 transpose_b=1", .shape = {"3,2", "2,4,3"}},
    {"bij,bjk,k->ib", .shape = {"2,3,2", "2,2,3", "3"}},
    {"transpose perm=2,0,1", .shape = {"2,3,4"}},
    {"expand", .shape = {"3,1"}, .to = "2,3,3"},
    {"slice starts=0,4,1 steps=1,-2,1", .shape = {"3,5,3"}, .to = "3,2,2"},
    {"slice starts=0,2 steps=1,-1", .shape = {"3,3"}, .to = "3,3"}, /* a reversal */
    {"unslice starts=0,1 steps=1,2", .shape = {"3,2"}, .to = "3,5"},
    {"pad before=0,1 after=0,2", .shape = {"3,3"}},
    {"pad before=0,1 after=0,-1 value=5", .shape = {"3,3"}}, /* a shift, and not linear */
    {"pad before=2,0 mode=reflect", .shape = {"3,3"}},
    {"concat axis=1", .shape = {"3,2", "3,1", "3,2"}},
    {"band lowest=-1 highest=0", .shape = {"2,3,4"}},
    {"gather axis=1", .shape = {"2,4,2", "3"}, .range = {[1] = {-4, 4}}},
    {"gather axis=1 batch_dims=1", .shape = {"3,4", "3,2"}, .range = {[1] = {0, 4}}},
    {"gather_nd", .shape = {"3,3,2", "3,2"}, .range = {[1] = {0, 3}}},
    {"gather_nd batch_dims=1", .shape = {"3,3,2", "3,2,1"}, .range = {[1] = {0, 3}}},
    {"gather_elements axis=1", .shape = {"3,3,3", "3,3,2"}, .range = {[1] = {0, 3}}},
    {"scatter_nd", .shape = {"4,3", "3,1", "3,3"}, .range = {[1] = {0, 4}}},
    {"scatter_nd adds=1", .shape = {"3,3", "4,2", "4"}, .range = {[1] = {0, 3}}},
    {"scatter_elements axis=1", .shape = {"3,3", "3,2", "3,2"}, .range = {[1] = {0, 3}}},
    {"segment_sum segments=3", .shape = {"2,3,2", "2,3"}, .range = {[1] = {-1, 3}}},
    {"one_hot depth=5 on=2 off=-1", .shape = {"3,2"}, .range = {{-1, 5}}},
    {"reduce_sum axes=0,2", .shape = {"3,2,3"}},
    {"reduce_mean axes=0 keep=1", .shape = {"3,4"}}, /* uneven shards weigh alike */
    {"reduce_mean axes=0,1", .shape = {"1,4"}},
    {"reduce_prod axes=1", .shape = {"3,3"}},
    {"reduce_max axes=-1", .shape = {"3,3"}},
    {"reduce_min axes=0 keep=1", .shape = {"3,3"}},
    {"arg_max axis=0", .shape = {"4,3"}},
    {"softmax axis=-1", .shape = {"3,4"}},
    {"log_softmax axis=1", .shape = {"2,3,2"}},
    {"cumsum axis=0 reverse=1", .shape = {"3,3"}},
    {"top_k k=2", .shape = {"3,4"}},
    {"normalize axes=0,2", .shape = {"2,3,2"}},
    {"conv strides=2 pads=1,1", .shape = {"2,3,4", "3,3,2"}},
    {"conv groups=2", .shape = {"1,4,2", "4,2,2"}},
    {"conv groups=3 channels_last=1 dilations=2,1", .shape = {"2,3,1,3", "2,1,1,3"}},
    {"conv_transpose strides=2", .shape = {"2,3,2", "3,2,2"}},
    {"conv_transpose groups=2 channels_last=1", .shape = {"1,1,4", "2,2,4"}},
    {"conv_filter_gradient pads=1,0", .shape = {"3,2,2", "3,3,2"}, .to = "3,2,2"},
    {"conv_filter_gradient groups=2", .shape = {"2,4,2", "2,4,1"}, .to = "4,2,2"},
    {"max_pool kernel=2 strides=2 ceil=1", .shape = {"2,3,3"}},
    {"average_pool kernel=2,2 pads=1,0,0,1 channels_last=1", .shape = {"2,2,2,2"}},
    {"max_pool_gradient kernel=2", .shape = {"2,3,3", "2,3,2"}},
    {"average_pool_gradient kernel=2", .shape = {"2,3,2"}, .to = "2,3,3"},
    {"resize mode=cubic", .shape = {"3,3"}, .to = "3,5"},
    {"dot_attention causal=1 past=1", .shape = {"2,2,3,1", "2,2,4,1", "2,2,4,1", "2,1,1,4"}},
    {"dot_attention heads_last=1", .shape = {"1,2,4,1", "1,2,2,1", "1,2,2,2", "4,2,2"}},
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
        visit v = {&p, check, 0};
        p.mesh = mesh_of(meshes[m]);
        sbp_signatures_visit(&p.rule, &p.mesh, false, visit_signature, &v);
        assert_true(v.count > 1);
    }
    sbp_arena_free(p.arena);
}
