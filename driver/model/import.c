/* From a config to the graph of its model file, or to the one that it writes out. */
#include <string.h>

#include "driver/model/model.h"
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
    const sbp_assignments inputs = sbp_config_entries(arena, config, SBP_KEY(inputs));
    const sbp_assignments outputs = sbp_globs_of(arena, config->given.outputs);
    const sbp_assignment *loss = config->given.loss;
    for (int i = 0; i < inputs.count; i++) {
        const sbp_assignment *entry = &inputs.at[i];
        sbp_given_input *given = SBP_PUSH(arena, o->inputs);
        *given = (sbp_given_input){.name = tensor_name(arena, file, entry->entry),
                                   .where = entry->where};
        SBP_TRY(sbp_entry_shape(&given->shape, arena, entry, err));
        given->is_number = entry->value->kind == SBP_VALUE_SCALAR && given->shape.dims == 1;
    }
    for (int i = 0; i < outputs.count; i++)
        *SBP_PUSH(arena, o->outputs) = tensor_name(arena, file, outputs.at[i].text);
    o->outputs_where = SBP_WHERE(config, outputs);
    o->trains = SBP_GIVEN_OR(config, training, loss != NULL);
    o->loss = loss && o->trains ? tensor_name(arena, file, loss->text) : NULL;
    o->training_where = o->loss ? loss->where : SBP_WHERE(config, training);
    return SBP_OK;
}

static sbp_status check_keys(const sbp_config *config, const sbp_assignment *from, sbp_error *err)
{
    const sbp_by_key *given = &config->given;
    const sbp_assignment *const others[] = {given->model_type, given->vocab_size,
                                            given->tie_word_embeddings, from ? given->graph : NULL,
                                            from ? given->parameters : NULL};
    for (int k = 0; k < SBP_COUNT(others); k++)
        if (others[k])
            return SBP_BAD_INPUT(err, "%s: %s is for another model than %s; keep one of them",
                                 others[k]->where, others[k]->key->name,
                                 from ? from->text : "model.graph");
    return SBP_OK;
}

static void warn_of_unused_rules(sbp_warnings *warnings, const sbp_config *config,
                                 const sbp_graph *graph, const sbp_map *rules)
{
    const sbp_assignments entries = sbp_config_entries(rules->arena, config, SBP_KEY(rules));
    for (int i = 0; i < entries.count; i++) {
        const sbp_op_def *def = sbp_name_find(rules, entries.at[i].entry);
        bool is_used = false;
        for (int o = 0; o < graph->ops.count && !is_used; o++)
            is_used = graph->ops.at[o].def == def;
        if (!is_used)
            sbp_warn(warnings, "%s: the rule for %s is ignored: no op that needs one has that type",
                     entries.at[i].where, def->name);
    }
}

static void warn_of_ignored(sbp_warnings *warnings, const sbp_by_key *given, const sbp_model *model)
{
    const sbp_graph *graph = model->graph;
    const sbp_assignment *const of_batches[] = {given->sequence_length, given->target_length,
                                                given->batch_file,
                                                model->is_module ? NULL : given->global_batch,
                                                model->is_module ? NULL : given->micro_batch};
    const sbp_assignment *const of_files[] = {given->inputs, given->outputs, given->loss,
                                              given->training};
    for (int k = 0; k < SBP_COUNT(of_batches); k++)
        sbp_warn_ignored(warnings, of_batches[k],
                         model->is_module ? "the inputs have the shapes"
                                          : "model.inputs has the shapes of one micro-batch");
    for (int k = 0; k < SBP_COUNT(of_files) && model->is_module; k++)
        sbp_warn_ignored(warnings, of_files[k], "the module and its inputs settle it");
    sbp_warn_ignored(warnings, given->attention, "the graph settles it");
    if (model->is_module)
        return;
    if (graph->updates)
        sbp_warn_ignored(
            warnings, given->training,
            "the graph updates its own weights; for inference, name its results in model.outputs");
    if (graph->loss < 0)
        sbp_warn_ignored(warnings, given->loss, "model.training is false");
    else if (given->loss)
        sbp_warn_ignored(warnings, given->outputs, "a step computes only model.loss");
}

sbp_status sbp_resolve_import(sbp_model *out, sbp_warnings *warnings, sbp_arena *arena,
                              const sbp_config *config, sbp_dtype precision, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    const sbp_assignment *from = config->given.model_from;
    sbp_import_options options = {.precision = precision,
                                  .imbalance = config->settings.expert_imbalance,
                                  .rules.arena = scratch};
    sbp_import *import = SBP_NEW(arena, sbp_import, 1);
    sbp_model_file written;
    const sbp_model_file *file = from && from->model_file ? from->model_file : &written;
    SBP_TRY(check_keys(config, file == &written ? NULL : from, err));
    SBP_TRY(sbp_written_rules(&options.rules, arena, config, err));
    if (file == &written)
        SBP_TRY(sbp_written_graph(&written, scratch, config, &options.rules, err));
    options.has_precision = file->is_typed || (config->given.precision && !file->is_module);
    if (!file->is_module)
        SBP_TRY(read_options(&options, scratch, config, file, err));
    SBP_TRY(sbp_import_graph(import, arena, file, &options, err));
    out->is_module = import->graph->has_kernels = file->is_module;
    sbp_graph_prepare(import->graph);
    if (file->is_module)
        sbp_graph_find_roles(import->graph);
    sbp_model_finish(import->graph, out);
    out->type = file->format;
    out->graph = import->graph;
    out->import = import;
    sbp_warn_of_all(warnings, import->warnings);
    warn_of_unused_rules(warnings, config, out->graph, &options.rules);
    warn_of_ignored(warnings, &config->given, out);
    sbp_arena_free(scratch);
    return SBP_OK;
}

static void warn_of_unknown(sbp_warnings *warnings, const sbp_plan *plan, sbp_arena *scratch,
                            const sbp_op *first)
{
    const sbp_graph *graph = plan->request.graph;
    const sbp_schedule *schedule = &plan->schedule;
    bool *is_operand = SBP_NEW(scratch, bool, graph->tensors.count);
    const sbp_origin *last = first->origin;
    double kernels_ns = 0;
    double reshards_ns = 0;
    int nodes = 1;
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
    sbp_warn(warnings,
             "%s is unknown, so it runs replicated (%d node%s, such as %s). That costs at least %s "
             "a step, and %s to reshard its tensors; its rule in model.rules would let it be split",
             first->def->name, nodes, nodes == 1 ? "" : "s", first->origin->name,
             sbp_duration_text(kernels_ns).text, sbp_duration_text(reshards_ns).text);
}

void sbp_warn_of_unknown_ops(sbp_warnings *warnings, const sbp_plan *plan)
{
    sbp_arena *scratch = sbp_arena_child(plan->arena);
    const sbp_graph *graph = plan->request.graph;
    sbp_map seen = {.arena = scratch};
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        void **is_seen = sbp_op_is_unknown(op->def) ? sbp_name_slot(&seen, op->def->name) : NULL;
        if (is_seen && !*is_seen)
            warn_of_unknown(*is_seen = warnings, plan, scratch, op);
    }
    sbp_arena_free(scratch);
}
