/* The keys of a pipeline's schedule. */
#include <inttypes.h>

#include "driver/request.h"
#include "planner/frameworks/framework.h"

static bool has_open_stages(const sbp_plan_input *input)
{
    return !input->plan_file && !input->config->given.mesh && !input->config->given.stages;
}

/* An interleave of 1 means 1F1B, unless a schedule is named. */
static sbp_status read_keys(sbp_request *request, sbp_warnings *warnings,
                            const sbp_plan_input *input, sbp_error *err)
{
    const sbp_config *config = input->config;
    int kind = config->settings.pipeline;
    int interleave = request->interleave = config->settings.interleave;
    bool can_split = request->framework == sbp_framework_at(0);
    bool has_one_stage =
        has_open_stages(input) ? sbp_cluster_devices(&request->cluster) == 1 : request->stages == 1;
    if (kind != SBP_AUTO && interleave != SBP_AUTO && (kind == SBP_INTERLEAVED) != (interleave > 1))
        return SBP_BAD_INPUT(
            err,
            "%s: the schedule %s does not go with parallel.interleave: %d; remove one of the two",
            SBP_WHERE(config, pipeline), sbp_pipeline_names[kind], interleave);
    if (kind == SBP_ZERO_BUBBLE && !can_split)
        return SBP_BAD_INPUT(err,
                             "%s: zero_bubble is for parallel.target sbp, and the export to %s "
                             "does not carry it; remove it",
                             SBP_WHERE(config, pipeline), request->framework->title);
    if (kind > SBP_1F1B && has_one_stage) {
        sbp_warn_ignored(warnings, config->given.pipeline, "there is only one stage");
        kind = SBP_AUTO;
    }
    if (kind == SBP_AUTO && interleave != SBP_AUTO)
        kind = interleave > 1 ? SBP_INTERLEAVED : SBP_1F1B;
    request->schedules = kind != SBP_AUTO ? 1U << kind
                                          : 1U << SBP_1F1B | 1U << SBP_INTERLEAVED |
                                                (unsigned)can_split << SBP_ZERO_BUBBLE;
    return SBP_OK;
}

sbp_status sbp_resolve_pipeline(sbp_request *request, sbp_warnings *warnings,
                                const sbp_plan_input *input, sbp_error *err)
{
    if (input->plan_file) {
        request->interleave = input->pipeline.interleave;
        request->schedules = 1U << sbp_pipeline_kind_of(&input->pipeline);
        request->accumulation = input->parallel.accumulation;
        return SBP_OK;
    }
    SBP_TRY(read_keys(request, warnings, input, err));
    request->accumulation =
        SBP_GIVEN_OR(input->config, accumulation,
                     request->schedules == 1U << SBP_INTERLEAVED ? request->stages : 1);
    return SBP_OK;
}

sbp_status sbp_check_pipeline(const sbp_request *request, const sbp_plan_input *input,
                              sbp_error *err)
{
    const sbp_config *config = input->config;
    const char *file = input->plan_file;
    const char *where = file ? file : SBP_WHERE(config, interleave);
    int most = request->graph->layers + 1; /* the last chunk may have only the head */
    if (request->stages > most)
        return SBP_BAD_INPUT(err,
                             "%s: mesh %s leaves %d stages of the %d devices, and the model's %d "
                             "layers make at most %d; use a larger mesh or fewer stages",
                             file || !config->given.stages ? request->mesh_where
                                                           : SBP_WHERE(config, stages),
                             sbp_mesh_text(&request->mesh).text, request->stages,
                             sbp_cluster_devices(&request->cluster), most - 1, most);
    if (request->interleave <= 1)
        return SBP_OK;
    if (request->stages == 1 && !has_open_stages(input))
        return SBP_BAD_INPUT(err, "%s: interleaving needs at least 2 stages", where);
    if (request->stages * request->interleave > most)
        return SBP_BAD_INPUT(
            err,
            "%s: the model's %d layers make at most %d chunks; use an interleave of at most %d",
            where, most - 1, most, most / request->stages);
    if (request->accumulation % request->stages != 0)
        return SBP_BAD_INPUT(err,
                             "%s: interleaving needs the micro-batches to be a multiple of the %d "
                             "stages, and they are %" PRId64,
                             where, request->stages, request->accumulation);
    return SBP_OK;
}
