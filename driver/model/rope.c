/* From rope_theta and rope_scaling, or transformers 5's rope_parameters, to an sbp_rope. No plan
 * depends on them, so a value that makes no sense fails nothing here: it gives the type "unknown",
 * which an export refuses. */
#include <math.h>
#include <string.h>
#include <strings.h>

#include "driver/model/model.h"

enum { DEFAULT_BASE = 10000 }; /* of Llama, Mistral and Qwen2 alike */

static const sbp_value absent = {.text = ""};

static const sbp_value *value_of(const sbp_assignment *given, bool only_own)
{
    return given && (!only_own || sbp_if_own(given)) ? given->value : &absent;
}

/* NAN for anything but a number. */
static double number_of(const sbp_value *value, double fallback)
{
    double number = fallback;
    if (value->kind && sbp_quantity_parse(&number, value->text, SBP_IN_NUMBER, NULL) != SBP_OK)
        return NAN;
    return number;
}

static double member(const sbp_value *map, const char *key, double fallback)
{
    return number_of(sbp_value_get(map, key), fallback);
}

static bool is_given(const sbp_value *value)
{
    return value->kind == SBP_VALUE_SCALAR || value->members.count;
}

/* In one place transformers prefers rope_scaling to rope_parameters, and the base inside either to
 * rope_theta. The config's own keys come before those of a `from` file. */
static void find_keys(const sbp_value **map, const sbp_value **base, const sbp_config *config)
{
    *map = &absent;
    *base = &absent;
    for (int own = 1; own >= 0; own--) {
        const sbp_value *scaling = value_of(config->given.rope_scaling, own);
        const sbp_value *parameters = value_of(config->given.rope_parameters, own);
        bool is_overridden = is_given(*map);
        const sbp_value *found = is_given(scaling) && !is_overridden ? scaling : parameters;
        if (!is_overridden)
            *map = found;
        if (!(*base)->kind)
            *base = sbp_value_get(found, "rope_theta");
        if (!(*base)->kind)
            *base = value_of(config->given.rope_theta, own);
    }
}

static const char *type_of(const sbp_value *map)
{
    static const char *const types[] = {"default", "linear", "dynamic",
                                        "llama3",  "yarn",   "longrope"};
    const sbp_value *type = sbp_value_get(map, "rope_type");
    if (!type->kind)
        type = sbp_value_get(map, "type");
    for (int i = 0; i < map->members.count; i++)
        if (map->members.at[i].value->kind == SBP_VALUE_MAP) /* one for each type of layer */
            return NULL;
    if (!type->kind)
        return is_given(map) && map->kind != SBP_VALUE_MAP ? NULL : "default";
    for (int t = 0; t < SBP_COUNT(types); t++)
        if (strcmp(type->text, types[t]) == 0)
            return types[t];
    return NULL;
}

/* What YaRN multiplies the sines and cosines by. */
static double yarn_gain(double factor, double mscale)
{
    return factor > 1 ? 1 + 0.1 * mscale * log(factor) : 1;
}

static void read_yarn(sbp_rope *rope, const sbp_value *map, int64_t positions)
{
    double mscale = member(map, "mscale", 0);
    double all_dim = member(map, "mscale_all_dim", 0);
    rope->factor = member(map, "factor", (double)positions / rope->original_positions);
    double gain = yarn_gain(rope->factor, 1);
    if (mscale != 0 && all_dim != 0)
        gain = yarn_gain(rope->factor, mscale) / yarn_gain(rope->factor, all_dim);
    rope->attention_factor = member(map, "attention_factor", gain);
    rope->beta_fast = member(map, "beta_fast", rope->beta_fast);
    rope->beta_slow = member(map, "beta_slow", rope->beta_slow);
    rope->truncate = strcasecmp(sbp_value_get(map, "truncate")->text, "false") != 0;
}

static bool makes_sense(const sbp_rope *rope)
{
    const double all[] = {rope->base,
                          rope->factor,
                          rope->original_positions,
                          rope->low_freq_factor,
                          rope->high_freq_factor,
                          rope->beta_fast,
                          rope->beta_slow,
                          rope->attention_factor};
    for (int i = 0; i < SBP_COUNT(all); i++)
        if (!isfinite(all[i]) || all[i] <= 0)
            return false;
    return true;
}

sbp_rope sbp_resolve_rope(const sbp_config *config, int64_t positions)
{
    const sbp_rope unknown = {.type = "unknown",
                              .base = DEFAULT_BASE,
                              .factor = 1,
                              .original_positions = (double)positions,
                              .low_freq_factor = 1,
                              .high_freq_factor = 4,
                              .beta_fast = 32,
                              .beta_slow = 1,
                              .attention_factor = 1,
                              .truncate = true};
    const sbp_value *map = NULL;
    const sbp_value *base = NULL;
    find_keys(&map, &base, config);
    sbp_rope rope = unknown;
    rope.type = type_of(map);
    if (!rope.type)
        return unknown;
    rope.base = number_of(base, DEFAULT_BASE);
    rope.original_positions = member(map, "original_max_position_embeddings", (double)positions);
    if (strcmp(rope.type, "yarn") == 0)
        read_yarn(&rope, map, positions);
    else if (strcmp(rope.type, "default") != 0)
        rope.factor = member(map, "factor", strcmp(rope.type, "longrope") == 0 ? 1 : NAN);
    if (strcmp(rope.type, "llama3") == 0) {
        rope.low_freq_factor = member(map, "low_freq_factor", NAN);
        rope.high_freq_factor = member(map, "high_freq_factor", NAN);
    }
    return makes_sense(&rope) ? rope : unknown;
}
