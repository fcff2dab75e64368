#include "cli/cli.h"

static sbp_status write_json(FILE *out, const void *plan, sbp_error *err)
{
    return sbp_plan_write(out, plan, SBP_FORMAT_JSON, err);
}

static sbp_status write_problem(FILE *out, const void *plan, sbp_error *err)
{
    return sbp_plan_write_problem(out, plan, err);
}

static sbp_status write_html(FILE *out, const void *plan, sbp_error *err)
{
    return sbp_plan_write_html(out, plan, err);
}

static const struct {
    const char *flag;
    cli_writer *writer;
} outputs[] = {{"-o", write_json}, {"--html", write_html}, {"--dump-problem", write_problem}};

enum { OUTPUTS = sizeof outputs / sizeof *outputs };

static sbp_status check_outputs(const cli_args *args, sbp_error *err)
{
    for (int i = 0; i < OUTPUTS; i++) {
        const char *path = cli_value(args, outputs[i].flag);
        for (int k = 0; k < i && path; k++) {
            const char *other = cli_value(args, outputs[k].flag);
            if (other && strcmp(path, other) == 0)
                return CLI_BAD_INPUT(err, "%s and %s both name %s; give each its own file",
                                     outputs[k].flag, outputs[i].flag, path);
        }
        CLI_TRY(cli_check_writable(path, err));
    }
    return SBP_OK;
}

static sbp_status show(const sbp_plan *plan, const cli_args *args, sbp_error *err)
{
    bool has_printed = false;
    cli_print_warnings(sbp_plan_warnings(plan));
    for (int i = 0; i < OUTPUTS; i++) {
        const char *path = cli_value(args, outputs[i].flag);
        if (path)
            CLI_TRY(cli_save(path, outputs[i].writer, plan, err));
        has_printed |= path && cli_standard_stream(path) == stdout;
    }
    return has_printed ? SBP_OK : sbp_plan_write(stdout, plan, cli_format(args), err);
}

static int run(const cli_args *args)
{
    sbp_error err;
    sbp_status status = check_outputs(args, &err);
    return status == SBP_OK ? cli_run_on_plan(args, true, show) : cli_finish(status, &err);
}

static const cli_option option_rows[] = {
    CLI_CONFIG_OPTIONS,
    CLI_OPTION("-o", "PLAN.json", "save the plan, for sbp train, diff and export"),
    CLI_OPTION("--html", "FILE", "save a page that shows the plan, and works offline"),
    CLI_OPTION("--dump-problem", "FILE", "save what the solver solved, as IOPDDL JSON"),
    CLI_SWITCH("--json", "print the plan file instead of the summary"),
    {0}};

const cli_command cli_plan = {
    .name = "plan",
    .operand = {"CONFIG"},
    .summary = "Find the fastest way to shard a model, with a proof of how good it is.",
    .examples =
        "CONFIG is a YAML file, a LiBai config.yaml, a Hugging Face config.json or folder, a\n"
        "model file (.onnx, .pbtxt, .xml), or - for standard input.\n\n"
        "  sbp plan configs/mt5_2x4.yaml -o plan.json --html plan.html\n"
        "  sbp plan configs/mt5_2x4.yaml --set parallel.strategy=megatron "
        "--pin 'lm_head.weight=(B, B)'\n"
        "  sbp plan config.json --set cluster.device=h100 --set cluster.nodes=8 \\\n"
        "      --set train.global_batch=512   # searches the mesh, pipeline and micro-batches\n"
        "  sbp plan configs/qwen3_30b_a3b_16xh100.yaml --set 'parallel={tp: 1, ep: 8}'\n"
        "  sbp plan model.onnx --set 'model.inputs={input_ids: [8, 128]}' "
        "--set cluster.device=h100\n",
    .options = option_rows,
    .run = run};
