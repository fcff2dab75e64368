/* Messages whose cause and fixes are known beforehand. */
#include <string.h>

#include "diagnose/logs/judges/judges.h"

/* NULL if the log lacks a value and there is no `otherwise`. */
static const char *fill_in(const sbp_case *c, const char *text, const char *otherwise)
{
    const char *filled = "";
    for (const char *mark = NULL; (mark = strchr(text, '$'));) {
        bool is_op = mark[1] == 'o';
        const char *value = is_op ? c->name : c->incident->detail[mark[1] - '0'];
        if (!value && !otherwise)
            return NULL;
        filled = sbp_print(c->scratch, "%s%.*s%s", filled, (int)(mark - text), text,
                           value   ? value
                           : is_op ? "an op"
                                   : otherwise);
        text = mark + strlen(is_op ? "$op" : "$0");
    }
    return sbp_print(c->arena, "%s%s", filled, text);
}

static const char *cause_text(const sbp_case *c, const char *cause)
{
    const char *open = strchr(cause, '{');
    const char *close = strchr(cause, '}');
    if (!open || !close)
        return cause;
    const char *part = sbp_print(c->scratch, "%.*s", (int)(close - open - 1), open + 1);
    return sbp_print(c->scratch, "%.*s%s%s", (int)(open - cause), cause,
                     fill_in(c, part, NULL) ? part : "", close + 1);
}

void sbp_judge_by_advice(sbp_case *c)
{
    const sbp_advice *advice = c->incident->advice;
    c->finding->cause = fill_in(c, cause_text(c, advice->cause), "(cut off)");
    if (advice->is_unknown)
        c->finding->verdict = SBP_VERDICT_UNKNOWN;
    for (int x = 0; x < SBP_COUNT(advice->fixes) && advice->fixes[x].text; x++) {
        const char *text = fill_in(c, advice->fixes[x].text, NULL);
        const char *code = fill_in(c, advice->fixes[x].code, NULL);
        if (text && code)
            sbp_case_fix(c, "%s", text)->code = code;
    }
    const char *note = advice->note ? fill_in(c, advice->note, NULL) : NULL;
    if (note)
        sbp_case_note(c, "%s", note);
}
