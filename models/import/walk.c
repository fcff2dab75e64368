/* Maps a file's nodes in its own order, but each after those that it reads. */
#include <fnmatch.h>

#include "models/import/mapping.h"

enum { DEEPEST_CALL = 64 };

static const char *full_type(sbp_importer *im, const sbp_file_node *node)
{
    return node->domain ? sbp_print(im->arena, "%s.%s", node->domain, node->type) : node->type;
}

static sbp_expr *map_call(sbp_importer *im)
{
    return sbp_inline(im, sbp_function(im, full_type(im, im->run->node)), 0);
}

static const sbp_mapping *find_mapping(sbp_importer *im, const sbp_file_node *node)
{
    static const sbp_mapping call = {.map = map_call};
    static const sbp_mapping none;
    const char *type = full_type(im, node);
    void **known = sbp_name_slot(&im->mappings, type);
    for (const sbp_mapping *const *table = im->file->mappings; *table && !*known; table++)
        for (const sbp_mapping *row = *table; row->map && !*known; row++)
            for (int t = 0; t < SBP_COUNT(row->types) && row->types[t]; t++)
                if (fnmatch(row->types[t], type, 0) == 0)
                    *known = (void *)row;
    if (!*known)
        *known = (void *)(sbp_name_find(&im->file->functions, type) ? &call : &none);
    return *known == &none ? NULL : *known;
}

/* One stored float is mostly a scale or a bound. It is a parameter if it is named as one. */
static sbp_file_kind stored_kind(const sbp_importer *im, const sbp_file_node *node)
{
    if (node->kind == SBP_FILE_WEIGHT && !sbp_dtype_is_integer(sbp_item_type(node->stored->item)) &&
        (fnmatch("*bias", node->name, 0) == 0 || fnmatch("*weight", node->name, 0) == 0))
        return SBP_FILE_VARIABLE;
    return node->kind == SBP_FILE_CONSTANT && !im->has_weights ? SBP_FILE_WEIGHT : node->kind;
}

static void map_node(sbp_importer *im, void *unused)
{
    sbp_run *run = im->run;
    const sbp_file_node *node = run->node;
    (void)unused;
    for (int i = 0; i < node->after.count; i++) {
        const sbp_scope_slot *slot = sbp_importer_slot(run->scope, node->after.at[i]);
        if (slot && slot->expr && slot->run && slot->run->is_dead)
            sbp_importer_unwind(im, slot->expr->fault);
    }
    if (node->kind == SBP_FILE_INPUT)
        for (int o = 0; o < node->outputs.count; o++)
            sbp_out(im, o, sbp_inputs_make(im, node->outputs.at[o]));
    else if (node->kind != SBP_FILE_OP)
        sbp_out(im, 0, sbp_expr_stored(im, stored_kind(im, node), node->stored));
    else if (!run->mapping)
        SBP_DECLINE(im, "sbp does not know this op");
    else if (im->file->version < run->mapping->since)
        SBP_DECLINE(im, "sbp maps this op from opset %d on; export the model with a later opset",
                    run->mapping->since);
    else
        sbp_out(im, 0, run->mapping->map(im));
    if (node->is_frozen && node->kind == SBP_FILE_VARIABLE)
        run->output[0]->is_frozen = true;
    for (int o = 0; o < node->outputs.count; o++)
        if (!run->output[o] && sbp_out_is_named(im, o)) {
            const char *lack =
                sbp_print(im->arena, "%s: %s (%s): sbp does not compute output %d of this op",
                          im->file->path, node->name, node->type, o);
            run->output[o] =
                sbp_expr_faulty(im, sbp_fault_new(im, SBP_FAULT_ERROR, node->type, lack));
        }
}

static void compare_record(sbp_importer *im, const char *name, const sbp_expr *x)
{
    const sbp_record *record = sbp_file_record(im->run->scope->graph, name);
    if (!record->has_shape || im->is_reshaped || x->fault || im->run->node->kind != SBP_FILE_OP)
        return;
    bool agrees = record->shape.dims == x->shape.dims;
    for (int d = 0; agrees && d < x->shape.dims; d++)
        agrees = record->shape.extent[d] < 0 || record->shape.extent[d] == x->shape.extent[d];
    im->records++;
    if (!agrees)
        im->run->mismatch = sbp_print(im->arena, "%s as %s, and its inputs make it %s", name,
                                      sbp_record_text(record).text, sbp_shape_text(&x->shape).text);
}

static void need_all_inputs(sbp_importer *im)
{
    const sbp_names *inputs = &im->run->node->inputs;
    for (int i = 0; i < inputs->count; i++) {
        const sbp_scope_slot *slot = sbp_importer_slot(im->run->scope, inputs->at[i]);
        if (slot && slot->run)
            *SBP_PUSH(im->arena, im->run->needs) = slot->run;
    }
}

static void finish_run(sbp_importer *im, sbp_run *run)
{
    const sbp_names *outputs = &run->node->outputs;
    sbp_run *outer = im->run;
    im->run = run;
    run->output = SBP_NEW(im->arena, sbp_expr *, outputs->count + 1);
    run->mapping = run->node->kind == SBP_FILE_OP ? find_mapping(im, run->node) : NULL;
    const sbp_fault *fault = sbp_importer_try(im, map_node, NULL);
    if (fault && fault->kind == SBP_FAULT_UNKNOWN)
        fault = sbp_importer_try(im, sbp_map_unknown, (void *)fault);
    run->is_dead = fault && fault->kind == SBP_FAULT_DEAD;
    if (fault)
        need_all_inputs(im);
    for (int o = 0; fault && o <= outputs->count; o++)
        run->output[o] = sbp_expr_faulty(im, fault);
    for (int o = 0; o < outputs->count; o++) {
        sbp_expr *x = run->output[o];
        if (!sbp_out_is_named(im, o))
            continue;
        if (!x->name)
            x->name = sbp_print(im->arena, "%s%s", run->scope->prefix, outputs->at[o]);
        sbp_scope_slot *slot = sbp_importer_slot(run->scope, outputs->at[o]);
        slot->expr = x;
        compare_record(im, outputs->at[o], x);
    }
    if (run->mapping && run->mapping->updates)
        *SBP_PUSH(im->arena, im->updates) = run;
    im->run = outer;
}

/* The next node that `run` reads and that has not been started, or NULL. */
static sbp_run *next_needed(sbp_run *run)
{
    const sbp_file_node *node = run->node;
    while (run->next_input < node->inputs.count + node->after.count) {
        int i = run->next_input++;
        const sbp_scope_slot *slot = sbp_importer_slot(
            run->scope,
            i < node->inputs.count ? node->inputs.at[i] : node->after.at[i - node->inputs.count]);
        if (slot && slot->run && !slot->run->is_started)
            return slot->run;
    }
    return NULL;
}

static void run_with_inputs(sbp_importer *im, sbp_run *first)
{
    sbp_runs path = {0};
    for (sbp_run *next = first->is_started ? NULL : first; next || path.count;) {
        if (next) {
            next->is_started = true;
            *SBP_PUSH(im->arena, path) = next;
        }
        if (!(next = next_needed(path.at[path.count - 1])))
            finish_run(im, path.at[--path.count]);
    }
}

static sbp_status declare(sbp_importer *im, sbp_import_scope *scope, const char *name,
                          sbp_scope_slot slot, sbp_error *err)
{
    void **place = sbp_name_slot(&scope->slots, name);
    if (*place)
        return SBP_BAD_INPUT(err, "two tensors are named %s", name);
    *place = sbp_copy(im->arena, &slot, sizeof slot);
    return SBP_OK;
}

static sbp_status walk(sbp_importer *im, sbp_import_scope *scope, sbp_error *err)
{
    const sbp_file_graph *graph = scope->graph;
    sbp_run *runs = SBP_NEW(im->arena, sbp_run, graph->nodes.count);
    for (int n = 0; n < graph->nodes.count; n++) {
        const sbp_file_node *node = &graph->nodes.at[n];
        runs[n] = (sbp_run){.node = node, .scope = scope};
        *SBP_PUSH(im->arena, im->runs) = &runs[n];
        for (int o = 0; o < node->outputs.count; o++)
            if (*node->outputs.at[o])
                SBP_TRY(
                    declare(im, scope, node->outputs.at[o], (sbp_scope_slot){NULL, &runs[n]}, err));
    }
    for (int n = 0; n < graph->nodes.count; n++)
        run_with_inputs(im, &runs[n]);
    return SBP_OK;
}

sbp_expr *sbp_inline(sbp_importer *im, const sbp_file_graph *graph, int first)
{
    sbp_run *run = im->run;
    sbp_import_scope *scope = SBP_NEW(im->arena, sbp_import_scope, 1);
    sbp_error err;
    if (!graph || graph->outputs.count < sbp_out_count(im) || !graph->outputs.count)
        SBP_REFUSE(im, "its body is missing, or has too few outputs");
    if (run->scope->depth >= DEEPEST_CALL)
        SBP_REFUSE(im, "its calls nest more than %d deep", DEEPEST_CALL);
    bool is_branch = !graph->inputs.count && run->mapping->map != map_call;
    *scope = (sbp_import_scope){
        .graph = graph,
        .slots = {.arena = im->arena},
        .outer = is_branch ? run->scope : NULL,
        .caller = is_branch ? run->scope->caller : run,
        .prefix = is_branch ? run->scope->prefix
                            : sbp_print(im->arena, "%s%s/", run->scope->prefix, run->node->name),
        .depth = run->scope->depth + 1};
    for (int i = 0; i < graph->inputs.count; i++) {
        const sbp_scope_slot *given = NULL;
        if (first + i < sbp_in_count(im))
            given = sbp_importer_slot(run->scope, run->node->inputs.at[first + i]);
        if (declare(im, scope, graph->inputs.at[i], given ? *given : (sbp_scope_slot){0}, &err) !=
            SBP_OK)
            SBP_REFUSE(im, "%s", err.message);
    }
    if (walk(im, scope, &err) != SBP_OK)
        SBP_REFUSE(im, "%s", err.message);
    for (int o = 0; o < sbp_out_count(im); o++) {
        const sbp_scope_slot *slot = sbp_importer_slot(scope, graph->outputs.at[o]);
        if (!slot || !slot->expr)
            SBP_REFUSE(im, "nothing in its body makes %s", graph->outputs.at[o]);
        if (slot->run)
            *SBP_PUSH(im->arena, run->needs) = slot->run;
        sbp_out(im, o, slot->expr);
    }
    return run->output[0];
}

sbp_status sbp_importer_walk(sbp_importer **out, sbp_arena *arena, sbp_arena *keep,
                             const sbp_model_file *file, const sbp_import_options *options,
                             sbp_error *err)
{
    sbp_importer *im = *out = SBP_NEW(arena, sbp_importer, 1);
    *im = (sbp_importer){.arena = arena, .keep = keep, .file = file, .options = options};
    im->mappings.arena = im->attrs.arena = im->symbols.arena = arena;
    im->top = (sbp_import_scope){.graph = &file->graph, .slots = {.arena = arena}, .prefix = ""};
    for (int n = 0; n < file->graph.nodes.count; n++) {
        const sbp_file_node *node = &file->graph.nodes.at[n];
        im->has_weights |= node->kind >= SBP_FILE_VARIABLE ||
                           (node->kind == SBP_FILE_WEIGHT &&
                            !sbp_dtype_is_integer(sbp_item_type(node->stored->item)));
    }
    SBP_TRY(sbp_inputs_check(im, err));
    return sbp_error_at(file->path, walk(im, &im->top, err), err);
}
