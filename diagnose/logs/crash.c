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
    LINES_TO_DIE = 500,     /* in which other ranks may still show progress */
    LINES_TO_OUTLIVE = 100, /* an error that came without a stack */
    LAST_LINES = 5
};

static bool follows_from_another(const char *error)
{
    return sbp_has_any(error,
                       SBP_WORDS("ChildFailedError", "CalledProcessError", "SignalException",
                                 "ProcessExitedException", "ProcessRaisedException", "root cause",
                                 "closed by peer", "reset by peer", "closed by remote peer",
                                 "remote process exited", "Broken pipe", "grpc::StatusCode",
                                 "Engine process failed", "EngineDeadError",
                                 "Watchdog caught collective", "failed to recv"));
}

static void copy_text(char text[static SBP_LOG_LONGEST_ERROR + 4], const char *at)
{
    size_t length = strnlen(at, SBP_LOG_LONGEST_ERROR);
    while (((unsigned char)at[length] & 0xc0U) == 0x80 && length)
        length--;
    bool is_cut = at[length] != '\0';
    while (length && at[length - 1] == ' ')
        length--;
    snprintf(text, SBP_LOG_LONGEST_ERROR + 4, "%.*s%s", (int)length, at, is_cut ? "..." : "");
    sbp_make_printable(text);
}

static void keep(sbp_logged_error *error, const sbp_log_reader *r, const char *at)
{
    char text[sizeof error->text];
    copy_text(text, at);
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
    crash->has_failed |= crash->has_doubt;
    sbp_log_settle(r, false);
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
    crash->read_line = crash->error_line = r->serial;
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
    crash->is_traced = crash->stack_line && r->serial - crash->stack_line <= SBP_LOG_NEAR;
    crash->is_survived = false;
    crash->sequel[0] = '\0';
    sbp_crash_await_progress(r);
}

static bool is_part_of_last_error(const sbp_log_reader *r, const char *at)
{
    return r->crash.read_line == r->serial && (size_t)(at - r->line) < r->crash.read_bytes;
}

/* The line, as far back as it may tell of what is at `at`. */
static const char *line_from(const sbp_log_reader *r, const char *at)
{
    return at - sbp_min(at - r->line, SBP_LOG_LONGEST_PREFIX / 2);
}

/* A line that calls itself an error. */
static void note_said(sbp_log_reader *r, const char *at)
{
    if (sbp_level_before(r->line, at) != SBP_LEVEL_UNSAID || is_part_of_last_error(r, at))
        return;
    r->crash.error_line = r->serial;
    if (!r->crash.ending.line && !r->crash.has_failed)
        keep(&r->crash.said, r, line_from(r, at));
}

static void read_said(sbp_log_reader *r, const char *at)
{
    const char *rest = at + strlen(r->phrase->words);
    if (!sbp_is_metric(rest + strspn(rest, ": ")))
        note_said(r, at);
}

/* "ERROR" before a message, and not in a setting or a tally. */
static void read_level(sbp_log_reader *r, const char *at)
{
    const char *rest = at + strlen(r->phrase->words);
    bool has_words = false;
    for (const char *c = rest; *c && !has_words; c++)
        has_words = isalpha((unsigned char)*c);
    if (has_words && (at == r->line || at[-1] != '_') && *rest != '_' &&
        !isalnum((unsigned char)*rest) && !sbp_scan_word(&rest, "count"))
        note_said(r, at);
}

/* "ValueError: ...", or in a traceback also "AssertionError". */
static void read_exception(sbp_log_reader *r, const char *at)
{
    sbp_crash *crash = &r->crash;
    const char *end = at + strlen(r->phrase->words);
    if (*end && *end != ':')
        return;
    const char *name = sbp_scan_word_before(r->line, end);
    const char *message = end + strspn(end, ": ");
    bool is_expected = crash->traceback_line || strncmp(name, "Assert", 6) == 0;
    if ((!is_expected && (!*end || sbp_is_metric(message))) || is_part_of_last_error(r, name))
        return;
    sbp_log_level level = sbp_level_before(r->line, name);
    bool ends_prefix = name - r->line > 1 && strchr("]|-", name[-2]);
    if (level == SBP_LEVEL_WARNING || (level == SBP_LEVEL_INFO && !is_expected && !ends_prefix)) {
        crash->error_line = r->serial;
    } else if (crash->is_ignoring) {
        crash->is_ignoring = false;
        crash->traceback_line = 0;
    } else if (!crash->traceback_line && strncmp(name, "Error", 5) == 0) {
        read_said(r, at);
    } else if (!sbp_scan_back(name - sbp_min(name - r->line, 8), name, "except")) {
        note_raised(r, name, end, false);
    }
}

/* glog's "F0114 09:12:03.120331 4101 op_graph.cpp:313] ...". */
static void read_fatal(sbp_log_reader *r, const char *at)
{
    for (const char *c = at - sbp_min(at - r->line, SBP_LOG_LONGEST_PREFIX); c < at; c++)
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

/* Rust's, which Python may catch. */
static void read_panic(sbp_log_reader *r, const char *at)
{
    if (!is_part_of_last_error(r, at))
        note_raised(r, at, at, false);
}

static void read_ending(sbp_log_reader *r, const char *at)
{
    if (!is_part_of_last_error(r, at))
        note_ending(r, line_from(r, at));
}

static void read_exit_code(sbp_log_reader *r, const char *at)
{
    int code = 0;
    if (sbp_scan_integer(SBP_AT(at + strlen(r->phrase->words)), &code) && code)
        read_ending(r, at);
}

/* The shell's word for it: alone, or after a process id. */
static void read_killed(sbp_log_reader *r, const char *at)
{
    int before = at - r->line >= 2 ? (unsigned char)at[-2] : ' ';
    if (isdigit(before) || (!at[strlen(r->phrase->words)] && !isalpha(before)))
        read_ending(r, at);
}

static void read_traceback(sbp_log_reader *r, const char *at)
{
    if (sbp_level_before(r->line, at) == SBP_LEVEL_WARNING)
        return;
    r->crash.traceback_line = r->number;
    r->crash.stack_line = r->serial;
    sbp_crash_await_progress(r);
}

/* Python says so of one in a destructor, most often as a good run exits. */
static void read_ignored(sbp_log_reader *r, const char *at)
{
    (void)at;
    r->crash.is_ignoring = true;
}

/* Threads fail as their process dies. */
static void read_thread(sbp_log_reader *r, const char *at)
{
    (void)at;
    r->crash.is_ignoring = r->crash.has_failed || (r->crash.raised.line && !r->crash.is_survived);
}

#define ENDING(text)                                                                               \
    {                                                                                              \
        .words = (text), .read = read_ending                                                       \
    }

const sbp_phrase sbp_crash_phrases[] = {
    {.words = "Traceback (most recent", .read = read_traceback},
    {.words = "Exception ignored", .read = read_ignored},
    {.words = "Exception in thread", .read = read_thread},
    {.words = "was the direct cause of", .read = sbp_log_read_chain},
    {.words = "During handling of the above", .read = sbp_log_read_chain},
    {.words = "Error", .read = read_exception},
    {.words = "Exception", .read = read_exception},
    {.words = ".cpp:", .read = read_fatal},
    {.words = ".cc:", .read = read_fatal},
    {.words = ".cu:", .read = read_fatal},
    {.words = "what():", .read = read_uncaught},
    {.words = "error: ", .read = read_said},
    {.words = "CUDA error", .read = read_said},
    {.words = "ERROR", .read = read_level},
    {.words = "FATAL", .read = read_level},
    {.words = "CRITICAL", .read = read_level},
    {.words = "panicked at", .read = read_panic},
    {.words = "Killed", .read = read_killed},
    {.words = "Aborted", .read = read_killed},
    {.words = "Illegal instruction", .read = read_killed},
    {.words = "Floating point exception", .read = read_killed},
    {.words = "terminated with exit code", .read = read_exit_code},
    ENDING(": Assertion `"),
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

/* Nor need it have a message: "_queue.Empty". */
static const char *find_bare_exception(const char *own)
{
    const char *end = own;
    while (sbp_is_identifier_part(*end))
        end++;
    const char *last = strrchr(own, '.');
    last = last ? last + 1 : own;
    return !*end && isupper((unsigned char)*last) && islower((unsigned char)last[1]) ? own : NULL;
}

static void read_rest_of_error(sbp_log_reader *r)
{
    sbp_crash *crash = &r->crash;
    const char *text = crash->raised.text;
    if (crash->traceback_line && r->serial - crash->stack_line <= LINES_TO_DIE) {
        const char *name = find_exception(r->line);
        if (!name)
            name = find_bare_exception(sbp_log_past_prefix(r, r->line));
        if (name && !crash->is_ignoring && sbp_level_before(r->line, name) != SBP_LEVEL_WARNING)
            note_raised(r, name, name, false);
    } else if (*text && text[strlen(text) - 1] == ':' && !*crash->sequel && !crash->ending.line &&
               r->serial - crash->read_line <= 2) {
        copy_text(crash->sequel, sbp_log_past_prefix(r, r->line));
    }
}

void sbp_crash_read_line(sbp_log_reader *r)
{
    sbp_crash *crash = &r->crash;
    bool is_grave = crash->traceback_line || crash->has_failed ||
                    (crash->raised.line && !crash->is_survived && crash->is_traced);
    bool is_open = is_grave || crash->raised.line || crash->has_doubt;
    if (!is_open || crash->read_line == r->serial || crash->progress.is_enough)
        return;
    if (sbp_has_any(r->line, SBP_WORDS("File \"", "frame #", "@ 0x"))) { /* the error's own stack */
        crash->stack_line = r->serial;
        crash->is_traced |= r->serial - crash->read_line <= SBP_LOG_NEAR;
        sbp_crash_await_progress(r);
    } else {
        sbp_log_read_progress(&crash->progress, r->line);
        crash->progress.is_enough |= !is_grave && r->serial - crash->calm_line > LINES_TO_OUTLIVE;
    }
    read_rest_of_error(r);
    if (!crash->progress.is_enough)
        return;
    sbp_log_settle(r, true);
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
    static const sbp_advice unknown_kind = {
        .cause = "the log ends in an error about sharding that sbp does not know: $0",
        .is_unknown = true};
    const sbp_crash *crash = &r->crash;
    const sbp_logged_error cut = {"a traceback that is cut short", crash->traceback_line, 1};
    int64_t end = crash->ending.line ? crash->ending.line : r->number;
    const sbp_logged_error *last = NULL;
    if (crash->raised.line && !crash->is_known && !crash->is_survived)
        last = &crash->raised;
    else if (crash->has_failed || crash->has_doubt)
        return;
    else if (crash->said.line && end - crash->said.line < LAST_LINES)
        last = &crash->said;
    else
        last = crash->ending.line ? &crash->ending : &cut;
    if (!last->line)
        return;
    sbp_incident in = SBP_INCIDENT_INIT(last->line);
    in.kind = SBP_INCIDENT_ADVISED;
    bool has_sequel = last == &crash->raised && *crash->sequel;
    in.detail[0] =
        has_sequel ? sbp_print(r->arena, "%s %s", last->text, crash->sequel) : last->text;
    in.advice = sbp_has_any(in.detail[0], SBP_WORDS("harding", "DTensor", "PartitionSpec"))
                    ? &unknown_kind
                    : &unknown;
    in.count = last->count;
    sbp_tally_add(&r->tally, &in, r->arena);
}
