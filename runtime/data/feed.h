/* What a run trains on: one fixed batch, or span-corrupted samples of a corpus. A batch depends on
 * the seed and the position alone. */
#ifndef SBP_RUNTIME_DATA_FEED_H
#define SBP_RUNTIME_DATA_FEED_H

#include "models/families/t5_batch.h"
#include "runtime/data/stream.h"

typedef struct {
    sbp_batch batch;
    bool is_fixed, has_held_out;
    sbp_t5 model;
    sbp_batch_spec sizes; /* of a whole step */
    sbp_t5_spans spans;
    sbp_tokenizer tokenizer;
    sbp_corpus corpus;
    sbp_shuffle stream[SBP_PARTS];
} sbp_feed;

sbp_status sbp_feed_check(const sbp_config *config, sbp_error *err); /* that it has one source */

/* Without an `origin`, it only makes room for another rank's batches. `out` must not move. */
sbp_status sbp_feed_open(sbp_feed *out, sbp_arena *arena, const sbp_config *config,
                         const sbp_t5 *model, sbp_batch_spec sizes, const sbp_run_origin *origin,
                         sbp_error *err);

/* Fills the batch. The held-out part ends after one epoch: samples past that have no labels. */
sbp_status sbp_feed_next(sbp_feed *feed, sbp_part part, sbp_error *err);

/* Where reading stands, and in what. */
sbp_data_place sbp_feed_place(const sbp_feed *feed);

/* Goes on from that place if it is one in this data. Else, or if the data was changed, `warning`
 * says so. */
sbp_status sbp_feed_seek(const char **warning, sbp_feed *feed, const sbp_data_place *saved,
                         sbp_error *err);

/* "3 files of text, 120,512 bytes; tokenizer: spiece.model" */
const char *sbp_feed_describe(sbp_arena *arena, const sbp_feed *feed);

#endif
