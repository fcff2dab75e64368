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

typedef struct {
    bool is_open, of_meshes; /* the request left the parallel config to the search; and its mesh */
    int listed;              /* baselines */
    int configs, proved;     /* parallel configs under auto, and those whose layouts were bounded */
    bool is_interrupted;
} sbp_search_record;

/* The same request on another number of nodes. */
typedef struct {
    int nodes;
    int64_t step_ns;
} sbp_cluster_step;

typedef SBP_LIST(sbp_cluster_step) sbp_cluster_steps;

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
    bool is_guided;        /* the solver had only some of the mesh's layouts (search/guide.h) */
    int64_t bound_ns; /* a step that nothing which was searched can beat; 0 if it is from a file */
    /* The smaller clusters that may be faster, by their estimates. The driver fills in the other
     * two: the fastest, if one is, and under `cluster.nodes: auto` some larger ones. */
    sbp_cluster_steps promising;
    sbp_cluster_step fewer_nodes;
    const char *fewer_nodes_flags;
    sbp_cluster_steps more_nodes;
    SBP_LIST(sbp_comparison) baselines;
    SBP_LIST(sbp_candidate) runners_up;
    sbp_search_record search;
    sbp_warnings warnings; /* for sbp_plan_warnings(); the planner neither reads nor adds any */
};

/* A plan with its request, and no space or layouts yet. It lives in `arena`, and frees it. */
sbp_status sbp_plan_new(sbp_plan **out, sbp_arena *arena, const sbp_request *request,
                        sbp_error *err);

/* The fastest layouts in the request's own parallel config, whatever their size. If the constraints
 * allow none, `(*out)->space` says why. */
sbp_status sbp_plan_as_asked(sbp_plan **out, sbp_arena *arena, const sbp_request *request,
                             sbp_error *err);

/* The same layouts and routes, with room for so uneven a choice of experts. `out` lives in `arena`,
 * shares the rest with `plan`, and may not fit. */
sbp_status sbp_plan_widen(sbp_plan *out, sbp_arena *arena, const sbp_plan *plan, double imbalance,
                          sbp_error *err);

bool sbp_plan_fits(const sbp_plan *plan);
const char *sbp_plan_excess_text(sbp_arena *arena, const sbp_plan *plan); /* if it does not */

sbp_text sbp_memory_uses_text(const sbp_schedule *schedule);

/* search/search.c: the best plan over all that the request leaves open, or else the smallest. */
sbp_status sbp_search(sbp_plan **out, sbp_arena *arena, const sbp_request *request, sbp_error *err);

#endif
