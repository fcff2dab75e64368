/* Trains a network of its own on batches of its own: residual layers with an activation that sbp
 * does not have, which learn a wave in the plane. Settings may follow, as KEY VALUE.
 *
 *     mpirun -n 2 build/bin/train_graph
 *     mpirun -n 2 build/bin/train_graph parallel.stages 2 train.accumulation 4
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "sbp/run.h"

enum { SAMPLES = 64, WIDTH = 48, LAYERS = 3 }; /* the first is of a micro-batch */

/* y = sin(x f), with a frequency f for each unit. A kernel sees only this rank's shards. */
static void wave(const sbp_operand *operands, void *stream, void *context)
{
    (void)stream, (void)context;
    const float *x = operands[0].data;
    const float *f = operands[1].data;
    float *y = operands[2].data;
    int64_t units = operands[1].shard.shape.extent[0];
    for (int64_t i = 0; i < sbp_shape_elements(&operands[0].shard.shape); i++)
        y[i] = sinf(x[i] * f[i % units]);
}

/* Where the samples are split, sbp knows from the rule that f's gradient is a partial sum. */
static void wave_backward(const sbp_operand *operands, void *stream, void *context)
{
    (void)stream, (void)context;
    const float *x = operands[0].data;
    const float *f = operands[1].data;
    const float *dy = operands[2].gradient;
    float *dx = operands[0].gradient;
    float *df = operands[1].gradient;
    int64_t units = operands[1].shard.shape.extent[0];
    for (int64_t u = 0; df && u < units; u++)
        df[u] = 0;
    for (int64_t i = 0; i < sbp_shape_elements(&operands[0].shard.shape); i++) {
        float slope = dy[i] * cosf(x[i] * f[i % units]);
        if (dx)
            dx[i] = slope * f[i % units];
        if (df)
            df[i % units] += slope * x[i];
    }
}

static const char *named(const char *name, int layer)
{
    static char text[32];
    snprintf(text, sizeof text, "%s.%d", name, layer);
    return text; /* the graph copies it */
}

static int apply(sbp_graph *g, const char *type, const char *name, int a, int b)
{
    return sbp_graph_op(g, &(sbp_op_spec){type, name, .inputs = 2, .input = {a, b}});
}

static int parameter(sbp_graph *g, const char *name, sbp_shape shape)
{
    return sbp_graph_parameter(g,
                               &(sbp_tensor_spec){.name = name, .dtype = SBP_FP32, .shape = shape});
}

static void build(sbp_graph *g)
{
    sbp_graph_define(
        g, &(sbp_op_definition){
               .type = "wave", .rule = "bu,u->bu", .forward = wave, .backward = wave_backward});
    int x = sbp_graph_input(
        g, &(sbp_tensor_spec){"points", SBP_FP32, {2, {SAMPLES, 2}}, {SBP_ROLE_BATCH}});
    int below = sbp_graph_input(
        g, &(sbp_tensor_spec){"minus_heights", SBP_FP32, {2, {SAMPLES, 1}}, {SBP_ROLE_BATCH}});
    x = apply(g, "linear", "in", x, parameter(g, "in.weight", (sbp_shape){2, {WIDTH, 2}}));
    for (int l = 0; l < LAYERS; l++) {
        int weight = parameter(g, named("weight", l), (sbp_shape){2, {WIDTH, WIDTH}});
        int frequency = parameter(g, named("frequency", l), (sbp_shape){1, {WIDTH}});
        int first = apply(g, "linear", named("mixed", l), x, weight);
        int waved = apply(g, "wave", named("wave", l), first, frequency);
        x = apply(g, "add", named("residual", l), x, waved);
        sbp_graph_layer(g, first);
    }
    x = apply(g, "linear", "out", x, parameter(g, "out.weight", (sbp_shape){2, {1, WIDTH}}));
    x = apply(g, "add", "error", x, below);
    x = apply(g, "mul", "squared", x, x);
    sbp_graph_minimize(
        g, sbp_graph_op(g, &(sbp_op_spec){"reduce_mean", "loss", .inputs = 1, .input = {x},
                                          .list = {{"axes", 2, (double[]){0, 1}}}}));
}

/* Every rank makes the same batch, and takes its own part. */
static sbp_status set_batch(sbp_trainer *trainer, size_t samples, sbp_error *err)
{
    static unsigned short seed[3];
    float *points = malloc(3 * samples * sizeof *points);
    if (!points)
        abort();
    float *below = points + 2 * samples;
    for (size_t s = 0; s < samples; s++) {
        points[2 * s] = (float)(2 * erand48(seed) - 1);
        points[2 * s + 1] = (float)(2 * erand48(seed) - 1);
        below[s] = -sinf(4 * points[2 * s]) * cosf(2 * points[2 * s + 1]);
    }
    sbp_status status =
        sbp_trainer_set(trainer, "points", points, 2 * samples * sizeof *points, err);
    if (status == SBP_OK)
        status = sbp_trainer_set(trainer, "minus_heights", below, samples * sizeof *below, err);
    free(points);
    return status;
}

static sbp_status train(sbp_trainer *trainer, int rank, sbp_error *err)
{
    const sbp_plan_outline plan = sbp_plan_outline_of(sbp_trainer_plan(trainer));
    sbp_status status = SBP_OK;
    float ones[WIDTH];
    for (int u = 0; u < WIDTH; u++)
        ones[u] = 1;
    for (int l = 0; l < LAYERS && status == SBP_OK; l++) /* a vector would start as zeros */
        status = sbp_trainer_set(trainer, named("frequency", l), ones, sizeof ones, err);
    if (rank == 0)
        printf("%d stage(s) under %s, with %d ops and %d reshards\n", plan.stages, plan.schedule,
               plan.ops, plan.reshards);
    while (status == SBP_OK && sbp_trainer_steps_left(trainer) > 0) {
        sbp_metrics metrics;
        status = set_batch(trainer, (size_t)plan.micro_batches * SAMPLES, err);
        if (status == SBP_OK)
            status = sbp_trainer_step(&metrics, trainer, err);
        if (status == SBP_OK && rank == 0 && (metrics.step == 1 || metrics.step % 100 == 0))
            printf("step %d: loss %.5f\n", (int)metrics.step, metrics.loss);
    }
    return status;
}

int main(int argc, char **argv)
{
    int rank = 0;
    sbp_comm *comm = NULL;
    sbp_graph *graph = NULL;
    sbp_config *config = NULL;
    sbp_trainer *trainer = NULL;
    sbp_trainer_options options = SBP_TRAINER_OPTIONS_INIT;
    sbp_error err;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int failed =
        sbp_comm_create(&comm, MPI_COMM_WORLD, NULL, &err) || sbp_graph_create(&graph, &err) ||
        sbp_config_create(&config, NULL, &err) ||
        sbp_config_set(config, "train",
                       "{steps: 400, optimizer: {lr: 3e-3}, schedule: {type: cosine}}", &err);
    for (int a = 1; a + 1 < argc && !failed; a += 2)
        failed = sbp_config_set(config, argv[a], argv[a + 1], &err);
    if (!failed)
        build(graph); /* a mistake in it would surface below */
    options.graph = graph;
    if (failed || sbp_trainer_create(&trainer, comm, config, &options, &err) ||
        train(trainer, rank, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    sbp_trainer_free(trainer);
    sbp_config_free(config);
    sbp_graph_free(graph);
    sbp_comm_free(comm);
    return MPI_Finalize();
}
