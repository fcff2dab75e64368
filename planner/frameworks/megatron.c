/* Megatron-LM, with Transformer Engine. It runs a baseline with even shards, and has its own kinds
 * of recomputation. */
#include "planner/frameworks/megatron.h"

#include <inttypes.h>
#include <string.h>

#include "planner/recompute.h"

static bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
}

/* What it costs. */

static const sbp_runtime runtime = {.adds_in_products = true,
                                    .gathers_inputs_again = true,
                                    .overlaps_backward = true,
                                    .hides_updated_weights = true,
                                    .replays_to_the_end = true,
                                    .fp8_weight_copies = 2};

/* Its kernels are fused much as sbp's are. */
static const sbp_implementation ops[] = {
    {.op = "linear", .module = "k_proj", .is_joined = true, .casts_once = true},
    {.op = "linear", .module = "v_proj", .is_joined = true, .casts_once = true},
    {.op = "linear", .module = "up_proj", .is_joined = true, .casts_once = true},
    {.op = "linear", .module = "gate", .unsaved = 1, .kept.fp32 = 1, .more_launches = {10, 10}},
    {.op = "linear", .casts_once = true, .more_launches = {1, 2}},
    {.op = "expert_linear", .casts_once = true},
    {.op = "silu", .module = "act_fn", .is_inlined = true},
    {.op = "mul", .module = "gate", .unsaved = 1, .moved = {[1] = {.own = 1}}},
    /* The other norms are fused with a product, and are never replayed. */
    {.op = "rms_norm",
     .module = "post_attention_layernorm",
     .families =
         " mixtral qwen2_moe qwen3_moe qwen3_5_moe deepseek_v2 deepseek_v3 glm4_moe gpt_oss ",
     .is_selective = true},
    {.op = "rms_norm",
     .module = "input_layernorm",
     .families = " deepseek_v2 deepseek_v3 ",
     .is_selective = true},
    {.op = "glu", .is_selective = true},
    {.op = "attention", .more_launches = {6, 4}},
    {.op = "dispatch",
     .unsaved = 1,
     .is_by_output = true,
     .moved = {{.own = 2}, {.own = 2}},
     .more_launches = {12, 6}},
    {.op = "combine", .moved = {{.own = 2}, {.own = 2}}, .more_launches = {6, 6}},
    /* Its fused loss takes the logits to fp32, and makes their gradient there. */
    {.op = "softmax_terms",
     .unsaved = 1,
     .kept.fp32 = 1,
     .moved = {{.fp32 = 4}, {.fp32 = 3}},
     .more_launches = {6, 4}},
    {0}};

/* What it can run. */

static sbp_status check_request(const sbp_request *request, sbp_error *err)
{
    const sbp_model *model = request->model;
    if (model->unusual_key)
        return SBP_BAD_INPUT(err,
                             "%s: Megatron-LM would build this model without its %s; "
                             "remove that key, or parallel.target",
                             model->unusual_where, model->unusual_key);
    if (request->recompute == SBP_RECOMPUTE_FULL && sbp_weaves_experts(&request->software))
        return SBP_BAD_INPUT(
            err,
            "%s: sbp does not plan the overlap of experts' traffic in layers that are "
            "recomputed; use selective, or remove ep from software.overlap",
            request->recompute_where);
    /* Transformer Engine fuses the norms of other layers into their products. */
    if (request->recompute == SBP_RECOMPUTE_SELECTIVE && !model->batch.is_plain &&
        !model->facts.experts.count && !model->facts.latent.key_rank)
        return SBP_BAD_INPUT(err,
                             "%s: Megatron-LM has nothing to recompute selectively in dense layers "
                             "with fused attention; use full or none",
                             request->recompute_where);
    return SBP_OK;
}

static bool is_gpt(const sbp_model *model)
{
    return model->family->architecture->is_decoder_only;
}

/* Blocking transfers cannot tell a stage's next peer from its previous one, if they are the same.
 */
static bool interleaves(const sbp_request *request, int stages)
{
    return is_gpt(request->model) &&
           (stages != 2 || sbp_has(request->software.overlap, SBP_OVERLAP_PP));
}

static sbp_status check_kind(const sbp_request *request, int stages, const sbp_strategy *strategy,
                             sbp_error *err)
{
    const sbp_model *model = request->model;
    if (stages > 1 && model->facts.decoder_layers)
        return SBP_BAD_INPUT(err, "Megatron-LM has no pipelines for T5; use one stage");
    if (request->interleave > 1 && !is_gpt(model))
        return SBP_BAD_INPUT(
            err, "Megatron-LM interleaves only decoder-only models; use parallel.interleave=1");
    if (request->interleave > 1 && !interleaves(request, stages))
        return SBP_BAD_INPUT(err,
                             "Megatron-LM interleaves 2 stages only if their transfers overlap; "
                             "add pp to software.overlap, or use parallel.interleave=1");
    /* Only its fused attention in half precision can. */
    if (strategy->axes.context &&
        (!is_gpt(model) || model->batch.is_plain || model->batch.precision == SBP_FP32))
        return SBP_BAD_INPUT(err, "Megatron-LM cannot split this model's context");
    if (strategy->axes.context && !strategy->axes.exchanged && model->facts.has_sinks)
        return SBP_BAD_INPUT(err, "Megatron-LM splits the context of attention with sinks only by "
                                  "heads; use software.context=all_to_all");
    return SBP_OK;
}

static sbp_status check_experts(const sbp_request *request, sbp_degrees parts,
                                const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_model *model = request->model;
    const sbp_model_facts *m = &model->facts;
    if (strategy->axes.tensor && !strategy->axes.sequence)
        return SBP_BAD_INPUT(err, "Megatron-LM's experts need sequence parallelism beside tp");
    /* One flag gives biases to the experts and to all other layers. */
    if (parts.expert_tensor > 1 &&
        (m->experts.has_biases || m->output_bias || m->feed_forward_bias))
        return SBP_BAD_INPUT(
            err, "Megatron-LM cannot split an expert that has biases; use parallel.etp=1");
    if (parts.experts > 1 && sbp_weaves_experts(&request->software) &&
        model->batch.precision == SBP_FP32)
        return SBP_BAD_INPUT(
            err,
            "Megatron-LM cannot overlap experts' traffic in fp32; remove ep from software.overlap");
    return SBP_OK;
}

static sbp_status check(const sbp_request *request, const sbp_parallel *parallel,
                        const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_model_facts *m = &request->model->facts;
    const sbp_degrees parts = sbp_degrees_of(strategy, &parallel->mesh);
    /* To balance a causal mask, a device takes two pieces of the context. */
    int pieces = (strategy->axes.context ? 2 * parts.context : 1) *
                 (strategy->axes.sequence ? parts.tensor : 1);
    const struct {
        int64_t count;
        const char *things;
        int parts;
    } rows[] = {
        {m->key_value_heads, is_gpt(request->model) ? "key-value heads" : "heads",
         parts.tensor * (strategy->axes.exchanged ? parts.context : 1)},
        {m->feed_forward, "feed-forward units", parts.tensor},
        {m->experts.width, "units of an expert", parts.expert_tensor},
        {m->experts.shared_width, "units of the shared expert", parts.tensor},
        {m->linear.key_heads, "key heads of linear attention", parts.tensor * parts.context},
        {m->sequence_length, "positions", pieces},
        {m->target_length, "positions", pieces},
        {(int64_t)parts.shard * parts.context * parts.tensor, "devices of a replica of HSDP",
         parts.experts * parts.expert_tensor}};
    SBP_TRY(check_kind(request, parallel->stages, strategy, err));
    if (sbp_graph_experts(request->graph))
        SBP_TRY(check_experts(request, parts, strategy, err));
    for (int r = 0; r < SBP_COUNT(rows); r++)
        SBP_TRY(
            sbp_framework_check_even(request, rows[r].count, rows[r].things, rows[r].parts, err));
    return SBP_OK;
}

/* It recomputes the first n layers of each chunk, or of T5's encoder and of its decoder. */
static int level_of(const sbp_pipeline *pipeline, const sbp_model_facts *model, int layer)
{
    int chunk = sbp_pipeline_chunk_of(pipeline, layer);
    int64_t stack = model->decoder_layers && layer >= model->layers ? model->layers : 0;
    return layer + 1 - (int)sbp_max(chunk ? pipeline->first_block[chunk] : 0, stack);
}

/* The flags of the parallelism. */

/* E is the embedding, t a layer, L the head with the loss, and | the end of a chunk. */
static void add_pipeline(sbp_launch *l)
{
    sbp_arena *arena = l->arena;
    const sbp_pipeline *pipeline = &l->pipeline;
    int layers = l->layers;
    int chunks = sbp_pipeline_chunks(pipeline);
    const char *layout = "E";
    sbp_launch_add_count(l, "--pipeline-model-parallel-size", pipeline->stages);
    for (int c = 0, run = 1; c < chunks; c++, run++) {
        int own = sbp_pipeline_layers(pipeline, layers, c);
        if (c > 0 && c + 2 < chunks && sbp_pipeline_layers(pipeline, layers, c + 1) == own)
            continue;
        const char *body = own > 1 ? sbp_print(arena, "t*%d", own) : own ? "t" : "";
        const char *chunk = sbp_print(arena, "%s%s", body, c + 1 < chunks ? "|" : "L");
        layout = sbp_print(arena, run > 1 ? "%s(%s)*%d" : "%s%s", layout, chunk, run);
        run = 0;
    }
    if (chunks > 1)
        sbp_launch_add(l, "--pipeline-model-parallel-layout", layout);
}

static sbp_status add_recomputation(sbp_launch *l, sbp_error *err)
{
    int top = sbp_top_level(level_of, &l->pipeline, &l->model, l->layers);
    int level = 0;
    SBP_TRY(sbp_launch_find_level(&level, l, &sbp_megatron, err));
    if (level)
        sbp_launch_add(l, "--recompute-granularity", level > 0 ? "full" : "selective");
    if (level < 0) {
        sbp_words modules = {0};
        if (is(l->model.attention, "plain"))
            *SBP_PUSH(l->arena, modules) = "core_attn";
        *SBP_PUSH(l->arena, modules) = "layernorm";
        if (l->model.experts.count)
            *SBP_PUSH(l->arena, modules) = "moe_act";
        sbp_launch_add_texts(l, "--recompute-modules", modules);
    }
    if (level > 0) {
        sbp_launch_add(l, "--recompute-method", level == top ? "uniform" : "block");
        sbp_launch_add_count(l, "--recompute-num-layers", level == top ? 1 : level);
    }
    return SBP_OK;
}

/* FSDP takes the gradients' type from flags of its own. It refuses those beside the general flag,
 * which bf16 turns on unless it is told otherwise. */
static void add_precision(sbp_launch *l)
{
    const char *precision = l->model.precision;
    bool is_bf16 = is(precision, "bf16");
    if (!is_bf16 && !is(precision, "fp16"))
        return;
    sbp_launch_add(l, is_bf16 ? "--bf16" : "--fp16", NULL);
    if (l->is_fp8) {
        sbp_launch_add(l, "--fp8-format", l->scales_blocks ? "e4m3" : "hybrid");
        sbp_launch_add(l, "--fp8-recipe", l->scales_blocks ? "mxfp8" : "tensorwise");
    }
    bool is_half = l->software.has_half_gradients;
    sbp_launch_add_if(l, l->zero < 2 && !is_half, "--accumulate-allreduce-grads-in-fp32");
    sbp_launch_add_if(l, is_bf16 && (is_half || l->zero >= 2), "--grad-reduce-in-bf16");
    if (l->zero < 2)
        return;
    sbp_launch_add(l, "--megatron-fsdp-main-grads-dtype", is_half ? precision : "fp32");
    sbp_launch_add(l, "--megatron-fsdp-grad-comm-dtype", is_half ? precision : "fp32");
}

/* Whether a device has room for its tensor-parallel part of all weights, beside its shards. */
static bool has_room_to_build(const sbp_launch *l)
{
    double element_bytes = is(l->model.precision, "fp32") ? 4 : 2;
    return l->parameters * element_bytes / (double)l->tensor + l->state_bytes <= l->limit_bytes;
}

/* Each device builds the whole model before FSDP shards it, unless it is built on the meta device.
 * There a table of learned positions loses its initial values, and gets PyTorch's N(0, 1). Under
 * ZeRO 2 the plan holds whole weights anyway. */
static void add_building(sbp_launch *l)
{
    bool learns_positions = !l->family->architecture->has_rope;
    if (l->zero < 3 || (learns_positions && has_room_to_build(l)))
        return;
    sbp_launch_add(l, "--init-model-with-meta-device", NULL);
    if (learns_positions)
        SBP_DIFFER(l, "it must be built on the meta device to fit, which starts its position "
                      "embeddings with a deviation of 1 (parallel.zero=2 or less avoids that)");
}

static void add_experts(sbp_launch *l)
{
    sbp_launch_add_count(l, "--expert-model-parallel-size", l->experts);
    sbp_launch_add_count(l, "--expert-tensor-parallel-size", l->expert_tensor);
    sbp_launch_add(l, "--moe-token-dispatcher-type", "alltoall");
    sbp_launch_add(l, "--moe-permute-fusion", NULL);
    sbp_launch_add_if(l, l->experts > 1 && sbp_launch_overlaps(l, SBP_OVERLAP_EP),
                      "--overlap-moe-expert-parallel-comm");
}

static void add_overlaps(sbp_launch *l)
{
    bool has_replicas = l->data * l->context > 1 || l->tensor > l->experts * l->expert_tensor;
    sbp_launch_add_if(l, has_replicas && sbp_launch_overlaps(l, SBP_OVERLAP_GRAD),
                      "--overlap-grad-reduce");
    sbp_launch_add_if(l, has_replicas && l->zero >= 1 && sbp_launch_overlaps(l, SBP_OVERLAP_PARAM),
                      "--overlap-param-gather");
    sbp_launch_add_if(
        l, l->is_sequence_parallel && l->is_tensor_inside && sbp_launch_overlaps(l, SBP_OVERLAP_TP),
        "--tp-comm-overlap");
    sbp_launch_add_if(l, l->pipeline.interleave > 1 && !sbp_launch_overlaps(l, SBP_OVERLAP_PP),
                      "--no-overlap-p2p-communication");
}

static sbp_status launch(sbp_launch *l, sbp_error *err)
{
    SBP_TRY(sbp_megatron_add_model(l, err));
    /* Before Blackwell, tensor and context parallelism need one queue of kernels. FSDP refuses
     * that. */
    l->variable = "CUDA_DEVICE_MAX_CONNECTIONS";
    l->variable_value = l->zero < 2 && l->tensor * l->context > 1 ? "1" : NULL;
    sbp_launch_add_count(l, "--global-batch-size", l->model.global_batch);
    sbp_launch_add_count(l, "--micro-batch-size", l->micro_batch);
    sbp_launch_add_count(l, "--tensor-model-parallel-size", l->tensor);
    sbp_launch_add_if(l, l->is_sequence_parallel, "--sequence-parallel");
    if (l->context > 1)
        sbp_launch_add_count(l, "--context-parallel-size", l->context);
    /* Transformer Engine's default, a ring, takes no sliding window. */
    if (l->context > 1 && is(l->context_traffic, "all_to_all"))
        sbp_launch_add(l, "--cp-comm-type", "a2a");
    else if (l->context > 1 && (l->model.windows || is(l->context_traffic, "all_gather")))
        sbp_launch_add(l, "--cp-comm-type", "all_gather");
    if (l->model.experts.count)
        add_experts(l);
    add_pipeline(l);
    if (l->zero >= 1 && l->shard < l->data)
        sbp_launch_add_count(l, "--num-distributed-optimizer-instances", l->data / l->shard);
    sbp_launch_add_if(l, l->zero >= 1, "--use-distributed-optimizer");
    if (l->zero >= 2) {
        sbp_launch_add(l, "--use-megatron-fsdp", NULL);
        sbp_launch_add(l, "--data-parallel-sharding-strategy",
                       l->zero == 2 ? "optim_grads" : "optim_grads_params");
        sbp_launch_add(l, "--ckpt-format", "fsdp_dtensor");
    }
    add_overlaps(l);
    sbp_launch_add(l, "--cross-entropy-loss-fusion", NULL);
    add_precision(l);
    add_building(l);
    return add_recomputation(l, err);
}

const sbp_framework sbp_megatron = {
    .name = "megatron",
    .title = "Megatron-LM",
    .version = "0.21",
    .runs_only_baselines = true,
    .families = " gpt2 bert t5 mt5 llama mistral qwen2 qwen2_vl qwen2_5_vl qwen3 qwen3_vl qwen3_5 "
                "smollm3 nemotron mixtral qwen2_moe qwen3_moe qwen3_5_moe deepseek_v2 deepseek_v3 "
                "glm4_moe gpt_oss ",
    .features = SBP_FEATURE(FP8) | SBP_FEATURE(FP16) | SBP_FEATURE(HSDP) |
                SBP_FEATURE(PLAIN_ATTENTION) | SBP_FEATURE(GRADIENT_TYPES) | SBP_FEATURE(TENSOR) |
                SBP_FEATURE(EXPERT) | SBP_FEATURE(PIPELINE),
    .contexts =
        1U << SBP_CONTEXT_RING | 1U << SBP_CONTEXT_ALL_TO_ALL | 1U << SBP_CONTEXT_ALL_GATHER,
    .check_request = check_request,
    .check = check,
    .interleaves = interleaves,
    .zero_stages = {1U << 0 | 1U << 1 | 1U << 2 | 1U << 3, 1U << 0 | 1U << 1},
    .level_of = level_of,
    .has_selective = true,
    .software = {SBP_PLAIN_FACTORS, .runtime = &runtime, .implementations = ops,
                 .constant[SBP_HOST_TIME] = 25e-6, .constant[SBP_SLACK] = 0.07,
                 .overlap = SBP_OVERLAPS_OF(TP) | SBP_OVERLAPS_OF(GRAD) | SBP_OVERLAPS_OF(PARAM) |
                            SBP_OVERLAPS_OF(PP),
                 .error = 0.12},
    .has_own_runs = true,
    .overlaps = (1U << SBP_OVERLAPS) - 1,
    .launch = launch};
