#include "runtime/setup.h"

#include <string.h>

static void read_optimizer(sbp_trainer *t, const sbp_config *config)
{
    const double *betas =
        config->given.betas ? config->given.betas->number : SBP_KEY(betas)->fallback;
    bool is_adam =
        strcmp(sbp_key_choice(SBP_KEY(optimizer), config->settings.optimizer), "adam") == 0;
    t->lr = (sbp_lr_schedule){.type = (sbp_lr_type)config->settings.schedule,
                              .peak = config->settings.lr,
                              .warmup_steps = config->settings.warmup_steps,
                              .steps = config->settings.steps};
    t->clip_norm = config->settings.clip_norm;
    t->executor.optimizer = (sbp_adamw){
        .beta = {betas[0], betas[1]},
        .eps = config->settings.eps,
        .weight_decay = is_adam && !config->given.weight_decay ? 0 : config->settings.weight_decay,
        .decays_gradient = is_adam};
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

/* As they hold, so a default and the same value written out are alike. */
static void record_all(sbp_trainer *t, const sbp_config *config, sbp_dtype precision)
{
    const sbp_adamw *adam = &t->executor.optimizer;
    record_number(t, "train.steps", (double)t->lr.steps);
    record_number(t, "train.seed", (double)t->executor.seed);
    record_number(t, "train.global_batch", (double)t->feed.sizes.samples);
    record_number(t, "train.sequence_length", (double)t->feed.sizes.source_length);
    record_choice(t, "train.precision", (int)precision);
    record_choice(t, "train.optimizer.type", adam->decays_gradient);
    record_number(t, "train.optimizer.lr", t->lr.peak);
    record(t, "train.optimizer.betas",
           sbp_print(t->arena, "[%s, %s]", sbp_number_text(adam->beta[0]).text,
                     sbp_number_text(adam->beta[1]).text));
    record_number(t, "train.optimizer.eps", adam->eps);
    record_number(t, "train.optimizer.weight_decay", adam->weight_decay);
    record_number(t, "train.optimizer.clip_norm", t->clip_norm);
    record_choice(t, "train.schedule.type", (int)t->lr.type);
    record_number(t, "train.schedule.warmup_steps", (double)t->lr.warmup_steps);
    record_number(t, "train.keep", (double)t->keep.count);
    record_number(t, "train.save_every", (double)t->save_every);
    record(t, "train.save_interval",
           sbp_print(t->arena, "%ss", sbp_number_text(t->save_interval_s).text));
    record_number(t, "model.dropout_rate", t->feed.model.dropout_rate);
    record_number(t, "data.validation", config->settings.validation);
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

void sbp_settings_read(sbp_trainer *trainer, const sbp_config *config,
                       const sbp_training_state *saved)
{
    const sbp_graph *graph = trainer->plan->request.graph;
    sbp_dtype precision = graph->tensors.at[sbp_graph_find(graph, "shared.weight")].dtype;
    read_optimizer(trainer, config);
    read_saving(trainer, config, saved);
    trainer->validate_every = config->settings.validate_every;
    trainer->time_limit_s = config->settings.time_limit;
    trainer->executor.seed = (uint64_t)config->settings.seed;
    if (precision == SBP_FP16)
        trainer->scale = (sbp_loss_scale){.is_dynamic = true, .exponent = SBP_FIRST_SCALE_EXPONENT};
    record_all(trainer, config, precision);
    if (saved)
        warn_of_changes(trainer, saved);
}
