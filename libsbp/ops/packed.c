/* Ops that take apart what one product made, or put it together. */
#include <inttypes.h>

#include "libsbp/ops/attributes.h"
#include "libsbp/ops/families.h"

/* Makes a factor of each of the first dimensions, which all operands share. */
static void share_leading(sbp_rule *rule, int dims)
{
    for (int d = 0; d < dims; d++) {
        sbp_factor *factor = sbp_rule_add_factor(rule, rule->shape[0].extent[d], SBP_FACTOR_FREE);
        for (int o = 0; o < rule->operands; o++)
            factor->dim[o] = d;
    }
}

static sbp_status refuse_shape(const sbp_rule *rule, int input, const char *wanted, sbp_error *err)
{
    return SBP_BAD_INPUT(err, "input %d has shape %s, and needs %s", input,
                         sbp_shape_text(&rule->shape[input]).text, wanted);
}

/* Deals each row of the input out to the outputs in turn, `width[o]` elements to each. */
static void deal_out(const sbp_call *call, const int64_t *width, int outputs)
{
    const double *from = sbp_values(call, 0);
    for (int64_t row = 0; from < sbp_values(call, 0) + sbp_elements(call, 0); row++)
        for (int o = 0; o < outputs; o++)
            for (int64_t i = 0; i < width[o]; i++)
                sbp_values(call, 1 + o)[row * width[o] + i] = *from++;
}

static void split(const sbp_call *call)
{
    deal_out(call, (int64_t[]){sbp_extent(call, 1, -1), sbp_extent(call, 2, -1)}, 2);
}

SBP_BINDER(bind_split)
{
    sbp_shape part = rule->shape[0];
    int last = part.dims - 1;
    int64_t at = (int64_t)attr[0];
    if (last < 0 || at >= part.extent[last])
        return refuse_shape(rule, 0, "a last dimension that is longer than `at`", err);
    part.extent[last] = at;
    sbp_rule_add_output(rule, &part);
    part.extent[last] = rule->shape[0].extent[last] - at;
    sbp_rule_add_output(rule, &part);
    share_leading(rule, last);
    return SBP_OK;
}

enum { DEPTH, VALUE_DEPTH, QUERIES, VALUES }; /* the attributes of split_heads */

/* A row is a run of groups: each has its query heads, one key head, and its value heads. So a range
 * of the row is a range of heads. */
static void split_heads(const sbp_call *call)
{
    int64_t depth = (int64_t)call->attr[DEPTH];
    const int64_t width[] = {(int64_t)call->attr[QUERIES] * depth, depth,
                             (int64_t)call->attr[VALUES] * (int64_t)call->attr[VALUE_DEPTH]};
    deal_out(call, width, 3);
}

SBP_BINDER(bind_split_heads)
{
    const int64_t *extent = rule->shape[0].extent;
    const int64_t heads[] = {(int64_t)attr[QUERIES], 1, (int64_t)attr[VALUES]};
    const int64_t depth[] = {(int64_t)attr[DEPTH], (int64_t)attr[DEPTH],
                             (int64_t)attr[VALUE_DEPTH]};
    int64_t group = heads[0] * depth[0] + depth[1] + heads[2] * depth[2];
    if (rule->shape[0].dims != 3 || extent[2] % group != 0)
        return refuse_shape(
            rule, 0, sbp_text_of("(samples, positions, a multiple of %" PRId64 ")", group).text,
            err);
    int64_t groups = extent[2] / group;
    for (int o = 0; o < 3; o++)
        sbp_rule_add_output(rule,
                            &(sbp_shape){4, {extent[0], extent[1], groups * heads[o], depth[o]}});
    share_leading(rule, 3);
    rule->factor[2].size = groups;
    for (int o = 0; o < rule->operands; o++)
        sbp_rule_add_factor(rule, o ? heads[o - 1] : group, SBP_FACTOR_WHOLE)->dim[o] = 2;
    return SBP_OK;
}

/* (samples, positions, heads, d), and (samples, positions, r) for the end of every head. */
static void extend_heads(const sbp_call *call)
{
    int64_t d = sbp_extent(call, 0, 3);
    int64_t r = sbp_extent(call, 1, 2);
    for (int64_t i = 0; i < sbp_elements(call, 2); i++) {
        int64_t head = i / (d + r);
        int64_t j = i % (d + r);
        sbp_values(call, 2)[i] =
            j < d ? sbp_values(call, 0)[head * d + j]
                  : sbp_values(call, 1)[head / sbp_extent(call, 0, 2) * r + j - d];
    }
}

SBP_BINDER(bind_extend_heads)
{
    sbp_shape out = rule->shape[0];
    out.extent[3] += rule->shape[1].extent[2];
    return sbp_rule_bind(rule, text, &out, err);
}

static const char *const functions[] = {"silu",  "gelu",    "gelu_new", "relu",
                                        "relu2", "clamped", NULL};

static double gated(double gate, double up, const double *attr)
{
    switch ((int)attr[SBP_GLU_FUNCTION]) {
    case SBP_GLU_SILU:
        return sbp_silu(gate) * up;
    case SBP_GLU_GELU:
        return sbp_gelu(gate) * up;
    case SBP_GLU_GELU_NEW:
        return sbp_gelu_new(gate) * up;
    case SBP_GLU_RELU:
        return fmax(gate, 0) * up;
    case SBP_GLU_RELU2:
        return pow(fmax(gate, 0), 2) * up;
    default: /* gpt-oss's */
        gate = fmin(gate, attr[SBP_GLU_LIMIT]);
        return gate / (1 + exp(-attr[SBP_GLU_ALPHA] * gate)) *
               (fmin(fmax(up, -attr[SBP_GLU_LIMIT]), attr[SBP_GLU_LIMIT]) + 1);
    }
}

/* A gated activation of a row of pairs (gate, up), and maybe a weight for each row. */
static void glu(const sbp_call *call)
{
    const double *x = sbp_values(call, 0);
    int64_t units = sbp_extent(call, call->inputs, -1);
    for (int64_t i = 0; i < sbp_elements(call, call->inputs); i++)
        sbp_values(call, call->inputs)[i] = gated(x[2 * i], x[2 * i + 1], call->attr) *
                                            (call->inputs > 1 ? sbp_values(call, 1)[i / units] : 1);
}

SBP_BINDER(bind_glu)
{
    sbp_shape out = rule->shape[0];
    if (!out.dims || out.extent[out.dims - 1] % 2)
        return refuse_shape(rule, 0, "an even last dimension", err);
    out.extent[out.dims - 1] /= 2;
    return sbp_rule_bind(rule, text, &out, err);
}

#define SIZE(name) SBP_ATTR(name, 1, 1, 1 << 24)

const sbp_op_def sbp_packed_ops[] = {
    {SBP_OP(split, 1), .attr = {SBP_COUNTER("at", 1, 1)}, .bind = bind_split, .linear = 1,
     .later_outputs = {"rest"}},
    {SBP_OP(split_heads, 1),
     .attr = {SIZE("depth"), SIZE("value_depth"), SIZE("queries"), SIZE("values")},
     .bind = bind_split_heads, .linear = 1, .later_outputs = {"key", "value"}},
    {SBP_OP(extend_heads, 2), .rule = {.text = "bshd,bsr->bshe", .whole = "dre"},
     .bind = bind_extend_heads, .linear = 3, .linear_jointly = true},
    {SBP_OP(glu, 2), .optional_inputs = 1,
     .attr = {SBP_ATTR("function", SBP_GLU_SILU, 0, SBP_GLU_CLAMPED),
              SBP_ATTR("limit", 7, 0, INFINITY), SBP_REAL("alpha", 1.702)},
     .words = {functions}, .rule = {.text = "...(fn),...->...f", .whole = "n"}, .bind = bind_glu,
     .saved_inputs = 3, .flops_each = 7, .backward_flops = 2},
    {0},
};
