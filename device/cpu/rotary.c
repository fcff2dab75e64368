/* Rotary position embedding. A position's sines serve all its samples and heads. */
#include "device/cpu/cpu.h"
#include "device/cpu/math.h"

/* Half of the angle, less whole turns, is within a quarter turn. There these series are within
 * 1e-9. */
SBP_INLINE void sine_and_cosine(float *sine, float *cosine, double angle, double gain)
{
    const double rounder = 0x1.8p52;
    double turns = (angle * (0.5 / M_PI) + rounder) - rounder;
    double h = (angle - turns * (2 * M_PI)) / 2;
    double s = 1;
    double c = 1;
#pragma GCC unroll 7
    for (int n = 14; n > 0; n -= 2) {
        s = 1 - s * (h * h) * (1.0 / (n * (n + 1)));
        c = 1 - c * (h * h) * (1.0 / (n * (n - 1)));
    }
    *sine = (float)(gain * 2 * s * h * c);
    *cosine = (float)(gain * (c * c - s * h * (s * h)));
}

/* A pair's elements are `apart`, and each pair `step` after the last. */
SBP_INLINE void turn_head(float *out, const float *x, const float *sine, const float *cosine,
                          int64_t pairs, int64_t step, int64_t apart)
{
#pragma omp simd
    for (int64_t p = 0; p < pairs; p++) {
        float a = x[p * step];
        float b = x[p * step + apart];
        out[p * step] = a * cosine[p] - b * sine[p];
        out[p * step + apart] = b * cosine[p] + a * sine[p];
    }
}

SBP_VECTORISED static void turn_position(float *out, const float *x, const sbp_rotary *r,
                                         int64_t index)
{
    float sine[SBP_MOST_ROTARY_PAIRS];
    float cosine[SBP_MOST_ROTARY_PAIRS];
    int64_t number = r->first_position + index;
    float position = (float)((r->order ? r->order[number] : number) * (r->turns_back ? -1 : 1));
#pragma omp simd
    for (int64_t p = 0; p < r->pairs; p++)
        sine_and_cosine(&sine[p], &cosine[p], position * r->frequency[p], r->gain);
    for (int64_t s = 0; s < r->samples; s++) {
        int64_t row = (s * r->positions + index) * r->heads * r->depth;
        if (2 * r->pairs < r->depth)
            memcpy(out + row, x + row, (size_t)(r->heads * r->depth) * sizeof *x);
        for (int64_t h = 0, at = row + r->first; h < r->heads; h++, at += r->depth)
            if (r->is_interleaved)
                turn_head(out + at, x + at, sine, cosine, r->pairs, 2, 1);
            else
                turn_head(out + at, x + at, sine, cosine, r->pairs, 1, r->pairs);
    }
}

void sbp_cpu_rotary(SBP_CPU, void *out, const void *x, const sbp_rotary *rotary)
{
    int64_t work = rotary->samples * rotary->positions * rotary->heads * rotary->depth;
    if (work)
        SBP_EACH(p, rotary->positions, work, turn_position(out, x, rotary, p));
}
