/* A checkpoint's training.json: what a run needs, besides its tensors, to go on exactly. */
#ifndef SBP_RUNTIME_CHECKPOINT_STATE_H
#define SBP_RUNTIME_CHECKPOINT_STATE_H

#include <stdint.h>

#include "formats/model_folder.h"

enum { SBP_MOST_LANES = 8 };

typedef struct {
    int64_t turn;       /* of its file in the epoch's order, from 1; 0 if it has none */
    int64_t offset;     /* in the unpacked text */
    int64_t is_checked; /* 1 once all of the file is known to be whole */
} sbp_lane_position;

typedef struct {
    int64_t taken; /* the files that lanes have begun */
    sbp_lane_position lane[SBP_MOST_LANES];
} sbp_shards_position;

typedef struct {
    int64_t epoch, group, window;
    sbp_shards_position shards; /* in a streamed corpus: where that group starts */
} sbp_position;

/* CRCs of a corpus: of all of it or of samples, and of its files' first and last bytes. */
typedef struct {
    int64_t all, heads, tails;
} sbp_content;

typedef struct {
    sbp_position at;
    int64_t digest;   /* of the data's size, and of all else that `at` depends on */
    bool has_content; /* version 1 lacks the rest */
    int64_t order;    /* the same digest, without the exact size */
    sbp_content content;
} sbp_data_place;

/* In fp16 the loss is scaled up, so that small gradients survive. After an overflow the scale is
 * halved, and after a run of steps without one it is doubled. All ranks see the same summed norm,
 * and so keep the same scale. */
typedef struct {
    bool is_dynamic; /* else the scale is 1 */
    int64_t exponent;
    int64_t calm_steps; /* since it last changed */
} sbp_loss_scale;

enum { SBP_MOST_SCALE_EXPONENT = 32 };

typedef struct {
    const char *key, *value;
} sbp_recorded;

#define SBP_NOT_SET "not set" /* the value of a key without a default */

typedef SBP_LIST(sbp_recorded) sbp_recorded_list;

typedef struct {
    const char *name;
    uint64_t checksum;
} sbp_tensor_checksum;

typedef struct {
    int64_t step;
    SBP_LIST(sbp_data_place) sources; /* at least one */
    int64_t examples, tokens;         /* that were trained on; 0 if it does not say */
    uint64_t base;                    /* under adapters: the sum of its weights' checksums; or 0 */
    sbp_loss_scale scale;
    bool has_checksums;         /* version 1 has neither those nor the settings */
    sbp_recorded_list settings; /* by their config keys */
    unsigned files;             /* the set that it may have, besides this one */
    int64_t crc[SBP_FILES];     /* of a file of tensors: of its header */
    SBP_LIST(sbp_tensor_checksum) tensors;
} sbp_training_state;

int64_t sbp_crc_of(sbp_bytes bytes);

const char *sbp_recorded_find(const sbp_recorded_list *settings, const char *key); /* or "" */

sbp_status sbp_training_state_text(sbp_bytes *out, sbp_arena *arena,
                                   const sbp_training_state *state, sbp_error *err);
sbp_status sbp_training_state_read(sbp_training_state *out, sbp_arena *arena, const char *path,
                                   sbp_error *err);

#endif
