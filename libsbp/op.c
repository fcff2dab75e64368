#include "libsbp/op.h"

#include <string.h>

#include "libsbp/ops/families.h"

static const sbp_op_def *const families[] = {
    sbp_elementwise_ops,   sbp_matrix_ops,   sbp_reduction_ops, sbp_attention_ops,
    sbp_scores_ops,        sbp_position_ops, sbp_function_ops,  sbp_movement_ops,
    sbp_indexing_ops,      sbp_axis_ops,     sbp_window_ops,    sbp_resize_ops,
    sbp_dot_attention_ops, sbp_expert_ops,   sbp_packed_ops,    sbp_recurrent_ops};

const sbp_op_def *sbp_op_at(int index)
{
    for (int f = 0; f < SBP_COUNT(families); f++)
        for (const sbp_op_def *def = families[f]; def->name; def++)
            if (index-- == 0)
                return def;
    return NULL;
}

sbp_status sbp_op_find(const sbp_op_def **out, const char *name, sbp_error *err)
{
    sbp_nearest nearest = {.typed = name};
    for (int f = 0; f < SBP_COUNT(families); f++)
        for (*out = families[f]; (*out)->name; ++*out)
            if (strcmp((*out)->name, name) == 0)
                return SBP_OK;
    *out = NULL;
    for (int i = 0; sbp_op_at(i); i++)
        sbp_nearest_offer(&nearest, sbp_op_at(i)->name);
    return SBP_BAD_INPUT(err, "there is no op \"%s\"; the nearest is %s, and docs/ops.md lists all",
                         name, nearest.best);
}

static double *list_in(sbp_attrs *attrs, int list)
{
    return attrs->slot + (sbp_attr_list(attrs->slot, list) - attrs->slot);
}

sbp_attrs sbp_attrs_default(const sbp_op_def *def)
{
    sbp_attrs attrs = {0};
    for (int a = 0; a < SBP_MAX_ATTRS; a++)
        attrs.slot[a] = def->attr[a].fallback;
    for (int l = 0; l < SBP_MAX_LISTS && def->list[l].name; l++)
        for (int i = 0; i < SBP_MAX_DIMS; i++)
            list_in(&attrs, l)[i] = def->list[l].fallback;
    return attrs;
}

static sbp_status store(double *slots, const sbp_attr_def *known, const double *values, int count,
                        sbp_error *err)
{
    for (int i = 0; i < count; i++) {
        if (!(values[i] >= known->least && values[i] <= known->most))
            return SBP_BAD_INPUT(err, "%s is %g; use %.7g to %.7g", known->name, values[i],
                                 known->least, known->most);
        slots[i] = values[i];
    }
    return SBP_OK;
}

sbp_status sbp_attrs_set(sbp_attrs *attrs, const sbp_op_def *def, const char *name,
                         const double *values, int count, sbp_error *err)
{
    const char *known[SBP_MAX_ATTRS + SBP_MAX_LISTS];
    int names = 0;
    for (int a = 0; a < SBP_MAX_ATTRS && def->attr[a].name; a++)
        if (strcmp(known[names++] = def->attr[a].name, name) == 0)
            return count == 1 ? store(&attrs->slot[a], &def->attr[a], values, 1, err)
                              : SBP_BAD_INPUT(err, "%s takes one number", name);
    for (int l = 0; l < SBP_MAX_LISTS && def->list[l].name; l++) {
        if (strcmp(known[names++] = def->list[l].name, name) != 0)
            continue;
        if (count < 0 || count > SBP_MAX_DIMS)
            return SBP_BAD_INPUT(err, "%s takes at most %d numbers", name, SBP_MAX_DIMS);
        list_in(attrs, l)[-1] = count;
        return store(list_in(attrs, l), &def->list[l], values, count, err);
    }
    sbp_text options = {0};
    for (int i = 0; i < names; i++)
        sbp_text_add_option(&options, i, names, known[i]);
    return SBP_BAD_INPUT(err, "%s has no attribute \"%s\"; %s%s", def->name, name,
                         names ? "use " : "it takes none", options.text);
}

const char *const *sbp_attr_words(const sbp_op_def *def, const char *name)
{
    for (int a = 0; a < SBP_MAX_ATTRS && def->attr[a].name; a++)
        if (strcmp(def->attr[a].name, name) == 0)
            return def->words[a];
    return NULL;
}

sbp_status sbp_attrs_set_word(sbp_attrs *attrs, const sbp_op_def *def, const char *name,
                              const char *word, sbp_error *err)
{
    int index = 0;
    SBP_TRY_AT(name, sbp_word_find(&index, sbp_attr_words(def, name), word, err), err);
    return sbp_attrs_set(attrs, def, name, &(double){index}, 1, err);
}

sbp_dtype sbp_op_output_type(const sbp_op_def *def, int output, const sbp_dtype *inputs, int count,
                             const double *attr)
{
    if (def->converts)
        return (sbp_dtype)attr[0];
    if (sbp_has(def->fp32_outputs | def->mask_outputs | def->index_outputs, output))
        return sbp_has(def->fp32_outputs, output)   ? SBP_FP32
               : sbp_has(def->mask_outputs, output) ? SBP_BYTES
                                                    : SBP_INT64;
    int chosen = -1;
    for (int i = 0; i < count; i++)
        if (!sbp_has(def->index_inputs, i) &&
            (chosen < 0 || sbp_dtype_is_integer(inputs[chosen]) > sbp_dtype_is_integer(inputs[i])))
            chosen = i;
    return chosen < 0 ? SBP_FP32 : inputs[chosen];
}

sbp_status sbp_operand_check(const sbp_shape *shape, bool may_be_empty, sbp_error *err)
{
    sbp_shape filled = *shape;
    for (int d = 0; may_be_empty && d < shape->dims && d < SBP_MAX_DIMS; d++)
        filled.extent[d] += filled.extent[d] == 0;
    return sbp_shape_check(&filled, err);
}

static sbp_status bind(sbp_rule *rule, const sbp_op_def *def, const sbp_shape *inputs, int count,
                       const sbp_shape *to, const double *attr, bool may_be_empty, sbp_error *err)
{
    memset(rule, 0, sizeof *rule); /* with its padding, since rules are compared as bytes */
    rule->inputs = count;
    int least = def->inputs - def->optional_inputs;
    if (count < least || count > def->inputs) {
        sbp_text takes = {0};
        if (least < def->inputs)
            sbp_text_add(&takes, "%d to ", least);
        return SBP_BAD_INPUT(err, "takes %s%d input%s, not %d", takes.text, def->inputs,
                             def->inputs == 1 ? "" : "s", count);
    }
    for (int i = 0; i < count; i++) {
        SBP_TRY(sbp_operand_check(&inputs[i], may_be_empty, err));
        rule->shape[i].dims = inputs[i].dims;
        memcpy(rule->shape[i].extent, inputs[i].extent, (size_t)inputs[i].dims * sizeof(int64_t));
    }
    if (to)
        SBP_TRY(sbp_operand_check(to, may_be_empty, err));
    rule->linear = def->linear & ((1U << count) - 1);
    rule->linear_jointly = def->linear_jointly;
    SBP_TRY(def->bind ? def->bind(rule, &def->rule, to, attr, err)
                      : sbp_rule_bind(rule, &def->rule, to, err));
    if (to && !sbp_shape_equal(to, &rule->shape[count]))
        return SBP_BAD_INPUT(err, "these inputs give an output of shape %s, not %s",
                             sbp_shape_text(&rule->shape[count]).text, sbp_shape_text(to).text);
    for (int o = count; o < rule->operands; o++)
        SBP_TRY(sbp_operand_check(&rule->shape[o], may_be_empty, err));
    return SBP_OK;
}

sbp_status sbp_op_bind(sbp_rule *out, const sbp_op_def *def, const sbp_shape *inputs, int count,
                       const sbp_shape *to, const double *attr, sbp_error *err)
{
    const sbp_attrs defaults = sbp_attrs_default(def);
    return sbp_error_at(
        def->name, bind(out, def, inputs, count, to, attr ? attr : defaults.slot, false, err), err);
}

sbp_status sbp_op_bind_empty(sbp_rule *out, const sbp_op_def *def, const sbp_shape *inputs,
                             int count, const sbp_shape *to, const double *attr, sbp_error *err)
{
    return sbp_error_at(def->name, bind(out, def, inputs, count, to, attr, true, err), err);
}

/* In a product of two, each one's gradient needs only the other. */
unsigned sbp_op_saved_inputs(const sbp_op_def *def, unsigned computed)
{
    if (def->linear != 3 || def->linear_jointly || (def->saved_inputs & 3) != 3)
        return def->saved_inputs;
    return (def->saved_inputs & ~3U) | (computed & 1) << 1 | (computed & 2) >> 1;
}

double sbp_op_flops(const sbp_op_def *def, const sbp_rule *rule, const sbp_shape *local,
                    const double *attr)
{
    if (def->flops)
        return def->flops(local, attr);
    if (def->flops_each_point > 0)
        return def->flops_each_point * sbp_rule_points(rule, local);
    int64_t largest = 0;
    for (int o = 0; o < rule->operands; o++)
        largest = sbp_max(largest, sbp_shape_elements(&local[o]));
    return def->flops_each * (double)largest;
}
