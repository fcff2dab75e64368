/* What the parts of the summary share. */
#ifndef SBP_REPORT_SUMMARY_H
#define SBP_REPORT_SUMMARY_H

#include "planner/plan.h"

#define SBP_SUMMARY_WIDTH 100

void sbp_summary_write_tables(FILE *out, const sbp_plan *plan, sbp_arena *scratch);

#endif
