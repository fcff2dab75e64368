#include "driver/config/keys.h"

#include <string.h>

#include "planner/frameworks/framework.h"

static const char *family_name(int index)
{
    return sbp_family_at(index) ? sbp_family_at(index)->name : NULL;
}

static const char *preset_name(int index)
{
    return sbp_preset_at(index) ? sbp_preset_at(index)->rates.name : NULL;
}

static const char *strategy_name(int index)
{
    return index < sbp_strategy_count && sbp_strategies[index].is_named ? sbp_strategies[index].name
                                                                        : NULL;
}

static const char *framework_name(int index)
{
    return sbp_framework_at(index) ? sbp_framework_at(index)->name : NULL;
}

/* The words that the rows are written with. */
#define ABOUT(text) .about = text
#define DEFAULT(...) .fallback = {__VA_ARGS__}
#define TYPE(name) .type = SBP_KEY_##name
#define INTEGER(low, high) TYPE(INTEGER), .least = (low), .most = (high)
#define QUANTITY(unit, low, high)                                                                  \
    TYPE(QUANTITY), .dimension = (unit), .least = (low), .most = (high)
#define CHOICE(...) TYPE(CHOICE), .choices = SBP_WORDS(__VA_ARGS__)
#define ROW_OF(function) TYPE(CHOICE), .row_name = (function)
#define BOOL TYPE(BOOL)
#define EXTENT INTEGER(1, 1 << 30)
#define LAYERS INTEGER(1, 4096)
#define DEPTH INTEGER(1, 1 << 20)
#define DEGREE INTEGER(1, SBP_MAX_DEVICES), OR_AUTO
#define SEED INTEGER(0, 9e15)
#define NUMBER(low, high) QUANTITY(SBP_IN_NUMBER, low, high)
#define FACTOR NUMBER(1e-12, 1e12)
#define RATE NUMBER(0, 0.999)
#define BANDWIDTH QUANTITY(SBP_IN_BANDWIDTH, 1e3, 1e18)
#define FLOPS QUANTITY(SBP_IN_FLOPS, 1e6, 1e21)
#define LATENCY QUANTITY(SBP_IN_SECONDS, 0, 1)
#define ACTIVATION                                                                                 \
    CHOICE("relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "silu", "swish", "relu2", "gelu_fast")
#define ENTRIES TYPE(ENTRIES), GRAPH
#define TOKEN .most = 1 << 30, LISTED, HARMLESS, OR_NULL
#define UNSUPPORTED TYPE(OPAQUE), .supported = (const char *const[]){NULL}, OR_NULL
#define ONLY_FALSE .supported = SBP_WORDS("false")
#define UNREAD TYPE(ANY)
#define OR_AUTO .may_be_auto = true
#define OR_NULL .may_be_null = true
#define HARMLESS .is_harmless = true
#define LISTED .is_listed = true
#define GRAPH .is_of_graphs = true

const sbp_key sbp_keys[SBP_KEY_COUNT] = {
#define KEY(member, path, ...) {.name = (path), __VA_ARGS__},
#define SETTING(type, ...) KEY(__VA_ARGS__)
#include "driver/config/keys.def"
};

const char sbp_graph_keys[] = "";

bool sbp_key_suits(const sbp_key *key, const char *model)
{
    if (!model || !key->is_listed)
        return !model || !key->is_of_graphs || model == sbp_graph_keys;
    const char *name = key->name + strlen("model.");
    for (const char *found = strstr(model, name); found; found = strstr(found + 1, name))
        if (found[-1] == ' ' && found[strlen(name)] == ' ')
            return true;
    return false;
}

const char *sbp_key_choice(const sbp_key *key, int index)
{
    return key->choices ? key->choices[index] : key->row_name(index);
}

const sbp_key *sbp_key_find(const char *name)
{
    for (int k = 0; k < SBP_KEY_COUNT; k++)
        if (strcmp(sbp_keys[k].name, name) == 0)
            return &sbp_keys[k];
    return NULL;
}

bool sbp_key_is_section(const char *name)
{
    size_t length = strlen(name);
    for (int k = 0; k < SBP_KEY_COUNT; k++)
        if (strncmp(sbp_keys[k].name, name, length) == 0 && sbp_keys[k].name[length] == '.')
            return true;
    return length == 0;
}

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* Keys that are accepted and not read are never suggested. */
static bool is_offered(const sbp_key *key, const char *model)
{
    return key->type != SBP_KEY_ANY && sbp_key_suits(key, model);
}

static const char *key_by_word(const char *word, const char *model, bool exact)
{
    for (int k = 0; k < SBP_KEY_COUNT; k++) {
        const char *known = last_part(sbp_keys[k].name);
        if (is_offered(&sbp_keys[k], model) &&
            (exact ? strcmp(known, word) == 0 : strlen(word) > 3 && strstr(known, word)))
            return sbp_keys[k].name;
    }
    return NULL;
}

/* The key that another model's or another tool's word stands for, or NULL. */
static const char *key_by_synonym(const char *word, const char *model)
{
    static const char *const synonyms[][3] = {
        {"d_model", "n_embd", "hidden_size"},
        {"num_heads", "n_head", "num_attention_heads"},
        {"num_layers", "n_layer", "num_hidden_layers"},
        {"d_ff", "n_inner", "intermediate_size"},
        {"d_kv", "head_dim"},
        {"n_positions", "max_position_embeddings"},
        {"global_batch", "batch_size"},
        {"sequence_length", "seq_len"},
        {"lr", "learning_rate"},
        {"devices_per_node", "gpus_per_node"},
        {"micro_batch", "micro_batch_size", "local_batch_size"},
        {"rank", "r"},
        {"targets", "target_modules"},
        {"alpha", "lora_alpha"},
        {"stages", "pp", "pipeline_parallel_size"},
        {"interleave", "vpp"},
        {"tp", "tensor_parallel_size"},
        {"cp", "context_parallel_size"},
        {"ep", "expert_parallel_size"},
        {"dp_shard", "dp", "fsdp"}};
    for (int s = 0; s < SBP_COUNT(synonyms); s++) {
        bool has_word = false;
        const char *key = NULL;
        for (int w = 0; w < 3 && synonyms[s][w]; w++) {
            has_word |= strcmp(word, synonyms[s][w]) == 0;
            if (!key)
                key = key_by_word(synonyms[s][w], model, true);
        }
        if (has_word)
            return key;
    }
    return NULL;
}

sbp_status sbp_key_refuse(const char *name, const char *model, sbp_error *err)
{
    static const char *const sections[] = {"model",          "train",    "train.optimizer",
                                           "train.schedule", "data",     "cluster",
                                           "parallel",       "software", "train.lora"};
    const sbp_key *known = sbp_key_find(name);
    if (known && (known->is_of_graphs || model == sbp_graph_keys))
        return SBP_BAD_INPUT(
            err, "%s is %s a model file or model.graph%s", name,
            model == sbp_graph_keys ? "not for" : "only for",
            known != SBP_KEY(inputs)
                ? ""
                : "; a built-in model takes train.global_batch and train.sequence_length");
    const char *word = last_part(name);
    if (*word && !word[strspn(word, "0123456789")])
        return SBP_BAD_INPUT(
            err, "unknown key %s; inside {...} a comma ends a value, so write 1_024 or 0.001",
            name);
    sbp_nearest nearest = {.typed = name};
    const char *inside = NULL; /* a key of the same section that contains the word */
    for (int s = 0; s < SBP_COUNT(sections); s++)
        sbp_nearest_offer(&nearest, sections[s]);
    for (int k = 0; k < SBP_KEY_COUNT; k++) {
        const char *key = sbp_keys[k].name;
        if (!is_offered(&sbp_keys[k], model))
            continue;
        sbp_nearest_offer(&nearest, key);
        if (!inside && word > name && strlen(word) > 3 &&
            strncmp(key, name, (size_t)(word - name)) == 0 && strstr(last_part(key), word))
            inside = key;
    }
    const char *const guesses[] = {
        key_by_synonym(word, model),
        nearest.distance <= 1 + (int)strlen(word) / 5 ? nearest.best : NULL, inside,
        key_by_word(word, model, true), key_by_word(word, model, false)};
    const char *fault = known ? "this model_type has no key" : "unknown key";
    for (int g = 0; g < SBP_COUNT(guesses); g++)
        if (guesses[g])
            return SBP_BAD_INPUT(err, "%s %s; did you mean %s?", fault, name, guesses[g]);
    return SBP_BAD_INPUT(err, "%s %s; the nearest is %s, and docs/config.md lists all", fault, name,
                         nearest.best);
}
