/* Bounds and estimates the candidates of one or more clusters, so that few need to be solved. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_SCREEN_H
#define SBP_PLANNER_SEARCH_SCREEN_SCREEN_H

#include "planner/search/screen/look.h"
#include "planner/search/workers.h"

typedef SBP_LIST(sbp_listed *) sbp_listed_ones;

typedef struct {
    sbp_arena *arena;
    sbp_arena *keep; /* for the baselines' variants */
    sbp_workers *workers;
    sbp_listed_ones standard, open;
    sbp_candidates estimates; /* in the order in which they came */
    bool has_sure;            /* one of them surely fits */
    int64_t work;
    /* These last from one set of clusters to the next. */
    sbp_map models, family_by_degrees;
    SBP_LIST(struct sbp_family_of_schemes *) families;
    sbp_map estimated;
} sbp_screen;

sbp_screen *sbp_screen_new(sbp_arena *arena, sbp_arena *keep, sbp_workers *workers);

/* Lists the candidates of a request whose kernels may take less than `cutoff_ns`. All requests
 * differ only in their clusters. */
sbp_status sbp_screen_list(sbp_screen *screen, const sbp_request *request, double cutoff_ns,
                           sbp_error *err);

/* Forgets the candidates and their estimates, but not what they have shown of others. */
void sbp_screen_clear(sbp_screen *screen);

/* The cutoff, as the estimates so far lower it. */
sbp_cutoff sbp_screen_followed(const sbp_screen *screen, const sbp_strategy *row,
                               sbp_cutoff cutoff);

/* A cutoff that follows the best estimate that fits, among the baselines of `row`. With NULL,
 * among all that may win. */
sbp_cutoff sbp_screen_fastest(const sbp_screen *screen, const sbp_request *request,
                              const sbp_strategy *row);

/* The same for the smallest. */
sbp_cutoff sbp_screen_smallest(const sbp_screen *screen, const sbp_strategy *row);

/* Looks at those baselines, the most promising first, until each is estimated or ruled out by the
 * cutoff, or that much work is done. */
void sbp_screen_standard(sbp_screen *screen, const sbp_strategy *row, sbp_cutoff cutoff,
                         int64_t work);

/* The same for open layouts. It leaves out the parallel configs that promise too little. */
void sbp_screen_open(sbp_screen *screen, sbp_cutoff cutoff, int64_t work);

/* The least step of the baselines that may win, and have no estimate. */
double sbp_screen_bound_ns(const sbp_screen *screen);

/* Whether the candidate is of that row, or with NULL may win. */
bool sbp_candidate_is_of(const sbp_candidate *candidate, const sbp_strategy *row);

#endif
