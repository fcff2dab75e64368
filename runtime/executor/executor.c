/* Runs a stage's actions, and their instructions. */
#include "runtime/executor/executor.h"

#include "runtime/executor/task.h"

static const sbp_stage *stage_of(const sbp_executor *e)
{
    return &e->plan->schedule.stage[e->stage];
}

/* The totals are summed over all ranks, so only the first of a value's replicas adds it. */
static void run_pass(const sbp_executor *e, const sbp_task *t, const sbp_instruction *instruction)
{
    const sbp_device *dev = t->device;
    const float *in = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_IN]);
    float *out = sbp_executor_buffer(e, instruction->buffer[SBP_SLOT_OUT]);
    switch (instruction->action) {
    case SBP_DO_LOAD:
        sbp_inputs_load(e, t, &e->graph->tensors.at[instruction->tensor], out);
        break;
    case SBP_DO_SEED:
        dev->set(dev, out, t->first_term ? e->loss_scale : 0);
        break;
    case SBP_DO_ADD_LOSS:
        if (t->first_replica)
            dev->accumulate(dev, out, in, true, 1);
        break;
    case SBP_DO_ACCUMULATE:
        dev->accumulate(dev, out, in, e->micro_batch > 0 || instruction->added,
                        sbp_view_elements(&t->view));
        break;
    case SBP_DO_SUM: /* the rest of its chain has kernels that are no links */
        sbp_chains_run(e, (int)(t - e->tasks), 1);
        break;
    default:
        sbp_updates_run(e, (int)(t - e->tasks));
    }
}

/* A GPU only queues its work. A download waits for the kernels, and leaves transfers under way. */
static void record(const sbp_executor *e, int instruction, double start_s)
{
    const sbp_device *dev = e->comm->device;
    char byte = 0;
    if (dev->gpu)
        dev->download(dev, &byte, e->memory, 1);
    sbp_trace_add(e->trace, instruction, e->micro_batch, start_s);
}

static sbp_status run_transfer(const sbp_executor *e, const sbp_task *t,
                               const sbp_instruction *instruction, sbp_error *err)
{
    const int *buffer = instruction->buffer;
    if (instruction->action == SBP_DO_RESHARD_END)
        return sbp_transfer_end(t->transfer, err);
    if (t->site)
        sbp_routing_aim(t, e->micro_batch);
    return sbp_transfer_begin(t->transfer, sbp_executor_buffer(e, buffer[SBP_SLOT_OUT]),
                              sbp_executor_buffer(e, buffer[SBP_SLOT_IN]),
                              sbp_executor_buffer(e, buffer[SBP_SLOT_SCRATCH]), err);
}

/* Whether the rest of its chain runs with it. */
static bool leads_chain(const sbp_executor *e, int index)
{
    return e->tasks[index].is_linked || e->list[index].is_tiled ||
           e->list[index].action == SBP_DO_UPDATE;
}

static sbp_status run_instruction(sbp_executor *e, int index, sbp_error *err)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_task *t = &e->tasks[index];
    if (instruction->route)
        return t->transfer ? run_transfer(e, t, instruction, err) : SBP_OK;
    if (t->is_linked) {
        sbp_chains_run(e, index, instruction->chain);
    } else if (instruction->is_tiled) {
        sbp_calls_run_tiles(e, index);
    } else if (t->kernel) {
        sbp_calls_aim(e, index);
        if (t->chooses)
            SBP_TRY(sbp_routing_choose(e, instruction->op, t, err));
        sbp_kernel_run(t->kernel, instruction->action == SBP_DO_BACKWARD, t->device, t->call);
    } else if (!instruction->is_absorbed) {
        run_pass(e, t, instruction);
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

static sbp_status run(sbp_executor *e, sbp_turn action, sbp_error *err)
{
    static const char *const names[SBP_PHASES] = {[SBP_PHASE_RECEIVE] = "receive",
                                                  [SBP_PHASE_FORWARD] = "forward",
                                                  [SBP_PHASE_SEND] = "send",
                                                  [SBP_PHASE_AWAIT] = "receive gradients",
                                                  [SBP_PHASE_BACKWARD] = "backward",
                                                  [SBP_PHASE_RETURN] = "send gradients",
                                                  [SBP_PHASE_WEIGHTS] = "weights' gradients",
                                                  [SBP_PHASE_DRAIN] = "drain",
                                                  [SBP_PHASE_REDUCE] = "reduce",
                                                  [SBP_PHASE_TOTAL] = "total",
                                                  [SBP_PHASE_UPDATE] = "update"};
    const int *start = &e->plan->schedule.chunk[action.chunk].phase_start[action.phase];
    sbp_status status = SBP_OK;
    if (start[0] == start[1])
        return SBP_OK;
    e->micro_batch = action.micro_batch;
    sbp_slots_take(e, action);
    mark(e, names[action.phase]);
    for (int i = start[0]; i < start[1] && status == SBP_OK;
         i += leads_chain(e, i) ? e->list[i].chain : 1) {
        if (e->list[i].once && action.micro_batch + 1 < e->plan->request.accumulation)
            continue;
        double start_s = e->trace ? MPI_Wtime() : 0;
        if (e->comm->device->mark)
            mark(e, name_of(e, i));
        status = run_instruction(e, i, err);
        mark(e, NULL);
        sbp_comm_beat(e->comm);
        if (e->trace)
            record(e, i, start_s);
    }
    mark(e, NULL);
    sbp_slots_free(e, action);
    return status;
}

static sbp_status run_once(sbp_executor *e, sbp_phase phase, sbp_error *err)
{
    return run(e,
               (sbp_turn){.chunk = e->stage,
                          .phase = phase,
                          .micro_batch = e->plan->request.accumulation - 1},
               err);
}

static void begin_step(sbp_executor *e)
{
    e->needed_imbalance = 0;
    e->comm->device->zero(e->comm->device, sbp_executor_buffer(e, stage_of(e)->totals),
                          2 * sizeof(float));
}

/* Each micro-batch goes through all chunks before the next, and leaves nothing behind. */
sbp_status sbp_executor_evaluate(sbp_executor *e, sbp_error *err)
{
    const sbp_pipeline *pipeline = &e->plan->schedule.pipeline;
    sbp_status status = SBP_OK;
    begin_step(e);
    e->is_evaluating = true;
    for (int64_t i = 0; i < e->plan->request.accumulation * pipeline->interleave; i++) {
        sbp_turn action = {.chunk = (int)(i % pipeline->interleave) * pipeline->stages + e->stage,
                           .micro_batch = i / pipeline->interleave};
        sbp_slots_reset(e);
        for (; action.phase <= SBP_PHASE_SEND && status == SBP_OK; action.phase++)
            status = run(e, action, err);
    }
    e->is_evaluating = false;
    return status;
}

sbp_status sbp_executor_differentiate(sbp_executor *e, sbp_error *err)
{
    begin_step(e);
    sbp_slots_reset(e);
    for (const sbp_turn *action = e->actions.at; action < SBP_END(e->actions); action++)
        SBP_TRY(run(e, *action, err));
    SBP_TRY(run_once(e, SBP_PHASE_REDUCE, err));
    return run_once(e, SBP_PHASE_TOTAL, err);
}

sbp_status sbp_executor_update(sbp_executor *e, sbp_error *err)
{
    return run_once(e, SBP_PHASE_UPDATE, err);
}

sbp_status sbp_executor_read_totals(sbp_executor *e, sbp_error *err)
{
    const sbp_device *dev = e->comm->device;
    dev->stage(dev, e->totals, sbp_executor_buffer(e, stage_of(e)->totals), 2 * sizeof(float),
               true);
    return sbp_comm_wait(e->comm, err);
}
