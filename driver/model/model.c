/* From a config to its model's graph, for one micro-batch. */
#include <inttypes.h>
#include <string.h>

#include "driver/model/windows.h"
#include "driver/request.h"
#include "models/families/t5_batch.h"
#include "report/plan_file/facts.h"

enum { ASSUMED_T5_LENGTH = 512, LONGEST_ASSUMED_LENGTH = 4096, ASSUMED_SAMPLES_A_DEVICE = 8 };

typedef struct {
    sbp_plan *plan;
    const sbp_config *config;
    const char *accumulation_where;
    sbp_dtype precision;
    bool is_plain;
} context;

const char *sbp_activation_op(const char *name)
{
    return strcmp(name, "swish") == 0               ? "silu"
           : strcmp(name, "gelu_pytorch_tanh") == 0 ? "gelu_new"
                                                    : name;
}

const char *sbp_heads_key(const sbp_config *config)
{
    unsigned model = sbp_config_model(config);
    return model & SBP_FOR_T5     ? "model.num_heads"
           : model & SBP_FOR_GPT2 ? "model.n_head"
                                  : "model.num_attention_heads";
}

/* One of the batch's sizes: the batch file's (if not 0), else the key's, else `assumed`. */
static int64_t read_size(const context *c, const char *key, int64_t fixed, int64_t assumed)
{
    sbp_plan *plan = c->plan;
    const sbp_setting *given = sbp_config_get(c->config, key);
    if (fixed && given && given->integer != fixed)
        sbp_plan_warn(plan,
                      sbp_print(plan->arena, "%s: %s is ignored: data.batch makes it %" PRId64,
                                given->where, key, fixed));
    if (!fixed && !given && assumed)
        sbp_plan_warn(plan,
                      sbp_print(plan->arena, "%s is not set; assuming %" PRId64, key, assumed));
    return fixed ? fixed : given ? given->integer : assumed;
}

/* Of one micro-batch. */
static sbp_status read_samples(int64_t *out, const context *c, int64_t fixed, sbp_error *err)
{
    const sbp_request *request = &c->plan->request;
    int64_t samples =
        read_size(c, "train.global_batch", fixed,
                  sbp_config_integer(c->config, "train.accumulation", 1) *
                      ASSUMED_SAMPLES_A_DEVICE * sbp_cluster_devices(&request->cluster));
    if (samples % request->accumulation != 0)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " samples do not make %" PRId64
                             " equal micro-batches; set train.accumulation to %s",
                             c->accumulation_where, samples, request->accumulation,
                             sbp_divisors_text(samples, 1).text);
    *out = samples / request->accumulation;
    return SBP_OK;
}

/* `facts` has the model's own, and the lengths. */
static void keep_facts(const context *c, sbp_model_facts facts, int64_t samples)
{
    facts.precision = sbp_dtype_name(c->precision);
    facts.attention = c->is_plain ? "plain" : "fused";
    facts.activation = sbp_print(c->plan->arena, "%s", facts.activation);
    facts.global_batch = samples * c->plan->request.accumulation;
    c->plan->facts = sbp_copy(c->plan->arena, &facts, sizeof facts);
}

static sbp_status build_t5(sbp_graph **out, const context *c, sbp_error *err)
{
    sbp_arena *arena = c->plan->arena;
    const sbp_setting *file = sbp_config_get(c->config, "data.batch");
    sbp_t5 model;
    sbp_t5_batch fixed = {0};
    sbp_t5_batch batch = {.precision = c->precision, .is_plain = c->is_plain};
    SBP_TRY(sbp_resolve_t5(&model, arena, c->config, err));
    if (file)
        SBP_TRY(sbp_error_at(file->where, sbp_batch_measure(&fixed, arena, file->text, err), err));
    SBP_TRY(read_samples(&batch.samples, c, fixed.samples, err));
    batch.source_length =
        read_size(c, "train.sequence_length", fixed.source_length, ASSUMED_T5_LENGTH);
    batch.target_length = read_size(c, "train.target_length", fixed.target_length, 0);
    if (!batch.target_length)
        batch.target_length = sbp_t5_spans_for(batch.source_length).targets;
    keep_facts(c, sbp_facts_of_t5(&model, &batch), batch.samples);
    return sbp_error_at(c->config->name, sbp_t5_build(out, arena, &model, &batch, err), err);
}

static sbp_status build_transformer(sbp_graph **out, const context *c, sbp_error *err)
{
    const sbp_config *config = c->config;
    sbp_transformer model;
    sbp_architecture *architecture = NULL;
    int64_t samples = 0;
    SBP_TRY(sbp_resolve_transformer(&model, &architecture, config, err));
    SBP_TRY(sbp_resolve_windows(&model, c->plan->arena, config, err));
    SBP_TRY(read_samples(&samples, c, 0, err));
    int64_t length =
        read_size(c, "train.sequence_length", 0, sbp_min(model.positions, LONGEST_ASSUMED_LENGTH));
    if (architecture != sbp_llama && length > model.positions)
        return SBP_BAD_INPUT(err,
                             "%s: the model has %" PRId64 " positions, and the length is %" PRId64
                             "; lower train.sequence_length, or raise model.%s",
                             sbp_config_where(config, "train.sequence_length"), model.positions,
                             length,
                             architecture == sbp_gpt2 ? "n_positions" : "max_position_embeddings");
    sbp_plan_warn_if_set(c->plan, config, "train.target_length",
                         "only T5 has targets of their own");
    sbp_plan_warn_if_set(c->plan, config, "data.batch", "it is read only for T5");
    keep_facts(c, sbp_facts_of_transformer(&model, config, length), samples);
    sbp_builder b = sbp_build_start(c->plan->arena, samples, c->precision, c->is_plain);
    b.balances_context = sbp_config_is_for_megatron(config);
    return sbp_error_at(config->name,
                        sbp_transformer_build(out, b, architecture, &model, length, err), err);
}

static void note_other_heads(sbp_words *departures, const context *c)
{
    static const struct {
        unsigned models;
        const char *endings[2], *parts;
    } wholes[] = {
        {.models = SBP_FOR_T5,
         .endings = {"ForConditionalGeneration", "WithLMHead"},
         .parts = "encoder, decoder and output head"},
        {.models = SBP_FOR_GPT2 | SBP_FOR_LLAMA,
         .endings = {"ForCausalLM", "LMHeadModel"},
         .parts = "decoder and output head"},
        {.models = SBP_FOR_BERT,
         .endings = {"ForPreTraining"},
         .parts = "encoder, pooler, and the heads for tokens and for sentences"},
    };
    const sbp_setting *named = sbp_config_get(c->config, "model.architectures");
    for (int w = 0; named && w < SBP_COUNT(wholes); w++)
        if (wholes[w].models & sbp_config_model(c->config) &&
            !strstr(named->text, wholes[w].endings[0]) &&
            !(wholes[w].endings[1] && strstr(named->text, wholes[w].endings[1]))) {
            *SBP_PUSH(c->plan->arena, *departures) =
                "for pretraining, and not as its `architectures` says";
            sbp_plan_warn(
                c->plan,
                sbp_print(
                    c->plan->arena,
                    "%s: architectures is %s, and this plan is for the whole pretraining model: %s",
                    named->where, named->text, wholes[w].parts));
        }
}

static void note_quantization(sbp_words *departures, const context *c)
{
    const sbp_setting *quantized = sbp_config_get(c->config, "model.quantization_config");
    if (!quantized)
        return;
    *SBP_PUSH(c->plan->arena, *departures) = "unquantised, without its quantization_config";
    sbp_plan_warn(
        c->plan,
        sbp_print(
            c->plan->arena,
            "%s: the weights are quantised, and this plan is for the unquantised model, in %s",
            quantized->where, sbp_dtype_name(c->precision)));
}

sbp_status sbp_resolve_model(sbp_plan *plan, const sbp_config *config, sbp_dtype precision,
                             const char *accumulation_where, sbp_error *err)
{
    const context c = {.plan = plan,
                       .config = config,
                       .accumulation_where = accumulation_where,
                       .precision = precision,
                       .is_plain = sbp_config_integer(config, "train.attention", 0)};
    unsigned model = sbp_config_model(config);
    sbp_graph *graph = NULL;
    if (model == SBP_FOR_GRAPH)
        return sbp_resolve_import(plan, config, precision, err);
    SBP_TRY((!model || model & SBP_FOR_T5 ? build_t5 : build_transformer)(&graph, &c, err));
    plan->request.graph = graph;
    plan->model = sbp_config_get(config, "model.model_type")->text;
    sbp_model_facts *facts = sbp_copy(plan->arena, plan->facts, sizeof *facts);
    note_other_heads(&facts->departures, &c);
    note_quantization(&facts->departures, &c);
    if (config->departure && !sbp_config_get(config, "model.from"))
        *SBP_PUSH(plan->arena, facts->departures) = config->departure;
    plan->facts = facts;
    return SBP_OK;
}
