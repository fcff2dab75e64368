/* From rope_theta and rope_scaling, or transformers 5's rope_parameters, to an sbp_rope. No plan
 * depends on them, so a value that makes no sense fails nothing here: it gives the type "unknown",
 * which an export refuses. */
#include <math.h>
#include <string.h>
#include <strings.h>

#include "driver/model/model.h"

enum { USUAL_BASE = 10000 };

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

/* What one kind of layer is told. */
typedef struct {
    const sbp_value *map, *base;
} rope_keys;

/* In one place transformers prefers rope_scaling to rope_parameters, and the base inside either to
 * the key `theta`. The config's own keys come before those of a `from` file. Where sliding layers
 * have a RoPE of their own, rope_parameters has a map for each `type` of layer. */
static rope_keys find_keys(const sbp_config *config, const char *type, const sbp_assignment *theta,
                           bool is_scaled)
{
    rope_keys keys = {&absent, &absent};
    for (int own = 1; own >= 0; own--) {
        const sbp_value *scaling = value_of(is_scaled ? config->given.rope_scaling : NULL, own);
        const sbp_value *parameters = value_of(config->given.rope_parameters, own);
        if (type)
            parameters = sbp_value_get(parameters, type);
        bool is_overridden = is_given(keys.map);
        const sbp_value *found = is_given(scaling) && !is_overridden ? scaling : parameters;
        if (!is_overridden)
            keys.map = found;
        if (!keys.base->kind)
            keys.base = sbp_value_get(found, "rope_theta");
        if (!keys.base->kind && type)
            keys.base = sbp_value_get(parameters, "rope_theta");
        if (!keys.base->kind)
            keys.base = value_of(theta, own);
    }
    return keys;
}

/* Phi-3 has had two other names for LongRoPE. */
static const char *type_of(const sbp_value *map, const sbp_config *config)
{
    static const char *const types[] = {"default", "linear", "dynamic",
                                        "llama3",  "yarn",   "longrope"};
    const sbp_value *type = sbp_value_get(map, "rope_type");
    if (!type->kind)
        type = sbp_value_get(map, "type");
    for (int i = 0; i < map->members.count; i++)
        if (map->members.at[i].value->kind == SBP_VALUE_MAP) /* one for each type of layer */
            return NULL;
    if (!type->kind || strcmp(type->text, "mrope") == 0)
        return is_given(map) && map->kind != SBP_VALUE_MAP ? NULL : "default";
    if (SBP_READS(config, original_max_position_embeddings) &&
        (strcmp(type->text, "su") == 0 || strcmp(type->text, "yarn") == 0))
        return "longrope";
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
    rope->score_gain = pow(yarn_gain(rope->factor, all_dim), 2);
    rope->beta_fast = member(map, "beta_fast", rope->beta_fast);
    rope->beta_slow = member(map, "beta_slow", rope->beta_slow);
    rope->truncate = strcasecmp(sbp_value_get(map, "truncate")->text, "false") != 0;
}

/* Its divisors are the long ones once the sequence is longer than the original. */
static void read_longrope(sbp_rope *rope, sbp_arena *arena, const sbp_value *map,
                          const sbp_model_facts *m)
{
    bool is_long = (double)m->sequence_length > rope->original_positions;
    const sbp_value *list = sbp_value_get(map, is_long ? "long_factor" : "short_factor");
    rope->factor = member(map, "factor", (double)m->positions / rope->original_positions);
    double gain = sqrt(1 + log(fmax(1, rope->factor)) / log(rope->original_positions));
    rope->attention_factor = member(map, "attention_factor", gain);
    for (int i = 0; i < list->members.count; i++)
        *SBP_PUSH(arena, rope->divisors) = number_of(list->members.at[i].value, NAN);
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
                          rope->attention_factor,
                          rope->score_gain};
    for (int i = 0; i < SBP_COUNT(all); i++)
        if (!isfinite(all[i]) || all[i] <= 0)
            return false;
    return true;
}

/* `usual` is the family's. If that has a type, it is a YaRN that does not truncate. */
static sbp_rope read_rope(sbp_arena *arena, const sbp_config *config, const sbp_model_facts *m,
                          rope_keys keys, sbp_rope usual)
{
    const sbp_value *map = keys.map;
    const sbp_rope unknown = {.type = "unknown",
                              .base = usual.base > 0 ? usual.base : USUAL_BASE,
                              .factor = 1,
                              .original_positions = (double)m->positions,
                              .low_freq_factor = 1,
                              .high_freq_factor = 4,
                              .beta_fast = 32,
                              .beta_slow = 1,
                              .attention_factor = 1,
                              .truncate = true,
                              .score_gain = 1};
    sbp_rope rope = unknown;
    rope.type = type_of(map, config);
    if (!rope.type)
        return unknown;
    rope.base = number_of(keys.base, unknown.base);
    rope.original_positions = member(map, "original_max_position_embeddings", (double)m->positions);
    if (SBP_READS(config, original_max_position_embeddings))
        rope.original_positions = (double)SBP_GIVEN_OR(config, original_max_position_embeddings,
                                                       (int64_t)usual.original_positions);
    if (usual.type && !is_given(map)) {
        rope.type = usual.type;
        rope.factor = usual.factor;
        rope.original_positions = usual.original_positions;
        rope.attention_factor = yarn_gain(usual.factor, 1);
        rope.truncate = false;
    } else if (strcmp(rope.type, "yarn") == 0) {
        read_yarn(&rope, map, m->positions);
    } else if (strcmp(rope.type, "longrope") == 0) {
        read_longrope(&rope, arena, map, m);
    } else if (strcmp(rope.type, "default") != 0) {
        rope.factor = member(map, "factor", NAN);
    }
    if (strcmp(rope.type, "llama3") == 0) {
        rope.low_freq_factor = member(map, "low_freq_factor", NAN);
        rope.high_freq_factor = member(map, "high_freq_factor", NAN);
    }
    return makes_sense(&rope) ? rope : unknown;
}

static const sbp_assignment *either(const sbp_assignment *first, const sbp_assignment *second)
{
    return first ? first : second;
}

void sbp_resolve_rope(sbp_model_facts *m, sbp_arena *arena, const sbp_config *config)
{
    const sbp_by_key *given = &config->given;
    bool has_two = m->local_rope.base > 0;
    bool is_modernbert = SBP_READS(config, global_rope_theta);
    const sbp_assignment *theta = is_modernbert                        ? given->global_rope_theta
                                  : SBP_READS(config, rotary_emb_base) ? given->rotary_emb_base
                                                                       : given->rope_theta;
    const rope_keys keys = find_keys(config, has_two ? "full_attention" : NULL, theta, true);
    m->rope = read_rope(arena, config, m, keys, m->rope);
    double share = member(keys.map, "partial_rotary_factor", 0);
    bool is_overruled = sbp_if_own(either(given->partial_rotary_factor, given->rotary_pct));
    if (share > 0 && share <= 1 && !is_overruled &&
        (SBP_READS(config, partial_rotary_factor) || SBP_READS(config, rotary_pct)))
        m->rotary_share = share;
    if (!has_two)
        return;
    theta = either(given->local_rope_theta, given->rope_local_base_freq);
    m->local_rope =
        read_rope(arena, config, m, find_keys(config, "sliding_attention", theta, is_modernbert),
                  m->local_rope);
}
