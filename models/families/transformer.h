/* The models that are one stack of layers, with their pretraining losses, as Hugging Face
 * transformers defines them. */
#ifndef SBP_MODELS_FAMILIES_TRANSFORMER_H
#define SBP_MODELS_FAMILIES_TRANSFORMER_H

#include "models/facts.h"
#include "models/families/build.h"

/* A model on its way into a graph. */
typedef struct {
    sbp_builder b;
    const sbp_model_facts *model;
    sbp_dim width, feed_forward, vocabulary;
    int64_t length;
    int mask; /* a tensor */
} sbp_stack;

/* Each adds a whole model, and returns its loss. */
typedef int sbp_stack_builder(const sbp_stack *s);
sbp_stack_builder sbp_gpt2, sbp_decoder, sbp_bert, sbp_albert, sbp_roberta;

/* That of the layer which is being built, since those before it have ended. */
static inline const sbp_layer_spec *sbp_stack_layer(const sbp_stack *s)
{
    return &s->model->layer[s->b.graph->layers];
}

/* The modules that they are made of. Parameters are MODULE.weight and MODULE.bias. */

static inline sbp_dim sbp_stack_heads(const sbp_stack *s, int64_t heads)
{
    return (sbp_dim){heads * s->model->head_depth, SBP_ROLE_HEADS};
}

int sbp_stack_weight(const sbp_stack *s, const char *module, sbp_dim rows, sbp_dim columns);
int sbp_stack_bias(const sbp_stack *s, const char *module, sbp_dim out);
int sbp_stack_add_bias(const sbp_stack *s, const char *module, int x, sbp_dim out);
int sbp_stack_linear(const sbp_stack *s, const char *module, int x, sbp_dim out, sbp_dim in,
                     bool has_bias);
int sbp_stack_layer_norm(const sbp_stack *s, const char *module, int x, sbp_dim width);
int sbp_stack_embed(const sbp_stack *s, const char *module, int ids, sbp_dim rows, sbp_dim width);
int sbp_stack_add_positions(const sbp_stack *s, const char *module, int x, sbp_dim width);

/* (samples, length, width) -> (samples, length, heads, depth) */
int sbp_stack_project(const sbp_stack *s, const char *module, int x, int64_t heads, bool has_bias);

/* Gives (samples, length, heads * depth). */
int sbp_stack_attend(const sbp_stack *s, const char *module, const int qkv[3], bool is_decoder);

/* `table` is the embedding's, which a tied head uses. Gives the logits. */
int sbp_stack_head(const sbp_stack *s, const char *module, int x, const char *table, sbp_dim width);
int sbp_stack_loss(const sbp_stack *s, const char *name, int logits);

#endif
