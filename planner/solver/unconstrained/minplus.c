#include "planner/solver/unconstrained/minplus.h"

#include <string.h>

#include "libsbp/base/vector.h"

SBP_VECTORISED void sbp_minplus_relax(int64_t *restrict out, const int64_t *restrict row,
                                      int64_t offset, int n)
{
    for (int j = 0; j < n; j++)
        out[j] = sbp_min(offset + row[j], out[j]);
}

SBP_VECTORISED static void send_along_rows(int64_t *restrict out, const int64_t *restrict in,
                                           const sbp_table *table)
{
    int64_t width = table->size[1];
    for (int64_t i = 0; i < table->size[0]; i++) {
        const int64_t *row = table->cost + i * width;
        int64_t least = SBP_FORBIDDEN;
        for (int64_t j = 0; j < width; j++)
            least = sbp_min(in[j] + row[j], least);
        out[i] = least;
    }
}

void sbp_minplus_send(int64_t *out, const int64_t *in, const sbp_table *table, int side)
{
    if (side == 1) {
        send_along_rows(out, in, table);
        return;
    }
    int width = table->size[1];
    for (int j = 0; j < width; j++)
        out[j] = SBP_FORBIDDEN;
    for (int64_t i = 0; i < table->size[0]; i++)
        if (in[i] < SBP_FORBIDDEN)
            sbp_minplus_relax(out, table->cost + i * width, in[i], width);
}

/* The product works on strips of `b` that fit the first-level cache, and keeps a strip's row of
 * results in registers. */
enum { STRIP = 32 };

/* AVX2 has a minimum of doubles, and none of 64-bit integers. Positive doubles are in the order of
 * their bits, so sums are compared as such. This offset keeps them among the normal ones. */
#define AS_DOUBLE (INT64_C(1) << 61)

static inline double double_of(int64_t cost)
{
    double bits;
    memcpy(&bits, &cost, sizeof bits);
    return bits;
}

/* fmin() allows for NaNs, and so is not one instruction. */
static inline double lesser(double a, double b)
{
    return a < b ? a : b;
}

SBP_VECTORISED static void strip_product(int64_t *restrict out, const int64_t *restrict a,
                                         const int64_t *restrict strip, int64_t depth,
                                         int64_t width)
{
    double least[STRIP];
    for (int j = 0; j < STRIP; j++)
        least[j] = double_of(SBP_FORBIDDEN + AS_DOUBLE);
    for (int64_t k = 0; k < depth; k++) {
        if (a[k] >= SBP_FORBIDDEN)
            continue;
        int64_t offset = a[k] + AS_DOUBLE;
#pragma omp simd
        for (int j = 0; j < STRIP; j++)
            least[j] = lesser(least[j], double_of(offset + strip[k * STRIP + j]));
    }
    memcpy(out, least, (size_t)width * sizeof *out);
    for (int64_t j = 0; j < width; j++)
        out[j] -= AS_DOUBLE;
}

void sbp_minplus_product(int64_t *out, const int64_t *a, int64_t rows, const sbp_matrix *b,
                         sbp_arena *scratch)
{
    int64_t *strip = SBP_NEW(scratch, int64_t, b->rows * STRIP);
    for (int64_t first = 0; first < b->columns; first += STRIP) {
        int64_t width = sbp_min(b->columns - first, STRIP);
        for (int64_t k = 0; k < b->rows; k++)
            for (int64_t j = 0; j < width; j++)
                strip[k * STRIP + j] = sbp_matrix_at(b, k, first + j);
        for (int64_t i = 0; i < rows; i++)
            strip_product(out + i * b->columns + first, a + i * b->rows, strip, b->rows, width);
    }
}
