#include "planner/layouts/space.h"

#include "planner/cost/cost.h"

enum { WORK_OF_A_SIGNATURE = 700, WORK_OF_AN_OP = 700 };

typedef struct {
    const sbp_space *space;
    const sbp_op *op;
    sbp_menu *menu;
    const int *factor; /* of the strategy, in a narrow space */
} collector;

static void collect(void *context, const sbp_signature *signature, const char *rejection)
{
    const collector *c = context;
    (void)rejection;
    if (c->factor && !sbp_strategy_allows(c->factor, signature, c->space->request))
        return;
    for (int o = 0; o < c->op->rule->operands && (c->factor || c->space->part.guide); o++)
        if (sbp_router_index(c->space->router[c->op->tensor[o]], &signature->layout[o]) < 0)
            return;
    *SBP_PUSH(c->space->arena, c->menu->signatures) = *signature;
}

/* The factors that this axis cannot split in the space. */
static unsigned left_out_on(const collector *c, int axis)
{
    const sbp_rule *rule = c->op->rule;
    unsigned factors = 0;
    if (c->factor)
        return ~(1U << (c->factor[axis] < 0 ? SBP_NO_FACTOR : c->factor[axis]));
    for (int f = 0; f < rule->factors; f++)
        for (int o = 0; o < rule->operands; o++) {
            int dim = rule->factor[f].dim[o];
            if (dim >= 0 && sbp_has(c->space->router[c->op->tensor[o]]->kind.unsplit[axis], dim))
                factors |= 1U << f;
        }
    return factors;
}

static sbp_menu *make_menu(const sbp_space *space, const sbp_op *op, unsigned computed)
{
    const sbp_request *request = space->request;
    const sbp_device_rates *device = &request->cluster.device;
    sbp_menu *menu = SBP_NEW(space->arena, sbp_menu, 1);
    collector c = {.space = space, .op = op, .menu = menu};
    unsigned left_out[SBP_MAX_AXES] = {0};
    if (space->part.baseline)
        c.factor = space->narrow_factors[op - request->graph->ops.at];
    for (int a = 0; a < request->mesh.axes; a++)
        left_out[a] = left_out_on(&c, a);
    sbp_signatures_visit_but(op->rule, &request->mesh, left_out, collect, &c);
    int count = menu->signatures.count;
    space->routers->topology.work += (int64_t)WORK_OF_A_SIGNATURE * count;
    menu->ns = SBP_NEW(space->arena, int64_t, count);
    menu->forward_ns = SBP_NEW(space->arena, int64_t, count);
    menu->operand_bytes = SBP_NEW(space->arena, int64_t, count);
    for (int o = 0; o < op->rule->operands; o++)
        menu->layout[o] = SBP_NEW(space->arena, int, count);
    for (int s = 0; s < count; s++) {
        sbp_shape local[SBP_MAX_OPERANDS];
        for (int o = 0; o < op->rule->operands; o++) {
            const sbp_layout *layout = &menu->signatures.at[s].layout[o];
            local[o] = sbp_largest_shard(&op->rule->shape[o], &request->mesh, layout);
            menu->layout[o][s] = sbp_router_index(space->router[op->tensor[o]], layout);
            const sbp_router *router = space->router[op->tensor[o]];
            int64_t bytes = sbp_cost_times(router->stop[menu->layout[o][s]].elements,
                                           sbp_dtype_bytes(router->kind.dtype));
            menu->operand_bytes[s] = sbp_cost_add(menu->operand_bytes[s], bytes);
        }
        menu->forward_ns[s] = sbp_cost_forward(device, request->graph, op, local);
        menu->ns[s] =
            menu->forward_ns[s] + sbp_cost_backward(device, request->graph, op, local, computed);
    }
    return menu;
}

int64_t sbp_menu_least_bytes(const sbp_menu *menu, const int *signatures, int count)
{
    int64_t least = INT64_MAX;
    for (int x = 0; x < count; x++)
        least = sbp_min(least, menu->operand_bytes[signatures[x]]);
    return least;
}

static void find_menus(sbp_space *space)
{
    const sbp_graph *graph = space->request->graph;
    sbp_map known = {.arena = space->arena};
    space->menu = SBP_NEW(space->arena, const sbp_menu *, graph->ops.count);
    for (int i = 0; i < graph->ops.count; i++) {
        const sbp_op *op = &graph->ops.at[i];
        unsigned computed = space->flow.op[i].computed;
        uint64_t key[8 + SBP_MAX_OPERANDS] = {(uintptr_t)op->def,  (uintptr_t)op->rule,
                                              (uintptr_t)op->attr, computed,
                                              op->unmoved,         2 * op->is_fp8 + op->is_fused};
        for (int a = 0; space->part.baseline && a < space->request->mesh.axes; a++)
            key[6] = key[6] << 8 | (uint8_t)space->narrow_factors[i][a];
        key[7] = (uintptr_t)op->implementation;
        for (int o = 0; o < op->rule->operands; o++)
            key[8 + o] = (uintptr_t)space->router[op->tensor[o]];
        void **menu = sbp_map_slot(&known, key, sizeof key);
        if (!*menu)
            *menu = make_menu(space, op, computed);
        space->menu[i] = *menu;
        space->most_choices = (int)sbp_max(space->most_choices, space->menu[i]->signatures.count);
    }
}

/* Where the strategy splits nothing, a dimension that it leaves whole, other than the batch. Inner
 * axes take the first ones. With `spreads`, a parameter's take one each while they last. Where
 * the experts are too few for those axes, their weights' longest dimension goes first. */
static sbp_layout narrow_splits(const sbp_strategy *strategy, sbp_tensor tensor,
                                const sbp_mesh *mesh, bool spreads)
{
    const int64_t *extent = tensor.shape.extent;
    spreads &= tensor.kind == SBP_TENSOR_PARAMETER;
    if (tensor.kind == SBP_TENSOR_INPUT)
        tensor.kind = SBP_TENSOR_ACTIVATION;
    sbp_layout splits = sbp_strategy_layout(strategy, &tensor, mesh);
    int spare[SBP_MAX_DIMS] = {0};
    int count = 0;
    int parts = sbp_group_size(mesh, sbp_layout_axes(&splits, SBP_BROADCAST));
    bool has_few_experts = tensor.role[0] == SBP_ROLE_EXPERT && extent[0] % parts != 0;
    for (int d = 0; d < tensor.shape.dims; d++) {
        if (sbp_layout_axes(&splits, d) || tensor.role[d] == SBP_ROLE_BATCH)
            continue;
        int place = count++;
        for (; place && has_few_experts && extent[spare[place - 1]] < extent[d]; place--)
            spare[place] = spare[place - 1];
        spare[place] = d;
    }
    for (int a = mesh->axes - 1, next = 0; a >= 0; a--)
        if (!sbp_is_split(splits.on[a])) {
            splits.on[a] = spare[next];
            next += spreads && mesh->size[a] > 1 && next + 1 < count;
        }
    return splits;
}

/* How the baseline's ops take a tensor, on each axis. */
typedef struct {
    unsigned dims[SBP_MAX_AXES]; /* that they split */
    unsigned whole;              /* the axes on which one of them splits none */
} used_splits;

static used_splits *find_used_splits(sbp_arena *arena, const sbp_space *space)
{
    const sbp_graph *graph = space->request->graph;
    const sbp_mesh *mesh = &space->request->mesh;
    used_splits *used = SBP_NEW(arena, used_splits, graph->tensors.count);
    for (int index = 0; index < graph->ops.count; index++) {
        const sbp_op *op = &graph->ops.at[index];
        int *factor = space->narrow_factors[index];
        sbp_strategy_factors(factor, space->part.baseline, graph, op, mesh);
        for (int a = 0; a < mesh->axes; a++)
            for (int o = 0; o < op->rule->operands; o++) {
                int dim = factor[a] < 0 ? -1 : op->rule->factor[factor[a]].dim[o];
                if (dim < 0)
                    used[op->tensor[o]].whole |= 1U << a;
                else
                    used[op->tensor[o]].dims[a] |= 1U << dim;
            }
    }
    return used;
}

static sbp_router_kind kind_of(const sbp_space *space, int t)
{
    const sbp_tensor *tensor = &space->request->graph->tensors.at[t];
    return (sbp_router_kind){.shape = tensor->shape,
                             .dtype = tensor->dtype,
                             .sparsity = tensor->sparsity,
                             .may_be_max = space->flow.tensor[t].may_be_max};
}

static sbp_router *guided_router(const sbp_space *space, int t)
{
    sbp_router_kind kind = kind_of(space, t);
    const sbp_splits *splits =
        space->part.guide ? sbp_map_find(space->part.guide, kind.shape.extent,
                                         (size_t)kind.shape.dims * sizeof *kind.shape.extent)
                          : NULL;
    for (int a = 0; splits && a < space->request->mesh.axes; a++)
        kind.unsplit[a] = ~splits->dims[a];
    return sbp_routers_get(space->routers, &kind);
}

/* `own` is the baseline's layout. An axis on which every op takes the tensor so never changes. */
static sbp_router *narrow_router(const sbp_space *space, int t, const sbp_layout *splits,
                                 const sbp_layout *own, const used_splits *used)
{
    sbp_router_kind kind = kind_of(space, t);
    for (int a = 0; a < splits->axes; a++) {
        kind.unsplit[a] = ~(1U << splits->on[a] | used->dims[a]);
        if (sbp_is_split(own->on[a]) && kind.unsplit[a] == ~(1U << own->on[a]) &&
            !sbp_has(used->whole, a) && !space->flow.tensor[t].is_result)
            kind.fixed |= 1U << a;
    }
    return sbp_routers_get(space->routers, &kind);
}

/* A parameter's two axes gather in one collective, or spread in two. Between nodes either may be
 * much faster. */
static sbp_router *choose_router(const sbp_space *space, int t, const used_splits *used)
{
    const sbp_mesh *mesh = &space->request->mesh;
    const sbp_strategy *baseline = space->part.baseline;
    const sbp_tensor *tensor = &space->request->graph->tensors.at[t];
    const sbp_layout own = sbp_strategy_layout(baseline, tensor, mesh);
    const sbp_layout splits =
        narrow_splits(baseline, *tensor, mesh, space->part.spreads_parameters);
    sbp_router *plain = narrow_router(space, t, &splits, &own, used);
    if (space->part.spreads_parameters || tensor->kind != SBP_TENSOR_PARAMETER)
        return plain;
    const sbp_layout apart = narrow_splits(baseline, *tensor, mesh, true);
    sbp_router *spread = narrow_router(space, t, &apart, &own, used);
    if (spread == plain)
        return plain;
    const sbp_route *one = sbp_router_route(plain, &splits, &own);
    const sbp_route *two = sbp_router_route(spread, &apart, &own);
    return one && two && two->ns < one->ns ? spread : plain;
}

/* So no sum of bytes overflows, with gradients, optimizer state and copies. */
static sbp_status check_size(const sbp_graph *graph, sbp_error *err)
{
    double elements = 0;
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        elements += (double)sbp_stored_elements(&t->sparsity, &t->shape, &t->shape);
    if (elements <= 0x1p54)
        return SBP_OK;
    return SBP_BAD_INPUT(err, "the model's tensors have more than 2^54 elements together; "
                              "check its sizes and the batch");
}

static sbp_status check_tensors(const sbp_graph *graph, const sbp_routers *routers, sbp_error *err)
{
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++)
        SBP_TRY_AT(t->name, sbp_routers_check(routers, &t->shape, err), err);
    return SBP_OK;
}

static sbp_status new_routers(sbp_routers **out, sbp_arena *arena, const sbp_request *request,
                              sbp_error *err)
{
    return sbp_error_at(request->mesh_where,
                        sbp_routers_new(out, arena, &request->cluster, &request->mesh, err), err);
}

sbp_status sbp_space_check(sbp_arena *arena, const sbp_request *request, sbp_error *err)
{
    sbp_routers *routers = NULL;
    sbp_tensor_rules *rules = NULL;
    SBP_TRY(new_routers(&routers, arena, request, err));
    SBP_TRY(check_size(request->graph, err));
    SBP_TRY(sbp_constraints_match(&rules, arena, request, err));
    return check_tensors(request->graph, routers, err);
}

sbp_status sbp_space_new(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                         sbp_subspace part, sbp_error *err)
{
    sbp_routers *routers = NULL;
    SBP_TRY(new_routers(&routers, arena, request, err));
    return sbp_space_on(out, arena, request, routers, part, err);
}

sbp_status sbp_space_on(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                        sbp_routers *routers, sbp_subspace part, sbp_error *err)
{
    const sbp_graph *graph = request->graph;
    sbp_space *space = *out = SBP_NEW(arena, sbp_space, 1);
    space->arena = space->vectors.arena = space->links.arena = arena;
    space->request = request;
    space->products = sbp_tables_in(arena);
    space->is_pinned = request->constraints.count;
    space->forced_op = -1;
    space->part = part;
    space->routers = routers;
    routers->topology.work += (int64_t)WORK_OF_AN_OP * graph->ops.count;
    SBP_TRY(check_size(graph, err));
    space->flow = sbp_flow_of(arena, graph, NULL, SBP_NO_PIPELINE);
    SBP_TRY(sbp_constraints_match(&space->rules, arena, request, err));
    SBP_TRY(check_tensors(graph, routers, err));
    space->router = SBP_NEW(arena, sbp_router *, graph->tensors.count);
    if (part.baseline)
        space->narrow_factors =
            sbp_alloc(arena, (size_t)graph->ops.count, sizeof *space->narrow_factors);
    const used_splits *used = part.baseline ? find_used_splits(arena, space) : NULL;
    for (int t = 0; t < graph->tensors.count; t++) {
        space->router[t] = used ? choose_router(space, t, &used[t]) : guided_router(space, t);
        space->most_choices = (int)sbp_max(space->most_choices, space->router[t]->count);
    }
    find_menus(space);
    return SBP_OK;
}

sbp_router *sbp_space_gradient_router(const sbp_space *space, int tensor)
{
    sbp_router_kind kind = space->router[tensor]->kind;
    kind.dtype = SBP_FP32;
    return sbp_routers_get(space->routers, &kind);
}

const sbp_route *sbp_space_sum_route(const sbp_space *space, int64_t count, unsigned axes)
{
    const sbp_layout whole = sbp_layout_uniform(&space->request->mesh, SBP_BROADCAST);
    sbp_layout stops[2] = {whole, whole};
    for (int a = 0; a < whole.axes; a++)
        stops[0].on[a] = sbp_has(axes, a) ? SBP_PARTIAL : SBP_BROADCAST;
    sbp_router *router = sbp_routers_get(
        space->routers, &(sbp_router_kind){.shape = {1, {count}}, .dtype = SBP_FP32});
    return sbp_router_route_via(router, stops, axes ? 2 : 1);
}

const sbp_route *sbp_space_totals_route(const sbp_space *space)
{
    const sbp_layout terms = sbp_layout_uniform(&space->request->mesh, SBP_PARTIAL);
    return sbp_space_sum_route(space, 2, sbp_layout_axes(&terms, SBP_PARTIAL));
}
