#include "driver/config/config.h"

#include <assert.h>
#include <string.h>

#include "libsbp/base/map.h"
#include "libsbp/base/random.h"
#include "libsbp/layout.h"

sbp_config *sbp_config_copy(sbp_arena *arena, const sbp_config *config)
{
    sbp_config *copy = sbp_copy(arena, config, sizeof *config);
    copy->arena = arena;
    copy->settings.capacity = config->settings.count;
    copy->settings.at =
        sbp_copy(arena, config->settings.at, (size_t)config->settings.count * sizeof(sbp_setting));
    return copy;
}

/* A pin replaces an earlier one of the same glob, and an unset key all earlier ones. */
sbp_settings sbp_config_pins(sbp_arena *arena, const sbp_config *config)
{
    sbp_map last = {.arena = arena};
    sbp_settings pins = {0};
    int first = 0;
    for (int i = 0; i < config->settings.count; i++) {
        const sbp_setting *pin = &config->settings.at[i];
        if (pin->key->type == SBP_KEY_PINS && pin->value)
            first = i + 1;
        else if (pin->key->type == SBP_KEY_PINS)
            *sbp_map_slot(&last, pin->text, strlen(pin->text)) = (void *)pin;
    }
    for (int i = first; i < config->settings.count; i++) {
        const sbp_setting *pin = &config->settings.at[i];
        if (pin->key->type == SBP_KEY_PINS && !pin->is_unset &&
            sbp_map_find(&last, pin->text, strlen(pin->text)) == pin)
            *SBP_PUSH(arena, pins) = *pin;
    }
    return pins;
}

/* A null entry removes an earlier one of its name, and a null key all of them. */
sbp_settings sbp_config_entries(sbp_arena *arena, const sbp_config *config, const char *key)
{
    const sbp_key *own = sbp_key_find(key);
    sbp_map last = {.arena = arena};
    sbp_settings entries = {0};
    int first = 0;
    for (int i = 0; i < config->settings.count; i++) {
        const sbp_setting *setting = &config->settings.at[i];
        if (setting->key == own && setting->entry)
            *sbp_map_slot(&last, setting->entry, strlen(setting->entry)) = (void *)setting;
        first = setting->key == own && !setting->entry ? i + 1 : first;
    }
    for (int i = first; i < config->settings.count; i++) {
        const char *name = config->settings.at[i].key == own ? config->settings.at[i].entry : NULL;
        void **place = name ? sbp_map_slot(&last, name, strlen(name)) : &(void *){NULL};
        const sbp_setting *entry = *place;
        if (entry && entry->value->kind != SBP_VALUE_NULL)
            *SBP_PUSH(arena, entries) = *entry;
        *place = NULL;
    }
    return entries;
}

sbp_settings sbp_config_globs(sbp_arena *arena, const sbp_config *config, const char *key)
{
    const sbp_setting *list = sbp_config_get(config, key);
    sbp_settings globs = {0};
    if (list && list->value->kind == SBP_VALUE_SCALAR)
        *SBP_PUSH(arena, globs) = *list;
    for (int i = 0; list && i < list->value->members.count; i++) {
        sbp_setting *glob = SBP_PUSH(arena, globs);
        *glob = *list;
        glob->text = list->value->members.at[i].value->text;
        glob->line = list->line ? list->value->members.at[i].line : 0;
        glob->where = sbp_where(arena, list->file, glob->line);
    }
    return globs;
}

/* A value for a key also replaces what was set below it, as a preset does a map of rates. */
static const sbp_setting *last_for(const sbp_settings *settings, const char *key)
{
    for (int i = settings->count - 1; i >= 0; i--) {
        const char *name = settings->at[i].key->name;
        size_t length = strlen(name);
        if (strncmp(name, key, length) == 0 && (key[length] == '\0' || key[length] == '.'))
            return &settings->at[i];
    }
    return NULL;
}

static const sbp_setting *if_set(const sbp_setting *setting, const char *key)
{
    assert(sbp_key_find(key));
    return setting && !setting->is_unset && strcmp(setting->key->name, key) == 0 ? setting : NULL;
}

const sbp_setting *sbp_config_get_own(const sbp_config *config, const char *key)
{
    const sbp_setting *setting = if_set(last_for(&config->settings, key), key);
    return setting && !setting->is_foreign ? setting : NULL;
}

const sbp_setting *sbp_config_last(const sbp_config *config, const char *key)
{
    static const char *const imports[] = {"model.from", "cluster.from"};
    const sbp_setting *setting = last_for(&config->settings, key);
    for (int i = 0; i < SBP_COUNT(imports) && !setting; i++) {
        const sbp_setting *from = sbp_config_get_own(config, imports[i]);
        setting = from ? last_for(from->imported, key) : NULL;
    }
    return setting;
}

bool sbp_config_passes_over(const sbp_config *config, const sbp_setting *setting)
{
    const sbp_key *key = setting->key;
    return key->models && (setting->is_foreign || key->is_harmless) &&
           !sbp_key_suits(key, sbp_config_model(config));
}

const sbp_setting *sbp_config_get(const sbp_config *config, const char *key)
{
    const sbp_setting *setting = if_set(sbp_config_last(config, key), key);
    return setting && !sbp_config_passes_over(config, setting) ? setting : NULL;
}

const sbp_setting *sbp_config_get_null(const sbp_config *config, const char *key)
{
    const sbp_setting *setting = sbp_config_last(config, key);
    return setting && setting->is_unset && !setting->fault ? setting : NULL;
}

int64_t sbp_config_integer(const sbp_config *config, const char *key, int64_t fallback)
{
    const sbp_setting *setting = sbp_config_get(config, key);
    return setting ? setting->integer : fallback;
}

double sbp_config_number(const sbp_config *config, const char *key, double fallback)
{
    const sbp_setting *setting = sbp_config_get(config, key);
    return setting ? setting->number[0] : fallback;
}

const char *sbp_config_where(const sbp_config *config, const char *key)
{
    const sbp_setting *setting = sbp_config_get(config, key);
    return setting ? setting->where : config->name;
}

static uint64_t digest_of(uint64_t digest, sbp_arena *scratch, const sbp_setting *setting)
{
    const char *meaning = setting->text;
    switch (setting->key->type) {
    case SBP_KEY_INTEGER:
    case SBP_KEY_IDS:
    case SBP_KEY_BOOL:
        meaning = sbp_print(scratch, "%lld", (long long)setting->integer);
        break;
    case SBP_KEY_QUANTITY:
    case SBP_KEY_BETAS:
        meaning = sbp_print(scratch, "%a %a", setting->number[0], setting->number[1]);
        break;
    case SBP_KEY_MESH:
        meaning = sbp_print(scratch, "%s", sbp_mesh_text(&setting->mesh).text);
        break;
    case SBP_KEY_PINS:
        meaning = sbp_print(scratch, "%s=%s", meaning, sbp_layout_text(&setting->layout).text);
        break;
    case SBP_KEY_CHOICE:
        break;
    default: /* a path counts as it was written */
        meaning = setting->value ? sbp_value_flat(scratch, setting->value) : meaning;
    }
    return sbp_random_key(digest, 1, meaning);
}

uint64_t sbp_config_digest(sbp_arena *scratch, const sbp_config *config, const sbp_key *key)
{
    const sbp_setting *setting =
        key->type == SBP_KEY_ANY ? NULL : sbp_config_get(config, key->name);
    if (key->type != SBP_KEY_PINS)
        return setting ? digest_of(0, scratch, setting) : 0;
    const sbp_settings pins = sbp_config_pins(scratch, config);
    uint64_t digest = 0;
    for (int p = 0; p < pins.count; p++)
        digest = digest_of(digest, scratch, &pins.at[p]);
    return digest;
}

const sbp_setting *sbp_config_any_rate(const sbp_config *config)
{
    const sbp_setting *rate = NULL;
    for (int k = 0; sbp_key_at(k) && !rate; k++)
        if (strstr(sbp_key_at(k)->name, "cluster.device."))
            rate = sbp_config_get(config, sbp_key_at(k)->name);
    return rate;
}

unsigned sbp_config_model(const sbp_config *config)
{
    const sbp_setting *from = sbp_config_get(config, "model.from");
    const sbp_setting *type = sbp_config_get(config, "model.model_type");
    if ((from && from->model_file) || sbp_config_get(config, "model.graph"))
        return SBP_FOR_GRAPH;
    return type ? 1U << type->integer : 0;
}

bool sbp_config_is_for_megatron(const sbp_config *config)
{
    return sbp_config_integer(config, "parallel.target", 0) != 0;
}
