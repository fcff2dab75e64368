/* What setup.c does before the first step. */
#ifndef SBP_RUNTIME_SETUP_H
#define SBP_RUNTIME_SETUP_H

#include "driver/config/config.h"
#include "runtime/trainer.h"

/* settings.c: expects the trainer's plan and feed. `saved` is the state that the run resumes, or
 * NULL. It gives the settings for saving that the config leaves out, and each other change from it
 * gets a warning.
 */
sbp_status sbp_settings_read(sbp_trainer *trainer, const sbp_config *config,
                             const sbp_training_state *saved, sbp_error *err);

/* By tensor, whether train.optimizer.no_decay names it. */
sbp_status sbp_settings_find_undecayed(const bool **out, sbp_arena *arena, const sbp_graph *graph,
                                       const sbp_config *config, sbp_error *err);

/* sameness.c: ranks that were started differently would train on without a sign, or wait for each
 * other. Collective. Names the first rank that differs from rank 0, and the key or the option. */
sbp_status sbp_ranks_compare(sbp_comm *comm, const sbp_config *config,
                             const sbp_trainer_options *options, sbp_error *err);

/* Collective, for a fixed batch, which each rank reads for itself. */
sbp_status sbp_batch_compare(sbp_comm *comm, const sbp_batch *batch, sbp_error *err);

/* Local. Only rank 0 needs the plan file, but a rank that sees one must see the same. */
sbp_status sbp_plan_compare_copy(sbp_arena *scratch, const char *path, sbp_bytes first_ranks,
                                 sbp_error *err);

#endif
