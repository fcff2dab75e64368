/* Ops that reduce rows: normalisations, and the parts of a loss.
 *
 * Cross entropy is three ops, so that the vocabulary may be split: row_max and softmax_terms reduce
 * a row of logits to three numbers, and cross_entropy combines those. The sum and the label's logit
 * come from one op because their gradients cancel at a confident label, so they must be added
 * before they are rounded to a half type. */

#include "libsbp/ops/attributes.h"
#include "libsbp/ops/families.h"

static void sum(const sbp_call *call)
{
    double total = 0;
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        total += sbp_values(call, 0)[i];
    sbp_values(call, 1)[0] = total;
}

/* Some models store a gain less 1, and some have none. */
static double gain_at(const sbp_call *call, int64_t index)
{
    return call->inputs > 1 ? sbp_values(call, 1)[index] + call->attr[SBP_NORM_OFFSET] : 1;
}

SBP_BINDER(bind_norm)
{
    if (attr[SBP_NORM_OFFSET] != 0)
        rule->linear = 0;
    return sbp_rule_bind(rule, text, to, err);
}

static void rms_norm(const sbp_call *call)
{
    int64_t n = sbp_extent(call, 0, -1);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        const double *row = sbp_values(call, 0) + i / n * n;
        double squares = 0;
        for (int64_t j = 0; j < n; j++)
            squares += row[j] * row[j];
        sbp_values(call, call->inputs)[i] =
            gain_at(call, i % n) * row[i % n] /
            sqrt(squares / (double)n + call->attr[SBP_NORM_EPSILON]);
    }
}

/* x, gain, bias */
static void layer_norm(const sbp_call *call)
{
    int64_t n = sbp_extent(call, 0, -1);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        const double *row = sbp_values(call, 0) + i / n * n;
        double mean = 0;
        double variance = 0;
        for (int64_t j = 0; j < n; j++)
            mean += row[j] / (double)n;
        for (int64_t j = 0; j < n; j++)
            variance += (row[j] - mean) * (row[j] - mean) / (double)n;
        sbp_values(call, call->inputs)[i] = gain_at(call, i % n) * (row[i % n] - mean) /
                                                sqrt(variance + call->attr[SBP_NORM_EPSILON]) +
                                            (call->inputs > 2 ? sbp_values(call, 2)[i % n] : 0);
    }
}

static void row_max(const sbp_call *call)
{
    int64_t n = sbp_extent(call, 0, -1);
    for (int64_t r = 0; r < sbp_elements(call, 1); r++) {
        double max = -INFINITY; /* also the answer of an empty shard */
        for (int64_t j = 0; j < n; j++)
            max = fmax(max, sbp_values(call, 0)[r * n + j]);
        sbp_values(call, 1)[r] = max;
    }
}

/* logits, shift, labels -> the sum of exponentials, the label's logit */
static void softmax_terms(const sbp_call *call)
{
    const sbp_shard *logits = &call->operand[0].shard;
    int64_t n = sbp_extent(call, 0, -1);
    for (int64_t r = 0; r < sbp_elements(call, 3); r++) {
        const double *row = sbp_values(call, 0) + r * n;
        int64_t j = (int64_t)sbp_values(call, 2)[r] - logits->start[logits->shape.dims - 1];
        double total = 0;
        for (int64_t k = 0; k < n; k++)
            total += exp(row[k] - sbp_values(call, 1)[r]);
        sbp_values(call, 3)[r] = total;
        sbp_values(call, 4)[r] = j >= 0 && j < n ? row[j] : 0;
    }
}

/* shift, sum of exponentials, picked logit, labels, the step's count of labels. A negative label is
 * ignored. Dividing by the whole step's count lets shards and micro-batches simply add up. The
 * attribute weighs the z-loss, which keeps the logarithm of softmax's sum near 0. */
static void cross_entropy(const sbp_call *call)
{
    double total = 0;
    for (int64_t r = 0; r < sbp_elements(call, 0); r++) {
        double log_sum = sbp_values(call, 0)[r] + log(sbp_values(call, 1)[r]);
        if (sbp_values(call, 3)[r] >= 0)
            total += log_sum - sbp_values(call, 2)[r] + call->attr[0] * log_sum * log_sum;
    }
    sbp_values(call, 5)[0] = total / sbp_values(call, 4)[0];
}

const sbp_op_def sbp_reduction_ops[] = {
    {SBP_OP(sum, 1), .rule = {.text = "...->", .summed = "."}, .linear = 1, .fp32_outputs = 1,
     .flops_each = 1, .backward_flops = 1},
    {SBP_OP(rms_norm, 2), .optional_inputs = 1,
     .attr = {SBP_ATTR("epsilon", 1e-6, 0, 1), SBP_REAL("offset", 0)}, .bind = bind_norm,
     .rule = {.text = "...d,d->...d", .whole = "d"}, .linear = 2, .saved_inputs = 3,
     .flops_each = 4, .backward_flops = 2.5, .adds_gradients = 3},
    {SBP_OP(layer_norm, 3), .optional_inputs = 2,
     .attr = {SBP_ATTR("epsilon", 1e-5, 0, 1), SBP_REAL("offset", 0)}, .bind = bind_norm,
     .rule = {.text = "...d,d,d->...d", .whole = "d"}, .linear = 2 | 4, .linear_jointly = true,
     .saved_inputs = 3, .flops_each = 7, .backward_flops = 2},
    {SBP_OP(row_max, 1), .rule = {.text = "...v->...", .maxed = "v"}, .constant_outputs = 1,
     .fp32_outputs = 1, .flops_each = 1},
    {SBP_OP(softmax_terms, 3), .rule = {.text = "...v,...,...->...,...", .summed = "v"},
     .constant_inputs = 2, .index_inputs = 4, .fp32_outputs = 3, .later_outputs = {"label_logit"},
     .saved_inputs = 7, .flops_each = 10, .backward_flops = 1},
    {SBP_OP(cross_entropy, 5), .rule = {.text = "...,...,...,...,->", .summed = "."},
     .attr = {SBP_ATTR("z_loss", 0, 0, 1e3)}, .index_inputs = 8 | 16, .constant_inputs = 1,
     .fp32_outputs = 1, .saved_inputs = 1 | 2 | 8 | 16, .flops_each = 12, .backward_flops = 1},
    {0},
};
