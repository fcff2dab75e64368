/* Layouts as people write them, here and in OneFlow and PyTorch. */
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "libsbp/layout.h"

sbp_text sbp_state_text(int state)
{
    sbp_text text = {0};
    if (sbp_is_split(state))
        sbp_text_add(&text, "S(%d)", state);
    else
        sbp_text_add(&text, "%s",
                     state == SBP_BROADCAST ? "B"
                     : state == SBP_PARTIAL ? "P"
                                            : "P(max)");
    return text;
}

sbp_text sbp_layout_text(const sbp_layout *layout)
{
    sbp_text text = {"("};
    for (int a = 0; a < layout->axes; a++)
        sbp_text_add(&text, "%s%s", a ? ", " : "", sbp_state_text(layout->on[a]).text);
    sbp_text_add(&text, ")");
    return text;
}

static void skip_spaces(const char **at)
{
    while (isspace((unsigned char)**at))
        ++*at;
}

/* Moves past `token` if it comes next. */
static bool take(const char **at, const char *token)
{
    const char *next = *at;
    skip_spaces(&next);
    if (tolower((unsigned char)*next) != *token || strncasecmp(next, token, strlen(token)) != 0)
        return false;
    *at = next + strlen(token);
    return true;
}

static bool take_dimension(const char **at, int *dimension)
{
    bool open = take(at, "(");
    if (open && (take(at, "dim") || take(at, "axis")) && !take(at, "="))
        return false;
    skip_spaces(at);
    if (!isdigit((unsigned char)**at))
        return false;
    for (*dimension = 0; isdigit((unsigned char)**at) && *dimension < 1000; ++*at)
        *dimension = *dimension * 10 + (**at - '0');
    return !open || take(at, ")");
}

static bool take_state(const char **at, int *state)
{
    enum { SPLIT = 0 };
    /* A word stands before the words that it starts with. */
    static const struct {
        const char *word;
        int state;
    } words[] = {{"split", SPLIT},
                 {"shard", SPLIT},
                 {"s", SPLIT},
                 {"broadcast", SBP_BROADCAST},
                 {"b", SBP_BROADCAST},
                 {"replicate", SBP_BROADCAST},
                 {"r", SBP_BROADCAST},
                 {"partial_sum", SBP_PARTIAL},
                 {"partial", SBP_PARTIAL},
                 {"p", SBP_PARTIAL}};
    (void)(take(at, "oneflow.") || take(at, "flow."));
    take(at, "sbp.");
    int w = 0;
    while (w < SBP_COUNT(words) && !take(at, words[w].word))
        w++;
    if (w == SBP_COUNT(words))
        return false;
    *state = words[w].state;
    if (*state == SPLIT)
        return take_dimension(at, state);
    if (!take(at, "("))
        return true;
    if (*state == SBP_PARTIAL && !take(at, "sum") && take(at, "max"))
        *state = SBP_PARTIAL_MAX;
    return take(at, ")");
}

static bool take_layout(const char **at, sbp_layout *out)
{
    const char *close = take(at, "(") ? ")" : take(at, "[") ? "]" : NULL;
    for (;;) {
        if (out->axes == SBP_MAX_AXES || !take_state(at, &out->on[out->axes++]))
            return false;
        bool comma = take(at, ",");
        if (close && take(at, close))
            return true;
        if (!comma)
            return !close;
    }
}

bool sbp_layout_take(const char **at, sbp_layout *out)
{
    *out = (sbp_layout){0};
    skip_spaces(at);
    return **at == '(' || **at == '[' ? take_layout(at, out)
                                      : take_state(at, &out->on[out->axes++]);
}

sbp_status sbp_layout_parse(sbp_layout *out, const char *text, sbp_error *err)
{
    const char *at = text;
    *out = (sbp_layout){0};
    bool read = take_layout(&at, out);
    skip_spaces(&at);
    if (!read || *at)
        return SBP_BAD_INPUT(err,
                             "\"%s\" is not a layout; give S(dimension), B or P for each mesh axis "
                             "(up to %d), as in (S(0), B)",
                             text, SBP_MAX_AXES);
    return SBP_OK;
}
