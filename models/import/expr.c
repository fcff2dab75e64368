#include <math.h>

#include "models/import/importer.h"

enum { MOST_NUMBERS = 1 << 22 }; /* of one expression */

sbp_dtype sbp_import_type(const sbp_importer *im, sbp_dtype dtype)
{
    return im->options->has_precision && !sbp_dtype_is_integer(dtype) ? im->options->precision
                                                                      : dtype;
}

sbp_expr *sbp_expr_leaf(sbp_importer *im, sbp_file_kind kind, sbp_shape shape, sbp_dtype dtype)
{
    sbp_error err;
    if (sbp_operand_check(&shape, true, &err) != SBP_OK)
        SBP_REFUSE(im, "%s", err.message);
    sbp_expr *x = SBP_NEW(im->arena, sbp_expr, 1);
    *x = (sbp_expr){.shape = shape, .dtype = sbp_import_type(im, dtype), .kind = kind};
    if (kind != SBP_FILE_CONSTANT && sbp_expr_elements(x))
        x->depends = kind == SBP_FILE_INPUT ? SBP_ON_INPUTS : SBP_ON_WEIGHTS;
    return x;
}

sbp_expr *sbp_expr_stored(sbp_importer *im, sbp_file_kind kind, const sbp_file_tensor *stored)
{
    if (stored->item == SBP_ITEM_OTHER)
        sbp_import_fail(im, SBP_FAULT_IDLE, "%s",
                        stored->absence ? stored->absence : "it holds no numbers");
    sbp_expr *x = sbp_expr_leaf(im, kind, stored->shape, sbp_item_type(stored->item));
    if (kind == SBP_FILE_WEIGHT && (sbp_dtype_is_integer(x->dtype) || sbp_expr_elements(x) < 2))
        return sbp_expr_stored(im, SBP_FILE_CONSTANT, stored);
    x->stored = stored;
    x->is_double = stored->item == SBP_ITEM_FP64;
    return x;
}

sbp_expr *sbp_expr_vector(sbp_importer *im, sbp_numbers numbers, sbp_dtype dtype)
{
    sbp_expr *x = sbp_expr_leaf(im, SBP_FILE_CONSTANT, (sbp_shape){1, {numbers.count}}, dtype);
    x->numbers = SBP_COPY(im->arena, numbers.at, numbers.count);
    return x;
}

sbp_expr *sbp_expr_scalar(sbp_importer *im, double value, sbp_dtype dtype)
{
    sbp_expr *x = sbp_expr_vector(im, SBP_NUMBERS(value), dtype);
    x->shape = (sbp_shape){0};
    return x;
}

static sbp_status read_spec(sbp_application *made, sbp_importer *im, const sbp_expr_spec *spec,
                            sbp_error *err)
{
    made->def = spec->def;
    if (!made->def)
        SBP_TRY(sbp_op_find(&made->def, spec->op, err));
    sbp_attrs attrs = spec->attrs ? *spec->attrs : sbp_attrs_default(made->def);
    if (spec->first_attr && made->def->attr[0].name)
        SBP_TRY(
            sbp_attrs_set(&attrs, made->def, made->def->attr[0].name, spec->first_attr, 1, err));
    for (int a = 0; a < SBP_MAX_ATTRS && spec->attr[a].name; a++)
        SBP_TRY(sbp_attrs_set(&attrs, made->def, spec->attr[a].name, &spec->attr[a].value, 1, err));
    for (int l = 0; l < SBP_MAX_LISTS && spec->list[l].name; l++)
        SBP_TRY(sbp_attrs_set(&attrs, made->def, spec->list[l].name, spec->list[l].items.at,
                              spec->list[l].items.count, err));
    made->attr = sbp_intern(&im->attrs, &attrs, sizeof attrs);
    for (; made->inputs < SBP_MAX_INPUTS && spec->input[made->inputs]; made->inputs++)
        made->operand[made->inputs] = spec->input[made->inputs];
    return SBP_OK;
}

static sbp_status bind_rule(sbp_rule *rule, const sbp_application *made, const sbp_shape *to,
                            sbp_error *err)
{
    sbp_shape shapes[SBP_MAX_INPUTS];
    for (int i = 0; i < made->inputs; i++)
        shapes[i] = made->operand[i]->shape;
    return sbp_op_bind_empty(rule, made->def, shapes, made->inputs, to, made->attr, err);
}

sbp_expr *sbp_expr_apply(sbp_importer *im, const sbp_expr_spec *spec)
{
    sbp_application *made = SBP_NEW(im->arena, sbp_application, 1);
    sbp_rule rule;
    sbp_error err;
    if (read_spec(made, im, spec, &err) != SBP_OK ||
        bind_rule(&rule, made, spec->to, &err) != SBP_OK)
        SBP_REFUSE(im, "%s%s", err.message, sbp_sizes_hint(im));
    sbp_dtype types[SBP_MAX_INPUTS] = {0};
    unsigned depends = made->def->reference && !made->def->updates ? 0 : SBP_ON_RUN;
    bool is_double = false;
    for (int i = 0; i < made->inputs; i++) {
        is_double |= made->operand[i]->is_double;
        types[i] = made->operand[i]->dtype;
        depends |= made->operand[i]->depends;
    }
    made->run = im->run;
    made->operands = rule.operands;
    for (int o = made->inputs; o < rule.operands; o++) {
        sbp_expr *x = made->operand[o] = SBP_NEW(im->arena, sbp_expr, 1);
        *x = (sbp_expr){.shape = rule.shape[o],
                        .dtype = sbp_op_output_type(made->def, o - made->inputs, types,
                                                    made->inputs, made->attr),
                        .depends = sbp_shape_elements(&rule.shape[o]) ? depends : 0,
                        .made_by = made};
        x->is_double = is_double && !sbp_dtype_is_integer(x->dtype);
    }
    *SBP_PUSH(im->arena, im->applications) = made;
    return made->operand[made->inputs];
}

sbp_applications sbp_expr_ancestry(sbp_importer *im, sbp_expr *x, bool (*is_done)(const sbp_expr *))
{
    sbp_applications order = {0};
    sbp_applications path = {0};
    int visit = ++im->visits;
    while (x || path.count) {
        if (x && x->made_by && !is_done(x)) {
            x->made_by->visit = visit;
            *SBP_PUSH(im->arena, path) = x->made_by;
        }
        x = NULL;
        const sbp_application *last = path.count ? path.at[path.count - 1] : NULL;
        for (int i = 0; last && i < last->inputs && !x; i++) {
            sbp_expr *input = last->operand[i];
            x = input->made_by && input->made_by->visit != visit && !is_done(input) ? input : NULL;
        }
        if (last && !x)
            *SBP_PUSH(im->arena, order) = path.at[--path.count];
    }
    return order;
}

/* These return why there are no numbers, or NULL. */

static const char *make_room(sbp_importer *im, sbp_expr *x)
{
    if (sbp_expr_elements(x) > MOST_NUMBERS)
        return sbp_print(im->arena, "folding stops at %s elements",
                         sbp_count_text(MOST_NUMBERS).text);
    x->numbers = SBP_NEW(im->arena, double, sbp_expr_elements(x));
    return NULL;
}

static bool has_numbers(const sbp_expr *x)
{
    return x->numbers || !sbp_expr_elements(x);
}

static const char *load(sbp_importer *im, sbp_expr *x)
{
    if (has_numbers(x))
        return NULL;
    const char *absence = !x->stored ? "it is too large to fold" : x->stored->absence;
    if (absence)
        return sbp_print(im->arena, "%s has no values: %s", x->name ? x->name : "a constant",
                         absence);
    absence = make_room(im, x);
    for (int64_t i = 0; !absence && i < sbp_expr_elements(x); i++)
        x->numbers[i] = sbp_file_tensor_at(x->stored, i);
    return absence;
}

static const char *compute(sbp_importer *im, const sbp_application *made)
{
    sbp_rule rule;
    sbp_call call = {.inputs = made->inputs, .attr = made->attr, .rule = &rule};
    const char *absence = NULL;
    for (int o = 0; o < made->operands && !absence; o++) {
        sbp_expr *x = made->operand[o];
        absence = o < made->inputs ? load(im, x) : make_room(im, x);
        call.operand[o] =
            (sbp_view){.data = x->numbers, .shard.shape = x->shape, .whole.shape = x->shape};
    }
    if (absence)
        return absence;
    bind_rule(&rule, made, &made->operand[made->inputs]->shape, NULL);
    sbp_arena_spend(im->arena,
                    sizeof(double) * sbp_op_flops(made->def, &rule, rule.shape, made->attr));
    made->def->reference(&call);
    for (int o = made->inputs; o < made->operands; o++) {
        sbp_expr *x = made->operand[o];
        for (int64_t i = 0; i < sbp_expr_elements(x); i++)
            if (sbp_dtype_is_integer(x->dtype))
                x->numbers[i] = trunc(x->numbers[i]);
            else if (!x->is_double)
                x->numbers[i] = (float)x->numbers[i];
    }
    return NULL;
}

static const char *evaluate(sbp_importer *im, sbp_expr *x)
{
    const sbp_applications order = sbp_expr_ancestry(im, x, has_numbers);
    const char *absence = NULL;
    for (int i = 0; i < order.count && !absence; i++)
        absence = compute(im, order.at[i]);
    return absence ? absence : load(im, x);
}

sbp_numbers sbp_expr_numbers(sbp_importer *im, sbp_expr *x)
{
    const char *name = x->name ? x->name : "a tensor";
    if (x->depends & ~(unsigned)SBP_ON_WEIGHTS)
        SBP_DECLINE(im, "it needs the values of %s, which are known only when the model runs",
                    name);
    const char *absence = evaluate(im, x);
    if (absence)
        SBP_REFUSE(im, "it needs the values of %s, and %s", name, absence);
    return (sbp_numbers){(int)sbp_expr_elements(x), x->numbers};
}

double sbp_expr_number(sbp_importer *im, sbp_expr *x)
{
    if (sbp_expr_elements(x) != 1)
        SBP_REFUSE(im, "it needs one number, and has a tensor of shape %s",
                   sbp_shape_text(&x->shape).text);
    return sbp_expr_numbers(im, x).at[0];
}

bool sbp_expr_is_number(double *out, sbp_importer *im, sbp_expr *x)
{
    if (x->depends || sbp_expr_elements(x) != 1 || evaluate(im, x) || !x->numbers)
        return false;
    *out = x->numbers[0];
    return true;
}

const sbp_attrs *sbp_attrs_with(sbp_importer *im, const sbp_attrs *attrs, const char *op,
                                const char *name, const char *word)
{
    const sbp_op_def *def = NULL;
    sbp_attrs *own = SBP_NEW(im->arena, sbp_attrs, 1);
    if (sbp_op_find(&def, op, NULL) == SBP_OK) {
        *own = attrs ? *attrs : sbp_attrs_default(def);
        if (sbp_attrs_set_word(own, def, name, word, NULL) == SBP_OK)
            return own;
    }
    SBP_DECLINE_WITH(im, "the %s %s", name, word);
}
