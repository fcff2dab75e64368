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

/* Gives a gradient of `n` elements that is ready to be added to; or NULL. */
static inline float *sbp_cpu_begin_sum(const sbp_device *dev, sbp_gradient gradient, int64_t n)
{
    if (gradient.data && !gradient.adds)
        dev->zero(dev, gradient.data, (size_t)n * sizeof(float));
    return gradient.data;
}

/* How many sets of instructions this processor has kernels for, and a product in one of them. */
int sbp_cpu_instruction_sets(void);
void sbp_cpu_gemm_in(int set, const sbp_gemm *gemm);

/* Each has the type of the table's member of its name. */
__typeof__(*sbp_cpu.gemm) sbp_cpu_gemm;
__typeof__(*sbp_cpu.chain) sbp_cpu_chain;
__typeof__(*sbp_cpu.broadcast) sbp_cpu_broadcast;
__typeof__(*sbp_cpu.fold) sbp_cpu_fold;
__typeof__(*sbp_cpu.move_rows) sbp_cpu_move_rows;
__typeof__(*sbp_cpu.row_products) sbp_cpu_row_products;
__typeof__(*sbp_cpu.rotary) sbp_cpu_rotary;
__typeof__(*sbp_cpu.router) sbp_cpu_router;
__typeof__(*sbp_cpu.norm) sbp_cpu_norm;
__typeof__(*sbp_cpu.norm_backward) sbp_cpu_norm_backward;
__typeof__(*sbp_cpu.glu) sbp_cpu_glu;
__typeof__(*sbp_cpu.glu_backward) sbp_cpu_glu_backward;
__typeof__(*sbp_cpu.row_max) sbp_cpu_row_max;
__typeof__(*sbp_cpu.sum_exp) sbp_cpu_sum_exp;
__typeof__(*sbp_cpu.pick) sbp_cpu_pick;
__typeof__(*sbp_cpu.logits_backward) sbp_cpu_logits_backward;
__typeof__(*sbp_cpu.cross_entropy) sbp_cpu_cross_entropy;
__typeof__(*sbp_cpu.cross_entropy_backward) sbp_cpu_cross_entropy_backward;
__typeof__(*sbp_cpu.lookup) sbp_cpu_lookup;
__typeof__(*sbp_cpu.lookup_backward) sbp_cpu_lookup_backward;
__typeof__(*sbp_cpu.position_bias) sbp_cpu_position_bias;
__typeof__(*sbp_cpu.position_bias_backward) sbp_cpu_position_bias_backward;
__typeof__(*sbp_cpu.attention) sbp_cpu_attention;
__typeof__(*sbp_cpu.accumulate) sbp_cpu_accumulate;
__typeof__(*sbp_cpu.add_squares) sbp_cpu_add_squares;
__typeof__(*sbp_cpu.adamw) sbp_cpu_adamw;
__typeof__(*sbp_cpu.adafactor) sbp_cpu_adafactor;

#endif
