#ifndef SBP_PLANNER_FRAMEWORKS_MEGATRON_H
#define SBP_PLANNER_FRAMEWORKS_MEGATRON_H

#include "planner/frameworks/launch.h"

/* Sets the script, and adds the model's flags. */
sbp_status sbp_megatron_add_model(sbp_launch *l, sbp_error *err);

#endif
