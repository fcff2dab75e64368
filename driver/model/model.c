#include "driver/model/model.h"
#include "planner/frameworks/framework.h"

#include <inttypes.h>
#include <string.h>

#include "driver/request.h"
#include "models/batch.h"
#include "planner/layouts/strategy.h"

enum {
    ASSUMED_T5_LENGTH = 512,
    LONGEST_ASSUMED_LENGTH = 4096,
    ASSUMED_SAMPLES_PER_DEVICE = 8,
    MOST_ASSUMED_TOKENS_PER_DEVICE = 65536
};

typedef struct {
    sbp_arena *arena;
    sbp_warnings *warnings;
    const sbp_config *config;
    sbp_request *request;
    const char *accumulation_where;
    sbp_model *model;
} model_reader;

/* One of the batch's sizes: the batch file's (if not 0), else the key's, else `assumed`. */
static int64_t read_size(const model_reader *r, const sbp_key *key, int64_t fixed, int64_t assumed)
{
    const sbp_assignment *given = r->config->given.at[key - sbp_keys];
    if (fixed && given && given->integer != fixed)
        sbp_warn_ignored(r->warnings, given,
                         sbp_print(r->arena, "data.batch makes it %" PRId64, fixed));
    if (!fixed && !given && assumed)
        sbp_warn(r->warnings, "%s is not set; assuming %" PRId64, key->name, assumed);
    return fixed ? fixed : given ? given->integer : assumed;
}

/* Of a micro-batch. Long samples are fewer, down to one for each replica that the keys ask for. */
static int64_t assumed_samples(const model_reader *r, int64_t length)
{
    const sbp_by_key *given = &r->config->given;
    int64_t devices = sbp_cluster_devices(&r->request->cluster);
    int64_t samples = SBP_GIVEN_OR(r->config, micro_batch, ASSUMED_SAMPLES_PER_DEVICE) * devices;
    bool may_split_samples = !given->mesh && !given->dp_shard &&
                             !sbp_strategies[r->config->settings.strategy].is_baseline;
    int64_t sharing = given->cp ? r->config->settings.cp : may_split_samples ? devices : 1;
    while (!given->micro_batch && samples % 2 == 0 && samples / 2 * sharing >= devices &&
           samples * length > MOST_ASSUMED_TOKENS_PER_DEVICE * devices)
        samples /= 2;
    return samples;
}

/* With a `length` of 0, as for T5, the assumed batch does not depend on it. */
static sbp_status read_samples(const model_reader *r, int64_t fixed, int64_t length, sbp_error *err)
{
    int64_t accumulation = r->request->accumulation;
    int64_t samples = read_size(r, SBP_KEY(global_batch), fixed,
                                r->config->settings.accumulation * assumed_samples(r, length));
    if (samples % accumulation != 0)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " samples do not make %" PRId64
                             " equal micro-batches; set train.accumulation to %s",
                             r->accumulation_where, samples, accumulation,
                             sbp_divisors_text(samples, 1).text);
    r->model->batch.samples = samples / accumulation;
    return SBP_OK;
}

static void read_t5_lengths(sbp_batch_spec *batch, const model_reader *r,
                            const sbp_batch_spec *fixed)
{
    const sbp_settings *settings = &r->config->settings;
    batch->source_length =
        read_size(r, SBP_KEY(sequence_length), fixed->source_length, ASSUMED_T5_LENGTH);
    batch->target_length = read_size(r, SBP_KEY(target_length), fixed->target_length,
                                     r->config->given.pairs ? batch->source_length : 0);
    if (!batch->target_length)
        batch->target_length =
            sbp_t5_spans_for(batch->source_length, settings->noise_density, settings->span_length)
                .targets;
}

/* Zeros without one. */
static sbp_status measure_batch(sbp_batch_spec *out, const model_reader *r, sbp_error *err)
{
    const sbp_assignment *file = r->config->given.batch_file;
    *out = (sbp_batch_spec){0};
    return file ? sbp_error_at(file->where, sbp_batch_measure(out, r->arena, file->text, err), err)
                : SBP_OK;
}

static sbp_status read_t5(const model_reader *r, sbp_error *err)
{
    sbp_batch_spec *batch = &r->model->batch;
    sbp_batch_spec fixed;
    SBP_TRY(sbp_resolve_t5(&r->model->t5, r->arena, r->config, err));
    SBP_TRY(measure_batch(&fixed, r, err));
    SBP_TRY(read_samples(r, fixed.samples, 0, err));
    read_t5_lengths(batch, r, &fixed);
    r->model->facts = sbp_facts_of_t5(&r->model->t5);
    return SBP_OK;
}

/* No plan depends on the key, so nothing has checked its value. */
static double initializer_range(const sbp_assignment *given, const sbp_family *family)
{
    double range = 0;
    if (given && sbp_quantity_parse(&range, given->value->text, SBP_IN_NUMBER, NULL) == SBP_OK)
        return range;
    return family->facts.initializer_range > 0 ? family->facts.initializer_range : 0.02;
}

/* PyTorch counts a negative id from the end. */
static int64_t padding_of(const sbp_model_facts *m, const sbp_config *config)
{
    const sbp_assignment *given = config->last.pad_token_id;
    const char *text = given ? given->value->text : config->family->pad_token_id;
    int64_t id = 0;
    if (!config->family->pad_token_id || !sbp_integer_parse(&id, text) || id >= m->vocabulary ||
        id < -m->vocabulary)
        return -1;
    return id < 0 ? id + m->vocabulary : id;
}

/* sbp train keys its masks by place, so such a model's sequences stay in their order. */
static bool drops_out(const sbp_model *model)
{
    const sbp_model_facts *m = &model->facts;
    return m->dropout + m->attention_dropout + m->embedding_dropout + m->inner_dropout +
               model->lora.dropout >
           0;
}

static sbp_status read_transformer(const model_reader *r, sbp_error *err)
{
    const sbp_config *config = r->config;
    const sbp_architecture *architecture = config->family->architecture;
    sbp_model *model = r->model;
    sbp_batch_spec fixed;
    SBP_TRY(sbp_resolve_transformer(model, r->arena, config, err));
    SBP_TRY(measure_batch(&fixed, r, err));
    int64_t positions = model->facts.positions - model->facts.reserved_positions;
    int64_t length = read_size(r, SBP_KEY(sequence_length), fixed.source_length,
                               sbp_max(1, sbp_min(positions, LONGEST_ASSUMED_LENGTH)));
    SBP_TRY(read_samples(r, fixed.samples, length, err));
    if (architecture->positions_key && length > positions)
        return SBP_BAD_INPUT(err,
                             "%s: the model has %" PRId64 " positions, and the length is %" PRId64
                             "; lower train.sequence_length, or raise %s",
                             SBP_WHERE(config, sequence_length), positions, length,
                             architecture->positions_key);
    sbp_warn_ignored(r->warnings, config->given.target_length, "only T5 has targets of their own");
    model->facts.sequence_length = model->batch.source_length = length;
    model->facts.initializer_range =
        initializer_range(config->given.initializer_range, config->family);
    model->facts.padding = padding_of(&model->facts, config);
    const sbp_software *software = &r->request->software;
    model->batch.balances_context = software->runtime || (!software->is_eager && !drops_out(model));
    if (architecture->has_rope)
        sbp_resolve_rope(&model->facts, r->arena, config);
    return SBP_OK;
}

/* Where the planned model is not quite the one that the config describes. */
static void note_departures(const model_reader *r)
{
    const sbp_config *config = r->config;
    const sbp_architecture *whole = config->family->architecture;
    const sbp_assignment *named = config->given.architectures;
    sbp_model_facts *facts = &r->model->facts;
    if (named && !strstr(named->text, whole->classes[0]) &&
        !(whole->classes[1] && strstr(named->text, whole->classes[1]))) {
        *SBP_PUSH(r->arena, facts->departures) =
            "for pretraining, and not as its `architectures` says";
        sbp_warn(r->warnings,
                 "%s: architectures is %s, and this plan is for the whole pretraining model: %s",
                 named->where, named->text, whole->parts);
    }
    if (config->given.quantization_config) {
        *SBP_PUSH(r->arena, facts->departures) = "unquantised, without its quantization_config";
        sbp_warn(r->warnings,
                 "%s: the weights are quantised, and this plan is for the unquantised model, in %s",
                 config->given.quantization_config->where, facts->precision);
    }
    if (config->departure && !config->given.model_from)
        *SBP_PUSH(r->arena, facts->departures) = config->departure;
}

/* The graph that the search starts from is that of the largest micro-batch that can be built. */
static sbp_status limit_samples(const model_reader *r, sbp_error *err)
{
    sbp_model *model = r->model;
    int64_t all = model->facts.global_batch;
    int64_t most = sbp_model_most_samples(model);
    int64_t *count = &r->request->accumulation;
    int64_t stride = *count;
    bool is_open = !r->config->given.accumulation;
    while (is_open && *count < sbp_min(all, SBP_MAX_ACCUMULATION) &&
           (all % *count || all / *count > most))
        *count += stride;
    model->batch.samples = all / *count;
    if (all % *count == 0 && model->batch.samples <= most)
        return SBP_OK;
    return SBP_BAD_INPUT(err,
                         "%s: a micro-batch of this model has at most %" PRId64
                         " samples of that length; raise train.accumulation",
                         r->accumulation_where, most);
}

/* Where the framework has no fused attention for the model. */
static bool must_store_scores(const model_reader *r)
{
    const sbp_request *request = r->request;
    const char *families = request->software.runtime ? request->framework->stores_scores : NULL;
    return families && r->config->family &&
           (sbp_family_is_among(r->config->family, families) || r->config->settings.alibi);
}

static sbp_status read_family(const model_reader *r, sbp_dtype precision, sbp_error *err)
{
    const sbp_config *config = r->config;
    sbp_model *model = r->model;
    model->family = config->family;
    model->is_resizable = true;
    model->batch = (sbp_batch_spec){.precision = precision,
                                    .is_plain = config->settings.attention || must_store_scores(r)};
    model->z_loss = config->settings.z_loss;
    SBP_TRY(model->family && model->family->architecture->add ? read_transformer(r, err)
                                                              : read_t5(r, err));
    model->type = sbp_print(r->arena, "%s", config->given.model_type->text);
    model->facts.has_details = true;
    model->facts.precision = sbp_dtype_name(precision);
    model->facts.attention = model->batch.is_plain ? "plain" : "fused";
    model->facts.global_batch = model->batch.samples * r->request->accumulation;
    model->facts.sequence_length = model->batch.source_length;
    model->facts.target_length = model->batch.target_length;
    sbp_find_obstacle(model, r->arena, config);
    return SBP_OK;
}

sbp_status sbp_resolve_trained(sbp_model *out, sbp_warnings *warnings, const sbp_config *config,
                               sbp_error *err)
{
    sbp_request alone = {.cluster = sbp_cluster_of(sbp_preset_find("cpu"), 1, 1),
                         .accumulation = 1};
    const model_reader r = {.arena = warnings->arena,
                            .warnings = warnings,
                            .config = config,
                            .request = &alone,
                            .model = out};
    *out = (sbp_model){0};
    SBP_TRY(sbp_config_check_supported(config, err));
    if (config->model == sbp_graph_keys)
        return SBP_BAD_INPUT(err,
                             "%s: a graph can be planned, and sbp train has data only for built-in "
                             "models; a C program can train one (docs/api.md)",
                             config->name);
    SBP_TRY(sbp_resolve_finetuning(out, r.arena, config, err));
    SBP_TRY(read_family(&r, SBP_FP32, err));
    return out->obstacle ? SBP_BAD_INPUT(err, "%s: this can be planned, and not trained: %s",
                                         config->name, out->obstacle)
                         : SBP_OK;
}

static sbp_status read_built_in(const model_reader *r, sbp_dtype precision, sbp_error *err)
{
    const sbp_config *config = r->config;
    sbp_model *model = r->model;
    SBP_TRY(read_family(r, precision, err));
    SBP_TRY(limit_samples(r, err));
    note_departures(r);
    return sbp_error_at(config->name,
                        sbp_model_build(&model->graph, r->arena, model, model->batch.samples, err),
                        err);
}

sbp_status sbp_resolve_sizes(sbp_model_facts *out, sbp_arena *arena, const sbp_config *config,
                             sbp_error *err)
{
    sbp_model *model = SBP_NEW(arena, sbp_model, 1);
    if (config->model == sbp_graph_keys)
        return SBP_BAD_INPUT(err, "%s: a graph names no heads; give a model's config.json",
                             config->name);
    if (!config->family)
        SBP_TRY(sbp_config_check_supported(config, err));
    if (config->family && config->family->architecture->add) {
        SBP_TRY(sbp_resolve_transformer(model, arena, config, err));
        *out = model->facts;
    } else {
        SBP_TRY(sbp_resolve_t5(&model->t5, arena, config, err));
        *out = sbp_facts_of_t5(&model->t5);
    }
    return SBP_OK;
}

sbp_status sbp_resolve_model(sbp_request *request, sbp_warnings *warnings, sbp_arena *arena,
                             const sbp_config *config, sbp_dtype precision,
                             const char *accumulation_where, sbp_error *err)
{
    const model_reader r = {.arena = arena,
                            .warnings = warnings,
                            .config = config,
                            .request = request,
                            .accumulation_where = accumulation_where,
                            .model = SBP_NEW(arena, sbp_model, 1)};
    r.model->implementations = request->software.implementations;
    SBP_TRY(sbp_resolve_finetuning(r.model, arena, config, err));
    SBP_TRY(config->model == sbp_graph_keys
                ? sbp_resolve_import(r.model, warnings, arena, config, precision, err)
                : read_built_in(&r, precision, err));
    if (r.model->is_module)
        SBP_TRY(sbp_resolve_module(request, r.model, arena, config, err));
    sbp_arena *scratch = sbp_arena_child(arena);
    SBP_TRY(sbp_check_finetuning(r.model, warnings, scratch, config, err));
    sbp_arena_free(scratch);
    request->model = r.model;
    request->graph = r.model->graph;
    return SBP_OK;
}
