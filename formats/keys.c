#include "formats/keys.h"

#include <string.h>

#include "planner/constraints.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define INTEGER(low, high) .type = SBP_KEY_INTEGER, .least = (low), .most = (high)
#define QUANTITY(unit, low, high)                                                                  \
    .type = SBP_KEY_QUANTITY, .dimension = (unit), .least = (low), .most = (high)
#define NUMBER(low, high) QUANTITY(SBP_IN_NUMBER, low, high)
#define CHOICE(...) .type = SBP_KEY_CHOICE, .choices = LIST(__VA_ARGS__)
#define EXTENT INTEGER(1, 1 << 30)
#define SEED INTEGER(0, 9e15)
#define BANDWIDTH QUANTITY(SBP_IN_BANDWIDTH, 1e3, 1e18)
#define FLOPS QUANTITY(SBP_IN_FLOPS, 1e6, 1e21)
#define LATENCY QUANTITY(SBP_IN_SECONDS, 0, 1)

static const sbp_key keys[] = {
    {"model.from", .type = SBP_KEY_PATH},
    {"model.model_type", CHOICE("t5", "mt5")},
    {"model.inputs", .supported = LIST(NULL)},
    {"model.vocab_size", EXTENT},
    {"model.d_model", EXTENT},
    {"model.d_kv", EXTENT},
    {"model.d_ff", EXTENT},
    {"model.num_heads", EXTENT},
    {"model.num_layers", INTEGER(1, 4096)},
    {"model.num_decoder_layers", INTEGER(1, 4096)},
    {"model.relative_attention_num_buckets", INTEGER(4, 1 << 20)},
    {"model.relative_attention_max_distance", INTEGER(1, 1e9)},
    {"model.dropout_rate", NUMBER(0, 0.999)},
    {"model.layer_norm_epsilon", NUMBER(0, 1)},
    {"model.initializer_factor", NUMBER(0, 1e6)},
    {"model.feed_forward_proj",
     CHOICE("relu", "gelu", "gelu_new", "silu", "swish", "gated-relu", "gated-gelu",
            "gated-gelu_new", "gated-silu", "gated-swish")},
    {"model.dense_act_fn",
     CHOICE("relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "silu", "swish")},
    {"model.is_gated_act", .type = SBP_KEY_BOOL},
    {"model.tie_word_embeddings", .type = SBP_KEY_BOOL},
    {"model.scale_decoder_outputs", .type = SBP_KEY_BOOL},
    {"model.decoder_start_token_id", INTEGER(0, 1 << 30)},
    {"model.pad_token_id", INTEGER(0, 1 << 30)},
    {"model.eos_token_id", INTEGER(0, 1 << 30)},
    /* Hugging Face keys that do not change the pretraining model. */
    {.name = "model.architectures"},
    {.name = "model.bos_token_id"},
    {.name = "model.classifier_dropout"},
    {.name = "model.dtype"},

    {.name = "model.is_decoder"},
    {.name = "model.is_encoder_decoder"},
    {.name = "model.n_positions"},
    {.name = "model.output_past"},
    {.name = "model.task_specific_params"},
    {.name = "model.tokenizer_class"},
    {.name = "model.torch_dtype"},
    {.name = "model.transformers_version"},
    {.name = "model.use_cache"},
    {.name = "model._name_or_path"},

    {"train.global_batch", EXTENT},
    {"train.sequence_length", INTEGER(1, 1 << 24)},
    {"train.target_length", INTEGER(1, 1 << 24)},
    {"train.accumulation", INTEGER(1, SBP_MAX_ACCUMULATION), .may_be_auto = true},
    {"train.precision", CHOICE("fp32", "fp16", "bf16")}, /* in the order of sbp_dtype */
    {"train.attention", CHOICE("fused", "plain"), .supported = LIST("fused")},
    {"train.steps", INTEGER(1, 1e15)},
    {"train.seed", SEED},
    {"train.save_every", INTEGER(0, 1e15)},
    {"train.keep", INTEGER(1, 1e9)},
    {"train.time_limit", QUANTITY(SBP_IN_SECONDS, 1e-3, 1e9)},
    {"train.validate_every", INTEGER(0, 1e15)},
    {"train.optimizer.type", CHOICE("adamw", "adam")},
    {"train.optimizer.lr", NUMBER(0, 1e30)},
    {"train.optimizer.betas", .type = SBP_KEY_BETAS},
    {"train.optimizer.eps", NUMBER(1e-30, 1)},
    {"train.optimizer.weight_decay", NUMBER(0, 1e6)},
    {"train.optimizer.clip_norm", NUMBER(0, 1e30)},
    {"train.schedule.type", CHOICE("constant", "linear", "cosine", "inverse_sqrt")},
    {"train.schedule.warmup_steps", INTEGER(0, 1e15)},

    {"data.batch", .type = SBP_KEY_PATH},
    {"data.text", .type = SBP_KEY_PATHS},
    {"data.tokens", .type = SBP_KEY_PATHS},
    {"data.tokenizer", .type = SBP_KEY_PATH},
    {"data.sentinel", INTEGER(0, 1 << 30)},
    {"data.validation", NUMBER(0, 0.9)},

    {"cluster.from", .type = SBP_KEY_PATH},
    {"cluster.device",
     CHOICE("cpu", "rtx3080ti", "v100", "a100-40gb", "a100-80gb", "h100", "h200", "b200")},
    {"cluster.device.fp32_flops", FLOPS},
    {"cluster.device.half_flops", FLOPS},
    {"cluster.device.memory_bandwidth", BANDWIDTH},
    {"cluster.device.link_bandwidth", BANDWIDTH},
    {"cluster.device.link_latency", LATENCY},
    {"cluster.device.link_ramp", QUANTITY(SBP_IN_BYTES, 0, 1e12)},
    {"cluster.device.launch_latency", LATENCY},
    {"cluster.device.collective_latency", LATENCY},
    {"cluster.nodes", INTEGER(1, SBP_MAX_DEVICES)},
    {"cluster.devices_per_node", INTEGER(1, SBP_MAX_DEVICES)},
    {"cluster.memory", QUANTITY(SBP_IN_BYTES, 1, 1e18)},
    {"cluster.reserved", QUANTITY(SBP_IN_BYTES, 0, 1e18)},
    {"cluster.network", BANDWIDTH},
    {"cluster.network_latency", LATENCY},
    {"cluster.levels", .type = SBP_KEY_LEVELS},

    {"parallel.strategy", .type = SBP_KEY_CHOICE, .choices = sbp_strategy_names},
    {"parallel.seed", SEED},
    {"parallel.mesh", .type = SBP_KEY_MESH, .may_be_auto = true},
    {"parallel.pins", .type = SBP_KEY_PINS},
    {"parallel.no_reshard", .type = SBP_KEY_GLOBS},
    {"parallel.stages", EXTENT, .may_be_auto = true, .supported = LIST("auto", "1")},
    {"parallel.interleave", EXTENT, .may_be_auto = true, .supported = LIST("auto", "1")},
    {"parallel.zero", INTEGER(0, 3), .may_be_auto = true},
    {"parallel.recompute", .type = SBP_KEY_CHOICE, .choices = sbp_recompute_names,
     .may_be_auto = true},
    {"parallel.sequence_parallel", .type = SBP_KEY_BOOL, .supported = LIST("false")},
    {"parallel.target", CHOICE("sbp", "megatron"), .supported = LIST("sbp")},

    {"device", CHOICE("auto", "cpu", "cuda")},
};

const sbp_key *sbp_key_at(int index)
{
    return index < SBP_COUNT(keys) ? &keys[index] : NULL;
}

const sbp_key *sbp_key_find(const char *name)
{
    for (int k = 0; k < SBP_COUNT(keys); k++)
        if (strcmp(keys[k].name, name) == 0)
            return &keys[k];
    return NULL;
}

bool sbp_key_is_section(const char *name)
{
    size_t length = strlen(name);
    for (int k = 0; k < SBP_COUNT(keys); k++)
        if (strncmp(keys[k].name, name, length) == 0 && keys[k].name[length] == '.')
            return true;
    return length == 0;
}

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* The key that a typed word stands for: the right word in the wrong section, another tool's word,
 * or a part of ours. NULL if there is none. */
static const char *key_by_meaning(const char *word)
{
    static const char *const synonyms[][2] = {{"hidden_size", "d_model"},
                                              {"num_attention_heads", "num_heads"},
                                              {"num_hidden_layers", "num_layers"},
                                              {"intermediate_size", "d_ff"},
                                              {"batch_size", "global_batch"},
                                              {"seq_len", "sequence_length"},
                                              {"learning_rate", "lr"},
                                              {"gpus_per_node", "devices_per_node"}};
    for (int s = 0; s < SBP_COUNT(synonyms); s++)
        if (strcmp(word, synonyms[s][0]) == 0)
            word = synonyms[s][1];
    for (int exact = 1; exact >= 0; exact--)
        for (int k = 0; k < SBP_COUNT(keys); k++) {
            const char *known = last_part(keys[k].name);
            if (keys[k].type != SBP_KEY_ANY &&
                (exact ? strcmp(known, word) == 0 : strlen(word) > 3 && strstr(known, word)))
                return keys[k].name;
        }
    return NULL;
}

/* Keys that are accepted and not read are never suggested. */
sbp_status sbp_key_refuse(const char *name, sbp_error *err)
{
    static const char *const sections[] = {"model", "train",   "train.optimizer", "train.schedule",
                                           "data",  "cluster", "parallel"};
    const char *word = last_part(name);
    sbp_nearest nearest = {.typed = name};
    const char *inside = NULL; /* a key of the same section that contains the word */
    for (int s = 0; s < SBP_COUNT(sections); s++)
        sbp_nearest_offer(&nearest, sections[s]);
    for (int k = 0; k < SBP_COUNT(keys); k++) {
        const char *key = keys[k].name;
        if (keys[k].type == SBP_KEY_ANY)
            continue;
        sbp_nearest_offer(&nearest, key);
        if (!inside && word > name && strlen(word) > 3 &&
            strncmp(key, name, (size_t)(word - name)) == 0 && strstr(last_part(key), word))
            inside = key;
    }
    const char *meant = nearest.distance <= 1 + (int)strlen(word) / 5 ? nearest.best
                        : inside                                      ? inside
                                                                      : key_by_meaning(word);
    if (!meant)
        return SBP_BAD_INPUT(err, "unknown key %s; the nearest is %s, and docs/config.md lists all",
                             name, nearest.best);
    return SBP_BAD_INPUT(err, "unknown key %s; did you mean %s?", name, meant);
}
