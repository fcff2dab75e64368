/* TensorFlow's variables, optimizers and control flow, and the ops that are no part of a step. */
#include <string.h>

#include "models/import/graphdef/graphdef.h"

static sbp_expr *store(sbp_importer *im, sbp_expr *variable, sbp_expr *value)
{
    while (variable->made_by && variable->made_by->def->updates)
        variable = variable->made_by->operand[0];
    if (variable->kind < SBP_FILE_VARIABLE)
        SBP_REFUSE(im, "it updates %s, which is no variable", variable->name);
    return SBP_APPLY(im, "assign", {variable, value});
}

/* An initialiser is named after its variable, or stores what no op of a step computes. */
static sbp_expr *assign(sbp_importer *im)
{
    const sbp_file_node *node = im->run->node;
    sbp_expr *variable = sbp_in(im, 0);
    if (strcmp(node->name, sbp_print(im->arena, "%s/Assign", node->inputs.at[0])) == 0)
        return sbp_map_idle(im);
    const sbp_expr *given = sbp_in_unchecked(im, 1);
    if (given && given->kind == SBP_FILE_INPUT)
        return sbp_map_idle(im);
    sbp_expr *value = sbp_in(im, 1);
    return value->depends & (SBP_ON_WEIGHTS | SBP_ON_INPUTS) ? store(im, variable, value)
                                                             : sbp_map_idle(im);
}

static sbp_expr *assign_with(sbp_importer *im)
{
    return store(im, sbp_in(im, 0), sbp_map_binary(im));
}

/* Of the slices that the indices name. The row's value is the sign. */
static sbp_expr *scatter_add(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    sbp_expr *sum = SBP_APPLY(im, "segment_sum",
                              {sbp_expr_with(im, "mul", x[2], im->run->mapping->value), x[1]},
                              .attr = {{"segments", (double)sbp_extent_of(im, x[0], 0)}});
    return store(im, x[0], sbp_expr_add(im, x[0], sum));
}

static sbp_expr *descend(sbp_importer *im, sbp_expr *variable, sbp_expr *rate, sbp_expr *direction)
{
    return store(im, variable,
                 sbp_expr_binary(im, "sub", variable, sbp_expr_mul(im, direction, rate)));
}

static sbp_expr *one_minus(sbp_importer *im, sbp_expr *x)
{
    return sbp_expr_with(im, "add", sbp_expr_with(im, "mul", x, -1), 1);
}

static sbp_expr *store_average(sbp_importer *im, sbp_expr *average, sbp_expr *decay,
                               sbp_expr *value)
{
    sbp_expr *kept = sbp_expr_mul(im, average, decay);
    return store(im, average,
                 sbp_expr_add(im, kept, sbp_expr_mul(im, value, one_minus(im, decay))));
}

static sbp_expr *over_root(sbp_importer *im, sbp_expr *x, sbp_expr *squares, sbp_expr *epsilon)
{
    return sbp_expr_binary(im, "div", x,
                           sbp_expr_add(im, SBP_APPLY(im, "sqrt", {squares}), epsilon));
}

static sbp_expr *gradient_descent(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 3);
    return descend(im, x[0], x[1], x[2]);
}

static sbp_expr *momentum(sbp_importer *im)
{
    enum { VARIABLE, SUM, RATE, GRADIENT, MOMENTUM };
    sbp_expr **x = sbp_in_range(im, 0, 5);
    sbp_expr *sum =
        store(im, x[SUM], sbp_expr_add(im, sbp_expr_mul(im, x[SUM], x[MOMENTUM]), x[GRADIENT]));
    if (sbp_is_set(im, "use_nesterov"))
        sum = sbp_expr_add(im, sbp_expr_mul(im, sum, x[MOMENTUM]), x[GRADIENT]);
    return descend(im, x[VARIABLE], x[RATE], sum);
}

static sbp_expr *adagrad(sbp_importer *im)
{
    sbp_expr **x = sbp_in_range(im, 0, 4);
    sbp_expr *gradient = sbp_in(im, sbp_in_count(im) - 1);
    sbp_expr *squares =
        store(im, x[1], sbp_expr_add(im, x[1], sbp_expr_mul(im, gradient, gradient)));
    return descend(im, x[0], x[2],
                   over_root(im, gradient, squares, sbp_in_count(im) > 4 ? x[3] : NULL));
}

static sbp_expr *rms_prop(sbp_importer *im)
{
    enum { VARIABLE, SQUARES, SUM, RATE, DECAY, MOMENTUM, EPSILON, GRADIENT };
    sbp_expr **x = sbp_in_range(im, 0, 8);
    sbp_expr *squares =
        store_average(im, x[SQUARES], x[DECAY], sbp_expr_mul(im, x[GRADIENT], x[GRADIENT]));
    sbp_expr *step = sbp_expr_mul(
        im, over_root(im, x[GRADIENT], sbp_expr_add(im, squares, x[EPSILON]), NULL), x[RATE]);
    return descend(
        im, x[VARIABLE], NULL,
        store(im, x[SUM], sbp_expr_add(im, sbp_expr_mul(im, x[SUM], x[MOMENTUM]), step)));
}

static sbp_expr *adam(sbp_importer *im)
{
    enum { VARIABLE, MEAN, SQUARES, POWER1, POWER2, RATE, BETA1, BETA2, EPSILON, GRADIENT };
    sbp_expr **x = sbp_in_range(im, 0, 10);
    sbp_expr *rate = sbp_expr_mul(im, x[RATE], SBP_APPLY(im, "sqrt", {one_minus(im, x[POWER2])}));
    rate = sbp_expr_binary(im, "div", rate, one_minus(im, x[POWER1]));
    sbp_expr *mean = store_average(im, x[MEAN], x[BETA1], x[GRADIENT]);
    sbp_expr *squares =
        store_average(im, x[SQUARES], x[BETA2], sbp_expr_mul(im, x[GRADIENT], x[GRADIENT]));
    return descend(im, x[VARIABLE], rate, over_root(im, mean, squares, x[EPSILON]));
}

/* An update that has no mapping must not pass for a node that no result needs. */
static sbp_expr *other_update(sbp_importer *im)
{
    sbp_in_range(im, 0, sbp_in_count(im));
    SBP_REFUSE(im,
               "sbp does not know this way to update a variable; name the loss in model.loss, to "
               "plan the forward pass with sbp's own backward pass and optimizer");
}

static sbp_expr *switch_by(sbp_importer *im)
{
    static const sbp_fault dead = {.kind = SBP_FAULT_DEAD,
                                   .message = "it lies in a branch that is not taken"};
    bool holds = sbp_condition(im, 1);
    sbp_expr *outputs[2];
    outputs[holds] = sbp_in(im, 0);
    outputs[!holds] = sbp_expr_faulty(im, &dead);
    return sbp_out_all(im, outputs, 2);
}

static sbp_expr *merge(sbp_importer *im)
{
    for (int i = 0; i < sbp_in_count(im); i++) {
        const sbp_expr *x = sbp_in_unchecked(im, i);
        if (x && (!x->fault || x->fault->kind != SBP_FAULT_DEAD)) {
            sbp_out(im, 1, sbp_expr_scalar(im, i, SBP_INT32));
            return sbp_in(im, i);
        }
    }
    return sbp_in(im, 0);
}

static sbp_expr *branch(sbp_importer *im)
{
    const char *taken = sbp_condition(im, 0) ? "then_branch" : "else_branch";
    return sbp_inline(im, sbp_function(im, sbp_get_text(im, taken, "")), 1);
}

static sbp_expr *call(sbp_importer *im)
{
    return sbp_inline(im, sbp_function(im, sbp_get_text(im, "f", "")), 0);
}

const sbp_mapping sbp_graphdef_state[] = {
    {SBP_MAP(sbp_map_identity, "ReadVariableOp")},
    {SBP_MAP(assign, "Assign", "AssignVariableOp"), .updates = true},
    {SBP_MAP(assign_with, "AssignAdd*"), .op = "add", .updates = true},
    {SBP_MAP(assign_with, "AssignSub*"), .op = "sub", .updates = true},
    {SBP_MAP(scatter_add, "*ScatterAdd"), .value = 1, .updates = true},
    {SBP_MAP(scatter_add, "*ScatterSub"), .value = -1, .updates = true},
    {SBP_MAP(other_update, "*SparseApply*"), .updates = true},
    {SBP_MAP(gradient_descent, "*ApplyGradientDescent"), .updates = true},
    {SBP_MAP(momentum, "*ApplyMomentum", "*ApplyKerasMomentum"), .updates = true},
    {SBP_MAP(adagrad, "*ApplyAdagrad", "*ApplyAdagradV2"), .updates = true},
    {SBP_MAP(rms_prop, "*ApplyRMSProp"), .updates = true},
    {SBP_MAP(adam, "*ApplyAdam"), .updates = true},
    {SBP_MAP(other_update, "Apply*", "ResourceApply*", "ResourceScatter*", "Scatter[UMD]*"),
     .updates = true},

    {SBP_MAP(switch_by, "Switch", "RefSwitch")},
    {SBP_MAP(merge, "Merge")},
    {SBP_MAP(branch, "If", "StatelessIf")},
    {SBP_MAP(call, "*PartitionedCall")},
    {SBP_MAP(sbp_map_loop, "*Enter", "*Exit", "*While")},

    {SBP_MAP(sbp_map_idle, "NoOp", "Assert", "Print*", "Save*", "Restore*", "MergeV2Checkpoints",
             "*Summary*", "*Dataset*")},
    {SBP_MAP(sbp_map_idle, "*Iterator*", "*Queue*", "*Reader*", "*Initialized*",
             "DisableCopyOnRead")},
    {0},
};
