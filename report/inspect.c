/* A summary of a config's model, for sbp inspect. */
#include <stdlib.h>
#include <string.h>

#include "driver/request.h"
#include "formats/json/write.h"
#include "libsbp/passes/passes.h"
#include "models/import/import.h"

enum { LINE_WIDTH = 100, MOST_PORTS = 12 };

typedef struct {
    const char *name;
    int count;
} tally;

typedef struct {
    SBP_LIST(tally *) all;
    sbp_map by_name;
} tallies;

typedef SBP_LIST(const sbp_op *) fused_group;

typedef struct {
    sbp_arena *arena;
    FILE *out;
    const char *type;
    sbp_words warnings;
    const sbp_graph *graph;
    sbp_import import; /* of a built-in model: only its inputs and outputs */
    tallies ops, unsupported, left_out;
    SBP_LIST(fused_group) groups;
} summary;

static const char *const kinds[] = {"input", "parameter", "activation"};

static const char *kind_of(const sbp_tensor *tensor)
{
    return tensor->is_constant ? "constant" : tensor->is_state ? "state" : kinds[tensor->kind];
}

static sbp_port port_of(const sbp_tensor *tensor)
{
    return (sbp_port){.name = tensor->name, .shape = tensor->shape, .dtype = tensor->dtype};
}

static const char *purpose_of(const summary *s)
{
    return s->graph->updates ? "as_it_stands" : s->graph->loss >= 0 ? "training" : "inference";
}

static void count_one(summary *s, tallies *t, const char *name)
{
    t->by_name.arena = s->arena;
    void **known = sbp_name_slot(&t->by_name, name);
    if (!*known)
        *known = *SBP_PUSH(s->arena, t->all) =
            sbp_copy(s->arena, &(tally){.name = name}, sizeof(tally));
    ((tally *)*known)->count++;
}

static int by_count(const void *a, const void *b)
{
    const tally *first = *(tally *const *)a;
    const tally *second = *(tally *const *)b;
    return first->count != second->count ? second->count - first->count
                                         : strcmp(first->name, second->name);
}

/* The ops of one node are listed as that node. */
static sbp_origin label_of(const sbp_op *op)
{
    return op->origin ? *op->origin : (sbp_origin){op->def->name, op->name};
}

static void find_groups(summary *s)
{
    const int *first = sbp_fusion_groups(s->arena, s->graph);
    fused_group *all = SBP_NEW(s->arena, fused_group, s->graph->ops.count);
    for (int o = 0; o < s->graph->ops.count; o++) {
        const sbp_op *op = &s->graph->ops.at[o];
        fused_group *own = &all[first[o]];
        if (!own->count || !op->origin || own->at[own->count - 1]->origin != op->origin)
            *SBP_PUSH(s->arena, *own) = op;
    }
    for (int o = 0; o < s->graph->ops.count; o++)
        if (all[o].count > 1)
            *SBP_PUSH(s->arena, s->groups) = all[o];
}

static void gather(summary *s)
{
    const sbp_graph *graph = s->graph;
    for (int t = 0; !s->graph->is_imported && t < graph->tensors.count; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        if (tensor->kind == SBP_TENSOR_INPUT)
            *SBP_PUSH(s->arena, s->import.inputs) = port_of(tensor);
        if (t == graph->loss)
            *SBP_PUSH(s->arena, s->import.outputs) = port_of(tensor);
    }
    for (int o = 0; o < graph->ops.count; o++) {
        const sbp_op *op = &graph->ops.at[o];
        count_one(s, &s->ops, op->def->name);
        if (sbp_op_is_unknown(op->def) && (!o || op[-1].origin != op->origin))
            count_one(s, &s->unsupported, op->def->name);
    }
    for (int i = 0; i < s->import.left_out.count; i++)
        count_one(s, &s->left_out, s->import.left_out.at[i].type);
    for (tallies *const *t = (tallies *const[]){&s->ops, &s->unsupported, &s->left_out, NULL}; *t;
         t++)
        if ((*t)->all.count)
            qsort((*t)->all.at, (size_t)(*t)->all.count, sizeof(tally *), by_count);
    find_groups(s);
}

static void print_tallies(const summary *s, const char *title, const tallies *t)
{
    int column = fprintf(s->out, "%-12s %s", title, t->all.count ? "" : "none");
    for (int i = 0; i < t->all.count; i++) {
        const char *item = sbp_print(s->arena, "%s %s", t->all.at[i]->name,
                                     sbp_count_text(t->all.at[i]->count).text);
        if (i && column + (int)strlen(item) + 3 > LINE_WIDTH)
            column = fprintf(s->out, ",\n%13s", "");
        else if (i)
            column += fprintf(s->out, ", ");
        column += fprintf(s->out, "%s", item);
    }
    fputc('\n', s->out);
}

static void print_ports(const summary *s, const char *title, const sbp_port *ports, int count,
                        int most)
{
    for (int i = 0; i < count && i < most; i++)
        fprintf(s->out, "%-12s %s %s %s\n", i ? "" : title, ports[i].name,
                sbp_shape_text(&ports[i].shape).text, sbp_dtype_name(ports[i].dtype));
    if (count > most)
        fprintf(s->out, "%-12s and %d more, which --names lists\n", "", count - most);
}

static void print_names(const summary *s)
{
    fputs("\nTensors, by the names that pins take:\n", s->out);
    for (int t = 0; t < s->graph->tensors.count; t++) {
        const sbp_tensor *tensor = &s->graph->tensors.at[t];
        fprintf(s->out, "  %-18s %-5s %-22s %s\n",
                tensor->kind == SBP_TENSOR_ACTIVATION ? s->graph->ops.at[tensor->op].def->name
                                                      : kind_of(tensor),
                sbp_dtype_name(tensor->dtype), sbp_shape_text(&tensor->shape).text, tensor->name);
    }
    for (int i = 0; i < s->import.left_out.count; i++)
        fprintf(s->out, "%s  %-24s %s\n", i ? "" : "\nNodes that no result needs:\n",
                s->import.left_out.at[i].type, s->import.left_out.at[i].name);
}

static void print_summary(const summary *s, unsigned parts)
{
    const sbp_import *import = &s->import;
    int most = parts & SBP_INSPECT_NAMES ? INT32_MAX : MOST_PORTS;
    fprintf(s->out, "%s, %s, %s op%s", s->type, sbp_graph_parameters_text(s->graph).text,
            sbp_count_text(s->graph->ops.count).text, s->graph->ops.count == 1 ? "" : "s");
    if (s->graph->layers)
        fprintf(s->out, " in %d layers", s->graph->layers);
    fprintf(s->out, "; %s%s\n\n",
            s->graph->updates ? "with its own backward pass and optimizer" : "for ",
            s->graph->updates ? "" : purpose_of(s));
    print_ports(s, "Inputs", import->inputs.at, import->inputs.count, most);
    print_ports(s, "Outputs", import->outputs.at, import->outputs.count, most);
    print_tallies(s, "Ops", &s->ops);
    print_tallies(s, "Unsupported", &s->unsupported);
    if (s->graph->is_imported)
        fprintf(s->out, "%-12s %s, of which %s fold away and %s are left out\n", "Nodes",
                sbp_count_text(import->nodes).text, sbp_count_text(import->folded).text,
                sbp_count_text(import->left_out.count).text);
    if (import->left_out.count)
        print_tallies(s, "Left out", &s->left_out);
    fprintf(
        s->out, "%-12s %d group%s%s\n", "Fusion", s->groups.count, s->groups.count == 1 ? "" : "s",
        s->graph->is_imported ? ""
                              : "; a built-in model is costed as sbp train runs it, without them");
    for (int i = 0; i < s->warnings.count; i++)
        fprintf(s->out, "%-12s %s\n", "Warning", s->warnings.at[i]);
    if (parts & SBP_INSPECT_NAMES)
        print_names(s);
    for (int g = 0; parts & SBP_INSPECT_FUSION && g < s->groups.count; g++) {
        fprintf(s->out, "\nGroup %d:\n", g);
        for (int i = 0; i < s->groups.at[g].count; i++)
            fprintf(s->out, "  %-14s %s\n", label_of(s->groups.at[g].at[i]).type,
                    label_of(s->groups.at[g].at[i]).name);
    }
}

static void write_tallies(sbp_json *json, const char *key, const tallies *t)
{
    sbp_json_open(json, key, '{');
    for (int i = 0; i < t->all.count; i++)
        sbp_json_integer(json, t->all.at[i]->name, t->all.at[i]->count);
    sbp_json_close(json, '}');
}

static void write_port(sbp_json *json, sbp_port port, const char *kind)
{
    sbp_json_open(json, NULL, '{');
    sbp_json_string(json, "name", port.name);
    sbp_json_integers(json, "shape", port.shape.extent, port.shape.dims);
    sbp_json_string(json, "dtype", sbp_dtype_name(port.dtype));
    if (kind)
        sbp_json_string(json, "kind", kind);
    sbp_json_close(json, '}');
}

static void write_ports(sbp_json *json, const char *key, const sbp_port *ports, int count)
{
    sbp_json_open(json, key, '[');
    for (int i = 0; i < count; i++)
        write_port(json, ports[i], NULL);
    sbp_json_close(json, ']');
}

static void write_node(sbp_json *json, sbp_origin node)
{
    sbp_json_open(json, NULL, '{');
    sbp_json_string(json, "type", node.type);
    sbp_json_string(json, "name", node.name);
    sbp_json_close(json, '}');
}

static void write_names(sbp_json *json, const summary *s)
{
    sbp_json_open(json, "tensors", '[');
    for (int t = 0; t < s->graph->tensors.count; t++) {
        const sbp_tensor *tensor = &s->graph->tensors.at[t];
        write_port(json, port_of(tensor), kind_of(tensor));
    }
    sbp_json_close(json, ']');
    sbp_json_open(json, "left_out_nodes", '[');
    for (int i = 0; i < s->import.left_out.count; i++)
        write_node(json, s->import.left_out.at[i]);
    sbp_json_close(json, ']');
}

static void write_summary(const summary *s, unsigned parts)
{
    sbp_json json = {.file = s->out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_json_string(&json, "type", s->type);
    sbp_json_string(&json, "planned", purpose_of(s));
    sbp_json_integer(&json, "op_count", s->graph->ops.count);
    sbp_json_integer(&json, "parameter_count", sbp_graph_parameter_count(s->graph));
    sbp_json_integer(&json, "active_parameter_count", sbp_graph_active_count(s->graph));
    sbp_json_integer(&json, "trainable_parameter_count", sbp_graph_trainable_count(s->graph));
    write_ports(&json, "inputs", s->import.inputs.at, s->import.inputs.count);
    write_ports(&json, "outputs", s->import.outputs.at, s->import.outputs.count);
    write_tallies(&json, "ops", &s->ops);
    write_tallies(&json, "unsupported", &s->unsupported);
    write_tallies(&json, "left_out", &s->left_out);
    sbp_json_integer(&json, "shapes_checked", s->import.records);
    sbp_json_strings(&json, "warnings", s->warnings);
    if (parts & SBP_INSPECT_NAMES)
        write_names(&json, s);
    if (parts & SBP_INSPECT_FUSION) {
        sbp_json_open(&json, "fusion_groups", '[');
        for (int g = 0; g < s->groups.count; g++) {
            sbp_json_open(&json, NULL, '[');
            for (int i = 0; i < s->groups.at[g].count; i++)
                write_node(&json, label_of(s->groups.at[g].at[i]));
            sbp_json_close(&json, ']');
        }
        sbp_json_close(&json, ']');
    }
    sbp_json_close(&json, '}');
}

/* A cluster only settles a built-in model's precision and default batch, so it may be missing. */
static sbp_status inspect(FILE *out, sbp_arena *arena, const sbp_config *config, unsigned parts,
                          sbp_format format, sbp_error *err)
{
    sbp_request request = {.accumulation = config->settings.accumulation};
    sbp_warnings warnings = sbp_warnings_in(arena);
    sbp_warn_of_all(&warnings, config->warnings);
    sbp_dtype precision = SBP_FP32;
    SBP_TRY(sbp_config_check_supported(config, err));
    const sbp_assignment *mesh = config->given.mesh;
    if (!config->given.preset && !config->given.fp32_flops) {
        sbp_config *own = sbp_config_copy(arena, config);
        bool is_fp8 = config->settings.precision == SBP_PRECISION_FP8;
        SBP_TRY(sbp_config_set(own, "cluster.device", is_fp8 ? "h100" : "cpu", err));
        config = own;
    }
    SBP_TRY(sbp_resolve_cluster(&request.cluster, &precision, config, NULL,
                                mesh ? &mesh->mesh : NULL, (int)config->settings.stages,
                                SBP_WHERE(config, mesh), err));
    SBP_TRY(sbp_resolve_model(&request, &warnings, arena, config, precision,
                              SBP_WHERE(config, accumulation), err));
    summary s = {.arena = arena,
                 .out = out,
                 .type = request.model->type,
                 .warnings = warnings.lines,
                 .graph = request.graph};
    if (request.model->import)
        s.import = *request.model->import;
    gather(&s);
    (format == SBP_FORMAT_JSON ? write_summary : print_summary)(&s, parts);
    return sbp_file_finish(out, err);
}

sbp_status sbp_inspect_write(FILE *out, const sbp_config *config, unsigned parts, sbp_format format,
                             sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    SBP_TRY(sbp_enum_check(parts, SBP_INSPECT_NAMES | SBP_INSPECT_FUSION, "parts", err));
    if (!config)
        return SBP_BAD_INPUT(err, "inspecting needs a config that names a model");
    SBP_RETURN_WITH_SCRATCH(arena, err, inspect(out, arena, config, parts, format, err));
}
