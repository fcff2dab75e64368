/* Megatron-LM's launch flags, as its argument definitions in megatron-core 0.21 have them. */
#include <inttypes.h>
#include <string.h>

#include "formats/export/export.h"
#include "formats/model_facts.h"
#include "planner/target.h"

typedef struct {
    const char *name, *value; /* which may be NULL */
} flag;

typedef struct {
    sbp_export *export;
    sbp_model_facts model;
    const char *script;
    int64_t tensor, context, zero, nodes, devices_per_node;
    SBP_LIST(flag) flags;
} launch;

static void add(launch *l, const char *name, const char *value)
{
    *SBP_PUSH(l->export->arena, l->flags) = (flag){name, value};
}

static void add_if(launch *l, bool condition, const char *name)
{
    if (condition)
        add(l, name, NULL);
}

static void add_count(launch *l, const char *name, int64_t count)
{
    add(l, name, sbp_print(l->export->arena, "%" PRId64, count));
}

static void add_number(launch *l, const char *name, double number)
{
    add(l, name, sbp_print(l->export->arena, "%s", sbp_number_text(number).text));
}

static bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
}

static void add_sizes(launch *l)
{
    const sbp_model_facts *m = &l->model;
    bool is_t5 = m->decoder_layers > 0;
    add_count(l, is_t5 ? "--encoder-num-layers" : "--num-layers", m->layers);
    add_count(l, is_t5 ? "--encoder-seq-length" : "--seq-length", m->sequence_length);
    if (is_t5) {
        add_count(l, "--decoder-num-layers", m->decoder_layers);
        add_count(l, "--decoder-seq-length", m->target_length);
    }
    add_count(l, "--max-position-embeddings",
              sbp_max(m->positions, sbp_max(m->sequence_length, m->target_length)));
    add_count(l, "--vocab-size", m->vocabulary);
    add_count(l, "--hidden-size", m->width);
    add_count(l, "--ffn-hidden-size", m->feed_forward);
    add_count(l, "--num-attention-heads", m->heads);
    add_count(l, "--kv-channels", m->head_depth);
    if (m->key_value_heads != m->heads) {
        add(l, "--group-query-attention", NULL);
        add_count(l, "--num-query-groups", m->key_value_heads);
    }
}

static void add_layers(launch *l, const char *type)
{
    const sbp_model_facts *m = &l->model;
    bool is_classic = is(type, "gpt2") || is(type, "bert");
    bool is_swiglu = m->gated && is(m->activation, "silu");
    bool has_biases = m->output_bias || m->feed_forward_bias;
    if (!is_classic) {
        add(l, "--position-embedding-type", m->decoder_layers ? "relative" : "rope");
        add(l, "--normalization", "RMSNorm");
    }
    add_number(l, "--norm-epsilon", m->epsilon);
    add_if(l, is_swiglu, "--swiglu");
    add_if(l, m->gated && !is_swiglu, "--quick-geglu");
    add_if(l, !has_biases, "--disable-bias-linear");
    add_if(l, !has_biases && m->qkv_bias, "--add-qkv-bias");
    add_if(l, !m->tied, "--untie-embeddings-and-output-weights");
    add_number(l, "--hidden-dropout", m->dropout);
    add_number(l, "--attention-dropout", m->attention_dropout);
    add_if(l, is(m->precision, "bf16"), "--bf16");
    add_if(l, is(m->precision, "fp16"), "--fp16");
    add_if(l, is(m->precision, "fp16"), "--accumulate-allreduce-grads-in-fp32");
    if (is(m->attention, "plain"))
        add(l, "--attention-backend", "unfused");

    if (!is_swiglu && (m->gated || strncmp(m->activation, "gelu", 4) != 0))
        SBP_NOTE(l->export, warnings, "Megatron-LM has no flag for %s%s, so these flags give %s",
                 m->gated ? "gated " : "", m->activation, m->gated ? "gated quick GELU" : "GELU");
    if (m->output_bias != m->feed_forward_bias)
        SBP_NOTE(l->export, warnings, "Megatron-LM gives a bias to all linear layers, or to none");
    if (!is_classic)
        SBP_NOTE(l->export, warnings, "a plan does not depend on %s, so add your model's",
                 m->decoder_layers ? "--relative-attention-num-buckets and -max-distance"
                                   : "--rotary-base, rope scaling or --window-size");
    if (m->vocabulary % (128 * l->tensor))
        SBP_NOTE(l->export, warnings,
                 "Megatron-LM pads the vocabulary of %" PRId64 " to a multiple of %" PRId64,
                 m->vocabulary, 128 * l->tensor);
}

/* E is the embedding, t a layer, L the head with the loss, and | the end of a chunk. */
static void add_pipeline(launch *l)
{
    sbp_arena *arena = l->export->arena;
    const sbp_pipeline *pipeline = &l->export->plan->pipeline;
    int layers = l->export->plan->layers;
    int chunks = sbp_pipeline_chunks(pipeline);
    const char *layout = "E";
    add_count(l, "--pipeline-model-parallel-size", pipeline->stages);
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
        add(l, "--pipeline-model-parallel-layout", layout);
}

static sbp_status add_recomputation(launch *l, sbp_error *err)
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
        add(l, "--recompute-granularity", rung > 0 ? "full" : "selective");
    if (rung > 0) {
        add(l, "--recompute-method", rung == top ? "uniform" : "block");
        add_count(l, "--recompute-num-layers", rung == top ? 1 : rung);
    }
    return SBP_OK;
}

static sbp_status add_parallelism(launch *l, sbp_error *err)
{
    const sbp_saved_plan *plan = l->export->plan;
    int64_t devices = sbp_mesh_devices(&plan->frame.mesh);
    int64_t data = devices / l->tensor / l->context;
    if (data * l->tensor * l->context != devices || l->zero > 3 ||
        l->nodes * l->devices_per_node != devices * plan->frame.stages ||
        l->model.global_batch % (data * plan->frame.accumulation) != 0)
        return SBP_BAD_INPUT(err, "its mesh, cluster and batch do not agree; plan again");
    add_count(l, "--global-batch-size", l->model.global_batch);
    add_count(l, "--micro-batch-size", l->model.global_batch / plan->frame.accumulation / data);
    add_count(l, "--tensor-model-parallel-size", l->tensor);
    add_if(l, is(sbp_saved_plan_text(plan, "megatron", "sequence_parallel"), "true"),
           "--sequence-parallel");
    if (l->context > 1)
        add_count(l, "--context-parallel-size", l->context);
    add_pipeline(l);
    add_if(l, l->zero >= 1, "--use-distributed-optimizer");
    if (l->zero >= 2) {
        add(l, "--use-megatron-fsdp", NULL);
        add(l, "--data-parallel-sharding-strategy",
            l->zero == 2 ? "optim_grads" : "optim_grads_params");
        add(l, "--ckpt-format", "fsdp_dtensor");
    }
    add_if(l, data * l->context > 1, "--overlap-grad-reduce");
    add_if(l, data * l->context > 1 && l->zero >= 1, "--overlap-param-gather");
    return add_recomputation(l, err);
}

static sbp_status study(sbp_export *e, sbp_error *err)
{
    launch *l = SBP_NEW(e->arena, launch, 1);
    const struct {
        const char *section, *key;
        int64_t *count;
    } counts[] = {{"megatron", "zero", &l->zero},
                  {"megatron", "tensor", &l->tensor},
                  {"megatron", "context", &l->context},
                  {"cluster", "nodes", &l->nodes},
                  {"cluster", "devices_per_node", &l->devices_per_node}};
    const char *type = sbp_saved_plan_text(e->plan, "model", "type");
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
    SBP_TRY(sbp_model_facts_read(&l->model, sbp_value_get(e->plan->root, "model"), err));
    l->script = l->model.decoder_layers ? "pretrain_t5.py"
                : is(type, "bert")      ? "pretrain_bert.py"
                                        : "pretrain_gpt.py";
    add_sizes(l);
    add_layers(l, type);
    return add_parallelism(l, err);
}

/* Before Blackwell, tensor and context parallelism need one queue of kernels. FSDP refuses that. */
static bool needs_one_queue(const launch *l)
{
    return l->zero < 2 && l->tensor * l->context > 1;
}

static void write_code(const sbp_export *e)
{
    const launch *l = e->state;
    fputs(
        "#\n# Run it in Megatron-LM's folder, with your flags for data, tokenizer and optimizer.\n",
        e->out);
    if (l->nodes > 1)
        fputs("# Run it on each node, with MASTER_ADDR and NODE_RANK set.\n", e->out);
    fprintf(e->out, "%s\ntorchrun --nnodes %" PRId64 " --nproc-per-node %" PRId64,
            needs_one_queue(l) ? "export CUDA_DEVICE_MAX_CONNECTIONS=1"
                               : "unset CUDA_DEVICE_MAX_CONNECTIONS",
            l->nodes, l->devices_per_node);
    if (l->nodes > 1)
        fputs(" --node-rank \"${NODE_RANK:?}\" \\\n"
              "    --master-addr \"${MASTER_ADDR:?}\" --master-port \"${MASTER_PORT:-29500}\"",
              e->out);
    fprintf(e->out, " %s \\\n", l->script);
    for (const flag *f = l->flags.at; f < SBP_END(l->flags); f++)
        fprintf(e->out,
                !f->value               ? "    %s \\\n"
                : strchr(f->value, '|') ? "    %s '%s' \\\n"
                                        : "    %s %s \\\n",
                f->name, f->value);
    fputs("    \"$@\"\n", e->out);
}

static void write_members(const sbp_export *e, sbp_json *json)
{
    const launch *l = e->state;
    sbp_json_string(json, "script", l->script);
    sbp_json_integer(json, "nodes", l->nodes);
    sbp_json_integer(json, "devices_per_node", l->devices_per_node);
    sbp_json_open(json, "environment", '{');
    if (needs_one_queue(l))
        sbp_json_string(json, "CUDA_DEVICE_MAX_CONNECTIONS", "1");
    sbp_json_close(json, '}');
    sbp_json_open(json, "flags", '[');
    for (const flag *f = l->flags.at; f < SBP_END(l->flags); f++) {
        sbp_json_string(json, NULL, f->name);
        if (f->value)
            sbp_json_string(json, NULL, f->value);
    }
    sbp_json_close(json, ']');
}

const sbp_framework sbp_export_megatron = {"megatron", study, write_code, write_members, NULL};
