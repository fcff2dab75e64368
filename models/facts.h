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
    double score_gain; /* what DeepSeek's attention makes of mscale_all_dim */
    SBP_LIST(double)
    divisors; /* longrope: of each frequency, at the planned length. No file has it */
} sbp_rope;

/* How a layer mixes positions. The names are those of layer_types. */
typedef enum { SBP_MIXER_FULL, SBP_MIXER_SLIDING, SBP_MIXER_CHUNKED, SBP_MIXER_LINEAR } sbp_mixer;

typedef struct {
    sbp_mixer mixer;
    bool has_rope, has_experts;
} sbp_layer_spec;

typedef enum {
    SBP_QK_NORM_NONE,
    SBP_QK_NORM_HEADS, /* of each head, before RoPE */
    SBP_QK_NORM_WIDTH, /* of all heads together */
    SBP_QK_NORM_BARE   /* of each head, after RoPE and without a gain */
} sbp_qk_norm;

typedef struct {
    int64_t query_rank, key_rank;    /* without the latter, attention is not latent */
    int64_t plain_depth, rope_depth; /* of a query or a key */
} sbp_latent_facts;

typedef struct {
    int64_t key_heads, value_heads, key_depth, value_depth, taps;
} sbp_linear_facts;

typedef struct {
    int64_t count, top_k, width;
    int64_t shared_count, shared_width; /* the latter of all shared experts together */
    int64_t dense_layers, period;       /* the first layers have none, and then every so many do */
    int64_t dense_width;                /* of the other layers, if intermediate_size is not */
    int64_t groups, top_groups;
    double scale, imbalance, balance_factor;
    double limit, alpha; /* of gpt-oss's activation */
    bool by_sigmoid, normalizes, has_choice_bias, has_balance_loss;
    bool are_transposed, has_biases, weighs_inputs, has_linear_router;
} sbp_expert_facts;

typedef struct sbp_decoder_names sbp_decoder_names; /* families/decoder.h */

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

    /* Of the rest, a plan file has those that facts.c lists for a decoder. */
    int64_t extra_positions, reserved_positions; /* rows of their table past, and among, those */
    int64_t padding;     /* the id whose embedding gets no gradient, or -1 */
    int64_t token_types; /* BERT and ALBERT */
    int64_t embedding_width, groups, group_layers; /* ALBERT */
    bool is_decoder;                               /* BERT, with a causal mask */
    bool is_bidirectional;                         /* a decoder without its causal mask */
    bool is_unscaled, is_scaled_by_layer; /* GPT-2's scores: not by depth; by the layer's number */

    /* Of a decoder. A scale or a cap of 0 is none. */
    const sbp_decoder_names *names;
    const sbp_layer_spec *layer;
    int64_t window;              /* or chunk, of a local layer */
    int64_t period, full_layers; /* for the family's pattern of those */
    int64_t no_rope_period;
    sbp_rope local_rope; /* of sliding layers, if it has a type */
    double rotary_share; /* of a head */
    bool interleaves_rope;
    int64_t value_depth;
    bool rounds_depth, never_biases_output; /* GLM's heads need not fill its width */
    sbp_qk_norm qk_norm;
    double score_scale, score_cap, alibi; /* the last is a multiple of ALiBi's slopes */
    double temperature;                   /* of the queries of layers without RoPE */
    int64_t temperature_period;
    bool has_sinks, gates_attention;
    sbp_latent_facts latent;
    sbp_linear_facts linear;
    sbp_expert_facts experts;
    bool centers_norms, norm_bias, has_bare_norms;
    double gain_offset;
    bool is_parallel, shares_norm; /* both sublayers read the layer's input; through one norm */
    bool norms_after, adds_to_norm, skips_first_norm, skips_final_norm;
    bool scales_embedding; /* by the root of the width */
    double embedding_scale, residual_scale, logit_divisor, logit_cap;
    double inner_dropout;
    bool drops_embedding, drops_attention_output; /* at the residuals' rate; at attention's */
    const char *transform_activation;
    bool transform_bias, head_bias;
} sbp_model_facts;

/* As members of the open map. */
void sbp_model_facts_write(sbp_json *json, const sbp_model_facts *facts);

sbp_status sbp_model_facts_read(sbp_model_facts *out, sbp_arena *arena, const sbp_value *map,
                                sbp_error *err);

#endif
