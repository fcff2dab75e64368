/* What can be judged only when all settings are known, and with them the model. */
#include "driver/config/config.h"

#include <string.h>

static const char *hugging_face_name(const char *key)
{
    return key + strlen("model.");
}

static bool is_hugging_face_key(const sbp_key *key)
{
    return !key->about && key->type != SBP_KEY_ANY;
}

static sbp_status check_supported_value(const sbp_setting *setting, sbp_error *err)
{
    const char *const *supported = setting->key->supported;
    for (int i = 0; supported[i]; i++)
        if (strcmp(supported[i], setting->text) == 0)
            return SBP_OK;
    return SBP_BAD_INPUT(
        err, "%s: this version does not support %s: %s; %s%s", setting->where, setting->key->name,
        setting->text, supported[0] ? "use " : "remove the key", supported[0] ? supported[0] : "");
}

static sbp_status check_setting(const sbp_setting *setting, unsigned model, sbp_error *err)
{
    const sbp_key *key = setting->key;
    if (setting->fault)
        return SBP_BAD_INPUT(err, "%s", setting->fault);
    if (setting->is_unset && setting->is_foreign && is_hugging_face_key(key) && !key->may_be_null)
        return SBP_BAD_INPUT(err,
                             "%s: %s is null, which transformers does not read as the default; "
                             "give it a value, or remove it",
                             setting->where, key->name);
    if (setting->is_unset)
        return SBP_OK;
    if (!sbp_key_suits(key, model))
        return sbp_error_at(setting->where, sbp_key_refuse(key->name, model, err), err);
    return key->supported ? check_supported_value(setting, err) : SBP_OK;
}

/* One size, as each family calls it. */
enum { OF_LLAMA_AND_BERT, OF_T5, OF_GPT2, FAMILIES };

typedef struct {
    const char *key[FAMILIES];
    /* transformers lets the first name override the others, but not what it derives from those. */
    bool has_alias;
} size_names;

static const size_names sizes[] = {
    {{"model.hidden_size", "model.d_model", "model.n_embd"}, .has_alias = true},
    {{"model.num_attention_heads", "model.num_heads", "model.n_head"}, .has_alias = true},
    {{"model.num_hidden_layers", "model.num_layers", "model.n_layer"}, .has_alias = true},
    {{"model.head_dim", "model.d_kv", NULL}, .has_alias = true},
    {{"model.max_position_embeddings", NULL, "model.n_positions"}, .has_alias = true},
    {{"model.intermediate_size", "model.d_ff", "model.n_inner"}, .has_alias = false},
};

/* A size that a file gives under another family's name must not leave ours at its default. */
static sbp_status check_size(const sbp_config *config, const size_names *size, unsigned model,
                             sbp_error *err)
{
    int family = model & SBP_FOR_T5 ? OF_T5 : model & SBP_FOR_GPT2 ? OF_GPT2 : OF_LLAMA_AND_BERT;
    const char *key = size->key[family];
    if (!key || !sbp_key_suits(sbp_key_find(key), model))
        return SBP_OK;
    const sbp_setting *read = sbp_config_last(config, key);
    for (int f = 0; f < FAMILIES; f++) {
        const sbp_setting *other = size->key[f] ? sbp_config_last(config, size->key[f]) : NULL;
        if (!other || !other->is_foreign || other->is_unset)
            continue;
        bool overrides = size->has_alias && f == OF_LLAMA_AND_BERT;
        if (!read || (overrides && read->is_foreign && read->integer != other->integer))
            return SBP_BAD_INPUT(err,
                                 "%s: %s stands for %s in this model_type; give only %s, or set %s",
                                 other->where, hugging_face_name(size->key[f]),
                                 hugging_face_name(key), hugging_face_name(key), key);
    }
    return SBP_OK;
}

/* Whether an encoder heeds it depends on which of transformers' attention kernels runs. */
static sbp_status check_causality(const sbp_config *config, unsigned model, sbp_error *err)
{
    const sbp_setting *causal = sbp_config_get(config, "model.is_causal");
    if (causal && model & SBP_FOR_T5)
        return SBP_BAD_INPUT(err,
                             "%s: sbp builds T5 with a causal decoder and an encoder that is not; "
                             "remove model.is_causal",
                             causal->where);
    if (causal && causal->integer && model & SBP_FOR_BERT &&
        !sbp_config_integer(config, "model.is_decoder", false))
        return SBP_BAD_INPUT(err,
                             "%s: model.is_causal: true is not for an encoder; remove it, or for "
                             "bert set model.is_decoder",
                             causal->where);
    return SBP_OK;
}

sbp_status sbp_config_check_supported(const sbp_config *config, sbp_error *err)
{
    const sbp_key *key = NULL;
    unsigned model = sbp_config_model(config);
    for (int k = 0; (key = sbp_key_at(k)); k++) {
        const sbp_setting *setting = sbp_config_last(config, key->name);
        if (setting && !sbp_config_passes_over(config, setting))
            SBP_TRY(check_setting(setting, model, err));
    }
    for (int s = 0; model && s < SBP_COUNT(sizes); s++)
        SBP_TRY(check_size(config, &sizes[s], model, err));
    return check_causality(config, model, err);
}
