#include "runtime/checkpoint/checkpoint.h"

#include <string.h>

#include "formats/json/write.h"

typedef enum { INTEGER, NUMBER, BOOLEAN, WORD } t5_field_type;

// clang-format off
#define FIELD(key, kind) {.name = #key, .offset = offsetof(sbp_t5, key), .type = (kind)}
// clang-format on

static const struct {
    const char *name;
    size_t offset;
    t5_field_type type;
} fields[] = {FIELD(vocab_size, INTEGER),
              FIELD(d_model, INTEGER),
              FIELD(d_kv, INTEGER),
              FIELD(d_ff, INTEGER),
              FIELD(num_heads, INTEGER),
              FIELD(num_layers, INTEGER),
              FIELD(num_decoder_layers, INTEGER),
              FIELD(relative_attention_num_buckets, INTEGER),
              FIELD(relative_attention_max_distance, INTEGER),
              FIELD(decoder_start_token_id, INTEGER),
              FIELD(pad_token_id, INTEGER),
              FIELD(layer_norm_epsilon, NUMBER),
              FIELD(dense_act_fn, WORD),
              FIELD(is_gated_act, BOOLEAN),
              FIELD(tie_word_embeddings, BOOLEAN),
              FIELD(scale_decoder_outputs, BOOLEAN)};

static sbp_text text_of(const sbp_t5 *model, int f)
{
    const void *at = (const char *)model + fields[f].offset;
    if (fields[f].type == INTEGER)
        return sbp_text_of("%lld", (long long)*(const int64_t *)at);
    if (fields[f].type == NUMBER)
        return sbp_number_text(*(const double *)at);
    if (fields[f].type == BOOLEAN)
        return sbp_text_of("%s", *(const bool *)at ? "true" : "false");
    return sbp_text_of("\"%s\"", *(const char *const *)at);
}

static bool is_handed_on(const char *key)
{
    static const char *const others[] = {/* They are written anew, */
                                         "is_encoder_decoder", "eos_token_id", "dropout_rate",
                                         "initializer_factor", "feed_forward_proj",
                                         /* or are other names of sizes. */
                                         "hidden_size", "num_attention_heads", "num_hidden_layers",
                                         "head_dim", NULL};
    bool is_own =
        !sbp_config_key_is_kept(key) || sbp_word_find(&(int){0}, others, key, NULL) == SBP_OK;
    for (int f = 0; f < SBP_COUNT(fields); f++)
        is_own |= strcmp(fields[f].name, key) == 0;
    return !is_own;
}

/* transformers 5 never scales the output of an mT5, so one that is scaled is written as a T5. */
void sbp_t5_config_write(FILE *out, const sbp_model_source *from)
{
    const sbp_t5 *model = &from->model->t5;
    const sbp_value *source = from->source;
    const sbp_family *family =
        model->scale_decoder_outputs ? sbp_family_find("t5") : from->model->family;
    sbp_json json = {.file = out, .broken_depth = 1};
    sbp_text projection =
        sbp_text_of("%s%s", model->is_gated_act ? "gated-" : "", model->dense_act_fn);
    sbp_json_open(&json, NULL, '{');
    sbp_json_open(&json, "architectures", '[');
    sbp_json_string(&json, NULL, family->trained_as);
    sbp_json_close(&json, ']');
    sbp_json_string(&json, "model_type", family->name);
    sbp_json_word(&json, "is_encoder_decoder", "true");
    sbp_json_integer(&json, "eos_token_id", from->tokenizer->end_id);
    sbp_config_write_float(&json, "dropout_rate", model->dropout_rate);
    sbp_config_write_float(&json, "initializer_factor", model->initializer_factor);
    bool is_usual = strcmp(projection.text, "gated-gelu_new") == 0;
    sbp_json_string(&json, "feed_forward_proj", is_usual ? "gated-gelu" : projection.text);
    for (int f = 0; f < SBP_COUNT(fields); f++)
        if (fields[f].type == NUMBER)
            sbp_config_write_float(&json, fields[f].name,
                                   *(const double *)((const char *)model + fields[f].offset));
        else
            sbp_json_word(&json, fields[f].name, text_of(model, f).text);
    for (int i = 0; source->kind == SBP_VALUE_MAP && i < source->members.count; i++)
        if (is_handed_on(source->members.at[i].key))
            sbp_config_write_value(&json, source->members.at[i].key, source->members.at[i].value);
    sbp_json_close(&json, '}');
}

sbp_text sbp_t5_differences(const sbp_t5 *there, const sbp_t5 *here)
{
    sbp_text all = {0};
    for (int f = 0; f < SBP_COUNT(fields); f++)
        if (strcmp(text_of(there, f).text, text_of(here, f).text) != 0)
            sbp_text_add(&all, "%s%s is %s there and %s here", all.text[0] ? ", " : "",
                         fields[f].name, text_of(there, f).text, text_of(here, f).text);
    return all;
}
