#include "report/plan_file/saved.h"

#include <math.h>
#include <string.h>

const sbp_saved_tensor *sbp_saved_plan_find(const sbp_saved_plan *plan, const char *name)
{
    return sbp_name_find(&plan->names, name);
}

const char *sbp_saved_plan_text(const sbp_saved_plan *plan, const char *section, const char *key)
{
    return sbp_value_get(sbp_value_get(plan->root, section), key)->text;
}

sbp_text sbp_saved_plan_recompute_text(const sbp_saved_plan *plan)
{
    sbp_text text = {0};
    for (sbp_recompute mode = SBP_RECOMPUTE_FULL; mode != SBP_RECOMPUTE_NONE; mode--) {
        int count = 0;
        for (int layer = 0; layer < plan->layers; layer++)
            count += plan->recompute[layer] == mode;
        if (count)
            sbp_text_add(&text, "%s%d %s", *text.text ? ", " : "", count,
                         sbp_recompute_names[mode]);
    }
    return text;
}

/* A figure that a hand-written file leaves out is 0. */
static sbp_status read_figure(int64_t *out, const sbp_value *map, const char *key, double scale,
                              sbp_error *err)
{
    const sbp_value *value = sbp_value_get(map, key);
    double number = 0;
    if (value->kind && (sbp_quantity_parse(&number, value->text, SBP_IN_NUMBER, NULL) != SBP_OK ||
                        number < 0 || number * scale > (double)SBP_FORBIDDEN))
        return SBP_BAD_INPUT(err, "%s is \"%s\", and must be a number from 0 up; plan again", key,
                             value->text);
    *out = llround(number * scale);
    return SBP_OK;
}

static sbp_status read_layout(sbp_layout *out, const sbp_saved_plan *plan,
                              const sbp_saved_tensor *tensor, const sbp_value *value,
                              sbp_error *err)
{
    return sbp_plan_read_layout(out, value, &tensor->shape, &plan->parallel.mesh, plan->arena, err);
}

static sbp_status read_tensor(sbp_saved_tensor *out, const sbp_saved_plan *plan,
                              const sbp_value *entry, sbp_error *err)
{
    int64_t stage = 0;
    SBP_TRY(sbp_shape_parse(&out->shape, sbp_value_flat(plan->arena, sbp_value_get(entry, "shape")),
                            err));
    for (int s = 0; s < SBP_STATIONS; s++) {
        const sbp_value *value = sbp_value_get(entry, sbp_station_keys[s]);
        out->has[s] = value->kind || (s == SBP_AT_SOURCE && out->kind == SBP_TENSOR_PARAMETER);
        if (out->has[s])
            SBP_TRY(read_layout(&out->layout[s], plan, out, value, err));
    }
    if (out->has[SBP_AT_SOURCE] && sbp_layout_is_partial(out->layout))
        return SBP_BAD_INPUT(err, "it cannot be stored as %s; use S or B",
                             sbp_layout_text(out->layout).text);
    if (out->has[SBP_AT_SOURCE] && out->kind == SBP_TENSOR_ACTIVATION &&
        !sbp_value_get(entry, "constant")->kind)
        out->kind = SBP_TENSOR_INPUT;
    SBP_TRY(read_figure(&stage, entry, "stage", 1, err));
    if (stage >= plan->parallel.stages)
        return SBP_BAD_INPUT(err, "its stage must be below %d", plan->parallel.stages);
    out->stage = (int)stage;
    return read_figure(&out->held_bytes, entry, "held_bytes", 1, err);
}

static sbp_status read_tensors(sbp_saved_plan *plan, sbp_error *err)
{
    const sbp_value *maps[2] = {sbp_value_get(plan->root, "parameters"),
                                sbp_value_get(plan->root, "tensors")};
    if (maps[0]->kind != SBP_VALUE_MAP || maps[1]->kind != SBP_VALUE_MAP)
        return SBP_BAD_INPUT(err, "`parameters` and `tensors` must be maps from names; plan again");
    plan->tensors.at =
        SBP_NEW(plan->arena, sbp_saved_tensor, maps[0]->members.count + maps[1]->members.count);
    for (int m = 0; m < 2; m++)
        for (int i = 0; i < maps[m]->members.count; i++) {
            const sbp_member *member = &maps[m]->members.at[i];
            void **slot = sbp_name_slot(&plan->names, member->key);
            if (*slot)
                return SBP_BAD_INPUT(err, "%s is listed twice; keep one", member->key);
            sbp_saved_tensor *tensor = *slot = &plan->tensors.at[plan->tensors.count++];
            *tensor = (sbp_saved_tensor){.name = member->key,
                                         .kind = m ? SBP_TENSOR_ACTIVATION : SBP_TENSOR_PARAMETER};
            SBP_TRY_AT(member->key, read_tensor(tensor, plan, member->value, err), err);
        }
    return SBP_OK;
}

static sbp_status find_named(sbp_saved_tensor **out, const sbp_saved_plan *plan,
                             const sbp_value *entry, const char *key, sbp_error *err)
{
    const char *name = sbp_value_get(entry, key)->text;
    *out = sbp_name_find(&plan->names, name);
    return *out ? SBP_OK : SBP_BAD_INPUT(err, "the plan has no tensor \"%s\"; plan again", name);
}

static sbp_status read_op(sbp_saved_plan *plan, const sbp_value *entry, sbp_error *err)
{
    const sbp_value *sides[2] = {sbp_value_get(entry, "inputs"), sbp_value_get(entry, "outputs")};
    int inputs = sides[0]->members.count;
    int operands = inputs + sides[1]->members.count;
    sbp_saved_tensor *own = NULL;
    SBP_TRY(find_named(&own, plan, entry, "name", err));
    if (operands == inputs || operands > SBP_MAX_OPERANDS || own->signature.operands)
        return SBP_BAD_INPUT(err,
                             "%s: an op is listed once, with an output and at most %d operands",
                             own->name, SBP_MAX_OPERANDS);
    int64_t layer = -1;
    bool is_in_layer = sbp_integer_parse(&layer, sbp_value_get(entry, "layer")->text) &&
                       layer >= 0 && layer < plan->layers;
    sbp_layout *layouts = SBP_NEW(plan->arena, sbp_layout, operands);
    for (int o = 0; o < operands; o++) {
        const sbp_value *operand =
            sides[o >= inputs]->members.at[o < inputs ? o : o - inputs].value;
        sbp_saved_tensor *tensor = NULL;
        sbp_status status = find_named(&tensor, plan, operand, "tensor", err);
        if (status == SBP_OK)
            status = read_layout(&layouts[o], plan, tensor, sbp_value_get(operand, "layout"), err);
        if (status != SBP_OK)
            return sbp_error_at(own->name, status, err);
        if (o >= inputs && is_in_layer)
            tensor->mode = plan->recompute[layer];
    }
    own->signature = (sbp_row){.inputs = inputs, .operands = operands, .layout = layouts};
    return sbp_error_at(own->name, read_figure(&own->compute_ns, entry, "seconds", 1e9, err), err);
}

static sbp_status read_reshard(sbp_saved_plan *plan, const sbp_value *entry, sbp_error *err)
{
    const sbp_value *steps = sbp_value_get(entry, "steps");
    const char *purpose = sbp_value_get(entry, "purpose")->text;
    sbp_saved_tensor *tensor = NULL;
    sbp_layout ends[2];
    int64_t count = 0;
    SBP_TRY(find_named(&tensor, plan, entry, "tensor", err));
    SBP_TRY(read_layout(&ends[0], plan, tensor, sbp_value_get(entry, "from"), err));
    SBP_TRY(read_layout(&ends[1], plan, tensor, sbp_value_get(entry, "to"), err));
    SBP_TRY(read_figure(&count, entry, "count", 1, err));
    sbp_text text = sbp_text_of("%s %s -> %s by", purpose, sbp_layout_text(&ends[0]).text,
                                sbp_layout_text(&ends[1]).text);
    for (int s = 0; s < steps->members.count; s++) {
        const sbp_value *step = steps->members.at[s].value;
        int64_t ns = 0;
        SBP_TRY(read_figure(&ns, step, "seconds", 1e9, err));
        tensor->reshard_ns = sbp_cost_add(tensor->reshard_ns, sbp_cost_times(ns, count));
        sbp_text_add(&text, "%s %s", s ? "," : "", sbp_value_get(step, "collective")->text);
    }
    *SBP_PUSH(plan->arena, tensor->reshards) = sbp_print(plan->arena, "%s", text.text);
    plan->inner_reshards += strcmp(purpose, sbp_purpose_names[SBP_FOR_FORWARD]) == 0;
    return SBP_OK;
}

static sbp_status read_plan(sbp_saved_plan *plan, sbp_error *err)
{
    const sbp_value *root = plan->root;
    const sbp_value *modes = sbp_value_get(root, "recompute");
    const sbp_value *ops = sbp_value_get(root, "ops");
    const sbp_value *reshards = sbp_value_get(root, "reshards");
    sbp_plan_input heading = {0};
    SBP_TRY(sbp_plan_read_heading(&heading, root, plan->arena, err));
    plan->parallel = heading.parallel;
    plan->pipeline = heading.pipeline;
    plan->layers = modes->members.count;
    if ((int64_t)heading.parallel.stages * sbp_mesh_devices(&heading.parallel.mesh) >
        SBP_MAX_DEVICES)
        return SBP_BAD_INPUT(err, "a plan has at most %d devices", SBP_MAX_DEVICES);
    SBP_TRY_AT("recompute", sbp_plan_read_modes(&plan->recompute, plan->arena, modes, err), err);
    SBP_TRY(sbp_plan_read_boundaries(&plan->pipeline, plan->arena,
                                     sbp_value_get(root, "boundaries"), plan->layers, err));
    SBP_TRY(read_figure(&plan->step_ns, root, "step_seconds", 1e9, err));
    SBP_TRY(read_figure(&plan->compute_ns, root, "compute_seconds", 1e9, err));
    SBP_TRY(read_figure(&plan->reshard_ns, root, "communication_seconds", 1e9, err));
    SBP_TRY(read_figure(&plan->bubble_ns, root, "bubble_seconds", 1e9, err));
    SBP_TRY(read_figure(&plan->peak_bytes, root, "peak_bytes", 1, err));
    SBP_TRY(read_tensors(plan, err));
    for (int o = 0; o < ops->members.count; o++)
        SBP_TRY_AT("ops", read_op(plan, ops->members.at[o].value, err), err);
    for (int r = 0; r < reshards->members.count; r++)
        SBP_TRY_AT("reshards", read_reshard(plan, reshards->members.at[r].value, err), err);
    return SBP_OK;
}

static sbp_status load(sbp_saved_plan **out, sbp_arena *arena, const char *path, const char *text,
                       sbp_error *err)
{
    sbp_saved_plan *plan = *out = SBP_NEW(arena, sbp_saved_plan, 1);
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_bytes bytes = {text, text ? strlen(text) : 0};
    *plan = (sbp_saved_plan){
        .arena = arena, .name = sbp_print(arena, "%s", sbp_path_name(path)), .names.arena = arena};
    if (!text)
        SBP_TRY(sbp_file_read(&bytes, scratch, path, SBP_MOST_FILE_BYTES, err));
    if (sbp_path_ends_with(path, ".yaml") || sbp_path_ends_with(path, ".yml"))
        return SBP_BAD_INPUT(err, "%s is a config; make a plan of it with sbp plan %s -o PLAN.json",
                             path, path);
    SBP_TRY(sbp_json_parse(&plan->root, arena, bytes, plan->name, err));
    sbp_arena_free(scratch);
    return sbp_error_at(plan->name, read_plan(plan, err), err);
}

sbp_status sbp_saved_plan_create(sbp_saved_plan **out, const char *path, const char *text,
                                 sbp_error *err)
{
    SBP_RETURN_CREATED(out, arena, err, load(out, arena, path, text, err));
}

void sbp_saved_plan_free(sbp_saved_plan *plan)
{
    if (plan)
        sbp_arena_free(plan->arena);
}
