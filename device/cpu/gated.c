/* Gated units, whose two inputs lie side by side. */
#include "device/cpu/cpu.h"
#include "device/cpu/math.h"
#include "device/formulas.h"

/* With `dy` the pass is backward, and `out` the inputs' gradient. */
typedef struct {
    float *out, *dweight;
    const float *x, *dy;
    float weight;
} gated_row;

SBP_INLINE sbp_gated unit_of(const sbp_glu *glu, bool is_clamped, sbp_activation f, const float *x)
{
    return is_clamped ? sbp_gated_within(glu->limit, glu->alpha, x[0], x[1])
                      : sbp_gated_by(f, x[0], x[1]);
}

SBP_INLINE void run_as(const sbp_glu *given, bool is_clamped, sbp_activation f, gated_row r)
{
    const sbp_glu glu = *given;
    float along = 0;
    if (!r.dy) {
#pragma omp simd
        for (int64_t j = 0; j < glu.units; j++)
            r.out[j] = r.weight * unit_of(&glu, is_clamped, f, r.x + 2 * j).value;
        return;
    }
#pragma omp simd reduction(+ : along)
    for (int64_t j = 0; j < glu.units; j++) {
        const sbp_gated unit = unit_of(&glu, is_clamped, f, r.x + 2 * j);
        along += r.dy[j] * unit.value;
        r.out[2 * j] = r.weight * r.dy[j] * unit.by_gate;
        r.out[2 * j + 1] = r.weight * r.dy[j] * unit.by_up;
    }
    if (r.dweight)
        *r.dweight = along;
}

/* For a router that is trained over experts that are not, in the first layer. */
static float weight_gradient(const sbp_glu *glu, const float *x, const float *dy)
{
    double along = 0;
    for (int64_t j = 0; j < glu->units; j++)
        along += dy[j] * unit_of(glu, glu->is_clamped, glu->activation, x + 2 * j).value;
    return (float)along;
}

/* The usual functions are constants, and so have loops of their own. */
SBP_VECTORISED static void run_row(const sbp_glu *glu, gated_row r, int64_t row)
{
    r.x = (const float *)glu->x + 2 * row * glu->units;
    r.weight = glu->weights ? ((const float *)glu->weights)[row] : 1;
    if (r.dy)
        r.dy += row * glu->units;
    if (r.dweight)
        r.dweight += row;
    if (r.out)
        r.out += (r.dy ? 2 : 1) * row * glu->units;
    if (!r.out && r.dweight && r.dy)
        *r.dweight = weight_gradient(glu, r.x, r.dy);
    if (!r.out)
        return;
    if (glu->is_clamped)
        run_as(glu, true, SBP_SILU, r);
    else if (glu->activation == SBP_SILU)
        run_as(glu, false, SBP_SILU, r);
    else if (glu->activation == SBP_GELU_TANH)
        run_as(glu, false, SBP_GELU_TANH, r);
    else
        run_as(glu, false, glu->activation, r);
}

void sbp_cpu_glu(SBP_CPU, void *out, const sbp_glu *glu)
{
    SBP_EACH(r, glu->rows, 2 * glu->rows * glu->units, run_row(glu, (gated_row){.out = out}, r));
}

void sbp_cpu_glu_backward(SBP_CPU, void *dx, void *dweights, const void *dy, const sbp_glu *glu)
{
    const gated_row first = {.out = dx, .dweight = dweights, .dy = dy};
    SBP_EACH(r, glu->rows, 4 * glu->rows * glu->units, run_row(glu, first, r));
}
