/* A plan: layouts for a whole step, their schedule, and how they compare. */
#ifndef SBP_PLANNER_PLAN_H
#define SBP_PLANNER_PLAN_H

#include "libsbp/base/warnings.h"
#include "planner/layouts/scheme.h"
#include "planner/search/fit.h"

/* What a baseline makes of the same request. */
typedef struct {
    const char *name;
    const char *about;   /* its scheme */
    const char *same_as; /* the name of the first baseline with the same plan; or NULL */
    const char *refusal; /* NULL if it has a plan */
    sbp_step_cost cost;
} sbp_comparison;

/* All zero if the request settles the parallel config. */
typedef struct {
    bool of_meshes;
    int listed, bounded, solved; /* candidates */
} sbp_search_record;

struct sbp_plan {
    sbp_arena *arena;
    sbp_request request; /* that it answers, in the chosen parallel config */
    sbp_space *space;
    sbp_candidate chosen;
    const sbp_strategy *winner; /* under auto, a baseline if that did better */
    sbp_found found;            /* read from a file, it has layouts only */
    sbp_schedule schedule;
    sbp_scheme scheme;
    bool is_squeezed;   /* the fastest plan does not fit */
    int64_t room_bytes; /* that it was made to fit: the usable memory, or that less the headroom */
    sbp_step_cost fastest; /* of the plan that was given up for that headroom; else 0 */
    int64_t bound_ns; /* a step that no layouts can beat, in any parallel config that was listed */
    SBP_LIST(sbp_comparison) baselines;
    SBP_LIST(sbp_candidate) runners_up;
    sbp_search_record search;
    sbp_warnings warnings; /* for sbp_plan_warnings(); the planner neither reads nor adds any */
};

/* A plan with its request and space, and no layouts yet. It lives in `arena`, and frees it. */
sbp_status sbp_plan_new(sbp_plan **out, sbp_arena *arena, const sbp_request *request,
                        sbp_error *err);

/* The fastest layouts in the request's own parallel config, whatever their size. If the constraints
 * allow none, `(*out)->space` says why. */
sbp_status sbp_plan_as_asked(sbp_plan **out, sbp_arena *arena, const sbp_request *request,
                             sbp_error *err);

bool sbp_plan_fits(const sbp_plan *plan);
const char *sbp_plan_excess_text(sbp_arena *arena, const sbp_plan *plan); /* if it does not */

sbp_text sbp_memory_uses_text(const sbp_schedule *schedule);

/* search/search.c: the best plan over all that the request leaves open, or else the smallest. */
sbp_status sbp_search(sbp_plan **out, sbp_arena *arena, const sbp_request *request, sbp_error *err);

#endif
