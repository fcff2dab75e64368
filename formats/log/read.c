/* Finds OneFlow's messages in a log. A line may start with anything, and may hold several parts of
 * a message, so parts are found by their phrases. Ranks interleave their lines, so several messages
 * are open at once, each known by what its lines start with. */
#include <ctype.h>
#include <string.h>

#include "formats/log/block.h"
#include "formats/log/lines.h"
#include "formats/log/scan.h"

enum {
    MOST_OPEN = 4096,
    PATIENCE = 20000,   /* lines, after which a message is taken to be cut short */
    MOST_WRAPPED = 8,   /* lines of a tail or a sibling */
    NEAR = 64,          /* lines between a failed comparison and its message */
    LOOK_BACK = 4096,   /* bytes before a phrase that may belong to it */
    LOOK_AHEAD = 65536, /* and after */
    LONGEST_SOURCE = 96
};

typedef struct reader reader;

typedef struct {
    const char *words;
    void (*read)(reader *r, const char *at);
    sbp_incident_kind kind;
} phrase;

struct reader {
    sbp_arena *arena;
    sbp_tally tally;
    SBP_LIST(sbp_block *) open;  /* the one that was last added to comes last */
    bool starts_phrase[1 << 16]; /* by its first two bytes */
    const char *line;
    int64_t number;
    const phrase *phrase;            /* that is being read */
    char source[LONGEST_SOURCE + 2]; /* of this line, once it has had a part */
    bool has_source;
    char held[2 * LOOK_BACK + 1];  /* the end of the last line, if the next may go on with it */
    const char *unfinished, *rest; /* a phrase that it breaks off in, and what that lacks */
    int64_t raised_at, compared_at;
    sbp_shape compared[2];
    int version;
};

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

/* The words before the line's first part, without times. */
static void find_source(reader *r, const char *end)
{
    size_t size = 0;
    for (const char *at = r->line; !r->has_source && at < end && size < LONGEST_SOURCE; at++) {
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

static sbp_block *take_out(reader *r, int index)
{
    sbp_block *block = r->open.at[index];
    memmove(&r->open.at[index], &r->open.at[index + 1],
            (size_t)(--r->open.count - index) * sizeof *r->open.at);
    return block;
}

static void close_block(reader *r, int index)
{
    sbp_block *block = take_out(r, index);
    sbp_block_close(block, &r->tally);
    sbp_arena_free(block->arena);
}

/* Ranks that write to one stream without a prefix may overlap. A block that got several heads
 * stands for all of them, and takes any part until it has as many tails. */
static bool follows(const sbp_block *block, sbp_part part, bool is_same_source)
{
    int64_t heads = block->incident.count;
    if (part == SBP_PART_SIBLING || block->part == SBP_PART_SIBLING)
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

/* The latest block of the line's source. An error's first line says more before it than the rest,
 * as in "[rank3]: RuntimeError:", so one source may begin the other. */
static int find_own(const reader *r)
{
    int found = -1;
    size_t length = strlen(r->source);
    for (int b = r->open.count - 1; b >= 0; b--) {
        const char *source = r->open.at[b]->source;
        if (strncmp(source, r->source, (size_t)sbp_min((int64_t)length, (int64_t)strlen(source))) !=
            0)
            continue;
        if (length == 0 || *source)
            return b;
        found = found < 0 ? b : found;
    }
    return found;
}

static sbp_block *new_block(reader *r)
{
    if (r->open.count == MOST_OPEN)
        close_block(r, 0);
    sbp_arena *arena = sbp_arena_child(r->arena);
    sbp_block *block = SBP_NEW(arena, sbp_block, 1);
    *block = (sbp_block){arena, .listed.arena = arena, .rows_in_order = INT32_MAX,
                         .incident = {.line = r->number,
                                      .count = 1,
                                      .shape = SBP_NO_SHAPE,
                                      .local = {SBP_NO_SHAPE, SBP_NO_SHAPE},
                                      .dim = -1}};
    return block;
}

/* The block that a part belongs to; `start` is where its text starts. Lines that are numbered have
 * a new source each, and go to the latest block that they can follow. */
static sbp_block *block_for(reader *r, sbp_part part, const char *start)
{
    find_source(r, start);
    int index = find_own(r);
    if (index >= 0 && !follows(r->open.at[index], part, true)) {
        close_block(r, index);
        index = -1;
    } else if (index < 0) {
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

static const char *earliest(const reader *r, const char *at)
{
    return at - sbp_min(at - r->line, LOOK_BACK);
}

static const char *past(const reader *r, const char *at)
{
    return at + strlen(r->phrase->words);
}

static void read_producer(reader *r, const char *at)
{
    sbp_logged_input input = {.shape = SBP_NO_SHAPE};
    const char *next = past(r, at) - 1;
    if (!sbp_scan_layout(&next, &input.layout) || !sbp_scan_word(&next, ", placement:"))
        return;
    sbp_block *block = block_for(r, SBP_PART_PRODUCER, at);
    if (block->producers.count == SBP_MAX_LOGGED_OPERANDS)
        block->producers.count = 0;
    *SBP_PUSH(block->arena, block->producers) = input;
    block->incident.mismatch.is_debug_print = true;
    if (sbp_scan_word(&next, "hierarchy:"))
        sbp_scan_mesh(&next, &block->incident.mesh);
}

/* The block for a line that means something only after a "Producer" line; else NULL. */
static sbp_block *debug_block(reader *r, const char *at)
{
    for (int b = r->open.count - 1; b >= 0; b--)
        if (r->open.at[b]->part <= SBP_PART_SHAPE)
            return block_for(r, SBP_PART_SHAPE, at);
    return NULL;
}

static void read_shape(reader *r, const char *at)
{
    sbp_block *block = debug_block(r, at);
    const char *next = past(r, at) - 1;
    if (block && block->producers.count)
        sbp_scan_shape(&next, &block->producers.at[block->producers.count - 1].shape);
}

static void read_tried(reader *r, const char *at)
{
    const char *next = past(r, at);
    int index = 0;
    sbp_layout layout;
    bool is_tried = sbp_scan_integer(&next, &index) && sbp_scan_word(&next, ", sbp:") &&
                    sbp_scan_layout(&next, &layout);
    sbp_block *block = is_tried ? debug_block(r, at) : NULL;
    if (block) {
        block->tried_index = index;
        block->tried = layout;
    }
}

static bool is_raised(const reader *r, const char *at)
{
    const char *from = earliest(r, at);
    return sbp_scan_back(from, at, "Error:") || sbp_scan_back(from, at, "Exception") ||
           sbp_scan_back(from, at, "Check failed") || r->number - r->raised_at <= 1;
}

/* Counts a head in its source's block, if that is about the same op and has no tail yet. */
static bool repeats_head(reader *r, const char *start, const char *name)
{
    find_source(r, start);
    int index = find_own(r);
    sbp_block *block = index >= 0 ? r->open.at[index] : NULL;
    const char *op = NULL;
    if (!block || block->part >= SBP_PART_TAIL || !block->incident.op ||
        !sbp_scan_name(&name, &op, block->arena) || strcmp(op, block->incident.op) != 0)
        return false;
    block->incident.count++;
    block->rows_in_order = INT32_MAX;
    return true;
}

static void read_head(reader *r, const char *at)
{
    const char *name = sbp_scan_back(earliest(r, at), at, "op:");
    const char *start = name ? name - strlen("op:") : at;
    if (repeats_head(r, start, name))
        return;
    sbp_block *block = block_for(r, SBP_PART_HEAD, start);
    block->incident.line = r->number;
    block->incident.mismatch.has_head = true;
    block->incident.mismatch.is_raised = is_raised(r, start);
    sbp_scan_name(&name, &block->incident.op, block->arena);
}

static void read_intro(reader *r, const char *at)
{
    /* The phrase leaves out "can", which was once "Con". */
    sbp_block *block =
        block_for(r, SBP_PART_INTRO, *at == 'S' ? at : at - sbp_min(at - r->line, 3));
    block->intro_line = block->has_names ? block->intro_line : r->number;
    block->incident.mismatch.rows_are_1d = *at == 'S';
}

static void read_arrow(reader *r, const char *at)
{
    const char *start = sbp_scan_opening(earliest(r, at), at);
    sbp_scanned_row row;
    if (start && sbp_row_scan(&row, start)) {
        sbp_block *block = block_for(r, SBP_PART_ROW, start);
        if (sbp_block_takes_row(block, &row))
            sbp_block_add_row(block, &r->tally, &row);
    } else if (start && sbp_names_follow(at)) {
        sbp_block_read_names(block_for(r, SBP_PART_NAMES, start), start, r->number);
    }
}

/* Keeps the text around a phrase, up to its next use, and reads it. */
static void read_text(const reader *r, sbp_block *block, const char *at)
{
    const char *from = earliest(r, at);
    char *text = sbp_print(block->arena, "%.*s", (int)(at - from) + LOOK_AHEAD, from);
    char *next = strstr(text + (past(r, at) - from), r->phrase->words);
    if (next)
        *next = '\0';
    block->text = text;
    block->phrase_at = (size_t)(at - from);
    block->lines_awaited = sbp_block_read_text(block) ? 0 : MOST_WRAPPED;
}

static void read_tail(reader *r, const char *at)
{
    const char *start = sbp_scan_back(earliest(r, at), at, "], but");
    sbp_block *block = block_for(r, SBP_PART_TAIL, start ? start - strlen("], but") : at);
    block->tails++;
    read_text(r, block, at);
}

static void read_choice(reader *r, const char *at)
{
    const char *next = past(r, at);
    int index = 0;
    if (sbp_scan_integer(&next, &index))
        sbp_block_read_choice(block_for(r, SBP_PART_CHOICE, at), index);
}

static void read_sibling(reader *r, const char *at)
{
    const char *first_space = strchr(r->line, ' ');
    sbp_block *block =
        block_for(r, SBP_PART_SIBLING, first_space && first_space < at ? first_space : at);
    block->incident.kind = r->phrase->kind;
    if (r->phrase->kind == SBP_INCIDENT_LOCAL_SHAPE && r->number - r->compared_at <= NEAR)
        memcpy(block->incident.local, r->compared, sizeof r->compared);
    read_text(r, block, at);
}

/* "(SHAPE vs SHAPE)" may stand some lines before or after the message that it belongs to. */
static void read_comparison(reader *r, const char *at)
{
    const char *next = sbp_scan_opening(earliest(r, at), at);
    sbp_shape pair[2];
    if (!sbp_scan_shape(&next, &pair[0]) || !sbp_scan_word(&next, "vs") ||
        !sbp_scan_shape(&next, &pair[1]))
        return;
    memcpy(r->compared, pair, sizeof pair);
    r->compared_at = r->number;
    for (int b = 0; b < r->open.count; b++) {
        sbp_incident *in = &r->open.at[b]->incident;
        if (in->kind == SBP_INCIDENT_LOCAL_SHAPE && in->local[0].dims < 0 &&
            r->number - in->line <= NEAR)
            memcpy(in->local, pair, sizeof pair);
    }
}

/* "oneflow version: 0.8.0", "OneFlow 0.9.1", "oneflow==0.8.0", "oneflow.__version__ = '0.7.0'" */
static void read_version(reader *r, const char *at)
{
    static const char *const fillers[] = {
        ".__version__", "version", "Version", ":", "=", "=", "-", "'", "\"", "v"};
    int part[3] = {0};
    const char *next = past(r, at);
    for (int f = 0; f < SBP_COUNT(fillers); f++)
        sbp_scan_word(&next, fillers[f]);
    for (int p = 0; p < 3; p++)
        if ((p && *next++ != '.') || !sbp_scan_integer(&next, &part[p]) || part[p] < 0 ||
            part[p] > 99)
            return;
    r->version = (part[0] * 100 + part[1]) * 100 + part[2];
}

/* glog's "F0114 09:12:03.120331 4101 op_graph.cpp:313]", or the frames after it. */
static void read_fatal(reader *r, const char *at)
{
    for (const char *c = earliest(r, at); c < at; c++)
        if (*c == 'F' && strspn(c + 1, "0123456789") >= 4)
            r->raised_at = r->number;
}

/* The message that a name belongs to may come only on the next line. */
static void read_name(reader *r, const char *at)
{
    r->unfinished = at + strlen(at);
    r->rest = "";
}

static const phrase phrases[] = {
    {"Producer (", read_producer, 0},
    {"Shape: (", read_shape, 0},
    {"idx: ", read_tried, 0},
    {"op: `", read_name, 0},
    {"op_name: ", read_name, 0},
    {"find available sbp signature", read_head, 0},
    {"didate nd sbp signature are", read_intro, 0},
    {"Supported SBP signatures are", read_intro, 0},
    {") -> (", read_arrow, 0},
    {"inputs sbp are", read_tail, 0},
    {"SBP of inputs are", read_tail, 0},
    {"select idx:", read_choice, 0},
    {") vs (", read_comparison, 0},
    {"oneflow", read_version, 0},
    {"OneFlow", read_version, 0},
    {".cpp:", read_fatal, 0},
    {"matched_sbp_signature != nullptr", read_sibling, SBP_INCIDENT_BARE_CHECK},
    {"Empty sbp signature after filtering", read_sibling, SBP_INCIDENT_FILTERED},
    {"has no maching sbp after", read_sibling, SBP_INCIDENT_FILTERED},
    {"has no matching sbp after", read_sibling, SBP_INCIDENT_FILTERED},
    {"cannot be splitted by", read_sibling, SBP_INCIDENT_TOO_SMALL},
    {"Expected size at split axis", read_sibling, SBP_INCIDENT_TOO_SMALL},
    {"Boxing does not support", read_sibling, SBP_INCIDENT_NO_ROUTE},
    {"global-to-global not supported", read_sibling, SBP_INCIDENT_NO_ROUTE},
    {"consistent-to-consistent not supported", read_sibling, SBP_INCIDENT_NO_ROUTE},
    {"Expected all tensors to be on the same placement", read_sibling, SBP_INCIDENT_TWO_PLACEMENTS},
    {"The input sbp is not valid for an inplace", read_sibling, SBP_INCIDENT_IN_PLACE},
    {"Reshape infer ERROR!", read_sibling, SBP_INCIDENT_RESHAPE},
    {"check physical shape failed", read_sibling, SBP_INCIDENT_LOCAL_SHAPE}};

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
static void read_plain(reader *r, const char *line)
{
    sbp_block *block = r->open.at[r->open.count - 1];
    if ((block->part == SBP_PART_NAMES || block->part == SBP_PART_ROW) && tells_of_gap(line))
        sbp_block_mark_gap(block);
    if (!block->lines_awaited)
        return;
    block->text =
        sbp_print(block->arena, "%s%.*s", block->text, LOOK_AHEAD, line + strspn(line, "> "));
    block->lines_awaited = sbp_block_read_text(block) ? 0 : block->lines_awaited - 1;
}

static void find_phrases(reader *r, const char *at)
{
    for (; *at; at++) {
        if (!r->starts_phrase[pair_at(at)])
            continue;
        for (r->phrase = phrases; r->phrase < phrases + SBP_COUNT(phrases); r->phrase++) {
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
static const char *rejoin(reader *r, const char *line)
{
    const char *own = line + strspn(line, "> ");
    bool lacks_space = r->unfinished && *r->rest == ' ';
    if (!r->unfinished ||
        strncmp(own, r->rest + lacks_space, sbp_min(8, (int64_t)strlen(r->rest + lacks_space))) !=
            0 ||
        strlen(own) >= LOOK_BACK)
        return r->line = line;
    size_t length = strlen(r->held);
    snprintf(r->held + length, sizeof r->held - length, "%s%s", lacks_space ? " " : "", own);
    r->line = r->held;
    return r->unfinished;
}

static void hold(reader *r)
{
    const char *end = r->unfinished + strlen(r->unfinished);
    const char *start = earliest(r, end);
    memmove(r->held, start, (size_t)(end - start) + 1);
    r->unfinished = r->held + (r->unfinished - start);
}

static void read_line(void *context, const char *line, int64_t number)
{
    reader *r = context;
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
        close_block(r, r->open.count - 1);
    while (r->open.count && number - r->open.at[0]->last_line > PATIENCE)
        close_block(r, 0);
}

static sbp_status check_options(const sbp_diagnose_options *options, sbp_error *err)
{
    if (options->version != 1 || options->input_count < 0 ||
        (options->input_count && !options->inputs))
        return SBP_BAD_INPUT(
            err, "the options are not valid; start them from SBP_DIAGNOSE_OPTIONS_INIT");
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
    reader *r = SBP_NEW(scratch, reader, 1);
    r->arena = r->tally.arena = r->tally.interned.arena = r->tally.known.arena = scratch;
    r->raised_at = r->compared_at = -NEAR;
    for (int p = 0; p < SBP_COUNT(phrases); p++)
        r->starts_phrase[pair_at(phrases[p].words)] = true;
    SBP_TRY(sbp_lines_visit(scratch, path, read_line, r, err));
    while (r->open.count)
        close_block(r, 0);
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
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, diagnose(out, arena, path, options ? options : &defaults, err));
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}
