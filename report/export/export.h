/* A plan in another framework's terms. An exporter is a row: it studies the plan, and writes it. */
#ifndef SBP_REPORT_EXPORT_EXPORT_H
#define SBP_REPORT_EXPORT_EXPORT_H

#include "planner/frameworks/framework.h"
#include "report/plan_file/saved.h"

typedef struct sbp_exporter sbp_exporter;

typedef struct {
    FILE *out;
    sbp_arena *arena;
    const sbp_saved_plan *plan;
    const char *name; /* that was asked for */
    const sbp_exporter *exporter;
    const struct sbp_dialect *dialect; /* NULL for a launch, */
    const sbp_framework *framework;    /* and this for a dialect */
    bool takes_nearest;                /* the framework's own variant of the model will do */
    sbp_words warnings;                /* where the framework would do otherwise, or refuse */
    sbp_words not_carried;             /* the parts of the plan that the export lacks */
    const void *state;                 /* of the framework's study */
} sbp_export;

struct sbp_exporter {
    sbp_status (*study)(sbp_export *e, sbp_error *err);
    void (*write_code)(const sbp_export *e);
    void (*write_members)(const sbp_export *e, sbp_json *json);
};

extern const sbp_exporter sbp_export_dialect, sbp_export_launch;

/* job.c: a launch, as a script and as the members of the JSON export. */
void sbp_write_shell_job(const sbp_export *e, const sbp_launch *l);
void sbp_write_shell_members(sbp_json *json, const sbp_launch *l);
void sbp_write_python_job(const sbp_export *e, const sbp_launch *l);
void sbp_write_python_members(sbp_json *json, const sbp_launch *l);

#define SBP_NOTE(e, list, ...)                                                                     \
    (*SBP_PUSH((e)->arena, (e)->list) = sbp_print((e)->arena, __VA_ARGS__))

#endif
