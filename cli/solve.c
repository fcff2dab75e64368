#include <math.h>
#include <signal.h>
#include <stdlib.h>

#include "cli/cli.h"
#include "sbp/solve.h"

enum { MOST_THREADS = 1024 };

static volatile sig_atomic_t is_interrupted;

static void note_interrupt(int number)
{
    (void)number;
    is_interrupted = true;
}

/* A line at most every second; with no news, every ten. */
static bool watch(void *context, const sbp_answer *so_far)
{
    sbp_answer *shown = context;
    bool has_news =
        so_far->cost.low != shown->cost.low || so_far->lower_bound.low != shown->lower_bound.low;
    if (so_far->seconds - shown->seconds >= (has_news ? 1 : 10)) {
        *shown = *so_far;
        fputs("sbp: ", stderr);
        sbp_answer_write(stderr, so_far, SBP_FORMAT_TEXT, NULL);
    }
    return !is_interrupted;
}

static sbp_status read_options(sbp_solve_options *options, const cli_args *args, sbp_error *err)
{
    const char *seconds = cli_value(args, "--seconds");
    const char *threads = cli_value(args, "--threads");
    char *end = NULL;
    if (seconds && (!((options->seconds = strtod(seconds, &end)) > 0) || *end))
        return CLI_BAD_INPUT(err, "--seconds %s: give a number above 0, or inf", seconds);
    long count = threads ? strtol(threads, &end, 10) : 0;
    if (threads && (count < 1 || count > MOST_THREADS || *end))
        return CLI_BAD_INPUT(err, "--threads %s: give a whole number from 1 to %d", threads,
                             MOST_THREADS);
    options->threads = (int)count;
    if (cli_value(args, "--contest") && cli_value(args, "--json"))
        return CLI_BAD_INPUT(err, "--contest and --json are two formats; give one");
    return SBP_OK;
}

/* The contest asks for an empty list where there is no answer. */
static sbp_status print_choices(const sbp_answer *answer, sbp_status solved, sbp_error *err)
{
    putchar('[');
    for (int u = 0; answer && u < answer->nodes; u++)
        printf(u ? ", %d" : "%d", answer->choices[u]);
    puts("]");
    return fflush(stdout) == 0 && !ferror(stdout)
               ? solved
               : cli_fail(err, SBP_ERR_IO, "cannot write to standard output");
}

static sbp_status solve(const sbp_problem *problem, const sbp_solve_options *options,
                        const cli_args *args, sbp_error *err)
{
    const struct sigaction once = {.sa_handler = note_interrupt,
                                   .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    sigaction(SIGINT, &once, NULL);
    sigaction(SIGTERM, &once, NULL);
    sbp_answer *answer = NULL;
    sbp_status status = sbp_problem_solve(&answer, problem, options, err);
    if (is_interrupted)
        fprintf(stderr, "sbp: interrupted%s\n", answer ? "; this is the best so far" : "");
    if (cli_value(args, "--contest"))
        status = print_choices(answer, status, err);
    else if (answer)
        status = sbp_answer_write(stdout, answer, cli_format(args), err);
    else if (cli_value(args, "--json") &&
             (status == SBP_ERR_INFEASIBLE || status == SBP_ERR_UNSOLVED))
        printf("{\"cost\": null, \"choices\": null, \"is_infeasible\": %s}\n",
               status == SBP_ERR_INFEASIBLE ? "true" : "null");
    sbp_answer_free(answer);
    return status;
}

static int run(const cli_args *args)
{
    sbp_answer shown = {0};
    sbp_solve_options options = SBP_SOLVE_OPTIONS_INIT;
    options.watch = watch;
    options.context = &shown;
    sbp_problem *problem = NULL;
    sbp_error err;
    double start_s = cli_seconds();
    sbp_status status = read_options(&options, args, &err);
    if (status == SBP_OK)
        status = sbp_problem_read(&problem, args->operand[0], &err);
    options.seconds = fmax(options.seconds - (cli_seconds() - start_s), options.seconds / 2);
    if (status == SBP_OK)
        status = solve(problem, &options, args, &err);
    sbp_problem_free(problem);
    return cli_finish(status, &err);
}

static const cli_option option_rows[] = {
    CLI_OPTION("--seconds", "N", "the time to take, reading included; 60 by default"),
    CLI_OPTION("--threads", "N", "by default, one for each core"),
    CLI_SWITCH("--json", "print JSON, with the choices"),
    CLI_SWITCH("--contest", "print only the choices, on one line"),
    {0}};

const cli_command cli_solve = {
    .name = "solve",
    .operand = {"PROBLEM"},
    .summary = "Solve a sharding problem that is given as tables, with a bound on the best cost.",
    .examples =
        "PROBLEM is in the format of the IOPDDL contest, plain or gzip, or - for "
        "standard input. The\n"
        "search ends when the answer is proved optimal, when the time is up, or at Ctrl-C.\n\n"
        "  sbp solve problem.json.gz --seconds 10 --contest\n"
        "  sbp plan configs/mt5_2x4.yaml --dump-problem problem.json && "
        "sbp solve problem.json --json\n",
    .options = option_rows,
    .run = run};
