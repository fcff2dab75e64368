#include "libsbp/passes/passes.h"

enum { LARGEST_FORK = 64 }; /* in ops */

typedef SBP_LIST(int) op_list;

typedef struct {
    const sbp_graph *graph;
    op_list *readers; /* of each op's outputs, in order */
    int *group;
} grouper;

static int producer(const sbp_graph *graph, const sbp_op *op, int input)
{
    const sbp_tensor *tensor = &graph->tensors.at[op->tensor[input]];
    return tensor->kind == SBP_TENSOR_ACTIVATION ? tensor->op : -1;
}

static bool can_join(const grouper *g, int op)
{
    return g->group[op] == op && g->graph->ops.at[op].def->is_elementwise;
}

/* The first op after the last of `ops` that reads any of them, or -1. With `earlier`, only the ones
 * before the last are looked at. */
static int next_reader(const grouper *g, const int *ops, int count, bool earlier)
{
    int next = -1;
    for (int i = 0; i < count - earlier; i++)
        for (int r = g->readers[ops[i]].count - 1;
             r >= 0 && g->readers[ops[i]].at[r] > ops[count - 1]; r--)
            if (next < 0 || g->readers[ops[i]].at[r] < next)
                next = g->readers[ops[i]].at[r];
    return next;
}

/* Takes the ops up to where all that leaves `last` has merged, and returns that op; or -1. Since
 * nothing else leaves a group, no op outside it can lie between two of its own. */
static int extend(const grouper *g, int last)
{
    int ops[LARGEST_FORK + 1] = {last};
    int count = 1;
    do {
        int next = next_reader(g, ops, count, false);
        if (next < 0 || count > LARGEST_FORK || !can_join(g, next))
            return -1;
        ops[count++] = next;
    } while (next_reader(g, ops, count, true) >= 0);
    for (int i = 1; i < count; i++)
        g->group[ops[i]] = g->group[last];
    return ops[count - 1];
}

static void join_own_node(const grouper *g, int index)
{
    const sbp_op *op = &g->graph->ops.at[index];
    for (int i = 0; i < op->rule->inputs && op->origin && can_join(g, index); i++) {
        int source = producer(g->graph, op, i);
        if (source >= 0 && g->graph->ops.at[g->group[source]].origin == op->origin &&
            g->graph->ops.at[g->group[source]].def->is_elementwise)
            g->group[index] = g->group[source];
    }
}

int *sbp_fusion_groups(sbp_arena *arena, const sbp_graph *graph)
{
    int count = graph->ops.count;
    const grouper g = {.graph = graph,
                       .readers = SBP_NEW(arena, op_list, count),
                       .group = SBP_NEW(arena, int, count)};
    for (int o = 0; o < count; o++) {
        g.group[o] = o;
        for (int i = 0; i < graph->ops.at[o].rule->inputs; i++) {
            int source = producer(graph, &graph->ops.at[o], i);
            if (source >= 0)
                *SBP_PUSH(arena, g.readers[source]) = o;
        }
    }
    for (int o = 0; o < count; o++)
        for (int last = o; last >= 0 && graph->ops.at[o].def->unit == SBP_UNIT_MATMUL;)
            last = extend(&g, last);
    for (int o = 0; o < count; o++)
        join_own_node(&g, o);
    return g.group;
}

void sbp_graph_fuse(sbp_graph *graph)
{
    sbp_arena *scratch = sbp_arena_child(graph->arena);
    const int *group = sbp_fusion_groups(scratch, graph);
    bool *escapes = SBP_NEW(scratch, bool, graph->tensors.count);
    bool *is_saved = SBP_NEW(scratch, bool, graph->tensors.count);
    int *last_group = SBP_NEW(scratch, int, graph->tensors.count); /* that read it, plus 1 */
    for (int o = 0; o < graph->ops.count; o++) {
        sbp_op *op = &graph->ops.at[o];
        unsigned saved = op->def->saved_inputs & ((1U << op->rule->inputs) - 1);
        saved |= op->def->saved_outputs << op->rule->inputs;
        op->is_fused = group[o] != o;
        for (int i = 0; i < op->rule->operands; i++)
            is_saved[op->tensor[i]] |= graph->loss >= 0 && sbp_has(saved, i);
        for (int i = 0; i < op->rule->inputs; i++) {
            int t = op->tensor[i];
            bool is_inside =
                producer(graph, op, i) >= 0 && group[producer(graph, op, i)] == group[o];
            graph->tensors.at[t].is_fused |= is_inside;
            escapes[t] |= !is_inside;
            op->unmoved |= (unsigned)(is_inside || (op->is_fused && last_group[t] == group[o] + 1))
                           << i;
            last_group[t] = group[o] + 1;
        }
    }
    for (int t = 0; t < graph->tensors.count; t++) {
        sbp_tensor *tensor = &graph->tensors.at[t];
        tensor->is_fused &= !escapes[t];
        if (tensor->is_fused && !is_saved[t] && !tensor->is_output && t != graph->loss &&
            !graph->ops.at[tensor->op].def->updates)
            graph->ops.at[tensor->op].unmoved |= 1U << tensor->operand;
    }
    sbp_arena_free(scratch);
}
