/* The flags from which Megatron-LM builds a model. What no flag can give is a difference. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "models/families/decoder.h"
#include "planner/frameworks/megatron.h"

static bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
}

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

static void add_mscale(sbp_launch *l, const char *flag, double gain, double factor)
{
    sbp_launch_add_number(l, flag, round((gain - 1) / (0.1 * log(factor)) * 1e9) / 1e9);
}

/* No flag reaches the rest of latent attention's YaRN, which is DeepSeek's. */
static void add_latent_yarn(sbp_launch *l, const sbp_rope *rope)
{
    double of_scores = sqrt(rope->score_gain);
    if (rope->factor > 1) {
        add_mscale(l, "--mscale", of_scores * rope->attention_factor, rope->factor);
        add_mscale(l, "--mscale-all-dim", of_scores, rope->factor);
    }
    if (rope->original_positions != 4096 || rope->beta_fast != 32 || rope->beta_slow != 1)
        SBP_DIFFER(l, "its YaRN for latent attention always has beta_fast 32, beta_slow 1 and "
                      "original_max_position_embeddings 4096");
}

/* Its attention factor is 1 + 0.1 mscale ln(factor), or 1 for a factor up to 1. */
static void add_yarn(sbp_launch *l, const sbp_rope *rope)
{
    sbp_launch_add_number(l, "--rotary-scaling-factor", rope->factor);
    if (l->model.latent.key_rank) {
        add_latent_yarn(l, rope);
        return;
    }
    add_whole(l, "--yarn-original-max-position-embeddings", "original length",
              rope->original_positions);
    sbp_launch_add_number(l, "--yarn-beta-fast", rope->beta_fast);
    sbp_launch_add_number(l, "--yarn-beta-slow", rope->beta_slow);
    sbp_launch_add_if(l, !rope->truncate, "--no-yarn-correction-range-round-to-int");
    if (rope->factor > 1) {
        add_mscale(l, "--mscale", rope->attention_factor, rope->factor);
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
    bool is_yarn = is(rope->type, "yarn");
    if (l->model.latent.key_rank)
        sbp_launch_add(l, "--rope-type", is_yarn ? "yarn" : "rope");
    sbp_launch_add(l, "--position-embedding-type",
                   is_yarn && !l->model.latent.key_rank ? "yarn" : "rope");
    if (l->model.rotary_share > 0 && l->model.rotary_share < 1)
        sbp_launch_add_number(l, "--rotary-percent", l->model.rotary_share);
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
    sbp_launch_add_count(l, "--ffn-hidden-size",
                         m->feed_forward ? m->feed_forward : m->experts.width);
    sbp_launch_add_count(l, "--num-attention-heads", m->heads);
    sbp_launch_add_count(l, "--kv-channels", m->latent.key_rank ? m->value_depth : m->head_depth);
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
        {.activation = "relu2", .flags = {"--squared-relu"}},
        {.instead = "GELU"},
        {.gated = true, .activation = "silu", .flags = {"--swiglu"}},
        {.gated = true,
         .flags = {"--quick-geglu", "--no-bias-gelu-fusion"},
         .instead = "gated quick GELU"},
    };
    const sbp_model_facts *m = &l->model;
    if (m->experts.limit > 0) {
        sbp_launch_add(l, "--quick-geglu", NULL);
        sbp_launch_add(l, "--no-bias-gelu-fusion", NULL);
        sbp_launch_add_number(l, "--glu-linear-offset", 1);
        sbp_launch_add_number(l, "--activation-func-clamp-value", m->experts.limit);
        return;
    }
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
    bool in_feed_forward = m->feed_forward_bias || m->experts.has_biases;
    bool has_biases = m->output_bias || in_feed_forward;
    sbp_launch_add_if(l, !has_biases, "--disable-bias-linear");
    sbp_launch_add_if(l, !has_biases && m->qkv_bias, "--add-qkv-bias");
    if (m->output_bias != in_feed_forward)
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

static bool has_experts(const sbp_layer_spec *layer)
{
    return layer->has_experts;
}

static bool lacks_rope(const sbp_layer_spec *layer)
{
    return !layer->has_rope && layer->mixer != SBP_MIXER_LINEAR;
}

static bool is_linear(const sbp_layer_spec *layer)
{
    return layer->mixer == SBP_MIXER_LINEAR;
}

/* As "[0,1,1]", if any layer is such. Returns whether one is. */
static bool add_pattern(sbp_launch *l, const char *flag, bool (*is_such)(const sbp_layer_spec *))
{
    const sbp_model_facts *m = &l->model;
    char *pattern = SBP_NEW(l->arena, char, 2 * m->layers + 2);
    for (int64_t layer = 0; m->layer && layer < m->layers; layer++) {
        pattern[2 * layer] = layer ? ',' : '[';
        pattern[2 * layer + 1] = is_such(&m->layer[layer]) ? '1' : '0';
    }
    pattern[2 * m->layers] = ']';
    if (strchr(pattern, '1'))
        sbp_launch_add(l, flag, pattern);
    return strchr(pattern, '1');
}

/* transformers averages the balance loss over the layers, and adds it up over a token's choices.
 * Megatron-LM does the opposite. */
static double balance_factor(const sbp_model_facts *m)
{
    int layers = 0;
    for (int64_t layer = 0; layer < m->layers; layer++)
        layers += has_experts(&m->layer[layer]);
    return m->experts.balance_factor * (double)m->experts.top_k / layers;
}

/* Left alone it takes the softmax of the chosen logits, which is to normalise. */
static void add_router(sbp_launch *l)
{
    const sbp_expert_facts *e = &l->model.experts;
    sbp_launch_add_count(l, "--moe-router-topk", e->top_k);
    sbp_launch_add(l, "--moe-router-dtype", "fp32");
    if (e->by_sigmoid)
        sbp_launch_add(l, "--moe-router-score-function", "sigmoid");
    sbp_launch_add_if(l, !e->by_sigmoid && (!e->normalizes || e->top_k == 1),
                      "--moe-router-pre-softmax");
    if (e->top_k == 1 ? e->normalizes : e->by_sigmoid && !e->normalizes)
        SBP_DIFFER(l, "it %s the weights of this router",
                   e->normalizes ? "does not normalise" : "normalises");
    if (e->scale > 0 && e->scale != 1)
        sbp_launch_add_number(l, "--moe-router-topk-scaling-factor", e->scale);
    sbp_launch_add_if(l, e->has_choice_bias, "--moe-router-enable-expert-bias");
    if (e->groups > 1) {
        sbp_launch_add_count(l, "--moe-router-num-groups", e->groups);
        sbp_launch_add_count(l, "--moe-router-group-topk", e->top_groups);
        if (e->top_k / sbp_max(1, e->top_groups) != (e->by_sigmoid ? 2 : 1))
            SBP_DIFFER(l, "it ranks a group of experts by its best %" PRId64,
                       e->top_k / sbp_max(1, e->top_groups));
    }
    sbp_launch_add(l, "--moe-router-load-balancing-type",
                   e->has_balance_loss ? "aux_loss" : "none");
    if (e->has_balance_loss)
        sbp_launch_add_number(l, "--moe-aux-loss-coeff", balance_factor(&l->model));
}

static void add_experts(sbp_launch *l)
{
    const sbp_expert_facts *e = &l->model.experts;
    if (!add_pattern(l, "--moe-layer-freq", has_experts))
        return;
    sbp_launch_add_count(l, "--num-experts", e->count);
    sbp_launch_add_count(l, "--moe-ffn-hidden-size", e->width);
    if (e->shared_width)
        sbp_launch_add_count(l, "--moe-shared-expert-intermediate-size", e->shared_width);
    sbp_launch_add_if(l, e->shared_width && l->family->facts.names->shared_gate,
                      "--moe-shared-expert-gate");
    add_router(l);
}

/* --attention-latent-norm-epsilon is no help: only DeepSeek-V4's attention reads it. */
static void add_latent(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    sbp_launch_add(l, "--multi-latent-attention", NULL);
    if (m->latent.query_rank)
        sbp_launch_add_count(l, "--q-lora-rank", m->latent.query_rank);
    else
        SBP_DIFFER(l, "without q_lora_rank it has one more norm, before the queries' projection");
    sbp_launch_add_count(l, "--kv-lora-rank", m->latent.key_rank);
    sbp_launch_add_count(l, "--qk-head-dim", m->latent.plain_depth);
    sbp_launch_add_count(l, "--qk-pos-emb-head-dim", m->latent.rope_depth);
    sbp_launch_add_count(l, "--v-head-dim", m->value_depth);
    if (m->epsilon != 1e-6)
        SBP_DIFFER(l, "its latents' norms have the other norms' epsilon of %s, in place of 1e-06",
                   sbp_number_text(m->epsilon).text);
}

static void add_mixers(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    sbp_launch_add_if(l, m->qk_norm == SBP_QK_NORM_HEADS || m->latent.key_rank, "--qk-layernorm");
    sbp_launch_add_if(l, m->gates_attention, "--attention-output-gate");
    if (m->has_sinks)
        sbp_launch_add(l, "--softmax-type", "learnable");
    add_pattern(l, "--no-rope-freq", lacks_rope);
    if (m->latent.key_rank)
        add_latent(l);
    if (!add_pattern(l, "--linear-attention-freq", is_linear))
        return;
    sbp_launch_add(l, "--experimental-attention-variant", "gdn");
    sbp_launch_add_count(l, "--linear-conv-kernel-dim", m->linear.taps);
    sbp_launch_add_count(l, "--linear-key-head-dim", m->linear.key_depth);
    sbp_launch_add_count(l, "--linear-value-head-dim", m->linear.value_depth);
    sbp_launch_add_count(l, "--linear-num-key-heads", m->linear.key_heads);
    sbp_launch_add_count(l, "--linear-num-value-heads", m->linear.value_heads);
}

static void add_llama(sbp_launch *l)
{
    add_decoder(l, "RoPE and sliding windows");
    if (!l->model.centers_norms)
        sbp_launch_add(l, "--normalization", "RMSNorm");
    sbp_launch_add_if(l, l->model.gain_offset == 1, "--apply-layernorm-1p");
    add_mixers(l);
    add_experts(l);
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

sbp_status sbp_megatron_add_model(sbp_launch *l, sbp_error *err)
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
    while (b < SBP_COUNT(builders) && builders[b].architecture != l->family->architecture)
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
