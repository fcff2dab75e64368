/* LlamaForCausalLM. Mistral and Qwen2 differ from it only in biases, windows and defaults. */
#include "models/families/transformer.h"

static int norm(const sbp_stack *s, const char *module, int x)
{
    int gain = sbp_stack_weight(s, module, s->width, (sbp_dim){0});
    return SBP_BUILD(&s->b, "rms_norm", module, SBP_FROM(x, gain),
                     .attr = {{"epsilon", s->model->epsilon}});
}

static int attention(const sbp_stack *s, const char *module, int x)
{
    static const char *const names[] = {"q_proj", "k_proj", "v_proj"};
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    int qkv[3];
    for (int i = 0; i < 3; i++) {
        const char *name = sbp_build_name(b, module, names[i]);
        qkv[i] = sbp_stack_project(s, name, x, i ? m->key_value_heads : m->heads, m->qkv_bias);
        if (i < 2)
            qkv[i] = sbp_build_unary(b, "rotary", sbp_build_name(b, name, "rotary"), qkv[i]);
    }
    return sbp_stack_linear(s, sbp_build_name(b, module, "o_proj"),
                            sbp_stack_attend(s, module, qkv, true), s->width,
                            sbp_stack_heads(s, m->heads), m->output_bias);
}

static int feed_forward(const sbp_stack *s, const char *module, int x)
{
    const sbp_builder *b = &s->b;
    const sbp_dim wide = s->feed_forward;
    bool has_bias = s->model->feed_forward_bias;
    int gate =
        sbp_stack_linear(s, sbp_build_name(b, module, "gate_proj"), x, wide, s->width, has_bias);
    int up = sbp_stack_linear(s, sbp_build_name(b, module, "up_proj"), x, wide, s->width, has_bias);
    x = sbp_build_unary(b, s->model->activation, sbp_build_name(b, module, "act_fn"), gate);
    x = sbp_build_binary(b, "mul", sbp_build_name(b, module, "gate"), x, up);
    return sbp_stack_linear(s, sbp_build_name(b, module, "down_proj"), x, s->width, wide, has_bias);
}

static int block(const sbp_stack *s, int index, int hidden)
{
    const sbp_builder *b = &s->b;
    const char *layer = sbp_print(b->arena, "model.layers.%d", index);
    int first_op = b->graph->ops.count;
    for (int i = 0; i < 2; i++) {
        const char *module = sbp_build_name(b, layer, i ? "mlp" : "self_attn");
        int x =
            norm(s, sbp_build_name(b, layer, i ? "post_attention_layernorm" : "input_layernorm"),
                 hidden);
        x = (i ? feed_forward : attention)(s, module, x);
        hidden = sbp_build_binary(b, "add", sbp_build_name(b, module, "residual"), hidden, x);
    }
    sbp_graph_end_layer(b->graph, first_op);
    return hidden;
}

int sbp_llama(const sbp_stack *s)
{
    const char *table = "model.embed_tokens";
    int x = sbp_stack_embed(s, table, sbp_build_tokens(&s->b, "input_ids", s->length),
                            s->vocabulary, s->width);
    for (int i = 0; i < s->model->layers; i++)
        x = block(s, i, x);
    x = norm(s, "model.norm", x);
    return sbp_stack_loss(s, "loss", sbp_stack_head(s, "lm_head", x, table, s->width));
}
