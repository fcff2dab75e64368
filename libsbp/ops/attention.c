/* Attention, and T5's position bias.
 *
 * The bias depends only on key position minus query position, so it is kept as (heads, offsets)
 * and never spread out to (heads, queries, keys). */
#include "libsbp/ops/attention.h"

#include <float.h>
#include <inttypes.h>

#include "libsbp/base/random.h"
#include "libsbp/ops/families.h"

int64_t sbp_relative_bucket(int64_t offset, bool bidirectional, int64_t buckets,
                            int64_t max_distance)
{
    int64_t first = 0;
    if (bidirectional) {
        buckets /= 2;
        first = offset > 0 ? buckets : 0;
    }
    int64_t distance = offset < 0 ? -offset : bidirectional ? offset : 0;
    int64_t exact = buckets / 2;
    if (distance < exact)
        return first + distance;
    /* In float, as transformers does it: rounding decides the distances on a bucket's edge. */
    float share =
        logf((float)distance / (float)exact) / (float)log((double)max_distance / (double)exact);
    return first + sbp_min(buckets - 1, exact + (int64_t)(share * (float)(buckets - exact)));
}

/* table (buckets, heads) -> (heads, offsets), with offset 0 in the middle. */
static void relative_bias(const sbp_call *call)
{
    const sbp_view *table = &call->operand[0];
    const sbp_view *out = &call->operand[1];
    int64_t offsets = sbp_extent(call, 1, 1);
    for (int64_t i = 0; i < sbp_view_elements(out); i++) {
        int64_t offset = out->shard.start[1] + i % offsets - out->whole.shape.extent[1] / 2;
        int64_t row = sbp_relative_bucket(offset, call->attr[SBP_BIAS_BIDIRECTIONAL] != 0,
                                          table->whole.shape.extent[0],
                                          (int64_t)call->attr[SBP_BIAS_MAX_DISTANCE]) -
                      table->shard.start[0];
        bool held = row >= 0 && row < sbp_extent(call, 0, 0);
        sbp_values(call, 1)[i] =
            held ? sbp_values(call, 0)[row * sbp_extent(call, 0, 1) + i / offsets] : 0;
    }
}

SBP_BINDER(bind_relative_bias)
{
    SBP_TRY(sbp_rule_bind(rule, text, to, err));
    int64_t exact = rule->shape[0].extent[0] / (attr[SBP_BIAS_BIDIRECTIONAL] != 0 ? 4 : 2);
    if (exact < 1 || (int64_t)attr[SBP_BIAS_MAX_DISTANCE] <= exact)
        return SBP_BAD_INPUT(err,
                             "%" PRId64 " buckets do not suit a maximum distance of %.0f; use at "
                             "least 4 buckets, and a distance above half their number",
                             rule->shape[0].extent[0], attr[SBP_BIAS_MAX_DISTANCE]);
    return SBP_OK;
}

/* One query of one head of one sample, by local indices. */
typedef struct {
    int64_t b, q, h;
} query;

/* Where the query's row starts, in the queries or in the output. */
static double *query_row(const sbp_call *call, int operand, query at)
{
    const int64_t *extent = call->operand[operand].shard.shape.extent;
    return sbp_values(call, operand) + ((at.b * extent[1] + at.q) * extent[2] + at.h) * extent[3];
}

/* Where key or value `k` starts, in the head that the query's group shares. */
static const double *key_row(const sbp_call *call, int operand, query at, int64_t k)
{
    const sbp_view *queries = &call->operand[SBP_ATTENTION_Q];
    const sbp_view *keys = &call->operand[operand];
    const int64_t *extent = keys->shard.shape.extent;
    int64_t group = queries->whole.shape.extent[2] / keys->whole.shape.extent[2];
    int64_t head = (queries->shard.start[2] + at.h) / group - keys->shard.start[2];
    return sbp_values(call, operand) + ((at.b * extent[1] + k) * extent[2] + head) * extent[3];
}

static sbp_attention_mask mask_of(const double *attr)
{
    return (sbp_attention_mask){.causality = (sbp_causality)ceil(attr[SBP_ATTENTION_CAUSAL]),
                                .window = (int64_t)attr[SBP_ATTENTION_WINDOW],
                                .chunk = (int64_t)attr[SBP_ATTENTION_CHUNK]};
}

double sbp_attention_shaped(double score, double cap, double alibi, int64_t head, int64_t heads,
                            int64_t offset)
{
    if (cap > 0)
        score = cap * tanh(score / cap);
    return alibi > 0 ? score + alibi * sbp_alibi_slope(head, heads) * (double)offset : score;
}

/* The last input, if it has so many dimensions: 2 for a bias, and 1 for sinks. */
static const double *last_input(const sbp_call *call, int dims)
{
    return call->inputs > SBP_ATTENTION_BIAS &&
                   call->operand[SBP_ATTENTION_BIAS].shard.shape.dims == dims
               ? sbp_values(call, SBP_ATTENTION_BIAS)
               : NULL;
}

/* -inf for a key that the query does not see. Masks select, and are never added. */
static double score(const sbp_call *call, query at, int64_t k)
{
    const sbp_view *queries = &call->operand[SBP_ATTENTION_Q];
    const int64_t *extent = queries->shard.shape.extent;
    const double *attr = call->attr;
    int64_t keys = sbp_extent(call, SBP_ATTENTION_K, 1);
    int64_t position = queries->shard.start[1] + at.q;
    double segment = sbp_values(call, SBP_ATTENTION_Q_SEGMENTS)[at.b * extent[1] + at.q];
    if (segment == 0 || segment != sbp_values(call, SBP_ATTENTION_K_SEGMENTS)[at.b * keys + k] ||
        sbp_attention_hides(mask_of(attr), position, k))
        return -INFINITY;
    const double *q = query_row(call, SBP_ATTENTION_Q, at);
    const double *key = key_row(call, SBP_ATTENTION_K, at, k);
    double sum = 0;
    for (int64_t d = 0; d < extent[3]; d++)
        sum += q[d] * key[d];
    sum = sbp_attention_shaped(sum * attr[SBP_ATTENTION_SCALE], attr[SBP_ATTENTION_CAP],
                               attr[SBP_ATTENTION_ALIBI], queries->shard.start[2] + at.h,
                               queries->whole.shape.extent[2], k - position);
    const double *bias = last_input(call, 2);
    if (bias)
        sum += bias[at.h * sbp_extent(call, SBP_ATTENTION_BIAS, 1) + k - position +
                    queries->whole.shape.extent[1] - 1];
    return sum;
}

/* A sink is the score of one more key, which has no value. */
static void attend(const sbp_call *call, query at)
{
    const sbp_view *queries = &call->operand[SBP_ATTENTION_Q];
    const int64_t *extent = queries->shard.shape.extent;
    const int64_t *start = queries->shard.start;
    const int64_t *whole = queries->whole.shape.extent;
    const double *sinks = last_input(call, 1);
    int64_t keys = sbp_extent(call, SBP_ATTENTION_K, 1);
    int64_t depth = sbp_extent(call, SBP_ATTENTION_V, 3);
    double max = sinks ? sinks[at.h] : -DBL_MAX;
    for (int64_t k = 0; k < keys; k++)
        max = fmax(max, score(call, at, k));
    double total = sinks ? exp(sinks[at.h] - max) : 0;
    for (int64_t k = 0; k < keys; k++)
        total += exp(score(call, at, k) - max);
    double log_sum = total > 0 ? max + log(total) : 0;
    sbp_values(call, call->inputs + 1)[(at.b * extent[2] + at.h) * extent[1] + at.q] = log_sum;

    double *out = query_row(call, call->inputs, at);
    int64_t row = ((start[0] + at.b) * whole[2] + start[2] + at.h) * whole[1] + start[1] + at.q;
    for (int64_t d = 0; d < depth; d++)
        out[d] = 0;
    for (int64_t k = 0; k < keys; k++) {
        const double *value = key_row(call, SBP_ATTENTION_V, at, k);
        double weight =
            exp(score(call, at, k) - log_sum) *
            sbp_dropout_factor(call->random_key, row * keys + k, call->attr[SBP_ATTENTION_DROPOUT]);
        for (int64_t d = 0; d < depth; d++)
            out[d] += weight * value[d];
    }
}

/* A query sees the keys of its own segment. Segment 0 is padding: it sees none, and gives zeros. */
static void attention(const sbp_call *call)
{
    for (int64_t b = 0; b < sbp_extent(call, SBP_ATTENTION_Q, 0); b++)
        for (int64_t q = 0; q < sbp_extent(call, SBP_ATTENTION_Q, 1); q++)
            for (int64_t h = 0; h < sbp_extent(call, SBP_ATTENTION_Q, 2); h++)
                attend(call, (query){.b = b, .q = q, .h = h});
}

static int factor_at(const sbp_rule *rule, int operand, int dim)
{
    int f = 0;
    while (rule->factor[f].dim[operand] != dim)
        f++;
    return f;
}

/* With fewer key-value heads than query heads, the heads split in two ways. Variant 1 splits the
 * groups, and once each rank has a single one, the queries inside it. Variant 2 splits the query
 * heads, and every rank has all keys and values. */
sbp_status sbp_attention_bind_heads(sbp_rule *rule, const sbp_rule_text *text,
                                    const sbp_rule_text *grouped, int dim, int key_dim,
                                    const sbp_shape *to, sbp_error *err)
{
    const sbp_shape *shape = rule->shape;
    if (shape[0].dims != 4 || shape[1].dims != 4 ||
        shape[1].extent[key_dim] >= shape[0].extent[dim])
        return sbp_rule_bind(rule, text, to, err);
    SBP_TRY(sbp_rule_bind(rule, grouped, to, err));
    int h = factor_at(rule, 0, dim);
    int g = factor_at(rule, 1, key_dim);
    sbp_factor heads = rule->factor[h];
    const sbp_factor groups = rule->factor[g];
    if (!groups.size || heads.size % groups.size)
        return SBP_BAD_INPUT(
            err, "%" PRId64 " query heads cannot share %" PRId64 " key-value heads equally",
            heads.size, groups.size);
    if (groups.size == 1)
        return SBP_OK;
    rule->factor[g] = heads;
    rule->factor[g].variant = 2;
    heads.variant = 1;
    heads.size /= groups.size;
    rule->factor[rule->factors++] = heads;
    heads.size = groups.size;
    for (int i = 0; i < rule->inputs; i++)
        heads.dim[i] = (int)sbp_max(heads.dim[i], groups.dim[i]);
    rule->factor[h] = heads;
    return SBP_OK;
}

sbp_status sbp_attention_check_bias(const sbp_rule *rule, int bias, sbp_error *err)
{
    int64_t offsets = rule->shape[0].extent[1] + rule->shape[1].extent[1] - 1;
    if (rule->inputs > bias && rule->shape[bias].extent[1] != offsets)
        return SBP_BAD_INPUT(
            err, "the bias has shape %s, and needs queries + keys - 1 = %" PRId64 " columns",
            sbp_shape_text(&rule->shape[bias]).text, offsets);
    return SBP_OK;
}

SBP_BINDER(bind_attention)
{
    static const sbp_rule_text grouped = {.text = "bqhd,bkgd,bkge,bq,bk,hr->bqhe,bhq",
                                          .whole = "kderg"};
    static const sbp_rule_text with_sinks[] = {
        {.text = "bqhd,bkhd,bkhe,bq,bk,h->bqhe,bhq", .whole = "kde"},
        {.text = "bqhd,bkgd,bkge,bq,bk,h->bqhe,bhq", .whole = "kdeg"}};
    if (rule->inputs > SBP_ATTENTION_BIAS && rule->shape[SBP_ATTENTION_BIAS].dims == 1)
        return sbp_attention_bind_heads(rule, &with_sinks[0], &with_sinks[1], 2, 2, to, err);
    SBP_TRY(sbp_attention_bind_heads(rule, text, &grouped, 2, 2, to, err));
    return sbp_attention_check_bias(rule, SBP_ATTENTION_BIAS, err);
}

/* The mean of min(x, window), for x from `first` to `first + count`. */
static double mean_reach(double first, double count, int64_t window)
{
    double mean = first + count / 2;
    if (!window)
        return mean;
    double cut_first = fmax(0, first - (double)window);
    double cut_last = fmax(0, first + count - (double)window);
    return mean - (cut_last * cut_last - cut_first * cut_first) / (2 * count);
}

/* A kernel skips the tiles that the mask hides. So a query meets its own tile, the keys before it,
 * and unless the mask is causal those after it. A causal mask leaves most work to the last queries.
 * Otherwise the middle ones have most, and a balanced split gives those to one device. */
double sbp_attention_keys_seen(int64_t queries, int64_t keys, sbp_attention_mask mask)
{
    if (mask.chunk)
        keys = sbp_min(keys, mask.chunk);
    double count = (double)sbp_max(1, sbp_min(queries, keys));
    double others = (double)keys - count;
    double first = mask.causality == SBP_CAUSAL ? others : others / 2;
    double one_side = mean_reach(first - SBP_ATTENTION_TILE / 2.0, count, mask.window);
    int sides = mask.causality == SBP_NOT_CAUSAL ? 2 : 1;
    return fmin((double)keys, SBP_ATTENTION_TILE + sides * one_side);
}

static double attention_flops(const sbp_shape *local, const double *attr)
{
    const int64_t *q = local[SBP_ATTENTION_Q].extent;
    return 2.0 * (double)(q[0] * q[1] * q[2]) * (double)(q[3] + local[SBP_ATTENTION_V].extent[3]) *
           sbp_attention_keys_seen(local[SBP_ATTENTION_Q].extent[1],
                                   local[SBP_ATTENTION_K].extent[1], mask_of(attr));
}

/* Either a tile of scores and one of their gradients for each lane, or what a fused kernel keeps.
 */
int64_t sbp_attention_kernel_floats(const sbp_shape *local)
{
    const int64_t *q = local[SBP_ATTENTION_Q].extent;
    const sbp_shape *bias = &local[SBP_ATTENTION_BIAS]; /* without one, that is the 4-D output */
    int64_t offsets = bias->dims == 2 ? bias->extent[1] : 0;
    return sbp_max(2 * sbp_min(SBP_ATTENTION_LANES, q[2]) * sbp_min(SBP_ATTENTION_TILE, q[1]) *
                       local[SBP_ATTENTION_K].extent[1],
                   q[0] * q[2] * (q[1] + sbp_attention_bias_parts(q[1]) * offsets));
}

/* A balanced split also has one sample's keys, values and segments in their true order, and the
 * gradients of the first two. */
static int64_t attention_scratch(const sbp_shape *local, const double *attr)
{
    enum { ALIGNMENTS = 6 * SBP_ATTENTION_ALIGNMENT };
    const int64_t *k = local[SBP_ATTENTION_K].extent;
    bool is_dealt =
        mask_of(attr).causality == SBP_CAUSAL_BALANCED && local[SBP_ATTENTION_Q].extent[1] < k[1];
    int64_t each_key = 1 + 2 * k[2] * (k[3] + local[SBP_ATTENTION_V].extent[3]);
    return sbp_attention_kernel_floats(local) + (is_dealt ? k[1] * each_key + ALIGNMENTS : 0);
}

const sbp_op_def sbp_attention_ops[] = {
    {SBP_OP(relative_bias, 1),
     .attr = {{.name = "bidirectional", .fallback = 1, .most = 1},
              {.name = "max_distance", .fallback = 128, .least = 1, .most = 1e9}},
     .rule = {.text = "nh->hr", .summed = "n"}, .bind = bind_relative_bias, .linear = 1,
     .flops_each = 1, .backward_flops = 1},
    /* The second output is each query's log of summed exponentials. With it, backward recomputes
     * the scores: five products, where forward has two. */
    {SBP_OP(attention, 6), .optional_inputs = 1,
     .attr = {{.name = "causal", .most = SBP_CAUSAL_BALANCED},
              {.name = "dropout", .most = 1 - FLT_EPSILON},
              {.name = "scale", .fallback = 1, .most = DBL_MAX},
              SBP_COUNTER("window", 0, 0),
              SBP_COUNTER("chunk", 0, 0),
              SBP_ATTR("cap", 0, 0, DBL_MAX),
              SBP_ATTR("alibi", 0, 0, DBL_MAX)},
     .rule = {.text = "bqhd,bkhd,bkhe,bq,bk,hr->bqhe,bhq", .whole = "kder"}, .bind = bind_attention,
     .index_inputs = 8 | 16, .constant_outputs = 2, .fp32_outputs = 2, .later_outputs = {"log_sum"},
     .saved_inputs = 63, .saved_outputs = 3, .adds_gradients = 1 << SBP_ATTENTION_BIAS,
     .unit = SBP_UNIT_ATTENTION, .flops = attention_flops, .backward_flops = 2.5,
     .ring_inputs = 1 << SBP_ATTENTION_K | 1 << SBP_ATTENTION_V,
     .scratch_floats = attention_scratch},
    {0},
};
