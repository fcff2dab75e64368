#include "libsbp/base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

sbp_text sbp_text_of(const char *format, ...)
{
    sbp_text text = {0};
    va_list args;
    va_start(args, format);
    vsnprintf(text.text, sizeof text.text, format, args);
    va_end(args);
    return text;
}

void sbp_text_add(sbp_text *text, const char *format, ...)
{
    size_t used = strlen(text->text);
    va_list args;
    va_start(args, format);
    vsnprintf(text->text + used, sizeof text->text - used, format, args);
    va_end(args);
}

void sbp_text_add_option(sbp_text *text, int index, int count, const char *item)
{
    sbp_text_add(text, "%s%s", index == 0 ? "" : index == count - 1 ? " or " : ", ", item);
}

sbp_text sbp_count_text(int64_t count)
{
    sbp_text text = {0};
    if (count < 1000) {
        sbp_text_add(&text, "%" PRId64, count);
    } else {
        text = sbp_count_text(count / 1000);
        sbp_text_add(&text, ",%03d", (int)(count % 1000));
    }
    return text;
}

sbp_text sbp_number_text(double number)
{
    char local[64];
    sbp_text text = {0};
    snprintf(local, sizeof local, "%.15g", number);
    size_t whole = strspn(local, "-0123456789");
    size_t point = strcspn(local + whole, "0123456789e");
    sbp_text_add(&text, "%.*s%s%s", (int)whole, local, point ? "." : "", local + whole + point);
    return text;
}

/* Three significant digits in the largest unit that leaves at least 1. */
static sbp_text scaled(double value, double step, const char *const *units, int unit_count)
{
    int unit = 0;
    for (; value >= step && unit + 1 < unit_count; unit++)
        value /= step;
    sbp_text text = {0};
    int decimals = unit == 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    sbp_text_add(&text, "%.*f %s", decimals, value, units[unit]);
    return text;
}

sbp_text sbp_bytes_text(int64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    return scaled((double)bytes, 1024, units, SBP_COUNT(units));
}

sbp_text sbp_duration_text(double ns)
{
    static const char *const units[] = {"ns", "us", "ms", "s"};
    return ns > 0 ? scaled(ns, 1000, units, SBP_COUNT(units)) : (sbp_text){"0 s"};
}

sbp_text sbp_divisors_text(int64_t n, int64_t least)
{
    enum { MOST = 16, LARGEST_TRIED = 1 << 20 };
    int64_t found[MOST];
    int count = 0;
    for (int64_t d = least; d < n && d <= LARGEST_TRIED && count < MOST - 1; d++)
        if (n % d == 0)
            found[count++] = d;
    found[count++] = n;
    sbp_text text = {0};
    for (int i = 0; i < count; i++) {
        sbp_text_add_option(&text, i, count, "");
        sbp_text_add(&text, "%" PRId64, found[i]);
    }
    return text;
}

/* Overlong forms, surrogates and what lies past U+10FFFF are not. */
bool sbp_is_utf8(const char *text, size_t size)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    const unsigned char *end = (const unsigned char *)text + size;
    for (const unsigned char *c = (const unsigned char *)text; c < end;) {
        uint32_t code = *c++;
        if (code < 0x80)
            continue;
        int more = 1 + (code >= 0xe0) + (code >= 0xf0);
        if (code < 0xc0 || code > 0xf4 || end - c < more)
            return false;
        code &= 0x3fU >> more;
        for (int i = 0; i < more; code = code << 6 | (c[i++] & 0x3fU))
            if ((c[i] & 0xc0) != 0x80)
                return false;
        if (code < least[more] || code > 0x10ffff || code >> 11 == 0xd800 >> 11)
            return false;
        c += more;
    }
    return true;
}

sbp_status sbp_word_find(int *out, const char *const *words, const char *text, sbp_error *err)
{
    for (*out = 0; words[*out]; ++*out)
        if (strcasecmp(words[*out], text) == 0)
            return SBP_OK;
    sbp_text options = {0};
    for (int i = 0; i < *out; i++)
        sbp_text_add_option(&options, i, *out, words[i]);
    return SBP_BAD_INPUT(err, "\"%s\" is not supported; use %s", text, options.text);
}

/* Levenshtein distance, ignoring case, over the first LONGEST characters. */
static int edit_distance(const char *a, const char *b)
{
    enum { LONGEST = 127 };
    int row[LONGEST + 1];
    int n = (int)strnlen(b, LONGEST);
    for (int j = 0; j <= LONGEST; j++)
        row[j] = j;
    for (int i = 0; a[i] && i < LONGEST; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= n; j++) {
            int replace =
                diagonal + (tolower((unsigned char)a[i]) != tolower((unsigned char)b[j - 1]));
            int skip = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = replace < skip ? replace : skip;
        }
    }
    return row[n];
}

void sbp_nearest_offer(sbp_nearest *nearest, const char *word)
{
    int distance = edit_distance(nearest->typed, word);
    if (!nearest->best || distance < nearest->distance) {
        nearest->best = word;
        nearest->distance = distance;
    }
}

const char *sbp_join(sbp_arena *arena, const char *list, const char *separator, const char *item)
{
    return sbp_print(arena, "%s%s%s", list, *list ? separator : "", item);
}
