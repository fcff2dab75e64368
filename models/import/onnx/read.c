/* An ONNX file's nodes, through the decoder that protobuf-c makes from onnx.proto. */
#include <stdlib.h>
#include <string.h>

#include "formats/protobuf.h"
#include "models/import/model_file.h"
#include "models/import/onnx/onnx.h"
#include "onnx.pb-c.h"

enum { MOST_STACK_BYTES = 1 << 18 }; /* some hundred messages inside each other */

typedef struct {
    sbp_arena *arena;
    sbp_model_file *file;
    sbp_map external; /* the files of values, by name */
    const char *stack;
    bool is_too_deep;
    sbp_error *err;
} onnx_reader;

/* The decoder recurses without a limit, and allocates at each level, so this is where it stops. */
static void *allocate(void *context, size_t size_bytes)
{
    onnx_reader *r = context;
    r->is_too_deep |= labs(r->stack - (const char *)__builtin_frame_address(0)) > MOST_STACK_BYTES;
    return r->is_too_deep ? NULL : sbp_alloc(r->arena, size_bytes, 1);
}

static void keep(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

static const char *text_of(const char *text)
{
    return text ? text : "";
}

/* NULL for ONNX's own. */
static const char *domain_of(const char *domain)
{
    return domain && *domain && strcmp(domain, "ai.onnx") != 0 ? domain : NULL;
}

static const char *external_key(const Onnx__TensorProto *tensor, const char *key)
{
    for (size_t i = 0; i < tensor->n_external_data; i++)
        if (strcmp(text_of(tensor->external_data[i]->key), key) == 0)
            return text_of(tensor->external_data[i]->value);
    return "";
}

/* Returns why there are no values, or NULL. */
static const char *find_external(sbp_file_tensor *stored, onnx_reader *r,
                                 const Onnx__TensorProto *tensor)
{
    const char *name = external_key(tensor, "location");
    const char *path = sbp_path_inside(r->arena, r->file->path, name);
    if (!path)
        return sbp_print(r->arena, "they are in %s, which lies outside the model's folder", name);
    void **known = sbp_name_slot(&r->external, path);
    if (!*known) {
        *known = SBP_NEW(r->arena, sbp_bytes, 1);
        sbp_file_map(*known, r->arena, path, NULL);
        *SBP_PUSH(r->arena, r->file->side_files) = path;
    }
    const sbp_bytes *bytes = *known;
    unsigned long long offset = strtoull(external_key(tensor, "offset"), NULL, 10);
    if (offset >= bytes->size)
        return sbp_print(r->arena, "they are in %s, which is missing or cut short", path);
    unsigned long long length = strtoull(external_key(tensor, "length"), NULL, 10);
    if (!length || length > bytes->size - offset)
        length = bytes->size - offset;
    stored->data = bytes->data + offset;
    stored->encoding = stored->item;
    stored->count = (int64_t)length / sbp_item_bytes(stored->item);
    return NULL;
}

static sbp_file_tensor *read_shape(onnx_reader *r, const int64_t *extents, size_t dims,
                                   int32_t type)
{
    sbp_file_tensor *stored = SBP_NEW(r->arena, sbp_file_tensor, 1);
    stored->item = stored->encoding = dims > SBP_MAX_DIMS ? SBP_ITEM_OTHER : sbp_onnx_item(type);
    stored->absence = dims > SBP_MAX_DIMS ? "it has too many dimensions" : "they are not read";
    for (size_t d = 0; dims <= SBP_MAX_DIMS && d < dims; d++)
        stored->shape.extent[stored->shape.dims++] = extents[d];
    return stored;
}

static const sbp_file_tensor *read_tensor(onnx_reader *r, const Onnx__TensorProto *t)
{
    const struct {
        const void *data;
        size_t count;
        sbp_item encoding;
    } forms[] = {{.data = t->float_data, .count = t->n_float_data, .encoding = SBP_ITEM_FP32},
                 {.data = t->int32_data, .count = t->n_int32_data, .encoding = SBP_ITEM_INT32},
                 {.data = t->int64_data, .count = t->n_int64_data, .encoding = SBP_ITEM_INT64},
                 {.data = t->double_data, .count = t->n_double_data, .encoding = SBP_ITEM_FP64},
                 {.data = t->uint64_data, .count = t->n_uint64_data, .encoding = SBP_ITEM_UINT64}};
    sbp_file_tensor *stored = read_shape(r, t->dims, t->n_dims, t->data_type);
    if (stored->item >= SBP_ITEM_PACKED)
        return stored;
    stored->data = t->raw_data.data;
    stored->count = (int64_t)t->raw_data.len / sbp_item_bytes(stored->item);
    for (int f = 0; f < SBP_COUNT(forms); f++)
        if (forms[f].count) {
            stored->data = forms[f].data;
            stored->count = (int64_t)forms[f].count;
            stored->encoding = forms[f].encoding;
        }
    stored->absence = t->data_location ? find_external(stored, r, t) : NULL;
    double elements = 1;
    for (int d = 0; d < stored->shape.dims; d++)
        elements *= (double)stored->shape.extent[d];
    if (!stored->absence && (double)stored->count < elements)
        stored->absence = "the file holds too few of them";
    return stored;
}

static const sbp_file_tensor *read_sparse(onnx_reader *r, const Onnx__SparseTensorProto *t)
{
    return read_shape(r, t->dims, t->n_dims, t->values ? t->values->data_type : 0);
}

static void read_records(sbp_file_graph *graph, onnx_reader *r, Onnx__ValueInfoProto **all,
                         size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const Onnx__TypeProto *type = all[i]->type;
        if (!type || !type->value_case)
            continue;
        const Onnx__TypeProto__Tensor *tensor =
            type->value_case == ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE ? type->tensor_type : NULL;
        const Onnx__TensorShapeProto *shape = tensor ? tensor->shape : NULL;
        bool is_plain = tensor && (!shape || shape->n_dim <= SBP_MAX_DIMS);
        sbp_record *record = sbp_file_add_record(r->arena, graph, text_of(all[i]->name));
        record->has_item = !is_plain || tensor->elem_type;
        record->item = !is_plain          ? SBP_ITEM_OTHER
                       : record->has_item ? sbp_onnx_item(tensor->elem_type)
                                          : SBP_ITEM_FP32;
        record->has_shape = is_plain && shape;
        for (size_t d = 0; record->has_shape && d < shape->n_dim; d++) {
            const Onnx__TensorShapeProto__Dimension *dim = shape->dim[d];
            bool is_fixed = dim->value_case == ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE;
            record->shape.extent[record->shape.dims++] =
                is_fixed ? sbp_max(-1, dim->dim_value) : -1;
            if (!is_fixed && dim->value_case && *dim->dim_param)
                record->symbol[d] = dim->dim_param;
        }
    }
}

static void read_graph(sbp_file_graph *graph, onnx_reader *r, const Onnx__GraphProto *proto);

static void read_attribute(sbp_attribute *out, onnx_reader *r, const Onnx__AttributeProto *a)
{
    out->reference = a->ref_attr_name && *a->ref_attr_name ? a->ref_attr_name : NULL;
    out->numbers = sbp_numbers_new(r->arena, (int64_t)(a->n_ints + a->n_floats));
    for (size_t i = 0; i < a->n_ints + a->n_floats; i++)
        out->numbers.at[i] = i < a->n_ints ? (double)a->ints[i] : a->floats[i - a->n_ints];
    if (a->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT ||
        a->type == ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT ||
        (!a->type && (a->has_f || a->has_i))) {
        out->numbers = sbp_numbers_new(r->arena, 1);
        out->numbers.at[0] = (double)a->i + a->f;
    }
    if (a->s.len)
        out->text = memcpy(sbp_alloc(r->arena, a->s.len + 1, 1), a->s.data, a->s.len);
    out->tensor = a->t               ? read_tensor(r, a->t)
                  : a->sparse_tensor ? read_sparse(r, a->sparse_tensor)
                                     : NULL;
    if (a->g) {
        sbp_file_graph *graph = SBP_NEW(r->arena, sbp_file_graph, 1);
        read_graph(graph, r, a->g);
        out->graph = graph;
    }
}

static sbp_names names_of(char **names, size_t count)
{
    return (sbp_names){.at = (const char **)names, .count = (int)count, .capacity = (int)count};
}

static void read_nodes(sbp_file_graph *graph, onnx_reader *r, Onnx__NodeProto **nodes, size_t count)
{
    for (size_t n = 0; n < count; n++) {
        const Onnx__NodeProto *proto = nodes[n];
        const char *name =
            *text_of(proto->name) || !proto->n_output ? text_of(proto->name) : proto->output[0];
        sbp_file_node *node =
            sbp_file_add_node(r->arena, graph, SBP_FILE_OP, text_of(proto->op_type), name);
        node->domain = domain_of(proto->domain);
        node->inputs = names_of(proto->input, proto->n_input);
        node->outputs = names_of(proto->output, proto->n_output);
        for (size_t a = 0; a < proto->n_attribute; a++)
            read_attribute(
                sbp_file_add_attribute(r->arena, node, text_of(proto->attribute[a]->name)), r,
                proto->attribute[a]);
        if (!node->domain && strcmp(node->type, "Constant") == 0 && proto->n_attribute &&
            (node->stored = node->attributes.at[0].tensor))
            node->kind = SBP_FILE_CONSTANT;
    }
}

/* An input that has an initializer is that weight, so weights come first. */
static void add_source(sbp_file_graph *graph, onnx_reader *r, sbp_map *seen, const char *name,
                       const sbp_file_tensor *stored)
{
    void **is_seen = sbp_name_slot(seen, name);
    if (*is_seen && !stored)
        return;
    sbp_file_node *node = *is_seen =
        sbp_file_add_node(r->arena, graph, stored ? SBP_FILE_WEIGHT : SBP_FILE_INPUT,
                          stored ? "initializer" : "input", name);
    node->stored = stored;
    *SBP_PUSH(r->arena, node->outputs) = name;
}

static void read_graph(sbp_file_graph *graph, onnx_reader *r, const Onnx__GraphProto *proto)
{
    sbp_map seen = {.arena = r->arena};
    for (size_t i = 0; i < proto->n_initializer; i++)
        add_source(graph, r, &seen, text_of(proto->initializer[i]->name),
                   read_tensor(r, proto->initializer[i]));
    for (size_t i = 0; i < proto->n_sparse_initializer; i++) {
        const Onnx__SparseTensorProto *sparse = proto->sparse_initializer[i];
        add_source(graph, r, &seen, sparse->values ? text_of(sparse->values->name) : "",
                   read_sparse(r, sparse));
    }
    for (size_t i = 0; i < proto->n_input; i++)
        add_source(graph, r, &seen, text_of(proto->input[i]->name), NULL);
    for (size_t o = 0; o < proto->n_output; o++)
        *SBP_PUSH(r->arena, graph->outputs) = text_of(proto->output[o]->name);
    read_records(graph, r, proto->value_info, proto->n_value_info);
    read_records(graph, r, proto->output, proto->n_output);
    read_records(graph, r, proto->input, proto->n_input);
    read_nodes(graph, r, proto->node, proto->n_node);
}

/* These two fields are newer than the onnx.proto of many systems, so they are found by number. */
static void read_function_extras(sbp_file_graph *graph, onnx_reader *r, sbp_bytes encoded)
{
    enum { DEFAULTS = 11, RECORDS = 12 };
    ProtobufCAllocator allocator = {.alloc = allocate, .free = keep, .allocator_data = r};
    sbp_bytes field;
    for (sbp_bytes rest = encoded; sbp_wire_find(&field, &rest, DEFAULTS, SBP_WIRE_SIZED);) {
        const Onnx__AttributeProto *a =
            onnx__attribute_proto__unpack(&allocator, field.size, (const uint8_t *)field.data);
        if (a)
            read_attribute(sbp_file_add_attribute(r->arena, &graph->defaults, text_of(a->name)), r,
                           a);
    }
    for (sbp_bytes rest = encoded; sbp_wire_find(&field, &rest, RECORDS, SBP_WIRE_SIZED);) {
        Onnx__ValueInfoProto *record =
            onnx__value_info_proto__unpack(&allocator, field.size, (const uint8_t *)field.data);
        read_records(graph, r, &record, record != NULL);
    }
}

static sbp_status read_function(onnx_reader *r, const Onnx__FunctionProto *proto, sbp_bytes encoded)
{
    const char *domain = domain_of(proto->domain);
    const char *name =
        sbp_print(r->arena, "%s%s%s", text_of(domain), domain ? "." : "", text_of(proto->name));
    void **place = sbp_name_slot(&r->file->functions, name);
    if (*place)
        return SBP_BAD_INPUT(r->err,
                             "%s overloads the function %s; inline it, with "
                             "onnx.inliner.inline_local_functions",
                             r->file->path, name);
    sbp_file_graph *graph = *place = SBP_NEW(r->arena, sbp_file_graph, 1);
    graph->inputs = names_of(proto->input, proto->n_input);
    graph->outputs = names_of(proto->output, proto->n_output);
    read_nodes(graph, r, proto->node, proto->n_node);
    read_function_extras(graph, r, encoded);
    return SBP_OK;
}

sbp_status sbp_onnx_read(sbp_model_file *file, sbp_arena *arena, sbp_bytes bytes, sbp_error *err)
{
    static const sbp_mapping *const tables[] = {sbp_common_mappings, sbp_onnx_arithmetic,
                                                sbp_onnx_tensors,    sbp_onnx_layers,
                                                sbp_onnx_fused,      NULL};
    onnx_reader r = {.arena = arena,
                     .file = file,
                     .external = {.arena = arena},
                     .stack = __builtin_frame_address(0),
                     .err = err};
    sbp_onnx_parts parts;
    const Onnx__ModelProto *model =
        !sbp_onnx_split(&parts, arena, bytes)
            ? NULL
            : onnx__model_proto__unpack(
                  &(ProtobufCAllocator){.alloc = allocate, .free = keep, .allocator_data = &r},
                  parts.model.size, (const uint8_t *)parts.model.data);
    if (r.is_too_deep)
        return SBP_BAD_INPUT(err, "%s nests its graphs too deeply", file->path);
    if (!model || !model->graph)
        return SBP_BAD_INPUT(
            err, "%s %s", file->path,
            *sbp_content_ending(bytes) && *bytes.data != '<'
                ? "is cut short or damaged: it does not decode as an ONNX model; copy it again"
                : "is not an ONNX model; was the download a web page, or an archive?");
    for (size_t i = 0; i < model->graph->n_initializer && i < (size_t)parts.raw_data.count; i++)
        model->graph->initializer[i]->raw_data =
            (ProtobufCBinaryData){parts.raw_data.at[i].size, (uint8_t *)parts.raw_data.at[i].data};
    file->format = "onnx";
    file->mappings = tables;
    file->version = 1;
    for (size_t i = 0; i < model->n_opset_import; i++)
        if (!domain_of(model->opset_import[i]->domain))
            file->version = model->opset_import[i]->version;
    enum { FUNCTIONS = 25 };
    sbp_bytes encoded;
    for (size_t f = 0;
         f < model->n_functions && sbp_wire_find(&encoded, &parts.model, FUNCTIONS, SBP_WIRE_SIZED);
         f++)
        SBP_TRY(read_function(&r, model->functions[f], encoded));
    read_graph(&file->graph, &r, model->graph);
    return SBP_OK;
}
