/* Element types. */
#ifndef SBP_LIBSBP_DTYPE_H
#define SBP_LIBSBP_DTYPE_H

#include <stdbool.h>

#include "sbp/layout.h"

/* A row for each: its name, its size in bytes, and whether it is an integer. */
#define SBP_EACH_DTYPE(ROW)                                                                        \
    ROW(SBP_FP32, "fp32", 4, false)                                                                \
    ROW(SBP_FP16, "fp16", 2, false)                                                                \
    ROW(SBP_BF16, "bf16", 2, false)                                                                \
    ROW(SBP_INT32, "int32", 4, true)                                                               \
    ROW(SBP_INT64, "int64", 8, true)                                                               \
    ROW(SBP_BYTES, "bytes", 1, true)

#define SBP_DTYPE_PLACE(dtype, ...) dtype##_PLACE,
enum { SBP_EACH_DTYPE(SBP_DTYPE_PLACE) SBP_DTYPES };

extern const char *const sbp_dtype_words[SBP_DTYPES + 1]; /* ended by NULL */
sbp_status sbp_dtype_check(sbp_dtype dtype, sbp_error *err);
int64_t sbp_dtype_bytes(sbp_dtype dtype);
const char *sbp_dtype_name(sbp_dtype dtype);
bool sbp_dtype_is_integer(sbp_dtype dtype);

#endif
