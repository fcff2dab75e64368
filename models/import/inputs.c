/* The shapes of a model's inputs, from its file and from model.inputs. */
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "models/import/importer.h"

enum { SUGGESTED_BATCH = 8, SUGGESTED_EXTENT = 128, MOST_SUGGESTED = 12 };

static sbp_names input_names(const sbp_importer *im)
{
    sbp_names names = {0};
    for (int n = 0; n < im->file->graph.nodes.count; n++) {
        const sbp_file_node *node = &im->file->graph.nodes.at[n];
        for (int o = 0; node->kind == SBP_FILE_INPUT && o < node->outputs.count; o++)
            *SBP_PUSH(im->arena, names) = node->outputs.at[o];
    }
    return names;
}

sbp_text sbp_record_text(const sbp_record *record)
{
    sbp_text text = {"("};
    for (int d = 0; d < record->shape.dims; d++) {
        sbp_text_add(&text, d ? "," : "%s", "");
        if (record->shape.extent[d] >= 0)
            sbp_text_add(&text, "%" PRId64, record->shape.extent[d]);
        else
            sbp_text_add(&text, "%s", record->symbol[d] ? record->symbol[d] : "?");
    }
    sbp_text_add(&text, ")");
    return text;
}

static int64_t extent_in(const sbp_importer *im, const sbp_record *record, int dim)
{
    const char *symbol = record->symbol[dim];
    const int64_t *known = symbol ? sbp_name_find(&im->symbols, symbol) : NULL;
    return known ? *known : record->shape.extent[dim];
}

static bool fill_in(sbp_shape *out, const sbp_importer *im, const sbp_record *record)
{
    bool is_known = record->has_shape;
    *out = (sbp_shape){.dims = record->shape.dims};
    for (int d = 0; d < out->dims; d++)
        is_known &= (out->extent[d] = extent_in(im, record, d)) >= 0;
    return is_known;
}

bool sbp_record_resolve(sbp_shape *out, const sbp_importer *im, const sbp_record *record)
{
    return fill_in(out, im, record) && !im->is_reshaped;
}

static sbp_status check_shape(sbp_importer *im, const sbp_given_input *given, sbp_error *err)
{
    const sbp_record *record = sbp_file_record(&im->file->graph, given->name);
    if (record->has_shape && record->shape.dims != given->shape.dims)
        return SBP_BAD_INPUT(err, "%s: %s is %s in %s, so give it %d number%s and not %d",
                             given->where, given->name, sbp_record_text(record).text,
                             im->file->path, record->shape.dims, record->shape.dims == 1 ? "" : "s",
                             given->shape.dims);
    for (int d = 0; record->has_shape && d < given->shape.dims; d++) {
        int64_t fixed = record->shape.extent[d];
        im->is_reshaped |= fixed >= 0 && fixed != given->shape.extent[d];
        if (record->symbol[d] && !sbp_name_find(&im->symbols, record->symbol[d]))
            *sbp_name_slot(&im->symbols, record->symbol[d]) = (void *)&given->shape.extent[d];
    }
    return SBP_OK;
}

/* An input's name goes before a dimension's. */
static sbp_status check_given(sbp_importer *im, const sbp_given_input *given, sbp_names names,
                              sbp_error *err)
{
    sbp_nearest nearest = {.typed = given->name};
    sbp_text all = {0};
    bool is_symbol = false;
    for (int i = 0; i < names.count; i++) {
        const sbp_record *record = sbp_file_record(&im->file->graph, names.at[i]);
        if (strcmp(names.at[i], given->name) == 0)
            return check_shape(im, given, err);
        for (int d = 0; d < record->shape.dims; d++)
            is_symbol |= record->symbol[d] && strcmp(record->symbol[d], given->name) == 0;
    }
    if (is_symbol && !given->is_number)
        return SBP_BAD_INPUT(err, "%s: %s names a dimension, so give it one number", given->where,
                             given->name);
    if (is_symbol) {
        *sbp_name_slot(&im->symbols, given->name) = (void *)given->shape.extent;
        return SBP_OK;
    }
    for (int i = 0; i < names.count; i++) {
        sbp_nearest_offer(&nearest, names.at[i]);
        sbp_text_add(&all, "%s%s %s", i ? ", " : "", names.at[i],
                     sbp_record_text(sbp_file_record(&im->file->graph, names.at[i])).text);
    }
    if (!nearest.best)
        return SBP_BAD_INPUT(err, "%s: %s has no inputs", given->where, im->file->path);
    return SBP_BAD_INPUT(err, "%s: %s has no input %s; did you mean %s? It has %s", given->where,
                         im->file->path, given->name, nearest.best, all.text);
}

sbp_status sbp_inputs_check(sbp_importer *im, sbp_error *err)
{
    const sbp_names names = input_names(im);
    for (int i = 0; i < im->options->inputs.count; i++)
        SBP_TRY(check_given(im, &im->options->inputs.at[i], names, err));
    return SBP_OK;
}

sbp_expr *sbp_inputs_make(sbp_importer *im, const char *name)
{
    static const sbp_fault unsized = {.kind = SBP_FAULT_UNSIZED,
                                      .message = "an input has dynamic dimensions"};
    const sbp_record *record = sbp_file_record(im->run->scope->graph, name);
    sbp_shape shape;
    bool is_known = fill_in(&shape, im, record);
    for (int i = 0; i < im->options->inputs.count; i++) {
        const sbp_given_input *given = &im->options->inputs.at[i];
        if (strcmp(given->name, name) == 0) {
            shape = given->shape;
            is_known = true;
        }
    }
    sbp_expr *x = sbp_expr_leaf(im, SBP_FILE_INPUT, is_known ? shape : (sbp_shape){0},
                                sbp_item_type(record->item));
    x->record = record;
    x->fault = is_known ? NULL : &unsized;
    if (record->item == SBP_ITEM_OTHER) {
        const char *other = sbp_print(
            im->arena, "%s: the input %s is not a tensor of numbers in at most %d dimensions",
            im->file->path, name, SBP_MAX_DIMS);
        x->fault = sbp_fault_new(im, SBP_FAULT_IDLE, NULL, other);
    }
    return x;
}

/* A name that YAML and the shell read as it is, between the quotes of the suggestion. */
static const char *spelled(const sbp_importer *im, const char *name)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./-";
    return name[strspn(name, plain)] ? sbp_print(im->arena, "\"%s\"", name) : name;
}

bool sbp_symbol_is_batch(const char *symbol)
{
    return symbol && fnmatch("*[Bb][Aa][Tt][Cc][Hh]*", symbol, 0) == 0 && !strstr(symbol, "len");
}

static bool is_batch(const sbp_record *record, int dim)
{
    return dim == 0 || sbp_symbol_is_batch(record->symbol[dim]);
}

static const char *suggestion(const sbp_importer *im, const char *name, const sbp_record *record)
{
    sbp_shape shape;
    sbp_text extents = {0};
    fill_in(&shape, im, record);
    for (int d = 0; d < shape.dims; d++)
        sbp_text_add(&extents, "%s%" PRId64, d ? ", " : "",
                     shape.extent[d] >= 0  ? shape.extent[d]
                     : is_batch(record, d) ? SUGGESTED_BATCH
                                           : SUGGESTED_EXTENT);
    return sbp_print(im->arena, "%s: [%s]", spelled(im, name),
                     record->has_shape ? extents.text : "8, 128");
}

typedef struct {
    sbp_names inputs, by_input, by_symbol;
    sbp_map symbols;
    bool is_all_named;
} lack;

static void note_lack(lack *l, const sbp_importer *im, const char *name, const sbp_record *record)
{
    *SBP_PUSH(im->arena, l->inputs) =
        sbp_print(im->arena, "%s is %s", name,
                  record->has_shape ? sbp_record_text(record).text : "of any shape");
    *SBP_PUSH(im->arena, l->by_input) = suggestion(im, name, record);
    l->is_all_named &= record->has_shape;
    for (int d = 0; d < record->shape.dims; d++) {
        const char *symbol = record->symbol[d];
        if (extent_in(im, record, d) >= 0)
            continue;
        l->is_all_named &= symbol != NULL;
        void **seen = symbol ? sbp_name_slot(&l->symbols, symbol) : NULL;
        if (!seen || *seen)
            continue;
        *seen = l;
        *SBP_PUSH(im->arena, l->by_symbol) =
            sbp_print(im->arena, "%s: %d", spelled(im, symbol),
                      is_batch(record, d)                              ? SUGGESTED_BATCH
                      : strstr(symbol, "past") && !strchr(symbol, '+') ? 0
                                                                       : SUGGESTED_EXTENT);
    }
}

static const char *joined(const sbp_importer *im, sbp_names names, int most)
{
    const char *text = "";
    for (int i = 0; i < names.count && i <= most; i++)
        text = sbp_print(im->arena, "%s%s%s", text, i ? ", " : "", i < most ? names.at[i] : "...");
    return text;
}

sbp_status sbp_inputs_refuse(const sbp_importer *im, sbp_error *err)
{
    lack l = {.symbols.arena = im->arena, .is_all_named = true};
    for (int r = 0; r < im->runs.count; r++) {
        const sbp_run *run = im->runs.at[r];
        bool is_input = run->is_needed && run->node->kind == SBP_FILE_INPUT;
        for (int o = 0; is_input && o < run->node->outputs.count; o++) {
            const sbp_expr *x = run->output[o];
            if (x->fault && x->fault->kind == SBP_FAULT_UNSIZED)
                note_lack(&l, im, run->node->outputs.at[o], x->record);
        }
    }
    bool by_symbol = l.is_all_named && l.by_input.count > 3;
    sbp_names missing = by_symbol ? l.by_symbol : l.by_input;
    bool is_all = missing.count <= MOST_SUGGESTED;
    if (!is_all)
        missing.count = MOST_SUGGESTED;
    return SBP_BAD_INPUT(err,
                         "%s has dynamic dimensions: %s; give them in model.inputs, with your own "
                         "sizes in place of these%s:\n  --set 'model.inputs={%s}'",
                         im->file->path, joined(im, l.inputs, 4),
                         is_all ? "" : " (the next run lists the rest)",
                         joined(im, missing, MOST_SUGGESTED));
}
