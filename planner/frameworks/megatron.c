/* Megatron-LM, with the flags of megatron-core 0.21. It runs a baseline with even shards, and has
 * its own kinds of recomputation. What no flag can give of a model is a difference. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "planner/recompute.h"

static bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
}

/* What it can run. */

static bool is_known(const sbp_family *family)
{
    const sbp_architecture *kind = family ? family->architecture : NULL;
    return kind == &sbp_gpt2_architecture || kind == &sbp_bert_architecture ||
           (kind == &sbp_t5_architecture && !family->t5.has_bias_in_each_layer) ||
           (family && family->is_plain_llama);
}

static sbp_status check_request(const sbp_request *request, sbp_error *err)
{
    const sbp_model *model = request->model;
    if (model->unusual_key)
        return SBP_BAD_INPUT(err,
                             "%s: Megatron-LM would build this model without its %s; "
                             "remove that key, or parallel.target",
                             model->unusual_where, model->unusual_key);
    if (!is_known(model->family))
        return SBP_BAD_INPUT(
            err,
            "%s: sbp knows how Megatron-LM builds gpt2, llama, mistral, qwen2, bert, t5 and mt5, "
            "and not this %s; remove parallel.target%s",
            request->framework_where, model->family ? "model" : "graph",
            model->family ? ", and for a standard scheme give a degree such as parallel.tp" : "");
    const char *lacking = model->lora.rank         ? "train.lora"
                          : model->frozen.count    ? "train.frozen"
                          : model->is_fp8          ? "fp8"
                          : request->degrees.shard ? "parallel.dp_shard"
                                                   : NULL;
    if (lacking)
        return SBP_BAD_INPUT(
            err, "%s: sbp's export to Megatron-LM does not carry %s; remove one of the two",
            request->framework_where, lacking);
    if (request->constraints.count || request->strategy->is_random)
        return SBP_BAD_INPUT(err, "%s: Megatron-LM's layouts are fixed; remove %s",
                             request->framework_where,
                             !request->constraints.count             ? "strategy random"
                             : request->constraints.at[0].no_reshard ? "parallel.no_reshard"
                                                                     : "the pins");
    if (request->recompute == SBP_RECOMPUTE_SELECTIVE && !model->batch.is_plain)
        return SBP_BAD_INPUT(
            err,
            "%s: Megatron-LM's selective recomputation replays attention's scores, "
            "which fused attention does not store; use auto, none or full",
            request->recompute_where);
    return SBP_OK;
}

static bool is_gpt(const sbp_model *model)
{
    return model->family->architecture->is_decoder_only;
}

static sbp_status check_even(int64_t count, const char *things, int parts, sbp_error *err)
{
    if (count % parts == 0)
        return SBP_OK;
    return SBP_BAD_INPUT(err,
                         "Megatron-LM needs even shards, and %" PRId64
                         " %s do not split over %d devices; they split over %s",
                         count, things, parts, sbp_divisors_text(count, 1).text);
}

static sbp_status check_kind(const sbp_request *request, int stages, const sbp_strategy *strategy,
                             sbp_error *err)
{
    const sbp_model *model = request->model;
    if (stages > 1 && model->facts.decoder_layers)
        return SBP_BAD_INPUT(err, "Megatron-LM has no pipelines for T5; use one stage");
    if (stages > 1 && sbp_strategy_zero(strategy, request->zero) >= 2)
        return SBP_BAD_INPUT(err, "Megatron-LM's FSDP, which ZeRO 2 and 3 need, is not for "
                                  "pipelines; use one stage, or ZeRO 1");
    if (request->interleave > 1 && !is_gpt(model))
        return SBP_BAD_INPUT(
            err, "Megatron-LM interleaves only decoder-only models; use parallel.interleave=1");
    /* Only its fused attention in half precision can. */
    if (strategy->axes.context &&
        (!is_gpt(model) || model->batch.is_plain || model->batch.precision == SBP_FP32))
        return SBP_BAD_INPUT(err, "Megatron-LM cannot split this model's context");
    return SBP_OK;
}

static sbp_status check(const sbp_request *request, const sbp_parallel *parallel,
                        const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_model_facts *m = &request->model->facts;
    const sbp_degrees parts = sbp_degrees_of(strategy, &parallel->mesh);
    SBP_TRY(check_kind(request, parallel->stages, strategy, err));
    SBP_TRY(check_even(m->key_value_heads, is_gpt(request->model) ? "key-value heads" : "heads",
                       parts.tensor, err));
    if (strategy->axes.exchanged)
        SBP_TRY(
            check_even(m->key_value_heads, "key-value heads", parts.tensor * parts.context, err));
    SBP_TRY(check_even(m->feed_forward, "feed-forward units", parts.tensor, err));
    SBP_TRY(check_even(m->global_batch / parallel->accumulation, "samples a micro-batch",
                       parts.data, err));
    /* To balance a causal mask, a device takes two pieces of the context. */
    int pieces = (strategy->axes.context ? 2 * parts.context : 1) *
                 (strategy->axes.sequence ? parts.tensor : 1);
    SBP_TRY(check_even(m->sequence_length, "positions", pieces, err));
    return check_even(m->target_length, "positions", pieces, err);
}

static sbp_status refuse_meshes(const sbp_request *request, const sbp_strategy *strategy,
                                sbp_error *err)
{
    const sbp_model_facts *m = &request->model->facts;
    SBP_TRY(check_kind(request, request->stages, strategy, err));
    return SBP_BAD_INPUT(err,
                         "no mesh%s of the %d devices gives Megatron-LM even shards of the %" PRId64
                         " samples, %" PRId64 " heads and %" PRId64 " positions",
                         request->interleave > 1 ? " and interleaved pipeline" : "",
                         sbp_cluster_devices(&request->cluster), m->global_batch,
                         m->key_value_heads, m->sequence_length);
}

static int most_zero(const sbp_parallel *parallel, const sbp_strategy *strategy)
{
    const sbp_degrees parts = sbp_degrees_of(strategy, &parallel->mesh);
    return parts.data * parts.context == 1 ? 0 : parallel->stages > 1 ? 1 : 3;
}

/* It recomputes the first n layers of each chunk, or of T5's encoder and of its decoder. */
static int level_of(const sbp_pipeline *pipeline, const sbp_model_facts *model, int layer)
{
    int chunk = sbp_pipeline_chunk_of(pipeline, layer);
    int64_t stack = model->decoder_layers && layer >= model->layers ? model->layers : 0;
    return layer + 1 - (int)sbp_max(chunk ? pipeline->first_block[chunk] : 0, stack);
}

/* The flags of the model. */

static void add_whole(sbp_launch *l, const char *flag, const char *what, double number)
{
    int64_t whole = llround(fmin(fmax(number, 1), 1e18));
    sbp_launch_add_count(l, flag, whole);
    if ((double)whole != number)
        SBP_DIFFER(l, "it rounds RoPE's %s of %s to %" PRId64, what, sbp_number_text(number).text,
                   whole);
}

static void add_linear(sbp_launch *l, const sbp_rope *rope)
{
    add_whole(l, "--rotary-seq-len-interpolation-factor", "factor", rope->factor);
}

/* It leaves the frequencies as they are up to the model's own length. */
static void add_dynamic(sbp_launch *l, const sbp_rope *rope)
{
    (void)rope;
    if (l->model.sequence_length > l->model.positions)
        SBP_DIFFER(l,
                   "it has no dynamic scaling of RoPE, which this model applies past %" PRId64
                   " positions",
                   l->model.positions);
}

/* The scaling sets in between two wavelengths, which Megatron-LM fixes at Llama 3.1's. */
static void add_llama3(sbp_launch *l, const sbp_rope *rope)
{
    enum { SHORTEST = 2048, LONGEST = 8192 };
    sbp_launch_add(l, "--use-rope-scaling", NULL);
    sbp_launch_add_number(l, "--rope-scaling-factor", rope->factor);
    if (rope->original_positions != SHORTEST * rope->high_freq_factor ||
        rope->original_positions != LONGEST * rope->low_freq_factor)
        SBP_DIFFER(l, "its llama3 scaling of RoPE always has low_freq_factor 1, high_freq_factor 4 "
                      "and original_max_position_embeddings 8192");
}

/* Its attention factor is 1 + 0.1 mscale ln(factor), or 1 for a factor up to 1. */
static void add_yarn(sbp_launch *l, const sbp_rope *rope)
{
    sbp_launch_add_number(l, "--rotary-scaling-factor", rope->factor);
    add_whole(l, "--yarn-original-max-position-embeddings", "original length",
              rope->original_positions);
    sbp_launch_add_number(l, "--yarn-beta-fast", rope->beta_fast);
    sbp_launch_add_number(l, "--yarn-beta-slow", rope->beta_slow);
    sbp_launch_add_if(l, !rope->truncate, "--no-yarn-correction-range-round-to-int");
    if (rope->factor > 1) {
        double mscale = (rope->attention_factor - 1) / (0.1 * log(rope->factor));
        sbp_launch_add_number(l, "--mscale", round(mscale * 1e9) / 1e9);
    } else if (rope->attention_factor != 1) {
        SBP_DIFFER(l, "its YaRN has no attention_factor unless the factor is above 1");
    }
}

static void add_rope(sbp_launch *l)
{
    static const struct {
        const char *type;
        void (*add)(sbp_launch *l, const sbp_rope *rope);
    } scalings[] = {{"linear", add_linear},
                    {"dynamic", add_dynamic},
                    {"llama3", add_llama3},
                    {"yarn", add_yarn}};
    const sbp_rope *rope = &l->model.rope;
    sbp_launch_add(l, "--position-embedding-type", is(rope->type, "yarn") ? "yarn" : "rope");
    add_whole(l, "--rotary-base", "base", rope->base);
    for (int s = 0; s < SBP_COUNT(scalings); s++)
        if (is(rope->type, scalings[s].type)) {
            scalings[s].add(l, rope);
            return;
        }
    if (is(rope->type, "unknown"))
        SBP_DIFFER(l, "it gets plain RoPE, since sbp cannot make sense of this model's (check "
                      "rope_theta, rope_scaling and rope_parameters)");
    else if (!is(rope->type, "default"))
        SBP_DIFFER(l, "it has no %s scaling of RoPE", rope->type);
}

static void add_sizes(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    bool is_t5 = m->decoder_layers > 0;
    sbp_launch_add_count(l, is_t5 ? "--encoder-num-layers" : "--num-layers", m->layers);
    sbp_launch_add_count(l, is_t5 ? "--encoder-seq-length" : "--seq-length", m->sequence_length);
    if (is_t5) {
        sbp_launch_add_count(l, "--decoder-num-layers", m->decoder_layers);
        sbp_launch_add_count(l, "--decoder-seq-length", m->target_length);
    }
    sbp_launch_add_count(l, "--max-position-embeddings",
                         sbp_max(m->positions, sbp_max(m->sequence_length, m->target_length)));
    sbp_launch_add_count(l, "--hidden-size", m->width);
    sbp_launch_add_count(l, "--ffn-hidden-size", m->feed_forward);
    sbp_launch_add_count(l, "--num-attention-heads", m->heads);
    sbp_launch_add_count(l, "--kv-channels", m->head_depth);
    if (m->key_value_heads != m->heads) {
        sbp_launch_add(l, "--group-query-attention", NULL);
        sbp_launch_add_count(l, "--num-query-groups", m->key_value_heads);
    }
}

/* Left alone, Megatron-LM takes the tokenizer's size and pads it. Padding takes part in the
 * softmax. */
static void add_vocabulary(sbp_launch *l)
{
    enum { USUAL_ALIGNMENT = 128 };
    int64_t size = l->model.vocabulary;
    int64_t multiple = size % l->tensor ? USUAL_ALIGNMENT * l->tensor : 1;
    int64_t padded = (size + multiple - 1) / multiple * multiple;
    sbp_launch_add_count(l, "--vocab-size", size);
    sbp_launch_add_count(l, "--padded-vocab-size", padded);
    sbp_launch_add_if(l, !l->model.tied, "--untie-embeddings-and-output-weights");
    if (padded != size)
        SBP_DIFFER(l,
                   "it pads the vocabulary of %" PRId64 " to split it over %" PRId64
                   " devices (plan with model.vocab_size=%" PRId64 " if that is your model)",
                   size, l->tensor, padded);
}

/* Its fused kernel is GELU's tanh approximation, needs a bias, and fails on quick GELU. */
static void add_activation(sbp_launch *l)
{
    static const struct {
        bool gated;
        const char *activation; /* NULL for all others */
        const char *flags[2];
        const char *instead;
    } rows[] = {
        {.activation = "gelu_new"},
        {.activation = "gelu", .flags = {"--no-bias-gelu-fusion"}},
        {.instead = "GELU"},
        {.gated = true, .activation = "silu", .flags = {"--swiglu"}},
        {.gated = true,
         .flags = {"--quick-geglu", "--no-bias-gelu-fusion"},
         .instead = "gated quick GELU"},
    };
    const sbp_model_facts *m = &l->model;
    int r = 0;
    while (rows[r].gated != m->gated ||
           (rows[r].activation && !is(rows[r].activation, m->activation)))
        r++;
    for (int f = 0; f < SBP_COUNT(rows[r].flags) && rows[r].flags[f]; f++)
        sbp_launch_add(l, rows[r].flags[f], NULL);
    if (rows[r].instead)
        SBP_DIFFER(l, "it has %s in place of %s%s", rows[r].instead, m->gated ? "gated " : "",
                   m->activation);
}

static void add_biases(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    bool has_biases = m->output_bias || m->feed_forward_bias;
    sbp_launch_add_if(l, !has_biases, "--disable-bias-linear");
    sbp_launch_add_if(l, !has_biases && m->qkv_bias, "--add-qkv-bias");
    if (m->output_bias != m->feed_forward_bias)
        SBP_DIFFER(l, "it gives biases to %s too",
                   m->output_bias ? "the feed-forward layers" : "attention");
}

static void add_dropout(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    sbp_launch_add_number(l, "--hidden-dropout", m->dropout);
    sbp_launch_add_number(l, "--attention-dropout", m->attention_dropout);
    if (m->has_details && m->embedding_dropout != m->dropout)
        SBP_DIFFER(l, "its embeddings have the residuals' dropout of %s, in place of %s",
                   sbp_number_text(m->dropout).text, sbp_number_text(m->embedding_dropout).text);
}

/* transformers counts a query's own position in its window, and Megatron-LM those before it. */
static sbp_status add_windows(sbp_launch *l, sbp_error *err)
{
    const sbp_model_facts *m = &l->model;
    sbp_arena *arena = l->arena;
    int64_t window = 0;
    bool all_slide = true;
    char *slides = SBP_NEW(arena, char, 2 * m->layers + 1); /* "1,0,1" */
    for (int64_t layer = 0; layer < m->layers; layer++) {
        int64_t own = m->windows[layer];
        if (own && window && own != window)
            return SBP_BAD_INPUT(err,
                                 "Megatron-LM takes one size of window for all layers; plan again");
        window = sbp_max(window, own);
        all_slide &= own > 0;
        slides[2 * layer] = own ? '1' : '0';
        slides[2 * layer + 1] = layer + 1 < m->layers ? ',' : '\0';
    }
    if (window)
        sbp_launch_add(l, "--window-size", sbp_print(arena, "%" PRId64 ",0", window - 1));
    if (window && !all_slide)
        sbp_launch_add(l, "--window-attn-skip-freq", sbp_print(arena, "[%s]", slides));
    return SBP_OK;
}

static void lack(sbp_launch *l, const char *details)
{
    SBP_DIFFER(l,
               "it gets its defaults for %s, which a plan of an earlier release does not record "
               "(plan again)",
               details);
}

/* Attention is causal without a mask. The data loader's would take a byte for each score. */
static void add_decoder(sbp_launch *l, const char *details)
{
    l->script = "pretrain_gpt.py";
    sbp_launch_add(l, "--no-create-attention-mask-in-dataloader", NULL);
    if (!l->model.has_details)
        lack(l, details);
}

static void add_gpt2(sbp_launch *l)
{
    add_decoder(l, "embd_pdrop and the scale of the scores");
}

static void add_llama(sbp_launch *l)
{
    add_decoder(l, "RoPE and sliding windows");
    sbp_launch_add(l, "--normalization", "RMSNorm");
    if (l->model.rope.type)
        add_rope(l);
    else
        sbp_launch_add(l, "--position-embedding-type", "rope");
}

static void add_bert(sbp_launch *l)
{
    l->script = "examples/bert/pretrain_bert.py";
    SBP_DIFFER(l, "its BERT normalises before each sublayer, and not after");
}

static void add_t5(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    l->script = "examples/t5/pretrain_t5.py";
    sbp_launch_add(l, "--normalization", "RMSNorm");
    sbp_launch_add(l, "--position-embedding-type", "relative");
    SBP_DIFFER(l, "its T5 scales attention's scores%s",
               m->tied ? ", and its tied head has a bias" : "");
    if (m->decoder_layers != m->layers)
        SBP_DIFFER(l, "its decoder has the encoder's %" PRId64 " layers, in place of %" PRId64,
                   m->layers, m->decoder_layers);
    if (!m->has_details) {
        lack(l, "the buckets of relative positions");
        return;
    }
    sbp_launch_add_count(l, "--relative-attention-num-buckets", m->relative_buckets);
    sbp_launch_add_count(l, "--relative-attention-max-distance", m->relative_distance);
}

static sbp_status add_model(sbp_launch *l, sbp_error *err)
{
    static const struct {
        const sbp_architecture *architecture;
        void (*add)(sbp_launch *l);
    } builders[] = {{&sbp_gpt2_architecture, add_gpt2},
                    {&sbp_decoder_architecture, add_llama},
                    {&sbp_bert_architecture, add_bert},
                    {&sbp_t5_architecture, add_t5}};
    const sbp_model_facts *m = &l->model;
    int b = 0;
    while (b < SBP_COUNT(builders) &&
           !(is_known(l->family) && builders[b].architecture == l->family->architecture))
        b++;
    if (b == SBP_COUNT(builders))
        return SBP_BAD_INPUT(err, "model.type is missing or damaged; plan again");
    if (l->family->architecture->has_rope && m->has_details && !m->rope.type)
        return SBP_BAD_INPUT(err, "model.rope is missing; plan again");
    for (int i = 0; i < m->departures.count; i++)
        SBP_DIFFER(l, "it builds the model as it was planned, %s", m->departures.at[i]);
    add_sizes(l);
    builders[b].add(l);
    add_vocabulary(l);
    sbp_launch_add_number(l, "--norm-epsilon", m->epsilon);
    add_activation(l);
    add_biases(l);
    add_dropout(l);
    if (m->initializer_range > 0)
        sbp_launch_add_number(l, "--init-method-std", m->initializer_range);
    if (is(m->attention, "plain"))
        sbp_launch_add(l, "--attention-backend", "unfused");
    return m->windows ? add_windows(l, err) : SBP_OK;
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
    int level = SBP_LEVEL_OF_SCORES;
    for (int layer = 0; layer < l->layers && level <= top; layer++)
        if (sbp_mode_at(level, level_of(&l->pipeline, &l->model, layer)) != l->recompute[layer]) {
            level++;
            layer = -1;
        }
    if (level > top)
        return SBP_BAD_INPUT(err,
                             "Megatron-LM cannot recompute these layers and no others; plan again");
    if (level)
        sbp_launch_add(l, "--recompute-granularity", level > 0 ? "full" : "selective");
    if (level > 0) {
        sbp_launch_add(l, "--recompute-method", level == top ? "uniform" : "block");
        sbp_launch_add_count(l, "--recompute-num-layers", level == top ? 1 : level);
    }
    return SBP_OK;
}

/* A plan keeps its gradients in fp32. FSDP takes that from flags of its own, and can also send them
 * in half precision, as the plan does; it refuses that beside the general flag, which bf16 turns on
 * unless it is told otherwise. */
static void add_precision(sbp_launch *l)
{
    const char *precision = l->model.precision;
    bool is_bf16 = is(precision, "bf16");
    if (!is_bf16 && !is(precision, "fp16"))
        return;
    sbp_launch_add(l, is_bf16 ? "--bf16" : "--fp16", NULL);
    if (l->zero < 2) {
        sbp_launch_add(l, "--accumulate-allreduce-grads-in-fp32", NULL);
        return;
    }
    sbp_launch_add_if(l, is_bf16, "--grad-reduce-in-bf16");
    sbp_launch_add(l, "--megatron-fsdp-main-grads-dtype", "fp32");
    sbp_launch_add(l, "--megatron-fsdp-grad-comm-dtype", precision);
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

static sbp_status launch(sbp_launch *l, sbp_error *err)
{
    SBP_TRY(add_model(l, err));
    /* Before Blackwell, tensor and context parallelism need one queue of kernels. FSDP refuses
     * that. */
    l->variable = (sbp_launch_flag){"CUDA_DEVICE_MAX_CONNECTIONS",
                                    l->zero < 2 && l->tensor * l->context > 1 ? "1" : NULL};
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
    add_pipeline(l);
    sbp_launch_add_if(l, l->zero >= 1, "--use-distributed-optimizer");
    if (l->zero >= 2) {
        sbp_launch_add(l, "--use-megatron-fsdp", NULL);
        sbp_launch_add(l, "--data-parallel-sharding-strategy",
                       l->zero == 2 ? "optim_grads" : "optim_grads_params");
        sbp_launch_add(l, "--ckpt-format", "fsdp_dtensor");
    }
    sbp_launch_add_if(l, l->data * l->context > 1, "--overlap-grad-reduce");
    sbp_launch_add_if(l, l->data * l->context > 1 && l->zero >= 1, "--overlap-param-gather");
    add_precision(l);
    add_building(l);
    return add_recomputation(l, err);
}

const sbp_framework sbp_megatron = {.name = "megatron",
                                    .title = "Megatron-LM",
                                    .runs_only_baselines = true,
                                    .check_request = check_request,
                                    .check = check,
                                    .refuse_meshes = refuse_meshes,
                                    .interleaves = is_gpt,
                                    .most_zero = most_zero,
                                    .level_of = level_of,
                                    .launch = launch};
