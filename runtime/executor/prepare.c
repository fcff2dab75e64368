/* Works out every instruction of this rank's stage, before the first step. */
#include "runtime/executor/task.h"

static sbp_status prepare_pass(sbp_task *out, const sbp_executor *e,
                               const sbp_instruction *instruction, sbp_error *err)
{
    const sbp_mesh *mesh = &e->plan->request.mesh;
    const sbp_layout *layout = &instruction->layout;
    const sbp_tensor *tensor = &e->graph->tensors.at[instruction->tensor];
    out->device =
        e->comm->device->of_type[sbp_dtype_is_integer(tensor->dtype) ? SBP_FP32 : tensor->dtype];
    if (!out->device)
        return SBP_BAD_INPUT(err, "%s: this device does not compute in %s", tensor->name,
                             sbp_dtype_name(tensor->dtype));
    out->view = sbp_executor_view(e, instruction->tensor, layout);
    out->first_replica =
        sbp_group_index(mesh, sbp_layout_axes(layout, SBP_BROADCAST), e->index) == 0;
    out->first_term = sbp_group_index(mesh, sbp_layout_axes(layout, SBP_PARTIAL), e->index) == 0;
    if (sbp_is_sparse(&tensor->sparsity))
        out->site = sbp_routing_site(e, e->arena, instruction->tensor, layout);
    return instruction->action == SBP_DO_LOAD ? sbp_inputs_prepare(out, e, tensor, err) : SBP_OK;
}

/* The choices are shared as they are made, so a router's mask has no more to move. */
static sbp_status prepare_transfer(const sbp_executor *e, int index, const int *ranks, bool is_own,
                                   sbp_error *err)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_tensor *tensor =
        instruction->tensor < 0 ? NULL : &e->graph->tensors.at[instruction->tensor];
    bool is_sparse = tensor && sbp_is_sparse(&tensor->sparsity);
    sbp_task *t = &e->tasks[index];
    sbp_route route = *instruction->route;
    if (is_sparse && route.placement[0].ranks)
        return SBP_BAD_INPUT(
            err, "%s: the experts' rows cannot pass between stages; keep them inside a layer",
            tensor->name);
    if (is_sparse && tensor->dtype == SBP_BYTES)
        return SBP_OK;
    if (!route.placement[0].ranks) /* it is inside the stage */
        route.placement[0].ranks = route.placement[1].ranks = ranks;
    SBP_TRY(sbp_transfer_prepare(&t->transfer, e->arena, e->comm, &route, instruction->step,
                                 instruction->stream != SBP_STREAM_COMPUTE, err));
    if (is_sparse && is_own) {
        const sbp_step *step = &route.steps.at[instruction->step];
        sbp_transfer_pack(t->transfer, e->arena, tensor->sparsity.dim);
        t->site = sbp_routing_site(e, e->arena, instruction->tensor, &step->from);
        t->next_site = sbp_routing_site(e, e->arena, instruction->tensor, &step->to);
    }
    return SBP_OK;
}

/* All ranks connect the same groups, so each prepares the transfers of every stage. */
static sbp_status prepare_transfers(const sbp_executor *e, sbp_error *err)
{
    const sbp_schedule *schedule = &e->plan->schedule;
    sbp_arena *scratch = sbp_arena_child(e->arena);
    sbp_transfer **begun = SBP_NEW(scratch, sbp_transfer *, schedule->transfers);
    int *ranks = SBP_NEW(scratch, int, e->comm->ranks);
    for (int r = 0; r < e->comm->ranks; r++)
        ranks[r] = r;
    for (int i = 0, s = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *instruction = &e->list[i];
        s += i == schedule->stage[s].first_instruction + schedule->stage[s].instructions;
        if (instruction->action == SBP_DO_RESHARD_BEGIN) {
            SBP_TRY(prepare_transfer(
                e, i, ranks + (ptrdiff_t)s * sbp_mesh_devices(&e->plan->request.mesh),
                s == e->stage, err));
            begun[instruction->transfer] = e->tasks[i].transfer;
        } else if (instruction->route) {
            e->tasks[i].transfer = begun[instruction->transfer];
        }
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}

static void free_group(void *group)
{
    if (*(MPI_Comm *)group != MPI_COMM_NULL)
        MPI_Comm_free(group);
}

static void prepare_sharers(sbp_executor *e)
{
    int sets = 1 << e->plan->request.mesh.axes;
    e->sharing_axes = SBP_NEW(e->arena, int, sets);
    e->sharers = SBP_NEW(e->arena, MPI_Comm, sets);
    for (int axes = 0; axes < sets; axes++) {
        e->sharers[axes] = MPI_COMM_NULL;
        sbp_arena_defer(e->arena, free_group, &e->sharers[axes]);
    }
}

sbp_status sbp_executor_prepare(sbp_executor *out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_plan *plan, sbp_inputs inputs, const bool *is_undecayed,
                                sbp_error *err)
{
    const sbp_schedule *schedule = &plan->schedule;
    const sbp_graph *graph = plan->request.graph;
    int each = sbp_mesh_devices(&plan->request.mesh);
    const sbp_stage *stage = &schedule->stage[comm->rank / each];
    SBP_TRY(sbp_executor_check(graph, comm->device, err));
    arena = sbp_arena_child(arena);
    *out = (sbp_executor){
        .arena = arena,
        .comm = comm,
        .plan = plan,
        .graph = graph,
        .list = schedule->instructions.at,
        .stage = comm->rank / each,
        .index = comm->rank % each,
        .parameter = SBP_NEW(arena, const sbp_parameter_buffers *, graph->tensors.count),
        .inputs = inputs,
        .tasks = SBP_NEW(arena, sbp_task, schedule->instructions.count),
        .actions = sbp_pipeline_actions(arena, &schedule->pipeline, plan->request.accumulation,
                                        comm->rank / each),
        .routings = SBP_NEW(arena, struct sbp_routing *, graph->ops.count),
        .is_undecayed = is_undecayed,
        .loss_scale = 1};
    SBP_TRY(sbp_comm_alloc((void **)&out->memory, comm, arena, stage->peak_bytes, err));
    comm->device->zero(comm->device, out->memory, (size_t)stage->peak_bytes);
    for (int p = 0; p < stage->parameters.count; p++)
        out->parameter[stage->parameters.at[p].tensor] = &stage->parameters.at[p];
    sbp_slots_prepare(out, arena);
    prepare_sharers(out);
    SBP_TRY(sbp_inputs_order(out, err));
    SBP_TRY(prepare_transfers(out, err));
    for (int i = stage->first_instruction; i < stage->first_instruction + stage->instructions; i++)
        if (!out->list[i].route)
            SBP_TRY(out->list[i].op >= 0 ? sbp_calls_prepare(&out->tasks[i], out, i, err)
                                         : prepare_pass(&out->tasks[i], out, &out->list[i], err));
    sbp_chains_prepare(out, arena);
    SBP_TRY(sbp_routings_prepare(out, arena, err));
    SBP_TRY(sbp_updates_prepare(out, arena, err));
    return sbp_executor_staging((void **)&out->totals, out, 2, sizeof *out->totals, err);
}

sbp_status sbp_executor_connect(sbp_executor *executor, sbp_error *err)
{
    for (int i = 0; i < executor->plan->schedule.instructions.count; i++)
        if (executor->tasks[i].transfer)
            SBP_TRY(sbp_transfer_connect(executor->tasks[i].transfer, err));
    return sbp_graph_experts(executor->graph) ? sbp_routings_connect(executor, err) : SBP_OK;
}
