/* A causal model's tokenizer.json, with the ids that transformers' AutoTokenizer gives:
 *
 *     added tokens -> normaliser -> normalised added tokens -> pre-tokenizer -> merges
 *
 * Encoding uses buffers and a cache in its arena, so one thread at a time may do it. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_BPE_H
#define SBP_RUNTIME_TOKENIZER_BPE_BPE_H

#include "formats/model_folder.h"
#include "runtime/tokenizer/ids.h"

#define SBP_HOW_TO_GET_TOKENIZER_JSON                                                              \
    "transformers writes one with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"

typedef struct {
    int64_t start_id, end_id; /* -1 if the files name none */
    int64_t default_end_id;   /* that of its class in transformers, or -1 */
    int64_t ids;              /* one more than the highest */
    uint64_t digest;          /* of its tokens and merges */
    bool marks_words;         /* it puts a space before a text */
    const char *warning;      /* or NULL */
    struct sbp_bpe_encoder *encoder;
} sbp_bpe_tokenizer;

typedef struct {
    const sbp_bytes *file;  /* SBP_FILES of them; absent ones have no data */
    const char *name;       /* for messages */
    const char *model_type; /* by which transformers may choose other steps than the file's */
    int64_t vocabulary;     /* special tokens past it stay plain text */
} sbp_bpe_spec;

/* On failure `out` has no encoder. */
sbp_status sbp_bpe_load(sbp_bpe_tokenizer *out, sbp_arena *arena, const sbp_bpe_spec *spec,
                        sbp_error *err);

/* Without the start and end ids. Refuses a text that is not UTF-8. `unknown` may be NULL. */
sbp_status sbp_bpe_append(sbp_ids *ids, sbp_unknown_count *unknown, sbp_arena *arena,
                          const sbp_bpe_tokenizer *bpe, sbp_bytes text, sbp_error *err);

/* It may be a part of a character. It has no data if there is no such id. */
sbp_bytes sbp_bpe_decode(sbp_arena *arena, const sbp_bpe_tokenizer *bpe, int32_t id);

#endif
