/* From a config to its model. */
#ifndef SBP_DRIVER_MODEL_MODEL_H
#define SBP_DRIVER_MODEL_MODEL_H

#include "driver/config/config.h"
#include "planner/plan.h"

/* Gives the request its model and its graph. It has its cluster and accumulation. */
sbp_status sbp_resolve_model(sbp_request *request, sbp_warnings *warnings, sbp_arena *arena,
                             const sbp_config *config, sbp_dtype precision,
                             const char *accumulation_where, sbp_error *err);

/* The config's model as one device would train it, with no graph. Refuses one that sbp train cannot
 * run. */
sbp_status sbp_resolve_trained(sbp_model *out, sbp_warnings *warnings, const sbp_config *config,
                               sbp_error *err);

/* The sizes of a built-in model, with no batch and no graph. */
sbp_status sbp_resolve_sizes(sbp_model_facts *out, sbp_arena *arena, const sbp_config *config,
                             sbp_error *err);

/* A model file, or model.graph. `precision` is for a graph that has no types. */
sbp_status sbp_resolve_import(sbp_model *out, sbp_warnings *warnings, sbp_arena *arena,
                              const sbp_config *config, sbp_dtype precision, sbp_error *err);
void sbp_warn_of_unknown_ops(sbp_warnings *warnings, const sbp_plan *plan); /* with their cost */

/* module.c: settles the micro-batch of a PyTorch module that has been imported. */
sbp_status sbp_resolve_module(sbp_request *request, sbp_model *model, sbp_arena *arena,
                              const sbp_config *config, sbp_error *err);

/* For the family of T5, or to refuse a config that has no model. */
sbp_status sbp_resolve_t5(sbp_t5 *out, sbp_arena *arena, const sbp_config *config, sbp_error *err);

/* For any other family. */
sbp_status sbp_resolve_transformer(sbp_model *model, sbp_arena *arena, const sbp_config *config,
                                   sbp_error *err);
sbp_model_facts sbp_read_facts(const sbp_config *config);
sbp_status sbp_resolve_layers(sbp_model_facts *m, sbp_arena *arena, const sbp_config *config,
                              sbp_error *err);
void sbp_resolve_rope(sbp_model_facts *m, sbp_arena *arena,
                      const sbp_config *config); /* at its length */

/* trainable.c: sets `obstacle`, in a model that has the rest. */
void sbp_find_obstacle(sbp_model *model, sbp_arena *arena, const sbp_config *config);

/* finetuning.c reads train.lora, train.frozen and fp8; and once there is a graph, checks that they
 * found what they name. */
sbp_status sbp_resolve_finetuning(sbp_model *model, sbp_arena *arena, const sbp_config *config,
                                  sbp_error *err);
sbp_status sbp_check_finetuning(const sbp_model *model, sbp_warnings *warnings, sbp_arena *scratch,
                                const sbp_config *config, sbp_error *err);
/* For a caller's graph, which is the model's. */
sbp_status sbp_freeze_own_graph(sbp_model *model, sbp_graph *graph, sbp_warnings *warnings,
                                const sbp_config *config, sbp_error *err);

/* written.c reads what a config writes out. This is for an entry of model.inputs or
 * model.parameters, whose extents may be 0. */
sbp_status sbp_entry_shape(sbp_shape *out, sbp_arena *arena, const sbp_assignment *entry,
                           sbp_error *err);

/* Adds a definition in `keep` for each entry of model.rules. */
sbp_status sbp_written_rules(sbp_map *rules, sbp_arena *keep, const sbp_config *config,
                             sbp_error *err);

sbp_status sbp_written_graph(sbp_model_file *out, sbp_arena *arena, const sbp_config *config,
                             const sbp_map *rules, sbp_error *err);

#endif
