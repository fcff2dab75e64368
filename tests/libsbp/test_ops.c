/* Proves every signature of every op by running it: shard, apply, reassemble, compare. */
#include <math.h>
#include <string.h>

#include "libsbp/base/random.h"
#include "libsbp/ops/attention.h"
#include "tests/support/proof.h"

/* Each set of replicas must give the whole result by itself. */
static void check_operand(const proof *p, const sbp_signature *signature, const sbp_call *calls,
                          int o, sbp_arena *arena)
{
    bool input = o < p->rule.inputs;
    const double *expected = input ? p->whole.operand[o].gradient : p->whole.operand[o].data;
    sbp_layout layout =
        input ? sbp_layout_dual(&signature->layout[o], &p->mesh) : signature->layout[o];
    unsigned replicated = sbp_layout_axes(&layout, SBP_BROADCAST);
    bool takes_max = sbp_layout_axes(&layout, SBP_PARTIAL_MAX);
    int64_t count = sbp_shape_elements(&p->rule.shape[o]);
    double *whole = SBP_NEW(arena, double, count);
    for (int replica = 0; expected && replica < sbp_group_size(&p->mesh, replicated); replica++) {
        for (int64_t i = 0; i < count; i++)
            whole[i] = takes_max ? -INFINITY : 0;
        for (int rank = 0; rank < sbp_mesh_devices(&p->mesh); rank++) {
            const sbp_view *view = &calls[rank].operand[o];
            const double *local = input ? view->gradient : view->data;
            for (int64_t i = 0; sbp_group_index(&p->mesh, replicated, rank) == replica &&
                                i < sbp_view_elements(view);
                 i++) {
                double *total = &whole[whole_index(&view->shard, &view->whole.shape, i)];
                *total = takes_max ? fmax(*total, local[i]) : *total + local[i];
            }
        }
        for (int64_t i = 0; i < count; i++)
            assert_close(p, signature, input ? "gradient" : "value", o, whole[i], expected[i],
                         input ? 1e-6 : 1e-12);
    }
}

static void check_signature(const proof *p, const sbp_signature *signature)
{
    sbp_arena *arena = sbp_arena_child(p->arena);
    sbp_call *calls = SBP_NEW(arena, sbp_call, sbp_mesh_devices(&p->mesh));
    for (int rank = 0; rank < sbp_mesh_devices(&p->mesh); rank++)
        calls[rank] = run_on_shard(p, signature, rank, arena);
    for (int o = 0; o < p->rule.operands; o++) {
        if (o < p->rule.inputs && sbp_has(p->def->index_inputs, o))
            assert_false(sbp_layout_is_partial(&signature->layout[o]));
        check_operand(p, signature, calls, o, arena);
    }
    sbp_arena_free(arena);
}

static void every_signature_gives_the_unsharded_result_and_gradients(void **state)
{
    (void)state;
    for (int c = 0; op_case_at(c); c++)
        for_each_signature(op_case_at(c), check_signature);
    for (int i = 0; sbp_op_at(i); i++) {
        const char *name = sbp_op_at(i)->name;
        int proofs = 0;
        for (int c = 0; op_case_at(c); c++)
            proofs += strcspn(op_case_at(c)->op, " ") == strlen(name) &&
                      strncmp(op_case_at(c)->op, name, strlen(name)) == 0;
        if (proofs == 0)
            fail_msg("%s has no case in tests/support/proof.c", sbp_op_at(i)->name);
    }
}

/* The first distance in each of the wide buckets, as transformers' T5 computes them. */
static void position_buckets_have_the_edges_of_transformers(void **state)
{
    (void)state;
    static const int both_ways[] = {8, 12, 16, 23, 32, 46, 64, 91};
    static const int one_way[] = {16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113};
    for (int i = 0; i < SBP_COUNT(both_ways); i++) {
        assert_int_equal(sbp_relative_bucket(-both_ways[i], true, 32, 128), 8 + i);
        assert_int_equal(sbp_relative_bucket(1 - both_ways[i], true, 32, 128), 7 + i);
        assert_int_equal(sbp_relative_bucket(both_ways[i], true, 32, 128), 24 + i);
    }
    for (int i = 0; i < SBP_COUNT(one_way); i++) {
        assert_int_equal(sbp_relative_bucket(-one_way[i], false, 32, 128), 16 + i);
        assert_int_equal(sbp_relative_bucket(1 - one_way[i], false, 32, 128), 15 + i);
    }
    assert_int_equal(sbp_relative_bucket(-5000, false, 32, 128), 31);
    assert_int_equal(sbp_relative_bucket(3, false, 32, 128), 0);
}

static void dropout_masks_keep_the_mean_and_are_independent(void **state)
{
    (void)state;
    enum { COUNT = 100000 };
    const uint64_t base = sbp_random_key(0, 1, "a.dropout");
    const struct {
        uint64_t key;
        int64_t first;
    } others[] = {
        {sbp_random_key(1, 1, "a.dropout"), 0}, /* another seed, step, op and micro-batch */
        {sbp_random_key(0, 2, "a.dropout"), 0},
        {sbp_random_key(0, 1, "b.dropout"), 0},
        {base, COUNT}};
    for (int o = 0; o < SBP_COUNT(others); o++) {
        double sum = 0;
        double both_dropped = 0;
        for (int i = 0; i < COUNT; i++) {
            double factor = sbp_dropout_factor(others[o].key, others[o].first + i, 0.25);
            sum += factor;
            both_dropped += factor == 0 && sbp_dropout_factor(base, i, 0.25) == 0;
        }
        assert_true(fabs(sum / COUNT - 1) < 0.01);
        assert_true(fabs(both_dropped / COUNT - 0.25 * 0.25) < 0.005);
    }
}

static int64_t keys_of_unhidden_tiles(sbp_attention_mask mask, int64_t first, int64_t keys)
{
    enum { TILE = SBP_ATTENTION_TILE };
    int64_t seen = 0;
    for (int64_t tile = 0; tile < keys; tile += TILE) {
        bool is_hidden = true;
        for (int64_t k = tile; k < tile + TILE; k++)
            is_hidden &= sbp_attention_hides(mask, first, k) &&
                         sbp_attention_hides(mask, first + TILE - 1, k);
        seen += is_hidden ? 0 : TILE;
    }
    return seen;
}

/* The queries are in two pieces a device: neighbours, or for balance one from each end. */
static double keys_on_slowest_device(sbp_attention_mask mask, int64_t length, int devices)
{
    int64_t piece = length / devices / 2;
    int64_t most = 0;
    for (int64_t d = 0; d < devices; d++) {
        bool is_balanced = mask.causality == SBP_CAUSAL_BALANCED;
        int64_t first = is_balanced ? d * piece : 2 * d * piece;
        int64_t second = is_balanced ? length - first - piece : first + piece;
        int64_t seen = 0;
        for (int64_t q = 0; q < piece; q += SBP_ATTENTION_TILE)
            seen += keys_of_unhidden_tiles(mask, first + q, length) +
                    keys_of_unhidden_tiles(mask, second + q, length);
        most = sbp_max(most, seen);
    }
    return (double)(most * SBP_ATTENTION_TILE) / (double)(2 * piece);
}

static void attention_is_priced_by_the_tiles_of_its_slowest_device(void **state)
{
    enum { LENGTH = 4096 };
    static const int64_t windows[] = {0, 128, 512, 1024, 3072, LENGTH};
    const sbp_op_def *def = NULL;
    (void)state;
    assert_ok(sbp_op_find(&def, "attention", &test_error));
    for (int causal = SBP_NOT_CAUSAL; causal <= SBP_CAUSAL_BALANCED; causal++)
        for (int w = 0; w < SBP_COUNT(windows); w++)
            for (int devices = 1; devices <= 8; devices *= 2) {
                const sbp_attention_mask mask = {.causality = (sbp_causality)causal,
                                                 .window = windows[w]};
                const sbp_shape local[] = {{4, {1, LENGTH / devices, 1, 1}},
                                           {4, {1, LENGTH, 1, 1}},
                                           {4, {1, LENGTH, 1, 1}}};
                const double attr[SBP_MAX_ATTRS] = {
                    [SBP_ATTENTION_CAUSAL] = causal, [SBP_ATTENTION_WINDOW] = (double)mask.window};
                double priced = def->flops(local, attr) * devices / (4 * LENGTH);
                double counted = keys_on_slowest_device(mask, LENGTH, devices);
                /* Under a window on both sides, no shard need lie right in the middle. */
                double excess = causal == SBP_NOT_CAUSAL && mask.window ? 1.2 : 1.01;
                if (priced < 0.99 * counted || priced > excess * counted)
                    fail_msg("causal %d, window %d, %d devices: %g keys, not %g", causal,
                             (int)mask.window, devices, priced, counted);
            }
}

/* Importers bind ops to empty tensors, to fold them. Shapes are near each other, so that many fit.
 */
static void every_op_binds_or_refuses_empty_tensors(void **state)
{
    static const int64_t extents[] = {0, 0, 1, 2, 3, 4, 6};
    const sbp_op_def *def = NULL;
    uint64_t draws = 0;
    int bound = 0;
    (void)state;
    for (int op = 0; (def = sbp_op_at(op)); op++)
        for (int trial = 0; trial < 5000; trial++) {
            sbp_shape shape[SBP_MAX_INPUTS + 1] = {{.dims = (int)(sbp_random(1, draws++) % 5)}};
            for (int i = 0; i < SBP_COUNT(shape); i++) {
                shape[i] = shape[0];
                if (sbp_random(1, draws++) % 4 == 0)
                    shape[i].dims = (int)(sbp_random(1, draws++) % 5);
                for (int d = 0; d < 4; d++)
                    if (i == 0 || sbp_random(1, draws++) % 4 == 0)
                        shape[i].extent[d] = extents[sbp_random(1, draws++) % SBP_COUNT(extents)];
            }
            sbp_rule rule;
            int count = 1 + (int)(sbp_random(1, draws++) % (uint64_t)sbp_max(1, def->inputs));
            sbp_status status = sbp_op_bind_empty(&rule, def, shape, count,
                                                  trial % 2 ? &shape[SBP_MAX_INPUTS] : NULL,
                                                  sbp_attrs_default(def).slot, NULL);
            assert_true(status == SBP_ERR_INPUT ||
                        (status == SBP_OK && rule.factors <= SBP_MAX_FACTORS));
            bound += status == SBP_OK;
        }
    assert_true(bound > 50000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_signature_gives_the_unsharded_result_and_gradients),
        cmocka_unit_test(position_buckets_have_the_edges_of_transformers),
        cmocka_unit_test(dropout_masks_keep_the_mean_and_are_independent),
        cmocka_unit_test(attention_is_priced_by_the_tiles_of_its_slowest_device),
        cmocka_unit_test(every_op_binds_or_refuses_empty_tensors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
