/* The list of frameworks, and the limits that their rows state as data. */
#include "planner/frameworks/framework.h"

#include <inttypes.h>
#include <string.h>

static const sbp_implementation own_ops[] = {
    {.op = "linear", .module = "lm_head", .is_unpadded = true}, {0}};

static const sbp_framework own = {
    .name = "sbp",
    .title = "sbp",
    .software = {SBP_PLAIN_FACTORS, .implementations = own_ops,
                 .overlap = SBP_OVERLAPS_OF(GRAD) | SBP_OVERLAPS_OF(PARAM)},
    .overlaps = (1U << SBP_OVERLAPS) - 1,
    .has_own_attention = true};

static const sbp_framework *const frameworks[] = {
    &own, &sbp_megatron, &sbp_torchtitan, &sbp_transformers, &sbp_deepspeed, &sbp_torch};

const sbp_framework *sbp_framework_at(int index)
{
    return index < SBP_COUNT(frameworks) ? frameworks[index] : NULL;
}

const sbp_framework *sbp_framework_find(const char *name)
{
    for (int f = 0; f < SBP_COUNT(frameworks); f++)
        if (strcmp(frameworks[f]->name, name) == 0)
            return frameworks[f];
    return NULL;
}

static sbp_status check_family(const sbp_request *request, sbp_error *err)
{
    const sbp_framework *framework = request->framework;
    const sbp_family *family = request->model->family;
    if (!family)
        return SBP_BAD_INPUT(
            err, "%s: %s runs built-in models, and not this graph; remove parallel.target",
            request->framework_where, framework->title);
    if (!framework->families || sbp_family_is_among(family, framework->families))
        return SBP_OK;
    return SBP_BAD_INPUT(err,
                         "%s: sbp knows no %s in %s, only:%.*s. Use parallel.target transformers, "
                         "which has every family",
                         request->framework_where, family->name, framework->title,
                         (int)strlen(framework->families) - 1, framework->families);
}

static sbp_status check_features(const sbp_request *request, sbp_error *err)
{
    const sbp_framework *framework = request->framework;
    const sbp_model *model = request->model;
    const sbp_degrees *degrees = &request->degrees;
    const struct {
        bool is_asked, is_offered;
        const char *what;
    } rows[] = {
        {model->lora.rank > 0, sbp_framework_has(framework, SBP_HAS_LORA), "train.lora"},
        {model->frozen.count > 0, sbp_framework_has(framework, SBP_HAS_FROZEN), "train.frozen"},
        {model->is_fp8, sbp_framework_has(framework, SBP_HAS_FP8), "fp8"},
        {model->batch.is_plain, sbp_framework_has(framework, SBP_HAS_PLAIN_ATTENTION),
         "plain attention"},
        {degrees->tensor > 1 || request->strategy->axes.tensor,
         sbp_framework_has(framework, SBP_HAS_TENSOR), "tensor parallelism"},
        {degrees->experts > 1 || degrees->expert_tensor > 1,
         sbp_framework_has(framework, SBP_HAS_EXPERT), "expert parallelism"},
        {degrees->context > 1, framework->contexts != 0, "context parallelism"},
        {request->stages > 1, sbp_framework_has(framework, SBP_HAS_PIPELINE), "pipelines"},
        {request->recompute == SBP_RECOMPUTE_SELECTIVE, framework->has_selective,
         "selective recomputation"}};
    if (model->batch.precision == SBP_FP16 && !sbp_framework_has(framework, SBP_HAS_FP16))
        return SBP_BAD_INPUT(
            err,
            "%s: sbp's export to %s does not carry fp16, which is the default of a device without "
            "bf16; set train.precision to bf16 or fp32, or use deepspeed or megatron",
            request->framework_where, framework->title);
    for (int r = 0; r < SBP_COUNT(rows); r++)
        if (rows[r].is_asked && !rows[r].is_offered)
            return SBP_BAD_INPUT(err,
                                 "%s: sbp's export to %s does not carry %s; remove one of the two",
                                 request->framework_where, framework->title, rows[r].what);
    return SBP_OK;
}

sbp_status sbp_framework_check_request(const sbp_request *request, sbp_error *err)
{
    const sbp_framework *framework = request->framework;
    if (request->software.is_eager && request->model->is_fp8)
        return SBP_BAD_INPUT(err, "%s: sbp.torch.apply has no fp8; use train.precision bf16",
                             request->framework_where);
    if (!framework->runs_only_baselines)
        return SBP_OK;
    SBP_TRY(check_family(request, err));
    SBP_TRY(check_features(request, err));
    if (request->constraints.count || request->strategy->is_random)
        return SBP_BAD_INPUT(err, "%s: %s's layouts are fixed; remove %s", request->framework_where,
                             framework->title,
                             !request->constraints.count             ? "strategy random"
                             : request->constraints.at[0].no_reshard ? "parallel.no_reshard"
                                                                     : "the pins");
    return framework->check_request ? framework->check_request(request, err) : SBP_OK;
}

unsigned sbp_framework_zero_stages(const sbp_request *request, const sbp_parallel *parallel,
                                   const sbp_strategy *strategy)
{
    const sbp_framework *framework = request->framework;
    unsigned stages =
        framework->runs_only_baselines ? framework->zero_stages[parallel->stages > 1] : 15;
    int given = sbp_strategy_zero(strategy, request->zero);
    return given == SBP_AUTO ? stages : stages & 1U << given;
}

static sbp_status check_zero(const sbp_request *request, const sbp_parallel *parallel,
                             const sbp_strategy *strategy, sbp_error *err)
{
    unsigned offered = request->framework->zero_stages[parallel->stages > 1];
    sbp_text options = {0};
    if (sbp_framework_zero_stages(request, parallel, strategy))
        return SBP_OK;
    for (int zero = 0, i = 0; zero <= 3; zero++)
        if (sbp_has(offered, zero))
            sbp_text_add_option(&options, i++, __builtin_popcount(offered),
                                sbp_count_text(zero).text);
    return SBP_BAD_INPUT(err, "%s has no ZeRO %d%s; use ZeRO %s%s", request->framework->title,
                         sbp_strategy_zero(strategy, request->zero),
                         parallel->stages > 1 ? " in pipelines" : "", options.text,
                         parallel->stages > 1 ? ", or one stage" : "");
}

/* What a candidate needs of a framework, whatever its sizes. */
static sbp_status check_kind(const sbp_request *request, const sbp_parallel *parallel,
                             const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_framework *framework = request->framework;
    const sbp_degrees parts = sbp_degrees_of(strategy, &parallel->mesh);
    const sbp_axis_roles *axes = &strategy->axes;
    sbp_context context = axes->exchanged     ? SBP_CONTEXT_ALL_TO_ALL
                          : request->has_ring ? SBP_CONTEXT_RING
                                              : SBP_CONTEXT_ALL_GATHER;
    const struct {
        bool is_lacking;
        const char *what;
    } rows[] = {
        {parts.tensor > 1 && !sbp_framework_has(framework, SBP_HAS_TENSOR), "tensor parallelism"},
        {(axes->experts || parts.expert_tensor > parts.tensor) &&
             !sbp_framework_has(framework, SBP_HAS_EXPERT),
         "expert parallelism"},
        {parallel->stages > 1 && !sbp_framework_has(framework, SBP_HAS_PIPELINE), "pipelines"},
        {axes->replicas && !sbp_framework_has(framework, SBP_HAS_HSDP), "parallel.dp_shard"},
        {axes->context && !sbp_has(framework->contexts, (int)context), "this context parallelism"}};
    for (int r = 0; r < SBP_COUNT(rows); r++)
        if (rows[r].is_lacking)
            return SBP_BAD_INPUT(err, "sbp's export to %s does not carry %s", framework->title,
                                 rows[r].what);
    return check_zero(request, parallel, strategy, err);
}

sbp_status sbp_framework_check(const sbp_request *request, const sbp_parallel *parallel,
                               const sbp_strategy *strategy, sbp_error *err)
{
    const sbp_framework *framework = request->framework;
    if (!framework->runs_only_baselines)
        return SBP_OK;
    SBP_TRY(check_kind(request, parallel, strategy, err));
    if (framework->check)
        SBP_TRY(framework->check(request, parallel, strategy, err));
    return sbp_framework_check_even(
        request, request->model->facts.global_batch / parallel->accumulation,
        "samples a micro-batch", sbp_degrees_of(strategy, &parallel->mesh).data, err);
}

sbp_status sbp_framework_refuse(const sbp_request *request, const sbp_strategy *strategy,
                                sbp_error *err)
{
    const sbp_model_facts *m = &request->model->facts;
    const sbp_framework *framework = request->framework;
    sbp_parallel parallel = sbp_parallel_of(request);
    if (!request->open.mesh || !framework->runs_only_baselines)
        return sbp_framework_check(request, &parallel, strategy, err);
    parallel.mesh = (sbp_mesh){1, {1}}; /* on which all is even */
    SBP_TRY(sbp_framework_check(request, &parallel, strategy, err));
    return SBP_BAD_INPUT(err,
                         "no mesh%s of the %d devices gives %s even shards of the %" PRId64
                         " samples, %" PRId64 " heads and %" PRId64 " positions",
                         request->interleave > 1 ? " and interleaved pipeline" : "",
                         sbp_cluster_devices(&request->cluster), framework->title, m->global_batch,
                         m->key_value_heads, m->sequence_length);
}
