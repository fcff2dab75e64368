#include "diagnose/logs/tone.h"

#include <ctype.h>
#include <string.h>

#include "diagnose/logs/scan.h"

enum { ENOUGH_PROGRESS = 3 };

static const char digits[] = "0123456789";

/* "W0102 09:00:00" */
static bool has_glog_level(const char *prefix, char level)
{
    for (const char *c = prefix; (c = strchr(c, level)); c++) {
        size_t date = strspn(c + 1, digits);
        if (date >= 4 && c[1 + date] == ' ' && isdigit((unsigned char)c[2 + date]) &&
            (c == prefix || !isalnum((unsigned char)c[-1])))
            return true;
    }
    return false;
}

sbp_log_level sbp_level_before(const char *line, const char *at)
{
    char prefix[SBP_LOG_LONGEST_PREFIX + 1];
    size_t length = (size_t)sbp_min(at - line, SBP_LOG_LONGEST_PREFIX);
    memcpy(prefix, at - length, length);
    prefix[length] = '\0';
    if (has_glog_level(prefix, 'W') || sbp_has_any(prefix, SBP_WORDS("WARN", "Warning", "warning")))
        return SBP_LEVEL_WARNING;
    return has_glog_level(prefix, 'I') || sbp_has_any(prefix, SBP_WORDS("INFO", "DEBUG"))
               ? SBP_LEVEL_INFO
               : SBP_LEVEL_UNSAID;
}

/* An integer before a word starts a sentence: "0 active drivers". */
bool sbp_is_metric(const char *text)
{
    if (!sbp_scan_word(&text, "tensor("))
        sbp_scan_word(&text, "array(");
    text += strspn(text, " [-.");
    if (sbp_scan_word(&text, "nan") || sbp_scan_word(&text, "inf"))
        return !isalpha((unsigned char)*text);
    const char *after = text + strspn(text, digits);
    if (after == text)
        return false;
    after += *after == ']';
    return *after != ' ' || !isalpha((unsigned char)after[1]);
}

/* Each ends a counter's name, so its first letter may have either case. The last is in the bar of
 * "12%|#2 | 12/100". */
static const char *const counters[SBP_PROGRESS_COUNTERS] = {"tep",      "oss",  "ter",
                                                            "teration", "poch", "| "};

static const char *find_value(const char *line, const char *counter)
{
    bool is_bar = *counter == '|';
    for (const char *at = line; (at = strstr(at, counter)); at++) {
        const char *after = at + strlen(counter);
        const char *value = after + strspn(after, " :='\"[");
        size_t length = strspn(value, digits);
        if (length && (is_bar ? value[length] == '/' : value > after))
            return value;
    }
    return NULL;
}

/* A bar is drawn again after a crash, and each rank prints the last step. So a counter must change,
 * while each answer of a server counts. */
void sbp_log_read_progress(sbp_log_progress *progress, const char *line)
{
    for (int c = 0; c < SBP_PROGRESS_COUNTERS; c++) {
        const char *value = find_value(line, counters[c]);
        char *last = progress->counters[c].last;
        if (!value || strstr(line, "wandb:")) /* which sums up a run that has died */
            continue;
        size_t length = (size_t)sbp_min((int64_t)strspn(value, "0123456789."),
                                        sizeof progress->counters->last - 1);
        if (strlen(last) == length && memcmp(last, value, length) == 0)
            continue;
        memcpy(last, value, length);
        last[length] = '\0';
        progress->is_enough |= ++progress->counters[c].values >= ENOUGH_PROGRESS;
    }
    progress->beats += sbp_has_any(line, SBP_WORDS("tokens/s", "200 OK"));
    bool is_done = strstr(line, "raining") &&
                   sbp_has_any(line, SBP_WORDS("raining complete", "raining is done",
                                               "raining finished", "inished training"));
    progress->is_enough |=
        progress->beats >= ENOUGH_PROGRESS || is_done || strstr(line, "startup complete");
}
