/* Times a schedule. Every reshard ends before the next instruction starts, so nothing overlaps and
 * the step is the sum of its parts. */
#include "planner/schedule/schedule.h"

void sbp_schedule_time(sbp_schedule *schedule, const sbp_space *space)
{
    const sbp_request *request = space->request;
    schedule->op_ns = SBP_NEW(space->arena, int64_t, request->graph->ops.count);
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *instruction = &schedule->instructions.at[i];
        int64_t repeats = i < schedule->phase_start[SBP_PHASE_REDUCE] ? request->accumulation : 1;
        int64_t ns = sbp_cost_times(instruction->ns, repeats);
        int64_t *total = instruction->route ? &schedule->reshard_ns : &schedule->compute_ns;
        *total = sbp_cost_add(*total, ns);
        if (instruction->op >= 0)
            schedule->op_ns[instruction->op] += ns;
    }
}
