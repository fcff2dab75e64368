/* The summary's tables: tensors by their layouts, and the costliest reshards. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "report/fold.h"
#include "report/plan_file/plan_file.h"
#include "report/summary.h"

enum { WIDTH = SBP_SUMMARY_WIDTH, MOST_LAYOUTS = 5, MOST_LINES_EACH = 2, MOST_RESHARDS = 4 };

const char *const sbp_purpose_words[SBP_PURPOSES] = {"", "for backward, ", "gradient of ",
                                                     "summed gradient of ", "updated "};

static const char *intern(sbp_summary *r, const char *text)
{
    return sbp_intern(&r->texts, text, strlen(text) + 1);
}

/* Things that share a line of a table, the heaviest first. */
typedef struct {
    const void *key;
    int first; /* of its members */
    int64_t weight, count;
} group;

typedef struct {
    group *at;
    int count;
} groups;

static int by_weight(const void *left, const void *right)
{
    const group *a = left;
    const group *b = right;
    return a->weight != b->weight ? (a->weight < b->weight ? 1 : -1) : a->first - b->first;
}

static groups group_by(const sbp_summary *r, const void *const *keys, const int64_t *weights,
                       int count)
{
    groups found = {SBP_NEW(r->arena, group, count), 0};
    sbp_map places = {.arena = r->arena};
    for (int i = 0; i < count; i++) {
        void **place = sbp_map_slot(&places, &keys[i], sizeof keys[i]);
        if (!*place) {
            found.at[found.count] = (group){.key = keys[i], .first = i};
            *place = &found.at[found.count++];
        }
        group *g = *place;
        g->weight += weights[i];
        g->count++;
    }
    qsort(found.at, (size_t)found.count, sizeof *found.at, by_weight);
    return found;
}

typedef struct {
    const char **name;
    const void **label;
    int64_t *elements;
    int count, widest; /* label */
} tensor_list;

/* The globs of the tensors that have `label`, the largest first, wrapped after column `indent`. */
static void write_globs(sbp_summary *r, const tensor_list *list, const char **globs,
                        const void *label, int indent)
{
    const void **keys = SBP_NEW(r->arena, const void *, list->count);
    int64_t *weights = SBP_NEW(r->arena, int64_t, list->count);
    int count = 0;
    for (int i = 0; i < list->count; i++)
        if (list->label[i] == label) {
            keys[count] = intern(r, globs[i]);
            weights[count++] = list->elements[i];
        }
    groups found = group_by(r, keys, weights, count);
    for (int g = 0, column = indent, lines = 1; g < found.count; g++) {
        const char *glob = found.at[g].key;
        int room = WIDTH -
                   (lines == MOST_LINES_EACH && g + 1 < found.count ? (int)sizeof " +999 more" : 0);
        if (g > 0 && column + 1 + (int)strlen(glob) > room) {
            if (lines++ == MOST_LINES_EACH) {
                fprintf(r->out, " +%d more", count);
                break;
            }
            column = fprintf(r->out, "\n%*s", indent, "") - 1;
        }
        column += fprintf(r->out, " %s", glob);
        count -= (int)found.at[g].count;
    }
    fputc('\n', r->out);
}

static tensor_list list_tensors(sbp_summary *r, sbp_tensor_kind kind, sbp_station station)
{
    const sbp_graph *graph = r->request->graph;
    int most = graph->tensors.count;
    tensor_list list = {.name = SBP_NEW(r->arena, const char *, most),
                        .label = SBP_NEW(r->arena, const void *, most),
                        .elements = SBP_NEW(r->arena, int64_t, most)};
    for (int t = 0; t < most; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        if (tensor->kind != kind || (station == SBP_AT_STATE && tensor->is_frozen) ||
            (tensor->op >= 0 && tensor->operand != graph->ops.at[tensor->op].rule->inputs))
            continue;
        sbp_text layout = sbp_layout_text(&r->plan->found.layouts.tensor[t][station]);
        list.widest = (int)sbp_max(list.widest, (int64_t)strlen(layout.text));
        list.name[list.count] = tensor->name;
        list.label[list.count] = intern(r, layout.text);
        list.elements[list.count++] = sbp_shape_elements(&tensor->shape);
    }
    return list;
}

static void write_layouts(sbp_summary *r, const char *title, sbp_tensor_kind kind)
{
    tensor_list list = list_tensors(r, kind, SBP_AT_SOURCE);
    const char **globs = sbp_fold_names(r->arena, list.name, list.label, list.count);
    groups found = group_by(r, list.label, list.elements, list.count);
    if (found.count)
        fprintf(r->out, "\n%s\n", title);
    for (int g = 0, left = list.count; g < found.count; left -= (int)found.at[g++].count) {
        if (g == MOST_LAYOUTS - 1 && found.count > MOST_LAYOUTS) {
            fprintf(r->out, "  and %d in %d other layouts; --json lists all\n", left,
                    found.count - g);
            break;
        }
        int indent = fprintf(r->out, "  %-*s %4" PRId64 " ", list.widest,
                             (const char *)found.at[g].key, found.at[g].count);
        if (found.count == 1)
            fputs(" all\n", r->out);
        else
            write_globs(r, &list, globs, found.at[g].key, indent);
    }
}

/* One line, which shows how far the state is split beyond the weights. */
static void write_state(sbp_summary *r)
{
    tensor_list list = list_tensors(r, SBP_TENSOR_PARAMETER, SBP_AT_STATE);
    groups found = group_by(r, list.label, list.elements, list.count);
    int column = fprintf(r->out, "  optimizer state:");
    for (int g = 0, left = list.count; g < found.count; left -= (int)found.at[g++].count) {
        if (column + list.widest + (int)sizeof ", 999 as , 999 other" > WIDTH) {
            fprintf(r->out, ", %d other", left);
            break;
        }
        column += fprintf(r->out, "%s %" PRId64 " as %s", g ? "," : "", found.at[g].count,
                          (const char *)found.at[g].key);
    }
    fputc('\n', r->out);
}

/* Reshards of the same shape, route and purpose make one entry. */
static void write_reshards(sbp_summary *r)
{
    const sbp_schedule *schedule = r->schedule;
    const sbp_tensor *tensors = r->request->graph->tensors.at;
    const void **keys = SBP_NEW(r->arena, const void *, schedule->moves.count);
    int64_t *ns = SBP_NEW(r->arena, int64_t, schedule->moves.count);
    for (int m = 0; m < schedule->moves.count; m++) {
        const sbp_move *move = &schedule->moves.at[m];
        keys[m] = intern(r, sbp_print(r->arena, "%d%s%s", move->purpose,
                                      sbp_shape_text(&move->route->shape).text,
                                      sbp_route_text(move->route).text));
        ns[m] = move->route->ns * move->count;
    }
    groups found = group_by(r, keys, ns, schedule->moves.count);
    if (found.count)
        fprintf(r->out, "\nCostliest reshards, a step%s (mesh axes in brackets)\n",
                schedule->pipeline.stages > 1 ? ", summed over the stages" : "");
    for (int g = 0; g < found.count && g < MOST_RESHARDS; g++) {
        const group *same = &found.at[g];
        const sbp_move *move = &schedule->moves.at[same->first];
        fprintf(r->out, "  %8s  %" PRId64 " x %s %s\n            %s%s",
                sbp_duration_text((double)same->weight).text, same->count * move->count,
                sbp_shape_text(&move->route->shape).text, sbp_route_text(move->route).text,
                sbp_purpose_words[move->purpose], tensors[move->tensor].name);
        if (same->count > 1)
            fprintf(r->out, " and %" PRId64 " like it", same->count - 1);
        fputc('\n', r->out);
    }
}

void sbp_summary_write_tables(sbp_summary *r)
{
    write_layouts(r, "Parameters are stored as", SBP_TENSOR_PARAMETER);
    if (r->request->graph->loss >= 0)
        write_state(r);
    write_layouts(r, "Activations are produced as", SBP_TENSOR_ACTIVATION);
    write_reshards(r);
}
