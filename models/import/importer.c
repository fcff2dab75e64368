/* What all of the import stands on: faults, and the tensors of a scope. */
#include "models/import/importer.h"

#include "formats/value.h"

_Noreturn void sbp_importer_unwind(sbp_importer *im, const sbp_fault *fault)
{
    im->fault = fault;
    longjmp(*im->exit, 1);
}

const sbp_fault *sbp_fault_new(sbp_importer *im, sbp_fault_kind kind, const char *type,
                               const char *message)
{
    sbp_fault *fault = SBP_NEW(im->arena, sbp_fault, 1);
    *fault = (sbp_fault){.kind = kind, .message = message, .type = type};
    return fault;
}

sbp_expr *sbp_expr_faulty(sbp_importer *im, const sbp_fault *fault)
{
    sbp_expr *x = SBP_NEW(im->arena, sbp_expr, 1);
    x->fault = fault;
    return x;
}

_Noreturn void sbp_import_fail(sbp_importer *im, sbp_fault_kind kind, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    sbp_text cause;
    vsnprintf(cause.text, sizeof cause.text, format, args);
    va_end(args);
    const sbp_file_node *node = im->run->node;
    const char *message =
        sbp_print(im->arena, "%s: %s (%s): %s", sbp_where(im->arena, im->file->path, node->line),
                  node->name, node->type, cause.text);
    sbp_importer_unwind(im, sbp_fault_new(im, kind, node->type, message));
}

const sbp_fault *sbp_importer_try(sbp_importer *im, void (*work)(sbp_importer *, void *),
                                  void *context)
{
    jmp_buf own;
    jmp_buf *outer = im->exit;
    sbp_run *run = im->run;
    im->exit = &own;
    if (setjmp(own) == 0) {
        work(im, context);
        im->fault = NULL;
    }
    im->exit = outer;
    im->run = run;
    return im->fault;
}

sbp_scope_slot *sbp_importer_slot(const sbp_import_scope *scope, const char *tensor)
{
    sbp_scope_slot *slot = sbp_name_find(&scope->slots, tensor);
    return slot || !scope->outer ? slot : sbp_importer_slot(scope->outer, tensor);
}

const char *sbp_sizes_hint(const sbp_importer *im)
{
    return im->file->is_typed ? ""
           : im->is_reshaped  ? "; the file fixes its inputs' shapes, and may not work with others"
           : im->options->inputs.count ? "; either the model does not take the sizes in "
                                         "model.inputs, or the file contradicts itself"
                                       : "; the file contradicts itself";
}
