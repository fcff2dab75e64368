/* Whether fewer nodes may be faster. The smaller clusters go through the screen in turn, against
 * the best step so far, and with the floors that those before them have shown. */
#include <math.h>

#include "planner/search/state.h"

static const sbp_request *request_on(sbp_arena *arena, const sbp_request *request,
                                     const sbp_cluster *cluster)
{
    sbp_request *own = sbp_copy(arena, request, sizeof *own);
    int devices = sbp_cluster_devices(cluster);
    own->cluster = *cluster;
    if (request->open.mesh)
        own->mesh = (sbp_mesh){1, {devices / request->stages}};
    else
        own->stages = devices / sbp_mesh_devices(&request->mesh);
    return own;
}

/* No config has a lower bound than the kernels' work in the largest micro-batch, shared out evenly.
 */
static double least_device_ns(const sbp_screen *screen)
{
    double least = INFINITY;
    for (int i = 0; i < screen->standard.count; i++) {
        const sbp_listed *listed = screen->standard.at[i];
        least = fmin(least, listed->model->kernels.work_ns *
                                (double)listed->candidate.parallel.accumulation);
    }
    return least;
}

static void note(sbp_plan *plan, const sbp_candidate *c)
{
    const sbp_cluster_step own = {.nodes = sbp_cluster_nodes(&c->request->cluster),
                                  .step_ns = (c->cost.step_ns + c->bound_ns) / 2};
    int at = 0;
    while (at < plan->promising.count && plan->promising.at[at].nodes != own.nodes)
        at++;
    if (at == plan->promising.count)
        *SBP_PUSH(plan->arena, plan->promising) = own;
    if (own.step_ns > plan->promising.at[at].step_ns)
        return;
    for (; at > 0 && plan->promising.at[at - 1].step_ns > own.step_ns; at--)
        plan->promising.at[at] = plan->promising.at[at - 1];
    plan->promising.at[at] = own;
}

/* Powers of two come first, from the least, which has no network and few candidates. The others go
 * by how far they are from the best cluster so far, which is further if they split the batch
 * unevenly. */
static double turn_of(const sbp_request *request, const sbp_plan *plan, const sbp_cluster *cluster)
{
    int nodes = sbp_cluster_nodes(cluster);
    int best =
        plan->promising.count ? plan->promising.at->nodes : sbp_cluster_nodes(&request->cluster);
    bool is_even = sbp_graph_samples(request->graph) * request->accumulation % nodes == 0;
    if (__builtin_popcount((unsigned)nodes) == 1)
        return -1.0 / nodes;
    return fabs(log2((double)nodes / best)) + !is_even;
}

/* Takes it out of `left`. Returns NULL if the kernels rule out all. */
static const sbp_cluster *take_next(const sbp_cluster **left, const sbp_request *request,
                                    const sbp_plan *plan, double least_devices)
{
    const sbp_cluster **next = NULL;
    for (const sbp_cluster **c = left; c < left + request->smaller.count; c++)
        if (*c && sbp_cluster_devices(*c) > least_devices &&
            (!next || turn_of(request, plan, *c) < turn_of(request, plan, *next)))
            next = c;
    const sbp_cluster *taken = next ? *next : NULL;
    if (next)
        *next = NULL;
    return taken;
}

/* Notes the cluster if it has an estimate below the cutoff, which then falls. */
static sbp_status screen_cluster(sbp_searching *s, sbp_plan *plan, const sbp_cluster *cluster,
                                 double *cutoff_ns, int64_t work, sbp_error *err)
{
    sbp_screen *screen = s->screen;
    sbp_cutoff cutoff = {.ns = *cutoff_ns,
                         .bytes = (double)sbp_cluster_usable_bytes(cluster) * SBP_FLOOR_MARGIN,
                         .follows_time = true};
    double slowest_ns = *cutoff_ns;
    int nodes = sbp_cluster_nodes(cluster);
    sbp_screen_clear(screen);
    sbp_workers_label(screen->workers,
                      sbp_text_of("trying %d node%s: ", nodes, nodes == 1 ? "" : "s"));
    SBP_TRY(sbp_screen_list(screen, request_on(s->arena, s->request, cluster), cutoff.ns, err));
    sbp_screen_standard(screen, NULL, cutoff, work / 2);
    sbp_screen_open(screen, sbp_screen_followed(screen, NULL, cutoff), work / 2);
    for (const sbp_candidate *c = screen->estimates.at; c < SBP_END(screen->estimates); c++) {
        if (c->fits && (double)(c->cost.step_ns + c->bound_ns) / 2 < slowest_ns)
            note(plan, c);
        if (c->is_sure)
            *cutoff_ns = fmin(*cutoff_ns, (double)c->cost.step_ns * SBP_LIKE_CLUSTERS);
    }
    return SBP_OK;
}

sbp_status sbp_search_find_smaller(sbp_searching *s, sbp_plan *plan, sbp_error *err)
{
    const sbp_request *request = s->request;
    const sbp_screen *screen = s->screen;
    double device_ns = least_device_ns(screen);
    double best_ns = sbp_search_best_ns(s);
    /* Polishing may gain as much there as it has here. */
    double estimated_ns = fmin(sbp_screen_fastest(screen, request, NULL).ns, best_ns * SBP_FAR_OFF);
    double cutoff_ns = screen->work > sbp_effort_of(request, SBP_WORK_OF_A_LONG_SCREEN)
                           ? best_ns
                           : fmax(best_ns, estimated_ns / SBP_NEAR_BEST);
    double share = sbp_search_share(s);
    int64_t each = sbp_max(sbp_search_budget(s, SBP_WORK_OF_A_SMALLER_CLUSTER),
                           screen->work / SBP_FEWER_NODES_ONE_IN);
    double screens = fmax(sbp_search_is_large(s) ? 1 : SBP_MOST_CLUSTERS_IN_VAIN,
                          share * SBP_MOST_SMALLER_SCREENS);
    int64_t last_work = screen->work + (int64_t)((double)each * screens);
    const sbp_cluster **left = SBP_NEW(s->arena, const sbp_cluster *, request->smaller.count);
    for (int i = 0; i < request->smaller.count; i++)
        left[i] = &request->smaller.at[i];
    for (int in_vain = 0; screen->work < last_work && in_vain < SBP_MOST_CLUSTERS_IN_VAIN &&
                          !sbp_request_is_stopped(request);) {
        const sbp_cluster *next = take_next(left, request, plan, device_ns / cutoff_ns);
        if (!next)
            break;
        SBP_TRY(screen_cluster(s, plan, next, &cutoff_ns, sbp_min(each, last_work - screen->work),
                               err));
        in_vain = screen->estimates.count || cutoff_ns >= best_ns ? 0 : in_vain + 1;
    }
    return SBP_OK;
}
