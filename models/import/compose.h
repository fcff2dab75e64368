/* What several formats' ops mean, in terms of the op table. Axes may be negative. */
#ifndef SBP_MODELS_IMPORT_COMPOSE_H
#define SBP_MODELS_IMPORT_COMPOSE_H

#include "models/import/expr.h"

#define SBP_NUMBERS(...)                                                                           \
    ((sbp_numbers){(int)(sizeof((double[]){__VA_ARGS__}) / sizeof(double)),                        \
                   (double[]){__VA_ARGS__}})

/* shapes.c. These leave no op where they change nothing. */

double sbp_number_at(sbp_importer *im, sbp_numbers numbers, int index);
double sbp_number_or(sbp_importer *im, sbp_numbers list, int index, double fallback); /* if empty */
sbp_numbers sbp_numbers_part(sbp_importer *im, sbp_numbers numbers, int first, int count, int step);
sbp_numbers sbp_axes_from(sbp_importer *im, int first, int stop);
sbp_numbers sbp_numbers_of(sbp_importer *im, const sbp_shape *shape);
sbp_shape sbp_shape_from(sbp_importer *im, sbp_numbers extents);
int sbp_axis_of(sbp_importer *im, double axis, int dims);
int64_t sbp_extent_of(sbp_importer *im, const sbp_expr *x, double axis);
sbp_shape sbp_shape_broadcast(sbp_importer *im, sbp_shape a, sbp_shape b);

sbp_expr *sbp_expr_reshape(sbp_importer *im, sbp_expr *x, sbp_shape to);
/* -1 is what is left over, and if `copies`, 0 is the input's extent there. */
sbp_expr *sbp_expr_view(sbp_importer *im, sbp_expr *x, sbp_numbers to, bool copies);
sbp_expr *sbp_expr_squeeze(sbp_importer *im, sbp_expr *x, sbp_numbers axes); /* none: all of 1 */
sbp_expr *sbp_expr_unsqueeze(sbp_importer *im, sbp_expr *x, sbp_numbers axes);
/* Appends dimensions of 1, so that the first of `x` broadcasts along an axis of `like`. */
sbp_expr *sbp_expr_along(sbp_importer *im, sbp_expr *x, const sbp_expr *like, double axis);
sbp_expr *sbp_expr_transpose(sbp_importer *im, sbp_expr *x, sbp_numbers perm); /* none: reversed */
sbp_expr *sbp_expr_move_axis(sbp_importer *im, sbp_expr *x, double from, double to);
sbp_expr *sbp_expr_expand(sbp_importer *im, sbp_expr *x, sbp_shape to); /* both broadcast */
sbp_expr *sbp_expr_filled(sbp_importer *im, sbp_shape shape, double value, sbp_dtype dtype);
sbp_expr *sbp_expr_tile(sbp_importer *im, sbp_expr *x, sbp_numbers repeats);
sbp_expr *sbp_expr_concat(sbp_importer *im, sbp_expr **parts, int count, double axis);
sbp_expr *sbp_expr_stack(sbp_importer *im, sbp_expr **parts, int count, double axis);
/* Channels become blocks of pixels, or with `gathers` the reverse. `blocks_first` says whether a
 * channel's number begins with its place in the block. */
sbp_expr *sbp_expr_shuffle(sbp_importer *im, sbp_expr *x, double block, bool blocks_first,
                           bool gathers);

/* slices.c. Bounds are as in Python. Without axes they count from 0, and without steps by 1. */

sbp_expr *sbp_expr_slice(sbp_importer *im, sbp_expr *x, sbp_numbers starts, sbp_numbers stops,
                         sbp_numbers axes, sbp_numbers steps);
sbp_expr *sbp_expr_cut(sbp_importer *im, sbp_expr *x, double axis, double start, double stop);
sbp_expr *sbp_expr_pick(sbp_importer *im, sbp_expr *x, double axis,
                        double index); /* drops the axis */
/* Without sizes, the parts are equal but for the last. A size of -1 is what is left over. */
sbp_expr **sbp_expr_split(sbp_importer *im, sbp_expr *x, double axis, sbp_numbers sizes, int parts);

/* NumPy's indexing, as TensorFlow encodes it. The masks have a bit for each entry. */
typedef struct {
    sbp_numbers starts, stops, steps;
    uint64_t from_start, to_end, ellipsis, new_axis, shrink;
} sbp_strides;

sbp_expr *sbp_expr_strided(sbp_importer *im, sbp_expr *x, const sbp_strides *strides);
sbp_expr *sbp_expr_unstrided(sbp_importer *im, sbp_expr *x, const sbp_strides *strides,
                             sbp_shape to);
sbp_expr *sbp_expr_pad(sbp_importer *im, sbp_expr *x, sbp_numbers before, sbp_numbers after,
                       const char *mode, double value);

/* arithmetic.c */

sbp_expr *sbp_expr_unary(sbp_importer *im, const char *op, sbp_expr *x, double attribute);
sbp_expr *sbp_expr_activate(sbp_importer *im, const char *name,
                            sbp_expr *x); /* composed ones too */
sbp_expr *sbp_expr_binary(sbp_importer *im, const char *op, sbp_expr *a, sbp_expr *b);
sbp_expr *sbp_expr_with(sbp_importer *im, const char *op, sbp_expr *a, double b);
sbp_expr *sbp_expr_add(sbp_importer *im, sbp_expr *a, sbp_expr *b); /* either may be NULL */
sbp_expr *sbp_expr_mul(sbp_importer *im, sbp_expr *a, sbp_expr *b); /* here too */
sbp_expr *sbp_expr_clip(sbp_importer *im, sbp_expr *x, double least, double most);
sbp_expr *sbp_expr_prelu(sbp_importer *im, sbp_expr *x, sbp_expr *slopes);
sbp_expr *sbp_expr_swish(sbp_importer *im, sbp_expr *x, double steepness);
sbp_expr *sbp_expr_band(sbp_importer *im, sbp_expr *x, double lowest, double highest);
sbp_expr *sbp_expr_select(sbp_importer *im, sbp_expr *condition, sbp_expr *a, sbp_expr *b);
sbp_expr *sbp_expr_cast(sbp_importer *im, sbp_expr *x, sbp_item item);
sbp_expr *sbp_expr_convert(sbp_importer *im, sbp_expr *x, sbp_dtype dtype);
sbp_expr *sbp_expr_range(sbp_importer *im, double start, double stop, double step, sbp_dtype dtype);
sbp_expr *sbp_expr_random(sbp_importer *im, sbp_shape shape, sbp_dtype dtype);
/* Over no axes, it is the input. */
sbp_expr *sbp_expr_reduce(sbp_importer *im, const char *op, sbp_expr *x, sbp_numbers axes,
                          bool keeps);
sbp_expr *sbp_expr_gather(sbp_importer *im, sbp_expr *x, sbp_expr *indices, double axis,
                          double batch_dims);
sbp_expr *sbp_expr_one_hot(sbp_importer *im, sbp_expr *indices, double depth, sbp_expr *on,
                           sbp_expr *off, double axis);

/* networks.c */

sbp_expr *sbp_expr_matmul(sbp_importer *im, sbp_expr *a, sbp_expr *b, bool turns_a, bool turns_b);
sbp_expr *sbp_expr_einsum(sbp_importer *im, const char *equation, sbp_expr **inputs, int count);

typedef enum { SBP_PADS_GIVEN, SBP_PADS_SAME_UPPER, SBP_PADS_SAME_LOWER } sbp_padding;

typedef struct {
    sbp_numbers kernel, strides, dilations, pads; /* of the spatial dimensions; may be empty */
    sbp_padding padding;
    bool channels_last, rounds_up, counts_padding;
} sbp_sliding;

/* `op` is a convolution or a pool, and `b` may be NULL. For those of them that do not give
 * features, `to` is the output's shape; conv_transpose has one without it. The groups follow from
 * the shapes, and otherwise are `groups`. */
sbp_expr *sbp_expr_window(sbp_importer *im, const char *op, sbp_expr *a, sbp_expr *b,
                          sbp_sliding window, const sbp_shape *to, double groups);

/* A transposed convolution, channels first. The output's spatial `extents` may be given; else it
 * has `extra` more than its windows cover. Both may be empty. */
sbp_expr *sbp_expr_deconvolve(sbp_importer *im, sbp_expr *x, sbp_expr *filter, sbp_sliding window,
                              double groups, sbp_numbers extra, sbp_numbers extents);

/* Over the dimensions from `axis` on. The gain and the bias may be NULL. */
sbp_expr *sbp_expr_layer_norm(sbp_importer *im, sbp_expr *x, sbp_expr *gain, sbp_expr *bias,
                              double axis, double epsilon, bool centers);
/* Of (samples, channels, ...), with a gain and a bias for each channel. */
sbp_expr *sbp_expr_group_norm(sbp_importer *im, sbp_expr *x, sbp_expr *gain, sbp_expr *bias,
                              double groups, double epsilon);
/* The mean of each position along the axis. */
sbp_expr *sbp_expr_batch_statistics(sbp_importer *im, sbp_expr *x, double axis,
                                    sbp_expr **variance);
const sbp_attrs *sbp_resize_attrs(sbp_importer *im, const char *mode, const char *coordinates,
                                  const char *rounding, double sharpness);
sbp_expr *sbp_expr_resize(sbp_importer *im, sbp_expr *x, sbp_numbers axes, sbp_numbers sizes,
                          sbp_numbers scales, const sbp_attrs *attrs);

typedef struct {
    sbp_expr *q, *k, *v; /* (samples, heads, positions, depth), or (samples, positions, width) */
    sbp_expr *mask;      /* added to the scores; if it holds integers, 0 hides. May be NULL */
    sbp_expr *past[2];   /* keys and values, in the first form; may be NULL */
    double heads, key_heads; /* for the second form */
    double scale;            /* 0: one over the root of the depth */
    bool is_causal;
    sbp_expr **present; /* gets the keys and values with their past, unless it is NULL */
} sbp_attending;

sbp_expr *sbp_expr_attention(sbp_importer *im, sbp_attending a); /* in the form of `q` */
sbp_expr *sbp_expr_mask_scores(sbp_importer *im, sbp_expr *mask, double hidden, sbp_dtype dtype);

/* Turns pairs in the start of the last dimension, by angles that broadcast to half of that start.
 */
sbp_expr *sbp_expr_rotate(sbp_importer *im, sbp_expr *x, sbp_expr *cos, sbp_expr *sin,
                          bool interleaves);

#endif
