/* An op's call on this rank. */
#include "libsbp/base/random.h"
#include "runtime/executor/task.h"

static unsigned sparse_operands(const sbp_graph *graph, const sbp_op *op)
{
    unsigned sparse = 0;
    for (int o = 0; o < op->rule->operands; o++)
        sparse |= (unsigned)sbp_is_sparse(&graph->tensors.at[op->tensor[o]].sparsity) << o;
    return sparse;
}

static const sbp_kernel *kernel_of(const sbp_graph *graph, const sbp_op *op)
{
    return sbp_kernel_find(op->def, op->rule, op->attr,
                           sparse_operands(graph, op) & ((1U << op->rule->inputs) - 1));
}

/* The table of an op's type; NULL if the device lacks it, or its operands are of other types than
 * its kernel reads. A mask of a router's is never read. */
static const sbp_device *table_of(const sbp_graph *graph, const sbp_op *op,
                                  const sbp_device *device)
{
    const sbp_op_def *def = op->def;
    sbp_dtype types[SBP_MAX_OPERANDS] = {0};
    for (int o = 0; o < op->rule->operands; o++)
        types[o] = graph->tensors.at[op->tensor[o]].dtype;
    sbp_dtype dtype = sbp_kernel_type(def, types);
    for (int i = 0; i < op->rule->inputs && !def->given; i++) {
        sbp_dtype wanted = sbp_has(def->index_inputs, i)      ? SBP_INT32
                           : sbp_has(def->constant_inputs, i) ? SBP_FP32
                                                              : dtype;
        if (types[i] != wanted &&
            !(types[i] == SBP_BYTES && sbp_has(sparse_operands(graph, op), i)))
            return NULL;
    }
    if (sbp_dtype_is_integer(dtype))
        return def->given ? device : NULL;
    return device->of_type[dtype];
}

static sbp_status check_op(const sbp_graph *graph, const sbp_op *op, const sbp_device *device,
                           sbp_error *err)
{
    const sbp_kernel *kernel = kernel_of(graph, op);
    if (op->def->given && (!kernel || (device->gpu ? kernel->needs_cpu : kernel->needs_gpu)))
        return SBP_BAD_INPUT(err, "the definition of %s has no forward kernel for a %s",
                             op->def->name, device->gpu ? "GPU" : "CPU");
    if (!kernel || (kernel->needs_cpu && device->gpu))
        return SBP_BAD_INPUT(err,
                             "this %s can be planned, and there is no kernel to run it%s; "
                             "docs/ops.md lists those that have one",
                             op->def->name, kernel ? " on a GPU" : "");
    if (!table_of(graph, op, device))
        return SBP_BAD_INPUT(err,
                             "this device does not compute a %s of these types; give its floats "
                             "one type, %s, and its ids int32",
                             op->def->name, device->gpu ? "which may be half" : "fp32");
    if (op->def->unit == SBP_UNIT_ATTENTION &&
        sbp_max(op->rule->shape[0].extent[3], op->rule->shape[2].extent[3]) > device->deepest_head)
        return SBP_BAD_INPUT(err,
                             "on a GPU a head has a depth of at most %d; lower model.d_kv or "
                             "model.head_dim, or use --set device=cpu",
                             (int)device->deepest_head);
    return SBP_OK;
}

sbp_status sbp_executor_check(const sbp_graph *graph, const sbp_device *device, sbp_error *err)
{
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        if (!op->def->is_view)
            SBP_TRY_AT(op->name, check_op(graph, op, device, err), err);
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++) {
        const sbp_op *maker = sbp_is_sparse(&t->sparsity) ? &graph->ops.at[t->op] : NULL;
        if (maker && (maker->def->is_view || t->shape.dims > t->sparsity.dim + 2))
            return SBP_BAD_INPUT(err, "%s: the experts' rows cannot be reshaped in a run", t->name);
    }
    return SBP_OK;
}

sbp_status sbp_calls_prepare(sbp_task *out, const sbp_executor *e, int index, sbp_error *err)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_op *op = &e->graph->ops.at[instruction->op];
    const sbp_layout *layout = e->plan->found.layouts.op[instruction->op].layout;
    const int *start =
        e->plan->schedule.chunk[e->plan->found.layouts.flow.op[instruction->op].chunk].phase_start;
    out->kernel = kernel_of(e->graph, op);
    out->device = table_of(e->graph, op, e->comm->device);
    out->chooses = op->def->sparsity && index < start[SBP_PHASE_SEND];
    if (instruction->action == SBP_DO_BACKWARD && !sbp_kernel_has_backward(out->kernel, op->def))
        return SBP_BAD_INPUT(err, "%s: this %s needs a gradient, and has no kernel for backward",
                             op->name, op->def->name);
    sbp_call *call = out->call = SBP_NEW(e->arena, sbp_call, 1);
    *call = (sbp_call){.inputs = op->rule->inputs,
                       .attr = op->attr,
                       .table = op->table,
                       .rule = op->rule,
                       .def = op->def,
                       .sparse = sparse_operands(e->graph, op),
                       .order = e->order};
    for (int o = 0; o < op->rule->operands; o++) {
        call->operand[o] = sbp_executor_view(e, op->tensor[o], &layout[o]);
        if (sbp_has(call->sparse, o) && e->graph->tensors.at[op->tensor[o]].dtype != SBP_BYTES)
            out->site = sbp_routing_site(e, e->arena, op->tensor[o], &layout[o]);
    }
    return SBP_OK;
}

void sbp_calls_aim(const sbp_executor *e, int index)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_op *op = &e->graph->ops.at[instruction->op];
    sbp_task *t = &e->tasks[index];
    sbp_call *call = t->call;
    call->is_evaluating = e->is_evaluating;
    call->random_key = sbp_random_key(e->seed, (uint64_t)e->optimizer.step, op->name);
    call->scratch = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_SCRATCH]);
    call->added_gradients =
        instruction->added | (e->micro_batch > 0 ? instruction->accumulated : 0);
    call->fp32_gradients = instruction->accumulated;
    call->packing = t->site ? sbp_site_packing(t->site, e->micro_batch) : NULL;
    for (int o = 0; o < op->rule->operands; o++) {
        const sbp_tensor *tensor = &e->graph->tensors.at[op->tensor[o]];
        sbp_view *view = &call->operand[o];
        bool is_mask = sbp_has(call->sparse, o) && tensor->dtype == SBP_BYTES;
        sbp_view_advance(view, tensor, e->micro_batch - t->micro_batch);
        view->data = is_mask ? NULL : sbp_executor_buffer(e, instruction->buffer[o]);
        view->gradient = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_GRADIENTS + o]);
    }
    t->micro_batch = e->micro_batch;
}

static void *tile_of(const sbp_executor *e, int buffer, void *data, int64_t first)
{
    return buffer < 0 || e->plan->schedule.buffers.at[buffer].is_tile
               ? data
               : sbp_elements_after(data, SBP_FP32, first);
}

/* All operands but the head's weights have a row of 4-byte elements for each of `all` tokens. */
static void run_tile(const sbp_executor *e, int index, int64_t first, int64_t all)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_op *op = &e->graph->ops.at[instruction->op];
    const sbp_task *t = &e->tasks[index];
    sbp_call call = *t->call;
    for (int o = 0; o < op->rule->operands; o++) {
        sbp_view *view = &call.operand[o];
        if (e->graph->tensors.at[op->tensor[o]].kind == SBP_TENSOR_PARAMETER) {
            call.added_gradients |= (unsigned)(first > 0) << o;
            continue;
        }
        int64_t width = sbp_view_elements(view) / all;
        view->shard = (sbp_shard){.shape = {2, {sbp_min(SBP_TILE_ROWS, all - first), width}}};
        view->data = tile_of(e, instruction->buffer[o], view->data, first * width);
        view->gradient =
            tile_of(e, instruction->buffer[SBP_SLOT_GRADIENTS + o], view->gradient, first * width);
    }
    sbp_kernel_run(t->kernel, instruction->action == SBP_DO_BACKWARD, t->device, &call);
}

void sbp_calls_run_tiles(const sbp_executor *e, int index)
{
    int stop = index + e->list[index].chain;
    int64_t all = sbp_call_rows(e->tasks[index].call, 0).rows;
    for (int i = index; i < stop; i++)
        sbp_calls_aim(e, i);
    for (int i = index; i < stop && !all; i++) /* the weights' gradient is a sum of nothing */
        sbp_kernel_run(e->tasks[i].kernel, e->list[i].action == SBP_DO_BACKWARD, e->tasks[i].device,
                       e->tasks[i].call);
    for (int64_t first = 0; first < all; first += SBP_TILE_ROWS)
        for (int i = index; i < stop; i++)
            run_tile(e, i, first, all);
}
