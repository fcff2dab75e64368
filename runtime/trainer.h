/* Training: a plan, its executor, its data, and the run's settings. */
#ifndef SBP_RUNTIME_TRAINER_H
#define SBP_RUNTIME_TRAINER_H

#include "runtime/checkpoint/folder.h"
#include "runtime/data/prefetch.h"
#include "runtime/executor/executor.h"

typedef enum { SBP_LR_CONSTANT, SBP_LR_LINEAR, SBP_LR_COSINE, SBP_LR_INVERSE_SQRT } sbp_lr_type;

typedef struct {
    sbp_lr_type type;
    double peak, least;
    int64_t warmup_steps, steps;
} sbp_lr_schedule;

double sbp_lr_at(const sbp_lr_schedule *schedule, int64_t step); /* from 1 */

enum { SBP_FIRST_SCALE_EXPONENT = 16, SBP_CALM_STEPS_TO_GROW = 1000 };

struct sbp_trainer {
    sbp_arena *arena;
    sbp_plan *plan;
    sbp_arena *widened; /* of its schedule, once the experts have needed more room */
    sbp_feed feed;
    sbp_executor executor;
    sbp_trace trace;
    sbp_lr_schedule lr;
    sbp_loss_scale scale;
    int64_t steps_done, last_step;     /* of this run, which may stop before the schedule ends */
    const volatile sig_atomic_t *stop; /* may be NULL */
    sbp_recorded_list settings;
    const char *save_folder, *resume_folder; /* each may be NULL */
    bool saves_if_long;                      /* in a new folder, while it has none */
    bool is_saving_asked, is_interval_given; /* by the config */
    sbp_keep keep;
    unsigned tensor_files; /* the set that checkpoints have */
    uint64_t base;         /* as in sbp_training_state */
    int64_t last_saved;    /* the step */
    int64_t steps_taken;   /* since this start */
    /* For these, 0 is none. */
    int64_t save_every, validate_every;
    double clip_norm, time_limit_s, save_interval_s;
    double started_s, saved_at_s;
    double shortest_step_s, longest_step_s, last_pause_s; /* the last is what a save took */
    double seconds_at_peak;                               /* that a step's products would take */

    /* The data so far. */
    bool *is_given;               /* by tensor: a caller has set this input */
    sbp_batch_counts counts;      /* of the last batch */
    int64_t examples, tokens;     /* of the whole run */
    int64_t truncated[SBP_SIDES]; /* since this start */
    int64_t validation_batches;
    bool evaluates;
    sbp_evaluation evaluation;

    /* These are rank 0's. */
    sbp_prefetch *prefetch;
    sbp_position *read_to; /* in each source, by the steps that are done */
    const char *news;
    SBP_LIST(sbp_batch) held_out;
    sbp_bytes handed_on[SBP_FILES]; /* the files that checkpoints get as they are */
    const char *weights;            /* their path, or NULL */
};

/* input.c: rank 0 reads, and all get the batch. All three are collective. The first reads the
 * validation's batches, up to so many samples, and starts reading ahead. */
sbp_status sbp_input_start(sbp_trainer *trainer, int64_t validation_samples, sbp_error *err);
sbp_status sbp_input_next(sbp_trainer *trainer, sbp_error *err);
sbp_status sbp_input_held_out(sbp_trainer *trainer, int64_t batch, sbp_error *err);

/* tensors.c: all of a graph's inputs, of which a built-in model's batch has some. The second
 * refuses those that a caller has not set. */
sbp_inputs sbp_inputs_of(sbp_arena *arena, const sbp_request *request, const sbp_batch *batch);
sbp_status sbp_inputs_check_given(const sbp_trainer *trainer, sbp_error *err);

/* growth.c: collective. Runs the executor's passes and reads their totals, again with more room if
 * the experts need it. */
sbp_status sbp_trainer_run(sbp_trainer *trainer, sbp_status (*passes)(sbp_executor *, sbp_error *),
                           sbp_error *err);

/* settings.c: a key as it is recorded. */
const char *sbp_recorded_text(const sbp_config *config, const sbp_key *key);

/* evaluate.c, without dropout or z-loss: the loss of the current batch, and that of the
 * validation's.
 */
sbp_status sbp_evaluate_batch(double *loss, sbp_trainer *trainer, sbp_error *err);
sbp_status sbp_evaluate_for_saving(double *loss, sbp_trainer *trainer,
                                   sbp_error *err); /* it never grows */
sbp_status sbp_evaluate_held_out(double *loss, sbp_trainer *trainer, sbp_error *err);

/* The two halves of a step. Between them, the gradients lie in the layouts of the optimizer's
 * state. */
sbp_status sbp_trainer_differentiate(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err);
sbp_status sbp_trainer_update(const sbp_metrics *metrics, sbp_trainer *trainer, sbp_error *err);

#endif
