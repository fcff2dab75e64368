/* The signature engine: derives from a rule every valid way to lay out an op's operands. */
#ifndef SBP_LIBSBP_SIGNATURE_H
#define SBP_LIBSBP_SIGNATURE_H

#include "libsbp/layout.h"
#include "libsbp/rule.h"

typedef struct {
    sbp_layout layout[SBP_MAX_OPERANDS];
    /* On each mesh axis: the factor that it splits, or SBP_BROADCAST or SBP_PARTIAL. */
    int factor[SBP_MAX_AXES];
} sbp_signature;

/* `rejection` is NULL for a valid signature, and otherwise says why it is not. */
typedef void sbp_signature_visitor(void *context, const sbp_signature *signature,
                                   const char *rejection);

/* Visits the valid signatures in a fixed order, and with `rejected_too` also the candidates that
 * look plausible axis by axis and are wrong. An axis of size 1 is always B. */
void sbp_signatures_visit(const sbp_rule *rule, const sbp_mesh *mesh, bool rejected_too,
                          sbp_signature_visitor *visit, void *context);

/* The valid ones in which no axis splits a factor of its set. SBP_NO_FACTOR is for splitting none.
 */
enum { SBP_NO_FACTOR = SBP_MAX_FACTORS };
void sbp_signatures_visit_but(const sbp_rule *rule, const sbp_mesh *mesh,
                              const unsigned left_out[SBP_MAX_AXES], sbp_signature_visitor *visit,
                              void *context);

/* Takes what a signature is to do on each axis, as in sbp_signature, and makes it SBP_BROADCAST
 * wherever that factor cannot be split. */
void sbp_signature_loosen(int factor[SBP_MAX_AXES], const sbp_rule *rule, const sbp_mesh *mesh);

/* A candidate signature of an op that need not be one of ours. */
typedef struct {
    int inputs, operands;
    const sbp_layout *layout;
    const char *reason; /* why it will not do; or NULL */
} sbp_row;

typedef SBP_LIST(sbp_row) sbp_row_list;

#define SBP_MOST_NEAREST 2

/* "(S(0), B) (B, S(1))": the layouts of operands [first, stop). */
const char *sbp_row_part_text(sbp_arena *arena, const sbp_row *row, int first, int stop);
const char *sbp_row_text(sbp_arena *arena, const sbp_row *row); /* inputs -> outputs */

/* "x is B on mesh axis 0 and P on mesh axis 1": what rules a candidate out. */
const char *sbp_objection(sbp_arena *arena, const char *name, const sbp_layout *layout,
                          unsigned axes);

#endif
