/* What `sbp explain` prints. */
#include <inttypes.h>
#include <string.h>

#include "formats/json/write.h"
#include "planner/search/alternatives.h"
#include "report/plan_file/plan_file.h"

enum { MOST_ALTERNATIVES = 10, MOST_REJECTED = 2 };

typedef struct {
    FILE *out;
    sbp_arena *arena;
    const sbp_plan *plan;
    const sbp_graph *graph;
    const sbp_op *op; /* NULL for an input or a parameter */
    sbp_explanation e;
    bool shows_all;
} page;

static bool fits(const page *p, sbp_step_cost cost)
{
    return cost.step_ns && cost.peak_bytes <= sbp_cluster_usable_bytes(&p->plan->request.cluster);
}

static const char *kind_of(const page *p)
{
    if (p->op)
        return p->op->def->name;
    return p->graph->tensors.at[p->e.tensor].kind == SBP_TENSOR_INPUT ? "input" : "parameter";
}

static const char *difference_text(const page *p, int64_t step_ns)
{
    int64_t more = step_ns - sbp_schedule_step_ns(&p->plan->schedule);
    return !step_ns ? "-"
           : !more  ? "same"
                    : sbp_print(p->arena, "%c%s", more > 0 ? '+' : '-',
                                sbp_duration_text((double)imaxabs(more)).text);
}

static const char *margin_text(const page *p)
{
    const sbp_alternative *next = p->e.alternatives.at + 1;
    const sbp_alternative *end = SBP_END(p->e.alternatives);
    if (next == end)
        return "there is no alternative";
    while (next < end && !fits(p, sbp_alternative_cost(next)))
        next++;
    if (next == end)
        return "no alternative has a plan that fits";
    int64_t more = sbp_alternative_cost(next).step_ns - sbp_schedule_step_ns(&p->plan->schedule);
    if (more == 0)
        return "the best alternative takes the same time";
    return sbp_print(p->arena, "the best alternative %s %s a step",
                     more > 0 ? "costs" : "would save",
                     sbp_duration_text((double)imaxabs(more)).text);
}

static const char *source_text(const page *p)
{
    const sbp_request *request = &p->plan->request;
    const sbp_strategy *winner = p->plan->winner;
    if (p->e.pin)
        return sbp_print(p->arena, "it is pinned by \"%s\" (%s)", p->e.pin->glob, p->e.pin->where);
    if (request->has_degrees)
        return "the standard scheme lays it out so";
    if (winner != SBP_AUTO_STRATEGY)
        return sbp_print(p->arena, "strategy %s%s lays it out so", winner->name,
                         winner == request->strategy ? "" : ", which did best under auto,");
    if (p->plan->is_squeezed)
        return "it is part of the fastest plan that was found to fit";
    if (request->zero != SBP_AUTO && !p->op)
        return sbp_print(p->arena, "it is part of the fastest plan at ZeRO stage %d",
                         request->zero);
    return "it is part of the fastest plan";
}

static const char *reason(const page *p)
{
    return sbp_print(p->arena, "%s; %s", source_text(p), margin_text(p));
}

static bool touches(const page *p, const sbp_move *move)
{
    for (int o = 0; p->op && o < p->op->rule->operands; o++)
        if (p->op->tensor[o] == move->tensor)
            return true;
    return move->tensor == p->e.tensor;
}

static void write_heading(const page *p)
{
    const sbp_tensor *tensors = p->graph->tensors.at;
    const sbp_layouts *layouts = &p->plan->found.layouts;
    const sbp_row *chosen = &p->e.alternatives.at[0].row;
    const int *operands = p->op ? p->op->tensor : &p->e.tensor;
    const sbp_pipeline *pipeline = &layouts->flow.pipeline;
    fprintf(p->out, "%s: %s on mesh %s", p->op ? p->op->name : tensors[p->e.tensor].name,
            kind_of(p), sbp_mesh_text(&p->plan->request.mesh).text);
    if (pipeline->stages > 1)
        fprintf(p->out, ", in stage %d of 0 to %d",
                (p->op ? layouts->flow.op[p->op - p->graph->ops.at].chunk
                       : layouts->flow.tensor[p->e.tensor].first_chunk) %
                    pipeline->stages,
                pipeline->stages - 1);
    fputc('\n', p->out);
    for (int o = 0; o < chosen->operands; o++)
        fprintf(p->out, "  %-8s %s  %s %s\n",
                !p->op               ? "stored"
                : o < chosen->inputs ? "in"
                                     : "out",
                sbp_layout_text(&chosen->layout[o]).text, tensors[operands[o]].name,
                sbp_shape_text(&tensors[operands[o]].shape).text);
    for (int s = SBP_AT_KEPT; s < SBP_STATIONS; s++)
        if (sbp_plan_has_station(p->plan, p->e.tensor, (sbp_station)s))
            fprintf(p->out, "  %-8s %s\n", sbp_station_keys[s],
                    sbp_layout_text(&layouts->tensor[p->e.tensor][s]).text);
    fprintf(p->out, "\nWhy: %s.\n", reason(p));
}

static void write_alternative(const page *p, const sbp_alternative *a, int width)
{
    sbp_step_cost cost = sbp_alternative_cost(a);
    fprintf(p->out, "%c %-*s", a->is_chosen ? '*' : ' ', width, sbp_row_text(p->arena, &a->row));
    if (!cost.step_ns) {
        fprintf(p->out, "  %s\n",
                a->row.reason ? a->row.reason : "moves what may not move; not planned again");
        return;
    }
    fprintf(p->out, "  %8s  %9s  %9s  %9s", sbp_duration_text((double)cost.step_ns).text,
            a->is_chosen ? "chosen" : difference_text(p, a->replanned.step_ns),
            a->is_chosen                             ? ""
            : a->alone.step_ns && !fits(p, a->alone) ? "too large"
                                                     : difference_text(p, a->alone.step_ns),
            sbp_bytes_text(cost.peak_bytes).text);
    if (p->op)
        fprintf(p->out, "  %8s", sbp_duration_text((double)a->own_ns).text);
    fputs(fits(p, cost) ? "\n" : "  does not fit\n", p->out);
}

static void write_alternatives(const page *p)
{
    const sbp_alternative *list = p->e.alternatives.at;
    int count = p->e.alternatives.count;
    int shown = p->shows_all ? count : (int)sbp_min(count, MOST_ALTERNATIVES);
    const char *title = sbp_print(p->arena, "%d candidate%s", count, count == 1 ? "" : "s");
    int width = (int)strlen(title);
    for (int x = 0; x < shown; x++)
        width = (int)sbp_max(width, (int64_t)strlen(sbp_row_text(p->arena, &list[x].row)));
    fprintf(p->out, "\n%-*s  %8s  %9s  %9s  %9s%s\n", width + 2, title, "Step", "Replanned",
            "Alone", "Memory", p->op ? "   This op" : "");
    for (int x = 0; x < shown; x++)
        write_alternative(p, &list[x], width);
    if (shown < count)
        fprintf(p->out, "  and %d more; --all lists them\n", count - shown);
    fputs("Replanned: the rest adapts, at this micro-batch size. Alone: it stays, and reshards "
          "make up.\n",
          p->out);
    const sbp_row_list *rejected = &p->e.rejected;
    if (rejected->count)
        fprintf(p->out, "\n%d rejected\n", rejected->count);
    for (int r = 0; r < rejected->count && (p->shows_all || r < MOST_REJECTED); r++)
        fprintf(p->out, "  %s: %s\n", sbp_row_text(p->arena, &rejected->at[r]),
                rejected->at[r].reason);
}

static void write_reshards(const page *p)
{
    const sbp_schedule *schedule = &p->plan->schedule;
    int count = 0;
    for (const sbp_move *m = schedule->moves.at; m < SBP_END(schedule->moves); m++)
        if (touches(p, m))
            fprintf(p->out, "%s  %8s  %" PRId64 " x %s\n            %s%s\n",
                    count++ ? "" : "\nReshards around it, a step (mesh axes in brackets)\n",
                    sbp_duration_text((double)(m->route->ns * m->count)).text, m->count,
                    sbp_route_text(m->route).text, sbp_purpose_words[m->purpose],
                    p->graph->tensors.at[m->tensor].name);
    if (!count)
        fputs("\nNothing is resharded around it.\n", p->out);
}

static void json_seconds(sbp_json *json, const char *key, int64_t ns)
{
    if (ns)
        sbp_json_seconds(json, key, ns);
    else
        sbp_json_word(json, key, "null");
}

static void json_alternative(sbp_json *json, const page *p, const sbp_alternative *a)
{
    sbp_step_cost cost = sbp_alternative_cost(a);
    sbp_json_open(json, NULL, '{');
    if (p->op) {
        sbp_json_signature(json, a->row.layout, a->row.inputs, a->row.operands, NULL);
        sbp_json_seconds(json, "op_seconds", a->own_ns);
    } else {
        sbp_json_layout(json, "layout", a->row.layout);
    }
    sbp_json_word(json, "chosen", a->is_chosen ? "true" : "false");
    sbp_json_word(json, "replanned", a->is_replanned ? "true" : "false");
    json_seconds(json, "step_seconds", cost.step_ns);
    json_seconds(json, "alone_seconds", fits(p, a->alone) ? a->alone.step_ns : 0);
    if (cost.step_ns)
        sbp_json_integer(json, "peak_bytes", cost.peak_bytes);
    sbp_json_word(json, "fits", fits(p, cost) ? "true" : "false");
    if (a->row.reason)
        sbp_json_string(json, "reason", a->row.reason);
    sbp_json_close(json, '}');
}

static void write_json(const page *p)
{
    const sbp_schedule *schedule = &p->plan->schedule;
    sbp_json json = {.file = p->out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_json_string(&json, "name", p->op ? p->op->name : p->graph->tensors.at[p->e.tensor].name);
    sbp_json_string(&json, "type", kind_of(p));
    sbp_json_seconds(&json, "step_seconds", sbp_schedule_step_ns(schedule));
    sbp_json_string(&json, "why", reason(p));
    sbp_json_open(&json, "candidates", '[');
    for (int x = 0; x < p->e.alternatives.count; x++)
        json_alternative(&json, p, &p->e.alternatives.at[x]);
    sbp_json_close(&json, ']');
    sbp_json_rows(&json, "rejected", &p->e.rejected);
    sbp_json_open(&json, "reshards", '[');
    for (int m = 0; m < schedule->moves.count; m++)
        if (touches(p, &schedule->moves.at[m]))
            sbp_plan_write_move(&json, p->plan, &schedule->moves.at[m]);
    sbp_json_close(&json, ']');
    sbp_json_close(&json, '}');
}

static sbp_status explain(page *p, sbp_arena *arena, const char *name, sbp_format format,
                          sbp_error *err)
{
    p->arena = arena;
    SBP_TRY(sbp_explain(&p->e, p->arena, p->plan, name, p->shows_all, err));
    p->op = p->e.op >= 0 ? &p->graph->ops.at[p->e.op] : NULL;
    if (format == SBP_FORMAT_JSON) {
        write_json(p);
    } else {
        write_heading(p);
        write_alternatives(p);
        write_reshards(p);
    }
    return sbp_file_finish(p->out, err);
}

sbp_status sbp_plan_explain(FILE *out, const sbp_plan *plan, const char *name,
                            sbp_explain_scope scope, sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    SBP_TRY(sbp_enum_check(scope, SBP_EXPLAIN_ALL, "scope", err));
    page p = {.out = out,
              .plan = plan,
              .graph = plan->request.graph,
              .shows_all = scope == SBP_EXPLAIN_ALL};
    SBP_RETURN_WITH_SCRATCH(arena, err, explain(&p, arena, name, format, err));
}
