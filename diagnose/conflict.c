/* Why a config has no plan. A conflict is a set of restrictions that has no plan, and has one as
 * soon as any of them is lifted. It is found by lifting restrictions for as long as there is still
 * no plan: first many at a time, and at last each alone, until none can go. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "diagnose/trial.h"
#include "driver/nodes.h"

enum {
    MOST_CONFLICTS = 4,
    MOST_FIXES = 6,
    MOST_TRIED = 4, /* other layouts of a pin, meshes or sizes of memory */
    MOST_DOUBLINGS = 3
};

typedef struct {
    sbp_trials trials;
    sbp_arena *arena;
    const sbp_config *config;
    const sbp_host *host; /* NULL unless it is for a run */
    const sbp_restriction *restriction;
    int count;
    sbp_finding *finding; /* that is being made */
} inquiry;

static bool is_pin(const inquiry *q, int r)
{
    return q->restriction[r].given->key == SBP_KEY(pins);
}

static void set_count(inquiry *q, sbp_change *change, const char *key, int64_t count)
{
    sbp_change_edit(change, false, key, sbp_print(q->arena, "%" PRId64, count));
}

static bool fails(inquiry *q, const sbp_change *change, bool for_memory)
{
    const sbp_trial_result *outcome =
        for_memory ? sbp_try_any_fit(&q->trials, change) : sbp_try(&q->trials, change, true);
    return outcome->status == SBP_ERR_INFEASIBLE && (for_memory || !outcome->shortfall.cause);
}

/* Lifts all from a failing change that is not part of one conflict. The earliest go first, since
 * later pins hide earlier ones. */
static sbp_change isolate(inquiry *q, const sbp_change *failing, bool for_memory)
{
    sbp_change least = sbp_change_copy(&q->trials, failing);
    for (int size = q->count; size > 0;) {
        bool shrank = false;
        for (int first = 0; first < q->count; first += size) {
            sbp_change fewer = sbp_change_copy(&q->trials, &least);
            memset(fewer.lifted + first, true, (size_t)sbp_min(size, q->count - first));
            if (memcmp(fewer.lifted, least.lifted, (size_t)q->count) != 0 &&
                fails(q, &fewer, for_memory)) {
                least = fewer;
                shrank = true;
            }
        }
        size = size > 1 ? (size + 1) / 2 : shrank;
    }
    return least;
}

static int last_member(const inquiry *q, const sbp_change *conflict)
{
    int r = q->count - 1;
    while (r >= 0 && conflict->lifted[r])
        r--;
    return r;
}

/* The least memory that was seen to suffice, in round units. */
static bool add_memory(inquiry *q, sbp_change *change)
{
    const sbp_trial_result *outcome = sbp_try(&q->trials, change, false);
    for (int tried = 0; tried <= MOST_TRIED && outcome->shortfall.cause; tried++) {
        int64_t need =
            sbp_cluster_needed_bytes(&outcome->cluster, outcome->shortfall.need_bytes) + 2;
        need += need / 64 * sbp_max(0, tried - 1);
        if (outcome->is_rough && outcome->shortfall.is_bound) /* it saves a long search in vain */
            need += need / 12;
        int shift = need >> 35 ? 30 : 20;
        sbp_change_edit(change, false, "cluster.memory",
                        sbp_print(q->arena, "%" PRId64 "%s", ((need - 1) >> shift) + 1,
                                  shift == 30 ? "GiB" : "MiB"));
        outcome = sbp_try(&q->trials, change, false);
    }
    return outcome->status == SBP_OK;
}

/* Ends whatever other conflicts a change leaves. Returns whether it then has a plan. */
static bool complete(inquiry *q, sbp_change *change)
{
    for (;;) {
        bool for_memory = !fails(q, change, false);
        const sbp_trial_result *outcome = sbp_try(&q->trials, change, !for_memory);
        if (outcome->status != SBP_ERR_INFEASIBLE)
            return outcome->status == SBP_OK;
        sbp_change conflict = isolate(q, change, for_memory);
        int member = last_member(q, &conflict);
        if (member < 0)
            return for_memory && !q->host && add_memory(q, change);
        change->lifted[member] = true;
    }
}

static const char *quote_for_shell(sbp_arena *arena, const char *word)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.=-";
    if (!word[strspn(word, plain)])
        return word;
    const char *quoted = "";
    for (const char *end = NULL; (end = strchr(word, '\'')); word = end + 1)
        quoted = sbp_print(arena, "%s%.*s'\\''", quoted, (int)(end - word), word);
    return sbp_print(arena, "'%s%s'", quoted, word);
}

/* NULL for one that only follows from the others. */
static const char *describe_edit(sbp_arena *arena, const sbp_edit *e, const sbp_cluster *cluster,
                                 bool is_first)
{
    if (e->is_pin)
        return sbp_print(arena, "pin \"%s\" to %s", e->key, e->value);
    if (strcmp(e->key, "cluster.nodes") == 0)
        return sbp_print(arena, "use %s", sbp_cluster_text(cluster).text);
    if (strcmp(e->key, "cluster.memory") == 0)
        return sbp_print(arena, "use devices of %s", e->value);
    if (strcmp(e->key, "parallel.mesh") == 0)
        return sbp_print(arena, "%smesh %s", is_first ? "use " : "", e->value);
    if (strcmp(e->key, "train.accumulation") == 0)
        return sbp_print(arena, "use %s micro-batches", e->value);
    return NULL;
}

static const char *describe_lift(sbp_arena *arena, const sbp_restriction *lifted)
{
    const sbp_assignment *given = lifted->given;
    if (given->key == SBP_KEY(pins))
        return sbp_print(arena, "unpin \"%s\"", lifted->glob);
    if (lifted->glob)
        return sbp_print(arena, "let \"%s\" be resharded", lifted->glob);
    return sbp_print(arena, "leave %s to the search", given->key->name);
}

static const char *describe(const inquiry *q, const sbp_change *change,
                            const sbp_trial_result *outcome)
{
    const char *text = "";
    const char *replaced = NULL;
    for (const sbp_edit *e = change->edit; e < change->edit + change->edits; e++) {
        const char *part = describe_edit(q->arena, e, &outcome->cluster, !*text);
        if (part)
            text = sbp_join(q->arena, text, " and ", part);
        if (e->is_pin)
            replaced = e->key;
    }
    for (int r = 0; r < q->count; r++) {
        const sbp_restriction *lifted = &q->restriction[r];
        if (change->lifted[r] && !(replaced && lifted->glob == replaced) &&
            lifted->given->key != SBP_KEY(accumulation))
            text = sbp_join(q->arena, text, " and ", describe_lift(q->arena, lifted));
    }
    return text;
}

/* Adds a change that is known to plan. An accumulation that was lifted is given by its number. */
static void offer(inquiry *q, sbp_change change)
{
    const sbp_trial_result *outcome = sbp_try(&q->trials, &change, false);
    for (int r = 0; r < q->count; r++)
        if (change.lifted[r] && q->restriction[r].given->key == SBP_KEY(accumulation)) {
            set_count(q, &change, "train.accumulation", outcome->accumulation);
            outcome = sbp_try(&q->trials, &change, false);
        }
    sbp_fix fix = {.text =
                       sbp_print(q->arena, "%s, for a step of %s%s", describe(q, &change, outcome),
                                 outcome->is_rough ? "about " : "",
                                 sbp_duration_text((double)outcome->step_ns).text),
                   .code = "",
                   .flags = sbp_change_flags(&q->trials, &change),
                   .step_ns = outcome->step_ns,
                   .traffic_bytes = -1};
    for (const sbp_edit *e = change.edit; e < change.edit + change.edits; e++)
        fix.needs_hardware |= !e->is_pin && strncmp(e->key, "cluster.", strlen("cluster.")) == 0;
    for (int f = 0; f < fix.flags.count; f++)
        fix.code = sbp_join(q->arena, fix.code, " ", quote_for_shell(q->arena, fix.flags.at[f]));
    for (int f = 0; f < q->finding->fixes.count; f++)
        if (strcmp(q->finding->fixes.at[f].code, fix.code) == 0)
            return;
    if (outcome->status == SBP_OK)
        *SBP_PUSH(q->arena, q->finding->fixes) = fix;
}

/* Of the layouts that differ from a pin's on one axis, the fastest that ends the conflict. */
static void offer_other_pin(inquiry *q, const sbp_change *conflict, int pin)
{
    const sbp_layout *given = &q->restriction[pin].given->layout;
    sbp_change best = {0};
    int64_t best_ns = INT64_MAX;
    for (int i = 0, tried = 0; i < given->axes * (SBP_MAX_DIMS + 2) && tried < MOST_TRIED; i++) {
        sbp_layout other = *given;
        int state = i / given->axes - 1; /* B, each S, and last P */
        other.on[i % given->axes] = state < SBP_MAX_DIMS ? state : SBP_PARTIAL;
        const char *layout = sbp_print(q->arena, "%s", sbp_layout_text(&other).text);
        sbp_change alone = sbp_change_copy(&q->trials, conflict);
        sbp_change whole = sbp_change_none(&q->trials);
        sbp_change_edit(&alone, true, q->restriction[pin].glob, layout);
        sbp_change_edit(&whole, true, q->restriction[pin].glob, layout);
        whole.lifted[pin] = true;
        if (sbp_layout_equal(&other, given) || sbp_try(&q->trials, &alone, true)->status != SBP_OK)
            continue;
        tried++;
        if (complete(q, &whole) && sbp_try(&q->trials, &whole, false)->step_ns < best_ns) {
            best = whole;
            best_ns = sbp_try(&q->trials, &whole, false)->step_ns;
        }
    }
    if (best.lifted)
        offer(q, best);
}

/* The same devices, with a shorter last axis and a longer first one. */
static void offer_other_meshes(inquiry *q, const sbp_change *conflict, const sbp_mesh *given)
{
    sbp_mesh mesh = given->axes > 1 ? *given : (sbp_mesh){2, {1, given->size[0]}};
    int *last = &mesh.size[mesh.axes - 1];
    int both = mesh.size[0] * *last;
    for (int offered = 0; offered < 2 && --*last > 0;) {
        if (both % *last != 0)
            continue;
        mesh.size[0] = both / *last;
        const char *text = sbp_print(q->arena, "%s", sbp_mesh_text(&mesh).text);
        sbp_change alone = sbp_change_copy(&q->trials, conflict);
        sbp_change whole = sbp_change_none(&q->trials);
        sbp_change_edit(&alone, false, "parallel.mesh", text);
        sbp_change_edit(&whole, false, "parallel.mesh", text);
        for (int r = 0; r < q->count; r++) /* a pin is for a number of axes */
            whole.lifted[r] = mesh.axes != given->axes && is_pin(q, r);
        if (sbp_try(&q->trials, &alone, true)->status == SBP_OK && complete(q, &whole)) {
            offer(q, whole);
            offered++;
        }
    }
}

/* The config on so many devices, with the batch that it had. A given mesh grows along its outer
 * axis. */
static sbp_change resized(inquiry *q, const sbp_trial_result *asked, int64_t nodes,
                          int64_t per_node)
{
    const sbp_config *config = q->config;
    const sbp_assignment *given = config->given.mesh;
    int devices = sbp_cluster_devices(&asked->cluster);
    sbp_change change = sbp_change_none(&q->trials);
    set_count(q, &change, "cluster.nodes", nodes);
    if (!config->given.devices_per_node)
        set_count(q, &change, "cluster.devices_per_node", per_node);
    if (given) {
        sbp_mesh mesh = given->mesh;
        mesh.size[0] = (int)(mesh.size[0] * nodes * per_node / devices);
        sbp_change_edit(&change, false, "parallel.mesh",
                        sbp_print(q->arena, "%s", sbp_mesh_text(&mesh).text));
    }
    if (!q->trials.input.graph && asked->samples && !config->given.global_batch &&
        !config->given.batch_file)
        set_count(q, &change, "train.global_batch", asked->samples);
    return change;
}

/* The fewest nodes by which the cluster can grow. A given pipeline keeps its stages. */
static int64_t least_growth(const sbp_config *config, const sbp_cluster *cluster, int64_t per_node)
{
    const sbp_assignment *given = config->given.mesh;
    int64_t slice = given ? sbp_cluster_devices(cluster) / given->mesh.size[0]
                          : SBP_GIVEN_OR(config, stages, 1);
    int64_t nodes = 1;
    while (nodes * per_node % slice != 0)
        nodes++;
    return nodes;
}

typedef struct {
    inquiry *q;
    const sbp_trial_result *asked;
    int64_t per_node;
} growing;

static sbp_nodes_outcome try_more_nodes(void *context, int nodes)
{
    const growing *g = context;
    const sbp_change change = resized(g->q, g->asked, nodes, g->per_node);
    const sbp_trial_result *outcome = sbp_try_any_fit(&g->q->trials, &change);
    if (outcome->status == SBP_OK)
        return SBP_NODES_FIT;
    if (!outcome->shortfall.need_bytes)
        return outcome->status == SBP_ERR_INPUT ? SBP_NODES_RULED_OUT : SBP_NODES_ARE_NO_HELP;
    return outcome->shortfall.is_bound ? SBP_NODES_RULED_OUT : SBP_NODES_MISS;
}

static void offer_more_nodes(inquiry *q, const sbp_trial_result *asked, int64_t per_node)
{
    int unit = (int)least_growth(q->config, &asked->cluster, per_node);
    double devices =
        sbp_cluster_devices(&asked->cluster) * fmax(1, asked->shortfall.times_too_large);
    int too_few = (int)fmax(sbp_cluster_nodes(&asked->cluster),
                            fmin(devices, SBP_MAX_DEVICES) / (double)per_node - 1);
    int nodes = sbp_fewest_nodes(try_more_nodes, &(growing){q, asked, per_node}, too_few, unit,
                                 (int)(SBP_MAX_DEVICES / per_node));
    if (nodes)
        offer(q, resized(q, asked, nodes, per_node));
}

/* A search for experts is slow where they barely fit, and they divide best over a power of two. */
static void offer_doubled_nodes(inquiry *q, const sbp_trial_result *asked, int64_t per_node)
{
    int64_t nodes = sbp_cluster_nodes(&asked->cluster);
    for (int tried = 0; tried < MOST_DOUBLINGS;) {
        sbp_change change = resized(q, asked, nodes *= 2, per_node);
        const sbp_trial_result *outcome = sbp_try(&q->trials, &change, false);
        if (outcome->status == SBP_OK)
            offer(q, change);
        if (!outcome->shortfall.need_bytes)
            return;
        tried += !outcome->shortfall.is_bound;
    }
}

/* A lone node whose size was assumed is first filled up. */
static void offer_more_devices(inquiry *q, const sbp_trial_result *asked)
{
    const sbp_cluster *cluster = &asked->cluster;
    const sbp_preset *preset = sbp_preset_find(cluster->device.name);
    int per_node = cluster->devices_per_node;
    while (preset && sbp_cluster_nodes(cluster) == 1 && 2 * per_node <= preset->link.size &&
           !q->config->given.devices_per_node) {
        sbp_change change = resized(q, asked, 1, per_node *= 2);
        if (sbp_try(&q->trials, &change, false)->status == SBP_OK) {
            offer(q, change);
            return;
        }
    }
    (asked->has_experts ? offer_doubled_nodes : offer_more_nodes)(q, asked, per_node);
}

/* Returns whether there is a plan when the mesh, too, is left to the search. */
static bool offer_any_mesh(inquiry *q, const sbp_trial_result *asked)
{
    const sbp_config *config = q->config;
    if (!config->given.mesh || asked->shortfall.is_bound)
        return false;
    bool is_sized =
        q->host || config->given.levels || (config->given.nodes && config->given.devices_per_node);
    sbp_change change = is_sized ? sbp_change_none(&q->trials)
                                 : resized(q, asked, sbp_cluster_nodes(&asked->cluster),
                                           asked->cluster.devices_per_node);
    sbp_change_edit(&change, false, "parallel.mesh", "auto");
    for (int r = 0; r < q->count; r++) /* a pin needs a mesh */
        change.lifted[r] = is_pin(q, r);
    sbp_change freed = sbp_change_copy(&q->trials, &change);
    memset(freed.lifted, true, (size_t)q->count);
    if (sbp_try(&q->trials, &freed, false)->status != SBP_OK || !complete(q, &change))
        return false;
    offer(q, change);
    return true;
}

static void blame_key(inquiry *q, const sbp_assignment *given)
{
    if (given)
        *SBP_PUSH(q->arena, q->finding->conflict) = sbp_culprit_of(q->arena, given);
}

/* Lists a conflict's members, and tries without each. */
static void blame(inquiry *q, const sbp_change *conflict)
{
    for (int r = 0; r < q->count; r++) {
        if (conflict->lifted[r])
            continue;
        *SBP_PUSH(q->arena, q->finding->conflict) = q->restriction[r].culprit;
        sbp_change change = sbp_change_none(&q->trials);
        change.lifted[r] = true;
        if (complete(q, &change))
            offer(q, change);
    }
}

/* Heads are the one size that must divide; all others may be split unevenly. */
static bool depends_on_heads(inquiry *q, const sbp_change *conflict, const sbp_mesh *mesh)
{
    sbp_change change = sbp_change_copy(&q->trials, conflict);
    const sbp_config *config = q->config;
    if (!config->family || q->trials.input.graph)
        return false;
    const char *heads = sbp_print(q->arena, "%d", sbp_mesh_devices(mesh));
    sbp_change_edit(&change, false, config->family->architecture->heads_key, heads);
    if (SBP_READS(config, num_key_value_heads))
        sbp_change_edit(&change, false, "model.num_key_value_heads", heads);
    return sbp_try(&q->trials, &change, true)->status == SBP_OK;
}

static void find_layout_conflict(inquiry *q, const sbp_change *conflict)
{
    const sbp_trial_result *outcome = sbp_try(&q->trials, conflict, true);
    q->finding->op = outcome->op;
    q->finding->cause = outcome->cause ? outcome->cause : outcome->message;
    q->finding->nearest = outcome->nearest;
    blame(q, conflict);
    for (int r = 0; r < q->count; r++)
        if (!conflict->lifted[r] && is_pin(q, r))
            offer_other_pin(q, conflict, r);
    if (!depends_on_heads(q, conflict, &outcome->mesh))
        return;
    blame_key(q, q->config->given.mesh);
    const sbp_assignment *shared = q->config->given.num_key_value_heads;
    const sbp_key *heads = sbp_key_find(q->config->family->architecture->heads_key);
    blame_key(q, shared ? shared : q->config->given.at[heads - sbp_keys]);
    offer_other_meshes(q, conflict, &outcome->mesh);
}

static void find_memory_conflict(inquiry *q)
{
    sbp_change change = sbp_change_none(&q->trials);
    const sbp_trial_result *asked = sbp_try(&q->trials, &change, false);
    sbp_change conflict = isolate(q, &change, true);
    q->finding->cause = asked->shortfall.cause ? asked->shortfall.cause : asked->message;
    blame(q, &conflict);
    if (!q->finding->conflict.count && offer_any_mesh(q, asked))
        blame_key(q, q->config->given.mesh);
    for (int i = 0; i < asked->warnings.lines.count; i++)
        *SBP_PUSH(q->arena, q->finding->notes) = asked->warnings.lines.at[i];
    if (q->host && q->host->gpu[0])
        *SBP_PUSH(q->arena, q->finding->notes) =
            "what other processes hold of a GPU counts as reserved; nvidia-smi shows them";
    else if (!q->finding->conflict.count)
        *SBP_PUSH(q->arena, q->finding->notes) =
            "it does not fit with every restriction lifted, either";
    const sbp_by_key *given = &q->config->given;
    blame_key(q, given->memory ? given->memory : given->preset);
    blame_key(q, given->reserved);
    if (q->host) /* a run has the hardware that it has */
        return;
    offer_more_devices(q, asked);
    if (!(asked->has_experts && asked->shortfall.is_bound) && add_memory(q, &change))
        offer(q, change);
}

static int by_cost(const void *left, const void *right)
{
    const sbp_fix *a = left;
    const sbp_fix *b = right;
    return a->needs_hardware != b->needs_hardware ? a->needs_hardware - b->needs_hardware
           : a->step_ns != b->step_ns             ? (a->step_ns > b->step_ns ? 1 : -1)
           : a->flags.count != b->flags.count     ? a->flags.count - b->flags.count
                                                  : strcmp(a->code, b->code);
}

static void begin_finding(inquiry *q, sbp_findings *findings)
{
    q->finding = SBP_PUSH(q->arena, findings->list);
    *q->finding = (sbp_finding){.count = 1, .verdict = SBP_VERDICT_FAILURE};
}

static void finish(sbp_finding *finding)
{
    if (finding->fixes.count)
        qsort(finding->fixes.at, (size_t)finding->fixes.count, sizeof(sbp_fix), by_cost);
    finding->fixes.count = (int)sbp_min(finding->fixes.count, MOST_FIXES);
    for (int c = finding->conflict.count - 1; c >= 0; c--)
        if (finding->conflict.at[c].line)
            finding->line = finding->conflict.at[c].line;
}

sbp_status sbp_find_conflicts(sbp_findings **out, sbp_arena *arena, const sbp_plan_input *input,
                              sbp_error *err)
{
    inquiry q = {
        .trials = sbp_trials_of(arena, input),
        .arena = arena,
        .config = input->config,
        .host = input->host,
    };
    q.restriction = q.trials.restrictions.at;
    q.count = q.trials.restrictions.count;
    sbp_findings *findings = *out = SBP_NEW(arena, sbp_findings, 1);
    *findings = (sbp_findings){.arena = arena, .if_none = "No findings: the config has a plan."};
    sbp_change rest = sbp_change_none(&q.trials);
    for (int member = 0;
         member >= 0 && findings->list.count < MOST_CONFLICTS && fails(&q, &rest, false);) {
        sbp_change conflict = isolate(&q, &rest, false);
        begin_finding(&q, findings);
        find_layout_conflict(&q, &conflict);
        if ((member = last_member(&q, &conflict)) >= 0)
            rest.lifted[member] = true;
    }
    if (!findings->list.count) {
        const sbp_trial_result *asked = sbp_try(&q.trials, &rest, false);
        if (asked->status == SBP_ERR_INFEASIBLE) {
            begin_finding(&q, findings);
            find_memory_conflict(&q);
        } else if (asked->status != SBP_OK) {
            return SBP_FAIL(err, asked->status, "%s", asked->message);
        }
    }
    for (int f = 0; f < findings->list.count; f++)
        finish(&findings->list.at[f]);
    return q.trials.ran_out ? SBP_OUT_OF_MEMORY(err) : SBP_OK;
}

/* Under `cluster.nodes: auto` the findings are about one number of nodes, which a note names. */
static sbp_status diagnose(sbp_findings **out, sbp_arena *arena, sbp_plan_input input,
                           sbp_error *err)
{
    sbp_status status =
        sbp_has_auto_nodes(&input) ? sbp_resolve_auto_nodes(&input, arena, err) : SBP_OK;
    if (status != SBP_OK && status != SBP_ERR_INFEASIBLE)
        return status;
    SBP_TRY(sbp_find_conflicts(out, arena, &input, err));
    int64_t nodes = input.config->settings.nodes;
    for (int f = 0; f < (*out)->list.count && status != SBP_OK && nodes; f++)
        *SBP_PUSH(arena, (*out)->list.at[f].notes) = sbp_print(
            arena, "no number of nodes was found that has a plan; this is for %d", (int)nodes);
    return SBP_OK;
}

sbp_status sbp_diagnose_config(sbp_findings **out, const sbp_config *config, const sbp_graph *graph,
                               sbp_error *err)
{
    const sbp_plan_input input = {.config = config, .graph = graph};
    *out = NULL;
    if (!config)
        return SBP_BAD_INPUT(err, "a plan needs a config that names cluster.device");
    SBP_RETURN_CREATED(out, arena, err, diagnose(out, arena, input, err));
}
