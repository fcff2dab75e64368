/* An op as people type it: a name or a rule, and then settings. "transpose perm=0,2,1" is one of
 * the table, and "mk,kn->mn sum=k linear=0,1" a new one. */
#ifndef SBP_FORMATS_OP_TEXT_H
#define SBP_FORMATS_OP_TEXT_H

#include "libsbp/op.h"

/* `name` is that of a new op, and is kept; with NULL it is called by its rule. */
sbp_status sbp_op_parse(const sbp_op_def **out, sbp_attrs *attrs, sbp_arena *arena,
                        const char *name, const char *text, sbp_error *err);

/* `text` is a number, a word, or numbers with commas between them and maybe brackets around. */
sbp_status sbp_attrs_parse(sbp_attrs *attrs, sbp_arena *arena, const sbp_op_def *def,
                           const char *name, const char *text, sbp_error *err);

#endif
