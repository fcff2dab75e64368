#include "formats/op_text.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "formats/quantity.h"

static const char spaces[] = " \t\r\n";

static const char *without(sbp_arena *arena, const char *text, size_t length, const char *unwanted)
{
    char *kept = sbp_alloc(arena, length + 1, 1);
    for (size_t i = 0, count = 0; i < length; i++)
        if (!strchr(unwanted, text[i]))
            kept[count++] = text[i];
    return kept;
}

static sbp_status parse_number(double *out, const char *text, sbp_error *err)
{
    const char *digits = text + (*text == '-');
    if (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0)
        *out = strlen(text) == strlen("true");
    else if (strcasecmp(digits + (*digits == '.'), "inf") == 0)
        *out = INFINITY;
    else if (sbp_quantity_parse(out, digits, SBP_IN_NUMBER, NULL) != SBP_OK)
        return SBP_BAD_INPUT(err, "\"%s\" is not a number", text);
    if (digits > text)
        *out = -*out;
    return SBP_OK;
}

/* Counts one more than `out` holds, if there are more. */
static sbp_status parse_numbers(double out[SBP_MAX_DIMS + 1], int *count, sbp_arena *arena,
                                const char *text, sbp_error *err)
{
    static const char between[] = "[](), \t";
    for (*count = 0; *(text += strspn(text, between)) && *count <= SBP_MAX_DIMS;) {
        size_t length = strcspn(text, between);
        SBP_TRY(parse_number(&out[(*count)++], without(arena, text, length, ""), err));
        text += length;
    }
    return SBP_OK;
}

sbp_status sbp_attrs_parse(sbp_attrs *attrs, sbp_arena *arena, const sbp_op_def *def,
                           const char *name, const char *text, sbp_error *err)
{
    double values[SBP_MAX_DIMS + 1];
    int count = 0;
    if (sbp_attr_words(def, name))
        return sbp_attrs_set_word(attrs, def, name, text, err);
    SBP_TRY_AT(name, parse_numbers(values, &count, arena, text, err), err);
    return sbp_attrs_set(attrs, def, name, values, count, err);
}

static sbp_status set_linear(sbp_op_def *def, sbp_arena *arena, const char *text, sbp_error *err)
{
    double inputs[SBP_MAX_DIMS + 1];
    int count = 0;
    if (def->linear)
        return SBP_BAD_INPUT(err, "give only one of linear and linear_jointly");
    SBP_TRY(parse_numbers(inputs, &count, arena, text, err));
    for (int i = 0; i < count; i++) {
        if (inputs[i] != floor(inputs[i]) || inputs[i] < 0)
            return SBP_BAD_INPUT(err, "give the inputs' numbers, from 0, as in 0,1");
        def->linear |= 1U << (int)fmin(inputs[i], SBP_MAX_INPUTS);
    }
    return SBP_OK;
}

__attribute__((nonnull(1))) static sbp_status
set_trait(sbp_op_def *def, sbp_arena *arena, const char *key, const char *text, sbp_error *err)
{
    const char **letters = strcmp(key, "sum") == 0     ? &def->rule.summed
                           : strcmp(key, "max") == 0   ? &def->rule.maxed
                           : strcmp(key, "whole") == 0 ? &def->rule.whole
                                                       : NULL;
    if (letters) {
        const char *all = sbp_print(arena, "%s%s", *letters ? *letters : "", text);
        all = without(arena, all, strlen(all), "[](), \t");
        *letters = *all ? all : NULL;
        return SBP_OK;
    }
    if (strcmp(key, "linear") == 0 || strcmp(key, "linear_jointly") == 0) {
        def->linear_jointly = strcmp(key, "linear") != 0;
        return sbp_error_at(key, set_linear(def, arena, text, err), err);
    }
    if (strcmp(key, "flops") != 0)
        return SBP_BAD_INPUT(err,
                             "a rule has no setting \"%s\"; use sum, max, whole, linear, "
                             "linear_jointly or flops",
                             key);
    if (parse_number(&def->flops_each_point, text, NULL) != SBP_OK ||
        !(def->flops_each_point > 0 && def->flops_each_point <= 1e12))
        return SBP_BAD_INPUT(err, "flops is \"%s\"; use a number above 0, up to 1e12", text);
    return SBP_OK;
}

/* Where the next word that has an = begins, or else the end. */
static const char *next_setting(const char *text)
{
    const char *at = text + strcspn(text, "=");
    if (!*at)
        return at;
    while (at > text && strchr(spaces, at[-1]))
        at--;
    while (at > text && !strchr(spaces, at[-1]))
        at--;
    return at;
}

sbp_status sbp_op_parse(const sbp_op_def **out, sbp_attrs *attrs, sbp_arena *arena,
                        const char *name, const char *text, sbp_error *err)
{
    const char *at = next_setting(text);
    const char *head = without(arena, text, (size_t)(at - text), spaces);
    sbp_op_def *own = name || strpbrk(head, ",>") ? SBP_NEW(arena, sbp_op_def, 1) : NULL;
    if (own)
        *own = (sbp_op_def){.name = name ? name : head, .rule.text = head};
    *out = own;
    if (!own)
        SBP_TRY(sbp_op_find(out, head, err));
    *attrs = sbp_attrs_default(*out);
    while (*at) {
        const char *value = strchr(at, '=') + 1;
        const char *key = without(arena, at, (size_t)(value - 1 - at), spaces);
        at = next_setting(value);
        value = without(arena, value, (size_t)(at - value), spaces);
        SBP_TRY(own ? set_trait(own, arena, key, value, err)
                    : sbp_attrs_parse(attrs, arena, *out, key, value, err));
    }
    return own ? sbp_op_complete(own, err) : SBP_OK;
}
