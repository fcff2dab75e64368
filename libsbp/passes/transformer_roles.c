/* Finds the roles that a built-in model would declare. Dimensions that some op splits together are
 * a class, and a class takes its role from an op that shows what it counts. */
#include <string.h>

#include "libsbp/passes/passes.h"

typedef struct {
    int parent; /* the rest is of a class's first dimension only */
    sbp_role role;
    int layer; /* of its ops, plus 2; or -1 if they lie in several */
    bool is_whole, is_activated, is_made, is_summed; /* the last two by a product with a weight */
} dimension;

typedef struct {
    sbp_graph *graph;
    dimension *all;
} role_finder;

static dimension *class_of(const role_finder *f, int tensor, int dim)
{
    int at = tensor * SBP_MAX_DIMS + dim;
    while (f->all[at].parent != at)
        at = f->all[at].parent = f->all[f->all[at].parent].parent;
    return &f->all[at];
}

/* NULL for a factor that leads no dimension, or has one element, since that matches any other. */
static dimension *join_factor(const role_finder *f, const sbp_op *op, int factor)
{
    const sbp_factor *own = &op->rule->factor[factor];
    dimension *first = NULL;
    for (int o = 0; o < op->rule->operands && own->size > 1; o++) {
        if (!sbp_rule_leads(op->rule, o, factor))
            continue;
        dimension *next = class_of(f, op->tensor[o], own->dim[o]);
        first = first ? first : next;
        next->parent = first->parent;
    }
    return first;
}

static void note_use(dimension *class, const sbp_graph *graph, const sbp_op *op,
                     const sbp_factor *factor)
{
    const sbp_rule *rule = op->rule;
    bool is_weights = op->def->unit == SBP_UNIT_MATMUL && rule->inputs == 2 &&
                      factor->dim[1] >= 0 &&
                      graph->tensors.at[op->tensor[1]].kind == SBP_TENSOR_PARAMETER;
    class->layer = !class->layer || class->layer == op->layer + 2 ? op->layer + 2 : -1;
    class->is_whole |= factor->kind == SBP_FACTOR_WHOLE;
    class->is_activated |= !rule->linear && !op->def->passes_gradient;
    class->is_made |= is_weights && factor->dim[0] < 0;
    class->is_summed |= is_weights && factor->kind == SBP_FACTOR_SUMMED;
}

static void name(const role_finder *f, int tensor, int dim, sbp_role role)
{
    dimension *class = class_of(f, tensor, dim);
    class->role = class->role ? class->role : role;
}

static void name_by_op(const role_finder *f, sbp_op *op)
{
    const sbp_tensor *first = &f->graph->tensors.at[op->tensor[0]];
    if (strcmp(op->def->name, "row_max") == 0)
        name(f, op->tensor[0], first->shape.dims - 1, SBP_ROLE_VOCABULARY);
    if (op->def->unit != SBP_UNIT_ATTENTION)
        return;
    op->zone = SBP_ZONE_ATTENTION;
    for (int o = 0; o < op->rule->operands; o++)
        f->graph->tensors.at[op->tensor[o]].zone = SBP_ZONE_ATTENTION;
    for (int i = 0; i < 3; i++) {
        name(f, op->tensor[i], 1, SBP_ROLE_SEQUENCE);
        name(f, op->tensor[i], 2, SBP_ROLE_HEADS);
    }
}

/* Those that are as long as the head's. */
static void name_tables(const role_finder *f)
{
    const sbp_graph *graph = f->graph;
    int64_t tokens = 0;
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        if (strcmp(op->def->name, "row_max") == 0)
            tokens = op->rule->shape[0].extent[op->rule->shape[0].dims - 1];
    for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        if (strcmp(op->def->name, "embedding") == 0 && op->rule->shape[1].extent[0] == tokens)
            name(f, op->tensor[1], 0, SBP_ROLE_VOCABULARY);
}

static sbp_role role_of(const dimension *class)
{
    bool has_units = class->layer > 1 && !class->is_whole && class->is_activated &&
                     class->is_made && class->is_summed;
    return class->role ? class->role : has_units ? SBP_ROLE_FEED_FORWARD : SBP_ROLE_NONE;
}

static void give_roles(const role_finder *f, int t)
{
    sbp_tensor *tensor = &f->graph->tensors.at[t];
    for (int d = 0; d < tensor->shape.dims; d++) {
        sbp_role role = role_of(class_of(f, t, d));
        bool is_of_data = role == SBP_ROLE_BATCH || role == SBP_ROLE_SEQUENCE;
        if (!tensor->role[d] && !(is_of_data && tensor->kind == SBP_TENSOR_PARAMETER))
            tensor->role[d] = role;
    }
}

void sbp_graph_find_roles(sbp_graph *graph)
{
    sbp_arena *scratch = sbp_arena_child(graph->arena);
    int count = graph->tensors.count * SBP_MAX_DIMS;
    const role_finder f = {.graph = graph, .all = SBP_NEW(scratch, dimension, count)};
    for (int i = 0; i < count; i++)
        f.all[i].parent = i;
    for (int pass = 0; pass < 2; pass++)
        for (const sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
            for (int factor = 0; factor < op->rule->factors; factor++) {
                dimension *class = join_factor(&f, op, factor);
                if (class && pass == 1)
                    note_use(class, graph, op, &op->rule->factor[factor]);
            }
    for (int t = 0; t < graph->tensors.count; t++)
        for (int d = 0; d < graph->tensors.at[t].shape.dims; d++)
            name(&f, t, d, graph->tensors.at[t].role[d]);
    for (sbp_op *op = graph->ops.at; op < SBP_END(graph->ops); op++)
        name_by_op(&f, op);
    name_tables(&f);
    for (int t = 0; t < graph->tensors.count; t++)
        give_roles(&f, t);
    sbp_arena_free(scratch);
}
