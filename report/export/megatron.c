/* Megatron-LM's launch script: the batch, the parallelism, and the command around the flags. */
#include "report/export/megatron.h"

#include <inttypes.h>
#include <string.h>

#include "planner/frameworks/target.h"

void sbp_launch_add(sbp_launch *l, const char *name, const char *value)
{
    *SBP_PUSH(l->export->arena, l->flags) = (sbp_launch_flag){name, value};
}

void sbp_launch_add_if(sbp_launch *l, bool condition, const char *name)
{
    if (condition)
        sbp_launch_add(l, name, NULL);
}

void sbp_launch_add_count(sbp_launch *l, const char *name, int64_t count)
{
    sbp_launch_add(l, name, sbp_print(l->export->arena, "%" PRId64, count));
}

void sbp_launch_add_number(sbp_launch *l, const char *name, double number)
{
    sbp_launch_add(l, name, sbp_print(l->export->arena, "%s", sbp_number_text(number).text));
}

static bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
}

/* E is the embedding, t a layer, L the head with the loss, and | the end of a chunk. */
static void add_pipeline(sbp_launch *l)
{
    sbp_arena *arena = l->export->arena;
    const sbp_pipeline *pipeline = &l->export->plan->pipeline;
    int layers = l->export->plan->layers;
    int chunks = sbp_pipeline_chunks(pipeline);
    const char *layout = "E";
    sbp_launch_add_count(l, "--pipeline-model-parallel-size", pipeline->stages);
    for (int c = 0, run = 1; c < chunks; c++, run++) {
        int own = sbp_pipeline_layers(pipeline, layers, c);
        if (c > 0 && c + 2 < chunks && sbp_pipeline_layers(pipeline, layers, c + 1) == own)
            continue;
        const char *chunk = sbp_print(arena, "%s%s",
                                      own > 1 ? sbp_print(arena, "t*%d", own)
                                      : own   ? "t"
                                              : "",
                                      c + 1 < chunks ? "|" : "L");
        layout = sbp_print(arena, run > 1 ? "%s(%s)*%d" : "%s%s", layout, chunk, run);
        run = 0;
    }
    if (chunks > 1)
        sbp_launch_add(l, "--pipeline-model-parallel-layout", layout);
}

static sbp_status add_recomputation(sbp_launch *l, sbp_error *err)
{
    const sbp_saved_plan *plan = l->export->plan;
    int encoder = l->model.decoder_layers ? (int)sbp_min(l->model.layers, plan->layers) : 0;
    int top = sbp_target_top_rung(&plan->pipeline, plan->layers, encoder);
    int rung = SBP_RUNG_OF_SCORES;
    for (int layer = 0; layer < plan->layers && rung <= top; layer++)
        if (sbp_target_mode(&plan->pipeline, encoder, rung, layer) != plan->recompute[layer]) {
            rung++;
            layer = -1;
        }
    if (rung > top)
        return SBP_BAD_INPUT(err,
                             "Megatron-LM cannot recompute these layers and no others; plan again");
    if (rung)
        sbp_launch_add(l, "--recompute-granularity", rung > 0 ? "full" : "selective");
    if (rung > 0) {
        sbp_launch_add(l, "--recompute-method", rung == top ? "uniform" : "block");
        sbp_launch_add_count(l, "--recompute-num-layers", rung == top ? 1 : rung);
    }
    return SBP_OK;
}

/* A plan keeps its gradients in fp32. FSDP takes that from flags of its own, and can also send them
 * in half precision, as the plan does; it refuses that beside the general flag, which bf16 turns on
 * unless it is told otherwise. */
static void add_precision(sbp_launch *l)
{
    const char *precision = l->model.precision;
    bool is_bf16 = is(precision, "bf16");
    if (!is_bf16 && !is(precision, "fp16"))
        return;
    sbp_launch_add(l, is_bf16 ? "--bf16" : "--fp16", NULL);
    if (l->zero < 2) {
        sbp_launch_add(l, "--accumulate-allreduce-grads-in-fp32", NULL);
        return;
    }
    sbp_launch_add_if(l, is_bf16, "--grad-reduce-in-bf16");
    sbp_launch_add(l, "--megatron-fsdp-main-grads-dtype", "fp32");
    sbp_launch_add(l, "--megatron-fsdp-grad-comm-dtype", precision);
}

static double figure(const sbp_value *map, const char *key)
{
    double number = 0;
    bool is_read =
        sbp_quantity_parse(&number, sbp_value_get(map, key)->text, SBP_IN_NUMBER, NULL) == SBP_OK;
    return is_read ? number : 0;
}

/* Whether a device has the memory for its tensor-parallel part of all weights, beside its shards.
 */
static bool has_room_to_build(const sbp_launch *l)
{
    const sbp_value *root = l->export->plan->root;
    const sbp_value *memory = sbp_value_get(root, "memory");
    double element_bytes = is(l->model.precision, "fp32") ? 4 : 2;
    double built_bytes = figure(root, "parameter_count") * element_bytes / (double)l->tensor;
    double shard_bytes =
        figure(memory, "weights") + figure(memory, "gradients") + figure(memory, "optimizer");
    return built_bytes + shard_bytes <= figure(root, "limit_bytes");
}

/* Each device builds the whole model before FSDP shards it, unless it is built on the meta device.
 * There a table of learned positions loses its initial values, and gets PyTorch's N(0, 1). Under
 * ZeRO 2 the plan holds whole weights anyway. */
static void add_building(sbp_launch *l)
{
    if (l->zero < 3 || (l->learns_positions && has_room_to_build(l)))
        return;
    sbp_launch_add(l, "--init-model-with-meta-device", NULL);
    if (l->learns_positions)
        SBP_DIFFER(l, "it must be built on the meta device to fit, which starts its position "
                      "embeddings with a deviation of 1 (parallel.zero=2 or less avoids that)");
}

static sbp_status add_parallelism(sbp_launch *l, sbp_error *err)
{
    const sbp_saved_plan *plan = l->export->plan;
    int64_t devices = sbp_mesh_devices(&plan->frame.mesh);
    int64_t data = devices / l->tensor / l->context;
    if (data * l->tensor * l->context != devices || l->zero > 3 ||
        l->nodes * l->devices_per_node != devices * plan->frame.stages ||
        l->model.global_batch % (data * plan->frame.accumulation) != 0)
        return SBP_BAD_INPUT(err, "its mesh, cluster and batch do not agree; plan again");
    sbp_launch_add_count(l, "--global-batch-size", l->model.global_batch);
    sbp_launch_add_count(l, "--micro-batch-size",
                         l->model.global_batch / plan->frame.accumulation / data);
    sbp_launch_add_count(l, "--tensor-model-parallel-size", l->tensor);
    sbp_launch_add_if(l, is(sbp_saved_plan_text(plan, "megatron", "sequence_parallel"), "true"),
                      "--sequence-parallel");
    if (l->context > 1)
        sbp_launch_add_count(l, "--context-parallel-size", l->context);
    /* Transformer Engine's default, a ring, takes no sliding window. */
    if (l->context > 1 && l->model.windows)
        sbp_launch_add(l, "--cp-comm-type", "all_gather");
    add_pipeline(l);
    sbp_launch_add_if(l, l->zero >= 1, "--use-distributed-optimizer");
    if (l->zero >= 2) {
        sbp_launch_add(l, "--use-megatron-fsdp", NULL);
        sbp_launch_add(l, "--data-parallel-sharding-strategy",
                       l->zero == 2 ? "optim_grads" : "optim_grads_params");
        sbp_launch_add(l, "--ckpt-format", "fsdp_dtensor");
    }
    sbp_launch_add_if(l, data * l->context > 1, "--overlap-grad-reduce");
    sbp_launch_add_if(l, data * l->context > 1 && l->zero >= 1, "--overlap-param-gather");
    add_precision(l);
    add_building(l);
    return add_recomputation(l, err);
}

static sbp_status describe(sbp_launch *l, sbp_export *e, sbp_error *err)
{
    const struct {
        const char *section, *key;
        int64_t *count;
    } counts[] = {{.section = "megatron", .key = "zero", .count = &l->zero},
                  {.section = "megatron", .key = "tensor", .count = &l->tensor},
                  {.section = "megatron", .key = "context", .count = &l->context},
                  {.section = "cluster", .key = "nodes", .count = &l->nodes},
                  {.section = "cluster", .key = "devices_per_node", .count = &l->devices_per_node}};
    l->export = e;
    e->state = l;
    if (!sbp_value_get(e->plan->root, "megatron")->kind)
        return SBP_BAD_INPUT(err,
                             "this plan may use what Megatron-LM cannot run; plan a built-in model "
                             "again with --set parallel.target=megatron");
    for (int i = 0; i < SBP_COUNT(counts); i++)
        if (!sbp_integer_parse(counts[i].count,
                               sbp_saved_plan_text(e->plan, counts[i].section, counts[i].key)) ||
            *counts[i].count < (i > 0) || *counts[i].count > SBP_MAX_DEVICES)
            return SBP_BAD_INPUT(err, "%s.%s is missing or damaged; plan again", counts[i].section,
                                 counts[i].key);
    SBP_TRY(sbp_model_facts_read(&l->model, e->arena, sbp_value_get(e->plan->root, "model"), err));
    SBP_TRY(sbp_launch_add_model(l, err));
    return add_parallelism(l, err);
}

static sbp_status study_same(sbp_export *e, sbp_error *err)
{
    sbp_launch *l = SBP_NEW(e->arena, sbp_launch, 1);
    SBP_TRY(describe(l, e, err));
    if (!l->differences.count)
        return SBP_OK;
    const char *all = l->differences.at[0];
    for (int i = 1; i < l->differences.count; i++)
        all = sbp_print(e->arena, "%s; %s", all, l->differences.at[i]);
    return SBP_BAD_INPUT(
        err,
        "Megatron-LM would train another model: %s. To accept that, export to megatron-nearest",
        all);
}

static sbp_status study_nearest(sbp_export *e, sbp_error *err)
{
    sbp_launch *l = SBP_NEW(e->arena, sbp_launch, 1);
    SBP_TRY(describe(l, e, err));
    for (int i = 0; i < l->differences.count; i++)
        SBP_NOTE(e, warnings, "Megatron-LM trains another model: %s", l->differences.at[i]);
    return SBP_OK;
}

/* A script in examples/ imports modules from Megatron-LM's top folder. */
static bool needs_path(const sbp_launch *l)
{
    return strchr(l->script, '/');
}

/* Before Blackwell, tensor and context parallelism need one queue of kernels. FSDP refuses that. */
static bool needs_one_queue(const sbp_launch *l)
{
    return l->zero < 2 && l->tensor * l->context > 1;
}

static void write_code(const sbp_export *e)
{
    const sbp_launch *l = e->state;
    fputs(
        "#\n# Run it in Megatron-LM's folder, with your flags for data, tokenizer and optimizer.\n",
        e->out);
    if (l->nodes > 1)
        fputs("# Run it on each node, with MASTER_ADDR and NODE_RANK set.\n", e->out);
    if (needs_path(l))
        fputs("export PYTHONPATH=\".${PYTHONPATH:+:$PYTHONPATH}\"\n", e->out);
    fprintf(e->out, "%s\ntorchrun --nnodes %" PRId64 " --nproc-per-node %" PRId64,
            needs_one_queue(l) ? "export CUDA_DEVICE_MAX_CONNECTIONS=1"
                               : "unset CUDA_DEVICE_MAX_CONNECTIONS",
            l->nodes, l->devices_per_node);
    if (l->nodes > 1)
        fputs(" --node-rank \"${NODE_RANK:?}\" \\\n"
              "    --master-addr \"${MASTER_ADDR:?}\" --master-port \"${MASTER_PORT:-29500}\"",
              e->out);
    fprintf(e->out, " %s \\\n", l->script);
    for (const sbp_launch_flag *f = l->flags.at; f < SBP_END(l->flags); f++)
        fprintf(e->out,
                !f->value                 ? "    %s \\\n"
                : strpbrk(f->value, "|[") ? "    %s '%s' \\\n"
                                          : "    %s %s \\\n",
                f->name, f->value);
    fputs("    \"$@\"\n", e->out);
}

static void write_members(const sbp_export *e, sbp_json *json)
{
    const sbp_launch *l = e->state;
    sbp_json_string(json, "script", l->script);
    sbp_json_integer(json, "nodes", l->nodes);
    sbp_json_integer(json, "devices_per_node", l->devices_per_node);
    sbp_json_open(json, "environment", '{');
    if (needs_one_queue(l))
        sbp_json_string(json, "CUDA_DEVICE_MAX_CONNECTIONS", "1");
    if (needs_path(l))
        sbp_json_string(json, "PYTHONPATH", ".");
    sbp_json_close(json, '}');
    sbp_json_open(json, "flags", '[');
    for (const sbp_launch_flag *f = l->flags.at; f < SBP_END(l->flags); f++) {
        sbp_json_string(json, NULL, f->name);
        if (f->value)
            sbp_json_string(json, NULL, f->value);
    }
    sbp_json_close(json, ']');
}

const sbp_framework sbp_export_megatron = {.name = "megatron",
                                           .study = study_same,
                                           .write_code = write_code,
                                           .write_members = write_members};
const sbp_framework sbp_export_megatron_nearest = {.name = "megatron-nearest",
                                                   .study = study_nearest,
                                                   .write_code = write_code,
                                                   .write_members = write_members};
