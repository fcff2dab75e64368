/* The facts of a built-in model and its batch. A model of one stack is built from them, and a plan
 * file has them, so that a framework can build the same. */
#ifndef SBP_MODELS_FACTS_H
#define SBP_MODELS_FACTS_H

#include "formats/json/write.h"
#include "formats/value.h"

/* Rotary position embedding, in transformers' terms, with its defaults filled in. */
typedef struct {
    const char *type; /* NULL without RoPE; "unknown" for keys that sbp cannot make sense of */
    double base, factor;
    double original_positions;                     /* llama3 and yarn */
    double low_freq_factor, high_freq_factor;      /* llama3 */
    double beta_fast, beta_slow, attention_factor; /* yarn */
    bool truncate;                                 /* yarn */
} sbp_rope;

/* The members have the names of their keys in a plan file. */
typedef struct {
    const char *precision, *attention, *activation;
    int64_t global_batch, sequence_length;
    int64_t target_length, decoder_layers; /* of a T5; else 0 */
    int64_t layers, vocabulary, width, feed_forward, heads, key_value_heads, head_depth;
    int64_t positions; /* 0 for a T5 */
    bool gated, tied, qkv_bias, output_bias, feed_forward_bias;
    double epsilon, dropout, attention_dropout;

    /* The first release's plans have none of these, which are then zero. */
    bool has_details; /* no key */
    double embedding_dropout;
    double initializer_range;                    /* 0 for a T5 */
    int64_t relative_buckets, relative_distance; /* of a T5; else 0 */
    sbp_rope rope;
    const int64_t *windows; /* of each layer's attention, 0 for none; NULL if no layer has one */
    sbp_words departures; /* from the model that the config describes: "without its quantisation" */

    /* A plan file has none of these. */
    int64_t token_types;                           /* BERT and ALBERT */
    int64_t embedding_width, groups, group_layers; /* ALBERT */
    bool is_decoder;                               /* BERT, with a causal mask */
    bool is_bidirectional;                         /* a decoder without its causal mask */
    bool is_unscaled, is_scaled_by_layer; /* GPT-2's scores: not by depth; by the layer's number */
} sbp_model_facts;

/* As members of the open map. */
void sbp_model_facts_write(sbp_json *json, const sbp_model_facts *facts);

sbp_status sbp_model_facts_read(sbp_model_facts *out, sbp_arena *arena, const sbp_value *map,
                                sbp_error *err);

#endif
