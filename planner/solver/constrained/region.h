/* Parts of a problem with loads, cut out while all other nodes keep their choices. */
#ifndef SBP_PLANNER_SOLVER_CONSTRAINED_REGION_H
#define SBP_PLANNER_SOLVER_CONSTRAINED_REGION_H

#include "planner/solver/constrained/loaded.h"
#include "planner/solver/constrained/room.h"
#include "planner/solver/unconstrained/subproblem.h"

/* Adds a patch: `seed` and up to `size` - 1 nodes around it. It seldom goes on through a hub, which
 * would scatter it. */
void sbp_region_grow(sbp_region *region, const sbp_loaded *problem, int seed, int size,
                     uint64_t key);

typedef struct {
    const sbp_loaded *problem; /* without a parent; node i is the region's node i */
    int *choice;               /* as they are */
    const int *border; /* its moment t stands for the whole's from border[t] up to border[t + 1] */
} sbp_cutting;

/* `room` is what `choice` leaves. Where that is negative, the part may hold what it holds now, and
 * no more. Its costs include usage at the prices whose running sums are `sum`. */
sbp_cutting sbp_region_cut(sbp_arena *arena, const sbp_loaded *problem, const sbp_region *region,
                           const int *choice, const sbp_room *room, const double *sum);

#endif
