/* What a router does for one token, which every device shares. Before including this, a device
 * defines what formulas.h asks for, and sbp_load() and sbp_store() for an element of a type. */
#ifndef SBP_DEVICE_ROUTER_H
#define SBP_DEVICE_ROUTER_H

#include "device/formulas.h"

typedef struct {
    const sbp_router_work *work;
    sbp_dtype dtype;
    int64_t first;   /* of its logits */
    float max, sum;  /* of its softmax */
    uint64_t closed; /* the groups that it may not choose from */
} sbp_token;

/* An expert or a group, with what ranks it. */
typedef struct {
    float merit;
    int index;
} sbp_ranked;

SBP_PURE float sbp_token_logit(const sbp_token *t, int expert)
{
    return sbp_load(t->work->logits, t->dtype, t->first + expert);
}

SBP_PURE sbp_token sbp_token_of(const sbp_router_work *w, sbp_dtype dtype, int64_t token)
{
    sbp_token t = {w, dtype, token * w->experts, -INFINITY, 0, 0};
    for (int e = 0; e < w->experts && !w->by_sigmoid; e++)
        t.max = fmaxf(t.max, sbp_token_logit(&t, e));
    for (int e = 0; e < w->experts && !w->by_sigmoid; e++)
        t.sum += sbp_exp(sbp_token_logit(&t, e) - t.max);
    return t;
}

SBP_PURE float sbp_token_affinity(const sbp_token *t, int expert)
{
    float logit = sbp_token_logit(t, expert);
    return t->work->by_sigmoid ? sbp_sigmoid(logit) : sbp_exp(logit - t->max) / t->sum;
}

/* Where nothing is added to the affinities, the logits are in their order. A merit that is not a
 * number ranks last, so a token always has its experts. */
SBP_PURE float sbp_expert_merit(const sbp_token *t, int expert)
{
    const sbp_router_work *w = t->work;
    if (t->closed && t->closed >> expert / (w->experts / w->groups) & 1)
        return -INFINITY;
    float merit = w->bias || (w->by_sigmoid && w->groups > 1)
                      ? sbp_token_affinity(t, expert) + (w->bias ? w->bias[expert] : 0)
                      : sbp_token_logit(t, expert);
    return isnan(merit) ? -INFINITY : merit;
}

SBP_PURE float sbp_group_merit(const sbp_token *t, int group)
{
    int size = t->work->experts / t->work->groups;
    float best = -INFINITY;
    float second = -INFINITY;
    for (int e = group * size; e < (group + 1) * size; e++) {
        float merit = sbp_expert_merit(t, e);
        second = fmaxf(second, fminf(best, merit));
        best = fmaxf(best, merit);
    }
    return t->work->by_sigmoid && size > 1 ? best + second : best;
}

/* The best that ranks after `last`, or with an index of -1 the best of all. Ties go to the lower
 * index. */
SBP_PURE sbp_ranked sbp_next_best(const sbp_token *t, bool of_groups, sbp_ranked last)
{
    sbp_ranked best = {-INFINITY, -1};
    for (int i = 0; i < (of_groups ? t->work->groups : t->work->experts); i++) {
        float merit = of_groups ? sbp_group_merit(t, i) : sbp_expert_merit(t, i);
        bool is_after =
            last.index < 0 || merit < last.merit || (merit == last.merit && i > last.index);
        if (is_after && (best.index < 0 || merit > best.merit)) {
            best.merit = merit;
            best.index = i;
        }
    }
    return best;
}

SBP_PURE void sbp_token_choose(sbp_token t, int32_t *choices)
{
    const sbp_router_work *w = t.work;
    sbp_ranked group = {0, -1};
    sbp_ranked expert = {0, -1};
    uint64_t open = 0;
    for (int g = 0; g < w->top_groups && w->top_groups < w->groups; g++) {
        group = sbp_next_best(&t, true, group);
        open |= UINT64_C(1) << (group.index < 0 ? 0 : group.index);
    }
    t.closed = open ? ~open : 0;
    for (int k = 0; k < w->top_k; k++) {
        expert = sbp_next_best(&t, false, expert);
        choices[k] = expert.index;
    }
}

/* What the chosen affinities are divided by. transformers adds the same, for a sum of 0. */
SBP_PURE float sbp_token_total(const sbp_token *t, const int32_t *choices)
{
    float total = t->work->normalizes ? 1e-20F : 1;
    for (int k = 0; k < t->work->top_k && t->work->normalizes; k++)
        total += choices[k] < 0 ? 0 : sbp_token_affinity(t, choices[k]);
    return total;
}

SBP_PURE void sbp_token_gates(const sbp_token *t, const int32_t *choices, const int32_t *rows)
{
    const sbp_router_work *w = t->work;
    float factor = w->scale / sbp_token_total(t, choices);
    for (int k = 0; k < w->top_k; k++)
        if (rows[k] >= 0)
            sbp_store(w->out, t->dtype, rows[k], sbp_token_affinity(t, choices[k]) * factor);
}

/* Normalised gates do not depend on softmax's sum, so then no other logit gets a gradient. */
SBP_PURE void sbp_token_gates_backward(const sbp_token *t, const int32_t *choices,
                                       const int32_t *rows)
{
    const sbp_router_work *w = t->work;
    float total = sbp_token_total(t, choices);
    float factor = w->scale / total;
    float along = 0;
    for (int k = 0; k < w->top_k; k++)
        if (rows[k] >= 0)
            along += sbp_load(w->in, t->dtype, rows[k]) * sbp_token_affinity(t, choices[k]) / total;
    bool is_shared = !w->by_sigmoid && !w->normalizes;
    for (int e = 0; e < w->experts; e++)
        sbp_store(w->out, t->dtype, t->first + e,
                  is_shared ? -factor * along * sbp_token_affinity(t, e) : 0);
    for (int k = 0; k < w->top_k; k++) {
        if (rows[k] < 0)
            continue;
        float affinity = sbp_token_affinity(t, choices[k]);
        float own = sbp_load(w->in, t->dtype, rows[k]) - (is_shared || w->normalizes ? along : 0);
        sbp_store(w->out, t->dtype, t->first + choices[k],
                  factor * own * affinity * (w->by_sigmoid ? 1 - affinity : 1));
    }
}

SBP_PURE void sbp_token_load(const sbp_token *t, bool counts)
{
    const sbp_router_work *w = t->work;
    float *term = (float *)w->out + 2 * t->first;
    sbp_ranked expert = {0, -1};
    for (int e = 0; e < w->experts; e++) {
        term[e] = 0;
        term[w->experts + e] = counts ? sbp_token_affinity(t, e) : 0;
    }
    for (int k = 0; k < w->top_k && k < w->experts && counts; k++) {
        expert = sbp_next_best(t, false, expert);
        term[expert.index] = 1;
    }
}

SBP_PURE void sbp_token_load_backward(const sbp_token *t, int64_t sample, bool counts)
{
    const sbp_router_work *w = t->work;
    const float *gradient = (const float *)w->in + (2 * sample + 1) * w->experts;
    float along = 0;
    for (int e = 0; e < w->experts; e++)
        along += gradient[e] * sbp_token_affinity(t, e);
    for (int e = 0; e < w->experts; e++)
        sbp_store(w->out, t->dtype, t->first + e,
                  counts ? sbp_token_affinity(t, e) * (gradient[e] - along) : 0);
}

/* A micro-batch of nothing but padding has no loss. */
SBP_PURE void sbp_balance(const sbp_router_work *w)
{
    const float *count = (const float *)w->logits;
    const float *probability = count + w->experts;
    float *out = (float *)w->out;
    float chosen = 0;
    float sum = 0;
    for (int e = 0; e < w->experts; e++) {
        chosen += count[e];
        sum += count[e] * probability[e];
    }
    float per_token = chosen > 0 ? (float)w->top_k / chosen : 0;
    float factor = w->scale * (float)w->experts * per_token * per_token;
    if (w->pass == SBP_ROUTER_BALANCE) {
        *out = factor * sum;
        return;
    }
    factor *= *(const float *)w->in;
    for (int e = 0; e < w->experts; e++) {
        out[e] = factor * (probability[e] - 2 * sum * per_token / (float)w->top_k);
        out[w->experts + e] = factor * count[e];
    }
}

SBP_PURE void sbp_router_run(const sbp_router_work *w, sbp_dtype dtype, int64_t token)
{
    if (w->pass >= SBP_ROUTER_BALANCE) {
        sbp_balance(w);
        return;
    }
    const sbp_token t = sbp_token_of(w, dtype, token);
    int64_t first = token * w->top_k;
    if (w->pass == SBP_ROUTER_CHOOSE)
        sbp_token_choose(t, w->choices + first);
    else if (w->pass == SBP_ROUTER_GATES)
        sbp_token_gates(&t, w->choices + first, w->rows + first);
    else if (w->pass == SBP_ROUTER_GATES_BACKWARD)
        sbp_token_gates_backward(&t, w->choices + first, w->rows + first);
    else if (w->pass == SBP_ROUTER_LOAD)
        sbp_token_load(&t, w->segments[token] != 0);
    else
        sbp_token_load_backward(&t, token / w->positions, w->segments[token] != 0);
}

#endif
