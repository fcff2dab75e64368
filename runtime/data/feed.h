/* What a run trains on: one fixed batch, pairs, or windows of a corpus, span-corrupted for T5. A
 * batch depends on the seed and the position alone. */
#ifndef SBP_RUNTIME_DATA_FEED_H
#define SBP_RUNTIME_DATA_FEED_H

#include "models/batch.h"
#include "runtime/data/mixture.h"

enum { SBP_INPUTS, SBP_TARGETS, SBP_SIDES };

/* What a batch has in it. */
typedef struct {
    int64_t examples; /* windows or pairs; 0 after the held-out part's end */
    int64_t truncated[SBP_SIDES];
    int64_t skipped_lines; /* all so far */
    double epochs;         /* that are done with it */
} sbp_batch_counts;

/* How full a sample is, while pairs are put into it. */
typedef struct {
    int64_t inputs, targets, pairs;
} sbp_sample_use;

/* After it is open, only one thread at a time may read on; the others may use what is above
 * `mixture`, and sbp_feed_place(). */
typedef struct {
    sbp_arena *arena;
    sbp_batch batch; /* that the executor reads */
    sbp_data_kind kind;
    bool has_held_out, packs;
    const sbp_model *model;
    sbp_batch_spec sizes; /* of a whole step */
    sbp_t5_spans spans;   /* a causal model has only `raw`: its inputs, and one more label */
    sbp_tokenizer tokenizer;
    sbp_data_rules rules;
    const char *description;
    sbp_mixture mixture[SBP_PARTS];
    sbp_arena *held_out;  /* of that part's streams */
    sbp_sample_use *used; /* by sample */
} sbp_feed;

typedef struct {
    const sbp_config *config;
    const sbp_model *model; /* it must outlive the feed */
    sbp_batch_spec sizes;
    const sbp_run_origin *origin; /* without it, there is only room for another rank's batches */
    bool evaluates;               /* all is held out, unless the config holds some out */
} sbp_feed_spec;

/* `out` must not move. */
sbp_status sbp_feed_open(sbp_feed *out, sbp_arena *arena, sbp_warnings *warnings,
                         const sbp_feed_spec *spec, sbp_error *err);

/* What reading has to say with a batch. Start both lists with sbp_warnings_in(). */
typedef struct {
    sbp_batch_counts counts;
    sbp_warnings warnings, news;
} sbp_batch_notes;

/* Fills a batch of the feed's sizes. The held-out part ends after one epoch: samples past that have
 * no labels. It is an error if that part has none at all. */
sbp_status sbp_feed_next(sbp_batch *batch, sbp_batch_notes *notes, sbp_feed *feed, sbp_part part,
                         sbp_error *err);

/* Hands on the lines that reading has skipped. Returns how many they are in all. */
int64_t sbp_feed_pass_on_skips(sbp_warnings *warnings, sbp_feed *feed);

/* Goes on from a checkpoint's place, or warns that it cannot. */
sbp_status sbp_feed_seek(sbp_feed *feed, sbp_warnings *warnings, const sbp_training_state *saved,
                         sbp_error *err);

/* Sets the state's sources, for one position in each. */
void sbp_feed_place(sbp_training_state *state, sbp_arena *arena, const sbp_feed *feed,
                    const sbp_position *at);

/* batches.c. Each puts an example into a batch that was cleared. */
void sbp_batch_clear(sbp_batch *batch, const sbp_feed *feed);
void sbp_batch_add_window(sbp_batch *batch, const sbp_feed *feed, int64_t sample,
                          sbp_example window);

/* Into the first sample from `first` on that has room for it; false if none has. */
bool sbp_batch_add_pair(sbp_batch *batch, sbp_batch_counts *counts, const sbp_feed *feed,
                        int64_t first, sbp_example pair);

#endif
