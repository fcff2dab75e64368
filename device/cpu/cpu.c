/* The CPU's table, with its memory and its BLAS. */
#include "device/cpu/cpu.h"

#include <assert.h>
#include <cblas.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void sbp_cpu_share_cores(int ranks_on_this_machine)
{
    int64_t share = sysconf(_SC_NPROCESSORS_ONLN) / ranks_on_this_machine;
    openblas_set_num_threads((int)sbp_max(1, sbp_min(share, openblas_get_num_threads())));
}

static sbp_status cpu_alloc(void **out, SBP_CPU, size_t size_bytes, sbp_error *err)
{
    enum { CACHE_LINE = 64 };
    *out = NULL;
    if (posix_memalign(out, CACHE_LINE, size_bytes ? size_bytes : 1) != 0)
        return SBP_FAIL(err, SBP_ERR_NOMEM, "out of memory: cannot allocate %s",
                        sbp_bytes_text((int64_t)size_bytes).text);
    return SBP_OK;
}

static void cpu_upload(SBP_CPU, void *to, const void *host, size_t size_bytes)
{
    memcpy(to, host, size_bytes);
}

static void cpu_download(SBP_CPU, void *host, const void *from, size_t size_bytes)
{
    memcpy(host, from, size_bytes);
}

static void cpu_zero(SBP_CPU, void *memory, size_t size_bytes)
{
    if (size_bytes)
        memset(memory, 0, size_bytes);
}

/* Works out where a plane of rows starts, and steps through its rows by their pitches. */
static void cpu_copy(SBP_CPU, void *to, const void *from, const sbp_region_copy *copy)
{
    sbp_flat_copy flat = sbp_copy_flatten(copy);
    int64_t width = copy->element_bytes;
    int64_t to_pitch = sbp_shard_row_length(&flat.to) * width;
    int64_t from_pitch = sbp_shard_row_length(&flat.from) * width;
    int64_t height =
        flat.region.shape.dims > 1 ? flat.region.shape.extent[flat.region.shape.dims - 2] : 1;
    size_t row_bytes = (size_t)(sbp_shard_row_length(&flat.region) * width);
    for (int64_t row = 0, rows = sbp_shard_rows(&flat.region); row < rows; row += height) {
        char *target = (char *)to + sbp_shard_row_offset(&flat.region, &flat.to, row) * width;
        const char *source =
            (const char *)from + sbp_shard_row_offset(&flat.region, &flat.from, row) * width;
        for (int64_t i = 0; i < height; i++)
            memcpy(target + i * to_pitch, source + i * from_pitch, row_bytes);
    }
}

static void cpu_gemm(SBP_CPU, const sbp_gemm *gemm)
{
    if (gemm->m == 0 || gemm->n == 0)
        return;
    if (gemm->k == 0) { /* an empty sum, whose operands' strides a BLAS would refuse */
        for (int64_t i = 0; i < gemm->m && !gemm->adds; i++)
            memset((float *)gemm->c.data + i * gemm->c.stride, 0, (size_t)gemm->n * sizeof(float));
        return;
    }
    assert(sbp_max(gemm->m, sbp_max(gemm->n, gemm->k)) <= INT_MAX);
    cblas_sgemm(CblasRowMajor, gemm->a.transposed ? CblasTrans : CblasNoTrans,
                gemm->b.transposed ? CblasTrans : CblasNoTrans, (int)gemm->m, (int)gemm->n,
                (int)gemm->k, gemm->scale, gemm->a.data, (int)gemm->a.stride, gemm->b.data,
                (int)gemm->b.stride, gemm->adds ? 1.0F : 0.0F, gemm->c.data, (int)gemm->c.stride);
}

const sbp_device sbp_cpu = {
    .alloc = cpu_alloc,
    .release = free,
    .upload = cpu_upload,
    .download = cpu_download,
    .zero = cpu_zero,
    .copy = cpu_copy,
    .gemm = cpu_gemm,
    .add = sbp_cpu_add,
    .multiply = sbp_cpu_multiply,
    .scale = sbp_cpu_scale,
    .activate = sbp_cpu_activate,
    .dropout = sbp_cpu_dropout,
    .rms_norm = sbp_cpu_rms_norm,
    .rms_norm_backward = sbp_cpu_rms_norm_backward,
    .row_max = sbp_cpu_row_max,
    .sum_exp = sbp_cpu_sum_exp,
    .sum_exp_backward = sbp_cpu_sum_exp_backward,
    .pick = sbp_cpu_pick,
    .pick_backward = sbp_cpu_pick_backward,
    .cross_entropy = sbp_cpu_cross_entropy,
    .cross_entropy_backward = sbp_cpu_cross_entropy_backward,
    .lookup = sbp_cpu_lookup,
    .lookup_backward = sbp_cpu_lookup_backward,
    .position_bias = sbp_cpu_position_bias,
    .position_bias_backward = sbp_cpu_position_bias_backward,
    .attention_weights = sbp_cpu_attention_weights,
    .attention_weights_backward = sbp_cpu_attention_weights_backward,
    .add_squares = sbp_cpu_add_squares,
    .adamw = sbp_cpu_adamw,
};
