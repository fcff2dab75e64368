/* The built-in models. A family is a model_type of transformers, and an architecture the code that
 * builds it and its kin. */
#ifndef SBP_MODELS_FAMILIES_FAMILY_H
#define SBP_MODELS_FAMILIES_FAMILY_H

#include "models/families/t5.h"
#include "models/families/transformer.h"

/* The groups of config keys that a model may read (driver/config/model_keys.def). */
enum {
    SBP_KEYS_T5 = 1 << 0,
    SBP_KEYS_GPT2 = 1 << 1,
    SBP_KEYS_LLAMA = 1 << 2,
    SBP_KEYS_BERT = 1 << 3,
    SBP_KEYS_ALBERT = 1 << 4,
    SBP_KEYS_BIASES = 1 << 5,        /* attention_bias and mlp_bias */
    SBP_KEYS_LAYER_TYPES = 1 << 6,   /* which layers have the sliding window */
    SBP_KEYS_WINDOW_SWITCH = 1 << 7, /* use_sliding_window turns it on, from max_window_layers */
    SBP_KEYS_IS_DECODER = 1 << 8,
    SBP_KEYS_GRAPH = 1 << 9 /* of no family: a model file, or model.graph */
};

typedef struct {
    sbp_stack_builder *add; /* NULL for T5, which has two stacks */
    bool is_decoder_only, has_rope;
    const char *heads_key, *positions_key; /* the latter NULL if any length will do */
    const char *classes[2], *parts; /* how transformers' names for the whole model end; its parts */
} sbp_architecture;

extern const sbp_architecture sbp_t5_architecture, sbp_gpt2_architecture, sbp_llama_architecture,
    sbp_bert_architecture, sbp_albert_architecture;

typedef struct {
    const char *name;
    const sbp_architecture *architecture;
    unsigned keys;
    /* The defaults of its config class, in whichever of the two its architecture takes. */
    sbp_model_facts facts;
    sbp_t5 t5;
    int64_t window, full_layers; /* 0 if no key gives it a window; the first layers have none */
} sbp_family;

const sbp_family *sbp_family_at(int index);          /* NULL past the last */
const sbp_family *sbp_family_find(const char *name); /* or NULL */

#endif
