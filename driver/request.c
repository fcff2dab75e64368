#include "driver/request.h"

#include <inttypes.h>
#include <string.h>

#include "libsbp/passes/passes.h"
#include "models/import/import.h"

void sbp_plan_warn(sbp_plan *plan, const char *line)
{
    plan->warnings = sbp_print(plan->arena, "%s%s\n", plan->warnings, line);
}

#define USUAL_HEADROOM 0.1

static void constrain(sbp_plan *plan, sbp_settings settings)
{
    for (int i = 0; i < settings.count; i++) {
        const sbp_setting *setting = &settings.at[i];
        *SBP_PUSH(plan->arena, plan->request.constraints) =
            (sbp_constraint){.glob = sbp_print(plan->arena, "%s", setting->text),
                             .where = sbp_print(plan->arena, "%s", setting->where),
                             .no_reshard = setting->key->type == SBP_KEY_GLOBS,
                             .layout = setting->layout};
    }
}

static sbp_status read_parallel(sbp_plan *plan, const sbp_config *config, sbp_error *err)
{
    sbp_request *request = &plan->request;
    request->strategy =
        (sbp_strategy)sbp_config_integer(config, "parallel.strategy", SBP_STRATEGY_AUTO);
    if (request->strategy == SBP_STRATEGY_MEGATRON && !sbp_config_get(config, "parallel.mesh"))
        request->mesh.size[request->mesh.axes++] = 1;
    if (sbp_config_integer(config, "parallel.sequence_parallel", false)) {
        if (request->strategy == SBP_STRATEGY_MEGATRON)
            request->strategy = SBP_STRATEGY_SEQUENCE;
        else
            sbp_plan_warn_if_set(
                plan, config, "parallel.sequence_parallel",
                "it is for strategy megatron; auto splits the sequence wherever that pays");
    }
    request->strategy_where = sbp_print(
        plan->arena, "%s: strategy %s on mesh %s", sbp_config_where(config, "parallel.strategy"),
        sbp_strategy_name(request->strategy), sbp_mesh_text(&request->mesh).text);
    request->zero = (int)sbp_config_integer(config, "parallel.zero", SBP_AUTO);
    request->recompute = (int)sbp_config_integer(config, "parallel.recompute", SBP_AUTO);
    if (request->strategy == SBP_STRATEGY_FSDP && request->zero != SBP_AUTO && request->zero != 3)
        return SBP_BAD_INPUT(err, "%s: fsdp is ZeRO 3; remove parallel.zero, or use strategy data",
                             sbp_config_where(config, "parallel.zero"));
    request->headroom = sbp_config_number(config, "parallel.headroom", USUAL_HEADROOM);
    if (request->graph->loss < 0) {
        const char *reason = "sbp adds no backward pass or optimizer to this graph";
        request->zero = 0;
        request->recompute = SBP_RECOMPUTE_NONE;
        sbp_plan_warn_if_set(plan, config, "parallel.zero", reason);
        sbp_plan_warn_if_set(plan, config, "parallel.recompute", reason);
    }
    if (request->recompute > SBP_RECOMPUTE_NONE && !request->graph->layers)
        return SBP_BAD_INPUT(err,
                             "%s: recomputation goes by layers, and this graph has no run of "
                             "products that repeats; remove parallel.recompute",
                             sbp_config_where(config, "parallel.recompute"));
    SBP_TRY(sbp_error_at(sbp_config_where(config, "parallel.strategy"),
                         sbp_strategy_check(request->strategy, request->graph, err), err));
    request->seed = (uint64_t)sbp_config_integer(config, "parallel.seed", 0);
    constrain(plan, sbp_config_pins(plan->arena, config));
    if (request->constraints.count && !sbp_config_get(config, "parallel.mesh"))
        return SBP_BAD_INPUT(
            err, "%s: a pin needs a given mesh; set parallel.mesh, as in --set parallel.mesh=%s",
            request->constraints.at[0].where, sbp_mesh_text(&request->mesh).text);
    constrain(plan, sbp_config_globs(plan->arena, config, "parallel.no_reshard"));
    return sbp_resolve_target(plan, config, err);
}

void sbp_plan_warn_if_set(sbp_plan *plan, const sbp_config *config, const char *key,
                          const char *reason)
{
    const sbp_setting *setting = sbp_config_get(config, key);
    if (setting)
        sbp_plan_warn(plan,
                      sbp_print(plan->arena, "%s: %s is ignored: %s", setting->where, key, reason));
}

static void warn_of_overruled(sbp_plan *plan, const sbp_plan_input *input)
{
    static const char *const of_models[] = {"model.model_type", "train.global_batch",
                                            "train.sequence_length", "train.target_length",
                                            "train.precision"};
    static const char *const of_searches[] = {"parallel.strategy",   "parallel.pins",
                                              "parallel.no_reshard", "parallel.zero",
                                              "parallel.recompute",  "parallel.sequence_parallel",
                                              "parallel.target",     "parallel.headroom"};
    const sbp_config *config = input->config;
    for (int k = 0; input->graph && k < SBP_COUNT(of_models); k++)
        sbp_plan_warn_if_set(plan, config, of_models[k], "the graph settles it");
    if (!input->plan_file)
        return;
    const char *reason = "the plan file settles it";
    const sbp_setting *mesh = sbp_config_get(config, "parallel.mesh");
    for (int k = 0; k < SBP_COUNT(of_searches); k++)
        sbp_plan_warn_if_set(plan, config, of_searches[k], reason);
    if (mesh && memcmp(&mesh->mesh, &input->mesh, sizeof input->mesh) != 0)
        sbp_plan_warn_if_set(plan, config, "parallel.mesh", reason);
    if (sbp_config_integer(config, "parallel.stages", input->stages) != input->stages)
        sbp_plan_warn_if_set(plan, config, "parallel.stages", reason);
    if (sbp_config_integer(config, "train.accumulation", input->accumulation) !=
        input->accumulation)
        sbp_plan_warn_if_set(plan, config, "train.accumulation", reason);
}

static sbp_status check_pipeline(const sbp_request *request, const sbp_plan_input *input,
                                 sbp_error *err)
{
    const sbp_config *config = input->config;
    const char *file = input->plan_file;
    const char *where = file ? file : sbp_config_where(config, "parallel.interleave");
    int most = request->graph->layers + 1; /* the last chunk may have only the head */
    bool is_open = !file && !sbp_config_get(config, "parallel.mesh") &&
                   !sbp_config_get(config, "parallel.stages");
    if (request->stages > most)
        return SBP_BAD_INPUT(err,
                             "%s: mesh %s leaves %d stages of the %d devices, and the model's %d "
                             "layers make at most %d; use a larger mesh or fewer stages",
                             file || !sbp_config_get(config, "parallel.stages")
                                 ? request->mesh_where
                                 : sbp_config_where(config, "parallel.stages"),
                             sbp_mesh_text(&request->mesh).text, request->stages,
                             sbp_cluster_devices(&request->cluster), most - 1, most);
    if (request->interleave <= 1)
        return SBP_OK;
    if (input->host)
        return SBP_BAD_INPUT(
            err, "%s: training runs 1F1B, and not interleaved pipelines; %s parallel.interleave=1",
            where, file ? "plan again with --set" : "use --set");
    if (request->stages == 1 && !is_open)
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

/* What the config leaves open gets the simplest setting, for the search to start from. */
static void set_frame(sbp_request *request, const sbp_plan_input *input, const sbp_mesh *mesh,
                      int stages)
{
    int devices = sbp_cluster_devices(&request->cluster);
    request->stages = mesh ? devices / sbp_mesh_devices(mesh) : (int)sbp_max(1, stages);
    request->mesh = mesh ? *mesh : (sbp_mesh){1, {devices / request->stages}};
    request->interleave = input->plan_file
                              ? input->interleave
                              : (int)sbp_config_integer(input->config, "parallel.interleave",
                                                        input->host ? 1 : SBP_AUTO);
    request->accumulation = input->accumulation
                                ? input->accumulation
                                : sbp_config_integer(input->config, "train.accumulation",
                                                     request->interleave > 1 ? request->stages : 1);
}

sbp_status sbp_resolve_plan(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                            sbp_error *err)
{
    const sbp_config *config = input->config;
    const char *file = input->plan_file;
    sbp_plan *plan = *out = SBP_NEW(arena, sbp_plan, 1);
    sbp_request *request = &plan->request;
    *plan = (sbp_plan){
        .arena = arena, .model = "graph", .warnings = sbp_print(arena, "%s", config->warnings)};
    SBP_TRY(sbp_config_check_supported(config, err));

    const sbp_setting *given = sbp_config_get(config, "parallel.mesh");
    const sbp_mesh *mesh = file ? &input->mesh : given ? &given->mesh : NULL;
    int stages = file ? input->stages : (int)sbp_config_integer(config, "parallel.stages", 0);
    sbp_dtype precision;
    request->mesh_where =
        sbp_print(arena, "%s", file ? file : sbp_config_where(config, "parallel.mesh"));
    SBP_TRY(sbp_resolve_cluster(&request->cluster, &precision, config, input->host, mesh, stages,
                                request->mesh_where, err));
    if (!input->host && !mesh && !sbp_config_get(config, "cluster.levels") &&
        (!sbp_config_get(config, "cluster.nodes") ||
         !sbp_config_get(config, "cluster.devices_per_node")))
        sbp_plan_warn(plan,
                      sbp_print(arena, "%s is not set; assuming %s",
                                sbp_config_get(config, "cluster.nodes") ? "cluster.devices_per_node"
                                                                        : "cluster.nodes",
                                sbp_cluster_text(&request->cluster).text));
    set_frame(request, input, mesh, stages);

    if (input->graph) {
        SBP_TRY(sbp_graph_check(input->graph, err));
        sbp_graph *graph = sbp_graph_copy(arena, input->graph);
        if (!graph->layers && graph->ops.count &&
            sbp_config_integer(config, "parallel.recompute", SBP_RECOMPUTE_NONE) !=
                SBP_RECOMPUTE_NONE)
            sbp_graph_find_layers(graph);
        request->graph = graph;
    } else {
        SBP_TRY(sbp_resolve_model(plan, config, precision,
                                  file ? file : sbp_config_where(config, "train.accumulation"),
                                  err));
    }
    SBP_TRY(check_pipeline(request, input, err));
    if (!input->is_own_plan)
        warn_of_overruled(plan, input);
    return file ? SBP_OK : read_parallel(plan, config, err);
}
