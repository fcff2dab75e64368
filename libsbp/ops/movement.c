/* Ops that copy elements to other positions. A dimension that they cut, pad or join stays whole. */
#include <inttypes.h>

#include "libsbp/ops/families.h"

/* Without a perm, the dimensions are reversed. */
static int source_dim(const double *attr, const sbp_shape *shape, int dim)
{
    return sbp_attr_count(attr, 0) ? sbp_axis(sbp_attr_list(attr, 0)[dim], shape)
                                   : shape->dims - 1 - dim;
}

static void transpose(const sbp_call *call)
{
    const sbp_view *x = &call->operand[0];
    for (int64_t i = 0; i < sbp_view_elements(x); i++) {
        sbp_place out = sbp_place_of(&call->operand[1], i);
        sbp_place in = {0};
        for (int d = 0; d < x->whole.shape.dims; d++)
            in.at[source_dim(call->attr, &x->whole.shape, d)] = out.at[d];
        sbp_values(call, 1)[i] = sbp_value_at(x, in);
    }
}

SBP_BINDER(bind_transpose)
{
    const sbp_shape *x = &rule->shape[0];
    sbp_rule_add_output(rule, x);
    for (int d = 0; d < x->dims; d++)
        sbp_rule_add_factor(rule, x->extent[d], SBP_FACTOR_FREE)->dim[0] = d;
    bool is_valid = !sbp_attr_count(attr, 0) || sbp_attr_count(attr, 0) == x->dims;
    for (int d = 0; d < x->dims && is_valid; d++) {
        int from = source_dim(attr, x, d);
        is_valid = from >= 0 && from < x->dims && rule->factor[from].dim[1] < 0;
        if (is_valid) {
            rule->factor[from].dim[1] = d;
            rule->shape[1].extent[d] = x->extent[from];
        }
    }
    return is_valid ? SBP_OK
                    : SBP_BAD_INPUT(err, "perm must name each dimension of %s once",
                                    sbp_shape_text(x).text);
}

static void expand(const sbp_call *call)
{
    const sbp_view *out = &call->operand[1];
    for (int64_t i = 0; i < sbp_view_elements(out); i++)
        sbp_values(call, 1)[i] =
            sbp_broadcast_at(&call->operand[0], sbp_place_of(out, i), out->whole.shape.dims);
}

SBP_BINDER(bind_expand)
{
    const sbp_shape *x = &rule->shape[0];
    SBP_TRY(sbp_rule_check_to(to, -1, err));
    for (int d = 1; d <= x->dims; d++)
        if (d > to->dims ||
            (x->extent[x->dims - d] != 1 && x->extent[x->dims - d] != to->extent[to->dims - d]))
            return SBP_BAD_INPUT(err, "%s does not broadcast to %s", sbp_shape_text(x).text,
                                 sbp_shape_text(to).text);
    sbp_rule_add_output(rule, to);
    sbp_rule_align(rule, 0);
    return SBP_OK;
}

enum { STARTS, STEPS };

/* Where an element of the part lies in the tensor that it is cut from. */
static sbp_place place_in_whole(const sbp_call *call, const sbp_view *part, int64_t index)
{
    sbp_place place = sbp_place_of(part, index);
    for (int d = 0; d < part->whole.shape.dims; d++)
        place.at[d] = (int64_t)sbp_attr_list(call->attr, STARTS)[d] +
                      place.at[d] * (int64_t)sbp_attr_list(call->attr, STEPS)[d];
    return place;
}

static void slice(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_elements(call, 1); i++)
        sbp_values(call, 1)[i] =
            sbp_value_at(&call->operand[0], place_in_whole(call, &call->operand[1], i));
}

/* The transpose of slice: zeros, with the input in its place. */
static void unslice(const sbp_call *call)
{
    sbp_view_fill(&call->operand[1], 0);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        *sbp_element_at(&call->operand[1], place_in_whole(call, &call->operand[0], i)) =
            sbp_values(call, 0)[i];
}

static sbp_status bind_part(sbp_rule *rule, int part, const sbp_shape *to, const double *attr,
                            sbp_error *err)
{
    SBP_TRY(sbp_rule_check_to(to, rule->shape[0].dims, err));
    sbp_rule_add_output(rule, to);
    unsigned cut = 0;
    for (int d = 0; d < to->dims; d++) {
        int64_t count = rule->shape[part].extent[d];
        int64_t extent = rule->shape[!part].extent[d];
        double first = sbp_attr_list(attr, STARTS)[d];
        double step = trunc(sbp_attr_list(attr, STEPS)[d]);
        double last = first + (double)(count - 1) * step;
        if (step == 0 || (count && (last < 0 || fmax(first, last) >= (double)extent)))
            return SBP_BAD_INPUT(err,
                                 "%" PRId64 " elements from %.0f in steps of %.0f do not lie in "
                                 "dimension %d of %s",
                                 count, first, step, d, sbp_shape_text(&rule->shape[!part]).text);
        cut |= (unsigned)(count != extent || step != 1) << d;
    }
    sbp_rule_align(rule, cut);
    return SBP_OK;
}

SBP_BINDER(bind_slice)
{
    return bind_part(rule, 1, to, attr, err);
}

SBP_BINDER(bind_unslice)
{
    return bind_part(rule, 0, to, attr, err);
}

enum { CONSTANT, REFLECT, EDGE, WRAP, SYMMETRIC };
enum { BEFORE, AFTER };

static int64_t fold_into(int64_t at, int64_t extent, int mode)
{
    int64_t period = mode == WRAP ? extent : sbp_max(1, 2 * extent - (mode == REFLECT ? 2 : 0));
    int64_t phase = (at % period + period) % period;
    if (mode == CONSTANT || mode == EDGE)
        return mode == EDGE ? sbp_max(0, sbp_min(at, extent - 1)) : at;
    return phase < extent ? phase : period - phase - (mode == SYMMETRIC);
}

static void pad(const sbp_call *call)
{
    const sbp_view *x = &call->operand[0];
    for (int64_t i = 0; i < sbp_elements(call, 1); i++) {
        sbp_place place = sbp_place_of(&call->operand[1], i);
        for (int d = 0; d < x->whole.shape.dims; d++)
            place.at[d] = fold_into(place.at[d] - (int64_t)sbp_attr_list(call->attr, BEFORE)[d],
                                    sbp_max(1, x->whole.shape.extent[d]), (int)call->attr[0]);
        const double *element = sbp_element_at(x, place);
        sbp_values(call, 1)[i] = element ? *element : call->attr[1];
    }
}

SBP_BINDER(bind_pad)
{
    sbp_shape shape = rule->shape[0];
    unsigned padded = 0;
    if (sbp_max(sbp_attr_count(attr, BEFORE), sbp_attr_count(attr, AFTER)) > shape.dims)
        return SBP_BAD_INPUT(err, "%s has fewer dimensions than pads", sbp_shape_text(&shape).text);
    for (int d = 0; d < shape.dims; d++) {
        int64_t before = (int64_t)sbp_attr_list(attr, BEFORE)[d];
        int64_t after = (int64_t)sbp_attr_list(attr, AFTER)[d];
        shape.extent[d] += before + after;
        padded |= (unsigned)(before || after) << d;
    }
    if (attr[1] != 0)
        rule->linear = 0;
    sbp_rule_add_output(rule, &shape);
    sbp_rule_align(rule, padded);
    return SBP_OK;
}

static void concat(const sbp_call *call)
{
    const sbp_view *out = &call->operand[call->inputs];
    int axis = sbp_axis(call->attr[0], &out->whole.shape);
    for (int64_t i = 0; i < sbp_view_elements(out); i++) {
        sbp_place place = sbp_place_of(out, i);
        const sbp_view *part = call->operand;
        for (; place.at[axis] >= part->whole.shape.extent[axis]; part++)
            place.at[axis] -= part->whole.shape.extent[axis];
        sbp_values(call, call->inputs)[i] = sbp_value_at(part, place);
    }
}

SBP_BINDER(bind_concat)
{
    sbp_shape shape = rule->shape[0];
    SBP_TRY(sbp_axis_check(attr[0], &shape, err));
    int axis = sbp_axis(attr[0], &shape);
    for (int i = 1; i < rule->inputs; i++) {
        sbp_shape other = rule->shape[i];
        other.extent[axis] = shape.extent[axis];
        if (!sbp_shape_equal(&other, &shape))
            return SBP_BAD_INPUT(err, "%s and %s cannot be joined along axis %d",
                                 sbp_shape_text(&rule->shape[0]).text,
                                 sbp_shape_text(&rule->shape[i]).text, axis);
        shape.extent[axis] += rule->shape[i].extent[axis];
    }
    sbp_rule_add_output(rule, &shape);
    sbp_rule_align(rule, 1U << axis);
    return SBP_OK;
}

/* Zeros the elements off the band from `lowest` to `highest` diagonals above the main one. */
static void band(const sbp_call *call)
{
    int dims = call->operand[0].whole.shape.dims;
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        sbp_place place = sbp_place_of(&call->operand[0], i);
        double diagonal = (double)(place.at[dims - 1] - place.at[dims - 2]);
        bool is_kept = diagonal >= call->attr[0] && diagonal <= call->attr[1];
        sbp_values(call, 1)[i] = is_kept ? sbp_values(call, 0)[i] : 0;
    }
}

#define COPY(function, count) SBP_OP(function, count), .takes_any_type = true
#define SLICE_LISTS .list = {SBP_COUNTER("starts", 0, 0), SBP_COUNTER("steps", 1, -0x1p48)}

const sbp_op_def sbp_movement_ops[] = {
    {COPY(transpose, 1), .list = {SBP_AXIS("perm", 0)}, .bind = bind_transpose, .linear = 1},
    {COPY(expand, 1), .bind = bind_expand, .linear = 1},
    {COPY(slice, 1), SLICE_LISTS, .bind = bind_slice, .linear = 1, .gathered_inputs = 1},
    {COPY(unslice, 1), SLICE_LISTS, .bind = bind_unslice, .linear = 1},
    {COPY(pad, 1),
     .attr = {{.name = "mode", .fallback = CONSTANT, .most = SYMMETRIC}, SBP_REAL("value", 0)},
     .list = {SBP_COUNTER("before", 0, -0x1p48), SBP_COUNTER("after", 0, -0x1p48)},
     .words = {SBP_WORDS("constant", "reflect", "edge", "wrap", "symmetric")}, .bind = bind_pad,
     .linear = 1},
    {COPY(concat, SBP_MAX_INPUTS), .optional_inputs = SBP_MAX_INPUTS - 1,
     .attr = {SBP_AXIS("axis", 0)}, .bind = bind_concat, .linear = ~0U, .linear_jointly = true},
    {COPY(band, 1), .attr = {SBP_REAL("lowest", -INFINITY), SBP_REAL("highest", 0)},
     .rule = {.text = "...rc->...rc"}, .linear = 1, .is_elementwise = true},
    {0},
};
