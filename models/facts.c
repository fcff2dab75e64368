#include "models/facts.h"

#include <ctype.h>
#include <string.h>

#include "formats/quantity.h"

typedef enum { TEXT, COUNT, TRUTH, NUMBER, CHOICE } fact_kind;

typedef struct {
    size_t offset;
    fact_kind kind;
    const char *key; /* NULL ends a table */
} fact;

#define MEMBER(type, kind, name)                                                                   \
    {                                                                                              \
        offsetof(type, name), kind, #name                                                          \
    }
#define FACT(kind, name) MEMBER(sbp_model_facts, kind, name)
#define ROPE(kind, name) MEMBER(sbp_rope, kind, name)

static const fact basics[] = {FACT(TEXT, precision),
                              FACT(TEXT, attention),
                              FACT(COUNT, global_batch),
                              FACT(COUNT, sequence_length),
                              FACT(COUNT, target_length),
                              FACT(COUNT, layers),
                              FACT(COUNT, decoder_layers),
                              FACT(COUNT, vocabulary),
                              FACT(COUNT, width),
                              FACT(COUNT, feed_forward),
                              FACT(COUNT, heads),
                              FACT(COUNT, key_value_heads),
                              FACT(COUNT, head_depth),
                              FACT(COUNT, positions),
                              FACT(TEXT, activation),
                              FACT(TRUTH, gated),
                              FACT(TRUTH, tied),
                              FACT(TRUTH, qkv_bias),
                              FACT(TRUTH, output_bias),
                              FACT(TRUTH, feed_forward_bias),
                              FACT(NUMBER, epsilon),
                              FACT(NUMBER, dropout),
                              FACT(NUMBER, attention_dropout),
                              {0}};

static const fact details[] = {FACT(NUMBER, embedding_dropout),
                               FACT(NUMBER, initializer_range),
                               FACT(COUNT, relative_buckets),
                               FACT(COUNT, relative_distance),
                               {0}};

static const fact of_rope[] = {ROPE(TEXT, type),
                               ROPE(NUMBER, base),
                               ROPE(NUMBER, factor),
                               ROPE(NUMBER, original_positions),
                               ROPE(NUMBER, low_freq_factor),
                               ROPE(NUMBER, high_freq_factor),
                               ROPE(NUMBER, beta_fast),
                               ROPE(NUMBER, beta_slow),
                               ROPE(NUMBER, attention_factor),
                               ROPE(TRUTH, truncate),
                               {0}};

// NOLINTBEGIN(bugprone-macro-parentheses): a member's name
#define PART(kind, part, name)                                                                     \
    {                                                                                              \
        offsetof(sbp_model_facts, part.name), kind, #name                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

static const fact of_decoder[] = {FACT(COUNT, value_depth),
                                  FACT(NUMBER, rotary_share),
                                  FACT(TRUTH, interleaves_rope),
                                  PART(NUMBER, rope, score_gain),
                                  FACT(CHOICE, qk_norm),
                                  FACT(NUMBER, score_cap),
                                  FACT(TRUTH, has_sinks),
                                  FACT(TRUTH, gates_attention),
                                  FACT(TRUTH, centers_norms),
                                  FACT(NUMBER, gain_offset),
                                  PART(COUNT, latent, query_rank),
                                  PART(COUNT, latent, key_rank),
                                  PART(COUNT, latent, plain_depth),
                                  PART(COUNT, latent, rope_depth),
                                  {0}};

static const fact of_linear[] = {PART(COUNT, linear, key_heads), PART(COUNT, linear, value_heads),
                                 PART(COUNT, linear, key_depth), PART(COUNT, linear, value_depth),
                                 PART(COUNT, linear, taps),      {0}};

static const fact of_experts[] = {
    PART(COUNT, experts, count),           PART(COUNT, experts, top_k),
    PART(COUNT, experts, width),           PART(COUNT, experts, shared_width),
    PART(NUMBER, experts, imbalance),      PART(COUNT, experts, groups),
    PART(COUNT, experts, top_groups),      PART(NUMBER, experts, scale),
    PART(NUMBER, experts, balance_factor), PART(NUMBER, experts, limit),
    PART(TRUTH, experts, by_sigmoid),      PART(TRUTH, experts, normalizes),
    PART(TRUTH, experts, has_choice_bias), PART(TRUTH, experts, has_balance_loss),
    PART(TRUTH, experts, has_biases),      {0}};

/* A decoder's layers have a letter each: for the mixer, in upper case with experts; and "r" or "-"
 * for RoPE. */
static const char mixer_letters[] = "fscl";

static void write_facts(sbp_json *json, const fact *table, const void *record)
{
    for (const fact *f = table; f->key; f++) {
        const void *value = (const char *)record + f->offset;
        if (f->kind == TEXT)
            sbp_json_string(json, f->key, *(const char *const *)value);
        else if (f->kind == COUNT)
            sbp_json_integer(json, f->key, *(const int64_t *)value);
        else if (f->kind == CHOICE)
            sbp_json_integer(json, f->key, *(const sbp_qk_norm *)value);
        else if (f->kind == TRUTH)
            sbp_json_word(json, f->key, *(const bool *)value ? "true" : "false");
        else
            sbp_json_word(json, f->key, sbp_number_text(*(const double *)value).text);
    }
}

static void write_map(sbp_json *json, const char *key, const fact *table, const void *record)
{
    sbp_json_open(json, key, '{');
    write_facts(json, table, record);
    sbp_json_close(json, '}');
}

static void write_decoder(sbp_json *json, const sbp_model_facts *facts)
{
    bool has_experts = false;
    write_map(json, "decoder", of_decoder, facts);
    sbp_json_open(json, "layer_kinds", '[');
    for (const sbp_layer_spec *layer = facts->layer; layer < facts->layer + facts->layers;
         layer++) {
        int letter = (unsigned char)mixer_letters[layer->mixer];
        sbp_json_string(json, NULL,
                        sbp_text_of("%c%c", layer->has_experts ? toupper(letter) : letter,
                                    layer->has_rope ? 'r' : '-')
                            .text);
        has_experts |= layer->has_experts;
    }
    sbp_json_close(json, ']');
    if (facts->linear.taps)
        write_map(json, "linear", of_linear, facts);
    if (has_experts)
        write_map(json, "experts", of_experts, facts);
}

void sbp_model_facts_write(sbp_json *json, const sbp_model_facts *facts)
{
    write_facts(json, basics, facts);
    write_facts(json, details, facts);
    if (facts->rope.type)
        write_map(json, "rope", of_rope, &facts->rope);
    if (facts->layer)
        write_decoder(json, facts);
    if (facts->departures.count)
        sbp_json_strings(json, "departures", facts->departures);
    if (facts->windows)
        sbp_json_integers(json, "windows", facts->windows, (int)facts->layers);
}

static bool read_fact(void *out, fact_kind kind, const char *text)
{
    switch (kind) {
    case TEXT:
        *(const char **)out = text;
        return *text;
    case COUNT:
        return sbp_integer_parse(out, text) && *(int64_t *)out >= 0;
    case CHOICE:
        *(sbp_qk_norm *)out = (sbp_qk_norm)(*text - '0');
        return *text >= '0' && *text <= '0' + SBP_QK_NORM_BARE && !text[1];
    case TRUTH:
        return (*(bool *)out = strcmp(text, "true") == 0) || strcmp(text, "false") == 0;
    default:
        return sbp_quantity_parse(out, text, SBP_IN_NUMBER, NULL) == SBP_OK;
    }
}

static sbp_status read_facts(void *record, const fact *table, const sbp_value *map,
                             const char *section, sbp_error *err)
{
    for (const fact *f = table; f->key; f++)
        if (!read_fact((char *)record + f->offset, f->kind, sbp_value_get(map, f->key)->text))
            return SBP_BAD_INPUT(err, "%s.%s is missing or damaged; plan again", section, f->key);
    return SBP_OK;
}

static sbp_status read_windows(sbp_model_facts *out, sbp_arena *arena, const sbp_value *list,
                               sbp_error *err)
{
    int64_t *windows = SBP_NEW(arena, int64_t, list->members.count);
    bool is_whole = list->members.count == out->layers;
    for (int i = 0; i < list->members.count && is_whole; i++)
        is_whole = read_fact(&windows[i], COUNT, list->members.at[i].value->text);
    if (!is_whole)
        return SBP_BAD_INPUT(err, "model.windows must have a size for each layer; plan again");
    out->windows = windows;
    return SBP_OK;
}

static sbp_status read_decoder(sbp_model_facts *out, sbp_arena *arena, const sbp_value *map,
                               sbp_error *err)
{
    const sbp_value *kinds = sbp_value_get(map, "layer_kinds");
    sbp_layer_spec *layers = SBP_NEW(arena, sbp_layer_spec, kinds->members.count);
    bool is_whole = kinds->members.count == out->layers;
    for (int i = 0; i < kinds->members.count && is_whole; i++) {
        const char *kind = kinds->members.at[i].value->text;
        const char *mixer =
            strlen(kind) == 2 ? strchr(mixer_letters, tolower((unsigned char)*kind)) : NULL;
        is_whole = mixer;
        if (mixer)
            layers[i] = (sbp_layer_spec){.mixer = (sbp_mixer)(mixer - mixer_letters),
                                         .has_rope = kind[1] == 'r',
                                         .has_experts = *kind != *mixer};
    }
    if (!is_whole)
        return SBP_BAD_INPUT(err, "model.layer_kinds must have a kind for each layer; plan again");
    out->layer = layers;
    if (sbp_value_get(map, "linear")->kind)
        SBP_TRY(read_facts(out, of_linear, sbp_value_get(map, "linear"), "model.linear", err));
    if (sbp_value_get(map, "experts")->kind)
        SBP_TRY(read_facts(out, of_experts, sbp_value_get(map, "experts"), "model.experts", err));
    return read_facts(out, of_decoder, sbp_value_get(map, "decoder"), "model.decoder", err);
}

sbp_status sbp_model_facts_read(sbp_model_facts *out, sbp_arena *arena, const sbp_value *map,
                                sbp_error *err)
{
    const sbp_value *rope = sbp_value_get(map, "rope");
    const sbp_value *windows = sbp_value_get(map, "windows");
    *out = (sbp_model_facts){.has_details = sbp_value_get(map, details[0].key)->kind};
    SBP_TRY(read_facts(out, basics, map, "model", err));
    if (out->has_details)
        SBP_TRY(read_facts(out, details, map, "model", err));
    if (rope->kind)
        SBP_TRY(read_facts(&out->rope, of_rope, rope, "model.rope", err));
    if (sbp_value_get(map, "decoder")->kind)
        SBP_TRY(read_decoder(out, arena, map, err));
    const sbp_value *departures = sbp_value_get(map, "departures");
    for (int i = 0; i < departures->members.count; i++)
        *SBP_PUSH(arena, out->departures) = departures->members.at[i].value->text;
    return windows->kind ? read_windows(out, arena, windows, err) : SBP_OK;
}
