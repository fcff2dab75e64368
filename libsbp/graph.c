#include "libsbp/graph.h"

#include <ctype.h>
#include <string.h>

const sbp_role_facts sbp_roles[] = {
    [SBP_ROLE_NONE] = {.noun = "elements"},
    [SBP_ROLE_BATCH] = {.noun = "samples"},
    [SBP_ROLE_SEQUENCE] = {.noun = "positions"},
    [SBP_ROLE_HEADS] = {.noun = "heads", .is_tensor_parallel = true},
    [SBP_ROLE_FEED_FORWARD] = {.noun = "feed-forward units", .is_tensor_parallel = true},
    [SBP_ROLE_VOCABULARY] = {.noun = "tokens", .is_tensor_parallel = true},
    [SBP_ROLE_EXPERT] = {.noun = "experts"}};

sbp_graph *sbp_graph_new(sbp_arena *arena)
{
    sbp_graph *graph = SBP_NEW(arena, sbp_graph, 1);
    graph->arena = graph->names.arena = graph->rules.arena = graph->defined.arena = arena;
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
    SBP_RETURN_CREATED(out, arena, err, new_graph(out, arena));
}

void sbp_graph_free(sbp_graph *graph)
{
    if (graph)
        sbp_arena_free(graph->arena);
}

int sbp_graph_find(const sbp_graph *graph, const char *name)
{
    const int *index = sbp_name_find(&graph->names, name);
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
    *sbp_name_slot(&graph->names, tensor->name) = SBP_COPY(graph->arena, &graph->tensors.count, 1);
    sbp_tensor *stored = SBP_PUSH(graph->arena, graph->tensors);
    *stored = *tensor;
    stored->name = sbp_copy(graph->arena, tensor->name, strlen(tensor->name) + 1);
    return stored;
}

static void store_op(sbp_graph *graph, const sbp_op *op)
{
    sbp_op *stored = SBP_PUSH(graph->arena, graph->ops);
    *stored = *op;
    stored->name = graph->tensors.at[op->tensor[op->rule->inputs]].name;
    stored->rule = sbp_intern(&graph->rules, op->rule, sizeof *op->rule);
    stored->attr = sbp_intern(&graph->rules, op->attr, sizeof(sbp_attrs));
}

void sbp_graph_end_layer(sbp_graph *graph, int first_op)
{
    for (int o = first_op; o < graph->ops.count; o++)
        graph->ops.at[o].layer = graph->layers;
    graph->layers++;
}

const char *sbp_layer_number_in(const char *name)
{
    const char *dot = name;
    while ((dot = strchr(dot, '.')) && !isdigit((unsigned char)dot[1]))
        dot++;
    return dot;
}

void sbp_graph_end_zone(sbp_graph *graph, int first_op, sbp_zone zone)
{
    for (int o = first_op; o < graph->ops.count; o++) {
        sbp_op *op = &graph->ops.at[o];
        op->zone = zone;
        for (int i = 0; i < op->rule->operands; i++)
            if (!sbp_has(op->def->index_inputs, i))
                graph->tensors.at[op->tensor[i]].zone = zone;
    }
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

void sbp_graph_keep_definitions(sbp_graph *copy)
{
    for (sbp_op *op = copy->ops.at; op < SBP_END(copy->ops); op++) {
        if (!op->def->given)
            continue;
        void **slot = sbp_name_slot(&copy->defined, op->def->name);
        if (!*slot) {
            sbp_op_def *own = *slot = SBP_COPY(copy->arena, op->def, 1);
            const char **texts[] = {&own->name, &own->rule.text, &own->rule.whole,
                                    &own->rule.summed, &own->rule.maxed};
            for (int t = 0; t < SBP_COUNT(texts); t++)
                *texts[t] = *texts[t] ? sbp_print(copy->arena, "%s", *texts[t]) : NULL;
            own->given = SBP_COPY(copy->arena, own->given, 1);
        }
        op->def = *slot;
    }
}

static sbp_status check_name(const sbp_graph *graph, const char *name, sbp_error *err)
{
    if (!name || !*name || !sbp_is_utf8(name, strlen(name)))
        return SBP_BAD_INPUT(err, "every tensor and op needs a name, in UTF-8");
    if (sbp_graph_find(graph, name) >= 0)
        return SBP_BAD_INPUT(err, "the graph has a tensor named %s already", name);
    return SBP_OK;
}

sbp_status sbp_graph_add_source(sbp_graph *graph, const sbp_tensor *tensor, sbp_error *err)
{
    SBP_TRY(check_name(graph, tensor->name, err));
    SBP_TRY(sbp_shape_check(&tensor->shape, err));
    SBP_TRY(sbp_dtype_check(tensor->dtype, err));
    if (tensor->kind == SBP_TENSOR_PARAMETER && sbp_dtype_is_integer(tensor->dtype) &&
        !tensor->is_state)
        return SBP_BAD_INPUT(err, "a parameter cannot hold integers; make it an input");
    sbp_tensor *stored = store_tensor(graph, tensor);
    stored->op = -1;
    for (int d = tensor->shape.dims; d < SBP_MAX_DIMS; d++) {
        stored->shape.extent[d] = 0;
        stored->role[d] = SBP_ROLE_NONE;
    }
    return SBP_OK;
}

static sbp_status add_source(sbp_graph *graph, const sbp_tensor_spec *spec, sbp_tensor_kind kind,
                             sbp_error *err)
{
    sbp_tensor tensor = {
        .name = spec->name, .kind = kind, .dtype = spec->dtype, .shape = spec->shape};
    memcpy(tensor.role, spec->role, sizeof tensor.role);
    for (int d = 0; d < spec->shape.dims && d < SBP_MAX_DIMS; d++)
        SBP_TRY(sbp_enum_check(spec->role[d], SBP_COUNT(sbp_roles) - 1, "role", err));
    return sbp_graph_add_source(graph, &tensor, err);
}

static int source(sbp_graph *graph, const sbp_tensor_spec *spec, sbp_tensor_kind kind)
{
    if (graph->error.status != SBP_OK)
        return -1;
    sbp_status status;
    SBP_GUARD(status, graph->arena, &graph->error, add_source(graph, spec, kind, &graph->error));
    if (sbp_error_at(spec->name, status, &graph->error) != SBP_OK)
        return -1;
    return graph->tensors.count - 1;
}

int sbp_graph_input(sbp_graph *graph, const sbp_tensor_spec *spec)
{
    return source(graph, spec, SBP_TENSOR_INPUT);
}

int sbp_graph_parameter(sbp_graph *graph, const sbp_tensor_spec *spec)
{
    return source(graph, spec, SBP_TENSOR_PARAMETER);
}

/* Checks the inputs, and gives their shapes and types. */
static sbp_status read_inputs(sbp_shape *shapes, sbp_dtype *types, const sbp_graph *graph,
                              const sbp_op *op, int count, sbp_error *err)
{
    const sbp_op_def *def = op->def;
    for (int i = 0; i < count && i < def->inputs; i++) {
        if (op->tensor[i] < 0 || op->tensor[i] >= graph->tensors.count)
            return SBP_BAD_INPUT(err, "input %d is not a tensor of this graph", i);
        const sbp_tensor *input = &graph->tensors.at[op->tensor[i]];
        bool index = sbp_has(def->index_inputs, i);
        if ((index || !def->takes_any_type) && index != sbp_dtype_is_integer(input->dtype))
            return SBP_BAD_INPUT(err, "input %d of %s must hold %s, and %s is %s", i, def->name,
                                 index ? "integers" : "floats", input->name,
                                 sbp_dtype_name(input->dtype));
        if (i == 0 && def->updates && input->kind != SBP_TENSOR_PARAMETER)
            return SBP_BAD_INPUT(err, "%s updates a parameter, and %s is none", def->name,
                                 input->name);
        shapes[i] = input->shape;
        types[i] = input->dtype;
    }
    return SBP_OK;
}

/* Integers are never partial. */
static void keep_integers_whole(sbp_rule *rule, const sbp_dtype *types)
{
    for (int o = 0; o < rule->operands; o++) {
        if (!sbp_dtype_is_integer(types[o]))
            continue;
        bool is_output = o >= rule->inputs;
        if (is_output || (rule->linear_jointly && sbp_has(rule->linear, o)))
            rule->linear = 0;
        rule->linear &= ~(1U << o);
        for (int f = 0; is_output && f < rule->factors; f++)
            if (rule->factor[f].dim[o] < 0)
                rule->factor[f].kind = SBP_FACTOR_WHOLE;
    }
}

static sbp_role role_among(const sbp_graph *graph, const sbp_op *op, int factor, int operands)
{
    for (int o = 0; o < operands; o++) {
        int dim = op->rule->factor[factor].dim[o];
        const sbp_role *role = graph->tensors.at[op->tensor[o]].role;
        if (dim >= 0 && role[dim] && sbp_rule_leads(op->rule, o, factor))
            return role[dim];
    }
    return SBP_ROLE_NONE;
}

sbp_role sbp_graph_factor_role(const sbp_graph *graph, const sbp_op *op, int factor)
{
    return role_among(graph, op, factor, op->rule->operands);
}

/* An output that has the experts of a sparse input is as sparse. */
static sbp_sparsity sparsity_of(const sbp_graph *graph, const sbp_op *op, int output)
{
    const sbp_rule *rule = op->rule;
    if (op->def->sparsity)
        return op->def->sparsity(rule, op->attr);
    for (int i = 0; i < rule->inputs; i++) {
        sbp_sparsity own = graph->tensors.at[op->tensor[i]].sparsity;
        for (int f = 0; f < rule->factors && sbp_is_sparse(&own); f++)
            if (rule->factor[f].dim[i] == own.dim && rule->factor[f].dim[output] >= 0) {
                own.dim = rule->factor[f].dim[output];
                return own;
            }
    }
    return (sbp_sparsity){0};
}

sbp_status sbp_graph_add_op(sbp_graph *graph, sbp_op op, int inputs, const sbp_shape *to,
                            sbp_error *err)
{
    sbp_rule rule;
    sbp_shape shapes[SBP_MAX_INPUTS];
    sbp_dtype types[SBP_MAX_OPERANDS] = {0};
    op.rule = &rule;
    op.layer = -1;
    op.block = graph->layers;
    SBP_TRY(check_name(graph, op.name, err));
    SBP_TRY(read_inputs(shapes, types, graph, &op, inputs, err));
    SBP_TRY(sbp_op_bind(&rule, op.def, shapes, inputs, to, op.attr, err));
    for (int o = inputs; o < rule.operands; o++) {
        sbp_tensor output = {.name = op.name,
                             .kind = SBP_TENSOR_ACTIVATION,
                             .dtype =
                                 sbp_op_output_type(op.def, o - inputs, types, inputs, op.attr),
                             .shape = rule.shape[o],
                             .op = graph->ops.count,
                             .operand = o};
        if (o > inputs) {
            output.name =
                sbp_print(graph->arena, "%s.%s", op.name, op.def->later_outputs[o - inputs - 1]);
            SBP_TRY(check_name(graph, output.name, err));
        }
        for (int f = 0; f < rule.factors; f++)
            if (sbp_rule_leads(&rule, o, f))
                output.role[rule.factor[f].dim[o]] = role_among(graph, &op, f, inputs);
        output.sparsity = sparsity_of(graph, &op, o);
        if (sbp_is_sparse(&output.sparsity))
            output.role[output.sparsity.dim] = SBP_ROLE_EXPERT;
        op.tensor[o] = graph->tensors.count;
        types[o] = output.dtype;
        store_tensor(graph, &output);
    }
    keep_integers_whole(&rule, types);
    store_op(graph, &op);
    return SBP_OK;
}

static sbp_status add_op(sbp_graph *graph, const sbp_op_spec *spec, sbp_error *err)
{
    sbp_op op = {.name = spec->name};
    const char *type = spec->type ? spec->type : "";
    if (!(op.def = sbp_name_find(&graph->defined, type)))
        SBP_TRY(sbp_op_find(&op.def, type, err));
    sbp_attrs attrs = sbp_attrs_default(op.def);
    for (int a = 0; a < SBP_MAX_ATTRS; a++)
        if (spec->attr[a].name)
            SBP_TRY(
                sbp_attrs_set(&attrs, op.def, spec->attr[a].name, &spec->attr[a].value, 1, err));
    for (int l = 0; l < SBP_MAX_LISTS; l++)
        if (spec->list[l].name)
            SBP_TRY(sbp_attrs_set(&attrs, op.def, spec->list[l].name, spec->list[l].item,
                                  spec->list[l].count, err));
    op.attr = attrs.slot;
    memcpy(op.tensor, spec->input, sizeof spec->input);
    return sbp_graph_add_op(graph, op, spec->inputs, spec->to, err);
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

void sbp_graph_layer(sbp_graph *graph, int first)
{
    if (graph->error.status != SBP_OK)
        return;
    int op = first >= 0 && first < graph->tensors.count ? graph->tensors.at[first].op : -1;
    if (op < 0 || graph->ops.at[op].block < graph->layers)
        sbp_error_set(&graph->error, SBP_ERR_INPUT,
                      "a layer begins with the output of an op that follows the layer before it");
    else
        sbp_graph_end_layer(graph, op);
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
