/* The arithmetic of one element, which every device shares. Before including this, a device defines
 * SBP_PURE (libsbp/base/random.h) and its own sbp_exp() and sbp_reciprocal(). */
#ifndef SBP_DEVICE_FORMULAS_H
#define SBP_DEVICE_FORMULAS_H

#include <math.h>

#include "device/device.h"

/* Every activation here is x times a gate. This gives the gate, and its derivative in `slope`. */
SBP_PURE float sbp_gate(sbp_activation f, float x, float *slope)
{
    const float cubic = 0.044715F;
    const float root = 1.5957691216F; /* 2 sqrt(2 / pi), since (1 + tanh u) / 2 = sigmoid(2u) */
    float open = 0;
    switch (f) {
    case SBP_RELU:
        *slope = 0;
        return x > 0 ? 1.0F : 0.0F;
    case SBP_RELU2:
        *slope = x > 0 ? 1.0F : 0.0F;
        return x > 0 ? x : 0.0F;
    case SBP_GELU:
        *slope = sbp_exp(-x * x / 2) * 0.3989422804F; /* 1 / sqrt(2 pi) */
        return erfcf(-x * (float)M_SQRT1_2) / 2;
    case SBP_GELU_TANH:
        open = sbp_reciprocal(1 + sbp_exp(-root * (x + cubic * x * x * x)));
        *slope = open * (1 - open) * root * (1 + 3 * cubic * x * x);
        return open;
    default:
        open = sbp_reciprocal(1 + sbp_exp(-x));
        *slope = open * (1 - open);
        return open;
    }
}

SBP_PURE float sbp_sigmoid(float x)
{
    return sbp_reciprocal(1 + sbp_exp(-x));
}

/* Near 0 the closed form cancels, so there it is Taylor's series. Both are within 3e-7 of it. */
SBP_PURE float sbp_tanh(float x)
{
    float s = x * x;
    float series =
        x + x * s *
                (-1.0F / 3 +
                 s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835 - s * 1382.0F / 155925))));
    float closed = 2 * sbp_sigmoid(2 * x) - 1;
    return s < 0.16F ? series : closed;
}

/* The links that take their slope from their output: of a cap, and of a sigmoid. */
SBP_PURE float sbp_squash(sbp_link_kind kind, float a, float b, float cap, float per_cap)
{
    if (kind == SBP_LINK_CAP)
        return cap * sbp_tanh(a * per_cap);
    if (kind == SBP_LINK_CAP_BACKWARD)
        return b * (1 - a * per_cap * (a * per_cap));
    return kind == SBP_LINK_SIGMOID ? sbp_sigmoid(a) : b * a * (1 - a);
}

/* A gated unit, and its slopes by its two inputs. */
typedef struct {
    float value, by_gate, by_up;
} sbp_gated;

SBP_PURE sbp_gated sbp_gated_by(sbp_activation f, float gate, float up)
{
    float slope = 0;
    float open = sbp_gate(f, gate, &slope);
    sbp_gated unit = {gate * open * up, (open + gate * slope) * up, gate * open};
    return unit;
}

SBP_PURE sbp_gated sbp_gated_within(float limit, float alpha, float gate, float up)
{
    float low = gate > limit ? limit : gate;
    float raised = up < -limit ? -limit : up;
    float factor = (raised > limit ? limit : raised) + 1;
    float open = sbp_sigmoid(alpha * low);
    float by_gate = (open + alpha * low * open * (1 - open)) * factor;
    sbp_gated unit = {low * open * factor, gate > limit ? 0 : by_gate,
                      fabsf(up) > limit ? 0 : low * open};
    return unit;
}

typedef struct {
    float scale, decay, keep, rate, unbias, fresh[2], eps;
} sbp_adam_step;

/* As torch.optim.AdamW and Adam do it, with clipping. */
static inline sbp_adam_step sbp_adam_step_of(const sbp_optimizer *settings)
{
    const double *beta = settings->beta;
    sbp_adam_step s;
    s.scale = (float)settings->gradient_scale;
    s.decay = settings->decays_gradient ? (float)settings->weight_decay : 0;
    s.keep = settings->decays_gradient ? 1 : (float)(1 - settings->lr * settings->weight_decay);
    s.rate = (float)(settings->lr / (1 - pow(beta[0], (double)settings->step)));
    s.unbias = (float)(1 / sqrt(1 - pow(beta[1], (double)settings->step)));
    s.fresh[0] = (float)(1 - beta[0]);
    s.fresh[1] = (float)(1 - beta[1]);
    s.eps = (float)settings->eps;
    return s;
}

SBP_PURE void sbp_adam_update(float *weight, float *first, float *second, float gradient,
                              const sbp_adam_step *s, bool decays)
{
    float old = *weight;
    float g = gradient * s->scale + (decays ? s->decay : 0) * old;
    float mean = *first + s->fresh[0] * (g - *first);
    float square = *second + s->fresh[1] * (g * g - *second);
    *first = mean;
    *second = square;
    *weight = old * (decays ? s->keep : 1) - s->rate * mean / (sqrtf(square) * s->unbias + s->eps);
}

typedef struct {
    float scale, eps, lr, decay;
    float keep_row, keep_column;   /* of an old mean, */
    float fresh_row, fresh_column; /* and of a sum of squares */
    float elements;                /* of the whole parameter */
    bool scales_parameter;
} sbp_adafactor_step;

/* As transformers' Adafactor does it with relative_step=False, and its other defaults. */
static inline sbp_adafactor_step sbp_adafactor_step_of(const sbp_optimizer *settings,
                                                       const sbp_factored *p)
{
    double fresh = pow((double)settings->step, -0.8);
    sbp_adafactor_step s;
    s.scale = (float)settings->gradient_scale;
    s.eps = (float)settings->eps;
    s.lr = (float)settings->lr;
    s.decay = p->shard.decays ? (float)settings->weight_decay : 0;
    s.keep_row = p->carries_rows ? (float)(1 - fresh) : 0;
    s.keep_column = p->carries_columns ? (float)(1 - fresh) : 0;
    s.fresh_row = (float)(fresh / (double)p->all_columns);
    s.fresh_column = (float)(fresh / (double)p->all_rows);
    s.elements = (float)(p->all_matrices * p->all_rows * p->all_columns);
    s.scales_parameter = settings->scales_parameter;
    return s;
}

SBP_PURE float sbp_adafactor_square(float gradient, const sbp_adafactor_step *s)
{
    float g = gradient * s->scale;
    return g * g + s->eps;
}

/* An element's update is its gradient times this, over the root of its column's mean. The roots are
 * taken apart, since a row without a gradient has a mean of 1e-30. */
SBP_PURE float sbp_adafactor_row_factor(const sbp_factored *p, int64_t row,
                                        const sbp_adafactor_step *s)
{
    if (!p->row_moments)
        return s->scale;
    return s->scale * sqrtf(p->sums[SBP_ROW_MOMENTS] / (float)p->all_rows) /
           sqrtf(p->row_moments[row]);
}

/* Over a stack's matrices, of which each has `stride` such numbers. */
SBP_PURE float sbp_adafactor_total(const sbp_factored *p, const float *own, int stride)
{
    float total = 0;
    for (int64_t m = 0; m < p->all_matrices; m++)
        total += own[(m - p->matrix) * stride];
    return total;
}

SBP_PURE float sbp_adafactor_rate(const sbp_factored *p, const sbp_adafactor_step *s)
{
    const float least_scale = 1e-3F;
    float scale = sqrtf(sbp_adafactor_total(p, p->sums + SBP_WEIGHT_SQUARES, SBP_FACTORED_SUMS) /
                        s->elements);
    return s->scales_parameter ? s->lr * fmaxf(least_scale, scale) : s->lr;
}

/* Brings the update's root mean square down to 1. */
SBP_PURE float sbp_adafactor_clipping(const sbp_factored *p, const sbp_adafactor_step *s)
{
    return 1 / fmaxf(1, sqrtf(sbp_adafactor_total(p, p->update_squares, 1) / s->elements));
}

#endif
