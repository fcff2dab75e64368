/* Which layers have a sliding window, as transformers decides it. */
#ifndef SBP_DRIVER_MODEL_WINDOWS_H
#define SBP_DRIVER_MODEL_WINDOWS_H

#include "driver/config/config.h"
#include "models/families/transformer.h"

/* Sets the windows of a model that has all else. They live in `arena`. */
sbp_status sbp_resolve_windows(sbp_transformer *model, sbp_arena *arena, const sbp_config *config,
                               sbp_error *err);

#endif
