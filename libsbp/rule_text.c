#include "libsbp/rule_text.h"

#include <string.h>

static const char alphabet[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

bool sbp_term_has(const sbp_term *term, char letter)
{
    for (int d = 0; d < term->dims; d++)
        if (memchr(term->dim[d].letters, letter, (size_t)term->dim[d].count))
            return true;
    return letter == '.' && term->ellipsis;
}

static bool has_letter(const char *letters, char letter)
{
    return letters && strchr(letters, letter);
}

sbp_factor_kind sbp_letter_kind(const sbp_rule_text *text, char letter)
{
    return has_letter(text->whole, letter)    ? SBP_FACTOR_WHOLE
           : has_letter(text->summed, letter) ? SBP_FACTOR_SUMMED
           : has_letter(text->maxed, letter)  ? SBP_FACTOR_MAXED
                                              : SBP_FACTOR_FREE;
}

static sbp_status take_dim(sbp_term *term, const char **at, sbp_error *err)
{
    bool is_group = **at == '(';
    const char *letters = *at + is_group;
    int count = is_group ? (int)strspn(letters, alphabet) : **at != '1';
    if (is_group ? !count || letters[count] != ')' : **at != '1' && !strchr(alphabet, **at))
        return SBP_BAD_INPUT(err,
                             "cannot read \"%.20s\"; a dimension is a letter, letters in brackets "
                             "or 1, and ... stands only at an operand's start",
                             *at);
    if (term->dims == SBP_MAX_DIMS)
        return SBP_BAD_INPUT(err, "a tensor has at most %d dimensions", SBP_MAX_DIMS);
    term->dim[term->dims++] = (sbp_spelling){letters, 0};
    for (int k = 0; k < count; k++, term->dim[term->dims - 1].count++)
        if (sbp_term_has(term, letters[k]))
            return SBP_BAD_INPUT(err, "an operand has %c twice; give each factor its own letter",
                                 letters[k]);
    *at += is_group ? count + 2 : 1;
    return SBP_OK;
}

/* The terms between `at` and `end`. */
static sbp_status take_terms(sbp_terms *out, const char *at, const char *end, int most,
                             sbp_error *err)
{
    for (int count = 1;; count++, at++) {
        if (count > most)
            return SBP_BAD_INPUT(err, "an op has at most %d inputs and %d outputs", SBP_MAX_INPUTS,
                                 SBP_MAX_OUTPUTS);
        sbp_term *term = &out->term[out->operands++];
        term->dims = 0;
        term->ellipsis = strncmp(at, "...", 3) == 0;
        for (at += term->ellipsis ? 3 : 0; at < end && *at != ',';)
            SBP_TRY(take_dim(term, &at, err));
        if (at >= end)
            return SBP_OK;
    }
}

sbp_status sbp_terms_parse(sbp_terms *out, const char *text, sbp_error *err)
{
    const char *arrow = strstr(text, "->");
    out->inputs = out->operands = 0;
    if (!arrow)
        return SBP_BAD_INPUT(err, "the rule has no arrow; write it as mk,kn->mn");
    SBP_TRY(take_terms(out, text, arrow, SBP_MAX_INPUTS, err));
    out->inputs = out->operands;
    return take_terms(out, arrow + 2, arrow + strlen(arrow), SBP_MAX_OUTPUTS, err);
}

static sbp_status check_letter(const sbp_terms *terms, const sbp_rule_text *text, char letter,
                               sbp_error *err)
{
    const char *name = letter == '.' ? "..." : (const char[]){letter, '\0'};
    sbp_factor_kind kind = sbp_letter_kind(text, letter);
    int kinds = has_letter(text->whole, letter) + has_letter(text->summed, letter) +
                has_letter(text->maxed, letter);
    int holders[2] = {0}; /* among the inputs, and the outputs */
    for (int o = 0; o < terms->operands; o++)
        holders[o >= terms->inputs] += sbp_term_has(&terms->term[o], letter);
    bool is_lost = holders[1] < terms->operands - terms->inputs;
    if (kinds > 1)
        return SBP_BAD_INPUT(err, "%s can be only one of sum, max and whole", name);
    if (!holders[0] && !holders[1])
        return kinds ? SBP_BAD_INPUT(err, "the rule has no factor %s", name) : SBP_OK;
    if (is_lost && !kinds)
        return SBP_BAD_INPUT(err,
                             "an output lacks %s, so say what splitting it gives: sum=%s for a "
                             "partial sum, max=%s for a partial maximum, or whole=%s if it cannot "
                             "be split",
                             name, name, name, name);
    if (!is_lost && kinds && kind != SBP_FACTOR_WHOLE)
        return SBP_BAD_INPUT(err, "every output has %s, so it is not reduced; remove it from %s",
                             name, kind == SBP_FACTOR_SUMMED ? "sum" : "max");
    return SBP_OK;
}

sbp_status sbp_terms_check(const sbp_terms *terms, const sbp_rule_text *text, sbp_error *err)
{
    if (text->summed && text->maxed)
        return SBP_BAD_INPUT(err, "a sum and a maximum do not commute; make one of them whole");
    for (int letter = 1; letter < 256; letter++)
        SBP_TRY(check_letter(terms, text, (char)letter, err));
    return SBP_OK;
}
