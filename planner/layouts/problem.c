#include "planner/layouts/problem.h"

#include "planner/cost/cost.h"
#include "planner/layouts/builder.h"
#include "planner/solver/solve.h"

static sbp_status explain_conflict(const sbp_problem_builder *b, const sbp_solution *solution,
                                   sbp_error *err)
{
    for (int e = 0; e < b->problem.edges.count; e++) {
        const sbp_edge *edge = &b->problem.edges.at[e];
        int t = b->edge_tensor.at[e];
        if (b->space->rules[t].no_reshard &&
            sbp_edge_cost(edge, solution->choice[edge->node[0]], solution->choice[edge->node[1]]) ==
                SBP_FORBIDDEN)
            return sbp_infeasible_at_tensor(b->space, t, solution->lower_bound >= SBP_FORBIDDEN,
                                            err);
    }
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "a step would take years; check the sizes and the cluster's rates");
}

static sbp_layouts read_layouts(const sbp_problem_builder *b, const int *choice)
{
    const sbp_graph *graph = b->graph;
    sbp_layouts layouts = sbp_layouts_new(b->arena, graph, b->flow);
    layouts.zero = sbp_strategy_zero(b->strategy, b->goal->zero);
    for (int o = 0; o < graph->ops.count; o++)
        layouts.op[o] = b->space->menu[o]->signatures.at[b->op[o].layout[choice[b->op[o].node]]];
    for (int t = 0; t < graph->tensors.count; t++)
        for (int s = 0; s < SBP_STATIONS; s++) {
            sbp_node_view p = b->station[t][s];
            sbp_layout *own = layouts.tensor[t];
            own[s] = p.layout ? b->space->router[t]->stop[p.layout[choice[p.node]]].layout
                              : own[s ? s - 1 : 0];
        }
    return layouts;
}

/* The problem has one limit. A stage with a lower one gets a node that takes up the difference. */
static void add_limits(sbp_problem_builder *b, const int64_t *limit)
{
    for (int s = 0; s < b->flow.pipeline.stages; s++)
        b->problem.usage_limit = sbp_max(b->problem.usage_limit, limit[s]);
    for (int s = 0; s < b->flow.pipeline.stages; s++) {
        const int64_t cost = 0;
        const int64_t usage = b->problem.usage_limit - limit[s];
        if (usage)
            *SBP_PUSH(b->arena, b->problem.nodes) =
                (sbp_node){.choices = 1,
                           .cost = sbp_builder_share(b, &cost, sizeof cost, 1),
                           .usage = sbp_builder_share(b, &usage, sizeof usage, 1),
                           .begin = s,
                           .end = s + 1};
    }
}

static int64_t *read_usage(const sbp_problem_builder *b, int nodes, const int *choice)
{
    int stages = b->flow.pipeline.stages;
    int64_t *usage = SBP_NEW(b->arena, int64_t, stages);
    for (int u = 0; u < nodes; u++) {
        const sbp_node *node = &b->problem.nodes.at[u];
        int64_t *total = &usage[stages > 1 ? node->begin : 0];
        *total = sbp_cost_add(*total, node->usage ? node->usage[choice[u]] : 0);
    }
    return usage;
}

static int64_t read_widest(const sbp_problem_builder *b, const int *choice)
{
    int64_t widest = 0;
    for (int o = 0; o < b->graph->ops.count; o++) {
        const sbp_node_view own = b->op[o];
        int64_t bytes = b->space->menu[o]->operand_bytes[own.layout[choice[own.node]]];
        if (bytes > widest &&
            bytes > sbp_menu_least_bytes(b->space->menu[o], own.layout, own.choices))
            widest = bytes;
    }
    return widest;
}

/* Solves with each node's usage added to its cost. The bound then holds for plans of no more usage.
 */
static sbp_solution solve_with_rent(const sbp_problem_builder *b, sbp_effort effort)
{
    const sbp_problem rented = sbp_problem_priced(b->scratch, &b->problem, b->goal->rent, NULL);
    sbp_solution solution = sbp_solve(b->scratch, &rented, effort);
    sbp_total gap = solution.cost - solution.lower_bound;
    solution.cost = sbp_problem_cost(&b->problem, solution.choice);
    solution.lower_bound = solution.cost - sbp_total_min(gap, solution.cost);
    solution.price = b->goal->rent;
    return solution;
}

static sbp_status solve(sbp_found *out, sbp_problem_builder *b, const sbp_goal *goal,
                        sbp_error *err)
{
    enum { THOROUGH_WORK = 120000 }; /* for each node: about as much as 30 quick solves */
    enum { MOST_KEPT_ENTRIES = 4 << 20, MOST_KEPT_CHOICES = 1000 }; /* about 32 MiB of products */
    enum { WORK_OF_A_NODE = 450, ADDITIONS_AT_ONCE = 6 };
    SBP_TRY(sbp_infeasible_check(b->space, b->scratch, b->strategy, err));
    sbp_problem_build(b);
    int nodes = b->problem.nodes.count;
    int64_t additions = 0;
    sbp_effort effort = SBP_EFFORT_DEFAULT;
    effort.cutoff = goal->cutoff_ns;
    effort.price = goal->price;
    effort.anytime = goal->is_thorough ? (int64_t)THOROUGH_WORK * nodes : 0;
    effort.spent = &additions;
    bool has_room = b->space->products.entries < MOST_KEPT_ENTRIES &&
                    b->space->most_choices < MOST_KEPT_CHOICES;
    effort.products = has_room ? &b->space->products : NULL;
    bool pays_rent = goal->rent > 0 && !goal->limit_bytes;
    if (goal->limit_bytes)
        add_limits(b, goal->limit_bytes);
    sbp_solution solution =
        pays_rent ? solve_with_rent(b, effort) : sbp_solve(b->scratch, &b->problem, effort);
    b->space->routers->topology.work +=
        (int64_t)WORK_OF_A_NODE * nodes + (additions + effort.anytime) / ADDITIONS_AT_ONCE;
    if (solution.cost >= SBP_LONGEST_NS)
        return explain_conflict(b, &solution, err);
    int64_t *usage_bytes = read_usage(b, nodes, solution.choice);
    if (pays_rent && !goal->in_flight)
        add_limits(b, usage_bytes);
    *out = (sbp_found){
        .layouts = read_layouts(b, solution.choice),
        .problem = b->problem,
        .objective_ns = (int64_t)solution.cost,
        .lower_bound_ns =
            (int64_t)(solution.lower_bound < solution.cost ? solution.lower_bound : solution.cost),
        .usage_bytes = usage_bytes,
        .overflows = goal->limit_bytes && solution.usage > b->problem.usage_limit,
        .price = solution.price,
        .widest_bytes = read_widest(b, solution.choice),
        .is_narrowed = goal->widest_bytes > 0};
    return SBP_OK;
}

sbp_status sbp_layouts_solve(sbp_found *out, sbp_arena *arena, sbp_space *space,
                             const sbp_goal *goal, sbp_error *err)
{
    sbp_problem_builder b = {.space = space,
                             .request = space->request,
                             .graph = space->request->graph,
                             .goal = goal,
                             .strategy = goal->strategy,
                             .flow = goal->flow,
                             .arena = arena,
                             .scratch = sbp_arena_child(arena)};
    sbp_status status = solve(out, &b, goal, err);
    sbp_arena_free(b.scratch);
    return status;
}
