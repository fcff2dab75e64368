#include <stdlib.h>
#include <string.h>

#include "driver/model/model.h"
#include "formats/safetensors.h"

/* A saved config.json repeats what follows from some keys. When such a key is overridden, what the
 * file derived from its old value no longer holds. */
static const sbp_assignment *derived(const sbp_assignment *given, const sbp_assignment *source)
{
    return sbp_if_own(source) ? sbp_if_own(given) : given;
}

static void read_feed_forward(sbp_t5 *t5, const sbp_config *config)
{
    static const char gated[] = "gated-";
    const sbp_assignment *projection = config->given.feed_forward_proj;
    if (projection) {
        const char *text = projection->text;
        t5->is_gated_act = strncmp(text, gated, strlen(gated)) == 0;
        /* "gated-gelu" has always meant the tanh approximation. */
        t5->dense_act_fn = strcmp(text, "gated-gelu") == 0
                               ? "gelu_new"
                               : sbp_activation_op(text + (t5->is_gated_act ? strlen(gated) : 0));
    }
    const sbp_assignment *function =
        derived(config->given.dense_act_fn, config->given.feed_forward_proj);
    const sbp_assignment *is_gated =
        derived(config->given.is_gated_act, config->given.feed_forward_proj);
    if (function)
        t5->dense_act_fn = sbp_activation_op(function->text);
    if (is_gated)
        t5->is_gated_act = is_gated->integer;
}

/* False if there are no weights to ask. A copy of the embeddings is no head of its own. */
static bool ask_weights(bool *has_own_head, sbp_arena *arena, const sbp_config *config)
{
    const sbp_assignment *from = config->given.model_from;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_safetensors file = {0};
    bool found =
        from && sbp_safetensors_open_model(&file, scratch, from->text, NULL) == SBP_OK && file.path;
    const sbp_stored *head = found ? sbp_safetensors_find(&file, "lm_head.weight") : NULL;
    const sbp_stored *embeddings = found ? sbp_safetensors_find(&file, "shared.weight") : NULL;
    *has_own_head = head && embeddings && !sbp_stored_look_alike(head, embeddings);
    sbp_arena_free(scratch);
    return found;
}

/* Up to transformers 4, tie_word_embeddings both ties the head and scales its input. Version 5
 * always writes true there, has a key of its own for T5's scale, and never scales mT5. Then the
 * unscaled models, mT5 and T5 v1.1, are untied, as all their checkpoints are; and so is umT5, which
 * is scaled. Weights know better than a config.json, and the user better than both. */
static void read_head(sbp_t5 *t5, sbp_arena *arena, const sbp_config *config)
{
    const sbp_assignment *version = config->given.transformers_version;
    const sbp_assignment *scale =
        derived(config->given.scale_decoder_outputs, config->given.tie_word_embeddings);
    bool is_given = sbp_if_own(config->given.tie_word_embeddings) != NULL;
    bool always_true = version && strtol(version->text, NULL, 10) >= 5 && !is_given;
    bool has_own_head = false;
    bool is_multilingual = !config->family->t5.scale_decoder_outputs;
    t5->scale_decoder_outputs =
        scale ? scale->integer : t5->tie_word_embeddings && !(always_true && is_multilingual);
    if (t5->has_bias_in_each_layer && !scale)
        t5->scale_decoder_outputs = !config->given.tie_word_embeddings || t5->tie_word_embeddings;
    if (is_given || !t5->tie_word_embeddings)
        return;
    if (ask_weights(&has_own_head, arena, config))
        t5->tie_word_embeddings = !has_own_head;
    else if (always_true)
        t5->tie_word_embeddings = t5->scale_decoder_outputs && !t5->has_bias_in_each_layer;
}

sbp_status sbp_resolve_t5(sbp_t5 *out, sbp_arena *arena, const sbp_config *config, sbp_error *err)
{
    if (!config->given.model_type)
        return SBP_BAD_INPUT(
            err,
            "%s: the model is missing; set model.model_type, as to t5 or llama, or "
            "model.from to a Hugging Face folder or a model file",
            config->name);
    sbp_t5 t5 = config->family->t5;
#define READ(key) SBP_OVERRIDE(t5.key, config, key)
    READ(vocab_size);
    READ(d_model);
    READ(d_kv);
    READ(d_ff);
    READ(num_heads);
    READ(num_layers);
    t5.num_decoder_layers = t5.num_layers;
    READ(num_decoder_layers);
    READ(relative_attention_num_buckets);
    READ(relative_attention_max_distance);
    READ(pad_token_id);
    t5.decoder_start_token_id = t5.pad_token_id;
    READ(decoder_start_token_id);
    READ(dropout_rate);
    READ(layer_norm_epsilon);
    READ(initializer_factor);
    READ(tie_word_embeddings);
#undef READ
    read_head(&t5, arena, config);
    read_feed_forward(&t5, config);
    *out = t5;
    return SBP_OK;
}
