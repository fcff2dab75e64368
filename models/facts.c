#include "models/facts.h"

#include <string.h>

#include "formats/quantity.h"

typedef enum { TEXT, COUNT, TRUTH, NUMBER } fact_kind;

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

static void write_facts(sbp_json *json, const fact *table, const void *record)
{
    for (const fact *f = table; f->key; f++) {
        const void *value = (const char *)record + f->offset;
        if (f->kind == TEXT)
            sbp_json_string(json, f->key, *(const char *const *)value);
        else if (f->kind == COUNT)
            sbp_json_integer(json, f->key, *(const int64_t *)value);
        else if (f->kind == TRUTH)
            sbp_json_word(json, f->key, *(const bool *)value ? "true" : "false");
        else
            sbp_json_word(json, f->key, sbp_number_text(*(const double *)value).text);
    }
}

void sbp_model_facts_write(sbp_json *json, const sbp_model_facts *facts)
{
    write_facts(json, basics, facts);
    write_facts(json, details, facts);
    if (facts->rope.type) {
        sbp_json_open(json, "rope", '{');
        write_facts(json, of_rope, &facts->rope);
        sbp_json_close(json, '}');
    }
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
    const sbp_value *departures = sbp_value_get(map, "departures");
    for (int i = 0; i < departures->members.count; i++)
        *SBP_PUSH(arena, out->departures) = departures->members.at[i].value->text;
    return windows->kind ? read_windows(out, arena, windows, err) : SBP_OK;
}
