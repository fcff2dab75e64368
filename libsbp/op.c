#include "libsbp/op.h"

#include <string.h>

#include "libsbp/arena.h"
#include "libsbp/ops/families.h"

const sbp_op_def *sbp_op_at(int index)
{
    static const sbp_op_def *const families[] = {sbp_elementwise_ops, sbp_matrix_ops,
                                                 sbp_reduction_ops,   sbp_attention_ops,
                                                 sbp_scores_ops,      sbp_position_ops};
    for (int f = 0; f < SBP_COUNT(families); f++)
        for (const sbp_op_def *def = families[f]; def->name; def++)
            if (index-- == 0)
                return def;
    return NULL;
}

sbp_status sbp_op_find(const sbp_op_def **out, const char *name, sbp_error *err)
{
    int count = 0;
    for (; (*out = sbp_op_at(count)); count++)
        if (strcmp((*out)->name, name) == 0)
            return SBP_OK;
    sbp_text known = {0};
    for (int i = 0; i < count; i++)
        sbp_text_add_option(&known, i, count, sbp_op_at(i)->name);
    return SBP_BAD_INPUT(err, "there is no op \"%s\"; use %s", name, known.text);
}

static sbp_status bind(sbp_rule *rule, const sbp_op_def *def, const sbp_shape *inputs,
                       const sbp_shape *to, const double *attr, sbp_error *err)
{
    int count = rule->inputs;
    int least = def->inputs - def->optional_inputs;
    if (count < least || count > def->inputs) {
        sbp_text takes = {0};
        if (least < def->inputs)
            sbp_text_add(&takes, "%d to ", least);
        return SBP_BAD_INPUT(err, "takes %s%d input%s, not %d", takes.text, def->inputs,
                             def->inputs == 1 ? "" : "s", count);
    }
    for (int i = 0; i < count; i++) {
        SBP_TRY(sbp_shape_check(&inputs[i], err));
        rule->shape[i].dims = inputs[i].dims;
        memcpy(rule->shape[i].extent, inputs[i].extent, (size_t)inputs[i].dims * sizeof(int64_t));
    }
    if (to)
        SBP_TRY(sbp_shape_check(to, err));
    rule->linear = def->linear;
    rule->linear_jointly = def->linear_jointly;
    return def->bind ? def->bind(rule, &def->rule, to, attr, err)
                     : sbp_rule_bind(rule, &def->rule, to, err);
}

sbp_status sbp_op_bind(sbp_rule *out, const sbp_op_def *def, const sbp_shape *inputs, int count,
                       const sbp_shape *to, const double *attr, sbp_error *err)
{
    double defaults[SBP_MAX_ATTRS];
    for (int a = 0; a < SBP_MAX_ATTRS; a++)
        defaults[a] = def->attr[a].fallback;
    memset(out, 0, sizeof *out); /* with its padding, since rules are compared as bytes */
    out->inputs = count;
    return sbp_error_at(def->name, bind(out, def, inputs, to, attr ? attr : defaults, err), err);
}
