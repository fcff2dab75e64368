/* The same graph, for a micro-batch of another size. */
#include <string.h>

#include "libsbp/passes/passes.h"

typedef struct {
    const sbp_graph *from;
    sbp_graph *to;
    int64_t before, after; /* samples */
} resampler;

/* The batch leads its dimension, and may share it with positions. */
static sbp_status resize(sbp_shape *shape, const resampler *r, const sbp_tensor *tensor,
                         sbp_error *err)
{
    int dim = sbp_batch_dim(tensor);
    *shape = tensor->shape;
    if (dim < 0)
        return SBP_OK;
    if (shape->extent[dim] % r->before != 0)
        return SBP_BAD_INPUT(err, "it has only a part of the batch");
    if (__builtin_mul_overflow(shape->extent[dim] / r->before, r->after, &shape->extent[dim]))
        return SBP_BAD_INPUT(err, "it would be too large");
    return SBP_OK;
}

static sbp_status copy_source(const resampler *r, sbp_tensor tensor, sbp_error *err)
{
    sbp_shape shape;
    SBP_TRY(resize(&shape, r, &tensor, err));
    tensor.shape = shape;
    return sbp_graph_add_source(r->to, &tensor, err);
}

static bool keeps_samples_apart(const resampler *r, const sbp_op *op, int input)
{
    int dim = sbp_batch_dim(&r->from->tensors.at[op->tensor[input]]);
    for (int f = 0; f < op->rule->factors && dim >= 0; f++)
        if (op->rule->factor[f].dim[input] == dim && op->rule->factor[f].kind != SBP_FACTOR_WHOLE)
            return true;
    return dim < 0 || r->before == 1;
}

static sbp_status copy_op(const resampler *r, const sbp_op *op, sbp_error *err)
{
    const sbp_rule *rule = op->rule;
    sbp_shape shape;
    for (int i = 0; i < rule->inputs; i++)
        if (!keeps_samples_apart(r, op, i))
            return SBP_BAD_INPUT(err, "it works across the samples");
    SBP_TRY(resize(&shape, r, &r->from->tensors.at[op->tensor[rule->inputs]], err));
    SBP_TRY(sbp_graph_add_op(r->to, *op, rule->inputs, &shape, err));
    sbp_op *copy = SBP_END(r->to->ops) - 1;
    copy->layer = op->layer;
    copy->block = op->block;
    for (int o = rule->inputs; o < rule->operands; o++) {
        const sbp_tensor *original = &r->from->tensors.at[op->tensor[o]];
        sbp_tensor *made = &r->to->tensors.at[op->tensor[o]];
        memcpy(made->role, original->role, sizeof made->role);
        made->zone = original->zone;
        made->is_output = original->is_output;
    }
    return SBP_OK;
}

sbp_status sbp_graph_resample(sbp_graph **out, sbp_arena *arena, const sbp_graph *graph,
                              int64_t samples, sbp_error *err)
{
    const resampler r = {.from = graph,
                         .to = *out = sbp_graph_new(arena),
                         .before = sbp_graph_samples(graph),
                         .after = samples};
    if (!r.before)
        return SBP_BAD_INPUT(err, "no input has a dimension of samples");
    while (r.to->tensors.count < graph->tensors.count) {
        const sbp_tensor *next = &graph->tensors.at[r.to->tensors.count];
        SBP_TRY_AT(next->name,
                   next->op < 0 ? copy_source(&r, *next, err)
                                : copy_op(&r, &graph->ops.at[next->op], err),
                   err);
    }
    r.to->loss = graph->loss;
    r.to->layers = graph->layers;
    r.to->is_imported = graph->is_imported;
    r.to->has_kernels = graph->has_kernels;
    return SBP_OK;
}
