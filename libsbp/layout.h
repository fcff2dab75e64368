/* Layouts, and the shards that they give each rank. */
#ifndef SBP_LIBSBP_LAYOUT_H
#define SBP_LIBSBP_LAYOUT_H

#include "libsbp/mesh.h"

static inline bool sbp_is_split(int state)
{
    return state >= 0;
}

static inline bool sbp_is_partial(int state)
{
    return state <= SBP_PARTIAL;
}

/* `state` on every axis that has more than one device. */
sbp_layout sbp_layout_uniform(const sbp_mesh *mesh, int state);

/* The layout of the tensor's gradient: S stays, B and P swap. */
sbp_layout sbp_layout_dual(const sbp_layout *layout, const sbp_mesh *mesh);

/* Checks a layout from outside against a tensor and a mesh, and gives its one internal form:
 * B on axes of size 1, where all layouts are the same, and zeros past the last axis. */
sbp_status sbp_layout_adopt(sbp_layout *out, const sbp_layout *layout, const sbp_shape *shape,
                            const sbp_mesh *mesh, sbp_error *err);

unsigned sbp_layout_axes(const sbp_layout *layout, int state); /* where it is `state` */
bool sbp_layout_is_partial(const sbp_layout *layout);
bool sbp_layout_equal(const sbp_layout *a, const sbp_layout *b);
sbp_text sbp_layout_text(const sbp_layout *layout);
sbp_text sbp_state_text(int state);            /* on one axis */
int sbp_layout_dims(const sbp_layout *layout); /* the fewest that a tensor in it can have */

/* Moves past a layout in brackets, or one state without them. */
bool sbp_layout_take(const char **at, sbp_layout *out);

/* sbp_shard_find() for arguments that are known to be valid. */
sbp_shard sbp_shard_of(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout,
                       int rank);

/* Rank 0's shard, which is the largest in every dimension. */
sbp_shape sbp_largest_shard(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout);
int64_t sbp_largest_elements(const sbp_shape *shape, const sbp_mesh *mesh,
                             const sbp_layout *layout);

sbp_shard sbp_shard_overlap(const sbp_shard *a, const sbp_shard *b);

/* A shard is a sequence of rows along its last dimension; a scalar is one row of one element. */
int64_t sbp_shard_row_length(const sbp_shard *shard);
int64_t sbp_shard_rows(const sbp_shard *shard); /* 0 if the shard is empty */

/* Where a row of `shard` starts among the elements of `outer`, which contains it. */
int64_t sbp_shard_row_offset(const sbp_shard *shard, const sbp_shard *outer, int64_t row);

#endif
