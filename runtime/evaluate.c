/* Losses without training. */
#include <math.h>

#include "runtime/trainer.h"

static int32_t count_labels(const sbp_trainer *trainer)
{
    return *trainer->feed.batch.input[SBP_LABEL_COUNT].values;
}

static sbp_status sum_loss(double *loss, const sbp_executor *e, sbp_error *err)
{
    *loss = e->totals[0];
    return sbp_mpi_reduce(loss, 1, MPI_DOUBLE, MPI_SUM, e->comm->world, "summing the loss", err);
}

sbp_status sbp_evaluate_batch(double *loss, sbp_trainer *trainer, sbp_error *err)
{
    SBP_TRY(sbp_trainer_run(trainer, sbp_executor_evaluate, err));
    return sum_loss(loss, &trainer->executor, err);
}

sbp_status sbp_evaluate_for_saving(double *loss, sbp_trainer *trainer, sbp_error *err)
{
    SBP_TRY(sbp_executor_evaluate(&trainer->executor, err));
    SBP_TRY(sbp_executor_read_totals(&trainer->executor, err));
    return sum_loss(loss, &trainer->executor, err);
}

/* Adds the current batch to a mean over labels. */
static sbp_status add_batch(sbp_evaluation *so_far, sbp_trainer *trainer, sbp_error *err)
{
    double loss = 0;
    SBP_TRY(sbp_evaluate_batch(&loss, trainer, err));
    so_far->labels += count_labels(trainer);
    so_far->loss +=
        (loss - so_far->loss) * count_labels(trainer) / (double)sbp_max(1, so_far->labels);
    return SBP_OK;
}

sbp_status sbp_evaluate_held_out(double *loss, sbp_trainer *trainer, sbp_error *err)
{
    sbp_evaluation all = {0};
    for (int64_t b = 0; b < trainer->validation_batches; b++) {
        SBP_TRY(sbp_input_held_out(trainer, b, err));
        SBP_TRY(add_batch(&all, trainer, err));
    }
    *loss = all.loss;
    return SBP_OK;
}

sbp_status sbp_trainer_evaluate(sbp_evaluation *out, sbp_trainer *trainer, sbp_error *err)
{
    sbp_evaluation *so_far = &trainer->evaluation;
    if (trainer->feed.kind == SBP_DATA_GIVEN) {
        *so_far = (sbp_evaluation){
            .examples = trainer->feed.sizes.samples, .done = 1, .is_complete = true};
        SBP_TRY(sbp_inputs_check_given(trainer, err));
        SBP_TRY(sbp_evaluate_batch(&so_far->loss, trainer, err));
    } else if (!trainer->evaluates) {
        return SBP_BAD_INPUT(err, "this trainer trains; set `evaluates` in its options");
    } else if (!so_far->is_complete) {
        SBP_TRY(sbp_input_next(trainer, err));
        if (trainer->counts.examples)
            SBP_TRY(add_batch(so_far, trainer, err));
        so_far->is_complete = !trainer->counts.examples || trainer->feed.kind == SBP_DATA_BATCH;
        so_far->done = so_far->is_complete ? 1 : trainer->counts.epochs;
        so_far->examples = trainer->examples;
        so_far->truncated_inputs = trainer->truncated[SBP_INPUTS];
        so_far->truncated_targets = trainer->truncated[SBP_TARGETS];
        so_far->skipped_lines = trainer->counts.skipped_lines;
    }
    *out = *so_far;
    if (isfinite(out->loss))
        return SBP_OK;
    return SBP_FAIL(err, SBP_ERR_DIVERGED, "the loss is %g; %s", out->loss,
                    trainer->scale.is_dynamic ? "fp16 ends at 65504, so try train.precision: bf16"
                                              : "check the weights");
}
