/* A look at one listed candidate, on a worker's thread. It gives an estimate of each way to run the
 * candidate that no bound rules out. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_LOOK_H
#define SBP_PLANNER_SEARCH_SCREEN_LOOK_H

#include "planner/search/screen/bounds.h"
#include "planner/search/screen/floors.h"

/* The model at one size of micro-batch. */
typedef struct {
    sbp_reduced outline, reduced;
    int64_t samples;
    sbp_kernel_times kernels;
} sbp_sized_model;

typedef struct {
    sbp_candidate candidate;
    const sbp_sized_model *model;
    /* Of the ways that have no estimate: the least step of any, but for those that were too large,
     * and the least memory of those. */
    double slow_ns, large_bytes;
    double excess; /* its smallest estimate over the memory; 0 without any */
    bool is_estimated;
    double likely_ns; /* its best estimate, or without one a guess */
} sbp_listed;

/* A way is of no interest unless its bounds are below these. */
typedef struct {
    double ns, bytes;
    bool follows_time, follows_bytes; /* they fall as estimates come in */
    bool is_trusting;                 /* even of an estimate that only just fits */
} sbp_cutoff;

typedef struct {
    sbp_arena *arena; /* for the estimates */
    sbp_cutoff cutoff;
    sbp_candidates estimates;
    int64_t work;
} sbp_looking;

/* standard.c: a baseline, in each ZeRO stage and interleaving. Returns false if it has no plan on
 * this mesh. */
bool sbp_look_at_standard(sbp_looking *looking, sbp_floors *floors, sbp_listed *listed);

/* open.c: a parallel config, with the layouts that the solver picks for its reduced graph. */
void sbp_look_at_open(sbp_looking *looking, sbp_listed *listed);

/* look.c has what those two share. */

/* A request for that graph in the candidate's parallel config, and no profile of it yet. Pins and
 * no_reshard are left out of account. */
sbp_profiles sbp_no_profiles(sbp_arena *arena, const sbp_candidate *candidate,
                             const sbp_reduced *reduced);

/* The mode of recomputation that the profile with this index is for. */
static inline sbp_recompute sbp_mode_of(const sbp_request *request, int index)
{
    return (sbp_recompute)(request->recompute == SBP_AUTO ? index : request->recompute);
}

/* Estimates the candidate at its interleaving, and adds it if its own floors are below the cutoff.
 * Returns it in either case. */
sbp_candidate sbp_look_estimate(sbp_looking *looking, sbp_arena *scratch, sbp_listed *listed,
                                sbp_candidate candidate, const sbp_profiles *profiles);

/* Whether floors of so much are below the cutoff. If not, `listed` notes them. */
bool sbp_look_admits(const sbp_looking *looking, sbp_listed *listed, sbp_step_cost floors);

void sbp_cutoff_follow(sbp_cutoff *cutoff, const sbp_candidate *estimate);

static inline bool sbp_is_roomy(const sbp_candidate *estimate)
{
    return (double)estimate->cost.peak_bytes * SBP_MEMORY_MARGIN <=
           (double)sbp_cluster_usable_bytes(&estimate->request->cluster);
}

#endif
