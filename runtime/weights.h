/* The parameters' first values. Each rank makes or reads its own shards, and no more. */
#ifndef SBP_RUNTIME_WEIGHTS_H
#define SBP_RUNTIME_WEIGHTS_H

#include "formats/config.h"
#include "formats/safetensors.h"
#include "runtime/executor.h"

/* Reads the weights beside the config's `model.from`. Without any weights there, draws them
 * from the executor's seed. Adds to the plan's warnings. */
sbp_status sbp_weights_load(sbp_executor *executor, sbp_plan *plan, const sbp_config *config,
                            sbp_arena *scratch, sbp_error *err);

sbp_status sbp_weights_read(sbp_executor *executor, const sbp_safetensors *file, sbp_arena *scratch,
                            sbp_error *err);

/* Sets shard number `nth` in `buffer` from `stored`, or with NULL at random. */
void sbp_weights_fill(const sbp_executor *executor, int tensor, sbp_station station, int buffer,
                      int nth, const sbp_stored *stored, sbp_arena *scratch);

#endif
