/* Binds a rule's text to shapes: finds each letter's size, and makes it a factor. */
#include <inttypes.h>

#include "libsbp/rule_text.h"

enum { LETTERS = 128 };

typedef struct {
    sbp_rule *rule;
    const sbp_rule_text *text;
    sbp_terms terms;
    int leading; /* the dimensions that "..." stands for: the first factors */
    bool is_sized[LETTERS], is_waiting[LETTERS];
    int64_t size[LETTERS];
    sbp_factor *factor[LETTERS];
} binder;

static sbp_status mismatch(const binder *b, int input, int dim, int64_t expected, sbp_error *err)
{
    return SBP_BAD_INPUT(
        err, "input %d has shape %s, and rule %s needs its dimension %d to be %" PRId64, input,
        sbp_shape_text(&b->rule->shape[input]).text, b->text->text, dim, expected);
}

static sbp_status wrong_dims(const binder *b, int input, int expected, sbp_error *err)
{
    return SBP_BAD_INPUT(err, "input %d has shape %s, and rule %s needs it to be %d-D", input,
                         sbp_shape_text(&b->rule->shape[input]).text, b->text->text, expected);
}

static sbp_status bind_leading(binder *b, sbp_error *err)
{
    sbp_rule *rule = b->rule;
    for (int i = 0; i < rule->inputs; i++) {
        const sbp_term *t = &b->terms.term[i];
        int extra = rule->shape[i].dims - t->dims;
        if (extra < 0 || (extra > 0 && !t->ellipsis))
            return wrong_dims(b, i, t->dims, err);
        b->leading = (int)sbp_max(b->leading, extra);
    }
    for (int f = 0; f < b->leading; f++) {
        sbp_factor *factor = sbp_rule_add_factor(rule, 1, sbp_letter_kind(b->text, '.'));
        int dim[SBP_MAX_INPUTS] = {0};
        for (int i = 0; i < rule->inputs; i++) {
            dim[i] = f - b->leading + rule->shape[i].dims - b->terms.term[i].dims;
            if (dim[i] >= 0 && factor->size == 1)
                factor->size = rule->shape[i].extent[dim[i]];
        }
        for (int i = 0; i < rule->inputs; i++) {
            if (dim[i] >= 0 && rule->shape[i].extent[dim[i]] == factor->size)
                factor->dim[i] = dim[i];
            else if (dim[i] >= 0 && (rule->shape[i].extent[dim[i]] != 1 || !b->text->broadcasts))
                return mismatch(b, i, dim[i], factor->size, err);
            else if (b->terms.term[i].ellipsis && !b->text->broadcasts)
                return wrong_dims(b, i, b->leading + b->terms.term[i].dims, err);
        }
    }
    return SBP_OK;
}

/* Where all but one letter of a dimension have sizes, so has that one. Returns whether any did. */
static bool size_letters(binder *b, const sbp_term *term, const sbp_shape *shape)
{
    bool learned = false;
    for (int k = 0; k < term->dims && shape->dims >= term->dims; k++) {
        int64_t left = shape->extent[shape->dims - term->dims + k];
        int unknown = 0;
        int last = 0;
        for (int i = 0; i < term->dim[k].count; i++) {
            int letter = (unsigned char)term->dim[k].letters[i];
            if (!b->is_sized[letter]) {
                unknown++;
                last = letter;
            }
            left /= sbp_max(1, b->size[letter]);
        }
        if (unknown == 1) {
            learned = b->is_sized[last] = true;
            b->size[last] = left;
        }
    }
    return learned;
}

static void find_sizes(binder *b, const sbp_shape *to)
{
    for (bool learned = true; learned;) {
        learned = false;
        for (int i = 0; i < b->rule->inputs; i++)
            learned |= size_letters(b, &b->terms.term[i], &b->rule->shape[i]);
        if (!learned && to)
            learned = size_letters(b, &b->terms.term[b->rule->inputs], to);
    }
}

/* Factors are numbered as they appear, but after those that are outside them in some dimension. */
static sbp_status add_letter(binder *b, int letter, sbp_error *err)
{
    if (b->factor[letter])
        return SBP_OK;
    if (!b->is_sized[letter])
        return SBP_BAD_INPUT(err,
                             "the shapes do not settle the size of %c in rule %s; give the "
                             "output's shape with --to, or in a config as `to`",
                             letter, b->text->text);
    if (b->is_waiting[letter])
        return SBP_BAD_INPUT(err, "rule %s has factors in brackets in two orders; keep to one",
                             b->text->text);
    b->is_waiting[letter] = true;
    for (const sbp_term *t = b->terms.term; t < b->terms.term + b->rule->operands; t++)
        for (const sbp_spelling *dim = t->dim; dim < t->dim + t->dims; dim++)
            for (int i = 1; i < dim->count; i++)
                if (dim->letters[i] == letter)
                    SBP_TRY(add_letter(b, dim->letters[i - 1], err));
    if (b->rule->factors == SBP_MAX_FACTORS)
        return SBP_BAD_INPUT(err, "a rule has at most %d factors", SBP_MAX_FACTORS);
    b->factor[letter] =
        sbp_rule_add_factor(b->rule, b->size[letter], sbp_letter_kind(b->text, (char)letter));
    return SBP_OK;
}

static sbp_status bind_operand(binder *b, int operand, sbp_error *err)
{
    const sbp_term *t = &b->terms.term[operand];
    sbp_shape *shape = &b->rule->shape[operand];
    bool is_output = operand >= b->rule->inputs;
    if (is_output)
        shape->dims = (t->ellipsis ? b->leading : 0) + t->dims;
    if (shape->dims > SBP_MAX_DIMS)
        return sbp_shape_check(shape, err);
    int leading = shape->dims - t->dims;
    for (int d = 0; is_output && d < leading; d++) {
        b->rule->factor[d].dim[operand] = d;
        shape->extent[d] = b->rule->factor[d].size;
    }
    for (int d = leading; d < shape->dims; d++) {
        const sbp_spelling *dim = &t->dim[d - leading];
        int64_t extent = 1;
        for (int i = 0; i < dim->count; i++) {
            int letter = (unsigned char)dim->letters[i];
            SBP_TRY(add_letter(b, letter, err));
            b->factor[letter]->dim[operand] = d;
            if (__builtin_mul_overflow(extent, b->size[letter], &extent))
                extent = INT64_MAX;
        }
        if (!is_output && extent != shape->extent[d])
            return mismatch(b, operand, d, extent, err);
        shape->extent[d] = extent;
    }
    return SBP_OK;
}

sbp_status sbp_rule_bind(sbp_rule *rule, const sbp_rule_text *text, const sbp_shape *to,
                         sbp_error *err)
{
    binder b = {.rule = rule, .text = text};
    SBP_TRY(sbp_terms_parse(&b.terms, text->text, err));
    rule->operands = rule->inputs;
    for (int o = b.terms.inputs; o < b.terms.operands; o++)
        b.terms.term[rule->operands++] = b.terms.term[o];
    SBP_TRY(bind_leading(&b, err));
    find_sizes(&b, to);
    for (int o = 0; o < rule->operands; o++)
        SBP_TRY(bind_operand(&b, o, err));
    return SBP_OK;
}
