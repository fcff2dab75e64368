/* How many tokens one of LiBai's tokenizers has. LiBai gives the model that vocabulary after it has
 * saved its config. */
#ifndef SBP_DRIVER_LIBAI_TOKENIZER_H
#define SBP_DRIVER_LIBAI_TOKENIZER_H

#include <stdint.h>

#include "formats/file.h"

typedef struct {
    const char *name; /* of the class */
    /* Of the tokens in its vocab_file; 0 if the file is none of its kind. NULL for a tokenizer that
     * leaves the model's vocab_size alone. */
    int64_t (*count)(sbp_arena *scratch, sbp_bytes file);
    bool has_extra_ids;
} sbp_libai_tokenizer;

const sbp_libai_tokenizer *sbp_libai_tokenizer_find(const char *name); /* NULL if it is unknown */

#endif
