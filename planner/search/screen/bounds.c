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

/* The least step in which stages do `all_ns` a micro-batch between them. One micro-batch goes
 * through all stages and back, but for its weights' gradients, which take at most half of its
 * kernels' time. Under 1F1B a stage also waits while it goes through those before it, and back; the
 * best cuts make that geometric. */
double sbp_least_step_ns(const sbp_request *request, const sbp_parallel *parallel, double all_ns)
{
    double turns = 1 / (1 - pow(1 - 1 / (double)parallel->accumulation, parallel->stages));
    double shared = (double)parallel->accumulation / parallel->stages;
    for (sbp_pipeline p = {0}; p.interleave < 2 && sbp_next_pipeline(&p, request, parallel);)
        if (sbp_pipeline_kind_of(&p) != SBP_1F1B)
            turns = fmin(turns, fmax(p.splits_backward ? 0.5 : 1, shared));
    return all_ns * turns;
}

/* On average, an interleaved stage waits for the first chunks of half the others. */
double sbp_least_cut_step_ns(const sbp_parallel *parallel, const sbp_pipeline *pipeline,
                             sbp_micro_batch_time time)
{
    double stages = parallel->stages;
    double count = (double)parallel->accumulation;
    if (pipeline->splits_backward)
        return fmax(time.urgent_ns, time.all_ns * count / stages);
    if (pipeline->interleave == 1)
        return time.all_ns / (1 - pow(1 - 1 / count, stages));
    return time.all_ns * fmax(1, (count + (stages - 1) / 2 / pipeline->interleave) / stages);
}
