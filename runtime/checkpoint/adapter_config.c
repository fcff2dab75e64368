/* PEFT's adapter_config.json. */
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "formats/quantity.h"
#include "runtime/checkpoint/checkpoint.h"

static const char down_weight[] = ".lora_A.weight";

static const char *last_part(const char *module)
{
    const char *dot = strrchr(module, '.');
    return dot ? dot + 1 : module;
}

static bool is_adapted(sbp_arena *scratch, const sbp_graph *graph, const char *weight)
{
    int length = (int)(strlen(weight) - strlen(".weight"));
    return sbp_graph_find(graph, sbp_print(scratch, "%.*s%s", length, weight, down_weight)) >= 0;
}

/* The last part of a module's path will do if all modules of that name are adapted. In a mixture,
 * PEFT would take a dense layer's for the experts'. */
static const char *shortest_name(sbp_arena *scratch, const sbp_graph *graph, const char *module)
{
    const char *last = last_part(module);
    const char *ending = sbp_print(scratch, "%s.weight", last);
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        if (t->kind == SBP_TENSOR_PARAMETER &&
            ((t->shape.dims == 3 && strstr(module, ".mlp.")) ||
             (sbp_lora_names(ending, t->name) && !is_adapted(scratch, graph, t->name))))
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
        const char *last = last_part(module);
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

static bool is_among(const char *word, const char *const *words)
{
    while (*words && strcmp(*words, word) != 0)
        words++;
    return *words;
}

/* PEFT gains variants of LoRA with each release, so a key must be known to change nothing. Those
 * that choose modules or add tensors show in the adapters' file, which is read whole. */
static bool is_plain(const sbp_member *m)
{
    const char *const *known =
        SBP_WORDS("task_type", "auto_mapping", "peft_version", "base_model_name_or_path",
                  "revision", "inference_mode", "r", "lora_alpha", "lora_dropout", "rank_pattern",
                  "alpha_pattern", "target_modules", "target_parameters", "exclude_modules",
                  "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
                  "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config");
    const char *text = m->value->text;
    if (strcmp(m->key, "peft_type") == 0)
        return strcmp(text, "LORA") == 0;
    if (strcmp(m->key, "init_lora_weights") == 0) /* the others change the base, too */
        return is_among(text, SBP_WORDS("true", "false", "gaussian", "orthogonal", "eva"));
    return is_among(m->key, known) ||
           (m->value->kind == SBP_VALUE_SCALAR ? !strcmp(text, "false") : !m->value->members.count);
}

static double number_at(const sbp_value *map, const char *key, double otherwise)
{
    double value = 0;
    return sbp_quantity_parse(&value, sbp_value_get(map, key)->text, SBP_IN_NUMBER, NULL) == SBP_OK
               ? value
               : otherwise;
}

/* The key of a pattern that scales its modules by another alpha / r than the rest; or NULL. */
static const char *find_other_scale(const sbp_value *root, const sbp_lora *lora)
{
    const sbp_value *patterns[] = {sbp_value_get(root, "rank_pattern"),
                                   sbp_value_get(root, "alpha_pattern")};
    for (int p = 0; p < SBP_COUNT(patterns); p++)
        for (int i = 0; i < patterns[p]->members.count; i++) {
            const char *key = patterns[p]->members.at[i].key;
            if (key && fabs(number_at(patterns[1], key, lora->alpha) * (double)lora->rank -
                            number_at(patterns[0], key, (double)lora->rank) * lora->alpha) >
                           1e-6 * lora->alpha)
                return key;
        }
    return NULL;
}

sbp_status sbp_adapter_config_check(sbp_arena *scratch, const char *folder, const sbp_lora *lora,
                                    sbp_error *err)
{
    const char *path = sbp_folder_file(scratch, folder, SBP_FILE_ADAPTER_CONFIG);
    const sbp_value *root = NULL;
    sbp_bytes text;
    SBP_TRY(sbp_file_read(&text, scratch, path, SBP_MOST_CONFIG_BYTES, err));
    SBP_TRY(sbp_json_parse(&root, scratch, text, path, err));
    for (int i = 0; i < root->members.count && root->kind == SBP_VALUE_MAP; i++)
        if (!is_plain(&root->members.at[i]))
            return SBP_BAD_INPUT(err,
                                 "%s has a setting of %s, and sbp trains plain LoRA; merge those "
                                 "adapters into the model",
                                 path, root->members.at[i].key);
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
    const char *pattern = find_other_scale(root, lora);
    if (pattern)
        return SBP_BAD_INPUT(err,
                             "%s gives %s its own alpha / r, and sbp has one for all; merge those "
                             "adapters into the model",
                             path, pattern);
    return SBP_OK;
}
