#include "models/families/family.h"

#include <string.h>

#define DECODER_ONLY                                                                               \
    .is_decoder_only = true, .classes = {"ForCausalLM", "LMHeadModel"},                            \
    .parts = "decoder and output head"
#define ENCODER_ONLY                                                                               \
    .heads_key = "model.num_attention_heads", .positions_key = "model.max_position_embeddings",    \
    .classes = {"ForPreTraining"},                                                                 \
    .parts = "encoder, pooler, and the heads for tokens and for sentences"

const sbp_architecture sbp_t5_architecture = {.heads_key = "model.num_heads",
                                              .classes = {"ForConditionalGeneration", "WithLMHead"},
                                              .parts = "encoder, decoder and output head"};
const sbp_architecture sbp_gpt2_architecture = {.add = sbp_gpt2,
                                                .heads_key = "model.n_head",
                                                .positions_key = "model.n_positions",
                                                DECODER_ONLY};
const sbp_architecture sbp_llama_architecture = {
    .add = sbp_llama, .has_rope = true, .heads_key = "model.num_attention_heads", DECODER_ONLY};
const sbp_architecture sbp_bert_architecture = {.add = sbp_bert, ENCODER_ONLY};
const sbp_architecture sbp_albert_architecture = {.add = sbp_albert, ENCODER_ONLY};

/* clang-format off */
#define LIKE_T5 .d_model = 512, .d_kv = 64, .relative_attention_num_buckets = 32, \
    .relative_attention_max_distance = 128, .dropout_rate = 0.1, .layer_norm_epsilon = 1e-6, \
    .initializer_factor = 1
#define LIKE_GPT2 .layers = 12, .tied = true, .qkv_bias = true, .output_bias = true, \
    .feed_forward_bias = true
#define LIKE_BERT LIKE_GPT2, .positions = 512, .token_types = 2, .groups = 1, .group_layers = 1, \
    .epsilon = 1e-12
#define LIKE_LLAMA .width = 4096, .layers = 32, .heads = 32, .epsilon = 1e-6, .gated = true, \
    .activation = "silu"
#define DROPOUT(rate) .embedding_dropout = (rate), .attention_dropout = (rate), .dropout = (rate)

/* A size that is 0 follows from the others, as in transformers. */
static const sbp_family families[] = {
    {.name = "t5", .architecture = &sbp_t5_architecture, .keys = SBP_KEYS_T5,
     .t5 = {LIKE_T5, .vocab_size = 32128, .d_ff = 2048, .num_heads = 8, .num_layers = 6,
            .num_decoder_layers = 6, .dense_act_fn = "relu", .tie_word_embeddings = true,
            .scale_decoder_outputs = true}},
    {.name = "mt5", .architecture = &sbp_t5_architecture, .keys = SBP_KEYS_T5,
     .t5 = {LIKE_T5, .vocab_size = 250112, .d_ff = 1024, .num_heads = 6, .num_layers = 8,
            .num_decoder_layers = 8, .dense_act_fn = "gelu_new", .is_gated_act = true}},
    {.name = "gpt2", .architecture = &sbp_gpt2_architecture, .keys = SBP_KEYS_GPT2,
     .facts = {LIKE_GPT2, DROPOUT(0.1), .vocabulary = 50257, .width = 768, .heads = 12,
               .positions = 1024, .epsilon = 1e-5, .activation = "gelu_new"}},
    {.name = "llama", .architecture = &sbp_llama_architecture,
     .keys = SBP_KEYS_LLAMA | SBP_KEYS_BIASES,
     .facts = {LIKE_LLAMA, .vocabulary = 32000, .feed_forward = 11008, .positions = 2048}},
    {.name = "mistral", .architecture = &sbp_llama_architecture,
     .keys = SBP_KEYS_LLAMA | SBP_KEYS_LAYER_TYPES, .window = 4096,
     .facts = {LIKE_LLAMA, .vocabulary = 32000, .feed_forward = 14336, .positions = 131072,
               .key_value_heads = 8}},
    {.name = "qwen2", .architecture = &sbp_llama_architecture,
     .keys = SBP_KEYS_LLAMA | SBP_KEYS_LAYER_TYPES | SBP_KEYS_WINDOW_SWITCH,
     .window = 4096, .full_layers = 28,
     .facts = {LIKE_LLAMA, .vocabulary = 151936, .feed_forward = 22016, .positions = 32768,
               .key_value_heads = 32, .qkv_bias = true}},
    {.name = "bert", .architecture = &sbp_bert_architecture,
     .keys = SBP_KEYS_BERT | SBP_KEYS_IS_DECODER,
     .facts = {LIKE_BERT, DROPOUT(0.1), .vocabulary = 30522, .width = 768, .heads = 12,
               .feed_forward = 3072, .activation = "gelu"}},
    {.name = "albert", .architecture = &sbp_albert_architecture,
     .keys = SBP_KEYS_BERT | SBP_KEYS_ALBERT,
     .facts = {LIKE_BERT, .vocabulary = 30000, .width = 4096, .heads = 64,
               .feed_forward = 16384, .embedding_width = 128, .activation = "gelu_new"}},
};
/* clang-format on */

const sbp_family *sbp_family_at(int index)
{
    return index < SBP_COUNT(families) ? &families[index] : NULL;
}

const sbp_family *sbp_family_find(const char *name)
{
    int f = 0;
    while (f < SBP_COUNT(families) && strcmp(families[f].name, name) != 0)
        f++;
    return sbp_family_at(f);
}
