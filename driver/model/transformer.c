/* From Hugging Face's keys, and the defaults of its config classes, to an sbp_transformer. */
#include <inttypes.h>

#include "driver/request.h"

/* These expect `config` in scope. */
#define COUNT(key, fallback) sbp_config_integer(config, "model." key, fallback)
#define NUMBER(key, fallback) sbp_config_number(config, "model." key, fallback)

static const char *activation(const sbp_config *config, const char *key, const char *fallback)
{
    const sbp_setting *setting = sbp_config_get(config, key);
    return setting ? sbp_activation_op(setting->text) : fallback;
}

static sbp_transformer read_gpt2(const sbp_config *config)
{
    return (sbp_transformer){
        .vocabulary = COUNT("vocab_size", 50257),
        .width = COUNT("n_embd", 768),
        .feed_forward = COUNT("n_inner", 4 * COUNT("n_embd", 768)),
        .layers = COUNT("n_layer", 12),
        .positions = COUNT("n_positions", 1024),
        .heads = COUNT("n_head", 12),
        .embedding_dropout = NUMBER("embd_pdrop", 0.1),
        .attention_dropout = NUMBER("attn_pdrop", 0.1),
        .residual_dropout = NUMBER("resid_pdrop", 0.1),
        .epsilon = NUMBER("layer_norm_epsilon", 1e-5),
        .activation = activation(config, "model.activation_function", "gelu_new"),
        .is_tied = COUNT("tie_word_embeddings", true),
        .is_unscaled = !COUNT("scale_attn_weights", true),
        .is_scaled_by_layer = COUNT("scale_attn_by_inverse_layer_idx", false),
    };
}

static sbp_transformer read_llama(const sbp_config *config, sbp_model_type type)
{
    static const struct {
        int64_t vocabulary, feed_forward, positions, key_value_heads;
    } defaults[] = {[SBP_MODEL_LLAMA] = {.vocabulary = 32000,
                                         .feed_forward = 11008,
                                         .positions = 2048,
                                         .key_value_heads = 0},
                    [SBP_MODEL_MISTRAL] = {.vocabulary = 32000,
                                           .feed_forward = 14336,
                                           .positions = 131072,
                                           .key_value_heads = 8},
                    [SBP_MODEL_QWEN2] = {.vocabulary = 151936,
                                         .feed_forward = 22016,
                                         .positions = 32768,
                                         .key_value_heads = 32}};
    bool is_llama = type == SBP_MODEL_LLAMA;
    bool has_bias = is_llama && COUNT("attention_bias", false);
    /* Where the key is null, or Llama's is absent, settle_heads() makes them as many as the heads.
     */
    int64_t shared = sbp_config_get_null(config, "model.num_key_value_heads")
                         ? 0
                         : defaults[type].key_value_heads;
    return (sbp_transformer){
        .vocabulary = COUNT("vocab_size", defaults[type].vocabulary),
        .width = COUNT("hidden_size", 4096),
        .feed_forward = COUNT("intermediate_size", defaults[type].feed_forward),
        .layers = COUNT("num_hidden_layers", 32),
        .positions = COUNT("max_position_embeddings", defaults[type].positions),
        .heads = COUNT("num_attention_heads", 32),
        .key_value_heads = COUNT("num_key_value_heads", shared),
        .head_depth = COUNT("head_dim", 0),
        .attention_dropout = NUMBER("attention_dropout", 0),
        .epsilon = NUMBER("rms_norm_eps", 1e-6),
        .activation = activation(config, "model.hidden_act", "silu"),
        .is_tied = COUNT("tie_word_embeddings", false),
        .has_qkv_bias = has_bias || type == SBP_MODEL_QWEN2,
        .has_output_bias = has_bias,
        .has_feed_forward_bias = is_llama && COUNT("mlp_bias", false),
    };
}

static sbp_transformer read_bert(const sbp_config *config, bool is_albert)
{
    int64_t width = COUNT("hidden_size", is_albert ? 4096 : 768);
    return (sbp_transformer){
        .vocabulary = COUNT("vocab_size", is_albert ? 30000 : 30522),
        .width = width,
        .feed_forward = COUNT("intermediate_size", is_albert ? 16384 : 3072),
        .layers = COUNT("num_hidden_layers", 12),
        .positions = COUNT("max_position_embeddings", 512),
        .heads = COUNT("num_attention_heads", is_albert ? 64 : 12),
        .token_types = COUNT("type_vocab_size", 2),
        .embedding_width = is_albert ? COUNT("embedding_size", 128) : width,
        .groups = COUNT("num_hidden_groups", 1),
        .group_layers = COUNT("inner_group_num", 1),
        .attention_dropout = NUMBER("attention_probs_dropout_prob", is_albert ? 0 : 0.1),
        .residual_dropout = NUMBER("hidden_dropout_prob", is_albert ? 0 : 0.1),
        .epsilon = NUMBER("layer_norm_eps", 1e-12),
        .activation = activation(config, "model.hidden_act", is_albert ? "gelu_new" : "gelu"),
        .is_tied = COUNT("tie_word_embeddings", true),
        .is_decoder = COUNT("is_decoder", false),
    };
}

/* Names the numbers of heads that share the key-value heads equally, and leave rotary embeddings an
 * even depth. */
static sbp_status refuse_heads(const sbp_transformer *m, const sbp_config *config, sbp_error *err)
{
    enum { MOST_OFFERED = 16, MOST_HEADS = 1 << 20 };
    const char *key = sbp_heads_key(config);
    int64_t step = sbp_max(1, m->key_value_heads);
    int64_t least_depth = sbp_config_model(config) & SBP_FOR_LLAMA ? 2 : 1;
    int64_t offered[MOST_OFFERED];
    int count = 0;
    for (int64_t heads = step; heads <= sbp_min(m->width, MOST_HEADS) && count < MOST_OFFERED;
         heads += step)
        if (m->width % (heads * least_depth) == 0)
            offered[count++] = heads;
    sbp_text fix = {0};
    sbp_text_add(&fix, "%s%s", count ? key : "model.head_dim", count ? " to " : "");
    for (int i = 0; i < count; i++) {
        sbp_text_add_option(&fix, i, count, "");
        sbp_text_add(&fix, "%" PRId64, offered[i]);
    }
    return SBP_BAD_INPUT(err,
                         "%s: a width of %" PRId64 " does not make %" PRId64 " equal heads; set %s",
                         sbp_config_where(config, key), m->width, m->heads, fix.text);
}

static sbp_status settle_heads(sbp_transformer *m, const sbp_config *config, sbp_error *err)
{
    const char *shared = "model.num_key_value_heads";
    if (!m->head_depth && m->width % m->heads)
        return refuse_heads(m, config, err);
    m->head_depth = m->head_depth ? m->head_depth : m->width / m->heads;
    m->key_value_heads = m->key_value_heads ? m->key_value_heads : m->heads;
    if (m->heads % m->key_value_heads)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " heads cannot share %" PRId64
                             " key-value heads equally; set %s to %s",
                             sbp_config_where(config, shared), m->heads, m->key_value_heads, shared,
                             sbp_divisors_text(m->heads, 1).text);
    return SBP_OK;
}

static sbp_status check_megatron(const sbp_transformer *m, const sbp_config *config, sbp_error *err)
{
    const struct {
        const char *key;
        bool is_unusual;
    } kinds[] = {
        {"model.is_decoder", m->is_decoder},
        {"model.is_causal", m->is_bidirectional && !(sbp_config_model(config) & SBP_FOR_BERT)},
        {"model.scale_attn_weights", m->is_unscaled},
        {"model.scale_attn_by_inverse_layer_idx", m->is_scaled_by_layer}};
    for (int k = 0; k < SBP_COUNT(kinds); k++) {
        const sbp_setting *setting = sbp_config_get(config, kinds[k].key);
        if (kinds[k].is_unusual)
            return SBP_BAD_INPUT(err,
                                 "%s: Megatron-LM would build this model without its %s: %s; "
                                 "remove that key, or parallel.target",
                                 setting->where, kinds[k].key, setting->text);
    }
    return SBP_OK;
}

sbp_status sbp_resolve_transformer(sbp_transformer *out, sbp_architecture **architecture,
                                   const sbp_config *config, sbp_error *err)
{
    enum { MOST_BLOCKS = 4096 };
    sbp_model_type type = (sbp_model_type)COUNT("model_type", 0);
    if (type == SBP_MODEL_GPT2) {
        *out = read_gpt2(config);
        *architecture = sbp_gpt2;
    } else if (type == SBP_MODEL_BERT || type == SBP_MODEL_ALBERT) {
        *out = read_bert(config, type == SBP_MODEL_ALBERT);
        *architecture = type == SBP_MODEL_ALBERT ? sbp_albert : sbp_bert;
    } else {
        *out = read_llama(config, type);
        *architecture = sbp_llama;
    }
    out->is_bidirectional = !COUNT("is_causal", true);
    if (sbp_config_is_for_megatron(config))
        SBP_TRY(check_megatron(out, config, err));
    if (out->groups > out->layers || out->layers * out->group_layers > MOST_BLOCKS)
        return SBP_BAD_INPUT(err,
                             "%s: num_hidden_groups must be at most num_hidden_layers, and "
                             "num_hidden_layers times inner_group_num at most %d",
                             sbp_config_where(config, "model.num_hidden_groups"), MOST_BLOCKS);
    return settle_heads(out, config, err);
}
