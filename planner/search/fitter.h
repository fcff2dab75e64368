/* For fit.c and polish.c: the attempts at one candidate, and the best of them. */
#ifndef SBP_PLANNER_SEARCH_FITTER_H
#define SBP_PLANNER_SEARCH_FITTER_H

#include "planner/recompute.h"
#include "planner/search/fit.h"

/* What one solve gave. */
typedef struct {
    sbp_step_cost cost;
    int64_t lower_bound_ns; /* of its objective */
    int64_t widest_bytes;   /* as in sbp_found */
    bool overflows, has_won;
    int64_t *suited;
    sbp_exposure exposure; /* as it was simulated, where that is more than was assumed */
    bool is_misjudged;     /* by enough to matter */
} sbp_attempt;

typedef struct {
    sbp_space *space;
    int64_t usable;
    int64_t last_work;       /* of the space, up to which more than a rough plan is made */
    int64_t work_of_a_limit; /* that a solve under one is taken to need */
    sbp_recompute_levels levels;
    int first_level; /* the estimate's */
    sbp_fitted best;
    sbp_attempt best_attempt;
    /* The plan of a baseline that was the least too large, and its fullest stage. */
    sbp_candidate near_miss;
    int fullest;
    const int64_t *best_limit;             /* the solver's, if it had one */
    const int64_t *suited;                 /* the limits that just suit the best plan, if it fits */
    int64_t least_usage_bytes;             /* of the fullest stage, in any plan so far */
    int64_t unqueued_ns, network_bound_ns; /* the two bounds */
    bool is_proved;
    bool is_thorough, opens_zero;
} sbp_fitter;

static inline bool sbp_fitter_fits(const sbp_fitter *f)
{
    return f->best.arena && f->best.schedule.peak_bytes <= f->usable;
}

bool sbp_fitter_may_go_on(const sbp_fitter *f);
int64_t sbp_fitter_bound_ns(const sbp_fitter *f);

/* Solves and simulates the candidate as it is. `limit` is the solver's, and may be NULL. */
sbp_status sbp_fitter_try(sbp_attempt *out, sbp_fitter *f, const sbp_candidate *candidate,
                          const int64_t *limit, sbp_error *err);

/* The same under limits that it corrects, up to so many times, until the plan just fits. */
sbp_status sbp_fitter_squeeze(sbp_attempt *last, sbp_fitter *f, sbp_candidate candidate,
                              int corrections, sbp_error *err);

/* From the candidate's level, finds the lowest on which it fits, or one that is at most `tolerance`
 * times as slow. `known` is the attempt at that level, or NULL. */
sbp_status sbp_fitter_find_level(sbp_fitter *f, sbp_candidate candidate, const sbp_attempt *known,
                                 double tolerance, sbp_error *err);

/* A plan that holds little may have large working buffers. Where they are most of the best plan's
 * memory, it halves the operands of the fastest plan of all until that fits. */
sbp_status sbp_fitter_narrow_fastest(sbp_fitter *f, sbp_error *err);

/* Takes a block from the stage with the greatest load, towards that with the least. Returns false
 * if it has none to spare. */
bool sbp_move_block(sbp_pipeline *pipeline, sbp_arena *arena, const int64_t *load, int blocks);

/* polish.c: improves a plan that fits. */
sbp_status sbp_fitter_polish(sbp_fitter *f, sbp_fit_depth depth, sbp_error *err);

#endif
