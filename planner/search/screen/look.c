#include "planner/search/screen/look.h"

#include <math.h>

sbp_profiles sbp_no_profiles(sbp_arena *arena, const sbp_candidate *candidate,
                             const sbp_reduced *reduced)
{
    sbp_request *request = sbp_copy(arena, candidate->request, sizeof *request);
    request->graph = reduced->graph;
    request->stages = candidate->parallel.stages;
    request->mesh = candidate->parallel.mesh;
    request->accumulation = candidate->parallel.accumulation;
    request->constraints.count = 0;
    return (sbp_profiles){.request = request, .reduced = reduced};
}

bool sbp_look_admits(const sbp_looking *looking, sbp_listed *listed, sbp_step_cost floors)
{
    double ns = (double)floors.step_ns;
    double excess = (double)floors.peak_bytes / looking->cutoff.bytes;
    if (excess >= 1) {
        listed->large_bytes = fmin(listed->large_bytes, (double)floors.peak_bytes);
        listed->likely_ns =
            fmin(listed->likely_ns, ns * SBP_FAR_OFF * pow(excess, SBP_POWER_OF_EXCESS));
    } else if (ns >= looking->cutoff.ns) {
        listed->slow_ns = fmin(listed->slow_ns, ns);
        listed->likely_ns = fmin(listed->likely_ns, ns * SBP_COST_OF_UNKNOWN);
    }
    return excess < 1 && ns < looking->cutoff.ns;
}

void sbp_cutoff_follow(sbp_cutoff *cutoff, const sbp_candidate *estimate)
{
    if (cutoff->follows_time &&
        (estimate->is_sure ||
         (cutoff->is_trusting &&
          estimate->cost.peak_bytes <= sbp_cluster_usable_bytes(&estimate->request->cluster))))
        cutoff->ns = fmin(cutoff->ns, (double)estimate->cost.step_ns * SBP_NEAR_BEST);
    if (cutoff->follows_bytes)
        cutoff->bytes = fmin(cutoff->bytes, (double)estimate->least_bytes);
}

static void judge_memory(sbp_candidate *c, const sbp_graph *graph)
{
    const sbp_cluster *cluster = &c->request->cluster;
    double usable = (double)sbp_cluster_usable_bytes(cluster);
    double margin = sbp_graph_experts(graph) ? SBP_SURE_MARGIN_OF_EXPERTS : SBP_MEMORY_MARGIN;
    c->fits = (double)c->cost.peak_bytes <= usable * SBP_MEMORY_MARGIN;
    c->is_sure = c->cost.peak_bytes <= sbp_estimate_limit_bytes(cluster) &&
                 (double)c->least_bytes * margin <= usable;
}

sbp_candidate sbp_look_estimate(sbp_looking *looking, sbp_arena *scratch, sbp_listed *listed,
                                sbp_candidate candidate, const sbp_profiles *profiles)
{
    sbp_candidate c = candidate;
    c.pipeline.first_block = NULL;
    sbp_stages_arrange(&c, scratch, profiles,
                       (int64_t)fmin(looking->cutoff.ns * SBP_FAR_OFF, (double)INT64_MAX / 2));
    judge_memory(&c, profiles->request->graph);
    listed->is_estimated |= c.fits;
    double excess =
        fmax(1, (double)c.cost.peak_bytes / (double)sbp_estimate_limit_bytes(&c.request->cluster));
    listed->excess = listed->excess > 0 ? fmin(listed->excess, excess) : excess;
    listed->likely_ns =
        fmin(listed->likely_ns, (double)c.cost.step_ns * pow(excess, SBP_POWER_OF_EXCESS));
    sbp_candidate least = c;
    const sbp_profiles floors = sbp_floors_of(scratch, profiles);
    sbp_stages_arrange(&least, scratch, &floors,
                       (int64_t)fmin(looking->cutoff.ns, (double)INT64_MAX / 2));
    c.bound_ns = sbp_min(c.cost.step_ns, sbp_max(least.cost.step_ns, c.kernels_ns));
    /* Holes and gathered weights are no part of a floor, and estimates of them are not far off. */
    int64_t bytes = sbp_max(least.least_bytes, (int64_t)((double)c.least_bytes / SBP_RECUT_MARGIN));
    if (!sbp_look_admits(looking, listed, (sbp_step_cost){c.bound_ns, bytes}))
        return c;
    c.pipeline.first_block =
        SBP_COPY(looking->arena, c.pipeline.first_block, sbp_pipeline_chunks(&c.pipeline));
    if (c.recompute_order)
        c.recompute_order =
            SBP_COPY(looking->arena, c.recompute_order, 2 * c.request->graph->layers);
    *SBP_PUSH(looking->arena, looking->estimates) = c;
    sbp_cutoff_follow(&looking->cutoff, &c);
    return c;
}
