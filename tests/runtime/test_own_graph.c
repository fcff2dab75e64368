/* A caller's graph, ops, batches and reading of a plan, through the public headers. */
#include <math.h>

#include "libsbp/base/random.h"
#include "tests/support/ranks.h"

enum { SAMPLES = 12, IN = 3, WIDTH = 5, CLASSES = 7, LAYERS = 3, STEPS = 3 };

/* y (b, u) = x (b, k) w (k, u), as a caller might write it. */
static void product(const sbp_operand *o, void *stream, void *calls)
{
    const int64_t *y = o[2].shard.shape.extent;
    int64_t depth = o[0].shard.shape.extent[1];
    assert_null(stream);
    ++*(int *)calls;
    for (int64_t i = 0; i < y[0] * y[1]; i++) {
        float sum = 0;
        for (int64_t k = 0; k < depth; k++)
            sum += ((float *)o[0].data)[i / y[1] * depth + k] *
                   ((float *)o[1].data)[k * y[1] + i % y[1]];
        ((float *)o[2].data)[i] = sum;
    }
}

static void product_backward(const sbp_operand *o, void *stream, void *calls)
{
    (void)stream, (void)calls;
    const int64_t *y = o[2].shard.shape.extent;
    int64_t depth = o[0].shard.shape.extent[1];
    for (int i = 0; i < 2; i++)
        if (o[i].gradient)
            memset(o[i].gradient, 0, (size_t)sbp_shape_elements(&o[i].shard.shape) * sizeof(float));
    for (int64_t i = 0; i < y[0] * y[1]; i++)
        for (int64_t k = 0; k < depth; k++) {
            const int64_t at[] = {i / y[1] * depth + k, k * y[1] + i % y[1]};
            for (int side = 0; side < 2; side++)
                if (o[side].gradient)
                    ((float *)o[side].gradient)[at[side]] +=
                        ((float *)o[2].gradient)[i] * ((float *)o[!side].data)[at[!side]];
        }
}

static int calls;
static const sbp_op_definition own_product = {.type = "product",
                                              .rule = "bk,ku->bu sum=k linear=0,1",
                                              .forward = product,
                                              .backward = product_backward,
                                              .context = &calls};

static int op(sbp_graph *g, const char *type, const char *name, int layer, int a, int b)
{
    return sbp_graph_op(g, &(sbp_op_spec){.type = type,
                                          .name = sbp_print(test_arena(), "%s.%d", name, layer),
                                          .inputs = 1 + (b >= 0),
                                          .input = {a, b}});
}

static int parameter(sbp_graph *g, const char *name, int layer, sbp_shape shape)
{
    return sbp_graph_parameter(
        g,
        &(sbp_tensor_spec){.name = sbp_print(test_arena(), "%s.%d", name, layer), .shape = shape});
}

/* Without a definition, its products are sbp's own. */
static sbp_graph *network(const sbp_op_definition *definition, int64_t samples)
{
    sbp_graph *g = NULL;
    assert_ok(sbp_graph_create(&g, &test_error));
    if (definition)
        sbp_graph_define(g, definition);
    const char *type = definition ? definition->type : "matmul";
    int x =
        sbp_graph_input(g, &(sbp_tensor_spec){"x", SBP_FP32, {2, {samples, IN}}, {SBP_ROLE_BATCH}});
    int ids =
        sbp_graph_input(g, &(sbp_tensor_spec){"ids", SBP_INT32, {1, {samples}}, {SBP_ROLE_BATCH}});
    x = op(g, type, "in", 0, x, parameter(g, "in \"w\"", 0, (sbp_shape){2, {IN, WIDTH}}));
    x = op(g, "add", "marked", 0, x,
           op(g, "embedding", "mark", 0, ids,
              parameter(g, "marks", 0, (sbp_shape){2, {CLASSES, WIDTH}})));
    for (int l = 0; l < LAYERS; l++) {
        int first =
            op(g, "rms_norm", "norm", l, x, parameter(g, "gain", l, (sbp_shape){1, {WIDTH}}));
        int y =
            op(g, type, "mixed", l, first, parameter(g, "w", l, (sbp_shape){2, {WIDTH, WIDTH}}));
        y = op(g, "add", "biased", l, y, parameter(g, "bias", l, (sbp_shape){1, {WIDTH}}));
        x = op(g, "add", "residual", l, x, op(g, "tanh", "bent", l, y, -1));
        sbp_graph_layer(g, first);
    }
    x = op(g, "mul", "squared", 0, x, x);
    sbp_graph_minimize(
        g, sbp_graph_op(g, &(sbp_op_spec){"reduce_mean", "loss", .inputs = 1, .input = {x},
                                          .list = {{"axes", 2, (double[]){0, 1}}}}));
    return g;
}

/* Frees the graph, as a caller may. */
static sbp_status try_start(sbp_trainer **out, sbp_comm *comm, sbp_graph *graph,
                            const char *settings, const char *folder)
{
    sbp_config *config = NULL;
    sbp_trainer_options options = SBP_TRAINER_OPTIONS_INIT;
    options.graph = graph;
    options.save_folder = options.resume_folder = folder;
    assert_ok(try_config(
        &config, NULL,
        sbp_print(test_arena(), "train={steps: %d, optimizer: {lr: 0.01}}; %s", STEPS, settings)));
    sbp_status status = sbp_trainer_create(out, comm, config, &options, &test_error);
    sbp_config_free(config);
    sbp_graph_free(graph);
    return status;
}

static void set_batch(sbp_trainer *trainer, uint64_t key)
{
    float x[SAMPLES * IN];
    int32_t ids[SAMPLES];
    for (int i = 0; i < SAMPLES * IN; i++) {
        x[i] = (float)sbp_random_uniform(key, (uint64_t)i) - 0.5F;
        ids[i / IN] = (int32_t)(sbp_random(key, (uint64_t)i) % CLASSES);
    }
    assert_ok(sbp_trainer_set(trainer, "x", x, sizeof x, &test_error));
    assert_ok(sbp_trainer_set(trainer, "ids", ids, sizeof ids, &test_error));
}

typedef struct {
    float values[WIDTH * WIDTH + 2]; /* of a weight, and the last loss and norm */
} outcome;

static outcome finish(sbp_trainer *trainer)
{
    outcome o;
    sbp_metrics metrics = {0};
    while (sbp_trainer_steps_left(trainer)) {
        set_batch(trainer, (uint64_t)sbp_trainer_steps_done(trainer));
        assert_ok(sbp_trainer_step(&metrics, trainer, &test_error));
    }
    assert_ok(sbp_trainer_get(o.values + 2, sizeof o.values - 2 * sizeof(float), trainer, "w.1",
                              &test_error));
    o.values[0] = (float)metrics.loss;
    o.values[1] = (float)metrics.grad_norm;
    sbp_trainer_free(trainer);
    return o;
}

static void assert_as_on_one_rank(outcome got)
{
    sbp_comm *alone = NULL;
    sbp_trainer *trainer = NULL;
    assert_ok(sbp_comm_create(&alone, MPI_COMM_SELF, NULL, &test_error));
    assert_ok(try_start(&trainer, alone, network(NULL, SAMPLES), "", NULL));
    const outcome expected = finish(trainer);
    sbp_comm_free(alone);
    for (int i = 0; i < SBP_COUNT(got.values); i++)
        assert_true(fabsf(got.values[i] - expected.values[i]) < 2e-5F);
}

static const char *plan_settings(int seed)
{
    static const char *const schedules[] = {"1f1b", "zero_bubble", "interleaved"};
    static const char *const modes[] = {"none", "full"};
    return sbp_print(test_arena(),
                     "train.accumulation=2; parallel={mesh: %s, strategy: %s, seed: %d, recompute: "
                     "%s, schedule: %s}",
                     world.mesh_text, seed ? "random" : "auto", seed, modes[seed % 2],
                     sbp_mesh_devices(&world.mesh) < world.comm->ranks ? schedules[seed % 3]
                                                                       : "auto");
}

static void own_ops_train_as_the_built_in_ones_under_any_plan(void **state)
{
    (void)state;
    for (int seed = 0; seed < 12; seed++) {
        sbp_trainer *trainer = NULL;
        calls = 0;
        assert_ok(try_start(&trainer, world.comm, network(&own_product, SAMPLES / 2),
                            plan_settings(seed), NULL));
        assert_as_on_one_rank(finish(trainer));
        assert_true(calls >= 2 * STEPS);
    }
}

static void remove_folder(const char *folder)
{
    const char *command = sbp_print(test_arena(), "rm -r %s", folder);
    MPI_Barrier(MPI_COMM_WORLD);
    assert_true(world.comm->rank != 0 || system(command) == 0); // NOLINT(cert-env33-c)
}

typedef enum { SQUARED, AT_AN_EDGE, PENALIZED, LOGARITHM, CENTRED, UNBATCHED, GAINED } variant;

static int mean(sbp_graph *g, const char *name, int x, int axes)
{
    return sbp_graph_op(g, &(sbp_op_spec){"reduce_mean", name, .inputs = 1, .input = {x},
                                          .list = {{"axes", axes, (double[]){0, 1}}}});
}

/* The mean of (sin(x w) - x) squared, whose ops run by their formulas; or a change to it. */
static sbp_graph *regression(variant kind, int64_t samples)
{
    sbp_graph *g = NULL;
    assert_ok(sbp_graph_create(&g, &test_error));
    const sbp_role role = kind == UNBATCHED ? SBP_ROLE_NONE : SBP_ROLE_BATCH;
    int x = sbp_graph_input(g, &(sbp_tensor_spec){"x", SBP_FP32, {2, {samples, IN}}, {role}});
    int w = parameter(g, "w", 0, (sbp_shape){2, {IN, IN}});
    int y = op(g, "sub", "error", 0, op(g, "sin", "wave", 0, op(g, "matmul", "y", 0, x, w), -1), x);
    if (kind == CENTRED)
        y = op(g, "sub", "centred", 0, y, mean(g, "centre", y, 1));
    if (kind == GAINED)
        y = op(g, "rms_norm", "norm", 0, y, parameter(g, "gain", 0, (sbp_shape){1, {IN}}));
    y = kind == AT_AN_EDGE
            ? sbp_graph_op(g, &(sbp_op_spec){"power", "power", .inputs = 1,
                                             .input = {op(g, "relu", "relu", 0, y, -1)},
                                             .attr = {{"exponent", 1.5}}})
            : op(g, "mul", "squared", 0, y, y);
    y = mean(g, "loss", y, 2);
    if (kind == PENALIZED)
        y = op(g, "add", "total", 0, y, mean(g, "penalty", op(g, "mul", "size", 0, w, w), 2));
    sbp_graph_minimize(g, kind == LOGARITHM ? op(g, "log", "log", 0, y, -1) : y);
    return g;
}

static double regression_norm(variant kind, const float *x, const float *w)
{
    double gradient[IN * IN] = {0};
    double squares = 0;
    for (int i = 0; i < SAMPLES * IN; i++) {
        const float *row = x + i - i % IN;
        double y = 0;
        for (int k = 0; k < IN; k++)
            y += (double)row[k] * w[k * IN + i % IN];
        double error = sin(y) - x[i];
        double slope = kind == SQUARED ? 2 * error : 1.5 * sqrt(fmax(error, 0));
        for (int k = 0; k < IN; k++)
            gradient[k * IN + i % IN] += slope * cos(y) * row[k] / (SAMPLES * IN);
    }
    for (int i = 0; i < IN * IN; i++)
        squares += gradient[i] * gradient[i];
    return sqrt(squares);
}

static void formulas_have_their_gradients_under_any_plan(void **state)
{
    (void)state;
    float x[SAMPLES * IN];
    float w[IN * IN];
    for (int i = 0; i < SBP_COUNT(x); i++)
        x[i] = (float)sbp_random_uniform(1, (uint64_t)i) - 0.5F;
    for (int seed = 0; seed < 8; seed++) {
        sbp_trainer *trainer = NULL;
        sbp_metrics metrics;
        const variant kind = seed % 2 ? AT_AN_EDGE : SQUARED;
        const char *settings = sbp_print(
            test_arena(), "train.accumulation=2; parallel={mesh: %d, strategy: %s, seed: %d}",
            world.comm->ranks, seed < 2 ? "auto" : "random", seed);
        assert_ok(try_start(&trainer, world.comm, regression(kind, SAMPLES / 2), settings, NULL));
        assert_ok(sbp_trainer_set(trainer, "x", x, sizeof x, &test_error));
        assert_ok(sbp_trainer_get(w, sizeof w, trainer, "w.0", &test_error));
        assert_ok(sbp_trainer_step(&metrics, trainer, &test_error));
        assert_true(fabs(metrics.grad_norm / regression_norm(kind, x, w) - 1) < 1e-4);
        sbp_trainer_free(trainer);
    }
}

static void a_loss_that_micro_batches_would_change_is_refused(void **state)
{
    (void)state;
    static const char *const words[] = {[PENALIZED] = "total.0: this add",
                                        [LOGARITHM] = "log.0: this log",
                                        [CENTRED] = "centred.0: this sub",
                                        [UNBATCHED] = "no input with SBP_ROLE_BATCH"};
    for (variant kind = PENALIZED; kind <= UNBATCHED; kind++) {
        sbp_trainer *trainer = NULL;
        assert_refused(try_start(&trainer, world.comm, regression(kind, SAMPLES),
                                 "train.accumulation=2", NULL),
                       SBP_ERR_INPUT, words[kind]);
        assert_ok(try_start(&trainer, world.comm, regression(kind, SAMPLES), "", NULL));
        sbp_trainer_free(trainer);
    }
}

static void a_frozen_parameter_stays_and_another_graph_does_not_resume(void **state)
{
    (void)state;
    static const float x[SAMPLES * IN] = {1, 2, 3, 4};
    float gain[IN];
    char folder[] = "/tmp/sbp-own-XXXXXX";
    sbp_trainer *trainer = NULL;
    const char *settings = "train={steps: 1, frozen: [gain.0]}";
    assert_true(world.comm->rank != 0 || mkdtemp(folder));
    MPI_Bcast(folder, sizeof folder, MPI_CHAR, 0, MPI_COMM_WORLD);
    assert_ok(try_start(&trainer, world.comm, regression(GAINED, SAMPLES), settings, NULL));
    assert_ok(sbp_trainer_set(trainer, "x", x, sizeof x, &test_error));
    assert_ok(sbp_trainer_step(&(sbp_metrics){0}, trainer, &test_error));
    assert_ok(sbp_trainer_get(gain, sizeof gain, trainer, "gain.0", &test_error));
    assert_true(gain[0] == 1);
    sbp_trainer_free(trainer);
    assert_ok(
        try_start(&trainer, world.comm, regression(GAINED, SAMPLES), "train.steps=1", folder));
    assert_ok(sbp_trainer_set(trainer, "x", x, sizeof x, &test_error));
    assert_ok(sbp_trainer_step(&(sbp_metrics){0}, trainer, &test_error));
    assert_ok(sbp_trainer_get(gain, sizeof gain, trainer, "gain.0", &test_error));
    assert_true(gain[0] != 1);
    sbp_trainer_free(trainer);
    assert_refused(try_start(&trainer, world.comm, regression(SQUARED, SAMPLES), "", folder),
                   SBP_ERR_INPUT, "holds gain.0, which the model does not have");
    remove_folder(folder);
}

static void a_run_resumes_from_its_checkpoint(void **state)
{
    (void)state;
    char folder[] = "/tmp/sbp-own-XXXXXX";
    sbp_trainer *trainer = NULL;
    assert_true(world.comm->rank != 0 || mkdtemp(folder));
    MPI_Bcast(folder, sizeof folder, MPI_CHAR, 0, MPI_COMM_WORLD);
    assert_ok(try_start(&trainer, world.comm, network(&own_product, SAMPLES / 2),
                        sbp_print(test_arena(), "%s; train.steps=1", plan_settings(1)), folder));
    finish(trainer);
    assert_ok(try_start(&trainer, world.comm, network(&own_product, SAMPLES / 2), plan_settings(2),
                        folder));
    assert_int_equal(sbp_trainer_steps_done(trainer), 1);
    assert_as_on_one_rank(finish(trainer));
    remove_folder(folder);
}

static void a_parameter_that_is_set_changes_the_evaluation(void **state)
{
    (void)state;
    static const float zeros[CLASSES * WIDTH];
    sbp_trainer *trainer = NULL;
    sbp_evaluation evaluation;
    assert_ok(try_start(&trainer, world.comm, network(NULL, SAMPLES / 2), plan_settings(3), NULL));
    set_batch(trainer, 0);
    assert_ok(sbp_trainer_evaluate(&evaluation, trainer, &test_error));
    assert_true(evaluation.loss > 0.1);
    assert_ok(sbp_trainer_set(trainer, "marks.0", zeros, sizeof zeros, &test_error));
    assert_ok(sbp_trainer_set(trainer, "in \"w\".0", zeros, sizeof(float[IN][WIDTH]), &test_error));
    assert_ok(sbp_trainer_evaluate(&evaluation, trainer, &test_error));
    assert_true(evaluation.loss == 0);
    sbp_trainer_free(trainer);
}

static void mistakes_are_named(void **state)
{
    (void)state;
    sbp_trainer *trainer = NULL;
    sbp_op_definition changed[] = {own_product, own_product, own_product, own_product};
    static const char *const words[] = {"no kernel for backward", "no forward kernel for a CPU",
                                        "of this type already", "product: "};
    changed[0].backward = NULL;
    changed[1].runs_on_gpu = 1;
    changed[2].type = "matmul";
    changed[3].rule = "bk,ku->bu";
    for (int i = 0; i < SBP_COUNT(changed); i++)
        assert_refused(try_start(&trainer, world.comm, network(&changed[i], SAMPLES), "", NULL),
                       SBP_ERR_INPUT, words[i]);
    sbp_graph *graph = network(NULL, SAMPLES);
    sbp_graph_layer(graph, 3);
    assert_refused(try_start(&trainer, world.comm, graph, "", NULL), SBP_ERR_INPUT,
                   "a layer begins");
    int32_t ids[SAMPLES] = {[4] = CLASSES};
    assert_ok(try_start(&trainer, world.comm, network(NULL, SAMPLES), "", NULL));
    assert_refused(sbp_trainer_step(&(sbp_metrics){0}, trainer, &test_error), SBP_ERR_INPUT,
                   "x has no values yet");
    assert_refused(sbp_trainer_set(trainer, "ids", ids, sizeof ids, &test_error), SBP_ERR_INPUT,
                   "takes 0 to 6");
    assert_refused(sbp_trainer_set(trainer, "x", ids, sizeof ids, &test_error), SBP_ERR_INPUT,
                   "takes 144 bytes");
    assert_refused(sbp_trainer_set(trainer, "idz", ids, sizeof ids, &test_error), SBP_ERR_INPUT,
                   "mean ids?");
    assert_refused(sbp_trainer_get(NULL, 0, trainer, "norm.0", &test_error), SBP_ERR_INPUT,
                   "an op's output");
    sbp_trainer_free(trainer);
}

/* Whether a reshard brings the tensor into that layout, for the forward pass. */
static bool is_brought(const sbp_plan *plan, const sbp_planned_tensor *input)
{
    sbp_layout made;
    sbp_planned_reshard reshard;
    assert_ok(sbp_plan_layout(&made, plan, input->name, &test_error));
    for (int r = 0; sbp_plan_reshard(&reshard, NULL, plan, r, NULL) == SBP_OK; r++)
        if (!strcmp(reshard.to.name, input->name) && !strcmp(reshard.purpose, "forward") &&
            sbp_layout_equal(&reshard.to.layout, &input->layout))
            return true;
    return sbp_layout_equal(&made, &input->layout);
}

static void check_reading(const sbp_plan *plan)
{
    const sbp_plan_outline outline = sbp_plan_outline_of(plan);
    sbp_planned_op own = {0};
    int handovers = 0;
    assert_int_equal(outline.stages * sbp_mesh_devices(&outline.mesh), world.comm->ranks);
    for (int o = 0; o < outline.ops; o++) {
        assert_ok(sbp_plan_op(&own, plan, o, &test_error));
        for (int i = 0; i < own.inputs; i++)
            assert_true(is_brought(plan, &own.input[i]));
    }
    assert_true(own.stage == outline.stages - 1 && own.layer == -1 &&
                own.output[0].shape.dims == 0);
    assert_refused(sbp_plan_op(&own, plan, outline.ops, &test_error), SBP_ERR_INPUT,
                   "numbered from 0");
    for (int r = 0; r < outline.reshards; r++) {
        sbp_planned_reshard about;
        sbp_route *route = NULL;
        sbp_trial trial;
        assert_ok(sbp_plan_reshard(&about, &route, plan, r, &test_error));
        assert_ok(sbp_route_try(&trial, world.comm, route, 0, &test_error));
        assert_int_equal(trial.wrong_elements, 0);
        handovers += about.from_stage != about.to_stage;
        sbp_route_free(route);
    }
    assert_true(outline.reshards > 0 && (handovers >= 2) == (outline.stages > 1));
}

static void a_plans_reshards_join_its_ops_and_can_be_run(void **state)
{
    (void)state;
    for (int seed = 1; seed < 5; seed++) {
        sbp_plan *plan = NULL;
        sbp_graph *graph = seed > 1 ? network(&own_product, SAMPLES) : NULL;
        const char *cluster =
            sbp_print(test_arena(), "cluster={device: cpu, nodes: 1, devices_per_node: %d}",
                      world.comm->ranks);
        assert_ok(try_plan(&plan, graph ? NULL : SBP_SOURCE_DIR "/tests/data/causal-golden/mixtral",
                           sbp_print(test_arena(), "%s; %s; %s", cluster, plan_settings(seed),
                                     graph ? "" : "train={global_batch: 4, sequence_length: 3}"),
                           graph));
        sbp_graph_free(graph);
        check_reading(plan);
        sbp_plan_free(plan);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(own_ops_train_as_the_built_in_ones_under_any_plan),
        cmocka_unit_test(formulas_have_their_gradients_under_any_plan),
        cmocka_unit_test(a_loss_that_micro_batches_would_change_is_refused),
        cmocka_unit_test(a_frozen_parameter_stays_and_another_graph_does_not_resume),
        cmocka_unit_test(a_run_resumes_from_its_checkpoint),
        cmocka_unit_test(a_parameter_that_is_set_changes_the_evaluation),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(a_plans_reshards_join_its_ops_and_can_be_run),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
