/* What differs between two plans. A change is about one name: the op's signature, the tensor's
 * layouts, its reshards, and its layer's recomputation. */
#include <stdlib.h>
#include <string.h>

#include "report/fold.h"
#include "report/plan_file/saved.h"

enum { MOST_PARTS = SBP_STATIONS + 3, WIDTH = 100, INDENT = 4 };

typedef struct {
    int64_t compute_ns, reshard_ns, held_bytes;
} cost_change;

/* One side is NULL if its plan lacks the part. */
typedef struct {
    const char *key, *side[2];
} change_part;

typedef struct {
    const char *name;
    int parts;
    change_part part[MOST_PARTS];
    cost_change cost;
} change;

typedef struct {
    FILE *out;
    sbp_arena *arena;
    const sbp_saved_plan *plan[2];
    SBP_LIST(change) common; /* those without parts are the same in both */
    sbp_words only[2];
    cost_change changed, unchanged;
    int changes;
} comparison;

/* Sums saturate, since the figures come from files. */
static int64_t add(int64_t a, int64_t b)
{
    return sbp_max(-SBP_FORBIDDEN, sbp_min(a + b, SBP_FORBIDDEN));
}

static void add_cost(cost_change *total, cost_change more)
{
    *total = (cost_change){.compute_ns = add(total->compute_ns, more.compute_ns),
                           .reshard_ns = add(total->reshard_ns, more.reshard_ns),
                           .held_bytes = add(total->held_bytes, more.held_bytes)};
}

/* On another mesh, the same split is another slice. */
static void compare_part(const comparison *c, change *own, change_part p, bool may_split)
{
    bool same_mesh =
        memcmp(&c->plan[0]->parallel.mesh, &c->plan[1]->parallel.mesh, sizeof(sbp_mesh)) == 0;
    if (!p.side[0] && !p.side[1])
        return;
    if (p.side[0] && p.side[1] &&
        (same_mesh || !may_split ? strcmp(p.side[0], p.side[1]) == 0
                                 : !strpbrk(p.side[0], "SP") && !strpbrk(p.side[1], "SP")))
        return;
    own->part[own->parts++] = p;
}

static change compare(const comparison *c, const sbp_saved_tensor *const t[2])
{
    change own = {.name = t[0]->name,
                  .cost = {.compute_ns = t[1]->compute_ns - t[0]->compute_ns,
                           .reshard_ns = t[1]->reshard_ns - t[0]->reshard_ns,
                           .held_bytes = t[1]->held_bytes - t[0]->held_bytes}};
    change_part recompute = {.key = "recompute"};
    change_part signature = {.key = "signature"};
    change_part reshards = {.key = "reshards"};
    for (int i = 0; i < 2; i++) {
        recompute.side[i] = sbp_recompute_names[t[i]->mode];
        if (t[i]->signature.operands)
            signature.side[i] = sbp_row_text(c->arena, &t[i]->signature);
        for (int r = 0; r < t[i]->reshards.count; r++)
            reshards.side[i] =
                sbp_join(c->arena, r ? reshards.side[i] : "", "\n", t[i]->reshards.at[r]);
    }
    compare_part(c, &own, recompute, false);
    compare_part(c, &own, signature, true);
    for (int s = 0; s < SBP_STATIONS; s++) {
        change_part station = {.key = sbp_station_keys[s]};
        for (int i = 0; i < 2; i++)
            if (t[i]->has[s])
                station.side[i] = sbp_print(c->arena, "%s", sbp_layout_text(&t[i]->layout[s]).text);
        compare_part(c, &own, station, true);
    }
    compare_part(c, &own, reshards, false);
    return own;
}

static void compare_all(comparison *c)
{
    for (int i = 0; i < 2; i++)
        for (int t = 0; t < c->plan[i]->tensors.count; t++) {
            const sbp_saved_tensor *tensor = &c->plan[i]->tensors.at[t];
            const sbp_saved_tensor *const pair[2] = {
                tensor, sbp_saved_plan_find(c->plan[!i], tensor->name)};
            if (!pair[1]) {
                *SBP_PUSH(c->arena, c->only[i]) = tensor->name;
            } else if (i == 0) {
                const change own = compare(c, pair);
                *SBP_PUSH(c->arena, c->common) = own;
                add_cost(own.parts ? &c->changed : &c->unchanged, own.cost);
                c->changes += own.parts > 0;
            }
        }
}

static void write_cost_json(sbp_json *json, cost_change own)
{
    sbp_json_seconds(json, "compute_seconds", own.compute_ns);
    sbp_json_seconds(json, "reshard_seconds", own.reshard_ns);
    sbp_json_integer(json, "held_bytes", own.held_bytes);
}

static void write_json(const comparison *c)
{
    static const char *const sides[] = {"before", "after"};
    static const char *const lacking[] = {"removed", "added"};
    sbp_json json = {.file = c->out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    for (int i = 0; i < 2; i++) {
        const sbp_saved_plan *plan = c->plan[i];
        sbp_json_open(&json, sides[i], '{');
        sbp_plan_write_parallel(&json, &plan->parallel, &plan->pipeline);
        sbp_json_seconds(&json, "step_seconds", plan->step_ns);
        sbp_json_integer(&json, "peak_bytes", plan->peak_bytes);
        sbp_json_close(&json, '}');
    }
    sbp_json_open(&json, "changes", '[');
    for (const change *own = c->common.at; own < SBP_END(c->common); own++) {
        if (!own->parts)
            continue;
        sbp_json_open(&json, NULL, '{');
        sbp_json_string(&json, "name", own->name);
        for (const change_part *p = own->part; p < own->part + own->parts; p++) {
            sbp_json_open(&json, p->key, '{');
            for (int i = 0; i < 2; i++)
                sbp_json_string(&json, sides[i], p->side[i]);
            sbp_json_close(&json, '}');
        }
        write_cost_json(&json, own->cost);
        sbp_json_close(&json, '}');
    }
    sbp_json_close(&json, ']');
    sbp_json_open(&json, "unchanged", '{');
    write_cost_json(&json, c->unchanged);
    sbp_json_close(&json, '}');
    for (int i = 0; i < 2; i++)
        sbp_json_strings(&json, lacking[i], c->only[i]);
    sbp_json_close(&json, '}');
}

static sbp_text amount_text(int64_t amount, bool is_time)
{
    return is_time ? sbp_duration_text((double)amount) : sbp_bytes_text(amount);
}

static sbp_text signed_text(int64_t amount, bool is_time)
{
    if (!amount)
        return (sbp_text){"0"};
    return sbp_text_of("%c%s", amount < 0 ? '-' : '+', amount_text(llabs(amount), is_time).text);
}

static void write_figure(const comparison *c, const char *label, int64_t before, int64_t after,
                         bool is_time)
{
    fprintf(c->out, "%-16s%9s -> %-9s  %s", label, amount_text(before, is_time).text,
            amount_text(after, is_time).text, signed_text(after - before, is_time).text);
    if (before && after != before && *label != ' ')
        fprintf(c->out, " (%+.1f%%)", 100.0 * (double)(after - before) / (double)before);
    fputc('\n', c->out);
}

static void write_heading(const comparison *c)
{
    const sbp_saved_plan *const *plan = c->plan;
    for (int i = 0; i < 2; i++) {
        const char *device = sbp_saved_plan_text(plan[i], "cluster", "device");
        const char *samples = sbp_saved_plan_text(plan[i], "model", "global_batch");
        sbp_text modes = sbp_saved_plan_recompute_text(plan[i]);
        fprintf(c->out, "%c %s: %s", i ? '+' : '-', plan[i]->name,
                sbp_parallel_text(&plan[i]->parallel, &plan[i]->pipeline).text);
        if (*samples)
            fprintf(c->out, ", %s samples of %s tokens", samples,
                    sbp_saved_plan_text(plan[i], "model", "sequence_length"));
        fprintf(c->out, "%s%s%s%s\n", *device ? ", on " : "", device,
                *modes.text ? "; recomputation " : "", modes.text);
    }
    fputc('\n', c->out);
    write_figure(c, "Step", plan[0]->step_ns, plan[1]->step_ns, true);
    write_figure(c, "  compute", plan[0]->compute_ns, plan[1]->compute_ns, true);
    write_figure(c, "  communication", plan[0]->reshard_ns, plan[1]->reshard_ns, true);
    if (plan[0]->bubble_ns || plan[1]->bubble_ns)
        write_figure(c, "  bubble", plan[0]->bubble_ns, plan[1]->bubble_ns, true);
    write_figure(c, "Memory", plan[0]->peak_bytes, plan[1]->peak_bytes, false);
}

/* Names that changed in the same way. */
typedef struct {
    const change *first;
    cost_change cost;
    int count;
    sbp_words globs;
} change_group;

static int by_time(const void *left, const void *right)
{
    const change_group *a = left;
    const change_group *b = right;
    int64_t first = llabs(a->cost.compute_ns + a->cost.reshard_ns);
    int64_t second = llabs(b->cost.compute_ns + b->cost.reshard_ns);
    return first != second ? (first < second ? 1 : -1) : (int)(a->first - b->first);
}

static change_group *group_changes(int *count, const comparison *c)
{
    change_group *groups = SBP_NEW(c->arena, change_group, c->changes);
    const void **labels = SBP_NEW(c->arena, const void *, c->common.count);
    const char **names = SBP_NEW(c->arena, const char *, c->common.count);
    sbp_map known = {.arena = c->arena};
    for (int i = 0; i < c->common.count; i++) {
        const change *own = &c->common.at[i];
        const char *key = "";
        names[i] = own->name;
        labels[i] = c;
        if (!own->parts)
            continue;
        for (const change_part *p = own->part; p < own->part + own->parts; p++)
            key = sbp_print(c->arena, "%s%s|%s|%s|", key, p->key, p->side[0] ? p->side[0] : "",
                            p->side[1] ? p->side[1] : "");
        void **slot = sbp_name_slot(&known, key);
        if (!*slot) {
            groups[*count].first = own;
            *slot = &groups[(*count)++];
        }
        change_group *g = *slot;
        g->count++;
        add_cost(&g->cost, own->cost);
        labels[i] = g;
    }
    const char **globs = sbp_fold_names(c->arena, names, labels, c->common.count);
    sbp_map listed = {.arena = c->arena};
    for (int i = 0; i < c->common.count; i++) {
        void **slot = sbp_name_slot(&listed, globs[i]);
        if (labels[i] != c && !*slot)
            *SBP_PUSH(c->arena, ((change_group *)labels[i])->globs) = globs[i];
        *slot = groups;
    }
    qsort(groups, (size_t)*count, sizeof *groups, by_time);
    return groups;
}

/* As many as one line holds. */
static void write_names(const comparison *c, sbp_words names, int column)
{
    for (int i = 0; i < names.count; i++) {
        if (i && column + (int)(strlen(names.at[i]) + sizeof " +999 more") > WIDTH) {
            fprintf(c->out, " +%d more", names.count - i);
            break;
        }
        column += fprintf(c->out, " %s", names.at[i]);
    }
    fputc('\n', c->out);
}

static int write_cost(const comparison *c, cost_change own)
{
    return fprintf(c->out, "%9s %9s %10s ", signed_text(own.compute_ns, true).text,
                   signed_text(own.reshard_ns, true).text, signed_text(own.held_bytes, false).text);
}

static void write_part(const comparison *c, const change_part *p)
{
    const char *key = p->key;
    for (int i = 0; i < 2; i++)
        for (const char *line = p->side[i] ? p->side[i] : "none"; *line; key = "") {
            int length = (int)strcspn(line, "\n");
            fprintf(c->out, "%*s%-9s %c %.*s\n", INDENT, "", key, "-+"[i], length, line);
            line += length + (line[length] != '\0');
        }
}

static void write_text(const comparison *c)
{
    int count = 0;
    const change_group *groups = group_changes(&count, c);
    bool has_stages = c->plan[0]->parallel.stages > 1 || c->plan[1]->parallel.stages > 1;
    write_heading(c);
    if (!count)
        fputs("\nNo layout changed.\n", c->out);
    else
        fprintf(c->out,
                "\n%d of %d tensors changed. Their time a step, hidden or not, and a device's "
                "memory%s:\n\n  Compute  Reshards     Memory\n",
                c->changes, c->common.count, has_stages ? ", of all stages" : "");
    for (const change_group *g = groups; g < groups + count; g++) {
        int column = write_cost(c, g->cost);
        write_names(c, g->globs, column + (g->count > 1 ? fprintf(c->out, " %d x", g->count) : 0));
        for (int p = 0; p < g->first->parts; p++)
            write_part(c, &g->first->part[p]);
    }
    if (count) {
        write_cost(c, c->changed);
        fputs(" all changes\n", c->out);
    }
    if (count && memcmp(&c->unchanged, &(cost_change){0}, sizeof(cost_change)) != 0) {
        write_cost(c, c->unchanged);
        fputs(" the other tensors, in the same layouts\n", c->out);
    }
    for (int i = 0; i < 2; i++)
        if (c->only[i].count)
            write_names(c, c->only[i], fprintf(c->out, "\nOnly in %s:", c->plan[i]->name));
}

static sbp_status diff(comparison *c, sbp_format format, sbp_error *err)
{
    compare_all(c);
    if (!c->common.count)
        return SBP_BAD_INPUT(err, "%s and %s have no tensor in common; compare plans of one model",
                             c->plan[0]->name, c->plan[1]->name);
    (format == SBP_FORMAT_JSON ? write_json : write_text)(c);
    return sbp_file_finish(c->out, err);
}

sbp_status sbp_saved_plan_diff(FILE *out, const sbp_saved_plan *before, const sbp_saved_plan *after,
                               sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    SBP_RETURN_WITH_SCRATCH(
        arena, err,
        diff(&(comparison){.out = out, .arena = arena, .plan = {before, after}}, format, err));
}
