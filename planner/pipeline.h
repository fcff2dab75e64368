/* Pipelines. A graph's blocks are cut into chunks, and chunk c runs on stage c mod stages. Each
 * stage takes its turns in the order of 1F1B: some forward passes, then a forward and a backward
 * one in turn, and then the backward ones that are left. With several chunks a stage that is the
 * interleaved order of Megatron-LM, which needs the micro-batches to be a multiple of the stages.
 */
#ifndef SBP_PLANNER_PIPELINE_H
#define SBP_PLANNER_PIPELINE_H

#include "libsbp/mesh.h"

typedef struct {
    int stages, interleave;
    const int *first_block; /* of each chunk; may be NULL if there is one */
} sbp_pipeline;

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

typedef struct {
    int chunk;
    int64_t micro_batch;
    bool is_backward;
} sbp_turn;

/* A stage has 2 * interleave * micro_batches of them. */
sbp_turn sbp_pipeline_turn(const sbp_pipeline *pipeline, int64_t micro_batches, int stage,
                           int64_t index);

/* How many of a chunk's micro-batches await their backward pass as its stage's first one begins. */
int64_t sbp_pipeline_in_flight(const sbp_pipeline *pipeline, int64_t micro_batches, int chunk);

typedef struct {
    int64_t forward_ns;
    /* Until the gradients are handed back, and after that. [1] is for the last micro-batch. */
    int64_t backward_ns[2], after_ns[2];
    int64_t held_bytes; /* from a forward pass to its backward pass */
    /* Once a step, in a stage's first chunk: what it does alone, and when all stages are there. */
    int64_t reduce_ns, update_ns;
} sbp_chunk_cost;

/* The most that a stage holds at one time. */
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
