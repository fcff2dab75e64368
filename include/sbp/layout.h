/* Meshes, shapes and layouts: plain values that say which rank holds which part of a tensor. */
#ifndef SBP_LAYOUT_H
#define SBP_LAYOUT_H

#include <stdint.h>

#include "sbp/error.h"

#define SBP_MAX_AXES 8 /* of a mesh */
#define SBP_MAX_DIMS 8 /* of a tensor */

/* Bytes are unsigned, and their sums wrap around. */
typedef enum { SBP_FP32, SBP_FP16, SBP_BF16, SBP_INT32, SBP_INT64, SBP_BYTES } sbp_dtype;

/* Ranks map to coordinates row-major, so axis 0 crosses the slowest links. */
typedef struct {
    int axes;
    int size[SBP_MAX_AXES];
} sbp_mesh;

/* A mesh over some of a communicator's ranks. */
typedef struct {
    sbp_mesh mesh;
    const int *ranks; /* one for each device, row-major; NULL for 0, 1, 2, ... */
} sbp_placement;

typedef struct {
    int dims;
    int64_t extent[SBP_MAX_DIMS];
} sbp_shape;

/* What a tensor is along one mesh axis. A value d >= 0 means split along dimension d. */
enum { SBP_BROADCAST = -1, SBP_PARTIAL = -2, SBP_PARTIAL_MAX = -3 };

typedef struct {
    int axes;
    int on[SBP_MAX_AXES];
} sbp_layout;

/* The part of a tensor that one rank holds, stored densely in row-major order. */
typedef struct {
    sbp_shape shape;
    int64_t start[SBP_MAX_DIMS];
} sbp_shard;

/* Reads "4x2", "[4, 2]" or "(4,2)". */
SBP_API sbp_status sbp_mesh_parse(sbp_mesh *out, const char *text, sbp_error *err);

/* Reads "64,512,768" in the same notations; "()" is a scalar. */
SBP_API sbp_status sbp_shape_parse(sbp_shape *out, const char *text, sbp_error *err);

/* Reads "fp32", "fp16", "bf16", "int32", "int64" or "bytes". */
SBP_API sbp_status sbp_dtype_parse(sbp_dtype *out, const char *text, sbp_error *err);

/* Reads "(S(0), B)", "S0,B", and the OneFlow and DTensor spellings, in any letter case. */
SBP_API sbp_status sbp_layout_parse(sbp_layout *out, const char *text, sbp_error *err);

/* Splits are balanced and nested: the first `n mod k` parts get one more element, and a later mesh
 * axis splits what the earlier ones left. A shard may be empty. In a placement, `rank` is the
 * position in its list. */
SBP_API sbp_status sbp_shard_find(sbp_shard *out, const sbp_shape *shape, const sbp_mesh *mesh,
                                  const sbp_layout *layout, int rank, sbp_error *err);

/* Of a shape that another function has accepted or made, whose elements are at most 2^48. */
SBP_API int64_t sbp_shape_elements(const sbp_shape *shape);

#endif
