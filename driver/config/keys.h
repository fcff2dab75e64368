/* The config's keys, and the values that each takes. */
#ifndef SBP_DRIVER_CONFIG_KEYS_H
#define SBP_DRIVER_CONFIG_KEYS_H

#include "formats/quantity.h"
#include "formats/value.h"
#include "planner/cost/cluster.h"

typedef enum {
    SBP_KEY_ANY,    /* accepted and not read */
    SBP_KEY_OPAQUE, /* all that counts is whether it is there, and not empty */
    SBP_KEY_INTEGER,
    SBP_KEY_IDS, /* an integer, or a list of them whose first is the setting's */
    SBP_KEY_QUANTITY,
    SBP_KEY_BOOL,
    SBP_KEY_CHOICE,
    SBP_KEY_CHOICES, /* a list of them */
    SBP_KEY_PATH,
    SBP_KEY_PATHS, /* one, or a list */
    SBP_KEY_MESH,
    SBP_KEY_BETAS,
    SBP_KEY_LEVELS,
    SBP_KEY_PINS,    /* each member becomes a setting of its own */
    SBP_KEY_ENTRIES, /* likewise, and its reader checks it */
    SBP_KEY_GLOBS,
    SBP_KEY_NAME,
    SBP_KEY_NAMES /* one, or a list */
} sbp_key_type;

/* In the order of model.model_type's choices. */
typedef enum {
    SBP_MODEL_T5,
    SBP_MODEL_MT5,
    SBP_MODEL_GPT2,
    SBP_MODEL_LLAMA,
    SBP_MODEL_MISTRAL,
    SBP_MODEL_QWEN2,
    SBP_MODEL_BERT,
    SBP_MODEL_ALBERT,
    SBP_MODEL_GRAPH /* not a choice: a model file, or model.graph */
} sbp_model_type;

/* Sets of them. */
enum {
    SBP_FOR_T5 = 1 << SBP_MODEL_T5 | 1 << SBP_MODEL_MT5,
    SBP_FOR_GPT2 = 1 << SBP_MODEL_GPT2,
    SBP_FOR_LLAMA = 1 << SBP_MODEL_LLAMA | 1 << SBP_MODEL_MISTRAL | 1 << SBP_MODEL_QWEN2,
    SBP_FOR_ALBERT = 1 << SBP_MODEL_ALBERT,
    SBP_FOR_BERT = 1 << SBP_MODEL_BERT | SBP_FOR_ALBERT,
    SBP_FOR_GRAPH = 1 << SBP_MODEL_GRAPH
};

typedef struct {
    const char *name;
    const char *about; /* for the schema; NULL for Hugging Face's keys */
    sbp_key_type type;
    sbp_dimension dimension;
    double least, most;
    const char *const *choices; /* ended by NULL */
    bool may_be_auto;
    bool may_be_null; /* in a Hugging Face file */
    /* For keys whose feature this version lacks: the values that ask for nothing, ended by NULL. */
    const char *const *supported;
    unsigned models;  /* that read it; 0 for all */
    bool is_harmless; /* the others accept it, and do not read it */
} sbp_key;

const sbp_key *sbp_key_at(int index); /* NULL past the last */
const sbp_key *sbp_key_find(const char *name);
bool sbp_key_is_section(const char *name);

/* `model` is a set of one, or 0 if it is not known. */
static inline bool sbp_key_suits(const sbp_key *key, unsigned model)
{
    return !key->models || !model || key->models & model;
}

sbp_status sbp_key_refuse(const char *name, unsigned model,
                          sbp_error *err); /* suggests the nearest */

/* A key's value, parsed. */
typedef struct sbp_setting {
    const sbp_key *key;
    const char *where; /* "file:line" */
    const char *file;
    int line; /* 0 if it has none */
    const sbp_value *value;
    const char *text;  /* of a choice in its own spelling; of a path resolved; of a pin its glob */
    const char *entry; /* its name, in a key of entries */
    bool is_foreign;   /* it is from another tool's file, and not what the user wrote for sbp */
    const char *fault; /* why the value will not do, where that matters only if it holds */
    bool is_unset;     /* null, auto or faulty */
    int64_t integer;   /* also a bool, a choice's index, or the number of levels or paths */
    const char **paths;
    double number[2];
    sbp_mesh mesh;
    sbp_layout layout;
    sbp_level level[SBP_MAX_LEVELS];
    struct sbp_settings *imported;           /* of a `from` key: what its file sets */
    const struct sbp_model_file *model_file; /* of model.from; may be NULL */
} sbp_setting;

/* Fills in a setting that has its key and value. Paths are relative to `file`, which may be NULL.
 */
sbp_status sbp_setting_parse(sbp_setting *setting, sbp_arena *arena, const char *file,
                             sbp_error *err);

#endif
