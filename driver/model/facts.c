/* From a family's defaults and Hugging Face's keys to a model's facts, before any is checked. */
#include <math.h>

#include "driver/model/model.h"
#include "models/families/decoder.h"

/* Several keys may name one fact, and the user's own holds over a file's. So they are read in two
 * passes. The keys that a family does not read are never given. */
#define READ(member, key)                                                                          \
    if (config->given.key && (sbp_if_own(config->given.key) != NULL) == is_own)                    \
    m->member = config->settings.key
#define READ_OR_NONE(member, key)                                                                  \
    READ(member, key);                                                                             \
    if (sbp_is_null(config->last.key) && SBP_READS(config, key))                                   \
    m->member = 0

static void read_sizes(sbp_model_facts *m, const sbp_config *config, bool is_own)
{
    READ(vocabulary, vocab_size);
    READ(width, hidden_size);
    READ(width, n_embd);
    READ(width, n_embed);
    READ(feed_forward, intermediate_size);
    READ(feed_forward, n_inner);
    READ(feed_forward, ffn_hidden_size);
    READ(feed_forward, ffn_dim);
    READ(layers, n_layer);
    READ(layers, num_hidden_layers);
    READ(positions, max_position_embeddings);
    READ(positions, n_positions);
    READ(heads, n_head);
    READ(heads, num_attention_heads);
    READ_OR_NONE(key_value_heads, num_key_value_heads);
    READ(key_value_heads, num_kv_heads);
    READ_OR_NONE(head_depth, head_dim);
    READ(token_types, type_vocab_size);
    READ(embedding_width, embedding_size);
    READ(embedding_width, word_embed_proj_dim);
    READ(groups, num_hidden_groups);
    READ(group_layers, inner_group_num);
    READ_OR_NONE(latent.query_rank, q_lora_rank);
    READ(latent.key_rank, kv_lora_rank);
    READ(latent.plain_depth, qk_nope_head_dim);
    READ(latent.rope_depth, qk_rope_head_dim);
    READ(value_depth, v_head_dim);
    READ(linear.key_heads, linear_num_key_heads);
    READ(linear.value_heads, linear_num_value_heads);
    READ(linear.key_depth, linear_key_head_dim);
    READ(linear.value_depth, linear_value_head_dim);
    READ(linear.taps, linear_conv_kernel_dim);
}

static void read_attention(sbp_model_facts *m, const sbp_config *config, bool is_own)
{
    READ(is_decoder, is_decoder);
    READ(is_scaled_by_layer, scale_attn_by_inverse_layer_idx);
    READ(score_scale, attention_multiplier);
    READ_OR_NONE(score_cap, attn_logit_softcapping);
    READ(temperature, attn_scale);
    READ(temperature_period, floor_scale);
    READ(interleaves_rope, rope_interleave);
    READ(rotary_share, partial_rotary_factor);
    READ(rotary_share, rotary_pct);
    READ(no_rope_period, no_rope_layer_interval);
    READ_OR_NONE(window, sliding_window);
    READ_OR_NONE(window, attention_chunk_size);
    READ(full_layers, max_window_layers);
    READ(period, sliding_window_pattern);
    READ(period, full_attention_interval);
    READ(period, global_attn_every_n_layers);
}

static void read_experts(sbp_model_facts *m, const sbp_config *config, bool is_own)
{
    READ(experts.count, n_routed_experts);
    READ(experts.count, num_local_experts);
    READ(experts.count, num_experts);
    READ(experts.top_k, num_experts_per_tok);
    READ(experts.width, moe_intermediate_size);
    READ(experts.dense_width, intermediate_size_mlp);
    READ(experts.shared_count, n_shared_experts);
    READ(experts.shared_width, shared_expert_intermediate_size);
    READ(experts.dense_layers, first_k_dense_replace);
    READ(experts.period, decoder_sparse_step);
    READ(experts.period, interleave_moe_layer_step);
    READ(experts.groups, n_group);
    READ(experts.top_groups, topk_group);
    READ(experts.normalizes, norm_topk_prob);
    READ(experts.scale, routed_scaling_factor);
    READ(experts.has_balance_loss, output_router_logits);
    READ(experts.limit, swiglu_limit);
    READ(experts.alpha, swiglu_alpha);
}

static void read_biases_and_dropout(sbp_model_facts *m, const sbp_config *config, bool is_own)
{
    READ(qkv_bias, attention_bias);
    READ(qkv_bias, qkv_bias);
    READ(qkv_bias, bias);
    READ(qkv_bias, enable_bias);
    READ(output_bias, attention_bias);
    READ(output_bias, bias);
    READ(output_bias, enable_bias);
    READ(feed_forward_bias, mlp_bias);
    READ(feed_forward_bias, bias);
    READ(feed_forward_bias, enable_bias);
    READ(norm_bias, norm_bias);
    READ(transform_bias, classifier_bias);
    READ(head_bias, decoder_bias);
    READ(embedding_dropout, embd_pdrop);
    READ(embedding_dropout, hidden_dropout_prob);
    READ(embedding_dropout, embedding_dropout);
    READ(attention_dropout, attention_dropout);
    READ(attention_dropout, attn_pdrop);
    READ(attention_dropout, attention_probs_dropout_prob);
    READ(dropout, resid_pdrop);
    READ(dropout, hidden_dropout_prob);
    READ(dropout, hidden_dropout);
    READ(dropout, dropout);
    READ(inner_dropout, mlp_dropout);
}

static void read_trunk(sbp_model_facts *m, const sbp_config *config, bool is_own)
{
    READ(epsilon, rms_norm_eps);
    READ(epsilon, layer_norm_epsilon);
    READ(epsilon, layer_norm_eps);
    READ(epsilon, norm_eps);
    READ(tied, tie_word_embeddings);
    READ(is_parallel, use_parallel_residual);
    READ(is_parallel, parallel_attn);
    READ(adds_to_norm, apply_residual_connection_post_layernorm);
    READ(skips_final_norm, remove_final_layer_norm);
    READ(embedding_scale, embedding_multiplier);
    READ(residual_scale, residual_multiplier);
    READ(logit_divisor, logits_scaling);
    READ_OR_NONE(logit_cap, final_logit_softcapping);
}

/* The keys that are no fact as they stand. */
static void translate(sbp_model_facts *m, const sbp_config *config)
{
    const sbp_settings *settings = &config->settings;
    const sbp_by_key *given = &config->given;
    const sbp_assignment *const activations[] = {given->hidden_act, given->activation_function,
                                                 given->hidden_activation, given->activation};
    for (int a = 0; a < SBP_COUNT(activations); a++)
        if (activations[a])
            m->activation = sbp_activation_op(activations[a]->text);
    if (given->classifier_activation)
        m->transform_activation = sbp_activation_op(given->classifier_activation->text);
    if (given->query_pre_attn_scalar)
        m->score_scale = 1 / sqrt(settings->query_pre_attn_scalar);
    if (given->local_attention)
        m->window = settings->local_attention / 2;
    if (given->use_qk_norm && (!settings->use_qk_norm || !m->qk_norm))
        m->qk_norm = settings->use_qk_norm ? SBP_QK_NORM_HEADS : SBP_QK_NORM_NONE;
    if (!settings->attn_temperature_tuning)
        m->temperature = 0;
    m->is_unscaled = !settings->scale_attn_weights;
    m->is_bidirectional |= !settings->is_causal;
    m->norms_after = !settings->do_layer_norm_before;
    m->has_bare_norms = !settings->layer_norm_elementwise_affine;
    m->output_bias &= !m->never_biases_output;
}

/* Its later models have groups of queries, and unless they say otherwise a norm for each sublayer.
 */
static void settle_falcon(sbp_model_facts *m, const sbp_config *config)
{
    bool is_new = config->settings.new_decoder_architecture;
    if (!is_new)
        m->key_value_heads = config->settings.multi_query ? 1 : m->heads;
    m->shares_norm = m->is_parallel && (!is_new || config->settings.num_ln_in_parallel_attn == 1);
    if (m->is_parallel && !m->shares_norm)
        m->names = &sbp_falcon_two_norm_names;
    if (config->settings.alibi)
        m->alibi = sqrt((double)m->heads / (double)m->width);
}

/* What follows from other facts, unless a key gives it. */
static void derive(sbp_model_facts *m)
{
    if (!m->feed_forward)
        m->feed_forward = 4 * m->width;
    if (!m->embedding_width)
        m->embedding_width = m->width;
    if (m->rotary_share == 0)
        m->rotary_share = 1;
    if (m->latent.key_rank)
        m->head_depth = m->latent.plain_depth + m->latent.rope_depth;
    if (m->rounds_depth && !m->head_depth)
        m->head_depth = m->width / m->heads;
    if (m->scales_embedding)
        m->embedding_scale = sqrt((double)m->width);
    if (m->drops_embedding)
        m->embedding_dropout = m->dropout;
}

sbp_model_facts sbp_read_facts(const sbp_config *config)
{
    sbp_model_facts m = config->family->facts;
    for (int is_own = 0; is_own < 2; is_own++) {
        read_sizes(&m, config, is_own);
        read_attention(&m, config, is_own);
        read_experts(&m, config, is_own);
        read_biases_and_dropout(&m, config, is_own);
        read_trunk(&m, config, is_own);
    }
    translate(&m, config);
    if (SBP_READS(config, multi_query))
        settle_falcon(&m, config);
    derive(&m);
    return m;
}
