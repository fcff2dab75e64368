/* What a PyTorch module has beyond a model file: roles, and micro-batches of any size. */
#include <inttypes.h>

#include "driver/model/model.h"
#include "libsbp/passes/passes.h"

static sbp_words rule_texts(sbp_arena *arena, const sbp_config *config)
{
    const sbp_assignments entries = sbp_config_entries(arena, config, SBP_KEY(rules));
    sbp_words words = {0};
    for (const sbp_assignment *entry = entries.at; entry < SBP_END(entries); entry++) {
        *SBP_PUSH(arena, words) = sbp_name_copy(arena, entry->entry);
        *SBP_PUSH(arena, words) = sbp_name_copy(arena, entry->value->text);
    }
    return words;
}

/* Of the parameters; NULL if they have several. */
static const char *common_type(const sbp_graph *graph)
{
    const sbp_tensor *first = NULL;
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++) {
        if (t->kind != SBP_TENSOR_PARAMETER)
            continue;
        if (first && t->dtype != first->dtype)
            return NULL;
        first = t;
    }
    return first ? sbp_dtype_name(first->dtype) : NULL;
}

/* The example's size, in a model that has no other. */
static sbp_status keep_samples(sbp_request *request, const sbp_model *model,
                               const sbp_config *config, const char *why, sbp_error *err)
{
    int64_t samples = sbp_max(1, sbp_graph_samples(model->graph));
    int64_t all = model->facts.global_batch;
    if (all % samples != 0 || all / samples > SBP_MAX_ACCUMULATION ||
        (config->given.accumulation && all / samples != request->accumulation))
        return SBP_BAD_INPUT(err,
                             "%s: the micro-batch must stay that of the inputs, %" PRId64
                             " samples (%s); give inputs of another size, or remove the key",
                             SBP_WHERE(config, global_batch), samples, why);
    request->accumulation = all / samples;
    return SBP_OK;
}

sbp_status sbp_resolve_module(sbp_request *request, sbp_model *model, sbp_arena *arena,
                              const sbp_config *config, sbp_error *err)
{
    int64_t *count = &request->accumulation;
    int64_t all = SBP_GIVEN_OR(config, global_batch, sbp_graph_samples(model->graph) * *count);
    sbp_error refusal;
    model->rules = rule_texts(arena, config);
    model->facts.global_batch = all;
    model->facts.precision = common_type(model->graph);
    if (!config->given.global_batch && !config->given.micro_batch)
        return SBP_OK;
    if (all % *count != 0)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " samples do not make %" PRId64
                             " equal micro-batches; set train.accumulation to %s",
                             SBP_WHERE(config, global_batch), all, *count,
                             sbp_divisors_text(all, 1).text);
    const sbp_graph *graph = NULL;
    if (sbp_model_build(&graph, arena, model, 1, &refusal) != SBP_OK ||
        sbp_model_build(&graph, arena, model, all / *count, &refusal) != SBP_OK)
        return keep_samples(request, model, config, refusal.message, err);
    model->graph = graph;
    model->is_resizable = true;
    return SBP_OK;
}
