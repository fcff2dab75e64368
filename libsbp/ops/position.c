/* Ops that move or turn elements by their position. All are linear. */
#include <inttypes.h>

#include "libsbp/ops/families.h"

/* (samples, positions, heads, depth). Element j turns with element j + depth / 2, as in Llama. */
static void rotary(const sbp_call *call)
{
    const double *x = sbp_values(call, 0);
    int64_t depth = sbp_extent(call, 0, 3);
    int64_t half = depth / 2;
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        int64_t position = call->operand[0].shard.start[1] +
                           i / depth / sbp_extent(call, 0, 2) % sbp_extent(call, 0, 1);
        double angle = (double)position * pow(call->attr[0], -(double)(i % half) / (double)half);
        double partner = i % depth < half ? -x[i + half] : x[i - half];
        sbp_values(call, 1)[i] = x[i] * cos(angle) + partner * sin(angle);
    }
}

SBP_BINDER(bind_rotary)
{
    SBP_TRY(sbp_rule_bind(rule, text, to, err));
    int64_t depth = rule->shape[0].extent[3];
    return depth % 2 ? SBP_BAD_INPUT(err, "a head's depth is %" PRId64 ", and must be even", depth)
                     : SBP_OK;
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
    {SBP_OP(rotary, 1), .attr = {{.name = "theta", .fallback = 1e4, .least = 1, .most = 1e30}},
     .rule = {.text = "bshd->bshd", .whole = "d"}, .bind = bind_rotary, .linear = 1,
     .flops_each = 3, .backward_flops = 1},
    {SBP_OP(first_token, 1), .rule = {.text = "bsd->bd", .summed = "s"}, .linear = 1,
     .gathered_inputs = 1},
    {SBP_OP(unpack, 1), .rule = {.text = "...nd->...d,...d,...d", .whole = "n"},
     .bind = bind_unpack, .linear = 1, .later_outputs = {"key", "value"}},
    {0},
};
