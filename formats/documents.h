/* The text of a corpus: plain UTF-8, or JSON Lines with a "text" in each record. A file is read in
 * parts, which need no scan of what comes before them. */
#ifndef SBP_FORMATS_DOCUMENTS_H
#define SBP_FORMATS_DOCUMENTS_H

#include "formats/file.h"

typedef SBP_LIST(sbp_bytes) sbp_documents;

/* Refuses a file whose first bytes show that it is not text. */
sbp_status sbp_documents_check(sbp_bytes file, const char *path, sbp_error *err);

/* Makes a copy in plain UTF-8 of a file that has a byte-order mark or CRLF, so that it is cut into
 * the same parts as without them. `out->data` is NULL if the file is to be read as it lies: if it
 * is plain, or is UTF-8 and larger than `most_bytes`. */
sbp_status sbp_documents_clean(sbp_bytes *out, sbp_arena *arena, sbp_bytes file, const char *path,
                               size_t most_bytes, sbp_error *err);

/* Moves an offset on to the end of a line, or in plain text without one nearby to the end of a
 * word. */
size_t sbp_documents_boundary(sbp_bytes file, const char *path, size_t offset);

/* The documents between two such boundaries. Plain text gives one. */
sbp_status sbp_documents_read(sbp_documents *out, sbp_arena *arena, sbp_bytes file,
                              const char *path, size_t start, size_t stop, sbp_error *err);

#endif
