#include "formats/resolve.h"

#include <string.h>

void sbp_plan_warn(sbp_plan *plan, const char *line)
{
    plan->warnings = sbp_print(plan->arena, "%s%s\n", plan->warnings, line);
}

static void constrain(sbp_plan *plan, sbp_settings settings)
{
    for (int i = 0; i < settings.count; i++) {
        const sbp_setting *setting = &settings.at[i];
        *SBP_PUSH(plan->arena, plan->request.constraints) =
            (sbp_constraint){sbp_print(plan->arena, "%s", setting->text),
                             sbp_print(plan->arena, "%s", setting->where),
                             setting->key->type == SBP_KEY_GLOBS, setting->layout};
    }
}

static sbp_status read_parallel(sbp_plan *plan, const sbp_config *config, sbp_error *err)
{
    sbp_request *request = &plan->request;
    request->strategy =
        (sbp_strategy)sbp_config_integer(config, "parallel.strategy", SBP_STRATEGY_AUTO);
    request->strategy_where = sbp_print(
        plan->arena, "%s: strategy %s on mesh %s", sbp_config_where(config, "parallel.strategy"),
        sbp_strategy_names[request->strategy], sbp_mesh_text(&request->mesh).text);
    request->zero = (int)sbp_config_integer(config, "parallel.zero", SBP_AUTO);
    request->recompute = (int)sbp_config_integer(config, "parallel.recompute", SBP_AUTO);
    if (request->strategy == SBP_STRATEGY_FSDP && request->zero != SBP_AUTO && request->zero != 3)
        return SBP_BAD_INPUT(err, "%s: fsdp is ZeRO 3; remove parallel.zero, or use strategy data",
                             sbp_config_where(config, "parallel.zero"));
    request->seed = (uint64_t)sbp_config_integer(config, "parallel.seed", 0);
    constrain(plan, sbp_config_pins(plan->arena, config));
    if (request->constraints.count && !sbp_config_get(config, "parallel.mesh"))
        return SBP_BAD_INPUT(
            err, "%s: a pin needs a given mesh; set parallel.mesh, as in --set parallel.mesh=%s",
            request->constraints.at[0].where, sbp_mesh_text(&request->mesh).text);
    constrain(plan, sbp_config_globs(plan->arena, config, "parallel.no_reshard"));
    return SBP_OK;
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
    static const char *const of_searches[] = {"parallel.strategy", "parallel.pins",
                                              "parallel.no_reshard", "parallel.zero",
                                              "parallel.recompute"};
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
    if (sbp_config_integer(config, "train.accumulation", input->accumulation) !=
        input->accumulation)
        sbp_plan_warn_if_set(plan, config, "train.accumulation", reason);
}

sbp_status sbp_resolve_plan(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                            sbp_error *err)
{
    const sbp_config *config = input->config;
    const char *file = input->plan_file;
    sbp_plan *plan = *out = SBP_NEW(arena, sbp_plan, 1);
    sbp_request *request = &plan->request;
    *plan =
        (sbp_plan){arena, .model = "graph", .warnings = sbp_print(arena, "%s", config->warnings)};
    SBP_TRY(sbp_config_check_supported(config, err));

    const sbp_setting *given = sbp_config_get(config, "parallel.mesh");
    const sbp_mesh *mesh = file ? &input->mesh : given ? &given->mesh : NULL;
    sbp_dtype precision;
    request->mesh_where =
        sbp_print(arena, "%s", file ? file : sbp_config_where(config, "parallel.mesh"));
    SBP_TRY(sbp_resolve_cluster(&request->cluster, &precision, config, input->host, mesh,
                                request->mesh_where, err));
    if (input->host && input->host->gpu[0] &&
        !sbp_preset_of_gpu(input->host->gpu, input->host->memory_bytes) &&
        !sbp_config_get(config, "cluster.device.half_flops"))
        sbp_plan_warn(plan, sbp_print(arena,
                                      "there is no preset for %s, so the plan assumes an A100's "
                                      "rates; sbp calibrate --transport nccl measures its own",
                                      input->host->gpu));
    request->mesh = mesh ? *mesh : (sbp_mesh){1, {sbp_cluster_devices(&request->cluster)}};
    request->accumulation = input->accumulation
                                ? input->accumulation
                                : sbp_config_integer(config, "train.accumulation", 1);

    if (input->graph) {
        SBP_TRY(sbp_graph_check(input->graph, err));
        request->graph = sbp_graph_copy(arena, input->graph);
    } else {
        SBP_TRY(sbp_resolve_model(plan, config, precision,
                                  file ? file : sbp_config_where(config, "train.accumulation"),
                                  err));
    }
    if (!input->is_own_plan)
        warn_of_overruled(plan, input);
    return file ? SBP_OK : read_parallel(plan, config, err);
}
