/* The values in OneFlow's messages. Each function reads at `*at`, which may be NULL. It moves past
 * the value, or returns false and leaves both arguments as they were. */
#ifndef SBP_DIAGNOSE_LOGS_ONEFLOW_SCAN_H
#define SBP_DIAGNOSE_LOGS_ONEFLOW_SCAN_H

#include "diagnose/logs/incident.h"

/* What follows the first `label` in `text`, or the last one that starts before `end`; or NULL.
 * Spaces may be lost where a line was wrapped, so those of a label count for nothing. */
const char *sbp_scan_after(const char *text, const char *label);
const char *sbp_scan_back(const char *text, const char *end, const char *label);

bool sbp_scan_word(const char **at, const char *word);
bool sbp_scan_integer(const char **at, int *out);
bool sbp_scan_name(const char **at, const char **out, sbp_arena *arena); /* maybe in quotes */
bool sbp_scan_shape(const char **at, sbp_shape *out);
bool sbp_scan_mesh(const char **at, sbp_mesh *out);
bool sbp_scan_layout(const char **at, sbp_layout *out); /* "(S(0), B)", or "B" for one axis */

/* Reads the next placement, wherever it starts. */
bool sbp_scan_placement(const char **at, sbp_logged_placement *out, sbp_arena *arena);

/* The bracket that the one at `close` closes; NULL if it lies before `text`. */
const char *sbp_scan_opening(const char *text, const char *close);

/* Fills in an incident of any kind but a mismatch. `phrase` points to the words that tell its kind,
 * inside `text`. Returns false if fields are missing that a later line might bring. */
bool sbp_scan_sibling(sbp_incident *out, sbp_arena *arena, const char *text, const char *phrase);

#endif
