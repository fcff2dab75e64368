#include "libsbp/base/error.h"

#include <stdarg.h>
#include <stdio.h>

void sbp_error_set(sbp_error *err, sbp_status status, const char *format, ...)
{
    if (!err)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    err->status = status;
}

sbp_status sbp_error_at(const char *where, sbp_status status, sbp_error *err)
{
    if (status != SBP_OK && err && where) {
        sbp_error inner = *err;
        sbp_error_set(err, status, "%s: %s", where, inner.message);
    }
    return status;
}

sbp_status sbp_version_check(unsigned version, const char *initializer, sbp_error *err)
{
    return version == 0 ? SBP_BAD_INPUT(err, "start the options from %s", initializer)
                        : sbp_enum_check(version, 1, "version of options", err);
}

sbp_status sbp_enum_check(unsigned value, unsigned last, const char *what, sbp_error *err)
{
    if (value <= last)
        return SBP_OK;
    return SBP_BAD_INPUT(
        err, "sbp " SBP_VERSION " knows no %s %u; is the program built for a later release?", what,
        value);
}
