/* The files of data.text or data.tokens, as numbered blocks of ids. A block is read and tokenized
 * only when it is asked for, so a corpus of any size opens at once and in little memory. */
#ifndef SBP_RUNTIME_DATA_CORPUS_H
#define SBP_RUNTIME_DATA_CORPUS_H

#include "runtime/checkpoint/state.h"
#include "runtime/data/skips.h"
#include "runtime/data/tokenizer.h"

/* The end of each file is held out. What a file cannot give, since it is cut only between records,
 * the next ones make up. */
typedef enum { SBP_TRAINING, SBP_HELD_OUT, SBP_PARTS } sbp_part;

typedef struct {
    const sbp_tokenizer *tokenizer;
    int64_t vocabulary;
    bool is_text;
    SBP_LIST(struct sbp_corpus_file) files;
    int64_t blocks[SBP_PARTS];
    int64_t length[SBP_PARTS]; /* in bytes of text, or in ids */
    size_t cleaned_bytes;      /* of the files that are held in memory */
    int64_t size_bytes;        /* of all files, as they lie */
    sbp_content content;
    sbp_skips skips;
    sbp_unknown_count *unknown; /* while it is being counted; else NULL */
} sbp_corpus;

/* It tries a few blocks, so that text which the tokenizer does not know is refused at once. */
sbp_status sbp_corpus_open(sbp_corpus *out, sbp_arena *arena, const sbp_config *config,
                           const sbp_tokenizer *tokenizer, int64_t vocabulary, sbp_error *err);

/* Appends a block's ids. Each document ends with the end id. */
sbp_status sbp_corpus_read(sbp_ids *ids, sbp_arena *arena, sbp_corpus *corpus, sbp_part part,
                           int64_t block, sbp_error *err);

/* Fails if too many of the lines that were read had to be skipped. */
sbp_status sbp_corpus_check_skips(sbp_corpus *corpus, sbp_error *err);

#endif
