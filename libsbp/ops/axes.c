/* Ops along axes that an attribute names. Only a sum's can be split. */
#include "libsbp/ops/attributes.h"
#include "libsbp/ops/families.h"

unsigned sbp_reduced_axes(const double *attr, const sbp_shape *shape)
{
    unsigned axes = 0;
    for (int i = 0; i < sbp_attr_count(attr, 0); i++)
        axes |= 1U << sbp_axis(sbp_attr_list(attr, 0)[i], shape);
    return axes ? axes : (1U << shape->dims) - 1;
}

static sbp_status check_axes(const double *attr, const sbp_shape *shape, sbp_error *err)
{
    for (int i = 0; i < sbp_attr_count(attr, 0); i++)
        SBP_TRY(sbp_axis_check(sbp_attr_list(attr, 0)[i], shape, err));
    return SBP_OK;
}

/* The places of the input that element `index` of the output reduces. Attribute 0 says whether the
 * output keeps the axes. */
static sbp_view reduced_part(const sbp_call *call, int64_t index, unsigned axes)
{
    sbp_place out = sbp_place_of(&call->operand[1], index);
    sbp_place in = {0};
    for (int d = 0, own = 0; d < call->operand[0].whole.shape.dims; d++)
        if (!sbp_has(axes, d) || call->attr[0] != 0)
            in.at[d] = out.at[own++];
    return sbp_view_through(&call->operand[0], in, axes);
}

static double value_in(const sbp_call *call, const sbp_view *part, int64_t index)
{
    return sbp_value_at(&call->operand[0], sbp_place_of(part, index));
}

static void bind_reduced(sbp_rule *rule, unsigned axes, sbp_factor_kind kind, bool keeps)
{
    const sbp_shape *x = &rule->shape[0];
    sbp_shape out = {0};
    for (int d = 0; d < x->dims; d++) {
        bool is_reduced = sbp_has(axes, d);
        sbp_factor *factor =
            sbp_rule_add_factor(rule, x->extent[d], is_reduced ? kind : SBP_FACTOR_FREE);
        factor->dim[0] = d;
        factor->dim[1] = is_reduced ? -1 : out.dims;
        if (!is_reduced || keeps)
            out.extent[out.dims++] = is_reduced ? 1 : x->extent[d];
    }
    sbp_rule_add_output(rule, &out);
}

SBP_BINDER(bind_reduce)
{
    SBP_TRY(check_axes(attr, &rule->shape[0], err));
    bind_reduced(rule, sbp_reduced_axes(attr, &rule->shape[0]),
                 rule->linear ? SBP_FACTOR_SUMMED : SBP_FACTOR_WHOLE, attr[0] != 0);
    return SBP_OK;
}

/* `share` is one over the number of elements that the whole tensor reduces to one. */
#define REDUCTION(name, start, formula)                                                            \
    static void name(const sbp_call *call)                                                         \
    {                                                                                              \
        const sbp_shape *whole = &call->operand[0].whole.shape;                                    \
        __attribute__((unused)) double share =                                                     \
            (double)sbp_shape_elements(&call->operand[1].whole.shape) /                            \
            (double)sbp_shape_elements(whole);                                                     \
        for (int64_t i = 0; i < sbp_elements(call, 1); i++) {                                      \
            sbp_view part = reduced_part(call, i, sbp_reduced_axes(call->attr, whole));            \
            double total = (start);                                                                \
            for (int64_t j = 0; j < sbp_view_elements(&part); j++) {                               \
                double x = value_in(call, &part, j);                                               \
                total = (formula);                                                                 \
            }                                                                                      \
            sbp_values(call, 1)[i] = total;                                                        \
        }                                                                                          \
    }

REDUCTION(reduce_sum, 0, total + x)
REDUCTION(reduce_mean, 0, total + x * share)
REDUCTION(reduce_prod, 1, x *total)
REDUCTION(reduce_max, -INFINITY, fmax(total, x))
REDUCTION(reduce_min, INFINITY, fmin(total, x))

/* keep, axis, smallest, last */
static void arg_max(const sbp_call *call)
{
    unsigned axis = 1U << sbp_axis(call->attr[1], &call->operand[0].whole.shape);
    double sign = call->attr[2] != 0 ? -1 : 1;
    for (int64_t i = 0; i < sbp_elements(call, 1); i++) {
        sbp_view part = reduced_part(call, i, axis);
        int64_t best = 0;
        for (int64_t j = 1; j < sbp_view_elements(&part); j++) {
            double lead = sign * (value_in(call, &part, j) - value_in(call, &part, best));
            if (lead > 0 || (lead == 0 && call->attr[3] != 0))
                best = j;
        }
        sbp_values(call, 1)[i] = (double)best;
    }
}

SBP_BINDER(bind_arg_max)
{
    SBP_TRY(sbp_axis_check(attr[1], &rule->shape[0], err));
    bind_reduced(rule, 1U << sbp_axis(attr[1], &rule->shape[0]), SBP_FACTOR_WHOLE, attr[0] != 0);
    return SBP_OK;
}

/* The line through an element of the input, along the axis that attribute 0 names. */
static sbp_view line_through(const sbp_call *call, int64_t index, int64_t *own)
{
    const sbp_view *x = &call->operand[0];
    sbp_place place = sbp_place_of(x, index);
    int axis = sbp_axis(call->attr[0], &x->whole.shape);
    *own = place.at[axis];
    return sbp_view_through(x, place, 1U << axis);
}

SBP_BINDER(bind_line)
{
    SBP_TRY(sbp_axis_check(attr[0], &rule->shape[0], err));
    sbp_rule_add_output(rule, &rule->shape[0]);
    sbp_rule_align(rule, 1U << sbp_axis(attr[0], &rule->shape[0]));
    return SBP_OK;
}

static void log_softmax(const sbp_call *call)
{
    for (int64_t i = 0, own = 0; i < sbp_elements(call, 0); i++) {
        sbp_view line = line_through(call, i, &own);
        double max = -INFINITY;
        double total = 0;
        for (int64_t j = 0; own == 0 && j < sbp_view_elements(&line); j++)
            max = fmax(max, value_in(call, &line, j));
        for (int64_t j = 0; own == 0 && j < sbp_view_elements(&line); j++)
            total += exp(value_in(call, &line, j) - max);
        for (int64_t j = 0; own == 0 && j < sbp_view_elements(&line); j++)
            *sbp_element_at(&call->operand[1], sbp_place_of(&line, j)) =
                value_in(call, &line, j) - max - log(total);
    }
}

static void softmax(const sbp_call *call)
{
    log_softmax(call);
    for (int64_t i = 0; i < sbp_elements(call, 1); i++)
        sbp_values(call, 1)[i] = exp(sbp_values(call, 1)[i]);
}

/* axis, exclusive, reverse */
static void cumsum(const sbp_call *call)
{
    for (int64_t i = 0, own = 0; i < sbp_elements(call, 0); i++) {
        sbp_view line = line_through(call, i, &own);
        int64_t count = sbp_view_elements(&line);
        double total = 0;
        for (int64_t step = 0; own == 0 && step < count; step++) {
            int64_t j = call->attr[2] != 0 ? count - 1 - step : step;
            double x = value_in(call, &line, j);
            *sbp_element_at(&call->operand[1], sbp_place_of(&line, j)) =
                call->attr[1] != 0 ? total : total + x;
            total += x;
        }
    }
}

/* axis, k, smallest. Of equal elements the first comes first. */
static void top_k(const sbp_call *call)
{
    int axis = sbp_axis(call->attr[0], &call->operand[0].whole.shape);
    double sign = call->attr[2] != 0 ? -1 : 1;
    for (int64_t i = 0, own = 0; i < sbp_elements(call, 0); i++) {
        sbp_view line = line_through(call, i, &own);
        sbp_place place = sbp_place_of(&call->operand[0], i);
        place.at[axis] = 0;
        for (int64_t j = 0; j < sbp_view_elements(&line); j++) {
            double lead = sign * (value_in(call, &line, j) - sbp_values(call, 0)[i]);
            place.at[axis] += lead > 0 || (lead == 0 && j < own);
        }
        if (sbp_element_at(&call->operand[1], place)) {
            *sbp_element_at(&call->operand[1], place) = sbp_values(call, 0)[i];
            *sbp_element_at(&call->operand[2], place) = (double)own;
        }
    }
}

SBP_BINDER(bind_top_k)
{
    sbp_shape shape = rule->shape[0];
    SBP_TRY(sbp_axis_check(attr[0], &shape, err));
    int axis = sbp_axis(attr[0], &shape);
    if (attr[1] > (double)shape.extent[axis])
        return SBP_BAD_INPUT(err, "axis %d of %s has fewer than %.0f elements", axis,
                             sbp_shape_text(&shape).text, attr[1]);
    shape.extent[axis] = (int64_t)attr[1];
    sbp_rule_add_output(rule, &shape);
    sbp_rule_add_output(rule, &shape);
    sbp_rule_align(rule, 1U << axis);
    return SBP_OK;
}

/* epsilon, centers. Each part is done when its first element comes up. */
static void normalize(const sbp_call *call)
{
    const sbp_view *x = &call->operand[0];
    for (int64_t i = 0; i < sbp_view_elements(x); i++) {
        sbp_view part =
            sbp_view_through(x, sbp_place_of(x, i), sbp_reduced_axes(call->attr, &x->whole.shape));
        int64_t count = sbp_view_elements(&part);
        double mean = 0;
        double variance = 0;
        if (sbp_element_at(x, sbp_place_of(&part, 0)) != sbp_values(call, 0) + i)
            continue;
        for (int64_t j = 0; j < count && call->attr[1] != 0; j++)
            mean += value_in(call, &part, j) / (double)count;
        for (int64_t j = 0; j < count; j++)
            variance += pow(value_in(call, &part, j) - mean, 2) / (double)count;
        for (int64_t j = 0; j < count; j++)
            *sbp_element_at(&call->operand[1], sbp_place_of(&part, j)) =
                (value_in(call, &part, j) - mean) / sqrt(variance + call->attr[0]);
    }
}

SBP_BINDER(bind_normalize)
{
    SBP_TRY(check_axes(attr, &rule->shape[0], err));
    sbp_rule_add_output(rule, &rule->shape[0]);
    sbp_rule_align(rule, sbp_reduced_axes(attr, &rule->shape[0]));
    return SBP_OK;
}

#define REDUCE(function)                                                                           \
    SBP_OP(function, 1), .attr = {SBP_FLAG("keep")}, .list = {SBP_AXIS("axes", 0)},                \
                         .bind = bind_reduce, .takes_any_type = true, .flops_each = 1,             \
                         .backward_flops = 1
#define ALONG(function, binder, flops) SBP_OP(function, 1), .bind = (binder), .flops_each = (flops)
#define SOFTMAX .attr = {SBP_AXIS("axis", -1)}, .saved_outputs = 1, .backward_flops = 0.5

const sbp_op_def sbp_axis_ops[] = {
    {REDUCE(reduce_sum), .linear = 1},
    {REDUCE(reduce_mean), .linear = 1},
    {REDUCE(reduce_prod), .saved_inputs = 1, .saved_outputs = 1},
    {REDUCE(reduce_max), .saved_inputs = 1, .saved_outputs = 1},
    {REDUCE(reduce_min), .saved_inputs = 1, .saved_outputs = 1},
    {ALONG(arg_max, bind_arg_max, 1),
     .attr = {SBP_FLAG("keep"), SBP_AXIS("axis", -1), SBP_FLAG("smallest"), SBP_FLAG("last")},
     .takes_any_type = true, .constant_outputs = 1, .index_outputs = 1},
    {ALONG(softmax, bind_line, 12), SOFTMAX},
    {ALONG(log_softmax, bind_line, 12), SOFTMAX},
    {ALONG(cumsum, bind_line, 1),
     .attr = {SBP_AXIS("axis", -1), SBP_FLAG("exclusive"), SBP_FLAG("reverse")}, .linear = 1,
     .takes_any_type = true, .backward_flops = 1},
    {ALONG(top_k, bind_top_k, 8),
     .attr = {SBP_AXIS("axis", -1), SBP_COUNTER("k", 1, 1), SBP_FLAG("smallest")},
     .takes_any_type = true, .constant_outputs = 2, .index_outputs = 2,
     .later_outputs = {"indices"}, .saved_outputs = 2},
    {ALONG(normalize, bind_normalize, 5),
     .attr = {{.name = "epsilon", .fallback = 1e-5, .most = 1},
              {.name = "centers", .fallback = 1, .most = 1}},
     .list = {SBP_AXIS("axes", 0)}, .saved_inputs = 1, .backward_flops = 2},
    {0},
};
