/* The text of a corpus: plain UTF-8, or JSON Lines with a "text" in each record. A file is read in
 * parts, which need no scan of what comes before them. */
#ifndef SBP_RUNTIME_DATA_DOCUMENTS_H
#define SBP_RUNTIME_DATA_DOCUMENTS_H

#include <stdint.h>

#include "formats/file.h"

typedef struct {
    sbp_bytes bytes;
    const char *path;
    bool has_records;
} sbp_text_file;

/* A line that could not be read, and was left out. */
typedef struct {
    size_t offset;
    const char *cause;
} sbp_bad_line;

typedef struct {
    SBP_LIST(sbp_bytes) texts;
    SBP_LIST(sbp_bad_line) bad_lines;
    int64_t lines; /* that are not empty, the bad ones too */
} sbp_documents;

/* Makes a copy in plain UTF-8 of a file that has a byte-order mark, CRLF or CR, so that it is cut
 * into the same parts as without them. `out->data` is NULL if the file is to be read as it lies: if
 * it is plain, or is UTF-8 and larger than `most_bytes`. */
sbp_status sbp_documents_clean(sbp_bytes *out, sbp_arena *arena, sbp_bytes file, const char *path,
                               size_t most_bytes, sbp_error *err);

/* Refuses a record that is too long. It looks at one line in each stretch of that length. */
sbp_status sbp_documents_check_lengths(const sbp_text_file *file, sbp_arena *scratch,
                                       sbp_error *err);

/* Moves an offset on to the end of a line, or in plain text without one nearby to the end of a
 * word. */
size_t sbp_documents_boundary(const sbp_text_file *file, size_t offset);

/* The documents between two such boundaries. Plain text gives one. */
sbp_documents sbp_documents_read(sbp_arena *arena, const sbp_text_file *file, size_t start,
                                 size_t stop);

/* "path:line", or far into a file, where counting lines would take long, "path, byte N". */
const char *sbp_documents_where(sbp_arena *arena, const sbp_text_file *file, size_t offset);

#endif
