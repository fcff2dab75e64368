#include "cli/ranks.h"

#ifdef SBP_WITH_RUNTIME

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "cli/metrics.h"

enum {
    TRACED_STEPS = 3, /* the first is slowed by cold caches and connections */
    MOST_METRICS = 24,
    UNHURRIED_NEWS = 10 /* after so many, they come at most about once a second */
};

typedef struct {
    const cli_args *args;
    cli_ranks world;
    cli_trainee trainee;
    sbp_trainer *trainer;   /* the trainee's */
    bool is_saving;         /* and it has said where */
    sbp_error fault;        /* of an output, which ends the run once it is saved */
    FILE *metrics, *events; /* on rank 0 */
    int64_t goal;           /* the step at which it is to end */
    int steps;              /* that this start has taken */
    int news;               /* how many of them had any */
    double started_at;
    double pace_s;            /* of a step, smoothed */
    double shown_at, told_at; /* when the last progress line was, and the last news */
    cli_metric last[MOST_METRICS];
    int metric_count;
} training_run;

static double unless_zero(double value)
{
    return value > 0 ? value : NAN;
}

static void list_metrics(training_run *r, const sbp_metrics *m)
{
    bool has_perplexity = isfinite(exp(m->validation_loss));
    // clang-format off
#define METRIC(name, number, in_tensorboard, of) \
    {.key = (name), .format = (number), .tag = (in_tensorboard), .value = (double)(of)}
    const cli_metric all[] = {
        METRIC("step", "%.0f", NULL, m->step),
        METRIC("loss", "%.9g", "train/loss", m->loss),
        METRIC("grad_norm", "%.9g", "train/grad_norm", m->grad_norm),
        METRIC("lr", "%.9g", "train/lr", m->lr),
        METRIC("seconds", "%.6f", "time/step_seconds", m->seconds),
        METRIC("peak_bytes", "%.0f", NULL, m->peak_bytes),
        METRIC("examples", "%.0f", "data/examples", m->examples),
        METRIC("tokens", "%.0f", "data/tokens", m->tokens),
        METRIC("epoch", "%.9g", "data/epoch", m->epochs),
        METRIC("tokens_per_second", "%.1f", "time/tokens_per_second", (double)m->step_tokens / m->seconds),
        METRIC("mfu", "%.4g", "time/mfu", m->mfu),
        METRIC("data_seconds", "%.6f", "time/data_seconds", m->data_seconds),
        METRIC("elapsed_seconds", "%.3f", "time/elapsed_seconds", cli_seconds() - r->started_at),
        METRIC("time", "%.3f", NULL, cli_unix_seconds()),
        METRIC("loss_scale", "%.0f", "train/loss_scale", unless_zero(m->loss_scale)),
        METRIC("validation_loss", "%.9g", "validation/loss", has_perplexity ? m->validation_loss : NAN),
        METRIC("perplexity", "%.9g", "validation/perplexity", exp(m->validation_loss)),
        METRIC("skipped_lines", "%.0f", "data/skipped_lines", unless_zero((double)m->skipped_lines)),
        METRIC("truncated_inputs", "%.0f", "data/truncated_inputs", unless_zero((double)m->truncated_inputs)),
        METRIC("truncated_targets", "%.0f", "data/truncated_targets", unless_zero((double)m->truncated_targets))};
#undef METRIC
    // clang-format on
    _Static_assert(sizeof all <= sizeof r->last, "the run has room for its metrics");
    memcpy(r->last, all, sizeof all);
    r->metric_count = (int)(sizeof all / sizeof *all);
}

static const char *finished(const training_run *r)
{
    return sbp_trainer_is_finished(r->trainer) ? "true" : "false";
}

static void print_json(FILE *out, const training_run *r)
{
    cli_metrics_print(out, r->last, r->metric_count);
    if (!sbp_trainer_steps_left(r->trainer))
        fprintf(out, ", \"finished\": %s", finished(r));
    fputs("}\n", out);
}

static void show_news(training_run *r)
{
    const char *folder = sbp_trainer_save_folder(r->trainer);
    cli_show_warnings(&r->trainee);
    if (folder && !r->is_saving && !cli_value(r->args, "--save"))
        fprintf(
            stderr,
            "saving in %s, since there was no --save; to go on later, add --save %s --resume %s\n",
            folder, folder, folder);
    if (folder && !r->is_saving && getenv("OMPI_COMM_WORLD_SIZE") &&
        !getenv("OMPI_MCA_odls_base_sigkill_timeout"))
        fputs("to save and stop, send mpirun SIGUSR1: after Ctrl-C or SIGTERM it gives its ranks "
              "only a second\n",
              stderr);
    r->is_saving = folder != NULL;
}

static sbp_status check_outputs(const training_run *r, sbp_error *err)
{
    static const char *const flags[] = {"--metrics", "--trace", "--tensorboard"};
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++) {
        const char *path = cli_value(r->args, flags[i]);
        if (path && !cli_standard_stream(path))
            CLI_TRY(sbp_trainer_check_output(r->trainer, path, err));
    }
    return SBP_OK;
}

/* A resumed run adds to the metrics of the one before. */
static sbp_status announce(training_run *r, sbp_error *err)
{
    const sbp_plan *plan = sbp_trainer_plan(r->trainer);
    const char *path = cli_value(r->args, "--metrics");
    int64_t done = sbp_trainer_steps_done(r->trainer);
    r->goal = done + sbp_trainer_steps_left(r->trainer);
    CLI_TRY(check_outputs(r, err));
    show_news(r);
    fprintf(stderr, "data: %s\n", sbp_trainer_data(r->trainer));
    if (done)
        fprintf(stderr, "resuming after step %" PRId64 "\n", done);
    if (r->goal > done)
        fprintf(stderr, "training to step %" PRId64 " on %d rank%s (%s), with %.1f MiB each\n",
                r->goal, r->world.ranks, r->world.ranks == 1 ? "" : "s",
                sbp_comm_device(r->trainee.devices), (double)sbp_plan_peak_bytes(plan) / (1 << 20));
    r->metrics = path ? cli_standard_stream(path) : NULL;
    if (path && !r->metrics && !(r->metrics = fopen(path, done ? "a" : "w")))
        return CLI_CANNOT_WRITE(err, SBP_ERR_INPUT, path);
    const char *folder = cli_value(r->args, "--tensorboard");
    return folder && r->goal > done ? cli_tensorboard_open(&r->events, folder, done, err) : SBP_OK;
}

static void show_epochs(training_run *r, int64_t step, bool is_due)
{
    const char *news = sbp_trainer_news(r->trainer);
    if (*news && (is_due || r->news < UNHURRIED_NEWS || MPI_Wtime() - r->told_at >= 1)) {
        for (const char *line = news; *line; line = strchr(line, '\n') + 1)
            fprintf(stderr, "step %" PRId64 ": %.*s\n", step, (int)strcspn(line, "\n"), line);
        r->news += r->news < UNHURRIED_NEWS;
        r->told_at = MPI_Wtime();
    }
}

/* At most one line per second, besides those that have news. */
static void show_progress(training_run *r, const sbp_metrics *m)
{
    bool first = r->pace_s == 0;
    bool validated = !isnan(m->validation_loss);
    r->pace_s = first ? m->seconds : 0.8 * r->pace_s + 0.2 * m->seconds;
    bool is_due = first || validated || m->saved || !sbp_trainer_steps_left(r->trainer) ||
                  MPI_Wtime() - r->shown_at >= 1;
    show_epochs(r, m->step, is_due);
    if (!is_due)
        return;
    long left = lround(r->pace_s * (double)(r->goal - m->step));
    r->shown_at = MPI_Wtime();
    fprintf(stderr,
            "step %" PRId64 "/%" PRId64
            "  loss %.4f  grad_norm %.3f  %.1f samples/s  %ld:%02ld:%02ld left",
            m->step, r->goal, m->loss, m->grad_norm, (double)m->samples / r->pace_s, left / 3600,
            left / 60 % 60, left % 60);
    fprintf(stderr, "  epoch %.2f", m->epochs);
    if (validated)
        fprintf(stderr, "  validation loss %.4f, perplexity %.2f", m->validation_loss,
                exp(m->validation_loss));
    fputs(m->saved ? "  saved\n" : "\n", stderr);
}

static sbp_status write_trace(FILE *out, const void *trainer, sbp_error *err)
{
    return sbp_trainer_write_trace(out, trainer, err);
}

static sbp_status record(training_run *r, const sbp_metrics *m, sbp_error *err)
{
    const char *trace = cli_value(r->args, "--trace");
    bool is_last = ++r->steps == TRACED_STEPS || !sbp_trainer_steps_left(r->trainer);
    list_metrics(r, m);
    show_news(r);
    show_progress(r, m);
    if (trace && is_last && r->steps <= TRACED_STEPS)
        CLI_TRY(cli_save(trace, write_trace, r->trainer, err));
    if (r->events) {
        cli_tensorboard_write(r->events, m->step, r->last, r->metric_count);
        if (fflush(r->events) != 0)
            return CLI_CANNOT_WRITE(err, SBP_ERR_IO, cli_value(r->args, "--tensorboard"));
    }
    if (!r->metrics)
        return SBP_OK;
    print_json(r->metrics, r);
    return fflush(r->metrics) == 0
               ? SBP_OK
               : CLI_CANNOT_WRITE(err, SBP_ERR_IO, cli_value(r->args, "--metrics"));
}

static sbp_status conclude(const training_run *r, const sbp_metrics *last, sbp_error *err)
{
    int64_t done = sbp_trainer_steps_done(r->trainer);
    cli_warn_of_losses(last->skipped_lines, last->truncated_inputs, last->truncated_targets);
    if (r->metrics == stdout)
        return SBP_OK;
    if (cli_value(r->args, "--json") && last->step)
        print_json(stdout, r);
    else if (cli_value(r->args, "--json"))
        printf("{\"step\": %" PRId64 ", \"finished\": %s}\n", done, finished(r));
    else if (!last->step)
        printf("nothing to do: the checkpoint is at step %" PRId64 "\n", done);
    else
        printf("%s step %" PRId64 "; last loss %.6f; %s%s\n",
               done < r->goal ? "stopped early, after" : "trained to", done, last->loss,
               last->saved ? "saved in " : "not saved: that takes --save DIR",
               last->saved ? sbp_trainer_save_folder(r->trainer) : "");
    return cli_flush(err);
}

static sbp_status read_arguments(sbp_trainer_options *options, training_run *r, sbp_error *err)
{
    const char *events = cli_value(r->args, "--tensorboard");
    const char *trace = cli_value(r->args, "--trace");
    options->save_folder = cli_value(r->args, "--save");
    options->resume_folder = cli_value(r->args, "--resume");
    options->traced_steps = trace ? TRACED_STEPS : 0;
    if (trace && strcmp(trace, "-") == 0)
        return CLI_BAD_INPUT(err, "--trace needs a file, since the run prints its result");
    if (r->world.rank == 0)
        CLI_TRY(cli_check_writable(trace, err));
    if (events && (!*events || cli_standard_stream(events)))
        return CLI_BAD_INPUT(err, "--tensorboard needs a folder");
    if (options->save_folder && cli_value(r->args, "--no-save"))
        return CLI_BAD_INPUT(err, "give --save or --no-save, and not both");
    return cli_read_count(&options->stop_after, r->args, "--stop-after", err);
}

/* An output that fails, as a full disk or a closed pipe does, ends the run as a signal would. */
static sbp_status take_steps(sbp_metrics *last, training_run *r, sbp_error *err)
{
    while (sbp_trainer_steps_left(r->trainer) > 0) {
        CLI_TRY(sbp_trainer_step(last, r->trainer, err));
        if (r->world.rank == 0 && !r->fault.status && record(r, last, &r->fault) != SBP_OK)
            cli_stop_wish = 1;
    }
    if (r->fault.status && last->saved)
        cli_fail(err, r->fault.status, "%.600s; step %" PRId64 " is saved in %.300s",
                 r->fault.message, last->step, sbp_trainer_save_folder(r->trainer));
    else if (r->fault.status)
        *err = r->fault;
    return sbp_comm_agree(r->world.comm, r->fault.status, err);
}

static sbp_status train(training_run *r, sbp_error *err)
{
    sbp_metrics metrics = {0};
    sbp_trainer_options options = SBP_TRAINER_OPTIONS_INIT;
    options.stop = &cli_stop_wish;
    sbp_status status = read_arguments(&options, r, err);
    status = cli_trainee_create(&r->trainee, &r->world, r->args, &options, status, err);
    r->trainer = r->trainee.trainer;
    cli_signals_catch_all();
    CLI_TRY(status);
    if (!cli_value(r->args, "--no-save"))
        CLI_TRY(sbp_trainer_save_if_long(r->trainer, err));
    CLI_TRY(sbp_comm_agree(r->world.comm, r->world.rank == 0 ? announce(r, err) : SBP_OK, err));
    CLI_TRY(take_steps(&metrics, r, err));
    return r->world.rank == 0 ? conclude(r, &metrics, err) : SBP_OK;
}

static sbp_status run_job(const cli_ranks *ranks, const cli_args *args, sbp_error *err)
{
    training_run r = {.args = args, .world = *ranks, .started_at = cli_seconds()};
    sbp_status status = train(&r, err);
    if (r.metrics && r.metrics != stdout && r.metrics != stderr)
        fclose(r.metrics);
    if (r.events)
        fclose(r.events);
    cli_trainee_free(&r.trainee, status);
    return status;
}

#endif

static int run(const cli_args *args)
{
#ifdef SBP_WITH_RUNTIME
    cli_signals_start();
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ); /* so that mpirun passes lines on whole */
#endif
    return cli_signals_exit_status(cli_run_on_ranks(args, CLI_JOB(run_job)));
}

static const cli_option option_rows[] = {
    CLI_CONFIG_OPTIONS,
    CLI_OPTION("--plan", "PLAN.json", "run this plan instead of searching for one"),
    CLI_OPTION("--save", "DIR", "write checkpoints, which transformers loads too"),
    CLI_SWITCH("--no-save", "write none; else a run of over 2 minutes gets a folder of its own"),
    CLI_OPTION("--resume", "DIR", "continue from its newest checkpoint"),
    CLI_OPTION("--stop-after", "STEP", "end there, as a signal does at any step"),
    CLI_OPTION("--metrics", "FILE", "write a line of JSON a step"),
    CLI_OPTION("--tensorboard", "DIR", "write those metrics for TensorBoard"),
    CLI_OPTION("--trace", "FILE", "write the first 3 steps as a Chrome trace, for Perfetto"),
    CLI_TIMEOUT_OPTION,
    CLI_SWITCH("--json", "print the last step's metrics as JSON"),
    {0}};

const cli_command cli_train = {
    .name = "train",
    .operand = {"CONFIG"},
    .summary = "Train a model on its plan, alone or under mpirun.",
    .examples =
        "  mpirun -n 4 sbp train configs/t5_tiny.yaml --set data.text=corpus.txt --save run\n"
        "  mpirun -n 8 sbp train configs/mt5_2x4.yaml --set device=cuda --set cluster=null "
        "--set data.text=corpus.txt\n"
        "  mpirun -n 3 sbp train configs/t5_tiny.yaml --set data.text=corpus.txt --save run "
        "--resume run\n",
    .options = option_rows,
    .run = run};
