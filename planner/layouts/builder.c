/* The problem has a node for each op, whose choices are signatures, and one for each station of a
 * tensor, whose choices are layouts. Its edges are the reshards between them. Only the forward
 * graph is planned: the backward pass runs in the dual layouts, and is charged to the same nodes
 * and edges. Costs are those of a whole step, so what every micro-batch does is multiplied by their
 * number. In a pipeline they are summed over the stages, and that number includes the bubble. */
#include "planner/layouts/builder.h"

#include "libsbp/base/random.h"
#include "planner/cost/cost.h"
#include "planner/frameworks/framework.h"

static const sbp_table *link_table(const sbp_problem_builder *b, sbp_router *router,
                                   sbp_edge_traffic t)
{
    return sbp_edge_table(b->space, router, t, &b->goal->exposure);
}

/* No kernels come before the first block to hide its weights, or after it to hide its gradients. */
static bool is_at_edge(const sbp_problem_builder *b)
{
    return b->block == 0 && b->graph->layers > 0;
}

static void add_edge(sbp_problem_builder *b, int tensor, sbp_node_view from, sbp_node_view to,
                     const sbp_table *table)
{
    *SBP_PUSH(b->arena, b->problem.edges) =
        (sbp_edge){.node = {from.node, to.node}, .table = table, .index = {from.layout, to.layout}};
    *SBP_PUSH(b->scratch, b->edge_tensor) = tensor;
}

/* A ZeRO stage only narrows a parameter's choices:
 *   0  the state lies as the weights do;      1  the state is split on every axis;
 *   2  so is the gradient buffer;             3  so are the weights.
 * Below 2 gradients are summed where they arise, and below 3 weights are not gathered. A pin
 * overrules it. A frozen parameter has only weights. Under HSDP, "every axis" leaves out those of
 * the replicas. */
static int zero_of(const sbp_problem_builder *b, int t)
{
    const sbp_tensor_rules *rules = &b->space->rules[t];
    bool is_frozen = b->graph->tensors.at[t].is_frozen && b->graph->loss >= 0;
    if (!(b->flow.tensor[t].is_trained || is_frozen) || rules->pin || rules->no_reshard ||
        b->space->router[t]->kind.shape.dims == 0)
        return SBP_AUTO;
    return sbp_strategy_zero(b->strategy, b->goal->zero);
}

/* What goes along an arrow of flow.h, besides the tensor in forward. */
typedef struct {
    bool repeated, reversed, gradient;
    bool may_ring;
} passage;

static void add_link(sbp_problem_builder *b, int tensor, sbp_node_view from, sbp_node_view to,
                     passage p)
{
    int64_t n = b->request->accumulation;
    int zero = zero_of(b, tensor);
    const sbp_tensor *own = &b->graph->tensors.at[tensor];
    bool is_stored_weight = own->kind == SBP_TENSOR_PARAMETER && !own->is_state &&
                            from.node == b->station[tensor][SBP_AT_SOURCE].node;
    sbp_edge_traffic t = {.forward = n * (1 + p.repeated),
                          .reverse = n * p.reversed,
                          .gradient = n * p.gradient,
                          .ban = b->space->rules[tensor].no_reshard ? SBP_BAN_MOVING
                                 : zero != SBP_AUTO && zero < 3     ? SBP_BAN_GATHERING
                                                                    : SBP_BAN_NOTHING,
                          .stream = is_stored_weight ? SBP_STREAM_GATHER
                                    : p.may_ring     ? SBP_STREAM_RING
                                                     : SBP_STREAM_COMPUTE,
                          .unfusing = n * own->is_fused,
                          .is_at_edge = is_stored_weight && is_at_edge(b),
                          .bubble = b->bubble};
    add_edge(b, tensor, from, to, link_table(b, b->space->router[tensor], t));
}

/* The random strategy leaves the solver one of the allowed choices. */
static void draw(sbp_problem_builder *b)
{
    if (!b->strategy->is_random || b->allowed.count < 2)
        return;
    uint64_t number = sbp_random(sbp_random(0, b->request->seed), (uint64_t)b->problem.nodes.count);
    b->allowed.at[0] = b->allowed.at[number % (uint64_t)b->allowed.count];
    b->allowed.count = 1;
}

/* It keeps the splits of `base`, and is `among_replicas` on the axes of those. */
static bool is_sharded(const sbp_problem_builder *b, const sbp_layout *layout,
                       const sbp_layout *base, int among_replicas)
{
    const sbp_mesh *mesh = &b->request->mesh;
    for (int a = 0; a < mesh->axes; a++) {
        bool is_right = sbp_is_split(layout->on[a]);
        if (sbp_is_split(base->on[a]))
            is_right = layout->on[a] == base->on[a];
        else if (b->strategy->axes.replicas & sbp_axis_bit(mesh, a))
            is_right = layout->on[a] == among_replicas;
        if (mesh->size[a] > 1 && !is_right)
            return false;
    }
    return true;
}

static void allow_layouts(sbp_problem_builder *b, int t, sbp_station station)
{
    const sbp_router *router = b->space->router[t];
    const sbp_tensor_rules *rules = &b->space->rules[t];
    const sbp_mesh *mesh = &b->request->mesh;
    bool is_baseline = b->strategy->is_baseline;
    /* A baseline keeps an activation as it uses it, but sbp may scatter one to hand it over. */
    bool prescribed =
        station == SBP_AT_SOURCE
            ? rules->pin || is_baseline
            : station == SBP_AT_KEPT && is_baseline && !rules->pin && !rules->no_reshard &&
                  !sbp_strategy_exchanges(b->strategy, &b->graph->tensors.at[t]) &&
                  (!b->flow.tensor[t].crosses || b->request->framework->runs_only_baselines);
    bool has_replicas = b->strategy->axes.replicas && station >= SBP_AT_GRADIENT && !rules->pin;
    sbp_layout base = !prescribed && !has_replicas ? sbp_layout_uniform(mesh, SBP_BROADCAST)
                      : rules->pin
                          ? rules->layout
                          : sbp_strategy_layout(b->strategy, &b->graph->tensors.at[t], mesh);
    int zero = zero_of(b, t);
    bool scattered = station == SBP_AT_SOURCE  ? zero == 3
                     : station == SBP_AT_STATE ? zero >= 1
                                               : has_replicas && zero >= 2;
    bool is_held = rules->held && rules->held[station].axes;
    b->allowed.count = 0;
    if (is_held || (prescribed && !scattered)) {
        b->allowed.at[b->allowed.count++] =
            sbp_router_index(router, is_held ? &rules->held[station] : &base);
        return;
    }
    /* A partial sum is as large as the whole tensor, so none is kept unless it may not move. */
    bool partial = station == SBP_AT_HUB || station == SBP_AT_GRADIENT ||
                   (station == SBP_AT_KEPT && rules->no_reshard && !b->flow.tensor[t].is_result);
    for (int i = 0; i < router->count; i++)
        if (!router->stop[i].max && (partial || !router->stop[i].sum) &&
            (!scattered || is_sharded(b, &router->stop[i].layout, &base,
                                      station == SBP_AT_GRADIENT ? SBP_PARTIAL : SBP_BROADCAST)))
            b->allowed.at[b->allowed.count++] = i;
    if (!rules->no_reshard && zero == SBP_AUTO)
        draw(b);
}

static int64_t hand_over_ns(const sbp_problem_builder *b, int t, int64_t bytes)
{
    const sbp_tensor_flow *flow = &b->flow.tensor[t];
    int stages = b->flow.pipeline.stages;
    int64_t ns = 0;
    for (int c = flow->first_chunk; c < flow->last_chunk; c++) {
        sbp_step step = {.bytes = bytes};
        sbp_topology_price_peers(&b->space->routers->topology, &step, c % stages, (c + 1) % stages,
                                 1);
        ns = sbp_cost_add(ns, step.ns * (1 + (c < flow->last_gradient_chunk)));
    }
    return ns;
}

/* What a station runs in a step, on shards of this size. */
static int64_t station_ns(const sbp_problem_builder *b, int t, sbp_station station,
                          int64_t elements)
{
    const sbp_device_rates *device = &b->request->cluster.device;
    sbp_dtype dtype = b->space->router[t]->kind.dtype;
    int64_t n = b->request->accumulation;
    switch (station) {
    case SBP_AT_KEPT:
        return sbp_cost_times(hand_over_ns(b, t, elements * sbp_dtype_bytes(dtype)), n);
    case SBP_AT_HUB:
        return sbp_cost_times(sbp_cost_pass(device, SBP_PASS_SUM, elements, dtype),
                              n * sbp_max(0, b->flow.tensor[t].gradient_uses - 1));
    case SBP_AT_GRADIENT:
        return sbp_gradient_is_direct(b->request, &b->flow, t)
                   ? 0
                   : sbp_cost_times(sbp_cost_pass(device, SBP_PASS_ACCUMULATE, elements, dtype), n);
    case SBP_AT_STATE:
        if (b->request->is_factored)
            return sbp_cost_pass(device, SBP_PASS_SQUARE, elements, dtype) +
                   sbp_cost_pass(device, SBP_PASS_FACTOR, elements, dtype) +
                   sbp_cost_pass(device, SBP_PASS_MEASURE, elements, dtype) +
                   sbp_cost_pass(device, SBP_PASS_FACTORED_UPDATE, elements, dtype);
        return sbp_cost_pass(device, SBP_PASS_SQUARE, elements, dtype) +
               sbp_cost_pass(device, SBP_PASS_UPDATE, elements, dtype);
    default:
        return 0;
    }
}

/* Where each node's choices are its own, every one gets a new template. */
static sbp_node_template *template_of(sbp_problem_builder *b, const int64_t *key, size_t size_bytes)
{
    bool is_open =
        b->strategy == SBP_AUTO_STRATEGY && b->space->forced_op < 0 && !b->space->is_pinned;
    void **known = is_open ? sbp_map_slot(&b->templates, key, size_bytes) : NULL;
    if (!known) {
        b->own_template = (sbp_node_template){0};
        return &b->own_template;
    }
    if (!*known)
        *known = SBP_NEW(b->scratch, sbp_node_template, 1);
    return *known;
}

/* Of the `allowed` choices, whose costs have been filled in. */
static void fill_template(sbp_node_template *like, const sbp_problem_builder *b)
{
    int count = b->allowed.count;
    like->node =
        (sbp_node){.choices = count, .cost = sbp_builder_share(b, b->cost, sizeof *b->cost, count)};
    like->layout = sbp_builder_share(b, b->allowed.at, sizeof(int), count);
}

static sbp_node_view add_node(sbp_problem_builder *b, const sbp_node_template *like)
{
    *SBP_PUSH(b->arena, b->problem.nodes) = like->node;
    return (sbp_node_view){
        .node = b->problem.nodes.count - 1, .choices = like->node.choices, .layout = like->layout};
}

static sbp_node_view add_station(sbp_problem_builder *b, int t, sbp_station station)
{
    const sbp_graph *graph = b->graph;
    const sbp_router *router = b->space->router[t];
    int64_t own = sbp_dtype_bytes(router->kind.dtype);
    const sbp_tensor_flow *flow = &b->flow.tensor[t];
    int chunk = station == SBP_AT_KEPT ? flow->last_chunk : flow->first_chunk;
    int64_t copies = b->goal->in_flight;
    if (station == SBP_AT_KEPT && !copies)
        copies = sbp_pipeline_in_flight(&b->flow.pipeline, b->request->accumulation, chunk);
    const int64_t bytes_each[SBP_STATIONS] = {[SBP_AT_SOURCE] = own,
                                              [SBP_AT_KEPT] = flow->is_replayed ? 0 : own * copies,
                                              [SBP_AT_GRADIENT] = 4,
                                              [SBP_AT_STATE] = b->request->is_factored ? 4 : 12};
    const int64_t key[] = {(intptr_t)router,       station,
                           zero_of(b, t),          bytes_each[station],
                           flow->crosses ? t : -1, flow->gradient_uses,
                           flow->shares_gradient};
    sbp_node_template *like = template_of(b, key, sizeof key);
    if (!like->layout) {
        allow_layouts(b, t, station);
        for (int x = 0; x < b->allowed.count; x++) {
            int64_t elements = router->stop[b->allowed.at[x]].elements;
            b->cost[x] =
                sbp_weighted_ns(station_ns(b, t, station, elements), 0,
                                station == SBP_AT_STATE ? 0 : b->bubble, &b->goal->exposure);
            b->usage[x] = sbp_cost_times(elements, bytes_each[station]);
        }
        fill_template(like, b);
        like->node.usage = sbp_builder_share(b, b->usage, sizeof *b->usage, b->allowed.count);
    }
    sbp_node_view added = b->station[t][station] = add_node(b, like);
    /* Time counts the ops forward and then backward, or in a pipeline the stages. */
    sbp_node *node = &b->problem.nodes.at[added.node];
    node->begin = station == SBP_AT_KEPT ? graph->tensors.at[t].op : 0;
    node->end = 2 * (int64_t)graph->ops.count - node->begin;
    if (b->flow.pipeline.stages > 1) {
        node->begin = chunk % b->flow.pipeline.stages;
        node->end = node->begin + 1;
    }
    return added;
}

/* The last station that consumers draw from. */
static sbp_node_view tap(const sbp_problem_builder *b, int t)
{
    int station = SBP_AT_HUB;
    while (!b->station[t][station].layout)
        station--;
    return b->station[t][station];
}

static void add_kept_and_hub(sbp_problem_builder *b, int t)
{
    const sbp_tensor_flow *flow = &b->flow.tensor[t];
    bool gradient = flow->has_gradient && !flow->is_trained;
    if (flow->has_kept) {
        sbp_node_view from = tap(b, t);
        add_link(b, t, from, add_station(b, t, SBP_AT_KEPT),
                 (passage){.repeated = flow->is_replayed,
                           .reversed = flow->saved_by_producer,
                           .gradient = gradient});
    }
    if (flow->has_hub) {
        sbp_node_view from = tap(b, t);
        add_link(b, t, from, add_station(b, t, SBP_AT_HUB),
                 (passage){.repeated = flow->saved_by_consumer, .gradient = gradient});
    }
}

/* The gradient leaves `last` for its buffer each micro-batch. Once a step it goes on to the state,
 * and the new weights go from there to where they are stored. */
static void add_optimizer(sbp_problem_builder *b, int t, sbp_node_view last)
{
    sbp_router *router = b->space->router[t];
    for (int x = 0; x < last.choices; x++)
        b->index[x] = router->dual[last.layout[x]];
    sbp_node_view arriving = last;
    arriving.layout = sbp_builder_share(b, b->index, sizeof(int), last.choices);
    sbp_node_view gradient = add_station(b, t, SBP_AT_GRADIENT);
    sbp_node_view state = add_station(b, t, SBP_AT_STATE);
    int zero = zero_of(b, t);
    sbp_edge_traffic scatter = {
        .forward = b->request->accumulation,
        .ban = zero == 0 || zero == 1 ? SBP_BAN_MOVING : SBP_BAN_NOTHING,
        .stream = SBP_STREAM_SCATTER,
        .is_at_edge = is_at_edge(b),
        .bubble = b->bubble,
    };
    sbp_edge_traffic reduce = {.forward = 1,
                               .ban = zero >= 2 && !b->strategy->axes.replicas ? SBP_BAN_MOVING
                                                                               : SBP_BAN_NOTHING,
                               .stream = SBP_STREAM_REDUCE,
                               .is_at_edge = is_at_edge(b)};
    sbp_edge_traffic update = {.forward = 1,
                               .ban = zero == 0 || zero == 3 ? SBP_BAN_MOVING : SBP_BAN_NOTHING};
    add_edge(b, t, arriving, gradient, link_table(b, router, scatter));
    add_edge(b, t, gradient, state, link_table(b, sbp_space_gradient_router(b->space, t), reduce));
    add_edge(b, t, state, b->station[t][SBP_AT_SOURCE], link_table(b, router, update));
}

/* Adds an input or a parameter. That happens beside its first use, since messages travel best along
 * the order of the nodes. */
static void add_source(sbp_problem_builder *b, int t)
{
    if (b->station[t][SBP_AT_SOURCE].layout)
        return;
    add_station(b, t, SBP_AT_SOURCE);
    add_kept_and_hub(b, t);
    if (b->flow.tensor[t].is_trained && b->flow.tensor[t].has_hub)
        add_optimizer(b, t, tap(b, t));
}

static void drop_wide_signatures(sbp_problem_builder *b, int index)
{
    int64_t most =
        sbp_max(b->goal->widest_bytes,
                sbp_menu_least_bytes(b->space->menu[index], b->allowed.at, b->allowed.count));
    int kept = 0;
    for (int x = 0; x < b->allowed.count; x++)
        if (b->space->menu[index]->operand_bytes[b->allowed.at[x]] <= most)
            b->allowed.at[kept++] = b->allowed.at[x];
    b->allowed.count = kept;
}

static void allow_signatures(sbp_problem_builder *b, int index)
{
    const sbp_op *op = &b->graph->ops.at[index];
    bool tied = op->def->updates;
    for (int o = 0; o < op->rule->operands; o++)
        tied |= b->space->rules[op->tensor[o]].no_reshard != NULL;
    b->allowed.count = sbp_allowed_signatures(b->allowed.at, b->space, b->strategy, index);
    if (!tied && b->goal->widest_bytes)
        drop_wide_signatures(b, index);
    if (!tied)
        draw(b);
}

static sbp_node_template template_of_op(sbp_problem_builder *b, int index)
{
    const sbp_menu *menu = b->space->menu[index];
    bool is_replayed = b->flow.op[index].is_replayed;
    const int64_t key[] = {(intptr_t)menu, is_replayed};
    sbp_node_template *like = template_of(b, key, sizeof key);
    if (like->layout)
        return *like;
    allow_signatures(b, index);
    for (int x = 0; x < b->allowed.count; x++) {
        int s = b->allowed.at[x];
        int64_t ns = menu->ns[s] + (is_replayed ? menu->forward_ns[s] : 0);
        b->cost[x] = sbp_weighted_ns(sbp_cost_times(ns, b->request->accumulation), 0, b->bubble,
                                     &b->goal->exposure);
    }
    fill_template(like, b);
    for (int o = 0; o < b->graph->ops.at[index].rule->operands; o++) {
        for (int x = 0; x < b->allowed.count; x++)
            b->index[x] = menu->layout[o][b->allowed.at[x]];
        like->of_operand[o] = sbp_builder_share(b, b->index, sizeof(int), b->allowed.count);
    }
    return *like;
}

static void add_op(sbp_problem_builder *b, int index)
{
    const sbp_op *op = &b->graph->ops.at[index];
    const sbp_op_flow *flow = &b->flow.op[index];
    b->block = op->block;
    for (int i = 0; i < op->rule->inputs; i++)
        add_source(b, op->tensor[i]);
    const sbp_node_template like = template_of_op(b, index);
    b->op[index] = add_node(b, &like);
    for (int o = 0; o < op->rule->operands; o++) {
        int t = op->tensor[o];
        const sbp_tensor_flow *tensor = &b->flow.tensor[t];
        sbp_node_view own = b->op[index];
        own.layout = like.of_operand[o];
        if (o >= op->rule->inputs) {
            b->station[t][SBP_AT_SOURCE] = own;
            add_kept_and_hub(b, t);
            continue;
        }
        if (o == 0 && op->def->updates) {
            add_edge(b, t, b->station[t][SBP_AT_SOURCE], own,
                     link_table(b, b->space->router[t], (sbp_edge_traffic){.ban = SBP_BAN_MOVING}));
            continue;
        }
        bool to_buffer = tensor->is_trained && !tensor->has_hub;
        add_link(b, t, tap(b, t), own,
                 (passage){.repeated = sbp_has(flow->saved, o) || flow->is_replayed,
                           .gradient = sbp_has(flow->wanted, o) && !to_buffer,
                           .may_ring = sbp_may_ring(b->request, op, o)});
        if (to_buffer)
            add_optimizer(b, t, own);
    }
}

/* What no choice changes: seeding the loss's gradient, and adding up the loss and the norm. */
static void add_constant(sbp_problem_builder *b)
{
    const sbp_device_rates *device = &b->request->cluster.device;
    int64_t each = sbp_cost_pass(device, SBP_PASS_FILL, 1, SBP_FP32) +
                   sbp_cost_pass(device, SBP_PASS_ACCUMULATE, 1, SBP_FP32);
    b->allowed.count = 1;
    int64_t ns =
        sbp_cost_times(each, b->request->accumulation) + sbp_space_totals_route(b->space)->ns;
    b->cost[0] = sbp_weighted_ns(ns, 0, 0, &b->goal->exposure);
    sbp_node_template like;
    fill_template(&like, b);
    add_node(b, &like);
}

void sbp_problem_build(sbp_problem_builder *b)
{
    const sbp_graph *graph = b->graph;
    int most = b->space->most_choices;
    b->templates.arena = b->scratch;
    int interleave = b->goal->interleave ? b->goal->interleave : b->flow.pipeline.interleave;
    b->bubble = (int64_t)SBP_EXPOSURE_PARTS * (b->request->stages - 1) /
                ((b->flow.pipeline.splits_backward ? 3 : interleave) * b->request->accumulation);
    b->allowed.at = SBP_NEW(b->scratch, int, most);
    b->index = SBP_NEW(b->scratch, int, most);
    b->cost = SBP_NEW(b->scratch, int64_t, most);
    b->usage = SBP_NEW(b->scratch, int64_t, most);
    b->station = sbp_alloc(b->scratch, (size_t)graph->tensors.count, sizeof *b->station);
    b->op = SBP_NEW(b->scratch, sbp_node_view, graph->ops.count);
    for (int o = 0; o < graph->ops.count; o++)
        add_op(b, o);
    for (int t = 0; t < graph->tensors.count; t++)
        add_source(b, t); /* those that no op uses */
    if (graph->loss >= 0)
        add_constant(b);
}
