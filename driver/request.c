#include "driver/request.h"

#include <inttypes.h>
#include <string.h>

#include "libsbp/passes/passes.h"
#include "planner/frameworks/framework.h"

static void constrain(sbp_request *request, sbp_arena *arena, sbp_assignments globs)
{
    for (const sbp_assignment *glob = globs.at; glob < SBP_END(globs); glob++)
        *SBP_PUSH(arena, request->constraints) =
            (sbp_constraint){.glob = sbp_print(arena, "%s", glob->text),
                             .where = sbp_print(arena, "%s", glob->where),
                             .no_reshard = glob->key == SBP_KEY(no_reshard),
                             .layout = glob->layout};
}

static sbp_status read_strategy(sbp_request *request, sbp_arena *arena, const sbp_config *config,
                                sbp_error *err)
{
    const sbp_strategy *strategy = &sbp_strategies[config->settings.strategy];
    if (strategy->axes.tensor && !config->given.mesh)
        request->mesh.size[request->mesh.axes++] = 1;
    if (config->settings.sequence_parallel && strategy->axes.tensor)
        strategy = sbp_strategy_find("megatron+sp");
    request->strategy = strategy;
    request->strategy_where =
        sbp_print(arena, "%s: strategy %s on mesh %s", SBP_WHERE(config, strategy), strategy->name,
                  sbp_mesh_text(&request->mesh).text);
    request->seed = (uint64_t)config->settings.strategy_seed;
    request->zero = config->settings.zero;
    if (request->zero != SBP_AUTO && request->zero != sbp_strategy_zero(strategy, request->zero))
        return SBP_BAD_INPUT(err, "%s: %s is ZeRO %d; remove parallel.zero, or use strategy data",
                             SBP_WHERE(config, zero), strategy->name, strategy->zero);
    return SBP_OK;
}

/* The keys that narrow the search. */
static sbp_status read_parallel(sbp_request *request, sbp_warnings *warnings, sbp_arena *arena,
                                const sbp_config *config, sbp_error *err)
{
    SBP_TRY(read_strategy(request, arena, config, err));
    request->framework_where = sbp_print(arena, "%s", SBP_WHERE(config, target));
    request->recompute = config->settings.recompute;
    request->recompute_where = sbp_print(arena, "%s", SBP_WHERE(config, recompute));
    request->headroom = config->settings.headroom;
    /* These keys describe a job of the user's, which a framework would split evenly. */
    request->has_even_stages =
        SBP_GIVEN_OR(config, even_stages,
                     request->framework->runs_only_baselines && config->given.stages &&
                         (config->given.micro_batch || config->given.accumulation));
    if (request->graph->loss < 0) {
        const char *reason = "sbp adds no backward pass or optimizer to this graph";
        request->zero = 0;
        request->recompute = SBP_RECOMPUTE_NONE;
        sbp_warn_ignored(warnings, config->given.zero, reason);
        sbp_warn_ignored(warnings, config->given.recompute, reason);
    }
    if (request->recompute > SBP_RECOMPUTE_NONE && !request->graph->layers)
        return SBP_BAD_INPUT(err,
                             "%s: recomputation goes by layers, and this graph has no run of "
                             "products that repeats; remove parallel.recompute",
                             request->recompute_where);
    SBP_TRY_AT(SBP_WHERE(config, strategy),
               sbp_strategy_check(request->strategy, request->graph, err), err);
    SBP_TRY(sbp_resolve_degrees(request, arena, config, err));
    if (config->settings.sequence_parallel && !request->strategy->axes.tensor &&
        !request->has_degrees)
        sbp_warn_ignored(
            warnings, config->given.sequence_parallel,
            "it is for strategy megatron; auto splits the sequence wherever that pays");
    constrain(request, arena, sbp_config_pins(arena, config));
    if (request->constraints.count && !config->given.mesh)
        return SBP_BAD_INPUT(
            err, "%s: a pin needs a given mesh; set parallel.mesh, as in --set parallel.mesh=%s",
            request->constraints.at[0].where, sbp_mesh_text(&request->mesh).text);
    constrain(request, arena, sbp_globs_of(arena, config->given.no_reshard));
    return sbp_framework_check_request(request, err);
}

static void warn_of_overruled(sbp_warnings *warnings, const sbp_plan_input *input)
{
    const sbp_by_key *given = &input->config->given;
    const sbp_assignment *const of_models[] = {
        given->model_type, given->global_batch, given->sequence_length, given->target_length,
        given->precision,  given->micro_batch,  given->lora_rank};
    const sbp_assignment *const of_searches[] = {
        given->strategy, given->pins,      given->no_reshard,
        given->zero,     given->recompute, given->sequence_parallel,
        given->target,   given->headroom,  given->tp,
        given->cp,       given->ep,        given->etp,
        given->dp_shard, given->context,   given->micro_batch,
        given->pipeline};
    const char *reason = "the plan file settles it";
    for (int k = 0; input->graph && k < SBP_COUNT(of_models); k++)
        sbp_warn_ignored(warnings, of_models[k], "the graph settles it");
    if (!input->plan_file)
        return;
    for (int k = 0; k < SBP_COUNT(of_searches); k++)
        sbp_warn_ignored(warnings, of_searches[k], reason);
    if (given->mesh && memcmp(&given->mesh->mesh, &input->parallel.mesh, sizeof(sbp_mesh)) != 0)
        sbp_warn_ignored(warnings, given->mesh, reason);
    if (input->config->settings.stages != input->parallel.stages)
        sbp_warn_ignored(warnings, given->stages, reason);
    if (input->config->settings.accumulation != input->parallel.accumulation)
        sbp_warn_ignored(warnings, given->accumulation, reason);
}

/* What the config leaves open gets the simplest setting, for the search to start from. */
static sbp_status read_cluster(sbp_request *request, sbp_dtype *precision, sbp_warnings *warnings,
                               const sbp_plan_input *input, sbp_error *err)
{
    const sbp_config *config = input->config;
    const sbp_by_key *given = &config->given;
    bool is_filed = input->plan_file;
    const sbp_mesh *mesh = is_filed      ? &input->parallel.mesh
                           : given->mesh ? &given->mesh->mesh
                                         : NULL;
    int stages = is_filed ? input->parallel.stages : config->settings.stages;
    SBP_TRY(sbp_resolve_cluster(&request->cluster, precision, config, input->host, mesh, stages,
                                request->mesh_where, err));
    if (!input->host && !mesh && !given->levels && !(given->nodes && given->devices_per_node))
        sbp_warn(warnings, "%s is not set; assuming %s",
                 given->nodes ? "cluster.devices_per_node" : "cluster.nodes",
                 sbp_cluster_text(&request->cluster).text);
    sbp_warn_of_small_domains(warnings, &request->cluster, config);
    int devices = sbp_cluster_devices(&request->cluster);
    request->stages = mesh ? devices / sbp_mesh_devices(mesh) : (int)sbp_max(1, stages);
    request->mesh = mesh ? *mesh : (sbp_mesh){1, {devices / request->stages}};
    return sbp_resolve_pipeline(request, warnings, input, err);
}

static sbp_status adopt_graph(sbp_request *request, sbp_warnings *warnings, sbp_arena *arena,
                              const sbp_plan_input *input, sbp_error *err)
{
    SBP_TRY(sbp_graph_check(input->graph, err));
    sbp_graph *graph = sbp_graph_copy(arena, input->graph);
    sbp_model model = {.type = "graph", .graph = graph};
    sbp_graph_keep_definitions(graph);
    SBP_TRY(sbp_freeze_own_graph(&model, graph, warnings, input->config, err));
    sbp_graph_prepare(graph);
    sbp_model_set_initial(graph, &model);
    request->model = sbp_copy(arena, &model, sizeof model);
    request->graph = graph;
    return SBP_OK;
}

sbp_status sbp_resolve_request(sbp_request *out, sbp_warnings *warnings, sbp_arena *arena,
                               const sbp_plan_input *input, sbp_error *err)
{
    const sbp_config *config = input->config;
    const char *file = input->plan_file;
    sbp_dtype precision;
    *out =
        (sbp_request){.strategy = SBP_AUTO_STRATEGY,
                      .mesh_where = sbp_print(arena, "%s", file ? file : SBP_WHERE(config, mesh)),
                      .run_tokens = config->settings.run_tokens,
                      .price = config->settings.price,
                      .effort = config->settings.effort,
                      .stop = config->stop,
                      .progress = config->progress,
                      .progress_context = config->progress_context};
    sbp_warn_of_all(warnings, config->warnings);
    SBP_TRY(sbp_config_check_supported(config, err));
    SBP_TRY(sbp_resolve_software(out, warnings, input, err));
    SBP_TRY(read_cluster(out, &precision, warnings, input, err));
    sbp_software_apply(&out->cluster, &out->software);
    SBP_TRY(input->graph ? adopt_graph(out, warnings, arena, input, err)
                         : sbp_resolve_model(out, warnings, arena, config, precision,
                                             file ? file : SBP_WHERE(config, accumulation), err));
    SBP_TRY(sbp_check_pipeline(out, input, err));
    if (out->graph->loss < 0 && out->schedules != 1U << SBP_ZERO_BUBBLE)
        out->schedules &= ~(1U << SBP_ZERO_BUBBLE);
    if (!input->is_own_plan)
        warn_of_overruled(warnings, input);
    if (!config->given.run_tokens)
        sbp_warn_ignored(warnings, config->given.price, "a run's cost needs train.tokens too");
    if (!sbp_graph_sequence_length(out->graph))
        sbp_warn_ignored(warnings, config->given.run_tokens,
                         "this graph names no sequence of tokens");
    if (config->settings.dp_shard == 1 && config->settings.cp == 1 && config->settings.zero > 0)
        sbp_warn_ignored(warnings, config->given.zero, "parallel.dp_shard: 1 shards nothing");
    if (file)
        return SBP_OK;
    SBP_TRY(read_parallel(out, warnings, arena, config, err));
    if (input->host && out->has_ring) {
        sbp_warn_ignored(warnings, config->given.context,
                         "sbp train gathers the keys, and passes none round a ring");
        out->has_ring = false;
        out->context = SBP_CONTEXT_ALL_GATHER;
    }
    out->open.mesh = !config->given.mesh;
    out->open.stages = !config->given.stages;
    out->open.accumulation = !config->given.accumulation && out->model->is_resizable;
    /* A run shows no comparison, so there it matters only if a baseline may win. */
    out->compares = !input->host || out->strategy == SBP_AUTO_STRATEGY;
    return SBP_OK;
}
