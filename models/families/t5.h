/* T5, T5 v1.1, mT5 and umT5 with their pretraining loss, as Hugging Face transformers defines them.
 */
#ifndef SBP_MODELS_FAMILIES_T5_H
#define SBP_MODELS_FAMILIES_T5_H

#include "models/families/build.h"

/* The fields have the names of the Hugging Face config. */
typedef struct {
    int64_t vocab_size, d_model, d_kv, d_ff, num_heads, num_layers, num_decoder_layers;
    int64_t relative_attention_num_buckets, relative_attention_max_distance;
    int64_t decoder_start_token_id, pad_token_id;
    double dropout_rate, layer_norm_epsilon, initializer_factor;
    const char *dense_act_fn; /* the name of an op */
    bool is_gated_act, tie_word_embeddings, scale_decoder_outputs;
    bool has_bias_in_each_layer; /* umT5; no key sets it */
} sbp_t5;

/* Span corruption: `hidden` of `raw` tokens go, in `spans` runs, and leave `targets` to predict. */
typedef struct {
    int64_t raw, hidden, spans, targets;
} sbp_t5_spans;

/* For inputs of this many tokens, where a share of `density` is hidden. */
sbp_t5_spans sbp_t5_spans_for(int64_t source_length, double density, double mean_length);

/* Adds the model, and returns its loss. The inputs, all int32, are input_ids and attention_mask
 * (samples, source); decoder_input_ids, decoder_attention_mask and labels (samples, target); and
 * the scalar label_count, the whole step's number of labels that are not ignored. */
int sbp_t5_add(sbp_builder base, const sbp_t5 *model);

#endif
