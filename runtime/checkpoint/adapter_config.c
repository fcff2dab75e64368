/* PEFT's adapter_config.json. */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "formats/quantity.h"
#include "runtime/checkpoint/checkpoint.h"

static const char down_weight[] = ".lora_A.weight";

/* The last part of a module's path will do if all modules of that name are adapted. */
static const char *shortest_name(sbp_arena *scratch, const sbp_graph *graph, const char *module)
{
    const char *last = strrchr(module, '.') ? strrchr(module, '.') + 1 : module;
    const char *ending = sbp_print(scratch, "%s.weight", last);
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (t->kind == SBP_TENSOR_PARAMETER && sbp_lora_names(ending, t->name) &&
            sbp_graph_find(graph,
                           sbp_print(scratch, "%.*s%s", (int)(strlen(t->name) - strlen(".weight")),
                                     t->name, down_weight)) < 0)
            return module;
    return last;
}

typedef struct {
    sbp_words modules, parameters; /* the latter are the experts' and their routers' */
    int64_t packed_rank;           /* of the experts' gate_up_proj */
} adapted;

static adapted find_adapted(sbp_arena *scratch, const sbp_graph *graph)
{
    adapted found = {0};
    sbp_map seen = {.arena = scratch};
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++) {
        if (t->kind != SBP_TENSOR_PARAMETER || !sbp_path_ends_with(t->name, down_weight))
            continue;
        const char *module =
            sbp_print(scratch, "%.*s", (int)(strlen(t->name) - strlen(down_weight)), t->name);
        const char *last = strrchr(module, '.') ? strrchr(module, '.') + 1 : module;
        bool is_router = strcmp(last, "gate") == 0;
        if (t->shape.dims == 3 && strcmp(last, "gate_up_proj") == 0)
            found.packed_rank = t->shape.extent[1];
        if (t->shape.dims == 3 || is_router) {
            const char *name = is_router ? "gate.weight" : last;
            void **slot = sbp_name_slot(&seen, sbp_print(scratch, "/%s", name));
            if (!*slot)
                *SBP_PUSH(scratch, found.parameters) = name;
            *slot = &seen;
        } else if (!sbp_name_find(&seen, last)) {
            const char *name = shortest_name(scratch, graph, module);
            *sbp_name_slot(&seen, name) = &seen;
            *SBP_PUSH(scratch, found.modules) = name;
        }
    }
    return found;
}

static void write_pattern(sbp_json *json, const char *key, double value)
{
    sbp_json_open(json, key, '{');
    sbp_json_word(json, ".*\\.gate_up_proj", sbp_number_text(value).text);
    sbp_json_close(json, '}');
}

/* PEFT finds the base by its path, so that is a whole one. */
void sbp_adapter_config_write(FILE *out, const sbp_model_source *from)
{
    const sbp_lora *lora = &from->model->lora;
    const adapted found = find_adapted(from->scratch, from->graph);
    char base[PATH_MAX];
    sbp_json json = {.file = out, .broken_depth = 1};
    sbp_json_open(&json, NULL, '{');
    sbp_json_string(&json, "peft_type", "LORA");
    sbp_json_string(&json, "task_type",
                    sbp_model_is_causal(from->model) ? "CAUSAL_LM" : "SEQ_2_SEQ_LM");
    sbp_json_string(&json, "base_model_name_or_path",
                    from->base && realpath(sbp_path_beside(from->scratch, from->base, "."), base)
                        ? base
                        : NULL);
    sbp_json_integer(&json, "r", lora->rank);
    sbp_json_word(&json, "lora_alpha", sbp_number_text(lora->alpha).text);
    sbp_config_write_float(&json, "lora_dropout", lora->dropout);
    sbp_json_word(&json, "fan_in_fan_out",
                  from->model->family->architecture == &sbp_gpt2_architecture ? "true" : "false");
    sbp_json_strings(&json, "target_modules", found.modules);
    if (found.parameters.count)
        sbp_json_strings(&json, "target_parameters", found.parameters);
    if (found.packed_rank > lora->rank) {
        write_pattern(&json, "rank_pattern", (double)found.packed_rank);
        write_pattern(&json, "alpha_pattern",
                      lora->alpha * (double)found.packed_rank / (double)lora->rank);
    }
    sbp_json_close(&json, '}');
}

sbp_status sbp_adapter_config_check(sbp_arena *scratch, const char *folder, const sbp_lora *lora,
                                    sbp_error *err)
{
    static const char *const others[] = {"use_rslora", "use_dora"};
    const char *path = sbp_folder_file(scratch, folder, SBP_FILE_ADAPTER_CONFIG);
    const sbp_value *root = NULL;
    sbp_bytes text;
    SBP_TRY(sbp_file_read(&text, scratch, path, SBP_MOST_CONFIG_BYTES, err));
    SBP_TRY(sbp_json_parse(&root, scratch, text, path, err));
    for (int i = 0; i < SBP_COUNT(others); i++)
        if (strcmp(sbp_value_get(root, others[i])->text, "true") == 0)
            return SBP_BAD_INPUT(
                err, "%s has %s, and sbp trains plain LoRA; merge those adapters into the model",
                path, others[i]);
    double rank = 0;
    double alpha = 0;
    SBP_TRY_AT(path, sbp_quantity_parse(&rank, sbp_value_get(root, "r")->text, SBP_IN_NUMBER, err),
               err);
    SBP_TRY_AT(
        path,
        sbp_quantity_parse(&alpha, sbp_value_get(root, "lora_alpha")->text, SBP_IN_NUMBER, err),
        err);
    if (rank != (double)lora->rank || alpha != lora->alpha)
        return SBP_BAD_INPUT(
            err, "%s is of other adapters; set train.lora.rank to %g and train.lora.alpha to %g",
            path, rank, alpha);
    return SBP_OK;
}
