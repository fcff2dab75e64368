/* The command that starts a saved plan in a framework. report/export/launch.c reads the job from
 * the plan, has the framework's row add the rest, and writes the script. */
#ifndef SBP_PLANNER_FRAMEWORKS_LAUNCH_H
#define SBP_PLANNER_FRAMEWORKS_LAUNCH_H

#include "planner/request.h"

typedef struct {
    const char *name, *value; /* which may be NULL */
} sbp_launch_flag;

typedef struct {
    sbp_arena *arena;
    const sbp_family *family;
    sbp_model_facts model;
    sbp_pipeline pipeline;
    int layers;
    const sbp_recompute *recompute; /* by layer */
    int64_t data, context, tensor, zero, micro_batch, nodes, devices_per_node;
    bool is_sequence_parallel;
    const char *context_traffic; /* as software.context names it; "" if the plan does not say */
    double parameters, state_bytes, limit_bytes; /* the latter two per device */

    const char *script; /* from the framework's top folder */
    sbp_launch_flag
        variable; /* of the environment, if it has a name; without a value it is unset */
    SBP_LIST(sbp_launch_flag) flags;
    sbp_words differences; /* of the model that the flags build, from the plan's */
} sbp_launch;

void sbp_launch_add(sbp_launch *l, const char *name, const char *value);
void sbp_launch_add_if(sbp_launch *l, bool condition, const char *name);
void sbp_launch_add_count(sbp_launch *l, const char *name, int64_t count);
void sbp_launch_add_number(sbp_launch *l, const char *name, double number);

#define SBP_DIFFER(l, ...)                                                                         \
    (*SBP_PUSH((l)->arena, (l)->differences) = sbp_print((l)->arena, __VA_ARGS__))

#endif
