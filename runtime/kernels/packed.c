/* Kernels that take apart what one product made, or put it together. */
#include "libsbp/ops/attributes.h"
#include "runtime/kernels/kernels.h"

/* Between `width` columns of rows of `stride`, from column `first` on, and a matrix of their own.
 */
typedef struct {
    int64_t rows, stride, first, width;
} columns;

static void take_columns(const sbp_device *dev, void *part, const void *all, columns c)
{
    dev->move_rows(dev, &(sbp_row_move){.to = part,
                                        .from = sbp_elements_after(all, dev->dtype, c.first),
                                        .to_stride = c.width,
                                        .from_stride = c.stride,
                                        .width = c.width,
                                        .rows = c.rows,
                                        .terms = 1});
}

/* Each row of the part goes into `repeats` rows. */
static void put_columns(const sbp_device *dev, void *all, const void *part, columns c,
                        int64_t repeats)
{
    dev->move_rows(dev, &(sbp_row_move){.to = sbp_elements_after(all, dev->dtype, c.first),
                                        .from = part,
                                        .to_stride = c.stride,
                                        .from_stride = c.width,
                                        .width = c.width,
                                        .rows = c.rows,
                                        .terms = 1,
                                        .repeats = repeats});
}

/* The input is `rows` runs, each with an equal part of every output. An output that the loss does
 * not depend on has no gradient. */
static void deal_out(const sbp_device *dev, const sbp_call *call, int64_t rows, int outputs,
                     bool is_backward)
{
    int64_t elements = sbp_call_elements(call, 0);
    if (!elements)
        return;
    columns c = {.rows = rows, .stride = elements / rows};
    bool has_gaps = false;
    for (int o = 1; o <= outputs; o++)
        has_gaps |= is_backward && !SBP_GRADIENT(o);
    if (has_gaps)
        dev->zero(dev, SBP_GRADIENT(0), (size_t)(elements * sbp_dtype_bytes(dev->dtype)));
    for (int o = 1; o <= outputs; o++, c.first += c.width) {
        c.width = sbp_call_elements(call, o) / rows;
        if (!is_backward)
            take_columns(dev, SBP_DATA(o), SBP_DATA(0), c);
        else if (SBP_GRADIENT(o))
            put_columns(dev, SBP_GRADIENT(0), SBP_GRADIENT(o), c, 1);
    }
}

static void split(const sbp_device *dev, const sbp_call *call)
{
    deal_out(dev, call, sbp_call_rows(call, 1).rows, 2, false);
}

static void split_backward(const sbp_device *dev, const sbp_call *call)
{
    deal_out(dev, call, sbp_call_rows(call, 1).rows, 2, true);
}

/* Each run has one key head. */
static void split_heads(const sbp_device *dev, const sbp_call *call)
{
    deal_out(dev, call, sbp_call_rows(call, 2).rows, 3, false);
}

static void split_heads_backward(const sbp_device *dev, const sbp_call *call)
{
    deal_out(dev, call, sbp_call_rows(call, 2).rows, 3, true);
}

static columns head_part(const sbp_call *call, int input)
{
    const sbp_rows heads = sbp_call_rows(call, 2);
    return (columns){.rows = heads.rows,
                     .stride = heads.columns,
                     .first = input ? sbp_call_rows(call, 0).columns : 0,
                     .width = sbp_call_rows(call, input).columns};
}

static void extend_heads(const sbp_device *dev, const sbp_call *call)
{
    put_columns(dev, SBP_DATA(2), SBP_DATA(0), head_part(call, 0), 1);
    put_columns(dev, SBP_DATA(2), SBP_DATA(1), head_part(call, 1),
                call->operand[0].shard.shape.extent[2]);
}

static void extend_heads_backward(const sbp_device *dev, const sbp_call *call)
{
    const columns ends = head_part(call, 1);
    if (SBP_GRADIENT(0))
        take_columns(dev, SBP_GRADIENT(0), SBP_GRADIENT(2), head_part(call, 0));
    if (SBP_GRADIENT(1))
        dev->move_rows(dev, &(sbp_row_move){
                                .to = SBP_GRADIENT(1),
                                .from = sbp_elements_after(SBP_GRADIENT(2), dev->dtype, ends.first),
                                .to_stride = ends.width,
                                .from_stride = ends.stride,
                                .width = ends.width,
                                .rows = sbp_call_rows(call, 1).rows,
                                .terms = call->operand[0].shard.shape.extent[2]});
}

static sbp_glu glu_of(const sbp_call *call)
{
    static const sbp_activation activations[SBP_GLU_CLAMPED + 1] = {[SBP_GLU_SILU] = SBP_SILU,
                                                                    [SBP_GLU_GELU] = SBP_GELU,
                                                                    [SBP_GLU_GELU_NEW] =
                                                                        SBP_GELU_TANH,
                                                                    [SBP_GLU_RELU] = SBP_RELU,
                                                                    [SBP_GLU_RELU2] = SBP_RELU2};
    const sbp_rows out = sbp_call_rows(call, call->inputs);
    int function = (int)call->attr[SBP_GLU_FUNCTION];
    return (sbp_glu){.x = SBP_DATA(0),
                     .weights = call->inputs > 1 ? SBP_DATA(1) : NULL,
                     .rows = out.rows,
                     .units = out.columns,
                     .activation = activations[function],
                     .is_clamped = function == SBP_GLU_CLAMPED,
                     .limit = (float)call->attr[SBP_GLU_LIMIT],
                     .alpha = (float)call->attr[SBP_GLU_ALPHA]};
}

static void glu(const sbp_device *dev, const sbp_call *call)
{
    const sbp_glu units = glu_of(call);
    dev->glu(dev, SBP_DATA(call->inputs), &units);
}

static void glu_backward(const sbp_device *dev, const sbp_call *call)
{
    const sbp_glu units = glu_of(call);
    dev->glu_backward(dev, SBP_GRADIENT(0), call->inputs > 1 ? SBP_GRADIENT(1) : NULL,
                      SBP_GRADIENT(call->inputs), &units);
}

const sbp_kernel sbp_packed_kernels[] = {
    {SBP_KERNEL(split)},
    {SBP_KERNEL(split_heads)},
    {.op = "unpack", .forward = split_heads, .backward = split_heads_backward},
    {SBP_KERNEL(extend_heads)},
    {SBP_KERNEL(glu), .sparse = SBP_ALL_OR_NONE},
    {0},
};
