/* The CPU's table, with its memory and its speed. */
#include "device/cpu/cpu.h"

#include <limits.h>
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static sbp_status cpu_alloc(void **out, SBP_CPU, size_t size_bytes, sbp_error *err)
{
    enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };
    bool is_large = size_bytes >= (size_t)4 * HUGE_PAGE;
    *out = NULL;
    if (posix_memalign(out, is_large ? HUGE_PAGE : CACHE_LINE, size_bytes ? size_bytes : 1) != 0)
        return SBP_FAIL(err, SBP_ERR_NOMEM, "out of memory: cannot allocate %s",
                        sbp_bytes_text((int64_t)size_bytes).text);
#ifdef MADV_HUGEPAGE
    if (is_large) /* strided products miss the TLB less */
        madvise(*out, size_bytes, MADV_HUGEPAGE);
#endif
    return SBP_OK;
}

static void cpu_move(SBP_CPU, void *to, const void *from, size_t size_bytes)
{
    memcpy(to, from, size_bytes);
}

static sbp_status cpu_alloc_staging(void **out, SBP_CPU, size_t size_bytes, sbp_error *err)
{
    *out = malloc(size_bytes ? size_bytes : 1);
    return *out ? SBP_OK : SBP_OUT_OF_MEMORY(err);
}

static void cpu_stage(SBP_CPU, void *to, const void *from, size_t size_bytes, bool to_host)
{
    (void)to_host;
    memcpy(to, from, size_bytes);
}

static void cpu_set(SBP_CPU, void *out, float value)
{
    *(float *)out = value;
}

static void cpu_zero(SBP_CPU, void *memory, size_t size_bytes)
{
    int64_t n = (int64_t)size_bytes;
    if (n)
        SBP_EACH(p, SBP_CPU_PARTS, n / 8,
                 memset((char *)memory + sbp_cpu_part_start(n, p), 0,
                        (size_t)(sbp_cpu_part_start(n, p + 1) - sbp_cpu_part_start(n, p))));
}

/* Works out where a plane of rows starts, and steps through its rows by their pitches. */
static void cpu_copy(SBP_CPU, void *to, const void *from, const sbp_region_copy *copy)
{
    sbp_flat_copy flat = sbp_copy_flatten(copy->region, copy->to, copy->from);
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

const sbp_device sbp_cpu = {
    .of_type = {[SBP_FP32] = &sbp_cpu},
    .alloc = cpu_alloc,
    .release = free,
    .alloc_staging = cpu_alloc_staging,
    .release_staging = free,
    .upload = cpu_move,
    .download = cpu_move,
    .stage = cpu_stage,
    .set = cpu_set,
    .zero = cpu_zero,
    .copy = cpu_copy,
    .gemm = sbp_cpu_gemm,
    .chain = sbp_cpu_chain,
    .broadcast = sbp_cpu_broadcast,
    .fold = sbp_cpu_fold,
    .move_rows = sbp_cpu_move_rows,
    .row_products = sbp_cpu_row_products,
    .rotary = sbp_cpu_rotary,
    .router = sbp_cpu_router,
    .norm = sbp_cpu_norm,
    .norm_backward = sbp_cpu_norm_backward,
    .glu = sbp_cpu_glu,
    .glu_backward = sbp_cpu_glu_backward,
    .row_max = sbp_cpu_row_max,
    .sum_exp = sbp_cpu_sum_exp,
    .pick = sbp_cpu_pick,
    .logits_backward = sbp_cpu_logits_backward,
    .cross_entropy = sbp_cpu_cross_entropy,
    .cross_entropy_backward = sbp_cpu_cross_entropy_backward,
    .lookup = sbp_cpu_lookup,
    .lookup_backward = sbp_cpu_lookup_backward,
    .position_bias = sbp_cpu_position_bias,
    .position_bias_backward = sbp_cpu_position_bias_backward,
    .attention = sbp_cpu_attention,
    .deepest_head = INT_MAX,
    .accumulate = sbp_cpu_accumulate,
    .add_squares = sbp_cpu_add_squares,
    .adamw = sbp_cpu_adamw,
    .adafactor = sbp_cpu_adafactor,
};

/* The products are short, so that on a busy machine some run undisturbed. */
double sbp_cpu_flops(sbp_arena *arena)
{
    enum { SIDE = 256, ELEMENTS = SIDE * SIDE, TRIES = 16 };
    float *operand = SBP_NEW(arena, float, ELEMENTS);
    float *product = SBP_NEW(arena, float, ELEMENTS);
    const sbp_gemm gemm = {.c = {.data = product, .stride = SIDE},
                           .a = {.data = operand, .stride = SIDE},
                           .b = {.data = operand, .stride = SIDE, .transposed = true},
                           .m = SIDE,
                           .n = SIDE,
                           .k = SIDE,
                           .scale = 1};
    int threads = omp_get_max_threads();
    double least_s = INFINITY;
    omp_set_num_threads(1);
    for (int i = 0; i < TRIES; i++) {
        double start = omp_get_wtime();
        sbp_cpu_gemm(&sbp_cpu, &gemm);
        least_s = fmin(least_s, omp_get_wtime() - start);
    }
    omp_set_num_threads(threads);
    return 2.0 * ELEMENTS * SIDE / least_s * threads;
}
