/* Ops that read or write at positions that a tensor of indices gives. A negative index counts from
 * the end. A lookup is a sum over the indexed dimension, so that may be split. */
#include "libsbp/ops/families.h"

static int64_t position_of(double index, int64_t extent)
{
    return fabs(index) <= (double)extent ? (int64_t)index + (index < 0 ? extent : 0) : -1;
}

/* Appends `count` dimensions of an input to the output, which is the last operand. `other`, unless
 * it is -1, is an input that has them too, at the same positions. */
static void carry(sbp_rule *rule, int input, int first, int count, int other)
{
    sbp_shape *out = &rule->shape[rule->inputs];
    for (int d = first; d < first + count; d++) {
        sbp_factor *factor =
            sbp_rule_add_factor(rule, rule->shape[input].extent[d], SBP_FACTOR_FREE);
        factor->dim[input] = d;
        if (other >= 0)
            factor->dim[other] = d;
        factor->dim[rule->inputs] = out->dims;
        out->extent[out->dims++] = factor->size;
    }
}

/* The table is input 0, and is indexed in `count` dimensions from `axis`. The first `dims` of the
 * indices' dimensions go to the output; the first `batch` of those are the table's too. */
static sbp_status bind_lookup(sbp_rule *rule, int axis, int64_t count, int batch, int dims,
                              sbp_error *err)
{
    const sbp_shape *table = &rule->shape[0];
    bool suits = batch <= sbp_min(axis, dims) && axis + count <= table->dims &&
                 table->dims - count + dims - batch <= SBP_MAX_DIMS;
    for (int d = 0; d < batch && suits; d++)
        suits = table->extent[d] == rule->shape[1].extent[d];
    if (!suits)
        return SBP_BAD_INPUT(err, "indices of shape %s do not suit a table of shape %s",
                             sbp_shape_text(&rule->shape[1]).text, sbp_shape_text(table).text);
    int rest = axis + (int)count;
    sbp_rule_add_output(rule, &(sbp_shape){0});
    carry(rule, 0, 0, batch, 1);
    carry(rule, 0, batch, axis - batch, -1);
    carry(rule, 1, batch, dims - batch, -1);
    carry(rule, 0, rest, table->dims - rest, -1);
    for (int d = axis; d < rest; d++)
        sbp_rule_add_factor(rule, table->extent[d], SBP_FACTOR_SUMMED)->dim[0] = d;
    return SBP_OK;
}

/* The place in the table of an element of `part`, which has the shape of such a lookup. */
static sbp_place look_up(const sbp_call *call, sbp_place part, int axis, int count, int batch,
                         int dims)
{
    const sbp_shape *table = &call->operand[0].whole.shape;
    sbp_place index = part;
    sbp_place place = part;
    for (int d = batch; d < dims; d++)
        index.at[d] = part.at[axis + d - batch];
    for (int k = 0; k < count; k++) {
        if (dims < SBP_MAX_DIMS)
            index.at[dims] = k;
        place.at[axis + k] =
            position_of(sbp_value_at(&call->operand[1], index), table->extent[axis + k]);
    }
    for (int d = axis + count; d < table->dims; d++)
        place.at[d] = part.at[d - count + dims - batch];
    return place;
}

static void gather(const sbp_call *call)
{
    int axis = sbp_axis(call->attr[0], &call->operand[0].whole.shape);
    for (int64_t i = 0; i < sbp_elements(call, 2); i++)
        sbp_values(call, 2)[i] = sbp_value_at(
            &call->operand[0], look_up(call, sbp_place_of(&call->operand[2], i), axis, 1,
                                       (int)call->attr[1], call->operand[1].whole.shape.dims));
}

SBP_BINDER(bind_gather)
{
    SBP_TRY(sbp_axis_check(attr[0], &rule->shape[0], err));
    return bind_lookup(rule, sbp_axis(attr[0], &rule->shape[0]), 1, (int)attr[1],
                       rule->shape[1].dims, err);
}

/* The indices' last dimension holds a position in several of the table's. */
static sbp_place look_up_nd(const sbp_call *call, int64_t index, int batch)
{
    const sbp_shape *indices = &call->operand[1].whole.shape;
    return look_up(call, sbp_place_of(&call->operand[2], index), batch,
                   (int)indices->extent[indices->dims - 1], batch, indices->dims - 1);
}

static void gather_nd(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_elements(call, 2); i++)
        sbp_values(call, 2)[i] =
            sbp_value_at(&call->operand[0], look_up_nd(call, i, (int)call->attr[0]));
}

SBP_BINDER(bind_gather_nd)
{
    const sbp_shape *indices = &rule->shape[1];
    SBP_TRY(sbp_axis_check(-1, indices, err));
    return bind_lookup(rule, (int)attr[0], indices->extent[indices->dims - 1], (int)attr[0],
                       indices->dims - 1, err);
}

/* The table, with the updates written or added where `find` puts them. */
static void scatter(const sbp_call *call, bool adds,
                    sbp_place (*find)(const sbp_call *call, int64_t index))
{
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        sbp_values(call, 3)[i] = sbp_values(call, 0)[i];
    for (int64_t i = 0; i < sbp_elements(call, 2); i++) {
        double *element = sbp_element_at(&call->operand[3], find(call, i));
        if (element && !adds)
            *element = 0;
        if (element)
            *element += sbp_values(call, 2)[i];
    }
}

static sbp_place find_nd(const sbp_call *call, int64_t index)
{
    return look_up_nd(call, index, 0);
}

static void scatter_nd(const sbp_call *call)
{
    scatter(call, call->attr[0] != 0, find_nd);
}

/* A rank takes the updates that fall into its part of the table. */
SBP_BINDER(bind_scatter_nd)
{
    sbp_rule lookup = {.inputs = 2, .shape = {rule->shape[0], rule->shape[1]}};
    SBP_TRY(bind_gather_nd(&lookup, NULL, NULL, (const double[]){0}, err));
    if (!sbp_shape_equal(&lookup.shape[2], &rule->shape[2]))
        return SBP_BAD_INPUT(err, "the updates have shape %s, and these indices need %s",
                             sbp_shape_text(&rule->shape[2]).text,
                             sbp_shape_text(&lookup.shape[2]).text);
    sbp_rule_add_output(rule, &rule->shape[0]);
    for (const sbp_factor *f = lookup.factor; f < lookup.factor + lookup.factors; f++)
        if (f->dim[0] >= 0) {
            sbp_factor *factor = sbp_rule_add_factor(rule, f->size, SBP_FACTOR_FREE);
            factor->dim[0] = factor->dim[3] = f->dim[0];
            factor->dim[2] = f->dim[2];
        }
    return SBP_OK;
}

/* Each index stands for its own position, but for the one along the axis. */
static sbp_place find_element(const sbp_call *call, int64_t index)
{
    const sbp_shape *table = &call->operand[0].whole.shape;
    int axis = sbp_axis(call->attr[0], table);
    sbp_place place = sbp_place_of(&call->operand[1], index);
    place.at[axis] = position_of(sbp_values(call, 1)[index], table->extent[axis]);
    return place;
}

static void gather_elements(const sbp_call *call)
{
    for (int64_t i = 0; i < sbp_elements(call, 2); i++)
        sbp_values(call, 2)[i] = sbp_value_at(&call->operand[0], find_element(call, i));
}

static void scatter_elements(const sbp_call *call)
{
    scatter(call, call->attr[1] != 0, find_element);
}

SBP_BINDER(bind_elements)
{
    const sbp_shape *shape = rule->shape;
    bool scatters = rule->inputs == 3;
    SBP_TRY(sbp_axis_check(attr[0], &shape[0], err));
    if (shape[0].dims != shape[1].dims || (scatters && !sbp_shape_equal(&shape[1], &shape[2])))
        return SBP_BAD_INPUT(err, "indices of shape %s do not suit the other inputs",
                             sbp_shape_text(&shape[1]).text);
    unsigned whole = 1U << sbp_axis(attr[0], &shape[0]);
    for (int d = 0; d < shape[0].dims; d++)
        whole |= (unsigned)(shape[0].extent[d] != shape[1].extent[d]) << d;
    sbp_rule_add_output(rule, &shape[!scatters]);
    sbp_rule_align(rule, whole);
    return SBP_OK;
}

/* values, ids. The transpose of a lookup: row r sums the values whose id is r. */
static void segment_sum(const sbp_call *call)
{
    const sbp_view *values = &call->operand[0];
    int dims = call->operand[1].whole.shape.dims;
    sbp_view_fill(&call->operand[2], 0);
    for (int64_t i = 0; i < sbp_view_elements(values); i++) {
        sbp_place from = sbp_place_of(values, i);
        double id = sbp_value_at(&call->operand[1], from);
        sbp_place place = {{id < 0 ? -1 : position_of(id, call->operand[2].whole.shape.extent[0])}};
        for (int d = dims; d < values->whole.shape.dims; d++)
            place.at[1 + d - dims] = from.at[d];
        double *element = sbp_element_at(&call->operand[2], place);
        if (element)
            *element += sbp_values(call, 0)[i];
    }
}

SBP_BINDER(bind_segment_sum)
{
    const sbp_shape *ids = &rule->shape[1];
    sbp_shape leading = rule->shape[0];
    leading.dims = (int)sbp_min(leading.dims, ids->dims);
    if (!sbp_shape_equal(&leading, ids) || rule->shape[0].dims - ids->dims >= SBP_MAX_DIMS)
        return SBP_BAD_INPUT(err, "the ids' shape, %s, must begin that of the values, %s",
                             sbp_shape_text(ids).text, sbp_shape_text(&rule->shape[0]).text);
    for (int d = 0; d < ids->dims; d++) {
        sbp_factor *factor = sbp_rule_add_factor(rule, ids->extent[d], SBP_FACTOR_SUMMED);
        factor->dim[0] = factor->dim[1] = d;
    }
    sbp_rule_add_output(rule, &(sbp_shape){1, {(int64_t)attr[0]}});
    sbp_rule_add_factor(rule, (int64_t)attr[0], SBP_FACTOR_FREE)->dim[2] = 0;
    carry(rule, 0, ids->dims, rule->shape[0].dims - ids->dims, -1);
    return SBP_OK;
}

/* type, depth, on, off. An index outside the depth gives a row that is all off. */
static void one_hot(const sbp_call *call)
{
    const sbp_view *out = &call->operand[1];
    for (int64_t i = 0; i < sbp_view_elements(out); i++) {
        sbp_place place = sbp_place_of(out, i);
        double own = (double)place.at[out->whole.shape.dims - 1];
        sbp_values(call, 1)[i] = call->attr[sbp_value_at(&call->operand[0], place) == own ? 2 : 3];
    }
}

SBP_BINDER(bind_one_hot)
{
    sbp_shape shape = rule->shape[0];
    if (shape.dims < SBP_MAX_DIMS)
        shape.extent[shape.dims++] = (int64_t)attr[1];
    return sbp_rule_bind(rule, text, &shape, err);
}

#define INDEXED .takes_any_type = true, .index_inputs = 2, .saved_inputs = 2
#define READ(function) SBP_OP(function, 2), INDEXED, .linear = 1, .gathered_inputs = 1
#define WRITE(function) SBP_OP(function, 3), INDEXED, .linear = 1 | 4, .linear_jointly = true
#define BATCH_DIMS SBP_ATTR("batch_dims", 0, 0, SBP_MAX_DIMS - 1)

const sbp_op_def sbp_indexing_ops[] = {
    {READ(gather), .attr = {SBP_AXIS("axis", 0), BATCH_DIMS}, .bind = bind_gather},
    {READ(gather_nd), .attr = {BATCH_DIMS}, .bind = bind_gather_nd},
    {READ(gather_elements), .attr = {SBP_AXIS("axis", 0)}, .bind = bind_elements},
    {WRITE(scatter_nd), .attr = {SBP_FLAG("adds")}, .bind = bind_scatter_nd},
    {WRITE(scatter_elements), .attr = {SBP_AXIS("axis", 0), SBP_FLAG("adds")},
     .bind = bind_elements},
    {SBP_OP(segment_sum, 2), INDEXED, .attr = {SBP_COUNTER("segments", 1, 1)},
     .bind = bind_segment_sum, .linear = 1, .flops_each = 1},
    {SBP_OP(one_hot, 1),
     .attr = {{.name = "type", .most = SBP_DTYPES - 1},
              SBP_COUNTER("depth", 2, 1),
              SBP_REAL("on", 1),
              SBP_REAL("off", 0)},
     .words = {sbp_dtype_words}, .rule = {.text = "...->...v"}, .bind = bind_one_hot,
     .index_inputs = 1, .constant_outputs = 1, .converts = true},
    {0},
};
