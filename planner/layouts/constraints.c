#include "planner/layouts/constraints.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

const char *const sbp_strategy_names[] = {"auto", "data", "megatron", "fsdp", "random", NULL};

const char *sbp_strategy_name(sbp_strategy strategy)
{
    return strategy == SBP_STRATEGY_SEQUENCE  ? "megatron+sp"
           : strategy == SBP_STRATEGY_CONTEXT ? "context"
                                              : sbp_strategy_names[strategy];
}

static sbp_status pin(sbp_tensor_rules *rules, const sbp_constraint *constraint,
                      const sbp_tensor *tensor, const sbp_mesh *mesh, sbp_error *err)
{
    rules->pin = constraint;
    SBP_TRY(sbp_layout_adopt(&rules->layout, &constraint->layout, &tensor->shape, mesh, err));
    if (tensor->kind != SBP_TENSOR_ACTIVATION && sbp_layout_is_partial(&rules->layout))
        return SBP_BAD_INPUT(err, "%s cannot be stored as %s; use S or B on every axis",
                             tensor->kind == SBP_TENSOR_INPUT ? "an input" : "a parameter",
                             sbp_layout_text(&rules->layout).text);
    return SBP_OK;
}

/* The nearest ending of a name that has as many parts as the glob has after its leading stars. */
static sbp_text nearest_glob(const sbp_graph *graph, const char *glob)
{
    sbp_nearest nearest = {.typed = glob + strspn(glob, "*.")};
    int dots = 0;
    for (const char *c = nearest.typed; *c; c++)
        dots += *c == '.';
    bool whole = false;
    for (int t = 0; t < graph->tensors.count; t++) {
        const char *name = graph->tensors.at[t].name;
        const char *ending = name + strlen(name);
        for (int left = dots; ending > name && (ending[-1] != '.' || left-- > 0);)
            ending--;
        sbp_nearest_offer(&nearest, ending);
        whole = nearest.best == ending ? ending == name : whole;
    }
    sbp_text text = {0};
    sbp_text_add(&text, "%s", whole ? "" : "*.");
    for (const char *c = nearest.best; c && *c; c++)
        sbp_text_add(&text, "%s%c", strchr("*?[\\", *c) ? "\\" : "", *c);
    return text;
}

static sbp_status match(sbp_tensor_rules *rules, const sbp_constraint *constraint,
                        const sbp_request *request, sbp_error *err)
{
    const sbp_graph *graph = request->graph;
    bool matched = false;
    bool is_name = !strpbrk(constraint->glob, "*?[\\"); /* which needs no scan */
    int first = is_name ? (int)sbp_max(0, sbp_graph_find(graph, constraint->glob)) : 0;
    for (int t = first; t < graph->tensors.count && (t == first || !is_name); t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        if (fnmatch(constraint->glob, tensor->name, 0) != 0)
            continue;
        matched = true;
        if (constraint->no_reshard)
            rules[t].no_reshard = constraint;
        else
            SBP_TRY(sbp_error_at(tensor->name,
                                 pin(&rules[t], constraint, tensor, &request->mesh, err), err));
    }
    if (!matched)
        return SBP_BAD_INPUT(err,
                             "\"%s\" matches no tensor; a glob must match a whole name, such as %s",
                             constraint->glob, nearest_glob(graph, constraint->glob).text);
    return SBP_OK;
}

sbp_status sbp_constraints_match(sbp_tensor_rules **out, sbp_arena *arena,
                                 const sbp_request *request, sbp_error *err)
{
    *out = SBP_NEW(arena, sbp_tensor_rules, request->graph->tensors.count);
    for (int c = 0; c < request->constraints.count; c++) {
        const sbp_constraint *constraint = &request->constraints.at[c];
        SBP_TRY(sbp_error_at(constraint->where, match(*out, constraint, request, err), err));
    }
    return SBP_OK;
}

/* How much `strategy` wants to split dimensions of this role along `axis`; 0 for not at all. */
static int preference(sbp_strategy strategy, const sbp_mesh *mesh, int axis, sbp_role role)
{
    bool has_sequence = strategy == SBP_STRATEGY_SEQUENCE || strategy == SBP_STRATEGY_CONTEXT;
    if (mesh->size[axis] == 1)
        return 0;
    if ((has_sequence || strategy == SBP_STRATEGY_MEGATRON) && axis == mesh->axes - 1)
        return role == SBP_ROLE_HEADS || role == SBP_ROLE_FEED_FORWARD ||
                       role == SBP_ROLE_VOCABULARY
                   ? 2
                   : has_sequence && role == SBP_ROLE_SEQUENCE;
    return role == (strategy == SBP_STRATEGY_CONTEXT && axis == mesh->axes - 2 ? SBP_ROLE_SEQUENCE
                                                                               : SBP_ROLE_BATCH);
}

/* The first of the roles that it wants most. */
static int pick(sbp_strategy strategy, const sbp_mesh *mesh, int axis, const sbp_role *roles,
                int count)
{
    int picked = SBP_BROADCAST;
    for (int i = 0, most = 0; i < count; i++)
        if (preference(strategy, mesh, axis, roles[i]) > most) {
            most = preference(strategy, mesh, axis, roles[i]);
            picked = i;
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

void sbp_strategy_factors(int factor[SBP_MAX_AXES], sbp_strategy strategy, const sbp_graph *graph,
                          const sbp_op *op, const sbp_mesh *mesh)
{
    sbp_role roles[SBP_MAX_FACTORS] = {0};
    for (int f = 0; f < op->rule->factors; f++)
        roles[f] = sbp_graph_factor_role(graph, op, f);
    bool is_partial = !graph->is_imported && adds_losses(graph, op);
    for (int a = 0; a < mesh->axes; a++)
        factor[a] = is_partial && mesh->size[a] > 1
                        ? SBP_PARTIAL
                        : pick(strategy, mesh, a, roles, op->rule->factors);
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

sbp_status sbp_strategy_check(sbp_strategy strategy, const sbp_graph *graph, sbp_error *err)
{
    if (!graph->is_imported || !sbp_strategy_is_by_hand(strategy) || strategy == SBP_STRATEGY_DATA)
        return SBP_OK;
    if (strategy == SBP_STRATEGY_FSDP)
        return graph->loss >= 0
                   ? SBP_OK
                   : SBP_BAD_INPUT(
                         err, "fsdp needs sbp's own backward pass; use strategy auto or data, or "
                              "set model.training (for a graph that updates itself, model.loss)");
    for (int t = 0; t < graph->tensors.count; t++)
        for (int d = 0; d < graph->tensors.at[t].shape.dims; d++)
            if (graph->tensors.at[t].role[d] >= SBP_ROLE_HEADS)
                return SBP_OK;
    return SBP_BAD_INPUT(err, "megatron splits heads, feed-forward units and the vocabulary, and "
                              "this graph names none of them; use strategy auto or data");
}

/* A rank loads whole samples. */
sbp_layout sbp_strategy_layout(sbp_strategy strategy, const sbp_tensor *tensor,
                               const sbp_mesh *mesh)
{
    sbp_layout layout = sbp_layout_uniform(mesh, SBP_BROADCAST);
    for (int a = 0; a < mesh->axes; a++) {
        int d = pick(strategy, mesh, a, tensor->role, tensor->shape.dims);
        if (d >= 0 && (tensor->kind != SBP_TENSOR_INPUT || tensor->role[d] != SBP_ROLE_SEQUENCE))
            layout.on[a] = d;
    }
    return layout;
}

/* Most factors may be split unevenly. One that counts blocks of a dimension, as heads do, may not.
 */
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

/* The most parts into which every op can split what has this role, as the key-value heads limit the
 * heads. Its divisors will do as well. */
static int64_t most_parts(sbp_strategy strategy, const sbp_graph *graph, const sbp_mesh *mesh,
                          sbp_role role)
{
    int64_t most = 0;
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++) {
        int factor[SBP_MAX_AXES] = {0};
        sbp_strategy_factors(factor, strategy, graph, op, mesh);
        for (int f = 0; f < op->rule->factors; f++) {
            if (parts_of(factor, mesh, f) == 1 || sbp_graph_factor_role(graph, op, f) != role)
                continue;
            if (op->rule->factor[f].kind == SBP_FACTOR_WHOLE)
                return 1;
            if (counts_blocks(op->rule, f))
                most = sbp_gcd(most, op->rule->factor[f].size);
        }
    }
    return most;
}

sbp_status sbp_strategy_refuse(sbp_strategy strategy, const sbp_graph *graph, const sbp_op *op,
                               const sbp_mesh *mesh, sbp_error *err)
{
    static const char *const nouns[] = {"elements",           "samples", "positions", "heads",
                                        "feed-forward units", "tokens"};
    int factor[SBP_MAX_AXES] = {0};
    sbp_strategy_factors(factor, strategy, graph, op, mesh);
    for (int f = 0; f < op->rule->factors; f++) {
        int parts = parts_of(factor, mesh, f);
        sbp_role role = sbp_graph_factor_role(graph, op, f);
        int64_t size = op->rule->factor[f].size;
        if (parts > 1 && op->rule->factor[f].kind == SBP_FACTOR_WHOLE)
            return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                            "%s has too few %s to split over %d devices; use strategy auto",
                            op->name, nouns[role], parts);
        if (size % parts == 0 || !counts_blocks(op->rule, f))
            continue;
        int64_t most = most_parts(strategy, graph, mesh, role);
        return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                        "%" PRId64 " %s do not split over %d devices; use %s", size, nouns[role],
                        parts, most > 1 ? sbp_divisors_text(most, 2).text : "strategy auto");
    }
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "%s (%s) cannot be split as %s would; use strategy auto", op->name,
                    op->def->name, sbp_strategy_name(strategy));
}
