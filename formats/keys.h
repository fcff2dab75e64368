/* The config's keys, and the values that each takes. */
#ifndef SBP_FORMATS_KEYS_H
#define SBP_FORMATS_KEYS_H

#include "formats/quantity.h"
#include "formats/value.h"
#include "planner/cluster.h"

typedef enum {
    SBP_KEY_ANY, /* accepted and not read */
    SBP_KEY_INTEGER,
    SBP_KEY_QUANTITY,
    SBP_KEY_BOOL,
    SBP_KEY_CHOICE,
    SBP_KEY_PATH,
    SBP_KEY_PATHS, /* one, or a list */
    SBP_KEY_MESH,
    SBP_KEY_BETAS,
    SBP_KEY_LEVELS,
    SBP_KEY_PINS, /* each member becomes a setting of its own */
    SBP_KEY_GLOBS
} sbp_key_type;

typedef struct {
    const char *name;
    sbp_key_type type;
    sbp_dimension dimension;
    double least, most;
    const char *const *choices; /* ended by NULL */
    bool may_be_auto;
    /* For keys whose feature this version lacks: the values that ask for nothing, ended by NULL. */
    const char *const *supported;

} sbp_key;

const sbp_key *sbp_key_at(int index); /* NULL past the last */
const sbp_key *sbp_key_find(const char *name);
bool sbp_key_is_section(const char *name);
sbp_status sbp_key_refuse(const char *name, sbp_error *err); /* suggests the nearest */

/* A key's value, parsed. */
typedef struct sbp_setting {
    const sbp_key *key;
    const char *where; /* "file:line" */
    const char *file;
    int line; /* 0 if it has none */
    const sbp_value *value;
    const char *text; /* of a choice in its own spelling; of a path resolved; of a pin its glob */
    bool is_unset;    /* null or auto */
    int64_t integer;  /* also a bool, a choice's index, or the number of levels or paths */
    const char **paths;
    double number[2];
    sbp_mesh mesh;
    sbp_layout layout;
    sbp_level level[SBP_MAX_LEVELS];
    struct sbp_settings *imported; /* of a `from` key: what its file sets */
} sbp_setting;

/* Fills in a setting that has its key and value. Paths are relative to `file`, which may be NULL.
 */
sbp_status sbp_setting_parse(sbp_setting *setting, sbp_arena *arena, const char *file,
                             sbp_error *err);

#endif
