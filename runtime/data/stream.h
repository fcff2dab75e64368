/* A corpus as a seeded sequence of windows of ids. Each epoch shuffles the blocks, takes them in
 * groups of a few MB, cuts each group into windows, and shuffles those. So one group is in memory
 * at a time, and three numbers say where the stream stands. */
#ifndef SBP_RUNTIME_DATA_STREAM_H
#define SBP_RUNTIME_DATA_STREAM_H

#include "runtime/checkpoint/state.h"
#include "runtime/data/corpus.h"

/* Set the first five, and leave the rest zero. */
typedef struct {
    sbp_arena *arena;
    sbp_corpus *corpus;
    sbp_part part;
    int64_t length; /* of a window */
    uint64_t seed;
    sbp_position at; /* of the next window; it may be set at any time */

    sbp_arena *loaded; /* the group in memory */
    sbp_position loaded_at;
    sbp_ids ids;
} sbp_shuffle;

typedef struct {
    const int32_t *ids; /* until the next call */
    uint64_t key;       /* for this window's own random numbers */
    int64_t epoch;
} sbp_window;

sbp_status sbp_shuffle_next(sbp_window *out, sbp_shuffle *stream, sbp_error *err);

int64_t sbp_shuffle_groups(const sbp_shuffle *stream); /* of an epoch */

/* Whether `at` is a place that reading can have reached. */
sbp_status sbp_shuffle_check_place(bool *is_inside, sbp_shuffle *stream, sbp_error *err);

#endif
