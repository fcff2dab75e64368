#include "report/throughput.h"

#include "planner/cost/cost.h"

/* The data sheet's, or for a device of the user's own what it sustains. */
static double peak_flops(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op)
{
    if (op->is_fp8)
        return fmax(device->peak_flops.fp8, device->fp8_flops);
    if (graph->tensors.at[op->tensor[op->rule->inputs]].dtype == SBP_FP32)
        return fmax(device->peak_flops.fp32, device->fp32_flops);
    return fmax(device->peak_flops.half, device->half_flops);
}

/* What one device would take at its peak for a micro-batch's products and attention. Nothing that
 * is computed again counts, so backward has at most twice forward's operations. */
static double least_seconds(const sbp_plan *plan)
{
    const sbp_graph *graph = plan->request.graph;
    double seconds = 0;
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        if (op->def->unit == SBP_UNIT_VECTOR)
            continue;
        double backward = fmin(2, op->def->backward_flops) *
                          sbp_cost_backward_share(op, plan->found.layouts.flow.op[o].computed);
        seconds += sbp_graph_op_flops(graph, op, op->rule->shape) * (1 + backward) /
                   peak_flops(&plan->request.cluster.device, graph, op);
    }
    return seconds;
}

sbp_throughput sbp_throughput_of(const sbp_plan *plan)
{
    const sbp_request *request = &plan->request;
    double micro_batches_per_s = (double)request->accumulation / sbp_plan_step_seconds(plan);
    double devices = sbp_cluster_devices(&request->cluster);
    sbp_throughput out = {.samples_per_s =
                              (double)sbp_graph_samples(request->graph) * micro_batches_per_s,
                          .mfu = least_seconds(plan) * micro_batches_per_s / devices};
    out.tokens_per_s = out.samples_per_s * (double)sbp_graph_sequence_length(request->graph);
    if (out.tokens_per_s > 0) {
        double hours = request->run_tokens / out.tokens_per_s / 3600;
        out.days = hours / 24;
        out.device_hours = hours * devices;
        out.cost = out.device_hours * request->price;
    }
    return out;
}

double sbp_device_hours_on(const sbp_plan *plan, sbp_cluster_step other)
{
    const sbp_throughput own = sbp_throughput_of(plan);
    const sbp_cluster *cluster = &plan->request.cluster;
    double steps = own.days > 0
                       ? own.days * 24 * 3600e9 / (double)sbp_schedule_step_ns(&plan->schedule)
                       : 1000;
    return steps * (double)other.step_ns / 3600e9 * other.nodes * cluster->devices_per_node;
}
