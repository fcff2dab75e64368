#include "formats/t5_config.h"

#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#include "formats/value.h"

typedef enum { INTEGER, NUMBER, BOOLEAN, WORD } field_type;

#define FIELD(name, type)                                                                          \
    {                                                                                              \
#name, offsetof(sbp_t5, name), type                                                        \
    }

static const struct {
    const char *name;
    size_t offset;
    field_type type;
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

static json_t *value_of(const sbp_t5 *model, int f)
{
    const void *at = (const char *)model + fields[f].offset;
    return fields[f].type == INTEGER   ? json_integer(*(const int64_t *)at)
           : fields[f].type == NUMBER  ? json_real(*(const double *)at)
           : fields[f].type == BOOLEAN ? json_boolean(*(const bool *)at)
                                       : json_string(*(const char *const *)at);
}

static void release(void *json)
{
    json_decref(json);
}

/* transformers 5 never scales the output of an mT5, so one that is scaled is written as a T5. */
sbp_status sbp_t5_config_text(sbp_bytes *out, sbp_arena *arena, const sbp_t5 *model,
                              bool multilingual, int64_t end_id, sbp_error *err)
{
    const size_t flags = JSON_INDENT(2) | JSON_REAL_PRECISION(15);
    const char *projection =
        sbp_print(arena, "%s%s", model->is_gated_act ? "gated-" : "", model->dense_act_fn);
    multilingual &= !model->scale_decoder_outputs;
    json_t *root = json_pack(
        "{s[s] ss sb sI sf sf ss}", "architectures",
        multilingual ? "MT5ForConditionalGeneration" : "T5ForConditionalGeneration", "model_type",
        multilingual ? "mt5" : "t5", "is_encoder_decoder", 1, "eos_token_id", (json_int_t)end_id,
        "dropout_rate", model->dropout_rate, "initializer_factor", model->initializer_factor,
        "feed_forward_proj", strcmp(projection, "gated-gelu_new") == 0 ? "gated-gelu" : projection);
    sbp_arena_defer(arena, release, root);
    for (int f = 0; f < SBP_COUNT(fields); f++)
        if (json_object_set_new(root, fields[f].name, value_of(model, f)) != 0)
            return SBP_OUT_OF_MEMORY(err);
    size_t size = json_dumpb(root, NULL, 0, flags);
    char *text = sbp_alloc(arena, size + 1, 1);
    if (size == 0 || json_dumpb(root, text, size, flags) != size)
        return SBP_OUT_OF_MEMORY(err);
    text[size] = '\n';
    *out = (sbp_bytes){text, size + 1};
    return SBP_OK;
}

static sbp_text text_of(const sbp_t5 *model, int f)
{
    sbp_text text = {0};
    const void *at = (const char *)model + fields[f].offset;
    if (fields[f].type == INTEGER)
        sbp_text_add(&text, "%lld", (long long)*(const int64_t *)at);
    else if (fields[f].type == NUMBER)
        sbp_text_add(&text, "%.15g", *(const double *)at);
    else if (fields[f].type == BOOLEAN)
        sbp_text_add(&text, "%s", *(const bool *)at ? "true" : "false");
    else
        sbp_text_add(&text, "\"%s\"", *(const char *const *)at);
    return text;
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
