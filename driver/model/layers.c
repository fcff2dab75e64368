/* Each layer's spec: how it mixes positions, and whether it has RoPE and experts. transformers
 * saves the lists that it derived from other keys, and the user may have changed those since. */
#include <inttypes.h>

#include "driver/model/model.h"

/* The key's choices are in the order of the mixers. */
static const char *type_name(sbp_mixer mixer)
{
    return sbp_key_choice(SBP_KEY(layer_types), (int)mixer);
}

static int listed_count(const sbp_assignment *list)
{
    return list ? list->value->members.count : 0;
}

static int64_t listed_integer(const sbp_assignment *list, int64_t index)
{
    int64_t item = 0;
    return sbp_integer_parse(&item, list->value->members.at[index].value->text) ? item : -1;
}

static bool lists(const sbp_assignment *list, int64_t layer)
{
    for (int i = 0; i < listed_count(list); i++)
        if (listed_integer(list, i) == layer)
            return true;
    return false;
}

/* "attention" is an old name of the first. */
static sbp_mixer listed_mixer(const sbp_assignment *types, int64_t layer)
{
    int mixer = SBP_MIXER_FULL;
    const char *name = types->value->members.at[layer].value->text;
    bool is_known = sbp_word_find(&mixer, types->key->choices, name, NULL) == SBP_OK;
    return is_known && mixer <= SBP_MIXER_LINEAR ? (sbp_mixer)mixer : SBP_MIXER_FULL;
}

static bool lists_local(const sbp_assignment *types)
{
    for (int layer = 0; layer < listed_count(types); layer++)
        if (listed_mixer(types, layer) != SBP_MIXER_FULL)
            return true;
    return false;
}

static bool has_locals(const sbp_model_facts *m, const sbp_config *config)
{
    const sbp_family *family = config->family;
    if (!family->is_local || (family->has_window_switch && !config->settings.use_sliding_window))
        return false;
    return family->local == SBP_MIXER_LINEAR || m->window || config->given.sliding_window;
}

static bool is_outdated(const sbp_assignment *types, const sbp_config *config)
{
    const sbp_by_key *given = &config->given;
    const sbp_assignment *const patterns[] = {
        given->max_window_layers,
        given->sliding_window_pattern,
        given->no_rope_layers,
        given->global_attn_every_n_layers,
        given->no_rope_layer_interval,
        given->full_attention_interval,
        config->family->has_window_switch ? given->use_sliding_window : NULL};
    if (!types->is_foreign)
        return false;
    for (int k = 0; k < SBP_COUNT(patterns); k++)
        if (sbp_if_own(patterns[k]))
            return true;
    return sbp_is_null(sbp_if_own(config->last.sliding_window)) ||
           sbp_is_null(sbp_if_own(config->last.attention_chunk_size)) ||
           (sbp_if_own(given->sliding_window) && !lists_local(types));
}

static sbp_status check_length(const sbp_assignment *list, const sbp_model_facts *m,
                               const sbp_config *config, sbp_error *err)
{
    const sbp_assignment *resized = sbp_if_own(config->given.num_hidden_layers);
    if (!listed_count(list) || listed_count(list) == m->layers ||
        (resized && resized->file != list->file))
        return SBP_OK;
    const char *key = list->key->name;
    return SBP_BAD_INPUT(err,
                         "%s: %s lists %d, and the model has %" PRId64
                         " layers; list one %s for each, or set %s to null",
                         list->where, key + sizeof "model", listed_count(list), m->layers,
                         list->key == SBP_KEY(layer_types) ? "type" : "number", key);
}

static sbp_status check_types(const sbp_assignment *types, const sbp_model_facts *m,
                              const sbp_config *config, sbp_error *err)
{
    const sbp_family *family = config->family;
    SBP_TRY(check_length(types, m, config, err));
    for (int layer = 0; layer < listed_count(types); layer++) {
        sbp_mixer mixer = listed_mixer(types, layer);
        if (mixer != SBP_MIXER_FULL && mixer != family->local)
            return SBP_BAD_INPUT(err, "%s: %s has no %s; in layer_types use full_attention or %s",
                                 types->where, family->name, type_name(mixer),
                                 type_name(family->local));
    }
    if (lists_local(types) && !has_locals(m, config))
        return SBP_BAD_INPUT(err, "%s: layer_types has %s, and there is no window; set model.%s%s",
                             types->where, type_name(family->local),
                             family->local == SBP_MIXER_CHUNKED ? "attention_chunk_size"
                                                                : "sliding_window",
                             family->has_window_switch ? " and model.use_sliding_window" : "");
    return SBP_OK;
}

/* Past the list's end the family's pattern goes on, if it repeats; and else the last type. */
static sbp_mixer mixer_of(const sbp_assignment *types, const sbp_model_facts *m,
                          const sbp_config *config, int64_t layer, bool has_rope)
{
    if (layer < listed_count(types) || (types && !m->period && !m->no_rope_period))
        return listed_mixer(types, sbp_min(layer, listed_count(types) - 1));
    return has_locals(m, config) && config->family->is_local(m, layer, has_rope)
               ? config->family->local
               : SBP_MIXER_FULL;
}

/* In spite of its name, no_rope_layers has a 1 for a layer with RoPE. */
static bool has_rope(const sbp_assignment *listed, const sbp_model_facts *m,
                     const sbp_config *config, int64_t layer)
{
    if (layer < listed_count(listed))
        return listed_integer(listed, layer);
    return config->family->architecture->has_rope && m->alibi == 0 &&
           (!m->no_rope_period || (layer + 1) % m->no_rope_period != 0);
}

static bool has_experts(const sbp_model_facts *m, const sbp_config *config, int64_t layer)
{
    const sbp_expert_facts *e = &m->experts;
    const sbp_assignment *listed = config->given.moe_layers;
    bool is_overruled = sbp_if_own(config->given.interleave_moe_layer_step) ||
                        sbp_if_own(config->given.num_hidden_layers);
    if (!e->count || lists(config->given.mlp_only_layers, layer))
        return false;
    if (listed && !(listed->is_foreign && is_overruled))
        return lists(listed, layer);
    if (config->given.interleave_moe_layer_step && !config->settings.interleave_moe_layer_step)
        return false;
    return layer >= e->dense_layers && (layer + 1) % e->period == 0;
}

static sbp_status note_windows(sbp_model_facts *m, sbp_arena *arena, const sbp_config *config,
                               sbp_error *err)
{
    int64_t *windows = SBP_NEW(arena, int64_t, m->layers);
    bool is_empty = m->window == 0;
    /* Without a causal mask, transformers' window reaches one key further. */
    m->window += m->is_bidirectional && config->family->local == SBP_MIXER_SLIDING;
    for (int64_t layer = 0; layer < m->layers; layer++)
        if (m->layer[layer].mixer == SBP_MIXER_SLIDING) {
            windows[layer] = m->window;
            m->windows = windows;
        }
    if (m->windows && is_empty)
        return SBP_BAD_INPUT(
            err, "%s: a window of 0 hides every key; for none, set model.sliding_window to null",
            SBP_WHERE(config, sliding_window));
    return SBP_OK;
}

sbp_status sbp_resolve_layers(sbp_model_facts *m, sbp_arena *arena, const sbp_config *config,
                              sbp_error *err)
{
    const sbp_assignment *types = config->given.layer_types;
    const sbp_assignment *ropes = config->given.no_rope_layers;
    if (types && is_outdated(types, config))
        types = NULL;
    if (ropes && ropes->is_foreign && sbp_if_own(config->given.no_rope_layer_interval))
        ropes = NULL;
    SBP_TRY(check_types(types, m, config, err));
    SBP_TRY(check_length(ropes, m, config, err));
    int64_t count = m->layers * sbp_max(1, m->group_layers);
    sbp_layer_spec *specs = SBP_NEW(arena, sbp_layer_spec, count);
    for (int64_t layer = 0; layer < count; layer++) {
        specs[layer].has_rope = has_rope(ropes, m, config, layer);
        specs[layer].mixer = mixer_of(types, m, config, layer, specs[layer].has_rope);
        specs[layer].has_experts = has_experts(m, config, layer);
    }
    m->layer = specs;
    return note_windows(m, arena, config, err);
}
