/* Which tokenizer a run has: the config's, else its checkpoint's, else its model's. Only a run from
 * random weights falls back on bytes, numbered as ByT5's. A T5's is of pieces, and a causal model's
 * BPE. */
#ifndef SBP_RUNTIME_TOKENIZER_TOKENIZER_H
#define SBP_RUNTIME_TOKENIZER_TOKENIZER_H

#include "driver/config/config.h"
#include "runtime/tokenizer/bpe/bpe.h"
#include "runtime/tokenizer/pieces.h"

/* A tokenizer as it is stored. Files that are absent have no data. */
typedef struct {
    const char *name; /* for messages; NULL if there is none */
    sbp_bytes file[SBP_FILES];
} sbp_tokenizer_files;

/* What a run starts from. */
typedef struct {
    const char *weights;            /* their path; NULL if they are random */
    const sbp_tokenizer_files *own; /* of the checkpoint that is resumed, or NULL */
} sbp_run_origin;

typedef struct {
    sbp_tokenizer_files files;  /* that checkpoints get */
    sbp_piece_tokenizer pieces; /* it has no encoder for bytes, or where ids need none */
    sbp_bpe_tokenizer bpe;      /* nor has this */
    const sbp_family *family;
    bool is_causal, is_bytes;
    bool marks_words;        /* a decoded text begins with a space that was not in the text */
    int64_t start_id;        /* of a causal model's documents, or -1 */
    int64_t end_id;          /* -1 if a causal model trains on ids, and has no eos_token_id */
    sbp_sentinels sentinels; /* a causal model has none */
    const char *warning;     /* or NULL */
} sbp_tokenizer;

/* Checks that a model of this vocabulary can take the ids and `spans` sentinels. */
sbp_status sbp_tokenizer_open(sbp_tokenizer *out, sbp_arena *arena, const sbp_config *config,
                              const sbp_run_origin *origin, int64_t vocabulary, int64_t spans,
                              sbp_error *err);

/* Ids need no tokenizer, so theirs is only handed on. This loads it if it can, to decode them. */
void sbp_tokenizer_load_for_decoding(sbp_tokenizer *tokenizer, sbp_arena *arena,
                                     int64_t vocabulary);

/* Appends the ids of `text`, without the start and end ids. */
sbp_status sbp_tokenizer_encode(sbp_ids *ids, sbp_arena *arena, const sbp_tokenizer *tokenizer,
                                sbp_bytes text, sbp_error *err);

/* The same, and adds the text to `unknown`, which may be NULL. */
sbp_status sbp_tokenizer_encode_counting(sbp_ids *ids, sbp_unknown_count *unknown, sbp_arena *arena,
                                         const sbp_tokenizer *tokenizer, sbp_bytes text,
                                         sbp_error *err);

/* The text of one id, which may be a part of a character; or "<ID>" if that is not known. */
sbp_bytes sbp_tokenizer_decode(sbp_arena *arena, const sbp_tokenizer *tokenizer, int32_t id);

#endif
