/* A stage's instructions, for an executor outside the library. python/sbp/torch/_run reads them. */
#include <string.h>

#include "report/plan_file/plan_file.h"
#include "sbp/saved.h"

static const char *const action_names[] = {[SBP_DO_FORWARD] = "forward",
                                           [SBP_DO_BACKWARD] = "backward",
                                           [SBP_DO_LOAD] = "load",
                                           [SBP_DO_SEED] = "seed",
                                           [SBP_DO_SUM] = "sum",
                                           [SBP_DO_ACCUMULATE] = "accumulate",
                                           [SBP_DO_ADD_LOSS] = "add_loss",
                                           [SBP_DO_SQUARE] = "square",
                                           [SBP_DO_FACTOR] = "factor",
                                           [SBP_DO_MEASURE] = "measure",
                                           [SBP_DO_UPDATE] = "update",
                                           [SBP_DO_COPY] = "copy",
                                           [SBP_DO_RESHARD_BEGIN] = "begin",
                                           [SBP_DO_RESHARD_END] = "end"};

static void write_ints(sbp_json *json, const char *key, const int *values, int count)
{
    sbp_json_open(json, key, '[');
    for (int i = 0; i < count; i++)
        sbp_json_integer(json, NULL, values[i]);
    sbp_json_close(json, ']');
}

static void write_states(sbp_json *json, const char *key, const sbp_layout *layout)
{
    write_ints(json, key, layout->on, layout->axes);
}

/* Between stages a route has placements, of stages by their ranks. */
static void write_step(sbp_json *json, const sbp_instruction *in)
{
    const sbp_route *route = in->route;
    const sbp_step *step = &route->steps.at[in->step];
    sbp_json_string(json, "collective", sbp_collective_name(step->collective));
    sbp_json_integer(json, "axes", step->axes);
    write_states(json, "from", &step->from);
    write_states(json, "to", &step->to);
    sbp_json_integer(json, "transfer", in->transfer);
    sbp_json_integer(json, "is_background", in->stream != SBP_STREAM_COMPUTE);
    if (!route->placement[0].ranks)
        return;
    sbp_json_open(json, "stages", '[');
    for (int side = 0; side <= (step->collective == SBP_SEND_RECEIVE); side++) {
        const sbp_placement *ends = &route->placement[side];
        for (ptrdiff_t s = 0; s < ends->mesh.size[0]; s++)
            sbp_json_integer(json, NULL, ends->ranks[s * ends->mesh.size[1]] / ends->mesh.size[1]);
    }
    sbp_json_close(json, ']');
}

static void write_instruction(sbp_json *json, const sbp_instruction *in)
{
    sbp_json_open(json, NULL, '{');
    sbp_json_string(json, "action", action_names[in->action]);
    sbp_json_integer(json, "op", in->op);
    sbp_json_integer(json, "tensor", in->tensor);
    sbp_json_integer(json, "once", in->once);
    write_states(json, "layout", &in->layout);
    write_ints(json, "buffers", in->buffer, SBP_SLOT_GRADIENTS);
    write_ints(json, "gradients", in->buffer + SBP_SLOT_GRADIENTS, SBP_MAX_OPERANDS);
    if (in->route)
        write_step(json, in);
    sbp_json_close(json, '}');
}

/* That which makes it; or of a parameter, the first and the last that use it. */
static void write_stages(sbp_json *json, const sbp_plan *plan, int t)
{
    const sbp_tensor_flow *flow = &plan->found.layouts.flow.tensor[t];
    const int stages[] = {sbp_plan_stage_of(plan, t), flow->last_chunk % plan->request.stages};
    bool is_parameter = plan->request.graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER;
    write_ints(json, "stages", stages, !is_parameter ? 1 : flow->uses ? 2 : 0);
}

static void write_graph(sbp_json *json, const sbp_plan *plan)
{
    const sbp_graph *graph = plan->request.graph;
    const sbp_layouts *layouts = &plan->found.layouts;
    sbp_json_open(json, "tensors", '[');
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        sbp_json_open(json, NULL, '{');
        sbp_json_string(json, "name", tensor->name);
        write_states(json, "kept", &layouts->tensor[t][SBP_AT_KEPT]);
        write_stages(json, plan, t);
        sbp_json_integer(json, "experts_dim",
                         sbp_is_sparse(&tensor->sparsity) ? tensor->sparsity.dim : -1);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
    sbp_json_open(json, "ops", '[');
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        sbp_json_open(json, NULL, '{');
        write_ints(json, "tensors", op->tensor, op->rule->operands);
        sbp_json_integer(json, "inputs", op->rule->inputs);
        sbp_json_open(json, "layouts", '[');
        for (int i = 0; i < op->rule->operands; i++)
            write_states(json, NULL, &layouts->op[o].layout[i]);
        sbp_json_close(json, ']');
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
}

static void write_buffers(sbp_json *json, const sbp_schedule *schedule, const sbp_stage *stage)
{
    sbp_json_open(json, "parameters", '[');
    for (const sbp_parameter_buffers *p = stage->parameters.at; p < SBP_END(stage->parameters);
         p++) {
        sbp_json_open(json, NULL, '{');
        sbp_json_integer(json, "tensor", p->tensor);
        sbp_json_integer(json, "stored", p->stored);
        sbp_json_integer(json, "master", p->master);
        sbp_json_integer(json, "gradient", p->gradient);
        sbp_json_integer(json, "bucket",
                         p->gradient < 0 ? -1 : schedule->buffers.at[p->gradient].within);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
    sbp_json_open(json, "outputs", '[');
    for (const sbp_output_buffer *o = schedule->outputs.at; o < SBP_END(schedule->outputs); o++)
        write_ints(json, NULL, (int[]){o->tensor, o->buffer}, 2);
    sbp_json_close(json, ']');
}

/* Each of the stage's chunks has the instructions of each phase. */
static void write_stage(sbp_json *json, const sbp_plan *plan, int stage, sbp_arena *scratch)
{
    const sbp_schedule *schedule = &plan->schedule;
    const sbp_pipeline *pipeline = &schedule->pipeline;
    write_buffers(json, schedule, &schedule->stage[stage]);
    sbp_json_open(json, "chunks", '[');
    for (int c = stage; c < sbp_pipeline_chunks(pipeline); c += pipeline->stages) {
        const int *start = schedule->chunk[c].phase_start;
        sbp_json_open(json, NULL, '[');
        for (int phase = 0; phase < SBP_PHASES; phase++) {
            sbp_json_open(json, NULL, '[');
            for (int i = start[phase]; i < start[phase + 1]; i++)
                write_instruction(json, &schedule->instructions.at[i]);
            sbp_json_close(json, ']');
        }
        sbp_json_close(json, ']');
    }
    sbp_json_close(json, ']');
    const sbp_actions actions =
        sbp_pipeline_actions(scratch, pipeline, plan->request.accumulation, stage);
    sbp_json_open(json, "actions", '[');
    for (const sbp_turn *a = actions.at; a < SBP_END(actions); a++)
        write_ints(json, NULL,
                   (int[]){a->chunk / pipeline->stages, (int)a->phase, (int)a->micro_batch}, 3);
    sbp_json_close(json, ']');
}

static sbp_status write_instructions(FILE *out, const sbp_config *config, const char *text,
                                     int stage, sbp_arena *scratch, sbp_error *err)
{
    const sbp_plan_input input = {.config = config, .plan_file = "the plan", .is_applied = true};
    sbp_plan *plan = NULL;
    SBP_TRY(sbp_plan_read(&plan, scratch, input, (sbp_bytes){text, strlen(text)}, err));
    if (stage < 0 || stage >= plan->request.stages)
        return SBP_BAD_INPUT(err, "the plan has no stage %d", stage);
    sbp_json json = {.file = out};
    sbp_json_open(&json, NULL, '{');
    sbp_json_integer(&json, "is_refitted", plan->space->is_pinned);
    write_graph(&json, plan);
    write_stage(&json, plan, stage, scratch);
    sbp_json_close(&json, '}');
    return sbp_file_finish(out, err);
}

sbp_status sbp_instructions_write(FILE *out, const sbp_config *config, const char *plan, int stage,
                                  sbp_error *err)
{
    SBP_RETURN_WITH_SCRATCH(scratch, err,
                            write_instructions(out, config, plan, stage, scratch, err));
}
