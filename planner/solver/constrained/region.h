/* Parts of a problem with loads, cut out while all other nodes keep their choices. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_REGION_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_REGION_H

#include "planner/solver/constrained/loaded.h"
#include "planner/solver/constrained/room.h"

/* A set of nodes. */
typedef struct {
    int *node, count;
    int *place; /* of each node of the problem in `node`, or -1 */
} sbp_patch;

sbp_patch sbp_patch_new(sbp_arena *arena, const sbp_loaded *problem);
void sbp_patch_clear(sbp_patch *patch);

/* Adds `seed` and up to `size` - 1 nodes around it. It seldom goes on through a hub, which would
 * scatter it. */
void sbp_patch_grow(sbp_patch *patch, const sbp_loaded *problem, int seed, int size, uint64_t key);

typedef struct {
    const sbp_loaded *problem; /* without a parent; node i is the patch's node i */
    int *choice;               /* as they are */
    const int *border; /* its moment t stands for the whole's from border[t] up to border[t + 1] */
} sbp_cutting;

/* `room` is what `choice` leaves. Where that is negative, the part may hold what it holds now, and
 * no more. Its costs include usage at the prices whose running sums are `sum`. */
sbp_cutting sbp_patch_cut(sbp_arena *arena, const sbp_loaded *problem, const sbp_patch *patch,
                          const int *choice, const sbp_room *room, const double *sum);

#endif
