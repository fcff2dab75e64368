/* An op is one definition. Signatures, costs and the backward pass are derived from it, and nothing
 * else in planning knows one op from another. */
#ifndef SBP_LIBSBP_OP_H
#define SBP_LIBSBP_OP_H

#include "libsbp/layout.h"
#include "libsbp/rule.h"
#include "libsbp/sparsity.h"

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
    const double *table;  /* as in sbp_op */
    const sbp_rule *rule; /* for the reference of an op that is made from a text */
    uint64_t random_key;
    void *scratch;
    /* The inputs whose gradients a kernel adds to, and those whose gradients are fp32 whatever
     * their own type. Both are among the definition's `adds_gradients`. */
    unsigned added_gradients, fp32_gradients;
    bool is_evaluating; /* kernels drop nothing out */
    /* These are for kernels too. */
    const struct sbp_op_def *def;
    const struct sbp_packing *packing; /* of its operands that are `sparse`; or NULL */
    unsigned sparse;
    const int32_t *order; /* in staging memory: the position at each place of a sequence; or NULL */
} sbp_call;

/* Which of a device's rates an op's arithmetic runs at. */
typedef enum { SBP_UNIT_VECTOR, SBP_UNIT_MATMUL, SBP_UNIT_ATTENTION } sbp_unit;

typedef struct {
    const char *name;
    double fallback, least, most;
} sbp_attr_def;

/* An op's attributes, as functions get them in `attr`: the numbers, and then each list as its
 * length and its items. Items past its length have the fallback. */
typedef struct {
    double slot[SBP_MAX_ATTRS + SBP_MAX_LISTS * (1 + SBP_MAX_DIMS)];
} sbp_attrs;

static inline const double *sbp_attr_list(const double *attr, int list)
{
    return &attr[SBP_MAX_ATTRS + list * (1 + SBP_MAX_DIMS) + 1];
}

static inline int sbp_attr_count(const double *attr, int list)
{
    return (int)sbp_attr_list(attr, list)[-1];
}

/* Sets of operands have a bit each. Inputs count from 0, and so do outputs. */
typedef struct sbp_op_def {
    const char *name;
    int inputs, optional_inputs; /* the optional ones are the last of `inputs` */
    sbp_attr_def attr[SBP_MAX_ATTRS], list[SBP_MAX_LISTS];
    const char *const *words[SBP_MAX_ATTRS]; /* for an attribute's values from 0; ended by NULL */

    sbp_rule_text rule;
    /* For ops whose rule or validity depends on more than the text; replaces sbp_rule_bind(). */
    sbp_status (*bind)(sbp_rule *rule, const sbp_rule_text *text, const sbp_shape *to,
                       const double *attr, sbp_error *err);
    unsigned linear;
    bool linear_jointly;

    unsigned index_inputs;    /* integers: ids, labels, masks */
    bool takes_any_type;      /* else the other inputs are floats */
    unsigned constant_inputs; /* floats that get no gradient */
    unsigned constant_outputs;
    unsigned fp32_outputs, mask_outputs, index_outputs; /* sbp_op_output_type() has the others */
    /* Of the outputs of an op that routes. Those of any other are as sparse as its inputs. */
    sbp_sparsity (*sparsity)(const sbp_rule *rule, const double *attr);
    bool converts;                                  /* attribute 0 is the output's type */
    const char *later_outputs[SBP_MAX_OUTPUTS - 1]; /* their names, after the op's */

    unsigned saved_inputs, saved_outputs; /* what backward reads */
    unsigned adds_gradients;              /* backward can add these inputs' to an earlier one */
    bool is_elementwise;                  /* in backward too */
    bool is_view;                         /* the output is the input's memory */
    bool updates;         /* the output replaces input 0, a parameter, where that is stored */
    bool passes_gradient; /* a view's input, or one of the output's shape, gets its gradient */

    sbp_unit unit;
    double flops_each; /* for each element of the largest operand, */
    double (*flops)(const sbp_shape *local, const double *attr); /* or from the local shapes */
    double flops_each_point; /* or for each point in the product of the factors */
    double backward_flops;   /* as a multiple of forward's */
    unsigned ring_inputs;    /* it can take them piece by piece along dimension 1, as they arrive */
    unsigned gathered_inputs; /* forward reads only what it outputs */
    int64_t (*scratch_floats)(const sbp_shape *local, const double *attr);

    /* The op's meaning, written to be read. All operands are doubles, indices too. */
    void (*reference)(const sbp_call *call);
    const sbp_op_definition *given; /* by a caller, for its kernels; or NULL */
} sbp_op_def;

const sbp_op_def *sbp_op_at(int index); /* the built-in ops; NULL past the last */
sbp_status sbp_op_find(const sbp_op_def **out, const char *name, sbp_error *err);

sbp_attrs sbp_attrs_default(const sbp_op_def *def);

/* Sets a number, from one value, or a list. */
sbp_status sbp_attrs_set(sbp_attrs *attrs, const sbp_op_def *def, const char *name,
                         const double *values, int count, sbp_error *err);

const char *const *sbp_attr_words(const sbp_op_def *def,
                                  const char *name); /* NULL if it has none */
sbp_status sbp_attrs_set_word(sbp_attrs *attrs, const sbp_op_def *def, const char *name,
                              const char *word, sbp_error *err);

/* Where the definition does not say, that of the first float input, or else of the first that is no
 * index. */
sbp_dtype sbp_op_output_type(const sbp_op_def *def, int output, const sbp_dtype *inputs, int count,
                             const double *attr);

sbp_status sbp_operand_check(const sbp_shape *shape, bool may_be_empty, sbp_error *err);

/* Checks the inputs, and gives the rule with the outputs' shapes. `attr` NULL: the defaults. */
sbp_status sbp_op_bind(sbp_rule *out, const sbp_op_def *def, const sbp_shape *inputs, int count,
                       const sbp_shape *to, const double *attr, sbp_error *err);

/* The same, where extents may be 0. Such a rule serves only to run the reference. */
sbp_status sbp_op_bind_empty(sbp_rule *out, const sbp_op_def *def, const sbp_shape *inputs,
                             int count, const sbp_shape *to, const double *attr, sbp_error *err);

/* The inputs that backward reads, for the gradients of the inputs `computed`. */
unsigned sbp_op_saved_inputs(const sbp_op_def *def, unsigned computed);

/* Of the forward pass, on operands with the shapes `local`. */
double sbp_op_flops(const sbp_op_def *def, const sbp_rule *rule, const sbp_shape *local,
                    const double *attr);

/* Completes a definition that has its name and rule, and maybe `linear` and `flops_each_point`. It
 * gets no reference. */
sbp_status sbp_op_complete(sbp_op_def *def, sbp_error *err);

/* The product of the inputs, summed over the letters that the output lacks. Keeps `text`. */
sbp_status sbp_op_einsum(const sbp_op_def **out, sbp_arena *arena, const char *text,
                         sbp_error *err);

/* Stands for an op of which only the shapes are known: all its operands are whole. Keeps `name`. */
const sbp_op_def *sbp_op_unknown(sbp_arena *arena, const char *name);
bool sbp_op_is_unknown(const sbp_op_def *def);

typedef struct {
    bool broadcasts;  /* else a dimension that an input has otherwise than the output is whole */
    bool is_linear;   /* in its one input, which backward does not read */
    bool is_constant; /* its output has no gradient */
} sbp_alignment;

/* Stands for an op that treats each place of its output alike, but along the dimensions in its
 * attribute `whole`, a bit for each. Keeps `name`. */
const sbp_op_def *sbp_op_aligned(sbp_arena *arena, const char *name, sbp_alignment how);

static inline int64_t sbp_view_elements(const sbp_view *view)
{
    return sbp_shape_elements(&view->shard.shape);
}

#endif
