/* From a log's lines to its phrases, also where a terminal has wrapped them. */
#include <string.h>

#include "diagnose/logs/lines.h"
#include "diagnose/logs/reader.h"

enum { PATIENCE = 20000 }; /* lines, after which a message is taken to be cut short */

static unsigned pair_at(const char *at)
{
    return (unsigned)(unsigned char)at[0] << 8 | (unsigned char)at[1];
}

static bool tells_of_gap(const char *line)
{
    static const char *const words[] = {"...",     "\u2026", "->",   "snip", "omit",
                                        "truncat", "skip",   "more", "cut"};
    for (int w = 0; w < SBP_COUNT(words); w++)
        if (strstr(line, words[w]))
            return true;
    return false;
}

/* A line without a part may stand for rows that were left out, or go on with a wrapped message. */
static void read_plain(sbp_log_reader *r, const char *line)
{
    sbp_block *block = r->open.at[r->open.count - 1];
    if ((block->part == SBP_PART_NAMES || block->part == SBP_PART_ROW) && tells_of_gap(line))
        sbp_block_mark_gap(block);
    if (!block->lines_awaited)
        return;
    block->text = sbp_print(block->arena, "%s%.*s", block->text, SBP_LOG_LOOK_AHEAD,
                            line + strspn(line, "> "));
    block->lines_awaited = sbp_block_read_text(block) ? 0 : block->lines_awaited - 1;
}

static void find_phrases(sbp_log_reader *r, const char *at)
{
    for (; *at; at++) {
        if (!r->starts_phrase[pair_at(at)])
            continue;
        for (r->phrase = sbp_phrases; r->phrase->words; r->phrase++) {
            const char *words = r->phrase->words;
            size_t same = 0;
            while (words[same] && words[same] == at[same])
                same++;
            if (!words[same]) {
                r->phrase->read(r, at);
            } else if (!at[same] && (!r->unfinished || !*r->rest)) {
                r->unfinished = at;
                r->rest = words + same;
            }
        }
    }
}

/* Puts a line behind the held one, if it finishes that one's phrase. Gives where to read on. */
static const char *rejoin(sbp_log_reader *r, const char *line)
{
    const char *own = line + strspn(line, "> ");
    r->line = line;
    if (!r->unfinished || strlen(own) >= SBP_LOG_LOOK_BACK)
        return line;
    bool lacks_space = *r->rest == ' ';
    if (strncmp(own, r->rest + lacks_space, strnlen(r->rest + lacks_space, 8)) != 0)
        return line;
    size_t length = strlen(r->held);
    snprintf(r->held + length, sizeof r->held - length, "%s%s", lacks_space ? " " : "", own);
    r->line = r->held;
    return r->unfinished;
}

static void hold(sbp_log_reader *r)
{
    const char *end = r->unfinished + strlen(r->unfinished);
    const char *start = sbp_log_earliest(r, end);
    memmove(r->held, start, (size_t)(end - start) + 1);
    r->unfinished = r->held + (r->unfinished - start);
}

static void read_line(void *context, const char *line, int64_t number)
{
    sbp_log_reader *r = context;
    const char *at = rejoin(r, line);
    r->number = number;
    r->has_source = false;
    r->unfinished = NULL;
    find_phrases(r, at);
    if (r->unfinished && !*r->rest && (r->has_source || r->line == r->held))
        r->unfinished = NULL;
    if (r->unfinished)
        hold(r);
    if (r->open.count && !r->has_source)
        read_plain(r, line);
    const sbp_block *last = r->open.count ? r->open.at[r->open.count - 1] : NULL;
    if (last && last->part == SBP_PART_SIBLING && !last->lines_awaited &&
        last->incident.kind != SBP_INCIDENT_LOCAL_SHAPE)
        sbp_log_close(r, r->open.count - 1);
    while (r->open.count && number - r->open.at[0]->last_line > PATIENCE)
        sbp_log_close(r, 0);
}

static sbp_status check_options(const sbp_diagnose_options *options, sbp_error *err)
{
    SBP_TRY(sbp_version_check(options->version, "SBP_DIAGNOSE_OPTIONS_INIT", err));
    if (options->input_count < 0 || (options->input_count && !options->inputs))
        return SBP_BAD_INPUT(err, "the options' input_count does not match their inputs");
    for (int i = 0; i < options->input_count; i++)
        SBP_TRY(sbp_shape_check(&options->inputs[i], err));
    SBP_TRY(options->to ? sbp_shape_check(options->to, err) : SBP_OK);
    SBP_TRY(options->mesh ? sbp_mesh_check(options->mesh, err) : SBP_OK);
    return options->dtype ? sbp_dtype_check(*options->dtype, err) : SBP_OK;
}

static sbp_status diagnose(sbp_findings **out, sbp_arena *arena, const char *path,
                           const sbp_diagnose_options *options, sbp_error *err)
{
    SBP_TRY(check_options(options, err));
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_log_reader *r = SBP_NEW(scratch, sbp_log_reader, 1);
    r->arena = r->tally.arena = r->tally.interned.arena = r->tally.known.arena = scratch;
    r->raised_at = r->compared_at = -SBP_LOG_NEAR;
    for (int p = 0; sbp_phrases[p].words; p++)
        r->starts_phrase[pair_at(sbp_phrases[p].words)] = true;
    SBP_TRY(sbp_lines_visit(scratch, path, read_line, r, err));
    while (r->open.count)
        sbp_log_close(r, 0);
    sbp_incidents incidents = sbp_tally_finish(&r->tally);
    for (int i = 0; i < incidents.count; i++)
        incidents.at[i].version = r->version;

    bool is_config = sbp_path_ends_with(path, ".yaml") || sbp_path_ends_with(path, ".yml");
    *out = SBP_NEW(arena, sbp_findings, 1);
    (*out)->arena = arena;
    (*out)->if_none = sbp_print(
        arena, "No findings: %s has no \"can't find available sbp signature\" or related error.%s",
        sbp_path_name(path), is_config ? " A config is diagnosed by `sbp plan`." : "");
    SBP_TRY(sbp_diagnose_incidents(*out, &incidents, options, err));
    sbp_arena_free(scratch);
    return SBP_OK;
}

sbp_status sbp_diagnose_log(sbp_findings **out, const char *path,
                            const sbp_diagnose_options *options, sbp_error *err)
{
    const sbp_diagnose_options defaults = SBP_DIAGNOSE_OPTIONS_INIT;
    SBP_RETURN_CREATED(out, arena, err,
                       diagnose(out, arena, path, options ? options : &defaults, err));
}
