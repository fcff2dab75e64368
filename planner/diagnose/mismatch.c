/* "can't find available sbp signature": compares the inputs with the candidates.
 *
 * 0.6 needs an exact match. From 0.7 on OneFlow reshards by itself, so the error means that every
 * candidate needs a move that is forbidden or that it lacks. A debug print of the same text ends in
 * "select idx", and is a failure only if that is -1. */
#include <stdlib.h>
#include <string.h>

#include "planner/diagnose/case.h"

enum { MOST_EXPANDED = 1 << 14, MOST_PRICED = 128, MOST_FIXES = 2 };

/* A candidate, and what it takes to bring the inputs to it. */
typedef struct {
    const sbp_row *row;
    int order;
    int mismatches, fixed_moves, moves;
    sbp_traffic total;
} option;

typedef struct {
    sbp_case *c;
    const sbp_mismatch *m;
    const sbp_logged_input *input;
    int inputs, axes;
    bool is_fixed[SBP_MAX_LOGGED_OPERANDS]; /* the input may not move */
    sbp_row_list rows;                      /* for the whole mesh */
    bool rows_are_whole;
    option *options;
} study;

static bool axis_matches(const study *s, const sbp_row *row, int row_axis, int axis)
{
    for (int i = 0; i < s->inputs; i++)
        if (row->layout[i].on[row_axis] != s->input[i].layout.on[axis])
            return false;
    return true;
}

static bool some_1d_row_matches(const study *s, int axis)
{
    for (int r = 0; r < s->m->rows.count; r++)
        if (axis_matches(s, s->m->rows.at[r], 0, axis))
            return true;
    return false;
}

/* Takes the product of 1-D rows. If that is too large, axes that match stay as they are. */
static void expand(study *s, sbp_layout *layouts, int axis)
{
    const sbp_row *first = s->m->rows.at[0];
    if (axis == s->axes) {
        *SBP_PUSH(s->c->scratch, s->rows) = (sbp_row){
            first->inputs, first->operands,
            .layout = sbp_copy(s->c->arena, layouts, (size_t)first->operands * sizeof *layouts)};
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

static void list_rows(study *s)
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
        row->layout =
            sbp_copy(s->c->arena, row->layout, (size_t)row->operands * sizeof(sbp_layout));
    }
}

static int mismatches(const study *s, const sbp_row *row, int input)
{
    int count = 0;
    for (int a = 0; a < s->axes; a++)
        count += sbp_case_differs(s->c, &s->input[input].layout, &row->layout[input], a);
    return count;
}

static option measure(const study *s, const sbp_row *row, int order)
{
    option o = {row, .order = order};
    for (int i = 0; i < s->inputs; i++) {
        int count = mismatches(s, row, i);
        o.mismatches += count;
        o.moves += count > 0;
        o.fixed_moves += count > 0 && s->is_fixed[i];
    }
    return o;
}

static sbp_traffic move(const study *s, const sbp_row *row, int input)
{
    return sbp_case_traffic(s->c, s->c->shapes ? &s->c->shapes[input] : NULL,
                            &s->input[input].layout, &row->layout[input], NULL);
}

/* Also says how, the inputs that may not move first. */
static sbp_traffic price(const study *s, const sbp_row *row)
{
    sbp_traffic total = {.is_measured = true, .how = ""};
    for (int turn = 0; turn < 2 * s->inputs; turn++) {
        int i = turn % s->inputs;
        if (!mismatches(s, row, i) || s->is_fixed[i] != (turn < s->inputs))
            continue;
        sbp_traffic one = move(s, row, i);
        sbp_text to = sbp_layout_text(&row->layout[i]);
        const char *name = s->input[i].name;
        total.bytes += one.bytes;
        total.is_measured &= one.is_measured;
        total.makes_partial |= one.makes_partial;
        total.how =
            sbp_join(s->c->scratch, total.how, " and ",
                     s->is_fixed[i] ? sbp_print(s->c->scratch, "create %s as %s", name, to.text)
                     : strcmp(one.how, "slice") == 0
                         ? sbp_print(s->c->scratch, "slice %s to %s", name, to.text)
                         : sbp_print(s->c->scratch, "move %s to %s by %s", name, to.text, one.how));
    }
    return total;
}

static int by_distance(const void *left, const void *right)
{
    const option *a = left;
    const option *b = right;
    return a->fixed_moves != b->fixed_moves ? a->fixed_moves - b->fixed_moves
           : a->mismatches != b->mismatches ? a->mismatches - b->mismatches
                                            : a->order - b->order;
}

static int by_cost(const void *left, const void *right)
{
    const option *a = left;
    const option *b = right;
    if (a->fixed_moves != b->fixed_moves)
        return a->fixed_moves - b->fixed_moves;
    if (a->total.makes_partial != b->total.makes_partial)
        return a->total.makes_partial ? 1 : -1;
    if (a->total.bytes != b->total.bytes)
        return a->total.bytes > b->total.bytes ? 1 : -1;
    return a->moves != b->moves ? a->moves - b->moves : by_distance(a, b);
}

/* Sorts the nearest candidates by cost, and keeps the rest behind them. */
static void rank_options(study *s)
{
    s->options = SBP_NEW(s->c->scratch, option, s->rows.count);
    for (int r = 0; r < s->rows.count; r++)
        s->options[r] = measure(s, &s->rows.at[r], r);
    qsort(s->options, (size_t)s->rows.count, sizeof *s->options, by_distance);
    int priced = (int)sbp_min(s->rows.count, MOST_PRICED);
    for (int r = 0; r < priced; r++)
        s->options[r].total = price(s, s->options[r].row);
    qsort(s->options, (size_t)priced, sizeof *s->options, by_cost);
}

static const char *objection(const study *s, const sbp_row *row)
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

static const sbp_row *find_row(const study *s, const sbp_row_list *rows, const sbp_row *like)
{
    for (const sbp_row *row = rows->at; row < rows->at + rows->count; row++)
        if (like ? memcmp(row->layout, like->layout, (size_t)like->operands * sizeof(sbp_layout)) ==
                       0
                 : measure(s, row, 0).mismatches == 0)
            return row;
    return NULL;
}

static void offer(const study *s, const option *o)
{
    sbp_case *c = s->c;
    const sbp_row *row = o->row;
    const char *outputs = sbp_row_part_text(c->scratch, row, row->inputs, row->operands);
    sbp_fix *fix = sbp_case_fix(c, "%s, with %s%s%s", o->total.how,
                                sbp_traffic_text(c, o->total.bytes, o->total.is_measured),
                                *outputs ? ", for an output of " : "", outputs);
    fix->traffic_bytes = o->total.is_measured ? o->total.bytes : -1;
    fix->code = "";
    for (int i = 0; i < s->inputs; i++) /* the others, OneFlow moves by itself */
        if (mismatches(s, row, i) && (s->is_fixed[i] || !o->fixed_moves))
            fix->code = sbp_join(c->arena, fix->code, "\n",
                                 sbp_to_global(c->arena, s->input[i].name, NULL, &row->layout[i]));
    *SBP_PUSH(c->arena, c->finding->nearest) =
        (sbp_row){row->inputs, row->operands, row->layout, objection(s, row)};
}

/* The cheapest sound candidates. One that makes a partial sum is offered only as a last resort. */
static void offer_fixes(const study *s, int most)
{
    for (int r = 0, offered = 0; r < sbp_min(s->rows.count, MOST_PRICED) && offered < most; r++) {
        const option *o = &s->options[r];
        if (o->mismatches && !find_row(s, &s->c->finding->invalid, o->row) &&
            (!offered || !o->total.makes_partial)) {
            offer(s, o);
            offered++;
        }
    }
}

static bool is_blocked(const study *s)
{
    for (int r = 0; r < s->rows.count; r++)
        if (!measure(s, &s->rows.at[r], r).fixed_moves)
            return false;
    return true;
}

static void read_marks_as(study *s, bool inverted)
{
    for (int i = 0; i < s->inputs; i++)
        s->is_fixed[i] = s->input[i].is_marked != inverted;
}

/* 0.7.0 to 0.8.1 mark the inputs that can move. The surest sign is an optimizer's weight, which
 * never can. Then comes the version, and last the header, which changed at about that time. */
static void read_marks(study *s)
{
    int version = s->c->incident->version;
    const sbp_logged_input *weight = NULL;
    bool any = false;
    for (int i = 0; i < s->inputs; i++) {
        weight = strcmp(s->input[i].name, "model_0") == 0 ? &s->input[i] : weight;
        any |= s->input[i].is_marked;
    }
    if (s->m->rows_are_1d || (!any && s->m->is_debug_print))
        return;
    bool inverted = any && weight ? !weight->is_marked
                    : version     ? version >= 700 && version <= 801
                                  : s->m->has_old_header;
    bool is_sure = (any && weight) || version;
    read_marks_as(s, inverted);
    if (!is_sure && (any ? !is_blocked(s) : inverted && !weight)) {
        read_marks_as(s, !inverted);
        inverted ^= !any || is_blocked(s);
        read_marks_as(s, inverted);
    }
    if (inverted)
        sbp_case_note(s->c, "OneFlow 0.7.0 to 0.8.1 print \"transfer disabled\" on the inputs that "
                            "can move, and this log is read that way");
    if (!is_sure && (any || s->m->has_old_header))
        sbp_case_note(s->c, "the log names no version, and 0.7.0 to 0.8.1 invert \"transfer "
                            "disabled\": a line \"oneflow version: X.Y.Z\" would settle it");
}

static const char *noun(const study *s, int input)
{
    static const char *const nouns[][2] = {{"model_0", "the weight"},
                                           {"model_diff_0", "its gradient"},
                                           {"momentum_0", "its momentum"},
                                           {"m_0", "its first moment"},
                                           {"v_0", "its second moment"}};
    const char *name = s->input[input].name;
    for (int n = 0; n < SBP_COUNT(nouns); n++)
        if (strcmp(name, nouns[n][0]) == 0)
            return sbp_print(s->c->scratch, "%s (%s)", nouns[n][1], name);
    return name;
}

static bool some_row_takes(const study *s, int first, int second, int axis)
{
    for (const sbp_row *row = s->rows.at; row < s->rows.at + s->rows.count; row++)
        if (!sbp_case_differs(s->c, &s->input[first].layout, &row->layout[first], axis) &&
            !sbp_case_differs(s->c, &s->input[second].layout, &row->layout[second], axis))
            return true;
    return false;
}

/* The one input, or else the two, that no candidate takes as they are on some axis. */
static const char *find_clash(const study *s, bool fixed_only)
{
    for (int apart = 0; apart < s->inputs; apart++)
        for (int i = 0, j = apart; j < s->inputs; i++, j++)
            for (int a = 0; a < s->axes; a++) {
                if ((fixed_only && !(s->is_fixed[i] && s->is_fixed[j])) ||
                    some_row_takes(s, i, j, a))
                    continue;
                sbp_text first = sbp_state_text(s->input[i].layout.on[a]);
                if (!apart)
                    return sbp_print(
                        s->c->scratch, "%s is %s on mesh axis %d, which no candidate takes%s",
                        noun(s, i), first.text, a, fixed_only ? ", and it may not move" : "");
                return sbp_print(s->c->scratch,
                                 "%s and %s disagree on mesh axis %d, %s against %s%s", noun(s, i),
                                 noun(s, j), a, first.text,
                                 sbp_state_text(s->input[j].layout.on[a]).text,
                                 fixed_only ? ", and neither may move" : "");
            }
    return fixed_only ? "every candidate needs another layout of an input that may not move"
                      : "no candidate takes the inputs as they are";
}

static void judge_failure(study *s)
{
    sbp_case *c = s->c;
    read_marks(s);
    rank_options(s);
    bool blocked = is_blocked(s);
    c->finding->cause =
        sbp_print(c->arena, "%s. %s", find_clash(s, blocked),
                  blocked ? "What is updated in place is never resharded, so change it where it is "
                            "made: an optimizer's state, once the weight has its last layout"
                  : s->m->rows_are_1d
                      ? "OneFlow 0.6 never reshards an input by itself"
                      : "OneFlow has no reshard to any candidate, or an input is on other devices");
    offer_fixes(s, MOST_FIXES);
    if (!blocked && !s->m->rows_are_1d)
        sbp_case_note(c, "if OneFlow refuses that call too, go through broadcast on every axis");
}

static void judge_hidden_reshard(study *s, const sbp_row *chosen)
{
    sbp_case *c = s->c;
    sbp_finding *finding = c->finding;
    sbp_traffic waste = price(s, chosen);
    const sbp_row *exact = find_row(s, &finding->missing, NULL);
    const char *cost = sbp_traffic_text(c, waste.bytes, waste.is_measured);
    if (waste.bytes && waste.is_measured) {
        finding->wasted_bytes = waste.bytes;
        cost = sbp_print(c->scratch, "%s (%s over the mesh)", cost,
                         sbp_bytes_text(waste.bytes * sbp_mesh_devices(&c->mesh)).text);
    }
    finding->verdict = SBP_VERDICT_HIDDEN_RESHARD;
    finding->cause =
        sbp_print(c->arena, "%s, so OneFlow silently chose to %s. That %s %s each time the op runs",
                  find_clash(s, false), waste.how, waste.bytes ? "wastes" : "takes", cost);
    if (exact) {
        sbp_case_fix(c, "use a OneFlow that offers %s: it is valid, with no traffic",
                     sbp_row_text(c->scratch, exact))
            ->traffic_bytes = 0;
        if (c->to)
            sbp_case_note(c,
                          "older versions test a reshape against all %d devices, and not axis "
                          "by axis, so sizes that all of them divide avoid this too",
                          sbp_mesh_devices(&c->mesh));
    }
    rank_options(s);
    offer_fixes(s, 1);
    if (!exact)
        sbp_case_note(c, "to_global only makes the reshard visible; to be rid of it, have the op "
                         "before produce that layout");
}

static void judge_match(study *s, const sbp_row *exact)
{
    sbp_case *c = s->c;
    sbp_finding *finding = c->finding;
    const sbp_row *unsound = find_row(s, &finding->invalid, exact);
    const char *row = sbp_row_text(c->scratch, exact);
    if (s->m->choice == SBP_CHOICE_NONE || (s->m->is_raised && !s->m->choice)) {
        finding->cause = sbp_print(c->arena,
                                   "candidate %s takes the inputs as they are, and OneFlow still "
                                   "refused. So an input is on other devices, or a shard is empty",
                                   row);
        sbp_case_fix(c, "print each input's placement and shape, and bring all to one placement")
            ->code = sbp_to_global(c->arena, s->input[0].name, "placement", NULL);
    } else if (unsound) {
        finding->cause = sbp_print(c->arena, "OneFlow takes candidate %s, which is unsound: %s",
                                   row, unsound->reason);
        rank_options(s);
        offer_fixes(s, MOST_FIXES);
    } else {
        finding->verdict = SBP_VERDICT_FALSE_ALARM;
        finding->cause =
            sbp_print(c->arena,
                      "candidate %s takes the inputs as they are, so nothing moves and "
                      "the run goes on. The message is a debug print, and no error",
                      row);
    }
}

/* Returns false if the inputs and the candidates can be compared. */
static bool judge_unreadable(study *s)
{
    sbp_case *c = s->c;
    const sbp_mismatch *m = s->m;
    if (!m->has_tail || !s->rows.count) {
        c->finding->verdict = m->choice == SBP_CHOICE_NONE || (m->is_raised && !m->choice)
                                  ? SBP_VERDICT_FAILURE
                                  : SBP_VERDICT_UNKNOWN;
        c->finding->cause = sbp_print(c->arena, "the message is cut short: it lacks %s",
                                      m->has_tail ? "the candidates" : "the inputs' layouts");
        sbp_case_fix(c, "give the whole message, from \"op:\" to the line after \"], but\"");
        return true;
    }
    for (int i = 0; i < s->inputs; i++)
        if (s->input[i].layout.axes != s->axes) {
            c->finding->cause =
                sbp_print(c->arena, "%s lies on a %d-D mesh, and the op on a %d-D one", noun(s, i),
                          s->input[i].layout.axes, s->axes);
            sbp_case_fix(c, "bring it to the op's placement")->code =
                sbp_to_global(c->arena, s->input[i].name, "placement", &s->rows.at[0].layout[i]);
            return true;
        }
    return false;
}

void sbp_diagnose_mismatch(sbp_case *c)
{
    const sbp_mismatch *m = &c->incident->mismatch;
    study s = {c, m, m->inputs.at, .inputs = m->inputs.count};
    list_rows(&s);
    sbp_case_audit(c, &s.rows, s.rows_are_whole);
    if (c->misfit || judge_unreadable(&s))
        return;
    const sbp_row *exact = find_row(&s, &s.rows, NULL);
    const sbp_row *chosen = m->chosen && !m->rows_are_1d ? find_row(&s, &s.rows, m->chosen) : NULL;
    bool may_go_on = m->choice == SBP_CHOICE_MADE || (!m->choice && m->is_debug_print);
    if (exact) {
        judge_match(&s, exact);
    } else if (chosen) {
        judge_hidden_reshard(&s, chosen);
    } else if (may_go_on) {
        c->finding->verdict = SBP_VERDICT_UNKNOWN;
        c->finding->cause = sbp_print(
            c->arena, "%s. The message is cut short: %s", find_clash(&s, false),
            m->choice ? "the run went on, with a candidate that is left out"
                      : "the \"select idx\" line after it tells a failure (-1) from a reshard");
        rank_options(&s);
        offer_fixes(&s, MOST_FIXES);
    } else {
        judge_failure(&s);
    }
    if (!m->rows_are_whole && !exact)
        sbp_case_note(c, "some candidates are cut off, and a better one may be among them");
}
