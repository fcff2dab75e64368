#include <stdlib.h>

#include "cli/cli.h"
#include "sbp/saved.h"

#define FRAMEWORKS "torchtitan, transformers, deepspeed, megatron, torch, jax or oneflow"

typedef struct {
    const cli_args *args;
    sbp_saved_plan *plan;
    FILE *warnings;
} export_job;

static sbp_status write_export(FILE *out, const void *content, sbp_error *err)
{
    const export_job *j = content;
    return sbp_saved_plan_export(out, j->warnings, j->plan, cli_value(j->args, "--to"),
                                 cli_format(j->args), err);
}

static sbp_status save_export(const cli_args *args, sbp_error *err)
{
    const char *path = cli_value(args, "-o");
    char *warnings = NULL;
    size_t size = 0;
    if (!cli_value(args, "--to"))
        return CLI_BAD_INPUT(err, "give --to " FRAMEWORKS);
    CLI_TRY(cli_check_spared(args->operand[0], "-o", path, err));
    export_job j = {.args = args, .warnings = open_memstream(&warnings, &size)};
    if (!j.warnings)
        return CLI_OUT_OF_MEMORY(err);
    sbp_status status = sbp_saved_plan_create(&j.plan, args->operand[0], NULL, err);
    if (status == SBP_OK)
        status = cli_save(path ? path : "-", write_export, &j, err);
    if (!cli_close_memory(j.warnings, &warnings) && status == SBP_OK)
        status = CLI_OUT_OF_MEMORY(err);
    if (status == SBP_OK)
        cli_print_warnings(warnings);
    free(warnings);
    sbp_saved_plan_free(j.plan);
    return status;
}

static int run(const cli_args *args)
{
    sbp_error err;
    return cli_finish(save_export(args, &err), &err);
}

static const cli_option option_rows[] = {CLI_OPTION("--to", "FRAMEWORK", FRAMEWORKS),
                                         CLI_OPTION("-o", "FILE", "save it instead of printing it"),
                                         CLI_SWITCH("--json", "write JSON instead of code"),
                                         {0}};

const cli_command cli_export = {
    .name = "export",
    .operand = {"PLAN"},
    .summary = "Write a plan as a job for a training framework, or as layouts for your own code.",
    .examples =
        "PLAN is a file from `sbp plan -o`, or - for standard input.\n\n"
        "torchtitan, transformers, deepspeed and megatron give a script to launch, from a plan "
        "with\n"
        "that parallel.target. They refuse a model that the framework would build otherwise;\n"
        "megatron-nearest launches Megatron-LM's own variant of it. torch, jax and oneflow give a\n"
        "Python module of layouts, with warnings where the framework would depart from the "
        "plan.\n\n"
        "  sbp export plan.json --to torch -o sharding.py\n"
        "  sbp plan configs/llama_8b_64xh100.yaml --set parallel.target=torchtitan --json |\n"
        "      sbp export - --to torchtitan -o job.py\n",
    .options = option_rows,
    .run = run};
