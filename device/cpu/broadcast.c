/* A vector spread over a tensor, and a tensor summed to a vector. */
#include "device/cpu/cpu.h"
#include "device/cpu/math.h"

/* `step` is 1 where the vector runs along the elements, and 0 where one of its values meets all. */
SBP_INLINE void join(float *out, const float *x, const float *vector, int step, bool multiplies,
                     int64_t n)
{
    for (int64_t j = 0; !x && j < n; j++)
        out[j] = vector[j * step];
    for (int64_t j = 0; x && !multiplies && j < n; j++)
        out[j] = x[j] + vector[j * step];
    for (int64_t j = 0; x && multiplies && j < n; j++)
        out[j] = x[j] * vector[j * step];
}

SBP_VECTORISED static void spread_run(float *out, const float *x, const float *vector,
                                      bool multiplies, sbp_folding s, int64_t run)
{
    int64_t n = s.inner == 1 ? s.middle : s.inner;
    if (x)
        x += run * n;
    if (s.inner == 1)
        join(out + run * n, x, vector, 1, multiplies, n);
    else
        join(out + run * n, x, vector + run % s.middle, 0, multiplies, n);
}

void sbp_cpu_broadcast(SBP_CPU, void *out, const void *x, const void *vector, bool multiplies,
                       sbp_folding shape)
{
    int64_t work = shape.outer * shape.middle * shape.inner;
    if (work)
        SBP_EACH(run, shape.inner == 1 ? shape.outer : shape.outer * shape.middle, work,
                 spread_run(out, x, vector, multiplies, shape, run));
}

enum { STRIP = 256 }; /* elements of the vector whose sums stay in the cache */

SBP_INLINE void add_strip(double *sum, const float *x, const float *factor, int64_t n,
                          int64_t inner)
{
    for (int64_t j = 0; inner == 1 && j < n; j++)
        sum[j] += factor ? (double)x[j] * factor[j] : x[j];
    for (int64_t j = 0; inner != 1 && j < n; j++) {
        double own = 0;
#pragma omp simd reduction(+ : own)
        for (int64_t i = j * inner; i < (j + 1) * inner; i++)
            own += factor ? (double)x[i] * factor[i] : x[i];
        sum[j] += own;
    }
}

SBP_VECTORISED static void fold_strip(sbp_gradient out, const float *x, const float *factor,
                                      sbp_folding s, int64_t first)
{
    double sum[STRIP] = {0};
    float *vector = (float *)out.data + first;
    int64_t n = sbp_min(STRIP, s.middle - first);
    for (int64_t o = 0; o < s.outer; o++) {
        int64_t at = (o * s.middle + first) * s.inner;
        if (factor)
            add_strip(sum, x + at, factor + at, n, s.inner);
        else
            add_strip(sum, x + at, NULL, n, s.inner);
    }
    for (int64_t j = 0; j < n; j++)
        vector[j] =
            (float)(s.divisor > 0 ? sum[j] / s.divisor : sum[j]) + (out.adds ? vector[j] : 0);
}

void sbp_cpu_fold(SBP_CPU, sbp_gradient out, const void *x, const void *factor, sbp_folding shape)
{
    if (out.data)
        SBP_EACH(strip, (shape.middle + STRIP - 1) / STRIP,
                 shape.outer * shape.middle * shape.inner,
                 fold_strip(out, x, factor, shape, strip * STRIP));
}
