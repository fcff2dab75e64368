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

#include "formats/model_folder.h"

typedef SBP_LIST(int64_t) sbp_steps;

/* Those that have a checkpoint, or what is left of one, the newest first. */
sbp_steps sbp_folder_steps(sbp_arena *arena, const char *folder);
const char *sbp_folder_step(sbp_arena *arena, const char *folder, int64_t step);

/* The newest checkpoint in `folder`, or `folder` if it is one; NULL if there is none. */
const char *sbp_folder_find(sbp_arena *arena, const char *folder);

/* Makes the folder, and locks it for as long as `arena` lives. Refuses one that holds a model or
 * checkpoint, unless that is `resumed`, and one where a link to one of the set of `files` would
 * replace something. */
sbp_status sbp_folder_claim(sbp_arena *arena, const char *folder, const char *resumed,
                            unsigned files, sbp_error *err);

/* On the other ranks, after that. */
sbp_status sbp_folder_check_shared(sbp_arena *arena, const char *folder, sbp_error *err);

/* Whether `path` is a file of one of its checkpoints, or has a name that saving takes. */
bool sbp_folder_owns(sbp_arena *arena, const char *folder, const char *path);

int64_t sbp_folder_free_bytes(const char *folder); /* INT64_MAX if that is not known */

/* Which checkpoints stay. */
typedef struct {
    int64_t count;
    bool is_forced; /* it also holds for those that were saved under a higher count */
} sbp_keep;

/* Whether a checkpoint goes once `keep.count` newer ones are there. One without checksums never
 * does: nothing shows that those which followed from it are any good. */
bool sbp_keep_lets_go(sbp_arena *scratch, sbp_keep keep, const char *checkpoint);

const char *sbp_folder_partial(sbp_arena *arena, const char *folder, int64_t step);
sbp_status sbp_folder_begin(sbp_arena *arena, const char *folder, int64_t step, sbp_error *err);
sbp_status sbp_folder_commit(sbp_arena *arena, const char *folder, int64_t step, sbp_keep keep,
                             sbp_error *err);
void sbp_folder_discard(sbp_arena *arena, const char *partial); /* removes only our own files */

/* SBP_ERR_IO, with errno's cause. */
sbp_status sbp_folder_failure(const char *path, sbp_error *err);

#endif
