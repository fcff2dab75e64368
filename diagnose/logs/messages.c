/* Gathers the text of a message from its lines, and hands it to its phrase's scanner. */
#include <string.h>

#include "diagnose/logs/reader.h"

enum {
    NEAR_BYTES = 200,
    LINES_OF_EXCEPTION = 2, /* from its name to its message */
    LINES_OF_PASTE = 4,     /* of a log that may be a message alone */
    LONGEST_CHAIN = 2000    /* lines from an exception to the one that wraps it */
};

static void scan(sbp_log_reader *r, sbp_block *block)
{
    const char *phrase = block->text + block->phrase_at;
    const sbp_phrase *row = block->phrase;
    if (block->part != SBP_PART_MESSAGE) {
        block->is_whole = sbp_block_read_tail(block, phrase);
    } else {
        const sbp_message m = {.arena = block->arena,
                               .text = block->text,
                               .phrase = phrase,
                               .past = phrase + strlen(row->words),
                               .before = block->before,
                               .last_error = r->crash.raised.text,
                               .last_error_line = r->crash.raised.line,
                               .last_mesh = r->last_mesh,
                               .is_raised = block->is_raised};
        block->is_whole = !row->scan || row->scan(&block->incident, &m);
        bool counts = block->is_whole || !row->is_common;
        block->is_dropped = !counts;
        if (counts && block->is_tentative) {
            if (!r->crash.has_doubt)
                sbp_crash_await_progress(r);
            r->crash.has_doubt = true;
        } else if (counts && block->incident.kind != SBP_INCIDENT_REMATERIALIZED) {
            sbp_crash_explain(r);
        }
    }
    block->lines_awaited = block->is_whole ? 0 : block->lines_awaited - 1;
}

void sbp_log_read_text(sbp_log_reader *r, sbp_block *block, const char *at)
{
    const char *from = sbp_log_earliest(r, at);
    char *text = sbp_print(block->arena, "%.*s", (int)(at - from) + SBP_LOG_LOOK_AHEAD, from);
    char *next = strstr(text + (at - from) + strlen(r->phrase->words), r->phrase->words);
    if (next)
        *next = '\0';
    block->phrase = r->phrase;
    block->text = text;
    block->phrase_at = (size_t)(at - from);
    block->lines_awaited = SBP_LOG_MOST_WRAPPED;
    scan(r, block);
}

static void add_text(sbp_log_reader *r, sbp_block *block, const char *text)
{
    if (strlen(block->text) < 2 * (size_t)SBP_LOG_LOOK_AHEAD)
        block->text = sbp_print(block->arena, "%s%.*s", block->text, SBP_LOG_LOOK_AHEAD, text);
    scan(r, block);
}

static bool tells_of_gap(const char *line)
{
    return sbp_has_any(
        line, SBP_WORDS("...", "\u2026", "->", "snip", "omit", "truncat", "skip", "more", "cut"));
}

/* A traceback shows the source line that raises, with the message's own words in it. */
static bool is_in_source_line(const sbp_log_reader *r, const char *at)
{
    const char *from = at - sbp_min(at - r->line, NEAR_BYTES);
    const char *error = sbp_scan_back(from, at, "Error:");
    for (const char *const *word = SBP_WORDS("raise ", "assert ", " f\"", " f'"); *word; word++)
        for (const char *c = error ? error : from; c < at; c++)
            if (strncmp(c, *word, strlen(*word)) == 0)
                return memchr(c, '"', (size_t)(at - c)) || memchr(c, '\'', (size_t)(at - c));
    const char *own = sbp_log_past_prefix(r, r->line);
    const char *code = own + strspn(own, "0123456789 ->"); /* a notebook numbers its lines */
    return !error && (strncmp(code, "f\"", 2) == 0 ||
                      (*code == '"' && (code > own || r->crash.traceback_line)));
}

/* Whether the line goes on with a message that its own words have begun. */
static bool is_inside_message(const sbp_log_reader *r)
{
    const sbp_block *last = r->open.count ? r->open.at[r->open.count - 1] : NULL;
    return last && last->part == SBP_PART_MESSAGE && !last->is_dropped &&
           !last->phrase->is_common && (last->lines_awaited || last->serial == r->serial);
}

static const char *lines_before(const sbp_log_reader *r, const char *at, sbp_arena *arena)
{
    const char *end = sbp_log_earliest(r, at);
    const char *start = end - sbp_min(end - r->recent, SBP_LOG_LOOK_BACK / 2);
    const char *traceback = sbp_scan_back(start, end, "Traceback (most");
    if (traceback)
        start = traceback;
    return sbp_print(arena, "%.*s", (int)sbp_max(0, end - start), start);
}

/* A line's first word tells its rank, if anything does. */
static void find_source(sbp_log_reader *r, const char *at)
{
    const char *first_space = memchr(r->line, ' ', (size_t)(at - r->line));
    sbp_log_find_source(r, first_space ? first_space : at);
}

/* The latest open message for which `suits` holds, of the line's source if there is one; or -1. */
static int find_message(const sbp_log_reader *r,
                        bool (*suits)(const sbp_log_reader *, const sbp_block *))
{
    int found = -1;
    for (int b = r->open.count - 1; b >= 0; b--) {
        const sbp_block *block = r->open.at[b];
        if (r->number - block->last_line > LONGEST_CHAIN)
            break;
        if (block->part != SBP_PART_MESSAGE || block->is_dropped || !suits(r, block))
            continue;
        if (strcmp(block->source, r->source) == 0)
            return b;
        if (found < 0)
            found = b;
    }
    return found;
}

static bool awaits_lines(const sbp_log_reader *r, const sbp_block *block)
{
    return block->lines_awaited && strcmp(block->source, r->source) == 0;
}

/* It may stand for rows that were left out, or go on with a message. */
void sbp_log_read_on(sbp_log_reader *r, const char *line)
{
    sbp_block *block = r->open.at[r->open.count - 1];
    if ((block->part == SBP_PART_NAMES || block->part == SBP_PART_ROW) && tells_of_gap(line))
        sbp_block_mark_gap(block);
    if (block->part == SBP_PART_MESSAGE && r->open.count > 1 &&
        r->number - block->last_line <= SBP_LOG_NEAR) {
        find_source(r, r->line + strlen(r->line));
        int own = find_message(r, awaits_lines);
        block = own >= 0 ? r->open.at[own] : block;
    }
    if (block->lines_awaited)
        add_text(r, block, sbp_log_past_prefix(r, line));
}

static bool is_repeated(const sbp_log_reader *r, const sbp_block *block)
{
    bool is_near = block->is_wrapped || r->number - block->last_line <= SBP_LOG_NEAR;
    if (block->phrase == r->phrase)
        return block->is_wrapped;
    return block->phrase->is_vague && is_near && block->incident.dialect == r->dialect;
}

static bool is_not_wrapped(const sbp_log_reader *r, const sbp_block *block)
{
    return !block->is_wrapped && r->number - block->last_line <= SBP_LOG_NEAR;
}

static bool lacks_sequel(const sbp_log_reader *r, const sbp_block *block)
{
    return !block->is_whole && !block->is_wrapped && block->incident.dialect == r->dialect;
}

static void close_old_messages(sbp_log_reader *r)
{
    for (int b = r->open.count - 1; b >= 0; b--) {
        const sbp_block *block = r->open.at[b];
        bool may_go_on =
            !block->is_dropped && (block->is_wrapped || block->is_tentative || !block->is_whole);
        if (block->part == SBP_PART_MESSAGE &&
            r->serial - block->serial > (may_go_on ? LONGEST_CHAIN : SBP_LOG_NEAR))
            sbp_log_close(r, b);
    }
}

void sbp_log_settle(sbp_log_reader *r, bool went_on)
{
    for (int b = 0; r->crash.has_doubt && b < r->open.count; b++) {
        sbp_block *block = r->open.at[b];
        if (block->is_tentative && went_on) {
            block->is_dropped = true;
            block->lines_awaited = 0;
        }
        block->is_tentative = false;
    }
    r->crash.has_doubt = false;
}

/* A framework may log an error's words where it has a way round it. */
typedef enum { NOTICE, TENTATIVE, STATED, RAISED } standing;

static standing standing_of(const sbp_log_reader *r, const char *at)
{
    const sbp_crash *crash = &r->crash;
    bool is_near_error = crash->error_line && r->serial - crash->error_line <= SBP_LOG_MOST_WRAPPED;
    if (crash->read_line == r->serial)
        return RAISED;
    if (r->phrase->kind != SBP_INCIDENT_REMATERIALIZED &&
        sbp_level_before(r->line, at) == SBP_LEVEL_WARNING)
        return is_near_error ? TENTATIVE : NOTICE;
    if (crash->read_line && r->serial - crash->read_line <= LINES_OF_EXCEPTION)
        return RAISED;
    if (!r->phrase->is_prose || (is_near_error && crash->has_failed))
        return STATED;
    return is_near_error || r->serial <= LINES_OF_PASTE ? TENTATIVE : NOTICE;
}

void sbp_log_read_message(sbp_log_reader *r, const char *at)
{
    const sbp_phrase *row = r->phrase;
    standing said = standing_of(r, at);
    if (said == NOTICE || is_in_source_line(r, at) || (row->is_common && is_inside_message(r)))
        return;
    find_source(r, at);
    close_old_messages(r);
    int earlier = find_message(r, is_repeated);
    if (earlier >= 0 && (!row->is_common || r->open.at[earlier]->phrase == row)) {
        r->open.at[earlier]->is_dropped = true;
        sbp_log_close(r, earlier);
    }
    sbp_block *block = sbp_log_block_for(r, SBP_PART_MESSAGE, at);
    sbp_incident *in = &block->incident;
    in->kind = row->advice && !row->kind ? SBP_INCIDENT_ADVISED : row->kind;
    in->dialect = r->dialect;
    in->advice = row->advice;
    in->wording = row->words;
    if (in->kind == SBP_INCIDENT_LOCAL_SHAPE && r->number - r->compared_at <= SBP_LOG_NEAR)
        memcpy(in->local, r->compared, sizeof r->compared);
    block->serial = r->serial;
    block->is_raised = said == RAISED;
    block->is_tentative = said == TENTATIVE;
    block->before = lines_before(r, at, block->arena);
    sbp_log_read_text(r, block, at);
    if (!block->is_dropped) {
        r->crash.known_line = r->serial;
        r->crash.known_at = at - r->line;
    }
}

void sbp_log_read_sequel(sbp_log_reader *r, const char *at)
{
    if (is_in_source_line(r, at))
        return;
    find_source(r, at);
    int index = find_message(r, lacks_sequel);
    if (index < 0)
        return;
    sbp_block *block = sbp_log_resume(r, index);
    block->lines_awaited = SBP_LOG_MOST_WRAPPED;
    add_text(r, block, at);
}

void sbp_log_read_chain(sbp_log_reader *r, const char *at)
{
    find_source(r, at);
    int index = find_message(r, is_not_wrapped);
    if (index >= 0) {
        r->open.at[index]->is_wrapped = true;
        r->open.at[index]->lines_awaited = 0;
    }
    r->crash.is_chained = r->crash.is_known;
}
