/* Adafactor under any layout. A rank keeps the moments of the rows and the columns that its shard
 * has. Its first pass leaves a term of each new moment in its place, and an all-reduce along the
 * axes that split the other dimension completes it. The sums over whole parameters go over the
 * whole mesh. All that is summed along the same axes lies side by side, so a stage makes a few
 * small all-reduces in a step, however many parameters it has. */
#include <assert.h>

#include "planner/schedule/lowering.h"

static_assert(SBP_SLOT_UPDATE_SQUARES < SBP_SLOT_GRADIENTS,
              "its slots are among an op's operands'");

sbp_moment_form sbp_factor_of(const sbp_shape *shape, const sbp_layout *layout, bool of_rows)
{
    sbp_moment_form form = {.shape = *shape, .layout = *layout};
    if (shape->dims < 2)
        return form;
    int missing = shape->dims - (of_rows ? 1 : 2);
    form.summed_axes = sbp_layout_axes(layout, missing);
    form.shape.dims--;
    form.shape.extent[form.shape.dims - 1] = shape->extent[shape->dims - (of_rows ? 2 : 1)];
    form.shape.extent[form.shape.dims] = 0;
    for (int a = 0; a < layout->axes; a++)
        if (sbp_has(form.summed_axes, a))
            form.layout.on[a] = SBP_BROADCAST;
        else if (sbp_has(sbp_layout_axes(layout, missing + 1), a))
            form.layout.on[a]--;
    return form;
}

int64_t sbp_factor_matrices(const sbp_shape *shape)
{
    int64_t count = 1;
    for (int d = 0; d < shape->dims - 2; d++)
        count *= shape->extent[d];
    return count;
}

int64_t sbp_factor_elements(const sbp_tensor *tensor, const sbp_mesh *mesh,
                            const sbp_layout *layout, bool of_rows)
{
    const sbp_moment_form form = sbp_factor_of(&tensor->shape, layout, of_rows);
    const sbp_shard largest = sbp_shard_of(&form.shape, mesh, &form.layout, 0);
    return sbp_shape_elements(&largest.shape);
}

static const sbp_layout *state_of(const sbp_lowering *l, int t)
{
    return &l->layouts->tensor[t][SBP_AT_STATE];
}

static int lasting(sbp_lowering *l, int64_t floats)
{
    return sbp_lower_buffer(l, floats, SBP_FP32, SBP_USE_OPTIMIZER);
}

void sbp_adafactor_parameter(sbp_lowering *l, int t, sbp_parameter_buffers *own)
{
    const sbp_tensor *tensor = &l->graph->tensors.at[t];
    own->moments = lasting(l, sbp_factor_elements(tensor, l->mesh, state_of(l, t), false));
    if (tensor->shape.dims > 1)
        own->row_moments = lasting(l, sbp_factor_elements(tensor, l->mesh, state_of(l, t), true));
    own->sums = lasting(l, 2 * sbp_factor_matrices(&tensor->shape));
    own->update_squares = lasting(l, sbp_factor_matrices(&tensor->shape));
}

sbp_instruction *sbp_adafactor_pass_of(sbp_lowering *l, sbp_action action, sbp_pass pass, int t)
{
    const sbp_parameter_buffers *own = sbp_lower_own(l, t);
    sbp_instruction *made = sbp_lower_pass(
        l, action, pass, t, (sbp_resident){l->holding[t].reduced, *state_of(l, t)}, own->master);
    made->buffer[SBP_SLOT_OTHER] = own->moments;
    made->buffer[SBP_SLOT_ROWS] = own->row_moments;
    made->buffer[SBP_SLOT_SUMS] = own->sums;
    made->buffer[SBP_SLOT_UPDATE_SQUARES] = own->update_squares;
    return made;
}

/* Buffers that one all-reduce sums. */
typedef struct {
    unsigned axes;
    int buffer;
} pool;

typedef SBP_LIST(pool) pools;

static void add_to_pool(sbp_lowering *l, pools *all, int buffer, unsigned axes)
{
    for (int a = 0; a < l->mesh->axes; a++)
        if (l->mesh->size[a] == 1)
            axes &= ~(1U << a);
    if (buffer == SBP_NONE || !axes)
        return;
    int p = 0;
    while (p < all->count && all->at[p].axes != axes)
        p++;
    if (p == all->count)
        *SBP_PUSH(l->scratch, *all) = (pool){.axes = axes, .buffer = lasting(l, 0)};
    sbp_buffer *whole = &l->out.buffers.at[all->at[p].buffer];
    sbp_buffer *part = &l->out.buffers.at[buffer];
    part->within = all->at[p].buffer;
    part->offset_bytes = whole->size_bytes;
    whole->size_bytes += sbp_buffer_padded_bytes(part);
    whole->is_bucket = true;
}

/* The solver leaves these out. */
static void sum_pools(sbp_lowering *l, const pools *all)
{
    l->block = 0;
    for (const pool *p = all->at; p < SBP_END(*all); p++) {
        int64_t floats = l->out.buffers.at[p->buffer].size_bytes / (int64_t)sizeof(float);
        sbp_flight sum = {.tensor = SBP_NONE,
                          .route = sbp_space_sum_route(l->space, floats, p->axes),
                          .buffer = p->buffer,
                          .into = SBP_NONE,
                          .expendable = true};
        l->out.overcharged_ns -= sum.route->ns;
        sbp_lower_start(l, &sum);
        sbp_lower_finish(l, &sum);
    }
}

static void pass_over_all(sbp_lowering *l, sbp_action action, sbp_pass pass)
{
    for (const sbp_parameter_buffers *own = l->stage->parameters.at;
         own < SBP_END(l->stage->parameters); own++) {
        l->block = l->out.buffers.at[own->stored].block;
        if (own->master >= 0)
            sbp_adafactor_pass_of(l, action, pass, own->tensor);
    }
}

void sbp_adafactor_prepare_updates(sbp_lowering *l)
{
    unsigned all_axes = (1U << l->mesh->axes) - 1;
    pools first = {0};
    pools second = {0};
    for (const sbp_parameter_buffers *own = l->stage->parameters.at;
         own < SBP_END(l->stage->parameters); own++) {
        const sbp_shape *shape = &l->graph->tensors.at[own->tensor].shape;
        const sbp_layout *state = state_of(l, own->tensor);
        add_to_pool(l, &first, own->moments, sbp_factor_of(shape, state, false).summed_axes);
        add_to_pool(l, &first, own->row_moments, sbp_factor_of(shape, state, true).summed_axes);
        add_to_pool(l, &first, own->sums, all_axes);
        add_to_pool(l, &second, own->update_squares, all_axes);
    }
    pass_over_all(l, SBP_DO_FACTOR, SBP_PASS_FACTOR);
    sum_pools(l, &first);
    pass_over_all(l, SBP_DO_MEASURE, SBP_PASS_MEASURE);
    sum_pools(l, &second);
}
