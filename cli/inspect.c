#include "cli/cli.h"

static int run(const cli_args *args)
{
    sbp_config *config = NULL;
    sbp_error err;
    unsigned parts = (cli_value(args, "--names") ? SBP_INSPECT_NAMES : 0) |
                     (cli_value(args, "--fusion") ? SBP_INSPECT_FUSION : 0);
    sbp_status status = cli_load_config(&config, args, &err);
    if (status == SBP_OK)
        status = sbp_inspect_write(stdout, config, parts, cli_format(args), &err);
    sbp_config_free(config);
    return cli_finish(status, &err);
}

static const cli_option option_rows[] = {
    CLI_CONFIG_OPTIONS,
    CLI_SWITCH("--names", "list every tensor, and the nodes that are left out"),
    CLI_SWITCH("--fusion", "list the ops that run as one kernel"),
    CLI_SWITCH("--json", "print JSON"),
    {0}};

const cli_command cli_inspect = {
    .name = "inspect",
    .operand = {"CONFIG"},
    .summary = "Summarise a model: its inputs, outputs and ops, and what sbp does not know of it.",
    .examples = "CONFIG is as for sbp plan, and needs no cluster.\n\n"
                "  sbp inspect configs/mt5_2x4.yaml --names\n"
                "  sbp inspect configs/experts.yaml --fusion\n"
                "  sbp inspect model.onnx --set 'model.inputs={input_ids: [8, 128]}'\n",
    .options = option_rows,
    .run = run};
