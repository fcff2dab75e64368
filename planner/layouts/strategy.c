#include "planner/layouts/strategy.h"

#include <inttypes.h>
#include <string.h>

#define COMPARED .is_baseline = true, .is_compared = true
#define TENSOR .tensor = 1, .expert_tensor = 1

const sbp_strategy sbp_strategies[] = {
    {.name = "auto", .is_named = true},
    {.name = "data", .is_named = true, COMPARED},
    {.name = "megatron", .is_named = true, COMPARED, .axes = {TENSOR}},
    {.name = "fsdp", .is_named = true, COMPARED, .zero = 3},
    {.name = "random", .is_named = true, .is_random = true},
    {.name = "megatron+sp", COMPARED, .axes = {TENSOR, .sequence = 1}},
    {.name = "context", .is_baseline = true, .axes = {TENSOR, .sequence = 1, .context = 2}},
    {.name = "expert", COMPARED, .axes = {.experts = 1}},
};
const int sbp_strategy_count = SBP_COUNT(sbp_strategies);

const sbp_strategy *sbp_strategy_find(const char *name)
{
    const sbp_strategy *strategy = sbp_strategies;
    while (strcmp(strategy->name, name) != 0)
        strategy++;
    return strategy;
}

int sbp_axes_devices(const sbp_mesh *mesh, unsigned axes)
{
    int devices = 1;
    for (int a = 0; a < mesh->axes; a++)
        devices *= axes & sbp_axis_bit(mesh, a) ? mesh->size[a] : 1;
    return devices;
}

sbp_degrees sbp_degrees_of(const sbp_strategy *strategy, const sbp_mesh *mesh)
{
    const sbp_axis_roles *axes = &strategy->axes;
    unsigned data = ~(axes->tensor | axes->context);
    return (sbp_degrees){.data = sbp_axes_devices(mesh, data),
                         .context = sbp_axes_devices(mesh, axes->context),
                         .tensor = sbp_axes_devices(mesh, axes->tensor),
                         .experts = sbp_axes_devices(mesh, axes->experts),
                         .expert_tensor = sbp_axes_devices(mesh, axes->expert_tensor),
                         .shard = sbp_axes_devices(mesh, data & ~axes->replicas)};
}

/* The context axes that split heads in a zone. */
static unsigned exchanged_in(const sbp_axis_roles *axes, sbp_zone zone)
{
    return zone == SBP_ZONE_RECURRENCE  ? axes->context
           : zone == SBP_ZONE_ATTENTION ? axes->exchanged
                                        : 0;
}

bool sbp_strategy_exchanges(const sbp_strategy *strategy, const sbp_tensor *tensor)
{
    return sbp_is_sparse(&tensor->sparsity) || exchanged_in(&strategy->axes, tensor->zone);
}

/* Where in the model a choice is made. */
typedef struct {
    const sbp_axis_roles *axes;
    sbp_zone zone;
    bool is_in_experts;
} site;

/* How much an axis wants to split dimensions of this role; 0 for not at all. */
static int preference(site at, unsigned axis, sbp_role role)
{
    const sbp_axis_roles *axes = at.axes;
    if (at.is_in_experts && axes->experts & axis)
        return role == SBP_ROLE_EXPERT;
    if (at.is_in_experts ? axes->expert_tensor & axis && role == SBP_ROLE_FEED_FORWARD
                         : axes->tensor & axis && sbp_roles[role].is_tensor_parallel)
        return 2;
    if (exchanged_in(axes, at.zone) & axis)
        return role == SBP_ROLE_HEADS;
    if ((axes->sequence | axes->context) & axis)
        return role == SBP_ROLE_SEQUENCE;
    return role == SBP_ROLE_BATCH && !(axes->tensor & axis);
}

/* The first of the roles that it wants most. */
static int pick(site at, const sbp_mesh *mesh, int axis, const sbp_role *roles, int count)
{
    int picked = SBP_BROADCAST;
    for (int i = 0, most = 0; i < count && mesh->size[axis] > 1; i++) {
        int own = preference(at, sbp_axis_bit(mesh, axis), roles[i]);
        if (own > most) {
            most = own;
            picked = i;
        }
    }
    return picked;
}

/* Scalars that are added up to the loss stay partial, since the step totals the loss anyway. */
static bool adds_losses(const sbp_graph *graph, const sbp_op *op)
{
    const sbp_rule *rule = op->rule;
    if (rule->factors > 0 || !rule->linear_jointly || !rule->linear)
        return false;
    int sum = op->tensor[rule->inputs];
    for (const sbp_op *later = op + 1; later < SBP_END(graph->ops); later++)
        for (int i = 0; i < later->rule->inputs; i++)
            if (later->tensor[i] == sum)
                return adds_losses(graph, later);
    return sum == graph->loss;
}

void sbp_strategy_factors(int factor[SBP_MAX_AXES], const sbp_strategy *strategy,
                          const sbp_graph *graph, const sbp_op *op, const sbp_mesh *mesh)
{
    sbp_role roles[SBP_MAX_FACTORS] = {0};
    const site at = {
        .axes = &strategy->axes, .zone = op->zone, .is_in_experts = sbp_is_experts_op(graph, op)};
    /* A norm over all heads splits something else. A view has no choice. */
    bool avoids_whole = op->def->unit == SBP_UNIT_VECTOR && !op->def->is_view;
    for (int f = 0; f < op->rule->factors; f++)
        if (!avoids_whole || op->rule->factor[f].kind != SBP_FACTOR_WHOLE)
            roles[f] = sbp_graph_factor_role(graph, op, f);
    bool is_partial = !graph->is_imported && adds_losses(graph, op);
    for (int a = 0; a < mesh->axes; a++)
        factor[a] = is_partial && mesh->size[a] > 1 ? SBP_PARTIAL
                                                    : pick(at, mesh, a, roles, op->rule->factors);
    if (graph->is_imported)
        sbp_signature_loosen(factor, op->rule, mesh);
}

bool sbp_strategy_allows(const int factor[SBP_MAX_AXES], const sbp_signature *signature,
                         const sbp_request *request)
{
    for (int a = 0; a < request->mesh.axes; a++)
        if (signature->factor[a] != factor[a] &&
            !(request->graph->is_imported && factor[a] < 0 && signature->factor[a] < 0))
            return false;
    return true;
}

sbp_status sbp_strategy_check(const sbp_strategy *strategy, const sbp_graph *graph, sbp_error *err)
{
    if (strategy->axes.experts && !sbp_graph_experts(graph))
        return SBP_BAD_INPUT(err, "the model has no experts");
    if (!graph->is_imported || !(strategy->zero || strategy->axes.tensor))
        return SBP_OK;
    if (!strategy->axes.tensor && graph->loss >= 0)
        return SBP_OK;
    if (!strategy->axes.tensor)
        return SBP_BAD_INPUT(err,
                             "fsdp needs sbp's own backward pass; use strategy auto or data, or "
                             "set model.training (for a graph that updates itself, model.loss)");
    for (int t = 0; t < graph->tensors.count; t++)
        for (int d = 0; d < graph->tensors.at[t].shape.dims; d++)
            if (sbp_roles[graph->tensors.at[t].role[d]].is_tensor_parallel)
                return SBP_OK;
    return SBP_BAD_INPUT(err, "megatron splits heads, feed-forward units and the vocabulary, and "
                              "this graph names none of them; use strategy auto or data");
}

/* A rank loads whole samples. */
sbp_layout sbp_strategy_layout(const sbp_strategy *strategy, const sbp_tensor *tensor,
                               const sbp_mesh *mesh)
{
    sbp_layout layout = sbp_layout_uniform(mesh, SBP_BROADCAST);
    const site at = {.axes = &strategy->axes,
                     .is_in_experts = tensor->kind == SBP_TENSOR_PARAMETER &&
                                      tensor->role[0] == SBP_ROLE_EXPERT};
    for (int a = 0; a < mesh->axes; a++) {
        int d = pick(at, mesh, a, tensor->role, tensor->shape.dims);
        if (d >= 0 && (tensor->kind != SBP_TENSOR_INPUT || tensor->role[d] != SBP_ROLE_SEQUENCE))
            layout.on[a] = d;
    }
    return layout;
}

/* Most factors may be split unevenly. Not one that counts blocks of a dimension, as heads do. */
static bool counts_blocks(const sbp_rule *rule, int factor)
{
    for (int o = 0; o < rule->operands; o++)
        for (int f = factor + 1; f < rule->factors; f++)
            if (sbp_rule_are_beside(rule, o, factor, f))
                return true;
    return false;
}

static int parts_of(const int factor[SBP_MAX_AXES], const sbp_mesh *mesh, int f)
{
    int parts = 1;
    for (int a = 0; a < mesh->axes; a++)
        parts *= factor[a] == f ? mesh->size[a] : 1;
    return parts;
}

/* The most that can take the place of `parts` in every op that splits this role so, as the
 * key-value heads limit the heads. Its divisors will do as well. */
static int64_t most_parts(const sbp_strategy *strategy, const sbp_graph *graph,
                          const sbp_mesh *mesh, sbp_role role, int parts)
{
    int64_t most = 0;
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++) {
        int factor[SBP_MAX_AXES] = {0};
        sbp_strategy_factors(factor, strategy, graph, op, mesh);
        for (int f = 0; f < op->rule->factors; f++) {
            if (parts_of(factor, mesh, f) != parts || sbp_graph_factor_role(graph, op, f) != role)
                continue;
            if (op->rule->factor[f].kind == SBP_FACTOR_WHOLE)
                return 1;
            if (counts_blocks(op->rule, f))
                most = sbp_gcd(most, op->rule->factor[f].size);
        }
    }
    return most;
}

const char *sbp_strategy_called(const sbp_strategy *strategy, const sbp_request *request)
{
    return request->has_degrees ? "the scheme" : strategy->name;
}

sbp_status sbp_strategy_refuse(const sbp_strategy *strategy, const sbp_request *request,
                               const sbp_op *op, sbp_error *err)
{
    const sbp_graph *graph = request->graph;
    const sbp_mesh *mesh = &request->mesh;
    const char *way_out = request->has_degrees ? "a degree of 1" : "strategy auto";
    int factor[SBP_MAX_AXES] = {0};
    sbp_strategy_factors(factor, strategy, graph, op, mesh);
    for (int f = 0; f < op->rule->factors; f++) {
        int parts = parts_of(factor, mesh, f);
        sbp_role role = sbp_graph_factor_role(graph, op, f);
        int64_t size = op->rule->factor[f].size;
        bool is_indivisible = op->rule->factor[f].kind == SBP_FACTOR_WHOLE ||
                              (size == 1 && counts_blocks(op->rule, f));
        if (parts > 1 && is_indivisible)
            return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                            "%s has too few %s to split over %d devices; use %s", op->name,
                            sbp_roles[role].noun, parts, way_out);
        if (size % parts == 0 || !counts_blocks(op->rule, f))
            continue;
        int64_t most = most_parts(strategy, graph, mesh, role, parts);
        return SBP_FAIL(
            err, SBP_ERR_INFEASIBLE, "%" PRId64 " %s do not split over %d devices; use %s", size,
            sbp_roles[role].noun, parts, most > 1 ? sbp_divisors_text(most, 2).text : way_out);
    }
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s (%s) cannot be split as %s would; use %s",
                    op->name, op->def->name, sbp_strategy_called(strategy, request), way_out);
}
