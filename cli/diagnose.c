#include "cli/cli.h"

enum { MOST_SHAPES = 64 };

static sbp_status diagnose(sbp_findings **out, const cli_args *args, sbp_error *err)
{
    sbp_shape inputs[MOST_SHAPES];
    sbp_shape to;
    sbp_mesh mesh;
    sbp_dtype dtype;
    const char *mesh_text = cli_value(args, "--mesh", 0);
    const char *to_text = cli_value(args, "--to", 0);
    const char *dtype_text = cli_value(args, "--dtype", 0);
    sbp_diagnose_options options = SBP_DIAGNOSE_OPTIONS_INIT;
    options.op = cli_value(args, "--op", 0);
    options.inputs = inputs;
    options.mesh = mesh_text ? &mesh : NULL;
    options.to = to_text ? &to : NULL;
    options.dtype = dtype_text ? &dtype : NULL;
    sbp_status status = cli_read_shapes(inputs, &options.input_count, MOST_SHAPES, args, err);
    if (status == SBP_OK && mesh_text)
        status = sbp_mesh_parse(&mesh, mesh_text, err);
    if (status == SBP_OK && to_text)
        status = sbp_shape_parse(&to, to_text, err);
    if (status == SBP_OK && dtype_text)
        status = sbp_dtype_parse(&dtype, dtype_text, err);
    return status == SBP_OK ? sbp_diagnose_log(out, args->operand[0], &options, err) : status;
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

const cli_command cli_diagnose = {
    .name = "diagnose",
    .operand = {"LOG"},
    .summary = "Explain \"can't find available sbp signature\" and its kin in a OneFlow log.",
    .examples =
        "LOG is a file of any size, or - for standard input. The flags supply what it leaves "
        "out.\n\n"
        "  sbp diagnose train.log\n"
        "  sbp diagnose train.log --op reshape-29 --to 64,512,12,192\n"
        "  zcat train.log.gz | sbp diagnose - --mesh 4x2 --shape 512,1000 --shape 512,768\n",
    .options =
        (const cli_option[]){
            {.flag = "--op",
             .value = "NAME",
             .help = "only ops whose names hold or match this; else the ops' type"},
            {.flag = "--mesh", .value = "MESH", .help = "such as 4x2"},
            {.flag = "--shape",
             .value = "SHAPE",
             .help = "the next input's shape, in the message's order",
             .repeats = true},
            {.flag = "--to", .value = "SHAPE", .help = "the output's shape, for a reshape"},
            {.flag = "--dtype", .value = "TYPE", .help = "for counting bytes; fp32 by default"},
            {.flag = "--json", .help = "print JSON"},
            {0}},
    .run = run};
