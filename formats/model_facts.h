/* What a plan file says of its model and batch, so that another framework can build the same. */
#ifndef SBP_FORMATS_MODEL_FACTS_H
#define SBP_FORMATS_MODEL_FACTS_H

#include "formats/config.h"
#include "formats/json_write.h"
#include "models/t5.h"
#include "models/transformer.h"

/* The members have the names of their keys. */
typedef struct sbp_model_facts {
    const char *precision, *attention, *activation;
    int64_t global_batch, sequence_length;
    int64_t target_length, decoder_layers; /* of a T5; else 0 */
    int64_t layers, vocabulary, width, feed_forward, heads, key_value_heads, head_depth;
    int64_t positions; /* 0 for a T5 */
    bool gated, tied, qkv_bias, output_bias, feed_forward_bias;
    double epsilon, dropout, attention_dropout;
} sbp_model_facts;

/* All but the precision, the attention and the global batch. */
sbp_model_facts sbp_facts_of_t5(const sbp_t5 *m, const sbp_t5_batch *batch);
sbp_model_facts sbp_facts_of_transformer(const sbp_transformer *m, const sbp_config *config,
                                         int64_t length);

/* As members of the open map. */
void sbp_model_facts_write(sbp_json *json, const sbp_model_facts *facts);

sbp_status sbp_model_facts_read(sbp_model_facts *out, const sbp_value *map, sbp_error *err);

#endif
