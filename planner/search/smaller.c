/* Whether fewer nodes may be faster. All the smaller clusters go through the screen together,
 * against the step that was found, and with the floors that the whole cluster has shown. */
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

sbp_status sbp_search_find_smaller(sbp_searching *s, sbp_plan *plan, sbp_error *err)
{
    const sbp_request *request = s->request;
    sbp_screen *screen = s->screen;
    double device_ns = least_device_ns(screen);
    /* Polishing may gain as much there as it has here. */
    double estimated_ns =
        fmin(sbp_screen_fastest(screen, request, NULL).ns, sbp_search_best_ns(s) * SBP_FAR_OFF);
    sbp_cutoff cutoff = {.ns = fmax(sbp_search_best_ns(s), estimated_ns / SBP_NEAR_BEST),
                         .follows_time = true};
    if (screen->work > sbp_effort_of(request, SBP_WORK_OF_A_LONG_SCREEN))
        cutoff.ns = sbp_search_best_ns(s);
    double slowest_ns = cutoff.ns;
    int64_t open_work = sbp_search_budget(s, SBP_WORK_OF_FEWER_NODES);
    int64_t work = open_work + screen->work / SBP_FEWER_NODES_ONE_IN;
    sbp_screen_clear(screen);
    for (const sbp_cluster *c = request->smaller.at; c < SBP_END(request->smaller); c++) {
        if (device_ns / sbp_cluster_devices(c) >= cutoff.ns || sbp_request_is_stopped(request))
            continue;
        SBP_TRY(sbp_screen_list(screen, request_on(s->arena, request, c), cutoff.ns, err));
        cutoff.bytes = fmax(cutoff.bytes, (double)sbp_cluster_usable_bytes(c) * SBP_FLOOR_MARGIN);
    }
    sbp_screen_standard(screen, NULL, cutoff, work);
    for (const sbp_candidate *c = screen->estimates.at; c < SBP_END(screen->estimates); c++)
        sbp_cutoff_follow(&cutoff, c);
    sbp_screen_open(screen, cutoff, screen->estimates.count ? open_work : open_work / 3);
    for (const sbp_candidate *c = screen->estimates.at; c < SBP_END(screen->estimates); c++)
        if (c->fits && (double)(c->cost.step_ns + c->bound_ns) / 2 < slowest_ns)
            note(plan, c);
    return SBP_OK;
}
