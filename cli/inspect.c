#include "cli/cli.h"

static int run(const cli_args *args)
{
    sbp_config *config = NULL;
    sbp_error err;
    unsigned parts = (cli_value(args, "--names", 0) ? SBP_INSPECT_NAMES : 0) |
                     (cli_value(args, "--fusion", 0) ? SBP_INSPECT_FUSION : 0);
    sbp_status status = cli_load_config(&config, args, &err);
    if (status == SBP_OK)
        status = sbp_inspect_write(stdout, config, parts, cli_format(args), &err);
    sbp_config_free(config);
    return cli_finish(status, &err);
}

const cli_command cli_inspect = {
    .name = "inspect",
    .operand = {"CONFIG"},
    .summary = "Summarise a model: its inputs, outputs and ops, and what sbp does not know of it.",
    .examples = "CONFIG is as for sbp plan, and needs no cluster.\n\n"
                "  sbp inspect configs/mt5_2x4.yaml --names\n"
                "  sbp inspect configs/experts.yaml --fusion\n"
                "  sbp inspect model.onnx --set 'model.inputs={input_ids: [8, 128]}'\n",
    .options =
        (const cli_option[]){
            CLI_CONFIG_OPTIONS,
            {.flag = "--names", .help = "list every tensor, and the nodes that are left out"},
            {.flag = "--fusion", .help = "list the ops that run as one kernel"},
            {.flag = "--json", .help = "print JSON"},
            {0}},
    .run = run};
