#include "planner/cost/cost.h"

#include <math.h>

int64_t sbp_cost_ns(double seconds)
{
    return (int64_t)fmin(fmax(round(seconds * 1e9), 1), (double)SBP_LONGEST_NS);
}

static double bytes_of(const sbp_graph *graph, const sbp_op *op, const sbp_shape *local,
                       int operand)
{
    sbp_dtype dtype = graph->tensors.at[op->tensor[operand]].dtype;
    return (double)(sbp_shape_elements(&local[operand]) * sbp_dtype_bytes(dtype));
}

/* A tile of a product is written when its arithmetic is done, and not under it. So a product is the
 * less efficient, the shorter its sums are. */
static int64_t roofline(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                        double flops, double read, double written, bool launches)
{
    sbp_dtype dtype = graph->tensors.at[op->tensor[op->rule->inputs]].dtype;
    bool half = op->def->unit != SBP_UNIT_VECTOR && dtype != SBP_FP32;
    double rate = half ? device->half_flops : device->fp32_flops;
    if (op->def->unit == SBP_UNIT_ATTENTION)
        rate *= device->attention_share;
    double after = op->def->unit == SBP_UNIT_MATMUL ? written : 0;
    double bandwidth = device->memory_bytes_per_s;
    return sbp_cost_ns(launches * sbp_cost_fixed_s(device) +
                       fmax(flops / rate, (read + written - after) / bandwidth) +
                       after / bandwidth);
}

int64_t sbp_cost_forward(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                         const sbp_shape *local)
{
    if (op->def->is_view)
        return 0;
    double bytes[2] = {0}; /* read, written */
    for (int o = op->def->updates; o < op->rule->operands; o++)
        if (!sbp_has(op->unmoved, o))
            bytes[o >= op->rule->inputs] += bytes_of(
                graph, op, local, sbp_has(op->def->gathered_inputs, o) ? op->rule->inputs : o);
    return roofline(device, graph, op, sbp_op_flops(op->def, op->rule, local, op->attr), bytes[0],
                    bytes[1], !op->is_fused);
}

int64_t sbp_cost_unfusing(const sbp_device_rates *device, int64_t from_elements,
                          int64_t to_elements, sbp_dtype dtype)
{
    return sbp_cost_pass(device, SBP_PASS_FILL, from_elements + to_elements, dtype);
}

int64_t sbp_cost_backward(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                          const sbp_shape *local, unsigned computed)
{
    const sbp_op_def *def = op->def;
    int inputs = op->rule->inputs;
    if (!computed)
        return 0;
    double read = 0;
    double written = 0;
    for (int o = 0; o < op->rule->operands; o++) {
        bool saved =
            o < inputs ? sbp_has(def->saved_inputs, o) : sbp_has(def->saved_outputs, o - inputs);
        bool gradient =
            o < inputs ? sbp_has(computed, o) : !sbp_has(def->constant_outputs, o - inputs);
        read += saved * bytes_of(graph, op, local, o);
        if (o < inputs)
            written += gradient * bytes_of(graph, op, local, o);
        else
            read += gradient * bytes_of(graph, op, local, o);
    }
    unsigned differentiable = ((1U << inputs) - 1) & ~(def->index_inputs | def->constant_inputs);
    double share = (double)__builtin_popcount(computed) / __builtin_popcount(differentiable);
    return roofline(device, graph, op,
                    sbp_op_flops(op->def, op->rule, local, op->attr) * def->backward_flops * share,
                    read, written, true);
}

int64_t sbp_cost_pass(const sbp_device_rates *device, sbp_pass pass, int64_t elements,
                      sbp_dtype dtype)
{
    /* How often an element is read or written, in its own type and in fp32. */
    static const struct {
        int own, fp32;
    } accesses[] = {
        [SBP_PASS_COPY] = {2, 0},       [SBP_PASS_FILL] = {1, 0},   [SBP_PASS_SUM] = {3, 0},
        [SBP_PASS_ACCUMULATE] = {1, 2}, [SBP_PASS_SQUARE] = {0, 1}, [SBP_PASS_UPDATE] = {0, 7}};
    int64_t own = accesses[pass].own + (pass == SBP_PASS_UPDATE && dtype != SBP_FP32);
    double bytes = (double)elements *
                   (double)(own * sbp_dtype_bytes(dtype) + INT64_C(4) * accesses[pass].fp32);
    return sbp_cost_ns(sbp_cost_fixed_s(device) + bytes / device->memory_bytes_per_s);
}
