/* Ops that move or turn elements by their position. All are linear. */
#include <inttypes.h>

#include "libsbp/ops/attributes.h"
#include "libsbp/ops/families.h"

/* Of an element of (samples, positions, heads, depth). */
static double position_of(const sbp_call *call, int64_t i)
{
    int64_t row = i / sbp_extent(call, 0, 3) / sbp_extent(call, 0, 2);
    return (double)(call->operand[0].shard.start[1] + row % sbp_extent(call, 0, 1));
}

/* Turns `depth` elements of each head, from `first` on. Each goes with the one half that depth
 * further, as in Llama, or if they are interleaved with its neighbour. The op's table, if it has
 * one, holds each pair's frequency. */
static void rotary(const sbp_call *call)
{
    const double *x = sbp_values(call, 0);
    const double *attr = call->attr;
    int64_t half = sbp_rotary_depth(attr, sbp_extent(call, 0, 3)) / 2;
    int64_t apart = attr[SBP_ROTARY_INTERLEAVED] != 0 ? 1 : half;
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        int64_t j = i % sbp_extent(call, 0, 3) - (int64_t)attr[SBP_ROTARY_FIRST];
        sbp_values(call, 1)[i] = x[i];
        if (j < 0 || j >= 2 * half)
            continue;
        int64_t pair = attr[SBP_ROTARY_INTERLEAVED] != 0 ? j / 2 : j % half;
        double angle = position_of(call, i) * sbp_rotary_frequency(call, pair, half);
        double partner = j / apart % 2 ? x[i - apart] : -x[i + apart];
        sbp_values(call, 1)[i] = attr[SBP_ROTARY_GAIN] * (x[i] * cos(angle) + partner * sin(angle));
    }
}

SBP_BINDER(bind_rotary)
{
    SBP_TRY(sbp_rule_bind(rule, text, to, err));
    int64_t whole = rule->shape[0].extent[3];
    int64_t depth = sbp_rotary_depth(attr, whole);
    if (depth < 0 || (int64_t)attr[SBP_ROTARY_FIRST] + depth > whole)
        return SBP_BAD_INPUT(err, "`first` and `depth` reach past a head's depth of %" PRId64,
                             whole);
    return depth % 2 ? SBP_BAD_INPUT(err, "a head's depth is %" PRId64 ", and must be even", depth)
                     : SBP_OK;
}

/* Llama 4's temperature: queries grow with the logarithm of their position, in periods. */
static void position_scale(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        sbp_values(call, 1)[i] =
            sbp_values(call, 0)[i] *
            (1 + call->attr[0] * log1p(floor((position_of(call, i) + 1) / call->attr[1])));
}

/* A rank without position 0 gives zeros. */
static void first_token(const sbp_call *call)
{
    int64_t positions = sbp_extent(call, 0, 1);
    int64_t width = sbp_extent(call, 0, 2);
    bool held = call->operand[0].shard.start[1] == 0 && positions > 0;
    for (int64_t i = 0; i < sbp_elements(call, 1); i++)
        sbp_values(call, 1)[i] =
            held ? sbp_values(call, 0)[i / width * positions * width + i % width] : 0;
}

static void unpack(const sbp_call *call)
{
    int64_t depth = sbp_extent(call, 0, -1);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        sbp_values(call, 1 + (int)(i / depth % 3))[i / depth / 3 * depth + i % depth] =
            sbp_values(call, 0)[i];
}

SBP_BINDER(bind_unpack)
{
    SBP_TRY(sbp_rule_bind(rule, text, to, err));
    const sbp_shape *shape = &rule->shape[0];
    if (shape->extent[shape->dims - 2] != 3)
        return SBP_BAD_INPUT(err, "the input has shape %s, and needs (..., 3, depth)",
                             sbp_shape_text(shape).text);
    return SBP_OK;
}

const sbp_op_def sbp_position_ops[] = {
    {SBP_OP(rotary, 1),
     .attr = {SBP_ATTR("theta", 1e4, 1, 1e30), SBP_FLAG("interleaved"), SBP_COUNTER("first", 0, 0),
              SBP_COUNTER("depth", 0, 0), SBP_REAL("gain", 1)},
     .rule = {.text = "bshd->bshd", .whole = "d"}, .bind = bind_rotary, .linear = 1,
     .flops_each = 3, .backward_flops = 1},
    {SBP_OP(position_scale, 1), .attr = {SBP_REAL("scale", 0.1), SBP_COUNTER("period", 8192, 1)},
     .rule = {.text = "bshd->bshd"}, .linear = 1, .flops_each = 2, .backward_flops = 1},
    {SBP_OP(first_token, 1), .rule = {.text = "bsd->bd", .summed = "s"}, .linear = 1,
     .gathered_inputs = 1},
    {SBP_OP(unpack, 1), .rule = {.text = "...nd->...d,...d,...d", .whole = "n"},
     .bind = bind_unpack, .linear = 1, .later_outputs = {"key", "value"}},
    {0},
};
