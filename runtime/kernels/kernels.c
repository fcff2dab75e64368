/* Finds an op's kernel, and has those that are links of a chain. */
#include "runtime/kernels/kernels.h"

#include <string.h>

void sbp_kernel_add_links(sbp_chain *chain, const sbp_kernel *kernel, bool is_backward,
                          const sbp_call *call)
{
    sbp_link link = kernel->link;
    int output = call->inputs;
    bool is_binary = call->inputs == 2;
    if (link.factor == 0 && (link.kind == SBP_LINK_SCALE || link.kind == SBP_LINK_CAP))
        link.factor = (float)call->attr[0];
    if (link.kind == SBP_LINK_DROPOUT) {
        link.dropout = (sbp_dropout){call->random_key, call->is_evaluating ? 0 : call->attr[0]};
        chain->shard = &call->operand[0].shard;
        chain->whole = &call->operand[0].whole;
    }
    if (!is_backward) {
        sbp_chain_add(chain, link, SBP_DATA(output), SBP_DATA(0), is_binary ? SBP_DATA(1) : NULL);
    } else if (link.kind == SBP_LINK_ACTIVATE) {
        link.kind = SBP_LINK_ACTIVATE_BACKWARD;
        sbp_chain_add(chain, link, SBP_GRADIENT(0), SBP_DATA(0), SBP_GRADIENT(output));
    } else if (link.kind == SBP_LINK_CAP || link.kind == SBP_LINK_SIGMOID) {
        link.kind = link.kind == SBP_LINK_CAP ? SBP_LINK_CAP_BACKWARD : SBP_LINK_SIGMOID_BACKWARD;
        sbp_chain_add(chain, link, SBP_GRADIENT(0), SBP_DATA(output), SBP_GRADIENT(output));
    } else { /* it is linear in each input, so the same link takes the gradient back */
        for (int i = 0; i < call->inputs; i++)
            if (SBP_GRADIENT(i))
                sbp_chain_add(chain, link, SBP_GRADIENT(i), SBP_GRADIENT(output),
                              is_binary ? SBP_DATA(1 - i) : NULL);
    }
}

static bool has_equal_shapes(const sbp_rule *rule, const double *attr)
{
    (void)attr;
    return sbp_shape_equal(&rule->shape[0], &rule->shape[1]);
}

#define LINK(name, ...) .op = (name), .sparse = SBP_ALL_OR_NONE, .link = {.kind = __VA_ARGS__}

static const sbp_kernel links[] = {
    {LINK("add", SBP_LINK_ADD), .takes = has_equal_shapes},
    {LINK("mul", SBP_LINK_MULTIPLY), .takes = has_equal_shapes},
    {LINK("scale", SBP_LINK_SCALE)},
    {LINK("relu", SBP_LINK_ACTIVATE, .activation = SBP_RELU)},
    {LINK("relu2", SBP_LINK_ACTIVATE, .activation = SBP_RELU2)},
    {LINK("gelu", SBP_LINK_ACTIVATE, .activation = SBP_GELU)},
    {LINK("gelu_new", SBP_LINK_ACTIVATE, .activation = SBP_GELU_TANH)},
    {LINK("silu", SBP_LINK_ACTIVATE, .activation = SBP_SILU)},
    {LINK("sigmoid", SBP_LINK_SIGMOID)},
    {LINK("tanh", SBP_LINK_CAP, .factor = 1)},
    {LINK("soft_cap", SBP_LINK_CAP)},
    {.op = "dropout", .link.kind = SBP_LINK_DROPOUT},
    {0},
};

void sbp_kernel_run(const sbp_kernel *kernel, bool is_backward, const sbp_device *dev,
                    const sbp_call *call)
{
    if (kernel->forward) {
        (is_backward ? kernel->backward : kernel->forward)(dev, call);
        return;
    }
    sbp_chain chain = {.elements = sbp_call_elements(call, 0)};
    sbp_kernel_add_links(&chain, kernel, is_backward, call);
    dev->chain(dev, &chain);
}

/* A sum needs none: its gradient passes as it is. */
bool sbp_kernel_has_backward(const sbp_kernel *kernel, const sbp_op_def *def)
{
    if (def->given)
        return def->given->backward != NULL;
    return kernel->forward ? kernel->backward != NULL : kernel->link.kind != SBP_LINK_ADD;
}

sbp_dtype sbp_kernel_type(const sbp_op_def *def, const sbp_dtype *types)
{
    return types[__builtin_ctz(~def->index_inputs)];
}

static bool takes_sparse(const sbp_kernel *kernel, int inputs, unsigned sparse)
{
    return kernel->sparse == SBP_ALL_OR_NONE ? !sparse || sparse == (1U << inputs) - 1
                                             : sparse == kernel->sparse;
}

const sbp_kernel *sbp_kernel_find(const sbp_op_def *def, const sbp_rule *rule, const double *attr,
                                  unsigned sparse_inputs)
{
    static const sbp_kernel *const tables[] = {links,
                                               sbp_product_kernels,
                                               sbp_row_kernels,
                                               sbp_attention_kernels,
                                               sbp_broadcast_kernels,
                                               sbp_packed_kernels,
                                               sbp_expert_kernels};
    if (def->given)
        return sparse_inputs ? NULL : sbp_given_kernel(def);
    for (int t = 0; t < SBP_COUNT(tables); t++)
        for (const sbp_kernel *k = tables[t]; k->op; k++)
            if (strcmp(k->op, def->name) == 0 && takes_sparse(k, rule->inputs, sparse_inputs) &&
                (!k->takes || k->takes(rule, attr)))
                return k;
    return sparse_inputs ? NULL : sbp_general_kernel(def, rule);
}
