/* The same config on other numbers of nodes. */
#ifndef SBP_DRIVER_NODES_H
#define SBP_DRIVER_NODES_H

#include "driver/request.h"
#include "planner/plan.h"

/* Searches the plan's most promising smaller clusters, and notes the fastest if it is faster. */
void sbp_find_fewer_nodes(sbp_plan *plan, const sbp_plan_input *input);

/* What came of trying a number of nodes. */
typedef enum {
    SBP_NODES_FIT,
    SBP_NODES_MISS,       /* no plan was found that fits */
    SBP_NODES_RULED_OUT,  /* by a bound or by the config's keys, which takes no time */
    SBP_NODES_ARE_NO_HELP /* something other than memory is the trouble */
} sbp_nodes_outcome;

typedef sbp_nodes_outcome sbp_nodes_trial(void *context, int nodes);

/* The fewest nodes that fit, above `too_few`, among the multiples of `unit`; 0 if none was found.
 */
int sbp_fewest_nodes(sbp_nodes_trial *try, void *context, int too_few, int unit, int most);

/* `cluster.nodes: auto`. The input gets a config, in `arena`, with the fewest nodes that fit, or
 * else with those of the refusal; and then its plan gets the steps of some larger clusters. */
bool sbp_has_auto_nodes(const sbp_plan_input *input);
sbp_status sbp_resolve_auto_nodes(sbp_plan_input *input, sbp_arena *arena, sbp_error *err);
void sbp_find_more_nodes(sbp_plan *plan, const sbp_plan_input *input);

#endif
