/* A checkpoint's training.json: what a run needs, besides its tensors, to go on exactly. */
#ifndef SBP_FORMATS_TRAINING_STATE_H
#define SBP_FORMATS_TRAINING_STATE_H

#include <stdint.h>

#include "formats/file.h"

typedef struct {
    int64_t epoch, group, window;
} sbp_position;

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
    int64_t step;
    int64_t digest; /* of the data in which `at` is a place */
    sbp_position at;
    sbp_loss_scale scale;
} sbp_training_state;

const char *sbp_training_state_text(sbp_arena *arena, const sbp_training_state *state);
sbp_status sbp_training_state_read(sbp_training_state *out, sbp_arena *arena, const char *path,
                                   sbp_error *err);

#endif
