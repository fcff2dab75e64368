/* What can be planned, and not run by sbp train. */
#include <string.h>

#include "driver/model/model.h"
#include "models/families/decoder.h"

static const char *of_family(const sbp_model *model, sbp_arena *arena, const sbp_config *config)
{
    const char *advice = "plan it for a framework, with parallel.target";
    if (!model->family->trained_as)
        return sbp_print(arena, "sbp does not train %s yet; %s", model->type, advice);
    if (config->given.text_config || config->given.vision_config)
        return sbp_print(arena, "sbp does not train a multimodal model; %s", advice);
    return NULL;
}

static bool is_positive(const sbp_assignment *given)
{
    double value = 0;
    return given && sbp_quantity_parse(&value, given->value->text, SBP_IN_NUMBER, NULL) == SBP_OK &&
           value > 0;
}

static bool is_unknown(const sbp_rope *rope)
{
    return rope->type && strcmp(rope->type, "unknown") == 0;
}

/* PEFT adds those to the weights, which leaves no input to drop out. */
static bool adapts_experts(const sbp_model *model)
{
    const char *const *targets =
        model->facts.experts.count ? model->facts.names->expert_targets : NULL;
    for (int t = 0; targets && t < 4; t++)
        if (sbp_lora_adapts(&model->lora,
                            sbp_text_of("layers.0.mlp.%s%s", t < 3 ? "experts." : "gate",
                                        t < 3 ? targets[t] : "")
                                .text))
            return true;
    return false;
}

void sbp_find_obstacle(sbp_model *model, sbp_arena *arena, const sbp_config *config)
{
    const sbp_model_facts *m = &model->facts;
    const struct {
        bool holds;
        const char *reason;
    } rows[] = {{model->is_fp8, "fp8 is for other frameworks' runs; set train.precision to bf16"},
                {config->settings.attention,
                 "plain attention is for other frameworks' runs; remove train.attention"},
                {m->is_bidirectional,
                 "without its causal mask a decoder sees its labels; remove model.is_causal"},
                {is_unknown(&m->rope) || is_unknown(&m->local_rope),
                 "sbp does not know this RoPE; check model.rope_scaling and model.rope_parameters"},
                {m->experts.count && is_positive(config->given.router_jitter_noise),
                 "sbp adds no noise to a router; set model.router_jitter_noise to 0"},
                {model->lora.dropout > 0 && adapts_experts(model),
                 "PEFT's adapters of experts and routers take no dropout; remove "
                 "train.lora.dropout, or those targets"}};
    model->obstacle = of_family(model, arena, config);
    for (int r = 0; r < SBP_COUNT(rows) && !model->obstacle; r++)
        if (rows[r].holds)
            model->obstacle = rows[r].reason;
}
