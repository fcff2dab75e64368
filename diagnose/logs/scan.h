/* The values in messages. Each function reads at `*at`, which may be NULL. It moves past the value,
 * or returns false and leaves both arguments as they were. */
#ifndef SBP_DIAGNOSE_LOGS_SCAN_H
#define SBP_DIAGNOSE_LOGS_SCAN_H

#include "diagnose/logs/incident.h"

/* A message, as far as it has come. */
typedef struct {
    sbp_arena *arena;
    const char *text; /* from the start of its first line; the later ones follow without a break */
    const char *phrase;     /* the words that tell its kind, inside `text` */
    const char *past;       /* their end */
    const char *before;     /* the lines before it, back to the start of a traceback */
    const char *last_error; /* the message of the latest exception, or "" */
    int64_t last_error_line;
    const char *last_mesh; /* what followed the log's latest "Mesh(", or "" */
    bool is_raised;
} sbp_message;

/* Fills in an incident, whose kind and advice it may change. Each field is found by its label, so
 * what a version adds between them does no harm. Returns false if fields are missing that a later
 * line might bring; it is then called again. */
typedef bool sbp_scanner(sbp_incident *out, const sbp_message *m);

/* A position that a scanner may move. */
#define SBP_AT(position) (&(const char *){position})
#define SBP_AFTER(text, label) SBP_AT(sbp_scan_after(text, label))

/* What follows the first `label` in `text`, or the last one that starts before `end`; or NULL.
 * Spaces may be lost where a line was wrapped, so those of a label count for nothing. */
const char *sbp_scan_after(const char *text, const char *label);
const char *sbp_scan_back(const char *text, const char *end, const char *label);

bool sbp_has_any(const char *text, const char *const *words);

bool sbp_scan_word(const char **at, const char *word);
bool sbp_scan_integer(const char **at, int *out);
bool sbp_scan_size(const char **at, int64_t *out);
bool sbp_scan_digits(const char **at, const char **out, sbp_arena *arena); /* a size, as text */

const char *sbp_digits(sbp_arena *arena, int64_t number);

/* Both may be in quotes. Only an identifier is safe to put into code. */
bool sbp_scan_name(const char **at, const char **out, sbp_arena *arena);
bool sbp_scan_identifier(const char **at, const char **out, sbp_arena *arena);
bool sbp_is_identifier_part(char c);
const char *sbp_scan_word_before(const char *text, const char *end); /* where that starts */
void sbp_make_printable(char *text);

bool sbp_scan_dtype(const char **at, const sbp_dtype **out); /* the "bf16" of "bf16[4, 8]" */
bool sbp_scan_shape(const char **at, sbp_shape *out);
bool sbp_scan_extents(const char **at, sbp_shape *out);                        /* which may be -1 */
bool sbp_scan_target(const char **at, const sbp_shape *input, sbp_shape *out); /* of a reshape */
bool sbp_scan_mesh(const char **at, sbp_mesh *out);
bool sbp_scan_layout(const char **at, sbp_layout *out); /* "(S(0), B)", or "B" for one axis */

bool sbp_scan_dim(const char *at, sbp_incident *out);             /* that could not be split */
bool sbp_scan_op_before(sbp_incident *out, const sbp_message *m); /* the word before the phrase */

/* What follows the last `label`, or starts the last frame, in the lines before a message; or NULL.
 */
const char *sbp_scan_before(const sbp_message *m, const char *label);
const char *sbp_scan_last_frame(const sbp_message *m);

/* "dp=2, tp=4" or "'data': 2, 'model': 4", into the incident's mesh and names. */
bool sbp_scan_named_mesh(const char **at, sbp_incident *out, sbp_arena *arena);

/* "[[0, 1], [2, 3]]": the nesting gives the mesh. */
bool sbp_scan_ranks(const char *at, sbp_placement *out, sbp_arena *arena);

/* The bracket that the one at `close` closes; NULL if it lies before `text`. */
const char *sbp_scan_opening(const char *text, const char *close);

#endif
