/* The CPU's primitives, as device.h describes them. */
#ifndef SBP_DEVICE_CPU_CPU_H
#define SBP_DEVICE_CPU_CPU_H

#include "device/device.h"

/* The first parameter of each. The CPU has no state, so none reads it. */
#define SBP_CPU __attribute__((unused)) const sbp_device *dev

int sbp_cpu_threads_for(int64_t work); /* on about so many elements */

/* Runs `statement` for each `i` below `count`. One thread never enters OpenMP, which would
 * allocate. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `i` is declared */
// clang-format off
#define SBP_EACH(i, count, work, statement)                                                        \
    do {                                                                                           \
        if ((count) > 1 && sbp_cpu_threads_for(work) > 1) {                                        \
            _Pragma("omp parallel for schedule(static)")                                           \
            for (int64_t i = 0; i < (count); i++)                                                  \
                statement;                                                                         \
        } else {                                                                                   \
            for (int64_t i = 0; i < (count); i++)                                                  \
                statement;                                                                         \
        }                                                                                          \
    } while (0)
// clang-format on
/* NOLINTEND(bugprone-macro-parentheses) */

/* Long arrays are cut into this many parts whatever the threads, so that sums round alike. */
enum { SBP_CPU_PARTS = 64 };

static inline int64_t sbp_cpu_part_start(int64_t n, int64_t part)
{
    return part == SBP_CPU_PARTS ? n : n / SBP_CPU_PARTS / 16 * 16 * part;
}

void sbp_cpu_spread(SBP_CPU, int64_t parts, int64_t work, void (*run)(const void *, int64_t),
                    const void *context);
void sbp_cpu_chain(SBP_CPU, const sbp_chain *chain);
void sbp_cpu_rms_norm(SBP_CPU, void *out_data, const void *x_data, const void *gain_data,
                      sbp_rows rows, float epsilon);
void sbp_cpu_rms_norm_backward(SBP_CPU, sbp_gradient dx_out, sbp_gradient dgain_out,
                               const void *dy_data, const void *x_data, const void *gain_data,
                               sbp_rows rows, float epsilon);
void sbp_cpu_row_max(SBP_CPU, float *out, const void *x_data, sbp_rows rows);
void sbp_cpu_sum_exp(SBP_CPU, float *out, const void *x_data, const float *shift, sbp_rows rows);
void sbp_cpu_pick(SBP_CPU, float *out, const void *x_data, const int32_t *labels, sbp_rows rows);
void sbp_cpu_logits_backward(SBP_CPU, void *dx_data, const float *dsum, const float *dpicked,
                             const void *x_data, const float *shift, const int32_t *labels,
                             sbp_rows rows);
void sbp_cpu_cross_entropy(SBP_CPU, float *loss, const float *shift, const float *sum,
                           const float *picked, const int32_t *labels, const int32_t *count,
                           int64_t n);
void sbp_cpu_cross_entropy_backward(SBP_CPU, float *dsum, float *dpicked, const float *dloss,
                                    const float *sum, const int32_t *labels, const int32_t *count,
                                    int64_t n);
void sbp_cpu_lookup(SBP_CPU, void *out_data, const void *table_data, const int32_t *ids,
                    sbp_lookup lookup);
void sbp_cpu_lookup_backward(SBP_CPU, sbp_gradient dtable_out, const void *dy_data,
                             const int32_t *ids, sbp_lookup lookup);
void sbp_cpu_position_bias(SBP_CPU, void *bias_data, const void *table_data,
                           const sbp_position_bias *range);
void sbp_cpu_position_bias_backward(SBP_CPU, void *dtable_data, const void *dbias_data,
                                    const sbp_position_bias *range);
void sbp_cpu_attention_weights(SBP_CPU, float *scores, const sbp_score_tile *tile);
void sbp_cpu_attention_weights_backward(SBP_CPU, float *scores, float *gradients,
                                        const sbp_score_tile *tile);
void sbp_cpu_accumulate(SBP_CPU, float *total, const void *x, bool adds, int64_t n);
void sbp_cpu_add_squares(SBP_CPU, float *total, const sbp_trained *staged, int count);
void sbp_cpu_adamw(SBP_CPU, const sbp_trained *staged, int count, const sbp_adamw *settings);

#endif
