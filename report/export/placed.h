/* The layouts that an export gives. They are the plan's, but for the splits that would be wrong for
 * the user's tensor, or that the framework refuses. */
#ifndef SBP_REPORT_EXPORT_PLACED_H
#define SBP_REPORT_EXPORT_PLACED_H

#include "report/export/export.h"

typedef struct {
    sbp_shape shape;
    sbp_layout layout;
} sbp_sharding;

/* A parameter or an input. */
typedef struct {
    const sbp_saved_tensor *tensor;
    sbp_sharding stored;
    sbp_sharding by_heads; /* of a packed q, k and v, as (..., 3, heads, depth); else no dims */
} sbp_placed;

typedef SBP_LIST(sbp_placed) sbp_placed_list;

/* Warns wherever a device's shard will not be the plan's. */
sbp_placed_list sbp_place_tensors(sbp_export *e);

#endif
