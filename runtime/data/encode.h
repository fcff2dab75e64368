/* From a part of a text file to ids. */
#ifndef SBP_RUNTIME_DATA_ENCODE_H
#define SBP_RUNTIME_DATA_ENCODE_H

#include "runtime/data/corpus_form.h"
#include "runtime/data/skips.h"
#include "runtime/tokenizer/tokenizer.h"

/* The last two are not read as a run goes on, and the last is a caller's. */
typedef enum {
    SBP_DATA_TEXT,
    SBP_DATA_IDS,
    SBP_DATA_PAIRS,
    SBP_DATA_BATCH,
    SBP_DATA_GIVEN
} sbp_data_kind;

/* How all of a run's files are read. */
typedef struct {
    sbp_data_kind kind;
    sbp_corpus_form form;
    sbp_fields fields;
    const char *prefix; /* of a pair's input */
    const sbp_tokenizer *tokenizer;
    int64_t vocabulary;
    double max_skipped, max_unknown;
} sbp_data_rules;

/* The ids from `first` on are an input and then its target, each with its end id. For a causal
 * model the target continues the input, which has the start id and no end id, and may be empty. */
typedef struct {
    int first, input, target;
} sbp_pair;

/* Set the arena, and leave the rest zero. */
typedef struct {
    sbp_arena *arena;
    sbp_ids ids; /* each document has the start id, if there is one, and the end id */
    SBP_LIST(sbp_pair) pairs;
    sbp_unknown_count *unknown; /* to add to, or NULL */
} sbp_encoded;

/* Sets `has_records` by the start of a file, or refuses the file. */
sbp_status sbp_encode_find_form(sbp_text_file *file, const sbp_data_rules *rules, sbp_error *err);

/* Appends the documents between two boundaries. */
sbp_status sbp_encode(sbp_encoded *out, sbp_skips *skips, const sbp_data_rules *rules,
                      const sbp_text_file *file, size_t start, size_t stop, sbp_error *err);

#endif
