#include "formats/model_facts.h"

#include <string.h>

#include "formats/quantity.h"

typedef enum { TEXT, COUNT, TRUTH, NUMBER } fact_kind;

#define FACT(kind, name)                                                                           \
    {                                                                                              \
        offsetof(sbp_model_facts, name), kind, #name                                               \
    }

static const struct fact {
    size_t offset;
    fact_kind kind;
    const char *key;
} all[] = {FACT(TEXT, precision),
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
           FACT(NUMBER, attention_dropout)};

void sbp_model_facts_write(sbp_json *json, const sbp_model_facts *facts)
{
    for (const struct fact *f = all; f < all + SBP_COUNT(all); f++) {
        const void *value = (const char *)facts + f->offset;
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

sbp_status sbp_model_facts_read(sbp_model_facts *out, const sbp_value *map, sbp_error *err)
{
    for (const struct fact *f = all; f < all + SBP_COUNT(all); f++)
        if (!read_fact((char *)out + f->offset, f->kind, sbp_value_get(map, f->key)->text))
            return SBP_BAD_INPUT(err, "model.%s is missing or damaged; plan again", f->key);
    return SBP_OK;
}
