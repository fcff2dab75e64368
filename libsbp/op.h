/* An op is one definition. Signatures, costs and the backward pass are derived from it, and nothing
 * else in planning knows one op from another. */
#ifndef SBP_LIBSBP_OP_H
#define SBP_LIBSBP_OP_H

#include "libsbp/layout.h"
#include "libsbp/rule.h"

/* One rank's part of an operand. Ops are told where it lies, and infer nothing. */
typedef struct {
    void *data;
    void *gradient; /* in a backward call: given for outputs, wanted (or NULL) for inputs */
    sbp_shard shard;
    sbp_shard whole; /* the logical tensor, over the whole step's batch */
} sbp_view;

typedef struct {
    int inputs;
    sbp_view operand[SBP_MAX_OPERANDS];
    const double *attr;
    uint64_t random_key;
    void *scratch;
    int64_t first, count; /* the elements that an elementwise kernel does; with no count, all */
    bool is_evaluating;   /* kernels drop nothing out */
} sbp_call;

/* Which of a device's rates an op's arithmetic runs at. */
typedef enum { SBP_UNIT_VECTOR, SBP_UNIT_MATMUL, SBP_UNIT_ATTENTION } sbp_unit;

typedef struct {
    const char *name;
    double fallback, least, most;
} sbp_attr_def;

/* Sets of operands have a bit each. Inputs count from 0, and so do outputs. */
typedef struct {
    const char *name;
    int inputs, optional_inputs; /* the optional ones are the last of `inputs` */
    sbp_attr_def attr[SBP_MAX_ATTRS];

    sbp_rule_text rule;
    /* For ops whose rule or validity depends on more than the text; replaces sbp_rule_bind(). */
    sbp_status (*bind)(sbp_rule *rule, const sbp_rule_text *text, const sbp_shape *to,
                       const double *attr, sbp_error *err);
    unsigned linear;
    bool linear_jointly;

    unsigned index_inputs;    /* integers: ids, labels, masks */
    unsigned constant_inputs; /* floats that get no gradient */
    unsigned constant_outputs;
    unsigned fp32_outputs, mask_outputs; /* the others have the first float input's type */
    const char *later_outputs[SBP_MAX_OUTPUTS - 1]; /* their names, after the op's */

    unsigned saved_inputs, saved_outputs; /* what backward reads */
    bool is_elementwise;                  /* in backward too */
    bool is_view;                         /* the output is the input's memory */
    bool passes_gradient; /* an input as large as the output gets the output's gradient as it is */

    sbp_unit unit;
    double flops_each; /* for each element of the largest operand, */
    double (*flops)(const sbp_shape *local, const double *attr); /* or from the local shapes */
    double backward_flops;                                       /* as a multiple of forward's */
    unsigned gathered_inputs; /* forward reads only what it outputs */
    int64_t (*scratch_floats)(const sbp_shape *local);

    /* The op's meaning, written to be read. All operands are doubles, indices too. */
    void (*reference)(const sbp_call *call);
} sbp_op_def;

const sbp_op_def *sbp_op_at(int index); /* the built-in ops; NULL past the last */
sbp_status sbp_op_find(const sbp_op_def **out, const char *name, sbp_error *err);

/* Checks the inputs, and gives the rule with the outputs' shapes. `attr` NULL: the defaults. */
sbp_status sbp_op_bind(sbp_rule *out, const sbp_op_def *def, const sbp_shape *inputs, int count,
                       const sbp_shape *to, const double *attr, sbp_error *err);

static inline int64_t sbp_view_elements(const sbp_view *view)
{
    return sbp_shape_elements(&view->shard.shape);
}

#endif
