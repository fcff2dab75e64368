/* What a framework's ops hold for backward, and which of them it replays. The layouts were chosen
 * under sbp's own flow, so this changes a copy of it. */
#include <math.h>

#include "planner/schedule/lowering.h"

static sbp_recompute mode_of(const sbp_lowering *l, const sbp_op *op)
{
    return op->layer >= 0 ? l->flow->recompute[op->layer] : SBP_RECOMPUTE_NONE;
}

bool sbp_autograd_replays_layer(const sbp_lowering *l, const sbp_op *op)
{
    return mode_of(l, op) == SBP_RECOMPUTE_FULL ||
           (mode_of(l, op) == SBP_RECOMPUTE_SELECTIVE &&
            l->runtime->selective == SBP_SELECTIVE_BY_LAYER);
}

void sbp_autograd_prepare(sbp_lowering *l)
{
    const sbp_graph *graph = l->graph;
    sbp_flow *flow = sbp_copy(l->scratch, l->flow, sizeof *flow);
    flow->op = SBP_COPY(l->scratch, flow->op, graph->ops.count);
    flow->tensor = SBP_COPY(l->scratch, flow->tensor, graph->tensors.count);
    l->flow = flow;
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        const sbp_implementation *how = op->implementation;
        sbp_op_flow *own = &flow->op[o];
        own->is_replayed = mode_of(l, op) == SBP_RECOMPUTE_SELECTIVE &&
                           !sbp_autograd_replays_layer(l, op) && own->is_replayed &&
                           (graph->has_scores || (how && how->is_selective));
        for (int i = op->rule->inputs; i < op->rule->operands; i++)
            flow->tensor[op->tensor[i]].is_replayed &= own->is_replayed;
        if (how)
            own->saved &= ~how->unsaved;
        if (how && how->saves_output && own->computed)
            own->saved |= 1U << op->rule->inputs;
    }
}

int sbp_autograd_weight_in_parts(const sbp_lowering *l, int op)
{
    const sbp_op *head = &l->graph->ops.at[op];
    bool is_head = l->runtime && head->def->unit == SBP_UNIT_MATMUL &&
                   sbp_lower_parts(l, head->tensor[head->rule->inputs]) > 1;
    return is_head ? head->tensor[1] : SBP_NONE;
}

static int buffer_of(sbp_lowering *l, int index, sbp_copies copies)
{
    const sbp_op *op = &l->graph->ops.at[index];
    int operand = op->implementation->is_by_output ? op->rule->inputs : 0;
    int t = op->tensor[operand];
    double elements = (double)sbp_lower_elements(l, t, &l->layouts->op[index].layout[operand]) /
                      (double)sbp_lower_parts(l, t);
    int64_t bytes = llround(sbp_copies_bytes(copies, elements, l->graph->tensors.at[t].dtype));
    return bytes ? sbp_lower_buffer(l, bytes, SBP_BYTES, SBP_USE_WORKING) : SBP_NONE;
}

static sbp_copies plus(sbp_copies a, sbp_copies b)
{
    return (sbp_copies){a.own + b.own, a.fp32 + b.fp32};
}

void sbp_autograd_add_buffers(sbp_lowering *l, sbp_instruction *kernel)
{
    const sbp_implementation *how = l->graph->ops.at[kernel->op].implementation;
    bool is_backward = kernel->action == SBP_DO_BACKWARD;
    unsigned computed = l->flow->op[kernel->op].computed;
    if (!how)
        return;
    sbp_copies kept = sbp_has(computed, 1) ? plus(how->kept, how->kept_for_weight) : how->kept;
    if (!is_backward && computed)
        l->stash[kernel->op] = buffer_of(l, kernel->op, kept);
    kernel->buffer[SBP_SLOT_STASH] = l->stash[kernel->op];
    sbp_copies working = how->working[is_backward];
    const sbp_op *op = &l->graph->ops.at[kernel->op];
    if (is_backward &&
        sbp_layout_axes(&l->layouts->op[kernel->op].layout[0], op->rule->shape[0].dims - 1))
        working = plus(working, how->working_when_split);
    kernel->buffer[SBP_SLOT_SCRATCH] = buffer_of(l, kernel->op, working);
    kernel->launches =
        how->is_joined || how->is_inlined ? 0 : kernel->launches + how->more_launches[is_backward];
}

bool sbp_autograd_saves(const sbp_lowering *l, int index, bool only_results)
{
    unsigned saved = l->flow->op[index].saved;
    return l->stash[index] != SBP_NONE ||
           (only_results ? saved >> l->graph->ops.at[index].rule->inputs : saved);
}

/* torchtitan counts a layer's products, and keeps the first, the third and so on. */
bool sbp_autograd_keeps_output(const sbp_lowering *l, int index, int *products)
{
    const sbp_op *op = &l->graph->ops.at[index];
    const sbp_implementation *how = op->implementation;
    if (mode_of(l, op) != SBP_RECOMPUTE_SELECTIVE || (how && how->is_selective) ||
        sbp_is_experts_op(l->graph, op))
        return false;
    if (op->def->unit != SBP_UNIT_MATMUL)
        return op->def->unit == SBP_UNIT_ATTENTION;
    *products += !(how && how->is_joined);
    return *products % 2 == 1;
}
