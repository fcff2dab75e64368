/* The space that is searched: every layout of each tensor, and every signature of each op. */
#ifndef SBP_PLANNER_LAYOUTS_SPACE_H
#define SBP_PLANNER_LAYOUTS_SPACE_H

#include "planner/flow.h"
#include "planner/layouts/constraints.h"
#include "planner/layouts/strategy.h"
#include "planner/reshard/router.h"

/* One op's valid signatures, with what each costs a micro-batch. Ops that are alike share one. */
typedef struct {
    SBP_LIST(sbp_signature) signatures;
    int64_t *ns, *forward_ns;
    int *layout[SBP_MAX_OPERANDS]; /* each signature's, as the operand's router numbers it */
} sbp_menu;

/* The op that the constraints leave without a signature. */
typedef struct {
    int op;
    const char *cause; /* NULL if there is none */
    sbp_row_list nearest;
} sbp_infeasible;

/* What all strategies share. */
typedef struct {
    sbp_arena *arena;
    const sbp_request *request;
    const sbp_strategy *narrowed_to;     /* or NULL */
    int (*narrow_factors)[SBP_MAX_AXES]; /* what that splits of each op */
    bool has_spread;                     /* parameters, whose axes split different dimensions */
    sbp_flow flow;                       /* with nothing recomputed, and no pipeline */
    sbp_routers *routers;
    sbp_router **router;             /* of each tensor */
    sbp_tensor_rules *rules;         /* of each tensor */
    const sbp_menu **menu;           /* of each op */
    sbp_map vectors, links;          /* shared by the problems */
    int most_choices;                /* of any tensor or op */
    int forced_op, forced_signature; /* one op may be held to a signature; else -1 */
    sbp_infeasible infeasible;       /* of the last search that failed */
} sbp_space;

sbp_status sbp_space_new(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                         const sbp_strategy *narrowed_to /* or NULL */, sbp_error *err);

/* The same in another parallel config. It has an arena of its own inside `arena`, which also holds
 * its request. */
sbp_status sbp_space_of(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                        const sbp_parallel *parallel, const sbp_strategy *narrowed_to,
                        sbp_error *err);

/* The part of it that a baseline needs, which takes a hundredth of the time on three axes. An
 * axis splits only one dimension of a tensor, or two that an all-to-all exchanges, and an op has
 * only the strategy's signature, or none. With `spreads_parameters` a parameter's axes split
 * different dimensions, so that it can be gathered along them in any order. `routers` are the
 * mesh's, and may serve several spaces. */
sbp_status sbp_space_new_narrow(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                                sbp_routers *routers, const sbp_strategy *strategy,
                                bool spreads_parameters, sbp_error *err);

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
