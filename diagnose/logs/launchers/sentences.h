/* The launchers' checks are many, and each is worded anew. So they are read as a sentence: a
 * quantity, "divisible by", and a degree of parallelism. */
#ifndef SBP_DIAGNOSE_LOGS_LAUNCHERS_SENTENCES_H
#define SBP_DIAGNOSE_LOGS_LAUNCHERS_SENTENCES_H

#include "diagnose/logs/scan.h"

typedef struct {
    const char *letters;        /* in lower case, and without anything between them */
    int quantity, degree;       /* that it names, or -1 */
    int64_t first, last, total; /* of its numbers; 0 without any. The total is a product or a sum */
} sbp_clause;

sbp_clause sbp_clause_of(const char *start, const char *end, sbp_arena *arena);
sbp_clause sbp_subject_of(const sbp_message *m); /* from the error's name to the phrase */
sbp_clause sbp_clause_from(const char *start, const char *stops, sbp_arena *arena);

/* That of the last frame which has one, or else of the words; or NULL. */
const sbp_log_dialect *sbp_find_launcher(const sbp_message *m, const char *letters);

#endif
