#include "formats/export/dialect.h"

#include <inttypes.h>
#include <string.h>

/* Balanced splits leave pieces of at most two sizes. */
static const char *find_objection(const sbp_export *e, const sbp_saved_tensor *tensor, int dim)
{
    const sbp_dialect *dialect = e->framework->dialect;
    const sbp_mesh *mesh = &e->plan->frame.mesh;
    int64_t piece[2] = {tensor->shape.extent[dim], tensor->shape.extent[dim]};
    for (int a = 0; a < mesh->axes; a++)
        for (int i = 0; i < 2 && tensor->layout->on[a] == dim; i++) {
            const char *objection =
                dialect->objection(e->arena, (sbp_split){piece[i], mesh->size[a], mesh});
            if (objection)
                return objection;
            piece[i] = (piece[i] + (i ? 0 : mesh->size[a] - 1)) / mesh->size[a];
        }
    return NULL;
}

/* Tensors of one shape and layout share a warning. */
static void warn_of_uneven_splits(sbp_export *e)
{
    typedef struct {
        const char *first, *rest;
        int others;
    } warning;
    warning *all = SBP_NEW(e->arena, warning, (size_t)e->plan->tensors.count * SBP_MAX_DIMS);
    int count = 0;
    sbp_map known = {.arena = e->arena};
    for (int t = 0; t < e->plan->tensors.count; t++) {
        const sbp_saved_tensor *tensor = &e->plan->tensors.at[t];
        for (int d = 0; d < tensor->shape.dims && tensor->has[SBP_AT_SOURCE]; d++) {
            const char *objection = find_objection(e, tensor, d);
            if (!objection)
                continue;
            const char *rest = sbp_print(e->arena, "%s as %s: in dimension %d, %s",
                                         sbp_shape_text(&tensor->shape).text,
                                         sbp_layout_text(tensor->layout).text, d, objection);
            void **slot = sbp_map_slot(&known, rest, strlen(rest));
            if (!*slot)
                *(warning *)(*slot = &all[count++]) = (warning){tensor->name, rest, -1};
            ((warning *)*slot)->others++;
        }
    }
    for (const warning *w = all; w < all + count; w++)
        SBP_NOTE(e, warnings, "%s%s, %s", w->first,
                 w->others ? sbp_print(e->arena, " and %d like it", w->others) : "", w->rest);
}

static void warn_of_packed_heads(sbp_export *e)
{
    for (int t = 0; t < e->plan->tensors.count; t++) {
        const sbp_saved_tensor *tensor = &e->plan->tensors.at[t];
        if (tensor->kind == SBP_TENSOR_PARAMETER &&
            sbp_path_ends_with(tensor->name, ".c_attn.weight") &&
            sbp_layout_axes(tensor->layout, 1)) {
            SBP_NOTE(
                e, warnings,
                "the plan takes the columns of c_attn as (heads, 3, depth); Hugging Face stores "
                "(3, heads, depth), in which a shard holds no whole heads");
            return;
        }
    }
}

static void list_not_carried(sbp_export *e, const sbp_dialect *dialect)
{
    const sbp_saved_plan *plan = e->plan;
    sbp_text modes = sbp_saved_plan_recompute_text(plan);
    int split_state = 0;
    for (const sbp_saved_tensor *t = plan->tensors.at; t < SBP_END(plan->tensors); t++)
        split_state +=
            t->has[SBP_AT_STATE] && !sbp_layout_equal(t->layout, &t->layout[SBP_AT_STATE]);
    if (plan->frame.stages > 1)
        SBP_NOTE(e, not_carried,
                 "%s of the %d stages; a parameter of several is listed on its first",
                 dialect->places_stages ? "the schedule" : "the placement and the schedule",
                 plan->frame.stages);
    if (*modes.text)
        SBP_NOTE(e, not_carried, "the layers' recomputation (%s)", modes.text);
    if (sbp_mesh_devices(&plan->frame.mesh) > 1)
        SBP_NOTE(e, not_carried, "the layouts of activations%s",
                 plan->inner_reshards
                     ? sbp_print(e->arena, ", and the inner reshards (%d a forward pass)",
                                 plan->inner_reshards)
                     : "");
    if (split_state)
        SBP_NOTE(e, not_carried,
                 "ZeRO: the optimizer state of %d parameters lies otherwise than they do",
                 split_state);
    if (plan->frame.accumulation > 1)
        SBP_NOTE(e, not_carried,
                 "the loop over %" PRId64 " micro-batches; the inputs are those of one",
                 plan->frame.accumulation);
}

sbp_status sbp_dialect_study(sbp_export *e, sbp_error *err)
{
    (void)err;
    warn_of_uneven_splits(e);
    warn_of_packed_heads(e);
    list_not_carried(e, e->framework->dialect);
    return SBP_OK;
}

void sbp_write_tuple_item(FILE *out, int index, int count, const char *item)
{
    fprintf(out, "%s%s%s", index ? ", " : "(", item,
            count == 1           ? ",)"
            : index == count - 1 ? ")"
                                 : "");
}

void sbp_write_mesh_shape(const sbp_export *e)
{
    const sbp_mesh *mesh = &e->plan->frame.mesh;
    fputs("MESH_SHAPE = ", e->out);
    for (int a = 0; a < mesh->axes; a++)
        sbp_write_tuple_item(e->out, a, mesh->axes, sbp_print(e->arena, "%d", mesh->size[a]));
    fputc('\n', e->out);
}

static void write_stage(const sbp_export *e, const sbp_saved_tensor *tensor)
{
    fprintf(e->out, "%d", tensor->stage);
}

static void write_dict(const sbp_export *e, const char *name, sbp_tensor_kind kind,
                       void (*write_value)(const sbp_export *, const sbp_saved_tensor *))
{
    fprintf(e->out, "\n%s = {\n", name);
    for (int t = 0; t < e->plan->tensors.count; t++) {
        const sbp_saved_tensor *tensor = &e->plan->tensors.at[t];
        if (tensor->kind != kind)
            continue;
        fputs("    ", e->out);
        sbp_json_quote(&(sbp_json){.file = e->out}, tensor->name);
        fputs(": ", e->out);
        write_value(e, tensor);
        fputs(",\n", e->out);
    }
    fputs("}\n", e->out);
}

void sbp_dialect_write_code(const sbp_export *e)
{
    const sbp_dialect *dialect = e->framework->dialect;
    dialect->write_preamble(e);
    write_dict(e, "PARAMETERS", SBP_TENSOR_PARAMETER, dialect->write_layout);
    write_dict(e, "INPUTS", SBP_TENSOR_INPUT, dialect->write_layout);
    if (e->plan->frame.stages > 1)
        write_dict(e, "STAGES", SBP_TENSOR_PARAMETER, write_stage);
}

void sbp_dialect_write_members(const sbp_export *e, sbp_json *json)
{
    const sbp_dialect *dialect = e->framework->dialect;
    for (int inputs = 0; inputs < 2; inputs++) {
        sbp_json_open(json, inputs ? "inputs" : "parameters", '{');
        for (int t = 0; t < e->plan->tensors.count; t++) {
            const sbp_saved_tensor *tensor = &e->plan->tensors.at[t];
            if (tensor->kind != (inputs ? SBP_TENSOR_INPUT : SBP_TENSOR_PARAMETER))
                continue;
            sbp_json_open(json, tensor->name, '{');
            sbp_json_integers(json, "shape", tensor->shape.extent, tensor->shape.dims);
            dialect->write_member(json, tensor);
            if (!inputs)
                sbp_json_integer(json, "stage", tensor->stage);
            sbp_json_close(json, '}');
        }
        sbp_json_close(json, '}');
    }
}
