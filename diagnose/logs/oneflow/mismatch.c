/* "can't find available sbp signature": compares the inputs with the candidates.
 *
 * 0.6 needs an exact match. From 0.7 on OneFlow reshards by itself, so the error means that every
 * candidate needs a move that is forbidden or that it lacks. A debug print of the same text ends in
 * "select idx", and is a failure only if that is -1. */
#include <string.h>

#include "diagnose/logs/oneflow/study.h"

enum { MOST_FIXES = 2 };

static bool is_blocked(const sbp_study *s)
{
    for (int r = 0; r < s->rows.count; r++)
        if (!sbp_study_measure(s, &s->rows.at[r], r).fixed_moves)
            return false;
    return true;
}

static void read_marks_as(sbp_study *s, bool inverted)
{
    for (int i = 0; i < s->inputs; i++)
        s->is_fixed[i] = s->input[i].is_marked != inverted;
    /* The marker of an optimizer's last state may be cut off. */
    if (!s->m->has_ending && s->inputs > 2 && s->weight == 0)
        s->is_fixed[s->inputs - 1] |= s->is_fixed[0];
}

/* 0.7.0 to 0.8.1 mark the inputs that can move. The surest sign is an optimizer's weight, which
 * never can. Then comes the version, and last the header, which changed at about that time. */
static void read_marks(sbp_study *s)
{
    int version = s->c->incident->version;
    const sbp_logged_input *weight = s->weight >= 0 ? &s->input[s->weight] : NULL;
    bool any = false;
    for (int i = 0; i < s->inputs; i++)
        any |= s->input[i].is_marked;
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

static const char *noun(const sbp_study *s, int input)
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

static bool some_row_takes(const sbp_study *s, int first, int second, int axis)
{
    for (const sbp_row *row = s->rows.at; row < SBP_END(s->rows); row++)
        if (!sbp_case_differs(s->c, &s->input[first].layout, &row->layout[first], axis) &&
            !sbp_case_differs(s->c, &s->input[second].layout, &row->layout[second], axis))
            return true;
    return false;
}

static const char *clash_text(const sbp_study *s, int i, int j, int axis, bool are_fixed)
{
    sbp_arena *arena = s->c->scratch;
    sbp_text first = sbp_state_text(s->input[i].layout.on[axis]);
    const char *stuck = !are_fixed ? ""
                        : i == j   ? ", and it may not move"
                                   : ", and neither may move";
    if (i == j)
        return sbp_print(arena, "%s is %s on mesh axis %d, which no candidate%s takes%s",
                         noun(s, i), first.text, axis, s->m->rows_are_whole ? "" : " that is shown",
                         stuck);
    if (!sbp_case_differs(s->c, &s->input[i].layout, &s->input[j].layout, axis))
        return sbp_print(arena, "%s and %s are both %s on mesh axis %d, which no candidate takes%s",
                         noun(s, i), noun(s, j), first.text, axis, stuck);
    return sbp_print(arena, "%s and %s disagree on mesh axis %d, %s against %s%s", noun(s, i),
                     noun(s, j), axis, first.text, sbp_state_text(s->input[j].layout.on[axis]).text,
                     stuck);
}

/* The one input, or else the two, that no candidate takes as they are on some axis. An optimizer's
 * weight is blamed before its state. */
static const char *find_clash(const sbp_study *s, bool fixed_only)
{
    int first = (int)sbp_max(0, s->weight);
    for (int pairs = 0; pairs < 2; pairs++)
        for (int turn = 0; turn < s->inputs; turn++) {
            int i = (first + turn) % s->inputs;
            for (int j = 0; j < s->inputs; j++)
                for (int a = 0; a < s->axes && (i != j) == pairs; a++)
                    if ((!fixed_only || (s->is_fixed[i] && s->is_fixed[j])) &&
                        !some_row_takes(s, i, j, a))
                        return clash_text(s, i, j, a, fixed_only);
        }
    return fixed_only ? "every candidate needs another layout of an input that may not move"
                      : "no candidate takes the inputs as they are";
}

static void judge_failure(sbp_study *s)
{
    sbp_case *c = s->c;
    read_marks(s);
    bool blocked = is_blocked(s);
    sbp_case_cause(
        c, "%s. %s", find_clash(s, blocked),
        blocked ? "What is updated in place is never resharded, so change it where it is made"
        : s->m->rows_are_1d ? "OneFlow 0.6 never reshards an input by itself"
        : s->axes > 2 ? "OneFlow reshards only on meshes of one or two axes, so use such a mesh, "
                        "or have the inputs made in one of these layouts"
                      : "OneFlow has no reshard to any candidate, or an input is on other devices");
    sbp_study_offer_fixes(s, MOST_FIXES);
    if (!blocked && !s->m->rows_are_1d && s->axes <= 2)
        sbp_case_note(c, "if OneFlow refuses that call too, go through broadcast on every axis");
    if (!blocked && !s->m->rows_are_1d && !s->m->is_raised && !s->m->choice)
        sbp_case_note(c,
                      "if a \"select idx\" line follows, this is a debug print: include that line");
    if (!s->m->has_ending)
        sbp_case_note(c, "the last line is cut short, and may have lost a \"transfer disabled\"");
}

/* OneFlow lists all combinations of what it allows on one axis, but those with empty shards. */
static bool is_product(const sbp_study *s)
{
    int64_t product = 1;
    for (int a = 0; a < s->axes; a++) {
        sbp_map kinds = {.arena = s->c->scratch};
        for (int r = 0; r < s->rows.count; r++) {
            int states[SBP_MAX_LOGGED_OPERANDS];
            for (int o = 0; o < s->rows.at[r].operands; o++)
                states[o] = s->rows.at[r].layout[o].on[a];
            sbp_intern(&kinds, states, (size_t)s->rows.at[r].operands * sizeof *states);
        }
        product = sbp_min(product * (int64_t)kinds.count, INT32_MAX);
    }
    return product == s->rows.count;
}

static void judge_hidden_reshard(sbp_study *s, const sbp_row *chosen)
{
    sbp_case *c = s->c;
    sbp_finding *finding = c->finding;
    sbp_traffic waste = sbp_study_traffic(s, chosen);
    const sbp_row *exact = sbp_study_find_row(s, &finding->missing, NULL);
    const char *cost = sbp_traffic_text(c, waste);
    if (waste.bytes && waste.is_measured) {
        finding->wasted_bytes = waste.bytes;
        cost = sbp_print(c->scratch, "%s (%s over the mesh)", cost,
                         sbp_bytes_text(waste.bytes * sbp_mesh_devices(&c->mesh)).text);
    }
    finding->verdict = SBP_VERDICT_HIDDEN_RESHARD;
    sbp_case_cause(c, "%s, so OneFlow silently chose to %s. That %s %s each time the op runs",
                   find_clash(s, false), waste.how,
                   waste.bytes && (exact || !c->is_audited) ? "wastes" : "takes", cost);
    if (exact) {
        sbp_fix *fix = sbp_case_fix(c, "use a OneFlow that offers %s: it is valid, with no traffic",
                                    sbp_row_text(c->scratch, exact));
        fix->code = "pip install --upgrade oneflow";
        fix->traffic_bytes = 0;
        if (c->to)
            sbp_case_note(c,
                          "older versions test a reshape against all %d devices, and not axis "
                          "by axis, so sizes that all of them divide avoid this too",
                          sbp_mesh_devices(&c->mesh));
    }
    sbp_study_offer_fixes(s, 1);
    if (!is_product(s))
        sbp_case_note(c, "not every combination of the axes is listed: if rows were cut from the "
                         "log, the choice is misread");
    if (!exact)
        sbp_case_note(c, "to_global only makes the reshard visible; to be rid of it, have the op "
                         "before produce that layout");
}

static bool was_refused(const sbp_mismatch *m)
{
    return m->choice == SBP_CHOICE_NONE || (m->is_raised && !m->choice);
}

static void judge_match(sbp_study *s, const sbp_row *exact)
{
    sbp_case *c = s->c;
    const sbp_row *unsound = sbp_study_find_row(s, &c->finding->invalid, exact);
    const char *row = sbp_row_text(c->scratch, exact);
    if (was_refused(s->m)) {
        sbp_case_cause(c,
                       "candidate %s takes the inputs as they are, and OneFlow still "
                       "refused. So an input is on other devices, or a shard is empty",
                       row);
        sbp_case_fix(c, "print each input's placement and shape, and bring all to one placement")
            ->code = sbp_to_global(c->arena, s->input[0].name, "placement", NULL);
    } else if (unsound) {
        sbp_case_cause(c, "OneFlow takes candidate %s, which is unsound: %s", row, unsound->reason);
        sbp_study_offer_fixes(s, MOST_FIXES);
    } else {
        c->finding->verdict = SBP_VERDICT_FALSE_ALARM;
        sbp_case_cause(c,
                       "candidate %s takes the inputs as they are, so nothing moves and "
                       "the run goes on. The message is a debug print, and no error",
                       row);
    }
}

/* Returns false if the inputs and the candidates can be compared. */
static bool judge_unreadable(sbp_study *s)
{
    sbp_case *c = s->c;
    const sbp_mismatch *m = s->m;
    if (!m->has_tail || !s->rows.count) {
        c->finding->verdict = was_refused(m) ? SBP_VERDICT_FAILURE : SBP_VERDICT_UNKNOWN;
        sbp_case_cause(c, "the message is cut short: it lacks %s",
                       m->has_tail ? "the candidates" : "the inputs' layouts");
        sbp_case_note(c, "give the whole message, from \"op:\" to the line after \"], but\"");
        return true;
    }
    for (int i = 0; i < s->inputs; i++)
        if (s->input[i].layout.axes != s->axes) {
            sbp_case_cause(c, "%s lies on a %d-D mesh, and the op on a %d-D one", noun(s, i),
                           s->input[i].layout.axes, s->axes);
            if (m->choice == SBP_CHOICE_MADE)
                c->finding->verdict = SBP_VERDICT_HIDDEN_RESHARD;
            sbp_case_fix(c, "bring it to the op's placement")->code =
                sbp_to_global(c->arena, s->input[i].name, "placement", &s->rows.at[0].layout[i]);
            return true;
        }
    return false;
}

void sbp_diagnose_mismatch(sbp_case *c)
{
    const sbp_mismatch *m = &c->incident->mismatch;
    sbp_study s = {.c = c, .m = m, .input = m->inputs.at, .inputs = m->inputs.count, .weight = -1};
    for (int i = 0; i < s.inputs; i++)
        if (strcmp(s.input[i].name, "model_0") == 0)
            s.weight = i;
    sbp_study_list_rows(&s);
    sbp_case_audit(c, &s.rows, s.rows_are_whole);
    if (c->misfit || judge_unreadable(&s))
        return;
    const sbp_row *exact = sbp_study_find_row(&s, &s.rows, NULL);
    const sbp_row *chosen =
        m->chosen && !m->rows_are_1d ? sbp_study_find_row(&s, &s.rows, m->chosen) : NULL;
    bool may_go_on = m->choice == SBP_CHOICE_MADE || (!m->choice && m->is_debug_print);
    const sbp_row shown = {.inputs = 1, .operands = 1, .layout = &s.input[0].layout};
    if (!exact && m->chose_its_input)
        exact = &shown;
    if (exact && (!chosen || !sbp_study_measure(&s, chosen, 0).mismatches)) {
        judge_match(&s, exact);
    } else if (chosen) {
        judge_hidden_reshard(&s, chosen);
    } else if (may_go_on) {
        c->finding->verdict = SBP_VERDICT_UNKNOWN;
        sbp_case_cause(
            c, "%s. The message is cut short: %s", find_clash(&s, false),
            m->choice ? "the run went on, with a candidate that is left out"
                      : "the \"select idx\" line after it tells a failure (-1) from a reshard");
        sbp_study_offer_fixes(&s, MOST_FIXES);
    } else {
        judge_failure(&s);
    }
    if (!m->rows_are_whole && !exact)
        sbp_case_note(c, "some candidates are cut off, and a better one may be among them");
}
