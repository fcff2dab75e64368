/* A checkpoint holds whole logical tensors in safetensors files, so it knows nothing of the mesh.
 * Every rank writes and reads its own shards, in place. docs/plan-file.md has the format. */
#ifndef SBP_RUNTIME_CHECKPOINT_CHECKPOINT_H
#define SBP_RUNTIME_CHECKPOINT_CHECKPOINT_H

#include "runtime/checksum.h"
#include "runtime/trainer.h"

/* Collective. On failure the folder is as it was. */
sbp_status sbp_checkpoint_save(const sbp_trainer *trainer, sbp_error *err);

/* On rank 0: about what a save takes on disk, and its largest file. */
int64_t sbp_checkpoint_bytes(int64_t *largest_bytes, const sbp_trainer *trainer);

typedef struct {
    const char *path;
    sbp_training_state state;
    sbp_safetensors weights, moments;
    sbp_tokenizer_files tokenizer;
} sbp_checkpoint;

/* Local. It verifies all but the two files of tensors. */
sbp_status sbp_checkpoint_open(sbp_checkpoint *out, sbp_arena *arena, const char *path,
                               sbp_error *err);

/* Local. Their tensors come first, since a name tells more than a header does. */
sbp_status sbp_checkpoint_verify_headers(const sbp_checkpoint *checkpoint, sbp_error *err);

/* Collective. Adds to the message of a damaged checkpoint which one beside it is whole. */
sbp_status sbp_checkpoint_advise(sbp_comm *comm, sbp_arena *scratch, const char *damaged,
                                 sbp_error *err);

/* Both are local. The first refuses a checkpoint of another model than the config's. */
sbp_status sbp_checkpoint_check_model(const char *checkpoint, const sbp_config *config,
                                      sbp_arena *scratch, sbp_error *err);
sbp_status sbp_checkpoint_restore(sbp_readings *readings, sbp_trainer *trainer,
                                  const sbp_checkpoint *checkpoint, sbp_arena *scratch,
                                  sbp_error *err);

/* The name of a parameter's first (0) or second moment, as PyTorch's Adam calls it. */
static inline const char *sbp_moment_name(sbp_arena *arena, const char *parameter, int moment)
{
    return sbp_print(arena, "%s.%s", parameter, moment ? "exp_avg_sq" : "exp_avg");
}

#endif
