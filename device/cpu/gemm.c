/* Matrix products, by Goto's method: a block of `b` is packed into panels that stay in the second
 * cache, and a few rows of `a` at a time meet each panel in registers.
 *
 * A BLAS picks its kernels by the processor's model, and so runs at a fraction of the speed on one
 * that is newer than itself. These go by its instructions. */
#include "device/cpu/cpu.h"
#include "libsbp/base/vector.h"

enum { ROWS = 6, STEPS = 256, BLOCK_ROWS = 16 * ROWS, BLOCK_COLUMNS = 256 };

/* Up to ROWS rows of the result, and up to a panel's columns. */
typedef struct {
    float *c;
    const float *a[ROWS], *panel;
    int64_t c_stride, a_step, steps, rows, columns;
    float scale;
    bool adds;
} strip;

static const float zeros[16];

/* A panel has `across` vectors of so many floats for each step. */
// clang-format off
#define DEFINE_STRIP(name, attributes, floats, across)                                             \
    attributes static void name(const strip *s)                                                    \
    {                                                                                              \
        typedef float vector __attribute__((vector_size(4 * (floats)), aligned(4), may_alias));    \
        vector sum[ROWS][across] = {0};                                                            \
        const vector *b = (const vector *)s->panel;                                                \
        for (int64_t at = 0; at < s->steps * s->a_step; at += s->a_step, b += (across))            \
            _Pragma("GCC unroll 24") for (int i = 0; i < ROWS * (across); i++)                     \
                sum[i / (across)][i % (across)] += s->a[i / (across)][at] * b[i % (across)];       \
        _Pragma("GCC unroll 24") for (int i = 0; i < ROWS * (across); i++) {                       \
            const vector own = sum[i / (across)][i % (across)] * s->scale;                         \
            int64_t first = (int64_t)i % (across) * (floats);                                      \
            if (i / (across) >= s->rows)                                                           \
                break;                                                                             \
            float *c = s->c + i / (across) * s->c_stride + first;                                  \
            if (first + (floats) <= s->columns)                                                    \
                *(vector *)c = own + *(const vector *)(s->adds ? c : zeros);                       \
            else                                                                                   \
                store_some(c, (const float *)&(vector[]){own}, s->columns - first, s->adds);       \
        }                                                                                          \
    }
// clang-format on

__attribute__((noinline)) static void store_some(float *c, const float *values, int64_t count,
                                                 bool adds)
{
    for (int64_t j = 0; j < count; j++)
        c[j] = adds ? c[j] + values[j] : values[j];
}

/* The widest is for whole panels, and the narrow one for a few columns. */
typedef struct {
    int64_t wide, narrow;
    void (*of_wide)(const strip *), (*of_narrow)(const strip *);
} instruction_set;

DEFINE_STRIP(plain_wide, , 4, 2)
DEFINE_STRIP(plain_narrow, , 4, 1)
#ifdef __x86_64__
DEFINE_STRIP(avx2_wide, __attribute__((target("avx2,fma"))), 8, 2)
DEFINE_STRIP(avx2_narrow, __attribute__((target("avx2,fma"))), 8, 1)
DEFINE_STRIP(avx512_wide, __attribute__((target("avx512f"))), 16, 4)
DEFINE_STRIP(avx512_narrow, __attribute__((target("avx512f"))), 16, 1)
#endif

static const instruction_set sets[] = {
    {8, 4, plain_wide, plain_narrow},
#ifdef __x86_64__
    {16, 8, avx2_wide, avx2_narrow},
    {64, 16, avx512_wide, avx512_narrow},
#endif
};

int sbp_cpu_instruction_sets(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? 3 : 2;
#endif
    return 1;
}

static const float *element(const sbp_gemm_operand *operand, int64_t row, int64_t column)
{
    return (const float *)operand->data +
           (operand->transposed ? column * operand->stride + row : row * operand->stride + column);
}

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

/* out (steps, width) gets the transpose of `columns` rows of `from`. */
SBP_VECTORISED static void pack_turned(float *out, int64_t width, const float *from, int64_t stride,
                                       int64_t steps, int64_t columns)
{
    int64_t j = 0;
    for (; j + 4 <= columns && steps % 4 == 0; j += 4)
        for (int64_t k = 0; k < steps; k += 4) {
            const float *in = from + j * stride + k;
            const quad a = *(const quad *)in;
            const quad b = *(const quad *)(in + stride);
            const quad c = *(const quad *)(in + 2 * stride);
            const quad d = *(const quad *)(in + 3 * stride);
            const quad low[] = {{a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]}};
            const quad high[] = {{a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
            *(quad *)(out + k * width + j) = (quad){low[0][0], low[0][1], low[1][0], low[1][1]};
            *(quad *)(out + (k + 1) * width + j) =
                (quad){low[0][2], low[0][3], low[1][2], low[1][3]};
            *(quad *)(out + (k + 2) * width + j) =
                (quad){high[0][0], high[0][1], high[1][0], high[1][1]};
            *(quad *)(out + (k + 3) * width + j) =
                (quad){high[0][2], high[0][3], high[1][2], high[1][3]};
        }
    for (; j < columns; j++)
        for (int64_t k = 0; k < steps; k++)
            out[k * width + j] = from[j * stride + k];
}

SBP_VECTORISED static void pack_rows(float *out, int64_t width, const float *from, int64_t stride,
                                     int64_t steps, int64_t columns)
{
    for (int64_t k = 0; k < steps; k++)
#pragma omp simd
        for (int64_t j = 0; j < columns; j++)
            out[k * width + j] = from[k * stride + j];
}

/* Of the panel that begins with so many columns left. */
static int64_t panel_width(const instruction_set *set, int64_t left)
{
    return left > set->wide / 2 ? set->wide : set->narrow;
}

typedef struct {
    const instruction_set *set;
    const sbp_gemm *g;
    int64_t first_step, steps, first_column, columns;
    _Alignas(64) float panels[STEPS * BLOCK_COLUMNS];
    float turned[STEPS * BLOCK_ROWS]; /* some rows of a transposed `a` */
} packed_block;

static void pack_panels(packed_block *b)
{
    const sbp_gemm_operand *from = &b->g->b;
    for (int64_t j = 0, width = 0; j < b->columns; j += width) {
        float *panel = b->panels + j * b->steps;
        width = panel_width(b->set, b->columns - j);
        if (b->columns - j < width)
            memset(panel, 0, (size_t)(width * b->steps) * sizeof *panel);
        (from->transposed ? pack_turned : pack_rows)(
            panel, width, element(from, b->first_step, b->first_column + j), from->stride, b->steps,
            sbp_min(width, b->columns - j));
    }
}

/* Rows past the last repeat it, and are not stored. */
static void multiply_rows(packed_block *b, int64_t first, int64_t count)
{
    const sbp_gemm *g = b->g;
    const float *a = element(&g->a, first, b->first_step);
    strip s = {.c_stride = g->c.stride,
               .a_step = g->a.transposed ? BLOCK_ROWS : 1,
               .steps = b->steps,
               .scale = g->scale,
               .adds = g->adds || b->first_step > 0};
    if (g->a.transposed)
        pack_rows(b->turned, BLOCK_ROWS, a, g->a.stride, b->steps, count);
    for (int64_t row = 0; row < count; row += ROWS) {
        s.rows = sbp_min(ROWS, count - row);
        for (int i = 0; i < ROWS; i++) {
            int64_t own = row + sbp_min(i, s.rows - 1);
            s.a[i] = g->a.transposed ? b->turned + own : a + own * g->a.stride;
        }
        for (int64_t j = 0, width = 0; j < b->columns; j += width) {
            width = panel_width(b->set, b->columns - j);
            s.c = (float *)element(&g->c, first + row, b->first_column + j);
            s.panel = b->panels + j * b->steps;
            s.columns = b->columns - j;
            (width == b->set->wide ? b->set->of_wide : b->set->of_narrow)(&s);
        }
    }
}

/* One of `parts` bands of the result, along its longer side. */
static void multiply_band(const sbp_gemm *g, const instruction_set *set, int64_t part,
                          int64_t parts)
{
    packed_block b; /* its arrays are written before they are read */
    bool by_rows = g->m > g->n;
    int64_t unit = by_rows ? ROWS : set->wide;
    int64_t each = (sbp_max(g->m, g->n) + parts * unit - 1) / (parts * unit) * unit;
    int64_t last_row = by_rows ? sbp_min(g->m, (part + 1) * each) : g->m;
    int64_t last_column = by_rows ? g->n : sbp_min(g->n, (part + 1) * each);
    b.set = set;
    b.g = g;
    for (b.first_column = by_rows ? 0 : part * each; b.first_column < last_column;
         b.first_column += BLOCK_COLUMNS)
        for (b.first_step = 0; b.first_step < g->k; b.first_step += STEPS) {
            b.columns = sbp_min(BLOCK_COLUMNS, last_column - b.first_column);
            b.steps = sbp_min(STEPS, g->k - b.first_step);
            pack_panels(&b);
            for (int64_t row = by_rows ? part * each : 0; row < last_row; row += BLOCK_ROWS)
                multiply_rows(&b, row, sbp_min(BLOCK_ROWS, last_row - row));
        }
}

void sbp_cpu_gemm_in(int set, const sbp_gemm *gemm)
{
    for (int64_t i = 0; i < gemm->groups; i++) {
        const sbp_gemm one = sbp_gemm_of_group(gemm, i);
        sbp_cpu_gemm_in(set, &one);
    }
    if (gemm->first_row || gemm->m == 0 || gemm->n == 0)
        return;
    for (int64_t i = 0; i < gemm->m && gemm->k == 0 && !gemm->adds; i++)
        memset((float *)gemm->c.data + i * gemm->c.stride, 0, (size_t)gemm->n * sizeof(float));
    int64_t work = gemm->m * gemm->n / 32 * gemm->k;
    int parts = sbp_cpu_threads_for(work);
    SBP_EACH(part, parts, work, multiply_band(gemm, &sets[set], part, parts));
}

void sbp_cpu_gemm(SBP_CPU, const sbp_gemm *gemm)
{
    sbp_cpu_gemm_in(sbp_cpu_instruction_sets() - 1, gemm);
}
