/* What the parts of the summary share. */
#ifndef SBP_REPORT_SUMMARY_H
#define SBP_REPORT_SUMMARY_H

#include "libsbp/base/map.h"
#include "planner/plan.h"

#define SBP_SUMMARY_WIDTH 100

typedef struct {
    FILE *out;
    const sbp_plan *plan;
    const sbp_request *request;
    const sbp_schedule *schedule;
    sbp_arena *arena;
    sbp_map texts; /* interned */
} sbp_summary;

void sbp_summary_write_tables(sbp_summary *r);

#endif
