/* Which tokens transformers adds to a vocabulary, from all the files that can name one. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_ADDED_H
#define SBP_RUNTIME_TOKENIZER_BPE_ADDED_H

#include "runtime/tokenizer/bpe/classes.h"
#include "runtime/tokenizer/bpe/model.h"

typedef struct {
    const char *text;
    int32_t id;
    bool strips_left, strips_right; /* it takes the white space on that side with it */
    bool is_normalized;             /* it is looked for after the normaliser */
    bool is_special;
    bool is_default; /* only the class names it */
} sbp_bpe_token;

typedef SBP_LIST(sbp_bpe_token) sbp_bpe_tokens;

sbp_status sbp_bpe_added_read(sbp_bpe_tokens *out, sbp_arena *arena, const sbp_bpe_source *source,
                              const sbp_bpe_model *model, sbp_error *err);

/* The text of a token that is written as one, or as a map; "" for anything else. */
const char *sbp_bpe_token_text(const sbp_value *token);

/* The value that the files give a key such as eos_token; NULL if they lack the key. */
const sbp_value *sbp_bpe_named_token(const sbp_bpe_source *source, const char *key);

#endif
