/* The parts of attention that are not matrix products. */
#include "libsbp/ops/attention.h"

#include <math.h>

#include "device/cpu/cpu.h"
#include "device/cpu/math.h"

/* The table's local row for column `column` of the bias; -1 if another rank has it. */
static int64_t bucket_row(const sbp_position_bias *range, int64_t column)
{
    int64_t row = sbp_relative_bucket(range->first_offset + column, range->bidirectional,
                                      range->all_buckets, range->max_distance) -
                  range->first_bucket;
    return row >= 0 && row < range->buckets ? row : -1;
}

void sbp_cpu_position_bias(SBP_CPU, void *bias_data, const void *table_data,
                           const sbp_position_bias *range)
{
    float *bias = bias_data;
    const float *table = table_data;
    for (int64_t j = 0; j < range->offsets; j++) {
        int64_t row = bucket_row(range, j);
        for (int64_t h = 0; h < range->heads; h++)
            bias[h * range->offsets + j] = row < 0 ? 0 : table[row * range->heads + h];
    }
}

void sbp_cpu_position_bias_backward(SBP_CPU, void *dtable_data, const void *dbias_data,
                                    const sbp_position_bias *range)
{
    float *dtable = dtable_data;
    const float *dbias = dbias_data;
    dev->zero(dev, dtable, (size_t)(range->buckets * range->heads) * sizeof *dtable);
    for (int64_t j = 0; j < range->offsets; j++) {
        int64_t row = bucket_row(range, j);
        for (int64_t h = 0; h < range->heads && row >= 0; h++)
            dtable[row * range->heads + h] += dbias[h * range->offsets + j];
    }
}

/* A choice, and not a store under a condition, so that any vector unit can do it. */
SBP_INLINE float masked(float score, bool is_seen)
{
    return is_seen ? score : -INFINITY;
}

/* Adds the bias to the scores of query `q`, and makes those that it must not see -inf. */
SBP_INLINE void mask_scores(float *scores, const sbp_score_tile *tile, int64_t q)
{
    const int32_t *segments = tile->key_segments;
    int32_t segment = tile->query_segments[q];
    int64_t seen = segment == 0
                       ? 0
                       : sbp_min(tile->keys, tile->causal ? tile->first_query + q + 1 : tile->keys);
    const float *bias = tile->bias ? tile->bias + tile->first_bias - q : NULL;
    for (int64_t k = 0; bias && k < seen; k++)
        scores[k] += bias[k];
#pragma omp simd
    for (int64_t k = 0; k < seen; k++)
        scores[k] = masked(scores[k], segments[k] == segment);
    for (int64_t k = seen; k < tile->keys; k++)
        scores[k] = -INFINITY;
}

SBP_VECTORISED void sbp_cpu_attention_weights(SBP_CPU, float *scores, const sbp_score_tile *tile)
{
    int64_t keys = tile->keys;
    for (int64_t q = 0; q < tile->queries; q++, scores += keys) {
        mask_scores(scores, tile, q);
        float max = sbp_largest(scores, keys);
        float sum = 0;
        if (max == -INFINITY) /* it sees no key */
            max = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t k = 0; k < keys; k++)
            sum += scores[k] = sbp_exp(scores[k] - max);
        if (sum == 0)
            sum = 1;
        tile->log_sum[q] = max + logf(sum);
        sbp_drop(scores, scores, keys, tile->first_index + q * tile->all_keys, tile->dropout,
                 1 / sum);
    }
}

/* Softmax's gradient is p (dp - sum of p dp), and that sum is the output times its gradient. With
 * dropout's factor f, the weight is p f, and p dp is the weight times its own gradient. */
SBP_VECTORISED void sbp_cpu_attention_weights_backward(SBP_CPU, float *scores, float *gradients,
                                                       const sbp_score_tile *tile)
{
    enum { BLOCK = 256 };
    int64_t keys = tile->keys;
    for (int64_t q = 0; q < tile->queries; q++, scores += keys, gradients += keys) {
        const float *output = tile->output + q * tile->stride;
        const float *output_gradient = tile->output_gradient + q * tile->stride;
        float log_sum = tile->log_sum[q];
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t d = 0; d < tile->depth; d++)
            sum += (double)output[d] * output_gradient[d];
        float mean = (float)sum;
        mask_scores(scores, tile, q);
        for (int64_t start = 0; start < keys; start += BLOCK) {
            float probability[BLOCK];
            int64_t n = sbp_min(BLOCK, keys - start);
#pragma omp simd
            for (int64_t k = 0; k < n; k++)
                probability[k] = sbp_exp(scores[start + k] - log_sum);
            sbp_drop(scores + start, probability, n, tile->first_index + q * tile->all_keys + start,
                     tile->dropout, 1);
#pragma omp simd
            for (int64_t k = 0; k < n; k++)
                gradients[start + k] =
                    scores[start + k] * gradients[start + k] - probability[k] * mean;
        }
        float *bias = tile->bias_gradient ? tile->bias_gradient + tile->first_bias - q : NULL;
        for (int64_t k = 0; bias && k < keys; k++)
            bias[k] += gradients[k];
    }
}
