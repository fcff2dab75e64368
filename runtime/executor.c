#include "runtime/executor.h"

#include <string.h>

#include "comm/transfer.h"
#include "libsbp/random.h"
#include "runtime/kernels.h"

/* An instruction, worked out for this rank. */
typedef struct sbp_task {
    const sbp_device *device; /* the table of its type */
    sbp_kernel_function *kernel;
    sbp_call *call;
    int64_t micro_batch; /* that the call was last aimed at */
    sbp_transfer *transfer;
    const sbp_input *input;
    int64_t staged_at; /* where its micro-batches start in the staging memory, in elements */
    sbp_view view;     /* of an instruction about a tensor */
    bool first_replica, first_term; /* along the layout's B axes, and along its P axes */
} task;

void *sbp_executor_buffer(const sbp_executor *executor, int buffer)
{
    return buffer < 0 ? NULL
                      : executor->memory + executor->plan->schedule.buffers.at[buffer].offset_bytes;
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
    const sbp_request *request = &e->plan->request;
    const sbp_tensor *tensor = &request->graph->tensors.at[t];
    sbp_view view = {.shard = sbp_shard_of(&tensor->shape, &request->mesh, layout, e->comm->rank),
                     .whole.shape = tensor->shape};
    if (batch_dim(tensor) >= 0)
        view.whole.shape.extent[batch_dim(tensor)] *= request->accumulation;
    return view;
}

static void move_to(sbp_view *view, const sbp_executor *e, int t, int64_t micro_batch)
{
    const sbp_tensor *tensor = &e->plan->request.graph->tensors.at[t];
    int d = batch_dim(tensor);
    if (d >= 0)
        view->shard.start[d] += micro_batch * tensor->shape.extent[d];
}

static sbp_status find_table(task *out, const sbp_executor *e, sbp_dtype dtype, sbp_error *err)
{
    out->device = e->comm->device->of_type[sbp_dtype_is_integer(dtype) ? SBP_FP32 : dtype];
    return out->device
               ? SBP_OK
               : SBP_BAD_INPUT(err, "this device does not compute in %s", sbp_dtype_name(dtype));
}

static sbp_status prepare_kernel(task *out, const sbp_executor *e, sbp_arena *arena,
                                 const sbp_instruction *instruction, sbp_error *err)
{
    const sbp_op *op = &e->plan->request.graph->ops.at[instruction->op];
    const sbp_kernel *kernel = sbp_kernel_find(op->def, op->rule);
    out->kernel = !kernel                                 ? NULL
                  : instruction->action == SBP_DO_FORWARD ? kernel->forward
                                                          : kernel->backward;
    if (!out->kernel)
        return SBP_BAD_INPUT(err, "%s: this %s can be planned, and there is no kernel to run it",
                             op->name, op->def->name);
    sbp_dtype types[SBP_MAX_OPERANDS] = {0};
    for (int o = 0; o < op->rule->operands; o++)
        types[o] = e->plan->request.graph->tensors.at[op->tensor[o]].dtype;
    SBP_TRY(find_table(out, e, sbp_kernel_type(op->def, types), err));
    if (out->kernel == sbp_attention_forward && out->device->attention &&
        op->rule->shape[0].extent[3] > out->device->deepest_head)
        return SBP_BAD_INPUT(err,
                             "%s: on a GPU a head has a depth of at most %d; lower model.d_kv, or "
                             "use --set device=cpu",
                             op->name, (int)out->device->deepest_head);
    sbp_call *call = out->call = SBP_NEW(arena, sbp_call, 1);
    call->inputs = op->rule->inputs;
    call->attr = op->attr;
    call->scratch = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_SCRATCH]);
    for (int o = 0; o < op->rule->operands; o++) {
        call->operand[o] =
            view_of(e, op->tensor[o], &e->plan->found.layouts.op[instruction->op].layout[o]);
        call->operand[o].data = sbp_executor_buffer(e, instruction->buffer[o]);
        call->operand[o].gradient =
            sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_GRADIENTS + o]);
    }
    return SBP_OK;
}

static sbp_status prepare_pass(task *out, const sbp_executor *e, const sbp_instruction *instruction,
                               const sbp_batch *batch, sbp_error *err)
{
    const sbp_mesh *mesh = &e->plan->request.mesh;
    const sbp_layout *layout = &instruction->layout;
    const char *name = e->plan->request.graph->tensors.at[instruction->tensor].name;
    SBP_TRY(find_table(out, e, e->plan->request.graph->tensors.at[instruction->tensor].dtype, err));
    out->view = view_of(e, instruction->tensor, layout);
    out->first_replica =
        sbp_group_index(mesh, sbp_layout_axes(layout, SBP_BROADCAST), e->comm->rank) == 0;
    out->first_term =
        sbp_group_index(mesh, sbp_layout_axes(layout, SBP_PARTIAL), e->comm->rank) == 0;
    if (instruction->action != SBP_DO_LOAD)
        return SBP_OK;
    for (int i = 0; i < SBP_BATCH_INPUTS && batch; i++)
        if (strcmp(batch->input[i].name, name) == 0 &&
            sbp_shape_equal(&batch->input[i].shape, &out->view.whole.shape))
            out->input = &batch->input[i];
    return out->input ? SBP_OK
                      : SBP_BAD_INPUT(err, "the batch has no %s of shape %s", name,
                                      sbp_shape_text(&out->view.whole.shape).text);
}

/* The END of a reshard is prepared by the BEGIN before it. */
static sbp_status prepare_transfer(task *out, const sbp_executor *e, sbp_arena *arena,
                                   sbp_map *begun, const sbp_instruction *instruction,
                                   sbp_error *err)
{
    void **slot = sbp_map_slot(begun, instruction->buffer, sizeof instruction->buffer);
    if (instruction->action == SBP_DO_RESHARD_BEGIN) {
        SBP_TRY(sbp_transfer_prepare(&out->transfer, arena, e->comm, instruction->route,
                                     instruction->step, err));
        *slot = out->transfer;
    }
    out->transfer = *slot;
    return SBP_OK;
}

sbp_status sbp_executor_prepare(sbp_executor *out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_plan *plan, const sbp_batch *batch, sbp_error *err)
{
    const sbp_schedule *schedule = &plan->schedule;
    void *memory = NULL;
    SBP_TRY(sbp_comm_alloc(&memory, comm, arena, schedule->peak_bytes, err));
    comm->device->zero(comm->device, memory, (size_t)schedule->peak_bytes);
    *out = (sbp_executor){comm, plan, memory,
                          .tasks = SBP_NEW(arena, task, schedule->instructions.count),
                          .loss_scale = 1};
    sbp_map begun = {.arena = sbp_arena_child(arena)};
    int64_t staged = 2; /* the totals */
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *instruction = &schedule->instructions.at[i];
        task *t = &out->tasks[i];
        SBP_TRY(instruction->route     ? prepare_transfer(t, out, arena, &begun, instruction, err)
                : instruction->op >= 0 ? prepare_kernel(t, out, arena, instruction, err)
                                       : prepare_pass(t, out, instruction, batch, err));
        t->staged_at = staged;
        staged += t->input ? sbp_view_elements(&t->view) * plan->request.accumulation : 0;
    }
    sbp_arena_free(begun.arena);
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

static void aim(const sbp_executor *e, task *t, const sbp_instruction *instruction,
                int64_t micro_batch)
{
    const sbp_op *op = &e->plan->request.graph->ops.at[instruction->op];
    t->call->is_evaluating = e->is_evaluating;
    t->call->random_key = sbp_random_key(e->seed, (uint64_t)e->optimizer.step, op->name);
    for (int o = 0; o < op->rule->operands; o++)
        move_to(&t->call->operand[o], e, op->tensor[o], micro_batch - t->micro_batch);
    t->micro_batch = micro_batch;
}

typedef struct {
    const sbp_executor *executor;
    int first; /* instruction */
    int64_t elements, block, micro_batch;
} chain;

static void run_block(const void *context, int64_t block)
{
    const chain *c = context;
    const sbp_executor *e = c->executor;
    const sbp_instruction *links = &e->plan->schedule.instructions.at[c->first];
    int64_t first = block * c->block;
    int64_t count = sbp_min(c->block, c->elements - first);
    for (int i = 0; i < links->chain; i++) {
        const task *t = &e->tasks[c->first + i];
        const sbp_device *dev = t->device;
        if (t->kernel) {
            sbp_call call = *t->call;
            call.first = first;
            call.count = count;
            t->kernel(dev, &call);
            continue;
        }
        const int *buffer = links[i].buffer;
        int64_t skipped = first * sbp_dtype_bytes(dev->dtype);
        const char *in = (char *)sbp_executor_buffer(e, buffer[SBP_SLOT_IN]) + skipped;
        void *out = sbp_executor_buffer(e, buffer[SBP_SLOT_OUT]);
        if (links[i].action == SBP_DO_SUM)
            dev->add(dev, (char *)out + skipped, in,
                     (char *)sbp_executor_buffer(e, buffer[SBP_SLOT_OTHER]) + skipped, count);
        else
            dev->accumulate(dev, (float *)out + first, in, c->micro_batch > 0, count);
    }
}

static void run_chain(const sbp_executor *e, int first, int64_t micro_batch)
{
    enum { BLOCK = 1 << 12 }; /* floats; a chain's operands then fit the first two caches */
    const sbp_device *dev = e->comm->device;
    const sbp_instruction *links = &e->plan->schedule.instructions.at[first];
    const task *head = &e->tasks[first];
    int64_t elements = sbp_view_elements(head->kernel ? &head->call->operand[0] : &head->view);
    const chain c = {e, first, elements, dev->spread ? BLOCK : elements, micro_batch};
    for (int i = 0; i < links->chain; i++)
        if (e->tasks[first + i].kernel)
            aim(e, &e->tasks[first + i], &links[i], micro_batch);
    if (dev->spread)
        dev->spread(dev, (elements + BLOCK - 1) / BLOCK, elements * links->chain, run_block, &c);
    else if (elements)
        run_block(&c, 0);
}

static void load(const sbp_executor *e, const task *t, int tensor, void *out, int64_t micro_batch)
{
    const sbp_device *dev = e->comm->device;
    sbp_view view = t->view;
    move_to(&view, e, tensor, micro_batch);
    int64_t count = sbp_view_elements(&view);
    int32_t *staged = (int32_t *)e->totals + t->staged_at + micro_batch * count;
    sbp_cpu.copy(&sbp_cpu, staged, t->input->values,
                 &(sbp_region_copy){&view.shard, &view.shard, &view.whole, sizeof *staged});
    dev->stage(dev, out, staged, (size_t)count * sizeof *staged, false);
}

/* The totals are summed over all ranks, so only the first of a value's replicas adds it. */
static void run_pass(const sbp_executor *e, const task *t, const sbp_instruction *instruction,
                     int64_t micro_batch)
{
    const sbp_device *dev = t->device;
    const float *in = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_IN]);
    float *other = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_OTHER]);
    float *out = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_OUT]);
    int64_t n = sbp_view_elements(&t->view);
    switch (instruction->action) {
    case SBP_DO_LOAD:
        load(e, t, instruction->tensor, out, micro_batch);
        break;
    case SBP_DO_SEED:
        dev->set(dev, out, t->first_term ? e->loss_scale : 0);
        break;
    case SBP_DO_ADD_LOSS:
        if (micro_batch == 0)
            dev->zero(dev, out, 2 * sizeof(float));
        if (t->first_replica)
            dev->accumulate(dev, out, in, true, 1);
        break;
    case SBP_DO_SQUARE:
        if (t->first_replica)
            dev->add_squares(dev, out + 1, in, n);
        break;
    default:
        dev->adamw(dev, out, other, sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_NARROW]),
                   in, n, &e->optimizer);
    }
}

sbp_status sbp_executor_run(sbp_executor *e, sbp_phase phase, int64_t micro_batch, sbp_error *err)
{
    const sbp_schedule *schedule = &e->plan->schedule;
    for (int i = schedule->phase_start[phase]; i < schedule->phase_start[phase + 1];
         i += (int)sbp_max(1, schedule->instructions.at[i].chain)) {
        const sbp_instruction *instruction = &schedule->instructions.at[i];
        const int *buffer = instruction->buffer;
        task *t = &e->tasks[i];
        if (instruction->once && phase < SBP_PHASE_REDUCE &&
            micro_batch + 1 < e->plan->request.accumulation)
            continue;
        if (instruction->action == SBP_DO_RESHARD_BEGIN) {
            SBP_TRY(sbp_transfer_begin(t->transfer, sbp_executor_buffer(e, buffer[SBP_SLOT_OUT]),
                                       sbp_executor_buffer(e, buffer[SBP_SLOT_IN]),
                                       sbp_executor_buffer(e, buffer[SBP_SLOT_SCRATCH]), err));
        } else if (instruction->action == SBP_DO_RESHARD_END) {
            SBP_TRY(sbp_transfer_end(t->transfer, err));
        } else if (instruction->chain) {
            run_chain(e, i, micro_batch);
        } else if (t->kernel) {
            aim(e, t, instruction, micro_batch);
            t->kernel(t->device, t->call);
        } else {
            run_pass(e, t, instruction, micro_batch);
        }
    }
    return SBP_OK;
}

sbp_status sbp_executor_read_totals(sbp_executor *e, sbp_error *err)
{
    const sbp_device *dev = e->comm->device;
    dev->stage(dev, e->totals, sbp_executor_buffer(e, e->plan->schedule.totals), 2 * sizeof(float),
               true);
    return sbp_comm_wait(e->comm, err);
}
