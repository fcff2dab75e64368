#include "formats/quantity.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "libsbp/base/arena.h"

/* Reads a decimal number whatever the locale, and returns what follows it; NULL if there is none.
 */
static const char *read_number(double *out, const char *text)
{
    char digits[64] = "";
    size_t length = 0;
    while (isspace((unsigned char)*text))
        text++;
    for (; *text && strchr("0123456789+-.eE_", *text); text++) {
        if (length + 1 == sizeof digits)
            return NULL;
        if (*text != '_')
            digits[length++] = *text;
    }
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    locale_t before = uselocale(plain);
    char *end = NULL;
    *out = strtod(digits, &end);
    uselocale(before);
    if (plain)
        freelocale(plain);
    while (isspace((unsigned char)*text))
        text++;
    return length > 0 && !*end && isfinite(*out) ? text : NULL;
}

bool sbp_integer_parse(int64_t *out, const char *text)
{
    double value = 0;
    const char *rest = read_number(&value, text);
    if (!rest || *rest || value != floor(value) || fabs(value) >= 0x1p53)
        return false;
    *out = (int64_t)value;
    return true;
}

/* Moves past K, M, G, T or P, with an optional i, and returns the multiplier. */
static double read_prefix(const char **unit)
{
    static const char prefixes[] = "kmgtp";
    const char *found = **unit ? strchr(prefixes, tolower((unsigned char)**unit)) : NULL;
    if (!found)
        return 1;
    bool binary = tolower((unsigned char)*++*unit) == 'i';
    *unit += binary;
    return pow(binary ? 1024 : 1000, (double)(found - prefixes + 1));
}

/* 0 if `unit` is none of this dimension's. */
static double unit_value(const char *unit, sbp_dimension dimension)
{
    static const struct {
        const char *name;
        double value;
    } units[][10] = {
        [SBP_IN_NUMBER] = {{"", 1}},
        [SBP_IN_BYTES] = {{"B", 1}},
        [SBP_IN_BANDWIDTH] =
            {{"B/s", 1}, {"Bps", 1}, {"b/s", 0.125}, {"bps", 0.125}, {"bit/s", 0.125}},
        [SBP_IN_FLOPS] = {{"FLOP/s", 1}, {"FLOPS", 1}},
        [SBP_IN_SECONDS] =
            {
                {"ns", 1e-9},
                {"us", 1e-6},
                {"\xc2\xb5s", 1e-6},
                {"ms", 1e-3},
                {"s", 1},
                {"m", 60},
                {"min", 60},
                {"h", 3600},
                {"d", 86400},
            },
        [SBP_IN_COUNT] = {{"", 1}, {"K", 1e3}, {"M", 1e6}, {"B", 1e9}, {"T", 1e12}},
    };
    /* In a bandwidth the b's case tells bits from bytes, so a careless "gb/s" is refused. */
    bool careless =
        dimension == SBP_IN_BANDWIDTH && islower((unsigned char)*unit) && strstr(unit, "b/s");
    double prefix =
        dimension == SBP_IN_NUMBER || dimension >= SBP_IN_SECONDS ? 1 : read_prefix(&unit);
    int (*compare)(const char *, const char *) =
        dimension == SBP_IN_BANDWIDTH ? strcmp : strcasecmp;
    for (int i = 0; units[dimension][i].name && !careless; i++)
        if (compare(units[dimension][i].name, unit) == 0)
            return prefix * units[dimension][i].value;
    return 0;
}

sbp_status sbp_quantity_parse(double *out, const char *text, sbp_dimension dimension,
                              sbp_error *err)
{
    static const char *const expected[] = {
        [SBP_IN_NUMBER] = "a number; write it as 0.001 or 1e-3",
        [SBP_IN_BYTES] = "a size with a unit; write it as 12GiB or 500MB",
        [SBP_IN_BANDWIDTH] =
            "a bandwidth with a unit; write it as 100Gb/s (bits) or 25GB/s (bytes)",
        [SBP_IN_FLOPS] = "a rate with a unit; write it as 270TFLOP/s",
        [SBP_IN_SECONDS] = "a time with a unit; write it as 5us, 90s, 30min or 4h",
        [SBP_IN_COUNT] = "a count; write it as 1e12, 300B or 15T"};
    const char *unit = read_number(out, text);
    double scale = !unit ? 0 : !*unit && *out == 0 ? 1 : unit_value(unit, dimension);
    if (scale == 0)
        return SBP_BAD_INPUT(err, "\"%s\" is not %s", text, expected[dimension]);
    *out *= scale;
    return SBP_OK;
}
