/* A finding: what happened, whether it matters, and what to change. */
#ifndef SBP_DIAGNOSE_FINDING_H
#define SBP_DIAGNOSE_FINDING_H

#include "libsbp/signature.h"
#include "sbp/diagnose.h"

/* One of the settings that cannot all hold. */
typedef struct {
    const char *where, *text;
    int line; /* 0 if it is in no file */
} sbp_culprit;

typedef struct {
    const char *text;
    const char *code;      /* to type, a line a call; or NULL */
    sbp_words flags;       /* for a config: the same code, as arguments of the command */
    int64_t step_ns;       /* for a config: of the plan that they give */
    bool needs_hardware;   /* for a config: they change the cluster */
    int64_t traffic_bytes; /* for a log: what is then sent per device; -1 if that is unknown */
} sbp_fix;

typedef struct {
    const char *op;        /* NULL if it is unknown, or no op is at fault */
    const char *framework; /* whose message it is; static, or NULL */
    int64_t count, line;
    sbp_verdict verdict;
    const char *cause;
    int64_t wasted_bytes; /* per device, in a hidden reshard; 0 if that is unknown */
    sbp_row_list nearest, invalid, missing;
    SBP_LIST(sbp_culprit) conflict;
    SBP_LIST(sbp_fix) fixes; /* the cheapest first */
    sbp_words notes;         /* what was assumed, and what would settle the rest */
} sbp_finding;

struct sbp_findings {
    sbp_arena *arena;
    const char *if_none; /* what to say then */
    SBP_LIST(sbp_finding) list;
};

/* A failure's text, as much of it as a message holds. */
sbp_status sbp_findings_raise(const sbp_findings *findings, sbp_error *err);

#endif
