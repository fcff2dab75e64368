/* Attention by a device's fused kernel, or else over its products, a tile of queries at a time.
 * Scores exist only in scratch memory, and backward computes them again. Operands are (samples,
 * positions, heads, depth), so a head is a strided matrix and nothing is transposed. */
#include "libsbp/ops/attention.h"
#include "runtime/executor/kernels.h"

typedef struct {
    const sbp_device *dev;
    const sbp_call *call;
    sbp_score_tile scores;
    float *scratch;
    int64_t query_offset, key_offset; /* of the tile's queries and the head's keys */
} query_tile;

static float *offset_by(void *data, int64_t offset)
{
    return data ? (float *)data + offset : NULL;
}

static sbp_dropout dropout_of(const sbp_call *call)
{
    return (sbp_dropout){call->random_key,
                         call->is_evaluating ? 0 : call->attr[SBP_ATTENTION_DROPOUT]};
}

static query_tile tile_at(const sbp_device *dev, const sbp_call *call, int64_t b, int64_t h,
                          int64_t q)
{
    const sbp_view *operand = call->operand;
    const int64_t *local = operand[SBP_ATTENTION_Q].shard.shape.extent;
    const int64_t *start = operand[SBP_ATTENTION_Q].shard.start;
    const int64_t *whole = operand[SBP_ATTENTION_Q].whole.shape.extent;
    int64_t keys = operand[SBP_ATTENTION_K].shard.shape.extent[1];
    query_tile t = {.dev = dev,
                    .call = call,
                    .query_offset = ((b * local[1] + q) * local[2] + h) * local[3],
                    .key_offset = (b * keys * local[2] + h) * local[3]};
    t.scores = (sbp_score_tile){
        .queries = sbp_min(SBP_ATTENTION_TILE, local[1] - q),
        .keys = keys,
        .all_keys = keys,
        .first_query = start[1] + q,
        .query_segments =
            (const int32_t *)operand[SBP_ATTENTION_Q_SEGMENTS].data + b * local[1] + q,
        .key_segments = (const int32_t *)operand[SBP_ATTENTION_K_SEGMENTS].data + b * keys,
        .causal = call->attr[SBP_ATTENTION_CAUSAL] != 0,
        .dropout = dropout_of(call),
        .first_index =
            (((start[0] + b) * whole[2] + start[2] + h) * whole[1] + start[1] + q) * keys,
        .log_sum = offset_by(operand[call->inputs + 1].data, (b * local[2] + h) * local[1] + q),
        .output = offset_by(operand[call->inputs].data, t.query_offset),
        .output_gradient = offset_by(operand[call->inputs].gradient, t.query_offset),
        .depth = local[3],
        .stride = local[2] * local[3]};
    if (t.scores.causal)
        t.scores.keys = sbp_min(keys, t.scores.first_query + t.scores.queries);
    t.scratch = offset_by(call->scratch, h % SBP_ATTENTION_LANES * 2 *
                                             sbp_min(SBP_ATTENTION_TILE, local[1]) * keys);
    if (call->inputs > SBP_ATTENTION_BIAS) {
        t.scores.bias = operand[SBP_ATTENTION_BIAS].data;
        t.scores.bias_gradient = operand[SBP_ATTENTION_BIAS].gradient;
        t.scores.first_bias = h * (whole[1] + keys - 1) + whole[1] - 1 - t.scores.first_query;
    }
    return t;
}

/* (queries, depth), of a value or a gradient that is laid out as the queries are. */
static sbp_matrix_view of_queries(const query_tile *t, void *data)
{
    return (sbp_matrix_view){
        .at = {.data = offset_by(data, t->query_offset), .stride = t->scores.stride},
        .rows = t->scores.queries,
        .columns = t->scores.depth};
}

/* (keys, depth) */
static sbp_matrix_view of_keys(const query_tile *t, void *data)
{
    return (sbp_matrix_view){
        .at = {.data = offset_by(data, t->key_offset), .stride = t->scores.stride},
        .rows = t->scores.keys,
        .columns = t->scores.depth};
}

/* (queries, keys): the first or the second in scratch memory. */
static sbp_matrix_view of_pairs(const query_tile *t, int which)
{
    const sbp_score_tile *s = &t->scores;
    return (sbp_matrix_view){
        .at = {.data = t->scratch + which * s->queries * s->keys, .stride = s->keys},
        .rows = s->queries,
        .columns = s->keys};
}

/* c = scale * a b; or with `adds`, c += that. */
static void multiply(const query_tile *t, sbp_matrix_view c, bool adds, float scale,
                     sbp_matrix_view a, sbp_matrix_view b)
{
    sbp_multiply(t->dev, (sbp_gradient){.data = c.at.data, .adds = adds}, c.at.stride, scale, a, b);
}

static void forward(const query_tile *t)
{
    const sbp_view *operand = t->call->operand;
    sbp_matrix_view q = of_queries(t, operand[SBP_ATTENTION_Q].data);
    sbp_matrix_view k = of_keys(t, operand[SBP_ATTENTION_K].data);
    sbp_matrix_view v = of_keys(t, operand[SBP_ATTENTION_V].data);
    sbp_matrix_view weights = of_pairs(t, 0);
    multiply(t, weights, false, (float)t->call->attr[SBP_ATTENTION_SCALE], q, sbp_transposed(k));
    t->dev->attention_weights(t->dev, weights.at.data, &t->scores);
    multiply(t, of_queries(t, operand[t->call->inputs].data), false, 1, weights, v);
}

static void backward(const query_tile *t)
{
    const sbp_view *q = &t->call->operand[SBP_ATTENTION_Q];
    const sbp_view *k = &t->call->operand[SBP_ATTENTION_K];
    const sbp_view *v = &t->call->operand[SBP_ATTENTION_V];
    float scale = (float)t->call->attr[SBP_ATTENTION_SCALE];
    sbp_matrix_view dy = of_queries(t, t->call->operand[t->call->inputs].gradient);
    sbp_matrix_view weights = of_pairs(t, 0);
    sbp_matrix_view ds = of_pairs(t, 1); /* the weights' gradients, and then the scores' */
    multiply(t, weights, false, scale, of_queries(t, q->data), sbp_transposed(of_keys(t, k->data)));
    multiply(t, ds, false, 1, dy, sbp_transposed(of_keys(t, v->data)));
    t->dev->attention_weights_backward(t->dev, weights.at.data, ds.at.data, &t->scores);
    multiply(t, of_keys(t, v->gradient), true, 1, sbp_transposed(weights), dy);
    multiply(t, of_keys(t, k->gradient), true, scale, sbp_transposed(ds), of_queries(t, q->data));
    multiply(t, of_queries(t, q->gradient), false, scale, ds, of_keys(t, k->data));
}

typedef struct {
    const sbp_device *dev;
    const sbp_call *call;
    void (*run)(const query_tile *);
} tile_sweep;

/* A head's tiles stay in one part, since they add to the same gradients. */
static void run_part(const void *context, int64_t part)
{
    const tile_sweep *s = context;
    const int64_t *local = s->call->operand[SBP_ATTENTION_Q].shard.shape.extent;
    for (int64_t b = 0; b < local[0]; b++)
        for (int64_t h = part; h < local[2]; h += SBP_ATTENTION_LANES)
            for (int64_t q = 0; q < local[1]; q += SBP_ATTENTION_TILE) {
                query_tile t = tile_at(s->dev, s->call, b, h, q);
                s->run(&t);
            }
}

static void each_tile(const sbp_device *dev, const sbp_call *call, void (*run)(const query_tile *))
{
    const sbp_view *queries = &call->operand[SBP_ATTENTION_Q];
    const tile_sweep s = {.dev = dev, .call = call, .run = run};
    int64_t parts = sbp_min(SBP_ATTENTION_LANES, queries->shard.shape.extent[2]);
    dev->spread(dev, parts, 8 * sbp_view_elements(queries), run_part, &s);
}

static void run_fused(const sbp_device *dev, const sbp_call *call, bool is_backward)
{
    const sbp_view *q = &call->operand[SBP_ATTENTION_Q];
    const sbp_view *k = &call->operand[SBP_ATTENTION_K];
    const sbp_view *v = &call->operand[SBP_ATTENTION_V];
    bool has_bias = call->inputs > SBP_ATTENTION_BIAS;
    const sbp_view *output = &call->operand[call->inputs];
    const sbp_attention operands = {
        .q = q->data,
        .k = k->data,
        .v = v->data,
        .bias = has_bias ? call->operand[SBP_ATTENTION_BIAS].data : NULL,
        .query_segments = call->operand[SBP_ATTENTION_Q_SEGMENTS].data,
        .key_segments = call->operand[SBP_ATTENTION_K_SEGMENTS].data,
        .output = output->data,
        .log_sum = output[1].data,
        .output_gradient = is_backward ? output->gradient : NULL,
        .q_gradient = q->gradient,
        .k_gradient = k->gradient,
        .v_gradient = v->gradient,
        .bias_gradient = has_bias ? sbp_call_gradient(call, SBP_ATTENTION_BIAS) : (sbp_gradient){0},
        .scratch = call->scratch,
        .samples = q->shard.shape.extent[0],
        .queries = q->shard.shape.extent[1],
        .keys = k->shard.shape.extent[1],
        .heads = q->shard.shape.extent[2],
        .depth = q->shard.shape.extent[3],
        .first_sample = q->shard.start[0],
        .first_query = q->shard.start[1],
        .first_head = q->shard.start[2],
        .all_queries = q->whole.shape.extent[1],
        .all_heads = q->whole.shape.extent[2],
        .causal = call->attr[SBP_ATTENTION_CAUSAL] != 0,
        .scale = (float)call->attr[SBP_ATTENTION_SCALE],
        .dropout = dropout_of(call)};
    dev->attention(dev, &operands);
}

void sbp_attention_forward(const sbp_device *dev, const sbp_call *call)
{
    if (dev->attention)
        run_fused(dev, call, false);
    else
        each_tile(dev, call, forward);
}

void sbp_attention_backward(const sbp_device *dev, const sbp_call *call)
{
    if (dev->attention) {
        run_fused(dev, call, true);
        return;
    }
    for (int i = SBP_ATTENTION_K; i < call->inputs; i++)
        if (call->operand[i].gradient && !sbp_has(call->added_gradients, i))
            dev->zero(dev, call->operand[i].gradient,
                      (size_t)sbp_view_elements(&call->operand[i]) * sizeof(float));
    each_tile(dev, call, backward);
}
