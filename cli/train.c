#include "cli/ranks.h"
#include "cli/signals.h"

#ifdef SBP_WITH_RUNTIME

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TRACED_STEPS = 3 }; /* the first is slowed by cold caches and connections */

typedef struct {
    const cli_args *args;
    sbp_comm *comm;
    const sbp_comm_options *options;
    sbp_comm *devices; /* the same ranks, on the device that the config asks for */
    int rank, ranks;
    size_t warned;  /* the length of the warnings that it has printed */
    bool is_saving; /* and it has said where */
    int64_t skipped_lines;
    sbp_error fault; /* of an output, which ends the run once it is saved */
    sbp_config *config;
    sbp_trainer *trainer;
    FILE *metrics;   /* on rank 0 */
    int64_t goal;    /* the step at which it is to end */
    int steps;       /* that this start has taken */
    double pace_s;   /* of a step, smoothed */
    double shown_at; /* when the last progress line was */
} job;

static void print_json(FILE *out, const sbp_metrics *m)
{
    fprintf(out,
            "{\"step\": %" PRId64 ", \"loss\": %.9g, \"grad_norm\": %.9g, \"lr\": %.9g, "
            "\"seconds\": %.6f, \"peak_bytes\": %" PRId64,
            m->step, m->loss, m->grad_norm, m->lr, m->seconds, m->peak_bytes);
    if (m->loss_scale > 0)
        fprintf(out, ", \"loss_scale\": %.0f", m->loss_scale);
    if (isfinite(exp(m->validation_loss)))
        fprintf(out, ", \"validation_loss\": %.9g, \"perplexity\": %.9g", m->validation_loss,
                exp(m->validation_loss));
    if (m->skipped_lines)
        fprintf(out, ", \"skipped_lines\": %" PRId64, m->skipped_lines);
    fputs("}\n", out);
}

static sbp_status metrics_failed(const job *j, sbp_status status, sbp_error *err)
{
    return cli_fail(err, status, "cannot write %s: %s", cli_value(j->args, "--metrics", 0),
                    strerror(errno));
}

static void show_news(job *j)
{
    const char *warnings = sbp_plan_warnings(sbp_trainer_plan(j->trainer));
    const char *folder = sbp_trainer_save_folder(j->trainer);
    cli_print_warnings(warnings + j->warned);
    j->warned = strlen(warnings);
    if (folder && !j->is_saving && !cli_value(j->args, "--save", 0))
        fprintf(
            stderr,
            "saving in %s, since there was no --save; to go on later, add --save %s --resume %s\n",
            folder, folder, folder);
    if (folder && !j->is_saving && getenv("OMPI_COMM_WORLD_SIZE") &&
        !getenv("OMPI_MCA_odls_base_sigkill_timeout"))
        fputs("to save and stop, send mpirun SIGUSR1: after Ctrl-C or SIGTERM it gives its ranks "
              "only a second\n",
              stderr);
    j->is_saving = folder != NULL;
}

static sbp_status check_outputs(const job *j, sbp_error *err)
{
    static const char *const flags[] = {"--metrics", "--trace"};
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++) {
        const char *path = cli_value(j->args, flags[i], 0);
        if (path && !cli_standard_stream(path) &&
            sbp_trainer_check_output(j->trainer, path, err) != SBP_OK)
            return err->status;
    }
    return SBP_OK;
}

/* A resumed run adds to the metrics of the one before. */
static sbp_status announce(job *j, sbp_error *err)
{
    const sbp_plan *plan = sbp_trainer_plan(j->trainer);
    const char *path = cli_value(j->args, "--metrics", 0);
    int64_t done = sbp_trainer_steps_done(j->trainer);
    j->goal = done + sbp_trainer_steps_left(j->trainer);
    if (check_outputs(j, err) != SBP_OK)
        return err->status;
    show_news(j);
    fprintf(stderr, "data: %s\n", sbp_trainer_data(j->trainer));
    if (done)
        fprintf(stderr, "resuming after step %" PRId64 "\n", done);
    if (j->goal > done)
        fprintf(stderr, "training to step %" PRId64 " on %d rank%s (%s), with %.1f MiB each\n",
                j->goal, j->ranks, j->ranks == 1 ? "" : "s", sbp_comm_device(j->devices),
                (double)sbp_plan_peak_bytes(plan) / (1 << 20));
    j->metrics = path ? cli_standard_stream(path) : NULL;
    if (path && !j->metrics && !(j->metrics = fopen(path, done ? "a" : "w")))
        return metrics_failed(j, SBP_ERR_INPUT, err);
    return SBP_OK;
}

/* At most a line a second, besides those that have news. */
static void show_progress(job *j, const sbp_metrics *m)
{
    bool first = j->pace_s == 0;
    bool validated = !isnan(m->validation_loss);
    j->pace_s = first ? m->seconds : 0.8 * j->pace_s + 0.2 * m->seconds;
    if (!first && !validated && !m->saved && sbp_trainer_steps_left(j->trainer) &&
        MPI_Wtime() - j->shown_at < 1)
        return;
    long left = lround(j->pace_s * (double)(j->goal - m->step));
    j->shown_at = MPI_Wtime();
    fprintf(stderr,
            "step %" PRId64 "/%" PRId64
            "  loss %.4f  grad_norm %.3f  %.1f samples/s  %ld:%02ld:%02ld left",
            m->step, j->goal, m->loss, m->grad_norm, (double)m->samples / j->pace_s, left / 3600,
            left / 60 % 60, left % 60);
    if (validated)
        fprintf(stderr, "  validation loss %.4f, perplexity %.2f", m->validation_loss,
                exp(m->validation_loss));
    fputs(m->saved ? "  saved\n" : "\n", stderr);
}

static sbp_status write_trace(FILE *out, const void *trainer, sbp_error *err)
{
    return sbp_trainer_write_trace(out, trainer, err);
}

static sbp_status record(job *j, const sbp_metrics *m, sbp_error *err)
{
    const char *trace = cli_value(j->args, "--trace", 0);
    bool is_last = ++j->steps == TRACED_STEPS || !sbp_trainer_steps_left(j->trainer);
    j->skipped_lines = m->skipped_lines;
    show_news(j);
    show_progress(j, m);
    if (trace && is_last && j->steps <= TRACED_STEPS &&
        cli_save(trace, write_trace, j->trainer, err) != SBP_OK)
        return err->status;
    if (!j->metrics)
        return SBP_OK;
    print_json(j->metrics, m);
    return fflush(j->metrics) == 0 ? SBP_OK : metrics_failed(j, SBP_ERR_IO, err);
}

static sbp_status conclude(const job *j, const sbp_metrics *last, sbp_error *err)
{
    int64_t done = sbp_trainer_steps_done(j->trainer);
    if (j->skipped_lines)
        fprintf(stderr, "sbp: warning: skipped %" PRId64 " line%s of the corpus in all\n",
                j->skipped_lines, j->skipped_lines == 1 ? "" : "s");
    if (j->metrics == stdout)
        return SBP_OK;
    if (cli_value(j->args, "--json", 0) && last->step)
        print_json(stdout, last);
    else if (cli_value(j->args, "--json", 0))
        printf("{\"step\": %" PRId64 "}\n", done);
    else if (!last->step)
        printf("nothing to do: the checkpoint is at step %" PRId64 "\n", done);
    else
        printf("%s step %" PRId64 "; last loss %.6f; %s%s\n",
               done < j->goal ? "stopped early, after" : "trained to", done, last->loss,
               last->saved ? "saved in " : "not saved: that takes --save DIR",
               last->saved ? sbp_trainer_save_folder(j->trainer) : "");
    return fflush(stdout) == 0 ? SBP_OK
                               : cli_fail(err, SBP_ERR_IO, "cannot write: %s", strerror(errno));
}

static sbp_status read_arguments(sbp_trainer_options *options, job *j, sbp_error *err)
{
    const char *stop = cli_value(j->args, "--stop-after", 0);
    const char *trace = cli_value(j->args, "--trace", 0);
    char *end = NULL;
    options->plan_path = cli_value(j->args, "--plan", 0);
    options->save_folder = cli_value(j->args, "--save", 0);
    options->resume_folder = cli_value(j->args, "--resume", 0);
    options->traced_steps = trace ? TRACED_STEPS : 0;
    if (trace && strcmp(trace, "-") == 0)
        return cli_fail(err, SBP_ERR_INPUT,
                        "--trace needs a file, since the run prints its result");
    if (j->rank == 0 && cli_check_writable(trace, err) != SBP_OK)
        return err->status;
    if (stop && ((options->stop_after = strtoll(stop, &end, 10)) < 1 || *end))
        return cli_fail(err, SBP_ERR_INPUT, "--stop-after %s: give the number of a step, from 1",
                        stop);
    if (options->save_folder && cli_value(j->args, "--no-save", 0))
        return cli_fail(err, SBP_ERR_INPUT, "give --save or --no-save, and not both");
    if (j->ranks > 1 && strcmp(j->args->operand[0], "-") == 0)
        return cli_fail(err, SBP_ERR_INPUT,
                        "mpirun gives standard input to one rank only; put the config in a file");
    return cli_load_config(&j->config, j->args, err);
}

static sbp_status open_devices(job *j, sbp_error *err)
{
    sbp_comm_options options = *j->options;
    sbp_error cause;
    options.transport = sbp_config_transport(j->config);
    int first = (int)options.transport;
    MPI_Bcast(&first, 1, MPI_INT, 0, MPI_COMM_WORLD);
    sbp_status status = first == (int)options.transport
                            ? SBP_OK
                            : cli_fail(err, SBP_ERR_INPUT,
                                       "its device differs from rank 0's; start all ranks with the "
                                       "same config and flags");
    if (sbp_comm_agree(j->comm, status, err) != SBP_OK)
        return err->status;
    status = sbp_comm_create(&j->devices, MPI_COMM_WORLD, &options, &cause);
    if (status != SBP_OK)
        cli_fail(err, status, "%.900s%s", cause.message,
                 status == SBP_ERR_COMM ? "" : "; --set device=cpu trains without GPUs");
    return status;
}

/* An output that fails, as a full disk or a closed pipe does, ends the run as a signal would. */
static sbp_status take_steps(sbp_metrics *last, job *j, sbp_error *err)
{
    while (sbp_trainer_steps_left(j->trainer) > 0) {
        if (sbp_trainer_step(last, j->trainer, err) != SBP_OK)
            return err->status;
        if (j->rank == 0 && !j->fault.status && record(j, last, &j->fault) != SBP_OK)
            cli_stop_wish = 1;
    }
    if (j->fault.status && last->saved)
        cli_fail(err, j->fault.status, "%.600s; step %" PRId64 " is saved in %.300s",
                 j->fault.message, last->step, sbp_trainer_save_folder(j->trainer));
    else if (j->fault.status)
        *err = j->fault;
    return sbp_comm_agree(j->comm, j->fault.status, err);
}

static sbp_status train(job *j, sbp_error *err)
{
    sbp_metrics metrics = {0};
    sbp_trainer_options options = SBP_TRAINER_OPTIONS_INIT;
    options.stop = &cli_stop_wish;
    sbp_status status = sbp_comm_agree(j->comm, read_arguments(&options, j, err), err);
    if (status == SBP_OK)
        status = open_devices(j, err);
    if (status == SBP_OK)
        status = sbp_trainer_create(&j->trainer, j->devices, j->config, &options, err);
    cli_signals_catch_all();
    if (status == SBP_OK && !cli_value(j->args, "--no-save", 0))
        status = sbp_trainer_save_if_long(j->trainer, err);
    if (status == SBP_OK)
        status = sbp_comm_agree(j->comm, j->rank == 0 ? announce(j, err) : SBP_OK, err);
    if (status == SBP_OK)
        status = take_steps(&metrics, j, err);
    if (status == SBP_OK && j->rank == 0)
        status = conclude(j, &metrics, err);
    return status;
}

static sbp_status run_job(const cli_ranks *ranks, const cli_args *args, sbp_error *err)
{
    job j = {.args = args,
             .comm = ranks->comm,
             .options = ranks->options,
             .rank = ranks->rank,
             .ranks = ranks->ranks};
    sbp_status status = train(&j, err);
    if (j.metrics && j.metrics != stdout && j.metrics != stderr)
        fclose(j.metrics);
    if (status == SBP_ERR_COMM) /* freeing would wait for the other ranks; the job is aborted */
        return status;
    sbp_trainer_free(j.trainer);
    sbp_comm_free(j.devices);
    sbp_config_free(j.config);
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

const cli_command cli_train = {
    .name = "train",
    .operand = {"CONFIG"},
    .summary = "Train a T5 on its plan, alone or under mpirun.",
    .examples =
        "  mpirun -n 4 sbp train configs/t5_tiny.yaml --set data.text=corpus.txt --save run\n"
        "  mpirun -n 8 sbp train configs/mt5_2x4.yaml --set device=cuda --set cluster=null --set "
        "data.text=corpus.txt\n"
        "  mpirun -n 3 sbp train configs/t5_tiny.yaml --set data.text=corpus.txt --save run "
        "--resume "
        "run\n",
    .options =
        (const cli_option[]){
            CLI_CONFIG_OPTIONS,
            {.flag = "--plan",
             .value = "PLAN.json",
             .help = "run this plan instead of searching for one"},
            {.flag = "--save",
             .value = "DIR",
             .help = "write checkpoints, which transformers loads too"},
            {
                .flag = "--no-save",
                .help = "write none; else a run of over 2 minutes gets a folder of its own",
            },
            {.flag = "--resume", .value = "DIR", .help = "continue from its newest checkpoint"},
            {.flag = "--stop-after",
             .value = "STEP",
             .help = "end there, as a signal does at any step"},
            {.flag = "--metrics", .value = "FILE", .help = "write a line of JSON a step"},
            {.flag = "--trace",
             .value = "FILE",
             .help = "write the first 3 steps as a Chrome trace, for Perfetto"},
            CLI_TIMEOUT_OPTION,
            {.flag = "--json", .help = "print the last step's metrics as JSON"},
            {0}},
    .run = run};
