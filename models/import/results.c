/* Finds what a step computes: the outputs, the updates, and in training the loss. */
#include <string.h>

#include "models/import/importer.h"

static void mark_needed(sbp_importer *im, sbp_run *root)
{
    sbp_runs open = {0};
    for (*SBP_PUSH(im->arena, open) = root; open.count;) {
        sbp_run *run = open.at[--open.count];
        if (!run || run->is_needed)
            continue;
        run->is_needed = true;
        for (int i = 0; i < run->needs.count; i++)
            *SBP_PUSH(im->arena, open) = run->needs.at[i];
    }
}

static bool is_passed_over(const sbp_expr *x)
{
    return x->fault && (x->fault->kind == SBP_FAULT_IDLE || x->fault->kind == SBP_FAULT_DEAD);
}

static sbp_status find_slot(const sbp_scope_slot **out, const sbp_importer *im, const char *name,
                            const char *where, sbp_error *err)
{
    if ((*out = sbp_importer_slot(&im->top, name)))
        return SBP_OK;
    sbp_nearest nearest = {.typed = name};
    for (int n = 0; n < im->file->graph.nodes.count; n++)
        for (int o = 0; o < im->file->graph.nodes.at[n].outputs.count; o++)
            sbp_nearest_offer(&nearest, im->file->graph.nodes.at[n].outputs.at[o]);
    return SBP_BAD_INPUT(err, "%s: no node makes the tensor %s; the nearest is %s", where, name,
                         nearest.best ? nearest.best : "none");
}

static sbp_status add_outputs(sbp_results *out, sbp_importer *im, sbp_names names, bool are_guesses,
                              const char *where, sbp_error *err)
{
    for (int i = 0; i < names.count; i++) {
        const sbp_scope_slot *slot = NULL;
        SBP_TRY(find_slot(&slot, im, names.at[i], where, err));
        const sbp_expr *x = slot->expr;
        bool is_result = x->kind == SBP_FILE_OP && !is_passed_over(x) &&
                         (x->fault || (x->depends & SBP_ON_INPUTS && !x->made_by->def->updates));
        if (are_guesses && !is_result)
            continue;
        *SBP_PUSH(im->arena, out->outputs) = (sbp_result){names.at[i], slot->expr};
        mark_needed(im, slot->run);
    }
    return SBP_OK;
}

static sbp_status find_roots(sbp_results *out, sbp_importer *im, sbp_error *err)
{
    const sbp_import_options *options = im->options;
    const sbp_model_file *file = im->file;
    if (file->is_module)
        return add_outputs(out, im, file->graph.outputs, false, file->path, err);
    if (options->loss)
        return add_outputs(
            out, im, (sbp_names){.at = (const char **)&options->loss, .count = 1, .capacity = 1},
            false, options->training_where, err);
    if (options->outputs.count)
        return add_outputs(out, im, options->outputs, false, options->outputs_where, err);
    for (int u = 0; u < im->updates.count; u++) {
        sbp_run *run = im->updates.at[u];
        if (is_passed_over(run->output[0]))
            continue;
        *SBP_PUSH(im->arena, out->updates) = (sbp_result){run->node->name, run->output[0]};
        mark_needed(im, run);
    }
    SBP_TRY(add_outputs(out, im, file->graph.outputs, file->guesses_outputs, file->path, err));
    return out->updates.count ? SBP_OK
                              : add_outputs(out, im, file->spare_outputs, true, file->path, err);
}

/* The other types that would stop the import, once this fault is mended. */
static sbp_text other_unknowns(const sbp_importer *im, const sbp_fault *fault)
{
    sbp_text text = {0};
    sbp_map seen = {.arena = im->arena};
    for (int r = 0; r < im->runs.count; r++) {
        const sbp_run *run = im->runs.at[r];
        const char *type = run->node->type;
        if (!run->is_needed || run->mapping || run->node->kind != SBP_FILE_OP ||
            (fault->type && strcmp(type, fault->type) == 0) ||
            sbp_name_find(&im->options->rules, type))
            continue;
        void **is_listed = sbp_name_slot(&seen, type);
        if (!*is_listed)
            sbp_text_add(&text, "%s%s", text.text[0] ? ", " : "\nAlso unknown: ", type);
        *is_listed = &seen;
    }
    return text;
}

static sbp_status check(const sbp_importer *im, const char *name, const sbp_expr *x, sbp_error *err)
{
    if (!x->fault)
        return SBP_OK;
    if (x->fault->kind == SBP_FAULT_UNSIZED)
        return sbp_inputs_refuse(im, err);
    if (is_passed_over(x))
        return SBP_BAD_INPUT(err, "%s cannot be planned: %s", name, x->fault->message);
    return SBP_BAD_INPUT(err, "%s%s", x->fault->message, other_unknowns(im, x->fault).text);
}

/* A sum of squares, since a loss that is linear would spare the outputs their reductions. */
static void make_loss(sbp_importer *im, void *results)
{
    sbp_results *out = results;
    if (out->loss) { /* one element, with dimensions around it */
        out->loss = SBP_APPLY(im, "sum", {out->loss});
        return;
    }
    for (int i = 0; i < out->outputs.count; i++) {
        sbp_expr *x = out->outputs.at[i].expr;
        if (!sbp_dtype_is_integer(x->dtype) && x->depends & SBP_ON_WEIGHTS)
            out->loss =
                sbp_expr_add(im, out->loss, SBP_APPLY(im, "sum", {sbp_expr_with(im, "pow", x, 2)}));
    }
}

static sbp_status find_loss(sbp_results *out, sbp_importer *im, sbp_error *err)
{
    static const sbp_file_node node = {.name = "loss", .type = "loss"};
    const char *where = im->options->training_where;
    int scalars = 0;
    if (out->updates.count)
        return SBP_BAD_INPUT(
            err,
            "%s: %s updates its own weights, so it is planned as it stands; remove the key, "
            "or name its loss in model.loss to plan only the forward pass from it",
            where, im->file->path);
    for (int i = 0; i < out->outputs.count; i++) {
        sbp_expr *x = out->outputs.at[i].expr;
        if (sbp_expr_elements(x) == 1 && !sbp_dtype_is_integer(x->dtype) && x->made_by) {
            out->loss = x;
            scalars++;
        }
    }
    if (scalars == 1 && out->loss->shape.dims == 0)
        return SBP_OK;
    if (im->options->loss && !scalars)
        return SBP_BAD_INPUT(err,
                             "%s: %s has shape %s, and a loss is one float that an op makes; "
                             "set model.training alone to minimise the outputs' squares",
                             where, im->options->loss,
                             sbp_shape_text(&out->outputs.at[0].expr->shape).text);
    if (scalars != 1)
        out->loss = NULL;
    im->run = sbp_copy(im->arena, &(sbp_run){.node = &node, .scope = &im->top}, sizeof(sbp_run));
    if (sbp_importer_try(im, make_loss, out) || !out->loss)
        return SBP_BAD_INPUT(err, "%s: no output of %s depends on a weight, so nothing is trained",
                             where, im->file->path);
    out->loss->name = "loss";
    if (scalars != 1)
        out->warning = "model.loss is not set; assuming a sum of the outputs' squares";
    return SBP_OK;
}

sbp_status sbp_results_find(sbp_results *out, sbp_importer *im, sbp_error *err)
{
    *out = (sbp_results){0};
    SBP_TRY(find_roots(out, im, err));
    for (int r = 0; im->file->is_typed && r < im->runs.count; r++)
        SBP_TRY(check(im, im->runs.at[r]->node->name, im->runs.at[r]->output[0], err));
    for (int i = 0; i < out->outputs.count; i++)
        SBP_TRY(check(im, out->outputs.at[i].name, out->outputs.at[i].expr, err));
    for (int i = 0; i < out->updates.count; i++)
        SBP_TRY(check(im, out->updates.at[i].name, out->updates.at[i].expr, err));
    for (int i = 0; i < out->outputs.count && im->file->loss; i++)
        if (strcmp(out->outputs.at[i].name, im->file->loss) == 0 &&
            out->outputs.at[i].expr->made_by && !out->outputs.at[i].expr->shape.dims)
            out->loss = out->outputs.at[i].expr;
    return im->options->trains && !im->file->is_module ? find_loss(out, im, err) : SBP_OK;
}
