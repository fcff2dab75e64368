/* Finds chains of elementwise instructions over the same elements. A device may run a chain a block
 * at a time, so that what one link writes is still in the cache when the next reads it. */
#include "planner/schedule/schedule.h"

typedef struct {
    const sbp_shape *shape; /* NULL if the instruction is not elementwise */
    const sbp_layout *layout;
} domain;

static domain domain_of(const sbp_instruction *instruction, const sbp_graph *graph,
                        const sbp_layouts *layouts)
{
    if (instruction->action == SBP_DO_SUM || instruction->action == SBP_DO_ACCUMULATE)
        return (domain){&graph->tensors.at[instruction->tensor].shape, &instruction->layout};
    if (instruction->op < 0 || !graph->ops.at[instruction->op].def->is_elementwise)
        return (domain){0};
    const sbp_rule *rule = graph->ops.at[instruction->op].rule;
    for (int o = 1; o < rule->operands; o++)
        if (!sbp_shape_equal(&rule->shape[0], &rule->shape[o]))
            return (domain){0};
    return (domain){&rule->shape[0], &layouts->op[instruction->op].layout[0]};
}

static bool are_same(domain a, domain b)
{
    bool same = a.shape && b.shape && sbp_shape_equal(a.shape, b.shape);
    for (int d = 0; same && d < a.shape->dims; d++)
        same = sbp_layout_axes(a.layout, d) == sbp_layout_axes(b.layout, d);
    return same;
}

void sbp_schedule_fuse(sbp_schedule *schedule, const sbp_graph *graph, const sbp_layouts *layouts)
{
    for (int p = 0; p < sbp_pipeline_chunks(&schedule->pipeline) * SBP_PHASES; p++) {
        const int *start = &schedule->chunk[p / SBP_PHASES].phase_start[p % SBP_PHASES];
        domain next = {0};
        for (int i = start[1] - 1; i >= start[0]; i--) {
            sbp_instruction *instruction = &schedule->instructions.at[i];
            domain own = domain_of(instruction, graph, layouts);
            instruction->chain = !own.shape            ? 0
                                 : are_same(own, next) ? instruction[1].chain + 1
                                                       : 1;
            next = own;
        }
    }
}
