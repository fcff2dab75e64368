/* Runs a plan's schedule on one rank. All memory is one arena of the plan's peak size, laid out by
 * the schedule, and all calls are worked out beforehand. */
#ifndef SBP_RUNTIME_EXECUTOR_H
#define SBP_RUNTIME_EXECUTOR_H

#include "comm/comm.h"
#include "formats/batch.h"
#include "planner/plan.h"

typedef struct {
    sbp_comm *comm;
    const sbp_plan *plan;
    char *memory;
    struct sbp_task *tasks; /* one for each instruction */
    float *totals; /* staging memory: these two, and then the inputs' shards of every micro-batch */

    /* The caller keeps these current. */
    uint64_t seed;
    bool is_evaluating;  /* nothing is dropped out */
    float loss_scale;    /* the gradient that backward starts from; 1 at first */
    sbp_adamw optimizer; /* its step also keys the random numbers */
} sbp_executor;

/* Local. Buffers start as zeros. The plan and the batch must outlive the executor. */
sbp_status sbp_executor_prepare(sbp_executor *out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_plan *plan, const sbp_batch *batch, sbp_error *err);

/* These are collective. `micro_batch` counts from 0, and matters to that phase only. On a GPU,
 * running a phase only queues it. */
sbp_status sbp_executor_connect(sbp_executor *executor, sbp_error *err);
sbp_status sbp_executor_run(sbp_executor *executor, sbp_phase phase, int64_t micro_batch,
                            sbp_error *err);

/* Waits for all that is queued, and leaves the loss and the squared gradient norm in `totals`. It
 * must come between two runs of a micro-batch's forward phase. */
sbp_status sbp_executor_read_totals(sbp_executor *executor, sbp_error *err);

void *sbp_executor_buffer(const sbp_executor *executor, int buffer); /* NULL for -1 */

#endif
