/* parallel.target and the keys of `software`: who runs the plan, and how. */
#include <math.h>
#include <string.h>

#include "driver/request.h"
#include "planner/frameworks/framework.h"

const sbp_key *const sbp_constant_keys[SBP_CONSTANTS] = {
    [SBP_KERNEL_FACTOR] = SBP_KEY(kernel_factor),         [SBP_LINK_FACTOR] = SBP_KEY(link_factor),
    [SBP_NETWORK_FACTOR] = SBP_KEY(network_factor),       [SBP_HOST_TIME] = SBP_KEY(host_time),
    [SBP_HANDOVER_TIME] = SBP_KEY(handover_time),         [SBP_STEP_TIME] = SBP_KEY(step_time),
    [SBP_ACTIVATION_FACTOR] = SBP_KEY(activation_factor), [SBP_SLACK] = SBP_KEY(slack)};

const sbp_framework *sbp_framework_of(const sbp_config *config)
{
    return sbp_framework_at(SBP_GIVEN_OR(config, target, config->settings.fitted_for));
}

static sbp_status read_compile(sbp_software *software, const sbp_framework *framework,
                               const sbp_config *config, sbp_error *err)
{
    /* Eagerly, the casts to fp8 take longer than the products save. */
    bool is_fp8 = config->settings.precision == SBP_PRECISION_FP8;
    software->compiles = SBP_GIVEN_OR(config, compile, framework->compiled_ops && is_fp8);
    if (software->compiles && !framework->compiled_ops)
        return SBP_BAD_INPUT(
            err,
            "%s: sbp prices torch.compile only for parallel.target torch, torchtitan and "
            "transformers; remove software.compile",
            SBP_WHERE(config, compile));
    if (!software->compiles && framework->compiled_ops && is_fp8)
        return SBP_BAD_INPUT(err,
                             "%s: %s needs torch.compile to gain from fp8; remove software.compile",
                             SBP_WHERE(config, compile), framework->title);
    if (software->compiles)
        software->implementations = framework->compiled_ops;
    return SBP_OK;
}

static sbp_status read_overlap(sbp_software *software, const sbp_framework *framework,
                               const sbp_assignment *given, sbp_error *err)
{
    unsigned offered =
        framework->overlaps | (software->compiles ? framework->compiled_overlaps : 0);
    if (!given)
        return SBP_OK;
    software->overlap = 0;
    for (int i = 0; i < given->value->members.count; i++) {
        int kind = 0;
        SBP_TRY_AT(
            given->where,
            sbp_word_find(&kind, sbp_overlap_names, given->value->members.at[i].value->text, err),
            err);
        software->overlap |= 1U << kind;
    }
    for (int kind = 0; kind < SBP_OVERLAPS; kind++) {
        bool is_asked = sbp_has(software->overlap, kind);
        if (is_asked && !sbp_has(offered, kind))
            return SBP_BAD_INPUT(
                err, "%s: %s does not overlap %s%s; remove it from software.overlap", given->where,
                framework->title, sbp_overlap_names[kind],
                sbp_has(framework->compiled_overlaps, kind) ? " without software.compile" : "");
        if (!is_asked && sbp_has(framework->fixed_overlaps, kind))
            software->overlap |= 1U << kind;
    }
    if (framework->runs_only_baselines && sbp_has(software->overlap, SBP_OVERLAP_PARAM) &&
        !sbp_has(software->overlap, SBP_OVERLAP_GRAD))
        return SBP_BAD_INPUT(
            err, "%s: %s overlaps param only together with grad; add grad, or remove param",
            given->where, framework->title);
    return SBP_OK;
}

static sbp_status check_has(const sbp_framework *framework, sbp_feature feature,
                            const sbp_assignment *given, const char *targets, sbp_error *err)
{
    if (!given || (framework->runs_only_baselines && sbp_framework_has(framework, feature)))
        return SBP_OK;
    return SBP_BAD_INPUT(err, "%s: %s is for parallel.target %s; remove it", given->where,
                         given->key->name, targets);
}

static bool is_fitted_elsewhere(const sbp_config *config)
{
    const sbp_assignment *device = config->given.fitted_on;
    return device && config->given.preset && strcmp(device->text, config->given.preset->text) != 0;
}

static sbp_status check_fitted(sbp_warnings *warnings, const sbp_framework *framework,
                               const sbp_config *config, sbp_error *err)
{
    const sbp_assignment *target = config->given.fitted_for;
    const sbp_assignment *device = config->given.fitted_on;
    if (target && sbp_framework_at(config->settings.fitted_for) != framework)
        return SBP_BAD_INPUT(err,
                             "%s: these constants were fitted for %s, and parallel.target is %s; "
                             "remove one of the two, or fit again",
                             target->where, target->text, framework->name);
    if (is_fitted_elsewhere(config))
        sbp_warn(warnings,
                 "%s: these constants were fitted on %s, so their error says little of %s",
                 device->where, device->text, config->given.preset->text);
    return SBP_OK;
}

static void warn_of_recipe(sbp_warnings *warnings, const sbp_config *config)
{
    const sbp_by_key *given = &config->given;
    const sbp_assignment *const recipe[] = {given->optimizer, given->lr,           given->betas,
                                            given->eps,       given->weight_decay, given->clip_norm,
                                            given->schedule,  given->warmup_steps, given->steps,
                                            given->min_lr,    given->no_decay,     given->z_loss};
    for (int i = 0; i < SBP_COUNT(recipe); i++)
        if (sbp_if_own(recipe[i])) {
            sbp_warn_ignored(
                warnings, recipe[i],
                "a framework's job takes its optimizer, schedule and steps from its own flags");
            return;
        }
}

sbp_status sbp_resolve_software(sbp_request *request, sbp_warnings *warnings,
                                const sbp_plan_input *input, sbp_error *err)
{
    const sbp_config *config = input->config;
    const sbp_framework *framework = sbp_framework_of(config);
    sbp_software *software = &request->software;
    bool is_own = input->plan_file && !input->is_applied;
    request->framework = is_own ? sbp_framework_at(0) : framework;
    *software = sbp_framework_at(0)->software;
    request->is_factored = config->settings.optimizer == SBP_ADAFACTOR &&
                           (input->host || is_own || framework == sbp_framework_at(0));
    if (input->host || is_own) /* sbp runs it, whatever it was planned for */
        return SBP_OK;
    *software = framework->software;
    if (framework->version)
        warn_of_recipe(warnings, config);
    SBP_TRY(check_fitted(warnings, framework, config, err));
    SBP_TRY(read_compile(software, framework, config, err));
    SBP_TRY(read_overlap(software, framework, config->given.overlaps, err));
    SBP_TRY(
        check_has(framework, SBP_HAS_LOSS_CHUNKS, config->given.loss_chunks, "torchtitan", err));
    SBP_TRY(check_has(framework, SBP_HAS_GRADIENT_TYPES, config->given.half_gradients, "megatron",
                      err));
    SBP_OVERRIDE(software->loss_chunks, config, loss_chunks);
    SBP_OVERRIDE(software->has_half_gradients, config, half_gradients);
    for (int c = 0; c < SBP_CONSTANTS; c++) {
        const sbp_assignment *given = config->given.at[sbp_constant_keys[c] - sbp_keys];
        if (given)
            software->constant[c] = given->number[0];
    }
    SBP_OVERRIDE(software->error, config, fit_error);
    if (is_fitted_elsewhere(config))
        software->error = fmax(software->error, framework->software.error);
    software->runs = config->settings.fit_runs;
    return SBP_OK;
}
