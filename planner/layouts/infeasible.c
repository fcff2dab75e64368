/* A tensor that may not move has one layout for its producer and all its consumers. So each such
 * tensor has a set of layouts that are still possible, and each op narrows the sets of its operands
 * to those of its remaining signatures, until nothing changes or an op has none left. */
#include "planner/layouts/space.h"

#include <string.h>

static const char phrase[] = "can't find available sbp signature";

static bool has_pinned_output(const sbp_space *space, const sbp_op *op)
{
    bool pinned = false;
    for (int o = op->rule->inputs; o < op->rule->operands; o++)
        pinned |= space->rules[op->tensor[o]].pin != NULL;
    return pinned;
}

static bool follows_strategy(const sbp_space *space, const sbp_strategy *strategy, int op)
{
    return strategy->is_baseline && op != space->forced_op &&
           !has_pinned_output(space, &space->request->graph->ops.at[op]);
}

int sbp_allowed_signatures(int *out, const sbp_space *space, const sbp_strategy *strategy, int op)
{
    const sbp_request *request = space->request;
    const sbp_op *own = &request->graph->ops.at[op];
    const sbp_menu *menu = space->menu[op];
    bool is_baseline = follows_strategy(space, strategy, op);
    int factor[SBP_MAX_AXES];
    if (op == space->forced_op) {
        out[0] = space->forced_signature;
        return 1;
    }
    if (is_baseline && space->part.baseline)
        memcpy(factor, space->narrow_factors[op], sizeof factor);
    else if (is_baseline)
        sbp_strategy_factors(factor, strategy, request->graph, own, &request->mesh);
    int count = 0;
    for (int s = 0;
         s < menu->signatures.count && !(is_baseline && count && !request->graph->is_imported);
         s++) {
        const sbp_signature *signature = &menu->signatures.at[s];
        bool allowed = !is_baseline || sbp_strategy_allows(factor, signature, request);
        for (int o = own->rule->inputs; o < own->rule->operands; o++) {
            const sbp_tensor_rules *rules = &space->rules[own->tensor[o]];
            allowed &= !rules->pin || sbp_layout_equal(&signature->layout[o], &rules->layout);
        }
        if (allowed)
            out[count++] = s;
    }
    return count;
}

typedef struct {
    sbp_space *space;
    const sbp_graph *graph;
    const sbp_strategy *strategy;
    bool **possible; /* by tensor and layout; NULL for a tensor that may move */
    int *allowed;    /* room for one op's signatures */
    bool *seen;      /* and for one tensor's layouts */
} narrowing;

static bool *start_layouts(const narrowing *n, sbp_arena *arena, int t)
{
    const sbp_tensor *tensor = &n->graph->tensors.at[t];
    const sbp_tensor_rules *rules = &n->space->rules[t];
    const sbp_router *router = n->space->router[t];
    bool is_source = tensor->kind != SBP_TENSOR_ACTIVATION;
    sbp_layout prescribed =
        rules->pin ? rules->layout
                   : sbp_strategy_layout(n->strategy, tensor, &n->space->request->mesh);
    bool is_prescribed = rules->pin || n->strategy->is_baseline;
    bool *possible = SBP_NEW(arena, bool, router->count);
    for (int i = 0; i < router->count; i++) {
        const sbp_layout *layout = &router->stop[i].layout;
        possible[i] = !is_source || (is_prescribed ? sbp_layout_equal(layout, &prescribed)
                                                   : !sbp_layout_is_partial(layout));
    }
    return possible;
}

/* Returns how many signatures the op has left. */
static int narrow(const narrowing *n, int index, bool *changed)
{
    const sbp_op *op = &n->graph->ops.at[index];
    const sbp_menu *menu = n->space->menu[index];
    int count = sbp_allowed_signatures(n->allowed, n->space, n->strategy, index);
    for (int o = 0; o < op->rule->operands; o++) {
        const bool *possible = n->possible[op->tensor[o]];
        for (int x = count - 1; possible && x >= 0; x--)
            if (!possible[menu->layout[o][n->allowed[x]]])
                n->allowed[x] = n->allowed[--count];
    }
    for (int o = 0; o < op->rule->operands && count; o++) {
        bool *possible = n->possible[op->tensor[o]];
        int layouts = possible ? n->space->router[op->tensor[o]]->count : 0;
        memset(n->seen, 0, (size_t)layouts);
        for (int x = 0; possible && x < count; x++)
            n->seen[menu->layout[o][n->allowed[x]]] = true;
        for (int i = 0; i < layouts; i++) {
            *changed |= possible[i] && !n->seen[i];
            possible[i] &= n->seen[i];
        }
    }
    return count;
}

static unsigned differing_axes(const sbp_layout *a, const sbp_layout *b)
{
    unsigned axes = 0;
    for (int axis = 0; axis < a->axes; axis++)
        axes |= (unsigned)(a->on[axis] != b->on[axis]) << axis;
    return axes;
}

/* Of the layouts that an operand must have one of, the nearest to `wanted`; NULL if it is free. */
static const sbp_layout *nearest_layout(const narrowing *n, const sbp_op *op, int operand,
                                        const sbp_layout *wanted)
{
    int t = op->tensor[operand];
    const sbp_router *router = n->space->router[t];
    const sbp_layout *best = NULL;
    if (operand >= op->rule->inputs && n->space->rules[t].pin)
        return &n->space->rules[t].layout;
    for (int i = 0; n->possible[t] && i < router->count; i++)
        if (n->possible[t][i] &&
            (!best || __builtin_popcount(differing_axes(&router->stop[i].layout, wanted)) <
                          __builtin_popcount(differing_axes(best, wanted))))
            best = &router->stop[i].layout;
    return best;
}

/* Counts what rules a signature out. With `text`, also says it. */
static int object(const char **text, const narrowing *n, int index, const sbp_signature *signature)
{
    sbp_arena *arena = n->space->arena;
    const sbp_op *op = &n->graph->ops.at[index];
    const sbp_mesh *mesh = &n->space->request->mesh;
    int count = 0;
    for (int o = 0; o < op->rule->operands; o++) {
        const sbp_layout *held = nearest_layout(n, op, o, &signature->layout[o]);
        unsigned axes = held ? differing_axes(held, &signature->layout[o]) : 0;
        count += __builtin_popcount(axes);
        const char *name =
            o == op->rule->inputs ? "the output" : n->graph->tensors.at[op->tensor[o]].name;
        if (text && axes)
            *text = sbp_join(arena, *text, "; ", sbp_objection(arena, name, held, axes));
    }
    int factor[SBP_MAX_AXES];
    sbp_strategy_factors(factor, n->strategy, n->graph, op, mesh);
    for (int a = 0; a < mesh->axes && follows_strategy(n->space, n->strategy, index); a++) {
        count += factor[a] != signature->factor[a];
        if (text && factor[a] != signature->factor[a])
            *text = sbp_join(arena, *text, "; ",
                             sbp_print(arena, "%s uses mesh axis %d otherwise",
                                       sbp_strategy_called(n->strategy, n->space->request), a));
    }
    return count;
}

static void list_nearest(sbp_infeasible *out, const narrowing *n)
{
    sbp_arena *arena = n->space->arena;
    const sbp_rule *rule = n->graph->ops.at[out->op].rule;
    const sbp_menu *menu = n->space->menu[out->op];
    int most = (rule->operands + 1) * SBP_MAX_AXES;
    for (int s = 0; s < menu->signatures.count; s++)
        n->allowed[s] = object(NULL, n, out->op, &menu->signatures.at[s]);
    for (int distance = 1; distance <= most; distance++)
        for (int s = 0; s < menu->signatures.count && out->nearest.count < SBP_MOST_NEAREST; s++)
            if (n->allowed[s] == distance) {
                sbp_row *row = SBP_PUSH(arena, out->nearest);
                *row = (sbp_row){.inputs = rule->inputs,
                                 .operands = rule->operands,
                                 .layout = menu->signatures.at[s].layout,
                                 .reason = ""};
                object(&row->reason, n, out->op, &menu->signatures.at[s]);
            }
}

typedef struct {
    int operand;
    const sbp_layout *layout;
    sbp_text why;
} rejection_query;

static void find_rejection(void *context, const sbp_signature *signature, const char *rejection)
{
    rejection_query *query = context;
    if (rejection && !query->why.text[0] &&
        sbp_layout_equal(&signature->layout[query->operand], query->layout))
        sbp_text_add(&query->why, ", since %s", rejection);
}

/* Both give the reason, and set `where` to that of a constraint at fault. */
static const char *blame_pins(const char **where, const narrowing *n, const sbp_op *op)
{
    const sbp_mesh *mesh = &n->space->request->mesh;
    const char *text = "";
    rejection_query query = {0};
    for (int o = op->rule->inputs; o < op->rule->operands; o++) {
        const sbp_tensor_rules *rules = &n->space->rules[op->tensor[o]];
        if (!rules->pin)
            continue;
        *where = rules->pin->where;
        query = (rejection_query){.operand = o, .layout = &rules->layout};
        const char *pinned =
            sbp_print(n->space->arena, "%s as %s", sbp_shape_text(&op->rule->shape[o]).text,
                      sbp_layout_text(&rules->layout).text);
        text = sbp_join(n->space->arena, text, " and ", pinned);
    }
    sbp_signatures_visit(op->rule, mesh, true, find_rejection, &query);
    return sbp_print(n->space->arena, "no signature of %s produces %s on mesh %s%s", op->def->name,
                     text, sbp_mesh_text(mesh).text, query.why.text);
}

static const sbp_layout *only_layout(const narrowing *n, int t)
{
    const sbp_router *router = n->space->router[t];
    const sbp_layout *only = NULL;
    for (int i = 0; i < router->count; i++) {
        if (only && n->possible[t][i])
            return NULL;
        if (n->possible[t][i])
            only = &router->stop[i].layout;
    }
    return only;
}

/* Names each operand that rules out one of the `count` allowed signatures. */
static const char *blame_fixed(const char **where, const narrowing *n, int index, int count)
{
    sbp_arena *arena = n->space->arena;
    const sbp_op *op = &n->graph->ops.at[index];
    const sbp_menu *menu = n->space->menu[index];
    const sbp_tensor_rules *output = &n->space->rules[op->tensor[op->rule->inputs]];
    const char *text = "";
    for (int o = 0; o < op->rule->operands; o++) {
        int t = op->tensor[o];
        int x = 0;
        while (n->possible[t] && x < count && n->possible[t][menu->layout[o][n->allowed[x]]])
            x++;
        if (!n->possible[t] || x == count)
            continue;
        const sbp_layout *only = only_layout(n, t);
        *where = n->space->rules[t].no_reshard->where;
        const sbp_layout *shown = only ? only : &menu->signatures.at[n->allowed[x]].layout[o];
        const char *kept = sbp_print(arena, only ? "%s in %s" : "%s, for its other uses, out of %s",
                                     n->graph->tensors.at[t].name, sbp_layout_text(shown).text);
        text = sbp_join(arena, text, " and ", kept);
    }
    const char *which = count < menu->signatures.count ? " that is allowed" : "";
    if (output->pin)
        which =
            sbp_print(arena, " for its pinned output, %s", sbp_layout_text(&output->layout).text);
    return sbp_print(arena, "no_reshard keeps %s, which leaves %s no signature%s", text,
                     op->def->name, which);
}

static sbp_status refuse(const narrowing *n, int index, sbp_error *err)
{
    sbp_space *space = n->space;
    const sbp_request *request = space->request;
    const sbp_op *op = &n->graph->ops.at[index];
    const char *where = NULL;
    const char *reason = NULL;
    const char *advice = "; loosen a pin or no_reshard";
    sbp_error refusal;
    space->infeasible = (sbp_infeasible){.op = index};
    int allowed = sbp_allowed_signatures(n->allowed, space, n->strategy, index);
    if (allowed) {
        reason = blame_fixed(&where, n, index, allowed);
    } else if (has_pinned_output(space, op)) {
        reason = blame_pins(&where, n, op);
        advice = "; `sbp signatures` lists those that exist";
    } else {
        sbp_strategy_refuse(n->strategy, request, op, &refusal);
        if (n->strategy != request->strategy) /* a row of the comparison */
            return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s", refusal.message);
        reason = refusal.message;
        where = request->strategy_where;
        advice = "";
    }
    space->infeasible.cause = sbp_print(space->arena, "%s for %s: %s", phrase, op->name, reason);
    list_nearest(&space->infeasible, n);
    return sbp_error_at(
        where, SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s%s", space->infeasible.cause, advice), err);
}

sbp_status sbp_infeasible_check(sbp_space *space, sbp_arena *scratch, const sbp_strategy *strategy,
                                sbp_error *err)
{
    const sbp_graph *graph = space->request->graph;
    narrowing n = {.space = space,
                   .graph = graph,
                   .strategy = strategy,
                   .possible = SBP_NEW(scratch, bool *, graph->tensors.count),
                   .allowed = SBP_NEW(scratch, int, space->most_choices),
                   .seen = SBP_NEW(scratch, bool, space->most_choices)};
    for (int t = 0; t < graph->tensors.count; t++)
        if (space->rules[t].no_reshard)
            n.possible[t] = start_layouts(&n, scratch, t);
    /* Forward first, so that the op blamed is the one that a framework would stop at. */
    int ops = graph->ops.count;
    for (bool changed = true, forward = true; changed; forward = !forward) {
        changed = false;
        for (int i = 0; i < ops; i++)
            if (!narrow(&n, forward ? i : ops - 1 - i, &changed))
                return refuse(&n, forward ? i : ops - 1 - i, err);
    }
    return SBP_OK;
}

sbp_status sbp_infeasible_at_tensor(sbp_space *space, int tensor, bool is_proved, sbp_error *err)
{
    const sbp_graph *graph = space->request->graph;
    int last = 0;
    for (int index = 0; index < graph->ops.count; index++)
        for (int o = 0; o < graph->ops.at[index].rule->operands; o++)
            if (graph->ops.at[index].tensor[o] == tensor)
                last = index;
    space->infeasible = (sbp_infeasible){
        .op = last,
        .cause = sbp_print(
            space->arena, "%s for %s: %s in which %s keeps one layout for all its uses", phrase,
            graph->ops.at[last].name, is_proved ? "there is no plan" : "no plan was found",
            graph->tensors.at[tensor].name)};
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s: %s; loosen a pin or no_reshard",
                    space->rules[tensor].no_reshard->where, space->infeasible.cause);
}
