/* Every GPU kernel against its CPU twin, in every type, on real GPUs or on the stand-in. The CPU
 * gets the same rounded inputs. Each operand is an allocation of its own, so overruns are seen. */
#include <math.h>

#include "libsbp/base/random.h"
#include "libsbp/number.h"
#include "libsbp/signature.h"
#include "runtime/kernels/kernels.h"
#include "tests/support/ranks.h"

typedef struct {
    const char *op;
    const char *shape[SBP_MAX_INPUTS];
    const char *to;
    double attr[SBP_MAX_ATTRS];
    const char *mesh; /* the last rank of every split is tried too; NULL for none */
    int low, high;    /* of the indices */
} twin_case;

#define HEADS(b, q, k, h, d)                                                                       \
#b "," #q "," #h "," #d, #b "," #k "," #h "," #d, #b "," #k "," #h "," #d, #b "," #q, #b "," #k

/* Sizes are odd, or cross a pack, a warp, a block, a tile or the stand-in's grid. */
static const twin_case cases[] = {
    {.op = "add", .shape = {"3,23001", "3,23001"}, .mesh = "4"},
    {.op = "mul", .shape = {"5,77", "5,77"}},
    {.op = "scale", .shape = {"1001"}, .attr = {-1.5}},
    {.op = "relu", .shape = {"1001"}},
    {.op = "gelu", .shape = {"1001"}},
    {.op = "gelu_new", .shape = {"1001"}},
    {.op = "silu", .shape = {"1001"}},
    {.op = "dropout", .shape = {"3,7,45"}, .attr = {0.3}, .mesh = "2x2"},
    {.op = "dropout", .shape = {"1,70001"}, .attr = {0.1}, .mesh = "2"},
    {.op = "dropout", .shape = {"33"}, .attr = {0}},
    {.op = "linear", .shape = {"2,3,19", "2,19"}, .mesh = "4"},
    {.op = "linear", .shape = {"5,2", "7,2"}, .mesh = "3"},
    {.op = "embedding", .shape = {"3,50", "9,300"}, .mesh = "4", .high = 9},
    {.op = "embedding", .shape = {"2,2101", "50,8"}, .high = 50},
    {.op = "embedding", .shape = {"2", "2,3"}, .mesh = "3", .high = 2},
    {.op = "relative_bias", .shape = {"32,3"}, .to = "3,399", .attr = {1, 128}, .mesh = "4"},
    {.op = "relative_bias", .shape = {"200,2"}, .to = "2,801", .attr = {0, 300}},
    {.op = "rms_norm", .shape = {"41,22", "22"}, .attr = {1e-6}},
    {.op = "rms_norm", .shape = {"2,770", "770"}, .attr = {1e-6}, .mesh = "3"},
    {.op = "rms_norm", .shape = {"19,4203", "4203"}, .attr = {1e-6}},
    {.op = "row_max", .shape = {"3,2"}, .mesh = "4"},
    {.op = "row_max", .shape = {"18,4203"}},
    {.op = "softmax_terms", .shape = {"300,3", "300", "300"}, .mesh = "4", .low = -1, .high = 3},
    {.op = "softmax_terms", .shape = {"18,4203", "18", "18"}, .high = 4203},
    {.op = "cross_entropy",
     .shape = {"2,301", "2,301", "2,301", "2,301", "()"},
     .mesh = "3",
     .attr = {0.01},
     .low = -1,
     .high = 5},
    {.op = "attention",
     .shape = {HEADS(2, 2, 9, 2, 7), "2,10"},
     .attr = {1, 0.2, 1},
     .mesh = "3",
     .high = 3},
    {.op = "attention",
     .shape = {HEADS(1, 150, 150, 2, 24), "2,299"},
     .attr = {1, 0.1, 0.3},
     .mesh = "2",
     .high = 3},
    {.op = "attention",
     .shape = {HEADS(2, 70, 131, 1, 64)},
     .attr = {0, 0.1, 0.1},
     .low = 1,
     .high = 2},
    {.op = "attention",
     .shape = {HEADS(1, 130, 130, 1, 64), "1,259"},
     .attr = {1, 0, 0.1},
     .mesh = "2",
     .low = 1,
     .high = 2},
    {.op = "attention",
     .shape = {HEADS(1, 600, 3, 1, 8), "1,602"},
     .attr = {0, 0, 1},
     .low = 1,
     .high = 2},
    {.op = "attention",
     .shape = {HEADS(1, 35, 67, 1, 100), "1,101"},
     .attr = {0, 0, 0.1},
     .high = 3},
    {.op = "attention",
     .shape = {HEADS(1, 67, 35, 1, 104), "1,101"},
     .attr = {0, 0.1, 0.1},
     .high = 3},
    {.op = "attention",
     .shape = {HEADS(1, 230, 301, 1, 8)},
     .attr = {0, 0.3, 0.3},
     .low = 1,
     .high = 2}, /* past a block of draws */
    {.op = "attention",
     .shape = {HEADS(1, 35, 35, 1, 256), "1,69"},
     .attr = {1, 0.5, 0.06},
     .low = 1,
     .high = 2},
};

/* The sizes of mT5, at which a real GPU's blocks take several turns. */
static const twin_case large_cases[] = {
    {.op = "mul", .shape = {"4096,2048", "4096,2048"}},
    {.op = "gelu_new", .shape = {"4096,2048"}},
    {.op = "dropout", .shape = {"8,512,2048"}, .attr = {0.1}},
    {.op = "linear", .shape = {"1024,768", "2048,768"}},
    {.op = "embedding", .shape = {"16,512", "12900,768"}, .high = 12900},
    {.op = "rms_norm", .shape = {"8192,768", "768"}, .attr = {1e-6}},
    {.op = "row_max", .shape = {"1200,12900"}},
    {.op = "softmax_terms", .shape = {"1200,12900", "1200", "1200"}, .high = 12900},
    {.op = "embedding", .shape = {"1100,1000", "100000,8"}, .high = 100000},
    {.op = "attention",
     .shape = {HEADS(1, 1100, 1100, 2, 128), "2,2199"},
     .attr = {1, 0.1, 0.1},
     .low = 1,
     .high = 2},
    {.op = "attention",
     .shape = {HEADS(2, 512, 512, 12, 64), "12,1023"},
     .attr = {0, 0.1, 0.1},
     .high = 3},
};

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

typedef struct {
    const twin_case *spec;
    const sbp_op_def *def;
    sbp_rule rule;
    sbp_mesh mesh;
    sbp_dtype dtype;
} trial;

/* The loss's own operands are fp32 whatever the model's type. */
static sbp_dtype type_of(const trial *t, int o)
{
    bool is_loss = strcmp(t->def->name, "cross_entropy") == 0;
    if (o >= t->rule.inputs)
        return sbp_has(t->def->fp32_outputs, o - t->rule.inputs) ? SBP_FP32 : t->dtype;
    return sbp_has(t->def->index_inputs, o)                 ? SBP_INT32
           : is_loss || sbp_has(t->def->constant_inputs, o) ? SBP_FP32
                                                            : t->dtype;
}

static twin make_input(const trial *t, int o, int64_t count)
{
    bool is_positive = strcmp(t->def->name, "cross_entropy") == 0 && (o == 1 || o == 4);
    sbp_dtype dtype = type_of(t, o);
    return is_positive          ? twin_of(dtype, count, 1, 9, 0)
           : dtype == SBP_INT32 ? twin_of(dtype, count, t->spec->low, t->spec->high, 0)
                                : twin_of(dtype, count, -2, 2, 0);
}

static void run_backward(const trial *t, const sbp_device *dev, const sbp_call *cpu,
                         const sbp_call *gpu, const twin *gradient)
{
    const sbp_kernel *kernel = sbp_kernel_find(t->def, &t->rule, t->spec->attr);
    sbp_kernel_run(kernel, true, &sbp_cpu, cpu);
    sbp_kernel_run(kernel, true, dev, gpu);
    for (int i = 0; i < t->rule.inputs; i++)
        if (gradient[i].cpu)
            compare(&gradient[i], tolerance[type_of(t, i)],
                    sbp_print(arena, "gradient %d of %s of %s%s", i, t->def->name,
                              t->spec->shape[0],
                              sbp_has(gpu->added_gradients, i) ? ", added" : ""));
}

/* Calls take the other three ways in turn: adding, in fp32, and both. */
static void run_adding(const trial *t, const sbp_device *dev, sbp_call *cpu, sbp_call *gpu,
                       twin *gradient)
{
    static int calls[SBP_FLOAT_TYPES];
    int way = 1 + (calls[t->dtype]++ + (int)t->dtype) % 3;
    cpu->added_gradients = gpu->added_gradients = way & 1 ? t->def->adds_gradients : 0;
    gpu->fp32_gradients = way & 2 ? t->def->adds_gradients : 0;
    for (int i = 0; i < t->rule.inputs; i++) {
        if (!sbp_has(t->def->adds_gradients, i))
            continue;
        gradient[i] = twin_of(way & 2 ? SBP_FP32 : gradient[i].dtype, gradient[i].count, -3, 3, 0);
        cpu->operand[i].gradient = gradient[i].cpu;
        gpu->operand[i].gradient = gradient[i].gpu;
    }
    run_backward(t, dev, cpu, gpu, gradient);
}

static void run_twins(const trial *t, const sbp_signature *signature)
{
    const sbp_rule *rule = &t->rule;
    const sbp_kernel *kernel = sbp_kernel_find(t->def, rule, t->spec->attr);
    sbp_call cpu = {.inputs = rule->inputs, .attr = t->spec->attr, .random_key = 7};
    sbp_call gpu = cpu;
    twin data[SBP_MAX_OPERANDS];
    twin gradient[SBP_MAX_OPERANDS] = {0};
    sbp_shape local[SBP_MAX_OPERANDS] = {0};
    sbp_dtype types[SBP_MAX_OPERANDS] = {0};
    unsigned constant =
        t->def->index_inputs | t->def->constant_inputs | t->def->constant_outputs << rule->inputs;
    for (int o = 0; o < rule->operands; o++) {
        sbp_view view = {.shard = sbp_shard_of(&rule->shape[o], &t->mesh, &signature->layout[o],
                                               sbp_mesh_devices(&t->mesh) - 1),
                         .whole.shape = rule->shape[o]};
        int64_t count = sbp_view_elements(&view);
        bool is_input = o < rule->inputs;
        if (strcmp(t->def->name, "dropout") == 0 || strcmp(t->def->name, "attention") == 0) {
            view.shard.start[0] += INT64_C(1) << 33; /* a late micro-batch: draws past 32 bits */
            view.whole.shape.extent[0] += INT64_C(1) << 33;
        }
        local[o] = view.shard.shape;
        types[o] = type_of(t, o);
        data[o] = is_input ? make_input(t, o, count) : twin_of(types[o], count, 0, 0, 0);
        if (sbp_kernel_has_backward(kernel) && !sbp_has(constant, o))
            gradient[o] = twin_of(types[o], count, is_input ? 0 : -1, is_input ? 0 : 1, 0);
        cpu.operand[o] = (sbp_view){.data = data[o].cpu,
                                    .gradient = gradient[o].cpu,
                                    .shard = view.shard,
                                    .whole = view.whole};
        gpu.operand[o] = (sbp_view){.data = data[o].gpu,
                                    .gradient = gradient[o].gpu,
                                    .shard = view.shard,
                                    .whole = view.whole};
    }
    twin scratch =
        twin_of(SBP_FP32, t->def->scratch_floats ? t->def->scratch_floats(local) : 0, 0, 0, 0);
    cpu.scratch = scratch.cpu;
    gpu.scratch = scratch.gpu;
    const sbp_device *dev = world.comm->device->of_type[sbp_kernel_type(t->def, types)];
    sbp_kernel_run(kernel, false, &sbp_cpu, &cpu);
    sbp_kernel_run(kernel, false, dev, &gpu);
    for (int o = rule->inputs; o < rule->operands; o++)
        compare(&data[o], tolerance[types[o]],
                sbp_print(arena, "%s of %s", t->def->name, t->spec->shape[0]));
    if (!sbp_kernel_has_backward(kernel))
        return;
    run_backward(t, dev, &cpu, &gpu, gradient);
    if (t->def->adds_gradients)
        run_adding(t, dev, &cpu, &gpu, gradient);
}

/* A partial sum is run as a whole tensor is. */
static void try_signature(void *context, const sbp_signature *signature, const char *rejection)
{
    (void)rejection;
    const trial *t = context;
    for (int a = 0; a < t->mesh.axes; a++)
        if (signature->factor[a] == SBP_PARTIAL)
            return;
    arena = sbp_arena_child(test_arena());
    run_twins(t, signature);
    sbp_arena_free(arena);
}

static void run_cases(const twin_case *first, const twin_case *end)
{
    compared = 0;
    for (const twin_case *c = first; c < end; c++) {
        trial t = {.spec = c, .mesh = mesh_of(c->mesh ? c->mesh : "1")};
        sbp_shape shapes[SBP_MAX_INPUTS];
        sbp_shape to = shape_of(c->to ? c->to : "()");
        int count = 0;
        for (; count < SBP_MAX_INPUTS && c->shape[count]; count++)
            shapes[count] = shape_of(c->shape[count]);
        assert_ok(sbp_op_find(&t.def, c->op, &test_error));
        assert_ok(
            sbp_op_bind(&t.rule, t.def, shapes, count, c->to ? &to : NULL, c->attr, &test_error));
        for (t.dtype = SBP_FP32; t.dtype < SBP_FLOAT_TYPES; t.dtype++)
            sbp_signatures_visit(&t.rule, &t.mesh, false, try_signature, &t);
    }
    assert_true(compared > 1000000);
}

static void every_op_matches_its_cpu_twin(void **state)
{
    (void)state;
    run_cases(cases, cases + SBP_COUNT(cases));
}

static void twins_match_at_a_real_models_sizes(void **state)
{
    (void)state;
    if (!getenv("SBP_TEST_LARGE"))
        skip();
    run_cases(large_cases, large_cases + SBP_COUNT(large_cases));
}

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

static void every_op_with_a_kernel_has_a_case(void **state)
{
    (void)state;
    for (int i = 0; sbp_op_at(i); i++) {
        const sbp_rule plain = {.inputs = 2, .shape[SBP_MAX_INPUTS - 1].dims = 2};
        bool found = !sbp_kernel_find(sbp_op_at(i), &plain, (double[SBP_MAX_ATTRS]){0});
        for (int c = 0; c < SBP_COUNT(cases); c++)
            found |= strcmp(cases[c].op, sbp_op_at(i)->name) == 0;
        if (!found)
            fail_msg("%s has no case", sbp_op_at(i)->name);
    }
}

typedef struct {
    twin x, sum, weights, moments, narrow;
} parameter;

static sbp_trained trained_of(const parameter *p, bool on_gpu)
{
#define OWN(t) (on_gpu ? (t).gpu : (t).cpu)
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
    sbp_trained *list = NULL;
    twin squares = twin_of(SBP_FP32, 1, 0, 9, 1);
    twin one = twin_of(dev->dtype, 1, 0, 0, 1);
    assert_ok(dev->alloc_staging((void **)&list, dev, COUNT * sizeof *list, &test_error));
    sbp_arena_defer(arena, dev->release_staging, list);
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
#undef OWN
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
    twin sums = twin_of(SBP_FP32, SBP_FACTORED_SUMS, 1, 2, 0);
    twin update_squares = twin_of(SBP_FP32, 1, 1, 2, 0);
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        const sbp_device *d = on_gpu ? dev : &sbp_cpu;
        const sbp_factored factored = {.shard = trained_of(&p, on_gpu),
                                       .rows = rows,
                                       .columns = columns,
                                       .all_rows = rows + is_matrix,
                                       .all_columns = columns + 1,
                                       .row_moments = !is_matrix ? NULL
                                                      : on_gpu   ? row_moments.gpu
                                                                 : row_moments.cpu,
                                       .carries_rows = true,
                                       .carries_columns = rows != 3,
                                       .sums = on_gpu ? sums.gpu : sums.cpu,
                                       .update_squares =
                                           on_gpu ? update_squares.gpu : update_squares.cpu,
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

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_op_matches_its_cpu_twin),
        cmocka_unit_test(twins_match_at_a_real_models_sizes),
        cmocka_unit_test(a_confident_label_keeps_its_small_gradient),
        cmocka_unit_test(every_op_with_a_kernel_has_a_case),
        cmocka_unit_test(the_optimizer_matches_its_cpu_twin_at_any_alignment),
        cmocka_unit_test(adafactor_matches_its_cpu_twin),
        cmocka_unit_test(a_chain_gives_what_its_links_give_one_by_one),
        cmocka_unit_test(indices_pass_32_bits),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
