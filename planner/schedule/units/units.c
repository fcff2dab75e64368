/* The units of a chunk, and the buffers that their parameters have for the whole run. */
#include "planner/schedule/units/units.h"

/* Tensor parallelism leaves some parameters whole, and no framework shards those along its axes. */
static unsigned copy_axes(const sbp_lowering *l, int t)
{
    bool is_experts = l->graph->tensors.at[t].role[0] == SBP_ROLE_EXPERT;
    unsigned axes = sbp_layout_axes(sbp_layout_in_use(l, t), SBP_BROADCAST);
    for (int a = 0; a < l->mesh->axes; a++)
        if (l->mesh->size[a] == 1 || (!is_experts && sbp_has(l->tensor_axes, a)))
            axes &= ~(1U << a);
    return axes;
}

static unsigned shard_axes(const sbp_lowering *l, int t)
{
    const sbp_layout *state = &l->layouts->tensor[t][SBP_AT_STATE];
    if (!l->flow->tensor[t].is_trained)
        state = &l->layouts->tensor[t][SBP_AT_SOURCE];
    return copy_axes(l, t) & ~sbp_layout_axes(state, SBP_BROADCAST);
}

/* FSDP2 shards a parameter's first dimension, which it pads. So 16 experts on 64 devices take the
 * room and the traffic of 64, unless the framework then takes their second. */
static int64_t padded_elements(const sbp_lowering *l, int t)
{
    const sbp_tensor *tensor = &l->graph->tensors.at[t];
    int64_t elements = sbp_elements_in_use(l, t);
    int64_t parts = sbp_group_size(l->mesh, shard_axes(l, t));
    const sbp_shape local = sbp_largest_shard(&tensor->shape, l->mesh, sbp_layout_in_use(l, t));
    if (!l->runtime->is_fsdp2 || !local.dims || !elements)
        return elements;
    bool is_turned = l->runtime->turns_few_experts && tensor->role[0] == SBP_ROLE_EXPERT &&
                     local.dims > 2 && local.extent[0] < parts;
    int64_t rows = local.extent[is_turned];
    return elements / rows * ((rows + parts - 1) / parts * parts);
}

void sbp_units_prepare(sbp_lowering *l)
{
    for (int o = 0; o < l->graph->ops.count; o++) {
        const sbp_op *op = &l->graph->ops.at[o];
        for (int i = 0; i < op->rule->inputs; i++) {
            const sbp_tensor *tensor = &l->graph->tensors.at[op->tensor[i]];
            const sbp_layout *layout = &l->layouts->op[o].layout[i];
            if (tensor->kind != SBP_TENSOR_PARAMETER)
                continue;
            l->holding[op->tensor[i]].in_use = *layout;
            l->holding[op->tensor[i]].is_tied |=
                l->holding[op->tensor[i]].is_used && l->holding[op->tensor[i]].block != op->block;
            l->holding[op->tensor[i]].is_used = true;
            l->holding[op->tensor[i]].block = op->block;
            l->holding[op->tensor[i]].is_fp8 |= op->is_fp8;
            if (op->def->unit == SBP_UNIT_MATMUL && tensor->role[0] != SBP_ROLE_EXPERT)
                l->tensor_axes |= ~sbp_layout_axes(layout, SBP_BROADCAST);
            l->splits_context |= op->def->unit == SBP_UNIT_MATMUL && op->rule->shape[0].dims == 3 &&
                                 sbp_layout_axes(&l->layouts->op[o].layout[0], 1);
        }
    }
}

static int lasting(sbp_lowering *l, int64_t bytes, sbp_use use)
{
    return bytes ? sbp_lower_buffer(l, bytes, SBP_BYTES, use) : SBP_NONE;
}

void sbp_units_parameter(sbp_lowering *l, int t, sbp_parameter_buffers *own)
{
    const sbp_runtime *runtime = l->runtime;
    sbp_dtype dtype = l->graph->tensors.at[t].dtype;
    bool is_trained = l->flow->tensor[t].is_trained;
    int64_t whole = padded_elements(l, t);
    int64_t shard = sbp_shard_elements(l, whole, shard_axes(l, t));
    int64_t width = sbp_dtype_bytes(dtype);
    int block = l->holding[t].block;
    int64_t stored = sbp_keeps_weights_whole(l, block) ? whole * width
                     : runtime->is_fsdp2               ? 0
                                                       : shard * width;
    if (runtime->is_fsdp2)
        stored += shard * (is_trained || runtime->stores_frozen_fp32 ? 4 : width);
    if (l->holding[t].is_fp8 && sbp_keeps_weights_whole(l, block))
        stored += whole * runtime->fp8_weight_copies;
    own->stored = lasting(l, stored, SBP_USE_WEIGHTS);
    if (l->holding[t].index == 0)
        lasting(l, runtime->bucket_elements[l->layouts->zero] * width, SBP_USE_GRADIENTS);
    if (!is_trained)
        return;
    bool is_late = runtime->is_fsdp2 && sbp_lower_request(l)->accumulation == 1;
    int64_t gradients = sbp_keeps_gradients_whole(l, block) ? whole : is_late ? 0 : shard;
    if (runtime->gathers_tied_twice && l->holding[t].is_tied)
        gradients *= 2; /* each module's is a view of its own reduction */
    bool is_master = runtime->is_fsdp2 || dtype == SBP_FP32;
    own->gradient =
        lasting(l, gradients * sbp_dtype_bytes(sbp_gradient_type(l, dtype)), SBP_USE_GRADIENTS);
    own->master = is_master ? own->stored : lasting(l, 4 * shard, SBP_USE_OPTIMIZER);
    own->moments = lasting(l, 8 * shard, SBP_USE_OPTIMIZER);
}

static void add_to_unit(sbp_lowering *l, sbp_parameter_unit *unit, int t)
{
    unsigned shards = shard_axes(l, t);
    unsigned replicas = copy_axes(l, t) & ~shards;
    sbp_parameter_group *group = unit->groups.at;
    while (group < SBP_END(unit->groups) &&
           (group->shards != shards || group->replicas != replicas))
        group++;
    if (group == SBP_END(unit->groups)) {
        group = SBP_PUSH(l->scratch, unit->groups);
        *group = (sbp_parameter_group){.shards = shards,
                                       .replicas = replicas,
                                       .dtype = l->graph->tensors.at[t].dtype,
                                       .weights = SBP_NONE};
    }
    int64_t elements = padded_elements(l, t);
    group->elements += elements;
    group->trained += l->flow->tensor[t].is_trained ? elements : 0;
    *SBP_PUSH(l->scratch, group->tensors) = t;
    l->holding[t].unit = unit;
    l->holding[t].group = (int)(group - unit->groups.at);
    l->holding[t].unit_chunk = l->chunk;
}

/* A parameter belongs to the first unit that uses it, which stays if a later one does too. */
void sbp_units_of_chunk(sbp_lowering *l)
{
    const sbp_op *ops = l->graph->ops.at;
    int first = l->first_op[l->chunk];
    int stop = l->first_op[l->chunk + 1];
    l->units =
        SBP_NEW(l->scratch, sbp_parameter_unit, 2 * (ops[stop - 1].block - ops[first].block + 1));
    l->unit_count = 0;
    for (int o = first; o < stop; o++) {
        if (o == first || ops[o - 1].block != ops[o].block || ops[o - 1].layer != ops[o].layer)
            l->units[l->unit_count++] = (sbp_parameter_unit){
                .block = ops[o].block,
                .first = o,
                .stays = l->layouts->zero == 2 || ops[o].block == l->graph->layers ||
                         (o == 0 && ops[o].layer < 0 && l->runtime->keeps_embedding)};
        sbp_parameter_unit *unit = &l->units[l->unit_count - 1];
        unit->stop = o + 1;
        for (int i = 0; i < ops[o].rule->inputs; i++) {
            int t = ops[o].tensor[i];
            if (l->graph->tensors.at[t].kind != SBP_TENSOR_PARAMETER)
                continue;
            if (!l->holding[t].unit || l->holding[t].unit_chunk != l->chunk)
                add_to_unit(l, unit, t);
            if (l->holding[t].unit == unit)
                continue;
            l->holding[t].unit->stays = true;
            if (l->runtime->gathers_tied_twice)
                sbp_group_of(l, t)->elements += sbp_elements_in_use(l, t);
        }
    }
}
