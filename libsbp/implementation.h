/* How a framework implements an op, where that is not the one fused kernel that sbp assumes. This
 * changes what a plan costs, and never its layouts. */
#ifndef SBP_LIBSBP_IMPLEMENTATION_H
#define SBP_LIBSBP_IMPLEMENTATION_H

#include "libsbp/dtype.h"

/* A size, in copies of an operand: so many in its own type, and so many in fp32. */
typedef struct {
    double own, fp32;
} sbp_copies;

/* Pairs are for forward and backward. */
typedef struct {
    /* It is for ops of this type. The other two narrow that, unless they are NULL. */
    const char *op;
    const char *module;   /* the last part of the op's name */
    const char *families; /* each between spaces */

    bool is_by_output;          /* its sizes are copies of the first output, and not of input 0 */
    unsigned unsaved;           /* the operands that its backward does not read after all */
    bool saves_output;          /* though backward need not read it */
    sbp_copies kept;            /* what it holds for backward, besides operands; */
    sbp_copies kept_for_weight; /* and more, if input 1 gets a gradient */
    sbp_copies working[2];      /* temporaries, at the most */
    sbp_copies working_when_split; /* more in backward, if the last dimension is split */
    sbp_copies moved[2];           /* read and written, beyond its operands */
    int more_launches[2];
    /* In fp8 it casts its weight once a step, and the others in one pass, for both their uses. */
    bool casts_once;
    bool is_unpadded;  /* a product that takes its rows as they are, aligned or not */
    bool is_joined;    /* a product that runs in the one before it, on their packed weights */
    bool is_inlined;   /* it runs inside a neighbour's kernel, and costs nothing */
    bool is_selective; /* the framework's selective recomputation always replays it */
} sbp_implementation;

static inline double sbp_copies_bytes(sbp_copies copies, double elements, sbp_dtype dtype)
{
    return elements * (copies.own * (double)sbp_dtype_bytes(dtype) + copies.fp32 * 4);
}

#endif
