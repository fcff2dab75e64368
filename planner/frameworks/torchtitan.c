/* torchtitan: FSDP2 around its own models, which report/export/scripts/titan_job.py builds. */
#include <inttypes.h>
#include <string.h>

#include "planner/recompute.h"

/* What it costs. */

static const sbp_runtime runtime = {.is_fsdp2 = true,
                                    .hides_updated_weights = true,
                                    .turns_few_experts = true,
                                    .gathers_tied_twice = true,
                                    .stores_frozen_fp32 = true,
                                    .replays_to_the_end = true,
                                    .selective = SBP_SELECTIVE_BY_LAYER};

/* The compiler leaves complex numbers to the eager kernels. */
#define COMPLEX_ROTARY                                                                             \
    {                                                                                              \
        .op = "rotary", .families = " llama mistral deepseek_v2 deepseek_v3 ",                     \
        .working = {{.fp32 = 2}, {.fp32 = 2}},                                                     \
        .moved = {{.own = 2, .fp32 = 4}, {.own = 2, .fp32 = 4}}, .more_launches = {                \
            4,                                                                                     \
            4                                                                                      \
        }                                                                                          \
    }

static const sbp_implementation compiled_ops[] = {COMPLEX_ROTARY, SBP_COMPILED_OPS};

static const sbp_implementation ops[] = {
    {.op = "linear", .module = "k_proj", .is_joined = true},
    {.op = "linear", .module = "v_proj", .is_joined = true},
    /* The router works in fp32, on a copy of its input. */
    {.op = "linear",
     .module = "gate",
     .is_selective = true,
     .unsaved = 1,
     .kept.fp32 = 1,
     .moved = {{.fp32 = 2}, {.fp32 = 3}},
     .more_launches = {10, 10}},
    {.op = "linear",
     .module = "router",
     .is_selective = true,
     .unsaved = 1,
     .kept.fp32 = 1,
     .moved = {{.fp32 = 2}, {.fp32 = 3}},
     .more_launches = {10, 10}},
    {.op = "linear", .more_launches = {0, 1}},
    {.op = "rms_norm", .moved = {[1] = {.own = 3}}, .more_launches = {0, 1}},
    /* In fp32: as complex numbers, or with the halves swapped in a copy. */
    COMPLEX_ROTARY,
    {.op = "rotary",
     .working = {{.fp32 = 4}, {.fp32 = 4}},
     .moved = {{.own = 2, .fp32 = 12}, {.own = 2, .fp32 = 17}},
     .more_launches = {8, 12}},
    {.op = "attention", .more_launches = {8, 8}},
    {.op = "glu",
     .families = " gpt_oss ",
     .is_by_output = true,
     .kept.own = 4,
     .working = {{.own = 1}, {.own = 4}},
     .moved = {{.own = 12}, {.own = 30}},
     .more_launches = {5, 14}},
    {.op = "glu",
     .is_by_output = true,
     .kept.own = 1,
     .working = {[1] = {.own = 1}},
     .moved = {{.own = 2}, {.own = 4}},
     .more_launches = {1, 2}},
    {.op = "dispatch",
     .unsaved = 1,
     .is_by_output = true,
     .moved = {{.own = 2}, {.own = 4}},
     .more_launches = {20, 6}},
    /* The gates weigh the experts' outputs in fp32. */
    {.op = "combine",
     .unsaved = 1,
     .kept.fp32 = 1,
     .working = {{.own = 1, .fp32 = 1}, {.own = -1, .fp32 = 3}},
     .moved = {{.own = 5, .fp32 = 4}, {.own = 5, .fp32 = 9}},
     .more_launches = {6, 10}},
    {.op = "row_max", .is_inlined = true},
    /* Logits in fp32, their logarithmic softmax, and the gradients of both. */
    {.op = "softmax_terms",
     .unsaved = 1,
     .kept.fp32 = 1,
     .working = {{.fp32 = 1}, {.own = -1, .fp32 = 2}},
     .working_when_split.fp32 = 1,
     .moved = {{.fp32 = 4}, {.fp32 = 6}},
     .more_launches = {30, 30}},
    {0}};

/* What it can run. */

static sbp_status check_request(const sbp_request *request, sbp_error *err)
{
    const sbp_model *model = request->model;
    if (model->unusual_key)
        return SBP_BAD_INPUT(err,
                             "%s: torchtitan would build this model without its %s; remove that "
                             "key, or parallel.target",
                             model->unusual_where, model->unusual_key);
    if (model->facts.has_sinks && model->batch.precision == SBP_FP32)
        return SBP_BAD_INPUT(err, "%s: torchtitan's gpt-oss does not run in fp32; use bf16",
                             request->framework_where);
    if (model->lora.rank && (model->facts.experts.count || model->facts.latent.key_rank))
        return SBP_BAD_INPUT(err,
                             "%s: torchtitan's adapters are not PEFT's in a model with experts or "
                             "latent attention; use parallel.target transformers",
                             request->framework_where);
    return SBP_OK;
}

static sbp_status check_experts(const sbp_request *request, const sbp_degrees *parts,
                                sbp_error *err)
{
    if (!sbp_graph_experts(request->graph))
        return SBP_OK;
    if (parts->expert_tensor > 1 || (parts->experts == 1 && parts->tensor > 1))
        return SBP_BAD_INPUT(err, "sbp plans torchtitan's experts whole: with tp, they need "
                                  "parallel.ep above 1 and parallel.etp 1");
    if ((int64_t)parts->shard * parts->context * parts->tensor % parts->experts != 0)
        return SBP_BAD_INPUT(err, "torchtitan's experts lie within one replica of HSDP");
    return SBP_OK;
}

static sbp_status check(const sbp_request *request, const sbp_parallel *parallel,
                        const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_model_facts *m = &request->model->facts;
    const sbp_degrees parts = sbp_degrees_of(strategy, &parallel->mesh);
    if (parallel->stages > 1 && m->tied)
        return SBP_BAD_INPUT(err,
                             "torchtitan has no pipelines with tied embeddings; use one stage");
    if (parallel->accumulation < parallel->stages && !request->open.accumulation)
        return SBP_BAD_INPUT(err, "torchtitan needs at least as many micro-batches as stages");
    if (parts.tensor > 1 && !strategy->axes.sequence && sbp_graph_experts(request->graph))
        return SBP_BAD_INPUT(err, "sbp plans torchtitan's experts only with sequence parallelism");
    SBP_TRY(check_experts(request, &parts, err));
    SBP_TRY(sbp_framework_check_even(request, m->key_value_heads, "key-value heads", parts.tensor,
                                     err));
    SBP_TRY(sbp_framework_check_even(request, m->feed_forward, "feed-forward units", parts.tensor,
                                     err));
    /* To balance a causal mask, a device takes two pieces of the context, in blocks of the mask. */
    enum { MASK_BLOCK = 128 };
    int64_t pieces = strategy->axes.sequence ? parts.tensor : 1;
    if (strategy->axes.context) {
        SBP_TRY(sbp_framework_check_even(request, m->sequence_length, "positions",
                                         (int64_t)parts.context * MASK_BLOCK, err));
        pieces *= 2 * (int64_t)parts.context;
    }
    return sbp_framework_check_even(request, m->sequence_length, "positions", pieces, err);
}

/* It treats all layers alike. */
static int level_of(const sbp_pipeline *pipeline, const sbp_model_facts *model, int layer)
{
    (void)pipeline;
    (void)model;
    (void)layer;
    return 1;
}

/* The launch. */

static void note_differences(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    bool is_gpt_oss = m->has_sinks;
    const char *scalings =
        is_gpt_oss || m->latent.key_rank || m->qk_norm ? "default yarn" : "default llama3";
    for (int i = 0; i < m->departures.count; i++)
        SBP_DIFFER(l, "it builds the model as it was planned, %s", m->departures.at[i]);
    if (!strstr(scalings, m->rope.type))
        SBP_DIFFER(l, "it has no %s scaling of RoPE for this family", m->rope.type);
    if (strcmp(m->activation, "silu") != 0)
        SBP_DIFFER(l, "it has silu in place of %s", m->activation);
    if (m->qkv_bias != is_gpt_oss || m->output_bias != is_gpt_oss || m->feed_forward_bias)
        SBP_DIFFER(l, "its linear layers have %s biases", is_gpt_oss ? "all their" : "no");
    if (m->attention_dropout > 0)
        SBP_DIFFER(l, "its attention has no dropout");
    for (int64_t layer = 0; m->windows && !is_gpt_oss && layer < m->layers; layer++)
        if (m->windows[layer] && m->windows[layer] < m->sequence_length) {
            SBP_DIFFER(l, "it has no sliding window");
            break;
        }
    if (m->latent.key_rank && !m->interleaves_rope)
        SBP_DIFFER(l, "its RoPE turns neighbouring pairs");
    if (m->experts.has_balance_loss)
        SBP_DIFFER(l, "it balances its experts by a bias, and has no auxiliary loss");
    if (l->lora.dropout > 0)
        SBP_DIFFER(l, "its adapters have no dropout");
}

static void add_rope(sbp_launch *l)
{
    const sbp_rope *rope = &l->model.rope;
    l->section = "ROPE";
    sbp_launch_add_number(l, "theta", rope->base);
    if (strcmp(rope->type, "llama3") == 0 && !l->model.qk_norm) {
        sbp_launch_add(l, "scaling", "llama");
        sbp_launch_add_number(l, "scaling_factor", rope->factor);
        sbp_launch_add_number(l, "low_freq_factor", rope->low_freq_factor);
        sbp_launch_add_number(l, "high_freq_factor", rope->high_freq_factor);
        sbp_launch_add_number(l, "original_max_position_embeddings", rope->original_positions);
    } else if (strcmp(rope->type, "yarn") == 0) {
        sbp_launch_add(l, "scaling", "yarn");
        sbp_launch_add_number(l, "rope_factor", rope->factor);
        sbp_launch_add_number(l, "beta_fast", rope->beta_fast);
        sbp_launch_add_number(l, "beta_slow", rope->beta_slow);
        sbp_launch_add_number(l, "original_seq_len", rope->original_positions);
        sbp_launch_add_truth(l, "truncate", rope->truncate);
    }
}

static void add_experts(sbp_launch *l)
{
    const sbp_expert_facts *e = &l->model.experts;
    int64_t *layers = SBP_NEW(l->arena, int64_t, l->model.layers);
    int count = 0;
    for (int64_t layer = 0; layer < l->model.layers; layer++)
        if (l->model.layer[layer].has_experts)
            layers[count++] = layer;
    l->section = "EXPERTS";
    sbp_launch_add_counts(l, "layers", layers, count);
    sbp_launch_add_count(l, "count", e->count);
    sbp_launch_add_count(l, "top_k", e->top_k);
    sbp_launch_add_count(l, "width", e->width);
    sbp_launch_add_count(l, "shared_width", e->shared_width);
    sbp_launch_add(l, "score", e->by_sigmoid ? "sigmoid" : "softmax");
    sbp_launch_add_truth(l, "normalizes", e->normalizes);
    sbp_launch_add_number(l, "scale", e->scale > 0 ? e->scale : 1);
    sbp_launch_add_count(l, "groups", e->groups);
    sbp_launch_add_count(l, "top_groups", e->top_groups);
    sbp_launch_add_number(l, "limit", e->limit);
    if (e->groups > 1 && !e->by_sigmoid)
        SBP_DIFFER(l, "it ranks a group of experts by its best two, and not by its best");
}

static void add_model(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    l->section = "MODEL";
    sbp_launch_add(l, "family",
                   m->has_sinks         ? "gpt_oss"
                   : m->latent.key_rank ? "deepseek_v3"
                   : m->qk_norm         ? "qwen3"
                                        : "llama3");
    sbp_launch_add_count(l, "layers", m->layers);
    sbp_launch_add_count(l, "vocabulary", m->vocabulary);
    sbp_launch_add_count(l, "width", m->width);
    sbp_launch_add_count(l, "feed_forward", m->feed_forward);
    sbp_launch_add_count(l, "heads", m->heads);
    sbp_launch_add_count(l, "key_value_heads", m->key_value_heads);
    sbp_launch_add_count(l, "head_depth", m->head_depth);
    sbp_launch_add_number(l, "epsilon", m->epsilon);
    sbp_launch_add_truth(l, "tied", m->tied);
    if (m->has_sinks && m->windows)
        sbp_launch_add_counts(l, "windows", m->windows, (int)m->layers);
    if (m->latent.key_rank) {
        sbp_launch_add_count(l, "query_rank", m->latent.query_rank);
        sbp_launch_add_count(l, "key_rank", m->latent.key_rank);
        sbp_launch_add_count(l, "rope_depth", m->latent.rope_depth);
        sbp_launch_add_count(l, "value_depth", m->value_depth);
        sbp_launch_add_number(l, "score_gain", m->rope.score_gain);
    }
    add_rope(l);
    if (m->experts.count)
        add_experts(l);
}

/* One config makes both the keys' and the values' product, so they are adapted together. */
static void add_lora(sbp_launch *l)
{
    static const char *const names[][2] = {
        {"q_proj", "wq"},    {"k_proj", "wkv"},   {"v_proj", "wkv"}, {"o_proj", "wo"},
        {"gate_proj", "w1"}, {"down_proj", "w2"}, {"up_proj", "w3"}};
    sbp_words modules = {0};
    int keys_and_values = 0;
    int found = 0;
    for (int n = 0; n < SBP_COUNT(names); n++) {
        bool is_adapted = !l->lora.targets.count;
        for (int t = 0; t < l->lora.targets.count; t++)
            is_adapted |= strcmp(l->lora.targets.at[t], names[n][0]) == 0;
        found += is_adapted;
        if (is_adapted && (strcmp(names[n][1], "wkv") != 0 || keys_and_values++ == 0))
            *SBP_PUSH(l->arena, modules) = names[n][1];
    }
    if (keys_and_values == 1)
        SBP_DIFFER(l, "it adapts both k_proj and v_proj, or neither");
    if (found < l->lora.targets.count)
        SBP_DIFFER(l, "it adapts only the layers' own linear modules, in all layers");
    l->section = "LORA";
    sbp_launch_add_count(l, "rank", l->lora.rank);
    sbp_launch_add_number(l, "alpha", l->lora.alpha);
    sbp_launch_add_texts(l, "target_modules", modules);
}

static void add_parallelism(sbp_launch *l)
{
    int64_t shard = l->zero ? l->shard : 1;
    l->section = "PARALLELISM";
    sbp_launch_add_count(l, "data_parallel_replicate_degree", l->data / shard);
    sbp_launch_add_count(l, "data_parallel_shard_degree", shard);
    sbp_launch_add_count(l, "context_parallel_degree", l->context);
    sbp_launch_add_count(l, "tensor_parallel_degree", l->tensor);
    sbp_launch_add_truth(l, "enable_sequence_parallel", l->is_sequence_parallel);
    sbp_launch_add_count(l, "expert_parallel_degree", l->experts);
    sbp_launch_add(l, "fsdp_reshard_after_forward", l->zero == 2 ? "never" : "default");
    if (l->pipeline.stages == 1)
        return;
    sbp_launch_add_count(l, "pipeline_parallel_degree", l->pipeline.stages);
    sbp_launch_add(l, "pipeline_parallel_schedule",
                   l->pipeline.interleave > 1 ? "Interleaved1F1B" : "1F1B");
    sbp_launch_add_count(l, "pipeline_parallel_microbatch_size", l->micro_batch);
}

static sbp_status launch(sbp_launch *l, sbp_error *err)
{
    int level = 0;
    int chunks = sbp_pipeline_chunks(&l->pipeline);
    int64_t *layers = SBP_NEW(l->arena, int64_t, chunks);
    SBP_TRY(sbp_launch_find_level(&level, l, &sbp_torchtitan, err));
    if (!l->model.rope.type || !l->model.layer)
        return SBP_BAD_INPUT(err, "model.rope or model.decoder is missing; plan again");
    l->template = "torchtitan";
    note_differences(l);
    add_model(l);
    if (l->lora.rank)
        add_lora(l);
    l->section = "TRAINING";
    sbp_launch_add_count(l, "global_batch_size", l->model.global_batch);
    sbp_launch_add_count(l, "local_batch_size",
                         l->micro_batch * (chunks > 1 ? l->accumulation : 1));
    sbp_launch_add_count(l, "seq_len", l->model.sequence_length);
    sbp_launch_add(l, "mixed_precision_param",
                   strcmp(l->model.precision, "fp32") == 0 ? "float32" : "bfloat16");
    sbp_launch_add_truth(l, "disable_cuda_graphs", true);
    add_parallelism(l);
    l->section = "JOB";
    for (int c = 0; c < chunks; c++)
        layers[c] = chunks > 1 ? sbp_pipeline_layers(&l->pipeline, l->layers, c) : l->layers;
    sbp_launch_add_counts(l, "layers_of_chunks", layers, chunks);
    sbp_launch_add(l, "checkpointing", sbp_recompute_names[sbp_mode_at(level, 1)]);
    sbp_launch_add_count(l, "loss_chunks",
                         sbp_gcd(l->software.loss_chunks, l->model.sequence_length / l->context));
    sbp_launch_add_truth(l, "compile", l->software.compiles);
    sbp_launch_add_truth(l, "async_tensor_parallel",
                         sbp_launch_overlaps(l, SBP_OVERLAP_TP) && l->is_sequence_parallel &&
                             l->is_tensor_inside);
    sbp_launch_add(l, "fp8", !l->is_fp8 ? "" : l->scales_blocks ? "mxfp8" : "rowwise");
    return SBP_OK;
}

#define FSDP_OVERLAPS (SBP_OVERLAPS_OF(GRAD) | SBP_OVERLAPS_OF(PARAM) | SBP_OVERLAPS_OF(PP))

const sbp_framework sbp_torchtitan = {
    .name = "torchtitan",
    .title = "torchtitan",
    .version = "0.3",
    .runs_only_baselines = true,
    .families = " llama mistral qwen3 qwen3_vl qwen3_moe deepseek_v2 deepseek_v3 gpt_oss ",
    .features = SBP_FEATURE(LORA) | SBP_FEATURE(FP8) | SBP_FEATURE(HSDP) |
                SBP_FEATURE(LOSS_CHUNKS) | SBP_FEATURE(TENSOR) | SBP_FEATURE(EXPERT) |
                SBP_FEATURE(PIPELINE),
    .contexts = 1U << SBP_CONTEXT_ALL_GATHER,
    .check_request = check_request,
    .check = check,
    .zero_stages = {1U << 0 | 1U << 2 | 1U << 3, 1U << 0 | 1U << 1},
    .level_of = level_of,
    .has_selective = true,
    .software = {SBP_PLAIN_FACTORS, .runtime = &runtime, .implementations = ops,
                 .constant[SBP_HOST_TIME] = 15e-6, .constant[SBP_SLACK] = 0.08,
                 .overlap = FSDP_OVERLAPS, .loss_chunks = 8, .error = 0.15},
    .has_own_runs = true,
    .overlaps = FSDP_OVERLAPS,
    .fixed_overlaps = FSDP_OVERLAPS,
    .compiled_overlaps = SBP_OVERLAPS_OF(TP),
    .compiled_ops = compiled_ops,
    .most_attention_share = 0.5,
    .launch = launch};
