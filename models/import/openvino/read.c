/* The layers of an OpenVINO IR, with the constants of its .bin. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "formats/tree.h"
#include "models/import/model_file.h"
#include "models/import/openvino/openvino.h"

typedef struct {
    sbp_arena *arena;
    const char *path, *bin_path;
    sbp_bytes bin;
    sbp_map names; /* that tensors have taken */
    sbp_error *err;
} ir_reader;

/* The net, or a branch. */
typedef struct {
    sbp_file_graph *graph;
    sbp_map made;    /* the tensor of an output port, by port_key() */
    sbp_map sources; /* the edge into an input port, likewise */
    sbp_map ends;    /* the tensor of a Parameter or a Result, by the layer's id */
} body;

static const char *port_key(const ir_reader *r, const char *layer, const char *port)
{
    return sbp_print(r->arena, "%s:%s", layer, port);
}

static sbp_item item_of(const char *type)
{
    static const char *const names[][2] = {
        /* in the order of sbp_item */
        {"f32", "fp32"}, {"f16", "fp16"}, {"bf16", ""}, {"f64", "fp64"}, {"boolean", "bool"},
        {"i8", ""},      {"u8", ""},      {"i16", ""},  {"u16", ""},     {"i32", ""},
        {"u32", ""},     {"i64", ""},     {"u64", ""}};
    for (int i = 0; i < SBP_COUNT(names) && *type; i++)
        if (strcasecmp(type, names[i][0]) == 0 || strcasecmp(type, names[i][1]) == 0)
            return (sbp_item)i;
    return strcasecmp(type, "string") == 0 ? SBP_ITEM_OTHER : SBP_ITEM_PACKED;
}

/* None, unless all are numbers. */
static sbp_numbers numbers_of(const ir_reader *r, const char *text)
{
    static const char between[] = ", []";
    sbp_numbers numbers = sbp_numbers_new(r->arena, (int64_t)(strlen(text) + 1) / 2);
    for (numbers.count = 0; *(text += strspn(text, between)); text += strcspn(text, between))
        if (!sbp_tree_number(&numbers.at[numbers.count++], text, strcspn(text, between)))
            return (sbp_numbers){0};
    return numbers;
}

static sbp_status read_port(sbp_record *record, const sbp_tree *port, sbp_error *err)
{
    record->has_item = sbp_tree_child(port, "precision");
    record->item = record->has_item ? item_of(sbp_tree_text(port, "precision")) : SBP_ITEM_FP32;
    record->has_shape = true;
    SBP_EACH_CHILD (dim, port, "dim") {
        double extent = 0;
        if (record->shape.dims == SBP_MAX_DIMS || !sbp_tree_number(&extent, dim->text, dim->size))
            return SBP_BAD_INPUT(err, "a port has up to %d dimensions, each a number",
                                 SBP_MAX_DIMS);
        record->shape.extent[record->shape.dims++] = sbp_max(-1, sbp_whole(extent));
    }
    return SBP_OK;
}

/* A port's names are those of the source model, and numbers that tracing made up. */
static const char *given_name(const ir_reader *r, const sbp_tree *port)
{
    for (const char *at = sbp_tree_text(port, "names"); *at; at += *at == ',') {
        size_t length = strcspn(at, ",");
        if (strspn(at, "0123456789") < length)
            return sbp_print(r->arena, "%.*s", (int)length, at);
        at += length;
    }
    return NULL;
}

static const char *take_name(ir_reader *r, const char *name, const char *key)
{
    while (*sbp_name_slot(&r->names, name) || !*name)
        name = sbp_print(r->arena, "%s#%s", name, key);
    return *sbp_name_slot(&r->names, name) = (void *)name;
}

static sbp_status read_constant(ir_reader *r, sbp_file_node *node, const sbp_tree *data,
                                const sbp_record *record)
{
    sbp_file_tensor *stored = SBP_NEW(r->arena, sbp_file_tensor, 1);
    sbp_item item = item_of(sbp_tree_text(data, "element_type"));
    unsigned long long offset = strtoull(sbp_tree_text(data, "offset"), NULL, 10);
    unsigned long long size = strtoull(sbp_tree_text(data, "size"), NULL, 10);
    sbp_error cause;
    if (size && !r->bin.data && sbp_file_map(&r->bin, r->arena, r->bin_path, &cause) != SBP_OK)
        return SBP_BAD_INPUT(
            r->err,
            "%s%s. An IR keeps its constants there, and the shapes depend on them; "
            "put the .bin beside the .xml, under the same name",
            sbp_path_exists(r->bin_path) ? cause.message : r->bin_path,
            sbp_path_exists(r->bin_path) ? "" : " is missing");
    if (size && (offset > r->bin.size || size > r->bin.size - offset))
        return SBP_BAD_INPUT(
            r->err,
            "%s is cut short, or is another model's: it has %s bytes, and %s lies past them",
            r->bin_path, sbp_count_text((int64_t)r->bin.size).text, node->name);
    *stored = (sbp_file_tensor){.shape = record->shape,
                                .item = item,
                                .encoding = item,
                                .data = size ? r->bin.data + offset : NULL,
                                .count = (int64_t)size / sbp_item_bytes(item),
                                .absence = item == SBP_ITEM_PACKED ? "they are packed" : NULL};
    node->kind = SBP_FILE_WEIGHT;
    node->stored = stored;
    return SBP_OK;
}

static sbp_status read_body(body *b, ir_reader *r, const sbp_tree *net, bool is_top);

/* Its inputs are the If's after the condition, and its outputs are in the order of their ports. */
static sbp_status read_branch(ir_reader *r, sbp_file_node *node, const sbp_tree *layer,
                              const char *side)
{
    const sbp_tree *ports = sbp_tree_child(layer, sbp_print(r->arena, "%s_port_map", side));
    const char *name = sbp_print(r->arena, "%s_body", side);
    body b = {.graph = SBP_NEW(r->arena, sbp_file_graph, 1)};
    sbp_map outer = {.arena = r->arena};
    if (!ports)
        return SBP_OK;
    SBP_TRY(read_body(&b, r, sbp_tree_child(layer, name), false));
    sbp_file_add_attribute(r->arena, node, name)->graph = b.graph;
    for (const sbp_tree *port = ports->first; port; port = port->next)
        *sbp_name_slot(&outer, port_key(r, port->name, sbp_tree_text(port, "external_port_id"))) =
            *sbp_name_slot(&b.ends, sbp_tree_text(port, "internal_layer_id"));
    int inputs = sbp_tree_count(sbp_tree_child(layer, "input"), "port");
    for (int i = 1; i < inputs; i++) {
        const char *tensor = *sbp_name_slot(&outer, sbp_print(r->arena, "input:%d", i));
        *SBP_PUSH(r->arena, b.graph->inputs) =
            tensor ? tensor : sbp_print(r->arena, "unused %d", i);
    }
    for (int o = 0; o < inputs + node->outputs.count; o++) {
        const char *tensor = *sbp_name_slot(&outer, sbp_print(r->arena, "output:%d", o));
        if (tensor)
            *SBP_PUSH(r->arena, b.graph->outputs) = tensor;
    }
    return SBP_OK;
}

static sbp_status read_layer(ir_reader *r, body *b, const sbp_tree *layer, bool is_top)
{
    const char *id = sbp_tree_text(layer, "id");
    const sbp_tree *data = sbp_tree_child(layer, "data");
    sbp_file_node node = {.kind = SBP_FILE_OP,
                          .name = sbp_tree_text(layer, "name"),
                          .type = sbp_tree_text(layer, "type"),
                          .line = layer->line};
    bool is_input = strcmp(node.type, "Parameter") == 0;
    sbp_record *record = NULL;
    SBP_EACH_CHILD (port, sbp_tree_child(layer, "output"), "port") {
        const char *key = port_key(r, id, sbp_tree_text(port, "id"));
        bool is_result = sbp_name_find(&b->sources, sbp_print(r->arena, "result %s", key));
        const char *given = is_input || is_result ? given_name(r, port) : NULL;
        const char *name = take_name(r, given ? given : node.name, key);
        *sbp_name_slot(&b->made, key) = (void *)(*SBP_PUSH(r->arena, node.outputs) = name);
        SBP_TRY(read_port(record = sbp_file_add_record(r->arena, b->graph, name), port, r->err));
        /* A port without dimensions may also have any number of them. */
        record->has_shape =
            record->shape.dims || (is_input && strcmp(sbp_tree_text(data, "shape"), "...") != 0);
    }
    for (const sbp_tree *given = data ? data->first : NULL; given; given = given->next) {
        sbp_attribute *attribute = sbp_file_add_attribute(r->arena, &node, given->name);
        attribute->text = given->text;
        attribute->numbers = numbers_of(r, strcmp(given->name, "destination_type") == 0
                                               ? sbp_print(r->arena, "%d", item_of(given->text))
                                               : given->text);
    }
    if (is_input && record) {
        *sbp_name_slot(&b->ends, id) = (void *)node.outputs.at[0];
        node.kind = SBP_FILE_INPUT;
    }
    if (strcmp(node.type, "Const") == 0 && record)
        SBP_TRY(read_constant(r, &node, data, record));
    SBP_TRY(read_branch(r, &node, layer, "then"));
    SBP_TRY(read_branch(r, &node, layer, "else"));
    if (is_input && !is_top) /* the caller gives it */
        node = (sbp_file_node){.type = ""};
    *SBP_PUSH(r->arena, b->graph->nodes) = node;
    return SBP_OK;
}

static sbp_status connect_inputs(ir_reader *r, body *b, sbp_file_node *node, const sbp_tree *layer)
{
    SBP_EACH_CHILD (port, sbp_tree_child(layer, "input"), "port") {
        const char *source = *sbp_name_slot(
            &b->sources, port_key(r, sbp_tree_text(layer, "id"), sbp_tree_text(port, "id")));
        const char *tensor = source ? *sbp_name_slot(&b->made, source) : NULL;
        if (!tensor)
            return SBP_BAD_INPUT(r->err, "%s:%d: no edge leads from a layer to port %s of %s",
                                 r->path, port->line, sbp_tree_text(port, "id"),
                                 sbp_tree_text(layer, "name"));
        *SBP_PUSH(r->arena, node->inputs) = tensor;
    }
    return SBP_OK;
}

/* Also marks the ports that are results, since they keep their given names. */
static void read_edges(body *b, const ir_reader *r, const sbp_tree *net)
{
    sbp_map results = {.arena = r->arena};
    SBP_EACH_CHILD (layer, sbp_tree_child(net, "layers"), "layer")
        if (strcmp(sbp_tree_text(layer, "type"), "Result") == 0)
            *sbp_name_slot(&results, sbp_tree_text(layer, "id")) = b;
    SBP_EACH_CHILD (edge, sbp_tree_child(net, "edges"), "edge") {
        const char *from =
            port_key(r, sbp_tree_text(edge, "from-layer"), sbp_tree_text(edge, "from-port"));
        const char *to = sbp_tree_text(edge, "to-layer");
        *sbp_name_slot(&b->sources, port_key(r, to, sbp_tree_text(edge, "to-port"))) = (void *)from;
        if (*sbp_name_slot(&results, to))
            *sbp_name_slot(&b->sources, sbp_print(r->arena, "result %s", from)) = b;
    }
}

static sbp_status read_body(body *b, ir_reader *r, const sbp_tree *net, bool is_top)
{
    sbp_file_graph *graph = b->graph;
    int index = 0;
    int kept = 0;
    b->made.arena = b->sources.arena = b->ends.arena = r->arena;
    read_edges(b, r, net);
    SBP_EACH_CHILD (layer, sbp_tree_child(net, "layers"), "layer") {
        sbp_status status = read_layer(r, b, layer, is_top);
        SBP_TRY(is_top ? sbp_error_at(r->path, status, r->err) : status);
    }
    SBP_EACH_CHILD (layer, sbp_tree_child(net, "layers"), "layer") {
        sbp_file_node *node = &graph->nodes.at[index++];
        SBP_TRY(connect_inputs(r, b, node, layer));
        bool is_result = strcmp(node->type, "Result") == 0 && node->inputs.count;
        if (is_result)
            *sbp_name_slot(&b->ends, sbp_tree_text(layer, "id")) = (void *)node->inputs.at[0];
        if (is_result && is_top)
            *SBP_PUSH(r->arena, graph->outputs) = node->inputs.at[0];
        if (!is_result && node->name)
            graph->nodes.at[kept++] = *node;
    }
    graph->nodes.count = kept;
    return SBP_OK;
}

static const char *find(sbp_bytes text, const char *word)
{
    for (size_t i = 0; i + strlen(word) <= text.size; i++)
        if (memcmp(text.data + i, word, strlen(word)) == 0)
            return text.data + i;
    return NULL;
}

/* Expat names the first fault, and a file that was copied from a web page has several. */
static sbp_status explain_damage(const char *path, sbp_bytes text, sbp_error *err)
{
    const char *net = find(text, "<net ");
    const char *start = find(text, "<?xml") ? find(text, "<?xml") : net;
    const char *causes[3];
    int count = 0;
    if (!net)
        return SBP_ERR_INPUT;
    const char *gap = memchr(net, '>', (size_t)(text.data + text.size - net));
    while (gap && ++gap < text.data + text.size && isspace((unsigned char)*gap))
        ;
    bool is_numbered = gap && gap < text.data + text.size && isdigit((unsigned char)*gap);
    if (is_numbered)
        causes[count++] = "it was pasted with line numbers between its tags";
    if (start - text.data > (find((sbp_bytes){text.data, 3}, "\xef\xbb\xbf") ? 3 : is_numbered))
        causes[count++] = "it has other text before the XML";
    if (!find(text, "</net>"))
        causes[count++] = "it is cut short, with no </net>";
    sbp_text all = {0};
    for (int c = 0; c < count; c++)
        sbp_text_add(&all, "%s%s", !c ? "" : c + 1 < count ? ", " : ", and ", causes[c]);
    if (!count)
        return SBP_ERR_INPUT;
    return SBP_BAD_INPUT(err, "%s is not valid XML: %s; download the raw .xml, with its .bin", path,
                         all.text);
}

sbp_status sbp_openvino_read(sbp_model_file *file, sbp_arena *arena, sbp_bytes bytes,
                             sbp_error *err)
{
    static const sbp_mapping *const tables[] = {sbp_common_mappings, sbp_openvino_arithmetic,
                                                sbp_openvino_tensors, sbp_openvino_layers, NULL};
    const char *path = file->path;
    const sbp_tree *net = NULL;
    if (!sbp_path_ends_with(path, ".xml"))
        return SBP_BAD_INPUT(
            err, "%s: give an OpenVINO IR by its path, so that its .bin can be found", path);
    sbp_status status = sbp_xml_parse(&net, arena, bytes, path, err);
    SBP_TRY(status == SBP_ERR_INPUT ? explain_damage(path, bytes, err) : status);
    if (strcmp(net->name, "net") != 0 || !sbp_tree_child(net, "layers"))
        return SBP_BAD_INPUT(err, "%s has no <net> with <layers>, so it is not an OpenVINO IR",
                             path);
    file->format = "openvino";
    file->mappings = tables;
    file->version = strtol(sbp_tree_text(net, "version"), NULL, 10);
    if (file->version < 10)
        return SBP_BAD_INPUT(err,
                             "%s has IR version \"%s\", and sbp reads 10 and later; convert the "
                             "model again with ovc",
                             path, sbp_tree_text(net, "version"));
    ir_reader r = {.arena = arena,
                   .path = path,
                   .bin_path =
                       sbp_print(arena, "%.*sbin", (int)(strlen(path) - strlen("xml")), path),
                   .names.arena = arena,
                   .err = err};
    *SBP_PUSH(arena, file->side_files) = r.bin_path;
    return read_body(&(body){.graph = &file->graph}, &r, net, true);
}
