/* Where buffers lie, and among them a parameter's weights and moments. Moments have the names that
 * PyTorch's Adam and transformers' Adafactor give them. */
#include "runtime/executor/task.h"

void *sbp_executor_buffer(const sbp_executor *executor, int buffer)
{
    if (buffer < 0)
        return NULL;
    const sbp_slot_ring *ring = &executor->places[buffer];
    return executor->memory + (ring->count
                                   ? ring->offset_bytes[executor->micro_batch % ring->count]
                                   : executor->plan->schedule.buffers.at[buffer].offset_bytes);
}

sbp_status sbp_executor_staging(void **out, const sbp_executor *e, int64_t count, size_t size_bytes,
                                sbp_error *err)
{
    const sbp_device *dev = e->comm->device;
    SBP_TRY(dev->alloc_staging(out, dev, (size_t)count * size_bytes, err));
    sbp_arena_defer(e->arena, dev->release_staging, *out);
    return SBP_OK;
}

sbp_shape sbp_step_shape(const sbp_tensor *tensor, int64_t micro_batches)
{
    sbp_shape shape = tensor->shape;
    int d = sbp_batch_dim(tensor);
    if (d >= 0)
        shape.extent[d] *= micro_batches;
    return shape;
}

sbp_view sbp_executor_view(const sbp_executor *e, int t, const sbp_layout *layout)
{
    const sbp_tensor *tensor = &e->graph->tensors.at[t];
    return (sbp_view){.shard =
                          sbp_shard_of(&tensor->shape, &e->plan->request.mesh, layout, e->index),
                      .whole.shape = sbp_step_shape(tensor, e->plan->request.accumulation)};
}

void sbp_view_advance(sbp_view *view, const sbp_tensor *tensor, int64_t micro_batches)
{
    int d = sbp_batch_dim(tensor);
    if (d >= 0)
        view->shard.start[d] += micro_batches * tensor->shape.extent[d];
}

const sbp_input *sbp_executor_input(const sbp_executor *e, const char *name)
{
    const sbp_input *input = e->inputs.at;
    while (strcmp(input->name, name) != 0)
        input++;
    return input;
}

sbp_lasting sbp_lasting_weights(const sbp_executor *e, int t, bool is_master)
{
    const sbp_tensor *tensor = &e->graph->tensors.at[t];
    const sbp_parameter_buffers *own = e->parameter[t];
    if (tensor->kind == SBP_TENSOR_INPUT)
        return (sbp_lasting){.name = tensor->name,
                             .shape = tensor->shape,
                             .layout = sbp_layout_uniform(&e->plan->request.mesh, SBP_BROADCAST),
                             .dtype = tensor->dtype,
                             .data = sbp_executor_input(e, tensor->name)->data,
                             .is_copy = e->stage > 0,
                             .is_on_host = true};
    is_master &= e->plan->found.layouts.flow.tensor[t].is_trained;
    return (sbp_lasting){
        .name = tensor->name,
        .shape = tensor->shape,
        .layout = e->plan->found.layouts.tensor[t][is_master ? SBP_AT_STATE : SBP_AT_SOURCE],
        .dtype = is_master ? SBP_FP32 : tensor->dtype,
        .data = own ? sbp_executor_buffer(e, is_master ? own->master : own->stored) : NULL,
        .is_copy = own && own->is_copy};
}

int sbp_lasting_copies(sbp_lasting out[2], const sbp_executor *e, int t)
{
    out[0] = sbp_lasting_weights(e, t, false);
    out[1] = sbp_lasting_weights(e, t, true);
    return !out[0].data ? 0 : out[0].data == out[1].data ? 1 : 2;
}

int sbp_lasting_moments(sbp_lasting out[SBP_MOST_MOMENTS], sbp_arena *arena, const sbp_executor *e,
                        int t)
{
    const sbp_parameter_buffers *own = e->parameter[t];
    if (!e->plan->found.layouts.flow.tensor[t].is_trained)
        return 0;
    sbp_lasting like = sbp_lasting_weights(e, t, true);
    like.data = own ? sbp_executor_buffer(e, own->moments) : NULL;
    out[0] = out[1] = like;
    if (!e->plan->request.is_factored) {
        const sbp_shard shard =
            sbp_shard_of(&like.shape, &e->plan->request.mesh, &like.layout, e->index);
        out[0].name = sbp_print(arena, "%s.exp_avg", like.name);
        out[1].name = sbp_print(arena, "%s.exp_avg_sq", like.name);
        out[1].data = own ? (float *)like.data + sbp_shape_elements(&shard.shape) : NULL;
        return 2;
    }
    if (like.shape.dims < 2) {
        out[0].name = sbp_print(arena, "%s.exp_avg_sq", like.name);
        return 1;
    }
    for (int of_rows = 0; of_rows < 2; of_rows++) {
        const sbp_moment_form form = sbp_factor_of(&like.shape, &like.layout, of_rows);
        out[of_rows].name =
            sbp_print(arena, "%s.exp_avg_sq_%s", like.name, of_rows ? "row" : "col");
        out[of_rows].shape = form.shape;
        out[of_rows].layout = form.layout;
    }
    out[1].data = own ? sbp_executor_buffer(e, own->row_moments) : NULL;
    return 2;
}
