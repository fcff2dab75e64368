/* From parallel.target to what the search must keep to. */
#include <string.h>

#include "driver/request.h"
#include "report/plan_file/facts.h"

sbp_status sbp_resolve_target(sbp_plan *plan, const sbp_config *config, sbp_error *err)
{
    sbp_request *request = &plan->request;
    const sbp_model_facts *model = plan->facts;
    if (!sbp_config_is_for_megatron(config))
        return SBP_OK;
    const char *where = sbp_config_where(config, "parallel.target");
    if (!model || sbp_config_model(config) == SBP_FOR_ALBERT)
        return SBP_BAD_INPUT(
            err, "%s: Megatron-LM builds GPT-2, Llama and its kin, BERT and T5, and not this %s",
            where, model ? "model" : "graph");
    if (request->constraints.count || request->strategy == SBP_STRATEGY_RANDOM)
        return SBP_BAD_INPUT(err, "%s: Megatron-LM's layouts are fixed; remove %s", where,
                             !request->constraints.count             ? "strategy random"
                             : request->constraints.at[0].no_reshard ? "parallel.no_reshard"
                                                                     : "the pins");
    bool has_scores = strcmp(model->attention, "plain") == 0;
    if (request->recompute == SBP_RECOMPUTE_SELECTIVE && !has_scores)
        return SBP_BAD_INPUT(
            err,
            "%s: Megatron-LM's selective recomputation replays attention's scores, "
            "which fused attention does not store; use auto, none or full",
            sbp_config_where(config, "parallel.recompute"));
    bool is_gpt = sbp_config_model(config) & (SBP_FOR_GPT2 | SBP_FOR_LLAMA);
    request->target = (sbp_target){.is_megatron = true,
                                   .is_gpt = is_gpt,
                                   .splits_context = is_gpt && !has_scores &&
                                                     strcmp(model->precision, "fp32") != 0,
                                   .has_scores = has_scores,
                                   .encoder_layers = model->decoder_layers ? (int)model->layers : 0,
                                   .heads = model->key_value_heads,
                                   .feed_forward = model->feed_forward,
                                   .samples = model->global_batch,
                                   .lengths = {model->sequence_length, model->target_length}};
    return SBP_OK;
}
