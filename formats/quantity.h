/* Numbers as people type them: 1e-5, 12_900, 12GiB, 100 Gb/s. */
#ifndef SBP_FORMATS_QUANTITY_H
#define SBP_FORMATS_QUANTITY_H

#include <stdbool.h>
#include <stdint.h>

#include "libsbp/base/error.h"

/* Results are in bytes, bytes per second, operations per second and seconds. */
typedef enum {
    SBP_IN_NUMBER,
    SBP_IN_BYTES,
    SBP_IN_BANDWIDTH,
    SBP_IN_FLOPS,
    SBP_IN_SECONDS,
    SBP_IN_COUNT
} sbp_dimension;

sbp_status sbp_quantity_parse(double *out, const char *text, sbp_dimension dimension,
                              sbp_error *err);

bool sbp_integer_parse(int64_t *out, const char *text); /* up to 2^53 in size */

#endif
