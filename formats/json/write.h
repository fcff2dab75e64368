/* Writes JSON as a stream, in the same bytes whatever the locale. `key` is NULL inside a list. */
#ifndef SBP_FORMATS_JSON_WRITE_H
#define SBP_FORMATS_JSON_WRITE_H

#include <stdio.h>

#include "libsbp/route.h"
#include "libsbp/signature.h"

typedef struct {
    FILE *file;
    int broken_depth; /* members down to this depth get a line each */
    bool is_in_html;  /* no string may hold a tag */
    int depth;
    bool follows; /* a member came before, in the open container */
} sbp_json;

/* A string in quotes, which Python reads alike. */
void sbp_json_quote(const sbp_json *json, const char *text);

void sbp_json_open(sbp_json *json, const char *key, char bracket); /* '{' or '[' */
void sbp_json_close(sbp_json *json, char bracket);

void sbp_json_string(sbp_json *json, const char *key, const char *text); /* NULL is null */
void sbp_json_integer(sbp_json *json, const char *key, int64_t value);
void sbp_json_seconds(sbp_json *json, const char *key, int64_t ns);
void sbp_json_integers(sbp_json *json, const char *key, const int64_t *values, int count);
void sbp_json_strings(sbp_json *json, const char *key, sbp_words words);
void sbp_json_layout(sbp_json *json, const char *key, const sbp_layout *layout);

void sbp_json_word(sbp_json *json, const char *key, const char *word); /* written as it is */
void sbp_json_steps(sbp_json *json, const sbp_route *route);

/* The members `inputs`, `outputs` and, unless it is NULL, `reason`. */
void sbp_json_signature(sbp_json *json, const sbp_layout *layouts, int inputs, int operands,
                        const char *reason);
void sbp_json_rows(sbp_json *json, const char *key, const sbp_row_list *rows);

#endif
