/* Streams a log as clean lines, in constant memory. */
#ifndef SBP_DIAGNOSE_LOGS_LINES_H
#define SBP_DIAGNOSE_LOGS_LINES_H

#include <stdint.h>

#include "formats/file.h"

enum { SBP_LONGEST_LINE = (1 << 20) + (1 << 17) };

/* A clean line has no colour codes, NULs (so UTF-16 reads as well), Markdown or JSON escapes, or
 * runs of white space. A carriage return or a written "\n" ends one too. `number` counts line
 * feeds, from 1. */
typedef void sbp_line_visitor(void *context, const char *line, int64_t number);

/* `path` is a file, "-", or NULL for `text`. A line of more than 1 MiB comes in pieces. */
sbp_status sbp_lines_visit(sbp_arena *arena, const char *path, sbp_bytes text,
                           sbp_line_visitor *visit, void *context, sbp_error *err);

#endif
