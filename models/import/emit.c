/* Puts the expressions that the results need into a graph. They keep the file's order, but what no
 * input changes comes just before its first use. */
#include <string.h>

#include "formats/value.h"
#include "models/import/importer.h"

enum { NEEDED = -1 }; /* as an application's `visit` */

typedef struct {
    sbp_importer *im;
    sbp_graph *graph;
    sbp_map repeats; /* of a name */
    int64_t batch;
    int layer, first_op; /* the file's layer that is being emitted, or 0; and where it began */
} emitter;

static const char *unique(emitter *e, const char *name)
{
    sbp_arena *arena = e->im->arena;
    const char *base = sbp_name_copy(arena, name);
    void **repeats = sbp_name_slot(&e->repeats, base);
    if (!*repeats)
        *repeats = SBP_NEW(arena, int, 1);
    int *count = *repeats;
    for (name = base; sbp_graph_find(e->graph, name) >= 0;)
        name = sbp_print(arena, "%s#%d", base, ++*count + 1);
    return name;
}

/* The dimension that the file calls the batch, or -1. */
static int named_batch(const sbp_record *record, int dims)
{
    for (int d = 0; d < dims; d++)
        if (sbp_symbol_is_batch(record->symbol[d]))
            return d;
    return -1;
}

/* That dimension or else the first, if it is as long as the batch. */
static void mark_batch(emitter *e, sbp_tensor *tensor, const sbp_record *record)
{
    int dim = (int)sbp_max(0, named_batch(record, tensor->shape.dims));
    for (int d = 0; d < tensor->shape.dims; d++)
        if (record->role[d])
            return;
    if (tensor->shape.dims && e->batch == tensor->shape.extent[dim])
        tensor->role[dim] = SBP_ROLE_BATCH;
}

/* By a name if an input has one, and else by the first input. */
static int64_t find_batch(const sbp_importer *im)
{
    int64_t rows = 0;
    for (int r = 0; r < im->runs.count; r++) {
        const sbp_run *run = im->runs.at[r];
        bool is_input = run->is_needed && run->node->kind == SBP_FILE_INPUT;
        for (int o = 0; is_input && o < run->node->outputs.count; o++) {
            const sbp_expr *x = run->output[o];
            int dim = x->fault || !x->depends ? -1 : named_batch(x->record, x->shape.dims);
            if (dim >= 0)
                return x->shape.extent[dim];
            if (!x->fault && x->depends && x->shape.dims && !rows)
                rows = x->shape.extent[0];
        }
    }
    return rows;
}

static sbp_status emit_source(emitter *e, sbp_expr *x, const char *user, sbp_error *err)
{
    bool is_parameter = x->depends == SBP_ON_WEIGHTS;
    sbp_tensor tensor = {
        .name = unique(e, x->name ? x->name : sbp_print(e->im->arena, "%s.constant", user)),
        .kind = is_parameter ? SBP_TENSOR_PARAMETER : SBP_TENSOR_INPUT,
        .dtype = x->dtype,
        .shape = x->shape,
        .is_constant = !(x->depends & (SBP_ON_WEIGHTS | SBP_ON_INPUTS)),
        .is_state = x->kind == SBP_FILE_SLOT,
        .is_frozen = x->is_frozen};
    if (x->record)
        memcpy(tensor.role, x->record->role, sizeof tensor.role);
    if (x->record && x->kind == SBP_FILE_INPUT && !e->im->file->is_module)
        mark_batch(e, &tensor, x->record);
    SBP_TRY_AT(tensor.name, sbp_graph_add_source(e->graph, &tensor, err), err);
    x->tensor = e->graph->tensors.count;
    return SBP_OK;
}

static sbp_origin origin_of(const sbp_importer *im, const sbp_file_node *node)
{
    return (sbp_origin){sbp_name_copy(im->keep, node->type), sbp_name_copy(im->keep, node->name)};
}

static sbp_port port_of(const sbp_importer *im, const char *name, const sbp_expr *x)
{
    return (sbp_port){.name = sbp_name_copy(im->keep, name), .shape = x->shape, .dtype = x->dtype};
}

static sbp_status emit_op(emitter *e, const sbp_application *made, sbp_error *err)
{
    const sbp_expr *first = made->operand[made->inputs];
    sbp_run *run = made->run;
    if (!run->origin) {
        run->origin = SBP_NEW(e->im->keep, sbp_origin, 1);
        *run->origin = origin_of(e->im, run->node);
    }
    sbp_op op = {.def = made->def,
                 .attr = made->attr,
                 .origin = run->origin,
                 .implementation = run->implementation};
    const char *name = first->name ? first->name
                                   : sbp_print(e->im->arena, "%s%s.%s", run->scope->prefix,
                                               run->node->name, made->def->name);
    for (int i = 0; i < made->inputs; i++) {
        if (!made->operand[i]->tensor)
            SBP_TRY(emit_source(e, made->operand[i], name, err));
        op.tensor[i] = made->operand[i]->tensor - 1;
    }
    op.name = unique(e, name);
    sbp_status status = sbp_graph_add_op(e->graph, op, made->inputs, &first->shape, err);
    if (status != SBP_OK)
        return sbp_error_at(sbp_where(e->im->arena, e->im->file->path, run->node->line),
                            sbp_error_at(name, status, err), err);
    for (int o = made->inputs; o < made->operands; o++)
        made->operand[o]->tensor = e->graph->tensors.count - made->operands + o + 1;
    return SBP_OK;
}

static bool needs_no_op(const sbp_expr *x)
{
    return x->tensor || !x->depends || !x->made_by;
}

static sbp_status emit_with_ancestry(emitter *e, sbp_expr *x, sbp_error *err)
{
    const sbp_applications order = sbp_expr_ancestry(e->im, x, needs_no_op);
    for (int i = 0; i < order.count; i++)
        SBP_TRY(emit_op(e, order.at[i], err));
    return SBP_OK;
}

static void need(const sbp_expr *x)
{
    if (x && !needs_no_op(x))
        x->made_by->visit = NEEDED;
}

/* Inputs come first, in the file's order. */
static sbp_status emit_inputs(emitter *e, sbp_import *out, sbp_error *err)
{
    for (int r = 0; r < e->im->runs.count; r++) {
        const sbp_run *run = e->im->runs.at[r];
        for (int o = 0; run->node->kind == SBP_FILE_INPUT && o < run->node->outputs.count; o++) {
            sbp_expr *x = run->output[o];
            if (x->fault)
                continue;
            if (!x->name)
                return SBP_BAD_INPUT(err, "an input of the model has no name; export it again");
            *SBP_PUSH(e->im->keep, out->inputs) = port_of(e->im, x->name, x);
            if (run->is_needed && x->depends)
                SBP_TRY(emit_source(e, x, NULL, err));
        }
    }
    return SBP_OK;
}

static void enter_layer(emitter *e, int layer)
{
    if (layer == e->layer)
        return;
    if (e->layer && e->first_op < e->graph->ops.count)
        sbp_graph_end_layer(e->graph, e->first_op);
    e->layer = layer;
    e->first_op = e->graph->ops.count;
}

/* A module's executor shards them too. */
static sbp_status emit_unused_weights(emitter *e, sbp_error *err)
{
    for (int r = 0; r < e->im->runs.count && e->im->file->is_module; r++) {
        sbp_expr *x = e->im->runs.at[r]->output[0];
        if (x->kind == SBP_FILE_VARIABLE && x->depends && !x->tensor)
            SBP_TRY(emit_source(e, x, NULL, err));
    }
    return SBP_OK;
}

static sbp_status emit_all(emitter *e, const sbp_results *results, sbp_error *err)
{
    const sbp_applications all = e->im->applications;
    need(results->loss);
    for (int i = 0; i < results->outputs.count; i++)
        need(results->outputs.at[i].expr);
    for (int i = 0; i < results->updates.count; i++)
        need(results->updates.at[i].expr);
    for (int a = all.count - 1; a >= 0; a--)
        for (int i = 0; all.at[a]->visit == NEEDED && i < all.at[a]->inputs; i++)
            need(all.at[a]->operand[i]);
    for (int a = 0; a < all.count; a++) {
        sbp_expr *x = all.at[a]->operand[all.at[a]->inputs];
        if (all.at[a]->visit != NEEDED || x->depends == SBP_ON_WEIGHTS)
            continue;
        enter_layer(e, all.at[a]->run->node->layer);
        SBP_TRY(emit_with_ancestry(e, x, err));
    }
    enter_layer(e, 0);
    for (int i = 0; i < results->outputs.count; i++) {
        sbp_expr *x = results->outputs.at[i].expr;
        SBP_TRY(emit_with_ancestry(e, x, err));
        if (x->tensor)
            e->graph->tensors.at[x->tensor - 1].is_output = true;
    }
    return results->loss ? emit_with_ancestry(e, results->loss, err) : SBP_OK;
}

static void warn(sbp_import *out, const sbp_importer *im, const char *line)
{
    *SBP_PUSH(im->keep, out->warnings) = sbp_name_copy(im->keep, line);
}

static void take_stock(sbp_import *out, const sbp_importer *im)
{
    const char *mismatch = NULL;
    int mismatches = 0;
    for (int r = 0; r < im->runs.count; r++) {
        const sbp_run *run = im->runs.at[r];
        if (run->node->kind != SBP_FILE_OP)
            continue;
        out->nodes++;
        out->folded += run->is_needed && !run->origin;
        if (!run->is_needed)
            *SBP_PUSH(im->keep, out->left_out) = origin_of(im, run->node);
        if (run->mismatch && mismatches++ == 0)
            mismatch = run->mismatch;
    }
    out->records = im->records;
    const char *more =
        mismatches > 1 ? sbp_print(im->arena, " (and %d more differ)", mismatches - 1) : "";
    if (mismatch)
        warn(out, im,
             sbp_print(im->arena, "%s records %s%s; the plan has the inferred shapes",
                       im->file->path, mismatch, more));
    if (out->left_out.count)
        warn(out, im,
             sbp_print(im->arena,
                       "%s: no result needs %s of its %s nodes, such as %s, so they are left out; "
                       "sbp inspect --names lists them",
                       im->file->path, sbp_count_text(out->left_out.count).text,
                       sbp_count_text(out->nodes).text, out->left_out.at[0].name));
}

static sbp_status build(sbp_import *out, sbp_arena *scratch, sbp_arena *keep,
                        const sbp_model_file *file, const sbp_import_options *options,
                        sbp_error *err)
{
    sbp_importer *im = NULL;
    sbp_results results;
    SBP_TRY(sbp_importer_walk(&im, scratch, keep, file, options, err));
    SBP_TRY(sbp_results_find(&results, im, err));
    emitter e = {
        .im = im, .graph = out->graph, .repeats.arena = im->arena, .batch = find_batch(im)};
    for (int i = results.outputs.count - 1; i >= 0; i--)
        if (results.outputs.at[i].expr->made_by)
            results.outputs.at[i].expr->name = results.outputs.at[i].name;
    SBP_TRY(emit_inputs(&e, out, err));
    SBP_TRY(emit_all(&e, &results, err));
    SBP_TRY(emit_unused_weights(&e, err));
    for (int i = 0; !out->graph->ops.count && i < results.outputs.count; i++)
        if (!sbp_expr_elements(results.outputs.at[i].expr))
            return SBP_BAD_INPUT(err, "%s: the result %s has shape %s, and so no elements%s",
                                 file->path, results.outputs.at[i].name,
                                 sbp_shape_text(&results.outputs.at[i].expr->shape).text,
                                 options->inputs.count ? "; check model.inputs" : "");
    if (!out->graph->ops.count)
        return SBP_BAD_INPUT(
            err, "%s computes nothing from its inputs; name its results in model.outputs",
            file->path);
    out->graph->loss = results.loss ? results.loss->tensor - 1 : -1;
    out->graph->updates = results.updates.count;
    for (int i = 0; i < results.outputs.count; i++)
        *SBP_PUSH(keep, out->outputs) =
            port_of(im, results.outputs.at[i].name, results.outputs.at[i].expr);
    take_stock(out, im);
    if (results.warning)
        warn(out, im, results.warning);
    return SBP_OK;
}

sbp_status sbp_import_graph(sbp_import *out, sbp_arena *arena, const sbp_model_file *file,
                            const sbp_import_options *options, sbp_error *err)
{
    enum { BASE_BYTES = 512 << 20, BYTES_PER_NODE = 32 << 10 };
    sbp_arena *scratch = sbp_arena_child(arena);
    double ration = BASE_BYTES + (double)BYTES_PER_NODE * file->graph.nodes.count;
    sbp_status status;
    *out = (sbp_import){.graph = sbp_graph_new(arena)};
    out->graph->is_imported = true;
    sbp_arena_ration(arena, ration);
    SBP_GUARD(status, arena, err, build(out, scratch, arena, file, options, err));
    sbp_arena_free(scratch);
    if (sbp_arena_end_ration(arena))
        return SBP_BAD_INPUT(err,
                             "%s: its calls and folded constants expand to more than %s; inline "
                             "its functions, and fold its constants, with the tool that made it",
                             file->path, sbp_bytes_text((int64_t)ration).text);
    return status;
}
