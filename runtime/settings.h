/* A run's settings: from its config, into its checkpoints, and against those of the run before. */
#ifndef SBP_RUNTIME_SETTINGS_H
#define SBP_RUNTIME_SETTINGS_H

#include "runtime/trainer.h"

/* Expects the trainer's plan and feed. `saved` is the state that the run resumes, or NULL. It gives
 * the settings for saving that the config leaves out, and each other change from it gets a warning.
 */
void sbp_settings_read(sbp_trainer *trainer, const sbp_config *config,
                       const sbp_training_state *saved);

#endif
