#include <math.h>

#include "device/cpu/cpu.h"
#include "device/cpu/math.h"

SBP_VECTORISED void sbp_cpu_add(SBP_CPU, float *out, const float *a, const float *b, int64_t n)
{
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        out[i] = a[i] + b[i];
}

SBP_VECTORISED void sbp_cpu_multiply(SBP_CPU, float *out, const float *a, const float *b, int64_t n)
{
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        out[i] = a[i] * b[i];
}

SBP_VECTORISED void sbp_cpu_scale(SBP_CPU, float *out, const float *x, float factor, int64_t n)
{
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        out[i] = factor * x[i];
}

/* Every activation here is x times a gate. This gives the gate, and its derivative in `slope`. */
SBP_INLINE float gate(sbp_activation f, float x, float *slope)
{
    const float cubic = 0.044715F;
    const float root = 1.5957691216F; /* 2 sqrt(2 / pi), since (1 + tanh u) / 2 = sigmoid(2u) */
    float open = 0;
    switch (f) {
    case SBP_RELU:
        *slope = 0;
        return x > 0 ? 1.0F : 0.0F;
    case SBP_GELU:
        *slope = sbp_exp(-x * x / 2) * 0.3989422804F; /* 1 / sqrt(2 pi) */
        return erfcf(-x * (float)M_SQRT1_2) / 2;
    case SBP_GELU_TANH:
        open = 1 / (1 + sbp_exp(-root * (x + cubic * x * x * x)));
        *slope = open * (1 - open) * root * (1 + 3 * cubic * x * x);
        return open;
    default:
        open = 1 / (1 + sbp_exp(-x));
        *slope = open * (1 - open);
        return open;
    }
}

SBP_INLINE void activate(float *out, const float *x, const float *dy, sbp_activation f, int64_t n)
{
    for (int64_t i = 0; i < n && !dy; i++) {
        float slope = 0;
        out[i] = x[i] * gate(f, x[i], &slope);
    }
    for (int64_t i = 0; i < n && dy; i++) {
        float slope = 0;
        float open = gate(f, x[i], &slope);
        out[i] = dy[i] * (open + x[i] * slope);
    }
}

/* Each call has a constant function, and so a loop of its own. */
SBP_VECTORISED void sbp_cpu_activate(SBP_CPU, float *out, const float *x, const float *dy,
                                     sbp_activation f, int64_t n)
{
    if (f == SBP_RELU)
        activate(out, x, dy, SBP_RELU, n);
    else if (f == SBP_GELU)
        activate(out, x, dy, SBP_GELU, n);
    else if (f == SBP_GELU_TANH)
        activate(out, x, dy, SBP_GELU_TANH, n);
    else
        activate(out, x, dy, SBP_SILU, n);
}

SBP_VECTORISED void sbp_cpu_dropout(SBP_CPU, float *out, const float *x, const sbp_shard *shard,
                                    const sbp_shard *whole, sbp_dropout dropout, int64_t first,
                                    int64_t n)
{
    sbp_flat_copy flat = sbp_copy_flatten(&(sbp_region_copy){shard, whole, shard, sizeof *x});
    int64_t row = sbp_shard_row_length(&flat.region);
    for (int64_t done = 0, length = 0; done < n; done += length) {
        int64_t at = first + done;
        length = sbp_min(n - done, row - at % row);
        sbp_drop(out + done, x + done, length,
                 sbp_shard_row_offset(&flat.region, &flat.to, at / row) + at % row, dropout, 1);
    }
}

SBP_VECTORISED static double squares(const float *x, int64_t start, int64_t stop)
{
    enum { LANES = 32 };
    double lane[LANES] = {0};
    double sum = 0;
    for (; start + LANES <= stop; start += LANES)
#pragma omp simd
        for (int l = 0; l < LANES; l++)
            lane[l] += (double)x[start + l] * x[start + l];
    for (; start < stop; start++)
        sum += (double)x[start] * x[start];
    for (int l = 0; l < LANES; l++)
        sum += lane[l];
    return sum;
}

void sbp_cpu_add_squares(SBP_CPU, float *total, const float *x, int64_t n)
{
    double part[SBP_CPU_PARTS];
    double sum = *total;
    SBP_EACH(p, SBP_CPU_PARTS, n,
             part[p] = squares(x, sbp_cpu_part_start(n, p), sbp_cpu_part_start(n, p + 1)));
    for (int p = 0; p < SBP_CPU_PARTS; p++)
        sum += part[p];
    *total = (float)sum;
}

typedef struct {
    float scale, decay, keep, rate, unbias, fresh[2], eps;
} adam_step;

SBP_VECTORISED static void take_step(float *weights, float *first, float *second,
                                     const float *gradient, int64_t start, int64_t stop,
                                     adam_step s)
{
#pragma omp simd
    for (int64_t i = start; i < stop; i++) {
        float g = gradient[i] * s.scale + s.decay * weights[i];
        float mean = first[i] + s.fresh[0] * (g - first[i]);
        float square = second[i] + s.fresh[1] * (g * g - second[i]);
        first[i] = mean;
        second[i] = square;
        weights[i] = weights[i] * s.keep - s.rate * mean / (sqrtf(square) * s.unbias + s.eps);
    }
}

/* As torch.optim.AdamW and Adam do it, with clipping, in one pass. */
void sbp_cpu_adamw(SBP_CPU, float *weights, float *moments, const float *gradient, int64_t n,
                   const sbp_adamw *settings)
{
    const double *beta = settings->beta;
    const adam_step s = {
        .scale = (float)settings->gradient_scale,
        .decay = settings->decays_gradient ? (float)settings->weight_decay : 0,
        .keep = settings->decays_gradient ? 1 : (float)(1 - settings->lr * settings->weight_decay),
        .rate = (float)(settings->lr / (1 - pow(beta[0], (double)settings->step))),
        .unbias = (float)(1 / sqrt(1 - pow(beta[1], (double)settings->step))),
        .fresh = {(float)(1 - beta[0]), (float)(1 - beta[1])},
        .eps = (float)settings->eps};
    SBP_EACH(p, SBP_CPU_PARTS, n,
             take_step(weights, moments, moments + n, gradient, sbp_cpu_part_start(n, p),
                       sbp_cpu_part_start(n, p + 1), s));
}
