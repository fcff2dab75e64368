#include "diagnose/logs/oneflow/study.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_EXPANDED = 1 << 14, MOST_RANKED = 128 };

static bool axis_matches(const sbp_study *s, const sbp_row *row, int row_axis, int axis)
{
    for (int i = 0; i < s->inputs; i++)
        if (row->layout[i].on[row_axis] != s->input[i].layout.on[axis])
            return false;
    return true;
}

static bool some_1d_row_matches(const sbp_study *s, int axis)
{
    for (int r = 0; r < s->m->rows.count; r++)
        if (axis_matches(s, s->m->rows.at[r], 0, axis))
            return true;
    return false;
}

/* Takes the product of 1-D rows. If that is too large, axes that match stay as they are. */
static void expand(sbp_study *s, sbp_layout *layouts, int axis)
{
    const sbp_row *first = s->m->rows.at[0];
    if (axis == s->axes) {
        *SBP_PUSH(s->c->scratch, s->rows) =
            (sbp_row){.inputs = first->inputs,
                      .operands = first->operands,
                      .layout = SBP_COPY(s->c->arena, layouts, first->operands)};
        return;
    }
    bool stays = !s->rows_are_whole && s->m->rows_are_whole && some_1d_row_matches(s, axis);
    for (int r = 0; r < s->m->rows.count && s->rows.count < MOST_EXPANDED; r++) {
        if (stays && !axis_matches(s, s->m->rows.at[r], 0, axis))
            continue;
        for (int o = 0; o < first->operands; o++) {
            layouts[o].axes = s->axes;
            layouts[o].on[axis] = s->m->rows.at[r]->layout[o].on[0];
        }
        expand(s, layouts, axis + 1);
    }
}

void sbp_study_list_rows(sbp_study *s)
{
    const sbp_mismatch *m = s->m;
    s->rows_are_whole = m->rows_are_whole;
    s->axes = m->rows.count && !m->rows_are_1d ? m->rows.at[0]->layout[0].axes
              : m->has_tail                    ? s->input[0].layout.axes
                                               : (int)sbp_max(1, s->c->mesh.axes);
    if (m->rows.count && m->rows_are_1d) {
        int64_t product = 1;
        for (int a = 0; a < s->axes; a++)
            product = sbp_min(product * m->rows.count, MOST_EXPANDED + 1);
        s->rows_are_whole &= product <= MOST_EXPANDED;
        expand(s, SBP_NEW(s->c->scratch, sbp_layout, m->rows.at[0]->operands), 0);
        return;
    }
    for (int r = 0; r < m->rows.count; r++) {
        sbp_row *row = SBP_PUSH(s->c->scratch, s->rows);
        *row = *m->rows.at[r];
        row->layout = SBP_COPY(s->c->arena, row->layout, row->operands);
    }
}

static int mismatches(const sbp_study *s, const sbp_row *row, int input)
{
    int count = 0;
    for (int a = 0; a < s->axes; a++)
        count += sbp_case_differs(s->c, &s->input[input].layout, &row->layout[input], a);
    return count;
}

sbp_candidate_row sbp_study_measure(const sbp_study *s, const sbp_row *row, int order)
{
    sbp_candidate_row o = {.row = row, .order = order};
    for (int i = 0; i < s->inputs; i++) {
        int count = mismatches(s, row, i);
        o.mismatches += count;
        o.moves += count > 0;
        o.fixed_moves += count > 0 && s->is_fixed[i];
        o.moves_weight |= count > 0 && s->is_fixed[i] && i == s->weight;
    }
    return o;
}

static sbp_traffic move(const sbp_study *s, const sbp_row *row, int input)
{
    return sbp_case_traffic(s->c, s->c->shapes ? &s->c->shapes[input] : NULL,
                            &s->input[input].layout, &row->layout[input], NULL);
}

/* An optimizer makes its state in the layout of the weight. */
static bool follows_weight(const sbp_study *s, const sbp_row *row, int input)
{
    return s->weight >= 0 && input != s->weight && mismatches(s, row, s->weight) &&
           sbp_layout_equal(&s->input[input].layout, &s->input[s->weight].layout);
}

/* The inputs that may not move, and that a row wants as `layout`. */
static const char *names_to_make(const sbp_study *s, const sbp_row *row, const sbp_layout *layout,
                                 int before)
{
    const char *names = "";
    for (int i = 0; i < before; i++)
        if (s->is_fixed[i] && mismatches(s, row, i) && !follows_weight(s, row, i) &&
            sbp_layout_equal(&row->layout[i], layout))
            names = sbp_join(s->c->scratch, names, ", ", s->input[i].name);
    return names;
}

/* Also says how. Where inputs must be made anew, OneFlow moves the others by itself. */
sbp_traffic sbp_study_traffic(const sbp_study *s, const sbp_row *row)
{
    sbp_arena *scratch = s->c->scratch;
    sbp_traffic total = {.is_measured = true};
    const char *made = "";
    const char *moved = "";
    for (int i = 0; i < s->inputs; i++) {
        if (!mismatches(s, row, i))
            continue;
        sbp_traffic one = move(s, row, i);
        sbp_text to = sbp_layout_text(&row->layout[i]);
        const char *name = s->input[i].name;
        total.bytes += one.bytes;
        total.is_measured &= one.is_measured;
        total.makes_partial |= one.makes_partial;
        if (!s->is_fixed[i])
            moved =
                sbp_join(scratch, moved, " and ",
                         strcmp(one.how, "slice") == 0
                             ? sbp_print(scratch, "slice %s to %s", name, to.text)
                             : sbp_print(scratch, "move %s to %s by %s", name, to.text, one.how));
        else if (!follows_weight(s, row, i) && !*names_to_make(s, row, &row->layout[i], i))
            made = sbp_join(scratch, made, " and ",
                            sbp_print(scratch, "create %s as %s",
                                      names_to_make(s, row, &row->layout[i], s->inputs), to.text));
    }
    total.how = *made ? made : moved;
    return total;
}

static int by_distance(const void *left, const void *right)
{
    const sbp_candidate_row *a = left;
    const sbp_candidate_row *b = right;
    return a->fixed_moves != b->fixed_moves ? a->fixed_moves - b->fixed_moves
           : a->mismatches != b->mismatches ? a->mismatches - b->mismatches
                                            : a->order - b->order;
}

static int by_cost(const void *left, const void *right)
{
    const sbp_candidate_row *a = left;
    const sbp_candidate_row *b = right;
    if (a->moves_weight != b->moves_weight)
        return a->moves_weight ? 1 : -1;
    if (a->fixed_moves != b->fixed_moves)
        return a->fixed_moves - b->fixed_moves;
    if (a->fixed_moves && a->mismatches != b->mismatches)
        return a->mismatches - b->mismatches;
    if (a->total.makes_partial != b->total.makes_partial)
        return a->total.makes_partial ? 1 : -1;
    if (a->total.bytes != b->total.bytes)
        return a->total.bytes > b->total.bytes ? 1 : -1;
    return a->moves != b->moves ? a->moves - b->moves : by_distance(a, b);
}

/* Sorts the nearest candidates by cost, and keeps the rest behind them. */
static void rank_options(sbp_study *s)
{
    s->options = SBP_NEW(s->c->scratch, sbp_candidate_row, s->rows.count);
    for (int r = 0; r < s->rows.count; r++)
        s->options[r] = sbp_study_measure(s, &s->rows.at[r], r);
    qsort(s->options, (size_t)s->rows.count, sizeof *s->options, by_distance);
    int ranked = (int)sbp_min(s->rows.count, MOST_RANKED);
    for (int r = 0; r < ranked; r++)
        s->options[r].total = sbp_study_traffic(s, s->options[r].row);
    qsort(s->options, (size_t)ranked, sizeof *s->options, by_cost);
}

static const char *objection(const sbp_study *s, const sbp_row *row)
{
    sbp_arena *arena = s->c->arena;
    const char *text = "";
    for (int i = 0; i < s->inputs; i++) {
        unsigned axes = 0;
        for (int a = 0; a < s->axes; a++)
            axes |= (unsigned)sbp_case_differs(s->c, &s->input[i].layout, &row->layout[i], a) << a;
        if (axes)
            text = sbp_join(
                arena, text, "; ",
                sbp_print(arena, "%s%s",
                          sbp_objection(arena, s->input[i].name, &s->input[i].layout, axes),
                          s->is_fixed[i] ? ", and may not move" : ""));
    }
    return text;
}

const sbp_row *sbp_study_find_row(const sbp_study *s, const sbp_row_list *rows, const sbp_row *like)
{
    for (const sbp_row *row = rows->at; row < SBP_END(*rows); row++)
        if (like ? !memcmp(row->layout, like->layout, (size_t)like->operands * sizeof(sbp_layout))
                 : sbp_study_measure(s, row, 0).mismatches == 0)
            return row;
    return NULL;
}

static void offer(const sbp_study *s, const sbp_candidate_row *o)
{
    sbp_case *c = s->c;
    const sbp_row *row = o->row;
    const char *outputs = sbp_row_part_text(c->scratch, row, row->inputs, row->operands);
    sbp_fix *fix = sbp_case_fix(c, "%s, with %s%s%s", o->total.how, sbp_traffic_text(c, o->total),
                                *outputs ? ", for an output of " : "", outputs);
    fix->traffic_bytes = o->total.is_measured ? o->total.bytes : -1;
    fix->code = "";
    for (int i = 0; i < s->inputs; i++) /* the others, OneFlow moves by itself */
        if (mismatches(s, row, i) &&
            (!o->fixed_moves || (s->is_fixed[i] && !follows_weight(s, row, i))))
            fix->code = sbp_join(c->arena, fix->code, "\n",
                                 sbp_to_global(c->arena, s->input[i].name, NULL, &row->layout[i]));
    sbp_row *nearest = SBP_PUSH(c->arena, c->finding->nearest);
    *nearest = *row;
    nearest->reason = objection(s, row);
}

static bool can_run(const sbp_study *s, const sbp_row *row)
{
    const sbp_case *c = s->c;
    for (int i = 0; c->shapes && c->mesh.axes == s->axes && i < s->inputs; i++)
        if (mismatches(s, row, i) ? !sbp_split_is_allowed(c->dialect->splits, &c->shapes[i],
                                                          &c->mesh, &row->layout[i])
                                  : sbp_has_empty_shard(&c->shapes[i], &c->mesh, &row->layout[i]))
            return false;
    return !sbp_study_find_row(s, &c->finding->invalid, row);
}

/* A candidate that makes a partial sum is offered only as a last resort. */
void sbp_study_offer_fixes(sbp_study *s, int most)
{
    rank_options(s);
    for (int r = 0, offered = 0; r < sbp_min(s->rows.count, MOST_RANKED) && offered < most; r++) {
        const sbp_candidate_row *o = &s->options[r];
        if (o->mismatches && can_run(s, o->row) && (!offered || !o->total.makes_partial)) {
            offer(s, o);
            offered++;
        }
    }
}
