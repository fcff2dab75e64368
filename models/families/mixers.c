/* The ways in which a decoder's layer mixes positions: attention with separate, packed or latent
 * projections, and gated linear attention. */
#include "models/families/decoder.h"
#include "models/families/rope.h"

enum { Q, K, V };

static sbp_dim plain(int64_t extent)
{
    return (sbp_dim){extent, SBP_ROLE_NONE};
}

static int as_heads(const sbp_stack *s, const char *module, int x, int64_t heads, int64_t depth)
{
    return sbp_build_reshape(&s->b, sbp_build_name(&s->b, module, "heads"), x,
                             (sbp_shape){4, {s->b.batch.samples, s->length, heads, depth}});
}

static int split(const sbp_stack *s, const char *module, int x, int64_t at)
{
    return SBP_BUILD(&s->b, "split", sbp_build_name(&s->b, module, "split"), SBP_FROM(x),
                     .attr = {{"at", (double)at}});
}

/* RoPE and the norms on a head, of the queries or the keys. Latent attention turns each head's end.
 */
static int shape_heads(const sbp_stack *s, const char *module, const char *name, int which, int x)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    const sbp_layer_spec *layer = sbp_stack_layer(s);
    if (m->qk_norm == SBP_QK_NORM_HEADS)
        x = sbp_decoder_norm(s, sbp_build_name(&s->b, module, which == Q ? "q_norm" : "k_norm"), x,
                             plain(m->head_depth));
    if (!layer->has_rope && which == Q && m->temperature > 0)
        return SBP_BUILD(
            b, "position_scale", sbp_build_name(&s->b, name, "tempered"), SBP_FROM(x),
            .attr = {{"scale", m->temperature}, {"period", (double)m->temperature_period}});
    if (!layer->has_rope)
        return x;
    const sbp_rope *rope =
        layer->mixer == SBP_MIXER_SLIDING && m->local_rope.type ? &m->local_rope : &m->rope;
    int64_t pairs = sbp_rope_pairs(m);
    x = SBP_BUILD(
        b, "rotary", sbp_build_name(&s->b, name, "rotary"), SBP_FROM(x),
        .attr = {{"interleaved", m->interleaves_rope},
                 {"first", (double)m->latent.plain_depth},
                 {"depth", (double)sbp_min(2 * pairs, m->head_depth - m->latent.plain_depth)},
                 {"gain", rope->attention_factor}});
    if (x >= 0)
        SBP_END(b->graph->ops)[-1].table = sbp_rope_frequencies(b->graph, rope, m);
    if (m->qk_norm == SBP_QK_NORM_BARE)
        x = SBP_BUILD(b, "rms_norm", sbp_build_name(&s->b, name, "norm"), SBP_FROM(x),
                      .attr = {{"epsilon", m->epsilon}});
    return x;
}

/* Returns the gate of the output, which the queries' projection also makes; or -1. */
static int project_apart(int qkv[3], const sbp_stack *s, const char *module, int x)
{
    static const char *const names[] = {"q_proj", "k_proj", "v_proj"};
    const sbp_model_facts *m = s->model;
    int gate = -1;
    for (int i = Q; i <= V; i++) {
        const char *name = sbp_build_name(&s->b, module, names[i]);
        int64_t heads = i == Q ? m->heads : m->key_value_heads;
        bool has_gate = i == Q && m->gates_attention;
        int64_t depth = has_gate ? 2 * m->head_depth : m->head_depth;
        int own = sbp_stack_linear(s, name, x, (sbp_dim){heads * depth, SBP_ROLE_HEADS}, s->width,
                                   m->qkv_bias);
        if (i != V && m->qk_norm == SBP_QK_NORM_WIDTH)
            own = sbp_decoder_norm(s, sbp_build_name(&s->b, module, i == Q ? "q_norm" : "k_norm"),
                                   own, plain(heads * depth));
        own = as_heads(s, name, own, heads, depth);
        if (has_gate) {
            own = split(s, name, own, m->head_depth);
            gate = sbp_later_output(own, 1);
        }
        qkv[i] = i == V ? own : shape_heads(s, module, name, i, own);
    }
    return gate;
}

/* The rows go group by group. GPT-NeoX, BLOOM and Falcon store them so, and the others store all
 * queries first. */
static void project_packed(int qkv[3], const sbp_stack *s, const char *module, int x)
{
    const sbp_model_facts *m = s->model;
    const char *name = sbp_build_name(&s->b, module, m->names->qkv);
    int64_t queries = m->heads / m->key_value_heads;
    x = sbp_stack_linear(s, name, x, sbp_stack_heads(s, m->heads + 2 * m->key_value_heads),
                         s->width, m->qkv_bias);
    x = SBP_BUILD(&s->b, "split_heads", sbp_build_name(&s->b, name, "heads"), SBP_FROM(x),
                  .attr = {{"depth", (double)m->head_depth},
                           {"value_depth", (double)m->head_depth},
                           {"queries", (double)queries}});
    qkv[Q] = shape_heads(s, module, sbp_build_name(&s->b, module, "query"), Q, x);
    qkv[K] =
        shape_heads(s, module, sbp_build_name(&s->b, module, "key"), K, sbp_later_output(x, K));
    qkv[V] = sbp_later_output(x, V);
}

/* transformers gives these the default epsilon, whatever the config says. */
static int latent_norm(const sbp_stack *s, const char *module, int x, int64_t rank)
{
    int gain = sbp_stack_weight(s, module, plain(rank), (sbp_dim){0});
    return sbp_build_binary(&s->b, "rms_norm", module, x, gain);
}

/* DeepSeek's multi-head latent attention. All heads share the part of a key that RoPE turns. */
static void project_latent(int qkv[3], const sbp_stack *s, const char *module, int x)
{
    const sbp_model_facts *m = s->model;
    const sbp_latent_facts *l = &m->latent;
    const char *name = sbp_build_name(&s->b, module, l->query_rank ? "q_b_proj" : "q_proj");
    int q = x;
    if (l->query_rank) {
        q = sbp_stack_linear(s, sbp_build_name(&s->b, module, "q_a_proj"), x, plain(l->query_rank),
                             s->width, m->qkv_bias);
        q = latent_norm(s, sbp_build_name(&s->b, module, "q_a_layernorm"), q, l->query_rank);
    }
    q = sbp_stack_linear(s, name, q, sbp_stack_heads(s, m->heads),
                         l->query_rank ? plain(l->query_rank) : s->width, false);
    qkv[Q] = shape_heads(s, module, name, Q, as_heads(s, name, q, m->heads, m->head_depth));

    name = sbp_build_name(&s->b, module, "kv_a_proj_with_mqa");
    x = sbp_stack_linear(s, name, x, plain(l->key_rank + l->rope_depth), s->width, m->qkv_bias);
    int latent = split(s, name, x, l->key_rank);
    int64_t depth = l->plain_depth + m->value_depth;
    name = sbp_build_name(&s->b, module, "kv_b_proj");
    x = latent_norm(s, sbp_build_name(&s->b, module, "kv_a_layernorm"), latent, l->key_rank);
    x = sbp_stack_linear(s, name, x, (sbp_dim){m->heads * depth, SBP_ROLE_HEADS},
                         plain(l->key_rank), false);
    x = split(s, name, as_heads(s, name, x, m->heads, depth), l->plain_depth);
    qkv[V] = sbp_later_output(x, 1);
    name = sbp_build_name(&s->b, module, "key");
    x = sbp_build_binary(&s->b, "extend_heads", name, x, sbp_later_output(latent, 1));
    qkv[K] = shape_heads(s, module, name, K, x);
}

static int attention(const sbp_stack *s, const char *module, int x)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    const sbp_dim width = {m->heads * m->value_depth, SBP_ROLE_HEADS};
    int qkv[3];
    int gate = -1;
    if (m->latent.key_rank)
        project_latent(qkv, s, module, x);
    else if (m->names->qkv)
        project_packed(qkv, s, module, x);
    else
        gate = project_apart(qkv, s, module, x);
    x = sbp_stack_attend(s, module, qkv, true);
    if (m->gates_attention) {
        gate = sbp_build_reshape(b, sbp_build_name(&s->b, module, "gate.merge"), gate,
                                 (sbp_shape){3, {b->batch.samples, s->length, width.extent}});
        gate = sbp_build_unary(b, "sigmoid", sbp_build_name(&s->b, module, "gate"), gate);
        x = sbp_build_binary(b, "mul", sbp_build_name(&s->b, module, "gated"), x, gate);
    }
    return sbp_stack_linear(s, sbp_build_name(&s->b, module, m->names->output), x, s->width, width,
                            m->output_bias);
}

static int log_decay(const sbp_stack *s, const char *module, int x, sbp_dim heads)
{
    const sbp_builder *b = &s->b;
    const char *name = sbp_build_name(&s->b, module, "in_proj_a");
    x = sbp_stack_linear(s, name, x, heads, s->width, false);
    x = sbp_build_binary(
        b, "add", sbp_build_name(&s->b, name, "biased"), x,
        sbp_build_parameter(b, sbp_build_name(&s->b, module, "dt_bias"), heads, (sbp_dim){0}));
    return sbp_build_binary(
        b, "log_decay", sbp_build_name(&s->b, module, "decay"), x,
        sbp_build_parameter(b, sbp_build_name(&s->b, module, "A_log"), heads, (sbp_dim){0}));
}

/* Qwen3.5's Gated DeltaNet. Its channels go group by group, as in project_packed(). */
static int linear_attention(const sbp_stack *s, const char *module, int x)
{
    const sbp_builder *b = &s->b;
    const sbp_linear_facts *l = &s->model->linear;
    const sbp_dim heads = {l->value_heads, SBP_ROLE_HEADS};
    const sbp_dim values = {l->value_heads * l->value_depth, SBP_ROLE_HEADS};
    const sbp_dim channels = {2 * l->key_heads * l->key_depth + values.extent, SBP_ROLE_HEADS};
    const char *conv = sbp_build_name(&s->b, module, "conv1d");
    const char *z = sbp_build_name(&s->b, module, "in_proj_z");
    const char *norm = sbp_build_name(&s->b, module, "norm");
    int64_t per_group = l->value_heads / l->key_heads;
    int gate = as_heads(s, z, sbp_stack_linear(s, z, x, values, s->width, false), l->value_heads,
                        l->value_depth);
    int strength =
        sbp_stack_linear(s, sbp_build_name(&s->b, module, "in_proj_b"), x, heads, s->width, false);
    int decay = log_decay(s, module, x, heads);
    x = sbp_stack_linear(s, sbp_build_name(&s->b, module, "in_proj_qkv"), x, channels, s->width,
                         false);
    int filters = sbp_build_stacked(b, sbp_build_name(&s->b, conv, "weight"), channels, plain(1),
                                    plain(l->taps));

    int first_op = b->graph->ops.count;
    x = SBP_BUILD(b, "causal_conv", conv, SBP_FROM(x, filters, s->mask));
    x = sbp_build_unary(b, s->model->activation, sbp_build_name(&s->b, conv, "act"), x);
    x = SBP_BUILD(b, "split_heads", sbp_build_name(&s->b, conv, "heads"), SBP_FROM(x),
                  .attr = {{"depth", (double)l->key_depth},
                           {"value_depth", (double)l->value_depth},
                           {"values", (double)per_group}});
    x = SBP_BUILD(
        b, "gated_delta", sbp_build_name(&s->b, module, "delta"),
        SBP_FROM(x, sbp_later_output(x, K), sbp_later_output(x, V), decay, strength, s->mask));
    sbp_graph_end_zone(b->graph, first_op, SBP_ZONE_RECURRENCE);

    int gain = sbp_stack_weight(s, norm, plain(l->value_depth), (sbp_dim){0});
    x = SBP_BUILD(b, "rms_norm", norm, SBP_FROM(x, gain), .attr = {{"epsilon", s->model->epsilon}});
    gate = sbp_build_unary(b, "silu", sbp_build_name(&s->b, z, "act"), gate);
    x = sbp_build_binary(b, "mul", sbp_build_name(&s->b, module, "gated"), x, gate);
    x = sbp_build_reshape(b, sbp_build_name(&s->b, module, "merge"), x,
                          (sbp_shape){3, {b->batch.samples, s->length, values.extent}});
    return sbp_stack_linear(s, sbp_build_name(&s->b, module, "out_proj"), x, s->width, values,
                            false);
}

int sbp_decoder_mix(const sbp_stack *s, const char *layer, int x)
{
    if (sbp_stack_layer(s)->mixer == SBP_MIXER_LINEAR)
        return linear_attention(s, sbp_build_name(&s->b, layer, "linear_attn"), x);
    return attention(s, sbp_build_name(&s->b, layer, s->model->names->sublayer[0]), x);
}
