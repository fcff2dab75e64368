/* What a run trains on: one fixed batch, or span-corrupted samples of a corpus. A batch depends on
 * the seed and the position alone. */
#ifndef SBP_RUNTIME_DATA_FEED_H
#define SBP_RUNTIME_DATA_FEED_H

#include "formats/batch.h"
#include "runtime/data/stream.h"

typedef struct {
    sbp_batch batch;
    bool is_fixed, has_held_out;
    sbp_t5 model;
    sbp_t5_batch sizes; /* of a whole step */
    sbp_t5_spans spans;
    sbp_tokenizer tokenizer;
    sbp_corpus corpus;
    sbp_stream stream[SBP_PARTS];
} sbp_feed;

sbp_status sbp_feed_check(const sbp_config *config, sbp_error *err); /* that it has one source */

/* Without `reads`, it only makes room for batches that another rank reads. `out` must not move. */
sbp_status sbp_feed_open(sbp_feed *out, sbp_arena *arena, const sbp_config *config,
                         const sbp_t5 *model, sbp_t5_batch sizes, bool reads, sbp_error *err);

/* Fills the batch. The held-out part ends after one epoch: samples past that have no labels. */
sbp_status sbp_feed_next(sbp_feed *feed, sbp_part part, sbp_error *err);

/* Differs if a position would mean something else. */
int64_t sbp_feed_digest(const sbp_feed *feed);

#endif
