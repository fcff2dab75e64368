/* The schedule: one list of instructions that is the only account of a step's time and memory.
 * Reports read it and the runtime runs it, so the planned peak is the size of the run's arena. */
#ifndef SBP_PLANNER_SCHEDULE_SCHEDULE_H
#define SBP_PLANNER_SCHEDULE_SCHEDULE_H

#include "planner/layouts/space.h"

/* An instruction's buffers. Ops use a slot for each operand, and one for its gradient. */
enum {
    SBP_SLOT_IN = 0,
    SBP_SLOT_OTHER, /* SUM: the second term. UPDATE: the moments */
    SBP_SLOT_OUT,
    SBP_SLOT_NARROW,         /* UPDATE: the new weights in their own type, unless that is fp32 */
    SBP_SLOT_ROWS,           /* Adafactor's instructions: the rows' moments, */
    SBP_SLOT_SUMS,           /* the sums of its first pass, */
    SBP_SLOT_UPDATE_SQUARES, /* and that of its second */
    SBP_SLOT_GRADIENTS = SBP_MAX_OPERANDS,
    SBP_SLOT_SCRATCH = 2 * SBP_MAX_OPERANDS,
    SBP_SLOT_STASH, /* what a framework's op holds for backward, besides operands */
    SBP_SLOTS
};

typedef enum {
    SBP_DO_FORWARD, /* these two are about an op, and the rest about a tensor in a layout */
    SBP_DO_BACKWARD,
    SBP_DO_LOAD,       /* out = this micro-batch's part of an input */
    SBP_DO_SEED,       /* out = a logical 1 */
    SBP_DO_SUM,        /* out = in + other */
    SBP_DO_ACCUMULATE, /* out += in; the first micro-batch overwrites */
    SBP_DO_ADD_LOSS,   /* out[0] += in; both totals start a step at 0 */
    SBP_DO_SQUARE,     /* out[1] += the sum of the squares of in */
    SBP_DO_FACTOR,     /* Adafactor's first pass, with the buffers of the update, */
    SBP_DO_MEASURE,    /* and its second */
    SBP_DO_UPDATE,     /* out, the master weights, take a step against the gradient in */
    SBP_DO_COPY,       /* a framework's, between its buffers; one that takes no time holds them */
    SBP_DO_RESHARD_BEGIN,
    SBP_DO_RESHARD_END /* names the same buffers as its beginning */
} sbp_action;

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
    sbp_action action;
    int op, tensor; /* -1 where it has none */
    sbp_layout layout;
    const sbp_route *route; /* of a reshard, which runs step number `step` of it */
    int step;
    int transfer; /* the number that its beginning and its end share */
    sbp_stream stream;
    sbp_purpose purpose;
    bool blocks;           /* the kernels wait for it, though its stream is a background one */
    int64_t cover_ns;      /* in the compute stream: of the kernels that it may run beside */
    int launches;          /* what it takes of the host, in launches of a kernel */
    int block;             /* of the graph, that was being lowered */
    int buffer[SBP_SLOTS]; /* -1 where it has none */
    unsigned slots;        /* that have one, a bit each */
    int64_t ns;
    int64_t took_ns[2]; /* how long it holds up the kernels; [1] is for the last micro-batch */
    bool once;          /* a step: in its last micro-batch, or after that */
    /* How many instructions from this one on run as one: elementwise ones over the same elements,
     * or updates, or tiled ones. It is 0 for any other. */
    int chain;
    bool is_tiled; /* its chain runs once for every SBP_TILE_ROWS tokens (tiles.c) */
    /* BACKWARD: the inputs whose gradients it adds to what their buffers hold, and those whose
     * buffers are a parameter's, in fp32. The first micro-batch overwrites one that is only that.
     * An ACCUMULATE has `added` if a later chunk of its stage has begun the sum. */
    unsigned added, accumulated;
    bool is_absorbed; /* SUM, ACCUMULATE: such a kernel does its work, so it has no buffers */
} sbp_instruction;

/* Few slots name a buffer, so the passes go through the bits of `slots`. */
#define SBP_EACH_SLOT(slot, instruction)                                                           \
    for (int slot##s_left = (int)(instruction)->slots, (slot);                                     \
         slot##s_left && ((slot) = __builtin_ctz((unsigned)slot##s_left), true);                   \
         slot##s_left &= slot##s_left - 1)

enum { SBP_LONGEST_CHAIN = 4 }; /* of elementwise instructions */
enum { SBP_TILE_ROWS = 256 };   /* a product of so many runs at nearly its full rate */

bool sbp_instruction_writes(const sbp_instruction *instruction, const sbp_graph *graph, int slot);

/* What memory is used for. The first three stay for the whole run. */
typedef enum {
    SBP_USE_WEIGHTS,
    SBP_USE_GRADIENTS,
    SBP_USE_OPTIMIZER,
    SBP_USE_ACTIVATIONS, /* held from a forward pass to its backward pass, or from turn to turn */
    SBP_USE_WORKING,
    SBP_USES
} sbp_use;

extern const char *const sbp_use_names[SBP_USES];

typedef struct {
    int64_t size_bytes, offset_bytes; /* sized for the largest shard, so the same on every rank */
    sbp_use use;
    bool is_result; /* stays to the end of the step */
    bool is_bucket; /* it is made of others */
    bool is_tile;   /* it has the rows of one tile at a time */
    int block;
    int within;             /* the buffer that it is a part of, or -1 */
    int taken_at, freed_at; /* unless it lasts: the instructions between which it has its place */
} sbp_buffer;

static inline int64_t sbp_buffer_padded_bytes(const sbp_buffer *buffer)
{
    return (buffer->size_bytes + 127) / 128 * 128; /* to a GPU's cache lines */
}

typedef struct {
    int tensor;
    sbp_purpose purpose;
    const sbp_route *route;
    int64_t count; /* a step */
    int stage;
} sbp_move;

/* A tensor or its gradient that a stage sends to another, shard by shard, for each micro-batch. */
typedef struct {
    int tensor, stage[2];
    bool is_gradient;
    sbp_layout layout;
} sbp_handover;

/* Where an output of the graph is, as it is kept. */
typedef struct {
    int tensor, buffer;
} sbp_output_buffer;

/* The buffers that a parameter has on one stage for the whole run; -1 where it has none. */
typedef struct {
    int tensor;
    bool is_copy; /* an earlier stage has it too */
    int stored, gradient;
    int master; /* is `stored` if that is fp32 and in the state's layout */
    /* Adam's first, then its second, each as long as the rank's shard; or Adafactor's, one for each
     * of the shard's columns. A vector is one row. */
    int moments;
    int row_moments, sums, update_squares; /* Adafactor's others; a vector lacks the first */
} sbp_parameter_buffers;

/* A tensor in a layout, without one of its dimensions. Adafactor's moments of the columns lack the
 * last but one, and those of the rows the last. */
typedef struct {
    sbp_shape shape;
    sbp_layout layout;
    unsigned summed_axes; /* that split the missing dimension */
} sbp_moment_form;

sbp_moment_form sbp_factor_of(const sbp_shape *shape, const sbp_layout *layout, bool of_rows);
int64_t sbp_factor_matrices(const sbp_shape *shape); /* that are factored apart, as experts are */
int64_t sbp_factor_elements(const sbp_tensor *tensor, const sbp_mesh *mesh,
                            const sbp_layout *layout, bool of_rows); /* of the largest shard */

typedef struct {
    int phase_start[SBP_PHASES + 1];
} sbp_chunk;

/* In a pipeline, a buffer that outlives a turn is there once for each micro-batch in flight. It
 * takes a slot from the pool of its size as its first phase begins, and gives it back after its
 * last. */
typedef struct {
    int64_t slot_bytes, slots, offset_bytes;
} sbp_pool;

typedef struct {
    int buffer, pool, chunk;
    sbp_phase first, last;
} sbp_pooled;

/* A stage's instructions and buffers follow each other, from its last chunk to its first. */
typedef struct {
    int first_instruction, instructions, first_buffer, buffers;
    SBP_LIST(sbp_parameter_buffers) parameters;
    int totals; /* the buffer of the loss and the squared gradient norm */
    SBP_LIST(sbp_pool) pools;
    SBP_LIST(sbp_pooled) pooled;
    int64_t peak_bytes, bytes_for[SBP_USES];
} sbp_stage;

typedef struct {
    SBP_LIST(sbp_instruction) instructions;
    SBP_LIST(sbp_buffer) buffers;
    SBP_LIST(sbp_move) moves; /* inside the stages */
    SBP_LIST(sbp_handover) handovers;
    SBP_LIST(sbp_output_buffer) outputs;
    int transfers;
    sbp_pipeline pipeline;
    sbp_chunk *chunk;
    sbp_chunk_cost *chunk_cost;
    sbp_stage *stage;

    /* A step, as the busiest stage spends it; and the reshards that ran under its kernels. */
    int64_t compute_ns, reshard_ns, bubble_ns, hidden_ns;
    int64_t host_ns; /* the part of the compute in which it waits for its host */
    int busiest;
    /* Of a step, summed over the stages. */
    int64_t stream_ns[SBP_STREAMS], exposed_ns[SBP_STREAMS];
    int64_t network_ns;     /* on the outermost links */
    int64_t serial_ns;      /* all instructions, one after another */
    int64_t overcharged_ns; /* by the solver, which has to guess the buckets; it may be negative */
    int64_t *op_ns;         /* forward and backward */
    int64_t peak_bytes, bytes_for[SBP_USES]; /* of the fullest stage */
} sbp_schedule;

/* Routes that a plan file prescribes. Where there is none, the cheapest is taken. */
void sbp_prescribe_route(sbp_map *prescribed, int tensor, sbp_purpose purpose,
                         const sbp_route *route);

/* `prescribed` may be NULL. Every reshard that `layouts` imply must have a route. */
sbp_schedule sbp_schedule_of(sbp_arena *arena, const sbp_space *space, const sbp_layouts *layouts,
                             const sbp_map *prescribed);

/* Its passes, in their order. */
void sbp_schedule_prefetch(sbp_schedule *schedule, sbp_arena *arena);
void sbp_schedule_absorb(sbp_schedule *schedule, sbp_arena *arena, const sbp_graph *graph);
void sbp_schedule_fuse(sbp_schedule *schedule, const sbp_graph *graph, const sbp_layouts *layouts);
void sbp_schedule_overlap(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request);
void sbp_schedule_place(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request);
void sbp_schedule_pool(sbp_schedule *schedule, sbp_arena *arena, int stage,
                       int64_t micro_batches); /* for that */
void sbp_schedule_time(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request);

/* The step if no kernel ever had to wait for a transfer in the background to end. */
int64_t sbp_schedule_unqueued_ns(const sbp_schedule *schedule, sbp_arena *arena,
                                 const sbp_request *request);

/* What of a transfer in the compute stream shows beside its cover. */
static inline int64_t sbp_uncovered_ns(const sbp_instruction *transfer, double overlap)
{
    return transfer->ns - sbp_min(transfer->cover_ns, (int64_t)(overlap * (double)transfer->ns));
}

/* What kind of work an instruction is: "forward", "recomputation", "optimizer", "reshard"... */
const char *sbp_schedule_work(const sbp_schedule *schedule, int stage, int instruction);

/* "all_gather[0,1]", or "send_receive between stages". */
sbp_text sbp_transfer_text(const sbp_instruction *instruction);

/* What a stage holds besides its weights, gradients and optimizer state: the most in each of
 * `count` equal parts of the timeline. */
typedef struct {
    int64_t activations_bytes, working_bytes;
} sbp_footprint;

sbp_footprint *sbp_schedule_footprint(sbp_arena *arena, const sbp_schedule *schedule, int stage,
                                      const sbp_timeline *timeline, int count);

static inline int64_t sbp_schedule_step_ns(const sbp_schedule *schedule)
{
    return schedule->compute_ns + schedule->reshard_ns + schedule->bubble_ns;
}

#endif
