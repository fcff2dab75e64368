/* Training under many plans, against transformers in float64 and against one rank. */
#include "formats/safetensors.h"
#include "tests/runtime/golden.h"

#define MODELS "tests/data/t5-golden"

static const struct {
    const char *folder;
    int accumulation;
} models[] = {{MODELS "/gated", 2}, {MODELS "/uneven", 5}};

/* Plan 0 is auto's. The others are random, and take the modes of recomputation in turn. */
static const char *plan_settings(int model, int plan, bool accumulates)
{
    return sbp_print(
        test_arena(),
        "parallel={mesh: %s, strategy: %s, seed: %d, recompute: %s}; train.accumulation=%d",
        world.mesh_text, plan ? "random" : "auto", 2 * plan + accumulates,
        sbp_recompute_names[plan % 3], accumulates ? models[model].accumulation : 1);
}

/* The buffer that the optimizer will read. */
static const float *gradient_of(const sbp_trainer *trainer, int tensor)
{
    const sbp_schedule *schedule = &trainer->plan->schedule;
    const int *start = schedule->chunk[trainer->executor.stage].phase_start;
    for (int i = start[SBP_PHASE_UPDATE]; i < start[SBP_PHASES]; i++)
        if (schedule->instructions.at[i].action == SBP_DO_UPDATE &&
            schedule->instructions.at[i].tensor == tensor)
            return sbp_executor_buffer(&trainer->executor,
                                       schedule->instructions.at[i].buffer[SBP_SLOT_IN]);
    fail_msg("a parameter is never updated");
    abort();
}

static void check_gradients(const sbp_trainer *trainer, const sbp_safetensors *expected,
                            const char *settings)
{
    const sbp_request *request = &trainer->plan->request;
    for (int s = 0; s < expected->tensors.count; s++) {
        const sbp_stored *stored = &expected->tensors.at[s];
        int t = sbp_graph_find(request->graph, stored->name);
        if (!trainer->executor.parameter[t])
            continue;
        sbp_shard shard = sbp_shard_of(&stored->shape, &request->mesh,
                                       &trainer->plan->found.layouts.tensor[t][SBP_AT_STATE],
                                       trainer->executor.index);
        const sbp_device *dev = world.comm->device;
        float *got = SBP_NEW(test_arena(), float, sbp_shape_elements(&shard.shape));
        dev->download(dev, got, gradient_of(trainer, t),
                      (size_t)sbp_shape_elements(&shard.shape) * sizeof *got);
        double largest = 0;
        for (int64_t i = 0; i < sbp_shape_elements(&stored->shape); i++)
            largest = fmax(largest, fabs(sbp_stored_value(stored, i)));
        for (int64_t i = 0; i < sbp_shape_elements(&shard.shape); i++)
            if (!(fabs(got[i] - sbp_stored_value(stored, whole_index(&shard, &stored->shape, i))) <=
                  5e-5 * largest))
                fail_msg("%s: the gradient of %s is off", settings, stored->name);
    }
}

/* Frees the trainer. `gradients` may be NULL. */
static history train(sbp_trainer *trainer, int steps, const sbp_safetensors *gradients,
                     const char *settings)
{
    history h = {0};
    for (int step = 0; step < steps; step++) {
        sbp_metrics metrics;
        allocations = 0;
        assert_ok(sbp_trainer_differentiate(&metrics, trainer, &test_error));
        assert_int_equal(allocations, 0);
        if (step == 0 && gradients)
            check_gradients(trainer, gradients, settings);
        allocations = 0;
        assert_ok(sbp_trainer_update(&metrics, trainer, &test_error));
        assert_int_equal(allocations, 0);
        assert_int_equal(metrics.peak_bytes, sbp_plan_peak_bytes(trainer->plan));
        assert_int_equal(device_bytes,
                         trainer->executor.comm->device->gpu
                             ? 0
                             : trainer->plan->schedule.stage[trainer->executor.stage].peak_bytes);
        h.loss[step] = metrics.loss;
        h.grad_norm[step] = metrics.grad_norm;
    }
    assert_ok(sbp_comm_wait(trainer->executor.comm, &test_error));
    sbp_trainer_free(trainer);
    return h;
}

static history read_expected(const char *folder)
{
    return read_history(folder, "expected.json");
}

/* With the recipes of make_adafactor.py. The last plan splits the state of every parameter. */
static void every_plan_gives_transformers_adafactor(void **state)
{
    (void)state;
    static const char *const recipes[] = {
        "train.optimizer={type: adafactor, scale_parameter: false, eps: ~, betas: ~, weight_decay: "
        "~}",
        "train.z_loss=1e-2; train.optimizer={type: adafactor, lr: 1e-2, eps: ~, betas: ~, "
        "clip_norm: ~, weight_decay: 0.5, no_decay: '*layer_norm'}"};
    int plans = (random_plans() + 3) / 4 + 1;
    for (int m = 0; m < SBP_COUNT(models); m++) {
        const char *folder = models[m].folder;
        const char *model = sbp_print(test_arena(), "from: '%s'", folder);
        history expected = read_history(folder, "adafactor.json");
        for (int plan = on_stand_in() ? 1 + m : 0; plan <= plans; plan += every(2)) {
            const char *settings =
                sbp_print(test_arena(), "%s; %s%s", plan_settings(m, plan, plan % 2 != m),
                          recipes[m], plan == plans ? "; parallel.strategy=fsdp" : "");
            history got = train(start(world.comm, folder, model, settings), STEPS, NULL, settings);
            assert_within(&got, &expected, 1e-5, 1e-5, settings);
        }
    }
}

static void every_plan_gives_the_golden_losses_norms_and_gradients(void **state)
{
    (void)state;
    for (int m = 0; m < SBP_COUNT(models); m++) {
        const char *folder = models[m].folder;
        const char *model = sbp_print(test_arena(), "from: '%s'", folder);
        history expected = read_expected(folder);
        sbp_safetensors gradients;
        assert_ok(sbp_safetensors_open(&gradients, test_arena(),
                                       sbp_print(test_arena(), "%s/grads.safetensors", folder),
                                       &test_error));
        for (int run = m * (every(2) - 1); run < 2 * (1 + random_plans()); run += every(3)) {
            const char *settings = plan_settings(m, run / 2, run % 2);
            history got =
                train(start(world.comm, folder, model, settings), STEPS, &gradients, settings);
            assert_within(&got, &expected, 1e-5, 1e-5, settings);
        }
    }
}

static void every_zero_stage_and_recomputation_gives_the_golden_results(void **state)
{
    (void)state;
    for (int run = 0; run < 4 * 3 + 1; run += every(11)) {
        int m = run / 2 % 2;
        const char *model = sbp_print(test_arena(), "from: '%s'", models[m].folder);
        const char *settings = sbp_print(
            test_arena(),
            "parallel={mesh: %s, strategy: %s, zero: %d, recompute: %s}; train.accumulation=%d",
            world.mesh_text,
            run == 12 ? "fsdp"
            : run % 2 ? "data"
                      : "auto",
            (int)sbp_min(run / 3, 3), sbp_recompute_names[run % 3],
            run % 5 ? models[m].accumulation : 1);
        history expected = read_expected(models[m].folder);
        history got =
            train(start(world.comm, models[m].folder, model, settings), STEPS, NULL, settings);
        assert_within(&got, &expected, 1e-5, 1e-5, settings);
    }
}

/* The bound on the loss is about one rounding of the type: 2^-8 in bf16, and 2^-11 in fp16. */
static void half_precision_stays_close_to_the_golden_results(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        double loss, grad_norm;
    } types[] = {{.name = "bf16", .loss = 5e-3, .grad_norm = 1.5e-2},
                 {.name = "fp16", .loss = 5e-4, .grad_norm = 2e-3}};
    if (!on_gpus())
        return;
    for (int run = 0; run < 4 * (1 + random_plans()); run += every(3)) {
        int m = run % 2;
        int t = run / 2 % 2;
        const char *settings =
            sbp_print(test_arena(), "%s; train.precision=%s",
                      plan_settings(m, run / 4, run / 4 % 2 != m), types[t].name);
        history expected = read_expected(models[m].folder);
        history got =
            train(start(world.comm, models[m].folder,
                        sbp_print(test_arena(), "from: '%s'", models[m].folder), settings),
                  STEPS, NULL, settings);
        assert_within(&got, &expected, types[t].loss, types[t].grad_norm, settings);
    }
}

static history on_one_rank(const char *folder, const char *model, const char *settings, int steps)
{
    sbp_comm *alone = NULL;
    assert_ok(sbp_comm_create(&alone, MPI_COMM_SELF, NULL, &test_error));
    history h = train(start(alone, folder, model, settings), steps, NULL, settings);
    sbp_comm_free(alone);
    return h;
}

static void with_dropout_every_plan_gives_the_one_rank_losses(void **state)
{
    (void)state;
    for (int m = 0; m < SBP_COUNT(models); m++) {
        const char *folder = models[m].folder;
        const char *model = sbp_print(test_arena(), "from: '%s', dropout_rate: 0.2", folder);
        history expected = on_one_rank(folder, model, "", 3);
        assert_true(fabs(expected.loss[0] / read_expected(folder).loss[0] - 1) > 1e-3);
        for (int plan = every(2) - 1; plan <= (random_plans() + 3) / 4; plan++) {
            const char *settings = plan_settings(m, plan, plan % 2 == m);
            history got = train(start(world.comm, folder, model, settings), 3, NULL, settings);
            assert_within(&got, &expected, 1e-5, 1e-5, settings);
        }
    }
}

static void dropout_masks_change_with_the_step_and_the_seed(void **state)
{
    (void)state;
    const char *model = "from: '" MODELS "/uneven', dropout_rate: 0.2";
    history frozen = on_one_rank(MODELS "/uneven", model, "train.optimizer.lr=0", 2);
    history reseeded = on_one_rank(MODELS "/uneven", model, "train.seed=1", 1);
    assert_true(frozen.loss[0] != frozen.loss[1] && frozen.loss[0] != reseeded.loss[0]);
}

/* Random plans seldom split the queries of causal attention, or the vocabulary all the way. */
static void hand_strategies_and_rare_splits_match_one_rank_from_scratch(void **state)
{
    (void)state;
    static const char *const splits[][2] = {{"*.attention", "S1"},
                                            {"*.position_bias", "S1"},
                                            {"lm_head", "S2"},
                                            {"loss.max", "P(max)"}};
    const char *model = "model_type: t5, vocab_size: 101, d_model: 16, d_kv: 4, d_ff: 20, "
                        "num_heads: 12, num_layers: 1, feed_forward_proj: gated-silu";
    history expected = on_one_rank(MODELS "/uneven", model, "", 3);
    sbp_text pins = {"parallel.pins={"};
    for (int s = 0; s < SBP_COUNT(splits); s++) {
        sbp_text_add(&pins, "'%s': [", splits[s][0]);
        for (int a = 0; a < world.mesh.axes; a++)
            sbp_text_add(&pins, "%s, ", splits[s][1]);
        sbp_text_add(&pins, "], ");
    }
    sbp_text_add(&pins, "}");
    const char *const plans[] = {"parallel.strategy=data", "parallel.strategy=megatron", pins.text};
    for (int p = every(3) - 1; p < SBP_COUNT(plans); p++) {
        const char *settings =
            sbp_print(test_arena(), "parallel.mesh=%s; %s", world.mesh_text, plans[p]);
        history got =
            train(start(world.comm, MODELS "/uneven", model, settings), 3, NULL, settings);
        assert_within(&got, &expected, 1e-5, 1e-5, settings);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_zero_stage_and_recomputation_gives_the_golden_results),
        cmocka_unit_test(every_plan_gives_the_golden_losses_norms_and_gradients),
        cmocka_unit_test(every_plan_gives_transformers_adafactor),
        cmocka_unit_test(half_precision_stays_close_to_the_golden_results),
        cmocka_unit_test(with_dropout_every_plan_gives_the_one_rank_losses),
        cmocka_unit_test(dropout_masks_change_with_the_step_and_the_seed),
        cmocka_unit_test(hand_strategies_and_rare_splits_match_one_rank_from_scratch),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
