#include "driver/request.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/setup.h"

static void free_config(void *config)
{
    sbp_config_free(config);
}

sbp_status sbp_checkpoint_check_model(const char *checkpoint, const sbp_config *config,
                                      sbp_arena *scratch, sbp_error *err)
{
    sbp_config *saved = NULL;
    sbp_t5 model[2];
    SBP_TRY(sbp_config_create(&saved, checkpoint, err));
    sbp_arena_defer(scratch, free_config, saved);
    SBP_TRY(sbp_config_check_supported(saved, err));
    SBP_TRY(sbp_resolve_t5(&model[0], scratch, saved, err));
    SBP_TRY(sbp_resolve_t5(&model[1], scratch, config, err));
    sbp_text differences = sbp_t5_differences(&model[0], &model[1]);
    if (differences.text[0])
        return SBP_BAD_INPUT(
            err, "%s is of another model: %s; resume with the config that it was trained with",
            checkpoint, differences.text);
    return SBP_OK;
}

static sbp_status read_moments(sbp_readings *readings, const sbp_executor *e,
                               const sbp_safetensors *file, sbp_arena *scratch, sbp_error *err)
{
    const sbp_graph *graph = e->plan->request.graph;
    for (int t = 0; t < graph->tensors.count; t++)
        for (int moment = 0; moment < 2 && e->plan->found.layouts.flow.tensor[t].is_trained;
             moment++) {
            const char *name = sbp_moment_name(scratch, graph->tensors.at[t].name, moment);
            sbp_reading *reading = SBP_PUSH(scratch, *readings);
            reading->stored = sbp_safetensors_find(file, name);
            SBP_TRY(sbp_stored_check(reading->stored, err));
            if (!reading->stored ||
                !sbp_shape_equal(&reading->stored->shape, &graph->tensors.at[t].shape))
                return SBP_BAD_INPUT(
                    err, "%s has no %s of the model's shape; resume from an earlier step's folder",
                    file->path, name);
            if (e->parameter[t] && e->parameter[t]->moments >= 0)
                sbp_weights_fill(e, t, SBP_AT_STATE, e->parameter[t]->moments, moment, reading,
                                 scratch);
        }
    return SBP_OK;
}

sbp_status sbp_checkpoint_restore(sbp_readings *readings, sbp_trainer *trainer,
                                  const sbp_checkpoint *checkpoint, sbp_arena *scratch,
                                  sbp_error *err)
{
    const sbp_training_state *saved = &checkpoint->state;
    const char *warning = NULL;
    SBP_TRY(sbp_weights_read(readings, &trainer->executor, &checkpoint->weights, scratch, err));
    SBP_TRY(read_moments(readings, &trainer->executor, &checkpoint->moments, scratch, err));
    sbp_readings_expect(readings, scratch, saved);
    if (saved->scale.is_dynamic && trainer->scale.is_dynamic)
        trainer->scale = saved->scale;
    trainer->steps_done = trainer->last_saved = saved->step;
    if (trainer->executor.comm->rank == 0)
        SBP_TRY(sbp_feed_seek(&warning, &trainer->feed, &saved->data, err));
    if (warning)
        sbp_warn(&trainer->plan->warnings, "%s", warning);
    return SBP_OK;
}
