/* Importing turns each node of a file into expressions over the op table. An op's rule gives an
 * expression its shape at once. Its numbers are computed, by the op's reference function, only when
 * a mapping asks for them, as for a Reshape's target; and it enters the graph only if a result
 * needs it. That is all of shape inference, constant folding and the removal of dead nodes.
 *
 * A mapping that cannot go on unwinds to the walk, which gives the node's outputs the fault. So no
 * function here returns a failure, and a fault is reported only if it reaches a result. */
#ifndef SBP_MODELS_IMPORT_EXPR_H
#define SBP_MODELS_IMPORT_EXPR_H

#include "models/import/file.h"

typedef struct sbp_importer sbp_importer;

typedef enum {
    SBP_FAULT_ERROR,
    SBP_FAULT_UNKNOWN, /* no mapping suits the node, which may yet run as an unknown op */
    SBP_FAULT_UNSIZED, /* an input has dynamic dimensions */
    SBP_FAULT_IDLE,    /* the node saves, initialises, logs or loads, and is no part of a step */
    SBP_FAULT_DEAD     /* it lies in a branch that is not taken */
} sbp_fault_kind;

typedef struct {
    sbp_fault_kind kind;
    const char *message;
    const char *type; /* of the node that the message names as its cause, or NULL */
} sbp_fault;

/* What an expression's numbers depend on. With none of these, it is a constant. */
enum {
    SBP_ON_WEIGHTS = 1,
    SBP_ON_INPUTS = 2,
    SBP_ON_RUN = 4 /* chance, or an op without a reference */
};

typedef struct sbp_expr {
    sbp_shape shape; /* an extent may be 0 */
    sbp_dtype dtype;
    bool is_double; /* a plan takes it for fp32, and folding does not */
    bool is_frozen;
    unsigned depends;
    const sbp_fault *fault; /* with one, the rest means nothing */
    sbp_file_kind kind;
    const char *name;         /* NULL until its node is done */
    const sbp_record *record; /* of an input */
    const sbp_file_tensor *stored;
    struct sbp_application *made_by;
    double *numbers;                   /* once they are known */
    SBP_LIST(struct sbp_expr *) items; /* of a sequence, which has a fault for ops that take none */
    int tensor;                        /* in the graph, plus 1 */
} sbp_expr;

typedef struct sbp_application {
    const sbp_op_def *def;
    const double *attr;
    int inputs, operands;
    sbp_expr *operand[SBP_MAX_OPERANDS];
    struct sbp_run *run; /* of its node */
    int visit;           /* the last search that reached it */
} sbp_application;

typedef SBP_LIST(sbp_application *) sbp_applications;

const sbp_fault *sbp_fault_new(sbp_importer *im, sbp_fault_kind kind, const char *type,
                               const char *message);
sbp_expr *sbp_expr_faulty(sbp_importer *im, const sbp_fault *fault);

_Noreturn void sbp_import_fail(sbp_importer *im, sbp_fault_kind kind, const char *format, ...)
    SBP_PRINTF(3);
#define SBP_REFUSE(im, ...) sbp_import_fail(im, SBP_FAULT_ERROR, __VA_ARGS__)
#define SBP_DECLINE(im, ...) sbp_import_fail(im, SBP_FAULT_UNKNOWN, __VA_ARGS__)
#define SBP_DECLINE_WITH(im, ...) SBP_DECLINE(im, "sbp does not map this op with " __VA_ARGS__)

const char *sbp_sizes_hint(const sbp_importer *im); /* ends a message about shapes that clash */

typedef struct {
    const char *op;
    const sbp_op_def *def;           /* in place of `op` */
    sbp_expr *input[SBP_MAX_INPUTS]; /* up to the first NULL */
    const sbp_shape *to;
    const sbp_attrs *attrs;   /* to start from; else the defaults */
    const double *first_attr; /* whatever its name; may be NULL */
    struct {
        const char *name;
        double value;
    } attr[SBP_MAX_ATTRS];
    struct {
        const char *name;
        sbp_numbers items;
    } list[SBP_MAX_LISTS];
} sbp_expr_spec;

/* `attrs`, or the op's defaults, with one set by a word. It declines a word that the op lacks. */
const sbp_attrs *sbp_attrs_with(sbp_importer *im, const sbp_attrs *attrs, const char *op,
                                const char *name, const char *word);

/* The first output. The others are in its `made_by`. */
__attribute__((returns_nonnull)) sbp_expr *sbp_expr_apply(sbp_importer *im,
                                                          const sbp_expr_spec *spec);
#define SBP_APPLY(im, name, ...)                                                                   \
    sbp_expr_apply(im, &(sbp_expr_spec){.op = (name), .input = __VA_ARGS__})

/* A leaf. Floats take the precision that the config asks for, if it does. */
__attribute__((returns_nonnull)) sbp_expr *sbp_expr_leaf(sbp_importer *im, sbp_file_kind kind,
                                                         sbp_shape shape, sbp_dtype dtype);
sbp_dtype sbp_import_type(const sbp_importer *im, sbp_dtype dtype);
sbp_expr *sbp_expr_stored(sbp_importer *im, sbp_file_kind kind, const sbp_file_tensor *stored);
sbp_expr *sbp_expr_scalar(sbp_importer *im, double value, sbp_dtype dtype);
sbp_expr *sbp_expr_vector(sbp_importer *im, sbp_numbers numbers, sbp_dtype dtype);

/* Declines the node if they depend on the model's inputs. */
sbp_numbers sbp_expr_numbers(sbp_importer *im, sbp_expr *x);
double sbp_expr_number(sbp_importer *im, sbp_expr *x); /* its only one */

/* The same for a constant with one element, and false for all else. */
bool sbp_expr_is_number(double *out, sbp_importer *im, sbp_expr *x);

/* Those that `x` needs and `is_done` does not rule out, each after those that it reads. */
sbp_applications sbp_expr_ancestry(sbp_importer *im, sbp_expr *x,
                                   bool (*is_done)(const sbp_expr *));

static inline int64_t sbp_expr_elements(const sbp_expr *x)
{
    return sbp_shape_elements(&x->shape);
}

#endif
