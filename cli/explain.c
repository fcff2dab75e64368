#include "cli/cli.h"

static sbp_status explain(const sbp_plan *plan, const cli_args *args, sbp_error *err)
{
    cli_print_warnings(sbp_plan_warnings(plan));
    return sbp_plan_explain(stdout, plan, args->operand[1],
                            cli_value(args, "--all") ? SBP_EXPLAIN_ALL : SBP_EXPLAIN_BEST,
                            cli_format(args), err);
}

static int run(const cli_args *args)
{
    return cli_run_on_plan(args, false, explain);
}

static const cli_option option_rows[] = {
    CLI_CONFIG_OPTIONS,
    CLI_SWITCH("--all", "plan again for every candidate, and list all"),
    CLI_SWITCH("--json", "print JSON"),
    {0}};

const cli_command cli_explain = {
    .name = "explain",
    .operand = {"CONFIG", "NAME"},
    .summary = "Show why an op or a tensor has its layout, and what each other would cost.",
    .examples =
        "NAME is a name from `sbp plan --json`, or an ending or a glob that matches one.\n\n"
        "  sbp explain configs/mt5_2x4.yaml lm_head\n"
        "  sbp explain configs/mt5_2x4.yaml shared.weight --set parallel.strategy=megatron\n",
    .options = option_rows,
    .run = run};
