/* Token ids in NumPy's .npy format. */
#ifndef SBP_FORMATS_NPY_H
#define SBP_FORMATS_NPY_H

#include <stdint.h>

#include "formats/file.h"

typedef struct {
    int64_t offset_bytes, count; /* of the ids, which are read in the order in which they lie */
    int width_bytes;
    bool is_signed, is_big_endian;
} sbp_npy;

sbp_status sbp_npy_parse(sbp_npy *out, sbp_bytes file, sbp_error *err);

/* Values past the range of the result come out negative. */
int64_t sbp_npy_at(const sbp_npy *npy, sbp_bytes file, int64_t index);

#endif
