/* Which of the open messages a line belongs to. */
#include <ctype.h>
#include <string.h>

#include "diagnose/logs/reader.h"

enum { MOST_OPEN = 4096 };

/* The length of the clock time at `at`: 12:03:04.5, 81.25, or seconds since 1970. */
static size_t time_length(const char *at)
{
    size_t length = strspn(at, "0123456789:.,");
    int colons = 0;
    int points = 0;
    for (size_t i = 1; i + 1 < length; i++) {
        colons += at[i] == ':';
        points += at[i] == '.';
    }
    return colons >= 2 || points == 1 || strspn(at, "0123456789") >= 9 ? length : 0;
}

void sbp_log_find_source(sbp_log_reader *r, const char *end)
{
    size_t size = 0;
    for (const char *at = r->line; !r->has_source && at < end && size < SBP_LOG_LONGEST_SOURCE;
         at++) {
        bool starts_number =
            isdigit((unsigned char)*at) && (at == r->line || !strchr("0123456789.", at[-1]));
        size_t time = starts_number ? time_length(at) : 0;
        if (!time && isalnum((unsigned char)*at))
            r->source[size++] = *at;
        else if (size && r->source[size - 1] != ' ')
            r->source[size++] = ' ';
        at += time ? time - 1 : 0;
    }
    if (size && r->source[size - 1] != ' ')
        r->source[size++] = ' ';
    if (!r->has_source)
        r->source[size] = '\0';
    r->has_source = true;
}

static sbp_block *take_out(sbp_log_reader *r, int index)
{
    sbp_block *block = r->open.at[index];
    memmove(&r->open.at[index], &r->open.at[index + 1],
            (size_t)(--r->open.count - index) * sizeof *r->open.at);
    return block;
}

sbp_block *sbp_log_resume(sbp_log_reader *r, int index)
{
    sbp_block *block = take_out(r, index);
    block->last_line = r->number;
    return *SBP_PUSH(r->arena, r->open) = block;
}

void sbp_log_close(sbp_log_reader *r, int index)
{
    sbp_block *block = take_out(r, index);
    sbp_block_close(block, &r->tally);
    sbp_arena_free(block->arena);
}

/* Ranks that write to one stream without a prefix may overlap. A block that got several heads
 * stands for all of them, and takes any part until it has as many tails. */
static bool follows(const sbp_block *block, sbp_message_part part, bool is_same_source)
{
    int64_t heads = block->incident.count;
    if (block->part == SBP_PART_MESSAGE)
        return false;
    if (part <= SBP_PART_SHAPE) /* each input has these two */
        return block->part <= SBP_PART_SHAPE &&
               (is_same_source || (part == SBP_PART_SHAPE && !block->is_steady));
    if (part == SBP_PART_HEAD)
        return block->part < part &&
               (is_same_source || (block->part == SBP_PART_SHAPE && !block->is_steady));
    return block->part < part || (part == SBP_PART_ROW && block->part == part) ||
           (is_same_source && heads > 1 && (block->tails < heads || part == SBP_PART_CHOICE));
}

/* An error's first line says more before it than the rest, as in "[rank3]: RuntimeError:", so
 * one source may begin the other. */
int sbp_log_own_block(const sbp_log_reader *r)
{
    int found = -1;
    size_t length = strlen(r->source);
    for (int b = r->open.count - 1; b >= 0; b--) {
        const char *source = r->open.at[b]->source;
        if (r->open.at[b]->part == SBP_PART_MESSAGE ||
            strncmp(source, r->source, strnlen(source, length)) != 0)
            continue;
        if (length == 0 || *source)
            return b;
        if (found < 0)
            found = b;
    }
    return found;
}

static sbp_block *new_block(sbp_log_reader *r)
{
    if (r->open.count == MOST_OPEN)
        sbp_log_close(r, 0);
    sbp_arena *arena = sbp_arena_child(r->arena);
    sbp_block *block = SBP_NEW(arena, sbp_block, 1);
    *block = (sbp_block){.arena = arena,
                         .listed.arena = arena,
                         .rows_in_order = INT32_MAX,
                         .incident = SBP_INCIDENT_INIT(r->number)};
    block->incident.dialect = r->dialect;
    return block;
}

/* Lines that are numbered have a new source each, and go to the latest block they can follow. */
sbp_block *sbp_log_block_for(sbp_log_reader *r, sbp_message_part part, const char *start)
{
    sbp_log_find_source(r, start);
    int index = part == SBP_PART_MESSAGE ? -1 : sbp_log_own_block(r);
    if (index >= 0 && !follows(r->open.at[index], part, true)) {
        sbp_log_close(r, index);
        index = -1;
    } else if (index < 0 && part != SBP_PART_MESSAGE) {
        for (index = r->open.count - 1; index >= 0 && !follows(r->open.at[index], part, false);)
            index--;
    }
    sbp_block *block = index >= 0 ? take_out(r, index) : new_block(r);
    block->is_steady = block->source && strcmp(block->source, r->source) == 0;
    if (!block->is_steady)
        block->source = sbp_print(block->arena, "%s", r->source);
    block->part = part;
    block->last_line = r->number;
    block->lines_awaited = 0;
    return *SBP_PUSH(r->arena, r->open) = block;
}

const char *sbp_log_past_prefix(const sbp_log_reader *r, const char *line)
{
    const char *end = r->line - (r->line > r->recent);
    const char *earlier = sbp_scan_back(r->recent, end, "\n");
    const char *own = line;
    for (const char *at = line; earlier && earlier < end && at - line < SBP_LOG_LONGEST_PREFIX;) {
        size_t digits = strspn(at, "0123456789");
        if (digits ? !isdigit((unsigned char)*earlier) : *at != *earlier)
            break;
        earlier += digits ? strspn(earlier, "0123456789") : 1;
        at += digits ? digits : 1;
        if (strchr("]:)|-", at[-1]) && (*at == ' ' || !*at))
            own = at;
    }
    return own + strspn(own, "> ");
}
