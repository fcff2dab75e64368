/* Reads the graph that the Python package writes of a module (python/sbp/torch/_capture). */
#include "formats/quantity.h"
#include "formats/value.h"
#include "models/import/model_file.h"
#include "models/import/torch/torch.h"

static const char *const kinds[] = {"op", "input", "parameter", NULL};
static const sbp_file_kind file_kinds[] = {SBP_FILE_OP, SBP_FILE_INPUT, SBP_FILE_VARIABLE};

static const char *const item_names[] = {"float32", "float16", "bfloat16", "float64", "bool",
                                         "int8",    "uint8",   "int16",    "uint16",  "int32",
                                         "uint32",  "int64",   "uint64",   NULL};

static sbp_status read_record(sbp_record *record, sbp_arena *arena, const sbp_value *entry,
                              sbp_error *err)
{
    int item = 0;
    SBP_TRY(sbp_word_find(&item, item_names, sbp_value_get(entry, "dtype")->text, err));
    *record = (sbp_record){.has_item = true, .has_shape = true, .item = (sbp_item)item};
    if (sbp_value_is(entry, "has_batch", "true"))
        record->role[0] = SBP_ROLE_BATCH;
    return sbp_shape_parse(&record->shape, sbp_value_flat(arena, sbp_value_get(entry, "shape")),
                           err);
}

static sbp_status read_attribute(sbp_attribute *out, sbp_arena *arena, const sbp_value *value,
                                 sbp_error *err)
{
    bool is_list = value->kind == SBP_VALUE_LIST;
    if (value->is_string) {
        out->text = value->text;
        return SBP_OK;
    }
    out->numbers = sbp_numbers_new(arena, is_list ? value->members.count : 1);
    for (int i = 0; i < out->numbers.count; i++) {
        const char *text = is_list ? value->members.at[i].value->text : value->text;
        int64_t number = 0;
        if (!sbp_integer_parse(&number, text))
            return SBP_BAD_INPUT(err, "%s has \"%s\", which is no integer", out->name, text);
        out->numbers.at[i] = (double)number;
    }
    return SBP_OK;
}

static void read_names(sbp_names *out, sbp_arena *arena, const sbp_value *list)
{
    for (int i = 0; i < list->members.count; i++)
        *SBP_PUSH(arena, *out) = list->members.at[i].value->text;
}

static sbp_status read_node(sbp_file_graph *graph, sbp_arena *arena, const sbp_value *entry,
                            sbp_error *err)
{
    const char *name = sbp_value_get(entry, "name")->text;
    const sbp_value *attributes = sbp_value_get(entry, "attributes");
    int kind = 0;
    int64_t layer = 0;
    SBP_TRY(sbp_word_find(&kind, kinds, sbp_value_get(entry, "kind")->text, err));
    if (!*name || attributes->members.count > SBP_MOST_ATTRIBUTES ||
        attributes->kind == SBP_VALUE_LIST)
        return SBP_BAD_INPUT(err, "a node needs a name, and a short map of attributes");
    sbp_record *record = sbp_file_add_record(arena, graph, name);
    SBP_TRY(read_record(record, arena, entry, err));
    sbp_file_node *node =
        sbp_file_add_node(arena, graph, file_kinds[kind], sbp_value_get(entry, "type")->text, name);
    if (sbp_integer_parse(&layer, sbp_value_get(entry, "layer")->text))
        node->layer = (int)sbp_max(0, sbp_min(layer, INT32_MAX));
    node->is_frozen = sbp_value_is(entry, "frozen", "true");
    *SBP_PUSH(arena, node->outputs) = name;
    read_names(&node->outputs, arena, sbp_value_get(entry, "later_outputs"));
    read_names(&node->inputs, arena, sbp_value_get(entry, "inputs"));
    if (node->kind == SBP_FILE_VARIABLE) {
        const sbp_file_tensor stored = {
            .shape = record->shape, .item = record->item, .absence = "a module's are not read"};
        node->stored = sbp_copy(arena, &stored, sizeof stored);
    }
    for (const sbp_member *m = attributes->members.at; m < SBP_END(attributes->members); m++)
        SBP_TRY(read_attribute(sbp_file_add_attribute(arena, node, m->key), arena, m->value, err));
    return SBP_OK;
}

sbp_status sbp_torch_read(sbp_model_file *file, sbp_arena *arena, sbp_bytes bytes, sbp_error *err)
{
    static const sbp_mapping *const tables[] = {sbp_aten_mappings, NULL};
    const sbp_value *root = NULL;
    SBP_TRY(sbp_json_parse(&root, arena, bytes, file->path, err));
    const sbp_value *nodes = sbp_value_get(root, "nodes");
    if (nodes->kind != SBP_VALUE_LIST)
        return SBP_BAD_INPUT(err, "%s has no nodes; sbp.plan() writes such a file by itself",
                             file->path);
    file->path = sbp_name_copy(arena, sbp_value_get(root, "name")->text);
    file->format = "torch";
    file->mappings = tables;
    file->is_module = true;
    file->loss = sbp_value_get(root, "loss")->kind ? sbp_value_get(root, "loss")->text : NULL;
    read_names(&file->graph.outputs, arena, sbp_value_get(root, "outputs"));
    for (const sbp_member *m = nodes->members.at; m < SBP_END(nodes->members); m++) {
        const char *name = sbp_value_get(m->value, "name")->text;
        SBP_TRY_AT(sbp_print(arena, "%s: %s", file->path, name),
                   read_node(&file->graph, arena, m->value, err), err);
    }
    return SBP_OK;
}
