/* GPT2LMHeadModel. */
#include "models/families/transformer.h"

/* GPT-2 stores a weight as (in, out). */
static int conv(const sbp_stack *s, const char *module, int x, sbp_dim in, sbp_dim out)
{
    int y = sbp_build_binary(&s->b, "matmul", module, x, sbp_stack_weight(s, module, in, out));
    return sbp_build_adapter(&s->b, module, x, sbp_stack_add_bias(s, module, y, out), out, in);
}

/* The columns of c_attn are taken head by head, (heads, 3, depth), as Megatron-LM and LiBai store
 * them. In Hugging Face's order, (3, heads, depth), no range of columns is a range of heads, so an
 * export restates such a split (report/export/placed.c). */
static int attention(const sbp_stack *s, const char *module, int x)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    const char *packed = sbp_build_name(b, module, "c_attn");
    const char *parts = sbp_build_name(b, module, "qkv");
    x = conv(s, packed, x, s->width, sbp_stack_heads(s, 3 * m->heads));
    x = sbp_build_reshape(
        b, sbp_build_name(b, packed, "heads"), x,
        (sbp_shape){5, {b->batch.samples, s->length, m->heads, 3, m->head_depth}});
    int qkv[3] = {sbp_build_unary(b, "unpack", parts, x)};
    qkv[1] = sbp_graph_find(b->graph, sbp_build_name(b, parts, "key"));
    qkv[2] = sbp_graph_find(b->graph, sbp_build_name(b, parts, "value"));
    return conv(s, sbp_build_name(b, module, "c_proj"), sbp_stack_attend(s, module, qkv, true),
                sbp_stack_heads(s, m->heads), s->width);
}

static int feed_forward(const sbp_stack *s, const char *module, int x)
{
    const sbp_builder *b = &s->b;
    x = conv(s, sbp_build_name(b, module, "c_fc"), x, s->width, s->feed_forward);
    x = sbp_build_unary(b, s->model->activation, sbp_build_name(b, module, "act"), x);
    return conv(s, sbp_build_name(b, module, "c_proj"), x, s->feed_forward, s->width);
}

static int block(const sbp_stack *s, int index, int hidden)
{
    const sbp_builder *b = &s->b;
    const char *layer = sbp_print(b->arena, "transformer.h.%d", index);
    int first_op = b->graph->ops.count;
    for (int i = 0; i < 2; i++) {
        const char *module = sbp_build_name(b, layer, i ? "mlp" : "attn");
        int x = sbp_stack_layer_norm(s, sbp_build_name(b, layer, i ? "ln_2" : "ln_1"), hidden,
                                     s->width);
        x = (i ? feed_forward : attention)(s, module, x);
        x = sbp_build_dropout(b, sbp_build_name(b, module, "dropout"), x, s->model->dropout);
        hidden = sbp_build_binary(b, "add", sbp_build_name(b, module, "residual"), hidden, x);
    }
    sbp_graph_end_layer(b->graph, first_op);
    return hidden;
}

int sbp_gpt2(const sbp_stack *s)
{
    int x = sbp_stack_embed(s, "transformer.wte", sbp_build_tokens(&s->b, "input_ids", s->length),
                            s->vocabulary, s->width);
    x = sbp_stack_add_positions(s, "transformer.wpe", x, s->width);
    x = sbp_build_dropout(&s->b, "transformer.drop", x, s->model->embedding_dropout);
    for (int i = 0; i < s->model->layers; i++)
        x = block(s, i, x);
    x = sbp_stack_layer_norm(s, "transformer.ln_f", x, s->width);
    return sbp_stack_loss(s, "loss", sbp_stack_head(s, "lm_head", x, "transformer.wte", s->width));
}
