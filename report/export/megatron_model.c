/* The flags with which Megatron-LM builds a plan's model. What no flag can give is a difference. */
#include <inttypes.h>
#include <string.h>

#include "report/export/megatron.h"

static bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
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
    sbp_arena *arena = l->export->arena;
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
    l->learns_positions = true;
}

static void add_llama(sbp_launch *l)
{
    add_decoder(l, "RoPE and sliding windows");
    sbp_launch_add(l, "--normalization", "RMSNorm");
    if (l->model.rope.type)
        sbp_launch_add_rope(l);
    else
        sbp_launch_add(l, "--position-embedding-type", "rope");
}

static void add_bert(sbp_launch *l)
{
    l->script = "examples/bert/pretrain_bert.py";
    l->learns_positions = true;
    SBP_DIFFER(l, "its BERT normalises before each sublayer, and not after");
}

static void add_t5(sbp_launch *l)
{
    const sbp_model_facts *m = &l->model;
    l->script = "examples/t5/pretrain_t5.py";
    l->learns_positions = true;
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

sbp_status sbp_launch_add_model(sbp_launch *l, sbp_error *err)
{
    static const struct {
        const char *type;
        void (*add)(sbp_launch *l);
    } families[] = {{"gpt2", add_gpt2},   {"llama", add_llama}, {"mistral", add_llama},
                    {"qwen2", add_llama}, {"bert", add_bert},   {"t5", add_t5},
                    {"mt5", add_t5}};
    const sbp_model_facts *m = &l->model;
    const char *type = sbp_saved_plan_text(l->export->plan, "model", "type");
    int f = 0;
    while (f < SBP_COUNT(families) && !is(families[f].type, type))
        f++;
    if (f == SBP_COUNT(families))
        return SBP_BAD_INPUT(err, "model.type is missing or damaged; plan again");
    if (families[f].add == add_llama && m->has_details && !m->rope.type)
        return SBP_BAD_INPUT(err, "model.rope is missing; plan again");
    for (int i = 0; i < m->departures.count; i++)
        SBP_DIFFER(l, "it builds the model as it was planned, %s", m->departures.at[i]);
    add_sizes(l);
    families[f].add(l);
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
