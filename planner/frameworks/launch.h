/* The job that starts a saved plan in a framework. report/export/launch.c reads it from the plan,
 * has the framework's row add its settings, and writes the script. */
#ifndef SBP_PLANNER_FRAMEWORKS_LAUNCH_H
#define SBP_PLANNER_FRAMEWORKS_LAUNCH_H

#include "planner/request.h"

typedef enum {
    SBP_SETTING_SWITCH, /* a flag without a value */
    SBP_SETTING_TEXT,
    SBP_SETTING_NUMBER,
    SBP_SETTING_TRUTH,
    SBP_SETTING_TEXTS,
    SBP_SETTING_NUMBERS
} sbp_setting_kind;

/* A flag of a command, or a member of one of a Python script's dicts. */
typedef struct {
    const char *section; /* that dict */
    const char *name;
    sbp_setting_kind kind;
    sbp_words values;
} sbp_launch_setting;

typedef struct {
    sbp_arena *arena;
    const sbp_family *family;
    sbp_model_facts model;
    sbp_lora lora;
    sbp_words frozen; /* the names of the parameters */
    bool is_fp8, scales_blocks;
    sbp_software software;
    sbp_pipeline pipeline;
    int layers;
    const sbp_recompute *recompute; /* by layer */
    int64_t data, shard, context, tensor, experts, expert_tensor, zero;
    int64_t micro_batch, accumulation, nodes, devices_per_node;
    bool is_sequence_parallel;
    bool is_tensor_inside;       /* of a node, or of an NVLink domain */
    const char *context_traffic; /* as software.context names it; "" if the plan does not say */
    double parameters, trained, state_bytes, limit_bytes; /* the latter two per device */

    /* Either the framework's own script, from its top folder, which the export starts with flags;
     * or one of report/export/scripts/, which becomes the export. */
    const char *script, *template;
    /* Of the environment, if it has a name; without a value it is unset. */
    const char *variable, *variable_value;
    const char *section; /* for the settings that follow */
    SBP_LIST(sbp_launch_setting) settings;
    sbp_words differences; /* of the model that the job builds, from the plan's */
} sbp_launch;

void sbp_launch_add(sbp_launch *l, const char *name, const char *text /* NULL for a switch */);
void sbp_launch_add_if(sbp_launch *l, bool condition, const char *name); /* a switch */
void sbp_launch_add_count(sbp_launch *l, const char *name, int64_t count);
void sbp_launch_add_number(sbp_launch *l, const char *name, double number);
void sbp_launch_add_truth(sbp_launch *l, const char *name, bool truth);
void sbp_launch_add_texts(sbp_launch *l, const char *name, sbp_words texts);
void sbp_launch_add_counts(sbp_launch *l, const char *name, const int64_t *counts, int length);

/* The level of recomputation that gives the plan's layers (recompute.h). */
sbp_status sbp_launch_find_level(int *out, const sbp_launch *l, const sbp_framework *framework,
                                 sbp_error *err);

static inline bool sbp_launch_overlaps(const sbp_launch *l, sbp_overlap traffic)
{
    return sbp_has(l->software.overlap, (int)traffic);
}

#define SBP_DIFFER(l, ...)                                                                         \
    (*SBP_PUSH((l)->arena, (l)->differences) = sbp_print((l)->arena, __VA_ARGS__))

#endif
