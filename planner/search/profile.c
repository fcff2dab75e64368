#include "planner/search/profile.h"

#include <math.h>

/* In bytes or nanoseconds. It keeps sums over all blocks in range. */
#define MOST_OF_A_BLOCK (INT64_C(1) << 46)

static bool are_tensors_alike(const sbp_tensor *a, const sbp_tensor *b)
{
    return a->dtype == b->dtype &&
           (a->kind == SBP_TENSOR_PARAMETER) == (b->kind == SBP_TENSOR_PARAMETER) &&
           a->is_state == b->is_state && a->is_fused == b->is_fused;
}

/* In all that an op's cost depends on. Rules and attributes are interned. */
static bool are_alike(const sbp_graph *graph, const sbp_op *a, const sbp_op *b, int count)
{
    for (int i = 0; i < count; i++) {
        if (a[i].def != b[i].def || a[i].rule != b[i].rule || a[i].attr != b[i].attr ||
            a[i].is_fused != b[i].is_fused || (a[i].layer < 0) != (b[i].layer < 0))
            return false;
        for (int o = 0; o < a[i].rule->operands; o++)
            if (!are_tensors_alike(&graph->tensors.at[a[i].tensor[o]],
                                   &graph->tensors.at[b[i].tensor[o]]))
                return false;
    }
    return true;
}

/* `number` has each of the model's tensors' in the sketch, plus 1. */
static void copy_op(sbp_graph *sketch, const sbp_graph *model, const sbp_op *original, int *number)
{
    sbp_op op = *original;
    op.name = "";
    op.rule = sbp_intern(&sketch->rules, op.rule, sizeof *op.rule);
    op.attr = sbp_intern(&sketch->rules, op.attr, sizeof(sbp_attrs));
    op.origin = NULL;
    op.block = sketch->layers;
    op.layer = op.layer < 0 ? -1 : op.block;
    for (int o = 0; o < op.rule->operands; o++) {
        if (!number[op.tensor[o]]) {
            sbp_tensor *tensor = SBP_PUSH(sketch->arena, sketch->tensors);
            *tensor = model->tensors.at[op.tensor[o]];
            tensor->name = "";
            tensor->op = tensor->op < 0 ? -1 : sketch->ops.count;
            number[op.tensor[o]] = sketch->tensors.count;
        }
        op.tensor[o] = number[op.tensor[o]] - 1;
    }
    *SBP_PUSH(sketch->arena, sketch->ops) = op;
}

static void find_crossings(sbp_sketch *sketch, const sbp_graph *model, sbp_arena *scratch)
{
    bool *seen = SBP_NEW(scratch, bool, model->tensors.count);
    for (const sbp_op *op = SBP_END(model->ops); op-- > model->ops.at;)
        for (int i = 0; i < op->rule->inputs; i++) {
            const sbp_tensor *tensor = &model->tensors.at[op->tensor[i]];
            if (tensor->op < 0 || seen[op->tensor[i]])
                continue;
            seen[op->tensor[i]] = true;
            int made = model->ops.at[tensor->op].block;
            int64_t bytes = sbp_min(sbp_shape_elements(&tensor->shape), MOST_OF_A_BLOCK) *
                            sbp_dtype_bytes(tensor->dtype);
            for (int b = made; b < op->block; b++) {
                sketch->crossing[b].bytes += bytes;
                sketch->crossing[b].far_bytes += op->block > made + 1 ? bytes : 0;
            }
        }
}

static void add_sharing(sbp_sketch *sketch, sbp_arena *arena, const int *users, int count)
{
    int *before = SBP_NEW(arena, int, sketch->blocks + 1);
    for (int b = 0; b < sketch->blocks; b++)
        before[b + 1] = before[b] + (before[b] < count && users[before[b]] == b);
    *SBP_PUSH(arena, sketch->sharings) = (sbp_sharing){users[0], before};
}

static void find_sharings(sbp_sketch *sketch, sbp_arena *arena, const sbp_graph *model,
                          const int *number)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    SBP_LIST(int) *users = sbp_alloc(scratch, (size_t)model->tensors.count, sizeof *users);
    for (const sbp_op *op = model->ops.at; op < SBP_END(model->ops); op++)
        for (const int *t = op->tensor; t < op->tensor + op->rule->inputs; t++)
            if (model->tensors.at[*t].kind == SBP_TENSOR_PARAMETER && number[*t] &&
                (!users[*t].count || users[*t].at[users[*t].count - 1] != op->block))
                *SBP_PUSH(scratch, users[*t]) = op->block;
    sbp_map known = {.arena = scratch};
    sketch->sharing_of = SBP_NEW(arena, int, sketch->graph->tensors.count);
    for (int t = 0; t < model->tensors.count; t++) {
        if (users[t].count < 2)
            continue;
        int *own = &sketch->sharing_of[number[t] - 1];
        void **first = sbp_map_slot(&known, users[t].at, (size_t)users[t].count * sizeof(int));
        if (!*first) {
            add_sharing(sketch, arena, users[t].at, users[t].count);
            *own = sketch->sharings.count;
            *first = own;
        }
        *own = *(int *)*first;
    }
    sbp_arena_free(scratch);
}

sbp_sketch sbp_sketch_of(sbp_arena *arena, const sbp_graph *model)
{
    sbp_graph *graph = sbp_graph_new(arena);
    sbp_sketch sketch = {.graph = graph,
                         .blocks = model->layers + 1,
                         .stand_in = SBP_NEW(arena, int, model->layers + 1),
                         .crossing = SBP_NEW(arena, sbp_crossing_bytes, model->layers + 1)};
    sbp_arena *scratch = sbp_arena_child(arena);
    int *number = SBP_NEW(scratch, int, model->tensors.count);
    const sbp_op *ops = model->ops.at;
    for (int first = 0, stop = 0, previous = 0; first < model->ops.count;
         previous = first, first = stop) {
        while (stop < model->ops.count && ops[stop].block == ops[first].block)
            stop++;
        bool repeats = stop - first == first - previous &&
                       are_alike(model, ops + previous, ops + first, stop - first);
        graph->layers += first > 0 && !repeats;
        sketch.stand_in[ops[first].block] = graph->layers;
        for (int o = first; o < stop && !repeats; o++)
            copy_op(graph, model, &ops[o], number);
        for (int o = first; o < stop && repeats; o++)
            for (int i = ops[o].rule->inputs; i < ops[o].rule->operands; i++)
                number[ops[o].tensor[i]] = number[ops[o - first + previous].tensor[i]];
    }
    graph->is_imported = model->is_imported;
    graph->loss = model->loss < 0 ? -1 : number[model->loss] - 1;
    find_crossings(&sketch, model, scratch);
    find_sharings(&sketch, arena, model, number);
    sbp_arena_free(scratch);
    return sketch;
}

/* A gradient's way and the update belong to the parameter's block, whenever they run. */
static void add_times(sbp_block_cost *cost, const sbp_schedule *schedule, const int *block_of,
                      double (*level_ns)[SBP_MAX_LEVELS])
{
    const int *start = schedule->chunk->phase_start;
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        bool is_backward = i >= start[SBP_PHASE_BACKWARD];
        bool is_optimizer =
            in->once || in->stream == SBP_STREAM_SCATTER || in->action == SBP_DO_ACCUMULATE;
        sbp_block_cost *own = &cost[!is_optimizer    ? in->block
                                    : in->tensor < 0 ? 0
                                                     : block_of[in->tensor]];
        sbp_stream stream = in->route && !sbp_step_is_local(&in->route->steps.at[in->step])
                                ? in->stream
                                : SBP_STREAM_COMPUTE;
        int64_t *const totals[SBP_STREAMS] = {
            in->once ? &own->update_ns : &own->front_ns[is_backward], &own->gather_ns[is_backward],
            &own->scatter_ns, &own->reduce_ns};
        *totals[stream] = sbp_min(*totals[stream] + in->ns, MOST_OF_A_BLOCK);
        if (stream != SBP_STREAM_COMPUTE)
            level_ns[own - cost][in->route->steps.at[in->step].level] += (double)in->ns;
    }
}

static double busiest_share(const double level_ns[SBP_MAX_LEVELS])
{
    double most = 1;
    double all = 1;
    for (int l = 0; l < SBP_MAX_LEVELS; l++) {
        most = fmax(most, level_ns[l]);
        all += level_ns[l];
    }
    return most / all;
}

static void add_memory(sbp_block_cost *cost, const sbp_schedule *schedule, const int *block_of,
                       sbp_arena *arena)
{
    const sbp_instruction *list = schedule->instructions.at;
    int update = schedule->chunk->phase_start[SBP_PHASE_UPDATE];
    int(*span)[2] = sbp_alloc(arena, (size_t)schedule->buffers.count, sizeof *span); /* plus 1 */
    int64_t *change = SBP_NEW(arena, int64_t, schedule->instructions.count + 1);
    for (int i = 0; i < schedule->instructions.count; i++)
        for (const int *b = list[i].buffer; b < list[i].buffer + SBP_SLOTS; b++)
            if (*b >= 0) {
                span[*b][0] = span[*b][0] ? span[*b][0] : i + 1;
                span[*b][1] = i + 1;
            }
    for (int b = 0; b < schedule->buffers.count; b++) {
        const sbp_buffer *buffer = &schedule->buffers.at[b];
        int64_t bytes = sbp_min(sbp_buffer_padded_bytes(buffer), MOST_OF_A_BLOCK);
        int tensor = span[b][1] ? list[span[b][1] - 1].tensor : -1;
        if (buffer->use < SBP_USE_ACTIVATIONS) {
            cost[buffer->block].lasting_bytes += buffer->is_bucket ? 0 : bytes;
        } else if (buffer->use == SBP_USE_ACTIVATIONS) {
            cost[buffer->block].held_bytes += bytes;
        } else if (span[b][1] > update && span[b][0] <= update) {
            cost[block_of[tensor]].late_bytes += bytes;
        } else if (span[b][0]) {
            change[span[b][0] - 1] += bytes;
            change[span[b][1]] -= bytes;
        }
    }
    int64_t live = 0;
    for (int i = 0; i < update; i++)
        cost[list[i].block].working_bytes =
            sbp_max(cost[list[i].block].working_bytes, live += change[i]);
}

static void add_copies(sbp_block_cost *copy, const sbp_schedule *schedule, const int *sharing_of)
{
    const sbp_buffer *buffers = schedule->buffers.at;
    for (int p = 0; p < schedule->stage->parameters.count; p++) {
        const sbp_parameter_buffers *own = &schedule->stage->parameters.at[p];
        const int all[] = {own->moments, own->stored, own->gradient,
                           own->master == own->stored ? -1 : own->master};
        for (int i = 0; i < SBP_COUNT(all) && sharing_of[own->tensor]; i++) {
            int64_t bytes = all[i] < 0 ? 0 : sbp_min(buffers[all[i]].size_bytes, MOST_OF_A_BLOCK);
            copy[sharing_of[own->tensor] - 1].lasting_bytes += bytes;
            copy[sharing_of[own->tensor] - 1].summed_bytes += i == 0 ? bytes / 2 : 0;
        }
    }
    for (int i = 0; i < schedule->instructions.count; i++) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        if (in->once && in->tensor >= 0 && sharing_of[in->tensor]) {
            sbp_block_cost *own = &copy[sharing_of[in->tensor] - 1];
            int64_t *total = in->stream == SBP_STREAM_REDUCE ? &own->reduce_ns : &own->update_ns;
            *total = sbp_min(*total + in->ns, MOST_OF_A_BLOCK);
        }
    }
}

const sbp_block_cost *sbp_profile_blocks(sbp_arena *arena, const sbp_sketch *sketch,
                                         sbp_space *space, const sbp_recipe *recipe,
                                         sbp_recompute mode)
{
    const sbp_graph *graph = space->request->graph;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_recompute *modes = SBP_NEW(scratch, sbp_recompute, graph->layers);
    for (int layer = 0; layer < graph->layers; layer++)
        modes[layer] = mode;
    const sbp_goal goal = {.strategy = space->narrowed_to,
                           .zero = recipe->zero,
                           .flow = sbp_flow_of(scratch, graph, modes, SBP_NO_PIPELINE),
                           .exposure = recipe->exposure};
    sbp_found found;
    sbp_block_cost *cost = NULL;
    if (sbp_layouts_solve(&found, scratch, space, &goal, NULL) == SBP_OK) {
        sbp_schedule schedule = sbp_schedule_lower(scratch, space, &found.layouts, NULL);
        int *block_of = SBP_NEW(scratch, int, graph->tensors.count);
        for (int p = 0; p < schedule.stage->parameters.count; p++) {
            const sbp_parameter_buffers *own = &schedule.stage->parameters.at[p];
            block_of[own->tensor] = schedule.buffers.at[own->stored].block;
        }
        if (space->request->cluster.device.overlap > 0)
            sbp_schedule_prefetch(&schedule, scratch);
        cost = SBP_NEW(arena, sbp_block_cost, graph->layers + 1 + sketch->sharings.count);
        double(*level_ns)[SBP_MAX_LEVELS] =
            sbp_alloc(scratch, (size_t)graph->layers + 1, sizeof *level_ns);
        add_times(cost, &schedule, block_of, level_ns);
        for (int b = 0; b <= graph->layers; b++)
            cost[b].busiest = busiest_share(level_ns[b]);
        add_memory(cost, &schedule, block_of, scratch);
        add_copies(cost + graph->layers + 1, &schedule, sketch->sharing_of);
    }
    sbp_arena_free(scratch);
    return cost;
}
