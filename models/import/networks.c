/* Products, convolutions, normalisations and attention. */
#include <ctype.h>
#include <math.h>
#include <string.h>

#include "models/import/importer.h"

/* A weight that is transposed for a product is read as it lies. */
static sbp_expr *unturned(sbp_expr *x, bool *turns)
{
    const sbp_application *made = x->made_by;
    if (x->depends != SBP_ON_WEIGHTS || x->shape.dims != 2 || !made ||
        strcmp(made->def->name, "transpose") != 0)
        return x;
    *turns = !*turns;
    return made->operand[0];
}

sbp_expr *sbp_expr_matmul(sbp_importer *im, sbp_expr *a, sbp_expr *b, bool turns_a, bool turns_b)
{
    if (a->shape.dims == 1)
        return sbp_expr_squeeze(
            im, sbp_expr_matmul(im, sbp_expr_unsqueeze(im, a, SBP_NUMBERS(0)), b, false, turns_b),
            SBP_NUMBERS(b->shape.dims == 1 ? -1 : -2));
    if (b->shape.dims == 1)
        return sbp_expr_squeeze(
            im, sbp_expr_matmul(im, a, sbp_expr_unsqueeze(im, b, SBP_NUMBERS(1)), turns_a, false),
            SBP_NUMBERS(-1));
    a = unturned(a, &turns_a);
    b = unturned(b, &turns_b);
    return SBP_APPLY(im, "matmul", {a, b},
                     .attr = {{"transpose_a", turns_a}, {"transpose_b", turns_b}});
}

/* An equation, as it is rewritten without dots. */
typedef struct {
    char spare[SBP_MAX_DIMS + 1]; /* letters for them */
    int uses[128];
    int64_t size[128];
    int widest; /* of the dots */
} equation;

/* Returns where the term ends. With `dims` of -1, the dots are as wide as they can be. */
static const char *spell(sbp_text *out, sbp_importer *im, equation *e, const char *at, int dims)
{
    int letters = 0;
    for (const char *c = at; *c && *c != ',' && *c != '-'; c++)
        letters += isalpha((unsigned char)*c) != 0;
    for (; *at && *at != ',' && *at != '-'; at++) {
        int width = dims < 0 ? e->widest : dims - letters;
        if (strncmp(at, "...", 3) == 0 && width >= 0) {
            sbp_text_add(out, "%s", e->spare + SBP_MAX_DIMS - width);
            e->widest = (int)sbp_max(e->widest, width);
            at += 2;
        } else if (isalpha((unsigned char)*at) && *at > 0) {
            sbp_text_add(out, "%c", *at);
            e->uses[(int)*at]++;
        } else if (*at != ' ') {
            SBP_REFUSE(im, "its equation does not suit its inputs");
        }
    }
    return at;
}

sbp_expr *sbp_expr_einsum(sbp_importer *im, const char *text, sbp_expr **inputs, int count)
{
    equation e = {0};
    sbp_text terms[SBP_MAX_INPUTS] = {0};
    sbp_text rule = {0};
    sbp_expr_spec spec = {0};
    for (char c = 'A'; c <= 'z' && strlen(e.spare) < SBP_MAX_DIMS; c++)
        if (isalpha(c) && !strchr(text, c))
            e.spare[strlen(e.spare)] = c;
    if (count > SBP_MAX_INPUTS)
        SBP_DECLINE(im, "an op has at most %d inputs", SBP_MAX_INPUTS);
    for (int i = 0; i < count; i++) {
        const sbp_shape *shape = &(spec.input[i] = inputs[i])->shape;
        text = spell(&terms[i], im, &e, text + (i && *text == ','), shape->dims);
        for (int d = 0; d < shape->dims && terms[i].text[d]; d++)
            e.size[(int)terms[i].text[d]] =
                sbp_max(e.size[(int)terms[i].text[d]], shape->extent[d]);
    }
    for (int i = 0; i < count; i++) {
        for (int d = 0; d < inputs[i]->shape.dims && terms[i].text[d]; d++)
            if (inputs[i]->shape.extent[d] == 1 && e.size[(int)terms[i].text[d]] > 1)
                terms[i].text[d] = '1';
        sbp_text_add(&rule, "%s%s", terms[i].text, i + 1 < count ? "," : "->");
    }
    spell(&rule, im, &e, strncmp(text, "->", 2) == 0 ? text + 2 : "...", -1);
    for (int c = 0; c < SBP_COUNT(e.uses) && !*text; c++)
        if (e.uses[c] == 1)
            sbp_text_add(&rule, "%c", c);
    sbp_error err;
    void **known = sbp_map_slot(&im->mappings, rule.text, strlen(rule.text) + 1);
    spec.def = *known;
    if (!spec.def &&
        sbp_op_einsum(&spec.def, im->keep, sbp_print(im->keep, "%s", rule.text), &err) != SBP_OK)
        SBP_DECLINE(im, "%s", err.message);
    *known = (void *)spec.def;
    return sbp_expr_apply(im, &spec);
}

/* The pads that give as many windows as strides fit into the image. */
static sbp_numbers same_pads(sbp_importer *im, const sbp_sliding *w, const sbp_shape *image)
{
    int spatial = w->kernel.count;
    sbp_numbers pads = sbp_numbers_new(im->arena, 2 * (int64_t)spatial);
    for (int s = 0; s < spatial; s++) {
        double extent =
            (double)image->extent[sbp_axis_of(im, s + (w->channels_last ? 1 : 2), image->dims)];
        double stride = sbp_number_or(im, w->strides, s, 1);
        double all =
            fmax(0, (ceil(extent / stride) - 1) * stride +
                        (w->kernel.at[s] - 1) * sbp_number_or(im, w->dilations, s, 1) + 1 - extent);
        pads.at[s] = w->padding == SBP_PADS_SAME_UPPER ? floor(all / 2) : ceil(all / 2);
        pads.at[spatial + s] = all - pads.at[s];
    }
    return pads;
}

sbp_expr *sbp_expr_window(sbp_importer *im, const char *op, sbp_expr *a, sbp_expr *b,
                          sbp_sliding window, const sbp_shape *to, double groups)
{
    bool is_pool = strstr(op, "pool") != NULL;
    bool gives_filter = strstr(op, "filter") != NULL;
    bool is_last = window.channels_last;
    const sbp_shape *image = to && !gives_filter ? to : &a->shape;
    if (!is_pool) {
        sbp_numbers filter = sbp_numbers_of(im, gives_filter ? to : &b->shape);
        window.kernel = sbp_numbers_part(im, filter, is_last ? 0 : 2, filter.count - 2, 1);
        if (!(groups > 0)) {
            double channels = (double)image->extent[sbp_axis_of(im, is_last ? -1 : 1, image->dims)];
            groups = floor(channels / sbp_number_at(im, filter, is_last ? filter.count - 2 : 1));
        }
    }
    return SBP_APPLY(
        im, op, {a, b}, .to = to,
        .attr = {{"channels_last", is_last},
                 {is_pool ? "ceil" : "groups", is_pool ? window.rounds_up : groups},
                 {is_pool ? "counts_padding" : NULL, window.counts_padding}},
        .list = {{"strides", window.strides},
                 {"dilations", window.dilations},
                 {"pads", window.padding ? same_pads(im, &window, image) : window.pads},
                 {is_pool ? "kernel" : NULL, window.kernel}});
}

sbp_expr *sbp_expr_deconvolve(sbp_importer *im, sbp_expr *x, sbp_expr *filter, sbp_sliding window,
                              double groups, sbp_numbers extra, sbp_numbers extents)
{
    int spatial = (int)sbp_max(0, x->shape.dims - 2);
    sbp_numbers to = sbp_numbers_of(im, &x->shape);
    sbp_numbers pads = sbp_numbers_new(im->arena, 2 * (int64_t)spatial);
    to.at[sbp_axis_of(im, 1, to.count)] = (double)sbp_extent_of(im, filter, 1) * groups;
    for (int s = 0; s < spatial; s++) {
        double stride = sbp_number_or(im, window.strides, s, 1);
        double taps = (double)sbp_extent_of(im, filter, 2 + s);
        double covered = (to.at[2 + s] - 1) * stride +
                         (taps - 1) * sbp_number_or(im, window.dilations, s, 1) + 1 +
                         sbp_number_or(im, extra, s, 0);
        double before = sbp_number_or(im, window.pads, s, 0);
        double cut = before + sbp_number_or(im, window.pads, spatial + s, 0);
        if (extents.count || window.padding) {
            cut = covered -
                  sbp_number_or(im, extents, extents.count - spatial + s, to.at[2 + s] * stride);
            before =
                fmax(0, window.padding == SBP_PADS_SAME_UPPER ? floor(cut / 2) : ceil(cut / 2));
        }
        pads.at[s] = before;
        pads.at[spatial + s] = fmax(0, cut - before);
        to.at[2 + s] = covered - cut;
    }
    const sbp_shape shape = sbp_shape_from(im, to);
    window.pads = pads;
    window.padding = SBP_PADS_GIVEN;
    return sbp_expr_window(im, "conv_transpose", x, filter, window, &shape, groups);
}

static sbp_expr *normalize(sbp_importer *im, sbp_expr *x, int first, double epsilon, bool centers)
{
    return SBP_APPLY(im, "normalize", {x}, .attr = {{"epsilon", epsilon}, {"centers", centers}},
                     .list = {{"axes", sbp_axes_from(im, first, x->shape.dims)}});
}

sbp_expr *sbp_expr_layer_norm(sbp_importer *im, sbp_expr *x, sbp_expr *gain, sbp_expr *bias,
                              double axis, double epsilon, bool centers)
{
    int first = sbp_axis_of(im, axis, x->shape.dims);
    const sbp_shape row = {1, {x->shape.extent[first]}};
    bool is_plain = first == x->shape.dims - 1 && gain && sbp_shape_equal(&gain->shape, &row) &&
                    (centers ? bias && sbp_shape_equal(&bias->shape, &row) : !bias);
    if (is_plain)
        return SBP_APPLY(im, centers ? "layer_norm" : "rms_norm", {x, gain, bias},
                         .attr = {{"epsilon", epsilon}});
    return sbp_expr_add(im, sbp_expr_mul(im, normalize(im, x, first, epsilon, centers), gain),
                        bias);
}

sbp_expr *sbp_expr_group_norm(sbp_importer *im, sbp_expr *x, sbp_expr *gain, sbp_expr *bias,
                              double groups, double epsilon)
{
    sbp_expr *grouped = groups == (double)sbp_extent_of(im, x, 1)
                            ? x
                            : sbp_expr_view(im, x, SBP_NUMBERS(0, groups, -1), true);
    sbp_expr *y = normalize(im, grouped, 2, epsilon, true);
    if (sbp_expr_elements(gain) == sbp_extent_of(im, x, 1)) /* else one for each group */
        y = sbp_expr_reshape(im, y, x->shape);
    y = sbp_expr_mul(im, y, sbp_expr_along(im, gain, y, 1));
    return sbp_expr_reshape(im, SBP_APPLY(im, "bias_add", {y, bias}), x->shape);
}

sbp_expr *sbp_expr_batch_statistics(sbp_importer *im, sbp_expr *x, double axis, sbp_expr **variance)
{
    sbp_numbers others = sbp_axes_from(im, 0, x->shape.dims);
    int own = sbp_axis_of(im, axis, x->shape.dims);
    others.at[own] = others.at[--others.count];
    sbp_expr *mean = sbp_expr_reduce(im, "reduce_mean", x, others, false);
    *variance = sbp_expr_reduce(
        im, "reduce_mean",
        SBP_APPLY(im, "squared_difference", {x, sbp_expr_along(im, mean, x, axis)}), others, false);
    return mean;
}

const sbp_attrs *sbp_resize_attrs(sbp_importer *im, const char *mode, const char *coordinates,
                                  const char *rounding, double sharpness)
{
    const sbp_attrs *attrs = sbp_attrs_with(im, NULL, "resize", "mode", mode);
    attrs = sbp_attrs_with(im, attrs, "resize", "coordinates", coordinates);
    sbp_attrs *own = (sbp_attrs *)sbp_attrs_with(im, attrs, "resize", "rounding", rounding);
    const sbp_op_def *def = NULL;
    sbp_error err;
    if (sbp_op_find(&def, "resize", &err) != SBP_OK ||
        sbp_attrs_set(own, def, "sharpness", &sharpness, 1, &err) != SBP_OK)
        SBP_REFUSE(im, "%s", err.message);
    return own;
}

sbp_expr *sbp_expr_resize(sbp_importer *im, sbp_expr *x, sbp_numbers axes, sbp_numbers sizes,
                          sbp_numbers scales, const sbp_attrs *attrs)
{
    sbp_numbers extents = sbp_numbers_of(im, &x->shape);
    sbp_numbers all = sbp_numbers_new(im->arena, extents.count);
    for (int i = 0; i < (axes.count ? axes.count : extents.count); i++) {
        int d = sbp_axis_of(im, sbp_number_or(im, axes, i, i), extents.count);
        all.at[d] = sizes.count ? 0 : sbp_number_at(im, scales, i);
        extents.at[d] = sbp_number_or(im, sizes, i, floorf((float)(extents.at[d] * all.at[d])));
    }
    const sbp_shape to = sbp_shape_from(im, extents);
    return SBP_APPLY(im, "resize", {x}, .to = &to, .attrs = attrs, .list = {{"scales", all}});
}

sbp_expr *sbp_expr_mask_scores(sbp_importer *im, sbp_expr *mask, double hidden, sbp_dtype dtype)
{
    if (!mask || !sbp_dtype_is_integer(mask->dtype))
        return mask;
    return SBP_APPLY(im, "select",
                     {mask, sbp_expr_scalar(im, 0, dtype), sbp_expr_scalar(im, hidden, dtype)});
}

static sbp_expr *by_heads(sbp_importer *im, sbp_expr *x, double heads, bool heads_last)
{
    if (x->shape.dims == 4)
        return x;
    x = sbp_expr_view(im, x, SBP_NUMBERS(0, 0, heads, -1), true);
    return heads_last ? x : sbp_expr_move_axis(im, x, 2, 1);
}

sbp_expr *sbp_expr_attention(sbp_importer *im, sbp_attending a)
{
    bool heads_last = a.q->shape.dims == 3 && a.k->shape.dims == 3 && !a.past[0] && !a.present;
    double past = a.past[0] ? (double)sbp_extent_of(im, a.past[0], 2) : 0;
    sbp_expr *q = by_heads(im, a.q, a.heads, heads_last);
    sbp_expr *seen[2] = {a.k, a.v};
    for (int i = 0; i < 2; i++) {
        seen[i] = by_heads(im, seen[i], a.key_heads > 0 ? a.key_heads : a.heads, heads_last);
        if (a.past[i])
            seen[i] = sbp_expr_concat(im, (sbp_expr *[]){a.past[i], seen[i]}, 2, 2);
        if (a.present)
            a.present[i] = seen[i];
    }
    double scale = a.scale != 0 ? a.scale : 1 / sqrt((double)sbp_extent_of(im, q, 3));
    sbp_expr *y = SBP_APPLY(
        im, "dot_attention",
        {q, seen[0], seen[1], sbp_expr_mask_scores(im, a.mask, -INFINITY, q->dtype)},
        .attr = {
            {"scale", scale}, {"causal", a.is_causal}, {"heads_last", heads_last}, {"past", past}});
    if (a.q->shape.dims == 4)
        return y;
    return sbp_expr_view(im, heads_last ? y : sbp_expr_move_axis(im, y, 1, 2),
                         SBP_NUMBERS(0, 0, -1), true);
}

sbp_expr *sbp_expr_rotate(sbp_importer *im, sbp_expr *x, sbp_expr *cos, sbp_expr *sin,
                          bool interleaves)
{
    double half = (double)sbp_extent_of(im, cos, -1);
    sbp_expr *pair[2];
    sbp_expr *turned[3];
    for (int i = 0; i < 2; i++)
        pair[i] = sbp_expr_slice(im, x, SBP_NUMBERS(interleaves ? i : i * half),
                                 SBP_NUMBERS(interleaves ? 2 * half : (i + 1) * half),
                                 SBP_NUMBERS(-1), SBP_NUMBERS(1 + interleaves));
    for (int i = 0; i < 2; i++) {
        sbp_expr *own = sbp_expr_mul(im, pair[i], cos);
        turned[i] = sbp_expr_binary(im, i ? "add" : "sub", own, sbp_expr_mul(im, pair[!i], sin));
    }
    turned[2] = sbp_expr_cut(im, x, -1, 2 * half, INFINITY);
    if (!interleaves)
        return sbp_expr_concat(im, turned, 3, -1);
    turned[1] =
        sbp_expr_view(im, sbp_expr_stack(im, turned, 2, -1), SBP_NUMBERS(0, 0, 0, -1), true);
    return sbp_expr_concat(im, turned + 1, 2, -1);
}
