/* Convolutions and pools, in 1 to 3 dimensions. A window of taps slides over an image, and gives a
 * feature at each position. The windowed dimensions stay whole.
 *
 * Images and features are (samples, channels, ...) and a filter (features, channels of a group,
 * ...). With channels_last they are (samples, ..., channels) and (..., channels, features). */
#include <inttypes.h>

#include "libsbp/ops/families.h"

enum { CHANNELS_LAST, GROUPS, CEIL = GROUPS, COUNTS_PADDING }; /* attributes */
enum { STRIDES, PADS, DILATIONS, KERNEL }; /* lists; pads has those before, then those after */
enum { IMAGE, FILTER, FEATURES };
enum { MOST_SPATIAL = 3 };

/* Which dimension is which. */
typedef struct {
    int spatial, first, channel; /* of images and features */
    int first_tap, takes, gives; /* of a filter */
    const double *attr;
} form;

static form form_of(const sbp_shape *shape, const double *attr)
{
    int spatial = shape->dims - 2;
    bool is_last = attr[CHANNELS_LAST] != 0;
    return (form){.spatial = spatial,
                  .first = is_last ? 1 : 2,
                  .channel = is_last ? spatial + 1 : 1,
                  .first_tap = is_last ? 0 : 2,
                  .takes = is_last ? spatial : 1,
                  .gives = is_last ? spatial + 1 : 0,
                  .attr = attr};
}

static double item(const form *f, int list, int index)
{
    return trunc(sbp_attr_list(f->attr, list)[index]);
}

static sbp_status check_form(const form *f, const sbp_rule *rule, sbp_error *err)
{
    for (int i = 0; i < rule->inputs; i++)
        if (f->spatial < 1 || f->spatial > MOST_SPATIAL || rule->shape[i].dims != f->spatial + 2)
            return SBP_BAD_INPUT(err,
                                 "input %d has shape %s; all need 3, all 4 or all 5 dimensions", i,
                                 sbp_shape_text(&rule->shape[i]).text);
    for (int list = STRIDES; list <= KERNEL; list++) {
        int count = sbp_attr_count(f->attr, list);
        if (count && count != f->spatial * (list == PADS ? 2 : 1))
            return SBP_BAD_INPUT(err,
                                 "a window in %d dimensions has as many strides, dilations and "
                                 "kernel sizes, and twice as many pads",
                                 f->spatial);
    }
    return SBP_OK;
}

/* How much longer an image is than the distance from its first window to its last. */
static double overhang(const form *f, int s, double taps)
{
    return (taps - 1) * item(f, DILATIONS, s) + 1 - item(f, PADS, s) -
           item(f, PADS, f->spatial + s);
}

static int64_t extent_of(double count)
{
    return (int64_t)fmin(fmax(count, 0), 0x1p62);
}

/* Rounding up adds a window only if that starts before the image ends. */
static int64_t count_windows(const form *f, int s, int64_t extent, double taps, bool rounds_up)
{
    double stride = item(f, STRIDES, s);
    double steps = ((double)extent - overhang(f, s, taps)) / stride;
    rounds_up &= ceil(steps) * stride < (double)extent + item(f, PADS, s);
    return extent_of(1 + (rounds_up ? ceil(steps) : floor(steps)));
}

static int64_t under_tap(const form *f, int s, int64_t window, int64_t tap)
{
    return extent_of((double)window * item(f, STRIDES, s) + (double)tap * item(f, DILATIONS, s)) -
           (int64_t)item(f, PADS, s);
}

/* All three convolutions sum image times filter times features, over the two that are inputs.
 * `operand` is each one's. */
static void convolve(const sbp_call *call, const int operand[3])
{
    const sbp_view *filter = &call->operand[operand[FILTER]];
    const sbp_view *features = &call->operand[operand[FEATURES]];
    const form f = form_of(&filter->whole.shape, call->attr);
    int64_t in_group = filter->whole.shape.extent[f.gives] / (int64_t)call->attr[GROUPS];
    sbp_view_fill(&call->operand[2], 0);
    for (int64_t i = 0; i < sbp_view_elements(features); i++) {
        sbp_place place[3] = {[FEATURES] = sbp_place_of(features, i)};
        int64_t feature = place[FILTER].at[f.gives] = place[FEATURES].at[f.channel];
        sbp_view taps = sbp_view_through(filter, place[FILTER], ~(1U << f.gives));
        place[IMAGE] = place[FEATURES];
        for (int64_t j = 0; j < sbp_view_elements(&taps); j++) {
            double *element[3] = {0};
            place[FILTER] = sbp_place_of(&taps, j);
            place[IMAGE].at[f.channel] = feature / in_group * filter->whole.shape.extent[f.takes] +
                                         place[FILTER].at[f.takes];
            for (int s = 0; s < f.spatial; s++)
                place[IMAGE].at[f.first + s] = under_tap(&f, s, place[FEATURES].at[f.first + s],
                                                         place[FILTER].at[f.first_tap + s]);
            for (int part = IMAGE; part <= FEATURES; part++)
                element[operand[part]] = sbp_element_at(&call->operand[operand[part]], place[part]);
            if (element[0] && element[1] && element[2])
                *element[2] += *element[0] * *element[1];
        }
    }
}

static sbp_text term_of(const form *f, int part)
{
    static const char *const spatial[] = {"hij", "uvw", "pqr"};
    static const char *const channels[2][3] = {{"c", "m", "m"}, {"(gc)", "(gm)", "(gm)"}};
    const char *own = channels[f->attr[GROUPS] > 1][part];
    bool is_last = f->attr[CHANNELS_LAST] != 0;
    sbp_text term = {0};
    if (part == FILTER)
        sbp_text_add(&term, "%s%s%.*s%s%s", is_last ? "" : own, is_last ? "" : "c", f->spatial,
                     spatial[part], is_last ? "c" : "", is_last ? own : "");
    else
        sbp_text_add(&term, "n%s%.*s%s", is_last ? "" : own, f->spatial, spatial[part],
                     is_last ? own : "");
    return term;
}

/* The output is `out`, or the image or the features that the inputs give. */
static sbp_status bind_convolution(sbp_rule *rule, const int operand[3], const sbp_shape *to,
                                   const double *attr, sbp_error *err)
{
    const form f = form_of(&rule->shape[0], attr);
    SBP_TRY(check_form(&f, rule, err));
    if (to || operand[FILTER] == 2)
        SBP_TRY(sbp_rule_check_to(to, f.spatial + 2, err));
    sbp_shape shape[3] = {rule->shape[0], rule->shape[1], to ? *to : rule->shape[0]};
    sbp_shape *image = &shape[operand[IMAGE]];
    sbp_shape *features = &shape[operand[FEATURES]];
    const int64_t *filter = shape[operand[FILTER]].extent;
    int64_t channels = extent_of((double)filter[f.takes] * trunc(attr[GROUPS]));
    if (operand[FILTER] != 2)
        shape[2].extent[f.channel] = operand[IMAGE] == 2 ? channels : filter[f.gives];
    bool suits =
        image->extent[f.channel] == channels && filter[f.gives] % (int64_t)attr[GROUPS] == 0;
    for (int s = 0, d = f.first; s < f.spatial; s++, d++) {
        double taps = (double)filter[f.first_tap + s];
        if (operand[IMAGE] == 2 && !to)
            image->extent[d] = extent_of((double)(features->extent[d] - 1) * item(&f, STRIDES, s) +
                                         overhang(&f, s, taps));
        if (operand[FEATURES] == 2)
            features->extent[d] = count_windows(&f, s, image->extent[d], taps, false);
    }
    if (!suits)
        return SBP_BAD_INPUT(
            err, "a filter of shape %s does not suit %" PRId64 " channels in %.0f group%s",
            sbp_shape_text(&shape[operand[FILTER]]).text, image->extent[f.channel], attr[GROUPS],
            attr[GROUPS] > 1 ? "s" : "");
    sbp_text terms[3];
    sbp_text text = {0};
    for (int part = IMAGE; part <= FEATURES; part++)
        terms[operand[part]] = term_of(&f, part);
    sbp_text_add(&text, "%s,%s->%s", terms[0].text, terms[1].text, terms[2].text);
    const char *summed = operand[IMAGE] == 2 ? "m" : operand[FILTER] == 2 ? "n" : "c";
    return sbp_rule_bind(
        rule, &(sbp_rule_text){.text = text.text, .whole = "hijuvwpqr", .summed = summed},
        &shape[2], err);
}

static double convolution_flops(const sbp_shape *filter, const sbp_shape *features,
                                const double *attr)
{
    return 2.0 * (double)sbp_shape_elements(features) * (double)sbp_shape_elements(filter) /
           (double)filter->extent[form_of(filter, attr).gives];
}

#define CONVOLUTION(name, image, filter, features)                                                 \
    static void name(const sbp_call *call)                                                         \
    {                                                                                              \
        convolve(call, (const int[]){image, filter, features});                                    \
    }                                                                                              \
    SBP_BINDER(bind_##name)                                                                        \
    {                                                                                              \
        return bind_convolution(rule, (const int[]){image, filter, features}, to, attr, err);      \
    }                                                                                              \
    static double name##_flops(const sbp_shape *local, const double *attr)                         \
    {                                                                                              \
        return convolution_flops(&local[filter], &local[features], attr);                          \
    }

CONVOLUTION(conv, 0, 1, 2)
CONVOLUTION(conv_transpose, 2, 1, 0)
CONVOLUTION(conv_filter_gradient, 0, 2, 1)

/* What lies under one window of a pool. */
typedef struct {
    sbp_place largest;
    double max, sum, count;
} pooled;

/* With `spread`, it also adds `share` to that view's elements under the window. */
static pooled pool_at(const sbp_call *call, const sbp_view *image, sbp_place window,
                      const sbp_view *spread, double share)
{
    const form f = form_of(&image->whole.shape, call->attr);
    sbp_view taps = {.shard.shape.dims = f.spatial};
    pooled result = {.largest = window, .max = -INFINITY};
    for (int s = 0; s < f.spatial; s++)
        taps.shard.shape.extent[s] = (int64_t)item(&f, KERNEL, s);
    for (int64_t j = 0; j < sbp_view_elements(&taps); j++) {
        sbp_place place = window;
        bool is_in_padding = call->attr[COUNTS_PADDING] != 0;
        for (int s = 0, d = f.first; s < f.spatial; s++, d++) {
            place.at[d] = under_tap(&f, s, window.at[d], sbp_place_of(&taps, j).at[s]);
            is_in_padding &=
                place.at[d] < image->whole.shape.extent[d] + (int64_t)item(&f, PADS, f.spatial + s);
        }
        const double *element = sbp_element_at(image, place);
        result.count += element || is_in_padding;
        if (!element)
            continue;
        result.sum += *element;
        if (*element > result.max)
            result.largest = place;
        result.max = fmax(result.max, *element);
        if (spread)
            *sbp_element_at(spread, place) += share;
    }
    return result;
}

static void max_pool(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_elements(call, 1); i++)
        sbp_values(call, 1)[i] =
            pool_at(call, call->operand, sbp_place_of(&call->operand[1], i), NULL, 0).max;
}

static void average_pool(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_elements(call, 1); i++) {
        pooled own = pool_at(call, call->operand, sbp_place_of(&call->operand[1], i), NULL, 0);
        sbp_values(call, 1)[i] = own.sum / own.count;
    }
}

/* the image, the features' gradient */
static void max_pool_gradient(const sbp_call *call)
{
    sbp_view_fill(&call->operand[2], 0);
    for (int64_t i = 0; i < sbp_elements(call, 1); i++) {
        pooled own = pool_at(call, call->operand, sbp_place_of(&call->operand[1], i), NULL, 0);
        double *element = sbp_element_at(&call->operand[2], own.largest);
        if (element)
            *element += sbp_values(call, 1)[i];
    }
}

static void average_pool_gradient(const sbp_call *call)
{
    const sbp_view *image = &call->operand[1];
    sbp_view_fill(image, 0);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        sbp_place window = sbp_place_of(call->operand, i);
        pool_at(call, image, window, image,
                sbp_values(call, 0)[i] / pool_at(call, image, window, NULL, 0).count);
    }
}

/* `gradient` is the features', if the output is the image's. */
static sbp_status bind_pooling(sbp_rule *rule, const sbp_shape *image, const sbp_shape *gradient,
                               const double *attr, sbp_error *err)
{
    const form f = form_of(image, attr);
    sbp_shape features = *image;
    SBP_TRY(check_form(&f, rule, err));
    for (int s = 0, d = f.first; s < f.spatial; s++, d++)
        features.extent[d] =
            count_windows(&f, s, image->extent[d], item(&f, KERNEL, s), attr[CEIL] != 0);
    if (gradient && !sbp_shape_equal(gradient, &features))
        return SBP_BAD_INPUT(err, "the gradient has shape %s, and the pool gives %s",
                             sbp_shape_text(gradient).text, sbp_shape_text(&features).text);
    sbp_rule_add_output(rule, gradient ? image : &features);
    sbp_rule_align(rule, ((1U << f.spatial) - 1) << f.first);
    return SBP_OK;
}

SBP_BINDER(bind_pool)
{
    return bind_pooling(rule, &rule->shape[0], rule->inputs > 1 ? &rule->shape[1] : NULL, attr,
                        err);
}

SBP_BINDER(bind_average_gradient)
{
    SBP_TRY(sbp_rule_check_to(to, -1, err));
    return bind_pooling(rule, to, &rule->shape[0], attr, err);
}

#define WINDOW_LISTS                                                                               \
    SBP_COUNTER("strides", 1, 1), SBP_COUNTER("pads", 0, -0x1p48), SBP_COUNTER("dilations", 1, 1)
#define CONVOLUTION_ROW(function)                                                                  \
    SBP_OP(function, 2), .attr = {SBP_FLAG("channels_last"), SBP_COUNTER("groups", 1, 1)},         \
                         .list = {WINDOW_LISTS}, .bind = bind_##function, .linear = 3,             \
                         SBP_PRODUCT(function##_flops)
#define POOL(binder)                                                                               \
    .attr = {SBP_FLAG("channels_last"), SBP_FLAG("ceil"), SBP_FLAG("counts_padding")},             \
    .list = {WINDOW_LISTS, SBP_COUNTER("kernel", 2, 1)}, .bind = (binder), .flops_each = 2,        \
    .backward_flops = 1

const sbp_op_def sbp_window_ops[] = {
    {CONVOLUTION_ROW(conv)},
    {CONVOLUTION_ROW(conv_transpose)},
    {CONVOLUTION_ROW(conv_filter_gradient)},
    {SBP_OP(max_pool, 1), POOL(bind_pool), .takes_any_type = true, .saved_inputs = 1},
    {SBP_OP(average_pool, 1), POOL(bind_pool), .linear = 1},
    {SBP_OP(max_pool_gradient, 2), POOL(bind_pool), .linear = 2, .constant_inputs = 1,
     .saved_inputs = 1},
    {SBP_OP(average_pool_gradient, 1), POOL(bind_average_gradient), .linear = 1},
    {0},
};
