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
    sbp_error first, last; /* refusal of the keys, and for memory */
    sbp_shortfall shortfall;
} fitting_nodes;

static sbp_nodes_outcome try_fit(void *context, int nodes)
{
    fitting_nodes *f = context;
    const sbp_config *config = f->input.config;
    const resizing how = {.nodes = nodes, .takes_any_fit = true};
    int64_t step_ns = 0;
    sbp_error err = {0};
    f->shortfall = (sbp_shortfall){0};
    sbp_status status = try_nodes(&step_ns, &f->shortfall, f->arena, f->input, how, &err);
    if (status == SBP_OK)
        return SBP_NODES_FIT;
    if (f->shortfall.need_bytes)
        f->last = err;
    else if (!f->first.status)
        f->first = err;
    if (atomic_load(config->stop) && f->shortfall.need_bytes && !f->shortfall.is_bound)
        return SBP_NODES_ARE_NO_HELP;
    return f->shortfall.need_bytes && !f->shortfall.is_bound ? SBP_NODES_MISS : SBP_NODES_RULED_OUT;
}

/* The config with its nodes as a number. Without the size of a node, a given mesh says what it is.
 */
static sbp_status settle_nodes(sbp_config *config, sbp_arena *arena, sbp_plan_input input,
                               sbp_error *err)
{
    const sbp_mesh *mesh = config->given.mesh ? &config->given.mesh->mesh : NULL;
    const char *where = config->last.nodes->where;
    sbp_cluster cluster;
    sbp_dtype precision;
    input.config = config;
    if (config->given.levels)
        return SBP_BAD_INPUT(
            err,
            "%s: cluster.levels describes the whole cluster; remove it, or remove cluster.nodes",
            where);
    if (mesh && !config->given.devices_per_node) {
        SBP_TRY(sbp_resolve_cluster(&cluster, &precision, config, NULL, mesh,
                                    config->settings.stages, SBP_WHERE(config, mesh), err));
        SBP_TRY(set_count(config, "cluster.devices_per_node", cluster.devices_per_node, err));
    }
    fitting_nodes f = {.arena = arena, .input = input};
    sbp_nodes_outcome of_one = try_fit(&f, 1);
    int too_few = (int)fmin(SBP_MAX_DEVICES, fmax(1, f.shortfall.times_too_large));
    int nodes =
        of_one == SBP_NODES_FIT ? 1 : sbp_fewest_nodes(try_fit, &f, too_few, 1, SBP_MAX_DEVICES);
    if (nodes)
        return set_count(config, "cluster.nodes", nodes, err);
    if (!f.last.status)
        return SBP_FAIL(err, f.first.status, "%s", f.first.message);
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE,
                    "%s: no number of nodes was found that fits; on the most that were tried, %s",
                    where, f.last.message);
}

sbp_status sbp_resolve_auto_nodes(sbp_plan_input *input, sbp_arena *arena, sbp_error *err)
{
    sbp_config *config = sbp_config_copy(arena, input->config);
    SBP_TRY(settle_nodes(config, arena, *input, err));
    input->config = config;
    return SBP_OK;
}

/* The next powers of two. */
void sbp_find_more_nodes(sbp_plan *plan, const sbp_plan_input *input)
{
    sbp_cluster_step own = {sbp_cluster_nodes(&plan->request.cluster),
                            sbp_schedule_step_ns(&plan->schedule)};
    *SBP_PUSH(plan->arena, plan->more_nodes) = own;
    own.nodes = 1 << (31 - __builtin_clz((unsigned)own.nodes));
    for (int i = 0; i < LARGER_CLUSTERS && !sbp_request_is_stopped(&plan->request); i++) {
        own.nodes *= 2;
        double ns =
            step_ns_on(plan, input,
                       (resizing){.nodes = own.nodes, .batch = assumed_batch(plan, input->config)});
        if (isfinite(ns))
            *SBP_PUSH(plan->arena, plan->more_nodes) = (sbp_cluster_step){own.nodes, (int64_t)ns};
    }
}
