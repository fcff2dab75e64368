/* transformers' models under its Trainer, which shards them with FSDP2 or with DeepSpeed's ZeRO.
 * report/export/scripts/trainer_job.py is the job of both. */
#include <string.h>

#include "planner/recompute.h"

/* What they cost. */

static const sbp_runtime fsdp2 = {
    .is_fsdp2 = true, .keeps_embedding = true, .has_loss_inside = true};

enum { BUCKET_ELEMENTS = 200000000 }; /* two for gradients; under ZeRO 3 one, and two for weights */
static const sbp_runtime zero = {
    .all_reduces = true,
    .norms_in_fp64 = true,
    .bucket_elements = {0, 2L * BUCKET_ELEMENTS, 2L * BUCKET_ELEMENTS, 3L * BUCKET_ELEMENTS}};

/* Most of them are written out in eager ops, of which autograd saves each one's inputs. */
static const sbp_implementation ops[] = {
    /* PEFT scales an adapter's output in a pass of its own, even by 1. */
    {.op = "linear",
     .module = "lora_B",
     .is_by_output = true,
     .moved = {{.own = 2}, {.own = 2}},
     .more_launches = {1, 2}},
    {.op = "linear", .is_unpadded = true, .more_launches = {0, 1}},
    {.op = "matmul", .is_unpadded = true, .more_launches = {0, 1}},
    /* In fp32. The result is rounded before the gain is applied, but for these. */
    {.op = "rms_norm",
     .families = " gemma2 gemma3 qwen3_5 qwen3_5_moe olmo2 gpt_oss ",
     .unsaved = 1,
     .kept.fp32 = 1,
     .kept_for_weight.fp32 = 1,
     .working = {{.fp32 = 1}, {.fp32 = 4}},
     .moved = {{.fp32 = 9}, {.fp32 = 27}},
     .more_launches = {9, 16}},
    /* These scale the input itself, and not its copy in fp32, so autograd saves both. */
    {.op = "rms_norm",
     .families = " t5 mt5 umt5 ",
     .kept.fp32 = 1,
     .kept_for_weight.own = 1,
     .working = {{.fp32 = 1}, {.fp32 = 4}},
     .moved = {{.own = 2, .fp32 = 7}, {.own = 6, .fp32 = 20}},
     .more_launches = {7, 15}},
    {.op = "rms_norm",
     .unsaved = 1,
     .kept.fp32 = 1,
     .kept_for_weight.own = 1,
     .working = {{.fp32 = 1}, {.fp32 = 4}},
     .moved = {{.own = 2, .fp32 = 7}, {.own = 6, .fp32 = 20}},
     .more_launches = {7, 15}},
    {.op = "layer_norm", .moved = {[1] = {.own = 3}}, .more_launches = {0, 1}},
    {.op = "rotary",
     .working = {{.own = 3}, {.own = 3}},
     .moved = {{.own = 8}, {.own = 13}},
     .more_launches = {4, 9}},
    {.op = "gelu_new",
     .families = " gpt2 t5 mt5 umt5 albert ",
     .kept.own = 3,
     .working = {{.own = 1}, {.own = 3}},
     .moved = {{.own = 16}, {.own = 32}},
     .more_launches = {7, 13}},
    {.op = "relu", .unsaved = 1, .saves_output = true},
    {.op = "relu2",
     .unsaved = 1,
     .kept.own = 1,
     .moved = {{.own = 2}, {.own = 7}},
     .more_launches = {1, 3}},
    {.op = "dropout", .kept.fp32 = 0.25, .moved = {{.fp32 = 0.25}, {.fp32 = 0.25}}},
    /* The values are a view, which holds on to the queries and keys from before their turn. */
    {.op = "attention", .families = " gpt_neox phi3 ", .kept.own = 1.5, .more_launches = {4, 4}},
    {.op = "attention", .more_launches = {4, 4}},
    /* Plain attention scales the scores and adds their bias or mask in a pass each, and copies the
     * heads into the order that its products need. */
    {.op = "scores",
     .is_by_output = true,
     .moved = {{.own = 4}, {.own = 3}},
     .more_launches = {4, 6}},
    {.op = "masked_softmax", .moved = {[1] = {.own = 3}}, .more_launches = {0, 1}},
    {.op = "attend",
     .is_by_output = true,
     .moved = {{.own = 4}, {.own = 4}},
     .more_launches = {2, 3}},
    {.op = "glu",
     .families = " gpt_oss ",
     .is_by_output = true,
     .kept.own = 4,
     .working = {{.own = 1}, {.own = 4}},
     .moved = {{.own = 14}, {.own = 34}},
     .more_launches = {6, 16}},
    {.op = "glu",
     .is_by_output = true,
     .kept.own = 1,
     .working = {[1] = {.own = 3}},
     .moved = {{.own = 2}, {.own = 8}},
     .more_launches = {1, 3}},
    {.op = "dispatch",
     .unsaved = 1,
     .is_by_output = true,
     .moved = {[1] = {.own = 2}},
     .more_launches = {14, 6}},
    {.op = "combine",
     .unsaved = 1,
     .kept.own = 2,
     .working = {[1] = {.own = 2}},
     .moved = {{.own = 4}, {.own = 7}},
     .more_launches = {6, 8}},
    {.op = "soft_cap",
     .unsaved = 3,
     .kept.own = 1,
     .moved = {{.own = 4}, {.own = 4}},
     .more_launches = {2, 2}},
    {.op = "row_max", .is_inlined = true},
    /* Only the causal models take their logits to fp32. */
    {.op = "softmax_terms",
     .families = " t5 mt5 umt5 bert albert roberta ",
     .unsaved = 1,
     .kept.own = 1,
     .working = {[1] = {.own = 1}},
     .moved = {{.own = 2}, {.own = 2}},
     .more_launches = {1, 2}},
    {.op = "softmax_terms",
     .unsaved = 1,
     .kept.fp32 = 1,
     .working = {{.fp32 = 1}, {.own = -1, .fp32 = 2}},
     .moved = {{.fp32 = 4}, {.fp32 = 6}},
     .more_launches = {5, 4}},
    {0}};

static const sbp_implementation compiled_ops[] = {SBP_COMPILED_OPS};

/* What they can run. */

/* PyTorch's fused attention takes a window only as a mask, and no cap and no sinks. */
static const char *attention_of(const sbp_model_facts *m)
{
    bool has_window = false;
    for (int64_t layer = 0; m->windows && layer < m->layers; layer++)
        has_window |= m->windows[layer] && m->windows[layer] < m->sequence_length;
    if (strcmp(m->attention, "plain") == 0)
        return "eager";
    return has_window || m->score_cap > 0 || m->has_sinks ? "flex_attention" : "sdpa";
}

/* Both split the context only around plain causal attention. A ring deals out two pieces a device.
 */
static sbp_status check_context(const sbp_request *request, const sbp_parallel *parallel,
                                const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_model *model = request->model;
    const sbp_model_facts *m = &model->facts;
    int parts = sbp_degrees_of(strategy, &parallel->mesh).context;
    if (!strategy->axes.context)
        return SBP_OK;
    if (!model->family->architecture->is_decoder_only || strcmp(attention_of(m), "sdpa") != 0 ||
        request->graph->has_scores || m->linear.key_heads ||
        sbp_family_is_among(model->family, " llama4 "))
        return SBP_BAD_INPUT(err,
                             "%s splits the context only of causal attention without windows, "
                             "chunks, caps, sinks or recurrence",
                             request->framework->title);
    if (strategy->axes.exchanged)
        SBP_TRY(
            sbp_framework_check_even(request, m->key_value_heads, "key-value heads", parts, err));
    return sbp_framework_check_even(request, m->sequence_length, "positions",
                                    (strategy->axes.exchanged ? 1 : 2) * (int64_t)parts, err);
}

static sbp_status check_fsdp2(const sbp_request *request, const sbp_parallel *parallel,
                              const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_degrees parts = sbp_degrees_of(strategy, &parallel->mesh);
    if (parts.shard == 1 && parts.data > 1)
        return SBP_BAD_INPUT(err, "transformers' FSDP2 shards over at least 2 devices");
    return check_context(request, parallel, strategy, err);
}

/* The job checkpoints the first n layers. */
static int level_of(const sbp_pipeline *pipeline, const sbp_model_facts *model, int layer)
{
    (void)pipeline;
    (void)model;
    return layer + 1;
}

/* The launch. */

static sbp_status add_model(sbp_launch *l, const sbp_framework *framework, sbp_error *err)
{
    const sbp_model_facts *m = &l->model;
    int level = 0;
    SBP_TRY(sbp_launch_find_level(&level, l, framework, err));
    if (level && sbp_family_is_among(l->family, " albert "))
        return SBP_BAD_INPUT(
            err, "transformers cannot checkpoint ALBERT; plan again with parallel.recompute=none");
    l->template = "trainer";
    l->section = "MODEL";
    sbp_launch_add(l, "task",
                   m->decoder_layers                          ? "seq2seq"
                   : l->family->architecture->is_decoder_only ? "causal"
                                                              : "masked");
    sbp_launch_add_number(l, "parameters", l->parameters);
    sbp_launch_add_number(l, "trained", l->trained);
    sbp_launch_add_truth(l, "tied", m->tied);
    sbp_launch_add_count(l, "sequence_length", m->sequence_length);
    sbp_launch_add_count(l, "target_length",
                         m->decoder_layers ? m->target_length : m->sequence_length);
    sbp_launch_add(l, "attention", attention_of(m));
    sbp_launch_add_count(l, "checkpointed_layers", level);
    sbp_launch_add_count(l, "devices", l->data * l->context);
    sbp_launch_add_count(l, "context", l->context);
    sbp_launch_add_count(l, "replicas", l->data / l->shard);
    sbp_launch_add_texts(l, "frozen", l->frozen);
    if (l->lora.rank) {
        l->section = "LORA";
        sbp_launch_add_count(l, "r", l->lora.rank);
        sbp_launch_add_number(l, "lora_alpha", l->lora.alpha);
        sbp_launch_add_number(l, "lora_dropout", l->lora.dropout);
        if (l->lora.targets.count)
            sbp_launch_add_texts(l, "target_modules", l->lora.targets);
        else
            sbp_launch_add(l, "target_modules", "all-linear");
    }
    l->section = "ARGUMENTS";
    sbp_launch_add_count(l, "per_device_train_batch_size", l->micro_batch);
    sbp_launch_add_count(l, "gradient_accumulation_steps", l->accumulation);
    sbp_launch_add_truth(l, "bf16", strcmp(m->precision, "bf16") == 0);
    sbp_launch_add_truth(l, "fp16", strcmp(m->precision, "fp16") == 0);
    sbp_launch_add(l, "optim", "adamw_torch_fused");
    /* The filter waits for each loss, so the GPU would idle while the host clips and updates. */
    sbp_launch_add_truth(l, "logging_nan_inf_filter", false);
    sbp_launch_add_truth(l, "torch_compile", l->software.compiles);
    return SBP_OK;
}

static sbp_status launch_fsdp2(sbp_launch *l, sbp_error *err)
{
    SBP_TRY(add_model(l, &sbp_transformers, err));
    l->section = "FSDP";
    sbp_launch_add_count(l, "version", 2);
    sbp_launch_add_truth(l, "reshard_after_forward", l->zero == 3);
    sbp_launch_add_truth(l, "cpu_ram_efficient_loading", true);
    return SBP_OK;
}

static sbp_status launch_zero(sbp_launch *l, sbp_error *err)
{
    SBP_TRY(add_model(l, &sbp_deepspeed, err));
    l->section = "ZERO";
    sbp_launch_add_count(l, "stage", l->zero);
    sbp_launch_add_truth(l, "overlap_comm", sbp_launch_overlaps(l, SBP_OVERLAP_GRAD));
    sbp_launch_add_count(l, "reduce_bucket_size", BUCKET_ELEMENTS);
    if (l->zero < 3)
        return SBP_OK;
    sbp_launch_add_count(l, "sub_group_size", BUCKET_ELEMENTS);
    sbp_launch_add_count(l, "stage3_prefetch_bucket_size",
                         sbp_launch_overlaps(l, SBP_OVERLAP_PARAM) ? BUCKET_ELEMENTS : 0);
    sbp_launch_add_count(l, "stage3_max_live_parameters", INT64_C(2) * BUCKET_ELEMENTS);
    sbp_launch_add_count(l, "stage3_max_reuse_distance", 0);
    sbp_launch_add_truth(l, "stage3_gather_16bit_weights_on_model_save", true);
    return SBP_OK;
}

#define OF_TRAINER (SBP_FEATURE(LORA) | SBP_FEATURE(FROZEN) | SBP_FEATURE(PLAIN_ATTENTION))
#define BIASED_ATTENTION " t5 mt5 umt5 bloom "
#define OVERLAPS (SBP_OVERLAPS_OF(GRAD) | SBP_OVERLAPS_OF(PARAM))

const sbp_framework sbp_transformers = {
    .name = "transformers",
    .title = "transformers",
    .version = "5.27",
    .runs_only_baselines = true,
    .features = OF_TRAINER | SBP_FEATURE(HSDP),
    .contexts = 1U << SBP_CONTEXT_RING,
    .check = check_fsdp2,
    .zero_stages = {1U << 2 | 1U << 3},
    .level_of = level_of,
    .software = {SBP_PLAIN_FACTORS, .runtime = &fsdp2, .implementations = ops,
                 .constant[SBP_HOST_TIME] = 20e-6, .constant[SBP_SLACK] = 0.08, .overlap = OVERLAPS,
                 .error = 0.11},
    .overlaps = OVERLAPS,
    .fixed_overlaps = OVERLAPS,
    .compiled_ops = compiled_ops,
    .stores_scores = BIASED_ATTENTION,
    .launch = launch_fsdp2};

const sbp_framework sbp_deepspeed = {
    .name = "deepspeed",
    .title = "DeepSpeed",
    .version = "0.20",
    .runs_only_baselines = true,
    .features = OF_TRAINER | SBP_FEATURE(FP16),
    .contexts = 1U << SBP_CONTEXT_ALL_TO_ALL,
    .check = check_context,
    .zero_stages = {1U << 1 | 1U << 2 | 1U << 3},
    .level_of = level_of,
    .software = {SBP_PLAIN_FACTORS, .runtime = &zero, .implementations = ops,
                 .constant[SBP_HOST_TIME] = 20e-6, .constant[SBP_SLACK] = 0.08, .overlap = OVERLAPS,
                 .has_half_gradients = true, .error = 0.11},
    .overlaps = OVERLAPS,
    .stores_scores = BIASED_ATTENTION,
    .launch = launch_zero};
