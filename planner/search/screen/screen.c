#include "planner/search/screen/screen.h"

#include <math.h>

#include "planner/cost/cost.h"
#include "planner/search/screen/families.h"

sbp_screen *sbp_screen_new(sbp_arena *arena, sbp_arena *keep, sbp_workers *workers)
{
    sbp_screen *screen = SBP_NEW(arena, sbp_screen, 1);
    *screen = (sbp_screen){.arena = arena,
                           .keep = keep,
                           .workers = workers,
                           .models.arena = arena,
                           .family_by_degrees.arena = arena,
                           .estimated.arena = arena};
    return screen;
}

void sbp_screen_clear(sbp_screen *screen)
{
    screen->standard = screen->open = (sbp_listed_ones){0};
    screen->estimates = (sbp_candidates){0};
}

typedef struct {
    sbp_sized_model model;
    sbp_arena *arena;
    sbp_candidate of;
    sbp_error err;
} sizing;

static void size_model(void *context)
{
    sizing *job = context;
    sbp_sized_model *m = &job->model;
    sbp_arena *scratch = sbp_arena_child(job->arena);
    sbp_request request;
    if (sbp_request_in(&request, scratch, job->of.request, &job->of.parallel, &job->err) ==
        SBP_OK) {
        int trailing =
            sbp_graph_experts(request.graph) ? SBP_TRAILING_BLOCKS_OF_EXPERTS : SBP_TRAILING_BLOCKS;
        m->samples = sbp_graph_samples(request.graph);
        m->outline = sbp_reduced_of(job->arena, request.graph, 1, 0);
        m->reduced = sbp_reduced_of(job->arena, request.graph, SBP_LEADING_BLOCKS, trailing);
        m->kernels = sbp_kernel_times_of(&m->outline, &request.cluster.device, scratch);
    }
    sbp_arena_free(scratch);
}

static void **model_slot(sbp_screen *screen, const sbp_candidate *c)
{
    return sbp_map_slot(&screen->models, &c->parallel.accumulation,
                        sizeof c->parallel.accumulation);
}

static sbp_status size_models(sbp_screen *screen, sbp_candidates all, sbp_error *err)
{
    const sizing *failed = NULL;
    for (int i = 0; i < all.count || sbp_workers_pending(screen->workers);) {
        if (i == all.count || sbp_workers_pending(screen->workers) == SBP_LOOKS_AT_ONCE) {
            const sizing *job =
                sbp_workers_finish(screen->workers, "building the model for each micro-batch");
            failed = !failed && job->err.status ? job : failed;
            continue;
        }
        void **known = model_slot(screen, &all.at[i++]);
        if (*known)
            continue;
        sizing *job = *known = SBP_NEW(screen->arena, sizing, 1);
        *job = (sizing){.arena = sbp_arena_apart(screen->arena), .of = all.at[i - 1]};
        sbp_workers_start(screen->workers, size_model, job, job->arena);
    }
    return failed ? SBP_FAIL(err, failed->err.status, "%s", failed->err.message) : SBP_OK;
}

static sbp_status enlist(sbp_screen *screen, sbp_listed_ones *list, sbp_candidates all,
                         double cutoff_ns, sbp_error *err)
{
    enum { WORK_OF_LISTING = 500 };
    SBP_TRY(size_models(screen, all, err));
    screen->work += (int64_t)WORK_OF_LISTING * all.count;
    for (const sbp_candidate *c = all.at; c < SBP_END(all); c++) {
        const sbp_sized_model *model = &((sizing *)*model_slot(screen, c))->model;
        double ns = sbp_least_step_ns(c->request, &c->parallel,
                                      sbp_kernels_ns(model->kernels, &c->parallel.mesh));
        ns = fmin(ns, (double)SBP_LONGEST_NS);
        sbp_listed listed = {.candidate = *c,
                             .model = model,
                             .slow_ns = ns,
                             .large_bytes = INFINITY,
                             .likely_ns = INFINITY};
        listed.candidate.kernels_ns = (int64_t)fmax(1, ns);
        if (ns < cutoff_ns)
            *SBP_PUSH(screen->arena, *list) = sbp_copy(screen->arena, &listed, sizeof listed);
    }
    return SBP_OK;
}

sbp_status sbp_screen_list(sbp_screen *screen, const sbp_request *request, double cutoff_ns,
                           sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(screen->arena);
    const sbp_candidates baselines = sbp_candidates_of(scratch, screen->keep, request);
    SBP_TRY(enlist(screen, &screen->standard, baselines, cutoff_ns, err));
    if (request->strategy == SBP_AUTO_STRATEGY && !request->is_standard)
        SBP_TRY(enlist(screen, &screen->open, sbp_open_candidates_of(scratch, request, baselines),
                       cutoff_ns, err));
    sbp_arena_free(scratch);
    return SBP_OK;
}

/* Under auto, FSDP is one of data parallelism's ZeRO stages. A random plan takes any parallel
 * config that suits a baseline. */
bool sbp_candidate_is_of(const sbp_candidate *candidate, const sbp_strategy *row)
{
    const sbp_request *request = candidate->request;
    if (row)
        return sbp_strategy_row(candidate->strategy) == row;
    if (!request->strategy->is_baseline && candidate->strategy->zero)
        return false;
    return request->strategy->is_random || sbp_strategy_may_win(candidate->strategy, request);
}

sbp_cutoff sbp_screen_followed(const sbp_screen *screen, const sbp_strategy *row, sbp_cutoff cutoff)
{
    for (const sbp_candidate *c = screen->estimates.at; c < SBP_END(screen->estimates); c++)
        if (sbp_candidate_is_of(c, row))
            sbp_cutoff_follow(&cutoff, c);
    return cutoff;
}

sbp_cutoff sbp_screen_fastest(const sbp_screen *screen, const sbp_request *request,
                              const sbp_strategy *row)
{
    double bytes = (double)sbp_cluster_usable_bytes(&request->cluster) * SBP_FLOOR_MARGIN;
    return sbp_screen_followed(
        screen, row,
        (sbp_cutoff){.ns = INFINITY, .bytes = bytes, .follows_time = true, .is_trusting = true});
}

sbp_cutoff sbp_screen_smallest(const sbp_screen *screen, const sbp_strategy *row)
{
    return sbp_screen_followed(
        screen, row, (sbp_cutoff){.ns = INFINITY, .bytes = INFINITY, .follows_bytes = true});
}

/* A candidate that is looked at again, under another cutoff, gives some of its estimates again. */
bool sbp_screen_take(sbp_screen *screen, sbp_cutoff *cutoff, const sbp_looking *looked)
{
    bool has_room = false;
    screen->work += looked->work;
    for (const sbp_candidate *c = looked->estimates.at; c < SBP_END(looked->estimates); c++) {
        const int64_t key[] = {(intptr_t)c->request,
                               (intptr_t)c->strategy,
                               c->order,
                               c->zero,
                               c->pipeline.interleave,
                               c->pipeline.splits_backward,
                               c->cost.step_ns,
                               c->cost.peak_bytes};
        void **known = sbp_map_slot(&screen->estimated, key, sizeof key);
        if (!*known)
            *SBP_PUSH(screen->arena, screen->estimates) = *c;
        *known = screen;
        screen->has_sure |= c->is_sure;
        sbp_cutoff_follow(cutoff, c);
        has_room |= (double)c->least_bytes * SBP_BEYOND_DOUBT <=
                    (double)sbp_cluster_usable_bytes(&c->request->cluster);
    }
    return has_room;
}
