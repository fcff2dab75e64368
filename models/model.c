#include "models/model.h"

#include <string.h>

#include "libsbp/passes/passes.h"

static int add_stack(sbp_builder b, const sbp_model *model)
{
    const sbp_stack stack = {
        .b = b,
        .model = &model->facts,
        .width = {model->facts.width, SBP_ROLE_NONE},
        .feed_forward = {model->facts.feed_forward, SBP_ROLE_FEED_FORWARD},
        .vocabulary = {model->facts.vocabulary, SBP_ROLE_VOCABULARY},
        .length = b.batch.source_length,
        .mask = sbp_build_tokens(&b, "attention_mask", b.batch.source_length),
    };
    return model->family->architecture->add(&stack);
}

sbp_status sbp_model_build(const sbp_graph **out, sbp_arena *arena, const sbp_model *model,
                           int64_t samples, sbp_error *err)
{
    if (model->is_module)
        return sbp_graph_resample((sbp_graph **)out, arena, model->import->graph, samples, err);
    sbp_builder b = {.arena = sbp_arena_child(arena),
                     .graph = sbp_graph_new(arena),
                     .batch = model->batch,
                     .z_loss = model->z_loss,
                     .lora = &model->lora,
                     .op_prefix = ""};
    b.batch.samples = samples;
    b.graph->has_kernels = true; /* each op is a kernel of the frameworks that run these models */
    b.graph->has_scores = model->batch.is_plain;
    b.graph->tiles_logits = model->family->architecture->is_decoder_only;
    sbp_graph_minimize(b.graph, model->family->architecture->add ? add_stack(b, model)
                                                                 : sbp_t5_add(b, &model->t5));
    sbp_arena_free(b.arena);
    SBP_TRY(sbp_graph_check(b.graph, err));
    sbp_graph_prepare(b.graph);
    sbp_model_finish(b.graph, model);
    sbp_model_set_initial(b.graph, model);
    *out = b.graph;
    return SBP_OK;
}

int64_t sbp_model_most_samples(const sbp_model *model)
{
    const sbp_model_facts *m = &model->facts;
    double each = (double)m->sequence_length * (double)m->experts.count *
                  (double)sbp_max(m->width, 2 * m->experts.width);
    return m->experts.count ? (int64_t)fmax(1, 0x1p48 / each) : INT64_MAX;
}

static const sbp_implementation *implementation_of(const sbp_model *model, const sbp_op *op)
{
    const char *dot = strrchr(op->name, '.');
    for (const sbp_implementation *row = model->implementations; row->op; row++)
        if (strcmp(row->op, op->def->name) == 0 &&
            (!row->module || strcmp(row->module, dot ? dot + 1 : op->name) == 0) &&
            (!row->families ||
             (model->family && sbp_family_is_among(model->family, row->families))))
            return row;
    return NULL;
}

void sbp_model_finish(sbp_graph *graph, const sbp_model *model)
{
    for (sbp_tensor *t = graph->tensors.at; model->lora.rank && t < SBP_END(graph->tensors); t++)
        t->is_frozen = t->kind == SBP_TENSOR_PARAMETER && !sbp_model_adds(model, t);
    for (int i = 0; i < model->frozen.count; i++)
        sbp_graph_freeze(graph, model->frozen.at[i]);
    if (model->is_fp8)
        sbp_graph_use_fp8(graph);
    bool is_implemented = model->implementations && (model->family || model->is_module);
    for (sbp_op *op = graph->ops.at; is_implemented && op < SBP_END(graph->ops); op++)
        if (!op->implementation)
            op->implementation = implementation_of(model, op);
}

sbp_model_facts sbp_facts_of_t5(const sbp_t5 *m)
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
