#include <fnmatch.h>
#include <string.h>

#include "planner/plan.h"
#include "tests/support/support.h"

static int64_t step_ns(const sbp_plan *plan)
{
    return sbp_schedule_step_ns(&plan->schedule);
}

static void assert_layouts(const sbp_plan *plan, const char *glob, const char *expected, int count)
{
    const sbp_graph *graph = plan->request.graph;
    for (int t = 0; t < graph->tensors.count; t++)
        if (fnmatch(glob, graph->tensors.at[t].name, 0) == 0) {
            sbp_layout layout;
            assert_ok(sbp_plan_layout(&layout, plan, graph->tensors.at[t].name, &test_error));
            assert_layout(&layout, expected);
            count--;
        }
    assert_int_equal(count, 0);
}

static void the_mt5_plan_is_proved_and_beats_the_hand_strategies(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(MT5_CONFIG, "");
    sbp_plan *data = plan_of(MT5_CONFIG, "parallel.strategy=data");
    sbp_plan *megatron = plan_of(MT5_CONFIG, "parallel.strategy=megatron");
    assert_int_equal(sbp_graph_parameter_count(plan->request.graph), 274666752);
    assert_in_range(plan->found.objective_ns, plan->found.lower_bound_ns,
                    plan->found.lower_bound_ns * 1001 / 1000);
    assert_true(step_ns(plan) <= step_ns(data) && step_ns(plan) <= step_ns(megatron));
    assert_int_equal(plan->baselines.at[0].cost.step_ns, step_ns(data));
    assert_in_range(plan->baselines.at[1].cost.step_ns, step_ns(megatron),
                    step_ns(megatron) * 1001 / 1000); /* which is polished for longer */
    assert_layouts(data, "*.weight", "(B, B)", 282);
    assert_layouts(data, "*.residual", "(S(0), S(0))", 60);
    sbp_plan_free(plan);
    sbp_plan_free(data);
    sbp_plan_free(megatron);
}

static void megatron_with_pins_gives_the_hand_layouts(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(
        MT5_CONFIG,
        "parallel.strategy=megatron;"
        "parallel.pins={lm_head.weight: [B, B], '*.relative_attention_bias.weight': [B, B]}");
    assert_layouts(plan, "*.[qkv].weight", "(B, S(0))", 108);
    assert_layouts(plan, "*.wi_?.weight", "(B, S(0))", 48);
    assert_layouts(plan, "*[.w]o.weight", "(B, S(1))", 60);
    assert_layouts(plan, "shared.weight", "(B, S(0))", 1);
    assert_layouts(plan, "*norm.weight", "(B, B)", 62);
    assert_layouts(plan, "*bias.weight", "(B, B)", 2);
    assert_layouts(plan, "lm_head.weight", "(B, B)", 1);
    assert_layouts(plan, "*.residual", "(S(0), B)", 60);
    assert_layouts(plan, "*.heads", "(S(0), S(2))", 108);
    for (int m = 0; m < plan->schedule.moves.count; m++) /* heads are reshaped without traffic */
        assert_null(strstr(plan->request.graph->tensors.at[plan->schedule.moves.at[m].tensor].name,
                           ".heads"));
    sbp_plan_free(plan);
}

static void heads_that_do_not_divide_stop_megatron_and_not_auto(void **state)
{
    (void)state;
    sbp_plan *plan = NULL;
    assert_refused(
        try_plan(&plan, MT5_CONFIG, "parallel.mesh=1x8; parallel.strategy=megatron", NULL),
        SBP_ERR_INFEASIBLE, "12 heads do not split over 8 devices; use 2, 3, 4, 6 or 12");
    assert_refused(try_plan(&plan, MT5_CONFIG,
                            "cluster.nodes=6; parallel={mesh: 3x8, strategy: megatron}", NULL),
                   SBP_ERR_INFEASIBLE,
                   "12 heads do not split"); /* and not the 64 samples, which may be uneven */
    assert_refused(
        try_plan(&plan, MT5_CONFIG, "model.num_heads=1; parallel.strategy=megatron", NULL),
        SBP_ERR_INFEASIBLE, "too few heads");
    plan = plan_of(MT5_CONFIG, "parallel.mesh=1x8");
    assert_non_null(strstr(plan->baselines.at[1].refusal, "12 heads"));
    sbp_plan_free(plan);
}

static void auto_beats_both_hand_strategies_when_samples_are_few(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(
        MT5_CONFIG, "train.global_batch=2; train.accumulation=1; train.sequence_length=4096");
    for (int i = 0; i < plan->baselines.count; i++)
        assert_true(step_ns(plan) < plan->baselines.at[i].cost.step_ns * 9 / 10);
    sbp_plan_free(plan);
}

/* No two buffers that are alive at once may share a byte, and all lie within the peak. */
static void check_memory(const sbp_schedule *s)
{
    sbp_arena *arena = sbp_arena_child(test_arena());
    int *first = SBP_NEW(arena, int, s->buffers.count);
    int *last = SBP_NEW(arena, int, s->buffers.count);
    for (int i = 0, head = 0, stop = 0; i < s->instructions.count; i++) {
        if (i == stop) { /* a chain runs as one */
            head = i;
            stop = i + (int)sbp_max(1, s->instructions.at[i].chain);
        }
        for (int slot = 0; slot < SBP_SLOTS; slot++) {
            int b = s->instructions.at[i].buffer[slot];
            if (b >= 0 && !last[b])
                first[b] = head + 1;
            if (b >= 0)
                last[b] = stop;
        }
    }
    int64_t peak = 0;
    for (int a = 0; a < s->buffers.count; a++) {
        const sbp_buffer *x = &s->buffers.at[a];
        if (x->use < SBP_USE_ACTIVATIONS)
            first[a] = 0;
        if (x->use < SBP_USE_ACTIVATIONS || x->is_result)
            last[a] = s->instructions.count;
        peak = sbp_max(peak, last[a] ? x->offset_bytes + x->size_bytes : 0);
        for (int b = 0; b < a && last[a]; b++) { /* one that nothing names has no place */
            const sbp_buffer *y = &s->buffers.at[b];
            if (last[b] && first[a] <= last[b] && first[b] <= last[a] && x->within != b &&
                y->within != a)
                assert_true(x->offset_bytes + x->size_bytes <= y->offset_bytes ||
                            y->offset_bytes + y->size_bytes <= x->offset_bytes);
        }
    }
    assert_in_range(s->peak_bytes, peak, peak + 127);
    sbp_arena_free(arena);
}

/* The solver charges all of the compute stream, and a part of each other that a device can hide. */
static void check_charges(const sbp_plan *plan)
{
    const sbp_schedule *s = &plan->schedule;
    int64_t serial = s->serial_ns + s->overcharged_ns;
    int64_t background = s->overcharged_ns;
    for (int stream = SBP_STREAM_COMPUTE + 1; stream < SBP_STREAMS; stream++)
        background += s->stream_ns[stream];
    assert_in_range(plan->found.objective_ns,
                    serial - (plan->request.cluster.device.overlap > 0 ? background : 0), serial);
}

static void the_schedule_takes_what_the_solver_charged_and_buffers_never_collide(void **state)
{
    (void)state;
    static const char *const meshes[] = {"3", "2x2", "3x1x2", "2x2x2"};
    int64_t best[SBP_COUNT(meshes)];
    for (int seed = 0; seed < 24; seed++) {
        int m = seed % SBP_COUNT(meshes);
        sbp_plan *plan =
            plan_of(m % 2 ? GOLDEN "/gated" : GOLDEN "/uneven",
                    sbp_print(test_arena(),
                              "cluster.device=%s; model.dropout_rate=0.1; train={global_batch: 6, "
                              "accumulation: %d, sequence_length: 40};"
                              "parallel={mesh: %s, strategy: %s, seed: %d, recompute: %s}",
                              m == 0   ? "cpu"
                              : m == 2 ? "h100"
                                       : "h100; cluster.device.overlap=0",
                              m ? 2 : 1, meshes[m], seed == m ? "auto" : "random", seed,
                              sbp_recompute_names[seed / 4 % 3]));
        check_charges(plan);
        check_memory(&plan->schedule);
        if (seed == m)
            best[m] = plan->found.lower_bound_ns;
        else
            assert_true(plan->found.objective_ns > best[m]);
        sbp_plan_free(plan);
    }
}

static void as_memory_falls_each_plan_fits_and_stays_near_its_bound(void **state)
{
    (void)state;
    static const int limits_gib[] = {12, 4, 3, 2};
    int64_t last_ns = 0;
    for (int i = 0; i < SBP_COUNT(limits_gib); i++) {
        sbp_plan *plan =
            plan_of(MT5_CONFIG, sbp_print(test_arena(), "cluster={memory: %dGiB, reserved: 1GiB}",
                                          limits_gib[i]));
        assert_true(sbp_plan_peak_bytes(plan) <= (int64_t)(limits_gib[i] - 1) << 30);
        assert_in_range(plan->found.objective_ns, plan->found.lower_bound_ns,
                        plan->found.lower_bound_ns * 101 / 100);
        assert_true(step_ns(plan) > last_ns);
        last_ns = step_ns(plan);
        sbp_plan_free(plan);
    }
}

static void the_same_holds_for_the_models_that_are_only_planned(void **state)
{
    (void)state;
#define SIZES "hidden_size: 24, intermediate_size: 20, num_attention_heads: 6, num_hidden_layers: 2"
    static const char *const models[] = {
        "gpt2, n_embd: 24, n_head: 6, n_layer: 2", "qwen2, num_key_value_heads: 2, " SIZES,
        "bert, tie_word_embeddings: false, " SIZES, "albert, embedding_size: 8, " SIZES};
    for (int seed = 0; seed < 24; seed++) {
        sbp_plan *plan =
            plan_of(NULL, sbp_print(test_arena(),
                                    "cluster.device=h100; cluster.device.overlap=0;"
                                    "model={vocab_size: 50, model_type: %s};"
                                    "train={global_batch: 6, accumulation: 2, sequence_length: 10};"
                                    "parallel={mesh: 2x3, strategy: %s, seed: %d, recompute: %s}",
                                    models[seed % 4], seed < 12 ? "auto" : "random", seed,
                                    sbp_recompute_names[seed % 3]));
        check_charges(plan);
        check_memory(&plan->schedule);
        sbp_plan_free(plan);
    }
}

static void a_plan_that_does_not_fit_is_refused(void **state)
{
    (void)state;
    sbp_plan *plan = NULL;
    assert_refused(
        try_plan(&plan, MT5_CONFIG, "train.accumulation=1; parallel.recompute=none", NULL),
        SBP_ERR_INFEASIBLE, "use more micro-batches");
    assert_null(plan);
    plan = plan_of(MT5_CONFIG, "train.accumulation=auto; cluster={memory: 12GiB, reserved: 1GiB}");
    assert_int_equal(plan->request.accumulation, 2);
    assert_true(sbp_plan_peak_bytes(plan) <= INT64_C(11) << 30);
    sbp_plan_free(plan);
    assert_refused(try_plan(&plan, MT5_CONFIG, "cluster={memory: 1100MiB, reserved: 1GiB}", NULL),
                   SBP_ERR_INFEASIBLE, "does not fit");
}

static sbp_graph *perceptron(int layers)
{
    sbp_graph *g = NULL;
    assert_ok(sbp_graph_create(&g, &test_error));
    int x = sbp_graph_input(g, &(sbp_tensor_spec){.name = "x",
                                                  .dtype = SBP_BF16,
                                                  .shape = {2, {65536, 256}},
                                                  .role = {SBP_ROLE_BATCH}});
    for (int i = 0; i < layers; i++) {
        int w = sbp_graph_parameter(g, &(sbp_tensor_spec){.name = sbp_print(test_arena(), "w%d", i),
                                                          .dtype = SBP_BF16,
                                                          .shape = {2, {256, 256}},
                                                          .role = {SBP_ROLE_NONE}});
        x = sbp_graph_op(g, &(sbp_op_spec){.type = "matmul",
                                           .name = sbp_print(test_arena(), "h%d", i),
                                           .inputs = 2,
                                           .input = {x, w}});
        x = sbp_graph_op(g, &(sbp_op_spec){.type = "gelu",
                                           .name = sbp_print(test_arena(), "a%d", i),
                                           .inputs = 1,
                                           .input = {x}});
    }
    sbp_graph_minimize(
        g,
        sbp_graph_op(g, &(sbp_op_spec){.type = "sum", .name = "loss", .inputs = 1, .input = {x}}));
    return g;
}

static void recomputation_on_a_callers_graph_is_applied_or_refused(void **state)
{
    (void)state;
    const char *cluster = "cluster={device: h100, nodes: 2, devices_per_node: 1, network: 1Gb/s}";
    const char *full = sbp_print(test_arena(), "%s; parallel.recompute=full", cluster);
    sbp_graph *deep = perceptron(8);
    sbp_graph *shallow = perceptron(1);
    sbp_plan *plan[2] = {NULL, NULL};
    assert_ok(try_plan(&plan[0], NULL, cluster, deep));
    assert_ok(try_plan(&plan[1], NULL, full, deep));
    assert_true(sbp_plan_peak_bytes(plan[1]) < sbp_plan_peak_bytes(plan[0]) * 4 / 5);
    assert_true(sbp_plan_step_seconds(plan[1]) > sbp_plan_step_seconds(plan[0]));
    sbp_plan_free(plan[0]);
    sbp_plan_free(plan[1]);
    assert_refused(try_plan(&plan[0], NULL, full, shallow), SBP_ERR_INPUT,
                   "recomputation goes by layers");
    sbp_graph_free(deep);
    sbp_graph_free(shallow);
}

static void a_callers_graph_is_planned_like_the_same_graph_in_a_config(void **state)
{
    (void)state;
    const char *cluster = "cluster={device: h100, nodes: 2, devices_per_node: 1};"
                          "parallel.stages=2; train.accumulation=4";
    const char *written = sbp_print(test_arena(), "%s; model.inputs.a-1=[65536, 256]", cluster);
    for (int i = 0; i < 4; i++)
        written = sbp_print(test_arena(),
                            "%s; model.parameters.w%d=[256, 256];"
                            "model.graph.h%d={op: matmul, inputs: [a%d, w%d]};"
                            "model.graph.a%d={op: gelu, inputs: [h%d]}",
                            written, i, i, i - 1, i, i, i);
    written = sbp_print(test_arena(),
                        "%s; model.graph.loss={op: sum, inputs: [a3]}; model.loss=loss", written);
    sbp_graph *graph = perceptron(4);
    sbp_plan *own = NULL;
    sbp_plan *same = plan_of(NULL, written);
    assert_ok(try_plan(&own, NULL, cluster, graph));
    assert_int_equal(own->request.graph->layers, 4);
    assert_int_equal(own->request.stages, 2);
    assert_true(own->request.graph->ops.at[1].is_fused);
    assert_true(sbp_plan_step_seconds(own) == sbp_plan_step_seconds(same));
    assert_int_equal(sbp_plan_peak_bytes(own), sbp_plan_peak_bytes(same));
    sbp_plan_free(own);
    sbp_plan_free(same);
    sbp_graph_free(graph);
}

static void only_the_same_card_gets_a_presets_rates(void **state)
{
    (void)state;
    static const char *const names[][2] = {{"NVIDIA H100 80GB HBM3", "h100"},
                                           {"NVIDIA H200", "h200"},
                                           {"NVIDIA B200", "b200"},
                                           {"NVIDIA A100-SXM4-40GB", "a100-40gb"},
                                           {"NVIDIA A100-SXM4-80GB", "a100-80gb"},
                                           {"NVIDIA GeForce RTX 3080 Ti", "rtx3080ti"},
                                           {"NVIDIA H100 PCIe", "h100-pcie"},
                                           {"NVIDIA H100 NVL", ""},
                                           {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", ""},
                                           {"NVIDIA RTX A1000", ""},
                                           {"NVIDIA A100 80GB PCIe", "a100-pcie"},
                                           {"NVIDIA GH200", ""},
                                           {"NVIDIA GB200", "gb200"},
                                           {"NVIDIA GeForce RTX 3080 Ti Laptop GPU", ""}};
    for (int i = 0; i < SBP_COUNT(names); i++) {
        const sbp_preset *preset = sbp_preset_of_gpu(names[i][0]);
        assert_string_equal(preset ? preset->rates.name : "", names[i][1]);
    }
}

static void each_zero_stage_splits_one_more_kind_of_memory(void **state)
{
    (void)state;
    static const int64_t whole_bytes[] = {
        [SBP_USE_WEIGHTS] = 2, [SBP_USE_GRADIENTS] = 4, [SBP_USE_OPTIMIZER] = 12};
    for (int zero = 0; zero <= 3; zero++) {
        sbp_plan *plan = plan_of(
            MT5_CONFIG, sbp_print(test_arena(), "parallel={strategy: data, zero: %d}", zero));
        for (int use = 0; use < SBP_USE_ACTIVATIONS; use++) {
            int64_t expected = 274666752 * whole_bytes[use] / (use + zero >= 3 ? 8 : 1);
            assert_in_range(plan->schedule.bytes_for[use], expected, expected + 100000);
        }
        assert_true(zero < 3 || step_ns(plan) == plan->baselines.at[2].cost.step_ns);
        sbp_plan_free(plan);
    }
}

static void recomputation_trades_time_for_memory(void **state)
{
    (void)state;
    sbp_plan *plan[3];
    for (int mode = 0; mode < 3; mode++)
        plan[mode] = plan_of(MT5_CONFIG, sbp_print(test_arena(), "parallel.recompute=%s",
                                                   sbp_recompute_names[mode]));
    for (int mode = 1; mode < 3; mode++) {
        assert_true(step_ns(plan[mode]) > step_ns(plan[mode - 1]));
        assert_true(plan[mode]->schedule.bytes_for[SBP_USE_ACTIVATIONS] <
                    plan[mode - 1]->schedule.bytes_for[SBP_USE_ACTIVATIONS] * 2 / 3);
    }
    assert_true(step_ns(plan[2]) < step_ns(plan[0]) * 4 / 3);
    for (int mode = 0; mode < 3; mode++)
        sbp_plan_free(plan[mode]);
}

static void gradients_are_reduced_in_buckets_under_backward_kernels(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(MT5_CONFIG, "parallel={mesh: 8, strategy: data, zero: 0}; "
                                         "cluster={device: h100, nodes: 1, devices_per_node: 8}");
    const sbp_schedule *s = &plan->schedule;
    int begun = 0;
    int under_way = 0;
    int covered = 0;
    int kernels = 0;
    int longest_chain = 0;
    for (const sbp_instruction *i = s->instructions.at;
         i < s->instructions.at + s->chunk->phase_start[SBP_PHASE_REDUCE]; i++) {
        begun += i->action == SBP_DO_RESHARD_BEGIN;
        under_way += (i->action == SBP_DO_RESHARD_BEGIN) - (i->action == SBP_DO_RESHARD_END);
        kernels += i->action == SBP_DO_BACKWARD;
        covered += i->action == SBP_DO_BACKWARD && under_way > 0;
        longest_chain = (int)sbp_max(longest_chain, i->chain);
    }
    assert_in_range(begun, 20, 70); /* for 282 parameters */
    assert_in_range(covered, kernels * 9 / 10, kernels);
    assert_int_equal(under_way, 0);
    assert_in_range(longest_chain, 3, 5);
    sbp_plan_free(plan);
}

static void pins_hold_and_the_later_one_wins(void **state)
{
    (void)state;
    sbp_plan *plan =
        plan_of(MT5_CONFIG, "parallel.pins={'*.q.weight': 'S1,S0', 'decoder*.q.weight': 'B,S1', "
                            "'*.wo': 'S1,P', labels: 'S1,B'}");
    assert_layouts(plan, "encoder*.q.weight", "(S(1), S(0))", 12);
    assert_layouts(plan, "decoder*.q.weight", "(B, S(1))", 24);
    assert_layouts(plan, "*.wo", "(S(1), P)", 24);
    assert_layouts(plan, "labels", "(S(1), B)", 1);
    sbp_plan_free(plan);
}

static void impossible_constraints_are_explained(void **state)
{
    (void)state;
    static const struct {
        const char *settings;
        sbp_status status;
        const char *message;
    } cases[] = {
        {.settings = "parallel.pins={lm_head.wieght: 'B,B'}",
         .status = SBP_ERR_INPUT,
         .message = "matches no tensor; a glob must match a whole name, such as lm_head.weight"},
        {.settings = "parallel.pins={q.weight: 'B,B'}",
         .status = SBP_ERR_INPUT,
         .message = "such as *.q.weight"},
        {.settings = "parallel.pins={shared.weight: S(0)}",
         .status = SBP_ERR_INPUT,
         .message = "mesh 4x2 is 2-D"},
        {.settings = "parallel.pins={shared.weight: 'P,B'}",
         .status = SBP_ERR_INPUT,
         .message = "a parameter cannot be stored as (P, B)"},
        {.settings = "parallel.pins={shared.weight: 'B,B'}; parallel.mesh=auto",
         .status = SBP_ERR_INPUT,
         .message = "needs a given mesh"},
        {.settings = "parallel.pins={'*.q.heads': 'S2,S2'}",
         .status = SBP_ERR_INFEASIBLE,
         .message = "can't find available sbp signature for encoder.block.0"},
        {.settings = "parallel.pins={'*.wi_0': 'P,B'}; parallel.no_reshard=['*.wi_0']",
         .status = SBP_ERR_INFEASIBLE,
         .message = "no_reshard keeps encoder.block.0.layer.1.DenseReluDense.wi_0 in (P, B)"},
        {.settings = "parallel.mesh=2x2x2x2x2; cluster.nodes=8",
         .status = SBP_ERR_INPUT,
         .message = "at most 4"},
    };
    for (int i = 0; i < SBP_COUNT(cases); i++) {
        sbp_plan *plan = NULL;
        assert_refused(try_plan(&plan, MT5_CONFIG, cases[i].settings, NULL), cases[i].status,
                       cases[i].message);
    }
}

static void a_tensor_that_may_not_move_is_consumed_as_it_is(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(
        MT5_CONFIG, "parallel.pins={'*.wo.weight': 'B,S1'}; parallel.no_reshard='*.wo.weight'");
    const sbp_graph *graph = plan->request.graph;
    int op =
        graph->tensors.at[sbp_graph_find(graph, "decoder.block.3.layer.2.DenseReluDense.wo")].op;
    assert_layout(&plan->found.layouts.op[op].layout[1], "(B, S(1))");
    sbp_plan_free(plan);
}

/* x W + b, with x and W split along the summed dimension. */
static sbp_graph *row_parallel_layer(bool training)
{
    sbp_graph *g = NULL;
    assert_ok(sbp_graph_create(&g, &test_error));
    int x = sbp_graph_input(
        g, &(sbp_tensor_spec){.name = "x", .dtype = SBP_FP32, .shape = {2, {64, 4096}}});
    int w = sbp_graph_parameter(
        g, &(sbp_tensor_spec){.name = "w", .dtype = SBP_FP32, .shape = {2, {4096, 64}}});
    int b = sbp_graph_parameter(
        g, &(sbp_tensor_spec){.name = "b", .dtype = SBP_FP32, .shape = {1, {64}}});
    sbp_graph_parameter(g,
                        &(sbp_tensor_spec){.name = "unused", .dtype = SBP_FP32, .shape = {1, {3}}});
    int xw = sbp_graph_op(
        g, &(sbp_op_spec){.type = "matmul", .name = "xw", .inputs = 2, .input = {x, w}});
    int y =
        sbp_graph_op(g, &(sbp_op_spec){.type = "add", .name = "y", .inputs = 2, .input = {xw, b}});
    if (training)
        sbp_graph_minimize(
            g, sbp_graph_op(
                   g, &(sbp_op_spec){.type = "sum", .name = "loss", .inputs = 1, .input = {y}}));
    return g;
}

static void hand_built_graphs_plan_for_training_and_inference(void **state)
{
    (void)state;
    for (int training = 0; training < 2; training++) {
        sbp_graph *graph = row_parallel_layer(training);
        sbp_plan *plan = NULL;
        assert_ok(try_plan(&plan, NULL,
                           "cluster.device=cpu; parallel={mesh: 4, pins: {x: S1, w: S0}}", graph));
        sbp_graph_free(graph);
        assert_layouts(plan, "xw", "(P)", 1);
        check_charges(plan);
        assert_int_equal(plan->schedule.bytes_for[SBP_USE_GRADIENTS] > 0, training);
        if (!training)
            assert_false(sbp_layout_is_partial(&plan->found.layouts.tensor[sbp_graph_find(
                plan->request.graph, "y")][SBP_AT_KEPT]));
        check_memory(&plan->schedule);
        sbp_plan_free(plan);
    }
}

static void count_progress(void *context, const char *line)
{
    int *lines = context;
    lines[0] += strstr(line, "estimating ") == line;
    lines[1] += strstr(line, "solving ") == line;
}

static void a_watcher_hears_of_both_phases_of_a_search(void **state)
{
    (void)state;
    sbp_config *config = NULL;
    sbp_plan *plan = NULL;
    int lines[2] = {0};
    assert_ok(try_config(&config, GOLDEN "/uneven", "cluster={device: cpu, devices_per_node: 2}"));
    sbp_config_watch(config, count_progress, lines);
    assert_ok(sbp_plan_create(&plan, config, NULL, &test_error));
    assert_true(lines[0] > 0 && lines[1] > 0);
    sbp_plan_free(plan);
    sbp_config_free(config);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(recomputation_on_a_callers_graph_is_applied_or_refused),
        cmocka_unit_test(a_callers_graph_is_planned_like_the_same_graph_in_a_config),
        cmocka_unit_test(only_the_same_card_gets_a_presets_rates),
        cmocka_unit_test(the_mt5_plan_is_proved_and_beats_the_hand_strategies),
        cmocka_unit_test(megatron_with_pins_gives_the_hand_layouts),
        cmocka_unit_test(heads_that_do_not_divide_stop_megatron_and_not_auto),
        cmocka_unit_test(auto_beats_both_hand_strategies_when_samples_are_few),
        cmocka_unit_test(the_schedule_takes_what_the_solver_charged_and_buffers_never_collide),
        cmocka_unit_test(the_same_holds_for_the_models_that_are_only_planned),
        cmocka_unit_test(a_plan_that_does_not_fit_is_refused),
        cmocka_unit_test(as_memory_falls_each_plan_fits_and_stays_near_its_bound),
        cmocka_unit_test(each_zero_stage_splits_one_more_kind_of_memory),
        cmocka_unit_test(recomputation_trades_time_for_memory),
        cmocka_unit_test(gradients_are_reduced_in_buckets_under_backward_kernels),

        cmocka_unit_test(pins_hold_and_the_later_one_wins),
        cmocka_unit_test(impossible_constraints_are_explained),
        cmocka_unit_test(a_tensor_that_may_not_move_is_consumed_as_it_is),
        cmocka_unit_test(hand_built_graphs_plan_for_training_and_inference),
        cmocka_unit_test(a_watcher_hears_of_both_phases_of_a_search),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
