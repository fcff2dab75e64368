/* A text GraphDef's nodes. It says neither how many outputs a node has, nor which tensors are
 * results, so both follow from what the other nodes read. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "models/import/graphdef/graphdef.h"
#include "models/import/model_file.h"

enum { MOST_OUTPUTS = 1 << 16 };

/* What the nodes that read a node tell of it. */
typedef struct {
    int outputs;
    bool is_read, is_logged, is_variable;
    const sbp_tree *reader; /* a ReadVariableOp */
} usage;

typedef struct {
    sbp_arena *arena;
    sbp_model_file *file;
    sbp_file_graph *graph;
    sbp_map usages; /* by node */
    sbp_error *err;
} graphdef_reader;

static bool is_one_of(const char *type, const char *const *globs)
{
    while (*globs && fnmatch(*globs, type, 0) != 0)
        globs++;
    return *globs;
}

#define IS(type, ...) is_one_of(type, SBP_WORDS(__VA_ARGS__))

static usage *usage_of(graphdef_reader *r, const char *node, size_t length)
{
    void **known = sbp_map_slot(&r->usages, node, length);
    if (!*known)
        *known = SBP_NEW(r->arena, usage, 1);
    return *known;
}

static const sbp_tree *attribute_of(const sbp_tree *node, const char *name)
{
    SBP_EACH_CHILD (attribute, node, "attr")
        if (strcmp(sbp_tree_text(attribute, "key"), name) == 0)
            return sbp_tree_child(attribute, "value");
    return NULL;
}

static const sbp_tree *list_of(const sbp_tree *node, const char *name)
{
    return sbp_tree_child(attribute_of(node, name), "list");
}

/* In "node:1", or in a function "node:name:1", where the name is that of a group of outputs. */
static int output_index(const char *tensor)
{
    static const char *const later[][7] = {
        {"indices", "backprop", "r1", "output_true", "value_index", "batch_mean", "scale_backprop"},
        {"batch_variance", "offset_backprop"},
        {"reserve_space_1"},
        {"reserve_space_2"},
        {"reserve_space_3"}};
    const char *first = strchr(tensor, ':');
    const char *last = strrchr(tensor, ':');
    long index = last ? strtol(last + 1, NULL, 10) : 0;
    for (int g = 0; first != last && g < SBP_COUNT(later); g++)
        for (int n = 0; n < SBP_COUNT(later[g]) && later[g][n]; n++)
            if (strncmp(first + 1, later[g][n], (size_t)(last - first - 1)) == 0 &&
                !later[g][n][last - first - 1])
                index = g + 1;
    return (int)sbp_max(0, sbp_min(index, MOST_OUTPUTS));
}

static const char *tensor_name(graphdef_reader *r, const char *node, int index)
{
    int length = (int)strcspn(node, ":");
    return index          ? sbp_print(r->arena, "%.*s:%d", length, node, index)
           : node[length] ? sbp_print(r->arena, "%.*s", length, node)
                          : node;
}

static const char *note_read(graphdef_reader *r, const char *tensor, const sbp_tree *node)
{
    const char *type = sbp_tree_text(node, "op");
    usage *u = usage_of(r, tensor, strcspn(tensor, ":"));
    u->outputs = (int)sbp_max(u->outputs, output_index(tensor) + 1);
    u->is_read = true;
    u->is_logged |= strcmp(type, "ScalarSummary") == 0;
    if (strcmp(type, "ReadVariableOp") == 0)
        u->reader = node;
    return tensor_name(r, tensor, output_index(tensor));
}

/* Whether a field that takes one value has two, here or further in. */
static sbp_status check_single(const sbp_tree *tree, sbp_error *err)
{
    static const char *const single[] = {"name",           "op",   "key",    "value",
                                         "dtype",          "size", "tensor", "tensor_shape",
                                         "tensor_content", "list"};
    for (int i = 0; i < SBP_COUNT(single) && tree->first; i++)
        if (sbp_tree_count(tree, single[i]) > 1)
            return SBP_BAD_INPUT(err, "%s is given twice in the %s on line %d; keep one", single[i],
                                 tree->name, tree->line);
    if (strcmp(tree->name, "value") == 0 && tree->first != tree->last)
        return SBP_BAD_INPUT(err, "the value on line %d is given twice; keep one", tree->line);
    for (const sbp_tree *child = tree->first; child; child = child->next)
        SBP_TRY(check_single(child, err));
    return SBP_OK;
}

static sbp_status start_node(graphdef_reader *r, const sbp_tree *tree)
{
    sbp_file_node *node = sbp_file_add_node(r->arena, r->graph, SBP_FILE_OP,
                                            sbp_tree_text(tree, "op"), sbp_tree_text(tree, "name"));
    node->line = tree->line;
    if (!*node->name || !*node->type)
        return SBP_BAD_INPUT(r->err, "a node needs a name and an op");
    SBP_TRY(check_single(tree, r->err));
    SBP_EACH_CHILD (input, tree, "input")
        if (*input->text == '^')
            *SBP_PUSH(r->arena, node->after) = input->text + 1;
        else
            *SBP_PUSH(r->arena, node->inputs) = note_read(r, input->text, tree);
    SBP_EACH_CHILD (attribute, tree, "attr") {
        const char *key = sbp_tree_text(attribute, "key");
        if (node->attributes.count == SBP_MOST_ATTRIBUTES)
            return SBP_BAD_INPUT(r->err, "it has more than %d attributes", SBP_MOST_ATTRIBUTES);
        if (sbp_file_attribute(node, key))
            return SBP_BAD_INPUT(r->err, "the attribute %s is given twice; keep one", key);
        if (*key != '_')
            SBP_TRY(sbp_graphdef_attribute(sbp_file_add_attribute(r->arena, node, key), r->arena,
                                           sbp_tree_child(attribute, "value"), r->err));
    }
    bool is_handle = strcmp(sbp_tree_text(attribute_of(tree, "dtype"), "type"), "DT_RESOURCE") == 0;
    if (IS(node->type, "Variable", "VariableV2", "VarHandleOp") ||
        (is_handle && IS(node->type, "Placeholder")))
        node->kind = SBP_FILE_VARIABLE;
    else if (IS(node->type, "Placeholder", "PlaceholderV2", "IteratorGetNext*", "QueueDequeue*",
                "InfeedDequeue*"))
        node->kind = SBP_FILE_INPUT;
    else if (IS(node->type, "Const") && sbp_file_attribute(node, "value"))
        node->kind = (node->stored = sbp_file_attribute(node, "value")->tensor) ? SBP_FILE_CONSTANT
                                                                                : SBP_FILE_OP;
    usage_of(r, node->name, strlen(node->name))->is_variable = node->kind == SBP_FILE_VARIABLE;
    return SBP_OK;
}

/* The first of a node's types or shapes, under any of the attributes that list them. */
static const sbp_tree *first_listed(const sbp_tree *node, const char *field,
                                    const char *const *names)
{
    const sbp_tree *found = NULL;
    for (; *names && !found; names++)
        found = sbp_tree_child(
            list_of(node, *names) ? list_of(node, *names) : attribute_of(node, *names), field);
    return found;
}

static const sbp_tree *first_type(const sbp_tree *node)
{
    return first_listed(node, "type",
                        SBP_WORDS("_handle_dtypes", "dtype", "output_types", "component_types",
                                  "dtypes", "Tout", "T"));
}

/* A slot of an optimizer is named after its variable. */
static bool is_state(graphdef_reader *r, const sbp_file_node *node)
{
    const char *slash = strrchr(node->name, '/');
    return !node->stored->shape.dims || sbp_dtype_is_integer(sbp_item_type(node->stored->item)) ||
           (slash && usage_of(r, node->name, (size_t)(slash - node->name))->is_variable);
}

/* A function's variable is a placeholder, of which only those that read it know the shape. */
static sbp_status finish_variable(graphdef_reader *r, sbp_file_node *node, const sbp_tree *tree)
{
    bool is_handle = IS(node->type, "Placeholder");
    if (is_handle && !list_of(tree, "_handle_shapes"))
        tree = usage_of(r, node->name, strlen(node->name))->reader;
    const sbp_tree *type = first_type(tree);
    sbp_file_tensor *stored = SBP_NEW(r->arena, sbp_file_tensor, 1);
    const sbp_tree *shape = first_listed(
        tree, "shape", SBP_WORDS("_handle_shapes", is_handle ? "_output_shapes" : "shape"));
    sbp_record record;
    SBP_TRY(sbp_graphdef_shape(&record, shape, r->err));
    *stored = (sbp_file_tensor){
        .shape = record.shape,
        .item = type && record.has_shape ? sbp_graphdef_item(type->text) : SBP_ITEM_OTHER,
        .absence = record.has_shape ? "it is a variable"
                                    : "the file lacks this variable's shape; write it with "
                                      "as_graph_def(add_shapes=True)"};
    node->stored = stored;
    node->kind = is_state(r, node) ? SBP_FILE_SLOT : SBP_FILE_VARIABLE;
    return SBP_OK;
}

static sbp_status finish_node(graphdef_reader *r, sbp_file_node *node, const sbp_tree *tree)
{
    const sbp_tree *shape =
        first_listed(tree, "shape",
                     node->kind == SBP_FILE_INPUT
                         ? SBP_WORDS("_output_shapes", "output_shapes", "shape", "shapes")
                         : SBP_WORDS("_output_shapes"));
    const sbp_tree *type = first_type(tree);
    int outputs = (int)sbp_max(1, usage_of(r, node->name, strlen(node->name))->outputs);
    for (int o = 0; o < outputs || (shape && o < MOST_OUTPUTS); o++) {
        const char *name = *SBP_PUSH(r->arena, node->outputs) = tensor_name(r, node->name, o);
        sbp_record *record = sbp_file_add_record(r->arena, r->graph, name);
        SBP_TRY(sbp_graphdef_shape(record, shape, r->err));
        record->has_shape &= !IS(node->type, "VarHandleOp");
        record->has_item = type;
        record->item = type ? sbp_graphdef_item(type->text) : SBP_ITEM_FP32;
        if (shape)
            shape = sbp_tree_again(shape);
        if (type && sbp_tree_again(type))
            type = sbp_tree_again(type);
    }
    return node->kind == SBP_FILE_VARIABLE ? finish_variable(r, node, tree) : SBP_OK;
}

static sbp_status at_node(const graphdef_reader *r, const sbp_tree *node, sbp_status status)
{
    if (status == SBP_OK)
        return status;
    return sbp_error_at(sbp_print(r->arena, "%s:%d", r->file->path, node->line), status, r->err);
}

static sbp_status read_nodes(graphdef_reader *r, const sbp_tree *graph, const char *field)
{
    int index = 0;
    SBP_EACH_CHILD (node, graph, field)
        SBP_TRY(at_node(r, node, start_node(r, node)));
    SBP_EACH_CHILD (node, graph, field)
        SBP_TRY(at_node(r, node, finish_node(r, &r->graph->nodes.at[index++], node)));
    return SBP_OK;
}

static sbp_status read_function(graphdef_reader r, const sbp_tree *function)
{
    const sbp_tree *signature = sbp_tree_child(function, "signature");
    const char *name = sbp_tree_text(signature, "name");
    r.graph = *sbp_name_slot(&r.file->functions, name) = SBP_NEW(r.arena, sbp_file_graph, 1);
    r.usages = (sbp_map){.arena = r.arena};
    sbp_map returned = {.arena = r.arena};
    SBP_EACH_CHILD (input, signature, "input_arg")
        *SBP_PUSH(r.arena, r.graph->inputs) = sbp_tree_text(input, "name");
    SBP_EACH_CHILD (result, function, "ret") {
        const char *key = sbp_tree_text(result, "key");
        *sbp_name_slot(&returned, key) =
            (void *)note_read(&r, sbp_tree_text(result, "value"), NULL);
    }
    SBP_EACH_CHILD (output, signature, "output_arg") {
        const char *key = sbp_tree_text(output, "name");
        const char *tensor = sbp_name_find(&returned, key);
        *SBP_PUSH(r.arena, r.graph->outputs) = tensor ? tensor : key;
    }
    return read_nodes(&r, function, "node_def");
}

/* Gradients that nothing applies are spare. */
static void offer_outputs(graphdef_reader *r)
{
    for (int n = 0; n < r->graph->nodes.count; n++) {
        const char *name = r->graph->nodes.at[n].name;
        const usage *u = usage_of(r, name, strlen(name));
        sbp_names *list = IS(name, "gradients*", "*/gradients*", "gradient_tape/*")
                              ? &r->file->spare_outputs
                              : &r->graph->outputs;
        if (!u->is_read || u->is_logged)
            *SBP_PUSH(r->arena, *list) = name;
    }
}

sbp_status sbp_graphdef_read(sbp_model_file *file, sbp_arena *arena, sbp_bytes bytes,
                             sbp_error *err)
{
    static const sbp_mapping *const tables[] = {sbp_common_mappings,  sbp_graphdef_arithmetic,
                                                sbp_graphdef_tensors, sbp_graphdef_layers,
                                                sbp_graphdef_state,   NULL};
    const sbp_tree *graph = NULL;
    graphdef_reader r = {.arena = arena,
                         .file = file,
                         .graph = &file->graph,
                         .usages = {.arena = arena},
                         .err = err};
    SBP_TRY(sbp_textproto_parse(&graph, arena, bytes, file->path, err));
    if (sbp_tree_child(graph, "meta_graphs"))
        graph = sbp_tree_child(graph, "meta_graphs");
    if (sbp_tree_child(graph, "graph_def"))
        graph = sbp_tree_child(graph, "graph_def");
    if (!sbp_tree_child(graph, "node"))
        return SBP_BAD_INPUT(err, "%s has no nodes, so it is not a TensorFlow GraphDef",
                             file->path);
    file->format = "graphdef";
    file->mappings = tables;
    file->guesses_outputs = true;
    SBP_EACH_CHILD (function, sbp_tree_child(graph, "library"), "function")
        SBP_TRY(read_function(r, function));
    SBP_TRY(read_nodes(&r, graph, "node"));
    offer_outputs(&r);
    return SBP_OK;
}
