#include "cli/cli.h"

static sbp_status list(const cli_args *args, sbp_error *err)
{
    sbp_shape inputs[SBP_MAX_INPUTS];
    sbp_shape to;
    sbp_mesh mesh;
    const char *mesh_text = cli_value(args, "--mesh");
    const char *to_text = cli_value(args, "--to");
    if (!mesh_text || !cli_value(args, "--shape"))
        return CLI_BAD_INPUT(
            err, "give --mesh, and a --shape for each input; see sbp signatures --help");
    int count = 0;
    CLI_TRY(sbp_mesh_parse(&mesh, mesh_text, err));
    if (to_text)
        CLI_TRY(sbp_shape_parse(&to, to_text, err));
    CLI_TRY(cli_read_shapes(inputs, &count, SBP_MAX_INPUTS, args, err));
    return sbp_signatures_write(stdout, args->operand[0], inputs, count, to_text ? &to : NULL,
                                &mesh, cli_format(args), err);
}

static int run(const cli_args *args)
{
    sbp_error err;
    return cli_finish(list(args, &err), &err);
}

static const cli_option option_rows[] = {
    CLI_REPEATED("--shape", "SHAPE", "the next input's shape, such as 64,512,768"),
    CLI_OPTION("--to", "SHAPE", "the output's shape, where the inputs do not settle it"),
    CLI_OPTION("--mesh", "MESH", "such as 4x2"),
    CLI_SWITCH("--json", "print JSON"),
    {0}};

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
    .options = option_rows,
    .run = run};
