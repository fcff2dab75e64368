/* Takes each micro-batch's shard of an input to the device.
 *
 * Where causal attention splits its queries, the last ones would have most of the work. So a
 * sequence is dealt out in another order, in which each part has a piece from either end. Only the
 * kernels that need positions know of that. */
#include "libsbp/ops/attention.h"
#include "runtime/executor/task.h"

/* The parts that the first attention makes of its queries; 1 unless all balance a split. */
static int count_parts(const sbp_executor *e)
{
    int parts = 0;
    for (int o = 0; o < e->graph->ops.count; o++) {
        const sbp_op *op = &e->graph->ops.at[o];
        const sbp_layout *queries = &e->plan->found.layouts.op[o].layout[SBP_ATTENTION_Q];
        if (op->def->unit != SBP_UNIT_ATTENTION)
            continue;
        int own = sbp_group_size(&e->plan->request.mesh, sbp_layout_axes(queries, 1));
        if (own == 1 || op->attr[SBP_ATTENTION_CAUSAL] != SBP_CAUSAL_BALANCED ||
            op->rule->shape[SBP_ATTENTION_Q].extent[1] < own)
            return 1;
        if (!parts)
            parts = own;
    }
    return parts && e->plan->request.model->family ? parts : 1;
}

sbp_status sbp_inputs_order(sbp_executor *e, sbp_error *err)
{
    int64_t length = sbp_graph_sequence_length(e->graph);
    int parts = count_parts(e);
    if (parts == 1)
        return SBP_OK;
    SBP_TRY(sbp_executor_staging((void **)&e->order, e, length, sizeof *e->order, err));
    int32_t *place = e->order;
    for (int64_t part = 0, front = 0, back = length; part < parts; part++) {
        int64_t own = length / parts + (part < length % parts);
        for (int64_t i = 0; i < own - own / 2; i++)
            *place++ = (int32_t)front++;
        back -= own / 2;
        for (int64_t i = 0; i < own / 2; i++)
            *place++ = (int32_t)(back + i);
    }
    return SBP_OK;
}

sbp_status sbp_inputs_prepare(sbp_task *out, const sbp_executor *e, const sbp_tensor *tensor,
                              sbp_error *err)
{
    out->input = sbp_executor_input(e, tensor->name);
    return sbp_executor_staging(&out->staged, e,
                                sbp_view_elements(&out->view) * e->plan->request.accumulation,
                                (size_t)sbp_dtype_bytes(tensor->dtype), err);
}

/* Of ids whose last dimension is the sequence. */
static void deal(int32_t *out, const int32_t *values, const sbp_view *view, const int32_t *order)
{
    int64_t length = sbp_shard_row_length(&view->shard);
    int64_t start = view->shard.start[view->shard.shape.dims - 1];
    for (int64_t row = 0, rows = sbp_shard_rows(&view->shard); row < rows; row++) {
        const int32_t *sequence =
            values + sbp_shard_row_offset(&view->shard, &view->whole, row) - start;
        for (int64_t i = 0; i < length; i++)
            *out++ = sequence[order[start + i]];
    }
}

void sbp_inputs_load(const sbp_executor *e, const sbp_task *t, const sbp_tensor *tensor, void *out)
{
    const sbp_device *dev = e->comm->device;
    sbp_view view = t->view;
    sbp_view_advance(&view, tensor, e->micro_batch);
    int64_t width = sbp_dtype_bytes(tensor->dtype);
    int64_t size_bytes = sbp_view_elements(&view) * width;
    void *staged = (char *)t->staged + e->micro_batch * size_bytes;
    if (e->order && tensor->shape.dims && tensor->role[tensor->shape.dims - 1] == SBP_ROLE_SEQUENCE)
        deal(staged, t->input->values, &view, e->order);
    else
        sbp_cpu.copy(&sbp_cpu, staged, t->input->data,
                     &(sbp_region_copy){.region = &view.shard,
                                        .to = &view.shard,
                                        .from = &view.whole,
                                        .element_bytes = width});
    dev->stage(dev, out, staged, (size_t)size_bytes, false);
}
