/* What the executor's files share. */
#ifndef SBP_RUNTIME_EXECUTOR_TASK_H
#define SBP_RUNTIME_EXECUTOR_TASK_H

#include "comm/transfer.h"
#include "runtime/executor/executor.h"
#include "runtime/kernels/kernels.h"

/* An instruction, worked out for this rank. */
typedef struct sbp_task {
    const sbp_device *device; /* the table of its type */
    const sbp_kernel *kernel;
    sbp_call *call;
    int64_t micro_batch; /* that the call was last aimed at */
    sbp_transfer *transfer;
    const sbp_input *input;
    int64_t staged_at; /* where its micro-batches start in the staging memory, in elements */
    sbp_view view;     /* of an instruction about a tensor */
    bool first_replica, first_term; /* along the layout's B axes, and along its P axes */

    /* In a chain: the slots whose buffers need not be written, and the forward instruction that
     * makes one of its operands again, or 0. A stage's first instruction is never such a one. */
    unsigned unstored;
    int replayed;

    /* The parameters that a SQUARE or an UPDATE does, for itself and for others. */
    const sbp_trained *trained;
    int trained_count;
    const sbp_factored *factored; /* in place of those, for a pass of Adafactor's */
} sbp_task;

/* The other chains are those of updates. */
static inline bool sbp_starts_elementwise_chain(const sbp_instruction *instruction)
{
    return instruction->chain && instruction->action != SBP_DO_UPDATE;
}

/* updates.c: the optimizer's instructions. */
sbp_status sbp_updates_prepare(const sbp_executor *executor, sbp_arena *arena, sbp_error *err);
void sbp_updates_run(const sbp_executor *executor, int instruction);

/* Sets `unstored` and `replayed`. */
void sbp_chains_prepare(const sbp_executor *executor, sbp_arena *arena);

#endif
