/* Matrix products, on the BLAS. */
#include <assert.h>
#include <cblas.h>
#include <limits.h>

#include "device/cpu/cpu.h"

/* Moves an operand on by some rows, or by some columns. */
static void skip(sbp_gemm_operand *operand, bool rows, int64_t count)
{
    operand->data =
        (float *)operand->data + count * (rows != operand->transposed ? operand->stride : 1);
}

/* One of `parts` bands of the result, along its longer side. */
static void multiply_band(sbp_gemm g, int64_t part, int64_t parts)
{
    bool by_rows = g.m > g.n;
    int64_t each = ((sbp_max(g.m, g.n) + parts - 1) / parts + 7) / 8 * 8;
    if (by_rows)
        g.m = sbp_min(each, g.m - part * each);
    else
        g.n = sbp_min(each, g.n - part * each);
    if (g.m <= 0 || g.n <= 0)
        return;
    skip(&g.c, by_rows, part * each);
    skip(by_rows ? &g.a : &g.b, by_rows, part * each);
    cblas_sgemm(CblasRowMajor, g.a.transposed ? CblasTrans : CblasNoTrans,
                g.b.transposed ? CblasTrans : CblasNoTrans, (int)g.m, (int)g.n, (int)g.k, g.scale,
                g.a.data, (int)g.a.stride, g.b.data, (int)g.b.stride, g.adds ? 1.0F : 0.0F,
                g.c.data, (int)g.c.stride);
}

void sbp_cpu_gemm(SBP_CPU, const sbp_gemm *gemm)
{
    for (int64_t i = 0; i < gemm->groups; i++) {
        const sbp_gemm one = sbp_gemm_of_group(gemm, i);
        sbp_cpu_gemm(dev, &one);
    }
    if (gemm->first_row || gemm->m == 0 || gemm->n == 0)
        return;
    if (gemm->k == 0) { /* an empty sum, whose operands' strides a BLAS would refuse */
        for (int64_t i = 0; i < gemm->m && !gemm->adds; i++)
            memset((float *)gemm->c.data + i * gemm->c.stride, 0, (size_t)gemm->n * sizeof(float));
        return;
    }
    assert(sbp_max(gemm->m, sbp_max(gemm->n, gemm->k)) <= INT_MAX);
    int64_t work = gemm->m * gemm->n / 32 * gemm->k;
    int parts = sbp_cpu_threads_for(work);
    SBP_EACH(part, parts, work, multiply_band(*gemm, part, parts));
}
