#include "libsbp/dtype.h"

#include <strings.h>

#include "libsbp/base/text.h"

#define NAME(dtype, name, ...) [dtype] = (name),
#define FACTS(dtype, name, size_bytes, is_integer) [dtype] = {size_bytes, is_integer},

const char *const sbp_dtype_words[SBP_DTYPES + 1] = {SBP_EACH_DTYPE(NAME)};

static const struct {
    int64_t size_bytes;
    bool is_integer;
} rows[] = {SBP_EACH_DTYPE(FACTS)};

sbp_status sbp_dtype_parse(sbp_dtype *out, const char *text, sbp_error *err)
{
    sbp_text known = {0};
    for (int d = 0; d < SBP_DTYPES; d++) {
        if (strcasecmp(text, sbp_dtype_words[d]) == 0) {
            *out = (sbp_dtype)d;
            return SBP_OK;
        }
        sbp_text_add_option(&known, d, SBP_DTYPES, sbp_dtype_words[d]);
    }
    return SBP_BAD_INPUT(err, "\"%s\" is not a type; use %s", text, known.text);
}

sbp_status sbp_dtype_check(sbp_dtype dtype, sbp_error *err)
{
    if ((unsigned)dtype >= (unsigned)SBP_DTYPES)
        return SBP_BAD_INPUT(err, "%d is not an sbp_dtype", (int)dtype);
    return SBP_OK;
}

int64_t sbp_dtype_bytes(sbp_dtype dtype)
{
    return rows[dtype].size_bytes;
}

const char *sbp_dtype_name(sbp_dtype dtype)
{
    return sbp_dtype_words[dtype];
}

bool sbp_dtype_is_integer(sbp_dtype dtype)
{
    return rows[dtype].is_integer;
}
