/* Joins each incident with the flags, and hands it to the diagnosis of its kind. */
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "diagnose/logs/judges/judges.h"
#include "diagnose/logs/oneflow/oneflow.h"

static void (*const judges[])(sbp_case *) = {
    [SBP_INCIDENT_MISMATCH] = sbp_diagnose_mismatch,
    [SBP_INCIDENT_BARE_CHECK] = sbp_diagnose_bare_check,
    [SBP_INCIDENT_FILTERED] = sbp_diagnose_filtered,
    [SBP_INCIDENT_NO_ROUTE] = sbp_diagnose_no_route,
    [SBP_INCIDENT_TWO_PLACEMENTS] = sbp_diagnose_two_placements,
    [SBP_INCIDENT_LOCAL_RESHAPE] = sbp_diagnose_local_reshape,
    [SBP_INCIDENT_LOCAL_SHAPE] = sbp_diagnose_local_shape,
    [SBP_INCIDENT_ADVISED] = sbp_judge_by_advice,
    [SBP_INCIDENT_TOO_SMALL] = sbp_judge_split,
    [SBP_INCIDENT_UNEVEN] = sbp_judge_split,
    [SBP_INCIDENT_LAYOUT_COUNT] = sbp_judge_layout_count,
    [SBP_INCIDENT_RESHAPE] = sbp_judge_reshape,
    [SBP_INCIDENT_PART_OF_HEAD] = sbp_judge_part_of_head,
    [SBP_INCIDENT_DISAGREE] = sbp_judge_disagreement,
    [SBP_INCIDENT_NEEDS_WHOLE] = sbp_judge_needs_whole,
    [SBP_INCIDENT_IN_PLACE] = sbp_judge_in_place,
    [SBP_INCIDENT_REMATERIALIZED] = sbp_judge_rematerialization,
    [SBP_INCIDENT_INDIVISIBLE] = sbp_judge_indivisible};

/* The layouts that a mesh or a shape of the input must suit. */
static const sbp_layout *layout_of(const sbp_incident *incident, int input)
{
    return incident->kind == SBP_INCIDENT_MISMATCH ? &incident->mismatch.inputs.at[input].layout
                                                   : &incident->layout[0];
}

static int inputs_of(const sbp_incident *incident)
{
    return incident->kind == SBP_INCIDENT_MISMATCH ? incident->mismatch.inputs.count : 1;
}

static int dims_needed(const sbp_incident *incident, int input)
{
    const sbp_mismatch *mismatch = &incident->mismatch;
    int dims = sbp_layout_dims(layout_of(incident, input));
    for (int r = 0; r < mismatch->rows.count; r++)
        dims = (int)sbp_max(dims, sbp_layout_dims(&mismatch->rows.at[r]->layout[input]));
    return (int)sbp_max(dims, sbp_max(sbp_layout_dims(&incident->layout[1]), incident->dim + 1));
}

/* Both give NULL if it fits, and otherwise say why not. */
static const char *check_mesh(const sbp_case *c, const sbp_mesh *mesh)
{
    int axes = 0;
    for (int i = 0; i < inputs_of(c->incident); i++)
        axes = (int)sbp_max(axes, layout_of(c->incident, i)->axes);
    return !axes || axes == mesh->axes
               ? NULL
               : sbp_print(c->arena, "its layouts are for a %d-D mesh, and mesh %s is %d-D", axes,
                           sbp_mesh_text(mesh).text, mesh->axes);
}

static const char *check_shapes(const sbp_case *c, const sbp_shape *shapes)
{
    for (int i = 0; i < inputs_of(c->incident); i++)
        if (shapes[i].dims < dims_needed(c->incident, i))
            return sbp_print(c->arena, "the log splits dimension %d, which shape %s lacks",
                             dims_needed(c->incident, i) - 1, sbp_shape_text(&shapes[i]).text);
    return NULL;
}

static void read_log_facts(sbp_case *c)
{
    const sbp_incident *incident = c->incident;
    int count = inputs_of(incident);
    sbp_shape *shapes = SBP_NEW(c->scratch, sbp_shape, count);
    for (int i = 0; i < count; i++)
        shapes[i] = incident->kind == SBP_INCIDENT_MISMATCH ? incident->mismatch.inputs.at[i].shape
                                                            : incident->shape;
    c->shapes = count && !check_shapes(c, shapes) ? shapes : NULL;
    if (incident->mesh.axes && !check_mesh(c, &incident->mesh))
        c->mesh = incident->mesh;
}

static void read_flags(sbp_case *c, const sbp_diagnose_options *options)
{
    int count = inputs_of(c->incident);
    c->to = options->to;
    c->dtype = options->dtype ? options->dtype : c->incident->dtype;
    if (options->mesh && !(c->misfit = check_mesh(c, options->mesh))) {
        if (c->mesh.axes && !sbp_placement_equal(&(sbp_placement){.mesh = c->mesh},
                                                 &(sbp_placement){.mesh = *options->mesh}))
            sbp_case_note(c, "--mesh overrides the log's mesh, %s", sbp_mesh_text(&c->mesh).text);
        c->mesh = *options->mesh;
    }
    if (c->misfit || !options->input_count || !count)
        return;
    bool is_shared = options->input_count == 1 && c->has_one_shape;
    if (options->input_count != count && !is_shared) {
        c->misfit =
            sbp_print(c->arena, "it takes %d --shape, and not %d", count, options->input_count);
        return;
    }
    sbp_shape *shapes = SBP_NEW(c->scratch, sbp_shape, count);
    for (int i = 0; i < count; i++)
        shapes[i] = is_shared && !dims_needed(c->incident, i) ? (sbp_shape){0}
                                                              : options->inputs[is_shared ? 0 : i];
    if (is_shared && count > 1)
        sbp_case_note(c, "--shape stands for every input that a candidate splits");
    if ((c->misfit = check_shapes(c, shapes)))
        return;
    for (int i = 0; c->shapes && i < count; i++)
        if (!sbp_shape_equal(&shapes[i], &c->shapes[i]))
            sbp_case_note(c, "--shape overrides the log's shape, %s",
                          sbp_shape_text(&c->shapes[i]).text);
    c->shapes = shapes;
}

/* "clamp_" for "aten.clamp_.default", and "relu" for OneFlow's "relu20". */
static const char *short_name(const sbp_case *c)
{
    const char *op = c->incident->op;
    if (!op || c->dialect == &sbp_oneflow_log)
        return op && *c->type ? c->type : op;
    const char *overload = strrchr(op, '.');
    int length =
        (int)(overload && overload != strchr(op, '.') ? (size_t)(overload - op) : strlen(op));
    int skipped = strncmp(op, "aten.", strlen("aten.")) == 0 ? (int)strlen("aten.") : 0;
    return sbp_print(c->scratch, "%.*s", length - skipped, op + skipped);
}

/* `type` is for an op whose name shows none that is known. */
static void diagnose(sbp_case *c, const sbp_diagnose_options *options, const char *type)
{
    const sbp_incident *incident = c->incident;
    *c->finding = (sbp_finding){.op = incident->op ? sbp_print(c->arena, "%s", incident->op) : NULL,
                                .framework = c->dialect ? c->dialect->name : NULL,
                                .count = incident->count,
                                .line = incident->line,
                                .verdict = SBP_VERDICT_FAILURE};
    c->type = sbp_oneflow_type(c->scratch, incident->op ? incident->op : "");
    c->name = short_name(c);
    if (type && !sbp_audit_knows(c->type))
        c->type = type;
    c->has_one_shape = strcmp(c->type, "add_n") == 0 || fnmatch("*_update", c->type, 0) == 0 ||
                       fnmatch("*_optimizer", c->type, 0) == 0;
    read_log_facts(c);
    read_flags(c, options);
    if (!c->misfit)
        judges[incident->kind](c);
    if (incident->cut_count)
        sbp_case_note(c,
                      "%" PRId64 " of the %" PRId64 " are cut short, and agree as far as they go",
                      incident->cut_count, incident->count);
}

static bool is_named(const sbp_incident *incident, const char *pattern, bool exactly)
{
    const char *op = incident->op;
    return op && (exactly ? strcmp(op, pattern) == 0
                          : strstr(op, pattern) || fnmatch(pattern, op, 0) == 0);
}

static bool any_is_named(const sbp_incidents *incidents, const char *pattern, bool exactly)
{
    for (int i = 0; i < incidents->count; i++)
        if (is_named(&incidents->at[i], pattern, exactly))
            return true;
    return false;
}

static bool all_have_types(const sbp_incidents *incidents, sbp_arena *arena)
{
    for (int i = 0; i < incidents->count; i++)
        if (!incidents->at[i].op || !sbp_audit_knows(sbp_oneflow_type(arena, incidents->at[i].op)))
            return false;
    return true;
}

static sbp_status refuse_op(const sbp_incidents *incidents, const char *op, sbp_error *err)
{
    sbp_nearest nearest = {.typed = op};
    for (int i = 0; i < incidents->count; i++)
        if (incidents->at[i].op)
            sbp_nearest_offer(&nearest, incidents->at[i].op);
    return SBP_BAD_INPUT(err, "--op %s: no message is about such an op; %s%s", op,
                         nearest.best ? "the nearest is " : "leave the flag out",
                         nearest.best ? nearest.best : "");
}

sbp_status sbp_diagnose_incidents(sbp_findings *findings, const sbp_incidents *incidents,
                                  const sbp_diagnose_options *options, const sbp_model_facts *model,
                                  sbp_error *err)
{
    sbp_arena *arena = findings->arena;
    sbp_map routes = {.arena = arena};
    const char *op = incidents->count ? options->op : NULL;
    bool exactly = op && any_is_named(incidents, op, true);
    bool selects = op && any_is_named(incidents, op, false);
    const char *type = op && sbp_audit_knows(op) ? op : NULL;
    bool has_flags = options->mesh || options->input_count || options->to;
    if (op && !selects && (!type || all_have_types(incidents, arena)))
        return refuse_op(incidents, op, err);

    const char *misfit = NULL;
    bool some_fit = false;
    for (const sbp_incident *in = incidents->at; in < SBP_END(*incidents); in++) {
        if (selects && !is_named(in, op, exactly))
            continue;
        sbp_case fresh = {.arena = arena,
                          .scratch = sbp_arena_child(arena),
                          .routes = &routes,
                          .incident = in,
                          .dialect = in->dialect,
                          .model = model,
                          .finding = SBP_PUSH(arena, findings->list)};
        sbp_case c = fresh;
        diagnose(&c, options, type);
        some_fit |= !c.misfit || !has_flags;
        if (c.misfit) {
            misfit = sbp_print(arena, "the flags do not fit %s: %s",
                               in->op ? in->op : "the message", c.misfit);
            fresh.skips_audit = true;
            diagnose(&fresh, &(sbp_diagnose_options){0}, type);
            sbp_case_note(&fresh, "%s, since %s",
                          has_flags ? "the flags were not used" : "the candidates were not checked",
                          c.misfit);
        }
        sbp_arena_free(c.scratch);
    }
    return misfit && !some_fit ? SBP_BAD_INPUT(err, "%s", misfit) : SBP_OK;
}
