#include "runtime/executor/executor.h"

#include <string.h>

#include "libsbp/base/random.h"
#include "libsbp/ops/attention.h"
#include "runtime/executor/task.h"

static const sbp_stage *stage_of(const sbp_executor *e)
{
    return &e->plan->schedule.stage[e->stage];
}

static int batch_dim(const sbp_tensor *tensor)
{
    for (int d = 0; d < tensor->shape.dims; d++)
        if (tensor->role[d] == SBP_ROLE_BATCH)
            return d;
    return -1;
}

/* A view's coordinates are those of the whole step's batch, in which micro-batches follow each
 * other. */
static sbp_view view_of(const sbp_executor *e, int t, const sbp_layout *layout)
{
    const sbp_tensor *tensor = &e->graph->tensors.at[t];
    sbp_view view = {.shard =
                         sbp_shard_of(&tensor->shape, &e->plan->request.mesh, layout, e->index),
                     .whole.shape = tensor->shape};
    if (batch_dim(tensor) >= 0)
        view.whole.shape.extent[batch_dim(tensor)] *= e->plan->request.accumulation;
    return view;
}

static void move_to(sbp_view *view, const sbp_executor *e, int t, int64_t micro_batch)
{
    const sbp_tensor *tensor = &e->graph->tensors.at[t];
    int d = batch_dim(tensor);
    if (d >= 0)
        view->shard.start[d] += micro_batch * tensor->shape.extent[d];
}

static sbp_status find_table(sbp_task *out, const sbp_executor *e, sbp_dtype dtype, sbp_error *err)
{
    out->device = e->comm->device->of_type[sbp_dtype_is_integer(dtype) ? SBP_FP32 : dtype];
    return out->device
               ? SBP_OK
               : SBP_BAD_INPUT(err, "this device does not compute in %s", sbp_dtype_name(dtype));
}

static sbp_status prepare_kernel(sbp_task *out, const sbp_executor *e, sbp_arena *arena,
                                 const sbp_instruction *instruction, sbp_error *err)
{
    const sbp_op *op = &e->graph->ops.at[instruction->op];
    out->kernel = sbp_kernel_find(op->def, op->rule, op->attr, 0);
    if (!out->kernel ||
        (instruction->action == SBP_DO_BACKWARD && !sbp_kernel_has_backward(out->kernel)))
        return SBP_BAD_INPUT(err, "%s: this %s can be planned, and there is no kernel to run it",
                             op->name, op->def->name);
    sbp_dtype types[SBP_MAX_OPERANDS] = {0};
    for (int o = 0; o < op->rule->operands; o++)
        types[o] = e->graph->tensors.at[op->tensor[o]].dtype;
    SBP_TRY(find_table(out, e, sbp_kernel_type(op->def, types), err));
    if (op->def->unit == SBP_UNIT_ATTENTION &&
        op->rule->shape[0].extent[3] > out->device->deepest_head)
        return SBP_BAD_INPUT(err,
                             "%s: on a GPU a head has a depth of at most %d; lower model.d_kv, or "
                             "use --set device=cpu",
                             op->name, (int)out->device->deepest_head);
    sbp_call *call = out->call = SBP_NEW(arena, sbp_call, 1);
    call->inputs = op->rule->inputs;
    call->attr = op->attr;
    for (int o = 0; o < op->rule->operands; o++)
        call->operand[o] =
            view_of(e, op->tensor[o], &e->plan->found.layouts.op[instruction->op].layout[o]);
    return SBP_OK;
}

static sbp_status prepare_pass(sbp_task *out, const sbp_executor *e,
                               const sbp_instruction *instruction, const sbp_batch *batch,
                               sbp_error *err)
{
    const sbp_mesh *mesh = &e->plan->request.mesh;
    const sbp_layout *layout = &instruction->layout;
    const sbp_tensor *tensor = &e->graph->tensors.at[instruction->tensor];
    SBP_TRY(find_table(out, e, tensor->dtype, err));
    out->view = view_of(e, instruction->tensor, layout);
    out->first_replica =
        sbp_group_index(mesh, sbp_layout_axes(layout, SBP_BROADCAST), e->index) == 0;
    out->first_term = sbp_group_index(mesh, sbp_layout_axes(layout, SBP_PARTIAL), e->index) == 0;
    if (instruction->action != SBP_DO_LOAD)
        return SBP_OK;
    for (int i = 0; i < SBP_BATCH_INPUTS && batch; i++)
        if (strcmp(batch->input[i].name, tensor->name) == 0 &&
            sbp_shape_equal(&batch->input[i].shape, &out->view.whole.shape))
            out->input = &batch->input[i];
    return out->input ? SBP_OK
                      : SBP_BAD_INPUT(err, "the batch has no %s of shape %s", tensor->name,
                                      sbp_shape_text(&out->view.whole.shape).text);
}

/* All ranks connect the same groups, so each prepares the transfers of every stage. */
static sbp_status prepare_transfers(const sbp_executor *e, sbp_arena *arena, sbp_error *err)
{
    const sbp_schedule *schedule = &e->plan->schedule;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_transfer **begun = SBP_NEW(scratch, sbp_transfer *, schedule->transfers);
    int *ranks = SBP_NEW(scratch, int, e->comm->ranks);
    for (int r = 0; r < e->comm->ranks; r++)
        ranks[r] = r;
    for (int i = 0, s = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *instruction = &e->list[i];
        s += i == schedule->stage[s].first_instruction + schedule->stage[s].instructions;
        if (instruction->action == SBP_DO_RESHARD_BEGIN) {
            sbp_route route = *instruction->route;
            if (!route.placement[0].ranks) /* it is inside the stage */
                route.placement[0].ranks = route.placement[1].ranks =
                    ranks + (ptrdiff_t)s * sbp_mesh_devices(&route.placement[0].mesh);
            SBP_TRY(sbp_transfer_prepare(&begun[instruction->transfer], arena, e->comm, &route,
                                         instruction->step,
                                         instruction->stream != SBP_STREAM_COMPUTE, err));
        }
        e->tasks[i].transfer = instruction->route ? begun[instruction->transfer] : NULL;
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}

sbp_status sbp_executor_prepare(sbp_executor *out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_plan *plan, const sbp_batch *batch,
                                const bool *is_undecayed, sbp_error *err)
{
    const sbp_schedule *schedule = &plan->schedule;
    int each = sbp_mesh_devices(&plan->request.mesh);
    *out = (sbp_executor){.comm = comm,
                          .plan = plan,
                          .graph = plan->request.graph,
                          .list = schedule->instructions.at,
                          .stage = comm->rank / each,
                          .index = comm->rank % each,
                          .parameter = SBP_NEW(arena, const sbp_parameter_buffers *,
                                               plan->request.graph->tensors.count),
                          .tasks = SBP_NEW(arena, sbp_task, schedule->instructions.count),
                          .is_undecayed = is_undecayed,
                          .loss_scale = 1};
    const sbp_stage *stage = stage_of(out);
    SBP_TRY(sbp_comm_alloc((void **)&out->memory, comm, arena, stage->peak_bytes, err));
    comm->device->zero(comm->device, out->memory, (size_t)stage->peak_bytes);
    for (int p = 0; p < stage->parameters.count; p++)
        out->parameter[stage->parameters.at[p].tensor] = &stage->parameters.at[p];
    SBP_TRY(prepare_transfers(out, arena, err));
    int64_t staged = 2; /* the totals */
    for (int i = stage->first_instruction; i < stage->first_instruction + stage->instructions;
         i++) {
        const sbp_instruction *instruction = &out->list[i];
        sbp_task *t = &out->tasks[i];
        if (!instruction->route)
            SBP_TRY(instruction->op >= 0 ? prepare_kernel(t, out, arena, instruction, err)
                                         : prepare_pass(t, out, instruction, batch, err));
        t->staged_at = staged;
        staged += t->input ? sbp_view_elements(&t->view) * plan->request.accumulation : 0;
    }
    sbp_chains_prepare(out, arena);
    SBP_TRY(sbp_updates_prepare(out, arena, err));
    const sbp_device *dev = comm->device;
    SBP_TRY(dev->alloc_staging((void **)&out->totals, dev, (size_t)staged * sizeof(int32_t), err));
    sbp_arena_defer(arena, dev->release_staging, out->totals);
    return SBP_OK;
}

sbp_status sbp_executor_connect(sbp_executor *executor, sbp_error *err)
{
    for (int i = 0; i < executor->plan->schedule.instructions.count; i++)
        if (executor->tasks[i].transfer)
            SBP_TRY(sbp_transfer_connect(executor->tasks[i].transfer, err));
    return SBP_OK;
}

/* Points an op's call at its buffers for a micro-batch. */
static void aim(const sbp_executor *e, int index, int64_t micro_batch)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_op *op = &e->graph->ops.at[instruction->op];
    sbp_task *t = &e->tasks[index];
    t->call->is_evaluating = e->is_evaluating;
    t->call->random_key = sbp_random_key(e->seed, (uint64_t)e->optimizer.step, op->name);
    t->call->scratch = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_SCRATCH]);
    t->call->added_gradients =
        instruction->added | (micro_batch > 0 ? instruction->accumulated : 0);
    t->call->fp32_gradients = instruction->accumulated;
    for (int o = 0; o < op->rule->operands; o++) {
        sbp_view *view = &t->call->operand[o];
        move_to(view, e, op->tensor[o], micro_batch - t->micro_batch);
        view->data = sbp_executor_buffer(e, instruction->buffer[o]);
        view->gradient = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_GRADIENTS + o]);
    }
    t->micro_batch = micro_batch;
}

/* Adds an instruction's links, of which those in the slots `unstored` stay out of memory. */
static void add_links(sbp_chain *chain, const sbp_executor *e, int index, unsigned unstored,
                      int64_t micro_batch)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_task *task = &e->tasks[index];
    const int *buffer = instruction->buffer;
    int first = chain->links;
    if (task->kernel) {
        aim(e, index, micro_batch);
        sbp_kernel_add_links(chain, task->kernel, instruction->action != SBP_DO_FORWARD,
                             task->call);
    } else {
        sbp_chain_add(chain, (sbp_link){.kind = SBP_LINK_ADD},
                      sbp_executor_buffer(e, buffer[SBP_SLOT_OUT]),
                      sbp_executor_buffer(e, buffer[SBP_SLOT_IN]),
                      sbp_executor_buffer(e, buffer[SBP_SLOT_OTHER]));
    }
    for (int slot = 0; slot < SBP_SLOTS; slot++)
        for (int l = first; sbp_has(unstored, slot) && l < chain->links; l++)
            if (chain->link[l].out == sbp_executor_buffer(e, buffer[slot]))
                chain->link[l].is_stored = false;
}

static void run_chain(const sbp_executor *e, int first, int64_t micro_batch)
{
    const sbp_task *head = &e->tasks[first];
    sbp_chain chain = {.elements =
                           sbp_view_elements(head->kernel ? &head->call->operand[0] : &head->view)};
    for (int i = first; i < first + e->list[first].chain; i++) {
        const sbp_task *task = &e->tasks[i];
        if (task->replayed)
            add_links(&chain, e, task->replayed, ~0U, micro_batch);
        add_links(&chain, e, i, task->unstored, micro_batch);
    }
    head->device->chain(head->device, &chain);
}
static void load(const sbp_executor *e, const sbp_task *t, int tensor, void *out,
                 int64_t micro_batch)
{
    const sbp_device *dev = e->comm->device;
    sbp_view view = t->view;
    move_to(&view, e, tensor, micro_batch);
    int64_t count = sbp_view_elements(&view);
    int32_t *staged = (int32_t *)e->totals + t->staged_at + micro_batch * count;
    sbp_cpu.copy(&sbp_cpu, staged, t->input->values,
                 &(sbp_region_copy){.region = &view.shard,
                                    .to = &view.shard,
                                    .from = &view.whole,
                                    .element_bytes = sizeof *staged});
    dev->stage(dev, out, staged, (size_t)count * sizeof *staged, false);
}

/* The totals are summed over all ranks, so only the first of a value's replicas adds it. */
static void run_pass(const sbp_executor *e, const sbp_task *t, const sbp_instruction *instruction,
                     int64_t micro_batch)
{
    const sbp_device *dev = t->device;
    const float *in = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_IN]);
    float *out = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_OUT]);
    switch (instruction->action) {
    case SBP_DO_LOAD:
        load(e, t, instruction->tensor, out, micro_batch);
        break;
    case SBP_DO_SEED:
        dev->set(dev, out, t->first_term ? e->loss_scale : 0);
        break;
    case SBP_DO_ADD_LOSS:
        if (t->first_replica)
            dev->accumulate(dev, out, in, true, 1);
        break;
    case SBP_DO_ACCUMULATE:
        dev->accumulate(dev, out, in, micro_batch > 0, sbp_view_elements(&t->view));
        break;
    default:
        sbp_updates_run(e, (int)(t - e->tasks));
    }
}

/* A GPU only queues its work. A download waits for the kernels, and leaves transfers under way. */
static void record(const sbp_executor *e, int instruction, int64_t micro_batch, double start_s)
{
    const sbp_device *dev = e->comm->device;
    char byte = 0;
    if (dev->gpu)
        dev->download(dev, &byte, e->memory, 1);
    sbp_trace_add(e->trace, instruction, micro_batch, start_s);
}

/* With the rest of its chain. */
static sbp_status run_instruction(const sbp_executor *e, int index, int64_t micro_batch,
                                  sbp_error *err)
{
    const sbp_instruction *instruction = &e->list[index];
    const int *buffer = instruction->buffer;
    const sbp_task *t = &e->tasks[index];
    if (instruction->action == SBP_DO_RESHARD_BEGIN)
        return sbp_transfer_begin(t->transfer, sbp_executor_buffer(e, buffer[SBP_SLOT_OUT]),
                                  sbp_executor_buffer(e, buffer[SBP_SLOT_IN]),
                                  sbp_executor_buffer(e, buffer[SBP_SLOT_SCRATCH]), err);
    if (instruction->action == SBP_DO_RESHARD_END)
        return sbp_transfer_end(t->transfer, err);
    if (sbp_starts_elementwise_chain(instruction)) {
        run_chain(e, index, micro_batch);
    } else if (t->kernel) {
        aim(e, index, micro_batch);
        sbp_kernel_run(t->kernel, instruction->action == SBP_DO_BACKWARD, t->device, t->call);
    } else if (!instruction->is_absorbed) {
        run_pass(e, t, instruction, micro_batch);
    }
    return SBP_OK;
}

static void mark(const sbp_executor *e, const char *name)
{
    const sbp_device *dev = e->comm->device;
    if (dev->mark)
        dev->mark(dev, name);
}

static const char *name_of(const sbp_executor *e, int index)
{
    const sbp_instruction *instruction = &e->list[index];
    if (instruction->op >= 0)
        return e->graph->ops.at[instruction->op].name;
    return instruction->route && instruction->tensor >= 0
               ? e->graph->tensors.at[instruction->tensor].name
               : sbp_schedule_work(&e->plan->schedule, e->stage, index);
}

/* The phases from `first` to `last`. */
static sbp_status run(sbp_executor *e, sbp_phase first, sbp_phase last, int64_t micro_batch,
                      sbp_error *err)
{
    static const char *const names[SBP_PHASES] = {
        [SBP_PHASE_RECEIVE] = "receive",   [SBP_PHASE_FORWARD] = "forward",
        [SBP_PHASE_BACKWARD] = "backward", [SBP_PHASE_DRAIN] = "send gradients",
        [SBP_PHASE_TOTAL] = "reduce",      [SBP_PHASE_UPDATE] = "update"};
    const int *start = e->plan->schedule.chunk[e->stage].phase_start;
    sbp_status status = SBP_OK;
    e->slot = micro_batch % stage_of(e)->slots;
    mark(e, names[last]);
    for (int i = start[first]; i < start[last + 1] && status == SBP_OK;
         i += (int)sbp_max(1, e->list[i].chain)) {
        if (e->list[i].once && micro_batch + 1 < e->plan->request.accumulation)
            continue;
        double start_s = e->trace ? MPI_Wtime() : 0;
        if (e->comm->device->mark)
            mark(e, name_of(e, i));
        status = run_instruction(e, i, micro_batch, err);
        mark(e, NULL);
        sbp_comm_beat(e->comm);
        if (e->trace)
            record(e, i, micro_batch, start_s);
    }
    mark(e, NULL);
    return status;
}

static void clear_totals(const sbp_executor *e)
{
    e->comm->device->zero(e->comm->device, sbp_executor_buffer(e, stage_of(e)->totals),
                          2 * sizeof(float));
}

sbp_status sbp_executor_evaluate(sbp_executor *e, sbp_error *err)
{
    sbp_status status = SBP_OK;
    clear_totals(e);
    e->is_evaluating = true;
    for (int64_t m = 0; m < e->plan->request.accumulation && status == SBP_OK; m++)
        status = run(e, SBP_PHASE_RECEIVE, SBP_PHASE_FORWARD, m, err);
    e->is_evaluating = false;
    return status;
}

/* A send may wait for its receiver. While a stage works backward, the one before it comes to send
 * it the next micro-batch, and only then listens. So a stage takes that before it hands gradients
 * back. */
sbp_status sbp_executor_differentiate(sbp_executor *e, sbp_error *err)
{
    const sbp_pipeline *pipeline = &e->plan->schedule.pipeline;
    int64_t count = e->plan->request.accumulation;
    clear_totals(e);
    SBP_TRY(run(e, SBP_PHASE_RECEIVE, SBP_PHASE_RECEIVE, 0, err));
    for (int64_t i = 0; i < 2 * count; i++) {
        sbp_turn turn = sbp_pipeline_turn(pipeline, count, e->stage, i);
        sbp_turn next =
            i + 1 < 2 * count ? sbp_pipeline_turn(pipeline, count, e->stage, i + 1) : turn;
        sbp_phase pass = turn.is_backward ? SBP_PHASE_BACKWARD : SBP_PHASE_FORWARD;
        SBP_TRY(run(e, pass, pass, turn.micro_batch, err));
        if (!next.is_backward)
            SBP_TRY(run(e, SBP_PHASE_RECEIVE, SBP_PHASE_RECEIVE, next.micro_batch, err));
        if (turn.is_backward)
            SBP_TRY(run(e, SBP_PHASE_RETURN, SBP_PHASE_DRAIN, turn.micro_batch, err));
    }
    return run(e, SBP_PHASE_REDUCE, SBP_PHASE_TOTAL, count - 1, err);
}

sbp_status sbp_executor_update(sbp_executor *e, sbp_error *err)
{
    return run(e, SBP_PHASE_UPDATE, SBP_PHASE_UPDATE, e->plan->request.accumulation - 1, err);
}

sbp_status sbp_executor_read_totals(sbp_executor *e, sbp_error *err)
{
    const sbp_device *dev = e->comm->device;
    dev->stage(dev, e->totals, sbp_executor_buffer(e, stage_of(e)->totals), 2 * sizeof(float),
               true);
    return sbp_comm_wait(e->comm, err);
}
