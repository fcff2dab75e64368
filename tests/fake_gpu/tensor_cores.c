/* In both instructions, lane l belongs to group l / 4 and has place l % 4 in it. A register holds
 * two halves, the first in its low bits. */
#include "libsbp/number.h"
#include "tests/fake_gpu/fake.h"
#include "tests/fake_gpu/threads.h"

void fake_load_matrices(uint32_t out[4], const void *row, bool transposed)
{
    size_t offset = (uintptr_t)row - (uintptr_t)fake_place.shared;
    if (offset % 16 || offset + 16 > fake_place.shared_bytes)
        fake_violation("ldmatrix: a row is not 16 aligned bytes of shared memory");
    /* The rows are read now, since a lane that goes on first might change them. */
    const uint16_t(*rows)[8] =
        (const uint16_t(*)[8])fake_meet_warp(~0U, FAKE_LOAD_MATRICES, row, 16);
    unsigned group = fake_place.thread.x % 32 / 4;
    unsigned first = fake_place.thread.x % 4 * 2;
    for (int m = 0; m < 4; m++, rows += 8)
        out[m] = transposed ? rows[first][group] | (uint32_t)rows[first + 1][group] << 16
                            : rows[group][first] | (uint32_t)rows[group][first + 1] << 16;
}

typedef struct {
    float a[4][2], b[2][2];
} fragments;

static void widen(float out[2], uint32_t pair, bool is_bf16)
{
    for (int i = 0; i < 2; i++) {
        uint16_t bits = (uint16_t)(pair >> i * 16);
        out[i] = is_bf16 ? sbp_from_bf16(bits) : sbp_from_fp16(bits);
    }
}

/* a[r] has row group + 8 (r % 2), and columns 2 place + 8 (r / 2) and the next.
 * b[r] has column group, and rows 2 place + 8 r and the next.
 * c[e] has row group + 8 (e / 2), and column 2 place + e % 2. */
void fake_multiply_add(float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1, bool is_bf16)
{
    fragments own;
    for (int r = 0; r < 4; r++)
        widen(own.a[r], a[r], is_bf16);
    widen(own.b[0], b0, is_bf16);
    widen(own.b[1], b1, is_bf16);
    const fragments *lanes = fake_meet_warp(~0U, FAKE_MULTIPLY, &own, sizeof own);
    unsigned group = fake_place.thread.x % 32 / 4;
    unsigned place = fake_place.thread.x % 4;
    for (unsigned e = 0; e < 4; e++) {
        float sum = c[e];
        for (unsigned k = 0; k < 16; k++)
            sum += lanes[group * 4 + k % 8 / 2].a[k / 8 * 2 + e / 2][k % 2] *
                   lanes[(2 * place + e % 2) * 4 + k % 8 / 2].b[k / 8][k % 2];
        c[e] = sum;
    }
}
