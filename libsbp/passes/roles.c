#include "libsbp/passes/passes.h"

enum { MOST_SWEEPS = 16 };

static bool give_batch(sbp_tensor *tensor, int dim)
{
    if (sbp_batch_dim(tensor) >= 0 || tensor->kind == SBP_TENSOR_PARAMETER || tensor->role[dim])
        return false;
    tensor->role[dim] = SBP_ROLE_BATCH;
    return true;
}

void sbp_graph_spread_batch(sbp_graph *graph)
{
    bool changed = true;
    for (int sweep = 0; sweep < MOST_SWEEPS && changed; sweep++) {
        changed = false;
        for (int i = 0; i < graph->ops.count; i++) {
            const sbp_op *op = &graph->ops.at[sweep % 2 ? i : graph->ops.count - 1 - i];
            for (int f = 0; f < op->rule->factors; f++) {
                if (sbp_graph_factor_role(graph, op, f) != SBP_ROLE_BATCH)
                    continue;
                for (int o = 0; o < op->rule->operands; o++)
                    if (sbp_rule_leads(op->rule, o, f))
                        changed |= give_batch(&graph->tensors.at[op->tensor[o]],
                                              op->rule->factor[f].dim[o]);
            }
        }
    }
}
