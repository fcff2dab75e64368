/* The public functions that diagnose a log. */
#include "diagnose/logs/reader.h"
#include "driver/model/model.h"

static sbp_status check_options(const sbp_diagnose_options *options, sbp_error *err)
{
    SBP_TRY(sbp_version_check(options->version, "SBP_DIAGNOSE_OPTIONS_INIT", err));
    if (options->input_count < 0 || (options->input_count && !options->inputs))
        return SBP_BAD_INPUT(err, "the options' input_count does not match their inputs");
    for (int i = 0; i < options->input_count; i++)
        SBP_TRY(sbp_shape_check(&options->inputs[i], err));
    SBP_TRY(options->to ? sbp_shape_check(options->to, err) : SBP_OK);
    SBP_TRY(options->mesh ? sbp_mesh_check(options->mesh, err) : SBP_OK);
    return options->dtype ? sbp_dtype_check(*options->dtype, err) : SBP_OK;
}

static const char *if_none(sbp_arena *arena, const char *path)
{
    bool is_config =
        path && (sbp_path_ends_with(path, ".yaml") || sbp_path_ends_with(path, ".yml"));
    return sbp_print(arena, "No findings: %s shows no failure and no hidden reshard.%s",
                     path ? sbp_path_name(path) : "the text",
                     is_config ? " A config is diagnosed by `sbp plan`." : "");
}

/* Of the file at `path`, or else of `text`. */
static sbp_status diagnose(sbp_findings **out, sbp_arena *arena, const char *path, const char *text,
                           const sbp_diagnose_options *options, sbp_error *err)
{
    const sbp_diagnose_options defaults = SBP_DIAGNOSE_OPTIONS_INIT;
    if (!options)
        options = &defaults;
    if (!path && !text)
        return SBP_BAD_INPUT(err, "the log is NULL");
    SBP_TRY(check_options(options, err));
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_model_facts model;
    if (options->config)
        SBP_TRY(sbp_resolve_sizes(&model, scratch, options->config, err));
    sbp_incidents incidents;
    SBP_TRY(
        sbp_log_read(&incidents, scratch, path, (sbp_bytes){text, text ? strlen(text) : 0}, err));
    *out = SBP_NEW(arena, sbp_findings, 1);
    (*out)->arena = arena;
    (*out)->if_none = if_none(arena, path);
    SBP_TRY(
        sbp_diagnose_incidents(*out, &incidents, options, options->config ? &model : NULL, err));
    sbp_arena_free(scratch);
    return SBP_OK;
}

sbp_status sbp_diagnose_log(sbp_findings **out, const char *path,
                            const sbp_diagnose_options *options, sbp_error *err)
{
    SBP_RETURN_CREATED(out, arena, err, diagnose(out, arena, path, NULL, options, err));
}

sbp_status sbp_diagnose_text(sbp_findings **out, const char *text,
                             const sbp_diagnose_options *options, sbp_error *err)
{
    SBP_RETURN_CREATED(out, arena, err, diagnose(out, arena, NULL, text, options, err));
}
