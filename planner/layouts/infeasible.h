/* Which choices the constraints leave, and the op at which they leave none. */
#ifndef SBP_PLANNER_LAYOUTS_INFEASIBLE_H
#define SBP_PLANNER_LAYOUTS_INFEASIBLE_H

#include "planner/layouts/space.h"

/* Lists the numbers of the op's signatures that its pins allow, or without pins the strategy. */
int sbp_allowed_signatures(int *out, const sbp_space *space, const sbp_strategy *strategy, int op);

/* Looks for an op that is left without a signature. If there is one, sets the space's `infeasible`
 * and returns SBP_ERR_INFEASIBLE. Conflicts that only close around a cycle of ops escape it. */
sbp_status sbp_infeasible_check(sbp_space *space, sbp_arena *scratch, const sbp_strategy *strategy,
                                sbp_error *err);

/* The same, for a conflict that the solver met at a tensor that may not move. */
sbp_status sbp_infeasible_at_tensor(sbp_space *space, int tensor, bool is_proved, sbp_error *err);

#endif
