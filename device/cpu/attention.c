/* The parts of attention that are not matrix products. */
#include "libsbp/ops/attention.h"

#include <math.h>

#include "device/cpu/cpu.h"
#include "libsbp/random.h"

/* The table's local row for column `column` of the bias; -1 if another rank has it. */
static int64_t bucket_row(const sbp_position_bias *range, int64_t column)
{
    int64_t row = sbp_relative_bucket(range->first_offset + column, range->bidirectional,
                                      range->all_buckets, range->max_distance) -
                  range->first_bucket;
    return row >= 0 && row < range->buckets ? row : -1;
}

void sbp_cpu_position_bias(SBP_CPU, float *bias, const float *table, const sbp_position_bias *range)
{
    for (int64_t j = 0; j < range->offsets; j++) {
        int64_t row = bucket_row(range, j);
        for (int64_t h = 0; h < range->heads; h++)
            bias[h * range->offsets + j] = row < 0 ? 0 : table[row * range->heads + h];
    }
}

void sbp_cpu_position_bias_backward(SBP_CPU, float *dtable, const float *dbias,
                                    const sbp_position_bias *range)
{
    dev->zero(dev, dtable, (size_t)(range->buckets * range->heads) * sizeof *dtable);
    for (int64_t j = 0; j < range->offsets; j++) {
        int64_t row = bucket_row(range, j);
        for (int64_t h = 0; h < range->heads && row >= 0; h++)
            dtable[row * range->heads + h] += dbias[h * range->offsets + j];
    }
}

/* Adds the bias to the scores of query `q`, and makes those that it must not see -inf. */
static void mask_scores(float *scores, const sbp_score_tile *tile, int64_t q)
{
    int32_t segment = tile->query_segments[q];
    int64_t seen = segment == 0 ? 0 : tile->causal ? tile->first_query + q + 1 : tile->keys;
    for (int64_t k = 0; k < tile->keys; k++) {
        float bias = tile->bias ? tile->bias[tile->first_bias - q + k] : 0;
        scores[k] = k < seen && tile->key_segments[k] == segment ? scores[k] + bias : -INFINITY;
    }
}

static float dropout_factor(const sbp_score_tile *tile, int64_t q, int64_t k)
{
    if (tile->dropout.rate == 0)
        return 1;
    return (float)sbp_dropout_factor(tile->dropout.key, tile->first_index + q * tile->keys + k,
                                     tile->dropout.rate);
}

void sbp_cpu_attention_weights(SBP_CPU, float *scores, const sbp_score_tile *tile)
{
    for (int64_t q = 0; q < tile->queries; q++, scores += tile->keys) {
        float max = 0;
        double sum = 0;
        mask_scores(scores, tile, q);
        sbp_cpu_row_max(dev, &max, scores, (sbp_rows){.rows = 1, .columns = tile->keys});
        if (max == -INFINITY) /* it sees no key */
            max = 0;
        for (int64_t k = 0; k < tile->keys; k++)
            sum += scores[k] = expf(scores[k] - max);
        sum = sum == 0 ? 1 : sum;
        tile->log_sum[q] = (float)(max + log(sum));
        float share = (float)(1 / sum);
        for (int64_t k = 0; k < tile->keys; k++)
            scores[k] *= share * dropout_factor(tile, q, k);
    }
}

/* Softmax's gradient is p (dp - sum of p dp), and that sum is the output times its gradient. */
void sbp_cpu_attention_weights_backward(SBP_CPU, float *scores, float *gradients,
                                        const sbp_score_tile *tile)
{
    for (int64_t q = 0; q < tile->queries; q++, scores += tile->keys, gradients += tile->keys) {
        double mean = 0;
        for (int64_t d = 0; d < tile->depth; d++)
            mean += (double)tile->output[q * tile->stride + d] *
                    tile->output_gradient[q * tile->stride + d];
        mask_scores(scores, tile, q);
        for (int64_t k = 0; k < tile->keys; k++) {
            float probability = expf(scores[k] - tile->log_sum[q]);
            float factor = dropout_factor(tile, q, k);
            scores[k] = probability * factor;
            gradients[k] = probability * (gradients[k] * factor - (float)mean);
        }
        if (tile->bias_gradient) {
            float *row = tile->bias_gradient + tile->first_bias - q;
            sbp_cpu_add(dev, row, row, gradients, tile->keys);
        }
    }
}
