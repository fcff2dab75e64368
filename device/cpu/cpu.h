/* The CPU's primitives, as device.h describes them. */
#ifndef SBP_DEVICE_CPU_CPU_H
#define SBP_DEVICE_CPU_CPU_H

#include "device/device.h"

/* The first parameter of each. The CPU has no state, so none reads it. */
#define SBP_CPU __attribute__((unused)) const sbp_device *dev

void sbp_cpu_add(SBP_CPU, float *out, const float *a, const float *b, int64_t n);
void sbp_cpu_multiply(SBP_CPU, float *out, const float *a, const float *b, int64_t n);
void sbp_cpu_scale(SBP_CPU, float *out, const float *x, float factor, int64_t n);
void sbp_cpu_activate(SBP_CPU, float *out, const float *x, const float *dy, sbp_activation f,
                      int64_t n);
void sbp_cpu_dropout(SBP_CPU, float *out, const float *x, const sbp_shard *shard,
                     const sbp_shard *whole, sbp_dropout dropout);
void sbp_cpu_rms_norm(SBP_CPU, float *out, const float *x, const float *gain, sbp_rows rows,
                      float epsilon);
void sbp_cpu_rms_norm_backward(SBP_CPU, float *dx, float *dgain, const float *dy, const float *x,
                               const float *gain, sbp_rows rows, float epsilon);
void sbp_cpu_row_max(SBP_CPU, float *out, const float *x, sbp_rows rows);
void sbp_cpu_sum_exp(SBP_CPU, float *out, const float *x, const float *shift, sbp_rows rows);
void sbp_cpu_sum_exp_backward(SBP_CPU, float *dx, const float *dy, const float *x,
                              const float *shift, sbp_rows rows);
void sbp_cpu_pick(SBP_CPU, float *out, const float *x, const int32_t *labels, sbp_rows rows);
void sbp_cpu_pick_backward(SBP_CPU, float *dx, const float *dy, const int32_t *labels,
                           sbp_rows rows);
void sbp_cpu_cross_entropy(SBP_CPU, float *loss, const float *shift, const float *sum,
                           const float *picked, const int32_t *labels, const int32_t *count,
                           int64_t n);
void sbp_cpu_cross_entropy_backward(SBP_CPU, float *dsum, float *dpicked, const float *dloss,
                                    const float *sum, const int32_t *labels, const int32_t *count,
                                    int64_t n);
void sbp_cpu_lookup(SBP_CPU, float *out, const float *table, const int32_t *ids, sbp_lookup lookup);
void sbp_cpu_lookup_backward(SBP_CPU, float *dtable, const float *dy, const int32_t *ids,
                             sbp_lookup lookup);
void sbp_cpu_position_bias(SBP_CPU, float *bias, const float *table,
                           const sbp_position_bias *range);
void sbp_cpu_position_bias_backward(SBP_CPU, float *dtable, const float *dbias,
                                    const sbp_position_bias *range);
void sbp_cpu_attention_weights(SBP_CPU, float *scores, const sbp_score_tile *tile);
void sbp_cpu_attention_weights_backward(SBP_CPU, float *scores, float *gradients,
                                        const sbp_score_tile *tile);
void sbp_cpu_add_squares(SBP_CPU, float *total, const float *x, int64_t n);
void sbp_cpu_adamw(SBP_CPU, float *weights, float *moments, const float *gradient, int64_t n,
                   const sbp_adamw *settings);

#endif
