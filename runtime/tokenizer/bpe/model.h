/* A vocabulary and its merges: from a word to ids. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_MODEL_H
#define SBP_RUNTIME_TOKENIZER_BPE_MODEL_H

#include "formats/value.h"
#include "libsbp/base/map.h"
#include "runtime/tokenizer/bpe/merge.h"
#include "runtime/tokenizer/ids.h"

enum { SBP_MOST_BPE_IDS = 1 << 22 };

/* A character that is no token becomes the tokens of its bytes, else the unknown one, else none. */
typedef struct {
    const char *unknown; /* or NULL */
    bool fuses_unknown, falls_back_on_bytes;
    bool ignores_merges; /* for a word that is a token */
} sbp_bpe_options;

typedef struct {
    sbp_bpe_options options;
    sbp_map ids;        /* by their tokens */
    const char **token; /* of each id below `id_limit`, or NULL */
    int32_t count, id_limit;
    int32_t unknown_id, byte_id[256]; /* -1 for what it lacks */
    sbp_merges merges;
    uint64_t digest;
    bool has_mark, joins_mark[256]; /* whether a token that ends in a byte merges with a mark */
    sbp_map words;                  /* that were merged before: the number of ids, and then those */
    int64_t unknown_ids, lost_letters; /* so far */
} sbp_bpe_model;

/* `model` is that part of a tokenizer.json. */
sbp_status sbp_bpe_model_read(sbp_bpe_model *out, sbp_arena *arena, const sbp_value *model,
                              sbp_bpe_options options, sbp_error *err);

int32_t sbp_bpe_model_find(const sbp_bpe_model *model, const char *token, size_t size); /* or -1 */

/* `word` is valid UTF-8, of any length. */
void sbp_bpe_model_append(sbp_ids *ids, sbp_arena *arena, sbp_bpe_model *model, sbp_bytes word);

#endif
