/* Pipelines. A graph's blocks are cut into chunks, and chunk c runs on stage c mod stages. A stage
 * takes turns: some forward passes, then a forward and a backward one in turn, and then the
 * backward ones that are left.
 *   1f1b         has one chunk a stage.
 *   interleaved  has several, in Megatron-LM's order, which needs the micro-batches to be a
 *                multiple of the stages.
 *   zero_bubble  is ZB-H1 (Qi et al., arXiv 2401.10241). Backward leaves the weights' gradients to
 *                a turn of their own, which stage s takes s micro-batches late. So gradients go
 *                back sooner, and those turns fill what would be the bubble.
 */
#ifndef SBP_PLANNER_PIPELINE_H
#define SBP_PLANNER_PIPELINE_H

#include "libsbp/mesh.h"

typedef struct {
    int stages, interleave;
    bool splits_backward;   /* it has a zero bubble, several stages and one chunk on each */
    const int *first_block; /* of each chunk; may be NULL if there is one */
} sbp_pipeline;

typedef enum { SBP_1F1B, SBP_INTERLEAVED, SBP_ZERO_BUBBLE } sbp_pipeline_kind;

extern const char *const sbp_pipeline_names[]; /* ended by NULL */

static inline sbp_pipeline_kind sbp_pipeline_kind_of(const sbp_pipeline *pipeline)
{
    return pipeline->splits_backward  ? SBP_ZERO_BUBBLE
           : pipeline->interleave > 1 ? SBP_INTERLEAVED
                                      : SBP_1F1B;
}

/* But for their cuts. */
static inline bool sbp_pipelines_are_alike(const sbp_pipeline *a, const sbp_pipeline *b)
{
    return a->interleave == b->interleave && a->splits_backward == b->splits_backward;
}

#define SBP_NO_PIPELINE ((sbp_pipeline){.stages = 1, .interleave = 1})

static inline int sbp_pipeline_chunks(const sbp_pipeline *pipeline)
{
    return pipeline->stages * pipeline->interleave;
}

int sbp_pipeline_chunk_of(const sbp_pipeline *pipeline, int block);

/* In a chunk, of a model's `layers`. */
static inline int sbp_pipeline_layers(const sbp_pipeline *pipeline, int layers, int chunk)
{
    return (chunk + 1 < sbp_pipeline_chunks(pipeline) ? pipeline->first_block[chunk + 1] : layers) -
           pipeline->first_block[chunk];
}

typedef enum {
    /* For each micro-batch, a chunk */
    SBP_PHASE_RECEIVE,  /* takes what the chunk before it made, */
    SBP_PHASE_FORWARD,  /* computes, */
    SBP_PHASE_SEND,     /* and hands on; */
    SBP_PHASE_AWAIT,    /* takes gradients from the chunk after it, */
    SBP_PHASE_BACKWARD, /* computes, */
    SBP_PHASE_RETURN,   /* hands gradients back, */
    SBP_PHASE_WEIGHTS,  /* computes its weights' gradients, if backward is split, */
    SBP_PHASE_DRAIN,    /* and ends its parameters' reshards. */
    /* Once a step, a stage's first chunk */
    SBP_PHASE_REDUCE, /* reduces the gradients that were put off, */
    SBP_PHASE_TOTAL,  /* sums shared gradients, the loss and the norm with the other stages, */
    SBP_PHASE_UPDATE,
    SBP_PHASES
} sbp_phase;

/* A phase of one micro-batch in one chunk. Those that compute are a stage's turns. */
typedef struct {
    int chunk;
    sbp_phase phase;
    int64_t micro_batch;
} sbp_turn;

static inline int64_t sbp_pipeline_turns(const sbp_pipeline *pipeline, int64_t micro_batches)
{
    return (2 + pipeline->splits_backward) * micro_batches * pipeline->interleave; /* of a stage */
}

sbp_turn sbp_pipeline_turn(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                           int64_t index);

typedef SBP_LIST(sbp_turn) sbp_actions;

/* actions.c: a stage's turns with the phases between them, which is all that it does before the
 * step's own phases. No stage waits for ever, even if each send waits for its receiver. */
sbp_actions sbp_pipeline_actions(sbp_arena *arena, const sbp_pipeline *pipeline,
                                 int64_t micro_batches, int stage);

/* Whether another turn may come between two phases of one micro-batch. */
bool sbp_pipeline_parts(const sbp_pipeline *pipeline, sbp_phase earlier, sbp_phase later);

/* As few micro-batches as behave like so many. */
int64_t sbp_pipeline_shortened(const sbp_pipeline *pipeline, int64_t micro_batches);

/* How many micro-batches' weights wait on a stage, besides the one whose backward has just ended.
 */
static inline int64_t sbp_pipeline_lag(const sbp_pipeline *pipeline, int64_t micro_batches,
                                       int stage)
{
    return pipeline->splits_backward ? sbp_min(stage, micro_batches - 1) : 0;
}

/* How many of a chunk's micro-batches await their backward pass as its stage's first one begins. */
int64_t sbp_pipeline_in_flight(const sbp_pipeline *pipeline, int64_t micro_batches, int chunk);

typedef struct {
    int64_t forward_ns;
    /* Until the gradients are handed back; and after that, or in the weights' turn. [1] is for the
     * last micro-batch. */
    int64_t backward_ns[2], after_ns[2];
    int64_t held_bytes; /* from a forward pass to its backward pass */
    /* Once a step, in a stage's first chunk: what it does alone, and when all stages are there. */
    int64_t reduce_ns, update_ns;
} sbp_chunk_cost;

int64_t sbp_turn_ns(const sbp_pipeline *pipeline, const sbp_chunk_cost *cost, sbp_phase phase,
                    bool is_last);

/* The most that a stage holds at one time, from forward passes to backward ones. */
int64_t sbp_pipeline_held_bytes(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                                const sbp_chunk_cost *chunk);

/* What a stage takes of a step when it never waits for another. */
int64_t sbp_pipeline_busy_ns(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                             const sbp_chunk_cost *chunk);

int64_t sbp_pipeline_step_ns(sbp_arena *arena, const sbp_pipeline *pipeline, int64_t micro_batches,
                             const sbp_chunk_cost *chunk);

int64_t sbp_pipeline_work(const sbp_pipeline *pipeline,
                          int64_t micro_batches); /* of finding that */

/* When each turn is taken. A long step is shown with fewer micro-batches, which behave alike. */
typedef struct {
    int64_t micro_batches, turns; /* of a stage */
    int64_t *start_ns;            /* [stage * turns + index] */
    int64_t *finished_ns;         /* by stage: the end of its last turn */
    int64_t met_ns, step_ns;      /* when all have reduced their gradients, and updated */
} sbp_timeline;

sbp_timeline sbp_pipeline_timeline(sbp_arena *arena, const sbp_pipeline *pipeline,
                                   int64_t micro_batches, const sbp_chunk_cost *chunk);

#endif
