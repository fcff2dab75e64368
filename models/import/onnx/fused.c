/* Attention and the other fused ops of onnxruntime, and those that ONNX has taken over. */
#include <math.h>

#include "models/import/onnx/onnx.h"

static sbp_expr *biased_activation(sbp_importer *im)
{
    sbp_expr *x = sbp_in(im, 0);
    return sbp_expr_activate(im, im->run->mapping->op, sbp_expr_add(im, x, sbp_in_optional(im, 1)));
}

static sbp_expr *bias_split_gelu(sbp_importer *im)
{
    sbp_expr **halves = sbp_expr_split(im, sbp_map_binary(im), -1, (sbp_numbers){0}, 2);
    return sbp_expr_mul(im, halves[0], SBP_APPLY(im, "gelu", {halves[1]}));
}

static sbp_expr *then_activation(sbp_importer *im, sbp_expr *x)
{
    sbp_numbers given = sbp_get_list(im, "activation_params");
    double alpha = given.count ? given.at[0] : sbp_get(im, "activation_alpha", 0.01);
    double beta = given.count > 1 ? given.at[1] : sbp_get(im, "activation_beta", 0.5);
    if (sbp_get_is(im, "activation", "Clip"))
        return sbp_expr_clip(im, x, alpha, beta);
    if (sbp_get_is(im, "activation", "LeakyRelu"))
        return sbp_expr_unary(im, "leaky_relu", x, alpha);
    if (sbp_get_is(im, "activation", "HardSigmoid"))
        return SBP_APPLY(im, "hard_sigmoid", {x}, .attr = {{"slope", alpha}, {"offset", beta}});
    for (const char *const *op = SBP_WORDS("relu", "tanh", "sigmoid"); *op; op++)
        if (sbp_get_is(im, "activation", *op))
            return SBP_APPLY(im, *op, {x});
    if (sbp_get_attribute(im, "activation"))
        SBP_DECLINE_WITH(im, "the activation %s", sbp_get_text(im, "activation", ""));
    return x;
}

static sbp_expr *fused_gemm(sbp_importer *im)
{
    if (sbp_is_set(im, "transBatchA") || sbp_is_set(im, "transBatchB"))
        SBP_DECLINE_WITH(im, "transBatchA or transBatchB");
    return then_activation(im, sbp_onnx_gemm(im));
}

static sbp_expr *fused_conv(sbp_importer *im)
{
    sbp_expr *y = sbp_onnx_conv(im);
    return then_activation(im, sbp_expr_add(im, y, sbp_in_optional(im, 3)));
}

static sbp_expr *group_norm(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    double channels = sbp_get(im, "channels_last", 1) != 0 ? -1 : 1;
    sbp_expr *y = sbp_expr_group_norm(im, sbp_expr_move_axis(im, x[0], channels, 1), x[1], x[2],
                                      sbp_get(im, "groups", 1), sbp_get(im, "epsilon", 1e-5));
    y = sbp_expr_move_axis(im, y, 1, channels);
    return sbp_is_set(im, "activation") ? SBP_APPLY(im, "silu", {y}) : y;
}

/* The row's value says whether it subtracts the mean, and so has a second bias. */
static sbp_expr *skip_layer_norm(sbp_importer *im)
{
    bool centers = im->run->mapping->value != 0;
    sbp_expr **x = sbp_in_range(im, 0, 3);
    sbp_expr *sum =
        sbp_expr_add(im, sbp_expr_add(im, x[0], sbp_in_optional(im, 3 + centers)), x[1]);
    sbp_out(im, 3, sum);
    return sbp_expr_layer_norm(im, sum, x[2], centers ? sbp_in_optional(im, 3) : NULL, -1,
                               sbp_get(im, "epsilon", 1e-12), centers);
}

static sbp_expr *positions_from(sbp_importer *im, double first, int64_t count)
{
    return sbp_expr_range(im, first, first + (double)count, 1, SBP_INT64);
}

static sbp_expr *embed_layer_norm(sbp_importer *im)
{
    enum { IDS, SEGMENTS, WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, GAIN, BIAS, MASK, POSITIONS };
    sbp_expr *ids = sbp_in(im, IDS);
    sbp_expr *segments = sbp_in_optional(im, SEGMENTS);
    sbp_expr *mask = sbp_in_optional(im, MASK);
    sbp_expr *positions = sbp_in_optional(im, POSITIONS);
    sbp_expr *sum = sbp_expr_gather(im, sbp_in(im, WORD_TABLE), ids, 0, 0);
    if (!positions)
        positions = positions_from(im, 0, sbp_extent_of(im, ids, 1));
    sum = sbp_expr_add(im, sum, sbp_expr_gather(im, sbp_in(im, POSITION_TABLE), positions, 0, 0));
    if (segments)
        sum = sbp_expr_add(im, sum, sbp_expr_gather(im, sbp_in(im, SEGMENT_TABLE), segments, 0, 0));
    sbp_out(im, 1,
            mask ? sbp_expr_reduce(im, "reduce_sum", mask, SBP_NUMBERS(1), false)
                 : sbp_expr_filled(im, (sbp_shape){1, {ids->shape.extent[0]}}, 0, SBP_INT32));
    sbp_out(im, 2, sum);
    sbp_expr **norm = sbp_in_range(im, GAIN, 2);
    return sbp_expr_layer_norm(im, sum, norm[0], norm[1], -1, sbp_get(im, "epsilon", 1e-12), true);
}

/* A mask is each sample's length, or has an element for each key, or for each query and key. */
static sbp_expr *scores_to_add(sbp_importer *im, const sbp_attending *a, int mask_input)
{
    sbp_expr *mask = sbp_in_optional(im, mask_input);
    int64_t keys =
        sbp_extent_of(im, a->k, -2) + (a->past[0] ? sbp_extent_of(im, a->past[0], 2) : 0);
    if (mask && mask->shape.dims == 1 && sbp_expr_elements(mask) != sbp_extent_of(im, a->q, 0))
        SBP_DECLINE_WITH(im, "a mask of starts and ends");
    if (mask && mask->shape.dims == 1)
        mask = sbp_expr_binary(im, "less", positions_from(im, 0, keys),
                               sbp_expr_unsqueeze(im, mask, SBP_NUMBERS(1)));
    if (mask)
        mask = sbp_expr_unsqueeze(im, mask, sbp_axes_from(im, 1, 5 - mask->shape.dims));
    mask = sbp_expr_mask_scores(im, mask, sbp_get(im, "mask_filter_value", -10000), a->q->dtype);
    return sbp_expr_add(im, mask, sbp_in_optional(im, 5));
}

static sbp_attending attending(sbp_importer *im, sbp_expr **qkv, sbp_expr **present)
{
    static const char *const unmapped[] = {"softcap", "past_present_share_buffer", "smooth_softmax",
                                           "sliding_window_cache"};
    for (int i = 0; i < SBP_COUNT(unmapped); i++)
        if (sbp_get(im, unmapped[i], 0) > 0)
            SBP_DECLINE_WITH(im, "%s", unmapped[i]);
    return (sbp_attending){.q = qkv[0],
                           .k = qkv[1],
                           .v = qkv[2],
                           .heads = sbp_get(im, "num_heads", sbp_get(im, "q_num_heads", 0)),
                           .key_heads = sbp_get(im, "kv_num_heads", 0),
                           .scale = sbp_get(im, "scale", 0),
                           .is_causal =
                               sbp_get(im, "unidirectional", sbp_get(im, "is_causal", 0)) != 0,
                           .present = sbp_out_is_named(im, 1) ? present : NULL};
}

static void decline_inputs_from(sbp_importer *im, int first)
{
    for (int i = first; i < sbp_in_count(im); i++)
        if (sbp_in_unchecked(im, i))
            SBP_DECLINE_WITH(im, "its input %d, %s", i, im->run->node->inputs.at[i]);
}

/* With the projection, and with keys and values stacked in one past. */
static sbp_expr *projecting_attention(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 2);
    sbp_expr *past = sbp_in_optional(im, 4);
    sbp_expr *present[2];
    if (sbp_is_set(im, "do_rotary"))
        SBP_DECLINE_WITH(im, "do_rotary");
    sbp_expr *all =
        sbp_expr_add(im, sbp_expr_matmul(im, x[0], x[1], false, false), sbp_in_optional(im, 2));
    sbp_attending a =
        attending(im, sbp_expr_split(im, all, 2, sbp_get_list(im, "qkv_hidden_sizes"), 3), present);
    for (int i = 0; past && i < 2; i++)
        a.past[i] = sbp_expr_pick(im, past, 0, i);
    a.mask = scores_to_add(im, &a, 3);
    sbp_expr *y = sbp_expr_attention(im, a);
    if (a.present)
        sbp_out(im, 1, sbp_expr_stack(im, present, 2, 0));
    return y;
}

/* With the past in the inputs from `first` on, and the present in outputs 1 and 2. */
static sbp_expr *attend_with_past(sbp_importer *im, sbp_attending a, int first, int mask_input)
{
    for (int i = 0; i < 2; i++)
        a.past[i] = sbp_in_optional(im, first + i);
    if (!a.past[0] != !a.past[1])
        SBP_REFUSE(im, "it needs both past keys and past values");
    if (mask_input)
        a.mask = scores_to_add(im, &a, mask_input);
    sbp_expr *y = sbp_expr_attention(im, a);
    for (int i = 0; a.present && i < 2; i++)
        sbp_out(im, 1 + i, a.present[i]);
    return y;
}

/* An input of five dimensions packs those that follow it. */
static sbp_expr *multi_head_attention(sbp_importer *im)
{
    sbp_expr *qkv[3];
    sbp_expr *present[2];
    sbp_expr *bias = sbp_in_optional(im, 3);
    decline_inputs_from(im, 8);
    for (int i = 0, source = 0; i < 3; i++) {
        sbp_expr *x = sbp_in(im, source);
        qkv[i] = x->shape.dims != 5 ? x
                                    : sbp_expr_view(im, sbp_expr_pick(im, x, 3, i - source),
                                                    SBP_NUMBERS(0, 0, -1), true);
        source += x->shape.dims != 5;
    }
    double start = 0;
    for (int i = 0; bias && i < 3 && qkv[i]->shape.dims == 3; i++) {
        double width = (double)qkv[i]->shape.extent[2];
        qkv[i] = sbp_expr_add(im, qkv[i], sbp_expr_cut(im, bias, 0, start, start + width));
        start += width;
    }
    return attend_with_past(im, attending(im, qkv, present), 6, 4);
}

/* `table` has cosines and sines: by position, or without `positions` by sample and position. */
static sbp_expr *rotate(sbp_importer *im, sbp_expr *x, sbp_expr **table, sbp_expr *positions,
                        double heads, bool interleaves)
{
    bool is_flat = x->shape.dims == 3;
    sbp_expr *angle[2];
    for (int i = 0; i < 2; i++)
        angle[i] = sbp_expr_unsqueeze(
            im, positions ? sbp_expr_gather(im, table[i], positions, 0, 0) : table[i],
            SBP_NUMBERS(is_flat ? -2 : -3));
    sbp_expr *y = x;
    if (is_flat && heads > 0)
        y = sbp_expr_view(im, x, SBP_NUMBERS(0, 0, heads, -1), true);
    else if (is_flat)
        y = sbp_expr_view(im, x, SBP_NUMBERS(0, 0, -1, 2 * (double)sbp_extent_of(im, table[0], -1)),
                          true);
    return sbp_expr_reshape(im, sbp_expr_rotate(im, y, angle[0], angle[1], interleaves), x->shape);
}

/* The row's value is the input with the positions. onnxruntime's may be the first position alone.
 */
static sbp_expr *rotary_embedding(sbp_importer *im)
{
    int place = (int)im->run->mapping->value;
    sbp_expr *x = sbp_in(im, 0);
    sbp_expr *positions = sbp_in_optional(im, place);
    sbp_expr **table = sbp_in_range(im, place == 1 ? 2 : 1, 2);
    double half = sbp_get(im, "rotary_embedding_dim", 0) / 2;
    for (int i = 0; i < 2 && half > 0; i++)
        table[i] = sbp_expr_cut(im, table[i], -1, 0, half);
    if (positions && positions->shape.dims < 2)
        positions = sbp_expr_add(im, positions_from(im, 0, sbp_extent_of(im, x, -2)), positions);
    return rotate(im, x, table, positions, sbp_get(im, "num_heads", 0),
                  sbp_is_set(im, "interleaved"));
}

/* Every sample is taken to fill its past, so the lengths are not read. */
static sbp_expr *group_query_attention(sbp_importer *im)
{
    const double heads[] = {sbp_get(im, "num_heads", 1), sbp_get(im, "kv_num_heads", 1)};
    sbp_expr *x = sbp_in(im, 0);
    const sbp_expr *past = sbp_in_optional(im, 3);
    sbp_expr *present[2];
    double depth = (double)sbp_extent_of(im, x, 2) / (heads[0] + 2 * heads[1]);
    sbp_expr **qkv =
        sbp_in_optional(im, 1)
            ? sbp_in_range(im, 0, 3)
            : sbp_expr_split(im, x, 2, SBP_NUMBERS(heads[0] * depth, heads[1] * depth, -1), 3);
    double seen = past ? (double)sbp_extent_of(im, past, 2) : 0;
    double total = 0;
    sbp_expr *positions = sbp_in_optional(im, 9);
    decline_inputs_from(im, 11);
    if (sbp_in_optional(im, 6) && sbp_expr_is_number(&total, im, sbp_in(im, 6)) && total <= seen)
        SBP_DECLINE_WITH(im, "one buffer for the past and the present");
    for (int i = 0; i < 2 && sbp_is_set(im, "do_rotary"); i++)
        qkv[i] = rotate(im, qkv[i], sbp_in_range(im, 7, 2),
                        positions ? positions : positions_from(im, seen, x->shape.extent[1]),
                        heads[i], sbp_is_set(im, "rotary_interleaved"));
    sbp_attending a = attending(im, qkv, present);
    a.is_causal = sbp_get(im, "causal", 1) != 0;
    a.mask = sbp_in_optional(im, 10);
    return attend_with_past(im, a, 3, 0);
}

static sbp_expr *attention(sbp_importer *im)
{
    sbp_expr *present[2];
    sbp_attending a = attending(im, sbp_in_range(im, 0, 3), present);
    const sbp_expr *past = sbp_in_optional(im, 4);
    decline_inputs_from(im, 6);
    a.mask = sbp_in_optional(im, 3);
    int64_t keys = sbp_extent_of(im, a.k, -2) + (past ? sbp_extent_of(im, past, 2) : 0);
    if (a.mask && im->file->version >= 24 && sbp_extent_of(im, a.mask, -1) < keys) {
        sbp_numbers none = sbp_numbers_new(im->arena, a.mask->shape.dims);
        sbp_numbers after = sbp_numbers_new(im->arena, none.count);
        after.at[none.count - 1] = (double)(keys - sbp_extent_of(im, a.mask, -1));
        a.mask = sbp_expr_pad(im, a.mask, none, after, "constant",
                              sbp_dtype_is_integer(a.mask->dtype) ? 0 : -INFINITY);
    }
    return attend_with_past(im, a, 4, 0);
}

#define MICROSOFT(type) "com.microsoft." type

const sbp_mapping sbp_onnx_fused[] = {
    {SBP_MAP(attention, "Attention")},
    {SBP_MAP(rotary_embedding, "RotaryEmbedding"), .value = 3},
    {SBP_MAP(rotary_embedding, MICROSOFT("RotaryEmbedding")), .value = 1},
    {SBP_MAP(projecting_attention, MICROSOFT("Attention"))},
    {SBP_MAP(multi_head_attention, MICROSOFT("MultiHeadAttention"))},
    {SBP_MAP(group_query_attention, MICROSOFT("GroupQueryAttention"))},
    {SBP_MAP(embed_layer_norm, MICROSOFT("EmbedLayerNormalization"))},
    {SBP_MAP(skip_layer_norm, MICROSOFT("SkipLayerNormalization")), .value = 1},
    {SBP_MAP(skip_layer_norm, MICROSOFT("SkipSimplifiedLayerNormalization"))},
    {SBP_MAP(group_norm, MICROSOFT("GroupNorm"))},
    {SBP_MAP(biased_activation, MICROSOFT("Gelu"), MICROSOFT("BiasGelu")), .op = "gelu"},
    {SBP_MAP(biased_activation, MICROSOFT("FastGelu")), .op = "gelu_new"},
    {SBP_MAP(bias_split_gelu, MICROSOFT("BiasSplitGelu")), .op = "add"},
    {SBP_MAP(sbp_map_fold, MICROSOFT("BiasAdd")), .op = "add"},
    {SBP_MAP(fused_gemm, MICROSOFT("FusedMatMul"), MICROSOFT("FusedGemm"))},
    {SBP_MAP(fused_conv, MICROSOFT("FusedConv"))},
    {0},
};
