/* Resampling, as ONNX's Resize defines it. The dimensions that change stay whole. */
#include "libsbp/ops/families.h"

enum { MODE, COORDINATES, ROUNDING, SHARPNESS }; /* attributes */
enum { NEAREST, LINEAR, CUBIC };
enum { HALF_PIXEL, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, TF_HALF_PIXEL };
enum { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL };

/* A scale that is not given is that of the extents. */
static double scale_of(const double *attr, const sbp_shape *from, const sbp_shape *to, int dim)
{
    double given = sbp_attr_list(attr, 0)[dim];
    return given > 0 ? given : (double)to->extent[dim] / (double)from->extent[dim];
}

static double source_position(const sbp_call *call, int dim, int64_t position)
{
    const sbp_shape *from = &call->operand[0].whole.shape;
    const sbp_shape *to = &call->operand[1].whole.shape;
    double scale = scale_of(call->attr, from, to, dim);
    double x = (double)position;
    double extent = (double)from->extent[dim];
    switch ((int)call->attr[COORDINATES]) {
    case ALIGN_CORNERS:
        return to->extent[dim] > 1 ? x * (extent - 1) / (scale * extent - 1) : 0;
    case ASYMMETRIC:
        return x / scale;
    case TF_HALF_PIXEL:
        return (x + 0.5) / scale;
    default:
        if (call->attr[COORDINATES] != HALF_PIXEL && to->extent[dim] <= 1)
            return 0;
        return (x + 0.5) / scale - 0.5;
    }
}

/* Of the element at `tap`, for a sample at `x`. The cubic is Keys's. */
static double weight_of(const double *attr, double x, double tap)
{
    const double nearest[] = {ceil(x - 0.5), floor(x + 0.5), floor(x), ceil(x)};
    double a = attr[SHARPNESS];
    double d = fabs(x - tap);
    if (attr[MODE] != CUBIC)
        return attr[MODE] == NEAREST ? tap == nearest[(int)attr[ROUNDING]] : fmax(0, 1 - d);
    return d <= 1 ? ((a + 2) * d - a - 3) * d * d + 1 : d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

static bool is_resized(const double *attr, const sbp_shape *from, const sbp_shape *to, int dim)
{
    return from->extent[dim] != to->extent[dim] || scale_of(attr, from, to, dim) != 1;
}

/* `place` is the input's before `dim`, and the output's from there on. */
static double sample(const sbp_call *call, sbp_place place, int dim)
{
    const sbp_shape *from = &call->operand[0].whole.shape;
    if (dim == from->dims)
        return sbp_value_at(&call->operand[0], place);
    if (!is_resized(call->attr, from, &call->operand[1].whole.shape, dim))
        return sample(call, place, dim + 1);
    double x = source_position(call, dim, place.at[dim]);
    double sum = 0;
    for (int k = -1; k <= 2; k++) {
        double weight = weight_of(call->attr, x, floor(x) + k);
        place.at[dim] = (int64_t)fmax(0, fmin(floor(x) + k, (double)from->extent[dim] - 1));
        sum += weight != 0 ? weight * sample(call, place, dim + 1) : 0;
    }
    return sum;
}

static void resize(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_elements(call, 1); i++)
        sbp_values(call, 1)[i] = sample(call, sbp_place_of(&call->operand[1], i), 0);
}

SBP_BINDER(bind_resize)
{
    unsigned resized = 0;
    SBP_TRY(sbp_rule_check_to(to, rule->shape[0].dims, err));
    for (int d = 0; d < to->dims; d++)
        resized |= (unsigned)is_resized(attr, &rule->shape[0], to, d) << d;
    sbp_rule_add_output(rule, to);
    sbp_rule_align(rule, resized);
    return SBP_OK;
}

const sbp_op_def sbp_resize_ops[] = {
    {SBP_OP(resize, 1),
     .attr = {{.name = "mode", .fallback = NEAREST, .most = CUBIC},
              {.name = "coordinates", .fallback = HALF_PIXEL, .most = TF_HALF_PIXEL},
              {.name = "rounding", .fallback = PREFER_FLOOR, .most = CEIL},
              {.name = "sharpness", .fallback = -0.75, .least = -4, .most = 4}},
     .list = {SBP_COUNTER("scales", 0, 0)},
     .words = {SBP_WORDS("nearest", "linear", "cubic"),
               SBP_WORDS("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric",
                         "tf_half_pixel_for_nn"),
               SBP_WORDS("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")},
     .bind = bind_resize, .linear = 1, .takes_any_type = true, .flops_each = 8,
     .backward_flops = 1},
    {0},
};
