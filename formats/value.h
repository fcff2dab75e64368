/* A YAML or JSON document as a tree. Scalars stay text, and the key that they are for decides what
 * they mean, so "1e-5" and 1e-5 are the same. */
#ifndef SBP_FORMATS_VALUE_H
#define SBP_FORMATS_VALUE_H

#include "formats/file.h"

typedef enum { SBP_VALUE_NULL, SBP_VALUE_SCALAR, SBP_VALUE_LIST, SBP_VALUE_MAP } sbp_value_kind;

typedef struct sbp_value sbp_value;

typedef struct {
    const char *key; /* NULL in a list */
    const sbp_value *value;
    int line; /* from 1; 0 if unknown */
} sbp_member;

struct sbp_value {
    sbp_value_kind kind;
    const char *text; /* "" unless it is a scalar */
    SBP_LIST(sbp_member) members;
    bool is_string;    /* of JSON, */
    size_t size_bytes; /* and how long */
};

enum { SBP_DEEPEST_VALUE = 64, SBP_MOST_VALUES = 1 << 20 };

/* `name` is for messages. Both refuse duplicate keys. YAML's aliases and merge keys are resolved,
 * and the limits hold for what they expand to. JSON is read as Python writes it, with NaN and
 * Infinity, and a large file may have more values. */
sbp_status sbp_yaml_parse(const sbp_value **out, sbp_arena *arena, sbp_bytes text, const char *name,
                          sbp_error *err);
sbp_status sbp_json_parse(const sbp_value **out, sbp_arena *arena, sbp_bytes text, const char *name,
                          sbp_error *err);

/* One line of JSON Lines. Its strings may hold NUL. */
sbp_status sbp_json_parse_record(const sbp_value **out, sbp_arena *arena, sbp_bytes line,
                                 sbp_error *err);

/* What to do about a syntax error on `line` (from 1) that comes from pasting or from an editor: a
 * Markdown fence, a no-break space, curly quotes. NULL if it is none of those. */
const char *sbp_paste_advice(sbp_bytes text, size_t line);

/* Never NULL: what is absent is a null value. */
const sbp_value *sbp_value_get(const sbp_value *map, const char *key);
bool sbp_value_is(const sbp_value *map, const char *key, const char *text);

/* A scalar's text, or a list of scalars as "[a, b]". */
const char *sbp_value_flat(sbp_arena *arena, const sbp_value *value);

/* "name:line", or just the name. */
const char *sbp_where(sbp_arena *arena, const char *name, int line);

#endif
