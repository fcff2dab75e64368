/* Attention, and what gives it positions. */
#include "libsbp/ops/attention.h"
#include "libsbp/ops/attributes.h"
#include "runtime/kernels/kernels.h"

static sbp_attention attention_of(const sbp_call *call, bool is_backward)
{
    const sbp_view *q = &call->operand[SBP_ATTENTION_Q];
    const sbp_view *k = &call->operand[SBP_ATTENTION_K];
    const sbp_view *v = &call->operand[SBP_ATTENTION_V];
    const sbp_view *last = &call->operand[SBP_ATTENTION_BIAS];
    const sbp_view *output = &call->operand[call->inputs];
    const double *attr = call->attr;
    bool has_bias = last != output && last->shard.shape.dims == 2;
    bool has_sinks = last != output && !has_bias;
    const sbp_gradient of_last = sbp_call_gradient(call, SBP_ATTENTION_BIAS);
    return (sbp_attention){
        .q = q->data,
        .k = k->data,
        .v = v->data,
        .bias = has_bias ? last->data : NULL,
        .sinks = has_sinks ? last->data : NULL,
        .query_segments = SBP_DATA(SBP_ATTENTION_Q_SEGMENTS),
        .key_segments = SBP_DATA(SBP_ATTENTION_K_SEGMENTS),
        .output = output->data,
        .log_sum = output[1].data,
        .output_gradient = is_backward ? output->gradient : NULL,
        .q_gradient = q->gradient,
        .k_gradient = k->gradient,
        .v_gradient = v->gradient,
        .bias_gradient = has_bias && is_backward ? of_last : (sbp_gradient){0},
        .sinks_gradient = has_sinks && is_backward ? of_last : (sbp_gradient){0},
        .scratch = call->scratch,
        .samples = q->shard.shape.extent[0],
        .queries = q->shard.shape.extent[1],
        .keys = k->shard.shape.extent[1],
        .heads = q->shard.shape.extent[2],
        .key_heads = k->shard.shape.extent[2],
        .depth = q->shard.shape.extent[3],
        .value_depth = v->shard.shape.extent[3],
        .first_sample = q->shard.start[0],
        .first_query = q->shard.start[1],
        .first_head = q->shard.start[2],
        .all_queries = q->whole.shape.extent[1],
        .all_heads = q->whole.shape.extent[2],
        .group = q->whole.shape.extent[2] / k->whole.shape.extent[2],
        .first_key_head = k->shard.start[2],
        .causal = attr[SBP_ATTENTION_CAUSAL] != 0,
        .window = (int64_t)attr[SBP_ATTENTION_WINDOW],
        .cap = (float)attr[SBP_ATTENTION_CAP],
        .alibi = (float)attr[SBP_ATTENTION_ALIBI],
        .scale = (float)attr[SBP_ATTENTION_SCALE],
        .dropout = {call->random_key, call->is_evaluating ? 0 : attr[SBP_ATTENTION_DROPOUT]}};
}

/* A sequence that was dealt out in another order. A sample's keys are put back in their true order,
 * and each run of queries whose positions follow each other is then a call of its own. */
typedef struct {
    const sbp_device *dev;
    const int32_t *order;
    sbp_attention all;
    sbp_attention run; /* whose keys' operands are in scratch memory */
} dealt;

static void *carve(float **scratch, int64_t floats)
{
    float *part = *scratch;
    *scratch += (floats / SBP_ATTENTION_ALIGNMENT + 1) * SBP_ATTENTION_ALIGNMENT;
    return part;
}

static dealt dealt_of(const sbp_device *dev, const sbp_call *call, const sbp_attention *all)
{
    dealt d = {.dev = dev, .order = call->order, .all = *all, .run = *all};
    int64_t rows = all->keys * all->key_heads;
    float *scratch = all->scratch;
    d.run.samples = 1;
    d.run.k = carve(&scratch, rows * all->depth);
    d.run.v = carve(&scratch, rows * all->value_depth);
    d.run.key_segments = carve(&scratch, all->keys);
    d.run.k_gradient = all->k_gradient ? carve(&scratch, rows * all->depth) : NULL;
    d.run.v_gradient = all->v_gradient ? carve(&scratch, rows * all->value_depth) : NULL;
    d.run.scratch = scratch;
    return d;
}

static void put_in_order(const dealt *d, const sbp_device *dev, const void *to, const void *from,
                         int64_t sample, int64_t width)
{
    dev->move_rows(dev, &(sbp_row_move){.to = (void *)to,
                                        .from = sbp_elements_after(from, dev->dtype,
                                                                   sample * d->all.keys * width),
                                        .to_stride = width,
                                        .from_stride = width,
                                        .width = width,
                                        .rows = d->all.keys,
                                        .terms = 1,
                                        .targets = d->order});
}

static void deal_back(const dealt *d, void *to, const void *from, int64_t sample, int64_t width,
                      bool adds)
{
    if (to)
        d->dev->move_rows(d->dev,
                          &(sbp_row_move){.to = sbp_elements_after(to, d->dev->dtype,
                                                                   sample * d->all.keys * width),
                                          .from = from,
                                          .to_stride = width,
                                          .from_stride = width,
                                          .width = width,
                                          .rows = d->all.keys,
                                          .terms = 1,
                                          .sources = d->order,
                                          .adds = adds});
}

/* Only backward reads `log_sum`, so each run has it in a block of its own. */
static void attend_run(dealt *d, int64_t sample, int64_t first, int64_t count)
{
    const sbp_attention *all = &d->all;
    sbp_attention *run = &d->run;
    sbp_dtype dtype = d->dev->dtype;
    int64_t row = sample * all->queries + first;
    run->queries = count;
    run->first_sample = all->first_sample + sample;
    run->first_query = d->order[all->first_query + first];
    run->query_segments = all->query_segments + row;
    run->log_sum = all->log_sum + row * all->heads;
    run->q = sbp_elements_after(all->q, dtype, row * all->heads * all->depth);
    run->q_gradient = sbp_elements_after(all->q_gradient, dtype, row * all->heads * all->depth);
    run->output = sbp_elements_after(all->output, dtype, row * all->heads * all->value_depth);
    run->output_gradient =
        sbp_elements_after(all->output_gradient, dtype, row * all->heads * all->value_depth);
    d->dev->attention(d->dev, run);
    if (!all->output_gradient)
        return;
    run->bias_gradient.adds = run->sinks_gradient.adds = true;
    deal_back(d, all->k_gradient, run->k_gradient, sample, all->key_heads * all->depth, first > 0);
    deal_back(d, all->v_gradient, run->v_gradient, sample, all->key_heads * all->value_depth,
              first > 0);
}

static void attend(const sbp_device *dev, const sbp_call *call, bool is_backward)
{
    const sbp_attention all = attention_of(call, is_backward);
    if (!call->order || !all.samples || !all.queries) {
        dev->attention(dev, &all);
        return;
    }
    dealt d = dealt_of(dev, call, &all);
    const int32_t *position = call->order + all.first_query;
    for (int64_t s = 0; s < all.samples; s++) {
        put_in_order(&d, dev, d.run.k, all.k, s, all.key_heads * all.depth);
        put_in_order(&d, dev, d.run.v, all.v, s, all.key_heads * all.value_depth);
        put_in_order(&d, dev->of_type[SBP_FP32], d.run.key_segments, all.key_segments, s, 1);
        for (int64_t first = 0, stop = 1; first < all.queries; first = stop++) {
            while (stop < all.queries && position[stop] == position[stop - 1] + 1)
                stop++;
            attend_run(&d, s, first, stop - first);
        }
    }
}

static void attention(const sbp_device *dev, const sbp_call *call)
{
    attend(dev, call, false);
}

static void attention_backward(const sbp_device *dev, const sbp_call *call)
{
    attend(dev, call, true);
}

static bool has_no_chunks(const sbp_rule *rule, const double *attr)
{
    (void)rule;
    return attr[SBP_ATTENTION_CHUNK] == 0;
}

static void turn(const sbp_device *dev, const sbp_call *call, bool turns_back)
{
    const sbp_shard *x = &call->operand[0].shard;
    sbp_rotary r = {.samples = x->shape.extent[0],
                    .positions = x->shape.extent[1],
                    .heads = x->shape.extent[2],
                    .depth = x->shape.extent[3],
                    .first = (int64_t)call->attr[SBP_ROTARY_FIRST],
                    .pairs = sbp_rotary_depth(call->attr, x->shape.extent[3]) / 2,
                    .first_position = x->start[1],
                    .order = call->order,
                    .is_interleaved = call->attr[SBP_ROTARY_INTERLEAVED] != 0,
                    .turns_back = turns_back,
                    .gain = (float)call->attr[SBP_ROTARY_GAIN]};
    for (int64_t p = 0; p < r.pairs; p++)
        r.frequency[p] = (float)sbp_rotary_frequency(call, p, r.pairs);
    dev->rotary(dev, turns_back ? SBP_GRADIENT(0) : SBP_DATA(1),
                turns_back ? SBP_GRADIENT(1) : SBP_DATA(0), &r);
}

static void rotary(const sbp_device *dev, const sbp_call *call)
{
    turn(dev, call, false);
}

static void rotary_backward(const sbp_device *dev, const sbp_call *call)
{
    turn(dev, call, true);
}

static bool has_few_pairs(const sbp_rule *rule, const double *attr)
{
    return sbp_rotary_depth(attr, rule->shape[0].extent[3]) / 2 <= SBP_MOST_ROTARY_PAIRS;
}

static sbp_position_bias bias_range(const sbp_call *call)
{
    const sbp_view *table = &call->operand[0];
    const sbp_view *bias = &call->operand[1];
    return (sbp_position_bias){.heads = table->shard.shape.extent[1],
                               .first_bucket = table->shard.start[0],
                               .buckets = table->shard.shape.extent[0],
                               .first_offset =
                                   bias->shard.start[1] - bias->whole.shape.extent[1] / 2,
                               .offsets = bias->shard.shape.extent[1],
                               .all_buckets = table->whole.shape.extent[0],
                               .max_distance = (int64_t)call->attr[SBP_BIAS_MAX_DISTANCE],
                               .bidirectional = call->attr[SBP_BIAS_BIDIRECTIONAL] != 0};
}

static void relative_bias(const sbp_device *dev, const sbp_call *call)
{
    sbp_position_bias range = bias_range(call);
    dev->position_bias(dev, SBP_DATA(1), SBP_DATA(0), &range);
}

static void relative_bias_backward(const sbp_device *dev, const sbp_call *call)
{
    sbp_position_bias range = bias_range(call);
    dev->position_bias_backward(dev, SBP_GRADIENT(0), SBP_GRADIENT(1), &range);
}

const sbp_kernel sbp_attention_kernels[] = {
    {SBP_KERNEL(attention), .takes = has_no_chunks},
    {SBP_KERNEL(rotary), .takes = has_few_pairs},
    {SBP_KERNEL(relative_bias)},
    {0},
};
