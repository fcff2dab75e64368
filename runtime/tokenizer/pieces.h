/* A T5 tokenizer with the ids that transformers gives: the text is cut at the added tokens and
 * at white space, and SentencePiece encodes each word. */
#ifndef SBP_RUNTIME_TOKENIZER_PIECES_H
#define SBP_RUNTIME_TOKENIZER_PIECES_H

#include "formats/model_folder.h"
#include "runtime/tokenizer/ids.h"

enum { SBP_T5_SENTINELS = 100 };

/* Sentinel k is first + k * step, for k below `count`. */
typedef struct {
    int64_t first, step, count;
} sbp_sentinels;

typedef struct {
    int64_t end_id, unknown_id;
    int64_t ids;     /* one more than the highest that is no sentinel's */
    uint64_t digest; /* of those; both forms of a tokenizer have the same */
    sbp_sentinels sentinels;
    int64_t added_sentinels; /* 0 if they are among the pieces, as mT5's are */
    struct sbp_encoder *encoder;
} sbp_piece_tokenizer;

/* `file` has a tokenizer.json or a spiece.model, and what goes with it; absent ones have no data.
 * `name` is for messages. Added sentinels past the `vocabulary` stay plain text. */
sbp_status sbp_pieces_load(sbp_piece_tokenizer *out, sbp_arena *arena,
                           const sbp_bytes file[SBP_FILES], const char *name, int64_t vocabulary,
                           sbp_error *err);

sbp_status sbp_pieces_append(sbp_ids *ids, sbp_arena *arena, const sbp_piece_tokenizer *pieces,
                             sbp_bytes text, sbp_error *err);

/* With a space for each word mark. NULL if it has no such id. */
const char *sbp_pieces_decode(sbp_arena *arena, const sbp_piece_tokenizer *pieces, int32_t id);

/* Adds a text, and the `ids` that it gave. */
void sbp_pieces_count_unknown(sbp_unknown_count *out, const sbp_piece_tokenizer *pieces,
                              sbp_bytes text, const int32_t *ids, int count);

#endif
