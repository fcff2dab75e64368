/* What the writers of a config.json share. */
#include "runtime/checkpoint/checkpoint.h"

/* transformers refuses an integer where it expects a float. */
void sbp_config_write_float(sbp_json *json, const char *key, double number)
{
    sbp_text text = sbp_number_text(number);
    if (!strpbrk(text.text, ".e"))
        sbp_text_add(&text, ".0");
    sbp_json_word(json, key, text.text);
}

void sbp_config_write_value(sbp_json *json, const char *key, const sbp_value *value)
{
    bool is_map = value->kind == SBP_VALUE_MAP;
    if (value->is_string) {
        sbp_json_string(json, key, value->text);
    } else if (!is_map && value->kind != SBP_VALUE_LIST) {
        sbp_json_word(json, key, value->kind == SBP_VALUE_NULL ? "null" : value->text);
    } else {
        sbp_json_open(json, key, is_map ? '{' : '[');
        for (const sbp_member *m = value->members.at; m < SBP_END(value->members); m++)
            sbp_config_write_value(json, m->key, m->value);
        sbp_json_close(json, is_map ? '}' : ']');
    }
}

bool sbp_config_key_is_kept(const char *key)
{
    static const char *const dropped[] = {"architectures",
                                          "model_type",
                                          "_name_or_path",
                                          "transformers_version",
                                          "transformers_weights",
                                          "quantization_config",
                                          "auto_map",
                                          "dtype",
                                          "torch_dtype",
                                          NULL};
    return sbp_word_find(&(int){0}, dropped, key, NULL) != SBP_OK;
}
