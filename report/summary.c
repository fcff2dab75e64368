/* The one screen that `sbp plan` prints. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "planner/frameworks/framework.h"
#include "report/plan_file/plan_file.h"
#include "report/summary.h"
#include "report/throughput.h"

enum { WIDTH = SBP_SUMMARY_WIDTH, INDENT = 9, NAME_WIDTH = 11 };

static double percent(int64_t part, int64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

/* Wraps at spaces, and indents further lines. */
static void write_wrapped(const sbp_summary *r, int margin, const char *label, const char *text)
{
    int column = fprintf(r->out, "%-*s", margin, label);
    while (column + (int)strlen(text) > WIDTH) {
        int length = WIDTH - column;
        while (length > 0 && text[length] != ' ')
            length--;
        if (!length)
            break;
        column = fprintf(r->out, "%.*s\n%*s", length, text, margin, "") - length - 1;
        text += length + 1;
    }
    fprintf(r->out, "%s\n", text);
}

static void write_fewer_nodes(const sbp_summary *r)
{
    const sbp_plan *plan = r->plan;
    const sbp_cluster_step *fewer = &plan->fewer_nodes;
    if (!fewer->nodes)
        return;
    fprintf(r->out, "Fewer nodes are faster: a step takes %s on %d, and %s on these %d\n  %s\n\n",
            sbp_duration_text((double)fewer->step_ns).text, fewer->nodes,
            sbp_duration_text((double)sbp_schedule_step_ns(r->schedule)).text,
            sbp_cluster_nodes(&r->request->cluster), plan->fewer_nodes_flags);
}

static void write_heading(const sbp_summary *r)
{
    const sbp_request *request = r->request;
    const sbp_graph *graph = request->graph;
    int64_t samples = sbp_graph_samples(graph);
    sbp_text line =
        sbp_text_of("%s, %s", request->model->type, sbp_graph_parameters_text(graph).text);
    for (int t = 0; t < graph->tensors.count; t++)
        if (graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER) {
            sbp_text_add(&line, " in %s", sbp_dtype_name(graph->tensors.at[t].dtype));
            break;
        }
    if (request->model->is_fp8)
        sbp_text_add(&line, " with fp8 products");
    if (samples)
        sbp_text_add(&line, "; %" PRId64 " micro-batch%s of %" PRId64, request->accumulation,
                     request->accumulation == 1 ? "" : "es", samples);
    fprintf(r->out, "%s\n%s%s\n", line.text,
            r->plan->scheme.is_standard ? "" : "no standard scheme; nearest to ",
            sbp_scheme_text(&r->plan->scheme).text);
    if (request->stages > 1)
        fprintf(r->out, "%d stages of ", request->stages);
    fprintf(r->out, "mesh %s on %s", sbp_mesh_text(&request->mesh).text,
            sbp_cluster_text(&request->cluster).text);
    if (r->plan->baselines.count && !request->has_degrees)
        fprintf(r->out, "; strategy %s", request->strategy->name);
    for (int i = 0; i < request->model->facts.departures.count; i++)
        fprintf(r->out, "\nit is planned %s", request->model->facts.departures.at[i]);
    fputs("\n\n", r->out);
}

/* Whom the figures are for, and how far to trust them. */
static void write_software(const sbp_summary *r)
{
    const sbp_framework *framework = r->request->framework;
    const sbp_software *software = &r->request->software;
    const char *line = framework->version
                           ? sbp_print(r->arena, "%s %s%s", framework->title, framework->version,
                                       software->compiles ? ", compiled" : "")
                           : "sbp's own";
    const char *error = software->is_eager ? ", whose time has not been measured on a GPU"
                                           : ", measured on only one GPU so far";
    if (software->runs)
        error = sbp_print(r->arena, ", fitted to %d runs: the step is typically off by %.0f%%",
                          software->runs, ceil(100 * software->error));
    else if (software->error > 0)
        error = sbp_print(r->arena, ": the step is typically off by %.0f%%%s; see sbp fit",
                          ceil(100 * software->error - 1e-9),
                          framework->has_own_runs ? "" : " in similar software");
    const char *others =
        framework->version || software->runs || !r->request->model->family
            ? ""
            : ". To plan for another, set parallel.target to torch, megatron, torchtitan, "
              "transformers or deepspeed";
    write_wrapped(r, INDENT, "Software", sbp_print(r->arena, "%s%s%s", line, error, others));
    if (!framework->version && r->request->model->obstacle)
        write_wrapped(
            r, INDENT, "Running",
            sbp_print(r->arena, "sbp train cannot run this: %s", r->request->model->obstacle));
}

/* With at least three digits. */
static sbp_text amount_text(double amount)
{
    if (amount >= 100 && amount < 1e18)
        return sbp_count_text(llround(amount));
    return amount < 1e-4 ? sbp_text_of("under 0.0001") : sbp_text_of("%.3g", amount);
}

static void write_speed(const sbp_summary *r)
{
    const sbp_throughput rates = sbp_throughput_of(r->plan);
    sbp_text line = {0};
    if (rates.tokens_per_s > 0)
        line = sbp_text_of(
            "%s tokens/s, %s per device; ", amount_text(rates.tokens_per_s).text,
            amount_text(rates.tokens_per_s / sbp_cluster_devices(&r->request->cluster)).text);
    if (rates.samples_per_s > 0)
        sbp_text_add(&line, "%s samples/s; ", amount_text(rates.samples_per_s).text);
    fprintf(r->out, "Speed    %sMFU %.1f%%\n", line.text, 100 * rates.mfu);
    if (rates.days == 0)
        return;
    fprintf(r->out, "Run      %s tokens take %s days and %s GPU-hours",
            amount_text(r->request->run_tokens).text, amount_text(rates.days).text,
            amount_text(rates.device_hours).text);
    if (rates.cost > 0)
        fprintf(r->out, ", and cost %s", amount_text(rates.cost).text);
    fputc('\n', r->out);
}

static void write_scheme(const sbp_summary *r)
{
    const sbp_scheme *scheme = &r->plan->scheme;
    const sbp_tensor *gates = sbp_graph_gates(r->request->graph);
    if (gates) {
        int64_t count = sbp_graph_experts(r->request->graph);
        int parts = scheme->degrees.experts;
        sbp_text line = sbp_text_of(
            "%.0f of %" PRId64 " per token, none dropped; %" PRId64 " per device",
            gates->sparsity.density * (double)count, count, (count + parts - 1) / parts);
        if (parts > 1)
            sbp_text_add(&line,
                         ", and the fullest device is taken to get %g times the mean "
                         "(train.expert_imbalance)",
                         fmin(gates->sparsity.imbalance, parts));
        write_wrapped(r, INDENT, "Experts", line.text);
    }
    for (int i = 0; i < scheme->departures.count; i++)
        write_wrapped(r, INDENT, i ? "" : "Departs", scheme->departures.at[i]);
}

/* What is proved of the step. */
static void write_gap(const sbp_summary *r)
{
    const sbp_plan *plan = r->plan;
    double gap = percent(sbp_schedule_step_ns(r->schedule) - plan->bound_ns, plan->bound_ns);
    fprintf(r->out, "Gap      at most %.*f%%: nothing that was searched can beat %s\n",
            gap < 10 ? 1 : 0, gap < 10 ? ceil(10 * gap) / 10 : ceil(gap),
            sbp_duration_text((double)plan->bound_ns).text);
}

/* What else the solver's bound assumes. */
static void write_proviso(const sbp_summary *r)
{
    const sbp_plan *plan = r->plan;
    const sbp_found *found = &plan->found;
    const char *lead = "among plans that";
    const char *const terms[] = {
        found->problem.usage_limit
            ? sbp_print(r->arena, "hold at most %s for backward",
                        sbp_bytes_text(sbp_min(found->problem.usage_limit, plan->room_bytes)).text)
            : NULL,
        found->is_narrowed ? "keep their ops to small operands" : NULL,
        plan->chosen.strategy == SBP_AUTO_STRATEGY && plan->chosen.zero != r->request->zero
            ? sbp_print(r->arena, "use ZeRO %d throughout", plan->chosen.zero)
            : NULL,
        plan->is_guided ? "split as those on two axes do" : NULL};
    sbp_text line = {0};
    for (int i = 0; i < SBP_COUNT(terms); i++)
        if (terms[i]) {
            sbp_text_add(&line, "%s %s", lead, terms[i]);
            lead = ", and";
        }
    if (line.text[0])
        write_wrapped(r, INDENT, "", line.text);
}

/* The objective is a sum of kernels and transfers. The step also waits, for a queue of transfers or
 * for another stage, and where it waits much the objective's optimum says little. */
static void write_solver(const sbp_summary *r)
{
    enum { MOST_UNCOUNTED_PERCENT = 10 };
    const sbp_plan *plan = r->plan;
    const sbp_found *found = &plan->found;
    int64_t step_ns = sbp_schedule_step_ns(r->schedule);
    int64_t counted_ns = found->objective_ns / r->request->stages;
    bool is_weighted = plan->chosen.exposure.network;
    const sbp_text counted = is_weighted ? sbp_text_of("weighted for the network")
                                         : sbp_duration_text((double)counted_ns);
    const char *more = plan->is_squeezed               ? "recomputation"
                       : r->request->constraints.count ? "pins"
                                                       : NULL;
    const char *scope = "within this strategy";
    if (plan->winner == SBP_AUTO_STRATEGY)
        scope = sbp_print(r->arena, "for this mesh%s%s and %s",
                          r->request->stages > 1 ? ", pipeline" : "", more ? ", micro-batch" : "",
                          more ? more : "micro-batch");
    bool is_telling =
        is_weighted || percent(step_ns - counted_ns, step_ns) <= MOST_UNCOUNTED_PERCENT;
    if (r->request->strategy->is_random)
        fputs("Solver   this plan was drawn at random\n", r->out);
    else if (!is_telling)
        fprintf(
            r->out,
            "Solver   its objective counts only %s of the step, so other layouts may be faster\n",
            counted.text);
    else if (!found->lower_bound_ns)
        fprintf(r->out,
                "Solver   its objective, %s, has no bound, so other layouts may be faster\n",
                counted.text);
    else if (found->objective_ns == found->lower_bound_ns)
        write_wrapped(
            r, INDENT, "Solver",
            sbp_print(r->arena, "its objective, %s, is proved optimal %s", counted.text, scope));
    else
        write_wrapped(
            r, INDENT, "Solver",
            sbp_print(r->arena, "its objective, %s, is within %.2g%% of the best %s", counted.text,
                      percent(found->objective_ns - found->lower_bound_ns, found->lower_bound_ns),
                      scope));
    if (is_telling && found->lower_bound_ns)
        write_proviso(r);
    if (plan->winner != r->request->strategy && !r->request->has_degrees)
        fprintf(r->out, "         this is the %s plan, which did best in simulation\n",
                plan->winner->name);
}

static void write_search(const sbp_summary *r)
{
    const sbp_search_record *search = &r->plan->search;
    sbp_text line = sbp_text_of("%s standard way%s to use %s", sbp_count_text(search->listed).text,
                                search->listed == 1 ? "" : "s",
                                search->of_meshes ? "the cluster" : "this mesh");
    if (search->configs)
        sbp_text_add(&line, ", and open layouts in %d of its %s parallel configs", search->proved,
                     sbp_count_text(search->configs).text);
    write_wrapped(r, INDENT, "Search", line.text);
}

static int layers_in(const sbp_summary *r, int chunk)
{
    return sbp_pipeline_layers(&r->schedule->pipeline, r->request->graph->layers, chunk);
}

static void write_pipeline(const sbp_summary *r)
{
    const sbp_pipeline *pipeline = &r->schedule->pipeline;
    int chunks = sbp_pipeline_chunks(pipeline);
    int column = pipeline->interleave == 1
                     ? fprintf(r->out, "Pipeline %s; layers a stage:",
                               pipeline->splits_backward ? "zero-bubble" : "1F1B")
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

static void write_uses(const sbp_summary *r)
{
    sbp_text uses = sbp_memory_uses_text(r->schedule);
    int length = (int)strlen(uses.text);
    int first = INDENT + length > WIDTH ? (int)(strrchr(uses.text, ',') + 1 - uses.text) : length;
    fprintf(r->out, "%*s%.*s\n", INDENT, "", first, uses.text);
    if (first < length)
        fprintf(r->out, "%*s%s\n", INDENT - 1, "", uses.text + first);
}

static void write_totals(const sbp_summary *r)
{
    const sbp_schedule *schedule = r->schedule;
    int64_t step = sbp_schedule_step_ns(schedule);
    const sbp_cluster *cluster = &r->request->cluster;
    int64_t limit = sbp_cluster_usable_bytes(cluster);
    write_software(r);
    write_speed(r);
    fprintf(
        r->out, "Step     %s = compute %s + communication %s (%.0f%%)",
        sbp_duration_text((double)step).text, sbp_duration_text((double)schedule->compute_ns).text,
        sbp_duration_text((double)schedule->reshard_ns).text, percent(schedule->reshard_ns, step));
    if (schedule->pipeline.stages > 1)
        fprintf(r->out, " + bubble %s (%.0f%%)",
                sbp_duration_text((double)schedule->bubble_ns).text,
                percent(schedule->bubble_ns, step));
    if (schedule->hidden_ns > 0)
        fprintf(r->out, "\n         another %s of communication runs under the compute",
                sbp_duration_text((double)schedule->hidden_ns).text);
    if (percent(schedule->host_ns, step) >= 1)
        fprintf(r->out, "\n         for %s of the compute, the device waits for its host",
                sbp_duration_text((double)schedule->host_ns).text);
    fprintf(r->out, "\nMemory   %s a device, of %s usable (%.0f%%); needs %s of the %s\n",
            sbp_bytes_text(schedule->peak_bytes).text, sbp_bytes_text(limit).text,
            percent(schedule->peak_bytes, limit),
            sbp_bytes_text(sbp_cluster_needed_bytes(cluster, schedule->peak_bytes)).text,
            sbp_bytes_text(cluster->memory_bytes).text);
    write_uses(r);
    if (r->plan->fastest.step_ns && r->plan->fastest.step_ns < step)
        fprintf(r->out,
                "         with parallel.headroom=0 it would take %s, and %.2g%% less time\n",
                sbp_bytes_text(r->plan->fastest.peak_bytes).text,
                percent(step - r->plan->fastest.step_ns, step));
    if (schedule->pipeline.stages > 1)
        write_pipeline(r);
    write_scheme(r);
    if (r->plan->baselines.count || r->plan->search.is_interrupted) {
        write_gap(r);
        write_solver(r);
    }
    if (r->plan->search.is_open)
        write_search(r);
}

static void write_more_nodes(const sbp_summary *r)
{
    const sbp_cluster_steps *all = &r->plan->more_nodes;
    if (!all->count)
        return;
    fprintf(r->out, "\n%d node%s the fewest that fit\n  %7s %9s %8s  GPU-hours %s\n",
            all->at->nodes, all->at->nodes == 1 ? " is" : "s are", "nodes", "step", "speed-up",
            sbp_throughput_of(r->plan).days > 0 ? "of the run" : "of 1,000 steps");
    for (const sbp_cluster_step *own = all->at; own < SBP_END(*all); own++)
        fprintf(r->out, "  %7s %9s %7.2fx  %s\n", sbp_count_text(own->nodes).text,
                sbp_duration_text((double)own->step_ns).text,
                (double)all->at->step_ns / (double)own->step_ns,
                amount_text(sbp_device_hours_on(r->plan, *own)).text);
}

static void write_cost(const sbp_summary *r, const char *name, sbp_step_cost cost,
                       const char *about)
{
    bool fits = cost.peak_bytes <= sbp_cluster_usable_bytes(&r->request->cluster);
    const char *figures = sbp_print(r->arena, "  %-*s %8s %5.2fx %9s  ", NAME_WIDTH, name,
                                    sbp_duration_text((double)cost.step_ns).text,
                                    percent(cost.step_ns, sbp_schedule_step_ns(r->schedule)) / 100,
                                    sbp_bytes_text(cost.peak_bytes).text);
    write_wrapped(r, (int)strlen(figures), figures,
                  sbp_print(r->arena, "%s%s", fits ? "" : "does not fit: ", about));
}

static void write_baselines(const sbp_summary *r)
{
    const sbp_plan *plan = r->plan;
    if (plan->runners_up.count)
        fputs("\nRunners-up\n", r->out);
    for (int i = 0; i < plan->runners_up.count; i++) {
        const sbp_candidate *candidate = &plan->runners_up.at[i];
        write_cost(r, candidate->strategy->name, candidate->cost, candidate->about);
    }
    if (plan->baselines.count)
        fprintf(r->out, "\nHand strategies%s%s\n",
                plan->search.of_meshes ? ", the best found of each" : " on this mesh",
                r->request->constraints.count ? ", with the same pins"
                : r->request->has_degrees     ? " with the given degrees"
                                              : "");
    for (int i = 0; i < plan->baselines.count; i++) {
        const sbp_comparison *baseline = &plan->baselines.at[i];
        if (baseline->same_as)
            continue;
        const char *names = baseline->name;
        for (const sbp_comparison *other = baseline; other < SBP_END(plan->baselines); other++)
            if (other->same_as && strcmp(other->same_as, baseline->name) == 0)
                names = sbp_join(r->arena, names, ", ", other->name);
        if (baseline->refusal)
            fprintf(r->out, "  %-*s no plan: %s\n", NAME_WIDTH, names, baseline->refusal);
        else
            write_cost(r, names, baseline->cost, baseline->about);
    }
}

void sbp_plan_write_report(FILE *out, const sbp_plan *plan, sbp_arena *scratch)
{
    sbp_summary r = {.out = out,
                     .plan = plan,
                     .request = &plan->request,
                     .schedule = &plan->schedule,
                     .arena = scratch,
                     .texts = {.arena = scratch}};
    write_fewer_nodes(&r);
    write_heading(&r);
    write_totals(&r);
    write_more_nodes(&r);
    sbp_summary_write_tables(&r);
    write_baselines(&r);
}
