#include "report/export/placed.h"

#include <string.h>

#include "report/export/dialect.h"

/* The gravest objection to the splits of a dimension on the first `axes` axes. Balanced splits
 * leave pieces of at most two sizes. */
static sbp_split_objection find_objection(const sbp_export *e, const sbp_sharding *sharding,
                                          int dim, int axes)
{
    const sbp_mesh *mesh = &e->plan->parallel.mesh;
    int64_t piece[2] = {sharding->shape.extent[dim], sharding->shape.extent[dim]};
    sbp_split_objection gravest = {0};
    for (int a = 0; a < axes; a++)
        for (int i = 0; i < 2 && sharding->layout.on[a] == dim; i++) {
            sbp_split_objection own = e->dialect->objection(
                e->arena, (sbp_split){.extent = piece[i], .parts = mesh->size[a], .mesh = mesh});
            if (!gravest.text || (own.is_refusal && !gravest.is_refusal))
                gravest = own;
            piece[i] = (piece[i] + (i ? 0 : mesh->size[a] - 1)) / mesh->size[a];
        }
    return gravest;
}

static bool splits_evenly(const sbp_sharding *sharding, int dim, const sbp_mesh *mesh)
{
    int64_t parts = 1;
    for (int a = 0; a < mesh->axes; a++)
        parts *= sharding->layout.on[a] == dim ? mesh->size[a] : 1;
    return sharding->shape.extent[dim] % parts == 0;
}

/* Splits the first of `dims` dimensions that divides instead, so that a device holds no more than
 * the plan says; failing that, none. */
static void move_split(sbp_sharding *sharding, int axis, int dims, const sbp_mesh *mesh)
{
    for (int d = 0; d < dims; d++) {
        sharding->layout.on[axis] = d;
        if (splits_evenly(sharding, d, mesh))
            return;
    }
    sharding->layout.on[axis] = SBP_BROADCAST;
}

static bool is_packed(const sbp_saved_plan *plan, const sbp_saved_tensor *tensor)
{
    return strcmp(sbp_saved_plan_text(plan, "model", "type"), "gpt2") == 0 &&
           (tensor->shape.dims == 1 || tensor->shape.dims == 2) &&
           (sbp_path_ends_with(tensor->name, ".c_attn.weight") ||
            sbp_path_ends_with(tensor->name, ".c_attn.bias"));
}

/* No dims unless the layout splits the columns, and between heads. */
static sbp_sharding split_by_heads(const sbp_sharding *planned, const sbp_saved_plan *plan)
{
    int columns = planned->shape.dims - 1;
    int64_t heads = 0;
    if (!sbp_layout_axes(&planned->layout, columns) ||
        !sbp_integer_parse(&heads, sbp_saved_plan_text(plan, "model", "heads")) || heads < 1 ||
        planned->shape.extent[columns] % (3 * heads))
        return (sbp_sharding){0};
    sbp_sharding sharding = *planned;
    sharding.shape.dims += 2;
    sharding.shape.extent[columns] = 3;
    sharding.shape.extent[columns + 1] = heads;
    sharding.shape.extent[columns + 2] = planned->shape.extent[columns] / (3 * heads);
    for (int a = 0; a < sharding.layout.axes; a++)
        if (sharding.layout.on[a] == columns)
            sharding.layout.on[a] = columns + 1;
    for (int d = 0; d < sharding.shape.dims; d++)
        if (!splits_evenly(&sharding, d, &plan->parallel.mesh))
            return (sbp_sharding){0};
    return sharding;
}

/* The plan takes the columns of GPT-2's c_attn as (heads, 3, depth). Hugging Face stores (3, heads,
 * depth), where no range of columns is a range of heads. Rows can be split in either order. */
static void keep_columns_whole(sbp_placed *placed, const sbp_saved_plan *plan)
{
    sbp_sharding *stored = &placed->stored;
    int columns = stored->shape.dims - 1;
    placed->by_heads = split_by_heads(stored, plan);
    for (int a = 0; a < stored->layout.axes; a++)
        if (stored->layout.on[a] == columns)
            move_split(stored, a, columns, &plan->parallel.mesh);
}

/* Returns the first refusal, or NULL. An export may not split an input's other dimensions. */
static const char *avoid_refusals(sbp_placed *placed, const sbp_export *e, bool keeps_columns)
{
    sbp_sharding *stored = &placed->stored;
    const sbp_mesh *mesh = &e->plan->parallel.mesh;
    int dims =
        placed->tensor->kind == SBP_TENSOR_PARAMETER ? stored->shape.dims - keeps_columns : 0;
    const char *first = NULL;
    for (int a = 0; a < mesh->axes; a++) {
        int dim = stored->layout.on[a];
        sbp_split_objection objection =
            sbp_is_split(dim) ? find_objection(e, stored, dim, a + 1) : (sbp_split_objection){0};
        if (!objection.is_refusal)
            continue;
        move_split(stored, a, dims, mesh);
        if (!first)
            first = sbp_print(e->arena, "in dimension %d, %s", dim, objection.text);
    }
    return first;
}

/* Tensors of one shape and layout share a warning. */
typedef struct {
    const char *first, *rest;
    int others;
} warning;

typedef struct {
    SBP_LIST(warning *) all;
    sbp_map known;
} warnings;

static void warn(warnings *w, const sbp_saved_tensor *tensor, const char *text)
{
    sbp_arena *arena = w->known.arena;
    const char *rest = sbp_print(arena, "%s as %s: %s", sbp_shape_text(&tensor->shape).text,
                                 sbp_layout_text(tensor->layout).text, text);
    void **slot = sbp_name_slot(&w->known, rest);
    warning *own = *slot;
    if (own) {
        own->others++;
        return;
    }
    own = sbp_copy(arena, &(warning){.first = tensor->name, .rest = rest}, sizeof *own);
    *slot = own;
    *SBP_PUSH(arena, w->all) = own;
}

/* Whether the plan's devices compute with slices of a weight whose parts it orders otherwise than
 * Hugging Face, which has all of one part first. */
static bool splits_regrouped(const sbp_saved_plan *plan, const sbp_saved_tensor *tensor)
{
    static const struct {
        const char *type, *ending, *degree; /* a type of NULL is any other */
        int dim;                            /* or -1 if the orders agree */
    } rows[] = {{"gpt_oss", ".experts.gate_up_proj", "etp", -1},
                {"llama4", ".experts.gate_up_proj", "etp", 2},
                {NULL, ".experts.gate_up_proj", "etp", 1},
                {"phi3", ".qkv_proj.weight", "tp", 0},
                {"phi3", ".gate_up_proj.weight", "tp", 0},
                {"modernbert", ".Wqkv.weight", "tp", 0},
                {"modernbert", ".Wi.weight", "tp", 0},
                {NULL, ".linear_attn.in_proj_qkv.weight", "tp", 0}};
    const char *type = sbp_saved_plan_text(plan, "model", "type");
    for (int r = 0; r < SBP_COUNT(rows); r++)
        if (sbp_path_ends_with(tensor->name, rows[r].ending) &&
            (!rows[r].type || strcmp(rows[r].type, type) == 0))
            return rows[r].dim >= 0 && sbp_layout_axes(tensor->layout, rows[r].dim) &&
                   strcmp(sbp_saved_plan_text(plan, "degrees", rows[r].degree), "1") != 0;
    return false;
}

static sbp_placed place(const sbp_export *e, const sbp_saved_tensor *tensor, warnings *w)
{
    sbp_placed placed = {.tensor = tensor,
                         .stored = {tensor->shape, tensor->layout[SBP_AT_SOURCE]}};
    bool packed = is_packed(e->plan, tensor);
    if (packed)
        keep_columns_whole(&placed, e->plan);
    if (splits_regrouped(e->plan, tensor))
        warn(w, tensor,
             "the plan keeps each head's or unit's parts together and Hugging Face does not, so "
             "reorder it (docs/models.md), or its output is resharded before it is taken apart");
    const char *refusal = avoid_refusals(&placed, e, packed);
    if (refusal)
        warn(w, tensor,
             sbp_print(e->arena, "%s, so it is exported as %s", refusal,
                       sbp_layout_text(&placed.stored.layout).text));
    for (int d = 0; d < tensor->shape.dims; d++) {
        const char *text = find_objection(e, &placed.stored, d, e->plan->parallel.mesh.axes).text;
        if (text)
            warn(w, tensor, sbp_print(e->arena, "in dimension %d, %s", d, text));
    }
    return placed;
}

sbp_placed_list sbp_place_tensors(sbp_export *e)
{
    sbp_placed_list list = {0};
    warnings w = {.known.arena = e->arena};
    for (const sbp_saved_tensor *t = e->plan->tensors.at; t < SBP_END(e->plan->tensors); t++)
        if (t->kind == SBP_TENSOR_PARAMETER || t->kind == SBP_TENSOR_INPUT) {
            sbp_placed placed = place(e, t, &w);
            *SBP_PUSH(e->arena, list) = placed;
        }
    for (int i = 0; i < w.all.count; i++) {
        const warning *own = w.all.at[i];
        SBP_NOTE(e, warnings, "%s%s, %s", own->first,
                 own->others ? sbp_print(e->arena, " and %d like it", own->others) : "", own->rest);
    }
    return list;
}
