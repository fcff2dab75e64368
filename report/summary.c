/* The one screen that `sbp plan` prints. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "report/fold.h"
#include "report/plan_file/plan_file.h"

enum { WIDTH = 100, NAME_WIDTH = 11, MOST_LAYOUTS = 5, MOST_LINES_EACH = 2, MOST_RESHARDS = 4 };

const char *const sbp_purpose_words[SBP_PURPOSES] = {"", "for backward, ", "gradient of ",
                                                     "summed gradient of ", "updated "};

typedef struct {
    FILE *out;
    const sbp_plan *plan;
    const sbp_request *request;
    const sbp_schedule *schedule;
    sbp_arena *arena;
    sbp_map texts; /* interned */
} report;

static const char *intern(report *r, const char *text)
{
    return sbp_intern(&r->texts, text, strlen(text) + 1);
}

static double percent(int64_t part, int64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

static void write_heading(const report *r)
{
    const sbp_request *request = r->request;
    const sbp_graph *graph = request->graph;
    int64_t samples = sbp_graph_samples(graph);
    fprintf(r->out, "%s, %s parameters", request->model->type,
            sbp_count_text(sbp_graph_parameter_count(graph)).text);
    for (int t = 0; t < graph->tensors.count; t++)
        if (graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER) {
            fprintf(r->out, " in %s", sbp_dtype_name(graph->tensors.at[t].dtype));
            break;
        }
    if (samples)
        fprintf(r->out, "; %" PRId64 " micro-batch%s of %" PRId64, request->accumulation,
                request->accumulation == 1 ? "" : "es", samples);
    fputc('\n', r->out);
    if (request->stages > 1)
        fprintf(r->out, "%d stages of ", request->stages);
    fprintf(r->out, "mesh %s on %s", sbp_mesh_text(&request->mesh).text,
            sbp_cluster_text(&request->cluster).text);
    if (r->plan->baselines.count)
        fprintf(r->out, "; strategy %s", request->strategy->name);
    for (int i = 0; i < request->model->facts.departures.count; i++)
        fprintf(r->out, "\nit is planned %s", request->model->facts.departures.at[i]);
    fputs("\n\n", r->out);
}

/* What is proved of the step. */
static void write_gap(const report *r)
{
    const sbp_plan *plan = r->plan;
    double gap = percent(sbp_schedule_step_ns(r->schedule) - plan->bound_ns, plan->bound_ns);
    fprintf(r->out, "Gap      at most %.*f%%: no layouts %s can beat %s, the kernels alone\n",
            gap < 10 ? 1 : 0, gap < 10 ? ceil(10 * gap) / 10 : ceil(gap),
            plan->search.listed ? "in the ways searched" : "for this mesh and micro-batch",
            sbp_duration_text((double)plan->bound_ns).text);
}

/* The objective is a sum of kernels and transfers. The step also waits, for a queue of transfers or
 * for another stage, and where it waits much the objective's optimum says little. */
static void write_solver(const report *r)
{
    enum { MOST_UNCOUNTED_PERCENT = 10 };
    const sbp_plan *plan = r->plan;
    const sbp_found *found = &plan->found;
    int64_t step_ns = sbp_schedule_step_ns(r->schedule);
    int64_t counted_ns = found->objective_ns / r->request->stages;
    const sbp_text counted = sbp_duration_text((double)counted_ns);
    const char *more = plan->is_squeezed               ? "recomputation"
                       : r->request->constraints.count ? "pins"
                                                       : NULL;
    const char *scope = "within this strategy";
    if (plan->winner == SBP_AUTO_STRATEGY)
        scope = sbp_print(r->arena, "for this mesh%s%s and %s",
                          r->request->stages > 1 ? ", pipeline" : "", more ? ", micro-batch" : "",
                          more ? more : "micro-batch");
    bool is_telling = percent(step_ns - counted_ns, step_ns) <= MOST_UNCOUNTED_PERCENT;
    if (r->request->strategy->is_random)
        fputs("Solver   this plan was drawn at random\n", r->out);
    else if (!is_telling)
        fprintf(
            r->out,
            "Solver   its objective counts only %s of the step, so other layouts may be faster\n",
            counted.text);
    else if (found->objective_ns == found->lower_bound_ns)
        fprintf(r->out, "Solver   its objective, %s, is proved optimal %s\n", counted.text, scope);
    else
        fprintf(r->out, "Solver   its objective, %s, is within %.2g%% of the best %s\n",
                counted.text,
                percent(found->objective_ns - found->lower_bound_ns, found->lower_bound_ns), scope);
    if (is_telling && found->problem.usage_limit)
        fprintf(r->out, "         among plans that hold at most %s for backward\n",
                sbp_bytes_text(sbp_min(found->problem.usage_limit, plan->room_bytes)).text);
    if (is_telling && found->is_narrowed)
        fputs("         and whose ops keep to small operands\n", r->out);
    if (plan->winner != r->request->strategy)
        fprintf(r->out, "         this is the %s plan, which did best in simulation\n",
                plan->winner->name);
}

static void write_search(const report *r)
{
    const sbp_search_record *search = &r->plan->search;
    fprintf(r->out, "Search   %s %s: %s ruled out by a bound, %s estimated; %d solves\n",
            sbp_count_text(search->listed).text,
            search->of_meshes ? "ways to use the cluster" : "ways to use this mesh",
            sbp_count_text(search->bounded).text,
            sbp_count_text(search->listed - search->bounded).text, search->solved);
}

static int layers_in(const report *r, int chunk)
{
    return sbp_pipeline_layers(&r->schedule->pipeline, r->request->graph->layers, chunk);
}

static void write_pipeline(const report *r)
{
    const sbp_pipeline *pipeline = &r->schedule->pipeline;
    int chunks = sbp_pipeline_chunks(pipeline);
    int column = pipeline->interleave == 1
                     ? fprintf(r->out, "Pipeline 1F1B; layers a stage:")
                     : fprintf(r->out, "Pipeline interleaved, %d chunks a stage; layers a chunk:",
                               pipeline->interleave);
    for (int c = 0, run = 1; c < chunks; c++, run++) {
        int layers = layers_in(r, c);
        if (c + 1 < chunks && layers_in(r, c + 1) == layers)
            continue;
        if (column > WIDTH - 16) {
            fputs(" ...", r->out);
            break;
        }
        column +=
            fprintf(r->out, "%s %d%s", c + 1 > run ? "," : "", layers, layers ? "" : " (the head)");
        column += run > 1 ? fprintf(r->out, " (%d times)", run) : 0;
        run = 0;
    }
    fputc('\n', r->out);
}

static void write_recomputation(const report *r)
{
    int layers = r->request->graph->layers;
    int count[SBP_RECOMPUTE_FULL + 1] = {0};
    for (int layer = 0; layer < layers; layer++)
        count[r->plan->found.layouts.flow.recompute[layer]]++;
    if (count[SBP_RECOMPUTE_NONE] < layers)
        fprintf(r->out, "         recomputation in %d layers: %d full, %d selective, %d none\n",
                layers, count[SBP_RECOMPUTE_FULL], count[SBP_RECOMPUTE_SELECTIVE],
                count[SBP_RECOMPUTE_NONE]);
}

static void write_uses(const report *r)
{
    enum { INDENT = 9 };
    sbp_text uses = sbp_memory_uses_text(r->schedule);
    int length = (int)strlen(uses.text);
    int first = INDENT + length > WIDTH ? (int)(strrchr(uses.text, ',') + 1 - uses.text) : length;
    fprintf(r->out, "%*s%.*s\n", INDENT, "", first, uses.text);
    if (first < length)
        fprintf(r->out, "%*s%s\n", INDENT - 1, "", uses.text + first);
}

static void write_totals(const report *r)
{
    const sbp_schedule *schedule = r->schedule;
    int64_t step = sbp_schedule_step_ns(schedule);
    int64_t limit = sbp_cluster_usable_bytes(&r->request->cluster);
    int64_t samples = sbp_graph_samples(r->request->graph) * r->request->accumulation;
    fprintf(
        r->out, "Step     %s = compute %s + communication %s (%.0f%%)",
        sbp_duration_text((double)step).text, sbp_duration_text((double)schedule->compute_ns).text,
        sbp_duration_text((double)schedule->reshard_ns).text, percent(schedule->reshard_ns, step));
    if (schedule->pipeline.stages > 1)
        fprintf(r->out, " + bubble %s (%.0f%%)",
                sbp_duration_text((double)schedule->bubble_ns).text,
                percent(schedule->bubble_ns, step));
    if (samples && step) {
        double rate = (double)samples * 1e9 / (double)step;
        fprintf(r->out, "; %.*f samples/s", rate < 100 ? 2 : 0, rate);
    }
    if (schedule->hidden_ns > 0)
        fprintf(r->out, "\n         another %s of communication runs under the compute",
                sbp_duration_text((double)schedule->hidden_ns).text);
    fprintf(r->out, "\nMemory   %s a device, of %s usable (%.0f%%)\n",
            sbp_bytes_text(schedule->peak_bytes).text, sbp_bytes_text(limit).text,
            percent(schedule->peak_bytes, limit));
    write_uses(r);
    write_recomputation(r);
    if (r->plan->fastest.step_ns && r->plan->fastest.step_ns < step)
        fprintf(r->out,
                "         with parallel.headroom=0 it would take %s, and %.2g%% less time\n",
                sbp_bytes_text(r->plan->fastest.peak_bytes).text,
                percent(step - r->plan->fastest.step_ns, step));
    if (schedule->pipeline.stages > 1)
        write_pipeline(r);
    if (r->plan->baselines.count) {
        write_gap(r);
        write_solver(r);
    }
    if (r->plan->search.listed)
        write_search(r);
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

static groups group_by(const report *r, const void *const *keys, const int64_t *weights, int count)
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
static void write_globs(report *r, const tensor_list *list, const char **globs, const void *label,
                        int indent)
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

static tensor_list list_tensors(report *r, sbp_tensor_kind kind, sbp_station station)
{
    const sbp_graph *graph = r->request->graph;
    int most = graph->tensors.count;
    tensor_list list = {.name = SBP_NEW(r->arena, const char *, most),
                        .label = SBP_NEW(r->arena, const void *, most),
                        .elements = SBP_NEW(r->arena, int64_t, most)};
    for (int t = 0; t < most; t++) {
        const sbp_tensor *tensor = &graph->tensors.at[t];
        if (tensor->kind != kind ||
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

static void write_layouts(report *r, const char *title, sbp_tensor_kind kind)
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
static void write_state(report *r)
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
static void write_reshards(report *r)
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

static void write_cost(const report *r, sbp_step_cost cost, const char *about)
{
    bool fits = cost.peak_bytes <= sbp_cluster_usable_bytes(&r->request->cluster);
    int column = fprintf(r->out, "%8s  %5.2fx this plan's time  %9s%s",
                         sbp_duration_text((double)cost.step_ns).text,
                         percent(cost.step_ns, sbp_schedule_step_ns(r->schedule)) / 100,
                         sbp_bytes_text(cost.peak_bytes).text, fits ? "" : "  does not fit");
    if (about && NAME_WIDTH + column + 5 + (int)strlen(about) > WIDTH)
        fprintf(r->out, "\n%*s%s", NAME_WIDTH + 4, "", about);
    else if (about)
        fprintf(r->out, "  %s", about);
    fputc('\n', r->out);
}

static void write_baselines(const report *r)
{
    const sbp_plan *plan = r->plan;
    if (plan->runners_up.count)
        fputs("\nRunners-up\n", r->out);
    for (int i = 0; i < plan->runners_up.count; i++) {
        const sbp_candidate *candidate = &plan->runners_up.at[i];
        fprintf(r->out, "  %-*s ", NAME_WIDTH, candidate->strategy->name);
        write_cost(r, candidate->cost,
                   sbp_parallel_text(&candidate->parallel, candidate->pipeline.interleave).text);
    }
    if (plan->baselines.count)
        fprintf(r->out, "\nHand strategies%s%s\n",
                plan->search.of_meshes ? ", each at its best" : " on this mesh",
                r->request->constraints.count ? ", with the same pins" : "");
    for (int i = 0; i < plan->baselines.count; i++) {
        const sbp_comparison *baseline = &plan->baselines.at[i];
        fprintf(r->out, "  %-*s ", NAME_WIDTH, baseline->name);
        if (baseline->refusal)
            fprintf(r->out, "no plan: %s\n", baseline->refusal);
        else
            write_cost(r, baseline->cost, baseline->about);
    }
}

void sbp_plan_write_report(FILE *out, const sbp_plan *plan, sbp_arena *scratch)
{
    report r = {.out = out,
                .plan = plan,
                .request = &plan->request,
                .schedule = &plan->schedule,
                .arena = scratch,
                .texts = {.arena = scratch}};
    write_heading(&r);
    write_totals(&r);
    write_layouts(&r, "Parameters are stored as", SBP_TENSOR_PARAMETER);
    if (plan->request.graph->loss >= 0)
        write_state(&r);
    write_layouts(&r, "Activations are produced as", SBP_TENSOR_ACTIVATION);
    write_reshards(&r);
    write_baselines(&r);
}
