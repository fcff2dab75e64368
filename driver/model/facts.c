/* From a model to what its plan file says of it. */
#include "report/plan_file/facts.h"

/* No plan depends on the key, so nothing has checked its value. */
static double initializer_range(const sbp_config *config)
{
    const sbp_setting *setting = sbp_config_get(config, "model.initializer_range");
    double range = 0;
    if (setting && sbp_quantity_parse(&range, setting->value->text, SBP_IN_NUMBER, NULL) == SBP_OK)
        return range;
    return 0.02;
}

sbp_model_facts sbp_facts_of_t5(const sbp_t5 *m, const sbp_t5_batch *batch)
{
    return (sbp_model_facts){.activation = m->dense_act_fn,
                             .sequence_length = batch->source_length,
                             .target_length = batch->target_length,
                             .decoder_layers = m->num_decoder_layers,
                             .layers = m->num_layers,
                             .vocabulary = m->vocab_size,
                             .width = m->d_model,
                             .feed_forward = m->d_ff,
                             .heads = m->num_heads,
                             .key_value_heads = m->num_heads,
                             .head_depth = m->d_kv,
                             .gated = m->is_gated_act,
                             .tied = m->tie_word_embeddings,
                             .epsilon = m->layer_norm_epsilon,
                             .dropout = m->dropout_rate,
                             .attention_dropout = m->dropout_rate,
                             .has_details = true,
                             .embedding_dropout = m->dropout_rate,
                             .relative_buckets = m->relative_attention_num_buckets,
                             .relative_distance = m->relative_attention_max_distance};
}

sbp_model_facts sbp_facts_of_transformer(const sbp_transformer *m, const sbp_config *config,
                                         int64_t length)
{
    bool is_llama = sbp_config_model(config) & SBP_FOR_LLAMA;
    bool is_gpt2 = sbp_config_model(config) & SBP_FOR_GPT2;
    return (sbp_model_facts){
        .activation = m->activation,
        .sequence_length = length,
        .layers = m->layers,
        .vocabulary = m->vocabulary,
        .width = m->width,
        .feed_forward = m->feed_forward,
        .heads = m->heads,
        .key_value_heads = m->key_value_heads,
        .head_depth = m->head_depth,
        .positions = m->positions,
        .gated = is_llama,
        .tied = m->is_tied,
        .qkv_bias = !is_llama || m->has_qkv_bias,
        .output_bias = !is_llama || m->has_output_bias,
        .feed_forward_bias = !is_llama || m->has_feed_forward_bias,
        .epsilon = m->epsilon,
        .dropout = m->residual_dropout,
        .attention_dropout = m->attention_dropout,
        .has_details = true,
        .embedding_dropout = is_gpt2 ? m->embedding_dropout : m->residual_dropout,
        .initializer_range = initializer_range(config),
        .rope = is_llama ? sbp_resolve_rope(config, m->positions) : (sbp_rope){0},
        .windows = m->windows};
}
