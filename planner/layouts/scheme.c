/* Each mesh axis gets the role that most of the arithmetic gives it: in the products outside the
 * experts, in attention, and in the experts. The products that do otherwise are the departures. */
#include "planner/layouts/scheme.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_NAMED = 2 };
#define LEAST_STANDARD_SHARE 0.8 /* of the arithmetic */

/* What an op does on an axis. */
typedef enum { SAMPLES, POSITIONS, TENSOR, EXPERTS, WIDTH, NOTHING, USES } use;
typedef enum { DENSE, ATTENTION, ROUTED, PARTS } part;

static const char *const use_words[USES] = {"samples", "positions", "heads or units",
                                            "experts", "the width", "nothing"};

typedef struct {
    sbp_arena *arena;
    const sbp_graph *graph;
    const sbp_mesh *mesh;
    const sbp_layouts *layouts;
    bool has_products; /* else every op counts */
} reading;

static use use_of(const reading *r, const sbp_op *op, int factor)
{
    if (factor < 0)
        return NOTHING;
    sbp_role role = sbp_graph_factor_role(r->graph, op, factor);
    if (sbp_roles[role].is_tensor_parallel || (op->zone && role == SBP_ROLE_NONE))
        return TENSOR;
    return role == SBP_ROLE_BATCH      ? SAMPLES
           : role == SBP_ROLE_SEQUENCE ? POSITIONS
           : role == SBP_ROLE_EXPERT   ? EXPERTS
                                       : WIDTH;
}

static part part_of(const reading *r, const sbp_op *op)
{
    return sbp_is_experts_op(r->graph, op) ? ROUTED : op->zone ? ATTENTION : DENSE;
}

/* 0 for an op that has no say. */
static double weight_of(const reading *r, const sbp_op *op)
{
    if (r->has_products && op->def->unit == SBP_UNIT_VECTOR)
        return 0;
    return sbp_graph_op_flops(r->graph, op, op->rule->shape);
}

/* USES if no op has a say. */
static use commonest(const double votes[USES])
{
    use most = SAMPLES;
    for (use u = SAMPLES; u < USES; u++)
        if (votes[u] > votes[most])
            most = u;
    return votes[most] > 0 ? most : USES;
}

static void read_axis(sbp_axis_roles *axes, const reading *r, int axis)
{
    double votes[PARTS][USES] = {0};
    double norms[2] = {0}; /* that split something, and that do not */
    for (int o = 0; o < r->graph->ops.count; o++) {
        const sbp_op *op = &r->graph->ops.at[o];
        use own = use_of(r, op, r->layouts->op[o].factor[axis]);
        votes[part_of(r, op)][own] += weight_of(r, op);
        if (op->def->unit == SBP_UNIT_VECTOR && own != TENSOR && part_of(r, op) == DENSE)
            norms[own == NOTHING] += sbp_graph_op_flops(r->graph, op, op->rule->shape);
    }
    unsigned bit = sbp_axis_bit(r->mesh, axis);
    const double *dense = votes[DENSE];
    use attention = commonest(votes[ATTENTION]);
    if (dense[TENSOR] > dense[SAMPLES] + dense[POSITIONS]) {
        axes->tensor |= bit;
        axes->sequence |= norms[0] > norms[1] ? bit : 0;
    } else if (attention == USES ? dense[POSITIONS] > dense[SAMPLES]
                                 : attention == POSITIONS || attention == TENSOR) {
        axes->context |= bit;
        axes->exchanged |= attention == TENSOR ? bit : 0;
    }
    axes->experts |= commonest(votes[ROUTED]) == EXPERTS ? bit : 0;
    axes->expert_tensor |= commonest(votes[ROUTED]) == TENSOR ? bit : 0;
}

/* Ops of one name in any layer that depart in the same way. */
typedef struct {
    const char *name;
    int axis, count;
    use own, usual;
    double flops;
} departure;

typedef SBP_LIST(departure *) departures;

/* Outside attention, a token is a token, whichever dimension it is counted along. */
static bool are_alike(const sbp_op *op, use a, use b)
{
    return a == b || (!op->zone && a <= POSITIONS && b <= POSITIONS);
}

/* Returns whether the op departs. */
static bool note_departure(departures *all, sbp_map *known, const reading *r,
                           const sbp_strategy *standard, int index)
{
    const sbp_op *op = &r->graph->ops.at[index];
    int factor[SBP_MAX_AXES];
    sbp_strategy_factors(factor, standard, r->graph, op, r->mesh);
    for (int a = 0; a < r->mesh->axes; a++) {
        const departure found = {.axis = a,
                                 .own = use_of(r, op, r->layouts->op[index].factor[a]),
                                 .usual = use_of(r, op, factor[a])};
        if (are_alike(op, found.own, found.usual))
            continue;
        const char *name = sbp_name_in_any_layer(r->arena, op->name);
        void **slot = sbp_name_slot(known, sbp_print(r->arena, "%s %d %d", name, a, found.own));
        if (!*slot)
            *slot = *SBP_PUSH(r->arena, *all) = sbp_copy(r->arena, &found, sizeof found);
        departure *same = *slot;
        same->name = same->count++ ? name : op->name;
        same->flops += weight_of(r, op);
        return true;
    }
    return false;
}

static void name_departures(sbp_scheme *scheme, sbp_arena *arena, departures all)
{
    for (int i = 0; i < all.count && i < MOST_NAMED; i++) {
        int most = i;
        for (int j = i; j < all.count; j++)
            most = all.at[j]->flops > all.at[most]->flops ? j : most;
        const departure *d = all.at[most];
        all.at[most] = all.at[i];
        sbp_text layers = d->count > 1 ? sbp_text_of(" (%d ops)", d->count) : (sbp_text){0};
        *SBP_PUSH(arena, scheme->departures) = sbp_print(
            arena, "%s%s splits %s on axis %d, not %s", d->name, layers.text, use_words[d->own],
            d->axis, d->usual == NOTHING ? "replicated" : use_words[d->usual]);
    }
    if (all.count > MOST_NAMED)
        *SBP_PUSH(arena, scheme->departures) = sbp_print(
            arena, "%d more kind%s of op %s split otherwise", all.count - MOST_NAMED,
            all.count > MOST_NAMED + 1 ? "s" : "", all.count > MOST_NAMED + 1 ? "are" : "is");
}

/* An embedding does, and an op that makes routed rows of tokens. */
static bool decides_traffic(const reading *r, const sbp_op *op)
{
    const sbp_tensor *tensors = r->graph->tensors.at;
    return (op->def->gathered_inputs && op->def->index_inputs) ||
           (!op->def->sparsity && !sbp_is_sparse(&tensors[op->tensor[0]].sparsity) &&
            sbp_is_sparse(&tensors[op->tensor[op->rule->inputs]].sparsity));
}

static void compare_ops(sbp_scheme *scheme, sbp_arena *arena, const reading *r)
{
    const sbp_strategy standard = {.is_baseline = true, .axes = scheme->axes};
    sbp_map known = {.arena = r->arena};
    departures all = {0};
    double total = 0;
    double departing = 0;
    for (int o = 0; o < r->graph->ops.count; o++) {
        const sbp_op *op = &r->graph->ops.at[o];
        double weight = weight_of(r, op);
        total += weight;
        if ((weight > 0 || decides_traffic(r, op)) && note_departure(&all, &known, r, &standard, o))
            departing += weight;
    }
    scheme->is_standard = total - departing >= LEAST_STANDARD_SHARE * total;
    name_departures(scheme, arena, all);
}

/* Whether a set of axes lies outside another that is usually outside it. */
static bool is_outside(const sbp_mesh *mesh, unsigned set, unsigned outer)
{
    bool has_met = false;
    for (int a = 0; a < mesh->axes; a++) {
        unsigned bit = mesh->size[a] > 1 ? sbp_axis_bit(mesh, a) : 0;
        if (has_met && outer & bit)
            return true;
        has_met |= set & bit;
    }
    return false;
}

static void compare_order(sbp_scheme *scheme, sbp_arena *arena, const sbp_mesh *mesh)
{
    const sbp_axis_roles *axes = &scheme->axes;
    const struct {
        const char *name;
        unsigned set, outer;
    } rows[] = {{"TP", axes->tensor, ~axes->tensor},
                {"CP", axes->context, ~(axes->tensor | axes->context)},
                {"ETP", axes->expert_tensor, ~axes->expert_tensor},
                {"EP", axes->experts, ~(axes->experts | axes->expert_tensor)}};
    for (int i = 0; i < SBP_COUNT(rows); i++)
        if (is_outside(mesh, rows[i].set, rows[i].outer))
            *SBP_PUSH(arena, scheme->departures) =
                sbp_print(arena, "%s runs across ranks that are not neighbours", rows[i].name);
}

sbp_scheme sbp_scheme_of(sbp_arena *arena, const sbp_request *request, const sbp_layouts *layouts,
                         const sbp_strategy *strategy, int zero)
{
    const sbp_graph *graph = request->graph;
    const sbp_mesh *mesh = &request->mesh;
    reading r = {.arena = sbp_arena_child(arena), .graph = graph, .mesh = mesh, .layouts = layouts};
    sbp_scheme scheme = {.axes = strategy->axes,
                         .stages = request->stages,
                         .zero = sbp_strategy_zero(strategy, zero),
                         .has_experts = sbp_graph_experts(graph),
                         .has_ring = request->has_ring};
    for (int o = 0; o < graph->ops.count; o++)
        r.has_products |= graph->ops.at[o].def->unit != SBP_UNIT_VECTOR;
    for (int a = 0; a < mesh->axes && !strategy->is_baseline; a++)
        if (mesh->size[a] > 1)
            read_axis(&scheme.axes, &r, a);
    if (!scheme.has_experts)
        scheme.axes.expert_tensor = 0;
    compare_ops(&scheme, arena, &r);
    compare_order(&scheme, arena, mesh);
    sbp_scheme_read_sharding(&scheme, arena, request, layouts,
                             strategy->is_baseline && scheme.zero != SBP_AUTO);
    scheme.degrees = sbp_degrees_of(&(sbp_strategy){.axes = scheme.axes}, mesh);
    if (scheme.degrees.shard * scheme.degrees.context == 1 || !scheme.zero) {
        scheme.degrees.shard = 1;
        scheme.zero = 0;
    }
    scheme.micro_batch = (sbp_graph_samples(graph) + scheme.degrees.data - 1) / scheme.degrees.data;
    if (sbp_graph_samples(graph) % scheme.degrees.data)
        *SBP_PUSH(arena, scheme.departures) = sbp_print(
            arena, "the samples do not divide: %" PRId64 " of the %d replicas get %" PRId64,
            scheme.degrees.data - sbp_graph_samples(graph) % scheme.degrees.data,
            scheme.degrees.data, scheme.micro_batch - 1);
    scheme.is_sequence_parallel = sbp_axes_devices(mesh, scheme.axes.sequence) > 1;
    scheme.exchanged = sbp_axes_devices(mesh, scheme.axes.exchanged);
    for (int layer = 0; layer < graph->layers; layer++)
        scheme.checkpointed[layouts->flow.recompute[layer]]++;
    sbp_arena_free(r.arena);
    return scheme;
}

const char *sbp_scheme_context(const sbp_scheme *scheme)
{
    if (scheme->degrees.context == 1)
        return NULL;
    return sbp_context_names[scheme->exchanged == scheme->degrees.context ? SBP_CONTEXT_ALL_TO_ALL
                             : scheme->has_ring                           ? SBP_CONTEXT_RING
                                                                          : SBP_CONTEXT_ALL_GATHER];
}

/* Returns whether it has a degree to add. */
static bool add_degree(sbp_text *text, const char *separator, const char *name, int degree)
{
    if (degree > 1)
        sbp_text_add(text, "%s%s %d", text->text[0] ? separator : "", name, degree);
    return degree > 1;
}

static void add_degrees(sbp_text *text, const sbp_scheme *scheme)
{
    const sbp_degrees *d = &scheme->degrees;
    const char *gathering = scheme->has_ring ? "ring" : "all-gather";
    int sharded = scheme->zero == 3 ? d->shard : 1;
    add_degree(text, " x ", "FSDP", sharded);
    add_degree(text, " x ", "DP", d->data / sharded);
    if (add_degree(text, " x ", "CP", d->context)) {
        if (scheme->exchanged > 1 && scheme->exchanged < d->context)
            sbp_text_add(text, " (%s %d x all-to-all %d)", gathering,
                         d->context / scheme->exchanged, scheme->exchanged);
        else
            sbp_text_add(text, " (%s)", scheme->exchanged > 1 ? "all-to-all" : gathering);
    }
    if (add_degree(text, " x ", "TP", d->tensor) && scheme->is_sequence_parallel)
        sbp_text_add(text, " with SP");
    add_degree(text, " x ", "PP", scheme->stages);
    if (!text->text[0])
        sbp_text_add(text, "DP 1");
    add_degree(text, ", ", "EP", d->experts);
    if (scheme->has_experts && d->tensor * d->expert_tensor > 1)
        sbp_text_add(text, "%sETP %d", d->experts > 1 ? " x " : ", ", d->expert_tensor);
    if (scheme->zero && sharded == 1)
        sbp_text_add(text, ", ZeRO %d", scheme->zero);
    if (scheme->zero && sharded == 1 && d->shard < d->data)
        sbp_text_add(text, " over %d", d->shard * d->context);
}

sbp_text sbp_scheme_text(const sbp_scheme *scheme)
{
    int full = scheme->checkpointed[SBP_RECOMPUTE_FULL];
    int selective = scheme->checkpointed[SBP_RECOMPUTE_SELECTIVE];
    sbp_text text = {0};
    add_degrees(&text, scheme);
    if (scheme->micro_batch)
        sbp_text_add(&text, ", micro-batch %" PRId64, scheme->micro_batch);
    if (full)
        sbp_text_add(&text, ", %d layer%s checkpointed", full, full == 1 ? "" : "s");
    if (selective && full)
        sbp_text_add(&text, " and %d selectively", selective);
    else if (selective)
        sbp_text_add(&text, ", %d layer%s checkpointed selectively", selective,
                     selective == 1 ? "" : "s");
    return text;
}
