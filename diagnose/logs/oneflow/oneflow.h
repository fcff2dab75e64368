/* What only OneFlow's messages need. */
#ifndef SBP_DIAGNOSE_LOGS_ONEFLOW_ONEFLOW_H
#define SBP_DIAGNOSE_LOGS_ONEFLOW_ONEFLOW_H

#include "diagnose/logs/case.h"
#include "diagnose/logs/scan.h"

void sbp_diagnose_mismatch(sbp_case *c);
void sbp_diagnose_bare_check(sbp_case *c);
void sbp_diagnose_filtered(sbp_case *c);
void sbp_diagnose_no_route(sbp_case *c);
void sbp_diagnose_two_placements(sbp_case *c);
void sbp_diagnose_local_reshape(sbp_case *c);
void sbp_diagnose_local_shape(sbp_case *c);

/* The op's type, from a name such as "model.fc-matmul-12" or "model.fc-matmul_41_grad_b". */
const char *sbp_oneflow_type(sbp_arena *arena, const char *name);

/* Fills in the finding's unsound and missing candidates, or notes what that would take. `rows` are
 * for the whole mesh. */
void sbp_case_audit(sbp_case *c, const sbp_row_list *rows, bool rows_are_whole);
bool sbp_audit_knows(const char *type);

/* "x = x.to_global(placement=..., sbp=[...])"; `placement` and `layout` may be NULL. */
const char *sbp_to_global(sbp_arena *arena, const char *name, const char *placement,
                          const sbp_layout *layout);

#endif
