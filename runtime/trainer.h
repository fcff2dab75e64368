/* Training: a plan, its executor, and the optimizer's settings. */
#ifndef SBP_RUNTIME_TRAINER_H
#define SBP_RUNTIME_TRAINER_H

#include "runtime/executor.h"

struct sbp_trainer {
    sbp_arena *arena;
    sbp_plan *plan;
    sbp_batch batch;
    sbp_executor executor;
    int64_t steps, steps_done;
    double clip_norm; /* 0: none */
};

/* The two halves of a step. Between them, the gradients lie in the layouts of the optimizer's
 * state. */
sbp_status sbp_trainer_differentiate(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err);
sbp_status sbp_trainer_update(const sbp_metrics *metrics, sbp_trainer *trainer, sbp_error *err);

#endif
