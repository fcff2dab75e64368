/* Attention over matrix products, a tile of queries at a time. Scores exist only in scratch
 * memory, and backward computes them again. A head is a strided matrix, so nothing is transposed.
 */
#include "libsbp/ops/attention.h"

#include "device/cpu/cpu.h"
#include "device/cpu/math.h"
#include "device/formulas.h"

/* Some queries of one head, and the keys that any of them sees. */
typedef struct {
    const sbp_device *dev;
    const sbp_attention *a;
    int64_t sample, head, key_head;
    int64_t first_query, queries, first_key, keys; /* by local numbers */
    float *scores, *gradients;                     /* (queries, keys) */
} query_tile;

/* The keys [*first, *stop) that the query at `position` may see. */
static void find_reach(int64_t *first, int64_t *stop, const sbp_attention *a, int64_t position)
{
    int64_t ahead = a->causal ? 1 : a->window ? a->window : a->keys;
    *stop = sbp_min(a->keys, position + ahead);
    *first = a->window ? sbp_min(*stop, sbp_max(0, position + 1 - a->window)) : 0;
}

static int64_t query_offset(const query_tile *t, int64_t query, int64_t depth)
{
    int64_t row = t->sample * t->a->queries + t->first_query + query;
    return (row * t->a->heads + t->head) * depth;
}

static sbp_gemm_operand of_queries(const query_tile *t, const void *data, int64_t depth)
{
    return (sbp_gemm_operand){.data = data ? (float *)data + query_offset(t, 0, depth) : NULL,
                              .stride = t->a->heads * depth};
}

static sbp_gemm_operand of_keys(const query_tile *t, const void *data, int64_t depth)
{
    int64_t row = t->sample * t->a->keys + t->first_key;
    return (sbp_gemm_operand){
        .data = data ? (float *)data + (row * t->a->key_heads + t->key_head) * depth : NULL,
        .stride = t->a->key_heads * depth};
}

/* pairs (queries, keys) = scale * by_query by_key^T */
static void pair_up(const query_tile *t, float *pairs, float scale, const void *by_query,
                    const void *by_key, int64_t depth)
{
    sbp_gemm g = {.c = {.data = pairs, .stride = t->keys},
                  .a = of_queries(t, by_query, depth),
                  .b = of_keys(t, by_key, depth),
                  .m = t->queries,
                  .n = t->keys,
                  .k = depth,
                  .scale = scale};
    g.b.transposed = true;
    sbp_cpu_gemm(t->dev, &g);
}

/* Sums over the keys for each query; or if `to_keys`, adds the sums over the queries to each key.
 */
static void weigh(const query_tile *t, void *out, bool to_keys, float scale, float *pairs,
                  const void *rows, int64_t depth)
{
    const sbp_gemm g = {.c = (to_keys ? of_keys : of_queries)(t, out, depth),
                        .a = {.data = pairs, .stride = t->keys, .transposed = to_keys},
                        .b = (to_keys ? of_queries : of_keys)(t, rows, depth),
                        .m = to_keys ? t->keys : t->queries,
                        .n = depth,
                        .k = to_keys ? t->queries : t->keys,
                        .scale = scale,
                        .adds = to_keys};
    if (out)
        sbp_cpu_gemm(t->dev, &g);
}

/* One query's row of a tile, cut down to the keys in its reach. */
typedef struct {
    float *scores, *gradients, *log_sum;
    const int32_t *segments;
    int32_t segment;
    int64_t keys;
    int64_t first_offset;            /* of the first of them from the query */
    int64_t first_bias, first_index; /* the latter for dropout */
} query_row;

/* Clears the rest of the row. */
SBP_INLINE query_row begin_row(const query_tile *t, int64_t q)
{
    const sbp_attention *a = t->a;
    int64_t own = t->first_query + q;
    int64_t position = a->first_query + own;
    int64_t first = 0;
    int64_t stop = 0;
    find_reach(&first, &stop, a, position);
    int64_t before = first - t->first_key;
    for (int i = 0; i < (a->output_gradient ? 2 : 1); i++) {
        float *row = (i ? t->gradients : t->scores) + q * t->keys;
        memset(row, 0, (size_t)before * sizeof *row);
        memset(row + stop - t->first_key, 0, (size_t)(t->first_key + t->keys - stop) * sizeof *row);
    }
    int64_t head = (a->first_sample + t->sample) * a->all_heads + a->first_head + t->head;
    return (query_row){.scores = t->scores + q * t->keys + before,
                       .gradients = t->gradients + q * t->keys + before,
                       .log_sum = a->log_sum + (t->sample * a->heads + t->head) * a->queries + own,
                       .segments = a->key_segments + t->sample * a->keys + first,
                       .segment = a->query_segments[t->sample * a->queries + own],
                       .keys = stop - first,
                       .first_offset = first - position,
                       .first_bias = t->head * (a->all_queries + a->keys - 1) + a->all_queries - 1 +
                                     first - position,
                       .first_index = (head * a->all_queries + position) * a->keys + first};
}

/* A choice, and not a store under a condition, so that any vector unit can do it. */
SBP_INLINE float masked(float score, bool is_seen)
{
    return is_seen ? score : -INFINITY;
}

/* Caps `n` scores from number `first` on, adds their biases, and makes the hidden ones -inf. The
 * cap's slopes go to `slopes`, unless that is NULL. */
SBP_INLINE void shape_scores(const query_tile *t, const query_row *r, int64_t first, int64_t n,
                             float *slopes)
{
    const sbp_attention *a = t->a;
    float *scores = r->scores + first;
    const int32_t *segments = r->segments + first;
    int32_t segment = r->segment ? r->segment : INT32_MIN;
    float cap = a->cap;
    float per_cap = cap > 0 ? 1 / cap : 0;
    for (int64_t k = 0; cap > 0 && k < n; k++)
        scores[k] = sbp_squash(SBP_LINK_CAP, scores[k], 0, cap, per_cap);
    for (int64_t k = 0; cap > 0 && slopes && k < n; k++)
        slopes[k] = sbp_squash(SBP_LINK_CAP_BACKWARD, scores[k], 1, cap, per_cap);
    if (a->alibi > 0) {
        float slope = a->alibi * (float)sbp_alibi_slope(a->first_head + t->head, a->all_heads);
        for (int k = 0, offset = (int)(r->first_offset + first); k < (int)n; k++)
            scores[k] += slope * (float)(offset + k);
    }
    const float *bias = a->bias ? (const float *)a->bias + r->first_bias + first : NULL;
    for (int64_t k = 0; bias && k < n; k++)
        scores[k] += bias[k];
#pragma omp simd
    for (int64_t k = 0; k < n; k++)
        scores[k] = masked(scores[k], segments[k] == segment);
}

static float sink_of(const query_tile *t)
{
    return t->a->sinks ? ((const float *)t->a->sinks)[t->head] : -INFINITY;
}

/* Turns scores into weights, and writes `log_sum`. */
SBP_VECTORISED static void soften(const query_tile *t)
{
    float sink = sink_of(t);
    for (int64_t q = 0; q < t->queries; q++) {
        const query_row r = begin_row(t, q);
        shape_scores(t, &r, 0, r.keys, NULL);
        float max = sbp_larger(sink, sbp_largest(r.scores, r.keys));
        if (max == -INFINITY) /* it sees no key */
            max = 0;
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t k = 0; k < r.keys; k++)
            sum += r.scores[k] = sbp_exp(r.scores[k] - max);
        sum += t->a->sinks ? sbp_exp(sink - max) : 0;
        if (sum == 0)
            sum = 1;
        *r.log_sum = max + logf(sum);
        sbp_drop(r.scores, r.scores, r.keys, r.first_index, t->a->dropout, 1 / sum);
    }
}

/* Softmax's gradient is p (dp - sum of p dp), and that sum, `mean`, is the output times its
 * gradient. With dropout's factor f, the weight is p f, and p dp is the weight times its own
 * gradient. */
SBP_INLINE void differentiate_row(const query_tile *t, const query_row *r, float mean)
{
    enum { BLOCK = 256 };
    const sbp_attention *a = t->a;
    float log_sum = *r->log_sum;
    for (int64_t start = 0; start < r->keys; start += BLOCK) {
        float probability[BLOCK];
        float slopes[BLOCK];
        float *scores = r->scores + start;
        float *gradients = r->gradients + start;
        int64_t n = sbp_min(BLOCK, r->keys - start);
        shape_scores(t, r, start, n, slopes);
#pragma omp simd
        for (int64_t k = 0; k < n; k++)
            probability[k] = sbp_exp(scores[k] - log_sum);
        sbp_drop(scores, probability, n, r->first_index + start, a->dropout, 1);
#pragma omp simd
        for (int64_t k = 0; k < n; k++)
            gradients[k] = scores[k] * gradients[k] - probability[k] * mean;
        float *bias =
            a->bias_gradient.data ? (float *)a->bias_gradient.data + r->first_bias + start : NULL;
        for (int64_t k = 0; bias && k < n; k++)
            bias[k] += gradients[k];
        for (int64_t k = 0; a->cap > 0 && k < n; k++)
            gradients[k] *= slopes[k];
    }
}

/* Turns scores into weights, and the weights' gradients into the scores'. */
SBP_VECTORISED static void differentiate(const query_tile *t)
{
    const sbp_attention *a = t->a;
    double sunk = 0;
    for (int64_t q = 0; q < t->queries; q++) {
        const query_row r = begin_row(t, q);
        int64_t at = query_offset(t, q, a->value_depth);
        double mean = sbp_dot((const float *)a->output + at, (const float *)a->output_gradient + at,
                              a->value_depth);
        differentiate_row(t, &r, (float)mean);
        sunk += a->sinks ? mean * sbp_exp(sink_of(t) - *r.log_sum) : 0;
    }
    if (a->sinks_gradient.data)
        ((float *)a->sinks_gradient.data)[t->head] -= (float)sunk;
}

static void run_tile(query_tile *t)
{
    const sbp_attention *a = t->a;
    int64_t stop = 0;
    int64_t position = a->first_query + t->first_query;
    t->queries = sbp_min(SBP_ATTENTION_TILE, a->queries - t->first_query);
    find_reach(&t->first_key, &stop, a, position);
    find_reach(&(int64_t){0}, &stop, a, position + t->queries - 1);
    t->keys = stop - t->first_key;
    t->gradients = t->scores + t->queries * t->keys;
    pair_up(t, t->scores, a->scale, a->q, a->k, a->depth);
    if (!a->output_gradient) {
        soften(t);
        weigh(t, a->output, false, 1, t->scores, a->v, a->value_depth);
        return;
    }
    pair_up(t, t->gradients, 1, a->output_gradient, a->v, a->value_depth);
    differentiate(t);
    weigh(t, a->v_gradient, true, 1, t->scores, a->output_gradient, a->value_depth);
    weigh(t, a->k_gradient, true, a->scale, t->gradients, a->q, a->depth);
    weigh(t, a->q_gradient, false, a->scale, t->gradients, a->k, a->depth);
}

/* In backward the heads of a group stay in one lane, since they add to the same gradients. */
static void run_lane(const sbp_device *dev, const sbp_attention *a, int64_t lane)
{
    query_tile t = {.dev = dev,
                    .a = a,
                    .scores =
                        a->scratch + lane * 2 * sbp_min(SBP_ATTENTION_TILE, a->queries) * a->keys};
    for (t.sample = 0; t.sample < a->samples; t.sample++)
        for (t.head = 0; t.head < a->heads; t.head++) {
            int64_t group = (a->first_head + t.head) / a->group;
            int64_t task = a->output_gradient ? group - a->first_head / a->group : t.head;
            t.key_head = group - a->first_key_head;
            for (t.first_query = 0;
                 task % SBP_ATTENTION_LANES == lane && t.first_query < a->queries;
                 t.first_query += SBP_ATTENTION_TILE)
                run_tile(&t);
        }
}

void sbp_cpu_attention(SBP_CPU, const sbp_attention *operands)
{
    const sbp_attention *a = operands;
    int64_t rows = a->samples * a->keys * a->key_heads;
    if (a->output_gradient) {
        sbp_cpu_begin_sum(dev, (sbp_gradient){.data = a->k_gradient}, rows * a->depth);
        sbp_cpu_begin_sum(dev, (sbp_gradient){.data = a->v_gradient}, rows * a->value_depth);
        sbp_cpu_begin_sum(dev, a->bias_gradient, a->heads * (a->all_queries + a->keys - 1));
        sbp_cpu_begin_sum(dev, a->sinks_gradient, a->heads);
    }
    SBP_EACH(lane, sbp_min(SBP_ATTENTION_LANES, a->heads),
             8 * a->samples * a->queries * a->heads * a->depth, run_lane(dev, a, lane));
}
