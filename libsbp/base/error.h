/* Raising and passing on errors. */
#ifndef SBP_LIBSBP_BASE_ERROR_H
#define SBP_LIBSBP_BASE_ERROR_H

#include "sbp/error.h"

#define SBP_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

void sbp_error_set(sbp_error *err, sbp_status status, const char *format, ...) SBP_PRINTF(3);

/* Puts "`where`: " before the message if `status` is a failure, and returns `status`. */
sbp_status sbp_error_at(const char *where, sbp_status status, sbp_error *err);

#define SBP_FAIL(err, status, ...) (sbp_error_set(err, status, __VA_ARGS__), (status))
#define SBP_BAD_INPUT(err, ...) SBP_FAIL(err, SBP_ERR_INPUT, __VA_ARGS__)
#define SBP_OUT_OF_MEMORY(err) SBP_FAIL(err, SBP_ERR_NOMEM, "out of memory")

#define SBP_TRY(call)                                                                              \
    do {                                                                                           \
        sbp_status tried_ = (call);                                                                \
        if (tried_ != SBP_OK)                                                                      \
            return tried_;                                                                         \
    } while (0)
#define SBP_TRY_AT(where, call, err) SBP_TRY(sbp_error_at(where, call, err))

/* Refuse what a later release's headers may define. `initializer` names the options' _INIT. */
sbp_status sbp_version_check(unsigned version, const char *initializer, sbp_error *err);
sbp_status sbp_enum_check(unsigned value, unsigned last, const char *what, sbp_error *err);

#endif
