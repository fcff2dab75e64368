/* An elementwise op without a kernel of its own, on a CPU. Its reference function takes a block of
 * elements at a time, in double, and its slopes are central differences of that. */
#include "libsbp/ops/families.h"
#include "runtime/kernels/kernels.h"

enum { BLOCK = 256 };

typedef struct {
    sbp_call call; /* on vectors, which are `value` */
    double value[SBP_MAX_INPUTS + 1][BLOCK];
    int64_t index[SBP_MAX_INPUTS][BLOCK]; /* of each element in its operand */
    int64_t count;
} block;

/* An input that backward is not given is one in which the op is linear, so any value will do. */
static void read_block(block *b, const sbp_call *call, int64_t first)
{
    const sbp_view *out = &call->operand[call->inputs];
    b->count = sbp_min(BLOCK, sbp_view_elements(out) - first);
    b->call = (sbp_call){.inputs = call->inputs, .attr = call->attr};
    const sbp_shard vector = {.shape = {1, {b->count}}};
    for (int o = 0; o <= call->inputs; o++)
        b->call.operand[o] = (sbp_view){.data = b->value[o], .shard = vector, .whole = vector};
    for (int i = 0; i < call->inputs; i++)
        for (int64_t j = 0; j < b->count; j++) {
            int64_t at = b->index[i][j] =
                sbp_broadcast_index(&call->operand[i], 0, out, 0, first + j);
            b->value[i][j] = SBP_DATA(i) ? ((const float *)SBP_DATA(i))[at] : 0;
        }
}

static void general(const sbp_device *dev, const sbp_call *call)
{
    (void)dev;
    block b;
    for (int64_t first = 0; first < sbp_call_elements(call, call->inputs); first += BLOCK) {
        read_block(&b, call, first);
        call->def->reference(&b.call);
        for (int64_t j = 0; j < b.count; j++)
            ((float *)SBP_DATA(call->inputs))[first + j] = (float)b.value[call->inputs][j];
    }
}

/* At the edge of a function's domain, the difference has one side. */
static void add_gradient(block *b, const sbp_call *call, int input, const float *dy)
{
    enum { BELOW, ABOVE, MIDDLE, POINTS };
    double x[POINTS][BLOCK] = {{0}};
    double y[POINTS][BLOCK];
    for (int64_t j = 0; j < b->count; j++) {
        double step = 1e-6 * fmax(fabs(b->value[input][j]), 1e-3);
        x[MIDDLE][j] = b->value[input][j];
        x[BELOW][j] = x[MIDDLE][j] - step;
        x[ABOVE][j] = x[MIDDLE][j] + step;
    }
    for (int p = 0; p < POINTS; p++) {
        memcpy(b->value[input], x[p], (size_t)b->count * sizeof(double));
        call->def->reference(&b->call);
        memcpy(y[p], b->value[call->inputs], (size_t)b->count * sizeof(double));
    }
    for (int64_t j = 0; j < b->count; j++) {
        int low = isnan(y[BELOW][j]) ? MIDDLE : BELOW;
        int high = isnan(y[ABOVE][j]) ? MIDDLE : ABOVE;
        ((float *)SBP_GRADIENT(input))[b->index[input][j]] +=
            (float)(dy[j] * (y[high][j] - y[low][j]) / (x[high][j] - x[low][j]));
    }
}

static void general_backward(const sbp_device *dev, const sbp_call *call)
{
    block b;
    for (int i = 0; i < call->inputs; i++)
        if (SBP_GRADIENT(i))
            dev->zero(dev, SBP_GRADIENT(i), (size_t)sbp_call_elements(call, i) * sizeof(float));
    for (int64_t first = 0; first < sbp_call_elements(call, call->inputs); first += BLOCK) {
        read_block(&b, call, first);
        for (int i = 0; i < call->inputs; i++)
            if (SBP_GRADIENT(i))
                add_gradient(&b, call, i, (const float *)SBP_GRADIENT(call->inputs) + first);
    }
}

/* Backward must have the inputs, and all operands must be floats. */
const sbp_kernel *sbp_general_kernel(const sbp_op_def *def, const sbp_rule *rule)
{
    static const sbp_kernel kernel = {SBP_KERNEL(general), .needs_cpu = true};
    bool is_formula = def->is_elementwise && def->rule.broadcasts && def->reference &&
                      !def->flops_each_point && rule->operands == rule->inputs + 1;
    return is_formula && !def->saved_outputs && !def->index_inputs && !def->mask_outputs &&
                   !def->converts
               ? &kernel
               : NULL;
}
