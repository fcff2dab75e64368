#include "planner/search/screen/bounds.h"

#include <math.h>

#include "planner/cost/cost.h"
#include "planner/search/tuning.h"

sbp_kernel_times sbp_kernel_times_of(const sbp_reduced *outline, const sbp_device_rates *device,
                                     sbp_arena *arena)
{
    sbp_kernel_times times = {0};
    const sbp_graph *graph = outline->graph;
    sbp_flow flow = sbp_flow_of(arena, graph, NULL, SBP_NO_PIPELINE);
    const int *repeats = outline->repeats;
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        const int64_t ns[2] = {
            sbp_cost_forward(device, graph, op, op->rule->shape),
            sbp_cost_backward(device, graph, op, op->rule->shape, flow.op[o].computed)};
        for (int pass = 0; pass < 2; pass++) {
            double launch = pass == 0 && op->is_fused
                                ? 0
                                : fmin((double)ns[pass], sbp_cost_fixed_s(device) * 1e9);
            /* Both the whole and a device's share of it are rounded to a nanosecond. */
            double rounding = ns[pass] > 0;
            times.launches_ns += repeats[op->block] * (launch - rounding);
            times.work_ns += repeats[op->block] * ((double)ns[pass] - launch);
        }
    }
    return times;
}

double sbp_kernels_ns(sbp_kernel_times times, const sbp_mesh *mesh)
{
    return times.launches_ns + times.work_ns / sbp_mesh_devices(mesh);
}

/* Powers of two, and all small numbers. */
int sbp_next_interleave(const sbp_request *request, const sbp_parallel *parallel, int after)
{
    for (int v = after + 1; v * parallel->stages <= request->graph->layers + 1; v++)
        if (sbp_parallel_interleaves(parallel, request, v) &&
            (v <= SBP_EVERY_INTERLEAVE_UP_TO || !(v & (v - 1)) || v == request->interleave))
            return v;
    return 0;
}

/* The least step in which stages do `all_ns` a micro-batch between them. Under 1F1B a stage also
 * waits while one micro-batch goes through those before it, and back; the best cuts make that
 * geometric. */
double sbp_least_step_ns(const sbp_request *request, const sbp_parallel *parallel, double all_ns)
{
    double m = (double)parallel->accumulation;
    return sbp_next_interleave(request, parallel, 1)
               ? all_ns * fmax(1, m / parallel->stages)
               : all_ns / (1 - pow(1 - 1 / m, parallel->stages));
}

/* On average, a stage waits for the first chunks of half the others. */
double sbp_least_cut_step_ns(const sbp_parallel *parallel, int interleave, double all_ns)
{
    double m = (double)parallel->accumulation;
    double stages = parallel->stages;
    return interleave > 1 ? all_ns * fmax(1, (m + (stages - 1) / 2 / interleave) / stages)
                          : all_ns / (1 - pow(1 - 1 / m, stages));
}
