#include "driver/config/keys.h"

#include <string.h>

#include "driver/config/key_rows.h"
#include "planner/layouts/constraints.h"

#define SEED INTEGER(0, 9e15)
#define BANDWIDTH QUANTITY(SBP_IN_BANDWIDTH, 1e3, 1e18)
#define FLOPS QUANTITY(SBP_IN_FLOPS, 1e6, 1e21)
#define LATENCY QUANTITY(SBP_IN_SECONDS, 0, 1)

/* They follow the model's. */
static const sbp_key keys[] = {
    {.name = "train.global_batch", .about = "Samples a step", EXTENT},
    {.name = "train.sequence_length", .about = "Input tokens a sample", INTEGER(1, 1 << 24)},
    {.name = "train.target_length",
     .about = "T5's target tokens a sample; by default what span corruption yields",
     INTEGER(1, 1 << 24)},
    {.name = "train.accumulation",
     .about = "Micro-batches a step: auto, or a divisor of the global batch",
     INTEGER(1, SBP_MAX_ACCUMULATION),
     .may_be_auto = true},
    {.name = "train.precision",
     .about = "Of weights and activations. Gradient buffers and optimizer state are fp32",
     CHOICE("fp32", "fp16", "bf16")}, /* in the order of sbp_dtype */
    {.name = "train.attention",
     .about = "plain costs a framework that stores the scores",
     CHOICE("fused", "plain")},
    {.name = "train.steps", .about = "Of the whole run, also when it is resumed", INTEGER(1, 1e15)},
    {.name = "train.seed", .about = "For dropout, shuffling and fresh weights", SEED},
    {.name = "train.weights",
     .about = "random leaves the weights beside model.from unread",
     CHOICE("auto", "random")},
    {.name = "train.save_every", .about = "Steps between checkpoints", INTEGER(0, 1e15)},
    {.name = "train.save_interval",
     .about = "The time between checkpoints; 0 for none",
     QUANTITY(SBP_IN_SECONDS, 0, 1e9)},
    {.name = "train.keep", .about = "How many checkpoints stay", INTEGER(1, 1e9)},
    {.name = "train.time_limit",
     .about = "Of this start; the run saves and stops in time",
     QUANTITY(SBP_IN_SECONDS, 1e-3, 1e9)},
    {.name = "train.validate_every", .about = "Steps between validations", INTEGER(0, 1e15)},
    {.name = "train.optimizer.type",
     .about = "adamw decays the weights, and adam adds the decay to the gradient",
     CHOICE("adamw", "adam")},
    {.name = "train.optimizer.lr", .about = "The highest learning rate", NUMBER(0, 1e30)},
    {.name = "train.optimizer.betas",
     .about = "Two numbers, as in [0.9, 0.999]",
     .type = SBP_KEY_BETAS},
    {.name = "train.optimizer.eps",
     .about = "Added to the denominator of an update",
     NUMBER(1e-30, 1)},
    {.name = "train.optimizer.weight_decay", .about = "Of all parameters", NUMBER(0, 1e6)},
    {.name = "train.optimizer.clip_norm",
     .about = "Of all gradients together; 0 turns clipping off",
     NUMBER(0, 1e30)},
    {.name = "train.schedule.type",
     .about = "How the learning rate falls after the warm-up",
     CHOICE("constant", "linear", "cosine", "inverse_sqrt")},
    {.name = "train.schedule.warmup_steps",
     .about = "In which the learning rate rises",
     INTEGER(0, 1e15)},

    {.name = "data.batch", .about = "One fixed batch, as safetensors", .type = SBP_KEY_PATH},
    {.name = "data.text", .about = "Text or JSON Lines files", .type = SBP_KEY_PATHS},
    {.name = "data.format",
     .about = "Of data.text; auto goes by each file's content and name",
     CHOICE("auto", "text", "jsonl")},
    {.name = "data.max_skipped",
     .about = "The share of lines that may be unreadable",
     NUMBER(0, 1)},
    {.name = "data.max_unknown",
     .about = "The share of tokens, or of letters, that may be unknown to the tokenizer",
     NUMBER(0, 1)},
    {.name = "data.tokens", .about = ".npy files of ids", .type = SBP_KEY_PATHS},
    {.name = "data.tokenizer",
     .about =
         "A spiece.model, a tokenizer.json, their folder, or bytes; by default the model's own",
     .type = SBP_KEY_PATH},
    {.name = "data.sentinel", .about = "The id of the first sentinel", INTEGER(0, 1 << 30)},
    {.name = "data.validation", .about = "The share that is held out", NUMBER(0, 0.9)},

    {.name = "cluster.from",
     .about = "A file of these keys, as sbp calibrate writes",
     .type = SBP_KEY_PATH},
    {.name = "cluster.device",
     .about = "A preset, or a map of rates",
     CHOICE("cpu", "rtx3080ti", "v100", "a100-40gb", "a100-80gb", "h100", "h200", "b200")},
    {.name = "cluster.device.fp32_flops", .about = "That large products sustain in fp32", FLOPS},
    {.name = "cluster.device.half_flops",
     .about = "That large products sustain in bf16 or fp16",
     FLOPS},
    {.name = "cluster.device.attention_share",
     .about = "The share of a product's rate that fused attention reaches",
     NUMBER(0.001, 1)},
    {.name = "cluster.device.memory_bandwidth", .about = "Of a device's own memory", BANDWIDTH},
    {.name = "cluster.device.link_bandwidth",
     .about = "Out of one device, inside a node",
     BANDWIDTH},
    {.name = "cluster.device.link_latency", .about = "Of one hop inside a node", LATENCY},
    {.name = "cluster.device.link_ramp",
     .about = "The transfer that reaches half of the link's bandwidth",
     QUANTITY(SBP_IN_BYTES, 0, 1e12)},
    {.name = "cluster.device.launch_latency", .about = "Added to every kernel", LATENCY},
    {.name = "cluster.device.collective_latency", .about = "Added to every collective", LATENCY},
    {.name = "cluster.device.overlap",
     .about = "The share of background traffic that kernels hide",
     NUMBER(0, 1)},
    {.name = "cluster.nodes", .about = "The number of machines", INTEGER(1, SBP_MAX_DEVICES)},
    {.name = "cluster.devices_per_node",
     .about = "The devices in each machine",
     INTEGER(1, SBP_MAX_DEVICES)},
    {.name = "cluster.memory", .about = "Of one device", QUANTITY(SBP_IN_BYTES, 1, 1e18)},
    {.name = "cluster.reserved",
     .about = "The part of that memory which CUDA and NCCL take",
     QUANTITY(SBP_IN_BYTES, 0, 1e18)},
    {.name = "cluster.network",
     .about = "A node's line rate: Gb/s is bits, and GB/s bytes",
     BANDWIDTH},
    {.name = "cluster.network_latency", .about = "Of one hop between nodes", LATENCY},
    {.name = "cluster.levels",
     .about = "Any hierarchy, outermost first, in place of nodes and network",
     .type = SBP_KEY_LEVELS},

    {.name = "parallel.strategy",
     .about = "auto searches every layout; the others fix them",
     .type = SBP_KEY_CHOICE,
     .choices = sbp_strategy_names},
    {.name = "parallel.seed", .about = "For strategy random", SEED},
    {.name = "parallel.mesh",
     .about = "Of one pipeline stage, outermost axis first",
     .type = SBP_KEY_MESH,
     .may_be_auto = true},
    {.name = "parallel.pins",
     .about = "From globs of tensors to the layouts in which they are stored or produced",
     .type = SBP_KEY_PINS},
    {.name = "parallel.no_reshard",
     .about = "Globs of tensors that must be consumed as they are",
     .type = SBP_KEY_GLOBS},
    {.name = "parallel.stages", .about = "Of the pipeline", LAYERS, .may_be_auto = true},
    {.name = "parallel.interleave",
     .about = "Chunks of layers a stage; 1 is 1F1B",
     LAYERS,
     .may_be_auto = true},
    {.name = "parallel.zero",
     .about = "1 splits the optimizer's state, 2 also gradients, and 3 also weights",
     INTEGER(0, 3),
     .may_be_auto = true},
    {.name = "parallel.recompute",
     .about = "What the backward pass computes again, to save memory",
     .type = SBP_KEY_CHOICE,
     .choices = sbp_recompute_names,
     .may_be_auto = true},
    {.name = "parallel.headroom",
     .about = "The share of memory that stays free, if that costs at most 1% of the step",
     NUMBER(0, 0.9)},
    {.name = "parallel.sequence_parallel", .about = "For strategy megatron", BOOL},
    {.name = "parallel.target",
     .about = "megatron keeps to what Megatron-LM can run",
     CHOICE("sbp", "megatron")},

    {.name = "device", .about = "What sbp train runs on", CHOICE("auto", "cpu", "cuda")},
};

const sbp_key *sbp_key_at(int index)
{
    if (index < sbp_model_key_count)
        return &sbp_model_keys[index];
    index -= sbp_model_key_count;
    return index < SBP_COUNT(keys) ? &keys[index] : NULL;
}

const sbp_key *sbp_key_find(const char *name)
{
    for (int k = 0; sbp_key_at(k); k++)
        if (strcmp(sbp_key_at(k)->name, name) == 0)
            return sbp_key_at(k);
    return NULL;
}

bool sbp_key_is_section(const char *name)
{
    size_t length = strlen(name);
    for (int k = 0; sbp_key_at(k); k++)
        if (strncmp(sbp_key_at(k)->name, name, length) == 0 && sbp_key_at(k)->name[length] == '.')
            return true;
    return length == 0;
}

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* Keys that are accepted and not read are never suggested. */
static bool is_offered(const sbp_key *key, unsigned model)
{
    return key->type != SBP_KEY_ANY && sbp_key_suits(key, model);
}

static const char *key_by_word(const char *word, unsigned model, bool exact)
{
    for (int k = 0; sbp_key_at(k); k++) {
        const char *known = last_part(sbp_key_at(k)->name);
        if (is_offered(sbp_key_at(k), model) &&
            (exact ? strcmp(known, word) == 0 : strlen(word) > 3 && strstr(known, word)))
            return sbp_key_at(k)->name;
    }
    return NULL;
}

/* The key that another model's or another tool's word stands for, or NULL. */
static const char *key_by_synonym(const char *word, unsigned model)
{
    static const char *const synonyms[][3] = {{"d_model", "n_embd", "hidden_size"},
                                              {"num_heads", "n_head", "num_attention_heads"},
                                              {"num_layers", "n_layer", "num_hidden_layers"},
                                              {"d_ff", "n_inner", "intermediate_size"},
                                              {"d_kv", "head_dim"},
                                              {"n_positions", "max_position_embeddings"},
                                              {"global_batch", "batch_size"},
                                              {"sequence_length", "seq_len"},
                                              {"lr", "learning_rate"},
                                              {"devices_per_node", "gpus_per_node"}};
    for (int s = 0; s < SBP_COUNT(synonyms); s++) {
        bool has_word = false;
        const char *key = NULL;
        for (int w = 0; w < 3 && synonyms[s][w]; w++) {
            has_word |= strcmp(word, synonyms[s][w]) == 0;
            key = key ? key : key_by_word(synonyms[s][w], model, true);
        }
        if (has_word)
            return key;
    }
    return NULL;
}

sbp_status sbp_key_refuse(const char *name, unsigned model, sbp_error *err)
{
    static const char *const sections[] = {"model", "train",   "train.optimizer", "train.schedule",
                                           "data",  "cluster", "parallel"};
    const sbp_key *known = sbp_key_find(name);
    if (known && (known->models == SBP_FOR_GRAPH || model == SBP_FOR_GRAPH))
        return SBP_BAD_INPUT(
            err, "%s is %s a model file or model.graph%s", name,
            model == SBP_FOR_GRAPH ? "not for" : "only for",
            strcmp(name, "model.inputs")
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
    for (int k = 0; sbp_key_at(k); k++) {
        const char *key = sbp_key_at(k)->name;
        if (!is_offered(sbp_key_at(k), model))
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
