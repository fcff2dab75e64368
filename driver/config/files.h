/* The files that a config names. */
#ifndef SBP_DRIVER_CONFIG_FILES_H
#define SBP_DRIVER_CONFIG_FILES_H

#include "driver/config/config.h"

/* What one of an assignment's paths stands for. One that does not exist is taken as a pattern,
 * whose matches are in the same order in every locale. In it, ** is any number of folders. */
sbp_paths sbp_assigned_files(sbp_arena *arena, const sbp_assignment *assignment, int index);

#endif
