#include "libsbp/rule.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

sbp_factor *sbp_rule_add_factor(sbp_rule *rule, int64_t size, sbp_factor_kind kind)
{
    assert(rule->factors < SBP_MAX_FACTORS);
    sbp_factor *factor = &rule->factor[rule->factors++];
    factor->size = size;
    factor->kind = kind;
    factor->variant = 0;
    for (int o = 0; o < SBP_MAX_OPERANDS; o++)
        factor->dim[o] = -1;
    return factor;
}

bool sbp_rule_are_beside(const sbp_rule *rule, int operand, int factor, int other)
{
    const sbp_factor *a = &rule->factor[factor];
    const sbp_factor *b = &rule->factor[other];
    return a->dim[operand] >= 0 && a->dim[operand] == b->dim[operand] && a->variant == b->variant;
}

bool sbp_rule_leads(const sbp_rule *rule, int operand, int factor)
{
    for (int f = 0; f < factor; f++)
        if (sbp_rule_are_beside(rule, operand, factor, f))
            return false;
    return rule->factor[factor].dim[operand] >= 0;
}

void sbp_rule_add_output(sbp_rule *rule, const sbp_shape *shape)
{
    rule->operands = (int)sbp_max(rule->operands, rule->inputs);
    sbp_shape *own = &rule->shape[rule->operands++];
    own->dims = shape->dims;
    memcpy(own->extent, shape->extent, (size_t)shape->dims * sizeof *own->extent);
}

void sbp_rule_align(sbp_rule *rule, unsigned whole)
{
    const sbp_shape *out = &rule->shape[rule->inputs];
    for (int d = 0; d < out->dims; d++) {
        sbp_factor *factor = sbp_rule_add_factor(
            rule, out->extent[d], sbp_has(whole, d) ? SBP_FACTOR_WHOLE : SBP_FACTOR_FREE);
        for (int o = 0; o < rule->operands; o++) {
            int own = d - out->dims + rule->shape[o].dims;
            if (own >= 0 && rule->shape[o].extent[own] == factor->size)
                factor->dim[o] = own;
        }
    }
}

/* Gives the part of a dimension that is left to the first of its factors whose part is not known,
 * if there are at most `most` of those. */
static void share_out(double *part, const sbp_rule *rule, int operand, int dim, double left,
                      int most)
{
    int unknown = 0;
    for (int f = 0; f < rule->factors; f++)
        if (rule->factor[f].dim[operand] == dim) {
            unknown += part[f] == 0;
            left /= part[f] == 0 ? 1 : part[f];
        }
    for (int f = 0; f < rule->factors && unknown <= most; f++)
        if (rule->factor[f].dim[operand] == dim && part[f] == 0) {
            part[f] = left;
            left = 1;
        }
}

double sbp_rule_points(const sbp_rule *rule, const sbp_shape *local)
{
    double part[SBP_MAX_FACTORS] = {0};
    double points = 1;
    for (int pass = 0; pass < 2; pass++)
        for (int o = 0; o < rule->operands; o++)
            for (int d = 0; d < local[o].dims; d++)
                share_out(part, rule, o, d,
                          (double)local[o].extent[d] / (double)rule->shape[o].extent[d],
                          pass ? SBP_MAX_FACTORS : 1);
    for (int f = 0; f < rule->factors; f++)
        points *= (double)rule->factor[f].size * part[f];
    return points;
}

sbp_status sbp_rule_check_to(const sbp_shape *to, int dims, sbp_error *err)
{
    if (!to)
        return SBP_BAD_INPUT(err, "the output's shape is missing; give it with --to, or in a "
                                  "config as `to`");
    if (dims >= 0 && to->dims != dims)
        return SBP_BAD_INPUT(err, "the output must be %d-D, and not %s", dims,
                             sbp_shape_text(to).text);
    return SBP_OK;
}

/* One side of a reshape, consumed from its outermost dimension. */
typedef struct {
    const sbp_shape *shape;
    int operand, dim;
    int64_t left; /* of the current dimension */
} side;

static void next_dim(side *s)
{
    s->dim++;
    s->left = s->dim < s->shape->dims ? s->shape->extent[s->dim] : 0;
}

/* Makes the rest of the current dimension a factor that only this side has. */
static int64_t take_whole(sbp_rule *rule, side *s)
{
    int64_t size = s->left;
    sbp_rule_add_factor(rule, size, SBP_FACTOR_WHOLE)->dim[s->operand] = s->dim;
    next_dim(s);
    return size;
}

/* Peels common divisors off both shapes: (4,4,4) -> (8,8) is a,(bc),d -> (ab),(cd). Where what is
 * left is coprime, as in (3,4) -> (2,6), the sides share nothing until their products meet again.
 */
sbp_status sbp_rule_bind_reshape(sbp_rule *rule, const sbp_shape *to, sbp_error *err)
{
    SBP_TRY(sbp_rule_check_to(to, -1, err));
    if (sbp_shape_elements(to) != sbp_shape_elements(&rule->shape[0]))
        return SBP_BAD_INPUT(
            err, "%s has %" PRId64 " elements and %s has %" PRId64 "; they must be equal",
            sbp_shape_text(&rule->shape[0]).text, sbp_shape_elements(&rule->shape[0]),
            sbp_shape_text(to).text, sbp_shape_elements(to));
    sbp_rule_add_output(rule, to);
    if (sbp_shape_elements(to) == 0) /* an importer folds it away, and it has no factors */
        return SBP_OK;
    side in = {.shape = &rule->shape[0], .operand = 0, .dim = -1};
    side out = {.shape = &rule->shape[1], .operand = 1, .dim = -1};
    next_dim(&in);
    next_dim(&out);
    while (in.left && out.left) {
        int64_t common = sbp_gcd(in.left, out.left);
        if (common > 1 || in.left == out.left) {
            sbp_factor *factor = sbp_rule_add_factor(rule, common, SBP_FACTOR_FREE);
            factor->dim[0] = in.dim;
            factor->dim[1] = out.dim;
            if ((in.left /= common) == 1)
                next_dim(&in);
            if ((out.left /= common) == 1)
                next_dim(&out);
        } else if (in.left == 1 || out.left == 1) {
            next_dim(in.left == 1 ? &in : &out);
        } else {
            int64_t taken_in = take_whole(rule, &in);
            int64_t taken_out = take_whole(rule, &out);
            while (taken_in != taken_out) {
                if (taken_in < taken_out)
                    taken_in *= take_whole(rule, &in);
                else
                    taken_out *= take_whole(rule, &out);
            }
        }
    }
    return SBP_OK;
}
