/* The syntax of a rule: a term for each operand, as in "...k,nk->...n" or "bs(hd)->bshd". */
#ifndef SBP_LIBSBP_RULE_TEXT_H
#define SBP_LIBSBP_RULE_TEXT_H

#include "libsbp/rule.h"

/* A dimension is a letter, several in brackets, or "1", which has none. */
typedef struct {
    const char *letters;
    int count;
} sbp_spelling;

typedef struct {
    bool ellipsis;
    int dims;
    sbp_spelling dim[SBP_MAX_DIMS];
} sbp_term;

typedef struct {
    int inputs, operands;
    sbp_term term[SBP_MAX_OPERANDS];
} sbp_terms;

/* The result points into `text`. */
sbp_status sbp_terms_parse(sbp_terms *out, const char *text, sbp_error *err);

bool sbp_term_has(const sbp_term *term, char letter); /* '.' stands for "..." */

sbp_factor_kind sbp_letter_kind(const sbp_rule_text *text, char letter);

/* For a rule that a user wrote: whether it says what splitting each letter does. */
sbp_status sbp_terms_check(const sbp_terms *terms, const sbp_rule_text *text, sbp_error *err);

#endif
