/* The export of a plan that was made for a framework: the job, with that row's settings. */
#include <math.h>

#include "report/export/export.h"

static double figure(const sbp_value *map, const char *key)
{
    double number = 0;
    bool is_read =
        sbp_quantity_parse(&number, sbp_value_get(map, key)->text, SBP_IN_NUMBER, NULL) == SBP_OK;
    return is_read ? number : 0;
}

static sbp_words words_of(sbp_arena *arena, const sbp_value *list)
{
    sbp_words words = {0};
    for (int i = 0; i < list->members.count; i++)
        *SBP_PUSH(arena, words) = list->members.at[i].value->text;
    return words;
}

/* The first release's plans have no experts and no HSDP. */
static sbp_status read_counts(sbp_launch *l, const sbp_export *e, sbp_error *err)
{
    const char *own = e->framework->name;
    const struct {
        const char *section, *key;
        int64_t *count, least;
        bool may_lack;
    } rows[] = {{own, "zero", &l->zero, 0, false},
                {own, "tensor", &l->tensor, 1, false},
                {own, "context", &l->context, 1, false},
                {own, "shard", &l->shard, 1, true},
                {own, "experts", &l->experts, 1, true},
                {own, "expert_tensor", &l->expert_tensor, 1, true},
                {"cluster", "nodes", &l->nodes, 1, false},
                {"cluster", "devices_per_node", &l->devices_per_node, 1, false}};
    if (!sbp_value_get(e->plan->root, own)->kind)
        return SBP_BAD_INPUT(
            err,
            "this plan may use what %s cannot run; plan it "
            "again with --set parallel.target=%s, which takes the models of docs/frameworks.md",
            e->framework->title, own);
    for (int r = 0; r < SBP_COUNT(rows); r++) {
        const char *text = sbp_saved_plan_text(e->plan, rows[r].section, rows[r].key);
        if ((*text || !rows[r].may_lack) &&
            (!sbp_integer_parse(rows[r].count, text) || *rows[r].count < rows[r].least ||
             *rows[r].count > SBP_MAX_DEVICES))
            return SBP_BAD_INPUT(err, "%s.%s is missing or damaged; plan again", rows[r].section,
                                 rows[r].key);
    }
    return SBP_OK;
}

/* Without its own, a plan was priced as one for sbp. */
static void read_software(sbp_launch *l, const sbp_value *map)
{
    const sbp_words overlaps = words_of(l->arena, sbp_value_get(map, "overlap"));
    l->software = sbp_framework_at(0)->software;
    if (!map->kind)
        return;
    l->software.overlap = 0;
    for (int i = 0, kind = 0; i < overlaps.count; i++)
        if (sbp_word_find(&kind, sbp_overlap_names, overlaps.at[i], NULL) == SBP_OK)
            l->software.overlap |= 1U << kind;
    l->software.compiles = sbp_value_is(map, "compile", "true");
    l->software.has_half_gradients = sbp_value_is(map, "half_gradients", "true");
    l->software.loss_chunks = (int)fmax(1, fmin(figure(map, "loss_chunks"), 1 << 20));
}

static void read_training(sbp_launch *l, const sbp_value *model)
{
    l->is_fp8 = sbp_value_is(model, "fp8", "true");
    l->scales_blocks = sbp_value_is(model, "fp8_blocks", "true");
    l->frozen = words_of(l->arena, sbp_value_get(model, "frozen"));
    l->lora = (sbp_lora){.rank = (int64_t)fmax(0, fmin(figure(model, "lora_rank"), 1 << 20)),
                         .alpha = figure(model, "lora_alpha"),
                         .dropout = figure(model, "lora_dropout"),
                         .targets = words_of(l->arena, sbp_value_get(model, "lora_targets")),
                         .adapts_all = sbp_value_is(model, "lora_all_linear", "true")};
}

static sbp_status read_job(sbp_launch *l, const sbp_export *e, sbp_error *err)
{
    const sbp_saved_plan *plan = e->plan;
    const sbp_value *memory = sbp_value_get(plan->root, "memory");
    const sbp_value *own = sbp_value_get(plan->root, e->framework->name);
    *l = (sbp_launch){.arena = e->arena,
                      .family = sbp_family_find(sbp_saved_plan_text(plan, "model", "family")),
                      .pipeline = plan->pipeline,
                      .layers = plan->layers,
                      .recompute = plan->recompute,
                      .experts = 1,
                      .expert_tensor = 1,
                      .accumulation = plan->parallel.accumulation,
                      .is_sequence_parallel = sbp_value_is(own, "sequence_parallel", "true"),
                      .is_tensor_inside = sbp_value_is(own, "tensor_on_links", "true"),
                      .context_traffic = sbp_saved_plan_text(plan, "scheme", "context"),
                      .parameters = figure(plan->root, "parameter_count"),
                      .trained = figure(plan->root, "trainable_parameter_count"),
                      .state_bytes = figure(memory, "weights") + figure(memory, "gradients") +
                                     figure(memory, "optimizer"),
                      .limit_bytes = figure(plan->root, "limit_bytes")};
    if (!l->family)
        l->family = sbp_family_find(sbp_saved_plan_text(plan, "model", "type"));
    SBP_TRY(read_counts(l, e, err));
    read_software(l, sbp_value_get(plan->root, "software"));
    read_training(l, sbp_value_get(plan->root, "model"));
    SBP_TRY(sbp_model_facts_read(&l->model, e->arena, sbp_value_get(plan->root, "model"), err));
    if (!l->family ||
        (e->framework->families && !sbp_family_is_among(l->family, e->framework->families)))
        return SBP_BAD_INPUT(err, "model.type is missing or damaged; plan again");
    int64_t devices = sbp_mesh_devices(&plan->parallel.mesh);
    l->data = devices / l->tensor / l->context;
    if (!l->shard)
        l->shard = l->data;
    if (l->data * l->tensor * l->context != devices || l->zero > 3 || l->data % l->shard != 0 ||
        l->nodes * l->devices_per_node != devices * plan->parallel.stages ||
        l->model.global_batch % (l->data * l->accumulation) != 0)
        return SBP_BAD_INPUT(err, "its mesh, cluster and batch do not agree; plan again");
    l->micro_batch = l->model.global_batch / l->accumulation / l->data;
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

static void write_code(const sbp_export *e)
{
    const sbp_launch *l = e->state;
    fprintf(e->out, "# It is for %s %s.\n", e->framework->title, e->framework->version);
    (l->template ? sbp_write_python_job : sbp_write_shell_job)(e, l);
}

static void write_members(const sbp_export *e, sbp_json *json)
{
    const sbp_launch *l = e->state;
    sbp_json_string(json, "version", e->framework->version);
    sbp_json_integer(json, "nodes", l->nodes);
    sbp_json_integer(json, "devices_per_node", l->devices_per_node);
    (l->template ? sbp_write_python_members : sbp_write_shell_members)(json, l);
}

const sbp_exporter sbp_export_launch = {
    .study = study, .write_code = write_code, .write_members = write_members};
