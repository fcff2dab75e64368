/* A plan as data, for a caller. */
#include "planner/plan.h"

sbp_plan_outline sbp_plan_outline_of(const sbp_plan *plan)
{
    const sbp_schedule *schedule = &plan->schedule;
    return (sbp_plan_outline){.mesh = plan->request.mesh,
                              .stages = schedule->pipeline.stages,
                              .interleave = schedule->pipeline.interleave,
                              .schedule =
                                  sbp_pipeline_names[sbp_pipeline_kind_of(&schedule->pipeline)],
                              .micro_batches = plan->request.accumulation,
                              .ops = plan->request.graph->ops.count,
                              .reshards = schedule->moves.count + schedule->handovers.count};
}

static sbp_status check_index(int index, int count, const char *things, sbp_error *err)
{
    return index >= 0 && index < count
               ? SBP_OK
               : SBP_BAD_INPUT(err, "the plan has %d %s, numbered from 0, and none is %d", count,
                               things, index);
}

static sbp_planned_tensor tensor_in(const sbp_plan *plan, int t, const sbp_layout *layout)
{
    const sbp_tensor *tensor = &plan->request.graph->tensors.at[t];
    return (sbp_planned_tensor){
        .name = tensor->name, .dtype = tensor->dtype, .shape = tensor->shape, .layout = *layout};
}

sbp_status sbp_plan_op(sbp_planned_op *out, const sbp_plan *plan, int index, sbp_error *err)
{
    SBP_TRY(check_index(index, plan->request.graph->ops.count, "ops", err));
    const sbp_op *op = &plan->request.graph->ops.at[index];
    const sbp_layouts *layouts = &plan->found.layouts;
    *out = (sbp_planned_op){.name = op->name,
                            .type = op->def->name,
                            .stage = layouts->flow.op[index].chunk % plan->schedule.pipeline.stages,
                            .layer = op->layer,
                            .inputs = op->rule->inputs,
                            .outputs = op->rule->operands - op->rule->inputs};
    for (int o = 0; o < op->rule->operands; o++)
        *(o < out->inputs ? &out->input[o] : &out->output[o - out->inputs]) =
            tensor_in(plan, op->tensor[o], &layouts->op[index].layout[o]);
    return SBP_OK;
}

static sbp_placement stage_placement(sbp_arena *arena, const sbp_mesh *mesh, int stage)
{
    int each = sbp_mesh_devices(mesh);
    int *ranks = SBP_NEW(arena, int, each);
    for (int i = 0; i < each; i++)
        ranks[i] = stage * each + i;
    return (sbp_placement){*mesh, ranks};
}

/* A step is worked out again, since the plan's may be of packed rows. It keeps its price. */
static void add_step(sbp_route *route, const sbp_step *planned)
{
    const sbp_mesh *mesh = &route->placement[0].mesh;
    const sbp_stop from = sbp_stop_at(&route->shape, mesh, &planned->from);
    const sbp_stop to = sbp_stop_at(&route->shape, mesh, &planned->to);
    sbp_step *step = SBP_PUSH(route->arena, route->steps);
    if (!sbp_step_between(step, &from, &to))
        *step = *planned;
    step->bytes = planned->bytes;
    step->ns = planned->ns;
    step->level = planned->level;
    route->ns += step->ns;
}

static sbp_status make_route(sbp_route **out, sbp_arena *arena, const sbp_plan *plan,
                             const sbp_planned_reshard *about, int index, sbp_error *err)
{
    const sbp_schedule *schedule = &plan->schedule;
    const sbp_mesh *mesh = &plan->request.mesh;
    sbp_route *route = *out = SBP_NEW(arena, sbp_route, 1);
    *route = (sbp_route){.arena = arena,
                         .shape = about->from.shape,
                         .dtype = about->from.dtype,
                         .placement = {stage_placement(arena, mesh, about->from_stage),
                                       stage_placement(arena, mesh, about->to_stage)},
                         .from = about->from.layout,
                         .to = about->to.layout,
                         .device =
                             sbp_print(arena, "%s", sbp_cluster_text(&plan->request.cluster).text)};
    if (index >= schedule->moves.count)
        return sbp_route_search(route, arena, &plan->request.cluster)
                   ? SBP_OK
                   : SBP_BAD_INPUT(err, "no route takes a partial maximum to another stage");
    const sbp_route *planned = schedule->moves.at[index].route;
    for (const sbp_step *step = planned->steps.at; step < SBP_END(planned->steps); step++)
        add_step(route, step);
    return SBP_OK;
}

static sbp_planned_reshard reshard_at(const sbp_plan *plan, int index)
{
    const sbp_schedule *schedule = &plan->schedule;
    if (index >= schedule->moves.count) {
        const sbp_handover *sent = &schedule->handovers.at[index - schedule->moves.count];
        const sbp_planned_tensor tensor = tensor_in(plan, sent->tensor, &sent->layout);
        return (sbp_planned_reshard){
            .from = tensor,
            .to = tensor,
            .from_stage = sent->stage[0],
            .to_stage = sent->stage[1],
            .purpose = sbp_purpose_names[sent->is_gradient ? SBP_FOR_GRADIENT : SBP_FOR_FORWARD],
            .count = plan->request.accumulation};
    }
    const sbp_move *move = &schedule->moves.at[index];
    sbp_planned_reshard about = {.from = tensor_in(plan, move->tensor, &move->route->from),
                                 .to = tensor_in(plan, move->tensor, &move->route->to),
                                 .from_stage = move->stage,
                                 .to_stage = move->stage,
                                 .purpose = sbp_purpose_names[move->purpose],
                                 .count = move->count};
    about.from.dtype = about.to.dtype = move->route->dtype;
    return about;
}

sbp_status sbp_plan_reshard(sbp_planned_reshard *out, sbp_route **route, const sbp_plan *plan,
                            int index, sbp_error *err)
{
    if (route)
        *route = NULL;
    SBP_TRY(check_index(index, sbp_plan_outline_of(plan).reshards, "reshards", err));
    *out = reshard_at(plan, index);
    if (!route)
        return SBP_OK;
    SBP_RETURN_CREATED(route, arena, err, make_route(route, arena, plan, out, index, err));
}
