#include "models/model.h"

#include "libsbp/passes/passes.h"

static int add_stack(sbp_builder b, const sbp_model *model)
{
    const sbp_stack stack = {.b = b,
                             .model = &model->transformer,
                             .length = b.batch.source_length,
                             .mask = sbp_build_tokens(&b, "attention_mask", b.batch.source_length)};
    return model->family->architecture->add(&stack);
}

sbp_status sbp_model_build(const sbp_graph **out, sbp_arena *arena, const sbp_model *model,
                           int64_t samples, sbp_error *err)
{
    sbp_builder b = {.arena = sbp_arena_child(arena),
                     .graph = sbp_graph_new(arena),
                     .batch = model->batch,
                     .op_prefix = ""};
    b.batch.samples = samples;
    b.graph->has_kernels = true; /* each op is a kernel of the frameworks that run these models */
    sbp_graph_minimize(b.graph, model->family->architecture->add ? add_stack(b, model)
                                                                 : sbp_t5_add(b, &model->t5));
    sbp_arena_free(b.arena);
    SBP_TRY(sbp_graph_check(b.graph, err));
    sbp_graph_prepare(b.graph);
    *out = b.graph;
    return SBP_OK;
}

static sbp_model_facts facts_of_t5(const sbp_t5 *m)
{
    return (sbp_model_facts){.activation = m->dense_act_fn,
                             .decoder_layers = m->num_decoder_layers,
                             .layers = m->num_layers,
                             .vocabulary = m->vocab_size,
                             .width = m->d_model,
                             .feed_forward = m->d_ff,
                             .heads = m->num_heads,
                             .key_value_heads = m->num_heads,
                             .head_depth = m->d_kv,
                             .gated = m->is_gated_act,
                             .tied = m->tie_word_embeddings,
                             .epsilon = m->layer_norm_epsilon,
                             .dropout = m->dropout_rate,
                             .attention_dropout = m->dropout_rate,
                             .embedding_dropout = m->dropout_rate,
                             .relative_buckets = m->relative_attention_num_buckets,
                             .relative_distance = m->relative_attention_max_distance};
}

static sbp_model_facts facts_of_stack(const sbp_transformer *m,
                                      const sbp_architecture *architecture)
{
    return (sbp_model_facts){.activation = m->activation,
                             .layers = m->layers,
                             .vocabulary = m->vocabulary,
                             .width = m->width,
                             .feed_forward = m->feed_forward,
                             .heads = m->heads,
                             .key_value_heads = m->key_value_heads,
                             .head_depth = m->head_depth,
                             .positions = m->positions,
                             .gated = architecture->is_gated,
                             .tied = m->is_tied,
                             .qkv_bias = m->has_qkv_bias,
                             .output_bias = m->has_output_bias,
                             .feed_forward_bias = m->has_feed_forward_bias,
                             .epsilon = m->epsilon,
                             .dropout = m->residual_dropout,
                             .attention_dropout = m->attention_dropout,
                             .embedding_dropout = m->embedding_dropout,
                             .windows = m->windows};
}

sbp_model_facts sbp_model_facts_of(const sbp_model *model, int64_t accumulation)
{
    const sbp_architecture *architecture = model->family->architecture;
    sbp_model_facts facts = architecture->add ? facts_of_stack(&model->transformer, architecture)
                                              : facts_of_t5(&model->t5);
    facts.has_details = true;
    facts.precision = sbp_dtype_name(model->batch.precision);
    facts.attention = model->batch.is_plain ? "plain" : "fused";
    facts.global_batch = model->batch.samples * accumulation;
    facts.sequence_length = model->batch.source_length;
    facts.target_length = model->batch.target_length;
    return facts;
}
