/* The schedule: one list of instructions that is the only account of a step's time and memory.
 * Reports read it and the runtime executes it, so the planned peak is the size of the run's arena.
 */
#ifndef SBP_PLANNER_SCHEDULE_SCHEDULE_H
#define SBP_PLANNER_SCHEDULE_SCHEDULE_H

#include "planner/space.h"

typedef enum {
    SBP_PHASE_FORWARD, /* these two run once for each micro-batch */
    SBP_PHASE_BACKWARD,
    SBP_PHASE_REDUCE, /* the loss and the gradient norm are summed over the ranks */
    SBP_PHASE_UPDATE,
    SBP_PHASES
} sbp_phase;

/* An instruction's buffers. Ops use a slot for each operand, and one for each operand's gradient.
 */
enum {
    SBP_SLOT_IN = 0,
    SBP_SLOT_OTHER, /* SUM: the second term. UPDATE: the moments */
    SBP_SLOT_OUT,
    SBP_SLOT_NARROW, /* UPDATE: the new weights in their own type, unless that is fp32 */
    SBP_SLOT_GRADIENTS = SBP_MAX_OPERANDS,
    SBP_SLOT_SCRATCH = 2 * SBP_MAX_OPERANDS,
    SBP_SLOTS
};

typedef enum {
    SBP_DO_FORWARD, /* these two are about an op, and the rest about a tensor in a layout */
    SBP_DO_BACKWARD,
    SBP_DO_LOAD,       /* out = this micro-batch's part of an input */
    SBP_DO_SEED,       /* out = a logical 1 */
    SBP_DO_SUM,        /* out = in + other */
    SBP_DO_ACCUMULATE, /* out += in; the first micro-batch overwrites */
    SBP_DO_ADD_LOSS,   /* out[0] += in; the first micro-batch starts both totals */
    SBP_DO_SQUARE,     /* out[1] += the sum of the squares of in */
    SBP_DO_UPDATE,     /* out, the master weights, take a step against the gradient in */
    SBP_DO_RESHARD_BEGIN,
    SBP_DO_RESHARD_END /* names the same buffers as its beginning */
} sbp_action;

typedef struct {
    sbp_action action;
    int op, tensor; /* -1 where it has none */
    sbp_layout layout;
    const sbp_route *route; /* of a reshard, which runs step number `step` of it */
    int step;
    int buffer[SBP_SLOTS]; /* -1 where it has none */
    int64_t ns;
    bool once; /* a step: in its last micro-batch, or after that */
    int chain; /* how many elementwise instructions from this one on cover the same elements */
} sbp_instruction;

/* What memory is used for. All but the last stay for the whole run. */
typedef enum {
    SBP_USE_WEIGHTS,
    SBP_USE_GRADIENTS,
    SBP_USE_OPTIMIZER,
    SBP_USE_ACTIVATIONS,
    SBP_USES
} sbp_use;

typedef struct {
    int64_t size_bytes, offset_bytes; /* sized for the largest shard, so the same on every rank */
    sbp_use use;
    bool is_result; /* stays to the end of the step */
    int within;     /* the buffer that it is a part of, or -1 */
} sbp_buffer;

static inline int64_t sbp_buffer_padded_bytes(const sbp_buffer *buffer)
{
    return (buffer->size_bytes + 127) / 128 * 128; /* to a GPU's cache lines */
}

/* Why a tensor is resharded. */
typedef enum {
    SBP_FOR_FORWARD,
    SBP_FOR_BACKWARD, /* a saved tensor goes to where backward reads it */
    SBP_FOR_GRADIENT,
    SBP_FOR_REDUCE, /* a gradient buffer goes to the optimizer's state */
    SBP_FOR_UPDATE, /* new weights go to where they are stored */
    SBP_PURPOSES
} sbp_purpose;

extern const char *const sbp_purpose_names[]; /* ended by NULL */

typedef struct {
    int tensor;
    sbp_purpose purpose;
    const sbp_route *route;
    int64_t count; /* a step */
} sbp_move;

/* The buffers that a parameter has for the whole run; -1 where it has none. */
typedef struct {
    int stored, gradient;
    int master;  /* is `stored` if that is fp32 and in the state's layout */
    int moments; /* the first, then the second, each as long as the rank's shard */
} sbp_parameter_buffers;

typedef struct {
    SBP_LIST(sbp_instruction) instructions;
    int phase_start[SBP_PHASES + 1];
    SBP_LIST(sbp_buffer) buffers;
    SBP_LIST(sbp_move) moves;
    sbp_parameter_buffers *parameter; /* by tensor */
    int totals;                       /* the buffer of the loss and the squared gradient norm */

    int64_t compute_ns, reshard_ns; /* of a step */
    int64_t merging_saves_ns; /* against one all-reduce for each gradient, as the solver counts */
    int64_t *op_ns;           /* of a step, forward and backward */
    int64_t peak_bytes, bytes_for[SBP_USES];
} sbp_schedule;

/* Routes that a plan file prescribes. Where there is none, the cheapest is taken. */
void sbp_prescribe_route(sbp_map *prescribed, int tensor, sbp_purpose purpose,
                         const sbp_route *route);

/* `prescribed` may be NULL. Every reshard that `layouts` imply must have a route. */
sbp_schedule sbp_schedule_of(sbp_arena *arena, const sbp_space *space, const sbp_layouts *layouts,
                             const sbp_map *prescribed);

/* The passes that finish a list of instructions. */
void sbp_schedule_fuse(sbp_schedule *schedule, const sbp_graph *graph, const sbp_layouts *layouts);
void sbp_schedule_place(sbp_schedule *schedule, sbp_arena *arena);
void sbp_schedule_time(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request);

static inline int64_t sbp_schedule_step_ns(const sbp_schedule *schedule)
{
    return schedule->compute_ns + schedule->reshard_ns;
}

#endif
