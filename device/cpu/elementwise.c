#include <math.h>

#include "device/cpu/cpu.h"
#include "device/cpu/math.h"
#include "device/formulas.h"

SBP_VECTORISED void sbp_cpu_add(SBP_CPU, void *out_data, const void *a_data, const void *b_data,
                                int64_t n)
{
    float *out = out_data;
    const float *a = a_data;
    const float *b = b_data;
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        out[i] = a[i] + b[i];
}

SBP_VECTORISED void sbp_cpu_multiply(SBP_CPU, void *out_data, const void *a_data,
                                     const void *b_data, int64_t n)
{
    float *out = out_data;
    const float *a = a_data;
    const float *b = b_data;
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        out[i] = a[i] * b[i];
}

SBP_VECTORISED void sbp_cpu_scale(SBP_CPU, void *out_data, const void *x_data, float factor,
                                  int64_t n)
{
    float *out = out_data;
    const float *x = x_data;
#pragma omp simd
    for (int64_t i = 0; i < n; i++)
        out[i] = factor * x[i];
}

SBP_INLINE void activate(float *out, const float *x, const float *dy, sbp_activation f, int64_t n)
{
    for (int64_t i = 0; i < n && !dy; i++) {
        float slope = 0;
        out[i] = x[i] * sbp_gate(f, x[i], &slope);
    }
    for (int64_t i = 0; i < n && dy; i++) {
        float slope = 0;
        float open = sbp_gate(f, x[i], &slope);
        out[i] = dy[i] * (open + x[i] * slope);
    }
}

/* Each call has a constant function, and so a loop of its own. */
SBP_VECTORISED void sbp_cpu_activate(SBP_CPU, void *out_data, const void *x_data,
                                     const void *dy_data, sbp_activation f, int64_t n)
{
    float *out = out_data;
    const float *x = x_data;
    const float *dy = dy_data;
    if (f == SBP_RELU)
        activate(out, x, dy, SBP_RELU, n);
    else if (f == SBP_GELU)
        activate(out, x, dy, SBP_GELU, n);
    else if (f == SBP_GELU_TANH)
        activate(out, x, dy, SBP_GELU_TANH, n);
    else
        activate(out, x, dy, SBP_SILU, n);
}

SBP_VECTORISED void sbp_cpu_dropout(SBP_CPU, void *out_data, const void *x_data,
                                    const sbp_shard *shard, const sbp_shard *whole,
                                    sbp_dropout dropout, int64_t first, int64_t n)
{
    float *out = out_data;
    const float *x = x_data;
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

void sbp_cpu_accumulate(SBP_CPU, float *total, const void *x, bool adds, int64_t n)
{
    if (adds)
        sbp_cpu_add(dev, total, x, total, n);
    else
        sbp_cpu_scale(dev, total, x, 1, n);
}

SBP_VECTORISED static void take_step(float *weights, float *first, float *second,
                                     const float *gradient, int64_t start, int64_t stop,
                                     sbp_adam_step s)
{
#pragma omp simd
    for (int64_t i = start; i < stop; i++)
        sbp_adam_update(&weights[i], &first[i], &second[i], gradient[i], &s);
}

void sbp_cpu_adamw(SBP_CPU, float *weights, float *moments, void *narrow, const float *gradient,
                   int64_t n, const sbp_adamw *settings)
{
    const sbp_adam_step s = sbp_adam_step_of(settings);
    SBP_EACH(p, SBP_CPU_PARTS, n,
             take_step(weights, moments, moments + n, gradient, sbp_cpu_part_start(n, p),
                       sbp_cpu_part_start(n, p + 1), s));
    if (narrow)
        sbp_cpu_scale(dev, narrow, weights, 1, n);
}
