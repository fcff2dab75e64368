#include <string.h>

#include "cli/cli.h"

static sbp_status write_json(FILE *out, const void *plan, sbp_error *err)
{
    return sbp_plan_write(out, plan, SBP_FORMAT_JSON, err);
}

static sbp_status write_problem(FILE *out, const void *plan, sbp_error *err)
{
    return sbp_plan_write_problem(out, plan, err);
}

static bool is_stdout(const char *path)
{
    return path && strcmp(path, "-") == 0;
}

static sbp_status show(const sbp_plan *plan, const cli_args *args, sbp_error *err)
{
    const char *file = cli_value(args, "-o", 0);
    const char *problem = cli_value(args, "--dump-problem", 0);
    sbp_status status = SBP_OK;
    if (file && problem && strcmp(file, problem) == 0)
        return cli_fail(err, SBP_ERR_INPUT,
                        "-o and --dump-problem both name %s; give each its own file", file);
    cli_print_warnings(plan);
    if (file)
        status = cli_save(file, write_json, plan, err);
    if (problem && status == SBP_OK)
        status = cli_save(problem, write_problem, plan, err);
    if (status != SBP_OK || is_stdout(file) || is_stdout(problem))
        return status;
    return sbp_plan_write(stdout, plan, cli_format(args), err);
}

static int run(const cli_args *args)
{
    return cli_run_on_plan(args, show);
}

const cli_command cli_plan = {
    "plan",
    {"CONFIG"},
    "Find the fastest way to shard a model, with a proof of how good it is.",
    "CONFIG is a YAML file, a LiBai config.yaml, a Hugging Face config.json or folder, or -\n"
    "for standard input.\n\n"
    "  sbp plan configs/mt5_2x4.yaml -o plan.json\n"
    "  sbp plan configs/mt5_2x4.yaml --set parallel.strategy=megatron --pin 'lm_head.weight=(B, "
    "B)'\n"
    "  sbp plan config.json --set cluster.device=h100 --set cluster.nodes=8 \\\n"
    "      --set train.global_batch=512   # searches the mesh, pipeline and micro-batches\n",
    (const cli_option[]){
        CLI_CONFIG_OPTIONS,
        {"-o", "PLAN.json", "save the plan, for sbp train --plan", false},
        {"--dump-problem", "FILE", "save what the solver solved, as IOPDDL JSON", false},
        {"--json", NULL, "print the plan file instead of the summary", false},
        {0}},
    run};
