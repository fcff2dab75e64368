/* From text to ids: a SentencePiece model, or bytes as ByT5 numbers them. */
#ifndef SBP_RUNTIME_DATA_TOKENIZER_H
#define SBP_RUNTIME_DATA_TOKENIZER_H

#include "formats/config.h"

typedef SBP_LIST(int32_t) sbp_ids;

typedef struct {
    struct sbp_pieces_model *pieces; /* NULL for bytes, and for ids that came without a tokenizer */
    sbp_bytes file;                  /* of that model */
    bool is_bytes;
    int64_t end_id;
    const char *description; /* for transformers; NULL if ids came without one */
    /* Sentinel k is first_sentinel + k * sentinel_step, for k below `sentinels`. */
    int64_t first_sentinel, sentinel_step, sentinels;
} sbp_tokenizer;

/* Reads data.tokenizer and data.sentinel, and checks that a model of this vocabulary can take the
 * ids and `spans` sentinels. */
sbp_status sbp_tokenizer_open(sbp_tokenizer *out, sbp_arena *arena, const sbp_config *config,
                              int64_t vocabulary, int64_t spans, sbp_error *err);

/* Appends the ids of `text`. */
sbp_status sbp_tokenizer_encode(sbp_ids *ids, sbp_arena *arena, const sbp_tokenizer *tokenizer,
                                sbp_bytes text, sbp_error *err);

#endif
