#include "driver/model/model.h"

#include <string.h>

#include "formats/op_text.h"
#include "models/import/mapping.h"

typedef struct {
    sbp_arena *arena;
    const sbp_map *rules;
    sbp_file_graph *graph;
    sbp_map is_read, is_index; /* by tensor */
    sbp_error *err;
} graph_reader;

static sbp_status parse_shape(sbp_shape *out, sbp_arena *arena, const sbp_value *value,
                              sbp_error *err)
{
    static const char between[] = "[](), x";
    const char *text = sbp_value_flat(arena, value);
    bool is_plain = value->kind != SBP_VALUE_MAP && *text;
    *out = (sbp_shape){0};
    for (const char *at = text; is_plain && *(at += strspn(at, between));
         at += strcspn(at, between)) {
        int64_t extent = 0;
        is_plain =
            out->dims < SBP_MAX_DIMS && strncmp(at, "0x", 2) != 0 &&
            sbp_integer_parse(&extent, sbp_print(arena, "%.*s", (int)strcspn(at, between), at)) &&
            extent >= 0;
        if (is_plain)
            out->extent[out->dims++] = extent;
    }
    if (is_plain)
        return SBP_OK;
    return SBP_BAD_INPUT(err, "\"%s\" is not a shape; give up to %d whole numbers, as in [8, 128]",
                         text, SBP_MAX_DIMS);
}

static sbp_status at_entry(sbp_arena *arena, const sbp_assignment *entry, sbp_status status,
                           sbp_error *err)
{
    return sbp_error_at(sbp_print(arena, "%s: %s", entry->where, entry->entry), status, err);
}

sbp_status sbp_entry_shape(sbp_shape *out, sbp_arena *arena, const sbp_assignment *entry,
                           sbp_error *err)
{
    return at_entry(arena, entry, parse_shape(out, arena, entry->value, err), err);
}

sbp_status sbp_written_rules(sbp_map *rules, sbp_arena *keep, const sbp_config *config,
                             sbp_error *err)
{
    const sbp_assignments entries = sbp_config_entries(rules->arena, config, SBP_KEY(rules));
    for (int i = 0; i < entries.count; i++) {
        const sbp_assignment *entry = &entries.at[i];
        const sbp_op_def *def = NULL;
        sbp_attrs attrs;
        sbp_status status =
            entry->value->kind == SBP_VALUE_SCALAR
                ? sbp_op_parse(&def, &attrs, keep, sbp_name_copy(keep, entry->entry),
                               entry->value->text, err)
                : SBP_BAD_INPUT(
                      err, "a rule is one text in quotes, as in \"mk,kn->mn sum=k linear=0,1\"");
        SBP_TRY(at_entry(rules->arena, entry, status, err));
        *sbp_name_slot(rules, entry->entry) = (void *)def;
    }
    return SBP_OK;
}

static sbp_expr *map_node(sbp_importer *im)
{
    const sbp_op_def *def = sbp_own_rule(im);
    const sbp_numbers slots = sbp_get_list(im, "attributes");
    const sbp_shape to = sbp_shape_from(im, sbp_get_list(im, "to"));
    if (!def)
        sbp_op_find(&def, im->run->node->type, NULL);
    return sbp_map_definition(im, def, (const sbp_attrs *)slots.at,
                              sbp_get_attribute(im, "to") ? &to : NULL);
}

static void mark(sbp_map *set, const char *name)
{
    *sbp_name_slot(set, name) = set;
}

static sbp_status read_inputs(graph_reader *r, sbp_file_node *node, const sbp_op_def *def,
                              const sbp_value *inputs)
{
    if (inputs->kind == SBP_VALUE_SCALAR)
        *SBP_PUSH(r->arena, node->inputs) = inputs->text;
    for (int i = 0; inputs->kind == SBP_VALUE_LIST && i < inputs->members.count; i++)
        *SBP_PUSH(r->arena, node->inputs) = inputs->members.at[i].value->text;
    bool are_named = node->inputs.count > 0;
    for (int i = 0; i < node->inputs.count; i++) {
        are_named &= *node->inputs.at[i] != '\0';
        mark(&r->is_read, node->inputs.at[i]);
        if (i < SBP_MAX_INPUTS && sbp_has(def->index_inputs, i))
            mark(&r->is_index, node->inputs.at[i]);
    }
    return are_named ? SBP_OK
                     : SBP_BAD_INPUT(r->err, "give the names of its inputs, as in inputs: [x, w]");
}

static sbp_status read_settings(graph_reader *r, sbp_file_node *node, const sbp_op_def *def,
                                const sbp_value *map)
{
    sbp_attrs *attrs = SBP_NEW(r->arena, sbp_attrs, 1);
    *attrs = sbp_attrs_default(def);
    sbp_file_add_attribute(r->arena, node, "attributes")->numbers =
        (sbp_numbers){SBP_COUNT(attrs->slot), attrs->slot};
    for (int m = 0; m < map->members.count; m++) {
        const sbp_member *member = &map->members.at[m];
        sbp_shape to;
        if (strcmp(member->key, "to") == 0) {
            SBP_TRY(parse_shape(&to, r->arena, member->value, r->err));
            sbp_numbers extents = sbp_file_add_attribute(r->arena, node, "to")->numbers =
                sbp_numbers_new(r->arena, to.dims);
            for (int d = 0; d < to.dims; d++)
                extents.at[d] = (double)to.extent[d];
        } else if (strcmp(member->key, "op") != 0 && strcmp(member->key, "inputs") != 0) {
            SBP_TRY(sbp_attrs_parse(attrs, r->arena, def, member->key,
                                    sbp_value_flat(r->arena, member->value), r->err));
        }
    }
    return SBP_OK;
}

static int count_outputs(const sbp_op_def *def)
{
    int outputs = 1;
    if (def->later_outputs[0] && !strcmp(def->later_outputs[0], "1")) /* a rule's are numbered */
        for (const char *c = strchr(def->rule.text, '>'); c && *c; c++)
            outputs += *c == ',';
    else
        while (outputs < SBP_MAX_OUTPUTS && def->later_outputs[outputs - 1])
            outputs++;
    return outputs;
}

static sbp_status read_node(graph_reader *r, const sbp_assignment *entry)
{
    const char *type = sbp_value_get(entry->value, "op")->text;
    const sbp_op_def *def = sbp_name_find(r->rules, type);
    if (!*type)
        return SBP_BAD_INPUT(r->err,
                             "give an op and its inputs, as in {op: matmul, inputs: [x, w]}");
    if (!def)
        SBP_TRY(sbp_op_find(&def, type, r->err));
    sbp_file_node *node = sbp_file_add_node(r->arena, r->graph, SBP_FILE_OP, type, entry->entry);
    node->line = entry->line;
    *SBP_PUSH(r->arena, node->outputs) = node->name;
    for (int o = 1; o < count_outputs(def); o++)
        *SBP_PUSH(r->arena, node->outputs) =
            sbp_print(r->arena, "%s.%s", node->name, def->later_outputs[o - 1]);
    SBP_TRY(read_inputs(r, node, def, sbp_value_get(entry->value, "inputs")));
    return read_settings(r, node, def, entry->value);
}

/* An op that keeps its inputs' type makes ids from ids. A round reaches at least one op further
 * back. */
static void spread_indices(graph_reader *r)
{
    for (size_t known = 0; known != r->is_index.count;) {
        known = r->is_index.count;
        for (int n = r->graph->nodes.count - 1; n >= 0; n--) {
            const sbp_file_node *node = &r->graph->nodes.at[n];
            const sbp_op_def *def = NULL;
            if (!sbp_name_find(&r->is_index, node->name) ||
                sbp_op_find(&def, node->type, NULL) != SBP_OK || !def->takes_any_type ||
                def->converts || def->index_outputs || def->mask_outputs)
                continue;
            for (int i = 0; i < node->inputs.count; i++)
                mark(&r->is_index, node->inputs.at[i]);
        }
    }
}

/* One that an op reads as ids holds integers. */
static sbp_status read_source(graph_reader *r, const sbp_assignment *entry, sbp_file_kind kind)
{
    const char *name = entry->entry;
    sbp_file_node *node = sbp_file_add_node(r->arena, r->graph, kind,
                                            kind == SBP_FILE_INPUT ? "input" : "parameter", name);
    sbp_record *record = sbp_file_add_record(r->arena, r->graph, name);
    sbp_file_tensor *stored = SBP_NEW(r->arena, sbp_file_tensor, 1);
    SBP_TRY(sbp_entry_shape(&record->shape, r->arena, entry, r->err));
    SBP_TRY(at_entry(r->arena, entry, sbp_shape_check(&record->shape, r->err), r->err));
    if (!sbp_name_find(&r->is_read, name))
        return at_entry(r->arena, entry, SBP_BAD_INPUT(r->err, "no op of model.graph reads it"),
                        r->err);
    record->has_shape = record->has_item = true;
    record->item = sbp_name_find(&r->is_index, name) ? SBP_ITEM_INT32 : SBP_ITEM_FP32;
    *stored = (sbp_file_tensor){
        .shape = record->shape, .item = record->item, .absence = "it is a parameter"};
    node->stored = stored;
    node->line = entry->line;
    *SBP_PUSH(r->arena, node->outputs) = name;
    return SBP_OK;
}

sbp_status sbp_written_graph(sbp_model_file *out, sbp_arena *arena, const sbp_config *config,
                             const sbp_map *rules, sbp_error *err)
{
    static const sbp_mapping any[] = {{SBP_MAP(map_node, "*")}, {0}};
    static const sbp_mapping *const tables[] = {any, NULL};
    const sbp_assignments nodes = sbp_config_entries(arena, config, SBP_KEY(graph));
    graph_reader r = {.arena = arena,
                      .rules = rules,
                      .graph = &out->graph,
                      .is_read = {.arena = arena},
                      .is_index = {.arena = arena},
                      .err = err};
    *out = (sbp_model_file){
        .path = config->name, .format = "graph", .mappings = tables, .is_typed = true};
    for (int i = 0; i < nodes.count; i++)
        SBP_TRY(at_entry(arena, &nodes.at[i], read_node(&r, &nodes.at[i]), err));
    spread_indices(&r);
    for (int n = 0; n < out->graph.nodes.count; n++) {
        const sbp_names *outputs = &out->graph.nodes.at[n].outputs;
        bool is_rule = sbp_name_find(rules, out->graph.nodes.at[n].type);
        int read = 0;
        for (int o = 0; o < outputs->count; o++) {
            bool is_read = sbp_name_find(&r.is_read, outputs->at[o]);
            read += is_read;
            if (is_rule && !is_read)
                *SBP_PUSH(arena, out->graph.outputs) = outputs->at[o];
        }
        if (!is_rule && !read) /* the later outputs of the table's ops are for backward */
            *SBP_PUSH(arena, out->graph.outputs) = outputs->at[0];
    }
    for (int k = 0; k < 2; k++) {
        const sbp_assignments sources =
            sbp_config_entries(arena, config, k ? SBP_KEY(parameters) : SBP_KEY(inputs));
        for (int i = 0; i < sources.count; i++)
            SBP_TRY(read_source(&r, &sources.at[i], k ? SBP_FILE_VARIABLE : SBP_FILE_INPUT));
    }
    return SBP_OK;
}
