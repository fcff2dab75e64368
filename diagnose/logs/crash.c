/* The error that a log ends in, where no known message explains it.
 *
 * When one rank dies, its peers and its launcher report errors of their own, and a run may catch an
 * exception and go on. So the last error is the latest exception that follows from no other, unless
 * progress came after it. Without one it is a last line that calls itself an error, or else the
 * first sign of a dead process. */
#include <ctype.h>
#include <string.h>

#include "diagnose/logs/reader.h"

enum {
    ENOUGH_PROGRESS = 3, /* lines of it, to show that a run has gone on */
    LINES_TO_DIE = 500,  /* in which other ranks may still show progress */
    LAST_LINES = 5,
    LONGEST_PREFIX = 200
};

static bool has_any(const char *text, const char *const *words)
{
    for (; *words; words++)
        if (strstr(text, *words))
            return true;
    return false;
}

static bool follows_from_another(const char *error)
{
    return has_any(error, SBP_WORDS("ChildFailedError", "CalledProcessError", "SignalException",
                                    "ProcessExitedException", "ProcessRaisedException",
                                    "root cause", "closed by peer", "reset by peer",
                                    "closed by remote peer", "remote process exited", "Broken pipe",
                                    "grpc::StatusCode", "Engine process failed", "EngineDeadError",
                                    "Watchdog caught collective", "failed to recv"));
}

/* Whether what stands before `at` marks a line that its writer does not take for a failure. */
static bool is_quiet(const sbp_log_reader *r, const char *at)
{
    char prefix[LONGEST_PREFIX + 1];
    int length = (int)sbp_min(at - r->line, LONGEST_PREFIX);
    snprintf(prefix, sizeof prefix, "%.*s", length, at - length);
    for (const char *c = prefix; *c; c++)
        if ((*c == 'W' || *c == 'I') && strspn(c + 1, "0123456789") >= 4 &&
            (c == prefix || !isalnum((unsigned char)c[-1])))
            return true;
    return has_any(prefix, SBP_WORDS("WARN", "Warning", "warning", "INFO", "DEBUG"));
}

static void keep(sbp_logged_error *error, const sbp_log_reader *r, const char *at)
{
    char text[sizeof error->text];
    size_t length = strnlen(at, SBP_LOG_LONGEST_ERROR);
    while (((unsigned char)at[length] & 0xc0U) == 0x80 && length)
        length--;
    bool is_cut = at[length] != '\0';
    while (length && at[length - 1] == ' ')
        length--;
    snprintf(text, sizeof text, "%.*s%s", (int)length, at, is_cut ? "..." : "");
    sbp_make_printable(text);
    if (error->line && strcmp(text, error->text) == 0) {
        error->count++;
        return;
    }
    memcpy(error->text, text, sizeof text);
    error->line = r->number;
    error->count = 1;
}

static void note_ending(sbp_log_reader *r, const char *at)
{
    sbp_crash *crash = &r->crash;
    if (r->number - crash->raised.line <= LINES_TO_DIE)
        crash->is_survived = false;
    if (crash->failed_line && r->number - crash->failed_line <= LINES_TO_DIE)
        crash->has_failed = true;
    crash->traceback_line = 0;
    if (!crash->ending.line && !crash->has_failed)
        keep(&crash->ending, r, at);
}

/* `message` follows the exception's name. Ranks that share a stream may tear the two apart. */
static void note_raised(sbp_log_reader *r, const char *at, const char *message, bool is_fatal)
{
    sbp_crash *crash = &r->crash;
    sbp_logged_error error = {0};
    keep(&error, r, at);
    bool is_wrapper = crash->is_chained || follows_from_another(error.text) ||
                      (crash->has_failed && strspn(message, ": ") == strlen(message));
    crash->read_line = r->serial;
    crash->read_bytes = (size_t)(at - r->line) + strlen(error.text);
    crash->is_chained = false;
    crash->traceback_line = 0;
    if (is_wrapper) {
        note_ending(r, at);
        return;
    }
    keep(&crash->raised, r, at);
    crash->is_known = strcmp(error.text, crash->explained) == 0 ||
                      (crash->known_line == r->serial && crash->known_at >= at - r->line);
    crash->is_fatal = is_fatal;
    crash->is_survived = false;
    crash->progress = 0;
}

static bool is_part_of_last_error(const sbp_log_reader *r, const char *at)
{
    return r->crash.read_line == r->serial && (size_t)(at - r->line) < r->crash.read_bytes;
}

/* A line that calls itself an error, and is no metric: "test error: 0.05". */
static void read_said(sbp_log_reader *r, const char *at)
{
    const char *rest = at + strcspn(at, ": ");
    rest += strspn(rest, ": ");
    bool is_metric = *rest && strchr("0123456789.", *rest) && *at != 'E';
    if (!is_metric && !is_quiet(r, at) && !is_part_of_last_error(r, at) && !r->crash.ending.line &&
        !r->crash.has_failed)
        keep(&r->crash.said, r, r->line + sbp_max(0, at - r->line - LONGEST_PREFIX / 2));
}

/* "ValueError: ...", or in a traceback also "AssertionError". */
static void read_exception(sbp_log_reader *r, const char *at)
{
    const char *end = at + strlen(r->phrase->words);
    const char *name = sbp_scan_word_before(r->line, end);
    const char *message = end + strspn(end, ": ");
    bool is_bare = !*message && (r->crash.traceback_line || strncmp(name, "Assert", 6) == 0);
    if ((*end != ':' && !is_bare) || is_part_of_last_error(r, name) || is_quiet(r, name))
        return;
    bool is_metric = *message && strchr("0123456789.", *message) && strncmp(name, "Assert", 6) != 0;
    if (!r->crash.traceback_line && is_metric)
        return;
    if (r->crash.is_ignoring) {
        r->crash.is_ignoring = false;
        r->crash.traceback_line = 0;
    } else if (!r->crash.traceback_line && strncmp(name, "Error", 5) == 0) {
        read_said(r, at);
    } else if (!sbp_scan_back(name - sbp_min(name - r->line, 8), name, "except")) {
        note_raised(r, name, end, false);
    }
}

/* glog's "F0114 09:12:03.120331 4101 op_graph.cpp:313] ...". */
static void read_fatal(sbp_log_reader *r, const char *at)
{
    for (const char *c = at - sbp_min(at - r->line, LONGEST_PREFIX); c < at; c++)
        if ((*c == 'F' && strspn(c + 1, "0123456789") >= 4 && memchr(c, ':', (size_t)(at - c))) ||
            strncmp(c, ": F ", 4) == 0) {
            const char *file = sbp_scan_word_before(r->line, at);
            r->raised_at = r->number;
            if (!is_part_of_last_error(r, file))
                note_raised(r, file, file, true);
            return;
        }
}

static void read_uncaught(sbp_log_reader *r, const char *at)
{
    const char *message = at + strlen(r->phrase->words);
    if (!is_part_of_last_error(r, at))
        note_raised(r, message + strspn(message, " "), message, true);
}

static void read_ending(sbp_log_reader *r, const char *at)
{
    if (!is_part_of_last_error(r, at))
        note_ending(r, r->line + sbp_max(0, at - r->line - LONGEST_PREFIX / 2));
}

/* The shell's word for it: alone, or after a process id. */
static void read_killed(sbp_log_reader *r, const char *at)
{
    if (!at[strlen(r->phrase->words)] || (at - r->line > 2 && isdigit((unsigned char)at[-2])))
        read_ending(r, at);
}

static void read_traceback(sbp_log_reader *r, const char *at)
{
    if (is_quiet(r, at))
        return;
    r->crash.traceback_line = r->number;
    r->crash.progress = 0;
}

/* Python says so of one in a destructor, most often as a good run exits. */
static void read_ignored(sbp_log_reader *r, const char *at)
{
    (void)at;
    r->crash.is_ignoring = true;
}

#define ENDING(text)                                                                               \
    {                                                                                              \
        .words = (text), .read = read_ending                                                       \
    }

const sbp_phrase sbp_crash_phrases[] = {
    {.words = "Traceback (most recent", .read = read_traceback},
    {.words = "Exception ignored", .read = read_ignored},
    {.words = "was the direct cause of", .read = sbp_log_read_chain},
    {.words = "During handling of the above", .read = sbp_log_read_chain},
    {.words = "Error", .read = read_exception},
    {.words = "Exception", .read = read_exception},
    {.words = ".cpp:", .read = read_fatal},
    {.words = ".cc:", .read = read_fatal},
    {.words = ".cu:", .read = read_fatal},
    {.words = "what():", .read = read_uncaught},
    {.words = "error: ", .read = read_said},
    {.words = "ERROR", .read = read_said},
    {.words = "FATAL", .read = read_said},
    {.words = "CRITICAL", .read = read_said},
    {.words = "Killed", .read = read_killed},
    ENDING("Segmentation fault"),
    ENDING("Bus error"),
    ENDING("core dumped"),
    ENDING("Fatal Python error"),
    ENDING("terminate called"),
    ENDING("Watchdog caught collective"),
    ENDING("failed (exitcode"),
    ENDING("exits with return code"),
    ENDING("Exited with exit code"),
    ENDING("exited on signal"),
    ENDING("a non-zero exit code"),
    ENDING("MPI_ABORT was invoked"),
    ENDING("CANCELLED AT"),
    ENDING("oom-kill"),
    ENDING("oom_kill"),
    {0}};

/* An exception's name need not end in "Error": "torch.distributed.Timeout: ...". */
static const char *find_exception(const char *line)
{
    const char *frame = strpbrk(line, "\"=");
    for (const char *colon = line; (colon = strchr(colon, ':')); colon++) {
        const char *name = sbp_scan_word_before(line, colon);
        const char *last = colon;
        while (last > name && last[-1] != '.')
            last--;
        if ((!frame || colon < frame) && colon[1] == ' ' && isupper((unsigned char)*last) &&
            islower((unsigned char)last[1]) && (name == line || name[-1] == ' '))
            return name;
    }
    return strstr(line, "KeyboardInterrupt");
}

/* "step 10", "loss: 2.5", "'epoch': 3", "1.2it/s"; or a server that has come up. */
static bool shows_progress(const char *line)
{
    if (strstr(line, "wandb:")) /* which sums up a run that has died */
        return false;
    for (const char *const *word = SBP_WORDS("tep", "oss", "ter", "teration", "poch"); *word;
         word++)
        for (const char *at = line; (at = strstr(at, *word)); at++) {
            const char *after = at + strlen(*word);
            size_t gap = strspn(after, " :='\"[");
            if (gap && isdigit((unsigned char)after[gap]))
                return true;
        }
    return has_any(line, SBP_WORDS("it/s", "s/it", "tokens/s", "200 OK"));
}

void sbp_crash_read_line(sbp_log_reader *r)
{
    sbp_crash *crash = &r->crash;
    bool is_open = crash->raised.line || crash->traceback_line || crash->has_failed;
    if (!is_open || crash->read_line == r->serial || crash->progress >= ENOUGH_PROGRESS)
        return;
    if (has_any(r->line, SBP_WORDS("File \"", "frame #", "@ 0x"))) /* the error's own stack */
        crash->progress = 0;
    else if (has_any(r->line,
                     SBP_WORDS("startup complete", "raining completed", "raining is done")))
        crash->progress = ENOUGH_PROGRESS;
    else if (shows_progress(r->line))
        crash->progress++;
    const char *name =
        crash->traceback_line && !crash->is_ignoring ? find_exception(r->line) : NULL;
    if (name && !is_quiet(r, name))
        note_raised(r, name, name, false);
    if (crash->progress < ENOUGH_PROGRESS)
        return;
    crash->is_survived = !crash->is_fatal && !crash->ending.line;
    crash->traceback_line = 0;
    crash->has_failed &= crash->is_fatal;
    crash->is_chained = crash->is_ignoring = false;
}

void sbp_crash_finish(sbp_log_reader *r)
{
    static const sbp_advice unknown = {
        .cause = "the log ends in an error that is not known to be about sharding: $0",
        .is_unknown = true};
    const sbp_crash *crash = &r->crash;
    const sbp_logged_error cut = {"a traceback that is cut short", crash->traceback_line, 1};
    int64_t end = crash->ending.line ? crash->ending.line : r->number;
    const sbp_logged_error *last = NULL;
    if (crash->raised.line && !crash->is_known && !crash->is_survived)
        last = &crash->raised;
    else if (crash->has_failed)
        return;
    else if (crash->said.line && end - crash->said.line < LAST_LINES)
        last = &crash->said;
    else
        last = crash->ending.line ? &crash->ending : &cut;
    if (!last->line)
        return;
    sbp_incident in = SBP_INCIDENT_INIT(last->line);
    in.kind = SBP_INCIDENT_ADVISED;
    in.advice = &unknown;
    in.count = last->count;
    in.detail[0] = last->text;
    sbp_tally_add(&r->tally, &in, r->arena);
}
