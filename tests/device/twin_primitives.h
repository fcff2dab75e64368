/* The tests of test_gpu_kernels.c that call primitives, and not ops. */
#ifndef SBP_TESTS_DEVICE_TWIN_PRIMITIVES_H
#define SBP_TESTS_DEVICE_TWIN_PRIMITIVES_H

#include "runtime/kernels/kernels.h"
#include "tests/device/twins.h"

#define OWN(t) (on_gpu ? (t).gpu : (t).cpu)

/* Rounding the two terms apart would leave only their error, and training would stall. */
static void a_confident_label_keeps_its_small_gradient(void **state)
{
    (void)state;
    const sbp_device *dev = world.comm->device->of_type[SBP_BF16];
    arena = sbp_arena_child(test_arena());
    const sbp_rows row = {.rows = 1, .columns = 1, .first_column = 0};
    twin zero = twin_of(SBP_INT32, 1, 0, 1, 0); /* the logit, its shift and its label */
    twin dsum = twin_of(SBP_FP32, 1, 0.999, 0.9991, 0);
    twin dpicked = twin_of(SBP_FP32, 1, -1, -0.9999, 0);
    twin dx = twin_of(SBP_BF16, 1, 0, 0, 0);
    dev->logits_backward(dev, dx.gpu, dsum.gpu, dpicked.gpu, zero.gpu, zero.gpu, zero.gpu, row);
    *(float *)dx.cpu = *(float *)dsum.cpu + *(float *)dpicked.cpu;
    compare(&dx, tolerance[SBP_BF16], "the label's gradient");
    sbp_arena_free(arena);
}

typedef struct {
    twin x, sum, weights, moments, narrow;
} parameter;

static sbp_trained trained_of(const parameter *p, bool on_gpu)
{
    return (sbp_trained){.elements = p->x.count,
                         .gradient = OWN(p->sum),
                         .weights = OWN(p->weights),
                         .moments = OWN(p->moments),
                         .narrow = OWN(p->narrow),
                         .decays = p->x.count % 2};
}

/* The tensors are of several sizes and alignments, and one launch takes them all. */
static void check_optimizer(const sbp_device *dev, bool decays_gradient)
{
    static const int64_t sizes[] = {1023, 0, 40001, 1, 8192, 4097};
    enum { COUNT = SBP_COUNT(sizes) };
    const sbp_optimizer settings = {.lr = 1e-2,
                                    .beta = {0.9, 0.99},
                                    .eps = 1e-8,
                                    .weight_decay = 0.1,
                                    .decays_gradient = decays_gradient,
                                    .gradient_scale = 0.5,
                                    .step = 3};
    parameter all[COUNT];
    sbp_trained *list = staged(COUNT * sizeof *list);
    twin squares = twin_of(SBP_FP32, 1, 0, 9, 1);
    twin one = twin_of(dev->dtype, 1, 0, 0, 1);
    for (int i = 0; i < COUNT; i++) {
        int64_t n = sizes[i];
        int skipped = (i + decays_gradient) % 5;
        all[i] = (parameter){.x = twin_of(dev->dtype, n, -2, 2, skipped),
                             .sum = twin_of(SBP_FP32, n, 0, 0, skipped),
                             .weights = twin_of(SBP_FP32, n, -1, 1, 0),
                             .moments = twin_of(SBP_FP32, 2 * n, 0.1, 1, 0),
                             .narrow = twin_of(dev->dtype, n, 0, 0, skipped)};
    }
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        const sbp_device *d = on_gpu ? dev : &sbp_cpu;
        for (int i = 0; i < COUNT; i++) {
            list[i] = trained_of(&all[i], on_gpu);
            d->accumulate(d, OWN(all[i].sum), OWN(all[i].x), false, sizes[i]);
            d->accumulate(d, OWN(all[i].sum), OWN(all[i].x), true, sizes[i]);
        }
        d->add_squares(d, OWN(squares), list, COUNT);
        d->add_squares(d, OWN(squares), list, 1);
        d->adamw(d, list, COUNT, &settings);
        d->set(d, OWN(one), 3);
    }
    for (const parameter *p = all; p < all + COUNT; p++) {
        compare(&p->sum, 0, "accumulate");
        compare(&p->weights, tolerance[SBP_FP32], "adamw's weights");
        compare(&p->moments, tolerance[SBP_FP32], "adamw's moments");
        compare(&p->narrow, tolerance[dev->dtype], "adamw's narrow weights");
    }
    compare(&squares, tolerance[SBP_FP32], "add_squares");
    compare(&one, 0, "set");
}

/* A shard of a larger parameter. Without rows' moments it is a vector. */
static void check_adafactor(const sbp_device *dev, int64_t rows, int64_t columns, bool is_matrix)
{
    const sbp_optimizer settings = {.lr = 1e-2,
                                    .eps = 1e-30,
                                    .weight_decay = 0.1,
                                    .scales_parameter = is_matrix,
                                    .gradient_scale = 0.5,
                                    .step = 3};
    int64_t n = rows * columns;
    parameter p = {.x.count = n,
                   .sum = twin_of(SBP_FP32, n, -2, 2, 1),
                   .weights = twin_of(SBP_FP32, n, -1, 1, 0),
                   .moments = twin_of(SBP_FP32, columns, 0.01, 0.1, 0),
                   .narrow = twin_of(dev->dtype, n, 0, 0, 3)};
    twin row_moments = twin_of(SBP_FP32, rows, 0.01, 0.1, 0);
    int64_t matrices = rows == 3 ? 3 : 1; /* of its stack, in whose middle it is */
    twin sums = twin_of(SBP_FP32, matrices * SBP_FACTORED_SUMS, 100, 200, 0);
    twin update_squares = twin_of(SBP_FP32, matrices, 500, 900, 0);
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        const sbp_device *d = on_gpu ? dev : &sbp_cpu;
        const sbp_factored factored = {
            .shard = trained_of(&p, on_gpu),
            .rows = rows,
            .columns = columns,
            .all_rows = rows + is_matrix,
            .all_columns = columns + 1,
            .row_moments = is_matrix ? OWN(row_moments) : NULL,
            .carries_rows = true,
            .carries_columns = rows != 3,
            .sums = (float *)OWN(sums) + matrices / 2 * SBP_FACTORED_SUMS,
            .update_squares = (float *)OWN(update_squares) + matrices / 2,
            .matrix = matrices / 2,
            .all_matrices = matrices,
            .is_first_replica = true};
        for (sbp_adafactor_pass pass = 0; pass <= SBP_ADAFACTOR_UPDATE; pass++)
            d->adafactor(d, pass, &factored, &settings);
    }
    compare(&p.moments, tolerance[SBP_FP32], "adafactor's columns");
    compare(&row_moments, tolerance[SBP_FP32], "adafactor's rows");
    compare(&sums, tolerance[SBP_FP32], "adafactor's sums");
    compare(&update_squares, tolerance[SBP_FP32], "adafactor's squares");
    compare(&p.weights, tolerance[SBP_FP32], "adafactor's weights");
    compare(&p.narrow, tolerance[dev->dtype], "adafactor's narrow weights");
}

static void adafactor_matches_its_cpu_twin(void **state)
{
    (void)state;
    static const int64_t shapes[][2] = {{1, 301}, {3, 45}, {200, 37}, {0, 5}, {5, 0}, {129, 257}};
    for (int i = 0; i < SBP_COUNT(shapes); i++) {
        arena = sbp_arena_child(test_arena());
        check_adafactor(world.comm->device->of_type[i % SBP_FLOAT_TYPES], shapes[i][0],
                        shapes[i][1], i > 0);
        sbp_arena_free(arena);
    }
}

static void the_optimizer_matches_its_cpu_twin_at_any_alignment(void **state)
{
    (void)state;
    for (int i = 0; i < SBP_FLOAT_TYPES * 2; i++) {
        arena = sbp_arena_child(test_arena());
        check_optimizer(world.comm->device->of_type[i % SBP_FLOAT_TYPES], i / SBP_FLOAT_TYPES);
        sbp_arena_free(arena);
    }
}

/* Every kind of link, as long as a chain can be, with inputs that are not all aligned. */
static void check_chain(const sbp_device *dev)
{
    enum { N = 2053, INPUTS = SBP_MOST_CHAIN_INPUTS };
    const sbp_shard shard = {.shape = {1, {N}}};
    sbp_chain whole = {.elements = N, .shard = &shard, .whole = &shard};
    twin in[INPUTS];
    twin fused[SBP_MOST_LINKS];
    twin apart[SBP_MOST_LINKS];
    for (int i = 0; i < INPUTS; i++)
        in[i] = twin_of(dev->dtype, N, -2, 2, i % 3);
    for (int l = 0; l < SBP_MOST_LINKS; l++) {
        const sbp_link link = {.kind = (sbp_link_kind)(l % (SBP_LINK_DROPOUT + 1)),
                               .activation = SBP_GELU_TANH,
                               .factor = 1.5F,
                               .dropout = {(uint64_t)l, 0.25}};
        sbp_chain single = {.elements = N, .shard = &shard, .whole = &shard};
        fused[l] = twin_of(dev->dtype, N, 7, 7.001, l % 2);
        apart[l] = twin_of(dev->dtype, N, 0, 0, 0);
        sbp_chain_add(&whole, link, fused[l].gpu, l ? fused[l - 1].gpu : in[1].gpu, in[l].gpu);
        sbp_chain_add(&single, link, apart[l].gpu, l ? apart[l - 1].gpu : in[1].gpu, in[l].gpu);
        whole.link[l].is_stored = l % 4 == 3;
        dev->chain(dev, &single);
    }
    dev->chain(dev, &whole);
    for (int l = 0; l < SBP_MOST_LINKS; l++)
        if (whole.link[l].is_stored)
            assert_memory_equal(fetch(&fused[l]), fetch(&apart[l]),
                                N * sbp_dtype_bytes(dev->dtype));
        else
            compare(&fused[l], 0, "a result that is not stored");
}

static void a_chain_gives_what_its_links_give_one_by_one(void **state)
{
    (void)state;
    for (int t = 0; t < SBP_FLOAT_TYPES; t++) {
        arena = sbp_arena_child(test_arena());
        check_chain(world.comm->device->of_type[t]);
        sbp_arena_free(arena);
    }
}

/* The bits of `form` choose which lists it has, what it weighs by, and whether it adds. */
static void check_move(const sbp_device *dev, int64_t rows, int64_t terms, int64_t width, int form)
{
    int64_t all = rows * terms + 1; /* of either side */
    int odd = form % 3 == 0;
    sbp_row_move move = {.to_stride = width + 8L * (form % 2),
                         .from_stride = width + odd,
                         .width = width,
                         .rows = rows,
                         .terms = terms,
                         .repeats = form % 5,
                         .weighs_targets = form & 8,
                         .adds = form & 16};
    twin to = twin_of(dev->dtype, (rows + 1) * move.to_stride, -2, 2, odd);
    twin from = twin_of(dev->dtype, all * move.from_stride, -1, 2, 0);
    twin weights = twin_of(dev->dtype, all, 0.5, 2, 0);
    int32_t *targets = staged_list(rows);
    int32_t *sources = staged_list(rows * terms);
    for (int64_t r = 0; r < rows; r++)
        targets[r] = (int32_t)(rows - r);
    for (int64_t i = 0; i < rows * terms; i++)
        sources[i] = draw_below(3) ? draw_below(all) : -1;
    move.targets = form & 1 ? targets : NULL;
    move.sources = form & 2 ? sources : NULL;
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        const sbp_device *d = on_gpu ? dev : &sbp_cpu;
        move.to = OWN(to);
        move.from = OWN(from);
        move.weights = form & 4 ? OWN(weights) : NULL;
        d->move_rows(d, &move);
    }
    compare(&to, tolerance[dev->dtype], sbp_print(arena, "move %d of width %d", form, (int)width));
}

static void moved_rows_match_their_cpu_twin_in_every_form(void **state)
{
    (void)state;
    static const int64_t sizes[][3] = {{300, 1, 1}, {9, 1, 264},  {37, 3, 11},
                                       {9, 300, 2}, {2, 1030, 3}, {0, 1, 8}};
    for (int form = 0; form < 32; form++) {
        arena = sbp_arena_child(test_arena());
        for (int i = 0; i < SBP_COUNT(sizes); i++)
            check_move(world.comm->device->of_type[(form / 2 + i) % SBP_FLOAT_TYPES], sizes[i][0],
                       sizes[i][1], sizes[i][2], form);
        sbp_arena_free(arena);
    }
}

/* As floats, these integers are subnormal or not numbers. */
static void a_single_term_is_moved_bit_for_bit(void **state)
{
    (void)state;
    enum { ROWS = 9, BYTES = 20 };
    for (int t = 0; t < SBP_FLOAT_TYPES; t++) {
        const sbp_device *dev = world.comm->device->of_type[t];
        int64_t width = BYTES / sbp_dtype_bytes(dev->dtype);
        arena = sbp_arena_child(test_arena());
        twin from = twin_of(SBP_INT32, ROWS * BYTES / 4, -99, 99, 0);
        twin to = twin_of(SBP_INT32, from.count, 0, 1, 0);
        dev->move_rows(dev, &(sbp_row_move){.to = to.gpu,
                                            .from = from.gpu,
                                            .to_stride = width,
                                            .from_stride = width,
                                            .width = width,
                                            .rows = ROWS,
                                            .terms = 1});
        assert_memory_equal(fetch(&to), from.cpu, (size_t)ROWS * BYTES);
        sbp_arena_free(arena);
    }
}

static void check_fold(const sbp_device *dev, sbp_folding shape, bool adds, bool is_fp32)
{
    int64_t elements = shape.outer * shape.middle * shape.inner;
    twin x = twin_of(dev->dtype, elements, 0, 1, 1);
    twin factor = twin_of(dev->dtype, elements, 0, 1, 0);
    twin out = twin_of(is_fp32 ? SBP_FP32 : dev->dtype, shape.middle, 50, 99, 1);
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        const sbp_device *d = on_gpu ? dev : &sbp_cpu;
        d->fold(d, (sbp_gradient){0}, OWN(x), NULL, shape);
        d->fold(d, (sbp_gradient){.data = OWN(out), .adds = adds, .is_fp32 = is_fp32}, OWN(x),
                OWN(factor), shape);
    }
    compare(&out, tolerance[out.dtype], sbp_print(arena, "a fold of %d", (int)elements));
}

static void a_fold_adds_and_an_empty_one_gives_zeros(void **state)
{
    (void)state;
    static const int64_t shapes[][3] = {{0, 5, 1}, {3, 5, 0},     {0, 1, 1}, {3, 0, 2},
                                        {7, 9, 1}, {270, 131, 1}, {1, 9, 7}, {40, 3, 5}};
    for (int i = 0; i < SBP_FLOAT_TYPES * 4; i++) {
        arena = sbp_arena_child(test_arena());
        for (int s = 0; s < SBP_COUNT(shapes); s++)
            check_fold(
                world.comm->device->of_type[i / 4],
                (sbp_folding){.outer = shapes[s][0], .middle = shapes[s][1], .inner = shapes[s][2]},
                i & 1, i & 2);
        sbp_arena_free(arena);
    }
}

static void the_table_has_the_compute_stream(void **state)
{
    (void)state;
    for (int t = 0; t < SBP_FLOAT_TYPES; t++)
        assert_non_null(world.comm->device->of_type[t]->stream);
}

/* It takes 4 GiB, and on the stand-in a minute, so only scripts/gpu-check.sh asks for it. */
static void indices_pass_32_bits(void **state)
{
    (void)state;
    const sbp_device *dev = world.comm->device->of_type[SBP_BF16];
    const int64_t n = (INT64_C(1) << 31) + 4099;
    const sbp_rows rows = {.rows = n / 4096, .columns = 4096, .first_column = 0};
    if (!getenv("SBP_TEST_LARGE"))
        skip();
    arena = sbp_arena_child(test_arena());
    uint16_t *x = NULL;
    twin largest = twin_of(SBP_FP32, rows.rows, 0, 0, 0);
    assert_ok(sbp_comm_alloc((void **)&x, world.comm, arena, n * 2, &test_error));
    dev->zero(dev, x, (size_t)n * 2);
    dev->set(dev, x + n - 4, 3);
    sbp_chain doubling = {.elements = n};
    sbp_chain_add(&doubling, (sbp_link){.kind = SBP_LINK_SCALE, .factor = 2}, x, x, NULL);
    dev->chain(dev, &doubling);
    dev->row_max(dev, largest.gpu, x, rows);
    const float *got = fetch(&largest);
    for (int64_t r = 0; r < rows.rows; r++)
        assert_true(got[r] == (r + 1 == rows.rows ? 6 : 0));
    sbp_arena_free(arena);
}

#endif
