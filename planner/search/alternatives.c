#include "planner/search/alternatives.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    sbp_explanation *out;
    sbp_arena *arena;
    const sbp_plan *plan;
    const sbp_graph *graph;
    sbp_space *space; /* not the plan's, which others may be reading */
} explainer;

/* A whole name; else the one name that the glob matches, or that ends so. */
static sbp_status find_tensor(int *out, const sbp_graph *graph, sbp_arena *arena, const char *name,
                              sbp_error *err)
{
    const char *ending = sbp_print(arena, "*.%s", name);
    int count = 0;
    if ((*out = sbp_graph_find(graph, name)) >= 0)
        return SBP_OK;
    for (int t = graph->tensors.count - 1; t >= 0; t--)
        if (fnmatch(name, graph->tensors.at[t].name, 0) == 0 ||
            fnmatch(ending, graph->tensors.at[t].name, 0) == 0) {
            *out = t;
            count++;
        }
    if (count > 1)
        return SBP_BAD_INPUT(err, "\"%s\" matches %d names; give one, such as %s", name, count,
                             graph->tensors.at[*out].name);
    return count ? SBP_OK
                 : SBP_BAD_INPUT(err, "there is no op or tensor %s; did you mean %s?", name,
                                 sbp_graph_nearest_name(graph, name));
}

static void keep_rejected(void *context, const sbp_signature *signature, const char *rejection)
{
    const explainer *s = context;
    const sbp_rule *rule = s->graph->ops.at[s->out->op].rule;
    if (rejection)
        *SBP_PUSH(s->arena, s->out->rejected) =
            (sbp_row){.inputs = rule->inputs,
                      .operands = rule->operands,
                      .layout = sbp_copy(s->arena, signature->layout, sizeof signature->layout),
                      .reason = sbp_print(s->arena, "%s", rejection)};
}

static void list_signatures(explainer *s)
{
    int op = s->out->op;
    const sbp_rule *rule = s->graph->ops.at[op].rule;
    const sbp_menu *menu = s->space->menu[op];
    const sbp_layouts *layouts = &s->plan->found.layouts;
    for (int x = 0; x < menu->signatures.count; x++) {
        const sbp_layout *layout = menu->signatures.at[x].layout;
        int64_t ns = menu->ns[x] + (layouts->flow.op[op].is_replayed ? menu->forward_ns[x] : 0);
        *SBP_PUSH(s->arena, s->out->alternatives) = (sbp_alternative){
            .row = {.inputs = rule->inputs, .operands = rule->operands, .layout = layout},
            .order = x,
            .own_ns = sbp_cost_times(ns, s->plan->request.accumulation),
            .is_chosen = memcmp(layout, layouts->op[op].layout,
                                (size_t)rule->operands * sizeof *layout) == 0};
    }
    sbp_signatures_visit(rule, &s->plan->request.mesh, true, keep_rejected, s);
}

static void list_layouts(const explainer *s)
{
    const sbp_router *router = s->space->router[s->out->tensor];
    const sbp_layout *chosen = &s->plan->found.layouts.tensor[s->out->tensor][SBP_AT_SOURCE];
    for (int x = 0; x < router->count; x++) {
        const sbp_layout *layout = &router->stop[x].layout;
        if (!sbp_layout_is_partial(layout))
            *SBP_PUSH(s->arena, s->out->alternatives) =
                (sbp_alternative){.row = {.inputs = 1, .operands = 1, .layout = layout},
                                  .order = x,
                                  .is_chosen = sbp_layout_equal(layout, chosen)};
    }
}

static void move_source(sbp_layouts *layouts, int t, const sbp_layout *layout)
{
    sbp_layout *station = layouts->tensor[t];
    station[SBP_AT_SOURCE] = *layout;
    if (!layouts->flow.tensor[t].has_kept)
        station[SBP_AT_KEPT] = *layout;
    if (!layouts->flow.tensor[t].has_hub)
        station[SBP_AT_HUB] = station[SBP_AT_KEPT];
}

/* Reshards make up for the change, unless one of them is forbidden. */
static void cost_alone(const explainer *s, sbp_alternative *alternative)
{
    const sbp_layouts *own = &s->plan->found.layouts;
    int op = s->out->op;
    const int *tensors = op >= 0 ? s->graph->ops.at[op].tensor : &s->out->tensor;
    const sbp_layout *before = op >= 0 ? own->op[op].layout : own->tensor[s->out->tensor];
    const sbp_row *row = &alternative->row;
    for (int o = 0; o < row->operands; o++)
        if (s->space->rules[tensors[o]].no_reshard &&
            !sbp_layout_equal(&before[o], &row->layout[o]))
            return;
    sbp_arena *scratch = sbp_arena_child(s->arena);
    sbp_layouts layouts = {.flow = own->flow,
                           .op = SBP_COPY(scratch, own->op, s->graph->ops.count),
                           .tensor = SBP_COPY(scratch, own->tensor, s->graph->tensors.count)};
    if (op >= 0)
        layouts.op[op] = s->space->menu[op]->signatures.at[alternative->order];
    for (int o = op >= 0 ? row->inputs : 0; o < row->operands; o++)
        move_source(&layouts, tensors[o], &row->layout[o]);
    sbp_schedule schedule = sbp_schedule_of(scratch, s->space, &layouts, NULL);
    alternative->alone = sbp_step_cost_of(&schedule);
    sbp_arena_free(scratch);
}

/* The alternative takes the place of any pin. */
static void replan(const explainer *s, sbp_alternative *alternative)
{
    static const sbp_constraint asked = {.glob = "", .where = "this alternative"};
    sbp_space *space = s->space;
    const sbp_row *row = &alternative->row;
    if (s->out->op >= 0) {
        space->forced_op = s->out->op;
        space->forced_signature = alternative->order;
        for (int o = row->inputs; o < row->operands; o++)
            space->rules[s->graph->ops.at[s->out->op].tensor[o]].pin = NULL;
    } else {
        space->is_pinned = true;
        space->rules[s->out->tensor].pin = &asked;
        space->rules[s->out->tensor].layout = row->layout[0];
    }
    sbp_fitted found;
    sbp_error err;
    space->infeasible.cause = NULL;
    alternative->is_replanned = true;
    sbp_candidate candidate = s->plan->chosen;
    if (!s->plan->request.is_standard) {
        candidate.strategy = s->plan->request.strategy;
        candidate.zero = s->plan->request.zero;
    }
    const sbp_fitting how = {.usable_bytes = s->plan->room_bytes, .depth = SBP_FIT_TIGHTLY};
    if (sbp_fit_in_memory(&found, space, &candidate, how, &err) != SBP_OK) {
        alternative->row.reason = sbp_print(
            s->arena, "%s", space->infeasible.cause ? space->infeasible.cause : err.message);
        return;
    }
    alternative->replanned = sbp_step_cost_of(&found.schedule);
    sbp_arena_free(found.arena);
}

static int by_cost(const void *left, const void *right)
{
    const sbp_alternative *a = left;
    const sbp_alternative *b = right;
    /* Those without a plan wrap around, and so come last. */
    uint64_t first = (uint64_t)sbp_alternative_cost(a).step_ns - 1;
    uint64_t second = (uint64_t)sbp_alternative_cost(b).step_ns - 1;
    return a->is_chosen != b->is_chosen ? b->is_chosen - a->is_chosen
           : first != second            ? (first > second ? 1 : -1)
                                        : a->order - b->order;
}

/* A search takes about ten times as long for each further axis, and again under a binding limit. */
static int affordable_searches(const sbp_plan *plan)
{
    static const int by_axes[] = {128, 128, 128, 32, 4, 1};
    const sbp_layout split = sbp_layout_uniform(&plan->request.mesh, 0);
    int axes = __builtin_popcount(sbp_layout_axes(&split, 0));
    return plan->is_squeezed ? (by_axes[axes + 1] + 1) / 2 : by_axes[axes];
}

sbp_status sbp_explain(sbp_explanation *out, sbp_arena *arena, const sbp_plan *plan,
                       const char *name, bool replans_all, sbp_error *err)
{
    explainer s = {.out = out, .arena = arena, .plan = plan, .graph = plan->request.graph};
    *out = (sbp_explanation){0};
    SBP_TRY(find_tensor(&out->tensor, s.graph, arena, name, err));
    SBP_TRY(sbp_space_new(&s.space, arena, &plan->request, (sbp_subspace){0}, err));
    out->op = s.graph->tensors.at[out->tensor].op;
    out->pin = s.space->rules[out->tensor].pin;
    if (out->op >= 0)
        list_signatures(&s);
    else
        list_layouts(&s);
    sbp_alternative *list = out->alternatives.at;
    size_t count = (size_t)out->alternatives.count;
    for (size_t x = 0; x < count; x++)
        cost_alone(&s, &list[x]);
    qsort(list, count, sizeof *list, by_cost);
    list[0].is_replanned = true;
    list[0].alone = list[0].replanned = sbp_step_cost_of(&plan->schedule);
    int searches = replans_all ? INT32_MAX : affordable_searches(plan);
    for (size_t x = 1; x < count && searches > 0; x++) {
        replan(&s, &list[x]);
        searches -= list[x].replanned.step_ns > 0; /* a refusal takes no time */
    }
    qsort(list, count, sizeof *list, by_cost);
    return SBP_OK;
}
