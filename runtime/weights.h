/* The parameters' first values. Each rank makes or reads its own shards, and no more. */
#ifndef SBP_RUNTIME_WEIGHTS_H
#define SBP_RUNTIME_WEIGHTS_H

#include "formats/config.h"
#include "runtime/executor.h"

/* Reads model.safetensors beside the config's `model.from`. Without any weights there, draws them
 * from the executor's seed. Adds to the plan's warnings. */
sbp_status sbp_weights_load(sbp_executor *executor, sbp_plan *plan, const sbp_config *config,
                            sbp_arena *scratch, sbp_error *err);

#endif
