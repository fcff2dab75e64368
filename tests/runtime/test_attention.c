/* The attention kernel at real sizes, against plain formulas in double that store all scores. */
#include <math.h>

#include "libsbp/base/random.h"
#include "libsbp/ops/attention.h"
#include "runtime/kernels/kernels.h"
#include "tests/support/support.h"

typedef enum { FULL, CAUSAL, PADDED, PACKED, MASKS } mask;

enum { HEADS = 2, OUT = 6, LOG_SUM };

typedef struct {
    sbp_arena *arena;
    int64_t length, depth;
    double attr[SBP_MAX_ATTRS];
    sbp_call call;
    double *expected[OUT + 1]; /* the inputs' gradients, and the output */
} trial;

static float *draw(const trial *t, int64_t count, uint64_t key)
{
    float *values = SBP_NEW(t->arena, float, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(4 * sbp_random_uniform(key, (uint64_t)i) - 2);
    return values;
}

/* Packed sequences grow longer and longer. Padding is at the end. */
static int32_t *segments_for(const trial *t, mask kind)
{
    int32_t *segments = SBP_NEW(t->arena, int32_t, t->length);
    for (int64_t i = 0; i < (kind < PADDED ? t->length : t->length * 5 / 6); i++)
        segments[i] = kind == PACKED ? 1 + (int32_t)sqrt((double)i / 9) : 1;
    return segments;
}

static int64_t scratch_floats(int64_t length, int64_t depth)
{
    const sbp_op_def *def = NULL;
    const sbp_shape heads = {4, {1, length, HEADS, depth}};
    assert_ok(sbp_op_find(&def, "attention", &test_error));
    return def ? def->scratch_floats((sbp_shape[SBP_MAX_OPERANDS]){heads, heads, heads},
                                     (double[SBP_MAX_ATTRS]){0})
               : 0;
}

static void set_up(trial *t, mask kind)
{
    const sbp_shape heads = {4, {1, t->length, HEADS, t->depth}};
    const sbp_shape tokens = {2, {1, t->length}};
    const sbp_shape shapes[] = {heads,  heads,
                                heads,  tokens,
                                tokens, {2, {HEADS, 2 * t->length - 1}},
                                heads,  {3, {1, HEADS, t->length}}};
    t->attr[SBP_ATTENTION_CAUSAL] = kind == CAUSAL || (kind == PACKED && t->depth == 128);
    t->attr[SBP_ATTENTION_DROPOUT] = t->depth == 16 ? 0.1 : 0;
    t->attr[SBP_ATTENTION_SCALE] = 1 / sqrt((double)t->depth);
    t->call = (sbp_call){.inputs = OUT,
                         .attr = t->attr,
                         .random_key = 5,
                         .scratch = SBP_NEW(t->arena, float, scratch_floats(t->length, t->depth))};
    for (int o = 0; o <= LOG_SUM; o++) {
        int64_t count = sbp_shape_elements(&shapes[o]);
        bool is_index = shapes[o].dims == 2 && o != SBP_ATTENTION_BIAS;
        t->call.operand[o] = (sbp_view){
            .data = is_index ? (void *)segments_for(t, kind) : draw(t, count, (uint64_t)o),
            .gradient = is_index || o == LOG_SUM ? NULL : draw(t, count, 10 + (uint64_t)o),
            .shard = {.shape = shapes[o]},
            .whole = {.shape = shapes[o]}};
        if (o <= OUT)
            t->expected[o] = SBP_NEW(t->arena, double, count);
    }
}

static double dot(const float *a, const float *b, int64_t n)
{
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static void add_times(double *to, const float *from, double factor, int64_t n)
{
    for (int64_t i = 0; i < n; i++)
        to[i] += factor * from[i];
}

/* One query of one head. `p` and `dp` have room for a row of scores. */
static void attend(const trial *t, int64_t h, int64_t q, double *p, double *dp)
{
    const sbp_view *operand = t->call.operand;
    const int32_t *segment = operand[SBP_ATTENTION_Q_SEGMENTS].data;
    int64_t n = t->length;
    int64_t d = t->depth;
    int64_t own = (q * HEADS + h) * d;
    int64_t first_bias = h * (2 * n - 1) + n - 1 - q;
    const float *query = (float *)operand[0].data + own;
    const float *keys = (float *)operand[1].data + h * d;
    const float *values = (float *)operand[2].data + h * d;
    const float *dy = (float *)operand[OUT].gradient + own;
    double scale = t->attr[SBP_ATTENTION_SCALE];
    double total = 0;
    double mean = 0;
    for (int64_t k = 0; k < n; k++) {
        bool seen = segment[q] && segment[k] == segment[q] &&
                    (k <= q || t->attr[SBP_ATTENTION_CAUSAL] == 0);
        total += p[k] = seen ? exp(scale * dot(query, keys + k * HEADS * d, d) +
                                   ((float *)operand[SBP_ATTENTION_BIAS].data)[first_bias + k])
                             : 0;
    }
    for (int64_t k = 0; k < n; k++) {
        if (p[k] == 0)
            continue;
        double kept = sbp_dropout_factor(t->call.random_key, (h * n + q) * n + k,
                                         t->attr[SBP_ATTENTION_DROPOUT]);
        p[k] /= total;
        dp[k] = kept * dot(dy, values + k * HEADS * d, d);
        mean += p[k] * dp[k];
        add_times(t->expected[OUT] + own, values + k * HEADS * d, p[k] * kept, d);
        add_times(t->expected[2] + (k * HEADS + h) * d, dy, p[k] * kept, d);
    }
    for (int64_t k = 0; k < n; k++) {
        if (p[k] == 0)
            continue;
        double ds = p[k] * (dp[k] - mean);
        t->expected[SBP_ATTENTION_BIAS][first_bias + k] += ds;
        add_times(t->expected[0] + own, keys + k * HEADS * d, ds * scale, d);
        add_times(t->expected[1] + (k * HEADS + h) * d, query, ds * scale, d);
    }
}

static void check(int64_t length, int64_t depth, mask kind)
{
    trial t = {.arena = sbp_arena_child(test_arena()), .length = length, .depth = depth};
    double *row = SBP_NEW(t.arena, double, 2 * length);
    set_up(&t, kind);
    for (int64_t i = 0; i < HEADS * length; i++)
        attend(&t, i / length, i % length, row, row + length);
    sbp_attention_kernels->forward(&sbp_cpu, &t.call);
    sbp_attention_kernels->backward(&sbp_cpu, &t.call);
    for (int o = 0; o <= OUT; o++) {
        const float *got = o == OUT ? t.call.operand[o].data : t.call.operand[o].gradient;
        int64_t count = got ? sbp_view_elements(&t.call.operand[o]) : 0;
        double largest = 0;
        for (int64_t i = 0; i < count; i++)
            largest = fmax(largest, fabs(t.expected[o][i]));
        for (int64_t i = 0; i < count; i++)
            if (!(fabs(got[i] - t.expected[o][i]) < 1e-5 * largest))
                fail_msg("length %d, depth %d, mask %d: operand %d has %g, not %g", (int)length,
                         (int)depth, kind, o, got[i], t.expected[o][i]);
    }
    sbp_arena_free(t.arena);
}

static void every_mask_head_size_and_length_matches_the_plain_formulas(void **state)
{
    (void)state;
    static const int64_t depths[] = {16, 128, 256};
    static const int64_t lengths[] = {128, 333, 1024};
    sbp_cpu_share_cores(1);
    for (int i = 0; i < 9 * MASKS; i++)
        check(lengths[i / 3 % 3], depths[i % 3], (mask)(i / 9));
}

static int64_t peak_at(int length)
{
    sbp_plan *plan = plan_of(
        GOLDEN "/gated",
        sbp_print(
            test_arena(),
            "cluster.device=h200; train={global_batch: 1, sequence_length: %d, target_length: %d}",
            length, length));
    int64_t peak = sbp_plan_peak_bytes(plan);
    sbp_plan_free(plan);
    return peak;
}

static void memory_grows_linearly_with_length(void **state)
{
    (void)state;
    assert_int_equal(scratch_floats(65536, 16), 64 * scratch_floats(1024, 16));
    assert_in_range(peak_at(65536), 8 * peak_at(4096), 17 * peak_at(4096));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_mask_head_size_and_length_matches_the_plain_formulas),
        cmocka_unit_test(memory_grows_linearly_with_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
