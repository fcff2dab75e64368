/* A checkpoint holds whole logical tensors in safetensors files, so it knows nothing of the mesh.
 * Every rank writes and reads its own shards, in place. docs/checkpoints.md has the format. */
#ifndef SBP_RUNTIME_CHECKPOINT_CHECKPOINT_H
#define SBP_RUNTIME_CHECKPOINT_CHECKPOINT_H

#include "runtime/trainer.h"

/* Collective. On failure the folder is as it was. */
sbp_status sbp_checkpoint_save(const sbp_trainer *trainer, sbp_error *err);

/* Both are local. The first refuses what is not a checkpoint of the config's model. */
sbp_status sbp_checkpoint_check(const char *checkpoint, const sbp_config *config,
                                sbp_arena *scratch, sbp_error *err);
sbp_status sbp_checkpoint_restore(sbp_trainer *trainer, const char *checkpoint, sbp_arena *scratch,
                                  sbp_error *err);

/* The name of a parameter's first (0) or second moment, as PyTorch's Adam calls it. */
static inline const char *sbp_moment_name(sbp_arena *arena, const char *parameter, int moment)
{
    return sbp_print(arena, "%s.%s", parameter, moment ? "exp_avg_sq" : "exp_avg");
}

#endif
