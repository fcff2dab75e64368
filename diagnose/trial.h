/* Plans a config again, with some of its restrictions lifted and other keys changed. Every
 * change is made of command-line flags, so the fix that is printed is the one that was tried. */
#ifndef SBP_DIAGNOSE_TRIAL_H
#define SBP_DIAGNOSE_TRIAL_H

#include "diagnose/finding.h"
#include "driver/request.h"

/* An assignment that narrows the search: a pin, a no_reshard glob, or a key that is not auto. */
typedef struct {
    const sbp_assignment *given;
    const char *glob; /* NULL for a key */
    sbp_culprit culprit;
} sbp_restriction;

typedef struct {
    bool is_pin;
    const char *key, *value;
} sbp_edit;

#define SBP_MOST_EDITS 6

typedef struct {
    bool *lifted; /* by restriction */
    int edits;
    sbp_edit edit[SBP_MOST_EDITS];
} sbp_change;

typedef struct {
    sbp_arena *arena;
    sbp_plan_input input;
    SBP_LIST(sbp_restriction) restrictions;
    sbp_map known;
    bool ran_out; /* of memory, in some trial */
} sbp_trials;

typedef struct {
    sbp_status status;
    const char *message; /* of a failure */
    sbp_cluster cluster;
    sbp_mesh mesh;
    int64_t step_ns, accumulation;
    int64_t samples; /* of a step; 0 where the graph's own inputs settle it */
    sbp_warnings warnings;
    /* If the layouts are the trouble; else `cause` is NULL. */
    const char *op, *cause;
    sbp_row_list nearest;
    sbp_shortfall shortfall;
    bool has_experts;
    bool is_rough;   /* from a hasty search, so the whole one may be a little faster */
    bool is_any_fit; /* so its step may not be the best */
} sbp_trial_result;

sbp_trials sbp_trials_of(sbp_arena *arena, const sbp_plan_input *input);

sbp_change sbp_change_none(const sbp_trials *trials);
sbp_change sbp_change_copy(const sbp_trials *trials, const sbp_change *change);

/* Replaces an earlier edit of the same key. */
void sbp_change_edit(sbp_change *change, bool is_pin, const char *key, const char *value);

/* Pairs of "--set" or "--pin", and KEY=VALUE. */
sbp_words sbp_change_flags(const sbp_trials *trials, const sbp_change *change);

/* With `ignores_memory`, asks only whether any layouts are allowed, which is much faster. */
const sbp_trial_result *sbp_try(sbp_trials *trials, const sbp_change *change, bool ignores_memory);

/* Stops at the first plan that fits. */
const sbp_trial_result *sbp_try_any_fit(sbp_trials *trials, const sbp_change *change);

sbp_culprit sbp_culprit_of(sbp_arena *arena, const sbp_assignment *given);

/* conflict.c: sbp_diagnose_config(), with the findings in `arena`. */
sbp_status sbp_find_conflicts(sbp_findings **out, sbp_arena *arena, const sbp_plan_input *input,
                              sbp_error *err);

#endif
