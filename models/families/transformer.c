#include "models/families/transformer.h"

#include <math.h>

int sbp_stack_weight(const sbp_stack *s, const char *module, sbp_dim rows, sbp_dim columns)
{
    return sbp_build_parameter(&s->b, sbp_build_name(&s->b, module, "weight"), rows, columns);
}

int sbp_stack_bias(const sbp_stack *s, const char *module, sbp_dim out)
{
    return sbp_build_parameter(&s->b, sbp_build_name(&s->b, module, "bias"), out, (sbp_dim){0});
}

int sbp_stack_add_bias(const sbp_stack *s, const char *module, int x, sbp_dim out)
{
    return sbp_build_binary(&s->b, "add", sbp_build_name(&s->b, module, "biased"), x,
                            sbp_stack_bias(s, module, out));
}

int sbp_stack_linear(const sbp_stack *s, const char *module, int x, sbp_dim out, sbp_dim in,
                     bool has_bias)
{
    int y = sbp_build_binary(&s->b, "linear", module, x, sbp_stack_weight(s, module, out, in));
    if (has_bias)
        y = sbp_stack_add_bias(s, module, y, out);
    return sbp_build_adapter(&s->b, module, x, y, out, in);
}

int sbp_stack_layer_norm(const sbp_stack *s, const char *module, int x, sbp_dim width)
{
    int gain = sbp_stack_weight(s, module, width, (sbp_dim){0});
    int shift = sbp_stack_bias(s, module, width);
    return SBP_BUILD(&s->b, "layer_norm", module, SBP_FROM(x, gain, shift),
                     .attr = {{"epsilon", s->model->epsilon}});
}

int sbp_stack_embed(const sbp_stack *s, const char *module, int ids, sbp_dim rows, sbp_dim width)
{
    return sbp_build_binary(&s->b, "embedding", module, ids,
                            sbp_stack_weight(s, module, rows, width));
}

int sbp_stack_add_positions(const sbp_stack *s, const char *module, int x, sbp_dim width)
{
    const sbp_tensor_spec ids = {.name = "position_ids",
                                 .dtype = SBP_INT32,
                                 .shape = {1, {s->length}},
                                 .role = {SBP_ROLE_SEQUENCE}};
    int positions = sbp_stack_embed(
        s, module, sbp_graph_input(s->b.graph, &ids),
        (sbp_dim){s->model->positions + s->model->extra_positions, SBP_ROLE_NONE}, width);
    return sbp_build_binary(&s->b, "add", sbp_build_name(&s->b, module, "added"), x, positions);
}

int sbp_stack_project(const sbp_stack *s, const char *module, int x, int64_t heads, bool has_bias)
{
    x = sbp_stack_linear(s, module, x, sbp_stack_heads(s, heads), s->width, has_bias);
    return sbp_build_reshape(
        &s->b, sbp_build_name(&s->b, module, "heads"), x,
        (sbp_shape){4, {s->b.batch.samples, s->length, heads, s->model->head_depth}});
}

/* A window or a chunk that hides nothing is left out, so that its layer is like those without. */
static int64_t reach_of(const sbp_stack *s, sbp_mixer mixer)
{
    const sbp_model_facts *m = s->model;
    return sbp_stack_layer(s)->mixer == mixer && m->window < s->length ? m->window : 0;
}

static double scale_of(const sbp_model_facts *m, int layer)
{
    double scale = m->is_unscaled ? 1 : 1 / sqrt((double)m->head_depth);
    if (m->score_scale > 0)
        scale = m->score_scale;
    if (m->latent.key_rank)
        scale *= m->rope.score_gain;
    return m->is_scaled_by_layer ? scale / (layer + 1) : scale;
}

int sbp_stack_attend(const sbp_stack *s, const char *module, const int qkv[3], bool is_decoder)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    sbp_attention_spec spec = {.q = qkv[0],
                               .k = qkv[1],
                               .v = qkv[2],
                               .q_segments = s->mask,
                               .k_segments = s->mask,
                               .bias = -1,
                               .has_sinks = m->has_sinks,
                               .causal = is_decoder && !m->is_bidirectional,
                               .dropout = m->attention_dropout,
                               .scale = scale_of(m, b->graph->layers),
                               .window = reach_of(s, SBP_MIXER_SLIDING),
                               .chunk = reach_of(s, SBP_MIXER_CHUNKED),
                               .cap = m->score_cap,
                               .alibi = m->alibi};
    if (m->has_sinks)
        spec.bias = sbp_build_parameter(b, sbp_build_name(b, module, "sinks"),
                                        (sbp_dim){m->heads, SBP_ROLE_HEADS}, (sbp_dim){0});
    int heads = sbp_build_attention(b, sbp_build_name(b, module, "attention"), spec);
    return sbp_build_reshape(
        b, sbp_build_name(b, module, "merge"), heads,
        (sbp_shape){3, {b->batch.samples, s->length, m->heads * m->value_depth}});
}

int sbp_stack_head(const sbp_stack *s, const char *module, int x, const char *table, sbp_dim width)
{
    int y = sbp_build_binary(
        &s->b, "linear", module, x,
        sbp_stack_weight(s, s->model->tied ? table : module, s->vocabulary, width));
    return sbp_build_head_adapter(&s->b, module, x, y, s->vocabulary, width);
}

int sbp_stack_loss(const sbp_stack *s, const char *name, int logits)
{
    return sbp_build_loss(&s->b, name, logits, sbp_build_tokens(&s->b, "labels", s->length),
                          "label_count");
}
