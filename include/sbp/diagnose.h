/* Why there is no plan, and what to change: for other frameworks' logs and for our own configs. */
#ifndef SBP_DIAGNOSE_H
#define SBP_DIAGNOSE_H

#include "sbp/plan.h"

typedef struct sbp_findings sbp_findings;

typedef enum {
    SBP_VERDICT_FALSE_ALARM,    /* nothing is wrong */
    SBP_VERDICT_HIDDEN_RESHARD, /* the run goes on, and moves data that nobody asked it to */
    SBP_VERDICT_FAILURE,
    SBP_VERDICT_UNKNOWN /* a crash that is not known, or a message that is cut short */
} sbp_verdict;

/* What the log does not say. Every pointer may be NULL. */
typedef struct {
    unsigned version;
    const char *op; /* a glob or a part of the names of the ops to report; else an op's type */
    const sbp_mesh *mesh;
    const sbp_shape *inputs; /* in the order of the message's header */
    int input_count;
    const sbp_shape *to; /* the output's shape */
    const sbp_dtype *dtype;
    const sbp_config *config; /* of the model, whose sizes the advice then takes in */
} sbp_diagnose_options;
// clang-format off
#define SBP_DIAGNOSE_OPTIONS_INIT {1, NULL, NULL, NULL, 0, NULL, NULL, NULL}
// clang-format on

/* Streams the log at `path`, or standard input for "-". `options` may be NULL. On failure `*out` is
 * NULL. */
SBP_API sbp_status sbp_diagnose_log(sbp_findings **out, const char *path,
                                    const sbp_diagnose_options *options, sbp_error *err);

/* The same for a log or an error message in memory. */
SBP_API sbp_status sbp_diagnose_text(sbp_findings **out, const char *text,
                                     const sbp_diagnose_options *options, sbp_error *err);

/* Explains an SBP_ERR_INFEASIBLE from sbp_plan_create() with the same arguments. It plans several
 * times, to try each fix. If there is a plan, there are no findings. */
SBP_API sbp_status sbp_diagnose_config(sbp_findings **out, const sbp_config *config,
                                       const sbp_graph *graph, sbp_error *err);

SBP_API void sbp_findings_free(sbp_findings *findings); /* accepts NULL */

SBP_API int sbp_findings_count(const sbp_findings *findings);
SBP_API sbp_verdict sbp_findings_verdict(const sbp_findings *findings, int index);
SBP_API sbp_status sbp_findings_write(FILE *out, const sbp_findings *findings, sbp_format format,
                                      sbp_error *err);

#endif
