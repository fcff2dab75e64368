/* Normalisations of rows. Long sums are taken in double. */
#include "device/cpu/cpu.h"
#include "device/cpu/math.h"

/* A row less `mean`, times `scale`, is normal. */
typedef struct {
    float mean, scale;
} row_statistics;

SBP_INLINE row_statistics statistics_of(const float *x, const sbp_norm *norm)
{
    int64_t n = norm->rows.columns;
    double sum = 0;
    double squares = 0;
    if (norm->centers) {
#pragma omp simd reduction(+ : sum)
        for (int64_t j = 0; j < n; j++)
            sum += x[j];
    }
    float mean = (float)(sum / (double)n);
#pragma omp simd reduction(+ : squares)
    for (int64_t j = 0; j < n; j++)
        squares += (double)(x[j] - mean) * (x[j] - mean);
    return (row_statistics){mean, (float)(1 / sqrt(squares / (double)n + norm->epsilon))};
}

SBP_VECTORISED static void normalise(float *out, const float *x, const sbp_norm *norm)
{
    const row_statistics s = statistics_of(x, norm);
    const float *gain = norm->gain;
    const float *bias = norm->bias;
    int64_t n = norm->rows.columns;
    float offset = norm->offset;
    for (int64_t j = 0; !gain && j < n; j++)
        out[j] = (x[j] - s.mean) * s.scale;
    for (int64_t j = 0; gain && j < n; j++)
        out[j] = (gain[j] + offset) * ((x[j] - s.mean) * s.scale);
    for (int64_t j = 0; bias && j < n; j++)
        out[j] += bias[j];
}

void sbp_cpu_norm(SBP_CPU, void *out_data, const sbp_norm *norm)
{
    float *out = out_data;
    const float *x = norm->x;
    int64_t n = norm->rows.columns;
    SBP_EACH(r, norm->rows.rows, norm->rows.rows * n, normalise(out + r * n, x + r * n, norm));
}

/* Without a gain, the caller's constant NULL gives it loops of its own. */
SBP_INLINE void input_gradient(float *dx, bool adds, const float *dy, const float *x,
                               const float *gain, const sbp_norm *norm, row_statistics s)
{
    int64_t n = norm->rows.columns;
    float offset = norm->offset;
    double along = 0;
    double across = 0;
#pragma omp simd reduction(+ : along, across)
    for (int64_t j = 0; j < n; j++) {
        float weighed = dy[j] * (gain ? gain[j] + offset : 1);
        along += (double)weighed * (x[j] - s.mean);
        across += weighed;
    }
    float pull = (float)(along / (double)n) * s.scale * s.scale;
    float shift = norm->centers ? (float)(across / (double)n) : 0;
    if (!adds)
        memset(dx, 0, (size_t)n * sizeof *dx);
#pragma omp simd
    for (int64_t j = 0; j < n; j++)
        dx[j] += s.scale * (dy[j] * (gain ? gain[j] + offset : 1) - shift - (x[j] - s.mean) * pull);
}

/* On one thread, since all rows add to the gain's gradient. */
SBP_VECTORISED void sbp_cpu_norm_backward(SBP_CPU, sbp_gradient dx, sbp_gradient dgain_out,
                                          const void *dy_data, const sbp_norm *norm)
{
    int64_t n = norm->rows.columns;
    float *dgain = sbp_cpu_begin_sum(dev, dgain_out, n);
    const float *dy = dy_data;
    const float *x = norm->x;
    for (int64_t r = 0; r < norm->rows.rows; r++, dy += n, x += n) {
        const row_statistics s = statistics_of(x, norm);
        if (dx.data && norm->gain)
            input_gradient((float *)dx.data + r * n, dx.adds, dy, x, norm->gain, norm, s);
        else if (dx.data)
            input_gradient((float *)dx.data + r * n, dx.adds, dy, x, NULL, norm, s);
        for (int64_t j = 0; dgain && j < n; j++)
            dgain[j] += dy[j] * (x[j] - s.mean) * s.scale;
    }
}
