#include "planner/search/candidates.h"

#include <math.h>

#include "planner/frameworks/framework.h"
#include "planner/search/tuning.h"
#include "planner/search/variants.h"

typedef SBP_LIST(int64_t) numbers;
typedef enum { ONLY_DATA, TENSOR, CONTEXT_AND_TENSOR } inner_axes;

typedef struct {
    sbp_arena *arena;
    const sbp_request *request;
    int64_t samples; /* of a step; 0 if the graph has no batch */
    int64_t experts, longest_context;
    int node; /* the devices that the fastest links join */
    sbp_map *variants;
    numbers accumulations;
    sbp_candidates all;
    double least_ratio; /* between divisors that are tried, but for powers of two */
    int64_t looked_at;  /* ways, of which not all were listed */
} candidate_lister;

static bool is_overlong(const candidate_lister *l)
{
    return l->all.count > SBP_MOST_LISTED || l->looked_at > SBP_MOST_LOOKED_AT;
}

static numbers thinned(numbers list, double least_ratio)
{
    int kept = 0;
    for (int i = 0; i < list.count; i++)
        if (!kept || i == list.count - 1 ||
            (!(list.at[i] & (list.at[i] - 1)) && least_ratio < SBP_COARSEST_RATIO) ||
            (double)list.at[i] >= least_ratio * (double)list.at[kept - 1])
            list.at[kept++] = list.at[i];
    list.count = kept;
    return list;
}

/* In rising order. There are none once the list is too long, which ends every loop. */
static numbers divisors_of(const candidate_lister *l, int64_t n, int64_t most)
{
    sbp_arena *arena = l->arena;
    numbers list = {0};
    if (is_overlong(l))
        return list;
    for (int64_t d = 1; d <= n / d && d <= most; d++)
        if (n % d == 0)
            *SBP_PUSH(arena, list) = d;
    for (int i = list.count - 1; i >= 0; i--) {
        int64_t other = n / list.at[i];
        if (other != list.at[i] && other <= most)
            *SBP_PUSH(arena, list) = other;
    }
    return thinned(list, l->least_ratio);
}

static bool allows(const sbp_request *request, const sbp_parallel *parallel,
                   const sbp_pipeline *pipeline)
{
    int interleave = pipeline->interleave;
    const sbp_framework *framework = request->framework;
    return sbp_has(request->schedules, (int)sbp_pipeline_kind_of(pipeline)) &&
           (request->interleave == SBP_AUTO || request->interleave == interleave) &&

           (interleave == 1 || !framework->interleaves ||
            framework->interleaves(request, parallel->stages)) &&
           (interleave > 1 || parallel->stages == 1 || !sbp_weaves_experts(&request->software));
}

/* Of interleavings: powers of two, and all small numbers. */
bool sbp_next_pipeline(sbp_pipeline *pipeline, const sbp_request *request,
                       const sbp_parallel *parallel)
{
    for (sbp_pipeline p = *pipeline;;) {
        bool splits = p.interleave == 1 && !p.splits_backward;
        int v = p.interleave + !splits;
        p = (sbp_pipeline){.stages = parallel->stages, .interleave = v, .splits_backward = splits};
        if ((int64_t)v * p.stages > request->graph->layers + 1 ||
            (v > 1 && parallel->accumulation % p.stages) || (splits && p.stages == 1))
            return false;
        if (allows(request, parallel, &p) &&
            (v <= SBP_EVERY_INTERLEAVE_UP_TO || !(v & (v - 1)) || v == request->interleave)) {
            *pipeline = p;
            return true;
        }
    }
}

static bool has_pipeline(const sbp_request *request, const sbp_parallel *parallel)
{
    return sbp_next_pipeline(&(sbp_pipeline){0}, request, parallel);
}

/* Whether a replica's devices split sequences, and could take whole samples instead. Beside expert
 * parallelism, tensor parallelism does little else, and the ways are so many that a nearly even
 * share will do. */
static bool could_split_samples(const candidate_lister *l, sbp_degrees degrees, int64_t samples)
{
    int tensor = l->request->degrees.tensor || degrees.expert_tensor > 1 ? 1 : degrees.tensor;
    int64_t parts = (int64_t)degrees.context * tensor;
    return sbp_gcd(samples, degrees.context) > 1 ||
           (degrees.experts > 1 && parts > 1 && samples >= 2 * parts);
}

static void push(candidate_lister *l, sbp_parallel parallel, const sbp_strategy *strategy)
{
    const sbp_candidate candidate = {
        .request = l->request, .parallel = parallel, .strategy = strategy, .order = l->all.count};
    *SBP_PUSH(l->arena, l->all) = candidate;
}

/* Two kinds are left out, since a neighbour is never slower: more micro-batches that are no smaller
 * on the fullest replica, unless only they can be interleaved; and a sequence that is split where
 * the batch could be. */
static void add(candidate_lister *l, int stages, sbp_mesh mesh, const sbp_strategy *strategy)
{
    const sbp_request *request = l->request;
    const sbp_degrees degrees = sbp_degrees_of(strategy, &mesh);
    bool may_skip = !request->degrees.context && !request->micro_batch;
    int parts = degrees.data;
    if (is_overlong(l) || sbp_strategy_check(strategy, request->graph, NULL) != SBP_OK)
        return;
    l->looked_at += l->accumulations.count;
    bool could_interleave = false;
    for (int64_t i = 0, least = INT64_MAX; i < l->accumulations.count && least > 1; i++) {
        const sbp_parallel parallel = {
            .stages = stages, .mesh = mesh, .accumulation = l->accumulations.at[i]};
        int64_t samples = l->samples / parallel.accumulation;
        if (samples > sbp_model_most_samples(request->model) ||
            (request->micro_batch && samples != request->micro_batch * parts) ||
            !has_pipeline(request, &parallel) ||
            sbp_framework_check(request, &parallel, strategy, NULL) != SBP_OK)
            continue;
        int64_t fullest = (samples + parts - 1) / parts;
        bool interleaves = parallel.accumulation % stages == 0;
        if (fullest == least && (could_interleave || !interleaves))
            continue;
        least = fullest;
        could_interleave = interleaves;
        bool is_too_fine =
            degrees.experts > 1 && degrees.context > 1 && parallel.accumulation > 1 &&
            fullest * l->longest_context < (int64_t)SBP_LEAST_SPLIT_TOKENS * degrees.context;
        if (!may_skip || !(is_too_fine || could_split_samples(l, degrees, fullest)))
            push(l, parallel, strategy);
    }
}

static const sbp_strategy *variant_of(const candidate_lister *l, const sbp_strategy *row,
                                      sbp_axis_roles axes)
{
    const uintptr_t key[] = {(uintptr_t)row, axes.tensor,  axes.context,       axes.exchanged,
                             axes.replicas,  axes.experts, axes.expert_tensor, axes.sequence};
    void **known = sbp_map_slot(l->variants, key, sizeof key);
    if (!*known) {
        sbp_strategy *variant = *known = sbp_copy(l->variants->arena, row, sizeof *row);
        variant->axes = axes;
        variant->row = row;
    }
    return *known;
}

/* With each way in which the keys of a split sequence may travel. */
static void add_ways(candidate_lister *l, int stages, sbp_mesh mesh, const sbp_strategy *row,
                     sbp_axis_roles axes)
{
    const sbp_request *request = l->request;
    int64_t heads = request->model->facts.key_value_heads;
    bool is_asked = request->context == SBP_CONTEXT_ALL_TO_ALL;
    if (!axes.context || !is_asked)
        add(l, stages, mesh, variant_of(l, row, axes));
    axes.exchanged = axes.context;
    bool is_even = heads % sbp_axes_devices(&mesh, axes.context | axes.tensor) == 0;
    bool is_open = request->context == SBP_AUTO && request->model->family &&
                   request->model->family->architecture->add;
    if (axes.context && (is_asked || (is_open && is_even)))
        add(l, stages, mesh, variant_of(l, row, axes));
}

/* Each baseline that has these kinds of axes. */
static void add_all(candidate_lister *l, int stages, sbp_mesh mesh, inner_axes inner)
{
    for (const sbp_strategy *s = sbp_strategies; s < sbp_strategies + sbp_strategy_count; s++)
        if (s->is_baseline && !s->axes.experts && (s->axes.tensor != 0) == (inner != ONLY_DATA) &&
            (s->axes.context != 0) == (inner == CONTEXT_AND_TENSOR))
            add_ways(l, stages, mesh, s, s->axes);
}

/* The baselines of these degrees. Without any given, the others are listed by their meshes. */
static void add_scheme(candidate_lister *l, int stages, sbp_mesh mesh, sbp_degrees degrees)
{
    const sbp_request *request = l->request;
    bool is_folded = l->experts && (degrees.experts > 1 || degrees.expert_tensor != degrees.tensor);
    bool may_split = request->sequence_parallel != 0 || !request->has_degrees;
    sbp_variant v;
    if ((!is_folded && !request->has_degrees && degrees.shard == degrees.data) ||
        !sbp_variant_of(&v, mesh, request->open.mesh, degrees))
        return;
    if (!is_folded && degrees.context == 1 && degrees.tensor == 1) {
        add_ways(l, stages, v.mesh, sbp_strategy_find("data"), v.axes);
        add_ways(l, stages, v.mesh, sbp_strategy_find("fsdp"), v.axes);
        return;
    }
    bool is_plain = !is_folded && degrees.context == 1;
    if (is_plain && request->sequence_parallel != 1)
        add_ways(l, stages, v.mesh, sbp_strategy_find("megatron"), v.axes);
    v.axes.sequence = may_split ? v.axes.tensor : 0;
    if (may_split || !is_plain)
        add_ways(l, stages, v.mesh,
                 sbp_strategy_find(degrees.experts > 1   ? "expert"
                                   : degrees.context > 1 ? "context"
                                                         : "megatron+sp"),
                 v.axes);
}

/* The given degree if it divides `n`; or else every divisor, up to `most`. */
static numbers degrees_in(const candidate_lister *l, int given, int64_t n, int64_t most)
{
    numbers list = {0};
    if (given && n % given == 0)
        *SBP_PUSH(l->arena, list) = given;
    return given ? list : divisors_of(l, n, most);
}

/* Under auto, the solver finds HSDP for itself. */
static bool lists_hsdp(const sbp_request *request)
{
    return request->is_standard && sbp_framework_has(request->framework, SBP_HAS_HSDP) &&
           (request->has_degrees || (request->open.mesh && !request->strategy->is_baseline));
}

/* For a standard scheme, ZeRO shards over all replicas or over those of a node. */
static void add_shardings(candidate_lister *l, int stages, sbp_mesh mesh, sbp_degrees degrees)
{
    const sbp_request *request = l->request;
    int model = degrees.tensor * degrees.context;
    degrees.shard = request->degrees.shard ? request->degrees.shard : degrees.data;
    if (degrees.data % degrees.shard == 0)
        add_scheme(l, stages, mesh, degrees);
    degrees.shard = l->node / model;
    if (lists_hsdp(request) && !request->degrees.shard && request->zero != 0 &&
        l->node % model == 0 && l->node > 1 && degrees.shard < degrees.data &&
        degrees.data % degrees.shard == 0 && l->node > degrees.tensor)
        add_scheme(l, stages, mesh, degrees);
}

/* Experts are split whole first. Inside a node, their units are split as the other layers' are, or
 * in any way once the experts are used up. */
static void add_foldings(candidate_lister *l, int stages, sbp_mesh mesh, sbp_degrees degrees)
{
    const sbp_degrees *given = &l->request->degrees;
    int devices = sbp_mesh_devices(&mesh);
    const numbers units = degrees_in(l, given->expert_tensor, devices, l->node);
    for (int i = 0; i < units.count; i++) {
        int64_t most = sbp_gcd(l->experts, devices / units.at[i]);
        const numbers groups = degrees_in(l, given->experts, most, most);
        for (int j = 0; j < groups.count; j++) {
            degrees.expert_tensor = (int)units.at[i];
            degrees.experts = (int)groups.at[j];
            if (given->expert_tensor || degrees.expert_tensor == 1 ||
                degrees.expert_tensor == degrees.tensor || degrees.experts == l->experts ||
                devices <= l->node)
                add_shardings(l, stages, mesh, degrees);
        }
    }
}

/* Beside experts, tensor parallelism stays inside a node unless it is given. */
static void add_schemes(candidate_lister *l, int stages, sbp_mesh mesh)
{
    const sbp_degrees *given = &l->request->degrees;
    int devices = sbp_mesh_devices(&mesh);
    const numbers tensors = degrees_in(l, given->tensor, devices, l->experts ? l->node : devices);
    for (int i = 0; i < tensors.count; i++) {
        int64_t rest = devices / tensors.at[i];
        const numbers contexts = degrees_in(l, given->context, rest, l->longest_context);
        for (int j = 0; j < contexts.count; j++) {
            const sbp_degrees degrees = {.data = (int)(rest / contexts.at[j]),
                                         .context = (int)contexts.at[j],
                                         .tensor = (int)tensors.at[i],
                                         .experts = 1,
                                         .expert_tensor = (int)tensors.at[i]};
            (l->experts ? add_foldings : add_shardings)(l, stages, mesh, degrees);
        }
    }
}

/* On two axes the batch's collectives can go in two steps, and ZeRO can stop at the inner one. With
 * a tensor axis besides, that is tried only where the outer axis is that of the nodes. */
static void add_meshes(candidate_lister *l, int stages, int devices)
{
    const sbp_strategy *asked = l->request->strategy;
    int node = l->node;
    bool nests = !l->request->framework->runs_only_baselines;
    numbers sizes = divisors_of(l, devices, devices);
    add_all(l, stages, (sbp_mesh){1, {devices}}, ONLY_DATA);
    for (int i = 0; i < sizes.count; i++) {
        int inner = (int)sizes.at[i];
        int outer = devices / inner;
        if (nests && inner > 1 && outer > 1)
            add_all(l, stages, (sbp_mesh){2, {outer, inner}}, ONLY_DATA);
        if (inner > 1 || stages * devices == 1 || asked->axes.tensor)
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

static void add_stages(candidate_lister *l, int stages, sbp_mesh mesh)
{
    const sbp_request *request = l->request;
    if (!request->has_degrees && request->open.mesh)
        add_meshes(l, stages, mesh.size[0]);
    else if (!request->has_degrees)
        add_given_mesh(l);
    if (request->has_degrees || l->experts || lists_hsdp(request))
        add_schemes(l, stages, mesh);
}

static void add_open(candidate_lister *l, int stages, sbp_mesh mesh)
{
    const sbp_request *request = l->request;
    l->looked_at += l->accumulations.count;
    for (const int64_t *count = l->accumulations.at; count < SBP_END(l->accumulations); count++) {
        const sbp_parallel parallel = {.stages = stages, .mesh = mesh, .accumulation = *count};
        if (l->samples / *count <= sbp_model_most_samples(request->model) &&
            !request->micro_batch && has_pipeline(request, &parallel))
            push(l, parallel, request->strategy);
    }
}

/* The mesh, and those that splitting its first axis again and again makes, up to three axes. */
static void add_open_meshes(candidate_lister *l, int stages, sbp_mesh mesh)
{
    add_open(l, stages, mesh);
    if (!l->request->open.mesh || mesh.axes == SBP_MOST_OPEN_AXES)
        return;
    const numbers sizes = divisors_of(l, mesh.size[0], mesh.size[0] / 2);
    for (int i = 1; i < sizes.count; i++) {
        sbp_mesh finer = {mesh.axes + 1, {mesh.size[0] / (int)sizes.at[i], (int)sizes.at[i]}};
        for (int a = 1; a < mesh.axes; a++)
            finer.size[a + 1] = mesh.size[a];
        add_open_meshes(l, stages, finer);
    }
}

/* Where devices and samples have very many divisors, it begins again with fewer of them. */
static sbp_candidates list_all(sbp_arena *arena, sbp_arena *keep, const sbp_request *request,
                               void (*add_stages_of)(candidate_lister *, int, sbp_mesh))
{
    const sbp_cluster *cluster = &request->cluster;
    int devices = sbp_cluster_devices(cluster);
    const candidate_lister start = {
        .request = request,
        .samples = sbp_graph_samples(request->graph) * request->accumulation,
        .experts = sbp_graph_experts(request->graph),
        .longest_context = sbp_max(1, sbp_graph_sequence_length(request->graph)),
        .node = cluster->level[cluster->levels - 1].size,
        .variants = &(sbp_map){.arena = keep}};
    for (int round = 0;; round++) {
        candidate_lister l = start;
        l.arena = sbp_arena_child(arena);
        l.least_ratio = pow(SBP_THINNING, round);
        numbers stages = {0};
        if (request->open.accumulation)
            l.accumulations = divisors_of(&l, l.samples, SBP_MAX_ACCUMULATION);
        else
            *SBP_PUSH(l.arena, l.accumulations) = request->accumulation;
        if (request->open.mesh && request->open.stages)
            stages = divisors_of(&l, devices, request->graph->layers + 1);
        else
            *SBP_PUSH(l.arena, stages) = request->stages;
        for (const int64_t *count = stages.at; count < SBP_END(stages); count++)
            add_stages_of(&l, (int)*count,
                          request->open.mesh ? (sbp_mesh){1, {devices / (int)*count}}
                                             : request->mesh);
        if (!is_overlong(&l))
            return l.all;
        sbp_arena_free(l.arena);
    }
}

sbp_candidates sbp_candidates_of(sbp_arena *arena, sbp_arena *keep, const sbp_request *request)
{
    return list_all(arena, keep, request, add_stages);
}

sbp_parallel sbp_open_parallel(const sbp_request *request, sbp_parallel parallel)
{
    sbp_mesh kept = {0};
    for (int a = 0; a < parallel.mesh.axes; a++)
        if (parallel.mesh.size[a] > 1)
            kept.size[kept.axes++] = parallel.mesh.size[a];
    parallel.mesh = !request->open.mesh ? request->mesh : kept.axes ? kept : (sbp_mesh){1, {1}};
    return parallel;
}

/* Only a baseline says what a replica's micro-batch is. */
sbp_candidates sbp_open_candidates_of(sbp_arena *arena, const sbp_request *request,
                                      sbp_candidates baselines)
{
    candidate_lister l = {.arena = arena,
                          .request = request,
                          .all = list_all(arena, arena, request, add_open_meshes)};
    sbp_map seen = {.arena = arena};
    for (const sbp_candidate *c = baselines.at; c < SBP_END(baselines); c++) {
        const sbp_parallel parallel = sbp_open_parallel(request, c->parallel);
        bool is_finer = parallel.mesh.axes > SBP_MOST_OPEN_AXES && request->open.mesh;
        if (is_finer ? request->effort < SBP_THOROUGH_EFFORT : !request->micro_batch)
            continue;
        void **known = sbp_parallel_slot(&seen, &parallel);
        if (!*known)
            push(&l, parallel, request->strategy);
        *known = &seen;
    }
    return l.all;
}

sbp_candidate sbp_candidate_as_asked(sbp_arena *arena, const sbp_request *request)
{
    const sbp_parallel parallel = sbp_parallel_of(request);
    sbp_pipeline pipeline = {0};
    if (!sbp_next_pipeline(&pipeline, request, &parallel))
        pipeline = (sbp_pipeline){.stages = request->stages, .interleave = 1};
    int chunks = sbp_pipeline_chunks(&pipeline);
    int *first = SBP_NEW(arena, int, chunks);
    for (int c = 0; c < chunks; c++)
        first[c] = (int)sbp_max(c, c * request->graph->layers / chunks);
    pipeline.first_block = first;
    return (sbp_candidate){.request = request,
                           .parallel = parallel,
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
