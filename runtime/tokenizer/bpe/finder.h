/* Finds added tokens in a text: the leftmost, and of those the longest. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_FINDER_H
#define SBP_RUNTIME_TOKENIZER_BPE_FINDER_H

#include "runtime/tokenizer/bpe/added.h"

/* A trie. Set the map's arena, and leave the rest zero. */
typedef struct {
    sbp_map nodes; /* by their parent's number and a byte */
    bool starts_token[256];
} sbp_token_finder;

/* The token must outlive the finder. The first of a text holds. */
void sbp_finder_add(sbp_token_finder *finder, sbp_bytes text, const sbp_bpe_token *token);

/* A walk over a text of valid UTF-8. Set the text, and leave the rest zero. */
typedef struct {
    sbp_bytes text;
    const sbp_bpe_token *token; /* NULL once there is no more */
    size_t start, stop;         /* of the plain text before it */
    size_t searched, taken;     /* where the token ends, without and with its white space */
} sbp_found_token;

void sbp_finder_next(sbp_found_token *found, const sbp_token_finder *finder);

#endif
