/* The lines of a corpus that cannot be read. A few are named, counted and left out. Many mean that
 * the files are not what they seem, and stop the run. */
#ifndef SBP_RUNTIME_DATA_SKIPS_H
#define SBP_RUNTIME_DATA_SKIPS_H

#include "libsbp/base/map.h"
#include "runtime/data/documents.h"

/* Set the first two, and leave the rest zero. */
typedef struct {
    sbp_arena *arena;
    double most_share;
    int64_t count;               /* a line that comes again in the next epoch counts once */
    SBP_LIST(const char *) news; /* warnings; the reader empties it */
    sbp_map seen;
    struct {
        int64_t bytes, lines, bad_lines;
        const char *example;
    } pass; /* since all of the corpus was last read */
} sbp_skips;

void sbp_skips_add(sbp_skips *skips, const sbp_text_file *file, const sbp_documents *documents,
                   size_t read_bytes);

/* Fails if too many were skipped, in a corpus of this size. */
sbp_status sbp_skips_check(sbp_skips *skips, int64_t corpus_bytes, sbp_error *err);

void sbp_skips_restart(sbp_skips *skips); /* before the same lines are read again */

#endif
