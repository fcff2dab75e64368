/* The trunk of a decoder: embeddings, layers with their norms and residuals, and the head. */
#include "models/families/decoder.h"

/* Of a layer; it gives `x` if the layer lacks that norm. */
static int layer_norm(const sbp_stack *s, const char *layer, const char *name, int x)
{
    return name ? sbp_decoder_norm(s, sbp_build_name(&s->b, layer, name), x, s->width) : x;
}

/* What sublayer `i` adds to the residual stream. */
static int sublayer(const sbp_stack *s, const char *layer, const char *module, int i, int x,
                    int *load)
{
    const sbp_model_facts *m = s->model;
    if (i == 0)
        x = sbp_decoder_mix(s, layer, x);
    else if (sbp_stack_layer(s)->has_experts)
        x = sbp_decoder_experts(s, module, x, load);
    else
        x = sbp_decoder_feed_forward(s, module, x, m->feed_forward);
    x = layer_norm(s, layer, m->names->output_norm[i], x);
    x = sbp_build_scaled(&s->b, module, x, m->residual_scale);
    double rate = i == 0 && m->drops_attention_output ? m->attention_dropout : m->dropout;
    return sbp_build_dropout(&s->b, sbp_build_name(&s->b, module, "dropout"), x, rate);
}

static int block(const sbp_stack *s, int index, int hidden, int *load)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    const sbp_decoder_names *names = m->names;
    const char *layer = sbp_print(b->arena, "%s.%d", names->layers, index);
    int first_op = b->graph->ops.count;
    int input = hidden;
    int x = -1;
    for (int i = 0; i < 2; i++) {
        const char *module =
            names->sublayer[i] ? sbp_build_name(b, layer, names->sublayer[i]) : layer;
        bool is_normed = m->norms_after || (m->skips_first_norm && index == 0 && i == 0);
        if (i == 0 || !m->shares_norm)
            x = layer_norm(s, layer, is_normed ? NULL : names->norm[i],
                           m->is_parallel ? input : hidden);
        int change = sublayer(s, layer, module, i, x, load);
        hidden = sbp_build_binary(b, "add", sbp_build_name(b, module, "residual"),
                                  m->adds_to_norm ? x : hidden, change);
        if (m->norms_after)
            hidden = layer_norm(s, layer, names->norm[i], hidden);
    }
    sbp_graph_end_layer(b->graph, first_op);
    return hidden;
}

static sbp_dim embedding_width(const sbp_stack *s)
{
    return (sbp_dim){s->model->embedding_width, SBP_ROLE_NONE};
}

static int embed(const sbp_stack *s)
{
    const sbp_model_facts *m = s->model;
    const sbp_decoder_names *names = m->names;
    int ids = sbp_build_tokens(&s->b, "input_ids", s->length);
    int table = sbp_stack_weight(s, names->embedding, s->vocabulary, embedding_width(s));
    int x = SBP_BUILD(&s->b, "embedding", names->embedding, SBP_FROM(ids, table),
                      .attr = {{"padding", (double)m->padding}});
    x = sbp_build_scaled(&s->b, names->embedding, x, m->embedding_scale);
    if (m->embedding_width != m->width)
        x = sbp_stack_linear(s, names->project_in, x, s->width, embedding_width(s), false);
    if (names->positions)
        x = sbp_stack_add_positions(s, names->positions, x, s->width);
    if (names->embedding_norm)
        x = sbp_decoder_norm(s, names->embedding_norm, x, s->width);
    return sbp_build_dropout(&s->b, sbp_build_name(&s->b, names->embedding, "dropout"), x,
                             m->embedding_dropout);
}

static int logits(const sbp_stack *s, int x)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    const sbp_decoder_names *names = m->names;
    if (!m->norms_after && !m->skips_final_norm)
        x = sbp_decoder_norm(s, names->final_norm, x, s->width);
    if (m->embedding_width != m->width)
        x = sbp_stack_linear(s, names->project_out, x, embedding_width(s), s->width, false);
    if (names->transform) {
        x = sbp_stack_linear(s, sbp_build_name(b, names->transform, "dense"), x, s->width, s->width,
                             m->transform_bias);
        x = sbp_build_unary(b, m->transform_activation, sbp_build_name(b, names->transform, "act"),
                            x);
        x = layer_norm(s, names->transform, "norm", x);
    }
    x = sbp_stack_head(s, names->head, x, names->embedding, embedding_width(s));
    if (m->head_bias)
        x = sbp_stack_add_bias(s, names->head, x, s->vocabulary);
    if (m->logit_divisor > 0)
        x = sbp_build_scaled(&s->b, names->head, x, 1 / m->logit_divisor);
    if (m->logit_cap > 0)
        x = SBP_BUILD(b, "soft_cap", sbp_build_name(b, names->head, "capped"), SBP_FROM(x),
                      .attr = {{"cap", m->logit_cap}});
    return x;
}

int sbp_decoder(const sbp_stack *s)
{
    int load = -1;
    int x = embed(s);
    for (int i = 0; i < s->model->layers; i++)
        x = block(s, i, x, &load);
    int loss = sbp_stack_loss(s, "loss", logits(s, x));
    return load < 0 ? loss : sbp_decoder_add_balance_loss(s, loss, load);
}
