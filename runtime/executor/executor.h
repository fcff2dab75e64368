/* Runs a plan's schedule on one rank. All memory is one arena of the plan's peak size, laid out by
 * the schedule, and all calls are worked out beforehand. */
#ifndef SBP_RUNTIME_EXECUTOR_EXECUTOR_H
#define SBP_RUNTIME_EXECUTOR_EXECUTOR_H

#include "comm/comm.h"
#include "models/batch.h"
#include "planner/plan.h"
#include "runtime/trace.h"

/* Where a pooled buffer lies for each micro-batch in flight, by its number modulo `count`. */
typedef struct {
    int64_t *offset_bytes;
    int64_t count;
} sbp_slot_ring;

typedef struct {
    sbp_arena *arena; /* its own */
    sbp_comm *comm;
    const sbp_plan *plan;
    const sbp_graph *graph; /* these two are the plan's */
    const sbp_instruction *list;
    int stage, index;                        /* this rank's, and its place in that stage's mesh */
    const sbp_parameter_buffers **parameter; /* by tensor; NULL where the stage has none */
    const bool *is_undecayed;                /* by tensor; NULL if all decay */
    char *memory;
    sbp_inputs inputs;
    int32_t *order; /* in staging memory: the position at each place of a sequence; or NULL */
    struct sbp_task *tasks; /* one for each instruction */
    float *totals;          /* in staging memory: the loss and the squared gradient norm */

    sbp_actions actions;
    int64_t micro_batch;   /* that is running */
    int64_t *in_flight;    /* by chunk: the most at one time */
    sbp_slot_ring *places; /* by buffer */
    struct sbp_slots *slots;

    struct sbp_routing **routings; /* by op */
    int *sharing_axes; /* by a set of axes: whether any stage shares choices along it, */
    MPI_Comm *sharers; /* and this rank's group */
    /* 0; or if the experts' rows outgrew a buffer in the last run, whose results are then void,
     * what would have had room on this rank. */
    double needed_imbalance;
    bool may_outgrow; /* on any rank */

    bool is_evaluating; /* nothing is dropped out, and the loss has no z-loss */

    /* The caller keeps these current. */
    sbp_trace *trace; /* NULL unless this step is traced */
    uint64_t seed;
    float loss_scale;        /* the gradient that backward starts from; 1 at first */
    sbp_optimizer optimizer; /* its step also keys the random numbers */
} sbp_executor;

/* Local. Buffers start as zeros. The plan and the inputs must outlive the executor. */
sbp_status sbp_executor_prepare(sbp_executor *out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_plan *plan, sbp_inputs inputs, const bool *is_undecayed,
                                sbp_error *err);

/* Local. Fails for a graph with an op that this device cannot run. */
sbp_status sbp_executor_check(const sbp_graph *graph, const sbp_device *device, sbp_error *err);
/* Refuses a graph whose micro-batches do not add up to its loss on the whole batch. */
sbp_status sbp_accumulation_check(const sbp_graph *graph, sbp_arena *scratch, sbp_error *err);

/* These are collective. On a GPU, running only queues the work. */
sbp_status sbp_executor_connect(sbp_executor *executor, sbp_error *err);
sbp_status sbp_executor_evaluate(sbp_executor *executor, sbp_error *err); /* a term of the loss */
sbp_status sbp_executor_differentiate(sbp_executor *executor, sbp_error *err);
sbp_status sbp_executor_update(sbp_executor *executor, sbp_error *err);

/* Waits for all that is queued, and leaves the loss and the squared gradient norm in `totals`. It
 * must come between two runs over the micro-batches. */
sbp_status sbp_executor_read_totals(sbp_executor *executor, sbp_error *err);

/* A tensor that lasts for the whole run, as this rank has it. */
typedef struct {
    const char *name; /* in a checkpoint */
    sbp_shape shape;
    sbp_layout layout;
    sbp_dtype dtype;
    void *data;      /* NULL if its stage lacks it */
    bool is_copy;    /* an earlier stage has it too */
    bool is_on_host; /* it is an input */
} sbp_lasting;

enum { SBP_MOST_MOMENTS = 2 };

/* buffers.c: a parameter or a constant as it is stored, or its master weights if it has any; all
 * that this rank has of those two; and its moments. The last two return how many they are. */
sbp_lasting sbp_lasting_weights(const sbp_executor *executor, int tensor, bool is_master);
int sbp_lasting_copies(sbp_lasting out[2], const sbp_executor *executor, int tensor);
int sbp_lasting_moments(sbp_lasting out[SBP_MOST_MOMENTS], sbp_arena *arena,
                        const sbp_executor *executor, int tensor);

/* A tensor's shape over a whole step, whose micro-batches follow each other. */
sbp_shape sbp_step_shape(const sbp_tensor *tensor, int64_t micro_batches);

const sbp_input *sbp_executor_input(const sbp_executor *executor, const char *name);
void *sbp_executor_buffer(const sbp_executor *executor, int buffer); /* NULL for -1 */

#endif
