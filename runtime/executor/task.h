/* What the executor's files share. */
#ifndef SBP_RUNTIME_EXECUTOR_TASK_H
#define SBP_RUNTIME_EXECUTOR_TASK_H

#include "comm/transfer.h"
#include "runtime/executor/executor.h"
#include "runtime/kernels/kernels.h"

typedef struct sbp_site sbp_site;   /* routing.c */
typedef struct sbp_slots sbp_slots; /* slots.c */

/* An instruction, worked out for this rank. */
typedef struct sbp_task {
    const sbp_device *device; /* the table of its type */
    const sbp_kernel *kernel;
    sbp_call *call;
    int64_t micro_batch; /* that the call was last aimed at */
    sbp_transfer *transfer;
    const sbp_input *input;
    void *staged;                   /* its shard of every micro-batch */
    sbp_view view;                  /* of an instruction about a tensor */
    bool first_replica, first_term; /* along the layout's B axes, and along its P axes */

    /* Of its sparse operands; and of a transfer's result, with its lists for each slot. */
    const sbp_site *site, *next_site;
    int32_t *lists;
    int64_t list_entries;
    bool chooses; /* it is a router's first run */

    /* In a chain: the slots whose buffers need not be written, and the forward instruction that
     * makes one of its operands again, or 0. A stage's first instruction is never such a one. */
    bool is_linked; /* from this instruction on it runs as one, since all have links */
    unsigned unstored;
    int replayed;

    /* The parameters that a SQUARE or an UPDATE does, for itself and for others. */
    const sbp_trained *trained;
    int trained_count;
    const sbp_factored *factored; /* in place of those, for a pass of Adafactor's */
} sbp_task;

/* buffers.c: staging memory that lives as long as the executor. */
sbp_status sbp_executor_staging(void **out, const sbp_executor *executor, int64_t count,
                                size_t size_bytes, sbp_error *err);

/* A view's coordinates are those of the whole step's batch, in which micro-batches follow each
 * other. The second moves it on by so many. */
sbp_view sbp_executor_view(const sbp_executor *executor, int tensor, const sbp_layout *layout);
void sbp_view_advance(sbp_view *view, const sbp_tensor *tensor, int64_t micro_batches);

/* calls.c: an op's instruction. The second points its call at the running micro-batch's buffers,
 * and the third runs it with the rest of its tiled chain. */
sbp_status sbp_calls_prepare(sbp_task *out, const sbp_executor *executor, int instruction,
                             sbp_error *err);
void sbp_calls_aim(const sbp_executor *executor, int instruction);
void sbp_calls_run_tiles(const sbp_executor *executor, int instruction);

/* inputs.c. The first sets `order`. */
sbp_status sbp_inputs_order(sbp_executor *executor, sbp_error *err);
sbp_status sbp_inputs_prepare(sbp_task *out, const sbp_executor *executor, const sbp_tensor *tensor,
                              sbp_error *err);
void sbp_inputs_load(const sbp_executor *executor, const sbp_task *task, const sbp_tensor *tensor,
                     void *out);

/* slots.c: before and after each action. */
void sbp_slots_prepare(sbp_executor *executor, sbp_arena *arena);
void sbp_slots_reset(const sbp_executor *executor);
void sbp_slots_take(const sbp_executor *executor, sbp_turn action);
void sbp_slots_free(const sbp_executor *executor, sbp_turn action);

/* routing.c. The tasks ask for their sites, and then those are prepared. */
const sbp_site *sbp_routing_site(const sbp_executor *executor, sbp_arena *arena, int tensor,
                                 const sbp_layout *layout);
sbp_status sbp_routings_prepare(const sbp_executor *executor, sbp_arena *arena, sbp_error *err);
sbp_status sbp_routings_connect(sbp_executor *executor, sbp_error *err);
sbp_status sbp_routing_choose(sbp_executor *executor, int op, const sbp_task *task, sbp_error *err);
void sbp_routing_aim(const sbp_task *transfer, int64_t micro_batch);
const sbp_packing *sbp_site_packing(const sbp_site *site, int64_t micro_batch);

/* updates.c: the optimizer's instructions. */
sbp_status sbp_updates_prepare(const sbp_executor *executor, sbp_arena *arena, sbp_error *err);
void sbp_updates_run(const sbp_executor *executor, int instruction);

/* chains.c. The first sets `is_linked`, `unstored` and `replayed`. */
void sbp_chains_prepare(const sbp_executor *executor, sbp_arena *arena);
void sbp_chains_run(const sbp_executor *executor, int first, int count);

#endif
