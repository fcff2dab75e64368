/* Times a schedule. The step is the sum of its parts: no credit is given for reshards that run
 * under kernels. */
#include "planner/schedule/schedule.h"

void sbp_schedule_time(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request)
{
    schedule->op_ns = SBP_NEW(arena, int64_t, request->graph->ops.count);
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *instruction = &schedule->instructions.at[i];
        int64_t repeats = instruction->once ? 1 : request->accumulation;
        int64_t ns = sbp_cost_times(instruction->ns, repeats);
        int64_t *total = instruction->route ? &schedule->reshard_ns : &schedule->compute_ns;
        *total = sbp_cost_add(*total, ns);
        if (instruction->op >= 0)
            schedule->op_ns[instruction->op] += ns;
    }
}
