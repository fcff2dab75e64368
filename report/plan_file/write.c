#include "planner/frameworks/framework.h"
#include "report/plan_file/plan_file.h"
#include "report/throughput.h"

const char *const sbp_station_keys[SBP_STATIONS] = {"layout", "kept", "hub", "gradient", "state"};

bool sbp_plan_has_station(const sbp_plan *plan, int tensor, sbp_station station)
{
    const sbp_tensor_flow *flow = &plan->found.layouts.flow.tensor[tensor];
    const bool has[SBP_STATIONS] = {
        plan->request.graph->tensors.at[tensor].kind != SBP_TENSOR_ACTIVATION, flow->has_kept,
        flow->has_hub, flow->is_trained, flow->is_trained};
    return has[station];
}

int sbp_plan_stage_of(const sbp_plan *plan, int tensor)
{
    return plan->found.layouts.flow.tensor[tensor].first_chunk % plan->request.stages;
}

void sbp_plan_write_parallel(sbp_json *json, const sbp_parallel *parallel,
                             const sbp_pipeline *pipeline)
{
    int64_t mesh[SBP_MAX_AXES];
    for (int a = 0; a < parallel->mesh.axes; a++)
        mesh[a] = parallel->mesh.size[a];
    sbp_json_integers(json, "mesh", mesh, parallel->mesh.axes);
    sbp_json_integer(json, "stages", parallel->stages);
    sbp_json_integer(json, "interleave", pipeline->interleave);
    sbp_json_string(json, "schedule", sbp_pipeline_names[sbp_pipeline_kind_of(pipeline)]);
    sbp_json_integer(json, "accumulation", parallel->accumulation);
}

static void write_cost(sbp_json *json, sbp_step_cost cost)
{
    sbp_json_seconds(json, "step_seconds", cost.step_ns);
    sbp_json_integer(json, "peak_bytes", cost.peak_bytes);
}

static void write_truth(sbp_json *json, const char *key, bool truth)
{
    sbp_json_word(json, key, truth ? "true" : "false");
}

static void write_number(sbp_json *json, const char *key, double value)
{
    sbp_json_word(json, key, sbp_number_text(value).text);
}

/* A figure of 0 is not known. */
static void write_figure(sbp_json *json, const char *key, double value)
{
    sbp_json_word(json, key, value > 0 ? sbp_number_text(value).text : "null");
}

/* What only some models have. */
static void write_options(sbp_json *json, const sbp_request *request)
{
    const sbp_model *model = request->model;
    if (model->is_fp8) {
        write_truth(json, "fp8", true);
        write_truth(json, "fp8_blocks", request->cluster.device.scales_blocks);
    }
    if (model->frozen.count)
        sbp_json_strings(json, "frozen", model->frozen);
    if (!model->lora.rank)
        return;
    sbp_json_integer(json, "lora_rank", model->lora.rank);
    write_number(json, "lora_alpha", model->lora.alpha);
    write_number(json, "lora_dropout", model->lora.dropout);
    sbp_json_strings(json, "lora_targets", model->lora.targets);
    write_truth(json, "lora_all_linear", model->lora.adapts_all);
}

static void write_module(sbp_json *json, const sbp_model *model)
{
    sbp_json_string(json, "precision", model->facts.precision);
    sbp_json_integer(json, "global_batch", model->facts.global_batch);
    sbp_json_open(json, "rules", '{');
    for (int i = 0; i < model->rules.count; i += 2)
        sbp_json_string(json, model->rules.at[i], model->rules.at[i + 1]);
    sbp_json_close(json, '}');
}

static void write_software(sbp_json *json, const sbp_request *request)
{
    const sbp_software *software = &request->software;
    sbp_json_open(json, "software", '{');
    sbp_json_string(json, "target", request->framework->name);
    sbp_json_string(json, "version", request->framework->version);
    if (!request->framework->version && request->model->obstacle)
        sbp_json_string(json, "cannot_train", request->model->obstacle);
    sbp_json_open(json, "overlap", '[');
    for (int kind = 0; kind < SBP_OVERLAPS; kind++)
        if (sbp_has(software->overlap, kind))
            sbp_json_string(json, NULL, sbp_overlap_names[kind]);
    sbp_json_close(json, ']');
    write_truth(json, "compile", software->compiles);
    write_truth(json, "half_gradients", software->has_half_gradients);
    sbp_json_integer(json, "loss_chunks", sbp_max(1, software->loss_chunks));
    write_figure(json, "error", software->error);
    sbp_json_integer(json, "fitted_runs", software->runs);
    sbp_json_close(json, '}');
}

/* What the plan was made for. */
static void write_subject(sbp_json *json, const sbp_plan *plan)
{
    const sbp_cluster *cluster = &plan->request.cluster;
    sbp_json_open(json, "model", '{');
    sbp_json_string(json, "type", plan->request.model->type);
    if (plan->request.model->family) {
        sbp_json_string(json, "family", plan->request.model->family->name);
        sbp_model_facts_write(json, &plan->request.model->facts);
    }
    if (plan->request.model->is_module)
        write_module(json, plan->request.model);
    write_options(json, &plan->request);
    sbp_json_close(json, '}');
    sbp_json_open(json, "cluster", '{');
    sbp_json_string(json, "device", cluster->device.name);
    sbp_json_integer(json, "nodes", sbp_cluster_nodes(cluster));
    sbp_json_integer(json, "devices_per_node", cluster->devices_per_node);
    sbp_json_close(json, '}');
    write_software(json, &plan->request);
    if (!plan->request.framework->runs_only_baselines)
        return;
    const sbp_strategy *strategy = plan->chosen.strategy;
    const sbp_degrees degrees = sbp_degrees_of(strategy, &plan->request.mesh);
    sbp_json_open(json, plan->request.framework->name, '{');
    sbp_json_integer(json, "tensor", degrees.tensor);
    sbp_json_integer(json, "context", degrees.context);
    sbp_json_integer(json, "shard", degrees.shard);
    sbp_json_integer(json, "experts", degrees.experts);
    sbp_json_integer(json, "expert_tensor", degrees.expert_tensor);
    write_truth(json, "sequence_parallel", strategy->axes.sequence && degrees.tensor > 1);
    write_truth(json, "tensor_on_links",
                cluster->level[cluster->levels - 1].size % degrees.tensor == 0);
    sbp_json_integer(json, "zero", sbp_strategy_zero(strategy, plan->chosen.zero));
    sbp_json_close(json, '}');
}

static void write_degrees(sbp_json *json, const sbp_scheme *scheme)
{
    const sbp_degrees *degrees = &scheme->degrees;
    sbp_json_open(json, "degrees", '{');
    sbp_json_integer(json, "dp", degrees->data);
    sbp_json_integer(json, "dp_shard", degrees->shard);
    sbp_json_integer(json, "tp", degrees->tensor);
    sbp_json_integer(json, "cp", degrees->context);
    sbp_json_integer(json, "ep", degrees->experts);
    sbp_json_integer(json, "etp", degrees->expert_tensor);
    sbp_json_integer(json, "pp", scheme->stages);
    sbp_json_close(json, '}');
}

static void write_scheme(sbp_json *json, const sbp_scheme *scheme)
{
    if (scheme->is_standard)
        write_degrees(json, scheme);
    else
        sbp_json_word(json, "degrees", "null");
    if (scheme->micro_batch)
        sbp_json_integer(json, "micro_batch", scheme->micro_batch);
    else
        sbp_json_word(json, "micro_batch", "null");
    sbp_json_open(json, "scheme", '{');
    sbp_json_string(json, "text", sbp_scheme_text(scheme).text);
    sbp_json_integer(json, "zero", scheme->zero);
    write_truth(json, "sequence_parallel", scheme->is_sequence_parallel);
    sbp_json_string(json, "context", sbp_scheme_context(scheme));
    sbp_json_strings(json, "departures", scheme->departures);
    sbp_json_close(json, '}');
}

static void write_throughput(sbp_json *json, const sbp_plan *plan)
{
    const sbp_throughput rates = sbp_throughput_of(plan);
    write_figure(json, "tokens_per_second", rates.tokens_per_s);
    sbp_json_word(json, "mfu", sbp_number_text(rates.mfu).text);
    write_figure(json, "days", rates.days);
    write_figure(json, "gpu_hours", rates.device_hours);
    write_figure(json, "cost", rates.cost);
}

static void write_summary(sbp_json *json, const sbp_plan *plan)
{
    const sbp_request *request = &plan->request;
    const sbp_pipeline *pipeline = &plan->schedule.pipeline;
    const sbp_parallel parallel = sbp_parallel_of(request);
    sbp_json_string(json, "format", SBP_PLAN_FORMAT);
    sbp_json_integer(json, "version", SBP_PLAN_VERSION);
    sbp_plan_write_parallel(json, &parallel, pipeline);
    sbp_json_open(json, "boundaries", '[');
    for (int c = 1; c < sbp_pipeline_chunks(pipeline); c++)
        sbp_json_integer(json, NULL, pipeline->first_block[c]);
    sbp_json_close(json, ']');
    sbp_json_open(json, "recompute", '[');
    for (int layer = 0; layer < request->graph->layers; layer++)
        sbp_json_string(json, NULL, sbp_recompute_names[plan->found.layouts.flow.recompute[layer]]);
    sbp_json_close(json, ']');
    sbp_json_integer(json, "parameter_count", sbp_graph_parameter_count(request->graph));
    sbp_json_integer(json, "active_parameter_count", sbp_graph_active_count(request->graph));
    sbp_json_integer(json, "trainable_parameter_count", sbp_graph_trainable_count(request->graph));
    write_scheme(json, &plan->scheme);
    write_throughput(json, plan);
    sbp_json_seconds(json, "step_seconds", sbp_schedule_step_ns(&plan->schedule));
    sbp_json_seconds(json, "compute_seconds", plan->schedule.compute_ns);
    sbp_json_seconds(json, "communication_seconds", plan->schedule.reshard_ns);
    sbp_json_seconds(json, "hidden_seconds", plan->schedule.hidden_ns);
    sbp_json_seconds(json, "bubble_seconds", plan->schedule.bubble_ns);
    sbp_json_seconds(json, "host_seconds", plan->schedule.host_ns);
    sbp_json_integer(json, "peak_bytes", plan->schedule.peak_bytes);
    sbp_json_integer(json, "needed_bytes",
                     sbp_cluster_needed_bytes(&request->cluster, plan->schedule.peak_bytes));
    sbp_json_open(json, "memory", '{');
    for (int use = 0; use < SBP_USES; use++)
        sbp_json_integer(json, sbp_use_names[use], plan->schedule.bytes_for[use]);
    sbp_json_close(json, '}');
    sbp_json_integer(json, "limit_bytes", sbp_cluster_usable_bytes(&request->cluster));
    sbp_json_integer(json, "objective", plan->found.objective_ns);
    sbp_json_integer(json, "lower_bound", plan->found.lower_bound_ns);
}

static void write_cluster_step(sbp_json *json, const char *name, sbp_cluster_step own)
{
    sbp_json_open(json, name, '{');
    sbp_json_integer(json, "nodes", own.nodes);
    sbp_json_seconds(json, "step_seconds", own.step_ns);
}

static void write_search(sbp_json *json, const sbp_plan *plan)
{
    sbp_json_integer(json, "nodes", sbp_cluster_nodes(&plan->request.cluster));
    sbp_json_seconds(json, "search_bound_seconds", plan->bound_ns);
    write_truth(json, "interrupted", plan->search.is_interrupted);
    if (plan->fewer_nodes.nodes) {
        write_cluster_step(json, "fewer_nodes", plan->fewer_nodes);
        sbp_json_close(json, '}');
    } else {
        sbp_json_word(json, "fewer_nodes", "null");
    }
    if (!plan->more_nodes.count)
        return;
    sbp_json_open(json, "more_nodes", '[');
    for (const sbp_cluster_step *own = plan->more_nodes.at; own < SBP_END(plan->more_nodes);
         own++) {
        write_cluster_step(json, NULL, *own);
        write_figure(json, "gpu_hours", sbp_device_hours_on(plan, *own));
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
}

static void write_baselines(sbp_json *json, const sbp_plan *plan)
{
    sbp_json_open(json, "hand_plans", '{');
    for (int r = 0; r < plan->baselines.count; r++) {
        const sbp_comparison *baseline = &plan->baselines.at[r];
        sbp_json_open(json, baseline->name, '{');
        if (baseline->refusal)
            sbp_json_string(json, "refusal", baseline->refusal);
        else
            write_cost(json, baseline->cost);
        if (baseline->about)
            sbp_json_string(json, "scheme", baseline->about);
        if (baseline->same_as)
            sbp_json_string(json, "same_as", baseline->same_as);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, '}');
}

static void write_runners_up(sbp_json *json, const sbp_plan *plan)
{
    sbp_json_open(json, "runners_up", '[');
    for (int r = 0; r < plan->runners_up.count; r++) {
        const sbp_candidate *candidate = &plan->runners_up.at[r];
        sbp_json_open(json, NULL, '{');
        sbp_plan_write_parallel(json, &candidate->parallel, &candidate->pipeline);
        write_cost(json, candidate->cost);
        sbp_json_string(json, "scheme", candidate->about);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
}

/* What a device holds of a tensor for the backward pass, or for the whole run. */
static int64_t held_bytes(const sbp_plan *plan, int t)
{
    const sbp_request *request = &plan->request;
    const sbp_tensor *tensor = &request->graph->tensors.at[t];
    const sbp_flow *flow = &plan->found.layouts.flow;
    const sbp_layout *layout = plan->found.layouts.tensor[t];
    const sbp_tensor_flow *own = &flow->tensor[t];
    int64_t size = sbp_dtype_bytes(tensor->dtype);
    bool is_master = tensor->dtype == SBP_FP32 && sbp_layout_equal(layout, &layout[SBP_AT_STATE]);
    int64_t copies =
        sbp_pipeline_in_flight(&flow->pipeline, request->accumulation, own->last_chunk);
    const int64_t each[SBP_STATIONS] = {[SBP_AT_SOURCE] = size,
                                        [SBP_AT_KEPT] = own->is_replayed ? 0 : size * copies,
                                        [SBP_AT_GRADIENT] = 4,
                                        [SBP_AT_STATE] =
                                            (is_master ? 0 : 4) + (request->is_factored ? 0 : 8)};
    int64_t bytes = 0;
    for (sbp_station s = 0; s < SBP_STATIONS; s++)
        if (sbp_plan_has_station(plan, t, s)) {
            int64_t elements = sbp_tensor_elements(tensor, &request->mesh, &layout[s]);
            bytes = sbp_cost_add(bytes, sbp_cost_times(elements, each[s]));
        }
    if (request->is_factored && own->is_trained)
        for (int of_rows = 0; of_rows <= (tensor->shape.dims > 1); of_rows++)
            bytes +=
                4 * sbp_factor_elements(tensor, &request->mesh, &layout[SBP_AT_STATE], of_rows);
    return bytes;
}

/* The parameters, or all other tensors. */
static void write_tensors(sbp_json *json, const sbp_plan *plan, bool parameters)
{
    const sbp_graph *graph = plan->request.graph;
    sbp_json_open(json, parameters ? "parameters" : "tensors", '{');
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        if ((tensor->kind == SBP_TENSOR_PARAMETER) != parameters)
            continue;
        sbp_json_open(json, tensor->name, '{');
        sbp_json_integers(json, "shape", tensor->shape.extent, tensor->shape.dims);
        for (int s = 0; s < SBP_STATIONS; s++)
            if (sbp_plan_has_station(plan, t, (sbp_station)s))
                sbp_json_layout(json, sbp_station_keys[s], &plan->found.layouts.tensor[t][s]);
        if (tensor->is_constant)
            sbp_json_word(json, "constant", "true");
        if (tensor->is_frozen)
            sbp_json_word(json, "frozen", "true");
        if (sbp_is_sparse(&tensor->sparsity))
            sbp_json_word(json, "density", sbp_number_text(tensor->sparsity.density).text);
        if (parameters)
            sbp_json_integer(json, "stage", sbp_plan_stage_of(plan, t));
        sbp_json_integer(json, "held_bytes", held_bytes(plan, t));
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, '}');
}

static void write_op(sbp_json *json, const sbp_plan *plan, int index)
{
    const sbp_graph *graph = plan->request.graph;
    const sbp_op *op = &graph->ops.at[index];
    sbp_json_open(json, NULL, '{');
    sbp_json_string(json, "name", op->name);
    sbp_json_string(json, "type", op->def->name);
    if (op->layer >= 0)
        sbp_json_integer(json, "layer", op->layer);
    sbp_json_open(json, "inputs", '[');
    for (int o = 0; o < op->rule->operands; o++) {
        if (o == op->rule->inputs) {
            sbp_json_close(json, ']');
            sbp_json_open(json, "outputs", '[');
        }
        sbp_json_open(json, NULL, '{');
        sbp_json_string(json, "tensor", graph->tensors.at[op->tensor[o]].name);
        sbp_json_layout(json, "layout", &plan->found.layouts.op[index].layout[o]);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
    sbp_json_seconds(json, "seconds", plan->schedule.op_ns[index]);
    sbp_json_close(json, '}');
}

void sbp_plan_write_move(sbp_json *json, const sbp_plan *plan, const sbp_move *move)
{
    sbp_json_open(json, NULL, '{');
    sbp_json_string(json, "tensor", plan->request.graph->tensors.at[move->tensor].name);
    sbp_json_string(json, "purpose", sbp_purpose_names[move->purpose]);
    sbp_json_layout(json, "from", &move->route->from);
    sbp_json_layout(json, "to", &move->route->to);
    sbp_json_integer(json, "count", move->count);
    sbp_json_steps(json, move->route);
    sbp_json_close(json, '}');
}

void sbp_plan_write_members(sbp_json *json, const sbp_plan *plan)
{
    write_summary(json, plan);
    write_subject(json, plan);
    write_search(json, plan);
    write_baselines(json, plan);
    write_runners_up(json, plan);
    write_tensors(json, plan, true);
    write_tensors(json, plan, false);
    sbp_json_open(json, "ops", '[');
    for (int o = 0; o < plan->request.graph->ops.count; o++)
        write_op(json, plan, o);
    sbp_json_close(json, ']');
    sbp_json_open(json, "reshards", '[');
    for (int m = 0; m < plan->schedule.moves.count; m++)
        sbp_plan_write_move(json, plan, &plan->schedule.moves.at[m]);
    sbp_json_close(json, ']');
}

void sbp_plan_write_json(FILE *out, const sbp_plan *plan)
{
    sbp_json json = {.file = out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_plan_write_members(&json, plan);
    sbp_json_close(&json, '}');
}

static sbp_status write_plan(FILE *out, const sbp_plan *plan, sbp_format format, sbp_arena *scratch,
                             sbp_error *err)
{
    if (format == SBP_FORMAT_JSON)
        sbp_plan_write_json(out, plan);
    else
        sbp_plan_write_report(out, plan, scratch);
    return sbp_file_finish(out, err);
}

sbp_status sbp_plan_write(FILE *out, const sbp_plan *plan, sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    SBP_RETURN_WITH_SCRATCH(scratch, err, write_plan(out, plan, format, scratch, err));
}
