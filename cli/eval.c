#include "cli/ranks.h"

#ifdef SBP_WITH_RUNTIME

#include <inttypes.h>
#include <math.h>

#include "cli/metrics.h"

typedef struct {
    const cli_args *args;
    cli_trainee trainee;
    int64_t most_examples;
    int rank;
} evaluation_run;

static void print_result(const evaluation_run *r, const sbp_evaluation *e)
{
    const cli_metric metrics[] = {
        {.key = "loss", .format = "%.9g", .value = e->loss},
        {.key = "perplexity", .format = "%.9g", .value = exp(e->loss)},
        {.key = "labels", .format = "%.0f", .value = (double)e->labels},
        {.key = "examples", .format = "%.0f", .value = (double)e->examples},
        {.key = "truncated_inputs", .format = "%.0f", .value = (double)e->truncated_inputs},
        {.key = "truncated_targets", .format = "%.0f", .value = (double)e->truncated_targets},
        {.key = "skipped_lines", .format = "%.0f", .value = (double)e->skipped_lines}};
    cli_warn_of_losses(e->skipped_lines, e->truncated_inputs, e->truncated_targets);
    if (cli_value(r->args, "--json")) {
        cli_metrics_print(stdout, metrics, (int)(sizeof metrics / sizeof *metrics));
        puts("}");
    } else {
        printf("loss %.6f, perplexity %.3f, over %" PRId64 " labels of %s%" PRId64 " example%s\n",
               e->loss, exp(e->loss), e->labels, e->is_complete ? "all " : "", e->examples,
               e->examples == 1 ? "" : "s");
    }
}

static sbp_status evaluate(evaluation_run *r, sbp_error *err)
{
    sbp_trainer *trainer = r->trainee.trainer;
    const char *weights = sbp_trainer_weights(trainer);
    sbp_evaluation e = {0};
    double shown_at = cli_seconds();
    if (r->rank == 0) {
        cli_show_warnings(&r->trainee);
        fprintf(stderr, "data: %s\nweights: %s\n", sbp_trainer_data(trainer),
                weights ? weights : "random");
    }
    while (!e.is_complete && e.examples < r->most_examples) {
        CLI_TRY(sbp_trainer_evaluate(&e, trainer, err));
        if (r->rank != 0)
            continue;
        cli_show_warnings(&r->trainee);
        if (cli_seconds() - shown_at >= 1 && !e.is_complete) {
            fprintf(stderr, "%" PRId64 " examples, %.1f%% of the data  loss %.4f\n", e.examples,
                    100 * e.done, e.loss);
            shown_at = cli_seconds();
        }
    }
    if (r->rank == 0)
        print_result(r, &e);
    return r->rank == 0 ? cli_flush(err) : SBP_OK;
}

static sbp_status run_job(const cli_ranks *ranks, const cli_args *args, sbp_error *err)
{
    evaluation_run r = {.args = args, .most_examples = INT64_MAX, .rank = ranks->rank};
    sbp_trainer_options options = SBP_TRAINER_OPTIONS_INIT;
    options.evaluates = 1;
    sbp_status status = cli_read_count(&r.most_examples, args, "--examples", err);
    MPI_Bcast(&r.most_examples, 1, MPI_INT64_T, 0, MPI_COMM_WORLD);
    status = cli_trainee_create(&r.trainee, ranks, args, &options, status, err);
    if (status == SBP_OK)
        status = evaluate(&r, err);
    cli_trainee_free(&r.trainee, status);
    return status;
}

#endif

static int run(const cli_args *args)
{
    return cli_run_on_ranks(args, CLI_JOB(run_job));
}

static const cli_option option_rows[] = {
    CLI_CONFIG_OPTIONS,
    CLI_OPTION("--plan", "PLAN.json", "run this plan instead of searching for one"),
    CLI_OPTION("--examples", "N", "stop after so many, rounded up to whole batches"),
    CLI_TIMEOUT_OPTION,
    CLI_SWITCH("--json", "print the loss and the counts as JSON"),
    {0}};

const cli_command cli_eval = {
    .name = "eval",
    .operand = {"CONFIG"},
    .summary = "Give a model's loss on its held-out data, or on all of it, alone or under mpirun.",
    .examples = "  sbp eval configs/t5_tiny.yaml --set model.from=run\n"
                "  mpirun -n 2 sbp eval flan-t5-small/ --set data.pairs=test.jsonl --json\n",
    .options = option_rows,
    .run = run};
