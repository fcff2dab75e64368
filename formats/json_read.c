/* JSON, through jansson. */
#include <string.h>

#include "formats/encoding.h"
#include "formats/json_memory.h"
#include "formats/value.h"

enum { BYTES_A_FURTHER_VALUE = 12 }; /* a plan file has about 25 */

static const char *scalar_text(sbp_arena *arena, sbp_arena *scratch, const json_t *json)
{
    if (json_is_string(json))
        return sbp_print(arena, "%s", json_string_value(json));
    if (json_is_integer(json))
        return sbp_print(arena, "%" JSON_INTEGER_FORMAT, json_integer_value(json));
    return sbp_print(arena, "%s", sbp_json_scalar_text(scratch, json).text);
}

static const sbp_value *convert(sbp_arena *arena, sbp_arena *scratch, json_t *json)
{
    sbp_value *value = SBP_NEW(arena, sbp_value, 1);
    value->text = "";
    if (json_is_object(json)) {
        value->kind = SBP_VALUE_MAP;
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at))
            *SBP_PUSH(arena, value->members) =
                (sbp_member){.key = sbp_print(arena, "%s", json_object_iter_key(at)),
                             .value = convert(arena, scratch, json_object_iter_value(at))};
    } else if (json_is_array(json)) {
        value->kind = SBP_VALUE_LIST;
        for (size_t i = 0; i < json_array_size(json); i++)
            SBP_PUSH(arena, value->members)->value =
                convert(arena, scratch, json_array_get(json, i));
    } else if (!json_is_null(json)) {
        value->kind = SBP_VALUE_SCALAR;
        value->text = scalar_text(arena, scratch, json);
    }
    return value;
}

sbp_status sbp_json_check_size(sbp_bytes text, const char *name, sbp_error *err)
{
    size_t most = SBP_MOST_VALUES + text.size / BYTES_A_FURTHER_VALUE;
    size_t values = 0;
    int64_t depth = 0;
    bool is_quoted = false;
    for (size_t i = 0; i < text.size && values <= most && depth <= SBP_DEEPEST_VALUE; i++) {
        char c = text.data[i];
        is_quoted ^= c == '"';
        i += is_quoted && c == '\\';
        values += !is_quoted && (c == ',' || c == '[' || c == '{');
        depth += is_quoted ? 0 : (c == '[' || c == '{') - (c == ']' || c == '}');
    }
    if (depth > SBP_DEEPEST_VALUE)
        return SBP_BAD_INPUT(err, "%s: nested more than %d deep", name, SBP_DEEPEST_VALUE);
    return values <= most
               ? SBP_OK
               : SBP_BAD_INPUT(err, "%s holds more than %zu values; is it the right file?", name,
                               most);
}

sbp_status sbp_json_parse(const sbp_value **out, sbp_arena *arena, sbp_bytes text, const char *name,
                          sbp_error *err)
{
    sbp_arena *holder = sbp_arena_child(arena);
    SBP_TRY(sbp_text_decode(&text, holder, name, err));
    if (text.size >= 4 && memchr(text.data, 0, 4))
        return SBP_BAD_INPUT(
            err, "%s is binary, or UTF-16 without a byte-order mark; save it as UTF-8", name);
    SBP_TRY(sbp_json_check_size(text, name, err));
    json_error_t problem;
    json_t *json = sbp_json_load(holder, text, JSON_REJECT_DUPLICATES, &problem);
    if (!json && json_error_code(&problem) == json_error_numeric_overflow)
        json =
            sbp_json_load(holder, text, JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL, &problem);
    if (!json) {
        const char *pasted = sbp_paste_advice(text, (size_t)problem.line);
        return SBP_BAD_INPUT(
            err, "%s:%d: not valid JSON: %s; %s", name, problem.line, problem.text,
            pasted ? pasted
            : json_error_code(&problem) == json_error_premature_end_of_input
                ? "the text is empty or cut short"
                : "JSON has no comments, trailing commas, repeated keys, NaN or Infinity");
    }
    *out = convert(arena, holder, json);
    sbp_arena_free(holder);
    return SBP_OK;
}
