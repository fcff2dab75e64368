/* A decoder's mixture of experts: the router, the experts, the shared ones and the auxiliary loss.
 */
#include <string.h>

#include "models/families/decoder.h"

static sbp_dim experts_of(const sbp_stack *s)
{
    return (sbp_dim){s->model->experts.count, SBP_ROLE_EXPERT};
}

/* PEFT adapts a router where it is a linear module, or it adapts the experts. */
static int router_logits(const sbp_stack *s, const char *router, int x)
{
    const sbp_expert_facts *e = &s->model->experts;
    const sbp_dim out = {e->count, SBP_ROLE_NONE};
    int weight = sbp_build_keep_precise(&s->b, sbp_stack_weight(s, router, out, s->width));
    int logits = sbp_build_binary(&s->b, "linear", router, x, weight);
    if (s->model->names->expert_targets || e->has_linear_router)
        logits = sbp_build_adapter(&s->b, router, x, logits, out, s->width);
    return e->has_biases ? sbp_stack_add_bias(s, router, logits, out) : logits;
}

/* Gives the gates. The mask is the next tensor. */
static int route(const sbp_stack *s, const char *router, int logits)
{
    const sbp_builder *b = &s->b;
    const sbp_expert_facts *e = &s->model->experts;
    sbp_op_spec spec = {.type = "route",
                        .name = sbp_build_name(&s->b, router, "route"),
                        SBP_FROM(logits),
                        .attr = {{"top_k", (double)e->top_k},
                                 {"scoring", e->by_sigmoid},
                                 {"normalize", e->normalizes},
                                 {"scale", e->scale},
                                 {"groups", (double)e->groups},
                                 {"top_groups", (double)e->top_groups},
                                 {"imbalance", e->imbalance}}};
    if (e->has_choice_bias) { /* a buffer, which balancing moves and no gradient does */
        const sbp_tensor_spec bias = {.name =
                                          sbp_build_name(&s->b, router, "e_score_correction_bias"),
                                      .dtype = SBP_FP32,
                                      .shape = {1, {e->count}}};
        int tensor = spec.input[spec.inputs++] = sbp_graph_input(b->graph, &bias);
        if (tensor >= 0)
            b->graph->tensors.at[tensor].is_constant = true;
    }
    return sbp_build_op(b, spec);
}

/* PEFT names the parts of a packed product as they were when each expert was a module. Their
 * adapters become one, of their ranks together. */
static int adapt(const sbp_stack *s, const char *name, int x, int y, sbp_dim out, sbp_dim in)
{
    const sbp_builder *b = &s->b;
    const char *const *targets = s->model->names->expert_targets;
    bool is_down = out.role != SBP_ROLE_FEED_FORWARD;
    const char *experts = sbp_print(b->arena, "%.*s", (int)(strrchr(name, '.') - name), name);
    int64_t parts = 0;
    for (int t = is_down ? 2 : 0; targets && t < (is_down ? 3 : 2); t++)
        parts += sbp_lora_adapts(b->lora, sbp_build_name(&s->b, experts, targets[t]));
    if (!parts)
        return y;
    const sbp_dim rank = {parts * b->lora->rank, SBP_ROLE_NONE};
    return sbp_build_low_rank(
        b, "expert_linear", name, x, y,
        (int[]){sbp_build_stacked(b, sbp_build_name(&s->b, name, "lora_A.weight"), experts_of(s),
                                  rank, in),
                sbp_build_stacked(b, sbp_build_name(&s->b, name, "lora_B.weight"), experts_of(s),
                                  out, rank)});
}

/* The parameter has the module's path, so the op is NAME.product. */
static int product(const sbp_stack *s, const char *name, int x, sbp_dim out, sbp_dim in)
{
    const sbp_builder *b = &s->b;
    const sbp_expert_facts *e = &s->model->experts;
    int weight = e->are_transposed ? sbp_build_stacked(b, name, experts_of(s), in, out)
                                   : sbp_build_stacked(b, name, experts_of(s), out, in);
    int y = SBP_BUILD(b, "expert_linear", sbp_build_name(&s->b, name, "product"),
                      SBP_FROM(x, weight), .attr = {{"transposed", e->are_transposed}});
    if (e->has_biases)
        y = sbp_build_binary(
            b, "add", sbp_build_name(&s->b, name, "biased"), y,
            sbp_build_parameter(b, sbp_print(b->arena, "%s_bias", name), experts_of(s), out));
    return adapt(s, name, x, y, out, in);
}

/* Where it gives the same result, the gates weigh the hidden units, as in Megatron-LM. Backward
 * then needs no expert's output. */
static int routed(const sbp_stack *s, const char *experts, int x, int gates)
{
    const sbp_builder *b = &s->b;
    const sbp_expert_facts *e = &s->model->experts;
    int mask = sbp_later_output(gates, 1);
    bool weighs_units = !e->weighs_inputs && !e->has_biases;
    x = sbp_build_binary(b, "dispatch", sbp_build_name(&s->b, experts, "dispatch"), x,
                         e->weighs_inputs ? gates : mask);
    x = product(s, sbp_build_name(&s->b, experts, "gate_up_proj"), x,
                (sbp_dim){2 * e->width, SBP_ROLE_FEED_FORWARD}, s->width);
    const char *function = e->limit > 0 ? "clamped" : s->model->activation;
    x = SBP_BUILD(b, "glu", sbp_build_name(&s->b, experts, "act_fn"), .inputs = 1 + weighs_units,
                  .input = {x, gates},
                  .attr = {{"function", sbp_glu_function(function)},
                           {"limit", e->limit},
                           {"alpha", e->alpha}});
    x = product(s, sbp_build_name(&s->b, experts, "down_proj"), x, s->width,
                (sbp_dim){e->width, SBP_ROLE_FEED_FORWARD});
    return sbp_build_binary(b, "combine", sbp_build_name(&s->b, experts, "combine"), x,
                            e->has_biases ? gates : mask);
}

static int shared(const sbp_stack *s, const char *module, int x)
{
    const sbp_decoder_names *names = s->model->names;
    const char *own = sbp_build_name(&s->b, module, names->shared_experts);
    int y = sbp_decoder_feed_forward(s, own, x, s->model->experts.shared_width);
    if (!names->shared_gate)
        return y;
    const char *name = sbp_build_name(&s->b, module, names->shared_gate);
    int gate = sbp_stack_linear(s, name, x, (sbp_dim){1, SBP_ROLE_NONE}, s->width, false);
    gate = sbp_build_unary(&s->b, "sigmoid", sbp_build_name(&s->b, name, "act"), gate);
    return sbp_build_binary(&s->b, "mul", sbp_build_name(&s->b, own, "gated"), y, gate);
}

int sbp_decoder_experts(const sbp_stack *s, const char *module, int x, int *load)
{
    const sbp_builder *b = &s->b;
    const sbp_expert_facts *e = &s->model->experts;
    const char *router = sbp_build_name(&s->b, module, s->model->names->router);
    int logits = router_logits(s, router, x);
    if (e->has_balance_loss) {
        int own = SBP_BUILD(b, "routing_load", sbp_build_name(&s->b, router, "load"),
                            SBP_FROM(logits, s->mask), .attr = {{"top_k", (double)e->top_k}});
        *load = *load < 0 ? own
                          : sbp_build_binary(b, "add", sbp_build_name(&s->b, router, "load.added"),
                                             *load, own);
    }
    int y = routed(s, sbp_build_name(&s->b, module, "experts"), x, route(s, router, logits));
    if (!e->shared_width)
        return y;
    return sbp_build_binary(b, "add", sbp_build_name(&s->b, module, "mixed"), y,
                            shared(s, module, x));
}

/* As in transformers, over all layers and the whole micro-batch. A step takes their mean. */
int sbp_decoder_add_balance_loss(const sbp_stack *s, int loss, int load)
{
    const sbp_builder *b = &s->b;
    const sbp_model_facts *m = s->model;
    double share = (double)b->batch.samples / (double)m->global_batch;
    load = SBP_BUILD(b, "reduce_sum", "aux_loss.load", SBP_FROM(load),
                     .list = {{.name = "axes", .count = 1, .item = (double[]){0}}});
    int balance = SBP_BUILD(b, "balance_loss", "aux_loss", SBP_FROM(load),
                            .attr = {{"top_k", (double)m->experts.top_k},
                                     {"factor", m->experts.balance_factor * share}});
    return sbp_build_binary(b, "add", "total_loss", loss, balance);
}
