/* Buffers that the CPU and a GPU both have, and their comparison. The CPU gets the same rounded
 * inputs. Each buffer is an allocation of its own, so overruns are seen. */
#ifndef SBP_TESTS_DEVICE_TWINS_H
#define SBP_TESTS_DEVICE_TWINS_H

#include <math.h>

#include "libsbp/base/random.h"
#include "libsbp/number.h"
#include "tests/support/ranks.h"

/* Of the largest value in a result. Half types round the result, and attention its weights too. */
static const double tolerance[SBP_FLOAT_TYPES] = {
    [SBP_FP32] = 3e-6, [SBP_FP16] = 0x1p-10, [SBP_BF16] = 0x1p-7};

static sbp_arena *arena; /* of one comparison */
static uint64_t drawn;
static int64_t compared;

/* One buffer on both devices. */
typedef struct {
    void *cpu, *gpu;
    sbp_dtype dtype;
    int64_t count;
} twin;

/* Uniform in [low, high); with both 0, NaN. `skipped` elements before it make it unaligned. */
static twin twin_of(sbp_dtype dtype, int64_t count, double low, double high, int skipped)
{
    const sbp_device *dev = world.comm->device;
    int64_t width = sbp_dtype_bytes(dtype);
    twin t = {.cpu = SBP_NEW(arena, float, count), .dtype = dtype, .count = count};
    void *own = SBP_NEW(arena, float, count);
    for (int64_t i = 0; i < count; i++) {
        double value = low < high ? low + (high - low) * sbp_random_uniform(1, drawn++) : NAN;
        sbp_element_set(own, i, dtype, dtype == SBP_INT32 ? floor(value) : value);
        sbp_element_set(t.cpu, i, dtype == SBP_INT32 ? dtype : SBP_FP32,
                        sbp_element_get(own, i, dtype));
    }
    assert_ok(sbp_comm_alloc(&t.gpu, world.comm, arena, sbp_max(1, (skipped + count) * width),
                             &test_error));
    t.gpu = (char *)t.gpu + skipped * width;
    dev->upload(dev, t.gpu, own, (size_t)(count * width));
    return t;
}

/* Both devices can read it. */
static void *staged(int64_t size_bytes)
{
    const sbp_device *dev = world.comm->device;
    void *memory = NULL;
    assert_ok(dev->alloc_staging(&memory, dev, (size_t)sbp_max(1, size_bytes), &test_error));
    sbp_arena_defer(arena, dev->release_staging, memory);
    return memory;
}

static int32_t *staged_list(int64_t count)
{
    return staged(count * (int64_t)sizeof(int32_t));
}

static int32_t draw_below(int64_t limit)
{
    return (int32_t)(sbp_random(1, drawn++) % (uint64_t)limit);
}

static void *fetch(const twin *t)
{
    const sbp_device *dev = world.comm->device;
    void *own = SBP_NEW(arena, float, t->count);
    assert_ok(sbp_comm_wait(world.comm, &test_error));
    dev->download(dev, own, t->gpu, (size_t)(t->count * sbp_dtype_bytes(t->dtype)));
    return own;
}

/* Afterwards the CPU has the GPU's values, for what follows. */
static void compare(const twin *t, double relative, const char *what)
{
    const void *got = fetch(t);
    float *expected = t->cpu;
    double largest = strstr(what, "of attention") ? 1 : 0; /* such terms may cancel to nothing */
    for (int64_t i = 0; i < t->count; i++)
        if (isfinite(expected[i]))
            largest = fmax(largest, fabsf(expected[i]));
    for (int64_t i = 0; i < t->count; i++, compared++) {
        double value = sbp_element_get(got, i, t->dtype);
        if (value != expected[i] && !(fabs(value - expected[i]) <= relative * largest))
            fail_msg("%s in %s: element %lld is %.9g, not %.9g; the largest is %g", what,
                     sbp_dtype_name(t->dtype), (long long)i, value, expected[i], largest);
        expected[i] = (float)value;
    }
}

#endif
