/* An op's rule, bound to shapes: which factors each operand's dimensions are made of.
 *
 * In "...k,nk->...n" a letter is a factor and "..." is any leading dimensions. A dimension is the
 * product of its factors, in the order of their numbers: "(hd)" has two, and one that is broadcast
 * has none. A dimension without a factor is never split. */
#ifndef SBP_LIBSBP_RULE_H
#define SBP_LIBSBP_RULE_H

#include "libsbp/mesh.h"
#include "sbp/graph.h"

#define SBP_MAX_OPERANDS (SBP_MAX_INPUTS + SBP_MAX_OUTPUTS) /* inputs first, then outputs */
#define SBP_MAX_FACTORS 24

/* What splitting a factor does to an output that lacks it. */
typedef enum {
    SBP_FACTOR_FREE,   /* no output lacks it */
    SBP_FACTOR_WHOLE,  /* it is never split */
    SBP_FACTOR_SUMMED, /* the output is a partial sum */
    SBP_FACTOR_MAXED   /* the output is a partial maximum */
} sbp_factor_kind;

typedef struct {
    int64_t size;
    sbp_factor_kind kind;
    int dim[SBP_MAX_OPERANDS]; /* in each operand, or -1 */
    /* Where a dimension can be factored in several ways, each is a variant, counted from 1. A
     * signature splits factors of at most one. */
    int variant;
} sbp_factor;

typedef struct {
    int inputs, operands, factors;

    unsigned linear;     /* the inputs through which a partial sum may pass */
    bool linear_jointly; /* all of them at once (add), and not one at a time (matmul) */
    sbp_shape shape[SBP_MAX_OPERANDS];
    sbp_factor factor[SBP_MAX_FACTORS];
} sbp_rule;

typedef struct {
    const char *text;
    const char *whole, *summed, *maxed; /* letters, and '.' for "..."; or NULL */
    bool broadcasts;                    /* else "..." is the same in every input that has it */
} sbp_rule_text;

/* Both expect `rule->inputs` and the inputs' shapes, and fill in the factors and the outputs.
 * `to`, which may be NULL, is the first output's shape. Inputs of the text past `rule->inputs` are
 * left out. */
sbp_status sbp_rule_bind(sbp_rule *rule, const sbp_rule_text *text, const sbp_shape *to,
                         sbp_error *err);
sbp_status sbp_rule_bind_reshape(sbp_rule *rule, const sbp_shape *to, sbp_error *err);

/* For ops that build their rule without a text. */
void sbp_rule_add_output(sbp_rule *rule, const sbp_shape *shape);
sbp_factor *sbp_rule_add_factor(sbp_rule *rule, int64_t size, sbp_factor_kind kind);
sbp_status sbp_rule_check_to(const sbp_shape *to, int dims, sbp_error *err); /* -1: any dims */

/* Makes a factor of each dimension of the first output. Counting from the last dimension, the
 * operands with the same extent share it. Those in the set `whole` are never split. */
void sbp_rule_align(sbp_rule *rule, unsigned whole);

/* The product of all factors, as far as shards of these shapes have them. */
double sbp_rule_points(const sbp_rule *rule, const sbp_shape *local);

/* Whether two factors are parts of one dimension of `operand`, in some variant. */
bool sbp_rule_are_beside(const sbp_rule *rule, int operand, int factor, int other);

/* Whether `factor` is the outermost one of its dimension in `operand`. */
bool sbp_rule_leads(const sbp_rule *rule, int operand, int factor);

#endif
