/* What can be judged only when all assignments are known, and with them the model. */
#include "driver/config/config.h"

#include <string.h>

static const char *hugging_face_name(const sbp_key *key)
{
    return key->name + strlen("model.");
}

static bool is_hugging_face_key(const sbp_key *key)
{
    return !key->about && key->type != SBP_KEY_ANY;
}

static sbp_status check_supported_value(const sbp_assignment *assignment, sbp_error *err)
{
    const char *const *supported = assignment->key->supported;
    for (int i = 0; supported[i]; i++)
        if (strcmp(supported[i], assignment->text) == 0)
            return SBP_OK;
    return SBP_BAD_INPUT(err, "%s: this version does not support %s: %s; %s%s", assignment->where,
                         assignment->key->name, assignment->text,
                         supported[0] ? "use " : "remove the key",
                         supported[0] ? supported[0] : "");
}

static sbp_status check_assignment(const sbp_assignment *assignment, const char *model,
                                   sbp_error *err)
{
    const sbp_key *key = assignment->key;
    if (assignment->fault)
        return SBP_BAD_INPUT(err, "%s", assignment->fault);
    if (assignment->is_unset && assignment->is_foreign && is_hugging_face_key(key) &&
        !key->may_be_null)
        return SBP_BAD_INPUT(err,
                             "%s: %s is null, which transformers does not read as the default; "
                             "give it a value, or remove it",
                             assignment->where, key->name);
    if (assignment->is_unset)
        return SBP_OK;
    if (!sbp_key_suits(key, model))
        return sbp_error_at(assignment->where, sbp_key_refuse(key->name, model, err), err);
    return key->supported ? check_supported_value(assignment, err) : SBP_OK;
}

/* One size, as each family calls it. */
enum { OF_LLAMA_AND_BERT, OF_T5, OF_GPT2, FAMILIES };

typedef struct {
    const sbp_key *key[FAMILIES];
    /* transformers lets the first name override the others, but not what it derives from those. */
    bool has_alias;
} size_names;

static const size_names sizes[] = {
    {{SBP_KEY(hidden_size), SBP_KEY(d_model), SBP_KEY(n_embd)}, .has_alias = true},
    {{SBP_KEY(num_attention_heads), SBP_KEY(num_heads), SBP_KEY(n_head)}, .has_alias = true},
    {{SBP_KEY(num_hidden_layers), SBP_KEY(num_layers), SBP_KEY(n_layer)}, .has_alias = true},
    {{SBP_KEY(head_dim), SBP_KEY(d_kv), NULL}, .has_alias = true},
    {{SBP_KEY(max_position_embeddings), NULL, SBP_KEY(n_positions)}, .has_alias = true},
    {{SBP_KEY(intermediate_size), SBP_KEY(d_ff), SBP_KEY(n_inner)}, .has_alias = false},
};

/* A size that a file gives under another family's name must not leave ours at its default. */
static sbp_status check_size(const sbp_config *config, const size_names *size, sbp_error *err)
{
    const sbp_key *key = NULL;
    for (int f = 0; f < FAMILIES; f++)
        if (size->key[f] && sbp_key_suits(size->key[f], config->model))
            key = size->key[f];
    for (int f = 0; key && f < FAMILIES; f++) {
        const sbp_assignment *read = config->last.at[key - sbp_keys];
        const sbp_assignment *other =
            size->key[f] ? config->last.at[size->key[f] - sbp_keys] : NULL;
        if (!other || !other->is_foreign || other->is_unset ||
            sbp_key_suits(other->key, config->model))
            continue;
        bool overrides = size->has_alias && f == OF_LLAMA_AND_BERT;
        if (!read || (overrides && read->is_foreign && read->integer != other->integer))
            return SBP_BAD_INPUT(err,
                                 "%s: %s stands for %s in this model_type; give only %s, or set %s",
                                 other->where, hugging_face_name(size->key[f]),
                                 hugging_face_name(key), hugging_face_name(key), key->name);
    }
    return SBP_OK;
}

/* Whether an encoder heeds it depends on which of transformers' attention kernels runs. */
static sbp_status check_causality(const sbp_config *config, sbp_error *err)
{
    const sbp_assignment *causal = config->given.is_causal;
    if (causal && config->family && !config->family->architecture->add)
        return SBP_BAD_INPUT(err,
                             "%s: sbp builds T5 with a causal decoder and an encoder that is not; "
                             "remove model.is_causal",
                             causal->where);
    if (causal && causal->integer && config->family &&
        !config->family->architecture->is_decoder_only && !config->settings.is_decoder)
        return SBP_BAD_INPUT(err,
                             "%s: model.is_causal: true is not for an encoder; remove it, or for "
                             "bert set model.is_decoder",
                             causal->where);
    return SBP_OK;
}

/* What sbp would otherwise leave out, and plan a fraction of the model. */
static sbp_status check_parts(const sbp_config *config, sbp_error *err)
{
    const sbp_by_key *given = &config->given;
    const sbp_assignment *other = given->text_config ? given->text_config : given->vision_config;
    if (other && !given->part)
        return SBP_BAD_INPUT(err,
                             "%s: this is a multimodal config, and sbp builds only its language "
                             "model; to plan that, set model.part: text (--set model.part=text)",
                             other->where);
    if (given->any_experts && config->family && !config->family->facts.experts.count)
        return SBP_BAD_INPUT(err,
                             "%s: %s is %s, so this is a mixture of experts, and %s has none; set "
                             "model.model_type to a family that has, such as mixtral or qwen3_moe",
                             given->any_experts->where, given->any_experts->text,
                             given->any_experts->value->text, config->family->name);
    return SBP_OK;
}

sbp_status sbp_config_check_supported(const sbp_config *config, sbp_error *err)
{
    for (int k = 0; k < SBP_KEY_COUNT; k++)
        if (config->last.at[k] && !sbp_config_passes_over(config, config->last.at[k]))
            SBP_TRY(check_assignment(config->last.at[k], config->model, err));
    for (int s = 0; config->model && s < SBP_COUNT(sizes); s++)
        SBP_TRY(check_size(config, &sizes[s], err));
    SBP_TRY(check_parts(config, err));
    return check_causality(config, err);
}
