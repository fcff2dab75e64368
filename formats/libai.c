#include "formats/libai.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "formats/keys.h"

typedef struct {
    sbp_libai *out;
    sbp_arena *arena;
    const sbp_value *root;
    const char *name;
    bool is_hand; /* of the settings that are being added */
    bool is_t5;
} reader;

/* The member at a dotted path; a list stands for its first element. NULL if it is absent or null.
 */
static const sbp_member *find(const reader *r, const char *path)
{
    const sbp_value *value = r->root;
    const sbp_member *found = NULL;
    for (size_t length = 0; *path; path += length + (path[length] == '.')) {
        length = strcspn(path, ".");
        if (value->kind == SBP_VALUE_LIST && value->members.count)
            value = value->members.at[0].value;
        found = NULL;
        for (int i = 0; value->kind == SBP_VALUE_MAP && i < value->members.count; i++)
            if (strlen(value->members.at[i].key) == length &&
                strncmp(value->members.at[i].key, path, length) == 0)
                found = &value->members.at[i];
        if (!found)
            return NULL;
        value = found->value;
    }
    return found && value->kind != SBP_VALUE_NULL ? found : NULL;
}

static const char *text_at(const reader *r, const char *path)
{
    return find(r, path) ? find(r, path)->value->text : "";
}

/* The line of a path, or of the nearest map around it. */
static int line_at(const reader *r, const char *path)
{
    const char *dot = strrchr(path, '.');
    return find(r, path) ? find(r, path)->line
           : dot         ? line_at(r, sbp_print(r->arena, "%.*s", (int)(dot - path), path))
                         : 0;
}

static const char *where_at(const reader *r, const char *path)
{
    return sbp_where(r->arena, r->name, line_at(r, path));
}

static void warn(const reader *r, const char *path, const char *text)
{
    r->out->warnings = sbp_print(r->arena, "%s%s: %s\n", r->out->warnings, where_at(r, path), text);
}

/* Sets our key to `text`, which follows from what stands at `path`. */
static void derive(const reader *r, const char *key, const char *path, const char *text)
{
    sbp_value value = {text ? SBP_VALUE_SCALAR : SBP_VALUE_NULL, .text = text ? text : ""};
    *SBP_PUSH(r->arena, r->out->settings) = (sbp_libai_setting){
        key, sbp_copy(r->arena, &value, sizeof value), line_at(r, path), r->is_hand};
}

static void derive_count(const reader *r, const char *key, const char *path, int64_t count)
{
    derive(r, key, path, sbp_print(r->arena, "%" PRId64, count));
}

static bool copy(const reader *r, const char *key, const char *path)
{
    const sbp_member *member = find(r, path);
    if (member)
        *SBP_PUSH(r->arena, r->out->settings) =
            (sbp_libai_setting){key, member->value, member->line, r->is_hand};
    return member != NULL;
}

/* Reads what stands at `path` as a value of a key like `key`. Leaves `*out` if it is absent. */
static sbp_status read_as(sbp_setting *out, const reader *r, const char *path, const sbp_key *key,
                          sbp_error *err)
{
    const sbp_member *member = find(r, path);
    if (!member)
        return SBP_OK;
    *out = (sbp_setting){key, .value = member->value};
    return sbp_error_at(where_at(r, path),
                        sbp_error_at(path, sbp_setting_parse(out, r->arena, NULL, err), err), err);
}

static sbp_status read_count(int64_t *out, const reader *r, const char *path, sbp_error *err)
{
    static const sbp_key count = {.type = SBP_KEY_INTEGER, .least = 1, .most = SBP_MAX_DEVICES};
    sbp_setting setting = {.integer = *out};
    SBP_TRY(read_as(&setting, r, path, &count, err));
    *out = setting.integer;
    return SBP_OK;
}

static sbp_status read_switch(bool *out, const reader *r, const char *path, sbp_error *err)
{
    static const sbp_key flag = {.type = SBP_KEY_BOOL};
    sbp_setting setting = {.integer = *out};
    SBP_TRY(read_as(&setting, r, path, &flag, err));
    *out = setting.integer;
    return SBP_OK;
}

bool sbp_is_libai(const sbp_value *root)
{
    return sbp_value_get(sbp_value_get(root, "model"), "_target_")->kind != SBP_VALUE_NULL;
}

static bool is_multilingual(const reader *r)
{
    return find(r, "model.cfg.model_type")
               ? strcasecmp(text_at(r, "model.cfg.model_type"), "mt5") == 0
               : strstr(text_at(r, "model._target_"), "MT5") != NULL;
}

enum { MOST_KEYS = 12 };

typedef struct {
    const char *prefix;             /* of the class */
    const char *whole;              /* the class that has the pretraining loss */
    const char *type;               /* ours; NULL for T5, whose config says it */
    int needed;                     /* the first of the keys */
    const char *keys[MOST_KEYS][2]; /* ours under `model`, and LiBai's under `model.cfg` */
} family;

#define T5_KEYS                                                                                    \
    {                                                                                              \
        {"vocab_size", "vocab_size"}, {"d_model", "hidden_size"}, {"d_ff", "intermediate_size"},   \
            {"num_heads", "num_attention_heads"}, {"num_layers", "hidden_layers"},                 \
            {"dropout_rate", "hidden_dropout_prob"},                                               \
        {                                                                                          \
            "layer_norm_epsilon", "layernorm_eps"                                                  \
        }                                                                                          \
    }
#define SIZES                                                                                      \
    {"vocab_size", "vocab_size"}, {"hidden_size", "hidden_size"},                                  \
        {"intermediate_size", "intermediate_size"},                                                \
        {"num_attention_heads", "num_attention_heads"}, {"num_hidden_layers", "hidden_layers"},    \
    {                                                                                              \
        "max_position_embeddings", "max_position_embeddings"                                       \
    }

static const family families[] = {
    {"T5", "T5ForPreTraining", NULL, 5, T5_KEYS},
    {"MT5", "MT5ForPreTraining", NULL, 5, T5_KEYS},
    {"GPT",
     "GPTForPreTraining",
     "gpt2",
     6,
     {{"vocab_size", "vocab_size"},
      {"n_embd", "hidden_size"},
      {"n_inner", "ffn_hidden_size"},
      {"n_head", "num_attention_heads"},
      {"n_layer", "hidden_layers"},
      {"n_positions", "max_seq_length"},
      {"embd_pdrop", "embedding_dropout_prob"},
      {"attn_pdrop", "attention_dropout_prob"},
      {"resid_pdrop", "output_dropout_prob"},
      {"layer_norm_epsilon", "layernorm_epsilon"}}},
    {"Bert",
     "BertForPreTraining",
     "bert",
     6,
     {SIZES,
      {"type_vocab_size", "num_tokentypes"},
      {"hidden_dropout_prob", "hidden_dropout_prob"},
      {"attention_probs_dropout_prob", "attention_probs_dropout_prob"},
      {"layer_norm_eps", "layernorm_eps"}}},
    {"Llama", "LlamaForCausalLM", "llama", 6, {SIZES, {"rms_norm_eps", "rms_norm_eps"}}},
};

static sbp_status find_family(const family **out, const reader *r, sbp_error *err)
{
    const char *target = text_at(r, "model._target_");
    const char *type = strrchr(target, '.') ? strrchr(target, '.') + 1 : target;
    for (const family *f = families; f < families + SBP_COUNT(families); f++) {
        if (strncmp(type, f->prefix, strlen(f->prefix)) != 0)
            continue;
        if (strcmp(type, f->whole) != 0)
            warn(r, "model._target_",
                 sbp_print(r->arena,
                           "the model is %s, and this plan is for the whole pretraining model, %s",
                           type, f->whole));
        *out = f;
        return SBP_OK;
    }
    return SBP_BAD_INPUT(
        err,
        "%s: this LiBai config is for %s, and sbp builds only its T5, mT5, GPT, BERT and Llama; "
        "plan other models through the C API",
        where_at(r, "model._target_"), target);
}

static void read_t5_type(const reader *r)
{
    const char *assumed = is_multilingual(r) ? "mt5" : "t5";
    if (copy(r, "model.model_type", "model.cfg.model_type"))
        return;
    derive(r, "model.model_type", "model._target_", assumed);
    warn(r, "model.cfg", sbp_print(r->arena, "model.cfg has no model_type; assuming %s", assumed));
}

static sbp_status read_t5_rest(const reader *r, sbp_error *err)
{
    int64_t width = 1;
    int64_t heads = 1;
    SBP_TRY(read_count(&width, r, "model.cfg.hidden_size", err));
    SBP_TRY(read_count(&heads, r, "model.cfg.num_attention_heads", err));
    if (!copy(r, "model.d_kv", "model.cfg.head_size"))
        derive_count(r, "model.d_kv", "model.cfg.hidden_size", width / heads);
    if (!copy(r, "model.relative_attention_num_buckets",
              "model.cfg.relative_attention_num_buckets"))
        warn(r, "model.cfg",
             "this T5 has learned positions and biases; it is planned as Hugging Face's T5 of the "
             "same sizes");
    (void)(copy(r, "train.target_length", "dataloader.train.collate_fn.targets_length") ||
           copy(r, "train.target_length", "dataloader.train.dataset.max_seq_length_dec"));
    return SBP_OK;
}

static sbp_status read_model(reader *r, sbp_error *err)
{
    const family *f = NULL;
    SBP_TRY(find_family(&f, r, err));
    r->is_t5 = !f->type;
    if (r->is_t5)
        read_t5_type(r);
    else
        derive(r, "model.model_type", "model._target_", f->type);
    for (int k = 0; k < MOST_KEYS && f->keys[k][0]; k++) {
        const char *path = sbp_print(r->arena, "model.cfg.%s", f->keys[k][1]);
        if (!copy(r, sbp_print(r->arena, "model.%s", f->keys[k][0]), path) && k < f->needed)
            return SBP_BAD_INPUT(err, "%s: %s is missing; give the config.yaml that LiBai saved",
                                 where_at(r, path), path);
    }
    (void)(copy(r, "train.sequence_length", "dataloader.train.collate_fn.max_seq_length") ||
           copy(r, "train.sequence_length", "dataloader.train.dataset.max_seq_length"));
    return r->is_t5 ? read_t5_rest(r, err) : SBP_OK;
}

static sbp_status read_training(const reader *r, sbp_error *err)
{
    static const sbp_key share = {.type = SBP_KEY_QUANTITY, .most = 1e15};
    const char *optimizer = text_at(r, "optim._target_");
    const char *scheduler = text_at(r, "train.scheduler._target_");
    sbp_setting steps = {0};
    sbp_setting warmup = {0};
    bool is_mixed = false;
    SBP_TRY(read_switch(&is_mixed, r, "train.amp.enabled", err));
    SBP_TRY(read_as(&steps, r, "train.train_iter", &share, err));
    SBP_TRY(read_as(&warmup, r, "train.warmup_ratio", &share, err));
    derive(r, "train.precision", "train.amp", is_mixed ? "fp16" : "fp32");
    if (steps.number[0] >= 1)
        copy(r, "train.steps", "train.train_iter");
    derive(r, "train.schedule.warmup_steps", "train.warmup_ratio",
           sbp_print(r->arena, "%.0f", ceil(steps.number[0] * warmup.number[0])));
    derive(r, "train.schedule.type", "train.scheduler",
           strstr(scheduler, "Cosine")       ? "cosine"
           : strstr(scheduler, "Polynomial") ? "linear"
                                             : "constant");
    if (*optimizer && !sbp_path_ends_with(optimizer, ".Adam") &&
        !sbp_path_ends_with(optimizer, ".AdamW"))
        warn(r, "optim",
             sbp_print(r->arena, "the optimizer is %s, and this plan is for AdamW", optimizer));
    derive(r, "train.optimizer.type", "optim",
           sbp_path_ends_with(optimizer, ".Adam") ? "adam" : "adamw");
    copy(r, "train.seed", "train.seed");
    copy(r, "train.optimizer.lr", "optim.lr");
    copy(r, "train.optimizer.betas", "optim.betas");
    copy(r, "train.optimizer.eps", "optim.eps");
    copy(r, "train.optimizer.weight_decay", "optim.weight_decay");
    (void)(copy(r, "train.optimizer.clip_norm", "optim.params.clip_grad_max_norm") ||
           copy(r, "train.optimizer.clip_norm", "optim.parameters.clip_grad_max_norm"));
    return SBP_OK;
}

typedef struct {
    int64_t nodes, per_node, data, tensor, stages;
    int64_t samples, accumulation;
} sizes;

static sbp_status read_sizes(sizes *out, const reader *r, sbp_error *err)
{
    sizes s = {.nodes = 1, .tensor = 1, .stages = 1};
    int64_t micro = 0;
    SBP_TRY(read_count(&s.nodes, r, "train.dist.num_nodes", err));
    SBP_TRY(read_count(&s.per_node, r, "train.dist.num_gpus_per_node", err));
    SBP_TRY(read_count(&s.data, r, "train.dist.data_parallel_size", err));
    SBP_TRY(read_count(&s.tensor, r, "train.dist.tensor_parallel_size", err));
    SBP_TRY(read_count(&s.stages, r, "train.dist.pipeline_parallel_size", err));
    SBP_TRY(read_count(&micro, r, "train.train_micro_batch_size", err));
    SBP_TRY(read_count(&s.samples, r, "train.global_batch_size", err));
    SBP_TRY(read_count(&s.accumulation, r, "train.num_accumulation_steps", err));
    s.data = s.data ? s.data : sbp_max(1, s.nodes * s.per_node / (s.tensor * s.stages));
    s.per_node = s.per_node ? s.per_node : sbp_max(1, s.data * s.tensor * s.stages / s.nodes);
    if (s.nodes * s.per_node != s.data * s.tensor * s.stages)
        return SBP_BAD_INPUT(
            err,
            "%s: train.dist has %" PRId64 " GPUs, and its data, tensor and pipeline "
            "sizes multiply to %" PRId64 "; make them equal",
            where_at(r, "train.dist"), s.nodes * s.per_node, s.data * s.tensor * s.stages);
    if (!micro && !s.samples)
        return SBP_BAD_INPUT(err, "%s: the batch is missing; set train.train_micro_batch_size",
                             where_at(r, "train"));
    if (!s.accumulation)
        s.accumulation = micro ? sbp_max(1, s.samples / (micro * s.data)) : 1;
    if (micro && s.samples && s.samples != micro * s.data * s.accumulation)
        return SBP_BAD_INPUT(err,
                             "%s: global_batch_size is %" PRId64 ", and %" PRId64
                             " micro-batches of %" PRId64 " on %" PRId64
                             " data-parallel ranks make %" PRId64 "; remove one of the keys",
                             where_at(r, "train.global_batch_size"), s.samples, s.accumulation,
                             micro, s.data, micro * s.data * s.accumulation);
    s.samples = s.samples ? s.samples : micro * s.data * s.accumulation;
    *out = s;
    return SBP_OK;
}

/* Megatron's layout, except that T5's position tables are whole, and so is an untied head. */
static sbp_status read_hand_plan(reader *r, const sizes *s, sbp_error *err)
{
    bool has_zero = false;
    bool recomputes = false;
    SBP_TRY(read_switch(&has_zero, r, "train.zero_optimization.enabled", err));
    SBP_TRY(read_switch(&recomputes, r, "train.recompute_grad.enabled", err));
    SBP_TRY(read_switch(&recomputes, r, "train.activation_checkpoint.enabled", err));
    r->is_hand = true;
    derive(r, "parallel.strategy", "train.dist", "megatron");
    derive(r, "parallel.mesh", "train.dist",
           sbp_print(r->arena, "%" PRId64 "x%" PRId64, s->data, s->tensor));
    derive_count(r, "parallel.stages", "train.dist", s->stages);
    derive(r, "parallel.interleave", "train.dist", NULL);
    derive(r, "parallel.sequence_parallel", "train.dist", NULL);
    derive_count(r, "train.accumulation", "train.num_accumulation_steps", s->accumulation);
    derive(r, "parallel.recompute", "train.activation_checkpoint", recomputes ? "full" : "none");
    if (!has_zero || !copy(r, "parallel.zero", "train.zero_optimization.stage"))
        derive_count(r, "parallel.zero", "train.zero_optimization", has_zero);
    derive(r, "parallel.no_reshard", "train.dist", NULL);
    derive(r, "parallel.pins", "train.dist", NULL);
    if (!r->is_t5)
        return SBP_OK;
    derive(r, "parallel.pins.*.relative_attention_bias.weight", "train.dist", "(B, B)");
    if (is_multilingual(r)) {
        derive(r, "parallel.pins.lm_head.weight", "train.dist", "(B, B)");
        derive(r, "parallel.pins.lm_head", "train.dist", "(S(0), B)");
        derive(r, "parallel.pins.loss.*", "train.dist", "(S(0), B)");
    }
    return SBP_OK;
}

sbp_status sbp_libai_read(sbp_libai *out, sbp_arena *arena, const sbp_value *root, const char *name,
                          sbp_error *err)
{
    reader r = {out, arena, root, .name = name};
    sizes s = {0};
    *out = (sbp_libai){.warnings = ""};
    SBP_TRY(read_model(&r, err));
    SBP_TRY(read_training(&r, err));
    SBP_TRY(read_sizes(&s, &r, err));
    derive_count(&r, "cluster.nodes", "train.dist", s.nodes);
    derive_count(&r, "cluster.devices_per_node", "train.dist", s.per_node);
    derive_count(&r, "train.global_batch", "train.global_batch_size", s.samples);
    derive_count(&r, "train.accumulation", "train.num_accumulation_steps", s.accumulation);
    derive(&r, "parallel.mesh", "train.dist",
           sbp_print(arena, "%" PRId64 "x%" PRId64, s.data, s.tensor));
    return read_hand_plan(&r, &s, err);
}
