/* Which parameters are trained, and in what precision their products run. */
#include <string.h>
#include <strings.h>

#include "driver/model/model.h"
#include "libsbp/passes/passes.h"
#include "models/families/decoder.h"
#include "planner/layouts/constraints.h"

static sbp_words words_of(sbp_arena *arena, const sbp_assignment *list)
{
    const sbp_assignments items = sbp_globs_of(arena, list);
    sbp_words words = {0};
    for (int i = 0; i < items.count; i++)
        *SBP_PUSH(arena, words) = sbp_print(arena, "%s", items.at[i].text);
    return words;
}

sbp_status sbp_resolve_finetuning(sbp_model *model, sbp_arena *arena, const sbp_config *config,
                                  sbp_error *err)
{
    const sbp_by_key *given = &config->given;
    const sbp_assignment *const others[] = {given->lora_targets, given->lora_alpha,
                                            given->lora_dropout, given->lora_weights};
    for (int k = 0; k < SBP_COUNT(others) && !given->lora_rank; k++)
        if (others[k])
            return SBP_BAD_INPUT(err, "%s: train.lora needs a rank; set train.lora.rank, as to 16",
                                 others[k]->where);
    if (given->lora_rank && !config->family && config->model)
        return SBP_BAD_INPUT(err,
                             "%s: sbp adds adapters only to a built-in model; export the graph "
                             "with its own, and name its other parameters in train.frozen",
                             given->lora_rank->where);
    double rank = (double)config->settings.lora_rank;
    model->lora = (sbp_lora){.rank = config->settings.lora_rank,
                             .alpha = SBP_GIVEN_OR(config, lora_alpha, rank),
                             .dropout = config->settings.lora_dropout,
                             .targets = words_of(arena, given->lora_targets)};
    sbp_words *targets = &model->lora.targets;
    if (given->lora_targets && !targets->count)
        return SBP_BAD_INPUT(err,
                             "%s: train.lora.targets is empty; name some modules, or remove it",
                             given->lora_targets->where);
    model->lora.adapts_all = targets->count == 1 && strcasecmp(targets->at[0], "all-linear") == 0;
    if (model->lora.adapts_all)
        targets->count = 0;
    model->frozen = words_of(arena, given->frozen);
    model->is_fp8 = config->settings.precision == SBP_PRECISION_FP8;
    return SBP_OK;
}

static bool has_parameter(const sbp_graph *graph, const char *ending)
{
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (t->kind == SBP_TENSOR_PARAMETER && sbp_lora_names(ending, t->name))
            return true;
    return false;
}

static const char *const *expert_targets(const sbp_model *model)
{
    return model->facts.names ? model->facts.names->expert_targets : NULL;
}

static bool is_adapted(const sbp_model *model, sbp_arena *arena, const char *target)
{
    const char *const *aliases = expert_targets(model);
    for (int a = 0; aliases && a < 3; a++)
        if (sbp_lora_names(aliases[a], target) &&
            has_parameter(model->graph, a < 2 ? "experts.gate_up_proj.lora_A.weight"
                                              : "experts.down_proj.lora_A.weight"))
            return true;
    return has_parameter(model->graph, sbp_print(arena, "%s.lora_A.weight", target));
}

/* The last parts of the names of the layers' linear modules. */
static const char *list_modules(const sbp_model *model, sbp_arena *arena)
{
    const sbp_graph *graph = model->graph;
    const char *const *aliases = sbp_graph_experts(graph) ? expert_targets(model) : NULL;
    sbp_map seen = {.arena = arena};
    const char *list = "";
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++) {
        if (op->layer < 0 || op->def->unit != SBP_UNIT_MATMUL || sbp_is_experts_op(graph, op))
            continue;
        const sbp_tensor *weight = &graph->tensors.at[op->tensor[1]];
        const char *name = strrchr(op->name, '.') + 1;
        void **slot = sbp_name_slot(&seen, name);
        if (weight->kind == SBP_TENSOR_PARAMETER && !weight->stays_precise && !*slot)
            list = sbp_join(arena, list, ", ", name);
        *slot = &seen;
    }
    for (int a = 0; aliases && a < 3; a++)
        if (!*sbp_name_slot(&seen, aliases[a]))
            list = sbp_join(arena, list, ", ", aliases[a]);
    return list;
}

/* PEFT passes over a target that the model lacks, unless it lacks them all. */
static sbp_status check_targets(const sbp_model *model, sbp_warnings *warnings, sbp_arena *arena,
                                const char *where, sbp_error *err)
{
    const sbp_words *targets = &model->lora.targets;
    const char *lacking = "";
    int found = 0;
    for (int t = 0; t < targets->count; t++) {
        const char *target = targets->at[t];
        if (is_adapted(model, arena, target))
            found++;
        else if (has_parameter(model->graph, sbp_print(arena, "%s.weight", target)))
            return SBP_BAD_INPUT(
                err, "%s: %s is no linear module, and sbp adapts only those; use some of %s", where,
                target, list_modules(model, arena));
        else
            lacking = sbp_join(arena, lacking, ", ", target);
    }
    if (*lacking && !found)
        return SBP_BAD_INPUT(err, "%s: the model has no module %s; its layers have %s", where,
                             lacking, list_modules(model, arena));
    if (*lacking)
        sbp_warn(warnings,
                 "%s: the model has no module %s, so that gets no adapter; its layers have %s",
                 where, lacking, list_modules(model, arena));
    return SBP_OK;
}

static sbp_status check_frozen(const sbp_model *model, sbp_warnings *warnings, sbp_arena *arena,
                               const sbp_assignment *frozen, sbp_error *err)
{
    sbp_graph *copy = sbp_graph_copy(arena, model->graph);
    for (int i = 0; i < model->frozen.count; i++)
        if (!sbp_graph_freeze(copy, model->frozen.at[i]))
            return sbp_glob_refuse(copy, model->frozen.at[i], frozen->where, err);
    if (model->graph->loss < 0)
        sbp_warn_ignored(warnings, frozen, "sbp adds no backward pass or optimizer to this graph");
    else if (!sbp_graph_trainable_count(model->graph))
        return SBP_BAD_INPUT(err, "%s: train.frozen leaves no parameter to train; remove a glob",
                             frozen->where);
    return SBP_OK;
}

sbp_status sbp_freeze_own_graph(sbp_model *model, sbp_graph *graph, sbp_warnings *warnings,
                                const sbp_config *config, sbp_error *err)
{
    const sbp_assignment *frozen = config->given.frozen;
    model->frozen = words_of(graph->arena, frozen);
    for (int i = 0; i < model->frozen.count; i++)
        sbp_graph_freeze(graph, model->frozen.at[i]);
    return frozen ? check_frozen(model, warnings, graph->arena, frozen, err) : SBP_OK;
}

static bool has_fp8(const sbp_graph *graph)
{
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        if (op->is_fp8)
            return true;
    return false;
}

sbp_status sbp_check_finetuning(const sbp_model *model, sbp_warnings *warnings, sbp_arena *scratch,
                                const sbp_config *config, sbp_error *err)
{
    SBP_TRY(check_targets(model, warnings, scratch, SBP_WHERE(config, lora_targets), err));
    if (config->given.frozen)
        SBP_TRY(check_frozen(model, warnings, scratch, config->given.frozen, err));
    if (model->is_fp8 && !has_fp8(model->graph))
        sbp_warn(warnings,
                 "%s: no product runs in fp8, which is for the layers' weights whose sizes are "
                 "multiples of 16; this plan is in bf16",
                 SBP_WHERE(config, precision));
    bool has_key = model->family || model->is_module;
    if (!sbp_graph_experts(model->graph) || !has_key)
        sbp_warn_ignored(warnings, config->given.expert_imbalance,
                         has_key ? "the model has no experts"
                                 : "a graph has it as an attribute of route");
    return SBP_OK;
}
