/* Logits in fp32 would be the largest tensor of a step, so they exist for a tile of tokens at a
 * time. The ops from the head's product to the last that reads logits run as one chain for each
 * tile, and backward makes the tile's logits again. That needs each rank to have whole rows of
 * them, with no reshard on the way; where the vocabulary is split, a rank has only its share. */
#include "planner/schedule/lowering.h"

static bool is_logits(const sbp_lowering *l, int t)
{
    const sbp_tensor *tensor = &l->graph->tensors.at[t];
    return tensor->kind == SBP_TENSOR_ACTIVATION && tensor->shape.dims > 1 &&
           tensor->role[tensor->shape.dims - 1] == SBP_ROLE_VOCABULARY;
}

static bool is_made_from(const sbp_lowering *l, int t, int first_op)
{
    const sbp_tensor *tensor = &l->graph->tensors.at[t];
    return tensor->kind == SBP_TENSOR_ACTIVATION && tensor->op >= first_op;
}

/* An op after the product may take only what has a row for each token, and as it was made. */
static bool follows_in_tiles(const sbp_lowering *l, int index, int first_op)
{
    const sbp_op *op = &l->graph->ops.at[index];
    bool follows = is_logits(l, op->tensor[0]) && is_made_from(l, op->tensor[0], first_op);
    for (int i = 0; i < op->rule->inputs; i++) {
        int t = op->tensor[i];
        for (int s = SBP_AT_SOURCE; s <= SBP_AT_HUB && is_made_from(l, t, first_op); s++)
            follows &=
                sbp_layout_equal(&l->layouts->tensor[t][s], &l->layouts->op[index].layout[i]);
        follows &= l->graph->tensors.at[t].role[0] == SBP_ROLE_BATCH;
    }
    return follows;
}

void sbp_tiles_find(sbp_lowering *l)
{
    int first = SBP_NONE;
    int last = SBP_NONE;
    l->first_tiled = l->last_tiled = SBP_NONE;
    for (int o = 0; o < l->graph->ops.count && l->graph->tiles_logits && !l->stash; o++) {
        const sbp_op *op = &l->graph->ops.at[o];
        if (first == SBP_NONE && is_logits(l, op->tensor[op->rule->inputs]))
            first = o;
        if (is_logits(l, op->tensor[0]))
            last = o;
    }
    if (first == SBP_NONE)
        return;
    const sbp_op *head = &l->graph->ops.at[first];
    const sbp_tensor *logits = &l->graph->tensors.at[head->tensor[head->rule->inputs]];
    const sbp_layout *layout = &l->layouts->op[first].layout[head->rule->inputs];
    bool tiles = head->def->adds_gradients == 3 && logits->dtype == SBP_FP32 &&
                 sbp_tensor_elements(logits, l->mesh, layout) >
                     SBP_TILE_ROWS * logits->shape.extent[logits->shape.dims - 1] &&
                 !sbp_layout_axes(layout, logits->shape.dims - 1);
    for (int o = first + 1; o <= last; o++)
        tiles = tiles && follows_in_tiles(l, o, first);
    if (tiles) {
        l->first_tiled = first;
        l->last_tiled = last;
    }
}

static int new_tile(sbp_lowering *l, int t)
{
    const sbp_shape *shape = &l->graph->tensors.at[t].shape;
    int buffer = sbp_lower_buffer(l, SBP_TILE_ROWS * shape->extent[shape->dims - 1], SBP_FP32,
                                  SBP_USE_WORKING);
    l->out.buffers.at[buffer].is_tile = true;
    return buffer;
}

/* Runs an op whose inputs from outside the chain are in `recalled`, which gets all the others. */
static int64_t run_op(sbp_lowering *l, int index)
{
    const sbp_op *op = &l->graph->ops.at[index];
    sbp_instruction kernel = sbp_lower_blank(SBP_DO_FORWARD, index, SBP_NONE);
    int *buffer = l->recalled[index];
    for (int o = 0; o < op->rule->operands; o++) {
        int t = op->tensor[o];
        const sbp_tensor *tensor = &l->graph->tensors.at[t];
        if (o >= op->rule->inputs)
            buffer[o] = is_logits(l, t)
                            ? new_tile(l, t)
                            : sbp_lower_value(l, t, l->layouts->op[index].layout[o]).buffer;
        else if (is_made_from(l, t, l->first_tiled))
            buffer[o] = l->recalled[tensor->op][tensor->operand];
        kernel.buffer[o] = buffer[o];
    }
    kernel.is_tiled = true;
    return sbp_lower_kernel(l, &kernel);
}

void sbp_tiles_forward(sbp_lowering *l)
{
    const sbp_op *ops = l->graph->ops.at;
    for (int o = l->first_tiled; o <= l->last_tiled; o++)
        for (int i = 0; i < ops[o].rule->inputs; i++)
            if (!is_made_from(l, ops[o].tensor[i], l->first_tiled))
                l->recalled[o][i] = sbp_lower_fetch(l, o, i);
    for (int o = l->first_tiled; o <= l->last_tiled; o++)
        run_op(l, o);
    for (int o = l->first_tiled; o <= l->last_tiled; o++)
        for (int i = 0; i < ops[o].rule->operands; i++) {
            if (i >= ops[o].rule->inputs && !is_logits(l, ops[o].tensor[i]))
                sbp_lower_publish(l, ops[o].tensor[i],
                                  (sbp_resident){l->recalled[o][i], l->layouts->op[o].layout[i]});
            l->recalled[o][i] = SBP_NONE;
        }
}

/* The gradient of each op's first output is `*passed`, unless it comes from outside the chain. */
static void differentiate(sbp_lowering *l, sbp_instruction *kernel, int *passed)
{
    const sbp_op *op = &l->graph->ops.at[kernel->op];
    const sbp_op_flow *flow = &l->flow->op[kernel->op];
    int *gradient = &kernel->buffer[SBP_SLOT_GRADIENTS];
    int inputs = op->rule->inputs;
    for (int o = 0; o < op->rule->operands; o++)
        if (sbp_has(flow->saved, o)) {
            const sbp_tensor *tensor = &l->graph->tensors.at[op->tensor[o]];
            kernel->buffer[o] = is_logits(l, op->tensor[o])
                                    ? l->recalled[tensor->op][tensor->operand]
                                    : l->recalled[kernel->op][o];
        }
    if (is_logits(l, op->tensor[inputs]))
        gradient[inputs] = *passed;
    if (kernel->op > l->first_tiled)
        gradient[0] = *passed = new_tile(l, op->tensor[0]);
    kernel->is_tiled = true;
    sbp_lower_kernel(l, kernel);
}

void sbp_tiles_backward(sbp_lowering *l)
{
    const sbp_op *ops = l->graph->ops.at;
    int first = l->first_tiled;
    sbp_instruction *kernel = SBP_NEW(l->scratch, sbp_instruction, l->last_tiled - first + 1);
    sbp_resident arrived[2] = {0};
    for (int o = l->last_tiled; o >= first; o--) {
        kernel[o - first] = sbp_lower_blank(SBP_DO_BACKWARD, o, SBP_NONE);
        int *gradient = &kernel[o - first].buffer[SBP_SLOT_GRADIENTS];
        for (int i = 0; i < ops[o].rule->operands && l->flow->op[o].computed; i++) {
            int t = ops[o].tensor[i];
            if (!is_logits(l, t) && i < ops[o].rule->inputs)
                sbp_lower_recall(l, o, i);
            else if (!is_logits(l, t) && l->flow->tensor[t].has_gradient)
                gradient[i] = sbp_lower_collect(l, t);
            if (o == first && sbp_has(l->flow->op[o].computed, i))
                gradient[i] = sbp_lower_input_gradient(l, o, i, &arrived[i]);
        }
    }
    for (int o = first; o <= l->last_tiled; o++)
        if (is_logits(l, ops[o].tensor[ops[o].rule->inputs]))
            l->out.overcharged_ns -= run_op(l, o) * l->space->request->accumulation;
    for (int o = l->last_tiled, passed = SBP_NONE; o >= first; o--)
        if (l->flow->op[o].computed)
            differentiate(l, &kernel[o - first], &passed);
    for (int i = 0; i < SBP_COUNT(arrived); i++)
        if (sbp_has(l->flow->op[first].computed, i))
            sbp_lower_deliver(l, first, i, arrived[i]);
}
