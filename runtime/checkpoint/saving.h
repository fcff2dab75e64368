/* Where and when a run saves. */
#ifndef SBP_RUNTIME_CHECKPOINT_SAVING_H
#define SBP_RUNTIME_CHECKPOINT_SAVING_H

#include "runtime/trainer.h"

/* Collective. Claims the folder, and refuses one that is too small or not shared. `resumed` is the
 * checkpoint that the run goes on from, or NULL. */
sbp_status sbp_saving_start(sbp_trainer *trainer, const char *folder, const char *resumed,
                            sbp_error *err);

/* Collective. The same, in a new folder in the working one. */
sbp_status sbp_saving_start_anew(sbp_trainer *trainer, sbp_error *err);

/* Both are rank 0's to decide, by its clock. */
bool sbp_saving_is_long(const sbp_trainer *trainer);
sbp_status sbp_saving_is_time(bool *out, sbp_trainer *trainer);

#endif
