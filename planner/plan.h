/* A plan: layouts for a whole step, their schedule, and how they compare. */
#ifndef SBP_PLANNER_PLAN_H
#define SBP_PLANNER_PLAN_H

#include "planner/search/survey.h"

/* What a hand strategy makes of the same request. */
typedef struct {
    const char *name;
    const char *about;   /* what it is, unless the name says so */
    const char *refusal; /* NULL if it has a plan */
    sbp_step_cost price;
} sbp_rival;

/* A plan that was solved on the way. */
typedef struct {
    sbp_parallel frame;
    int interleave;
    sbp_strategy strategy;
    int zero;
    sbp_step_cost price;
    sbp_approach approach;
} sbp_entrant;

/* All zero if the request settles the frame. */
typedef struct {
    bool of_meshes;
    int drafts, bounded, solved;
} sbp_search_record;

/* The memory that a device would need, where nothing fits. */
typedef struct {
    int64_t need_bytes;
    bool is_bound; /* no plan needs less, and none was tried; else it is the smallest plan's */
} sbp_shortfall;

struct sbp_plan {
    sbp_arena *arena;
    sbp_request request;
    const char *model;                   /* its type, for reports */
    const char *warnings;                /* a line each */
    const struct sbp_model_facts *facts; /* of a built-in model; else NULL */
    const struct sbp_import *import;     /* of an imported or a written graph; else NULL */
    sbp_space *space;
    sbp_found found;     /* read from a file, it has layouts only */
    sbp_strategy winner; /* under auto, a hand strategy if that did better */
    sbp_approach approach;
    bool is_squeezed; /* the fastest plan does not fit */
    sbp_schedule schedule;
    int64_t room_bytes; /* that it was made to fit: the usable memory, or that less the headroom */
    sbp_step_cost fastest; /* of the plan that was given up for that headroom; else 0 */
    int64_t bound_ns; /* a step that no layouts can beat, in its frame or in any that was listed */
    SBP_LIST(sbp_rival) rivals;
    SBP_LIST(sbp_entrant) runners_up;
    sbp_search_record search;
    sbp_shortfall shortfall;
};

/* These three expect the plan's arena and request. The first prepares the space, for a caller that
 * brings its own layouts. The second finds the fastest layouts in the request's own frame, with
 * even cuts, whatever their size. */
sbp_status sbp_plan_prepare(sbp_plan *plan, sbp_error *err);
sbp_status sbp_plan_solve_as_asked(sbp_plan *plan, sbp_error *err);

/* Searches the scope, and leaves the frame that it chose in the request. The plan may not fit. With
 * `compares` it gets the hand strategies as rivals. */
sbp_status sbp_plan_choose(sbp_plan *plan, const sbp_scope *scope, bool compares, sbp_error *err);

/* Fails if the graph cannot be planned in any space. */
sbp_status sbp_plan_adopt_space(sbp_plan *plan, sbp_space *space, sbp_error *err);

/* The request's own, with as many layers in each chunk as can be. */
sbp_approach sbp_approach_of(sbp_arena *arena, const sbp_request *request);

bool sbp_plan_fits(const sbp_plan *plan);

/* SBP_ERR_INFEASIBLE, with the figures of a plan that does not fit, and the `fix`. */
sbp_status sbp_plan_refuse_memory(const sbp_plan *plan, const char *fix, sbp_error *err);

sbp_text sbp_memory_uses_text(const sbp_schedule *schedule);

#endif
