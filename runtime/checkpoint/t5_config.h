/* A T5 as a Hugging Face config.json. */
#ifndef SBP_RUNTIME_CHECKPOINT_T5_CONFIG_H
#define SBP_RUNTIME_CHECKPOINT_T5_CONFIG_H

#include "formats/file.h"
#include "models/families/t5.h"

void sbp_t5_config_write(FILE *out, const sbp_t5 *model, bool multilingual, int64_t end_id);

/* "d_ff is 48 there and 64 here, ..."; "" if they are the same model. Dropout and the scale of
 * fresh weights are no part of that. */
sbp_text sbp_t5_differences(const sbp_t5 *there, const sbp_t5 *here);

#endif
