/* What checkpoints get of the model that a run starts from, so that they work wherever it did. The
 * files are a fixed set: its folder may also hold data, or what is private. */
#include "formats/quantity.h"
#include "runtime/checkpoint/checkpoint.h"

/* Whether settings for generating name other special tokens than the run's. A causal model's may
 * well stop at another than its tokenizer's last. */
static bool has_other_tokens(sbp_trainer *trainer, const sbp_config *config, sbp_bytes settings)
{
    const sbp_feed *feed = &trainer->feed;
    const struct {
        const char *key;
        int64_t id;
    } own[] = {{"eos_token_id", feed->tokenizer.end_id},
               {"pad_token_id", feed->model->t5.pad_token_id},
               {"decoder_start_token_id", feed->model->t5.decoder_start_token_id}};
    const sbp_value *root = NULL;
    int64_t id = 0;
    if (!settings.data || sbp_json_parse(&root, trainer->arena, settings, "", NULL) != SBP_OK)
        return false;
    int compared =
        !sbp_model_is_causal(feed->model) ? SBP_COUNT(own) : config->given.tokenizer != NULL;
    for (int i = 0; i < compared; i++)
        if (sbp_integer_parse(&id, sbp_value_get(root, own[i].key)->text) && id != own[i].id)
            return true;
    return false;
}

static sbp_status read_folder(sbp_trainer *trainer, const sbp_config *config, bool has_weights,
                              sbp_error *err)
{
    sbp_arena *arena = trainer->arena;
    const char *path = config->given.model_from->text;
    const char *folder = sbp_path_beside(arena, path, "");
    sbp_checkpoint_file stop = has_weights ? SBP_FILE_MOMENTS : SBP_FILE_CARD;
    for (sbp_checkpoint_file f = SBP_FILE_GENERATION; f < stop; f++) {
        sbp_error cause;
        sbp_status status =
            sbp_folder_read(&trainer->handed_on[f], arena, folder, f, SBP_FILE_CONFIG, &cause);
        if (status == SBP_ERR_NOMEM)
            return SBP_OUT_OF_MEMORY(err);
        if (status != SBP_OK) {
            trainer->handed_on[f] = (sbp_bytes){0};
            sbp_warn(&trainer->plan->warnings, "checkpoints will lack a file: %s", cause.message);
        }
    }
    if (has_other_tokens(trainer, config, trainer->handed_on[SBP_FILE_GENERATION])) {
        trainer->handed_on[SBP_FILE_GENERATION] = (sbp_bytes){0};
        sbp_warn(&trainer->plan->warnings, "checkpoints will lack generation_config.json, whose "
                                           "special tokens are not this run's");
    }
    if (!sbp_path_ends_with(path, ".json"))
        return SBP_OK;
    return sbp_file_read(&trainer->handed_on[SBP_FILE_CONFIG], arena, path, SBP_MOST_CONFIG_BYTES,
                         err);
}

static void write_model_config(FILE *out, const void *source)
{
    const sbp_model_source *from = source;
    (sbp_model_is_causal(from->model) ? sbp_causal_config_write : sbp_t5_config_write)(out, from);
}

static void write_adapter_config(FILE *out, const void *source)
{
    sbp_adapter_config_write(out, source);
}

/* transformers takes a folder with a config.json for a whole model, so adapters alone have none. */
static sbp_status write_configs(sbp_trainer *trainer, const sbp_config *config, sbp_error *err)
{
    sbp_bytes *files = trainer->handed_on;
    bool has_model = sbp_has(trainer->tensor_files, SBP_FILE_WEIGHTS);
    sbp_model_source from = {.model = trainer->feed.model,
                             .graph = trainer->plan->request.graph,
                             .config = config,
                             .tokenizer = &trainer->feed.tokenizer,
                             .source = &(sbp_value){.text = ""},
                             .base = has_model ? NULL : config->given.model_from->text,
                             .scratch = sbp_arena_child(trainer->arena)};
    const sbp_bytes source =
        files[files[SBP_FILE_CONFIG].data ? SBP_FILE_CONFIG : SBP_FILE_BASE_CONFIG];
    if (source.data)
        SBP_TRY(sbp_json_parse(&from.source, from.scratch, source, "config.json", err));
    files[SBP_FILE_CONFIG] = files[SBP_FILE_BASE_CONFIG] = (sbp_bytes){0};
    SBP_TRY(sbp_file_capture(&files[has_model ? SBP_FILE_CONFIG : SBP_FILE_BASE_CONFIG],
                             trainer->arena, write_model_config, &from, err));
    if (from.model->lora.rank)
        SBP_TRY(sbp_file_capture(&files[SBP_FILE_ADAPTER_CONFIG], trainer->arena,
                                 write_adapter_config, &from, err));
    sbp_arena_free(from.scratch);
    return SBP_OK;
}

sbp_status sbp_handed_on_read(sbp_trainer *trainer, const sbp_config *config,
                              const sbp_checkpoint *resumed, bool has_weights, sbp_error *err)
{
    sbp_bytes *files = trainer->handed_on;
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_MOMENTS; f++) {
        const sbp_bytes *saved = resumed ? &resumed->tokenizer.file[f] : NULL;
        if (f >= SBP_FILE_PIECES && f < SBP_FILE_GENERATION)
            files[f] = trainer->feed.tokenizer.files.file[f];
        else if (saved && saved->data)
            files[f] =
                (sbp_bytes){sbp_copy(trainer->arena, saved->data, saved->size + 1), saved->size};
    }
    if (!resumed && config->given.model_from)
        SBP_TRY(read_folder(trainer, config, has_weights, err));
    return write_configs(trainer, config, err);
}
