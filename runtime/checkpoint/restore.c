#include <string.h>

#include "formats/resolve.h"
#include "formats/t5_config.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/weights.h"

static sbp_status read_state(sbp_training_state *out, const char *checkpoint, sbp_arena *arena,
                             sbp_error *err)
{
    return sbp_training_state_read(out, arena, sbp_folder_file(arena, checkpoint, SBP_FILE_STATE),
                                   err);
}

/* Later checkpoints get a copy, so it must be the checkpoint's own. `out` stays if it is absent. */
static sbp_status read_kept(sbp_bytes *out, sbp_arena *arena, const char *checkpoint,
                            sbp_checkpoint_file file, sbp_error *err)
{
    const char *path = sbp_folder_file(arena, checkpoint, file);
    if (!sbp_path_inside(arena, sbp_folder_file(arena, checkpoint, SBP_FILE_STATE),
                         strrchr(path, '/') + 1))
        return SBP_BAD_INPUT(
            err, "%s is a link that leads out of the checkpoint; put a copy in its place", path);
    return sbp_path_exists(path) ? sbp_file_read(out, arena, path, SBP_MOST_FILE_BYTES, err)
                                 : SBP_OK;
}

static void free_config(void *config)
{
    sbp_config_free(config);
}

sbp_status sbp_checkpoint_check(const char *checkpoint, const sbp_config *config,
                                sbp_arena *scratch, sbp_error *err)
{
    sbp_config *saved = NULL;
    sbp_t5 model[2];
    sbp_training_state unused;
    const char *doubt = NULL;
    SBP_TRY(read_state(&unused, checkpoint, scratch, err));
    SBP_TRY(sbp_config_create(&saved, checkpoint, err));
    sbp_arena_defer(scratch, free_config, saved);
    SBP_TRY(sbp_resolve_t5(&model[0], &doubt, scratch, saved, err));
    SBP_TRY(sbp_resolve_t5(&model[1], &doubt, scratch, config, err));
    sbp_text differences = sbp_t5_differences(&model[0], &model[1]);
    if (differences.text[0])
        return SBP_BAD_INPUT(
            err, "%s is of another model: %s; resume with the config that it was trained with",
            checkpoint, differences.text);
    return SBP_OK;
}

/* Other text is a choice, and the run goes on. Another tokenizer would make the weights senseless.
 */
static sbp_status restore_data(sbp_trainer *trainer, const sbp_training_state *saved,
                               const char *checkpoint, sbp_arena *scratch, sbp_error *err)
{
    sbp_feed *feed = &trainer->feed;
    sbp_tokenizer *tokenizer = &feed->tokenizer;
    const char *path = sbp_folder_file(scratch, checkpoint, SBP_FILE_PIECES);
    sbp_bytes pieces = {"", 0};
    sbp_bytes description = {0};
    SBP_TRY(read_kept(&pieces, trainer->arena, checkpoint, SBP_FILE_PIECES, err));
    SBP_TRY(read_kept(&description, trainer->arena, checkpoint, SBP_FILE_TOKENIZER, err));
    if (!tokenizer->description) { /* a run on ids hands it on */
        tokenizer->file = pieces;
        tokenizer->description = description.data;
    }
    if (description.data &&
        (pieces.size != tokenizer->file.size ||
         (pieces.size && memcmp(pieces.data, tokenizer->file.data, pieces.size) != 0)))
        return SBP_BAD_INPUT(err, "%s was trained with another tokenizer; set data.tokenizer to %s",
                             checkpoint, pieces.size ? path : "~, for bytes");
    if (saved->digest == sbp_feed_digest(feed))
        feed->stream[SBP_TRAINING].at = saved->at;
    else
        sbp_plan_warn(trainer->plan,
                      "the data, its length, its sentinels or the seed is not the checkpoint's, so "
                      "reading starts again at its beginning");
    return SBP_OK;
}

sbp_status sbp_checkpoint_restore(sbp_trainer *trainer, const char *checkpoint, sbp_arena *scratch,
                                  sbp_error *err)
{
    sbp_executor *e = &trainer->executor;
    const sbp_graph *graph = trainer->plan->request.graph;
    sbp_safetensors weights;
    sbp_safetensors moments;
    sbp_training_state saved;
    SBP_TRY(read_state(&saved, checkpoint, scratch, err));
    SBP_TRY(sbp_safetensors_open(&weights, scratch,
                                 sbp_folder_file(scratch, checkpoint, SBP_FILE_WEIGHTS), err));
    SBP_TRY(sbp_safetensors_open(&moments, scratch,
                                 sbp_folder_file(scratch, checkpoint, SBP_FILE_MOMENTS), err));
    SBP_TRY(sbp_weights_read(e, &weights, scratch, err));
    for (int t = 0; t < graph->tensors.count; t++)
        for (int moment = 0; moment < 2 && e->parameter[t] && e->parameter[t]->moments >= 0;
             moment++) {
            const char *name = sbp_moment_name(scratch, graph->tensors.at[t].name, moment);
            const sbp_stored *stored = sbp_safetensors_find(&moments, name);
            SBP_TRY(sbp_stored_check(stored, err));
            if (!stored || !sbp_shape_equal(&stored->shape, &graph->tensors.at[t].shape))
                return SBP_BAD_INPUT(
                    err, "%s has no %s of the model's shape; resume from an earlier step's folder",
                    moments.path, name);
            sbp_weights_fill(e, t, SBP_AT_STATE, e->parameter[t]->moments, moment, stored, scratch);
        }
    if (saved.scale.is_dynamic && trainer->scale.is_dynamic)
        trainer->scale = saved.scale;
    trainer->steps_done = trainer->last_saved = saved.step;
    return e->comm->rank == 0 ? restore_data(trainer, &saved, checkpoint, scratch, err) : SBP_OK;
}
