#include "driver/nodes.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

#include "planner/search/tuning.h"

enum {
    MISSES_IN_A_ROW = 6, /* that are tried one by one, before the strides grow */
    MOST_MISSES = 14,
    MOST_RULED_OUT = 256,
    LARGER_CLUSTERS = 4 /* each has twice the nodes */
};

static sbp_status set_count(sbp_config *config, const char *key, int64_t count, sbp_error *err)
{
    return sbp_config_set(config, key, sbp_text_of("%" PRId64, count).text, err);
}

/* The batch, if it would otherwise change with the devices; else 0. */
static int64_t assumed_batch(const sbp_plan *plan, const sbp_config *config)
{
    const sbp_model *model = plan->request.model;
    return model->family && !config->given.global_batch && !config->given.batch_file
               ? model->facts.global_batch
               : 0;
}

/* Tells the watcher which cluster a line is about. */
typedef struct {
    const sbp_config *config;
    int nodes;
} watching;

static void tell(void *context, const char *line)
{
    const watching *w = context;
    w->config->progress(
        w->config->progress_context,
        sbp_text_of("trying %d node%s: %s", w->nodes, w->nodes == 1 ? "" : "s", line).text);
}

typedef struct {
    int nodes;
    int64_t batch; /* 0 for the config's own */
    bool takes_any_fit, is_short;
} resizing;

/* Searches as the config with those keys would, but compares with nothing. */
static sbp_status try_nodes(int64_t *step_ns, sbp_shortfall *shortfall, sbp_arena *arena,
                            sbp_plan_input input, resizing how, sbp_error *err)
{
    watching w = {input.config, how.nodes};
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_config *config = sbp_config_copy(scratch, input.config);
    sbp_warnings unheard = sbp_warnings_in(scratch);
    sbp_request request;
    sbp_plan *plan = NULL;
    input.config = config;
    if (config->progress)
        sbp_config_watch(config, tell, &w);
    sbp_status status = set_count(config, "cluster.nodes", how.nodes, err);
    if (status == SBP_OK && how.batch)
        status = set_count(config, "train.global_batch", how.batch, err);
    if (status == SBP_OK)
        status = sbp_resolve_request(&request, &unheard, scratch, &input, err);
    if (status == SBP_OK) {
        request.compares = false;
        request.takes_any_fit = how.takes_any_fit;
        request.effort *= how.is_short ? SBP_SHORT_EFFORT : 1;
        status = sbp_plan_find(&plan, shortfall, scratch, &request, err);
    }
    *step_ns = status == SBP_OK ? sbp_schedule_step_ns(&plan->schedule) : 0;
    shortfall->cause = NULL;
    sbp_arena_free(scratch);
    if (status == SBP_ERR_NOMEM)
        sbp_arena_unwind(arena);
    return status;
}

/* Infinite if there is no plan. */
static double step_ns_on(const sbp_plan *plan, const sbp_plan_input *input, resizing how)
{
    int64_t ns = 0;
    sbp_status status =
        try_nodes(&ns, &(sbp_shortfall){0}, plan->arena, *input, how, &(sbp_error){0});
    return status == SBP_OK ? (double)ns : INFINITY;
}

/* The step that it names is that of a full search, which the user can repeat. */
void sbp_find_fewer_nodes(sbp_plan *plan, const sbp_plan_input *input)
{
    double least_ns = (double)sbp_schedule_step_ns(&plan->schedule);
    int64_t batch = assumed_batch(plan, input->config);
    for (int i = 0; i < plan->promising.count && i < SBP_MOST_SMALLER_SEARCHES; i++) {
        sbp_cluster_step own = plan->promising.at[i];
        resizing how = {.nodes = own.nodes, .batch = batch, .is_short = true};
        if (sbp_request_is_stopped(&plan->request) ||
            (plan->fewer_nodes.nodes && (double)own.step_ns > least_ns * SBP_LIKE_CLUSTERS))
            return;
        bool is_doubtful = (double)own.step_ns * SBP_NEAR_BEST > least_ns;
        if (is_doubtful && step_ns_on(plan, input, how) > least_ns * SBP_NEAR_BEST)
            continue;
        how.is_short = false;
        double ns = step_ns_on(plan, input, how);
        if (ns >= least_ns)
            continue;
        own.step_ns = (int64_t)ns;
        least_ns = ns;
        plan->fewer_nodes = own;
        plan->fewer_nodes_flags = sbp_print(
            plan->arena, "--set cluster.nodes=%d%s", own.nodes,
            batch ? sbp_print(plan->arena, " --set train.global_batch=%" PRId64, batch) : "");
    }
}

/* A number that the strides skip may still fit, if it divides the model better than its neighbours.
 */
int sbp_fewest_nodes(sbp_nodes_trial *try, void *context, int too_few, int unit, int most)
{
    int few = too_few / unit;
    int enough = 0;
    for (int misses = 0, ruled_out = 0;
         enough ? enough - few > 1 : misses < MOST_MISSES && ruled_out < MOST_RULED_OUT;) {
        int stride = (int)sbp_max(1, (int64_t)few * (misses - MISSES_IN_A_ROW + 1) / 8);
        int units = enough ? (few + enough) / 2 : (int)sbp_min(few + stride, most / unit);
        sbp_nodes_outcome outcome =
            units > few ? try(context, units * unit) : SBP_NODES_ARE_NO_HELP;
        if (outcome == SBP_NODES_ARE_NO_HELP)
            break;
        *(outcome == SBP_NODES_FIT ? &enough : &few) = units;
        misses += outcome == SBP_NODES_MISS;
        ruled_out += outcome == SBP_NODES_RULED_OUT;
    }
    return enough * unit;
}

bool sbp_has_auto_nodes(const sbp_plan_input *input)
{
    const sbp_assignment *last = input->config->last.nodes;
    return last && !input->host && !input->plan_file && strcasecmp(last->text, "auto") == 0;
}

typedef struct {
    sbp_arena *arena;
    sbp_plan_input input;
    sbp_shortfall shortfall;
    /* The refusal that says the most, and its nodes: the first of a search, else of the keys. */
    sbp_error refusal;
    int refused_nodes;
    bool was_searched;
} fitting_nodes;

static sbp_nodes_outcome try_fit(void *context, int nodes)
{
    fitting_nodes *f = context;
    const resizing how = {.nodes = nodes, .takes_any_fit = true};
    int64_t step_ns = 0;
    sbp_error err = {0};
    f->shortfall = (sbp_shortfall){0};
    sbp_status status = try_nodes(&step_ns, &f->shortfall, f->arena, f->input, how, &err);
    if (status == SBP_OK)
        return SBP_NODES_FIT;
    bool was_searched = status != SBP_ERR_INPUT && !f->shortfall.is_bound;
    if (atomic_load(f->input.config->stop)) {
        sbp_error_set(&f->refusal, SBP_ERR_UNSOLVED,
                      "the search was interrupted before it had a plan that fits");
        return SBP_NODES_ARE_NO_HELP;
    }
    if (!f->refusal.status || (was_searched && !f->was_searched)) {
        f->refusal = err;
        f->refused_nodes = nodes;
        f->was_searched = was_searched;
    }
    return was_searched ? SBP_NODES_MISS : SBP_NODES_RULED_OUT;
}

/* The nodes come in multiples of this, which hold whole replicas of the given mesh or degrees. */
static int unit_of(const sbp_config *config, int devices_per_node)
{
    int64_t devices = sbp_max(1, config->settings.stages) *
                      (config->given.mesh ? sbp_mesh_devices(&config->given.mesh->mesh)
                                          : sbp_devices_of_degrees(&config->settings));
    return (int)sbp_min(SBP_MAX_DEVICES, devices / sbp_gcd(devices, devices_per_node));
}

/* Without the size of a node, a given mesh says what it is. */
static sbp_status settle_node(int *devices, sbp_config *config, sbp_arena *arena, sbp_error *err)
{
    const sbp_mesh *mesh = config->given.mesh ? &config->given.mesh->mesh : NULL;
    bool is_of_mesh = mesh && !config->given.devices_per_node;
    sbp_config *own = sbp_copy(arena, config, sizeof *own);
    sbp_cluster cluster;
    sbp_dtype precision;
    own->settings.nodes = !is_of_mesh;
    SBP_TRY(sbp_resolve_cluster(&cluster, &precision, own, NULL, is_of_mesh ? mesh : NULL,
                                is_of_mesh ? config->settings.stages : 0, SBP_WHERE(config, mesh),
                                err));
    *devices = cluster.devices_per_node;
    return is_of_mesh ? set_count(config, "cluster.devices_per_node", *devices, err) : SBP_OK;
}

sbp_status sbp_resolve_auto_nodes(sbp_plan_input *input, sbp_arena *arena, sbp_error *err)
{
    sbp_config *config = sbp_config_copy(arena, input->config);
    const char *where = config->last.nodes->where;
    int devices = 0;
    input->config = config;
    if (config->given.levels)
        return SBP_BAD_INPUT(
            err,
            "%s: cluster.levels describes the whole cluster; remove it, or remove cluster.nodes",
            where);
    SBP_TRY(settle_node(&devices, config, arena, err));
    fitting_nodes f = {.arena = arena, .input = *input};
    int unit = unit_of(config, devices);
    sbp_nodes_outcome first = try_fit(&f, unit);
    int too_few = (int)fmin(SBP_MAX_DEVICES, unit * fmax(1, f.shortfall.times_too_large));
    int nodes = first == SBP_NODES_FIT ? unit
                : first == SBP_NODES_ARE_NO_HELP
                    ? 0
                    : sbp_fewest_nodes(try_fit, &f, too_few, unit, SBP_MAX_DEVICES / devices);
    if (nodes || f.refused_nodes)
        SBP_TRY(set_count(config, "cluster.nodes", nodes ? nodes : f.refused_nodes, err));
    if (nodes)
        return SBP_OK;
    if (f.refusal.status != SBP_ERR_INFEASIBLE)
        return SBP_FAIL(err, f.refusal.status, "%s", f.refusal.message);
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "%s: no number of nodes was found that has a plan; on %d, %s", where,
                    f.refused_nodes, f.refusal.message);
}

/* The next powers of two times the unit. */
void sbp_find_more_nodes(sbp_plan *plan, const sbp_plan_input *input)
{
    const sbp_cluster *cluster = &plan->request.cluster;
    const sbp_cluster_step own = {sbp_cluster_nodes(cluster),
                                  sbp_schedule_step_ns(&plan->schedule)};
    resizing how = {.nodes = unit_of(input->config, cluster->devices_per_node),
                    .batch = assumed_batch(plan, input->config)};
    *SBP_PUSH(plan->arena, plan->more_nodes) = own;
    while (how.nodes <= own.nodes)
        how.nodes *= 2;
    for (int i = 0; i < LARGER_CLUSTERS && !sbp_request_is_stopped(&plan->request);
         i++, how.nodes *= 2) {
        double ns = step_ns_on(plan, input, how);
        if (isfinite(ns) && !sbp_request_is_stopped(&plan->request))
            *SBP_PUSH(plan->arena, plan->more_nodes) = (sbp_cluster_step){how.nodes, (int64_t)ns};
    }
}
