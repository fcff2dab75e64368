#include "sbp/fit.h"
#include "cli/cli.h"

static sbp_status write_software(FILE *out, const void *fit, sbp_error *err)
{
    return sbp_fit_write_software(out, fit, err);
}

static sbp_status show(const sbp_fit *fit, const cli_args *args, sbp_error *err)
{
    const char *path = cli_value(args, "-o");
    cli_print_warnings(sbp_fit_warnings(fit));
    if (path)
        CLI_TRY(cli_save(path, write_software, fit, err));
    return path && cli_standard_stream(path) == stdout
               ? SBP_OK
               : sbp_fit_write(stdout, fit, cli_format(args), err);
}

static int run(const cli_args *args)
{
    sbp_config *config = NULL;
    sbp_fit *fit = NULL;
    sbp_error err;
    sbp_status status = cli_check_writable(cli_value(args, "-o"), &err);
    if (status == SBP_OK)
        status = cli_load_config(&config, args, &err);
    if (status == SBP_OK)
        status = sbp_fit_create(&fit, config, &err);
    if (status == SBP_OK)
        status = show(fit, args, &err);
    sbp_fit_free(fit);
    sbp_config_free(config);
    return cli_finish(status, &err);
}

static const cli_option option_rows[] = {
    CLI_CONFIG_OPTIONS,
    CLI_OPTION("-o", "SOFTWARE.yaml", "save the constants, for the key software.from"),
    CLI_SWITCH("--json", "print JSON"),
    {0}};

const cli_command cli_fit = {
    .name = "fit",
    .operand = {"CONFIG"},
    .summary = "Fit a framework's costs to a few runs of your own.",
    .examples = "CONFIG is as for sbp plan, with a list `runs`: for each, the keys in which it "
                "differs, and\n"
                "what was `measured`.\n\n"
                "  sbp fit configs/measured_runs.yaml -o software.yaml\n"
                "  sbp plan configs/llama_8b_64xh100.yaml --set software.from=software.yaml\n",
    .options = option_rows,
    .run = run};
