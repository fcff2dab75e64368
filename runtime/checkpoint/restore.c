#include <string.h>

#include "formats/resolve.h"
#include "formats/t5_config.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/weights.h"

typedef struct {
    int64_t step, digest;
    sbp_position at;
    sbp_loss_scale scale;
} state;

static bool read_count(int64_t *out, const sbp_value *map, const char *key)
{
    return sbp_integer_parse(out, sbp_value_get(map, key)->text) && *out >= 0;
}

static sbp_status read_state(state *out, const char *checkpoint, sbp_arena *arena, sbp_error *err)
{
    const char *path = sbp_folder_file(arena, checkpoint, SBP_FILE_STATE);
    const sbp_value *root = NULL;
    sbp_bytes text;
    int64_t version = 0;
    SBP_TRY(sbp_file_read(&text, arena, path, err));
    SBP_TRY(sbp_json_parse(&root, arena, text, path, err));
    const sbp_value *data = sbp_value_get(root, "data");
    const sbp_value *scale = sbp_value_get(root, "loss_scale");
    out->scale.is_dynamic = scale->kind != SBP_VALUE_NULL;
    if (read_count(&version, root, "version") && version > SBP_CHECKPOINT_VERSION)
        return SBP_BAD_INPUT(err, "%s has version %d, and this sbp reads up to %d; upgrade sbp",
                             path, (int)version, SBP_CHECKPOINT_VERSION);
    if (strcmp(sbp_value_get(root, "format")->text, SBP_CHECKPOINT_FORMAT) != 0 || version < 1 ||
        !read_count(&out->step, root, "step") || !read_count(&out->digest, data, "digest") ||
        !read_count(&out->at.epoch, data, "epoch") || !read_count(&out->at.group, data, "group") ||
        !read_count(&out->at.window, data, "window") ||
        (out->scale.is_dynamic && (!read_count(&out->scale.exponent, scale, "exponent") ||
                                   out->scale.exponent > SBP_MOST_SCALE_EXPONENT ||
                                   !read_count(&out->scale.calm_steps, scale, "calm_steps"))))
        return SBP_BAD_INPUT(err, "%s is damaged; resume from an earlier step's folder", path);
    return SBP_OK;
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
    state unused;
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
static sbp_status restore_data(sbp_trainer *trainer, const state *saved, const char *checkpoint,
                               sbp_arena *scratch, sbp_error *err)
{
    sbp_feed *feed = &trainer->feed;
    sbp_tokenizer *tokenizer = &feed->tokenizer;
    const char *path = sbp_folder_file(scratch, checkpoint, SBP_FILE_PIECES);
    sbp_bytes pieces = {"", 0};
    sbp_bytes description = {0};
    const char *described_in = sbp_folder_file(scratch, checkpoint, SBP_FILE_TOKENIZER);
    if (sbp_path_exists(path))
        SBP_TRY(sbp_file_read(&pieces, trainer->arena, path, err));
    if (sbp_path_exists(described_in))
        SBP_TRY(sbp_file_read(&description, trainer->arena, described_in, err));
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
    state saved;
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
