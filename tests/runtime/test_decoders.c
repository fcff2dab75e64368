/* Causal models under many plans, against transformers in float64 and against one rank. */
#include "tests/runtime/golden.h"

enum { MICRO_BATCHES = 6 }; /* of accumulated.json */

/* The first two are a dense one and a mixture, for the stand-in. */
static const char *const families[] = {"gemma2", "gpt_oss", "llama",     "qwen3",
                                       "gpt2",   "mixtral", "qwen3_moe", "deepseek_v3"};

static int count_families(void)
{
    return on_stand_in() ? 2 : SBP_COUNT(families);
}

static const char *folder_of(const char *family)
{
    return sbp_print(test_arena(), "tests/data/causal-golden/%s", family);
}

static sbp_trainer *start_family(sbp_comm *comm, const char *family, const char *keys,
                                 const char *settings)
{
    return start(comm, folder_of(family),
                 sbp_print(test_arena(), "from: '%s', %s", folder_of(family), keys), settings);
}

/* Frees the trainer. Only a step in which its buffers grow may allocate, and then all anew. */
static history train(sbp_trainer *trainer, int *growths)
{
    history h = {0};
    for (int step = 0; step < STEPS; step++) {
        sbp_metrics metrics;
        const sbp_arena *widened = trainer->widened;
        allocations = 0;
        assert_ok(sbp_trainer_step(&metrics, trainer, &test_error));
        assert_true(allocations == 0 || trainer->widened != widened);
        *growths += trainer->widened != widened;
        assert_int_equal(metrics.peak_bytes, sbp_plan_peak_bytes(trainer->plan));
        if (!trainer->executor.comm->device->gpu)
            assert_int_equal(trainer->widened ? last_device_bytes : device_bytes,
                             trainer->plan->schedule.stage[trainer->executor.stage].peak_bytes);
        h.loss[step] = metrics.loss;
        h.grad_norm[step] = metrics.grad_norm;
    }
    sbp_trainer_free(trainer);
    return h;
}

/* Returns in how many steps the buffers grew. */
static int check(const char *family, const char *plan, bool accumulates, double of_loss,
                 double of_norm)
{
    const char *settings = sbp_print(test_arena(), "parallel.mesh=%s; train.accumulation=%d; %s",
                                     world.mesh_text, accumulates ? MICRO_BATCHES : 1, plan);
    history expected =
        read_history(folder_of(family), accumulates ? "accumulated.json" : "expected.json");
    int growths = 0;
    history got = train(start_family(world.comm, family, "", settings), &growths);
    assert_within(&got, &expected, of_loss, of_norm,
                  sbp_print(test_arena(), "%s: %s", family, settings));
    return growths;
}

static int count_stages(void)
{
    return world.comm->ranks / sbp_mesh_devices(&world.mesh);
}

/* Plan 0 is auto's. The others are random, and take the modes of recomputation and the schedules in
 * turn. Four layers leave room to interleave two stages. */
static const char *plan_settings(int plan, int seed)
{
    static const char *const schedules[] = {"1f1b", "zero_bubble", "interleaved"};
    const char *schedule =
        count_stages() > 1 && plan ? schedules[seed % (count_stages() == 2 ? 3 : 2)] : "auto";
    return sbp_print(test_arena(), "parallel={strategy: %s, seed: %d, recompute: %s, schedule: %s}",
                     plan ? "random" : "auto", seed, sbp_recompute_names[plan % 3], schedule);
}

static void every_plan_gives_transformers_losses_and_norms(void **state)
{
    (void)state;
    for (int f = 0; f < count_families(); f++)
        for (int plan = 0; plan <= (on_stand_in() ? 3 : (random_plans() + 2) / 3); plan++)
            check(families[f], plan_settings(plan, 100 * f + plan + plan / 3),
                  count_stages() > 1 || (f + plan) % 2, 1e-5, 1e-5);
}

static void buffers_grow_when_the_routers_are_skewed(void **state)
{
    (void)state;
    if (world.mesh.axes > 1 || world.mesh.size[0] == 1 || world.mesh.size[0] > 3)
        return;
    const char *plan = sbp_print(test_arena(), "parallel={mesh: ~, stages: %d, ep: %d}",
                                 count_stages(), world.mesh.size[0]);
    assert_true(check("gpt_oss", plan, count_stages() == 2, 1e-5, 1e-5) > 0);
}

/* The baselines that split the sequence deal it out in a balanced order. Qwen3 has 2 key heads, and
 * the others a multiple of 3. */
static void each_kind_of_parallelism_gives_the_same(void **state)
{
    (void)state;
    static const char *const kinds[] = {"cp", "dp_shard", "tp"};
    if (world.mesh.axes > 1 || count_stages() > 1 || world.mesh.size[0] == 1 ||
        world.mesh.size[0] > 3)
        return;
    for (int f = 0; f < count_families(); f++)
        for (int k = 0;
             k <
             (on_stand_in() ? 1 : 2 + ((world.mesh.size[0] == 2) == !strcmp(families[f], "qwen3")));
             k++)
            check(families[f],
                  sbp_print(test_arena(), "parallel={mesh: ~, stages: 1, %s: %d}%s", kinds[k],
                            world.mesh.size[0], k ? "" : "; software.context=all_gather"),
                  false, 1e-5, 1e-5);
}

/* In half precision a router may choose other experts, so only dense models are compared. */
static void half_precision_stays_close(void **state)
{
    (void)state;
    for (int f = 0; f < 5 && f < count_families() && on_gpus(); f += 1 + (f == 0)) {
        check(families[f], "train.precision=bf16", false, 5e-3, 3e-2);
        check(families[f], "train.precision=fp16", true, 5e-4, 4e-3);
    }
}

static void adapters_dropout_and_adafactor_give_one_ranks_results(void **state)
{
    (void)state;
    static const struct {
        const char *family, *keys, *settings;
    } runs[] = {
        {"qwen3_moe", "output_router_logits: false", "train.lora={rank: 3, alpha: 5}"},
        {"gpt2", "attn_pdrop: 0.2, resid_pdrop: 0.1", "train.lora={rank: 2, dropout: 0.1}"},
        {"llama", "attention_dropout: 0.2",
         "train.frozen=[model.embed_tokens, '*.mlp']; train.weights=random"},
        {"mixtral", "", "train.z_loss=1e-2; train.optimizer={type: adafactor, eps: ~, betas: ~}"}};
    sbp_comm *alone = NULL;
    assert_ok(sbp_comm_create(&alone, MPI_COMM_SELF, NULL, &test_error));
    for (int r = 0; r < SBP_COUNT(runs) && world.comm->ranks > 1; r += every(3)) {
        history expected =
            train(start_family(alone, runs[r].family, runs[r].keys, runs[r].settings), &(int){0});
        for (int plan = 1; plan <= (random_plans() + 9) / 10; plan++) {
            const char *settings =
                sbp_print(test_arena(), "%s; parallel.mesh=%s; train.accumulation=2; %s",
                          runs[r].settings, world.mesh_text, plan_settings(plan, r + plan));
            history got =
                train(start_family(world.comm, runs[r].family, runs[r].keys, settings), &(int){0});
            assert_within(&got, &expected, 1e-5, 1e-5, settings);
        }
    }
    sbp_comm_free(alone);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_plan_gives_transformers_losses_and_norms),
        cmocka_unit_test(buffers_grow_when_the_routers_are_skewed),
        cmocka_unit_test(each_kind_of_parallelism_gives_the_same),
        cmocka_unit_test(half_precision_stays_close),
        cmocka_unit_test(adapters_dropout_and_adafactor_give_one_ranks_results),
    };
    start_ranks(argc, argv);
    return stop_ranks(cmocka_run_group_tests(tests, NULL, NULL));
}
