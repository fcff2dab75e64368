/* The loss over rows of logits. Long sums are taken in double. */
#include <math.h>

#include "device/cpu/cpu.h"
#include "device/cpu/math.h"

SBP_VECTORISED static float largest(const float *x, int64_t n)
{
    return sbp_largest(x, n);
}

void sbp_cpu_row_max(SBP_CPU, float *out, const void *x_data, sbp_rows rows)
{
    const float *x = x_data;
    int64_t n = rows.columns;
    SBP_EACH(r, rows.rows, rows.rows * n, out[r] = largest(x + r * n, n));
}

SBP_VECTORISED static float exponentials(const float *x, int64_t n, float shift)
{
    enum { BLOCK = 256 };
    double total = 0;
    for (int64_t start = 0; start < n; start += BLOCK) {
        int64_t stop = sbp_min(n, start + BLOCK);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t j = start; j < stop; j++)
            sum += sbp_exp(x[j] - shift);
        total += sum;
    }
    return (float)total;
}

void sbp_cpu_sum_exp(SBP_CPU, float *out, const void *x_data, const float *shift, sbp_rows rows)
{
    const float *x = x_data;
    int64_t n = rows.columns;
    SBP_EACH(r, rows.rows, rows.rows * n, out[r] = exponentials(x + r * n, n, shift[r]));
}

SBP_VECTORISED static void scale_exponentials(float *out, const float *x, int64_t n, float shift,
                                              float factor)
{
#pragma omp simd
    for (int64_t j = 0; j < n; j++)
        out[j] = factor * sbp_exp(x[j] - shift);
}

void sbp_cpu_pick(SBP_CPU, float *out, const void *x_data, const int32_t *labels, sbp_rows rows)
{
    const float *x = x_data;
    for (int64_t r = 0; r < rows.rows; r++) {
        int64_t j = labels[r] - rows.first_column;
        out[r] = j >= 0 && j < rows.columns ? x[r * rows.columns + j] : 0;
    }
}

void sbp_cpu_logits_backward(SBP_CPU, void *dx_data, const float *dsum, const float *dpicked,
                             const void *x_data, const float *shift, const int32_t *labels,
                             sbp_rows rows)
{
    float *dx = dx_data;
    const float *x = x_data;
    int64_t n = rows.columns;
    SBP_EACH(r, rows.rows, rows.rows * n,
             scale_exponentials(dx + r * n, x + r * n, n, shift[r], dsum[r]));
    for (int64_t r = 0; r < rows.rows; r++) {
        int64_t j = labels[r] - rows.first_column;
        if (j >= 0 && j < n)
            dx[r * n + j] += dpicked[r];
    }
}

void sbp_cpu_cross_entropy(SBP_CPU, float *loss, const float *picked, const sbp_loss_terms *terms)
{
    double total = 0;
    for (int64_t i = 0; i < terms->rows; i++) {
        double log_sum = terms->shift[i] + log((double)terms->sum[i]);
        if (terms->labels[i] >= 0)
            total += log_sum - picked[i] + terms->z_loss * log_sum * log_sum;
    }
    *loss = (float)(total / *terms->count);
}

void sbp_cpu_cross_entropy_backward(SBP_CPU, float *dsum, float *dpicked, const float *dloss,
                                    const sbp_loss_terms *terms)
{
    float weight = *dloss / (float)*terms->count;
    for (int64_t i = 0; i < terms->rows; i++) {
        bool counts = terms->labels[i] >= 0;
        float slope = 1 + 2 * terms->z_loss * (terms->shift[i] + logf(terms->sum[i]));
        if (dsum)
            dsum[i] = counts ? weight * slope / terms->sum[i] : 0;
        if (dpicked)
            dpicked[i] = counts ? -weight : 0;
    }
}
