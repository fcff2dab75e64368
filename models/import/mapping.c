#include <strings.h>

#include "models/import/mapping.h"

int sbp_in_count(const sbp_importer *im)
{
    return im->run->node->inputs.count;
}

static _Noreturn void refuse_stranger(sbp_importer *im, const char *name)
{
    const sbp_file_graph *graph = im->run->scope->graph;
    sbp_nearest nearest = {.typed = name};
    for (int n = 0; im->file->is_typed && n < graph->nodes.count; n++)
        sbp_nearest_offer(&nearest, graph->nodes.at[n].name);
    SBP_REFUSE(im, "nothing makes its input %s%s%s%s", name, nearest.best ? "; did you mean " : "",
               nearest.best ? nearest.best : "", nearest.best ? "?" : "");
}

sbp_expr *sbp_in_unchecked(sbp_importer *im, int index)
{
    sbp_run *run = im->run;
    const char *name = index >= 0 && index < sbp_in_count(im) ? run->node->inputs.at[index] : "";
    const sbp_scope_slot *slot = sbp_importer_slot(run->scope, name);
    if (!*name || (slot && !slot->run && !slot->expr))
        return NULL;
    if (!slot)
        refuse_stranger(im, name);
    if (!slot->expr)
        SBP_REFUSE(im, "it reads %s, which depends on its own output", name);
    *SBP_PUSH(im->arena, run->needs) = slot->run;
    return slot->expr;
}

sbp_expr *sbp_in_optional(sbp_importer *im, int index)
{
    sbp_expr *x = sbp_in_unchecked(im, index);
    if (x && x->fault)
        sbp_importer_unwind(im, x->fault);
    return x;
}

sbp_expr *sbp_in(sbp_importer *im, int index)
{
    sbp_expr *x = sbp_in_optional(im, index);
    if (!x)
        SBP_REFUSE(im, "input %d is missing", index);
    return x;
}

sbp_expr **sbp_in_range(sbp_importer *im, int first, int count)
{
    sbp_expr **all = SBP_NEW(im->arena, sbp_expr *, sbp_max(1, count));
    for (int i = 0; i < sbp_max(1, count); i++)
        all[i] = sbp_in(im, first + i);
    return all;
}

sbp_numbers sbp_in_numbers(sbp_importer *im, int index)
{
    sbp_expr *x = sbp_in_optional(im, index);
    return x ? sbp_expr_numbers(im, x) : (sbp_numbers){0};
}

sbp_shape sbp_in_shape(sbp_importer *im, int index)
{
    return sbp_shape_from(im, sbp_expr_numbers(im, sbp_in(im, index)));
}

double sbp_in_number(sbp_importer *im, int index, double fallback)
{
    sbp_expr *x = sbp_in_optional(im, index);
    return x ? sbp_expr_number(im, x) : fallback;
}

static const sbp_attribute *attribute_of(const sbp_run *run, const char *name)
{
    const sbp_attribute *own = run ? sbp_file_attribute(run->node, name) : NULL;
    if (!own || !own->reference)
        return own;
    const sbp_import_scope *function = run->scope;
    while (function->outer)
        function = function->outer;
    const sbp_attribute *given = attribute_of(function->caller, own->reference);
    return given ? given : sbp_file_attribute(&function->graph->defaults, own->reference);
}

const sbp_attribute *sbp_get_attribute(const sbp_importer *im, const char *name)
{
    return attribute_of(im->run, name);
}

sbp_numbers sbp_get_list(const sbp_importer *im, const char *name)
{
    const sbp_attribute *attribute = sbp_get_attribute(im, name);
    return attribute ? attribute->numbers : (sbp_numbers){0};
}

double sbp_get(const sbp_importer *im, const char *name, double fallback)
{
    sbp_numbers numbers = sbp_get_list(im, name);
    return numbers.count ? numbers.at[0] : fallback;
}

bool sbp_is_set(const sbp_importer *im, const char *name)
{
    return sbp_get(im, name, 0) != 0;
}

const char *sbp_get_text(const sbp_importer *im, const char *name, const char *fallback)
{
    const sbp_attribute *attribute = sbp_get_attribute(im, name);
    return attribute && attribute->text ? attribute->text : fallback;
}

bool sbp_get_is(const sbp_importer *im, const char *name, const char *text)
{
    return strcasecmp(sbp_get_text(im, name, ""), text) == 0;
}

sbp_item sbp_get_item(const sbp_importer *im, const char *name, sbp_item fallback)
{
    double item = sbp_get(im, name, fallback);
    return item >= 0 && item < SBP_ITEM_OTHER ? (sbp_item)item : SBP_ITEM_OTHER;
}

sbp_padding sbp_get_padding(const sbp_importer *im)
{
    return sbp_get_is(im, "auto_pad", "same_upper")   ? SBP_PADS_SAME_UPPER
           : sbp_get_is(im, "auto_pad", "same_lower") ? SBP_PADS_SAME_LOWER
                                                      : SBP_PADS_GIVEN;
}

sbp_numbers sbp_get_or_in(sbp_importer *im, const char *name, int index)
{
    return sbp_get_attribute(im, name) ? sbp_get_list(im, name) : sbp_in_numbers(im, index);
}

sbp_strides sbp_get_strides(sbp_importer *im, uint64_t (*mask)(sbp_importer *im, const char *name))
{
    return (sbp_strides){.starts = sbp_in_numbers(im, 1),
                         .stops = sbp_in_numbers(im, 2),
                         .steps = sbp_in_numbers(im, 3),
                         .from_start = mask(im, "begin_mask"),
                         .to_end = mask(im, "end_mask"),
                         .ellipsis = mask(im, "ellipsis_mask"),
                         .new_axis = mask(im, "new_axis_mask"),
                         .shrink = mask(im, "shrink_axis_mask")};
}

int sbp_out_count(const sbp_importer *im)
{
    return im->run->node->outputs.count;
}

bool sbp_out_is_named(const sbp_importer *im, int index)
{
    return index < sbp_out_count(im) && *im->run->node->outputs.at[index];
}

void sbp_out(sbp_importer *im, int index, sbp_expr *value)
{
    if (index == 0 || index < sbp_out_count(im))
        im->run->output[index] = value;
}

sbp_expr *sbp_out_all(sbp_importer *im, sbp_expr **values, int count)
{
    for (int o = 1; o < count; o++)
        sbp_out(im, o, values[o]);
    return values[0];
}

sbp_expr *sbp_out_made(sbp_importer *im, sbp_expr *first)
{
    sbp_application *made = first->made_by;
    return sbp_out_all(im, made->operand + made->inputs, made->operands - made->inputs);
}

const sbp_file_graph *sbp_function(sbp_importer *im, const char *name)
{
    const sbp_file_graph *graph = sbp_name_find(&im->file->functions, name);
    if (!graph)
        SBP_REFUSE(im, "the file has no function \"%s\"", name);
    return graph;
}

bool sbp_condition(sbp_importer *im, int index)
{
    sbp_expr *condition = sbp_in(im, index);
    if (condition->depends & ~(unsigned)SBP_ON_WEIGHTS ||
        (condition->stored && condition->stored->absence))
        SBP_REFUSE(im,
                   "the result depends on this control flow, whose condition %s is known only when "
                   "the model runs; export the model with the condition fixed",
                   condition->name);
    return sbp_expr_number(im, condition) != 0;
}
