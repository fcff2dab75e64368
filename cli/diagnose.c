#include "cli/cli.h"

enum { MOST_SHAPES = 64 };

static sbp_status diagnose(sbp_findings **out, const cli_args *args, sbp_error *err)
{
    sbp_shape inputs[MOST_SHAPES];
    sbp_shape to;
    sbp_mesh mesh;
    sbp_dtype dtype;
    const char *mesh_text = cli_value(args, "--mesh");
    const char *to_text = cli_value(args, "--to");
    const char *dtype_text = cli_value(args, "--dtype");
    sbp_diagnose_options options = SBP_DIAGNOSE_OPTIONS_INIT;
    options.op = cli_value(args, "--op");
    options.inputs = inputs;
    options.mesh = mesh_text ? &mesh : NULL;
    options.to = to_text ? &to : NULL;
    options.dtype = dtype_text ? &dtype : NULL;
    CLI_TRY(cli_read_shapes(inputs, &options.input_count, MOST_SHAPES, args, err));
    if (mesh_text)
        CLI_TRY(sbp_mesh_parse(&mesh, mesh_text, err));
    if (to_text)
        CLI_TRY(sbp_shape_parse(&to, to_text, err));
    if (dtype_text)
        CLI_TRY(sbp_dtype_parse(&dtype, dtype_text, err));
    const char *config_path = cli_value(args, "--config");
    if (config_path && strcmp(config_path, "-") == 0 && strcmp(args->operand[0], "-") == 0)
        return CLI_BAD_INPUT(err, "the log and --config cannot both be standard input");
    sbp_config *config = NULL;
    if (config_path)
        CLI_TRY(sbp_config_create(&config, config_path, err));
    options.config = config;
    sbp_status status = sbp_diagnose_log(out, args->operand[0], &options, err);
    sbp_config_free(config);
    return status;
}

static int run(const cli_args *args)
{
    sbp_findings *findings = NULL;
    sbp_error err;
    sbp_status status = diagnose(&findings, args, &err);
    if (status == SBP_OK)
        status = sbp_findings_write(stdout, findings, cli_format(args), &err);
    bool matters = false;
    for (int i = 0; status == SBP_OK && i < sbp_findings_count(findings); i++)
        matters |= sbp_findings_verdict(findings, i) != SBP_VERDICT_FALSE_ALARM;
    sbp_findings_free(findings);
    return matters ? CLI_NO : cli_finish(status, &err);
}

static const cli_option option_rows[] = {
    CLI_OPTION("--config", "CONFIG", "the model, so that advice suits all its sizes"),
    CLI_OPTION("--op", "NAME", "only ops whose names hold or match this; else the ops' type"),
    CLI_OPTION("--mesh", "MESH", "such as 4x2"),
    CLI_REPEATED("--shape", "SHAPE", "the next input's shape, in the message's order"),
    CLI_OPTION("--to", "SHAPE", "the output's shape, for a reshape"),
    CLI_OPTION("--dtype", "TYPE", "for counting bytes; else the log's, or fp32"),
    CLI_SWITCH("--json", "print JSON"),
    {0}};

const cli_command cli_diagnose = {
    .name = "diagnose",
    .operand = {"LOG"},
    .summary =
        "Explain the sharding errors in a log of PyTorch, JAX, OneFlow, Megatron and others.",
    .examples =
        "LOG is a file of any size, or - for standard input. The flags supply what it "
        "leaves out.\n\n"
        "  sbp diagnose train.log\n"
        "  sbp diagnose train.log --config Qwen2.5-7B/config.json\n"
        "  sbp diagnose train.log --op reshape-29 --to 64,512,12,192\n"
        "  zcat train.log.gz | sbp diagnose - --mesh 4x2 --shape 512,1000 --shape 512,768\n",
    .options = option_rows,
    .run = run};
