/* Runs an op's reference function on shards, forward and (by finite differences) backward. */
#ifndef SBP_TESTS_SUPPORT_PROOF_H
#define SBP_TESTS_SUPPORT_PROOF_H

#include "libsbp/op.h"
#include "libsbp/signature.h"
#include "tests/support/support.h"

typedef struct {
    const char *op; /* as sbp signatures takes it; a bare rule is an einsum */
    const char *shape[SBP_MAX_INPUTS];
    const char *to;
    double attr[SBP_MAX_ATTRS]; /* unless `op` has settings */
    /* Inputs are drawn from [low, high), which is [-2, 2) if it is left out. */
    struct {
        double low, high;
    } range[SBP_MAX_INPUTS];
    unsigned
        routed; /* the inputs, and outputs' gradients, that are 0 but for each token's expert */
    bool large; /* too slow to try on more than one mesh */
} op_case;

const op_case *op_case_at(int index); /* NULL past the last */

typedef struct {
    const op_case *spec;
    const sbp_op_def *def;
    sbp_attrs attrs;
    sbp_rule rule;
    sbp_mesh mesh;
    sbp_arena *arena;
    sbp_call whole; /* the unsharded call, with its results */
} proof;

/* Calls `check` with every valid signature of the case, on even and uneven meshes. */
typedef void signature_check(const proof *p, const sbp_signature *signature);
void for_each_signature(const op_case *spec, signature_check *check);

/* One rank's call, with its inputs and its outputs' gradients dealt out, and its outputs and its
 * inputs' gradients computed. An operand without a gradient has NULL there. */
sbp_call run_on_shard(const proof *p, const sbp_signature *signature, int rank, sbp_arena *arena);

void assert_close(const proof *p, const sbp_signature *signature, const char *what, int operand,
                  double got, double expected, double tolerance);

#endif
