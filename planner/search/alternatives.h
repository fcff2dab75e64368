/* What a step would cost if one op or tensor were laid out otherwise. */
#ifndef SBP_PLANNER_SEARCH_ALTERNATIVES_H
#define SBP_PLANNER_SEARCH_ALTERNATIVES_H

#include "planner/plan.h"

typedef struct {
    sbp_row row;         /* of a tensor, its one layout; its reason says why there is no plan */
    int order;           /* as the engine lists it */
    int64_t own_ns;      /* of an op's kernels in a step */
    sbp_step_cost alone; /* with all other layouts as they are; 0 if there is no such plan */
    sbp_step_cost replanned;
    bool is_chosen, is_replanned;
} sbp_alternative;

typedef struct {
    int op, tensor; /* `op` is -1 for an input or a parameter; else `tensor` is an output of it */
    const sbp_constraint *pin;
    SBP_LIST(sbp_alternative) alternatives; /* the chosen one, and then from the best */
    sbp_row_list rejected;                  /* by the signature engine */
} sbp_explanation;

/* Without `replans_all`, only the most promising are planned again where that is slow. */
sbp_status sbp_explain(sbp_explanation *out, sbp_arena *arena, const sbp_plan *plan,
                       const char *name, bool replans_all, sbp_error *err);

static inline sbp_step_cost sbp_alternative_cost(const sbp_alternative *alternative)
{
    return alternative->is_replanned ? alternative->replanned : alternative->alone;
}

#endif
