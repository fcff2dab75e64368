/* The plan that a caller gets, with what it is shown beside: other clusters, and a file's own. */
#include "driver/nodes.h"

/* The plan that a LiBai config describes, whatever memory it takes. */
static sbp_status add_own_plan(sbp_plan *plan, const sbp_config *config, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(plan->arena);
    sbp_config *own = sbp_config_copy(scratch, config);
    for (int i = 0; i < config->own_plan.count; i++)
        *SBP_PUSH(scratch, own->assignments) = config->own_plan.at[i];
    sbp_config_settle(own);
    sbp_warnings unheard = sbp_warnings_in(scratch);
    sbp_request request;
    sbp_plan *made = NULL;
    sbp_error refusal;
    sbp_status status = sbp_resolve_request(&request, &unheard, scratch,
                                            &(sbp_plan_input){.config = own}, &refusal);
    if (status == SBP_OK)
        status = sbp_plan_as_asked(&made, scratch, &request, &refusal);
    if (status == SBP_ERR_NOMEM)
        return SBP_OUT_OF_MEMORY(err);
    sbp_comparison *baseline = SBP_PUSH(plan->arena, plan->baselines);
    baseline->name = "libai";
    if (status != SBP_OK) {
        baseline->refusal = sbp_print(plan->arena, "%s", refusal.message);
    } else {
        baseline->cost = sbp_step_cost_of(&made->schedule);
        baseline->about =
            sbp_print(plan->arena, "the file's own plan: %s", sbp_scheme_text(&made->scheme).text);
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}

static sbp_status create(sbp_plan **out, sbp_arena *arena, sbp_plan_input input, sbp_error *err)
{
    bool has_auto_nodes = sbp_has_auto_nodes(&input);
    if (has_auto_nodes)
        SBP_TRY(sbp_resolve_auto_nodes(&input, arena, err));
    input.tries_fewer_nodes = !has_auto_nodes;
    SBP_TRY(sbp_plan_of(out, arena, &input, err));
    if (input.config->settings.fewer_nodes)
        (has_auto_nodes ? sbp_find_more_nodes : sbp_find_fewer_nodes)(*out, &input);
    sbp_plan *plan = *out;
    plan->search.is_interrupted |= sbp_request_is_stopped(&plan->request);
    if (plan->search.is_interrupted)
        sbp_warn(&plan->warnings, "the search was interrupted; this is the best plan so far");
    plan->request.stop = NULL; /* these are the config's, which the plan may outlive */
    plan->request.progress = NULL;
    return input.config->own_plan.count && !input.graph ? add_own_plan(plan, input.config, err)
                                                        : SBP_OK;
}

sbp_status sbp_plan_create(sbp_plan **out, const sbp_config *config, const sbp_graph *graph,
                           sbp_error *err)
{
    const sbp_plan_input input = {.config = config, .graph = graph};
    *out = NULL;
    if (!config)
        return SBP_BAD_INPUT(err, "a plan needs a config that names cluster.device");
    SBP_RETURN_CREATED(out, arena, err, create(out, arena, input, err));
}
