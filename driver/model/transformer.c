/* From a family's defaults and Hugging Face's keys to a model's facts. */
#include <inttypes.h>

#include "driver/model/model.h"

/* The keys that a family does not read are never given. */
static sbp_model_facts read_keys(const sbp_config *config)
{
    sbp_model_facts m = config->family->facts;
    if (sbp_is_null(config->last.num_key_value_heads))
        m.key_value_heads = 0;
#define READ(member, key) SBP_OVERRIDE(m.member, config, key)
    READ(vocabulary, vocab_size);
    READ(width, hidden_size);
    READ(width, n_embd);
    READ(feed_forward, intermediate_size);
    READ(feed_forward, n_inner);
    READ(layers, num_hidden_layers);
    READ(layers, n_layer);
    READ(positions, max_position_embeddings);
    READ(positions, n_positions);
    READ(heads, num_attention_heads);
    READ(heads, n_head);
    READ(key_value_heads, num_key_value_heads);
    READ(head_depth, head_dim);
    READ(token_types, type_vocab_size);
    READ(embedding_width, embedding_size);
    READ(groups, num_hidden_groups);
    READ(group_layers, inner_group_num);
    READ(embedding_dropout, embd_pdrop);
    READ(embedding_dropout, hidden_dropout_prob);
    READ(attention_dropout, attention_dropout);
    READ(attention_dropout, attn_pdrop);
    READ(attention_dropout, attention_probs_dropout_prob);
    READ(dropout, resid_pdrop);
    READ(dropout, hidden_dropout_prob);
    READ(epsilon, rms_norm_eps);
    READ(epsilon, layer_norm_epsilon);
    READ(epsilon, layer_norm_eps);
    READ(tied, tie_word_embeddings);
    READ(is_decoder, is_decoder);
    READ(is_scaled_by_layer, scale_attn_by_inverse_layer_idx);
    READ(qkv_bias, attention_bias);
    READ(output_bias, attention_bias);
    READ(feed_forward_bias, mlp_bias);
#undef READ
    m.is_unscaled = !config->settings.scale_attn_weights;
    m.is_bidirectional = !config->settings.is_causal;
    const sbp_assignment *activation =
        config->given.hidden_act ? config->given.hidden_act : config->given.activation_function;
    if (activation)
        m.activation = sbp_activation_op(activation->text);
    if (!m.feed_forward)
        m.feed_forward = 4 * m.width;
    if (!m.embedding_width)
        m.embedding_width = m.width;
    return m;
}

/* Names the numbers of heads that share the key-value heads equally, and leave rotary embeddings an
 * even depth. */
static sbp_status refuse_heads(const sbp_model_facts *m, const sbp_config *config, sbp_error *err)
{
    enum { MOST_OFFERED = 16, MOST_HEADS = 1 << 20 };
    const char *key = config->family->architecture->heads_key;
    const sbp_assignment *given = config->given.at[sbp_key_find(key) - sbp_keys];
    int64_t step = sbp_max(1, m->key_value_heads);
    int64_t least_depth = config->family->architecture->has_rope ? 2 : 1;
    int64_t offered[MOST_OFFERED];
    int count = 0;
    for (int64_t heads = step; heads <= sbp_min(m->width, MOST_HEADS) && count < MOST_OFFERED;
         heads += step)
        if (m->width % (heads * least_depth) == 0)
            offered[count++] = heads;
    sbp_text fix = sbp_text_of("%s%s", count ? key : "model.head_dim", count ? " to " : "");
    for (int i = 0; i < count; i++) {
        sbp_text_add_option(&fix, i, count, "");
        sbp_text_add(&fix, "%" PRId64, offered[i]);
    }
    return SBP_BAD_INPUT(err,
                         "%s: a width of %" PRId64 " does not make %" PRId64 " equal heads; set %s",
                         given ? given->where : config->name, m->width, m->heads, fix.text);
}

static sbp_status settle_heads(sbp_model_facts *m, const sbp_config *config, sbp_error *err)
{
    const char *shared = "model.num_key_value_heads";
    if (!m->head_depth && m->width % m->heads)
        return refuse_heads(m, config, err);
    if (!m->head_depth)
        m->head_depth = m->width / m->heads;
    if (!m->key_value_heads)
        m->key_value_heads = m->heads;
    if (m->heads % m->key_value_heads)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " heads cannot share %" PRId64
                             " key-value heads equally; set %s to %s",
                             SBP_WHERE(config, num_key_value_heads), m->heads, m->key_value_heads,
                             shared, sbp_divisors_text(m->heads, 1).text);
    return SBP_OK;
}

static const sbp_assignment *find_unusual_key(const sbp_model_facts *m, const sbp_config *config)
{
    if (m->is_decoder)
        return config->given.is_decoder;
    if (m->is_bidirectional && config->family->architecture->is_decoder_only)
        return config->given.is_causal;
    if (m->is_unscaled)
        return config->given.scale_attn_weights;
    return m->is_scaled_by_layer ? config->given.scale_attn_by_inverse_layer_idx : NULL;
}

sbp_status sbp_resolve_transformer(sbp_model *model, sbp_arena *arena, const sbp_config *config,
                                   sbp_error *err)
{
    enum { MOST_BLOCKS = 4096 };
    sbp_model_facts *m = &model->facts;
    *m = read_keys(config);
    const sbp_assignment *unusual_key = find_unusual_key(m, config);
    if (unusual_key) {
        model->unusual_key = sbp_print(arena, "%s: %s", unusual_key->key->name, unusual_key->text);
        model->unusual_where = sbp_print(arena, "%s", unusual_key->where);
    }
    if (m->groups > m->layers || m->layers * m->group_layers > MOST_BLOCKS)
        return SBP_BAD_INPUT(err,
                             "%s: num_hidden_groups must be at most num_hidden_layers, and "
                             "num_hidden_layers times inner_group_num at most %d",
                             SBP_WHERE(config, num_hidden_groups), MOST_BLOCKS);
    SBP_TRY(settle_heads(m, config, err));
    return sbp_resolve_windows(m, arena, config, err);
}
