#include <stdlib.h>

#include "cli/cli.h"
#include "sbp/saved.h"

typedef struct {
    const cli_args *args;
    sbp_saved_plan *plan;
    FILE *warnings;
} job;

static sbp_status write_export(FILE *out, const void *content, sbp_error *err)
{
    const job *j = content;
    return sbp_saved_plan_export(out, j->warnings, j->plan, cli_value(j->args, "--to", 0),
                                 cli_format(j->args), err);
}

static sbp_status check_flags(const cli_args *args, sbp_error *err)
{
    if (!cli_value(args, "--to", 0))
        return cli_fail(err, SBP_ERR_INPUT,
                        "give --to torch, jax, oneflow, megatron or megatron-nearest");
    return cli_check_spared(args->operand[0], "-o", cli_value(args, "-o", 0), err);
}

static int run(const cli_args *args)
{
    const char *path = cli_value(args, "-o", 0);
    char *warnings = NULL;
    size_t size = 0;
    sbp_error err;
    if (check_flags(args, &err) != SBP_OK)
        return cli_finish(err.status, &err);
    job j = {.args = args, .warnings = open_memstream(&warnings, &size)};
    if (!j.warnings)
        return cli_finish(cli_fail(&err, SBP_ERR_NOMEM, "out of memory"), &err);
    sbp_status status = sbp_saved_plan_create(&j.plan, args->operand[0], NULL, &err);
    if (status == SBP_OK)
        status = cli_save(path ? path : "-", write_export, &j, &err);
    if (!cli_close_memory(j.warnings, &warnings) && status == SBP_OK)
        status = cli_fail(&err, SBP_ERR_NOMEM, "out of memory");
    if (status == SBP_OK)
        cli_print_warnings(warnings);
    free(warnings);
    sbp_saved_plan_free(j.plan);
    return cli_finish(status, &err);
}

const cli_command cli_export = {
    .name = "export",
    .operand = {"PLAN"},
    .summary = "Write a plan for PyTorch's DTensor, JAX, OneFlow or Megatron-LM.",
    .examples =
        "PLAN is a file from `sbp plan -o`, or - for standard input. The export is a Python "
        "module, "
        "or\n"
        "for Megatron-LM a launch script. Warnings say where the framework would depart from the "
        "plan.\n"
        "megatron refuses a model that Megatron-LM would build otherwise, such as T5 or BERT;\n"
        "megatron-nearest launches Megatron-LM's own variant of it.\n\n"
        "  sbp export plan.json --to torch -o sharding.py\n"
        "  sbp plan configs/llama_8b_64xh100.yaml --set parallel.target=megatron --json |\n"
        "      sbp export - --to megatron\n",
    .options =
        (const cli_option[]){
            {.flag = "--to",
             .value = "FRAMEWORK",
             .help = "torch, jax, oneflow, megatron or megatron-nearest"},
            {.flag = "-o", .value = "FILE", .help = "save it instead of printing it"},
            {.flag = "--json", .help = "write JSON instead of code"},
            {0}},
    .run = run};
