/* Meshes and shapes. */
#ifndef SBP_LIBSBP_MESH_H
#define SBP_LIBSBP_MESH_H

#include <stdbool.h>

#include "libsbp/base/arena.h"
#include "libsbp/base/text.h"
#include "libsbp/dtype.h"

#define SBP_MAX_DEVICES (1 << 20)
#define SBP_MAX_ELEMENTS ((int64_t)1 << 48) /* of a tensor; keeps sums of bytes inside 64 bits */

static inline bool sbp_has(unsigned set, int member)
{
    return (set >> member) & 1U;
}

static inline int64_t sbp_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t sbp_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t sbp_gcd(int64_t a, int64_t b)
{
    return b ? sbp_gcd(b, a % b) : a;
}

static inline int64_t sbp_round_up(int64_t size, int64_t multiple)
{
    return (size + multiple - 1) / multiple * multiple;
}

sbp_status sbp_mesh_check(const sbp_mesh *mesh, sbp_error *err);
int sbp_mesh_devices(const sbp_mesh *mesh);
void sbp_mesh_coordinates(int coordinate[SBP_MAX_AXES], const sbp_mesh *mesh, int rank);
sbp_text sbp_mesh_text(const sbp_mesh *mesh);

/* A group is the ranks that differ only along a set of `axes` (a bit each), in rank order. */
int sbp_group_size(const sbp_mesh *mesh, unsigned axes);
int sbp_group_member(const sbp_mesh *mesh, unsigned axes, int rank, int index);
int sbp_group_index(const sbp_mesh *mesh, unsigned axes, int rank);

int sbp_placement_rank(const sbp_placement *placement, int index);
int sbp_placement_index(const sbp_placement *placement, int rank); /* -1 if it is outside */
/* That index, for each of `ranks`. */
int *sbp_placement_indices(sbp_arena *arena, const sbp_placement *placement, int ranks);
bool sbp_placement_equal(const sbp_placement *a, const sbp_placement *b);

sbp_status sbp_shape_check(const sbp_shape *shape, sbp_error *err);
bool sbp_shape_equal(const sbp_shape *a, const sbp_shape *b);
sbp_text sbp_shape_text(const sbp_shape *shape);

static inline int sbp_mesh_split_axes(const sbp_mesh *mesh) /* those of more than one device */
{
    int count = 0;
    for (int a = 0; a < mesh->axes; a++)
        count += mesh->size[a] > 1;
    return count;
}

#endif
