#include "runtime/setup.h"

#include <string.h>

#include "libsbp/passes/passes.h"
#include "planner/layouts/constraints.h"

/* Adafactor clips its own updates, and its eps is added to a square. */
static sbp_status read_optimizer(sbp_trainer *t, const sbp_config *config, sbp_error *err)
{
    const sbp_settings *settings = &config->settings;
    const sbp_by_key *given = &config->given;
    const double *betas = given->betas ? given->betas->number : SBP_KEY(betas)->fallback;
    bool is_factored = settings->optimizer == SBP_ADAFACTOR;
    t->lr = (sbp_lr_schedule){.type = (sbp_lr_type)settings->schedule,
                              .peak = settings->lr,
                              .least = settings->min_lr,
                              .warmup_steps = settings->warmup_steps,
                              .steps = settings->steps};
    t->clip_norm = is_factored && !given->clip_norm ? 0 : settings->clip_norm;
    t->executor.optimizer = (sbp_optimizer){
        .beta = {betas[0], betas[1]},
        .eps = is_factored && !given->eps ? 1e-30 : settings->eps,
        .weight_decay =
            settings->optimizer == SBP_ADAMW || given->weight_decay ? settings->weight_decay : 0,
        .decays_gradient = settings->optimizer == SBP_ADAM,
        .scales_parameter = settings->scale_parameter};
    if (is_factored)
        sbp_warn_ignored(&t->plan->warnings, given->betas, "adafactor has no betas");
    else
        sbp_warn_ignored(&t->plan->warnings, given->scale_parameter, "it is for adafactor");
    if (t->lr.type == SBP_LR_CONSTANT)
        sbp_warn_ignored(&t->plan->warnings, given->min_lr, "train.schedule.type is constant");
    if (t->lr.least > t->lr.peak)
        return SBP_BAD_INPUT(
            err, "%s: the least learning rate is above train.optimizer.lr, %g; lower it",
            SBP_WHERE(config, min_lr), t->lr.peak);
    return SBP_OK;
}

sbp_status sbp_settings_find_undecayed(const bool **out, sbp_arena *arena, const sbp_graph *graph,
                                       const sbp_config *config, sbp_error *err)
{
    bool *is_undecayed = SBP_NEW(arena, bool, graph->tensors.count);
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_assignments globs = sbp_globs_of(scratch, config->given.no_decay);
    for (const sbp_assignment *glob = globs.at; glob < SBP_END(globs); glob++) {
        bool has_any = false;
        for (int t = 0; t < graph->tensors.count; t++)
            if (sbp_glob_has_parameter(scratch, glob->text, &graph->tensors.at[t]))
                has_any = is_undecayed[t] = true;
        if (!has_any)
            return sbp_glob_refuse(graph, glob->text, glob->where, err);
    }
    sbp_arena_free(scratch);
    *out = is_undecayed;
    return SBP_OK;
}

/* The checkpoint's value, or else the key's default. */
static double recorded(const sbp_training_state *saved, const sbp_key *key)
{
    double value = 0;
    if (!saved || sbp_quantity_parse(&value, sbp_recorded_find(&saved->settings, key->name),
                                     key->dimension, NULL) != SBP_OK)
        return key->fallback[0];
    return value >= 0 && value <= 1e15 ? value : key->fallback[0];
}

/* Saves by the clock would push out the steps that train.save_every asks for, so by default it
 * replaces them. A flag can be forgotten, and a lower train.keep is sure to be meant only if it is
 * one. */
static void read_saving(sbp_trainer *t, const sbp_config *config, const sbp_training_state *saved)
{
    const sbp_assignment *keep = config->given.keep;
    const sbp_assignment *every = config->given.save_every;
    const sbp_assignment *interval = config->given.save_interval;
    t->keep = (sbp_keep){.count = keep ? keep->integer
                                       : sbp_max(1, (int64_t)recorded(saved, SBP_KEY(keep))),
                         .is_forced = keep && keep->is_flag};
    t->is_interval_given = interval != NULL;
    if (every || interval) {
        t->save_every = every ? every->integer : 0;
        t->save_interval_s = interval ? interval->number[0] : 0;
        t->is_saving_asked = t->save_every > 0 || t->save_interval_s > 0;
    } else {
        t->save_every = (int64_t)recorded(saved, SBP_KEY(save_every));
        t->save_interval_s = recorded(saved, SBP_KEY(save_interval));
    }
}

static void record(sbp_trainer *t, const char *key, const char *value)
{
    *SBP_PUSH(t->arena, t->settings) =
        (sbp_recorded){.key = key, .value = sbp_print(t->arena, "%s", value)};
}

static void record_number(sbp_trainer *t, const char *key, double value)
{
    record(t, key, sbp_number_text(value).text);
}

static void record_choice(sbp_trainer *t, const char *key, int choice)
{
    record(t, key, sbp_key_choice(sbp_key_find(key), choice));
}

const char *sbp_recorded_text(const sbp_config *config, const sbp_key *key)
{
    const sbp_assignment *given = config->given.at[key - sbp_keys];
    return given && *given->text ? given->text : SBP_NOT_SET;
}

static void record_text(sbp_trainer *t, const sbp_config *config, const sbp_key *key)
{
    record(t, key->name, sbp_recorded_text(config, key));
}

/* As they hold, so a default and the same value written out are alike. */
static void record_all(sbp_trainer *t, const sbp_config *config, sbp_dtype precision)
{
    const sbp_optimizer *adam = &t->executor.optimizer;
    record_number(t, "train.steps", (double)t->lr.steps);
    record_number(t, "train.seed", (double)t->executor.seed);
    record_number(t, "train.global_batch", (double)t->feed.sizes.samples);
    record_number(t, "train.sequence_length", (double)t->feed.sizes.source_length);
    record_choice(t, "train.precision", (int)precision);
    record_choice(t, "train.optimizer.type", config->settings.optimizer);
    record_number(t, "train.optimizer.lr", t->lr.peak);
    record(t, "train.optimizer.betas",
           sbp_print(t->arena, "[%s, %s]", sbp_number_text(adam->beta[0]).text,
                     sbp_number_text(adam->beta[1]).text));
    record_number(t, "train.optimizer.eps", adam->eps);
    record_number(t, "train.optimizer.weight_decay", adam->weight_decay);
    record_number(t, "train.optimizer.clip_norm", t->clip_norm);
    record_choice(t, "train.schedule.type", (int)t->lr.type);
    record_number(t, "train.schedule.warmup_steps", (double)t->lr.warmup_steps);
    record_number(t, "train.schedule.min_lr", t->lr.least);
    record_number(t, "train.z_loss", config->settings.z_loss);
    record(t, "train.optimizer.scale_parameter", adam->scales_parameter ? "true" : "false");
    record_text(t, config, SBP_KEY(no_decay));
    record_number(t, "train.keep", (double)t->keep.count);
    record_number(t, "train.save_every", (double)t->save_every);
    record(t, "train.save_interval",
           sbp_print(t->arena, "%ss", sbp_number_text(t->save_interval_s).text));
    record_text(t, config, SBP_KEY(frozen));
    record_text(t, config, SBP_KEY(lora_rank));
    record_text(t, config, SBP_KEY(lora_dropout));
    if (t->feed.sizes.target_length)
        record_number(t, "model.dropout_rate", t->feed.model->t5.dropout_rate);
    record_number(t, "data.validation", config->settings.validation);
    record_number(t, "data.noise_density", config->settings.noise_density);
    record_number(t, "data.span_length", config->settings.span_length);
    record_number(t, "data.temperature", config->settings.temperature);
    record(t, "data.pack", config->settings.pack ? "true" : "false");
    record_text(t, config, SBP_KEY(source_weights));
    record_text(t, config, SBP_KEY(sentinel_count));
    record_text(t, config, SBP_KEY(fields));
    record_text(t, config, SBP_KEY(prefix));
}

static void warn_of_changes(sbp_trainer *t, const sbp_training_state *saved)
{
    if (!saved->has_checksums)
        sbp_warn(&t->plan->warnings,
                 "the checkpoint is of version 1, which has no checksums and no record of its "
                 "settings, so neither is checked");
    for (const sbp_recorded *now = t->settings.at; now < SBP_END(t->settings); now++) {
        const char *before = sbp_recorded_find(&saved->settings, now->key);
        if (*before && strcmp(before, now->value) != 0)
            sbp_warn(&t->plan->warnings, "%s was %s in the checkpoint's run, and is now %s",
                     now->key, before, now->value);
    }
}

sbp_status sbp_settings_read(sbp_trainer *trainer, const sbp_config *config,
                             const sbp_training_state *saved, sbp_error *err)
{
    const sbp_graph *graph = trainer->plan->request.graph;
    sbp_dtype precision = SBP_FP32;
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (t->kind == SBP_TENSOR_PARAMETER && t->dtype != SBP_FP32 && precision != SBP_FP16)
            precision = t->dtype;
    SBP_TRY(read_optimizer(trainer, config, err));
    read_saving(trainer, config, saved);
    trainer->validate_every = config->settings.validate_every;
    trainer->time_limit_s = config->settings.time_limit;
    trainer->executor.seed = (uint64_t)config->settings.seed;
    if (precision == SBP_FP16)
        trainer->scale = (sbp_loss_scale){.is_dynamic = true, .exponent = SBP_FIRST_SCALE_EXPONENT};
    record_all(trainer, config, precision);
    if (saved)
        warn_of_changes(trainer, saved);
    return SBP_OK;
}
