/* Ops that are not in the table: one from a user's rule, an einsum, an unknown one, and one of
 * which only the whole dimensions are known. */
#include <string.h>

#include "libsbp/ops/families.h"
#include "libsbp/rule_text.h"

/* Whether all terms are spelled alike. */
static bool is_uniform(const char *text)
{
    size_t length = strcspn(text, ",-");
    for (const char *at = text + length; *at; at += length) {
        at += *at == '-' ? 2 : 1;
        if (strcspn(at, ",-") != length || memcmp(at, text, length) != 0)
            return false;
    }
    return true;
}

sbp_status sbp_op_complete(sbp_op_def *def, sbp_error *err)
{
    sbp_terms terms;
    SBP_TRY(sbp_terms_parse(&terms, def->rule.text, err));
    SBP_TRY(sbp_terms_check(&terms, &def->rule, err));
    if (def->linear >> terms.inputs)
        return SBP_BAD_INPUT(err, "the rule's inputs are numbered 0 to %d", terms.inputs - 1);
    if (def->linear && def->rule.maxed)
        return SBP_BAD_INPUT(err, "a maximum is not linear");
    bool is_product = terms.inputs > 1 && def->rule.summed;
    def->inputs = terms.inputs;
    def->rule.broadcasts = def->takes_any_type = true;
    def->constant_outputs = def->rule.maxed ? ~0U : 0;
    def->later_outputs[0] = "1";
    def->later_outputs[1] = "2";
    def->saved_inputs = (1U << terms.inputs) - 1;
    def->is_elementwise = !def->rule.whole && is_uniform(def->rule.text);
    def->unit = is_product ? SBP_UNIT_MATMUL : SBP_UNIT_VECTOR;
    def->backward_flops = 2;
    if (def->flops_each_point == 0)
        def->flops_each_point = is_product ? 2 : 1;
    return SBP_OK;
}

/* Visits every point of the factors from `f` on, as far as the shards have them. */
static void add_products(const sbp_call *call, sbp_place *place, int f)
{
    const sbp_rule *rule = call->rule;
    if (f == rule->factors) {
        double product = 1;
        for (int i = 0; i < rule->inputs; i++)
            product *= sbp_value_at(&call->operand[i], place[i]);
        *sbp_element_at(&call->operand[rule->inputs], place[rule->inputs]) += product;
        return;
    }
    const int *dim = rule->factor[f].dim;
    int holder = 0;
    while (dim[holder] < 0)
        holder++;
    const sbp_shard *shard = &call->operand[holder].shard;
    for (int64_t k = 0; k < shard->shape.extent[dim[holder]]; k++) {
        for (int o = 0; o < rule->operands; o++)
            if (dim[o] >= 0)
                place[o].at[dim[o]] = shard->start[dim[holder]] + k;
        add_products(call, place, f + 1);
    }
}

static void einsum(const sbp_call *call)
{
    sbp_place place[SBP_MAX_OPERANDS] = {0};
    sbp_view_fill(&call->operand[call->inputs], 0);
    add_products(call, place, 0);
}

sbp_status sbp_op_einsum(const sbp_op_def **out, sbp_arena *arena, const char *text, sbp_error *err)
{
    sbp_terms terms;
    SBP_TRY(sbp_terms_parse(&terms, text, err));
    if (terms.operands != terms.inputs + 1 || strchr(text, '('))
        return SBP_BAD_INPUT(err, "%s is not an einsum", text);
    char *summed = sbp_alloc(arena, strlen(text) + 1, 1);
    for (const char *c = text; *c; c++)
        for (int i = 0; i < terms.inputs; i++)
            if (sbp_term_has(&terms.term[i], *c) && !sbp_term_has(&terms.term[terms.inputs], *c) &&
                !strchr(summed, *c))
                summed[strlen(summed)] = *c;
    sbp_op_def *def = SBP_NEW(arena, sbp_op_def, 1);
    *def = (sbp_op_def){.name = "einsum",
                        .rule = {.text = text, .summed = *summed ? summed : NULL},
                        .linear = (1U << terms.inputs) - 1,
                        .reference = einsum};
    *out = def;
    return sbp_op_complete(def, err);
}

SBP_BINDER(bind_unknown)
{
    SBP_TRY(sbp_rule_check_to(to, -1, err));
    sbp_rule_add_output(rule, to);
    return SBP_OK;
}

const sbp_op_def *sbp_op_unknown(sbp_arena *arena, const char *name)
{
    const sbp_op_def def = {.name = name,
                            .inputs = SBP_MAX_INPUTS,
                            .optional_inputs = SBP_MAX_INPUTS,
                            .attr = {{.name = "type", .most = SBP_DTYPES - 1}},
                            .bind = bind_unknown,
                            .takes_any_type = true,
                            .converts = true,
                            .saved_inputs = ~0U,
                            .flops_each = 1,
                            .backward_flops = 2};
    return sbp_copy(arena, &def, sizeof def);
}

bool sbp_op_is_unknown(const sbp_op_def *def)
{
    return def->bind == bind_unknown;
}

/* Without broadcasting, an input of fewer dimensions is a table or a list of indices. */
SBP_BINDER(bind_aligned)
{
    unsigned whole = (unsigned)attr[1];
    SBP_TRY(sbp_rule_check_to(to, -1, err));
    sbp_rule_add_output(rule, to);
    for (const sbp_shape *x = rule->shape; x < rule->shape + rule->inputs; x++) {
        if (x->dims > to->dims)
            return SBP_BAD_INPUT(err, "an input has more dimensions than the output");
        for (int d = 0; d < x->dims && (text->broadcasts || x->dims == to->dims); d++) {
            int own = d + to->dims - x->dims;
            if (x->extent[d] != to->extent[own] && (x->extent[d] != 1 || !text->broadcasts))
                whole |= 1U << own;
        }
    }
    sbp_rule_align(rule, whole);
    for (int i = 0; i < rule->inputs; i++)
        for (int f = 0; f < rule->factors && !text->broadcasts && rule->shape[i].dims < to->dims;
             f++)
            rule->factor[f].dim[i] = -1;
    return SBP_OK;
}

const sbp_op_def *sbp_op_aligned(sbp_arena *arena, const char *name, sbp_alignment how)
{
    const sbp_op_def def = {.name = name,
                            .inputs = how.is_linear ? 1 : SBP_MAX_INPUTS,
                            .optional_inputs = how.is_linear ? 0 : SBP_MAX_INPUTS - 1,
                            .attr = {{.name = "type", .most = SBP_DTYPES - 1},
                                     {.name = "whole", .most = 1 << SBP_MAX_DIMS}},
                            .rule.broadcasts = how.broadcasts,
                            .bind = bind_aligned,
                            .linear = how.is_linear,
                            .takes_any_type = true,
                            .converts = true,
                            .constant_outputs = how.is_constant,
                            .saved_inputs = how.is_linear ? 0 : ~0U,
                            .flops_each = 4,
                            .backward_flops = 2};
    return sbp_copy(arena, &def, sizeof def);
}
