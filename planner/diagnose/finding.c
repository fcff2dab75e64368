#include "planner/diagnose/finding.h"

const char *sbp_join(sbp_arena *arena, const char *list, const char *separator, const char *item)
{
    return sbp_print(arena, "%s%s%s", list, *list ? separator : "", item);
}

const char *sbp_row_part_text(sbp_arena *arena, const sbp_row *row, int first, int stop)
{
    const char *text = "";
    for (int o = first; o < stop; o++)
        text = sbp_join(arena, text, " ", sbp_layout_text(&row->layout[o]).text);
    return text;
}

const char *sbp_row_text(sbp_arena *arena, const sbp_row *row)
{
    const char *inputs = sbp_row_part_text(arena, row, 0, row->inputs);
    return row->operands == row->inputs
               ? inputs
               : sbp_print(arena, "%s -> %s", inputs,
                           sbp_row_part_text(arena, row, row->inputs, row->operands));
}

const char *sbp_objection(sbp_arena *arena, const char *name, const sbp_layout *layout,
                          unsigned axes)
{
    const char *text = "";
    for (int a = 0; a < layout->axes; a++)
        if (sbp_has(axes, a))
            text = sbp_join(
                arena, text, " and ",
                sbp_print(arena, "%s on mesh axis %d", sbp_state_text(layout->on[a]).text, a));
    return sbp_print(arena, "%s is %s", name, text);
}

void sbp_findings_free(sbp_findings *findings)
{
    if (findings)
        sbp_arena_free(findings->arena);
}

int sbp_findings_count(const sbp_findings *findings)
{
    return findings->list.count;
}

sbp_verdict sbp_findings_verdict(const sbp_findings *findings, int index)
{
    return index >= 0 && index < findings->list.count ? findings->list.at[index].verdict
                                                      : SBP_VERDICT_UNKNOWN;
}
