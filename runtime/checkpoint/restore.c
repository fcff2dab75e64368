#include <inttypes.h>

#include "driver/request.h"
#include "runtime/checkpoint/checkpoint.h"

static void free_config(void *config)
{
    sbp_config_free(config);
}

/* Adam's moments and Adafactor's cannot stand in for each other. */
static sbp_status check_optimizer(const sbp_checkpoint *checkpoint, const sbp_config *config,
                                  sbp_error *err)
{
    const char *saved = sbp_recorded_find(&checkpoint->state.settings, "train.optimizer.type");
    if ((strcmp(saved, "adafactor") == 0) == (config->settings.optimizer == SBP_ADAFACTOR))
        return SBP_OK;
    return SBP_BAD_INPUT(
        err,
        "%s was trained with %s; resume with that train.optimizer.type, or start a "
        "new run from its weights with model.from",
        checkpoint->path, *saved ? saved : "adamw");
}

/* Those that settle which tensors have moments. */
static sbp_status check_trained(const sbp_checkpoint *checkpoint, const sbp_config *config,
                                sbp_error *err)
{
    const sbp_key *const keys[] = {SBP_KEY(lora_rank), SBP_KEY(frozen)};
    for (int k = 0; k < SBP_COUNT(keys); k++) {
        const char *saved = sbp_recorded_find(&checkpoint->state.settings, keys[k]->name);
        const char *own = sbp_recorded_text(config, keys[k]);
        if (strcmp(*saved ? saved : SBP_NOT_SET, own) != 0)
            return SBP_BAD_INPUT(err,
                                 "%s was trained with %s %s, and that is now %s; resume as it was, "
                                 "or start a new run from its weights",
                                 checkpoint->path, keys[k]->name, *saved ? saved : SBP_NOT_SET,
                                 own);
    }
    return check_optimizer(checkpoint, config, err);
}

/* Several keys may settle a layer's kind, so the kinds are compared, and not the keys. */
static sbp_status compare_layers(sbp_text *out, const sbp_config *saved,
                                 const sbp_model_facts *here, sbp_arena *scratch, sbp_error *err)
{
    sbp_model_facts there;
    SBP_TRY(sbp_resolve_sizes(&there, scratch, saved, err));
    for (int64_t l = 0; l < sbp_min(there.layers, here->layers) && !out->text[0]; l++)
        if (there.layer[l].mixer != here->layer[l].mixer)
            *out = sbp_text_of("layer %" PRId64 " has %s there and %s here", l,
                               sbp_key_choice(SBP_KEY(layer_types), (int)there.layer[l].mixer),
                               sbp_key_choice(SBP_KEY(layer_types), (int)here->layer[l].mixer));
        else if (there.layer[l].has_rope != here->layer[l].has_rope)
            *out = sbp_text_of("layer %" PRId64 " has RoPE in only one of them", l);
    return SBP_OK;
}

sbp_status sbp_checkpoint_check_model(const sbp_checkpoint *own, const sbp_config *config,
                                      const sbp_model *model, sbp_arena *scratch, sbp_error *err)
{
    const char *checkpoint = own->path;
    sbp_config *saved = NULL;
    sbp_t5 t5;
    SBP_TRY(check_trained(own, config, err));
    if (!model)
        return SBP_OK;
    if (model->lora.rank)
        SBP_TRY(sbp_adapter_config_check(scratch, checkpoint, &model->lora, err));
    SBP_TRY(sbp_config_create(&saved,
                              own->tensors[SBP_FILE_WEIGHTS].path
                                  ? checkpoint
                                  : sbp_folder_file(scratch, checkpoint, SBP_FILE_BASE_CONFIG),
                              err));
    sbp_arena_defer(scratch, free_config, saved);
    SBP_TRY(sbp_config_check_supported(saved, err));
    bool are_t5 = saved->family && !saved->family->architecture->add && !sbp_model_is_causal(model);
    if (are_t5)
        SBP_TRY(sbp_resolve_t5(&t5, scratch, saved, err));
    sbp_text differences = are_t5 ? sbp_t5_differences(&t5, &model->t5)
                                  : sbp_causal_differences(scratch, saved, config);
    if (!are_t5 && !differences.text[0])
        SBP_TRY(compare_layers(&differences, saved, &model->facts, scratch, err));
    if (differences.text[0])
        return SBP_BAD_INPUT(
            err, "%s is of another model: %s; resume with the config that it was trained with",
            checkpoint, differences.text);
    return SBP_OK;
}

static sbp_status read_moments(sbp_readings *readings, const sbp_executor *e,
                               const sbp_safetensors *file, sbp_arena *scratch, sbp_error *err)
{
    for (int t = 0; t < e->graph->tensors.count; t++) {
        sbp_lasting moments[SBP_MOST_MOMENTS];
        int count = sbp_lasting_moments(moments, scratch, e, t);
        for (const sbp_lasting *m = moments; m < moments + count; m++) {
            sbp_reading *reading = SBP_PUSH(scratch, *readings);
            reading->stored = sbp_safetensors_find(file, m->name);
            SBP_TRY(sbp_stored_check(reading->stored, err));
            if (!reading->stored || !sbp_shape_equal(&reading->stored->shape, &m->shape))
                return SBP_BAD_INPUT(
                    err, "%s has no %s of the model's shape; resume from an earlier step's folder",
                    file->path, m->name);
            if (m->data)
                sbp_weights_fill(e, m, reading, scratch);
        }
    }
    return SBP_OK;
}

sbp_status sbp_checkpoint_restore(sbp_readings *readings, sbp_trainer *trainer,
                                  const sbp_checkpoint *checkpoint, sbp_arena *scratch,
                                  sbp_error *err)
{
    const sbp_training_state *saved = &checkpoint->state;
    SBP_TRY(read_moments(readings, &trainer->executor, &checkpoint->tensors[SBP_FILE_MOMENTS],
                         scratch, err));
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        if (checkpoint->tensors[f].path)
            sbp_readings_expect(readings, &checkpoint->tensors[f], scratch, saved);
    if (saved->scale.is_dynamic && trainer->scale.is_dynamic)
        trainer->scale = saved->scale;
    trainer->steps_done = trainer->last_saved = saved->step;
    const sbp_batch_spec *sizes = &trainer->feed.sizes;
    trainer->examples = saved->examples ? saved->examples : saved->step * sizes->samples;
    trainer->tokens = saved->tokens
                          ? saved->tokens
                          : trainer->examples * (sizes->source_length + sizes->target_length);
    if (trainer->executor.comm->rank != 0)
        return SBP_OK;
    trainer->feed.mixture[SBP_TRAINING].taken = trainer->examples;
    return sbp_feed_seek(&trainer->feed, &trainer->plan->warnings, saved, err);
}
