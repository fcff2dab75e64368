#include <string.h>

#include "driver/request.h"
#include "tests/support/support.h"

#define T5 "model: {model_type: t5, num_layers: 1}\n"
#define ON_H100 T5 "cluster: {device: h100}\n"

static const char *const refusals[][2] = {
    {"model:\n  model_type: t5\n  num_haeds: 4\n",
     "c.yaml:3: unknown key model.num_haeds; did you mean model.num_heads?"},
    {"model:\n  hidden_size: 4\n  model_type: t5\ncluster: {device: cpu}\n",
     ":2: this model_type has no key model.hidden_size; did you mean model.d_model?"},
    {"model: {type: t5}", "did you mean model.model_type?"},
    {"model_type: t5", "did you mean model.model_type?"},
    {"model: {model_type: t5, dropout: 0}", "did you mean model.dropout_rate?"},
    {"train: {seq_len: 8}", "did you mean train.sequence_length?"},
    {"train.steps: 1\ntrain: {steps: 2}\n", ":2: train.steps is given twice"},
    {"train:\n  lr: 1\n", "did you mean train.optimizer.lr?"},
    {"paralel:\n  mesh: 2\n", ":1: unknown key paralel; did you mean parallel?"},
    {"model:\n  n_layers: 2\n  model_type: mpt\n",
     ":3: model.model_type: \"mpt\" is not supported; export the model to ONNX"},
    {"train:\n  steps: 1\n  steps: 2\n", ":3: steps is given twice, first on line 2"},
    {"train:\n  global_batch: 1.5\n",
     ":2: train.global_batch: \"1.5\" will not do; use a whole number"},
    {"train:\n  global_batch: [8]\n", "\"[8]\" will not do"},
    {"train:\n  optimizer: {lr: fast}\n", "\"fast\" is not a number"},
    {"train:\n  optimizer: {lr: .nan}\n", "is not a number"},
    {"train:\n  optimizer: {betas: [0.9]}\n", "write them as [0.9, 0.999]"},
    {"train: 5\n", ":1: train must be a map"},
    {"- a\n", "a config must be a map"},
    {"model:\n\tmodel_type: t5\n", ":2: not valid YAML"},
    {"parallel:\n  mesh: [4, 2\n  seed: 1\n", ":2: not valid YAML"},
    {"parallel:\n  pins:\n    *.q.weight: (B, B)\n", ":3: not valid YAML"},
    {"parallel:\n  pins:\n    *.q.weight: (B, B)\n", "must be in quotes"},
    {"parallel:\n  no_reshard: [*weight]\n", "must be in quotes"},
    {"parallel:\n  pins: {a: (B, S(0))}\n", "put a layout in quotes"},
    {"cluster:\n  memory: 12\n", ":2: cluster.memory: \"12\" is not a size with a unit"},
    {"cluster:\n  network: 100gb/s\n", "100Gb/s (bits) or 25GB/s (bytes)"},
    {"cluster:\n  device: a100\n", "a100-40gb, a100-80gb"},
    {"cluster:\n  levels: [{size: 2}]\n", "level 1: a level has three keys"},
    {"model:\n  from: nowhere\n", "nowhere does not exist"},
    {"a: &a [*a]\n", "lies inside its own anchor"},
    {"train: {steps: 010}\n", ":1: some YAML readers take 010 as octal"},
    {"train: {steps: !env 8}\n", ":1: the tag !env is another program's"},
    {"train: {steps: 1,024}\n", "a comma ends a value"},
    {"a: [*b]\n", "names no earlier anchor"},
    {"train: {'<<': {steps: 1}}\n", "unknown key train.<<"},
    {"train: {steps: !!str null}\n", "\"null\" will not do"},
    {"parallel:\n  pins: {a: B}\nparallel.pins.a: S0\n", ":3: parallel.pins.a is given twice"},
    {"model:\n  inputs: {a: [1]}\n  inputs.a: [2]\n", ":3: model.inputs.a is given twice"},
    {"model: {}\n---\ntrain: {}\n", ":3: a second YAML document"},
    {"model: {}\n# caf\xe9\n", ":2: not valid YAML"},
    {"# nothing\n", "c.yaml is empty"},
    {"```yaml\n" T5, ":1: not valid YAML: found character that cannot start any token; remove "
                     "the Markdown fence"},
    {"model:\n  model_type:\xc2\xa0t5\n  d_model: 4\n", "replace the no-break space"},
    {T5, "cluster.device is missing"},
    {"cluster: {device: cpu}\n", "the model is missing"},
    {T5 "cluster:\n  device: {fp32_flops: 1TFLOP/s}\n",
     ":3: a device of your own also needs cluster.device.memory_bandwidth"},
    {T5 "cluster: {device: v100}\ntrain: {precision: bf16}\n",
     ":3: v100 cannot train in bf16; use train.precision: fp16"},
    {T5 "cluster: {device: h100, nodes: 2, devices_per_node: 4}\nparallel: {mesh: 3x2}\n",
     ":3: mesh 3x2 has 6 devices, and the cluster has 8"},
    {ON_H100 "train:\n  global_batch: 12\n  accumulation: 5\n",
     ":5: 12 samples do not make 5 equal micro-batches; set train.accumulation to 1, 2, 3, 4, "
     "6 or 12"},
    {T5 "cluster: {device: h100, nodes: 1}\nparallel: {stages: 3}\n",
     ":3: 8 devices do not make 3 equal stages; use 1, 2, 4 or 8"},
    {ON_H100 "parallel: {stages: 64}\n", ":3: mesh 1 leaves 64 stages"},
    {ON_H100 "parallel: {mesh: 2, interleave: 2}\n", ":3: interleaving needs at least 2 stages"},
    {"model: {model_type: t5}\ncluster: {device: h100}\nparallel: {stages: 2, interleave: 2}\n"
     "train: {accumulation: 1}\n",
     ":3: interleaving needs the micro-batches to be a multiple of the 2 stages"},
};

static void errors_give_the_line_the_cause_and_a_fix(void **state)
{
    (void)state;
    for (int i = 0; i < SBP_COUNT(refusals); i++) {
        sbp_plan *plan = NULL;
        assert_refused(try_plan(&plan, temp_text("c.yaml", refusals[i][0]), "", NULL),
                       SBP_ERR_INPUT, refusals[i][1]);
    }
}

static void values_are_read_as_people_write_them(void **state)
{
    (void)state;
    sbp_config *config = NULL;
    assert_ok(try_config(
        &config,
        temp_text("c.yaml",
                  "\xef\xbb\xbf"
                  "model:\r\n  <<: &base {vocab_size: 12_900, d_model: 1}\r\n  d_model: '768'\r\n  "
                  "model_type: MT5\r\n"
                  "  tie_word_embeddings: Yes\r\n  layer_norm_epsilon: 1e-5\r\ntrain.steps: 1e3\r\n"
                  "cluster: {memory: 1.5 GiB, reserved: 500mb, network: 100 Gbps, device: "
                  "{link_bandwidth: 25GB/s, link_latency: 2us}}\r\n"),
        ""));
    assert_int_equal(config->settings.vocab_size, 12900);
    assert_int_equal(config->settings.d_model, 768);
    assert_int_equal(config->settings.tie_word_embeddings, 1);
    assert_int_equal(config->settings.steps, 1000);
    assert_string_equal(config->given.model_type->text, "mt5");
    assert_true(config->settings.layer_norm_epsilon == 1e-5);
    assert_true(config->settings.memory == 1610612736);
    assert_true(config->settings.reserved == 5e8);
    assert_true(config->settings.network == 12.5e9);
    assert_true(config->settings.link_bandwidth == 25e9);
    assert_true(config->settings.link_latency == 2e-6);
    sbp_config_free(config);
}

static void own_keys_override_the_model_file_and_what_it_derived(void **state)
{
    (void)state;
    sbp_config *config = NULL;
    sbp_t5 t5;
    temp_text("hf.json", "{\"model_type\": \"t5\", \"d_model\": 48, \"num_layers\": 3, "
                         "\"num_decoder_layers\": null, \"novel\": [1],"
                         "\"feed_forward_proj\": \"gated-gelu\", \"dense_act_fn\": \"gelu_new\", "
                         "\"is_gated_act\": true}");
    assert_ok(
        try_config(&config, temp_text("c.yaml", "model: {d_model: 64, from: hf.json}\n"), ""));
    assert_ok(sbp_resolve_t5(&t5, test_arena(), config, &test_error));
    assert_true(t5.d_model == 64 && t5.num_decoder_layers == 3 && t5.is_gated_act);
    assert_string_equal(t5.dense_act_fn, "gelu_new");

    assert_ok(sbp_config_set(config, "model.feed_forward_proj", "swish", &test_error));
    assert_refused(sbp_config_set(config, "model", "{d_model: 8, d_ff: no}", &test_error),
                   SBP_ERR_INPUT, "--set model");
    assert_ok(sbp_resolve_t5(&t5, test_arena(), config, &test_error));
    assert_true(t5.d_model == 64 && !t5.is_gated_act); /* the failed setting left nothing behind */
    assert_string_equal(t5.dense_act_fn, "silu");
    sbp_config_free(config);
}

static void a_list_of_ids_gives_its_first(void **state)
{
    (void)state;
    sbp_config *config = NULL;
    assert_ok(try_config(
        &config, temp_text("hf.json", "{\"model_type\": \"t5\", \"eos_token_id\": [7, 2]}"), ""));
    assert_ok(sbp_config_check_supported(config, &test_error));
    assert_int_equal(config->settings.eos_token_id, 7);
    assert_refused(sbp_config_set(config, "model.eos_token_id", "[3, end]", &test_error),
                   SBP_ERR_INPUT, "\"end\" will not do");
    assert_ok(sbp_config_set(config, "model.eos_token_id", "[]", &test_error));
    assert_null(config->given.eos_token_id);
    sbp_config_free(config);
}

static void the_head_is_tied_and_scaled_as_the_saving_transformers_meant(void **state)
{
    (void)state;

    static const struct {
        const char *keys;
        bool has_head, tied, scaled;
    } cases[] = {
        {.keys = "\"t5\", \"transformers_version\": \"4.57.6\"", .tied = true, .scaled = true},
        {.keys = "\"mt5\", \"transformers_version\": \"4.57.6\"", .tied = true, .scaled = true},
        {.keys = "\"mt5\", \"transformers_version\": \"5.2.0\"", .tied = true},
        {.keys = "\"t5\", \"transformers_version\": \"5.2.0\", \"scale_decoder_outputs\": false",
         .has_head = true}};
    for (int i = 0; i < SBP_COUNT(cases); i++) {
        sbp_config *config = NULL;
        sbp_bytes weights;
        sbp_t5 t5;
        assert_ok(sbp_file_read(&weights, test_arena(),
                                cases[i].has_head ? GOLDEN "/gated/model.safetensors"
                                                  : GOLDEN "/uneven/model.safetensors",
                                SBP_MOST_FILE_BYTES, &test_error));
        const char *weights_path = temp_file("model.safetensors", weights.data, weights.size);
        const char *json = sbp_print(
            test_arena(), "{\"tie_word_embeddings\": true, \"model_type\": %s}", cases[i].keys);
        assert_ok(try_config(&config, temp_text("config.json", json), ""));
        assert_ok(sbp_resolve_t5(&t5, test_arena(), config, &test_error));
        assert_int_equal(t5.tie_word_embeddings, cases[i].tied);
        assert_int_equal(t5.scale_decoder_outputs, cases[i].scaled);
        sbp_config_free(config);
        remove(weights_path);
    }
}

static void a_cluster_file_with_levels_and_rates_is_the_cluster(void **state)
{
    (void)state;
    temp_text("site.yaml", "device: {fp32_flops: 10TFLOP/s, half_flops: 80TFLOP/s, "
                           "memory_bandwidth: 1TB/s, link_bandwidth: 50GB/s}\n"
                           "memory: 24GiB\nlevels:\n- {size: 2, bandwidth: 1GB/s, latency: 20us}\n"
                           "- {size: 3, bandwidth: 10GB/s, latency: 5us}\n- {size: 2, bandwidth: "
                           "100GB/s, latency: 1us}\n");
    sbp_plan *plan =
        plan_of(temp_text("c.yaml", T5 "cluster: {from: site.yaml, memory: 30GiB}\n"), "");
    const sbp_cluster *cluster = &plan->request.cluster;
    assert_int_equal(sbp_mesh_devices(&plan->request.mesh) * plan->request.stages, 12);
    assert_int_equal(cluster->memory_bytes, INT64_C(30) << 30);
    assert_true(cluster->levels == 3 && cluster->level[1].bytes_per_s == 10e9 &&
                cluster->device.half_flops == 80e12);
    sbp_plan_free(plan);
}

static void a_mesh_alone_fills_nodes_of_the_usual_size(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(temp_text("c.yaml", ON_H100), "parallel.mesh=32");
    assert_int_equal(plan->request.cluster.level[0].size, 4);
    assert_int_equal(plan->request.cluster.level[1].size, 8);
    sbp_plan_free(plan);
}

static void assumptions_and_partial_architectures_are_warned_of(void **state)
{
    (void)state;
    sbp_plan *plan = plan_of(
        temp_text("hf.json", "{\"model_type\": \"t5\", \"architectures\": [\"T5EncoderModel\"]}"),
        "cluster.device=h100");
    assert_non_null(strstr(sbp_plan_warnings(plan), "architectures is [T5EncoderModel]"));
    assert_non_null(
        strstr(sbp_plan_warnings(plan), "train.sequence_length is not set; assuming 512"));
    sbp_plan_free(plan);
    plan = plan_of(MT5_CONFIG, "parallel=~");

    assert_string_equal(sbp_plan_warnings(plan), "");
    sbp_plan_free(plan);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(errors_give_the_line_the_cause_and_a_fix),
        cmocka_unit_test(values_are_read_as_people_write_them),
        cmocka_unit_test(own_keys_override_the_model_file_and_what_it_derived),
        cmocka_unit_test(a_list_of_ids_gives_its_first),
        cmocka_unit_test(the_head_is_tied_and_scaled_as_the_saving_transformers_meant),
        cmocka_unit_test(a_cluster_file_with_levels_and_rates_is_the_cluster),
        cmocka_unit_test(a_mesh_alone_fills_nodes_of_the_usual_size),
        cmocka_unit_test(assumptions_and_partial_architectures_are_warned_of),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
