/* The software that is to run a plan. A framework is a row: what it can run, which the search keeps
 * to, and how it is launched. Any function may be NULL, where it is like sbp. */
#ifndef SBP_PLANNER_FRAMEWORKS_FRAMEWORK_H
#define SBP_PLANNER_FRAMEWORKS_FRAMEWORK_H

#include "planner/frameworks/launch.h"
#include "planner/layouts/strategy.h"

struct sbp_framework {
    const char *name, *title; /* for parallel.target, and for messages */
    /* It has no other layouts than theirs, on one data-parallel axis, with one ZeRO stage for all
     * parameters. A launch needs this, since it is told only the degrees. */
    bool runs_only_baselines;
    bool has_own_attention; /* sbp's kernel, and not cuDNN's */

    /* check_request refuses a model or a key, and check a candidate. refuse_meshes says why, if the
     * mesh is open and check has refused them all. */
    sbp_status (*check_request)(const sbp_request *request, sbp_error *err);
    sbp_status (*check)(const sbp_request *request, const sbp_parallel *parallel,
                        const sbp_strategy *strategy, sbp_error *err);
    sbp_status (*refuse_meshes)(const sbp_request *request, const sbp_strategy *strategy,
                                sbp_error *err);
    bool (*interleaves)(const sbp_model *model);
    int (*most_zero)(const sbp_parallel *parallel, const sbp_strategy *strategy); /* worth trying */

    /* The recompute level from which it recomputes a layer in full (recompute.h). */
    int (*level_of)(const sbp_pipeline *pipeline, const sbp_model_facts *model, int layer);

    sbp_status (*launch)(sbp_launch *launch, sbp_error *err);
};

const sbp_framework *sbp_framework_at(int index); /* sbp is the first; NULL past the last */

static inline sbp_status sbp_framework_check(const sbp_request *request,
                                             const sbp_parallel *parallel,
                                             const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_framework *framework = request->framework;
    return framework->check ? framework->check(request, parallel, strategy, err) : SBP_OK;
}

/* The cause, if it is the framework's, where no candidate of this strategy was listed. */
sbp_status sbp_framework_refuse(const sbp_request *request, const sbp_strategy *strategy,
                                sbp_error *err);

#endif
