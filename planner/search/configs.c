#include "planner/search/configs.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "planner/frameworks/target.h"
#include "planner/layouts/constraints.h"

typedef SBP_LIST(int64_t) numbers;

typedef struct {
    sbp_arena *arena;
    const sbp_request *request;
    int64_t samples; /* of a step; 0 if the graph has no batch */
    numbers accumulations;
    sbp_drafts drafts;
} listing;

/* In rising order. */
static numbers divisors_of(sbp_arena *arena, int64_t n, int64_t most)
{
    numbers list = {0};
    for (int64_t d = 1; d <= n / d && d <= most; d++)
        if (n % d == 0)
            *SBP_PUSH(arena, list) = d;
    for (int i = list.count - 1; i >= 0; i--) {
        int64_t other = n / list.at[i];
        if (other != list.at[i] && other <= most)
            *SBP_PUSH(arena, list) = other;
    }
    return list;
}

bool sbp_parallel_interleaves(const sbp_parallel *frame, const sbp_request *request, int interleave)
{
    const sbp_target *target = &request->target;
    return (request->interleave == SBP_AUTO || request->interleave == interleave) &&
           (interleave == 1 || !target->is_megatron || target->is_gpt) &&
           (int64_t)frame->stages * interleave <= request->graph->layers + 1 &&
           (interleave == 1 || (frame->stages > 1 && frame->accumulation % frame->stages == 0));
}

/* Two kinds are left out, since a neighbour is never slower: more micro-batches where devices have
 * one sample at most, and a sequence that is split where the batch could be. */
static void add(listing *l, int stages, sbp_mesh mesh, sbp_strategy strategy)
{
    const sbp_degrees degrees = sbp_degrees_of(strategy, &mesh);
    int parts = degrees.data;
    if (sbp_strategy_check(strategy, l->request->graph, NULL) != SBP_OK)
        return;
    for (int64_t i = 0, least = INT64_MAX; i < l->accumulations.count && least > parts; i++) {
        const sbp_parallel frame = {
            .stages = stages, .mesh = mesh, .accumulation = l->accumulations.at[i]};
        int64_t samples = l->samples / frame.accumulation;
        if (!sbp_parallel_interleaves(&frame, l->request,
                                      (int)sbp_max(1, l->request->interleave)) ||
            sbp_target_check(l->request, &frame, strategy, NULL) != SBP_OK)
            continue;
        least = samples;
        if (sbp_gcd((samples + parts - 1) / parts, degrees.context) == 1)
            *SBP_PUSH(l->arena, l->drafts) =
                (sbp_draft){.frame = frame, .strategy = strategy, .data_parts = parts};
    }
}

static void add_data(listing *l, int stages, sbp_mesh mesh)
{
    add(l, stages, mesh, SBP_STRATEGY_DATA);
    add(l, stages, mesh, SBP_STRATEGY_FSDP);
}

static void add_megatron(listing *l, int stages, sbp_mesh mesh)
{
    add(l, stages, mesh, SBP_STRATEGY_MEGATRON);
    add(l, stages, mesh, SBP_STRATEGY_SEQUENCE);
}

/* On two axes the batch's collectives can go in two steps, and ZeRO can stop at the inner one. With
 * a tensor axis besides, that is tried only where the outer axis is that of the nodes. Megatron-LM
 * has one such axis. */
static void add_meshes(listing *l, int stages, int devices)
{
    const sbp_cluster *cluster = &l->request->cluster;
    sbp_strategy asked = l->request->strategy;
    int node = cluster->level[cluster->levels - 1].size;
    bool nests = !l->request->target.is_megatron;
    numbers sizes = divisors_of(l->arena, devices, devices);
    add_data(l, stages, (sbp_mesh){1, {devices}});
    for (int i = 0; i < sizes.count; i++) {
        int inner = (int)sizes.at[i];
        int outer = devices / inner;
        if (nests && inner > 1 && outer > 1)
            add_data(l, stages, (sbp_mesh){2, {outer, inner}});
        if (inner > 1 || stages * devices == 1 || asked == SBP_STRATEGY_MEGATRON ||
            asked == SBP_STRATEGY_SEQUENCE)
            add_megatron(l, stages, (sbp_mesh){2, {outer, inner}});
        if (nests && inner > 1 && inner < node && node < devices && node % inner == 0 &&
            devices % node == 0)
            add_megatron(l, stages, (sbp_mesh){3, {devices / node, node / inner, inner}});
        for (int j = 1; j < sizes.count && !sbp_strategy_is_by_hand(asked); j++)
            if (outer % sizes.at[j] == 0)
                add(l, stages, (sbp_mesh){3, {outer / (int)sizes.at[j], (int)sizes.at[j], inner}},
                    SBP_STRATEGY_CONTEXT);
    }
}

static void add_given_mesh(listing *l)
{
    sbp_mesh mesh = l->request->mesh;
    int stages = l->request->stages;
    add_data(l, stages, mesh);
    add_megatron(l, stages, mesh);
    if (sbp_strategy_is_by_hand(l->request->strategy))
        return;
    if (mesh.axes > 1)
        add(l, stages, mesh, SBP_STRATEGY_CONTEXT);
    if (mesh.axes < SBP_MAX_AXES && !l->request->target.is_megatron) {
        mesh.size[mesh.axes++] = 1;
        add(l, stages, mesh, SBP_STRATEGY_CONTEXT);
    }
}

sbp_drafts sbp_drafts_of(sbp_arena *arena, const sbp_request *request, const sbp_scope *scope)
{
    int devices = sbp_cluster_devices(&request->cluster);
    listing l = {.arena = arena,
                 .request = request,
                 .samples = sbp_graph_samples(request->graph) * request->accumulation};
    if (scope->accumulation)
        l.accumulations = divisors_of(arena, l.samples, SBP_MAX_ACCUMULATION);
    else
        *SBP_PUSH(arena, l.accumulations) = request->accumulation;
    if (!scope->mesh)
        add_given_mesh(&l);
    for (int stages = 1; scope->mesh && stages <= request->graph->layers + 1; stages++)
        if (scope->stages ? devices % stages == 0 : stages == request->stages)
            add_meshes(&l, stages, devices / stages);
    return l.drafts;
}

sbp_parallel sbp_parallel_of(const sbp_request *request)
{
    return (sbp_parallel){
        .stages = request->stages, .mesh = request->mesh, .accumulation = request->accumulation};
}

bool sbp_parallel_equal(const sbp_parallel *a, const sbp_parallel *b)
{
    return a->stages == b->stages && a->accumulation == b->accumulation &&
           a->mesh.axes == b->mesh.axes &&
           memcmp(a->mesh.size, b->mesh.size, (size_t)a->mesh.axes * sizeof *a->mesh.size) == 0;
}

sbp_text sbp_parallel_text(const sbp_parallel *frame, int interleave)
{
    sbp_text text = {0};
    if (frame->stages > 1)
        sbp_text_add(&text, "%d stages of ", frame->stages);
    sbp_text_add(&text, "mesh %s", sbp_mesh_text(&frame->mesh).text);
    if (interleave > 1)
        sbp_text_add(&text, ", interleave %d", interleave);
    sbp_text_add(&text, ", %" PRId64 " micro-batch%s", frame->accumulation,
                 frame->accumulation == 1 ? "" : "es");
    return text;
}

sbp_status sbp_request_in(sbp_request *out, sbp_arena *arena, const sbp_request *request,
                          const sbp_scope *scope, const sbp_parallel *frame, sbp_error *err)
{
    *out = *request;
    out->stages = frame->stages;
    out->mesh = frame->mesh;
    out->accumulation = frame->accumulation;
    return frame->accumulation == request->accumulation
               ? SBP_OK
               : scope->build(&out->graph, scope->model, arena, frame->accumulation, err);
}

void sbp_scope_tell(const sbp_scope *scope, const char *format, ...)
{
    if (!scope->progress)
        return;
    sbp_text line;
    va_list args;
    va_start(args, format);
    vsnprintf(line.text, sizeof line.text, format, args);
    va_end(args);
    scope->progress(scope->progress_context, line.text);
}
