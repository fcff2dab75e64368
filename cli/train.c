#include "cli/ranks.h"

#ifdef SBP_WITH_RUNTIME

#include <errno.h>
#include <inttypes.h>

#include <string.h>

typedef struct {
    const cli_args *args;
    sbp_comm *comm;
    int rank, ranks;
    sbp_config *config;
    sbp_trainer *trainer;
    FILE *metrics; /* on rank 0 */
} job;

static void print_json(FILE *out, const sbp_metrics *m)
{
    fprintf(out,
            "{\"step\": %" PRId64 ", \"loss\": %.9g, \"grad_norm\": %.9g, \"lr\": %.9g, "
            "\"seconds\": %.6f, \"peak_bytes\": %" PRId64 "}",
            m->step, m->loss, m->grad_norm, m->lr, m->seconds, m->peak_bytes);
}

static sbp_status metrics_failed(const job *j, sbp_status status, sbp_error *err)
{
    return cli_fail(err, status, "cannot write %s: %s", cli_value(j->args, "--metrics", 0),
                    strerror(errno));
}

static sbp_status announce(job *j, sbp_error *err)
{
    const sbp_plan *plan = sbp_trainer_plan(j->trainer);
    const char *path = cli_value(j->args, "--metrics", 0);
    cli_print_warnings(plan);
    fprintf(stderr, "training to step %" PRId64 " on %d rank%s, with %.1f MiB each\n",
            sbp_trainer_steps_left(j->trainer), j->ranks, j->ranks == 1 ? "" : "s",
            (double)sbp_plan_peak_bytes(plan) / (1 << 20));
    if (path && !(j->metrics = strcmp(path, "-") == 0 ? stdout : fopen(path, "w")))
        return metrics_failed(j, SBP_ERR_INPUT, err);
    return SBP_OK;
}

static sbp_status record(const job *j, const sbp_metrics *m, sbp_error *err)
{
    fprintf(stderr, "step %" PRId64 "  loss %.6f  grad_norm %.6f  %.1f ms\n", m->step, m->loss,
            m->grad_norm, m->seconds * 1e3);
    if (!j->metrics)
        return SBP_OK;
    print_json(j->metrics, m);
    fputc('\n', j->metrics);
    return fflush(j->metrics) == 0 ? SBP_OK : metrics_failed(j, SBP_ERR_IO, err);
}

static sbp_status conclude(const job *j, const sbp_metrics *last, sbp_error *err)
{
    if (j->metrics == stdout)
        return SBP_OK;
    if (cli_value(j->args, "--json", 0))
        print_json(stdout, last);
    else
        printf("trained to step %" PRId64 "; last loss %.6f", last->step, last->loss);
    putchar('\n');
    return fflush(stdout) == 0 ? SBP_OK
                               : cli_fail(err, SBP_ERR_IO, "cannot write: %s", strerror(errno));
}

static sbp_status load_config(job *j, sbp_error *err)
{
    if (j->ranks > 1 && strcmp(j->args->operand, "-") == 0)
        return cli_fail(err, SBP_ERR_INPUT,
                        "mpirun gives standard input to one rank only; put the config in a file");
    return cli_load_config(&j->config, j->args, err);
}

static sbp_status train(job *j, sbp_error *err)
{
    sbp_metrics metrics = {0};
    sbp_status status = sbp_comm_agree(j->comm, load_config(j, err), err);
    if (status == SBP_OK)
        status = sbp_trainer_create(&j->trainer, j->comm, j->config,
                                    cli_value(j->args, "--plan", 0), err);
    if (status == SBP_OK)
        status = sbp_comm_agree(j->comm, j->rank == 0 ? announce(j, err) : SBP_OK, err);
    while (status == SBP_OK && sbp_trainer_steps_left(j->trainer) > 0) {
        status = sbp_trainer_step(&metrics, j->trainer, err);
        if (status == SBP_OK)
            status = sbp_comm_agree(j->comm, j->rank == 0 ? record(j, &metrics, err) : SBP_OK, err);
    }
    if (status == SBP_OK && j->rank == 0)
        status = conclude(j, &metrics, err);
    return status;
}

static sbp_status run_job(const cli_ranks *ranks, const cli_args *args, sbp_error *err)
{
    job j = {args, ranks->comm, ranks->rank, .ranks = ranks->ranks};
    sbp_status status = train(&j, err);
    if (j.metrics && j.metrics != stdout)
        fclose(j.metrics);
    sbp_trainer_free(j.trainer);
    sbp_config_free(j.config);
    return status;
}

#endif

static int run(const cli_args *args)
{
    return cli_run_on_ranks(args, CLI_JOB(run_job));
}

const cli_command cli_train = {
    "train",
    "CONFIG",
    "Train a T5 on its plan, alone or under mpirun.",
    "  sbp train configs/t5_tiny.yaml\n"
    "  mpirun -n 4 sbp train configs/t5_tiny.yaml --set parallel.mesh=2x2 --metrics run.jsonl\n",
    (const cli_option[]){
        CLI_CONFIG_OPTIONS,
        {"--plan", "PLAN.json", "run this plan instead of searching for one", false},
        {"--metrics", "FILE", "write a line of JSON a step", false},
        {"--json", NULL, "print the last step's metrics as JSON", false},
        {0}},
    run};
