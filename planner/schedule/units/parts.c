/* torchtitan's loss in parts. */
#include "planner/schedule/units/units.h"

static void gather_again(sbp_lowering *l, sbp_parameter_unit *unit, sbp_purpose purpose)
{
    sbp_unit_release(l, unit);
    sbp_unit_begin_gather(l, unit, purpose);
    sbp_unit_end_gather(l, unit);
}

/* A loss in parts lets go of the head's weights on either side of it, where the last norm needs
 * them. It runs the head's backward pass for each part, and sums the weight's gradients in fp32. */
void sbp_units_begin_parts(sbp_lowering *l, int head)
{
    const sbp_op *op = &l->graph->ops.at[head];
    const sbp_layout *layout = l->layouts->op[head].layout;
    int t = op->tensor[1];
    int out = op->rule->inputs;
    int64_t width = sbp_dtype_bytes(l->graph->tensors.at[t].dtype);
    bool is_copied = sbp_largest_shard(&op->rule->shape[0], l->mesh, &layout[0]).extent[0] > 1;
    /* The input in parts, its gradient in fp32, and the last part's logits. */
    int64_t bytes = sbp_lower_elements(l, op->tensor[0], &layout[0]) * (4 + is_copied * width) +
                    sbp_lower_elements(l, op->tensor[out], &layout[out]) * width /
                        sbp_lower_request(l)->software.loss_chunks;
    if (sbp_lower_request(l)->stages == 1)
        gather_again(l, l->holding[t].unit, SBP_FOR_FORWARD);
    else if (l->flow->tensor[t]
                 .is_trained) /* the last reduction's input stays, or a part's gradient */
        bytes += (sbp_group_of(l, t)->shards ? 4 : width) * sbp_elements_in_use(l, t);
    l->held_by_parts = sbp_lower_working(l, bytes, SBP_BYTES);
    l->sum_of_parts = l->flow->tensor[t].is_trained
                          ? sbp_lower_working(l, sbp_elements_in_use(l, t), SBP_FP32)
                          : SBP_NONE;
    sbp_group_touch(l, SBP_DO_COPY, sbp_group_of(l, t), l->held_by_parts, l->sum_of_parts, 0);
}

static void reduce_sum_of_parts(sbp_lowering *l, int t, int gradient)
{
    sbp_parameter_group *g = sbp_group_of(l, t);
    sbp_parameter_group *part = sbp_copy(l->scratch, g, sizeof *g);
    int64_t elements = sbp_elements_in_use(l, t);
    int flat = sbp_lower_working(l, elements, SBP_FP32);
    part->tensors.at = sbp_copy(l->scratch, &t, sizeof t);
    part->tensors.count = 1;
    part->trained = elements;
    part->joins_later = l->at[t].gradients_due > 0;
    g->trained -= part->joins_later ? 0 : elements;
    sbp_group_touch(l, SBP_DO_ACCUMULATE, g, gradient, l->sum_of_parts,
                    sbp_lower_request(l)->software.loss_chunks * elements *
                        (8 + sbp_dtype_bytes(g->dtype)));
    sbp_group_touch(l, SBP_DO_COPY, g, l->sum_of_parts, flat, 8 * elements);
    sbp_group_touch(l, SBP_DO_COPY, g, l->held_by_parts, SBP_NONE, 0);
    sbp_group_begin_reduction(l, part, l->block, flat);
    l->holding[t].is_reduced = !part->joins_later;
}

void sbp_units_end_parts(sbp_lowering *l, int t, int gradient)
{
    if (l->flow->tensor[t].is_trained)
        reduce_sum_of_parts(l, t, gradient);
    else
        sbp_group_touch(l, SBP_DO_COPY, sbp_group_of(l, t), l->held_by_parts, SBP_NONE, 0);
    gather_again(l, l->holding[t].unit, SBP_FOR_BACKWARD);
}
