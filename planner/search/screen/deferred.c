/* As in schedule/ops.c, a product's kernel is split in two, and parameters' gradients go their way
 * later. A saved tensor is brought back or computed again when it is first read, so that waits too,
 * unless the activations' gradients need it. A walk from the end of the pass finds what they need.
 */
#include "planner/search/screen/deferred.h"

typedef struct {
    const sbp_schedule *schedule;
    const sbp_graph *graph;
    bool *is_needed, *is_counted; /* by buffer */
} deferring;

static bool is_parameter(const sbp_graph *graph, int tensor)
{
    return tensor >= 0 && graph->tensors.at[tensor].kind == SBP_TENSOR_PARAMETER;
}

/* The input of a product's backward kernel whose gradient can wait, or -1. */
static int weight_of(const sbp_graph *graph, const sbp_instruction *in)
{
    const sbp_op *op =
        in->action == SBP_DO_BACKWARD && !in->is_tiled ? &graph->ops.at[in->op] : NULL;
    if (!op || op->def->unit != SBP_UNIT_MATMUL || op->rule->inputs != 2)
        return -1;
    int weight = is_parameter(graph, op->tensor[1]);
    return is_parameter(graph, op->tensor[weight]) && in->buffer[SBP_SLOT_GRADIENTS + weight] >= 0
               ? weight
               : -1;
}

static void split_product(sbp_block_cost *own, const deferring *d, const sbp_instruction *in,
                          int weight)
{
    const int *gradient = &in->buffer[SBP_SLOT_GRADIENTS];
    const int kept[] = {in->buffer[1 - weight], gradient[2]};
    bool has_other = gradient[1 - weight] >= 0;
    sbp_block_add(&own->weights_ns, in->ns / (has_other ? 2 : 1));
    if (has_other && in->buffer[weight] >= 0)
        d->is_needed[in->buffer[weight]] = true;
    for (int i = 0; i < SBP_COUNT(kept); i++) {
        if (kept[i] < 0 || d->is_counted[kept[i]])
            continue;
        const sbp_buffer *buffer = &d->schedule->buffers.at[kept[i]];
        d->is_counted[kept[i]] = true;
        sbp_block_add(&own->deferred_bytes, buffer->size_bytes);
        sbp_block_add(&own->deferred_held_bytes,
                      buffer->use == SBP_USE_ACTIVATIONS ? buffer->size_bytes : 0);
    }
}

static bool can_wait(const deferring *d, const sbp_instruction *in)
{
    if (in->is_tiled)
        return false;
    if (in->action == SBP_DO_SUM || (in->route && in->purpose == SBP_FOR_GRADIENT))
        return is_parameter(d->graph, in->tensor);
    if (in->action != SBP_DO_FORWARD && !in->route)
        return false;
    SBP_EACH_SLOT (slot, in)
        if (d->is_needed[in->buffer[slot]] && sbp_instruction_writes(in, d->graph, slot))
            return false;
    return true;
}

void sbp_add_deferred(sbp_block_cost *cost, const sbp_schedule *schedule,
                      const sbp_reduced *reduced, const sbp_request *request, sbp_arena *arena)
{
    const deferring d = {.schedule = schedule,
                         .graph = request->graph,
                         .is_needed = SBP_NEW(arena, bool, schedule->buffers.count),
                         .is_counted = SBP_NEW(arena, bool, schedule->buffers.count)};
    const int *start = schedule->chunk->phase_start;
    for (int i = start[SBP_PHASE_DRAIN] - 1; i >= start[SBP_PHASE_BACKWARD]; i--) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        int weight = weight_of(d.graph, in);
        if (weight >= 0) {
            split_product(&cost[in->block], &d, in, weight);
        } else if (!can_wait(&d, in)) {
            SBP_EACH_SLOT (slot, in)
                d.is_needed[in->buffer[slot]] = true;
        } else if (in->stream == SBP_STREAM_COMPUTE && !in->once &&
                   !sbp_sums_shared(in, reduced->sharing_of)) {
            sbp_block_add(&cost[in->block].weights_ns,
                          sbp_uncovered_ns(in, request->cluster.device.overlap));
        }
    }
}
