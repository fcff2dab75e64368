/* A node that no mapping suits follows the config's rule for its type. Without one it runs
 * replicated, if the file records its outputs' shapes. */
#include <string.h>

#include "models/import/mapping.h"

const sbp_op_def *sbp_own_rule(const sbp_importer *im)
{
    const char *type = im->run->node->type;
    return sbp_name_find(&im->options->rules, type);
}

sbp_expr *sbp_map_definition(sbp_importer *im, const sbp_op_def *def, const sbp_attrs *attrs,
                             const sbp_shape *to)
{
    sbp_expr_spec spec = {.def = def, .to = to, .attrs = attrs};
    for (int i = 0, count = 0; i < sbp_in_count(im); i++) {
        sbp_expr *x = sbp_in_optional(im, i);
        if (x && count == SBP_MAX_INPUTS)
            SBP_REFUSE(im, "an op has at most %d inputs", SBP_MAX_INPUTS);
        if (x)
            spec.input[count++] = x;
    }
    return sbp_out_made(im, sbp_expr_apply(im, &spec));
}

static const sbp_record *output_record(const sbp_importer *im, int index)
{
    return sbp_file_record(im->run->scope->graph, im->run->node->outputs.at[index]);
}

static const sbp_op_def *unknown_op(sbp_importer *im)
{
    const char *key = sbp_print(im->arena, "?%s", im->run->node->type);
    void **known = sbp_name_slot(&im->mappings, key);
    if (!*known)
        *known = (void *)sbp_op_unknown(im->keep, sbp_name_copy(im->keep, key + 1));
    return *known;
}

/* An op has one output and a few inputs, so a larger node becomes a chain. */
static void replicate(sbp_importer *im)
{
    sbp_expr_spec spec = {
        .def = unknown_op(im), .to = &(sbp_shape){0}, .attr = {{"type", SBP_FP32}}};
    sbp_dtype type = sbp_import_type(im, SBP_FP32);
    for (int i = 0, count = 0; i < sbp_in_count(im); i++) {
        sbp_expr *x = sbp_in_optional(im, i);
        if (!x || !sbp_expr_elements(x))
            continue;
        if (count == SBP_MAX_INPUTS) {
            spec.input[0] = sbp_expr_apply(im, &spec);
            memset(spec.input + 1, 0, sizeof spec.input - sizeof *spec.input);
            count = 1;
        }
        spec.input[count++] = x;
        if (i == 0)
            type = x->dtype;
    }
    for (int o = 0; o < sbp_out_count(im); o++) {
        const sbp_record *record = output_record(im, o);
        sbp_shape shape;
        if (!sbp_out_is_named(im, o) || !sbp_record_resolve(&shape, im, record))
            continue;
        spec.to = &shape;
        spec.attr[0].value =
            record->has_item ? sbp_import_type(im, sbp_item_type(record->item)) : type;
        sbp_out(im, o, sbp_expr_apply(im, &spec));
    }
}

void sbp_map_unknown(sbp_importer *im, void *why)
{
    const sbp_fault *cause = why;
    sbp_shape shape;
    bool is_recorded = sbp_out_count(im) && sbp_record_resolve(&shape, im, output_record(im, 0));
    memset(im->run->output, 0, (size_t)sbp_out_count(im) * sizeof(sbp_expr *));
    for (int i = 0; i < sbp_in_count(im); i++)
        sbp_in_optional(im, i);
    if (sbp_own_rule(im))
        sbp_out(im, 0, sbp_map_definition(im, sbp_own_rule(im), NULL, is_recorded ? &shape : NULL));
    else
        replicate(im);
    const char *type = im->run->node->type;
    const char *lack = sbp_print(
        im->arena,
        "%s, and %s; give its rule, as in --set 'model.rules={%s: \"...->...\"}' for an "
        "elementwise op (docs/importing.md)",
        cause->message,
        sbp_own_rule(im)  ? "its rule has too few outputs"
        : im->is_reshaped ? "the file's shapes are not for these inputs"
                          : "the file does not record the shape of an output that is needed",
        type);
    const sbp_fault *fault = sbp_fault_new(im, SBP_FAULT_ERROR, type, lack);
    bool has_any = false;
    for (int o = 0; o < sbp_out_count(im); o++)
        has_any |= im->run->output[o] != NULL;
    if (!has_any)
        sbp_importer_unwind(im, fault);
    for (int o = 0; o < sbp_out_count(im); o++)
        if (!im->run->output[o])
            sbp_out(im, o, sbp_expr_faulty(im, fault));
}
