#include "planner/layouts/space.h"

#include "planner/cost/cost.h"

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
    if (c->space->narrowed_to) {
        if (!sbp_strategy_allows(c->factor, signature, c->space->request))
            return;
        for (int o = 0; o < c->op->rule->operands; o++)
            if (sbp_router_index(c->space->router[c->op->tensor[o]], &signature->layout[o]) < 0)
                return;
    }
    *SBP_PUSH(c->space->arena, c->menu->signatures) = *signature;
}

static sbp_menu *make_menu(const sbp_space *space, const sbp_op *op, unsigned computed)
{
    const sbp_request *request = space->request;
    const sbp_device_rates *device = &request->cluster.device;
    sbp_menu *menu = SBP_NEW(space->arena, sbp_menu, 1);
    collector c = {.space = space, .op = op, .menu = menu};
    if (space->narrowed_to)
        c.factor = space->narrow_factors[op - request->graph->ops.at];
    sbp_signatures_visit(op->rule, &request->mesh, false, collect, &c);
    int count = menu->signatures.count;
    menu->ns = SBP_NEW(space->arena, int64_t, count);
    menu->forward_ns = SBP_NEW(space->arena, int64_t, count);
    for (int o = 0; o < op->rule->operands; o++)
        menu->layout[o] = SBP_NEW(space->arena, int, count);
    for (int s = 0; s < count; s++) {
        sbp_shape local[SBP_MAX_OPERANDS];
        for (int o = 0; o < op->rule->operands; o++) {
            const sbp_layout *layout = &menu->signatures.at[s].layout[o];
            local[o] = sbp_largest_shard(&op->rule->shape[o], &request->mesh, layout);
            menu->layout[o][s] = sbp_router_index(space->router[op->tensor[o]], layout);
        }
        menu->forward_ns[s] = sbp_cost_forward(device, request->graph, op, local);
        menu->ns[s] =
            menu->forward_ns[s] + sbp_cost_backward(device, request->graph, op, local, computed);
    }
    return menu;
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
        for (int a = 0; space->narrowed_to && a < space->request->mesh.axes; a++)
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

/* The dimensions of a tensor that the strategy's ops split, on each axis. */
typedef struct {
    unsigned dims[SBP_MAX_AXES];
} used_splits;

static used_splits *find_used_splits(sbp_arena *arena, const sbp_space *space)
{
    const sbp_graph *graph = space->request->graph;
    const sbp_mesh *mesh = &space->request->mesh;
    used_splits *used = SBP_NEW(arena, used_splits, graph->tensors.count);
    for (int index = 0; index < graph->ops.count; index++) {
        const sbp_op *op = &graph->ops.at[index];
        int *factor = space->narrow_factors[index];
        sbp_strategy_factors(factor, space->narrowed_to, graph, op, mesh);
        for (int a = 0; a < mesh->axes; a++)
            for (int o = 0; o < op->rule->operands && factor[a] >= 0; o++)
                if (op->rule->factor[factor[a]].dim[o] >= 0)
                    used[op->tensor[o]].dims[a] |= 1U << op->rule->factor[factor[a]].dim[o];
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

static sbp_router *narrow_router(const sbp_space *space, int t, const sbp_layout *splits,
                                 const used_splits *used)
{
    sbp_router_kind kind = kind_of(space, t);
    for (int a = 0; a < splits->axes; a++)
        kind.unsplit[a] = ~(1U << splits->on[a] | used->dims[a]);
    return sbp_routers_get(space->routers, &kind);
}

/* A parameter's two axes gather in one collective, or spread in two. Between nodes either may be
 * much faster. */
static sbp_router *choose_router(sbp_space *space, int t, const used_splits *used, bool spreads)
{
    const sbp_mesh *mesh = &space->request->mesh;
    const sbp_tensor *tensor = &space->request->graph->tensors.at[t];
    const sbp_layout splits = narrow_splits(space->narrowed_to, *tensor, mesh, spreads);
    sbp_router *plain = narrow_router(space, t, &splits, used);
    if (spreads || tensor->kind != SBP_TENSOR_PARAMETER)
        return plain;
    const sbp_layout whole = sbp_strategy_layout(space->narrowed_to, tensor, mesh);
    const sbp_layout apart = narrow_splits(space->narrowed_to, *tensor, mesh, true);
    sbp_router *spread = narrow_router(space, t, &apart, used);
    const sbp_route *one = sbp_router_route(plain, &splits, &whole);
    const sbp_route *two = sbp_router_route(spread, &apart, &whole);
    bool is_faster = one && two && two->ns < one->ns;
    space->has_spread |= is_faster;
    return is_faster ? spread : plain;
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

sbp_status sbp_space_new(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                         const sbp_strategy *narrowed_to, sbp_error *err)
{
    sbp_routers *routers = NULL;
    SBP_TRY_AT(request->mesh_where,
               sbp_routers_new(&routers, arena, &request->cluster, &request->mesh, err), err);
    return sbp_space_new_narrow(out, arena, request, routers, narrowed_to, false, err);
}

sbp_status sbp_space_of(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                        const sbp_parallel *parallel, const sbp_strategy *narrowed_to,
                        sbp_error *err)
{
    sbp_arena *own = sbp_arena_child(arena);
    sbp_request *there = SBP_NEW(own, sbp_request, 1);
    SBP_TRY(sbp_request_in(there, own, request, parallel, err));
    return sbp_space_new(out, own, there, narrowed_to, err);
}

sbp_status sbp_space_new_narrow(sbp_space **out, sbp_arena *arena, const sbp_request *request,
                                sbp_routers *routers, const sbp_strategy *strategy,
                                bool spreads_parameters, sbp_error *err)
{
    const sbp_graph *graph = request->graph;
    sbp_space *space = *out = SBP_NEW(arena, sbp_space, 1);
    SBP_TRY(check_size(graph, err));
    space->arena = space->vectors.arena = space->links.arena = arena;
    space->request = request;
    space->forced_op = -1;
    space->narrowed_to = strategy;
    space->flow = sbp_flow_of(arena, graph, NULL, SBP_NO_PIPELINE);
    space->routers = routers;
    space->has_spread = spreads_parameters;
    SBP_TRY(sbp_constraints_match(&space->rules, arena, request, err));
    space->router = SBP_NEW(arena, sbp_router *, graph->tensors.count);
    if (strategy)
        space->narrow_factors =
            sbp_alloc(arena, (size_t)graph->ops.count, sizeof *space->narrow_factors);
    const used_splits *used = strategy ? find_used_splits(arena, space) : NULL;
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_router_kind kind = kind_of(space, t);
        SBP_TRY_AT(graph->tensors.at[t].name, sbp_routers_check(routers, &kind.shape, err), err);
        space->router[t] = used ? choose_router(space, t, &used[t], spreads_parameters)
                                : sbp_routers_get(routers, &kind);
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
