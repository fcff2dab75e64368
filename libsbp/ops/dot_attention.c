/* Fused attention as model files have it: with a mask of any shape, which is added to the scores.
 * Operands are (samples, heads, positions, depth), or with heads_last (samples, positions, heads,
 * depth). A mask broadcasts to (samples, heads, queries, keys). */
#include "libsbp/ops/attention.h"
#include "libsbp/ops/families.h"

/* The attributes. `past` keys precede the first query. */
enum { SCALE, CAUSAL, HEADS_LAST, PAST, WINDOW };
enum { Q, K, V, MASK };

static int heads_dim(const double *attr)
{
    return attr[HEADS_LAST] != 0 ? 2 : 1;
}

static int positions_dim(const double *attr)
{
    return 3 - heads_dim(attr);
}

static sbp_attention_mask reach_of(const double *attr)
{
    return (sbp_attention_mask){.causality = attr[CAUSAL] != 0 ? SBP_CAUSAL : SBP_NOT_CAUSAL,
                                .window = (int64_t)attr[WINDOW]};
}

static sbp_place key_place(const sbp_call *call, sbp_place query, int64_t key)
{
    int h = heads_dim(call->attr);
    query.at[h] /= call->operand[Q].whole.shape.extent[h] / call->operand[K].whole.shape.extent[h];
    query.at[positions_dim(call->attr)] = key;
    return query;
}

static double score(const sbp_call *call, sbp_place query, int64_t key)
{
    sbp_place other = key_place(call, query, key);
    sbp_place pair = {
        {query.at[0], query.at[heads_dim(call->attr)], query.at[positions_dim(call->attr)], key}};
    double sum = 0;
    if (sbp_attention_hides(reach_of(call->attr), pair.at[2] + (int64_t)call->attr[PAST], key))
        return -INFINITY;
    for (int64_t d = 0; d < sbp_extent(call, Q, 3); d++) {
        query.at[3] = other.at[3] = d;
        sum += sbp_value_at(&call->operand[Q], query) * sbp_value_at(&call->operand[K], other);
    }
    return sum * call->attr[SCALE] +
           (call->inputs > MASK ? sbp_broadcast_at(&call->operand[MASK], pair, 4) : 0);
}

/* A query that sees no key gives zeros. */
static void dot_attention(const sbp_call *call)
{
    const sbp_view *out = &call->operand[call->inputs];
    int64_t keys = sbp_extent(call, K, positions_dim(call->attr));
    int64_t depth = sbp_extent(call, V, 3);
    sbp_view_fill(out, 0);
    for (int64_t i = 0; i < sbp_view_elements(out); i += depth) {
        sbp_place query = sbp_place_of(out, i);
        double max = -INFINITY;
        double total = 0;
        for (int64_t k = 0; k < keys; k++)
            max = fmax(max, score(call, query, k));
        for (int64_t k = 0; k < keys; k++)
            total += exp(score(call, query, k) - max);
        for (int64_t k = 0; k < keys && max > -INFINITY; k++) {
            double weight = exp(score(call, query, k) - max) / total;
            sbp_place value = key_place(call, query, k);
            for (value.at[3] = 0; value.at[3] < depth; value.at[3]++)
                sbp_values(call, call->inputs)[i + value.at[3]] +=
                    weight * sbp_value_at(&call->operand[V], value);
        }
    }
}

SBP_BINDER(bind_dot_attention)
{
    const sbp_shape *mask = &rule->shape[MASK];
    char term[5] = "";
    if (rule->inputs > MASK && mask->dims > 4)
        return SBP_BAD_INPUT(err, "a mask has at most 4 dimensions, not %d", mask->dims);
    for (int d = 0; rule->inputs > MASK && d < mask->dims; d++)
        term[d] = (mask->extent[d] == 1 ? "1111" : "bhqk")[4 - mask->dims + d];
    sbp_text texts[2] = {0};
    for (int grouped = 0; grouped < 2; grouped++) {
        char h = grouped ? 'g' : 'h';
        sbp_text_add(&texts[grouped],
                     attr[HEADS_LAST] != 0 ? "bqhd,bk%cd,bk%ce,%s->bqhe"
                                           : "bhqd,b%ckd,b%cke,%s->bhqe",
                     h, h, term);
    }
    return sbp_attention_bind_heads(rule, &(sbp_rule_text){.text = texts[0].text, .whole = "kde"},
                                    &(sbp_rule_text){.text = texts[1].text, .whole = "kdeg"},
                                    heads_dim(attr), heads_dim(attr), to, err);
}

static double dot_attention_flops(const sbp_shape *local, const double *attr)
{
    const int64_t *q = local[Q].extent;
    int p = positions_dim(attr);
    return 2.0 * (double)(q[0] * q[1] * q[2]) * (double)(q[3] + local[V].extent[3]) *
           sbp_attention_keys_seen(q[p], local[K].extent[p], reach_of(attr));
}

const sbp_op_def sbp_dot_attention_ops[] = {
    {SBP_OP(dot_attention, 4), .optional_inputs = 1,
     .attr = {SBP_REAL("scale", 1), SBP_FLAG("causal"), SBP_FLAG("heads_last"),
              SBP_COUNTER("past", 0, 0), SBP_COUNTER("window", 0, 0)},
     .bind = bind_dot_attention, .saved_inputs = 15, .saved_outputs = 1, .unit = SBP_UNIT_ATTENTION,
     .flops = dot_attention_flops, .backward_flops = 2.5},
    {0},
};
