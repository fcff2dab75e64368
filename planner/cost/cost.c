#include "planner/cost/cost.h"

#include <string.h>

#include "libsbp/ops/attention.h"

#include <math.h>

int64_t sbp_cost_ns(double seconds)
{
    return (int64_t)fmin(fmax(round(seconds * 1e9), 1), (double)SBP_LONGEST_NS);
}

static double elements_of(const sbp_graph *graph, const sbp_op *op, const sbp_shape *local,
                          int operand)
{
    const sbp_tensor *tensor = &graph->tensors.at[op->tensor[operand]];
    return (double)sbp_stored_elements(&tensor->sparsity, &tensor->shape, &local[operand]);
}

static double bytes_of(const sbp_graph *graph, const sbp_op *op, const sbp_shape *local,
                       int operand)
{
    sbp_dtype dtype = graph->tensors.at[op->tensor[operand]].dtype;
    return elements_of(graph, op, local, operand) * (double)sbp_dtype_bytes(dtype);
}

/* What a kernel does. */
typedef struct {
    double flops, read_bytes, written_bytes;
    double casts_s; /* of its operands to fp8, before it */
    int launches;
    int products; /* each of which has its idle tiles */
    double written_elements;
    bool is_backward;
} work;

/* Adds what a framework's kernels do beyond a fused one. */
static void add_implementation(work *w, const sbp_graph *graph, const sbp_op *op,
                               const sbp_shape *local)
{
    const sbp_implementation *how = op->implementation;
    if (!how)
        return;
    int operand = how->is_by_output ? op->rule->inputs : 0;
    w->read_bytes +=
        sbp_copies_bytes(how->moved[w->is_backward], elements_of(graph, op, local, operand),
                         graph->tensors.at[op->tensor[operand]].dtype);
    w->launches += how->more_launches[w->is_backward];
    if (how->is_joined)
        w->products = 0;
}

static double alignment_share(const sbp_device_rates *device, const sbp_graph *graph,
                              const sbp_op *op, const sbp_shape *local)
{
    if (!op->implementation || !op->implementation->is_unpadded || !device->unaligned_share[0] ||
        graph->tensors.at[op->tensor[0]].dtype == SBP_FP32)
        return 1;
    int64_t lengths = 0; /* its low bits are set where any row's are */
    for (int o = 0; o < op->rule->operands; o++)
        lengths |= local[o].extent[local[o].dims - 1];
    return lengths % 8 ? device->unaligned_share[lengths % 2 == 0] : 1;
}

static double most_attention_share(const sbp_device_rates *device, const sbp_op *op)
{
    const sbp_attention_rates *most = &device->most_attention_share;
    if (most->usual == 0 || strcmp(op->def->name, "attention") != 0)
        return INFINITY;
    int64_t depth = op->rule->shape[SBP_ATTENTION_Q].extent[3];
    if (depth > 128 || depth != op->rule->shape[SBP_ATTENTION_V].extent[3])
        return most->deep;
    return op->attr[SBP_ATTENTION_DROPOUT] > 0 ? most->dropping : most->usual;
}

/* The share of its best rate that a kernel of this shape reaches. */
static double efficiency(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                         const sbp_shape *local, const work *w)
{
    if (op->def->unit == SBP_UNIT_MATMUL)
        return alignment_share(device, graph, op, local) /
               (1 + w->products * device->idle_outputs / fmax(1, w->written_elements));
    if (op->def->unit != SBP_UNIT_ATTENTION)
        return 1;
    double keys = sbp_graph_op_flops(graph, op, local) /
                  (4 * fmax(1, elements_of(graph, op, local, op->rule->inputs)));
    return fmin(most_attention_share(device, op), device->attention_share[w->is_backward] /
                                                      (1 + device->attention_ramp / fmax(1, keys)));
}

/* A tile of a product is written when its arithmetic is done, and only partly under another's. So a
 * product is the less efficient, the shorter its sums are. */
static int64_t roofline(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                        const sbp_shape *local, work w)
{
    if (op->implementation && op->implementation->is_inlined)
        return 0;
    add_implementation(&w, graph, op, local);
    sbp_dtype dtype = graph->tensors.at[op->tensor[op->rule->inputs]].dtype;
    bool half = op->def->unit != SBP_UNIT_VECTOR && dtype != SBP_FP32;
    double rate = op->is_fp8 ? device->fp8_flops : half ? device->half_flops : device->fp32_flops;
    rate *= efficiency(device, graph, op, local, &w);
    double read = op->is_fp8 ? w.read_bytes / (double)sbp_dtype_bytes(dtype) : w.read_bytes;
    double after = op->def->unit == SBP_UNIT_MATMUL ? w.written_bytes * device->shown_writing : 0;
    double bandwidth = device->memory_bytes_per_s;
    return sbp_cost_ns(w.launches * sbp_cost_fixed_s(device) + w.casts_s +
                       fmax(w.flops / rate, (read + w.written_bytes - after) / bandwidth) +
                       after / bandwidth);
}

/* A kernel reads the operand and writes `copies` in fp8: backward takes its output's gradient in
 * both orientations. With one scale for the tensor, another kernel first reads it for its maximum.
 */
static double cast_s(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                     const sbp_shape *local, int operand, int copies, bool is_backward)
{
    const sbp_implementation *how = op->implementation;
    if (how && how->casts_once) {
        bool is_cast =
            operand == op->rule->inputs || (operand == 0 && !is_backward && !how->is_joined);
        double bytes =
            bytes_of(graph, op, local, operand) + 2 * elements_of(graph, op, local, operand);
        return is_cast * (sbp_cost_fixed_s(device) + bytes / device->memory_bytes_per_s);
    }
    int kernels = device->scales_blocks ? 1 : 2;
    double bytes = kernels * bytes_of(graph, op, local, operand) +
                   copies * elements_of(graph, op, local, operand);
    return kernels * sbp_cost_fixed_s(device) + bytes / device->memory_bytes_per_s;
}

int64_t sbp_cost_forward(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                         const sbp_shape *local)
{
    if (op->def->is_view)
        return 0;
    work w = {.flops = sbp_graph_op_flops(graph, op, local),
              .launches = !op->is_fused,
              .products = 1,
              .written_elements = elements_of(graph, op, local, op->rule->inputs)};
    for (int o = op->def->updates; o < op->rule->operands; o++) {
        if (sbp_has(op->unmoved, o))
            continue;
        if (o >= op->rule->inputs)
            w.written_bytes += bytes_of(graph, op, local, o);
        else
            w.read_bytes += bytes_of(graph, op, local,
                                     sbp_has(op->def->gathered_inputs, o) ? op->rule->inputs : o);
    }
    for (int i = 0; op->is_fp8 && i < op->rule->inputs; i++)
        w.casts_s += cast_s(device, graph, op, local, i, 1, false);
    return roofline(device, graph, op, local, w);
}

int64_t sbp_cost_unfusing(const sbp_device_rates *device, int64_t from_elements,
                          int64_t to_elements, sbp_dtype dtype)
{
    return sbp_cost_pass(device, SBP_PASS_FILL, from_elements + to_elements, dtype);
}

double sbp_cost_backward_share(const sbp_op *op, unsigned computed)
{
    const sbp_op_def *def = op->def;
    unsigned all = ((1U << op->rule->inputs) - 1) & ~(def->index_inputs | def->constant_inputs);
    return computed ? (double)__builtin_popcount(computed) / __builtin_popcount(all) : 0;
}

int64_t sbp_cost_backward(const sbp_device_rates *device, const sbp_graph *graph, const sbp_op *op,
                          const sbp_shape *local, unsigned computed)
{
    const sbp_op_def *def = op->def;
    int inputs = op->rule->inputs;
    if (!computed)
        return 0;
    work w = {.flops = sbp_graph_op_flops(graph, op, local) * def->backward_flops *
                       sbp_cost_backward_share(op, computed),
              .launches = 1,
              .products = __builtin_popcount(computed),
              .is_backward = true};
    for (int i = 0; i < inputs; i++) {
        bool is_saved = sbp_has(sbp_op_saved_inputs(def, computed), i);
        w.read_bytes += is_saved * bytes_of(graph, op, local, i);
        w.written_bytes += sbp_has(computed, i) * bytes_of(graph, op, local, i);
        w.written_elements += sbp_has(computed, i) * elements_of(graph, op, local, i);
        if (op->is_fp8 && is_saved)
            w.casts_s += cast_s(device, graph, op, local, i, 1, true);
    }
    for (int o = inputs; o < op->rule->operands; o++)
        w.read_bytes += (sbp_has(def->saved_outputs, o - inputs) +
                         !sbp_has(def->constant_outputs, o - inputs)) *
                        bytes_of(graph, op, local, o);
    if (op->is_fp8)
        w.casts_s += cast_s(device, graph, op, local, inputs, __builtin_popcount(computed), true);
    return roofline(device, graph, op, local, w);
}

int64_t sbp_cost_pass(const sbp_device_rates *device, sbp_pass pass, int64_t elements,
                      sbp_dtype dtype)
{
    /* How often an element is read or written, in its own type and in fp32. */
    static const struct {
        int own, fp32;
    } accesses[] = {[SBP_PASS_COPY] = {2, 0},
                    [SBP_PASS_FILL] = {1, 0},
                    [SBP_PASS_SUM] = {3, 0},
                    [SBP_PASS_ACCUMULATE] = {1, 2},
                    [SBP_PASS_SQUARE] = {0, 1},
                    [SBP_PASS_UPDATE] = {0, 7},
                    [SBP_PASS_FACTOR] = {0, 2},
                    [SBP_PASS_MEASURE] = {0, 1},
                    [SBP_PASS_FACTORED_UPDATE] = {0, 3}};
    bool is_update = pass == SBP_PASS_UPDATE || pass == SBP_PASS_FACTORED_UPDATE;
    int64_t own = accesses[pass].own + (is_update && dtype != SBP_FP32);
    double bytes = (double)elements *
                   (double)(own * sbp_dtype_bytes(dtype) + INT64_C(4) * accesses[pass].fp32);
    return sbp_cost_ns(sbp_cost_fixed_s(device) + bytes / device->memory_bytes_per_s);
}
