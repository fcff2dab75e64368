#include "planner/search/candidates.h"

#include "planner/frameworks/framework.h"

typedef SBP_LIST(int64_t) numbers;
typedef enum { ONLY_DATA, TENSOR, CONTEXT_AND_TENSOR } inner_axes;

typedef struct {
    sbp_arena *arena;
    const sbp_request *request;
    int64_t samples; /* of a step; 0 if the graph has no batch */
    numbers accumulations;
    sbp_candidates all;
} candidate_lister;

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

bool sbp_parallel_interleaves(const sbp_parallel *parallel, const sbp_request *request,
                              int interleave)
{
    const sbp_framework *framework = request->framework;
    return (request->interleave == SBP_AUTO || request->interleave == interleave) &&
           (interleave == 1 || !framework->interleaves || framework->interleaves(request->model)) &&
           (int64_t)parallel->stages * interleave <= request->graph->layers + 1 &&
           (interleave == 1 ||
            (parallel->stages > 1 && parallel->accumulation % parallel->stages == 0));
}

/* Two kinds are left out, since a neighbour is never slower: more micro-batches where devices have
 * one sample at most, and a sequence that is split where the batch could be. */
static void add(candidate_lister *l, int stages, sbp_mesh mesh, const sbp_strategy *strategy)
{
    const sbp_degrees degrees = sbp_degrees_of(strategy, &mesh);
    int parts = degrees.data;
    if (sbp_strategy_check(strategy, l->request->graph, NULL) != SBP_OK)
        return;
    for (int64_t i = 0, least = INT64_MAX; i < l->accumulations.count && least > parts; i++) {
        const sbp_parallel parallel = {
            .stages = stages, .mesh = mesh, .accumulation = l->accumulations.at[i]};
        int64_t samples = l->samples / parallel.accumulation;
        if (!sbp_parallel_interleaves(&parallel, l->request,
                                      (int)sbp_max(1, l->request->interleave)) ||
            sbp_framework_check(l->request, &parallel, strategy, NULL) != SBP_OK)
            continue;
        least = samples;
        if (sbp_gcd((samples + parts - 1) / parts, degrees.context) == 1)
            *SBP_PUSH(l->arena, l->all) =
                (sbp_candidate){.parallel = parallel, .strategy = strategy};
    }
}

/* Each baseline that has these kinds of axes. */
static void add_all(candidate_lister *l, int stages, sbp_mesh mesh, inner_axes inner)
{
    for (const sbp_strategy *s = sbp_strategies; s < sbp_strategies + sbp_strategy_count; s++)
        if (s->is_baseline && s->has_tensor_axis == (inner != ONLY_DATA) &&
            s->has_context_axis == (inner == CONTEXT_AND_TENSOR))
            add(l, stages, mesh, s);
}

/* On two axes the batch's collectives can go in two steps, and ZeRO can stop at the inner one. With
 * a tensor axis besides, that is tried only where the outer axis is that of the nodes. */
static void add_meshes(candidate_lister *l, int stages, int devices)
{
    const sbp_cluster *cluster = &l->request->cluster;
    const sbp_strategy *asked = l->request->strategy;
    int node = cluster->level[cluster->levels - 1].size;
    bool nests = !l->request->framework->runs_only_baselines;
    numbers sizes = divisors_of(l->arena, devices, devices);
    add_all(l, stages, (sbp_mesh){1, {devices}}, ONLY_DATA);
    for (int i = 0; i < sizes.count; i++) {
        int inner = (int)sizes.at[i];
        int outer = devices / inner;
        if (nests && inner > 1 && outer > 1)
            add_all(l, stages, (sbp_mesh){2, {outer, inner}}, ONLY_DATA);
        if (inner > 1 || stages * devices == 1 || asked->has_tensor_axis)
            add_all(l, stages, (sbp_mesh){2, {outer, inner}}, TENSOR);
        if (nests && inner > 1 && inner < node && node < devices && node % inner == 0 &&
            devices % node == 0)
            add_all(l, stages, (sbp_mesh){3, {devices / node, node / inner, inner}}, TENSOR);
        for (int j = 1; j < sizes.count && !asked->is_baseline; j++)
            if (outer % sizes.at[j] == 0)
                add_all(l, stages,
                        (sbp_mesh){3, {outer / (int)sizes.at[j], (int)sizes.at[j], inner}},
                        CONTEXT_AND_TENSOR);
    }
}

static void add_given_mesh(candidate_lister *l)
{
    sbp_mesh mesh = l->request->mesh;
    int stages = l->request->stages;
    add_all(l, stages, mesh, ONLY_DATA);
    add_all(l, stages, mesh, TENSOR);
    if (l->request->strategy->is_baseline)
        return;
    if (mesh.axes > 1)
        add_all(l, stages, mesh, CONTEXT_AND_TENSOR);
    if (mesh.axes < SBP_MAX_AXES && !l->request->framework->runs_only_baselines) {
        mesh.size[mesh.axes++] = 1;
        add_all(l, stages, mesh, CONTEXT_AND_TENSOR);
    }
}

sbp_candidates sbp_candidates_of(sbp_arena *arena, const sbp_request *request)
{
    int devices = sbp_cluster_devices(&request->cluster);
    candidate_lister l = {.arena = arena,
                          .request = request,
                          .samples = sbp_graph_samples(request->graph) * request->accumulation};
    if (request->open.accumulation)
        l.accumulations = divisors_of(arena, l.samples, SBP_MAX_ACCUMULATION);
    else
        *SBP_PUSH(arena, l.accumulations) = request->accumulation;
    if (!request->open.mesh)
        add_given_mesh(&l);
    for (int stages = 1; request->open.mesh && stages <= request->graph->layers + 1; stages++)
        if (request->open.stages ? devices % stages == 0 : stages == request->stages)
            add_meshes(&l, stages, devices / stages);
    return l.all;
}

sbp_candidate sbp_candidate_as_asked(sbp_arena *arena, const sbp_request *request)
{
    sbp_pipeline pipeline = {.stages = request->stages,
                             .interleave =
                                 request->stages > 1 ? (int)sbp_max(1, request->interleave) : 1};
    int chunks = sbp_pipeline_chunks(&pipeline);
    int *first = SBP_NEW(arena, int, chunks);
    for (int c = 0; c < chunks; c++)
        first[c] = (int)sbp_max(c, c * request->graph->layers / chunks);
    pipeline.first_block = first;
    return (sbp_candidate){.parallel = sbp_parallel_of(request),
                           .strategy = request->strategy,
                           .zero = request->zero,
                           .pipeline = pipeline};
}

bool sbp_step_cost_beats(sbp_step_cost a, sbp_step_cost b, int64_t usable_bytes)
{
    if (sbp_max(a.peak_bytes, b.peak_bytes) <= usable_bytes)
        return a.step_ns < b.step_ns;
    return a.peak_bytes < b.peak_bytes;
}
