#include <stdlib.h>

#include "cli/cli.h"
#include "sbp/saved.h"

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
        return CLI_BAD_INPUT(err, "give --to torch, jax, oneflow, megatron or megatron-nearest");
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

static const cli_option option_rows[] = {
    CLI_OPTION("--to", "FRAMEWORK", "torch, jax, oneflow, megatron or megatron-nearest"),
    CLI_OPTION("-o", "FILE", "save it instead of printing it"),
    CLI_SWITCH("--json", "write JSON instead of code"),
    {0}};

const cli_command cli_export = {
    .name = "export",
    .operand = {"PLAN"},
    .summary = "Write a plan for PyTorch's DTensor, JAX, OneFlow or Megatron-LM.",
    .examples =
        "PLAN is a file from `sbp plan -o`, or - for standard input. The export is a "
        "Python module, or\n"
        "for Megatron-LM a launch script. Warnings say where the framework would depart "
        "from the plan.\n"
        "megatron refuses a model that Megatron-LM would build otherwise, such as T5 or BERT;\n"
        "megatron-nearest launches Megatron-LM's own variant of it.\n\n"
        "  sbp export plan.json --to torch -o sharding.py\n"
        "  sbp plan configs/llama_8b_64xh100.yaml --set parallel.target=megatron --json |\n"
        "      sbp export - --to megatron\n",
    .options = option_rows,
    .run = run};
