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
    assert(last == 0 || last == 1);
    return (sbp_factored){.shard = trained_of(e, instruction),
                          .rows = last ? local[0] : 1,
                          .columns = local[last],
                          .all_rows = last ? whole[0] : 1,
                          .all_columns = whole[last],
                          .row_moments = sbp_executor_buffer(e, buffer[SBP_SLOT_ROWS]),
                          .carries_rows = carries(e, instruction, true),
                          .carries_columns = carries(e, instruction, false),
                          .sums = sbp_executor_buffer(e, buffer[SBP_SLOT_SUMS]),
                          .update_squares = sbp_executor_buffer(e, buffer[SBP_SLOT_UPDATE_SQUARES]),
                          .all_matrices = 1,
                          .is_first_replica = t->first_replica};
}

/* A chain of Adam's updates is one launch. So is the norm, when its last gradient is ready. */
sbp_status sbp_updates_prepare(const sbp_executor *e, sbp_arena *arena, sbp_error *err)
{
    const sbp_stage *stage = &e->plan->schedule.stage[e->stage];
    const sbp_device *dev = e->comm->device;
    sbp_trained *squared = NULL;
    sbp_task *last_square = NULL;
    int squares = 0;
    SBP_TRY(dev->alloc_staging((void **)&squared, dev,
                               2 * (size_t)stage->parameters.count * sizeof *squared, err));
    sbp_arena_defer(arena, dev->release_staging, squared);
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
    if (instruction->action == SBP_DO_SQUARE) {
        if (t->trained)
            dev->add_squares(dev, totals + 1, t->trained, t->trained_count);
    } else if (instruction->action == SBP_DO_FACTOR) {
        dev->adafactor(dev, SBP_ADAFACTOR_MOMENTS, t->factored, &e->optimizer);
    } else if (instruction->action == SBP_DO_MEASURE) {
        dev->adafactor(dev, SBP_ADAFACTOR_MEASURE, t->factored, &e->optimizer);
    } else if (t->factored) {
        for (int i = 0; i < instruction->chain; i++)
            dev->adafactor(dev, SBP_ADAFACTOR_UPDATE, t[i].factored, &e->optimizer);
    } else {
        dev->adamw(dev, t->trained, t->trained_count, &e->optimizer);
    }
}
