/* Makes a schedule: gives each stage its parameters, lowers its chunks, and runs the passes. */
#include <string.h>

#include "planner/schedule/lowering.h"

enum { USUAL_PER_OP = 8, WORK_OF_AN_INSTRUCTION = 300 };

static void find_chunks(sbp_lowering *l)
{
    l->first_op = SBP_NEW(l->scratch, int, sbp_pipeline_chunks(&l->flow->pipeline) + 1);
    for (int o = 0; o < l->graph->ops.count; o++)
        l->first_op[l->flow->op[o].chunk + 1] = o + 1;
    for (int t = 0; t < l->graph->tensors.count; t++)
        if (l->flow->tensor[t].crosses)
            *SBP_PUSH(l->scratch, l->crossing) = t;
}

/* Calls `visit` for each use of a parameter on a stage, in the order of the ops. */
static void visit_parameters(sbp_lowering *l, int stage,
                             void (*visit)(sbp_lowering *, int t, int stage))
{
    const sbp_pipeline *pipeline = &l->out.pipeline;
    for (l->chunk = stage; l->chunk < sbp_pipeline_chunks(pipeline); l->chunk += pipeline->stages)
        for (int o = l->first_op[l->chunk]; o < l->first_op[l->chunk + 1]; o++) {
            const sbp_op *op = &l->graph->ops.at[o];
            l->block = op->block;
            for (int i = 0; i < op->rule->inputs; i++)
                if (l->graph->tensors.at[op->tensor[i]].kind == SBP_TENSOR_PARAMETER)
                    visit(l, op->tensor[i], stage);
        }
}

static void note_stage(sbp_lowering *l, int t, int stage)
{
    sbp_stage_list *stages = &l->holding[t].stages;
    if (!stages->count || stages->at[stages->count - 1] != stage)
        *SBP_PUSH(l->scratch, *stages) = stage;
}

static void add_parameter(sbp_lowering *l, int t, int stage)
{
    (void)stage;
    if (l->holding[t].index < l->stage->parameters.count && sbp_lower_own(l, t)->tensor == t)
        return;
    l->holding[t].last_chunk = l->chunk;
    l->holding[t].has_sum = false;
    l->holding[t].index = l->stage->parameters.count;
    sbp_parameter_buffers *own = SBP_PUSH(l->arena, l->stage->parameters);
    *own = (sbp_parameter_buffers){.tensor = t,
                                   .is_copy = l->stage != &l->out.stage[l->holding[t].stages.at[0]],
                                   .stored = SBP_NONE,
                                   .gradient = SBP_NONE,
                                   .master = SBP_NONE,
                                   .moments = SBP_NONE,
                                   .row_moments = SBP_NONE,
                                   .sums = SBP_NONE,
                                   .update_squares = SBP_NONE};
    (l->runtime ? sbp_units_parameter : sbp_lower_parameter)(l, t, own);
}

static void note_slots(const sbp_schedule *schedule, int first)
{
    for (sbp_instruction *in = schedule->instructions.at + first;
         in < SBP_END(schedule->instructions); in++)
        for (int slot = 0; slot < SBP_SLOTS; slot++)
            in->slots |= (unsigned)(in->buffer[slot] >= 0) << slot;
}

/* What the forward pass leaves for the backward one. What is received counts too, since it may
 * arrive while another micro-batch is at work. */
static void mark_held(sbp_lowering *l, int first_buffer)
{
    const int *start = l->out.chunk[l->chunk].phase_start;
    sbp_arena *scratch = sbp_arena_child(l->scratch);
    bool *in_forward = SBP_NEW(scratch, bool, l->out.buffers.count - first_buffer);
    note_slots(&l->out, start[SBP_PHASE_RECEIVE]);
    for (int i = start[SBP_PHASE_RECEIVE]; i < start[SBP_PHASE_REDUCE]; i++)
        SBP_EACH_SLOT (slot, &l->out.instructions.at[i]) {
            int b = l->out.instructions.at[i].buffer[slot];
            if (b < first_buffer || l->out.buffers.at[b].use != SBP_USE_WORKING)
                continue;
            bool is_forward = i < start[SBP_PHASE_AWAIT];
            in_forward[b - first_buffer] |= is_forward;
            if (i >= start[SBP_PHASE_FORWARD] && (is_forward || !in_forward[b - first_buffer]))
                continue;
            int64_t *held = &l->out.chunk_cost[l->chunk].held_bytes;
            l->out.buffers.at[b].use = SBP_USE_ACTIVATIONS;
            *held = sbp_cost_add(*held, sbp_buffer_padded_bytes(&l->out.buffers.at[b]));
        }
    sbp_arena_free(scratch);
}

static void lower_stage(sbp_lowering *l, int s)
{
    const sbp_pipeline *pipeline = &l->out.pipeline;
    sbp_stage *stage = l->stage = &l->out.stage[s];
    stage->first_instruction = l->out.instructions.count;
    stage->first_buffer = l->out.buffers.count;
    stage->totals =
        l->graph->loss >= 0 ? sbp_lower_buffer(l, 2, SBP_FP32, SBP_USE_OPTIMIZER) : SBP_NONE;
    for (int t = 0; s == 0 && t < l->graph->tensors.count; t++)
        if (l->graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER && !l->holding[t].stages.count) {
            note_stage(l, t, s); /* no op uses it */
            add_parameter(l, t, s);
        }
    visit_parameters(l, s, add_parameter);
    for (int lap = pipeline->interleave - 1; lap >= 0; lap--) {
        int first_buffer = l->out.buffers.count;
        l->chunk = lap * pipeline->stages + s;
        sbp_lower_chunk(l);
        mark_held(l, first_buffer);
    }
    (l->runtime ? sbp_units_step_end : sbp_lower_step_end)(l);
    sbp_lower_phase(l, SBP_PHASES);
    note_slots(&l->out, l->out.chunk[s].phase_start[SBP_PHASE_REDUCE]);
    stage->instructions = l->out.instructions.count - stage->first_instruction;
    stage->buffers = l->out.buffers.count - stage->first_buffer;
}

static sbp_schedule lower(sbp_arena *arena, const sbp_space *space, const sbp_layouts *layouts,
                          const sbp_map *prescribed)
{
    const sbp_request *request = space->request;
    const sbp_graph *graph = request->graph;
    const sbp_pipeline *pipeline = &layouts->flow.pipeline;
    size_t ops = (size_t)graph->ops.count;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_lowering l = {.arena = arena,
                      .scratch = scratch,
                      .space = space,
                      .graph = graph,
                      .mesh = &request->mesh,
                      .device = &request->cluster.device,
                      .layouts = layouts,
                      .flow = &layouts->flow,
                      .prescribed = prescribed,
                      .at = SBP_NEW(scratch, sbp_whereabouts, graph->tensors.count),
                      .holding = SBP_NEW(scratch, sbp_holding, graph->tensors.count),
                      .runtime = request->software.runtime,
                      .placements.arena = scratch,
                      .parameters = sbp_graph_parameter_count(graph)};
    l.recalled =
        memset(sbp_alloc(scratch, ops, sizeof *l.recalled), SBP_NONE, ops * sizeof *l.recalled);
    /* Room for a usual schedule, which saves copying these lists as they grow. */
    l.out.instructions.capacity = l.out.buffers.capacity = USUAL_PER_OP * graph->ops.count;
    l.out.instructions.at = SBP_NEW(arena, sbp_instruction, l.out.instructions.capacity);
    l.out.buffers.at = SBP_NEW(arena, sbp_buffer, l.out.buffers.capacity);
    l.out.pipeline = *pipeline;
    l.out.chunk = SBP_NEW(arena, sbp_chunk, sbp_pipeline_chunks(pipeline));
    l.out.chunk_cost = SBP_NEW(arena, sbp_chunk_cost, sbp_pipeline_chunks(pipeline));
    l.out.stage = SBP_NEW(arena, sbp_stage, pipeline->stages);
    find_chunks(&l);
    if (sbp_runs_on_pytorch(&request->software))
        l.stash = memset(SBP_NEW(scratch, int, ops), SBP_NONE, ops * sizeof *l.stash);
    sbp_tiles_find(&l);
    if (l.runtime) {
        sbp_autograd_prepare(&l);
        sbp_units_prepare(&l);
    }
    for (int s = 0; s < pipeline->stages; s++)
        visit_parameters(&l, s, note_stage);
    for (int s = 0; s < pipeline->stages; s++)
        lower_stage(&l, s);
    sbp_arena_free(scratch);
    return l.out;
}

sbp_schedule sbp_schedule_of(sbp_arena *arena, const sbp_space *space, const sbp_layouts *layouts,
                             const sbp_map *prescribed)
{
    const sbp_request *request = space->request;
    sbp_schedule schedule = lower(arena, space, layouts, prescribed);
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_software *software = &request->software;
    /* Without overlap, gloo still gains by sending a block's weights as one. */
    if (!software->runtime && (request->cluster.device.overlap > 0 || software->is_eager))
        sbp_schedule_prefetch(&schedule, scratch);
    if (!software->is_eager)
        sbp_schedule_absorb(&schedule, scratch, request->graph);
    if (!sbp_runs_on_pytorch(software))
        sbp_schedule_fuse(&schedule, request->graph, layouts);
    sbp_schedule_overlap(&schedule, scratch, request);
    sbp_schedule_place(&schedule, arena, request);
    sbp_schedule_time(&schedule, arena, request);
    space->routers->topology.work += (int64_t)WORK_OF_AN_INSTRUCTION * schedule.instructions.count +
                                     sbp_pipeline_work(&schedule.pipeline, request->accumulation);
    sbp_arena_free(scratch);
    return schedule;
}
