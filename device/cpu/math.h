/* Pieces of kernels, written so that the compiler vectorises the loops around them. */
#ifndef SBP_DEVICE_CPU_MATH_H
#define SBP_DEVICE_CPU_MATH_H

#define SBP_INLINE static inline __attribute__((always_inline))
#define SBP_PURE SBP_INLINE

#include "device/device.h"
#include "libsbp/base/random.h"
#include "libsbp/base/vector.h"
#include "libsbp/number.h"

/* One instruction, unlike fmaxf(). With a NaN it gives `b`. */
SBP_INLINE float sbp_larger(float a, float b)
{
    return a > b ? a : b;
}

/* e^x = 2^k e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r: within 2e-7 of the truth. It is
 * 0 below -80, which keeps slow subnormal numbers out of the products that follow. NaN stays. */
SBP_INLINE float sbp_exp(float x)
{
    const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the lowest bits */
    float raised = x < -80 ? -80 : x;
    float bounded = raised > 88 ? 88 : raised;
    float shifted = bounded * (float)M_LOG2E + rounder;
    float k = shifted - rounder;
    float r = (bounded - k * 0x1.62e4p-1F) - k * 0x1.7f7d1cp-20F; /* ln 2, in two parts */
    float square = r * r;
    float series = 1 + (r + square * ((1.0F / 2 + r * (1.0F / 6)) +
                                      square * ((1.0F / 24 + r * (1.0F / 120)) +
                                                square * (1.0F / 720 + r * (1.0F / 5040)))));
    float power = sbp_float_of_bits((sbp_bits_of_float(shifted) + 127) << 23);
    return x < -80 ? 0 : series * power;
}

SBP_INLINE float sbp_reciprocal(float x)
{
    return 1 / x;
}

SBP_INLINE float sbp_largest(const float *x, int64_t n)
{
    enum { LANES = 16 };
    float most[LANES];
    int64_t i = 0;
    for (int l = 0; l < LANES; l++)
        most[l] = -INFINITY;
    for (; i + LANES <= n; i += LANES)
#pragma omp simd
        for (int l = 0; l < LANES; l++)
            most[l] = sbp_larger(x[i + l], most[l]);
    float result = -INFINITY;
    for (int l = 0; l < LANES; l++)
        result = sbp_larger(most[l], result);
    for (; i < n; i++)
        result = sbp_larger(x[i], result);
    return result;
}

SBP_INLINE double sbp_dot(const float *a, const float *b, int64_t n)
{
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* out = x times `scale` times dropout's factors for the elements from `first` on. */
SBP_INLINE void sbp_drop(float *out, const float *x, int64_t n, int64_t first, sbp_dropout dropout,
                         float scale)
{
    uint32_t threshold = sbp_dropout_threshold(dropout.rate);
    float kept = (float)(scale / (1 - dropout.rate));
    if (threshold == 0) {
#pragma omp simd
        for (int64_t i = 0; i < n; i++)
            out[i] = x[i] * kept;
        return;
    }
    for (int64_t done = 0, length = 0; done < n; done += length) {
        uint32_t place = (uint32_t)((first + done) % SBP_DROPOUT_BLOCK);
        uint64_t key = sbp_random(dropout.key, (uint64_t)(first + done) / SBP_DROPOUT_BLOCK);
        length = sbp_min(n - done, SBP_DROPOUT_BLOCK - place);
#pragma omp simd
        for (int i = 0; i < (int)length; i++)
            out[done + i] =
                x[done + i] * (sbp_random_32(key, place + (uint32_t)i) >= threshold ? kept : 0);
    }
}

#endif
