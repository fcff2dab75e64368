/* sbp fit: a target's constants, from the config's `runs`. docs/fitting.md has the method. */
#ifndef SBP_DRIVER_FIT_FIT_H
#define SBP_DRIVER_FIT_FIT_H

#include "driver/request.h"
#include "planner/plan.h"
#include "sbp/fit.h"

enum { SBP_FEWEST_RUNS = 3, SBP_MOST_RUNS = 100 };

/* 0 is unknown. */
typedef struct {
    double seconds, allocated_bytes, reserved_bytes;
    bool is_out_of_memory;
} sbp_run_figures;

typedef struct {
    const char *where;
    sbp_plan *plan; /* under the constants that the fit starts from */
    sbp_run_figures measured, predicted;
    double unfitted_seconds;
    double left_out_seconds; /* by a fit to the other runs */
} sbp_measured_run;

struct sbp_fit {
    sbp_arena *arena;
    const sbp_framework *framework;
    const char *device; /* the preset of all runs, or NULL */
    sbp_words kept;     /* the config's other keys of `software`, as lines of YAML */
    SBP_LIST(sbp_measured_run) runs;
    int timed;       /* the runs to which the constants of time were fitted; or 0 */
    bool has_memory; /* those of memory were fitted */
    double start[SBP_CONSTANTS], constant[SBP_CONSTANTS];
    double unfitted_error, fitted_error, left_out_error; /* medians */
    sbp_warnings warnings;
};

sbp_status sbp_fit_time(sbp_fit *fit, const sbp_config *config, sbp_error *err);
sbp_status sbp_fit_memory(sbp_fit *fit, sbp_error *err);

/* Whether sbp cannot tell the two apart. */
static inline bool sbp_runs_are_alike(const sbp_measured_run *a, const sbp_measured_run *b)
{
    return a->unfitted_seconds == b->unfitted_seconds &&
           a->plan->schedule.peak_bytes == b->plan->schedule.peak_bytes &&
           a->plan->request.cluster.memory_bytes == b->plan->request.cluster.memory_bytes;
}

/* Of the runs that `counts` takes, how many are not like an earlier one. */
static inline int sbp_distinct_runs(const sbp_fit *fit, bool (*counts)(const sbp_measured_run *))
{
    int found = 0;
    for (const sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++) {
        const sbp_measured_run *twin = fit->runs.at;
        while (twin < run && !(counts(twin) && sbp_runs_are_alike(twin, run)))
            twin++;
        found += twin == run && counts(run);
    }
    return found;
}

static inline int sbp_run_number(const sbp_fit *fit, const sbp_measured_run *run)
{
    return (int)(run - fit->runs.at) + 1;
}

#endif
