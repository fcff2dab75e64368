/* The search over the whole cluster. */
#ifndef SBP_PLANNER_SEARCH_SEARCH_H
#define SBP_PLANNER_SEARCH_SEARCH_H

#include "planner/plan.h"

/* The best plan over all that the request leaves open. If none fits, it is the smallest. */
sbp_status sbp_search(sbp_plan **out, sbp_arena *arena, const sbp_request *request, sbp_error *err);

#endif
