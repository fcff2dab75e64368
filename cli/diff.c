#include "cli/cli.h"
#include "sbp/saved.h"

static int run(const cli_args *args)
{
    sbp_saved_plan *plan[2] = {NULL, NULL};
    sbp_error err;
    sbp_status status = SBP_OK;
    if (strcmp(args->operand[0], "-") == 0 && strcmp(args->operand[1], "-") == 0)
        status = CLI_BAD_INPUT(&err, "only one plan can come from standard input");
    for (int i = 0; i < 2 && status == SBP_OK; i++)
        status = sbp_saved_plan_create(&plan[i], args->operand[i], NULL, &err);
    if (status == SBP_OK)
        status = sbp_saved_plan_diff(stdout, plan[0], plan[1], cli_format(args), &err);
    sbp_saved_plan_free(plan[0]);
    sbp_saved_plan_free(plan[1]);
    return cli_finish(status, &err);
}

static const cli_option option_rows[] = {
    CLI_SWITCH("--json", "print JSON, with an entry for each name"), {0}};

const cli_command cli_diff = {
    .name = "diff",
    .operand = {"BEFORE", "AFTER"},
    .summary = "Show which layouts changed between two plans, and what each change costs.",
    .examples = "Both are files from `sbp plan -o`, and one may be - for standard input.\n\n"
                "  sbp diff before.json after.json\n"
                "  sbp plan configs/mt5_2x4.yaml --pin 'lm_head.weight=(B, S(0))' --json | "
                "sbp diff plan.json -\n",
    .options = option_rows,
    .run = run};
