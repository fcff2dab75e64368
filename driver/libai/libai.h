/* LiBai's saved config.yaml, in our keys. docs/models.md has the mapping. */
#ifndef SBP_DRIVER_LIBAI_LIBAI_H
#define SBP_DRIVER_LIBAI_LIBAI_H

#include <stdint.h>

#include "formats/file.h"
#include "formats/value.h"
#include "libsbp/base/warnings.h"

typedef struct {
    const char *key;
    const sbp_value *value;
    int line;
    bool is_of_own_plan; /* of LiBai's own plan, and not of the model, batch or cluster */
    const char *fault;   /* refuses the config, unless the user sets the key; may be NULL */
} sbp_libai_entry;

typedef struct {
    SBP_LIST(sbp_libai_entry) entries;
    sbp_paths files;       /* that it has read besides */
    const char *departure; /* as in sbp_config */
    sbp_warnings warnings;
} sbp_libai;

bool sbp_is_libai(const sbp_value *root);

/* `name` is for messages, and `file` is NULL for standard input. Values are checked later, as those
 * of our keys. */
sbp_status sbp_libai_read(sbp_libai *out, sbp_arena *arena, const sbp_value *root, const char *name,
                          const char *file, sbp_error *err);

/* tokenizer.c: how many tokens one of LiBai's tokenizers has. LiBai gives the model that vocabulary
 * after it has saved its config. */
typedef struct {
    const char *name; /* of the class */
    /* Of the tokens in its vocab_file; 0 if the file is none of its kind. NULL for a tokenizer that
     * leaves the model's vocab_size alone. */
    int64_t (*count)(sbp_arena *scratch, sbp_bytes file);
    bool has_extra_ids;
} sbp_libai_tokenizer;

const sbp_libai_tokenizer *sbp_libai_tokenizer_find(const char *name); /* NULL if it is unknown */

#endif
