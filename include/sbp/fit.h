/* Fits the few constants of a target to measured runs, as docs/fitting.md describes. */
#ifndef SBP_FIT_H
#define SBP_FIT_H

#include "sbp/plan.h"

typedef struct sbp_fit sbp_fit;

/* Plans each of the config's `runs`. Returns SBP_ERR_INPUT if they are too few, or contradict each
 * other. Keeps no pointer to `config`. On failure `*out` is NULL. */
SBP_API sbp_status sbp_fit_create(sbp_fit **out, const sbp_config *config, sbp_error *err);
SBP_API void sbp_fit_free(sbp_fit *fit); /* accepts NULL */

/* A line each; "" if there are none. Borrowed. */
SBP_API const char *sbp_fit_warnings(const sbp_fit *fit);

/* Each run's prediction beside what was measured, the errors and the constants. */
SBP_API sbp_status sbp_fit_write(FILE *out, const sbp_fit *fit, sbp_format format, sbp_error *err);

/* The file for the key software.from. */
SBP_API sbp_status sbp_fit_write_software(FILE *out, const sbp_fit *fit, sbp_error *err);

#endif
