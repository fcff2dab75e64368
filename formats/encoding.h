/* Text is UTF-8, unless a byte-order mark says that it is UTF-16 or UTF-32. */
#ifndef SBP_FORMATS_ENCODING_H
#define SBP_FORMATS_ENCODING_H

#include "formats/file.h"

/* Moves `text` past its mark. Gives the name of the encoding, or NULL for UTF-8. */
const char *sbp_encoding_take(sbp_bytes *text);

/* Makes `text` UTF-8 without a mark. If it has to be converted, a NUL follows the result. */
sbp_status sbp_text_decode(sbp_bytes *text, sbp_arena *arena, const char *name, sbp_error *err);

/* Converts one part of a stream, and leaves out what is no character. `out` has room for twice its
 * size. Returns how much of that it has used. */
size_t sbp_text_decode_part(char *out, const char *encoding, sbp_bytes part);

/* The line, from 1, that `offset` lies on; past the text's end, the last. */
size_t sbp_line_at(sbp_bytes text, size_t offset);

#endif
