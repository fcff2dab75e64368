/* The export of a plan that was made for a framework: a torchrun script with that row's flags. */
#include <inttypes.h>
#include <string.h>

#include "report/export/export.h"

static double figure(const sbp_value *map, const char *key)
{
    double number = 0;
    bool is_read =
        sbp_quantity_parse(&number, sbp_value_get(map, key)->text, SBP_IN_NUMBER, NULL) == SBP_OK;
    return is_read ? number : 0;
}

static sbp_status read_counts(sbp_launch *l, const sbp_export *e, sbp_error *err)
{
    const char *own = e->framework->name;
    const char *const keys[][2] = {
        {own, "zero"},
        {own, "tensor"},
        {own, "context"},
        {"cluster", "nodes"},
        {"cluster", "devices_per_node"},
    };
    int64_t *const counts[] = {&l->zero, &l->tensor, &l->context, &l->nodes, &l->devices_per_node};
    if (!sbp_value_get(e->plan->root, own)->kind)
        return SBP_BAD_INPUT(
            err,
            "this plan may use what %s cannot run; plan it "
            "again with --set parallel.target=%s, which takes the models of docs/export.md",
            e->framework->title, own);
    for (int i = 0; i < SBP_COUNT(counts); i++)
        if (!sbp_integer_parse(counts[i], sbp_saved_plan_text(e->plan, keys[i][0], keys[i][1])) ||
            *counts[i] < (i > 0) || *counts[i] > SBP_MAX_DEVICES)
            return SBP_BAD_INPUT(err, "%s.%s is missing or damaged; plan again", keys[i][0],
                                 keys[i][1]);
    return SBP_OK;
}

static sbp_status read_job(sbp_launch *l, const sbp_export *e, sbp_error *err)
{
    const sbp_saved_plan *plan = e->plan;
    const sbp_value *memory = sbp_value_get(plan->root, "memory");
    *l = (sbp_launch){
        .arena = e->arena,
        .family = sbp_family_find(sbp_saved_plan_text(plan, "model", "type")),
        .pipeline = plan->pipeline,
        .layers = plan->layers,
        .recompute = plan->recompute,
        .is_sequence_parallel =
            !strcmp(sbp_saved_plan_text(plan, e->framework->name, "sequence_parallel"), "true"),
        .context_traffic = sbp_saved_plan_text(plan, "scheme", "context"),
        .parameters = figure(plan->root, "parameter_count"),
        .state_bytes =
            figure(memory, "weights") + figure(memory, "gradients") + figure(memory, "optimizer"),
        .limit_bytes = figure(plan->root, "limit_bytes")};
    SBP_TRY(read_counts(l, e, err));
    SBP_TRY(sbp_model_facts_read(&l->model, e->arena, sbp_value_get(plan->root, "model"), err));
    int64_t devices = sbp_mesh_devices(&plan->parallel.mesh);
    l->data = devices / l->tensor / l->context;
    if (l->data * l->tensor * l->context != devices || l->zero > 3 ||
        l->nodes * l->devices_per_node != devices * plan->parallel.stages ||
        l->model.global_batch % (l->data * plan->parallel.accumulation) != 0)
        return SBP_BAD_INPUT(err, "its mesh, cluster and batch do not agree; plan again");
    l->micro_batch = l->model.global_batch / plan->parallel.accumulation / l->data;
    return SBP_OK;
}

static sbp_status study(sbp_export *e, sbp_error *err)
{
    sbp_launch *l = SBP_NEW(e->arena, sbp_launch, 1);
    const char *all = "";
    e->state = l;
    SBP_TRY(read_job(l, e, err));
    SBP_TRY(e->framework->launch(l, err));
    for (int i = 0; i < l->differences.count; i++) {
        SBP_NOTE(e, warnings, "%s trains another model: %s", e->framework->title,
                 l->differences.at[i]);
        all = sbp_join(e->arena, all, "; ", l->differences.at[i]);
    }
    if (*all && !e->takes_nearest)
        return SBP_BAD_INPUT(
            err, "%s would train another model: %s. To accept that, export to %s-nearest",
            e->framework->title, all, e->framework->name);
    return SBP_OK;
}

/* A script in a folder imports modules from the top one. */
static bool needs_path(const sbp_launch *l)
{
    return strchr(l->script, '/');
}

static void write_code(const sbp_export *e)
{
    const sbp_launch *l = e->state;
    fprintf(e->out,
            "#\n# Run it in %s's folder, with your flags for data, tokenizer and optimizer.\n",
            e->framework->title);
    if (l->nodes > 1)
        fputs("# Run it on each node, with MASTER_ADDR and NODE_RANK set.\n", e->out);
    if (needs_path(l))
        fputs("export PYTHONPATH=\".${PYTHONPATH:+:$PYTHONPATH}\"\n", e->out);
    if (l->variable.name)
        fprintf(e->out, l->variable.value ? "export %s=%s\n" : "unset %s\n", l->variable.name,
                l->variable.value);
    fprintf(e->out, "torchrun --nnodes %" PRId64 " --nproc-per-node %" PRId64, l->nodes,
            l->devices_per_node);
    if (l->nodes > 1)
        fputs(" --node-rank \"${NODE_RANK:?}\" \\\n"
              "    --master-addr \"${MASTER_ADDR:?}\" --master-port \"${MASTER_PORT:-29500}\"",
              e->out);
    fprintf(e->out, " %s \\\n", l->script);
    for (const sbp_launch_flag *f = l->flags.at; f < SBP_END(l->flags); f++)
        fprintf(e->out,
                !f->value                 ? "    %s \\\n"
                : strpbrk(f->value, "|[") ? "    %s '%s' \\\n"
                                          : "    %s %s \\\n",
                f->name, f->value);
    fputs("    \"$@\"\n", e->out);
}

static void write_members(const sbp_export *e, sbp_json *json)
{
    const sbp_launch *l = e->state;
    sbp_json_string(json, "script", l->script);
    sbp_json_integer(json, "nodes", l->nodes);
    sbp_json_integer(json, "devices_per_node", l->devices_per_node);
    sbp_json_open(json, "environment", '{');
    if (l->variable.value)
        sbp_json_string(json, l->variable.name, l->variable.value);
    if (needs_path(l))
        sbp_json_string(json, "PYTHONPATH", ".");
    sbp_json_close(json, '}');
    sbp_json_open(json, "flags", '[');
    for (const sbp_launch_flag *f = l->flags.at; f < SBP_END(l->flags); f++) {
        sbp_json_string(json, NULL, f->name);
        if (f->value)
            sbp_json_string(json, NULL, f->value);
    }
    sbp_json_close(json, ']');
}

const sbp_exporter sbp_export_launch = {
    .study = study, .write_code = write_code, .write_members = write_members};
