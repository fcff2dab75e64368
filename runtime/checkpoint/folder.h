/* A folder of checkpoints:
 *
 *     step-20/ step-40/        whole checkpoints, which never change
 *     latest -> step-40
 *     config.json -> latest/config.json, and so on, so that the folder itself is a model
 *
 * A checkpoint is written as step-N.partial, synced, and renamed. Then one more rename moves
 * `latest`, and only then are old ones removed. So at every moment `latest` is whole. */
#ifndef SBP_RUNTIME_CHECKPOINT_FOLDER_H
#define SBP_RUNTIME_CHECKPOINT_FOLDER_H

#include <stdint.h>

#include "formats/file.h"

typedef enum {
    SBP_FILE_CONFIG,
    SBP_FILE_WEIGHTS,
    SBP_FILE_PIECES,
    SBP_FILE_TOKENIZER,
    SBP_FILE_MOMENTS, /* from here on, transformers does not read them */
    SBP_FILE_STATE,
    SBP_FILES
} sbp_checkpoint_file;

const char *sbp_folder_file(sbp_arena *arena, const char *checkpoint, sbp_checkpoint_file file);

/* The newest checkpoint in `folder`, or `folder` if it is one; NULL if there is none. */
const char *sbp_folder_find(sbp_arena *arena, const char *folder);

/* Makes the folder, and locks it for as long as `arena` lives. Refuses one that holds a model or
 * checkpoint, unless that is `resumed`. */
sbp_status sbp_folder_claim(sbp_arena *arena, const char *folder, const char *resumed,
                            sbp_error *err);

/* On the other ranks, after that. */
sbp_status sbp_folder_check_shared(sbp_arena *arena, const char *folder, sbp_error *err);

const char *sbp_folder_partial(sbp_arena *arena, const char *folder, int64_t step);
sbp_status sbp_folder_begin(sbp_arena *arena, const char *folder, int64_t step, sbp_error *err);
sbp_status sbp_folder_commit(sbp_arena *arena, const char *folder, int64_t step, int64_t keep,
                             sbp_error *err);
void sbp_folder_discard(sbp_arena *arena, const char *checkpoint); /* removes only our own files */

/* SBP_ERR_IO, with errno's cause. */
sbp_status sbp_folder_failure(const char *path, sbp_error *err);

#endif
