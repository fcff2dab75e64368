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

typedef struct {
    float scale, decay, keep, rate, unbias, fresh[2], eps;
} sbp_adam_step;

/* As torch.optim.AdamW and Adam do it, with clipping. */
static inline sbp_adam_step sbp_adam_step_of(const sbp_adamw *settings)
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
                              const sbp_adam_step *s)
{
    float old = *weight;
    float g = gradient * s->scale + s->decay * old;
    float mean = *first + s->fresh[0] * (g - *first);
    float square = *second + s->fresh[1] * (g * g - *second);
    *first = mean;
    *second = square;
    *weight = old * s->keep - s->rate * mean / (sqrtf(square) * s->unbias + s->eps);
}

#endif
