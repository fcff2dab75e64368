/* The inputs that a graph has besides a batch, and a caller's access to its tensors. */
#include "runtime/trainer.h"
#include "runtime/weights/weights.h"

sbp_inputs sbp_inputs_of(sbp_arena *arena, const sbp_request *request, const sbp_batch *batch)
{
    const sbp_graph *graph = request->graph;
    sbp_inputs inputs = {0};
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++) {
        if (t->kind != SBP_TENSOR_INPUT)
            continue;
        sbp_input *input = SBP_PUSH(arena, inputs);
        for (int i = 0; i < SBP_BATCH_INPUTS && request->model->family; i++)
            if (strcmp(batch->input[i].name, t->name) == 0)
                *input = batch->input[i];
        if (input->name)
            continue;
        *input = (sbp_input){.name = t->name, .shape = sbp_step_shape(t, request->accumulation)};
        int64_t count = sbp_shape_elements(&input->shape);
        input->data = sbp_alloc(arena, (size_t)count, (size_t)sbp_dtype_bytes(t->dtype));
        for (int64_t i = 0; i < count && request->model->family && !t->is_constant;
             i++) /* they are the positions */
            input->values[i] = (int32_t)(i + request->model->facts.extra_positions);
    }
    return inputs;
}

static sbp_status find(int *out, const sbp_trainer *trainer, const char *name, sbp_error *err)
{
    const sbp_graph *graph = trainer->plan->request.graph;
    *out = sbp_graph_find(graph, name);
    if (*out < 0)
        return SBP_BAD_INPUT(err, "there is no tensor %s; did you mean %s?", name,
                             sbp_graph_nearest_name(graph, name));
    if (graph->tensors.at[*out].kind == SBP_TENSOR_ACTIVATION)
        return SBP_BAD_INPUT(err, "%s is an op's output; name an input or a parameter", name);
    return SBP_OK;
}

static sbp_status check_size(const char *name, const sbp_shape *shape, sbp_dtype dtype,
                             size_t size_bytes, sbp_error *err)
{
    size_t needed = (size_t)(sbp_shape_elements(shape) * sbp_dtype_bytes(dtype));
    return needed == size_bytes
               ? SBP_OK
               : SBP_BAD_INPUT(err, "%s is %s of %s, so it takes %zu bytes, and not %zu", name,
                               sbp_shape_text(shape).text, sbp_dtype_name(dtype), needed,
                               size_bytes);
}

/* An id past its table would read outside it. */
static sbp_status check_ids(const sbp_graph *graph, int t, const int32_t *ids, int64_t count,
                            sbp_error *err)
{
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++) {
        bool is_label = strcmp(op->def->name, "softmax_terms") == 0 && op->tensor[2] == t;
        if (!is_label && !(strcmp(op->def->name, "embedding") == 0 && op->tensor[0] == t))
            continue;
        const sbp_shape *table = &op->rule->shape[is_label ? 0 : 1];
        int64_t rows = table->extent[is_label ? table->dims - 1 : 0];
        for (int64_t i = 0; i < count; i++)
            if (ids[i] >= rows || (ids[i] < 0 && !is_label))
                return SBP_BAD_INPUT(err, "element %lld of %s is %d, and %s takes 0 to %lld",
                                     (long long)i, graph->tensors.at[t].name, (int)ids[i], op->name,
                                     (long long)rows - 1);
    }
    return SBP_OK;
}

static bool copy_in(void *whole, float *values, sbp_file_run run)
{
    memcpy(values, (const float *)whole + run.first, (size_t)run.count * sizeof *values);
    return true;
}

static bool copy_out(void *whole, float *values, sbp_file_run run)
{
    memcpy((float *)whole + run.first, values, (size_t)run.count * sizeof *values);
    return true;
}

static sbp_status set(sbp_trainer *trainer, sbp_arena *scratch, const char *name,
                      const void *values, size_t size_bytes, sbp_error *err)
{
    const sbp_executor *e = &trainer->executor;
    int t = 0;
    SBP_TRY(find(&t, trainer, name, err));
    const sbp_tensor *tensor = &e->graph->tensors.at[t];
    if (tensor->kind == SBP_TENSOR_INPUT) {
        const sbp_input *input = sbp_executor_input(e, name);
        if (trainer->feed.kind != SBP_DATA_GIVEN)
            return SBP_BAD_INPUT(
                err, "%s comes from the config's data; only a graph of your own takes your batches",
                name);
        SBP_TRY(check_size(name, &input->shape, tensor->dtype, size_bytes, err));
        SBP_TRY(check_ids(e->graph, t, values, sbp_shape_elements(&input->shape), err));
        memcpy(input->data, values, size_bytes);
        trainer->is_given[t] = true;
        return SBP_OK;
    }
    SBP_TRY(check_size(name, &tensor->shape, SBP_FP32, size_bytes, err));
    const sbp_file_form form = sbp_form_as_it_is(scratch, name, &tensor->shape);
    sbp_lasting copies[2];
    for (int c = 0, count = sbp_lasting_copies(copies, e, t); c < count; c++)
        sbp_shard_fill(e, &copies[c], &form, copy_in, (void *)values, scratch);
    return SBP_OK;
}

static sbp_status set_here(sbp_trainer *trainer, const char *name, const void *values,
                           size_t size_bytes, sbp_error *err)
{
    SBP_RETURN_WITH_SCRATCH(scratch, err, set(trainer, scratch, name, values, size_bytes, err));
}

sbp_status sbp_trainer_set(sbp_trainer *trainer, const char *name, const void *values,
                           size_t size_bytes, sbp_error *err)
{
    return sbp_comm_agree(trainer->executor.comm, set_here(trainer, name, values, size_bytes, err),
                          err);
}

/* One replica gives each element, and the other ranks zeros. */
static sbp_status get(float *out, size_t size_bytes, const sbp_trainer *trainer, sbp_arena *scratch,
                      const char *name, sbp_error *err)
{
    const sbp_executor *e = &trainer->executor;
    int t = 0;
    SBP_TRY(find(&t, trainer, name, err));
    if (e->graph->tensors.at[t].kind != SBP_TENSOR_PARAMETER)
        return SBP_BAD_INPUT(err, "%s is an input; name a parameter", name);
    const sbp_lasting weights = sbp_lasting_weights(e, t, true);
    const sbp_file_form form = sbp_form_as_it_is(scratch, name, &weights.shape);
    SBP_TRY(check_size(name, &weights.shape, SBP_FP32, size_bytes, err));
    memset(out, 0, size_bytes);
    if (weights.data && !weights.is_copy &&
        sbp_group_index(&e->plan->request.mesh, sbp_layout_axes(&weights.layout, SBP_BROADCAST),
                        e->index) == 0)
        sbp_shard_visit(e, &weights, &form, copy_out, out, scratch);
    return sbp_comm_wait(e->comm, err);
}

static sbp_status get_here(float *out, size_t size_bytes, const sbp_trainer *trainer,
                           const char *name, sbp_error *err)
{
    SBP_RETURN_WITH_SCRATCH(scratch, err, get(out, size_bytes, trainer, scratch, name, err));
}

sbp_status sbp_trainer_get(float *out, size_t size_bytes, sbp_trainer *trainer, const char *name,
                           sbp_error *err)
{
    enum { MOST_AT_ONCE = 1 << 24 };
    sbp_comm *comm = trainer->executor.comm;
    int64_t count = (int64_t)(size_bytes / sizeof *out);
    SBP_TRY(sbp_comm_agree(comm, get_here(out, size_bytes, trainer, name, err), err));
    for (int64_t first = 0; first < count; first += MOST_AT_ONCE)
        SBP_TRY(sbp_mpi_reduce(out + first, (int)sbp_min(MOST_AT_ONCE, count - first), MPI_FLOAT,
                               MPI_SUM, comm->world, "gathering a parameter", err));
    return SBP_OK;
}

sbp_status sbp_inputs_check_given(const sbp_trainer *trainer, sbp_error *err)
{
    const sbp_graph *graph = trainer->executor.graph;
    for (int t = 0; t < graph->tensors.count; t++)
        if (graph->tensors.at[t].kind == SBP_TENSOR_INPUT && !trainer->is_given[t])
            return SBP_BAD_INPUT(err,
                                 "the input %s has no values yet; give them with sbp_trainer_set()",
                                 graph->tensors.at[t].name);
    return SBP_OK;
}
