#include "planner/search/solve.h"

#include "planner/layouts/scheme.h"
#include "planner/search/guide.h"
#include "planner/search/screen/reduced.h"
#include "planner/search/tuning.h"

sbp_subspace sbp_subspace_of_baseline(const sbp_candidate *candidate)
{
    if (sbp_mesh_split_axes(&candidate->parallel.mesh) < 3)
        return (sbp_subspace){0};
    return (sbp_subspace){.baseline = candidate->strategy,
                          .spreads_parameters = candidate->spreads_parameters};
}

/* Beyond two axes, all layouts take long to list. That is worth it for a mesh of three that was
 * given, and needed for pins. */
static sbp_status make_space(sbp_solving *job, const sbp_request *request, sbp_error *err)
{
    const sbp_candidate *c = &job->asked;
    int axes = sbp_mesh_split_axes(&request->mesh);
    bool is_polished = job->how.depth > SBP_FIT_ROUGHLY && !c->strategy->is_baseline;
    bool is_worth_it = request->effort >= SBP_THOROUGH_EFFORT || (axes == 3 && !request->open.mesh);
    if (axes < 3 || request->constraints.count || c->strategy->is_random ||
        (is_polished && is_worth_it))
        return sbp_space_new(&job->space, job->arena, request, (sbp_subspace){0}, err);
    if (c->strategy->is_baseline)
        return sbp_space_new(&job->space, job->arena, request, sbp_subspace_of_baseline(c), err);
    const sbp_reduced outline = sbp_reduced_of(job->arena, request->graph, 1, 0);
    return sbp_guided_space(&job->space, job->arena, request, outline.graph, err);
}

/* Left to itself, the solver may share out the samples otherwise than the user has asked. */
static sbp_status describe(sbp_solving *job, sbp_error *err)
{
    const sbp_request *request = job->space->request;
    sbp_candidate *c = &job->plan.candidate;
    const sbp_scheme scheme =
        sbp_scheme_of(job->arena, request, &job->plan.found.layouts, c->strategy, c->zero);
    c->about = sbp_print(job->arena, "%s%s", scheme.is_standard ? "" : "nearest to ",
                         sbp_scheme_text(&scheme).text);
    if (!request->micro_batch || scheme.micro_batch == request->micro_batch)
        return SBP_OK;
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "%s: no plan has this micro-batch; remove train.micro_batch",
                    request->micro_batch_where);
}

static sbp_status solve(sbp_solving *job, sbp_error *err)
{
    enum { WORK_OF_AN_OP = 1500 }; /* to build it, and to read the scheme */
    sbp_candidate *c = &job->asked;
    sbp_request *request = SBP_NEW(job->arena, sbp_request, 1);
    c->pipeline.first_block =
        SBP_COPY(job->arena, c->pipeline.first_block, sbp_pipeline_chunks(&c->pipeline));
    if (c->recompute_order)
        c->recompute_order =
            SBP_COPY(job->arena, c->recompute_order, 2 * c->request->graph->layers);
    SBP_TRY(sbp_request_in(request, job->arena, c->request, &c->parallel, err));
    job->work = (int64_t)WORK_OF_AN_OP * request->graph->ops.count;
    SBP_TRY(make_space(job, request, err));
    SBP_TRY(sbp_fit_in_memory(&job->plan, job->space, c, job->how, err));
    return describe(job, err);
}

void sbp_solve_candidate(void *solving)
{
    sbp_solving *job = solving;
    sbp_error err = {0};
    if (solve(job, &err) != SBP_OK)
        job->err = err;
    if (job->err.status == SBP_ERR_NOMEM) /* which is no reason to pass over the candidate */
        sbp_arena_unwind(job->arena);
    job->work += job->space ? sbp_space_work(job->space) : 0;
}
