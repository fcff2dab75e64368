/* A step, and what happens between steps. */
#include "runtime/trainer.h"

#include <inttypes.h>
#include <math.h>

#include "runtime/checkpoint/checkpoint.h"

double sbp_lr_at(const sbp_lr_schedule *schedule, int64_t step)
{
    double warmup = (double)schedule->warmup_steps;
    if ((double)step <= warmup)
        return schedule->peak * (double)step / warmup;
    double done = ((double)step - 1 - warmup) / ((double)schedule->steps - warmup);
    const double shares[] = {[SBP_LR_CONSTANT] = 1,
                             [SBP_LR_LINEAR] = 1 - done,
                             [SBP_LR_COSINE] = (1 + cos(M_PI * done)) / 2,
                             [SBP_LR_INVERSE_SQRT] = sqrt(fmax(warmup, 1) / (double)step)};
    if (schedule->type == SBP_LR_INVERSE_SQRT)
        return fmax(schedule->least, schedule->peak * shares[schedule->type]);
    return schedule->least + (schedule->peak - schedule->least) * shares[schedule->type];
}

const sbp_plan *sbp_trainer_plan(const sbp_trainer *trainer)
{
    return trainer->plan;
}

int64_t sbp_trainer_steps_done(const sbp_trainer *trainer)
{
    return trainer->steps_done;
}

int64_t sbp_trainer_steps_left(const sbp_trainer *trainer)
{
    return sbp_max(0, trainer->last_step - trainer->steps_done);
}

int sbp_trainer_is_finished(const sbp_trainer *trainer)
{
    return trainer->steps_done >= trainer->lr.steps;
}

const char *sbp_trainer_data(const sbp_trainer *trainer)
{
    return trainer->feed.description;
}

const char *sbp_trainer_weights(const sbp_trainer *trainer)
{
    return trainer->weights;
}

const char *sbp_trainer_news(const sbp_trainer *trainer)
{
    return trainer->news;
}

const char *sbp_trainer_save_folder(const sbp_trainer *trainer)
{
    return trainer->save_folder;
}

sbp_status sbp_trainer_save_if_long(sbp_trainer *trainer, sbp_error *err)
{
    trainer->saves_if_long = true;
    bool starts =
        trainer->is_saving_asked && !trainer->save_folder && sbp_trainer_steps_left(trainer);
    return starts ? sbp_saving_start_anew(trainer, err) : SBP_OK;
}

static sbp_status check_output(const sbp_trainer *trainer, sbp_arena *scratch, const char *path,
                               sbp_error *err)
{
    const char *const folders[] = {trainer->resume_folder, trainer->save_folder};
    for (int i = 0; i < SBP_COUNT(folders); i++)
        if (folders[i] && sbp_folder_owns(scratch, folders[i], path))
            return SBP_BAD_INPUT(
                err, "writing %s would replace a file of a checkpoint in %s; name another file",
                path, folders[i]);
    return SBP_OK;
}

sbp_status sbp_trainer_check_output(const sbp_trainer *trainer, const char *path, sbp_error *err)
{
    SBP_RETURN_WITH_SCRATCH(scratch, err, check_output(trainer, scratch, path, err));
}

sbp_status sbp_trainer_write_trace(FILE *out, const sbp_trainer *trainer, sbp_error *err)
{
    if (!trainer->trace.gathered)
        return SBP_BAD_INPUT(err, "only rank 0 has a trace, and only with traced_steps");
    sbp_trace_write(out, &trainer->trace, trainer->plan);
    return sbp_file_finish(out, err);
}

static sbp_status run_passes(sbp_trainer *trainer, sbp_error *err)
{
    sbp_executor *executor = &trainer->executor;
    executor->loss_scale = ldexpf(1, (int)trainer->scale.exponent);
    return sbp_trainer_run(trainer, sbp_executor_differentiate, err);
}

/* A batch whose gradients overflow is run again, so none is skipped, and the steps are those of any
 * other precision. */
static sbp_status run_scaled(sbp_trainer *trainer, sbp_error *err)
{
    const sbp_executor *e = &trainer->executor;
    sbp_loss_scale *scale = &trainer->scale;
    if (scale->is_dynamic && scale->calm_steps >= SBP_CALM_STEPS_TO_GROW)
        *scale = (sbp_loss_scale){.is_dynamic = true,
                                  .exponent = sbp_min(scale->exponent + 1, SBP_MOST_SCALE_EXPONENT),
                                  .calm_steps = 0};
    SBP_TRY(run_passes(trainer, err));
    while (scale->exponent > 0 && isfinite(e->totals[0]) && !isfinite(e->totals[1])) {
        *scale = (sbp_loss_scale){.is_dynamic = true, .exponent = scale->exponent - 1};
        SBP_TRY(run_passes(trainer, err));
    }
    scale->calm_steps++;
    return SBP_OK;
}

sbp_status sbp_trainer_differentiate(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err)
{
    sbp_executor *executor = &trainer->executor;
    executor->optimizer.step = trainer->steps_done + 1;
    executor->optimizer.lr = sbp_lr_at(&trainer->lr, executor->optimizer.step);
    int64_t tokens_before = trainer->tokens;
    double start = MPI_Wtime();
    SBP_TRY(sbp_input_next(trainer, err));
    double data_seconds = MPI_Wtime() - start;
    SBP_TRY(run_scaled(trainer, err));
    const float *totals = executor->totals;
    *out = (sbp_metrics){.step = executor->optimizer.step,
                         .loss = totals[0],
                         .grad_norm = sqrt((double)totals[1]) / executor->loss_scale,
                         .lr = executor->optimizer.lr,
                         .peak_bytes = trainer->plan->schedule.peak_bytes,
                         .samples = trainer->feed.sizes.samples,
                         .validation_loss = NAN,
                         .loss_scale = trainer->scale.is_dynamic ? executor->loss_scale : 0,
                         .skipped_lines = trainer->counts.skipped_lines,
                         .examples = trainer->examples,
                         .tokens = trainer->tokens,
                         .step_tokens = trainer->tokens - tokens_before,
                         .epochs = trainer->counts.epochs,
                         .data_seconds = data_seconds,
                         .truncated_inputs = trainer->truncated[SBP_INPUTS],
                         .truncated_targets = trainer->truncated[SBP_TARGETS]};
    if (!isfinite(out->loss) || !isfinite(out->grad_norm))
        return SBP_FAIL(
            err, SBP_ERR_DIVERGED, "step %" PRId64 ": the loss is %g and the gradient norm %g; %s",
            out->step, out->loss, out->grad_norm,
            trainer->scale.is_dynamic
                ? "fp16 ends at 65504, so try train.precision: bf16, or a lower train.optimizer.lr"
            : out->step == 1 ? "check the weights"
                             : "lower train.optimizer.lr");
    return SBP_OK;
}

sbp_status sbp_trainer_update(const sbp_metrics *metrics, sbp_trainer *trainer, sbp_error *err)
{
    /* As torch.nn.utils.clip_grad_norm_ does it. */
    trainer->executor.optimizer.gradient_scale =
        trainer->clip_norm > 0 ? fmin(1, trainer->clip_norm / (metrics->grad_norm + 1e-6)) : 1;
    trainer->executor.optimizer.gradient_scale /= trainer->executor.loss_scale;
    trainer->steps_done++;
    return sbp_executor_update(&trainer->executor, err);
}

/* An update can ruin the weights, and that shows only in the next loss. They must not replace good
 * ones, so that loss is taken first. */
static sbp_status save(sbp_trainer *trainer, sbp_error *err)
{
    double loss = 0;
    double start = MPI_Wtime();
    SBP_TRY(sbp_evaluate_for_saving(&loss, trainer, err));
    if (!isfinite(loss))
        return SBP_FAIL(err, SBP_ERR_DIVERGED,
                        "after step %" PRId64
                        " the loss is %g, so nothing was saved; lower train.optimizer.lr",
                        trainer->steps_done, loss);
    SBP_TRY(sbp_checkpoint_save(trainer, err));
    trainer->last_saved = trainer->steps_done;
    trainer->saved_at_s = MPI_Wtime();
    trainer->last_pause_s = trainer->saved_at_s - start;
    return SBP_OK;
}

static bool is_due(const sbp_trainer *trainer, int64_t every)
{
    return trainer->steps_done >= trainer->last_step || (every && trainer->steps_done % every == 0);
}

/* What follows a step. Clocks and signals differ by rank, so the ranks vote. */
enum { STOPS, STARTS_SAVING, SAVES, DECISIONS };

/* Whether there is no time for one more step and a save, with as much again to spare. */
static bool is_out_of_time(const sbp_trainer *t)
{
    if (t->time_limit_s <= 0)
        return false;
    double pause_s = t->last_pause_s;
    if (pause_s <= 0 && t->save_folder) /* until a save is timed, it is taken to be slow */
        pause_s = (double)sbp_checkpoint_bytes(&(int64_t){0}, t) / 100e6;
    return MPI_Wtime() - t->started_s + 2 * (t->longest_step_s + pause_s) > t->time_limit_s;
}

static sbp_status vote(int wish[DECISIONS], sbp_trainer *t)
{
    bool is_time = false;
    wish[STOPS] = (t->stop && *t->stop) || is_out_of_time(t);
    if (t->executor.comm->rank != 0)
        return SBP_OK;
    wish[STARTS_SAVING] = !t->save_folder && t->saves_if_long && sbp_saving_is_long(t);
    if (t->save_folder && !wish[STOPS] && !is_due(t, t->save_every))
        SBP_TRY(sbp_saving_is_time(&is_time, t));
    wish[SAVES] = is_time;
    return SBP_OK;
}

/* A vote that runs out of memory only puts off a save. */
static sbp_status decide(int decision[DECISIONS], sbp_trainer *t, sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, t->arena, err, vote(decision, t));
    decision[SAVES] = decision[SAVES] && status == SBP_OK;
    SBP_TRY(sbp_comm_meet(t->executor.comm, err));
    SBP_TRY(sbp_mpi_reduce(decision, DECISIONS, MPI_INT, MPI_MAX, t->executor.comm->world,
                           "deciding whether to stop", err));
    decision[STOPS] = decision[STOPS] && t->steps_done < t->last_step;
    if (decision[STOPS])
        t->last_step = t->steps_done;
    return SBP_OK;
}

static sbp_status take_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err)
{
    sbp_executor *executor = &trainer->executor;
    int decision[DECISIONS] = {0};
    executor->trace = sbp_trace_has_room(&trainer->trace) ? &trainer->trace : NULL;
    if (executor->trace)
        SBP_TRY(sbp_trace_begin_step(executor->trace, err));
    double start = MPI_Wtime();
    SBP_TRY(sbp_trainer_differentiate(out, trainer, err));
    SBP_TRY(sbp_trainer_update(out, trainer, err));
    out->seconds = MPI_Wtime() - start;
    out->mfu = trainer->seconds_at_peak / out->seconds;
    if (executor->trace)
        SBP_TRY(sbp_trace_end_step(executor->trace, out->step, start, err));
    executor->trace = NULL;
    trainer->longest_step_s = fmax(trainer->longest_step_s, out->seconds);
    if (trainer->steps_taken++ == 0 || out->seconds < trainer->shortest_step_s)
        trainer->shortest_step_s = out->seconds;
    SBP_TRY(decide(decision, trainer, err));
    if (decision[STARTS_SAVING])
        SBP_TRY(sbp_saving_start_anew(trainer, err));
    if (!sbp_trainer_steps_left(trainer)) /* no later step would wait for this update */
        SBP_TRY(sbp_comm_wait(trainer->executor.comm, err));
    out->saved = trainer->save_folder && (decision[SAVES] || is_due(trainer, trainer->save_every));
    if (out->saved)
        SBP_TRY(save(trainer, err));
    if (trainer->feed.has_held_out && !decision[STOPS] && is_due(trainer, trainer->validate_every))
        SBP_TRY(sbp_evaluate_held_out(&out->validation_loss, trainer, err));
    return SBP_OK;
}

/* A fault in the data may turn up after hours. The weights are still good, so they are saved. */
sbp_status sbp_trainer_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err)
{
    sbp_error fault = {0};
    if (trainer->evaluates)
        return SBP_BAD_INPUT(err, "this trainer only evaluates");
    if (sbp_trainer_steps_left(trainer) == 0)
        return SBP_BAD_INPUT(err, "the run has ended, after step %" PRId64, trainer->steps_done);
    sbp_status status = take_step(out, trainer, &fault);
    trainer->executor.trace = NULL;
    if (status == SBP_OK)
        return SBP_OK;
    if (status != SBP_ERR_INPUT || !trainer->save_folder ||
        trainer->steps_done == trainer->last_saved)
        return SBP_FAIL(err, status, "%s", fault.message);
    sbp_error failure = {0};
    if (save(trainer, &failure) != SBP_OK)
        return SBP_FAIL(err, failure.status, "%s; and %s", fault.message, failure.message);
    return SBP_FAIL(err, status, "%s; step %" PRId64 " is saved in %s", fault.message,
                    trainer->steps_done, trainer->save_folder);
}
