#include "report/export/dialect.h"

#include <inttypes.h>
#include <string.h>

static void list_not_carried(sbp_export *e)
{
    const sbp_saved_plan *plan = e->plan;
    sbp_text modes = sbp_saved_plan_recompute_text(plan);
    int split_state = 0;
    for (const sbp_saved_tensor *t = plan->tensors.at; t < SBP_END(plan->tensors); t++)
        split_state +=
            t->has[SBP_AT_STATE] && !sbp_layout_equal(t->layout, &t->layout[SBP_AT_STATE]);
    if (plan->parallel.stages > 1)
        SBP_NOTE(e, not_carried,
                 "%s of the %d stages; a parameter of several is listed on its first",
                 e->dialect->places_stages ? "the schedule" : "the placement and the schedule",
                 plan->parallel.stages);
    if (*modes.text)
        SBP_NOTE(e, not_carried, "the layers' recomputation (%s)", modes.text);
    if (sbp_mesh_devices(&plan->parallel.mesh) > 1)
        SBP_NOTE(e, not_carried, "the layouts of activations%s",
                 plan->inner_reshards
                     ? sbp_print(e->arena, ", and the inner reshards (%d a forward pass)",
                                 plan->inner_reshards)
                     : "");
    if (split_state)
        SBP_NOTE(e, not_carried,
                 "ZeRO: the optimizer state of %d parameters lies otherwise than they do",
                 split_state);
    const char *trainable = sbp_value_get(plan->root, "trainable_parameter_count")->text;
    if (*trainable && strcmp(trainable, sbp_value_get(plan->root, "parameter_count")->text) != 0)
        SBP_NOTE(e, not_carried, "that only %s parameters are trained, and the rest frozen",
                 trainable);
    if (*sbp_saved_plan_text(plan, "model", "fp8"))
        SBP_NOTE(e, not_carried, "that the layers' products are in fp8");
    if (plan->parallel.accumulation > 1)
        SBP_NOTE(e, not_carried,
                 "the loop over %" PRId64 " micro-batches; the inputs are those of one",
                 plan->parallel.accumulation);
}

static sbp_status study(sbp_export *e, sbp_error *err)
{
    (void)err;
    sbp_placed_list placed = sbp_place_tensors(e);
    e->state = sbp_copy(e->arena, &placed, sizeof placed);
    list_not_carried(e);
    return SBP_OK;
}

void sbp_write_tuple_item(FILE *out, int index, int count, const char *item)
{
    const char *end = count == 1 ? ",)" : index == count - 1 ? ")" : "";
    fprintf(out, "%s%s%s", index ? ", " : "(", item, end);
}

void sbp_write_mesh_shape(const sbp_export *e)
{
    const sbp_mesh *mesh = &e->plan->parallel.mesh;
    fputs("MESH_SHAPE = ", e->out);
    for (int a = 0; a < mesh->axes; a++)
        sbp_write_tuple_item(e->out, a, mesh->axes, sbp_print(e->arena, "%d", mesh->size[a]));
    fputc('\n', e->out);
}

const char *sbp_device_kind(const sbp_export *e)
{
    const char *device = sbp_saved_plan_text(e->plan, "cluster", "device");
    return sbp_path_ends_with(device, "cpu") ? "cpu" : "cuda";
}

static void write_stored(const sbp_export *e, const sbp_placed *placed)
{
    e->dialect->write_layout(e, &placed->stored);
}

static void write_stage(const sbp_export *e, const sbp_placed *placed)
{
    fprintf(e->out, "%d", placed->tensor->stage);
}

static void write_by_heads(const sbp_export *e, const sbp_placed *placed)
{
    const sbp_shape *shape = &placed->by_heads.shape;
    fputc('(', e->out);
    for (int d = 0; d < shape->dims; d++)
        sbp_write_tuple_item(e->out, d, shape->dims,
                             sbp_print(e->arena, "%" PRId64, shape->extent[d]));
    fputs(", ", e->out);
    e->dialect->write_layout(e, &placed->by_heads);
    fputc(')', e->out);
}

static bool is_parameter(const sbp_placed *placed)
{
    return placed->tensor->kind == SBP_TENSOR_PARAMETER;
}

static bool is_input(const sbp_placed *placed)
{
    return !is_parameter(placed);
}

static bool has_heads(const sbp_placed *placed)
{
    return placed->by_heads.shape.dims > 0;
}

static void write_dict(const sbp_export *e, const char *name, bool (*lists)(const sbp_placed *),
                       void (*write_value)(const sbp_export *, const sbp_placed *))
{
    const sbp_placed_list *all = e->state;
    fprintf(e->out, "%s = {\n", name);
    for (int t = 0; t < all->count; t++) {
        if (!lists(&all->at[t]))
            continue;
        fputs("    ", e->out);
        sbp_json_quote(&(sbp_json){.file = e->out}, all->at[t].tensor->name);
        fputs(": ", e->out);
        write_value(e, &all->at[t]);
        fputs(",\n", e->out);
    }
    fputs("}\n", e->out);
}

static void write_code(const sbp_export *e)
{
    const sbp_placed_list *all = e->state;
    bool any_has_heads = false;
    for (int t = 0; t < all->count; t++)
        any_has_heads |= has_heads(&all->at[t]);
    e->dialect->write_preamble(e);
    write_dict(e, "\nPARAMETERS", is_parameter, write_stored);
    write_dict(e, "\nINPUTS", is_input, write_stored);
    if (e->plan->parallel.stages > 1)
        write_dict(e, "\nSTAGES", is_parameter, write_stage);
    if (!any_has_heads)
        return;
    fputs("\n# The plan splits these between heads, and no range of their columns is a range of "
          "heads.\n"
          "# Reshape one as given here, and that layout gives each device its heads' q, k and v.\n",
          e->out);
    write_dict(e, "BY_HEADS", has_heads, write_by_heads);
}

static void write_sharding(const sbp_export *e, sbp_json *json, const sbp_sharding *sharding)
{
    sbp_json_integers(json, "shape", sharding->shape.extent, sharding->shape.dims);
    e->dialect->write_member(json, sharding);
}

static void write_map(const sbp_export *e, sbp_json *json, const char *key,
                      bool (*lists)(const sbp_placed *))
{
    const sbp_placed_list *all = e->state;
    sbp_json_open(json, key, '{');
    for (int t = 0; t < all->count; t++) {
        const sbp_placed *placed = &all->at[t];
        if (!lists(placed))
            continue;
        sbp_json_open(json, placed->tensor->name, '{');
        write_sharding(e, json, &placed->stored);
        if (is_parameter(placed))
            sbp_json_integer(json, "stage", placed->tensor->stage);
        if (has_heads(placed)) {
            sbp_json_open(json, "by_heads", '{');
            write_sharding(e, json, &placed->by_heads);
            sbp_json_close(json, '}');
        }
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, '}');
}

static void write_members(const sbp_export *e, sbp_json *json)
{
    write_map(e, json, "parameters", is_parameter);
    write_map(e, json, "inputs", is_input);
}

const sbp_exporter sbp_export_dialect = {
    .study = study, .write_code = write_code, .write_members = write_members};
