/* The parameters' first values. Each rank makes or reads its own shards, and no more. */
#ifndef SBP_RUNTIME_WEIGHTS_H
#define SBP_RUNTIME_WEIGHTS_H

#include "driver/config/config.h"
#include "runtime/checksum.h"
#include "runtime/executor/executor.h"

/* The weights beside the config's `model.from`. `out->path` is NULL if the run is to start at
 * random. Weights in a form that is not read are an error. */
sbp_status sbp_weights_open(sbp_safetensors *out, sbp_arena *arena, const sbp_config *config,
                            sbp_error *err);

/* Reads those, or without any draws them from the executor's seed. Adds to the plan's warnings. */
sbp_status sbp_weights_load(sbp_readings *readings, sbp_executor *executor, sbp_plan *plan,
                            const sbp_config *config, const sbp_safetensors *file,
                            sbp_arena *scratch, sbp_error *err);

/* Adds a reading for every parameter, also for those of other stages. */
sbp_status sbp_weights_read(sbp_readings *readings, sbp_executor *executor,
                            const sbp_safetensors *file, sbp_arena *scratch, sbp_error *err);

/* Sets shard number `nth` in `buffer` from the reading's tensor, or with NULL at random. */
void sbp_weights_fill(const sbp_executor *executor, int tensor, sbp_station station, int buffer,
                      int nth, sbp_reading *reading, sbp_arena *scratch);

#endif
