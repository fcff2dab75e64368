/* The keys that ask for a standard scheme: parallel.tp, cp, ep, etp and dp_shard, with
 * train.micro_batch and software.context. What cannot work is refused here, by its cause. */
#include <inttypes.h>
#include <string.h>

#include "driver/request.h"
#include "planner/frameworks/framework.h"

static const sbp_assignment *first_given(const sbp_config *config)
{
    const sbp_by_key *given = &config->given;
    const sbp_assignment *const keys[] = {given->tp,  given->cp,       given->ep,
                                          given->etp, given->dp_shard, given->context};
    for (int k = 0; k < SBP_COUNT(keys); k++)
        if (keys[k])
            return keys[k];
    return NULL;
}

static int or_one(int degree)
{
    return degree ? degree : 1;
}

static sbp_status check_model(const sbp_request *request, const sbp_config *config, sbp_error *err)
{
    const sbp_degrees *d = &request->degrees;
    const sbp_model_facts *m = &request->model->facts;
    int64_t experts = sbp_graph_experts(request->graph);
    if (!experts && (d->experts > 1 || d->expert_tensor > 1))
        return SBP_BAD_INPUT(
            err, "%s: the model has no experts that a router chooses; remove parallel.%s",
            d->experts > 1 ? SBP_WHERE(config, ep) : SBP_WHERE(config, etp),
            d->experts > 1 ? "ep" : "etp");
    if (experts % or_one(d->experts))
        return SBP_BAD_INPUT(err, "%s: %" PRId64 " experts do not split over %d devices; use %s",
                             SBP_WHERE(config, ep), experts, d->experts,
                             sbp_divisors_text(experts, 1).text);
    if (d->tensor > 1)
        SBP_TRY_AT(SBP_WHERE(config, tp),
                   sbp_strategy_check(sbp_strategy_find("megatron"), request->graph, err), err);
    if (d->context > 1 && !sbp_graph_sequence_length(request->graph))
        return SBP_BAD_INPUT(err, "%s: this graph names no sequence to split; remove parallel.cp",
                             SBP_WHERE(config, cp));
    if (request->model->family && d->context > m->sequence_length)
        return SBP_BAD_INPUT(
            err, "%s: %" PRId64 " positions do not split over %d devices; lower parallel.cp",
            SBP_WHERE(config, cp), m->sequence_length, d->context);
    return SBP_OK;
}

static sbp_status check_product(const char *names, int64_t product, int devices,
                                const sbp_request *request, sbp_error *err)
{
    if (devices % product == 0)
        return SBP_OK;
    return SBP_BAD_INPUT(err,
                         "%s: %s is %" PRId64 ", which does not divide the %d devices of %s; "
                         "make %s %s",
                         request->degrees_where, names, product, devices,
                         request->stages > 1 ? "a stage" : "the cluster",
                         strchr(names, ' ') ? "that product" : "it",
                         sbp_divisors_text(devices, 1).text);
}

static sbp_status check_devices(const sbp_request *request, sbp_error *err)
{
    const sbp_degrees *d = &request->degrees;
    int devices = sbp_mesh_devices(&request->mesh);
    int64_t model = (int64_t)or_one(d->tensor) * or_one(d->context);
    SBP_TRY(check_product(!d->context ? "tp"
                          : d->tensor ? "tp x cp"
                                      : "cp",
                          model, devices, request, err));
    SBP_TRY(check_product(model > 1 ? "tp x cp x dp_shard" : "dp_shard", model * or_one(d->shard),
                          devices, request, err));
    return check_product(d->expert_tensor ? "ep x etp" : "ep",
                         (int64_t)or_one(d->experts) * or_one(d->expert_tensor), devices, request,
                         err);
}

static sbp_status read_micro_batch(sbp_request *request, const sbp_config *config, sbp_error *err)
{
    int64_t all = request->model->facts.global_batch;
    if (!config->given.micro_batch || !request->model->is_resizable)
        return SBP_OK;
    request->micro_batch = config->settings.micro_batch;
    if (all % request->micro_batch)
        return SBP_BAD_INPUT(
            err, "%s: %" PRId64 " samples do not make micro-batches of %" PRId64 "; use %s",
            SBP_WHERE(config, micro_batch), all, request->micro_batch,
            sbp_divisors_text(all, 1).text);
    return SBP_OK;
}

/* A named baseline lends the scheme what it implies. */
static sbp_status adopt_strategy(sbp_request *request, const sbp_config *config, sbp_error *err)
{
    const sbp_strategy *named = request->strategy;
    sbp_degrees *d = &request->degrees;
    if (named->is_random)
        return SBP_BAD_INPUT(
            err, "%s: degrees ask for a standard scheme; remove them, or strategy random",
            request->degrees_where);
    if (!named->is_baseline)
        return SBP_OK;
    request->zero = sbp_strategy_zero(named, request->zero);
    request->sequence_parallel =
        SBP_GIVEN_OR(config, sequence_parallel, named->axes.tensor ? 0 : SBP_AUTO);
    d->tensor = named->axes.tensor ? d->tensor : or_one(d->tensor);
    d->context = config->given.context ? d->context : or_one(d->context);
    d->experts = or_one(d->experts);
    request->strategy = SBP_AUTO_STRATEGY;
    return SBP_OK;
}

/* sbp train gathers keys whole, and so does Transformer Engine under a sliding window. */
static sbp_status read_context(sbp_request *request, const sbp_config *config, sbp_error *err)
{
    const sbp_model *model = request->model;
    const sbp_framework *framework = request->framework;
    bool can_ring = model->family && model->family->architecture->add && !model->batch.is_plain &&
                    !request->software.is_eager &&
                    (!framework->runs_only_baselines ||
                     (sbp_has(framework->contexts, SBP_CONTEXT_RING) && !model->facts.windows));
    request->context = config->settings.context;
    if (request->context != SBP_AUTO && framework->runs_only_baselines &&
        !sbp_has(framework->contexts, request->context))
        return SBP_BAD_INPUT(
            err, "%s: sbp's export to %s does not carry %s; remove software.context",
            SBP_WHERE(config, context), framework->title, sbp_context_names[request->context]);
    request->has_ring =
        can_ring && (request->context == SBP_CONTEXT_RING ||
                     (request->context == SBP_AUTO && framework != sbp_framework_at(0)));
    if (request->context == SBP_CONTEXT_RING && !can_ring)
        return SBP_BAD_INPUT(err,
                             "%s: a ring is for the fused attention of a built-in model other than "
                             "T5, Megatron-LM's takes no window, and target torch has none; use "
                             "all_to_all or all_gather",
                             SBP_WHERE(config, context));
    return SBP_OK;
}

sbp_status sbp_resolve_degrees(sbp_request *request, sbp_arena *arena, const sbp_config *config,
                               sbp_error *err)
{
    const sbp_settings *settings = &config->settings;
    const sbp_assignment *first = first_given(config);
    request->degrees = (sbp_degrees){.tensor = settings->tp,
                                     .context = settings->cp,
                                     .experts = settings->ep,
                                     .expert_tensor = settings->etp,
                                     .shard = settings->dp_shard};
    request->has_degrees = first;
    request->is_standard = first || request->framework->runs_only_baselines;
    request->sequence_parallel = SBP_GIVEN_OR(config, sequence_parallel, SBP_AUTO);
    request->degrees_where = first ? sbp_print(arena, "%s", first->where) : NULL;
    request->micro_batch_where = sbp_print(arena, "%s", SBP_WHERE(config, micro_batch));
    SBP_TRY(read_context(request, config, err));
    SBP_TRY(read_micro_batch(request, config, err));
    if (!first)
        return SBP_OK;
    SBP_TRY(adopt_strategy(request, config, err));
    if (request->degrees.shard > 1 && request->zero == 0)
        return SBP_BAD_INPUT(
            err, "%s: ZeRO 0 shards nothing; remove parallel.dp_shard, or parallel.zero",
            SBP_WHERE(config, dp_shard));
    SBP_TRY(check_model(request, config, err));
    return check_devices(request, err);
}
