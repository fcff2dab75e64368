/* jansson reads on after an allocation has failed, and then drops characters or blames the text. So
 * while it reads for us it allocates from an arena, which unwinds instead. */
#ifndef SBP_FORMATS_JSON_MEMORY_H
#define SBP_FORMATS_JSON_MEMORY_H

#include <jansson.h>

#include "formats/file.h"
#include "libsbp/text.h"

/* The value dies with `arena`, and must be neither changed nor released. NULL if `text` is bad. */
json_t *sbp_json_load(sbp_arena *arena, sbp_bytes text, size_t flags, json_error_t *problem);

/* A number, true or false, as JSON writes it. */
sbp_text sbp_json_scalar_text(sbp_arena *scratch, const json_t *scalar);

#endif
