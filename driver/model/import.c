/* From a config to the graph of its model file, or to the one that it writes out. */
#include <string.h>

#include "driver/model/written.h"
#include "driver/request.h"
#include "libsbp/passes/passes.h"

/* TensorFlow calls a node's first output both "x" and "x:0". */
static const char *tensor_name(sbp_arena *arena, const sbp_model_file *file, const char *name)
{
    bool has_index = file->guesses_outputs && sbp_path_ends_with(name, ":0");
    return has_index ? sbp_print(arena, "%.*s", (int)strlen(name) - 2, name) : name;
}

static sbp_status read_options(sbp_import_options *o, sbp_arena *arena, const sbp_config *config,
                               const sbp_model_file *file, sbp_error *err)
{
    const sbp_settings inputs = sbp_config_entries(arena, config, "model.inputs");
    const sbp_settings outputs = sbp_config_globs(arena, config, "model.outputs");
    const sbp_setting *loss = sbp_config_get(config, "model.loss");
    for (int i = 0; i < inputs.count; i++) {
        const sbp_setting *entry = &inputs.at[i];
        sbp_given_input *given = SBP_PUSH(arena, o->inputs);
        *given = (sbp_given_input){.name = tensor_name(arena, file, entry->entry),
                                   .where = entry->where};
        SBP_TRY(sbp_entry_shape(&given->shape, arena, entry, err));
        given->is_number = entry->value->kind == SBP_VALUE_SCALAR && given->shape.dims == 1;
    }
    for (int i = 0; i < outputs.count; i++)
        *SBP_PUSH(arena, o->outputs) = tensor_name(arena, file, outputs.at[i].text);
    o->outputs_where = sbp_config_where(config, "model.outputs");
    o->trains = sbp_config_integer(config, "model.training", loss != NULL);
    o->loss = loss && o->trains ? tensor_name(arena, file, loss->text) : NULL;
    o->training_where = sbp_config_where(config, o->loss ? "model.loss" : "model.training");
    return SBP_OK;
}

static sbp_status check_keys(const sbp_config *config, const sbp_setting *from, sbp_error *err)
{
    const char *const others[] = {"model.model_type", "model.vocab_size",
                                  "model.tie_word_embeddings", from ? "model.graph" : NULL,
                                  "model.parameters"};
    for (int k = 0; k < SBP_COUNT(others) && others[k]; k++)
        if (sbp_config_get(config, others[k]))
            return SBP_BAD_INPUT(err, "%s: %s is for another model than %s; keep one of them",
                                 sbp_config_where(config, others[k]), others[k],
                                 from ? from->text : "model.graph");
    return SBP_OK;
}

static void warn_of_unused_rules(sbp_plan *plan, const sbp_config *config, const sbp_map *rules)
{
    const sbp_graph *graph = plan->request.graph;
    const sbp_settings entries = sbp_config_entries(rules->arena, config, "model.rules");
    for (int i = 0; i < entries.count; i++) {
        const sbp_op_def *def =
            sbp_map_find(rules, entries.at[i].entry, strlen(entries.at[i].entry));
        bool is_used = false;
        for (int o = 0; o < graph->ops.count && !is_used; o++)
            is_used = graph->ops.at[o].def == def;
        if (!is_used)
            sbp_plan_warn(
                plan,
                sbp_print(plan->arena,
                          "%s: the rule for %s is ignored: no op that needs one has that type",
                          entries.at[i].where, def->name));
    }
}

static void warn_of_ignored(sbp_plan *plan, const sbp_config *config, bool updates)
{
    static const char *const of_batches[] = {"train.global_batch", "train.sequence_length",
                                             "train.target_length", "data.batch"};
    for (int k = 0; k < SBP_COUNT(of_batches); k++)
        sbp_plan_warn_if_set(plan, config, of_batches[k],
                             "model.inputs has the shapes of one micro-batch");
    sbp_plan_warn_if_set(plan, config, "train.attention", "the graph settles it");
    if (updates)
        sbp_plan_warn_if_set(
            plan, config, "model.training",
            "the graph updates its own weights; for inference, name its results in model.outputs");
    if (plan->request.graph->loss < 0)
        sbp_plan_warn_if_set(plan, config, "model.loss", "model.training is false");
    else if (sbp_config_get(config, "model.loss"))
        sbp_plan_warn_if_set(plan, config, "model.outputs", "a step computes only model.loss");
}

sbp_status sbp_resolve_import(sbp_plan *plan, const sbp_config *config, sbp_dtype precision,
                              sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(plan->arena);
    const sbp_setting *from = sbp_config_get(config, "model.from");
    sbp_import_options options = {.precision = precision, .rules.arena = scratch};
    sbp_import *import = SBP_NEW(plan->arena, sbp_import, 1);
    sbp_model_file written;
    const sbp_model_file *file = from && from->model_file ? from->model_file : &written;
    SBP_TRY(check_keys(config, file == &written ? NULL : from, err));
    SBP_TRY(sbp_written_rules(&options.rules, plan->arena, config, err));
    if (file == &written)
        SBP_TRY(sbp_written_graph(&written, scratch, config, &options.rules, err));
    options.has_precision = file->is_typed || sbp_config_get(config, "train.precision");
    SBP_TRY(read_options(&options, scratch, config, file, err));
    SBP_TRY(sbp_import_graph(import, plan->arena, file, &options, err));
    sbp_graph_fuse(import->graph);
    if (!import->updates) /* a stage would have to hold a layer's forward and its backward ops */
        sbp_graph_find_layers(import->graph);
    plan->import = import;
    plan->request.graph = import->graph;
    plan->model = file->format;
    plan->warnings = sbp_print(plan->arena, "%s%s", plan->warnings, import->warnings);
    warn_of_unused_rules(plan, config, &options.rules);
    warn_of_ignored(plan, config, import->updates);
    sbp_arena_free(scratch);
    return SBP_OK;
}

static void warn_of_unknown(sbp_plan *plan, sbp_arena *scratch, const sbp_op *first)
{
    const sbp_graph *graph = plan->request.graph;
    const sbp_schedule *schedule = &plan->schedule;
    bool *is_operand = SBP_NEW(scratch, bool, graph->tensors.count);
    const sbp_origin *last = NULL;
    double kernels_ns = 0;
    double reshards_ns = 0;
    int nodes = 0;
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        if (op->def != first->def)
            continue;
        for (int i = 0; i < op->rule->operands; i++)
            is_operand[op->tensor[i]] = true;
        kernels_ns += (double)schedule->op_ns[o];
        nodes += op->origin != last;
        last = op->origin;
    }
    for (int m = 0; m < schedule->moves.count; m++)
        if (is_operand[schedule->moves.at[m].tensor])
            reshards_ns +=
                (double)schedule->moves.at[m].count * (double)schedule->moves.at[m].route->ns;
    sbp_plan_warn(
        plan,
        sbp_print(
            plan->arena,
            "%s is unknown, so it runs replicated (%d node%s, such as %s). That costs at least %s "
            "a "
            "step, and %s to reshard its tensors; its rule in model.rules would let it be split",
            first->def->name, nodes, nodes == 1 ? "" : "s", first->origin->name,
            sbp_duration_text(kernels_ns).text, sbp_duration_text(reshards_ns).text));
}

void sbp_plan_warn_of_unknown_ops(sbp_plan *plan)
{
    sbp_arena *scratch = sbp_arena_child(plan->arena);
    const sbp_graph *graph = plan->request.graph;
    sbp_map seen = {.arena = scratch};
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        void **is_seen = sbp_op_is_unknown(op->def)
                             ? sbp_map_slot(&seen, op->def->name, strlen(op->def->name))
                             : NULL;
        if (is_seen && !*is_seen)
            warn_of_unknown(*is_seen = plan, scratch, op);
    }
    sbp_arena_free(scratch);
}
