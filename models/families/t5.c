#include "models/families/t5.h"

#include <math.h>

/* Each span leaves a sentinel on both sides, and both sides get an end token. Takes the longest raw
 * text whose inputs fit. */
sbp_t5_spans sbp_t5_spans_for(int64_t source_length, double density, double mean_length)
{
    sbp_t5_spans found = {.targets = 1};
    for (int64_t raw = source_length - 1;; raw++) {
        int64_t hidden = llrint((double)raw * density);
        int64_t spans = sbp_max(hidden > 0, llrint((double)hidden / mean_length));
        if (raw - hidden + spans + 1 > source_length)
            return found;
        found = (sbp_t5_spans){
            .raw = raw, .hidden = hidden, .spans = spans, .targets = hidden + spans + 1};
    }
}

typedef struct {
    sbp_builder base;
    const sbp_t5 *model;
    sbp_dim width, heads_width;
} t5_builder;

/* A sequence on its way through the encoder or the decoder. */
typedef struct {
    const char *name;
    int64_t length, layers;
    bool causal;
    int hidden, mask, bias; /* tensors */
} stack;

static const char *join(const t5_builder *b, const char *module, const char *name)
{
    return sbp_build_name(&b->base, module, name);
}

static int weight(const t5_builder *b, const char *module, sbp_dim rows, sbp_dim columns,
                  double mean, double std)
{
    int tensor = sbp_build_parameter(&b->base, join(b, module, "weight"), rows, columns);
    if (tensor >= 0) {
        b->base.graph->tensors.at[tensor].initial_mean = mean * b->model->initializer_factor;
        b->base.graph->tensors.at[tensor].initial_std = std * b->model->initializer_factor;
    }
    return tensor;
}

/* Drawn with a variance of 1 / `fan`. */
static int matrix(const t5_builder *b, const char *module, sbp_dim rows, sbp_dim columns,
                  double fan)
{
    return weight(b, module, rows, columns, 0, 1 / sqrt(fan));
}

static int linear(const t5_builder *b, const char *name, int x, sbp_dim out, sbp_dim in, double fan)
{
    int y = sbp_build_binary(&b->base, "linear", name, x, matrix(b, name, out, in, fan));
    return sbp_build_adapter(&b->base, name, x, y, out, in);
}

static int dropout(const t5_builder *b, const char *name, int x)
{
    return sbp_build_dropout(&b->base, name, x, b->model->dropout_rate);
}

static int norm(const t5_builder *b, const char *name, int x)
{
    int gain = weight(b, name, b->width, (sbp_dim){0}, 1, 0);
    return SBP_BUILD(&b->base, "rms_norm", name, SBP_FROM(x, gain),
                     .attr = {{"epsilon", b->model->layer_norm_epsilon}});
}

/* (samples, length, d_model) -> (samples, length, heads, d_kv) */
static int project_heads(const t5_builder *b, const char *name, int x, int64_t length, double fan)
{
    int flat = linear(b, name, x, b->heads_width, b->width, fan);
    sbp_shape heads = {4, {b->base.batch.samples, length, b->model->num_heads, b->model->d_kv}};
    return sbp_build_reshape(&b->base, join(b, name, "heads"), flat, heads);
}

/* `x` attends to itself with the stack's position bias, or else to `memory` with none. T5 does not
 * scale the scores: the small initial query weights stand in for that. */
static int attention(const t5_builder *b, const char *module, int x, const stack *s,
                     const stack *memory)
{
    const stack *source = memory ? memory : s;
    int context = memory ? memory->hidden : x;
    double d_model = (double)b->model->d_model;
    int q = project_heads(b, join(b, module, "q"), x, s->length, d_model * (double)b->model->d_kv);
    int k = project_heads(b, join(b, module, "k"), context, source->length, d_model);
    int v = project_heads(b, join(b, module, "v"), context, source->length, d_model);
    const sbp_attention_spec spec = {
        .q = q,
        .k = k,
        .v = v,
        .q_segments = s->mask,
        .k_segments = source->mask,
        .bias = memory ? -1 : s->bias,
        .causal = !memory && s->causal,
        .dropout = b->model->dropout_rate,
        .scale = 1,
    };
    int heads = sbp_build_attention(&b->base, join(b, module, "attention"), spec);
    sbp_dim inner = b->heads_width;
    int flat = sbp_build_reshape(&b->base, join(b, module, "merge"), heads,
                                 (sbp_shape){3, {b->base.batch.samples, s->length, inner.extent}});
    return linear(b, join(b, module, "o"), flat, b->width, inner, (double)inner.extent);
}

static int feed_forward(const t5_builder *b, const char *module, int x)
{
    const sbp_t5 *m = b->model;
    sbp_dim wide = {m->d_ff, SBP_ROLE_FEED_FORWARD};
    const char *first = join(b, module, m->is_gated_act ? "wi_0" : "wi");
    int h = linear(b, first, x, wide, b->width, (double)m->d_model);
    /* Both products come first, so that the elementwise ops follow each other. */
    int gate = m->is_gated_act
                   ? linear(b, join(b, module, "wi_1"), x, wide, b->width, (double)m->d_model)
                   : -1;
    h = sbp_build_unary(&b->base, m->dense_act_fn, join(b, module, "act"), h);
    if (m->is_gated_act)
        h = sbp_build_binary(&b->base, "mul", join(b, module, "gate"), h, gate);
    h = dropout(b, join(b, module, "dropout"), h);
    return linear(b, join(b, module, "wo"), h, b->width, wide, (double)m->d_ff);
}

/* From a block's table. But in umT5 only the first has one, and every block uses the result. */
static int position_bias(const t5_builder *b, const stack *s, int index)
{
    const sbp_t5 *m = b->model;
    const char *module =
        sbp_print(b->base.arena, "%s.block.%d.layer.0.SelfAttention", s->name, index);
    int table = matrix(b, join(b, module, "relative_attention_bias"),
                       (sbp_dim){m->relative_attention_num_buckets, SBP_ROLE_NONE},
                       (sbp_dim){m->num_heads, SBP_ROLE_HEADS}, (double)m->d_model);
    return SBP_BUILD(&b->base, "relative_bias", join(b, module, "position_bias"), SBP_FROM(table),
                     .to = &(sbp_shape){2, {m->num_heads, 2 * s->length - 1}},
                     .attr = {{"bidirectional", !s->causal},
                              {"max_distance", (double)m->relative_attention_max_distance}});
}

static void block(const t5_builder *b, stack *s, int index, const stack *memory)
{
    int sublayers = memory ? 3 : 2;
    int first_op = b->base.graph->ops.count;
    if (b->model->has_bias_in_each_layer)
        s->bias = position_bias(b, s, index);
    for (int i = 0; i < sublayers; i++) {
        const char *layer = sbp_print(b->base.arena, "%s.block.%d.layer.%d", s->name, index, i);
        int x = norm(b, join(b, layer, "layer_norm"), s->hidden);
        if (i == 0)
            x = attention(b, join(b, layer, "SelfAttention"), x, s, NULL);
        else if (i < sublayers - 1)
            x = attention(b, join(b, layer, "EncDecAttention"), x, s, memory);
        else
            x = feed_forward(b, join(b, layer, "DenseReluDense"), x);
        x = dropout(b, join(b, layer, "dropout"), x);
        s->hidden = sbp_build_binary(&b->base, "add", join(b, layer, "residual"), s->hidden, x);
    }
    sbp_graph_end_layer(b->base.graph, first_op);
}

static void run_stack(const t5_builder *b, stack *s, int ids, int embeddings, const stack *memory)
{
    if (!b->model->has_bias_in_each_layer)
        s->bias = position_bias(b, s, 0);
    s->hidden =
        sbp_build_binary(&b->base, "embedding", join(b, s->name, "embed_tokens"), ids, embeddings);
    s->hidden = dropout(b, join(b, s->name, "embed_dropout"), s->hidden);
    for (int i = 0; i < s->layers; i++)
        block(b, s, i, memory);
    s->hidden = norm(b, join(b, s->name, "final_layer_norm"), s->hidden);
    s->hidden = dropout(b, join(b, s->name, "dropout"), s->hidden);
}

int sbp_t5_add(sbp_builder base, const sbp_t5 *model)
{
    const t5_builder b = {
        .base = base,
        .model = model,
        .width = {model->d_model, SBP_ROLE_NONE},
        .heads_width = {model->num_heads * model->d_kv, SBP_ROLE_HEADS},
    };
    sbp_dim vocabulary = {model->vocab_size, SBP_ROLE_VOCABULARY};
    int embeddings = matrix(&b, "shared", vocabulary, b.width, 1);

    stack encoder = {
        .name = "encoder", .length = base.batch.source_length, .layers = model->num_layers};
    encoder.mask = sbp_build_tokens(&b.base, "attention_mask", encoder.length);
    run_stack(&b, &encoder, sbp_build_tokens(&b.base, "input_ids", encoder.length), embeddings,
              NULL);

    stack decoder = {.name = "decoder",
                     .length = base.batch.target_length,
                     .layers = model->num_decoder_layers,
                     .causal = true};
    decoder.mask = sbp_build_tokens(&b.base, "decoder_attention_mask", decoder.length);
    run_stack(&b, &decoder, sbp_build_tokens(&b.base, "decoder_input_ids", decoder.length),
              embeddings, &encoder);

    int x = decoder.hidden;
    if (model->scale_decoder_outputs)
        x = SBP_BUILD(&b.base, "scale", "decoder.scale", SBP_FROM(x),
                      .attr = {{"factor", 1 / sqrt((double)model->d_model)}});
    int head =
        model->tie_word_embeddings ? embeddings : matrix(&b, "lm_head", vocabulary, b.width, 1);
    int logits = sbp_build_binary(&b.base, "linear", "lm_head", x, head);
    x = sbp_build_head_adapter(&b.base, "lm_head", x, logits, vocabulary, b.width);
    int labels = sbp_build_tokens(&b.base, "labels", decoder.length);
    return sbp_build_loss(&b.base, "loss", x, labels, "label_count");
}
