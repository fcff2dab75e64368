/* What screen.c, families.c and configs.c share. */
#ifndef SBP_PLANNER_SEARCH_SCREEN_FAMILIES_H
#define SBP_PLANNER_SEARCH_SCREEN_FAMILIES_H

#include "planner/search/screen/screen.h"

/* Adds a job's estimates and work, and lowers the cutoff. Returns whether one of them fits beyond
 * doubt. */
bool sbp_screen_take(sbp_screen *screen, sbp_cutoff *cutoff, const sbp_looking *looked);

#endif
