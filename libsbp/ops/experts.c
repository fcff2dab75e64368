/* A mixture of experts. The ops have their dense meaning, in which every expert has a row for every
 * token, and the rows that routing did not choose count for nothing. So no token is dropped, and no
 * result depends on a layout. Only the chosen rows are stored, moved and computed (sparsity.h). */
#include <inttypes.h>

#include "libsbp/ops/attributes.h"
#include "libsbp/ops/families.h"

/* One token, before a router. */
typedef struct {
    const double *logit, *bias; /* which may be NULL */
    int64_t experts, groups, top_groups, top_k;
    bool by_sigmoid;
} token;

static double affinity(const token *t, int64_t expert)
{
    if (t->by_sigmoid)
        return 1 / (1 + exp(-t->logit[expert]));
    double total = 0;
    for (int64_t e = 0; e < t->experts; e++)
        total += exp(t->logit[e] - t->logit[expert]);
    return 1 / total;
}

/* The bias steers the choice, and not the weights. */
static double merit(const token *t, int64_t expert)
{
    return affinity(t, expert) + (t->bias ? t->bias[expert] : 0);
}

/* That of its best expert, as in DeepSeek V2; under a sigmoid of its best two, as in V3. */
static double group_merit(const token *t, int64_t group)
{
    int64_t size = t->experts / t->groups;
    double best = -INFINITY;
    double second = -INFINITY;
    for (int64_t e = group * size; e < (group + 1) * size; e++) {
        second = fmax(second, fmin(best, merit(t, e)));
        best = fmax(best, merit(t, e));
    }
    return t->by_sigmoid && size > 1 ? best + second : best;
}

typedef double measure(const token *t, int64_t index);

/* Ties go to the lower index. */
static bool is_among_best(const token *t, measure *of, int64_t index, int64_t count, int64_t best)
{
    double own = of(t, index);
    int64_t better = 0;
    for (int64_t i = 0; i < count; i++)
        better += i < index ? of(t, i) >= own : of(t, i) > own;
    return better < best;
}

static double merit_in_open_group(const token *t, int64_t expert)
{
    int64_t group = expert / (t->experts / t->groups);
    return is_among_best(t, group_merit, group, t->groups, t->top_groups) ? merit(t, expert)
                                                                          : -INFINITY;
}

static bool is_chosen(const token *t, int64_t expert)
{
    return is_among_best(t, merit_in_open_group, expert, t->experts, t->top_k);
}

/* logits, and maybe a bias -> the gates, which are 0 for the experts not chosen; and the mask */
static void route(const sbp_call *call)
{
    const double *attr = call->attr;
    token t = {.bias = call->inputs > 1 ? sbp_values(call, 1) : NULL,
               .experts = sbp_extent(call, 0, -1),
               .groups = (int64_t)attr[SBP_ROUTE_GROUPS],
               .top_groups = (int64_t)attr[SBP_ROUTE_TOP_GROUPS],
               .top_k = (int64_t)attr[SBP_ROUTE_TOP_K],
               .by_sigmoid = attr[SBP_ROUTE_SCORING] == SBP_BY_SIGMOID};
    for (int64_t first = 0; first < sbp_elements(call, 0); first += t.experts) {
        double *gate = sbp_values(call, call->inputs) + first;
        double *mask = sbp_values(call, call->inputs + 1) + first;
        double total = 0;
        t.logit = sbp_values(call, 0) + first;
        for (int64_t e = 0; e < t.experts; e++) {
            mask[e] = is_chosen(&t, e);
            gate[e] = mask[e] * affinity(&t, e);
            total += gate[e];
        }
        for (int64_t e = 0; e < t.experts; e++)
            gate[e] *= attr[SBP_ROUTE_SCALE] / (attr[SBP_ROUTE_NORMALIZE] != 0 ? total : 1);
    }
}

SBP_BINDER(bind_route)
{
    SBP_TRY(sbp_rule_bind(rule, text, to, err));
    int64_t experts = rule->shape[0].extent[rule->shape[0].dims - 1];
    int64_t groups = (int64_t)attr[SBP_ROUTE_GROUPS];
    if (experts % groups != 0 || attr[SBP_ROUTE_TOP_GROUPS] > attr[SBP_ROUTE_GROUPS])
        return SBP_BAD_INPUT(err,
                             "%" PRId64 " experts do not make %" PRId64
                             " equal groups, of which %.0f are chosen",
                             experts, groups, attr[SBP_ROUTE_TOP_GROUPS]);
    int64_t open = experts / groups * (int64_t)attr[SBP_ROUTE_TOP_GROUPS];
    if (attr[SBP_ROUTE_TOP_K] > (double)open)
        return SBP_BAD_INPUT(err, "top_k is %.0f, and a token can choose among %" PRId64 " experts",
                             attr[SBP_ROUTE_TOP_K], open);
    return SBP_OK;
}

static sbp_sparsity routed(const sbp_rule *rule, const double *attr)
{
    int dim = rule->shape[0].dims - 1;
    return (sbp_sparsity){.dim = dim,
                          .density =
                              floor(attr[SBP_ROUTE_TOP_K]) / (double)rule->shape[0].extent[dim],
                          .imbalance = attr[SBP_ROUTE_IMBALANCE]};
}

/* the experts that a token chose (..., k), and their weights -> as route gives them */
static void spread(const sbp_call *call)
{
    int64_t chosen = sbp_extent(call, 0, -1);
    int64_t experts = sbp_extent(call, 2, -1);
    sbp_view_fill(&call->operand[2], 0);
    sbp_view_fill(&call->operand[3], 0);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++) {
        double expert = sbp_values(call, 0)[i];
        if (expert < 0 || expert >= (double)experts)
            continue;
        sbp_values(call, 2)[i / chosen * experts + (int64_t)expert] += sbp_values(call, 1)[i];
        sbp_values(call, 3)[i / chosen * experts + (int64_t)expert] = 1;
    }
}

SBP_BINDER(bind_spread)
{
    sbp_shape gates = rule->shape[0];
    gates.extent[sbp_max(0, gates.dims - 1)] = (int64_t)attr[0];
    return sbp_rule_bind(rule, text, &gates, err);
}

static sbp_sparsity as_chosen(const sbp_rule *rule, const double *attr)
{
    int dim = rule->shape[0].dims - 1;
    return (sbp_sparsity){.dim = dim,
                          .density = fmin(1, (double)rule->shape[0].extent[dim] / floor(attr[0])),
                          .imbalance = attr[1]};
}

/* rows (..., m), gates or mask (..., e) -> (..., e, m) */
static void dispatch(const sbp_call *call)
{
    int64_t m = sbp_extent(call, 0, -1);
    int64_t e = sbp_extent(call, 1, -1);
    for (int64_t i = 0; i < sbp_elements(call, 2); i++)
        sbp_values(call, 2)[i] =
            sbp_values(call, 0)[i / m / e * m + i % m] * sbp_values(call, 1)[i / m];
}

/* rows (..., e, m), gates or mask (..., e) -> (..., m) */
static void combine(const sbp_call *call)
{
    int64_t m = sbp_extent(call, 0, -1);
    int64_t e = sbp_extent(call, 1, -1);
    sbp_view_fill(&call->operand[2], 0);
    for (int64_t i = 0; i < sbp_elements(call, 0); i++)
        sbp_values(call, 2)[i / m / e * m + i % m] +=
            sbp_values(call, 0)[i] * sbp_values(call, 1)[i / m];
}

/* A grouped product: (..., e, k) x (e, n, k), or transposed (e, k, n). */
static void expert_linear(const sbp_call *call)
{
    int64_t e = sbp_extent(call, 1, 0);
    int64_t k = sbp_extent(call, 0, -1);
    int64_t n = sbp_extent(call, 2, -1);
    for (int64_t i = 0; i < sbp_elements(call, 2); i++) {
        const double *row = sbp_values(call, 0) + i / n * k;
        const double *weight = sbp_values(call, 1) + i / n % e * n * k;
        double sum = 0;
        for (int64_t j = 0; j < k; j++)
            sum += row[j] * weight[call->attr[0] != 0 ? j * n + i % n : i % n * k + j];
        sbp_values(call, 2)[i] = sum;
    }
}

SBP_BINDER(bind_expert_linear)
{
    static const sbp_rule_text turned = {.text = "...ek,ekn->...en", .summed = "k"};
    return sbp_rule_bind(rule, attr[0] != 0 ? &turned : text, to, err);
}

static double expert_flops(const sbp_shape *local, const double *attr)
{
    (void)attr;
    return 2.0 * (double)sbp_shape_elements(&local[2]) * (double)local[0].extent[local[0].dims - 1];
}

/* logits, segments -> for each sample, how many tokens chose each expert, and the sum of the
 * probabilities that they gave it. Padding counts for neither. */
static void routing_load(const sbp_call *call)
{
    int64_t positions = sbp_extent(call, 0, 1);
    token t = {.experts = sbp_extent(call, 0, 2),
               .groups = 1,
               .top_groups = 1,
               .top_k = (int64_t)call->attr[SBP_ROUTE_TOP_K]};
    sbp_view_fill(&call->operand[2], 0);
    for (int64_t i = 0; i < sbp_elements(call, 1); i++) {
        double *load = sbp_values(call, 2) + i / positions * 2 * t.experts;
        t.logit = sbp_values(call, 0) + i * t.experts;
        for (int64_t e = 0; e < t.experts && sbp_values(call, 1)[i] != 0; e++) {
            load[e] += is_chosen(&t, e);
            load[t.experts + e] += affinity(&t, e);
        }
    }
}

SBP_BINDER(bind_routing_load)
{
    const int64_t *extent = rule->shape[0].extent;
    return sbp_rule_bind(rule, text, &(sbp_shape){3, {extent[0], 2, extent[2]}}, err);
}

/* Each token's term. */
static int64_t load_scratch(const sbp_shape *local, const double *attr)
{
    (void)attr;
    return 2 * sbp_shape_elements(&local[0]);
}

/* Switch Transformer's auxiliary loss, from a load that is summed over samples and layers. */
static void balance_loss(const sbp_call *call)
{
    int64_t experts = sbp_extent(call, 0, 1);
    const double *load = sbp_values(call, 0);
    double tokens = 0;
    double sum = 0;
    for (int64_t e = 0; e < experts; e++) {
        tokens += load[e] / call->attr[SBP_ROUTE_TOP_K];
        sum += load[e] * load[experts + e];
    }
    sbp_values(call, 1)[0] = call->attr[1] * (double)experts * sum / (tokens * tokens);
}

SBP_BINDER(bind_balance_loss)
{
    SBP_TRY(sbp_rule_bind(rule, text, to, err));
    return rule->shape[0].extent[0] == 2
               ? SBP_OK
               : SBP_BAD_INPUT(err, "the input has shape %s, and needs (2, experts)",
                               sbp_shape_text(&rule->shape[0]).text);
}

static const char *const scorings[] = {"softmax", "sigmoid", NULL};

#define CHOSEN SBP_COUNTER("top_k", 1, 1)
#define WEIGHS .takes_any_type = true, .linear = 3, .saved_inputs = 3, .backward_flops = 2

const sbp_op_def sbp_expert_ops[] = {
    {SBP_OP(route, 2), .optional_inputs = 1,
     .attr = {CHOSEN, SBP_FLAG("scoring"), SBP_FLAG("normalize"), SBP_REAL("scale", 1),
              SBP_COUNTER("groups", 1, 1), SBP_COUNTER("top_groups", 1, 1),
              SBP_ATTR("imbalance", 1, 1, 1e9)},
     .words = {[SBP_ROUTE_SCORING] = scorings}, .rule = {.text = "...e,e->...e,...e", .whole = "e"},
     .bind = bind_route, .sparsity = routed, .constant_inputs = 2, .constant_outputs = 2,
     .mask_outputs = 2, .later_outputs = {"mask"}, .saved_inputs = 1, .saved_outputs = 2,
     .flops_each = 20, .backward_flops = 1},
    {SBP_OP(spread, 2), .attr = {SBP_COUNTER("experts", 8, 1), SBP_ATTR("imbalance", 1, 1, 1e9)},
     .rule = {.text = "...k,...k->...e,...e", .whole = "ke"}, .bind = bind_spread,
     .sparsity = as_chosen, .index_inputs = 1, .constant_outputs = 2, .mask_outputs = 2,
     .later_outputs = {"mask"}, .saved_inputs = 1, .flops_each = 1, .backward_flops = 1},
    {SBP_OP(dispatch, 2), .rule = {.text = "...m,...e->...em"}, WEIGHS, .flops_each = 1},
    {SBP_OP(combine, 2), .rule = {.text = "...em,...e->...m", .summed = "e"}, WEIGHS,
     .flops_each = 2},
    {SBP_OP(expert_linear, 2), .attr = {SBP_FLAG("transposed")},
     .rule = {.text = "...ek,enk->...en", .summed = "k"}, .bind = bind_expert_linear, .linear = 3,
     SBP_PRODUCT(expert_flops), .adds_gradients = 3},
    {SBP_OP(routing_load, 2), .attr = {CHOSEN},
     .rule = {.text = "bse,bs->bne", .whole = "ne", .summed = "s"}, .bind = bind_routing_load,
     .index_inputs = 2, .fp32_outputs = 1, .saved_inputs = 3, .flops_each = 20, .backward_flops = 1,
     .scratch_floats = load_scratch},
    {SBP_OP(balance_loss, 1), .attr = {CHOSEN, SBP_REAL("factor", 1)},
     .rule = {.text = "ne->", .whole = "ne"}, .bind = bind_balance_loss, .fp32_outputs = 1,
     .saved_inputs = 1, .flops_each = 2, .backward_flops = 1},
    {0},
};
