/* The graph and the rules that a config writes out. */
#ifndef SBP_DRIVER_MODEL_WRITTEN_H
#define SBP_DRIVER_MODEL_WRITTEN_H

#include "driver/config/config.h"
#include "models/import/import.h"

/* Of an entry of model.inputs or model.parameters. Extents may be 0. */
sbp_status sbp_entry_shape(sbp_shape *out, sbp_arena *arena, const sbp_assignment *entry,
                           sbp_error *err);

/* Adds a definition in `keep` for each entry of model.rules. */
sbp_status sbp_written_rules(sbp_map *rules, sbp_arena *keep, const sbp_config *config,
                             sbp_error *err);

sbp_status sbp_written_graph(sbp_model_file *out, sbp_arena *arena, const sbp_config *config,
                             const sbp_map *rules, sbp_error *err);

#endif
