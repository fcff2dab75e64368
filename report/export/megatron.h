/* A launch of Megatron-LM, with the flags of megatron-core 0.21. */
#ifndef SBP_REPORT_EXPORT_MEGATRON_H
#define SBP_REPORT_EXPORT_MEGATRON_H

#include "report/export/export.h"
#include "report/plan_file/facts.h"

typedef struct {
    const char *name, *value; /* which may be NULL */
} sbp_launch_flag;

typedef struct {
    sbp_export *export;
    sbp_model_facts model;
    int64_t tensor, context, zero, nodes, devices_per_node;
    const char *script; /* from Megatron-LM's top folder */
    bool learns_positions;
    SBP_LIST(sbp_launch_flag) flags;
    sbp_words differences; /* of the model that the flags build, from the plan's */
} sbp_launch;

void sbp_launch_add(sbp_launch *l, const char *name, const char *value);
void sbp_launch_add_if(sbp_launch *l, bool condition, const char *name);
void sbp_launch_add_count(sbp_launch *l, const char *name, int64_t count);
void sbp_launch_add_number(sbp_launch *l, const char *name, double number);

#define SBP_DIFFER(l, ...)                                                                         \
    (*SBP_PUSH((l)->export->arena, (l)->differences) = sbp_print((l)->export->arena, __VA_ARGS__))

/* Picks the script, and adds the flags of the nearest model that it builds, with the differences.
 */
sbp_status sbp_launch_add_model(sbp_launch *l, sbp_error *err);
void sbp_launch_add_rope(sbp_launch *l);

#endif
