/* The space that is searched: every layout of each tensor, and every signature of each op. */
#ifndef SBP_PLANNER_LAYOUTS_SPACE_H
#define SBP_PLANNER_LAYOUTS_SPACE_H

#include "planner/flow.h"
#include "planner/layouts/constraints.h"
#include "planner/layouts/strategy.h"
#include "planner/reshard/router.h"
#include "planner/solver/unconstrained/tables.h"

/* One op's valid signatures, with what each costs a micro-batch. Ops that are alike share one. */
typedef struct {
    SBP_LIST(sbp_signature) signatures;
    int64_t *ns, *forward_ns, *operand_bytes;
    int *layout[SBP_MAX_OPERANDS]; /* each signature's, as the operand's router numbers it */
} sbp_menu;

int64_t sbp_menu_least_bytes(const sbp_menu *menu, const int *signatures, int count);

/* The op that the constraints leave without a signature. */
typedef struct {
    int op;
    const char *cause; /* NULL if there is none */
    sbp_row_list nearest;
} sbp_infeasible;

/* The dimensions of a tensor that may be split, on each axis. */
typedef struct {
    unsigned dims[SBP_MAX_AXES];
} sbp_splits;

/* A part of the space, for meshes on which all of it takes long to list. All zero is the whole. */
typedef struct {
    /* What one baseline needs, which takes a hundredth of the time on three axes. An axis splits
     * only one dimension of a tensor, or two that an all-to-all exchanges, and an op has only the
     * baseline's signature, or none. */
    const sbp_strategy *baseline;
    /* A parameter's axes split different dimensions, so it can be gathered along them in any order.
     */
    bool spreads_parameters;
    /* Or else, for any strategy: the sbp_splits of each shape's extents. Others may be split
     * anyhow. */
    const sbp_map *guide;
} sbp_subspace;

/* What all strategies share. */
typedef struct {
    sbp_arena *arena;
    const sbp_request *request;
    sbp_subspace part;
    int (*narrow_factors)[SBP_MAX_AXES]; /* what its baseline splits of each op */
    sbp_flow flow;                       /* with nothing recomputed, and no pipeline */
    sbp_routers *routers;
    sbp_router **router;             /* of each tensor */
    sbp_tensor_rules *rules;         /* of each tensor */
    const sbp_menu **menu;           /* of each op */
    sbp_map vectors, links;          /* shared by the problems */
    sbp_tables products;             /* likewise, by their solves */
    int most_choices;                /* of any tensor or op */
    int forced_op, forced_signature; /* one op may be held to a signature; else -1 */
    bool is_pinned;                  /* some tensor has a pin, or may not move */
    sbp_infeasible infeasible;       /* of the last search that failed */
} sbp_space;

/* Fails where making a space would. */
sbp_status sbp_space_check(sbp_arena *arena, const sbp_request *request, sbp_error *err);

sbp_status sbp_space_new(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                         sbp_subspace part, sbp_error *err);

/* The same with the mesh's routers, which may serve several spaces. */
sbp_status sbp_space_on(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                        sbp_routers *routers, sbp_subspace part, sbp_error *err);

static inline int64_t sbp_space_work(const sbp_space *space)
{
    return space->routers->topology.work;
}

/* The router of a parameter's gradient buffer, which is fp32. */
sbp_router *sbp_space_gradient_router(const sbp_space *space, int tensor);

/* One all-reduce of so many floats along `axes`; with none, a route without steps. */
const sbp_route *sbp_space_sum_route(const sbp_space *space, int64_t count, unsigned axes);

/* The step's loss and squared gradient norm are summed over all ranks, as two floats. */
const sbp_route *sbp_space_totals_route(const sbp_space *space);

/* infeasible.c: lists the op's signatures that its pins allow, or without pins the strategy. */
int sbp_allowed_signatures(int *out, const sbp_space *space, const sbp_strategy *strategy, int op);

/* Looks for an op that is left without a signature. If there is one, sets the space's `infeasible`
 * and returns SBP_ERR_INFEASIBLE. Conflicts that only close around a cycle of ops escape it. */
sbp_status sbp_infeasible_check(sbp_space *space, sbp_arena *scratch, const sbp_strategy *strategy,
                                sbp_error *err);

/* The same, for a conflict that the solver met at a tensor that may not move. */
sbp_status sbp_infeasible_at_tensor(sbp_space *space, int tensor, bool is_proved, sbp_error *err);

#endif
