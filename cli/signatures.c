#include "cli/cli.h"

static sbp_status list(const cli_args *args, sbp_error *err)
{
    sbp_shape inputs[SBP_MAX_INPUTS];
    sbp_shape to;
    sbp_mesh mesh;
    const char *mesh_text = cli_value(args, "--mesh", 0);
    const char *to_text = cli_value(args, "--to", 0);
    if (!mesh_text || !cli_value(args, "--shape", 0))
        return cli_fail(err, SBP_ERR_INPUT,
                        "give --mesh, and a --shape for each input; see sbp signatures --help");
    sbp_status status = sbp_mesh_parse(&mesh, mesh_text, err);
    if (status == SBP_OK && to_text)
        status = sbp_shape_parse(&to, to_text, err);
    int count = 0;
    if (status == SBP_OK)
        status = cli_read_shapes(inputs, &count, SBP_MAX_INPUTS, args, err);
    if (status != SBP_OK)
        return status;
    return sbp_signatures_write(stdout, args->operand[0], inputs, count, to_text ? &to : NULL,
                                &mesh, cli_format(args), err);
}

static int run(const cli_args *args)
{
    sbp_error err;
    return cli_finish(list(args, &err), &err);
}

const cli_command cli_signatures = {
    .name = "signatures",
    .operand = {"OP"},
    .summary = "List the valid layouts of an op, and why others are rejected.",
    .examples = "OP is a name from docs/ops.md, or a rule of your own. Settings may follow it.\n\n"
                "  sbp signatures matmul --shape 512,768 --shape 768,3072 --mesh 8\n"
                "  sbp signatures 'transpose perm=0,2,1' --shape 8,512,768 --mesh 4\n"
                "  sbp signatures 'ebk,ekn->ebn sum=k linear=0,1' --shape 8,64,32 --shape 8,32,16 "
                "--mesh 4x2\n"
                "  sbp signatures reshape --shape 64,512,2304 --to 64,512,12,192 --mesh 4x2\n",
    .options =
        (const cli_option[]){{.flag = "--shape",
                              .value = "SHAPE",
                              .help = "the next input's shape, such as 64,512,768",
                              .repeats = true},
                             {.flag = "--to",
                              .value = "SHAPE",
                              .help = "the output's shape, where the inputs do not settle it"},
                             {.flag = "--mesh", .value = "MESH", .help = "such as 4x2"},
                             {.flag = "--json", .help = "print JSON"},
                             {0}},
    .run = run};
