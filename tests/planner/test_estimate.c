/* The estimates and floors of the screen, against the simulation of the same candidate. */
#include <math.h>
#include <stdlib.h>

#include "driver/request.h"
#include "planner/search/screen/screen.h"
#include "planner/search/solve.h"
#include "tests/support/support.h"

enum { MOST_OF_A_BASELINE = 3 };

static double error_of(int64_t estimate, int64_t simulated)
{
    return fabs((double)estimate / (double)simulated - 1);
}

static sbp_step_cost simulate(const sbp_request *request, const sbp_candidate *candidate)
{
    sbp_solving job = {.arena = sbp_arena_child(test_arena()),
                       .asked = *candidate,
                       .how.usable_bytes = sbp_cluster_usable_bytes(&request->cluster)};
    sbp_solve_candidate(&job);
    assert_ok(job.err.status);
    sbp_arena_free(job.arena);
    return job.plan.candidate.cost;
}

static int by_step(const void *a, const void *b)
{
    int64_t first = ((const sbp_candidate *)a)->cost.step_ns;
    int64_t second = ((const sbp_candidate *)b)->cost.step_ns;
    return (first > second) - (first < second);
}

static sbp_config *resolve(sbp_request *request, const char *settings)
{
    sbp_config *config = NULL;
    sbp_warnings warnings = sbp_warnings_in(test_arena());
    assert_ok(try_config(&config, NULL, settings));
    assert_ok(sbp_resolve_request(request, &warnings, test_arena(),
                                  &(sbp_plan_input){.config = config}, &test_error));
    return config;
}

/* The fastest first. */
static sbp_candidates estimates_of(const sbp_request *request, bool keeps_all)
{
    sbp_workers *workers = sbp_workers_new(test_arena(), request);
    sbp_screen *screen = sbp_screen_new(test_arena(), test_arena(), workers);
    assert_ok(sbp_screen_list(screen, request, INFINITY, &test_error));
    for (const sbp_strategy *row = sbp_strategies; row < sbp_strategies + sbp_strategy_count;
         row++) {
        sbp_cutoff cutoff = sbp_screen_fastest(screen, request, row);
        if (keeps_all)
            cutoff = (sbp_cutoff){.ns = INFINITY, .bytes = cutoff.bytes};
        if (row->is_compared)
            sbp_screen_standard(screen, row, cutoff, INT64_MAX / 2);
    }
    sbp_workers_end(workers);
    qsort(screen->estimates.at, (size_t)screen->estimates.count, sizeof(sbp_candidate), by_step);
    return screen->estimates;
}

/* The best candidates of each baseline. */
static void check_within(const char *settings, double most_memory)
{
    sbp_request request;
    sbp_config *config = resolve(&request, settings);
    int *seen = SBP_NEW(test_arena(), int, sbp_strategy_count);
    int baselines = 0;
    const sbp_candidates estimates = estimates_of(&request, false);
    for (const sbp_candidate *c = estimates.at; c < SBP_END(estimates); c++) {
        const sbp_strategy *row = sbp_strategy_row(c->strategy);
        int *count = &seen[row - sbp_strategies];
        if (!c->is_sure || c->zero == SBP_AUTO || *count == MOST_OF_A_BASELINE)
            continue;
        baselines += !(*count)++;
        const sbp_step_cost simulated = simulate(&request, c);
        double time = error_of(c->cost.step_ns, simulated.step_ns);
        double memory = error_of(c->cost.peak_bytes, simulated.peak_bytes);
        print_message("%s, ZeRO %d, %s: time %.1f%%, memory %.1f%%\n", c->strategy->name, c->zero,
                      sbp_parallel_text(&c->parallel, &c->pipeline).text, 100 * time, 100 * memory);
        assert_true(time <= 0.03);
        assert_true(memory <= most_memory);
        assert_in_range(c->bound_ns, c->kernels_ns, simulated.step_ns);
    }
    assert_true(baselines >= 4);
    sbp_config_free(config);
}

static void check(const char *settings)
{
    check_within(settings, 0.03);
}

static void llama_is_estimated_within_3_percent(void **state)
{
    (void)state;
    check("model={model_type: llama, vocab_size: 128256, intermediate_size: 14336, "
          "num_key_value_heads: 8};"
          "train={global_batch: 128, sequence_length: 8192}; cluster={device: h100, nodes: 8}");
}

static void t5_11b_is_estimated_within_3_percent(void **state)
{
    (void)state;
    check("model={model_type: t5, d_model: 4096, d_ff: 10240, num_heads: 64, num_layers: 24, "
          "feed_forward_proj: gated-gelu, tie_word_embeddings: false}; parallel.mesh=16x2;"
          "train={global_batch: 256, accumulation: 2}; cluster={device: h100, nodes: 4}");
}

static void albert_is_estimated_within_3_percent(void **state)
{
    (void)state;
    check("model={model_type: albert, hidden_size: 768, num_attention_heads: 12, "
          "intermediate_size: 3072};"
          "train.global_batch=256; cluster={device: a100-40gb, nodes: 2}");
}

static void mt5_in_two_stages_is_estimated_within_3_percent(void **state)
{
    (void)state;
    check("model={model_type: mt5, d_model: 2048, d_ff: 5120, num_heads: 32, num_layers: 24};"
          "train.global_batch=128; cluster={device: a100-40gb, nodes: 2}; parallel.stages=2");
}

static void experts_are_estimated_closely(void **state)
{
    (void)state;
    check_within(
        "model={model_type: qwen3_moe, num_hidden_layers: 12, mlp_only_layers: [0]}; "
        "parallel.stages=1;"
        "train={global_batch: 32, sequence_length: 4096}; cluster={device: h100, nodes: 2}",
        0.035);
}

static void alternating_layers_are_estimated_within_3_percent(void **state)
{
    (void)state;
    check("model={model_type: gemma2, sliding_window: 1024}; parallel.stages=1;"
          "train={global_batch: 16, sequence_length: 8192}; cluster={device: h100, nodes: 2}");
}

/* Every baseline, however slow, under each schedule. */
static void check_floors(const char *settings)
{
    sbp_request request;
    sbp_config *config = resolve(&request, settings);
    const sbp_candidates estimates = estimates_of(&request, true);
    int checked[2] = {0};
    for (const sbp_candidate *c = estimates.at; c < SBP_END(estimates); c++) {
        if (!c->is_sure || c->zero == SBP_AUTO)
            continue;
        checked[c->pipeline.splits_backward]++;
        int64_t ns = simulate(&request, c).step_ns;
        if (c->bound_ns > ns)
            fail_msg("%s, ZeRO %d, %s: the floor is %.2f%% above the step", c->strategy->name,
                     c->zero, sbp_parallel_text(&c->parallel, &c->pipeline).text,
                     100 * error_of(c->bound_ns, ns));
    }
    assert_true(checked[0] >= 8 && checked[1] >= 8);
    sbp_config_free(config);
}

static void floors_hold_where_stages_share_an_embedding(void **state)
{
    (void)state;
    check_floors("model={model_type: mt5, d_model: 2048, num_layers: 2}; parallel.stages=4;"
                 "train={global_batch: 13, accumulation: 13, sequence_length: 128};"
                 "cluster={device: a100-40gb, nodes: 1}");
}

static void floors_hold_where_transfers_wait_for_the_weights_turn(void **state)
{
    (void)state;
    check_floors("model={model_type: llama, hidden_size: 2048, intermediate_size: 4096, "
                 "num_hidden_layers: 8, vocab_size: 2048}; parallel.stages=4;"
                 "train={global_batch: 8, accumulation: 2, sequence_length: 2048};"
                 "cluster={device: l40s, nodes: 4, devices_per_node: 4}");
}

static void floors_hold_where_recomputation_waits_for_the_weights_turn(void **state)
{
    (void)state;
    check_floors("model={model_type: gpt2, n_layer: 8, n_head: 16, n_embd: 1024};"
                 "parallel={stages: 4, recompute: selective};"
                 "train={global_batch: 32, accumulation: 2}; cluster={device: h100, nodes: 1}");
}

static void fsdp_between_slow_nodes_is_estimated_with_its_gathers_in_two_steps(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(
        NULL,
        "model={model_type: gpt2, n_embd: 1024, n_head: 8, n_layer: 1}; parallel.strategy=fsdp;"
        "train.global_batch=12; cluster={device: v100, nodes: 2, devices_per_node: 2, network: "
        "10Gb/s}");
    assert_string_equal(sbp_mesh_text(&plan->request.mesh).text, "2x2");
    sbp_plan_free(plan);
}

static void a_pipeline_that_just_misses_is_cut_again(void **state)
{
    (void)state;
    sbp_plan *plan =
        plan_of(NULL, "model={model_type: qwen2, hidden_size: 3584, intermediate_size: 18944, "
                      "vocab_size: 152064, "
                      "num_hidden_layers: 28, num_attention_heads: 28, num_key_value_heads: 4};"
                      "train={global_batch: 256, sequence_length: 2048}; cluster={device: "
                      "rtx3080ti, nodes: 7}; parallel={strategy: fsdp, stages: 7}");
    assert_true(sbp_plan_fits(plan));
    sbp_plan_free(plan);
}

static void on_a_slow_network_both_users_of_an_embedding_share_a_stage(void **state)
{
    (void)state;
    enum { FIRST_OF_DECODER = 9 };
    sbp_plan *plan =
        plan_of(NULL, "model={model_type: mt5, d_model: 2048, d_ff: 5120, num_heads: 32, "
                      "num_layers: 9}; train={global_batch: 24, accumulation: 4};"
                      "cluster={device: a100-40gb, nodes: 8, devices_per_node: 2, network: 25Gb/s};"
                      "parallel={strategy: megatron, stages: 2, mesh: 4x2, interleave: 3}");
    assert_int_equal(sbp_pipeline_chunk_of(&plan->schedule.pipeline, FIRST_OF_DECODER) % 2, 0);
    sbp_plan_free(plan);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(llama_is_estimated_within_3_percent),
        cmocka_unit_test(t5_11b_is_estimated_within_3_percent),
        cmocka_unit_test(albert_is_estimated_within_3_percent),
        cmocka_unit_test(mt5_in_two_stages_is_estimated_within_3_percent),
        cmocka_unit_test(experts_are_estimated_closely),
        cmocka_unit_test(alternating_layers_are_estimated_within_3_percent),
        cmocka_unit_test(floors_hold_where_stages_share_an_embedding),
        cmocka_unit_test(floors_hold_where_transfers_wait_for_the_weights_turn),
        cmocka_unit_test(floors_hold_where_recomputation_waits_for_the_weights_turn),
        cmocka_unit_test(fsdp_between_slow_nodes_is_estimated_with_its_gathers_in_two_steps),
        cmocka_unit_test(a_pipeline_that_just_misses_is_cut_again),
        cmocka_unit_test(on_a_slow_network_both_users_of_an_embedding_share_a_stage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
