/* Folds many dotted names into a few globs, so that repeated layers take one entry in a report. */
#ifndef SBP_REPORT_FOLD_H
#define SBP_REPORT_FOLD_H

#include "libsbp/base/arena.h"

/* Gives each name the shortest glob, of the forms "*.q.weight" and "encoder.*.q.weight", that
 * matches only names with the same label as its own; else the name itself. Labels are compared as
 * pointers. */
const char **sbp_fold_names(sbp_arena *arena, const char *const *names, const void *const *labels,
                            int count);

#endif
