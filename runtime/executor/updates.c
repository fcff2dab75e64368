/* The gradients' norm, and the optimizer's step. */
#include <assert.h>

#include "runtime/executor/task.h"

static sbp_trained trained_of(const sbp_executor *e, int instruction)
{
    const int *buffer = e->list[instruction].buffer;
    return (sbp_trained){.elements = sbp_view_elements(&e->tasks[instruction].view),
                         .gradient = sbp_executor_buffer(e, buffer[SBP_SLOT_IN]),
                         .weights = sbp_executor_buffer(e, buffer[SBP_SLOT_OUT]),
                         .moments = sbp_executor_buffer(e, buffer[SBP_SLOT_OTHER]),
                         .narrow = sbp_executor_buffer(e, buffer[SBP_SLOT_NARROW]),
                         .decays =
                             !e->is_undecayed || !e->is_undecayed[e->list[instruction].tensor]};
}

static bool carries(const sbp_executor *e, int instruction, bool of_rows)
{
    const sbp_moment_form form = sbp_factor_of(&e->tasks[instruction].view.whole.shape,
                                               &e->list[instruction].layout, of_rows);
    return sbp_group_index(&e->plan->request.mesh, form.summed_axes, e->index) == 0;
}

static sbp_factored factored_of(const sbp_executor *e, int instruction)
{
    const sbp_task *t = &e->tasks[instruction];
    const int *buffer = e->list[instruction].buffer;
    const int64_t *local = t->view.shard.shape.extent;
    const int64_t *whole = t->view.whole.shape.extent;
    int last = t->view.whole.shape.dims - 1;
    return (sbp_factored){.shard = trained_of(e, instruction),
                          .rows = last ? local[last - 1] : 1,
                          .columns = local[last],
                          .all_rows = last ? whole[last - 1] : 1,
                          .all_columns = whole[last],
                          .row_moments = sbp_executor_buffer(e, buffer[SBP_SLOT_ROWS]),
                          .carries_rows = carries(e, instruction, true),
                          .carries_columns = carries(e, instruction, false),
                          .sums = sbp_executor_buffer(e, buffer[SBP_SLOT_SUMS]),
                          .update_squares = sbp_executor_buffer(e, buffer[SBP_SLOT_UPDATE_SQUARES]),
                          .all_matrices = sbp_factor_matrices(&t->view.whole.shape),
                          .is_first_replica = t->first_replica};
}

/* A stack has a call for each of this rank's matrices. The sums of the others' are zeros here. */
static void run_factored(const sbp_executor *e, const sbp_task *t, sbp_adafactor_pass pass)
{
    const sbp_device *dev = t->device;
    const sbp_factored *all = t->factored;
    sbp_shard own = t->view.shard;
    sbp_shard whole = t->view.whole;
    own.shape.dims = whole.shape.dims = (int)sbp_max(0, own.shape.dims - 2);
    if (all->all_matrices > 1 || !sbp_shape_elements(&own.shape)) {
        size_t size_bytes = (size_t)all->all_matrices * sizeof(float);
        if (pass == SBP_ADAFACTOR_MOMENTS)
            dev->zero(dev, all->sums, SBP_FACTORED_SUMS * size_bytes);
        else if (pass == SBP_ADAFACTOR_MEASURE)
            dev->zero(dev, all->update_squares, size_bytes);
    }
    int64_t run = sbp_shard_row_length(&own);
    for (int64_t m = 0; m < sbp_shape_elements(&own.shape); m++) {
        sbp_factored one = *all;
        one.matrix = sbp_shard_row_offset(&own, &whole, m / run) + m % run;
        one.shard.elements = all->rows * all->columns;
        one.shard.gradient += m * one.shard.elements;
        one.shard.weights += m * one.shard.elements;
        one.shard.narrow =
            sbp_elements_after(all->shard.narrow, dev->dtype, m * one.shard.elements);
        one.shard.moments += m * all->columns;
        one.row_moments = sbp_elements_after(all->row_moments, SBP_FP32, m * all->rows);
        one.sums += one.matrix * SBP_FACTORED_SUMS;
        one.update_squares += one.matrix;
        dev->adafactor(dev, pass, &one, &e->optimizer);
    }
}

/* A chain of Adam's updates is one launch. So is the norm, when its last gradient is ready. */
sbp_status sbp_updates_prepare(const sbp_executor *e, sbp_arena *arena, sbp_error *err)
{
    const sbp_stage *stage = &e->plan->schedule.stage[e->stage];
    sbp_trained *squared = NULL;
    sbp_task *last_square = NULL;
    int squares = 0;
    SBP_TRY(sbp_executor_staging((void **)&squared, e, 2L * stage->parameters.count,
                                 sizeof *squared, err));
    sbp_trained *updated = squared + stage->parameters.count;
    for (int i = stage->first_instruction; i < stage->first_instruction + stage->instructions;
         i++) {
        const sbp_instruction *instruction = &e->list[i];
        sbp_task *t = &e->tasks[i];
        bool is_factored = instruction->action == SBP_DO_FACTOR ||
                           instruction->action == SBP_DO_MEASURE ||
                           (instruction->action == SBP_DO_UPDATE && e->plan->request.is_factored);
        if (is_factored) {
            const sbp_factored own = factored_of(e, i);
            t->factored = sbp_copy(arena, &own, sizeof own);
        } else if (instruction->action == SBP_DO_UPDATE) {
            t->trained = updated;
            t->trained_count = instruction->chain;
            *updated++ = trained_of(e, i);
        } else if (instruction->action == SBP_DO_SQUARE && t->first_replica) {
            last_square = t;
            squared[squares++] = trained_of(e, i);
        }
    }
    if (last_square) {
        last_square->trained = squared;
        last_square->trained_count = squares;
    }
    return SBP_OK;
}

void sbp_updates_run(const sbp_executor *e, int index)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_task *t = &e->tasks[index];
    const sbp_device *dev = t->device;
    float *totals = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_OUT]);
    assert(instruction->action >= SBP_DO_SQUARE && instruction->action <= SBP_DO_UPDATE);
    if (instruction->action == SBP_DO_SQUARE) {
        if (t->trained)
            dev->add_squares(dev, totals + 1, t->trained, t->trained_count);
    } else if (instruction->action == SBP_DO_FACTOR) {
        run_factored(e, t, SBP_ADAFACTOR_MOMENTS);
    } else if (instruction->action == SBP_DO_MEASURE) {
        run_factored(e, t, SBP_ADAFACTOR_MEASURE);
    } else if (t->factored) {
        for (int i = 0; i < instruction->chain; i++)
            run_factored(e, t + i, SBP_ADAFACTOR_UPDATE);
    } else {
        dev->adamw(dev, t->trained, t->trained_count, &e->optimizer);
    }
}
