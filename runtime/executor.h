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
    int32_t *staging;       /* host memory for an input's shard */

    /* The caller keeps these current. */
    uint64_t seed;
    bool is_evaluating;  /* nothing is dropped out */
    sbp_adamw optimizer; /* its step also keys the random numbers */
} sbp_executor;

/* Local. Buffers start as zeros. The plan and the batch must outlive the executor. */
sbp_status sbp_executor_prepare(sbp_executor *out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_plan *plan, const sbp_batch *batch, sbp_error *err);

/* These two are collective. `micro_batch` counts from 0, and matters to that phase only. */
sbp_status sbp_executor_connect(sbp_executor *executor, sbp_error *err);
sbp_status sbp_executor_run(sbp_executor *executor, sbp_phase phase, int64_t micro_batch,
                            sbp_error *err);

void *sbp_executor_buffer(const sbp_executor *executor, int buffer); /* NULL for -1 */

#endif
