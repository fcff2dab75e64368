#include <string.h>

#include "libsbp/base/map.h"
#include "planner/frameworks/framework.h"
#include "report/plan_file/plan_file.h"

static const char stale[] = "the plan was made for another model or batch, so plan again";

typedef struct {
    sbp_plan *plan;
    const sbp_graph *graph;
    sbp_arena *scratch;
    sbp_map prescribed;
} plan_reader;

/* A slip in an edit would otherwise go unread. */
static sbp_status check_form(const sbp_value *root, sbp_error *err)
{
    static const char *const lists[] = {"boundaries", "recompute", "ops", "reshards"};
    static const char *const others[] = {"shape",      "constant", "stage",
                                         "held_bytes", "frozen",   "density"};
    for (int i = 0; i < SBP_COUNT(lists); i++) {
        const sbp_value *list = sbp_value_get(root, lists[i]);
        if (list->kind && list->kind != SBP_VALUE_LIST)
            return SBP_BAD_INPUT(err, "%s must be a list; plan again", lists[i]);
    }
    for (int m = 0; m < 2; m++) {
        const sbp_value *map = sbp_value_get(root, m ? "tensors" : "parameters");
        for (int t = 0; map->kind == SBP_VALUE_MAP && t < map->members.count; t++) {
            const sbp_value *entry = map->members.at[t].value;
            for (int i = 0; entry->kind == SBP_VALUE_MAP && i < entry->members.count; i++) {
                const char *key = entry->members.at[i].key;
                bool is_known = false;
                for (int k = 0; k < SBP_STATIONS + SBP_COUNT(others); k++)
                    is_known |= !strcmp(key, k < SBP_STATIONS ? sbp_station_keys[k]
                                                              : others[k - SBP_STATIONS]);
                if (!is_known)
                    return SBP_BAD_INPUT(err, "%s: unknown key %s; docs/plan-file.md lists all",
                                         map->members.at[t].key, key);
            }
        }
    }
    return SBP_OK;
}

/* The first release's plans do not name theirs. */
static sbp_status read_schedule(sbp_pipeline *pipeline, const sbp_value *named, sbp_error *err)
{
    int kind = (int)sbp_pipeline_kind_of(pipeline);
    if (named->kind)
        SBP_TRY_AT("schedule", sbp_word_find(&kind, sbp_pipeline_names, named->text, err), err);
    pipeline->splits_backward =
        kind == SBP_ZERO_BUBBLE && pipeline->stages > 1 && pipeline->interleave == 1;
    if (kind != (int)sbp_pipeline_kind_of(pipeline))
        return SBP_BAD_INPUT(
            err, "the schedule %s does not go with %d stages and an interleave of %d; plan again",
            named->text, pipeline->stages, pipeline->interleave);
    return SBP_OK;
}

sbp_status sbp_plan_read_heading(sbp_plan_input *out, const sbp_value *root, sbp_arena *scratch,
                                 sbp_error *err)
{
    int64_t version = 0;
    if (!sbp_value_is(root, "format", SBP_PLAN_FORMAT) || !sbp_value_get(root, "ops")->kind)
        return SBP_BAD_INPUT(err, "this is not a plan; make one with sbp plan CONFIG -o PLAN.json");
    if (!sbp_integer_parse(&version, sbp_value_get(root, "version")->text) ||
        version != SBP_PLAN_VERSION)
        return SBP_BAD_INPUT(
            err,
            "the plan has version \"%s\", and this sbp reads version %d; upgrade sbp or plan again",
            sbp_value_get(root, "version")->text, SBP_PLAN_VERSION);
    SBP_TRY(check_form(root, err));
    static const char *const counts[][2] = {{"accumulation", "train.accumulation"},
                                            {"stages", "parallel.stages"},
                                            {"interleave", "parallel.interleave"}};
    int64_t count[SBP_COUNT(counts)];
    for (int i = 0; i < SBP_COUNT(counts); i++) {
        sbp_assignment given = {.key = sbp_key_find(counts[i][1]),
                                .value = sbp_value_get(root, counts[i][0]),
                                .integer = 1};
        if (given.value->kind)
            SBP_TRY_AT(counts[i][0], sbp_assignment_parse(&given, scratch, NULL, err), err);
        if (given.is_unset)
            return SBP_BAD_INPUT(err, "%s must be a number in a plan; plan again", counts[i][0]);
        count[i] = given.integer;
    }
    if (!sbp_value_get(root, "mesh")->kind || !sbp_value_get(root, "accumulation")->kind)
        return SBP_BAD_INPUT(err, "the mesh or the accumulation is missing; plan again");
    out->parallel.accumulation = count[0];
    out->parallel.stages = (int)count[1];
    out->pipeline = (sbp_pipeline){.stages = (int)count[1], .interleave = (int)count[2]};
    SBP_TRY(read_schedule(&out->pipeline, sbp_value_get(root, "schedule"), err));
    return sbp_mesh_parse(&out->parallel.mesh, sbp_value_flat(scratch, sbp_value_get(root, "mesh")),
                          err);
}

static sbp_status read_layout(sbp_layout *out, const plan_reader *r, int t, const sbp_value *entry,
                              const char *key, sbp_error *err)
{
    return sbp_plan_read_layout(out, sbp_value_get(entry, key), &r->graph->tensors.at[t].shape,
                                &r->plan->request.mesh, r->scratch, err);
}

static sbp_status read_op(const plan_reader *r, int index, const sbp_value *entry, sbp_error *err)
{
    const sbp_op *op = &r->graph->ops.at[index];
    const sbp_value *sides[2] = {sbp_value_get(entry, "inputs"), sbp_value_get(entry, "outputs")};
    int inputs = op->rule->inputs;
    if (!sbp_value_is(entry, "type", op->def->name) || sides[0]->members.count != inputs ||
        sides[1]->members.count != op->rule->operands - inputs)
        return SBP_BAD_INPUT(err, "in the model this is a %s with %d inputs; %s", op->def->name,
                             inputs, stale);
    sbp_layout layout[SBP_MAX_OPERANDS];
    sbp_text written = {0};
    for (int o = 0; o < op->rule->operands; o++) {
        const sbp_value *operand =
            sides[o >= inputs]->members.at[o < inputs ? o : o - inputs].value;
        const char *tensor = r->graph->tensors.at[op->tensor[o]].name;
        if (!sbp_value_is(operand, "tensor", tensor))
            return SBP_BAD_INPUT(err, "in the model, operand %d is %s; %s", o, tensor, stale);
        SBP_TRY(read_layout(&layout[o], r, op->tensor[o], operand, "layout", err));
        const char *separator = o == 0 ? "" : o == inputs ? " -> " : ", ";
        sbp_text_add(&written, "%s%s", separator, sbp_layout_text(&layout[o]).text);
        if (o >= inputs)
            r->plan->found.layouts.tensor[op->tensor[o]][SBP_AT_SOURCE] = layout[o];
    }
    const sbp_menu *menu = r->plan->space->menu[index];
    for (int s = 0; s < menu->signatures.count; s++) {
        int o = 0;
        while (o < op->rule->operands &&
               sbp_layout_equal(&menu->signatures.at[s].layout[o], &layout[o]))
            o++;
        if (o == op->rule->operands) {
            r->plan->found.layouts.op[index] = menu->signatures.at[s];
            return SBP_OK;
        }
    }
    return SBP_BAD_INPUT(
        err, "%s is not a valid signature of %s for these shapes; `sbp signatures %s` lists them",
        written.text, op->def->name, op->def->name);
}

/* Files a list's entries under their names, or a map's under their keys. */
static sbp_status index_entries(sbp_map *index, const plan_reader *r, const sbp_value *entries,
                                sbp_error *err)
{
    for (int i = 0; i < entries->members.count; i++) {
        const sbp_member *member = &entries->members.at[i];
        const char *name = member->key ? member->key : sbp_value_get(member->value, "name")->text;
        void **slot = sbp_name_slot(index, name);
        if (sbp_graph_find(r->graph, name) < 0)
            return SBP_BAD_INPUT(err, "the model has no \"%s\"; %s", name, stale);
        if (*slot)
            return SBP_BAD_INPUT(err, "%s is listed twice; keep one", name);
        *slot = (void *)member->value;
    }
    return SBP_OK;
}

static sbp_status find_entry(const sbp_value **out, const sbp_map *index, const char *name,
                             sbp_error *err)
{
    *out = sbp_name_find(index, name);
    return *out ? SBP_OK : SBP_BAD_INPUT(err, "the model's %s is missing; %s", name, stale);
}

static sbp_status read_tensor(const plan_reader *r, int t, const sbp_value *entry, sbp_error *err)
{
    const sbp_tensor *tensor = &r->graph->tensors.at[t];
    sbp_layout *layout = r->plan->found.layouts.tensor[t];
    sbp_shape shape;
    SBP_TRY(
        sbp_shape_parse(&shape, sbp_value_flat(r->scratch, sbp_value_get(entry, "shape")), err));
    int64_t stage = 0;
    if (tensor->kind == SBP_TENSOR_PARAMETER &&
        (!sbp_integer_parse(&stage, sbp_value_get(entry, "stage")->text) ||
         stage != sbp_plan_stage_of(r->plan, t)))
        return SBP_BAD_INPUT(err, "its stage must be %d, as the boundaries have it",
                             sbp_plan_stage_of(r->plan, t));
    /* Another batch size or length is fine, as long as the signatures hold. */
    if (tensor->kind == SBP_TENSOR_PARAMETER && !sbp_shape_equal(&shape, &tensor->shape))
        return SBP_BAD_INPUT(err, "its shape is %s here and %s in the model; %s",
                             sbp_shape_text(&shape).text, sbp_shape_text(&tensor->shape).text,
                             stale);
    for (int s = 0; s < SBP_STATIONS; s++) {
        if (!sbp_plan_has_station(r->plan, t, (sbp_station)s)) {
            layout[s] = layout[s ? s - 1 : 0];
            continue;
        }
        const char *key = sbp_station_keys[s];
        SBP_TRY_AT(key, read_layout(&layout[s], r, t, entry, key, err), err);
        bool whole = s == SBP_AT_SOURCE || s == SBP_AT_STATE || sbp_dtype_is_integer(tensor->dtype);
        if (sbp_layout_axes(&layout[s], SBP_PARTIAL_MAX) ||
            (whole && sbp_layout_is_partial(&layout[s])))
            return SBP_BAD_INPUT(err, "%s cannot be %s; use S or B", key,
                                 sbp_layout_text(&layout[s]).text);
    }
    return SBP_OK;
}

static sbp_status read_reshard(plan_reader *r, const sbp_value *entry, sbp_error *err)
{
    const char *name = sbp_value_get(entry, "tensor")->text;
    const sbp_value *steps = sbp_value_get(entry, "steps");
    int t = sbp_graph_find(r->graph, name);
    int purpose = 0;
    while (sbp_purpose_names[purpose] &&
           strcmp(sbp_purpose_names[purpose], sbp_value_get(entry, "purpose")->text) != 0)
        purpose++;
    if (t < 0 || purpose == SBP_PURPOSES)
        return SBP_BAD_INPUT(err, "a reshard of \"%s\" has an unknown %s", name,
                             t < 0 ? "tensor" : "purpose");
    sbp_layout *stops = SBP_NEW(r->scratch, sbp_layout, steps->members.count + 1);
    sbp_layout to;
    SBP_TRY(read_layout(&stops[0], r, t, entry, "from", err));
    SBP_TRY(read_layout(&to, r, t, entry, "to", err));
    for (int s = 0; s < steps->members.count; s++)
        SBP_TRY(read_layout(&stops[s + 1], r, t, steps->members.at[s].value, "layout", err));
    const sbp_space *space = r->plan->space;
    const sbp_route *route = sbp_router_route_via(
        purpose == SBP_FOR_REDUCE ? sbp_space_gradient_router(space, t) : space->router[t], stops,
        steps->members.count + 1);
    bool leads = route && sbp_layout_equal(&route->to, &to);
    for (int s = 0; leads && s < steps->members.count; s++)
        leads = sbp_value_is(steps->members.at[s].value, "collective",
                             sbp_collective_name(route->steps.at[s].collective));
    if (!leads)
        return SBP_BAD_INPUT(err,
                             "the steps of %s do not lead from %s to %s; remove that reshard, and "
                             "its route will be found again",
                             name, sbp_layout_text(&stops[0]).text, sbp_layout_text(&to).text);
    sbp_prescribe_route(&r->prescribed, t, (sbp_purpose)purpose, route);
    return SBP_OK;
}

static sbp_status read_recompute(const plan_reader *r, const sbp_value *list, sbp_error *err)
{
    sbp_arena *arena = r->plan->arena;
    sbp_recompute *modes = NULL;
    if (list->kind != SBP_VALUE_LIST || list->members.count != r->graph->layers)
        return SBP_BAD_INPUT(err, "it must list the model's %d layers; %s", r->graph->layers,
                             stale);
    SBP_TRY(sbp_plan_read_modes(&modes, arena, list, err));
    r->plan->found.layouts = sbp_layouts_new(
        arena, r->graph, sbp_flow_of(arena, r->graph, modes, r->plan->chosen.pipeline));
    return SBP_OK;
}

static sbp_status read_layouts(plan_reader *r, const sbp_value *root, sbp_error *err)
{
    const sbp_graph *graph = r->graph;
    sbp_map ops = {.arena = r->scratch};
    sbp_map tensors = {.arena = r->scratch};
    const sbp_value *entry = NULL;
    SBP_TRY(index_entries(&ops, r, sbp_value_get(root, "ops"), err));
    SBP_TRY(index_entries(&tensors, r, sbp_value_get(root, "parameters"), err));
    SBP_TRY(index_entries(&tensors, r, sbp_value_get(root, "tensors"), err));
    sbp_pipeline *pipeline = &r->plan->chosen.pipeline;
    SBP_TRY(sbp_plan_read_boundaries(pipeline, r->plan->arena, sbp_value_get(root, "boundaries"),
                                     graph->layers, err));
    SBP_TRY_AT("recompute", read_recompute(r, sbp_value_get(root, "recompute"), err), err);
    for (int o = 0; o < graph->ops.count; o++) {
        SBP_TRY(find_entry(&entry, &ops, graph->ops.at[o].name, err));
        SBP_TRY_AT(graph->ops.at[o].name, read_op(r, o, entry, err), err);
    }
    for (int t = 0; t < graph->tensors.count; t++) {
        SBP_TRY(find_entry(&entry, &tensors, graph->tensors.at[t].name, err));
        SBP_TRY_AT(graph->tensors.at[t].name, read_tensor(r, t, entry, err), err);
    }
    const sbp_value *reshards = sbp_value_get(root, "reshards");
    const char *target = sbp_value_get(sbp_value_get(root, "software"), "target")->text;
    const sbp_framework *framework = sbp_framework_find(*target ? target : "sbp");
    bool has_own_routes = framework && !framework->software.runtime;
    for (int i = 0; i < reshards->members.count && has_own_routes; i++)
        SBP_TRY_AT("reshards", read_reshard(r, reshards->members.at[i].value, err), err);
    return SBP_OK;
}

sbp_status sbp_plan_read(sbp_plan **out, sbp_arena *arena, sbp_plan_input input, sbp_bytes text,
                         sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_value *root = NULL;
    const char *name = input.plan_file;
    SBP_TRY(sbp_json_parse(&root, scratch, text, name, err));
    SBP_TRY_AT(name, sbp_plan_read_heading(&input, root, scratch, err), err);
    sbp_request request;
    sbp_warnings warnings = sbp_warnings_in(arena);
    SBP_TRY(sbp_resolve_request(&request, &warnings, arena, &input, err));
    SBP_TRY(sbp_plan_new(out, arena, &request, err));
    sbp_plan *plan = *out;
    SBP_TRY(sbp_space_new(&plan->space, arena, &plan->request, (sbp_subspace){0}, err));
    plan->warnings = warnings;
    plan->chosen.pipeline = input.pipeline;
    plan_reader r = {.plan = plan,
                     .graph = plan->request.graph,
                     .scratch = scratch,
                     .prescribed = {.arena = scratch}};
    sbp_status status = read_layouts(&r, root, err);
    if (status == SBP_ERR_INPUT && input.is_applied)
        return sbp_error_at(name, sbp_plan_refit(plan, root, scratch, err), err);
    SBP_TRY_AT(name, status, err);
    plan->schedule = sbp_schedule_of(plan->arena, plan->space, &plan->found.layouts, &r.prescribed);
    plan->scheme = sbp_scheme_of(plan->arena, &plan->request, &plan->found.layouts,
                                 SBP_AUTO_STRATEGY, SBP_AUTO);
    plan->found.objective_ns = plan->schedule.serial_ns + plan->schedule.overcharged_ns;
    sbp_arena_free(scratch);
    if (sbp_plan_fits(plan) || input.is_applied)
        return SBP_OK;
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s; plan again for this cluster",
                    sbp_plan_excess_text(arena, plan));
}
