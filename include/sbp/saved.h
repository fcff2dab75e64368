/* Plan files on their own, without the config that they were made from. */
#ifndef SBP_SAVED_H
#define SBP_SAVED_H

#include "sbp/plan.h"

typedef struct sbp_saved_plan sbp_saved_plan;

/* Reads the file at `path`, or standard input for "-". Unless `text` is NULL, that is the file's
 * content, and `path` only names it. On failure `*out` is NULL. */
SBP_API sbp_status sbp_saved_plan_create(sbp_saved_plan **out, const char *path, const char *text,
                                         sbp_error *err);
SBP_API void sbp_saved_plan_free(sbp_saved_plan *plan); /* accepts NULL */

/* Writes which layouts differ, and what each change costs. */
SBP_API sbp_status sbp_saved_plan_diff(FILE *out, const sbp_saved_plan *before,
                                       const sbp_saved_plan *after, sbp_format format,
                                       sbp_error *err);

/* Writes the plan for "torch", "jax", "oneflow" or "megatron". TEXT is Python, or for Megatron-LM
 * shell. `warnings` may be NULL; it gets a line for each place where the framework would depart
 * from the plan, as does the export itself. "megatron" fails with SBP_ERR_INPUT if Megatron-LM
 * would train another model; "megatron-nearest" accepts that, and warns of each difference. */
SBP_API sbp_status sbp_saved_plan_export(FILE *out, FILE *warnings, const sbp_saved_plan *plan,
                                         const char *framework, sbp_format format, sbp_error *err);

/* Writes, as JSON, what a stage runs of the config's model under the plan file with the text
 * `plan`. If that was made for another graph, only its parameters' layouts, its pipeline and its
 * recomputation are kept. This serves sbp.torch.apply, and its form may change in any release. */
SBP_API sbp_status sbp_instructions_write(FILE *out, const sbp_config *config, const char *plan,
                                          int stage, sbp_error *err);

#endif
