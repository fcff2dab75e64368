#include "libsbp/graph.h"

#include <string.h>

sbp_graph *sbp_graph_new(sbp_arena *arena)
{
    sbp_graph *graph = SBP_NEW(arena, sbp_graph, 1);
    graph->arena = graph->names.arena = graph->rules.arena = arena;
    graph->loss = -1;
    return graph;
}

static sbp_status new_graph(sbp_graph **out, sbp_arena *arena)
{
    *out = sbp_graph_new(arena);
    return SBP_OK;
}

sbp_status sbp_graph_create(sbp_graph **out, sbp_error *err)
{
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    *out = NULL;
    SBP_GUARD(status, arena, err, new_graph(out, arena));
    if (status != SBP_OK)
        sbp_arena_free(arena);
    return status;
}

void sbp_graph_free(sbp_graph *graph)
{
    if (graph)
        sbp_arena_free(graph->arena);
}

int sbp_graph_find(const sbp_graph *graph, const char *name)
{
    const int *index = sbp_map_find(&graph->names, name, strlen(name));
    return index ? *index : -1;
}

const char *sbp_graph_nearest_name(const sbp_graph *graph, const char *name)
{
    sbp_nearest nearest = {.typed = name};
    for (int t = 0; t < graph->tensors.count; t++)
        sbp_nearest_offer(&nearest, graph->tensors.at[t].name);
    return nearest.best ? nearest.best : "";
}

static sbp_tensor *store_tensor(sbp_graph *graph, const sbp_tensor *tensor)
{
    size_t length = strlen(tensor->name);
    int *index = sbp_copy(graph->arena, &graph->tensors.count, sizeof *index);
    *sbp_map_slot(&graph->names, tensor->name, length) = index;
    sbp_tensor *stored = SBP_PUSH(graph->arena, graph->tensors);
    *stored = *tensor;
    stored->name = sbp_copy(graph->arena, tensor->name, length + 1);
    return stored;
}

static void store_op(sbp_graph *graph, const sbp_op *op)
{
    sbp_op *stored = SBP_PUSH(graph->arena, graph->ops);
    *stored = *op;
    stored->name = graph->tensors.at[op->tensor[op->rule->inputs]].name;
    stored->rule = sbp_intern(&graph->rules, op->rule, sizeof *op->rule);
}

void sbp_graph_end_layer(sbp_graph *graph, int first_op)
{
    for (int o = first_op; o < graph->ops.count; o++)
        graph->ops.at[o].layer = graph->layers;
    graph->layers++;
}

sbp_graph *sbp_graph_copy(sbp_arena *arena, const sbp_graph *graph)
{
    sbp_graph *copy = sbp_graph_new(arena);
    copy->layers = graph->layers;
    for (int t = 0; t < graph->tensors.count; t++)
        store_tensor(copy, &graph->tensors.at[t]);
    for (int o = 0; o < graph->ops.count; o++)
        store_op(copy, &graph->ops.at[o]);
    copy->loss = graph->loss;
    return copy;
}

static sbp_status check_name(const sbp_graph *graph, const char *name, sbp_error *err)
{
    if (!name || !*name || !sbp_is_utf8(name, strlen(name)))
        return SBP_BAD_INPUT(err, "every tensor and op needs a name, in UTF-8");
    if (sbp_graph_find(graph, name) >= 0)
        return SBP_BAD_INPUT(err, "the graph has a tensor named %s already", name);
    return SBP_OK;
}

static sbp_status add_source(sbp_graph *graph, const sbp_tensor_spec *spec, sbp_tensor_kind kind,
                             sbp_error *err)
{
    SBP_TRY(check_name(graph, spec->name, err));
    SBP_TRY(sbp_shape_check(&spec->shape, err));
    SBP_TRY(sbp_dtype_check(spec->dtype, err));
    if (kind == SBP_TENSOR_PARAMETER && sbp_dtype_is_integer(spec->dtype))
        return SBP_BAD_INPUT(err, "a parameter cannot hold integers; make it an input");
    sbp_tensor tensor = {.name = spec->name, .kind = kind, .dtype = spec->dtype, .op = -1};
    tensor.shape.dims = spec->shape.dims;
    for (int d = 0; d < spec->shape.dims; d++) {
        tensor.shape.extent[d] = spec->shape.extent[d];
        tensor.role[d] = spec->role[d];
    }
    store_tensor(graph, &tensor);
    return SBP_OK;
}

static int source(sbp_graph *graph, const sbp_tensor_spec *spec, sbp_tensor_kind kind)
{
    if (graph->error.status != SBP_OK)
        return -1;
    sbp_status status;
    SBP_GUARD(status, graph->arena, &graph->error, add_source(graph, spec, kind, &graph->error));
    return sbp_error_at(spec->name, status, &graph->error) == SBP_OK ? graph->tensors.count - 1
                                                                     : -1;
}

int sbp_graph_input(sbp_graph *graph, const sbp_tensor_spec *spec)
{
    return source(graph, spec, SBP_TENSOR_INPUT);
}

int sbp_graph_parameter(sbp_graph *graph, const sbp_tensor_spec *spec)
{
    return source(graph, spec, SBP_TENSOR_PARAMETER);
}

static sbp_status read_attrs(sbp_op *op, const sbp_op_spec *spec, sbp_error *err)
{
    const sbp_attr_def *known = op->def->attr;
    for (int a = 0; a < SBP_MAX_ATTRS; a++)
        op->attr[a] = known[a].fallback;
    for (int s = 0; s < SBP_MAX_ATTRS; s++) {
        const char *name = spec->attr[s].name;
        double value = spec->attr[s].value;
        int a = 0;
        if (!name)
            continue;
        while (a < SBP_MAX_ATTRS && !(known[a].name && strcmp(known[a].name, name) == 0))
            a++;
        if (a == SBP_MAX_ATTRS)
            return SBP_BAD_INPUT(err, "%s has no attribute \"%s\"", op->def->name, name);
        if (!(value >= known[a].least && value <= known[a].most))
            return SBP_BAD_INPUT(err, "%s is %g; use %.7g to %.7g", name, value, known[a].least,
                                 known[a].most);
        op->attr[a] = value;
    }
    return SBP_OK;
}

/* Checks the inputs' types, and gives their shapes and the type of the first float among them. */
static sbp_status read_inputs(sbp_op *op, sbp_shape *shapes, sbp_dtype *dtype,
                              const sbp_graph *graph, const sbp_op_spec *spec, sbp_error *err)
{
    *dtype = SBP_INT32;
    for (int i = 0; i < spec->inputs && i < op->def->inputs; i++) {
        op->tensor[i] = spec->input[i];
        if (spec->input[i] < 0 || spec->input[i] >= graph->tensors.count)
            return SBP_BAD_INPUT(err, "input %d is not a tensor of this graph", i);
        const sbp_tensor *input = &graph->tensors.at[spec->input[i]];
        bool index = sbp_has(op->def->index_inputs, i);
        if (!op->def->is_view && index != (sbp_dtype_is_integer(input->dtype)))
            return SBP_BAD_INPUT(err, "input %d of %s must hold %s, and %s is %s", i, op->def->name,
                                 index ? "integers" : "floats", input->name,
                                 sbp_dtype_name(input->dtype));
        shapes[i] = input->shape;
        if (sbp_dtype_is_integer(*dtype))
            *dtype = input->dtype;
    }
    return SBP_OK;
}

sbp_role sbp_graph_factor_role(const sbp_graph *graph, const sbp_op *op, int factor)
{
    for (int i = 0; i < op->rule->inputs; i++) {
        const sbp_role *role = graph->tensors.at[op->tensor[i]].role;
        if (sbp_rule_leads(op->rule, i, factor) && role[op->rule->factor[factor].dim[i]])
            return role[op->rule->factor[factor].dim[i]];
    }
    return SBP_ROLE_NONE;
}

static sbp_status add_op(sbp_graph *graph, const sbp_op_spec *spec, sbp_error *err)
{
    sbp_rule rule;
    sbp_op op = {.rule = &rule, .layer = -1, .block = graph->layers};
    sbp_shape shapes[SBP_MAX_INPUTS];
    sbp_dtype dtype;
    SBP_TRY(check_name(graph, spec->name, err));
    SBP_TRY(sbp_op_find(&op.def, spec->type ? spec->type : "", err));
    SBP_TRY(read_attrs(&op, spec, err));
    SBP_TRY(read_inputs(&op, shapes, &dtype, graph, spec, err));
    SBP_TRY(sbp_op_bind(&rule, op.def, shapes, spec->inputs, spec->to, op.attr, err));
    if (sbp_dtype_is_integer(dtype)) /* integers are never partial sums */
        rule.linear = 0;

    for (int o = rule.inputs; o < rule.operands; o++) {
        sbp_tensor output = {.name = spec->name,
                             .kind = SBP_TENSOR_ACTIVATION,
                             .dtype = sbp_has(op.def->fp32_outputs, o - rule.inputs)   ? SBP_FP32
                                      : sbp_has(op.def->mask_outputs, o - rule.inputs) ? SBP_BYTES
                                                                                       : dtype,
                             .shape = rule.shape[o],
                             .op = graph->ops.count,
                             .operand = o};
        if (o > rule.inputs) {
            output.name = sbp_print(graph->arena, "%s.%s", spec->name,
                                    op.def->later_outputs[o - rule.inputs - 1]);
            SBP_TRY(check_name(graph, output.name, err));
        }
        for (int f = 0; f < rule.factors; f++)
            if (sbp_rule_leads(&rule, o, f))
                output.role[rule.factor[f].dim[o]] = sbp_graph_factor_role(graph, &op, f);
        op.tensor[o] = graph->tensors.count;
        store_tensor(graph, &output);
    }
    store_op(graph, &op);
    return SBP_OK;
}

int sbp_graph_op(sbp_graph *graph, const sbp_op_spec *spec)
{
    if (graph->error.status != SBP_OK)
        return -1;
    sbp_status status;
    SBP_GUARD(status, graph->arena, &graph->error, add_op(graph, spec, &graph->error));
    if (sbp_error_at(spec->name, status, &graph->error) != SBP_OK)
        return -1;
    return sbp_graph_find(graph, spec->name);
}

void sbp_graph_minimize(sbp_graph *graph, int loss)
{
    if (graph->error.status != SBP_OK)
        return;
    const sbp_tensor *tensor =
        loss >= 0 && loss < graph->tensors.count ? &graph->tensors.at[loss] : NULL;
    if (!tensor || tensor->kind != SBP_TENSOR_ACTIVATION || tensor->shape.dims != 0 ||
        sbp_dtype_is_integer(tensor->dtype))
        sbp_error_set(&graph->error, SBP_ERR_INPUT,
                      "the loss must be a float scalar that an op produces, such as sum");
    else
        graph->loss = loss;
}

sbp_status sbp_graph_check(const sbp_graph *graph, sbp_error *err)
{
    if (graph->error.status != SBP_OK && err)
        *err = graph->error;
    return graph->error.status;
}

int64_t sbp_graph_parameter_count(const sbp_graph *graph)
{
    int64_t count = 0;
    for (int t = 0; t < graph->tensors.count; t++)
        if (graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER)
            count += sbp_shape_elements(&graph->tensors.at[t].shape);
    return count;
}

int64_t sbp_graph_samples(const sbp_graph *graph)
{
    for (int t = 0; t < graph->tensors.count; t++)
        for (int d = 0; d < graph->tensors.at[t].shape.dims; d++)
            if (graph->tensors.at[t].role[d] == SBP_ROLE_BATCH)
                return graph->tensors.at[t].shape.extent[d];
    return 0;
}
