/* BertForPreTraining, AlbertForPreTraining and RobertaForMaskedLM. ALBERT is BERT under other
 * names, with narrow embeddings, and with layers that run several times. */
#include <inttypes.h>

#include "models/families/transformer.h"

typedef struct {
    const char *embeddings, *pooler, *sentences, *sentence_labels;
    const char *predictions, *transform, *transform_norm;
    const char *transform_activation; /* NULL for that of the layers */
    /* Inside a layer. Each pair is for attention, and for the feed-forward block. */
    const char *self, *intermediate, *dense[2], *norm[2];
    bool drops_feed_forward;
} dialect;

#define LAYERS_OF_BERT                                                                             \
    .self = "attention.self", .intermediate = "intermediate.dense",                                \
    .dense = {"attention.output.dense", "output.dense"},                                           \
    .norm = {"attention.output.LayerNorm", "output.LayerNorm"}, .drops_feed_forward = true

static const dialect bert = {
    .embeddings = "bert.embeddings",
    .pooler = "bert.pooler.dense",
    .sentences = "cls.seq_relationship",
    .sentence_labels = "next_sentence_label",
    .predictions = "cls.predictions",
    .transform = "cls.predictions.transform.dense",
    .transform_norm = "cls.predictions.transform.LayerNorm",
    LAYERS_OF_BERT,
};

static const dialect roberta = {
    .embeddings = "roberta.embeddings",
    .predictions = "lm_head",
    .transform = "lm_head.dense",
    .transform_norm = "lm_head.layer_norm",
    .transform_activation = "gelu",
    LAYERS_OF_BERT,
};

static const dialect albert = {
    .embeddings = "albert.embeddings",
    .pooler = "albert.pooler",
    .sentences = "sop_classifier.classifier",
    .sentence_labels = "sentence_order_label",
    .predictions = "predictions",
    .transform = "predictions.dense",
    .transform_norm = "predictions.LayerNorm",
    .self = "attention",
    .intermediate = "ffn",
    .dense = {"attention.dense", "ffn_output"},
    .norm = {"attention.LayerNorm", "full_layer_layer_norm"},
};

static sbp_dim embedding_width(const sbp_stack *s)
{
    return (sbp_dim){s->model->embedding_width, SBP_ROLE_NONE};
}

static int embed(const sbp_stack *s, const dialect *d)
{
    const sbp_builder *b = &s->b;
    const sbp_dim width = embedding_width(s);
    const char *types = sbp_build_name(b, d->embeddings, "token_type_embeddings");
    int x = sbp_stack_embed(s, sbp_build_name(b, d->embeddings, "word_embeddings"),
                            sbp_build_tokens(b, "input_ids", s->length), s->vocabulary, width);
    int type = sbp_stack_embed(s, types, sbp_build_tokens(b, "token_type_ids", s->length),
                               (sbp_dim){s->model->token_types, SBP_ROLE_NONE}, width);
    x = sbp_build_binary(b, "add", sbp_build_name(b, types, "added"), x, type);
    x = sbp_stack_add_positions(s, sbp_build_name(b, d->embeddings, "position_embeddings"), x,
                                width);
    x = sbp_stack_layer_norm(s, sbp_build_name(b, d->embeddings, "LayerNorm"), x, width);
    return sbp_build_dropout(b, sbp_build_name(b, d->embeddings, "dropout"), x, s->model->dropout);
}

static int attention(const sbp_stack *s, const char *module, int x)
{
    static const char *const names[] = {"query", "key", "value"};
    int qkv[3];
    for (int i = 0; i < 3; i++)
        qkv[i] =
            sbp_stack_project(s, sbp_build_name(&s->b, module, names[i]), x, s->model->heads, true);
    return sbp_stack_attend(s, module, qkv, s->model->is_decoder);
}

static int activated(const sbp_stack *s, const char *module, int x, sbp_dim out,
                     const char *function)
{
    x = sbp_stack_linear(s, module, x, out, s->width, true);
    return sbp_build_unary(&s->b, function, sbp_build_name(&s->b, module, "act"), x);
}

static int block(const sbp_stack *s, const dialect *d, const char *layer, int hidden)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    int first_op = b->graph->ops.count;
    for (int i = 0; i < 2; i++) {
        const char *dense = sbp_build_name(b, layer, d->dense[i]);
        const sbp_dim inner = i ? s->feed_forward : sbp_stack_heads(s, m->heads);
        int x = i ? activated(s, sbp_build_name(b, layer, d->intermediate), hidden, inner,
                              m->activation)
                  : attention(s, sbp_build_name(b, layer, d->self), hidden);
        x = sbp_stack_linear(s, dense, x, s->width, inner, true);
        if (i == 0 || d->drops_feed_forward)
            x = sbp_build_dropout(b, sbp_build_name(b, dense, "dropout"), x, m->dropout);
        x = sbp_build_binary(b, "add", sbp_build_name(b, dense, "residual"), hidden, x);
        hidden = sbp_stack_layer_norm(s, sbp_build_name(b, layer, d->norm[i]), x, s->width);
    }
    sbp_graph_end_layer(b->graph, first_op);
    return hidden;
}

/* An untied head has a bias of its own, and transformers keeps the tied one unused. */
static int token_loss(const sbp_stack *s, const dialect *d, int x)
{
    const sbp_builder *b = &s->b;
    const char *decoder = sbp_build_name(b, d->predictions, "decoder");
    x = activated(s, d->transform, x, embedding_width(s),
                  d->transform_activation ? d->transform_activation : s->model->activation);
    x = sbp_stack_layer_norm(s, d->transform_norm, x, embedding_width(s));
    x = sbp_stack_head(s, decoder, x, sbp_build_name(b, d->embeddings, "word_embeddings"),
                       embedding_width(s));
    sbp_build_parameter(b, sbp_build_name(b, d->predictions, "bias"), s->vocabulary, (sbp_dim){0});
    x = sbp_stack_add_bias(s, s->model->tied ? d->predictions : decoder, x, s->vocabulary);
    return sbp_stack_loss(s, d->pooler ? "loss.tokens" : "loss", x);
}

static int sentence_loss(const sbp_stack *s, const dialect *d, int x)
{
    const sbp_builder *b = &s->b;
    const sbp_tensor_spec labels = {.name = d->sentence_labels,
                                    .dtype = SBP_INT32,
                                    .shape = {1, {b->batch.samples}},
                                    .role = {SBP_ROLE_BATCH}};
    x = sbp_build_unary(b, "first_token", sbp_build_name(b, d->pooler, "first_token"), x);
    x = activated(s, d->pooler, x, s->width, "tanh");
    x = sbp_stack_linear(s, d->sentences, x, (sbp_dim){2, SBP_ROLE_NONE}, s->width, true);
    return sbp_build_loss(b, "loss.sentences", x, sbp_graph_input(b->graph, &labels),
                          "sentence_count");
}

static int loss(const sbp_stack *s, const dialect *d, int x)
{
    int sentences = sentence_loss(s, d, x);
    return sbp_build_binary(&s->b, "add", "loss", token_loss(s, d, x), sentences);
}

int sbp_bert(const sbp_stack *s)
{
    int x = embed(s, &bert);
    for (int i = 0; i < s->model->layers; i++)
        x = block(s, &bert, sbp_print(s->b.arena, "bert.encoder.layer.%d", i), x);
    return loss(s, &bert, x);
}

int sbp_roberta(const sbp_stack *s)
{
    int x = embed(s, &roberta);
    for (int i = 0; i < s->model->layers; i++)
        x = block(s, &roberta, sbp_print(s->b.arena, "roberta.encoder.layer.%d", i), x);
    return token_loss(s, &roberta, x);
}

int sbp_albert(const sbp_stack *s)
{
    const sbp_model_facts *m = s->model;
    sbp_stack pass = *s;
    int x = sbp_stack_linear(s, "albert.encoder.embedding_hidden_mapping_in", embed(s, &albert),
                             s->width, embedding_width(s), true);
    for (int i = 0; i < m->layers; i++) {
        pass.b.op_prefix = sbp_print(s->b.arena, "pass.%d", i);
        for (int inner = 0; inner < m->group_layers; inner++)
            x = block(&pass, &albert,
                      sbp_print(s->b.arena,
                                "albert.encoder.albert_layer_groups.%" PRId64 ".albert_layers.%d",
                                i * m->groups / m->layers, inner),
                      x);
    }
    return loss(s, &albert, x);
}
