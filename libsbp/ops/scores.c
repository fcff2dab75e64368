/* Attention in parts, as frameworks without a fused kernel run it. Its scores are a tensor,
 * (samples, heads, queries, keys), and so are stored. */
#include <float.h>

#include "libsbp/ops/attention.h"
#include "libsbp/ops/families.h"

enum { SCALE, CAP, ALIBI };     /* the attributes of scores, */
enum { CAUSAL, WINDOW, CHUNK }; /* and of masked_softmax */

/* One score, by local indices. */
typedef struct {
    int64_t b, h, q, k;
} place;

static place place_of(const sbp_view *scores, int64_t i)
{
    const int64_t *n = scores->shard.shape.extent;
    return (place){.b = i / n[3] / n[2] / n[1],
                   .h = i / n[3] / n[2] % n[1],
                   .q = i / n[3] % n[2],
                   .k = i % n[3]};
}

/* Where a score's row starts in an operand (samples, positions, heads, depth). */
static double *row_of(const sbp_view *view, const sbp_view *scores, place at, int64_t position)
{
    const int64_t *n = view->shard.shape.extent;
    int64_t group = scores->whole.shape.extent[1] / view->whole.shape.extent[2];
    int64_t head = (scores->shard.start[1] + at.h) / group - view->shard.start[2];
    return (double *)view->data + ((at.b * n[1] + position) * n[2] + head) * n[3];
}

/* queries, keys, and maybe a bias by offset */
static void scores(const sbp_call *call)
{
    const sbp_view *out = &call->operand[call->inputs];
    for (int64_t i = 0; i < sbp_view_elements(out); i++) {
        place at = place_of(out, i);
        double sum = 0;
        for (int64_t d = 0; d < sbp_extent(call, 0, 3); d++)
            sum += row_of(&call->operand[0], out, at, at.q)[d] *
                   row_of(&call->operand[1], out, at, at.k)[d];
        const int64_t *whole = out->whole.shape.extent;
        int64_t offset = at.k - at.q - out->shard.start[2];
        sum = sbp_attention_shaped(sum * call->attr[SCALE], call->attr[CAP], call->attr[ALIBI],
                                   out->shard.start[1] + at.h, whole[1], offset);
        if (call->inputs > 2)
            sum += sbp_values(call, 2)[at.h * sbp_extent(call, 2, 1) + offset + whole[2] - 1];
        sbp_values(call, call->inputs)[i] = sum;
    }
}

static bool is_seen(const sbp_call *call, place at)
{
    const sbp_attention_mask mask = {.causality =
                                         call->attr[CAUSAL] != 0 ? SBP_CAUSAL : SBP_NOT_CAUSAL,
                                     .window = (int64_t)call->attr[WINDOW],
                                     .chunk = (int64_t)call->attr[CHUNK]};
    double segment = sbp_values(call, 1)[at.b * sbp_extent(call, 0, 2) + at.q];
    return segment != 0 && segment == sbp_values(call, 2)[at.b * sbp_extent(call, 0, 3) + at.k] &&
           !sbp_attention_hides(mask, call->operand[0].shard.start[2] + at.q, at.k);
}

/* scores, the segments of queries and keys, and maybe a sink for each head */
static void masked_softmax(const sbp_call *call)
{
    const double *x = sbp_values(call, 0);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        place own = place_of(&call->operand[0], i);
        double total = call->inputs > 3 ? exp(sbp_values(call, 3)[own.h] - x[i]) : 0;
        for (place at = {.b = own.b, .h = own.h, .q = own.q, .k = 0}; at.k < sbp_extent(call, 0, 3);
             at.k++)
            total += is_seen(call, at) ? exp(x[i - own.k + at.k] - x[i]) : 0;
        sbp_values(call, call->inputs)[i] = is_seen(call, own) ? 1 / total : 0;
    }
}

/* weights, values */
static void attend(const sbp_call *call)
{
    const sbp_view *weights = &call->operand[0];
    sbp_view_fill(&call->operand[2], 0);
    for (int64_t i = 0; i < sbp_view_elements(weights); i++) {
        place at = place_of(weights, i);
        for (int64_t d = 0; d < sbp_extent(call, 1, 3); d++)
            row_of(&call->operand[2], weights, at, at.q)[d] +=
                sbp_values(call, 0)[i] * row_of(&call->operand[1], weights, at, at.k)[d];
    }
}

SBP_BINDER(bind_scores)
{
    static const sbp_rule_text grouped = {.text = "bqhd,bkgd,hr->bhqk", .whole = "kdrg"};
    SBP_TRY(sbp_attention_bind_heads(rule, text, &grouped, 2, 2, to, err));
    return sbp_attention_check_bias(rule, 2, err);
}

SBP_BINDER(bind_attend)
{
    static const sbp_rule_text grouped = {.text = "bhqk,bkgd->bqhd", .whole = "kdg"};
    return sbp_attention_bind_heads(rule, text, &grouped, 1, 2, to, err);
}

static double scores_flops(const sbp_shape *local, const double *attr)
{
    (void)attr;
    return 2.0 * (double)sbp_shape_elements(&local[0]) * (double)local[1].extent[1];
}

static double attend_flops(const sbp_shape *local, const double *attr)
{
    (void)attr;
    return 2.0 * (double)sbp_shape_elements(&local[0]) * (double)local[1].extent[3];
}

const sbp_op_def sbp_scores_ops[] = {
    {SBP_OP(scores, 3), .optional_inputs = 1,
     .attr = {{.name = "scale", .fallback = 1, .most = DBL_MAX},
              SBP_ATTR("cap", 0, 0, DBL_MAX),
              SBP_ATTR("alibi", 0, 0, DBL_MAX)},
     .rule = {.text = "bqhd,bkhd,hr->bhqk", .whole = "kdr"}, .bind = bind_scores,
     SBP_PRODUCT(scores_flops)},
    {SBP_OP(masked_softmax, 4), .optional_inputs = 1,
     .attr = {SBP_FLAG("causal"), SBP_COUNTER("window", 0, 0), SBP_COUNTER("chunk", 0, 0)},
     .rule = {.text = "bhqk,bq,bk,h->bhqk", .whole = "k"}, .index_inputs = 2 | 4,
     .saved_outputs = 1, .flops_each = 12, .backward_flops = 0.5},
    {SBP_OP(attend, 2), .rule = {.text = "bhqk,bkhd->bqhd", .whole = "kd"}, .bind = bind_attend,
     .linear = 3, SBP_PRODUCT(attend_flops)},
    {0},
};
