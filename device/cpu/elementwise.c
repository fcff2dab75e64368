#include <math.h>

#include "device/cpu/cpu.h"
#include "libsbp/random.h"

void sbp_cpu_add(SBP_CPU, float *out, const float *a, const float *b, int64_t n)
{
    for (int64_t i = 0; i < n; i++)
        out[i] = a[i] + b[i];
}

void sbp_cpu_multiply(SBP_CPU, float *out, const float *a, const float *b, int64_t n)
{
    for (int64_t i = 0; i < n; i++)
        out[i] = a[i] * b[i];
}

void sbp_cpu_scale(SBP_CPU, float *out, const float *x, float factor, int64_t n)
{
    for (int64_t i = 0; i < n; i++)
        out[i] = factor * x[i];
}

/* Every activation here is x times a gate. This gives the gate, and its derivative in `slope`. */
static inline float gate(sbp_activation f, float x, float *slope)
{
    const float cubic = 0.044715F;
    const float root = 1.5957691216F; /* 2 sqrt(2 / pi), since (1 + tanh u) / 2 = sigmoid(2u) */
    float open = 0;
    switch (f) {
    case SBP_RELU:
        *slope = 0;
        return x > 0 ? 1.0F : 0.0F;
    case SBP_GELU:
        *slope = expf(-x * x / 2) * 0.3989422804F; /* 1 / sqrt(2 pi) */
        return erfcf(-x * (float)M_SQRT1_2) / 2;
    case SBP_GELU_TANH:
        open = 1 / (1 + expf(-root * (x + cubic * x * x * x)));
        *slope = open * (1 - open) * root * (1 + 3 * cubic * x * x);
        return open;
    default:
        open = 1 / (1 + expf(-x));
        *slope = open * (1 - open);
        return open;
    }
}

void sbp_cpu_activate(SBP_CPU, float *out, const float *x, const float *dy, sbp_activation f,
                      int64_t n)
{
    for (int64_t i = 0; i < n; i++) {
        float slope = 0;
        float open = gate(f, x[i], &slope);
        out[i] = dy ? dy[i] * (open + x[i] * slope) : x[i] * open;
    }
}

void sbp_cpu_dropout(SBP_CPU, float *out, const float *x, const sbp_shard *shard,
                     const sbp_shard *whole, sbp_dropout dropout)
{
    int64_t length = sbp_shard_row_length(shard);
    for (int64_t row = 0, rows = sbp_shard_rows(shard); row < rows; row++) {
        int64_t first = sbp_shard_row_offset(shard, whole, row);
        for (int64_t j = 0; j < length; j++)
            *out++ = *x++ * (float)sbp_dropout_factor(dropout.key, first + j, dropout.rate);
    }
}

void sbp_cpu_add_squares(SBP_CPU, float *total, const float *x, int64_t n)
{
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < n; i++)
        sum += (double)x[i] * x[i];
    *total = (float)(*total + sum);
}

/* As torch.optim.AdamW and Adam do it. */
void sbp_cpu_adamw(SBP_CPU, float *weights, float *moments, const float *gradient, int64_t n,
                   const sbp_adamw *settings)
{
    const double *beta = settings->beta;
    float decay = settings->decays_gradient ? (float)settings->weight_decay : 0;
    float keep = settings->decays_gradient ? 1 : (float)(1 - settings->lr * settings->weight_decay);
    float rate = (float)(settings->lr / (1 - pow(beta[0], (double)settings->step)));
    float unbias = (float)(1 / sqrt(1 - pow(beta[1], (double)settings->step)));
    float fresh[2] = {(float)(1 - beta[0]), (float)(1 - beta[1])};
    float scale = (float)settings->gradient_scale;
    float eps = (float)settings->eps;
    float *first = moments;
    float *second = moments + n;
#pragma omp simd
    for (int64_t i = 0; i < n; i++) {
        float g = gradient[i] * scale + decay * weights[i];
        first[i] += fresh[0] * (g - first[i]);
        second[i] += fresh[1] * (g * g - second[i]);
        weights[i] = weights[i] * keep - rate * first[i] / (sqrtf(second[i]) * unbias + eps);
    }
}
