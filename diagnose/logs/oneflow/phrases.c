/* The phrases of OneFlow's "can't find available sbp signature", and what is read around each. */
#include <string.h>

#include "diagnose/logs/reader.h"
#include "diagnose/logs/scan.h"

static const char *past(const sbp_log_reader *r, const char *at)
{
    return at + strlen(r->phrase->words);
}

static void read_producer(sbp_log_reader *r, const char *at)
{
    sbp_logged_input input = {.shape = SBP_NO_SHAPE};
    const char *next = past(r, at) - 1;
    if (!sbp_scan_layout(&next, &input.layout) || !sbp_scan_word(&next, ", placement:"))
        return;
    sbp_block *block = sbp_log_block_for(r, SBP_PART_PRODUCER, at);
    if (block->producers.count == SBP_MAX_LOGGED_OPERANDS)
        block->producers.count = 0;
    *SBP_PUSH(block->arena, block->producers) = input;
    block->incident.mismatch.is_debug_print = true;
    if (sbp_scan_word(&next, "hierarchy:"))
        sbp_scan_mesh(&next, &block->incident.mesh);
}

/* The block for a line that means something only after a "Producer" line; else NULL. */
static sbp_block *debug_block(sbp_log_reader *r, const char *at)
{
    for (int b = r->open.count - 1; b >= 0; b--)
        if (r->open.at[b]->part <= SBP_PART_SHAPE)
            return sbp_log_block_for(r, SBP_PART_SHAPE, at);
    return NULL;
}

static void read_shape(sbp_log_reader *r, const char *at)
{
    sbp_block *block = debug_block(r, at);
    const char *next = past(r, at) - 1;
    if (block && block->producers.count)
        sbp_scan_shape(&next, &block->producers.at[block->producers.count - 1].shape);
}

static void read_tried(sbp_log_reader *r, const char *at)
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

static bool is_raised(const sbp_log_reader *r, const char *at)
{
    const char *from = sbp_log_earliest(r, at);
    return sbp_scan_back(from, at, "Error:") || sbp_scan_back(from, at, "Exception") ||
           sbp_scan_back(from, at, "Check failed") || r->number - r->raised_at <= 1;
}

/* Counts a head in its source's block, if that is about the same op and has no tail yet. */
static bool repeats_head(sbp_log_reader *r, const char *start, const char *name)
{
    sbp_log_find_source(r, start);
    int index = sbp_log_own_block(r);
    sbp_block *block = index >= 0 ? r->open.at[index] : NULL;
    const char *op = NULL;
    if (!block || block->part >= SBP_PART_TAIL || !block->incident.op ||
        !sbp_scan_name(&name, &op, block->arena) || strcmp(op, block->incident.op) != 0)
        return false;
    block->incident.count++;
    block->rows_in_order = INT32_MAX;
    return true;
}

static void read_head(sbp_log_reader *r, const char *at)
{
    const char *name = sbp_scan_back(sbp_log_earliest(r, at), at, "op:");
    const char *start = name ? name - strlen("op:") : at;
    if (repeats_head(r, start, name))
        return;
    sbp_block *block = sbp_log_block_for(r, SBP_PART_HEAD, start);
    block->incident.line = r->number;
    block->incident.mismatch.has_head = true;
    block->incident.mismatch.is_raised = is_raised(r, start);
    sbp_scan_name(&name, &block->incident.op, block->arena);
    bool is_in_error = r->crash.raised.line && r->number - r->crash.raised.line <= SBP_LOG_NEAR;
    if (block->incident.mismatch.is_raised ||
        (is_in_error && !block->incident.mismatch.is_debug_print))
        sbp_crash_explain(r);
}

static void read_intro(sbp_log_reader *r, const char *at)
{
    /* The phrase leaves out "can", which was once "Con". */
    sbp_block *block =
        sbp_log_block_for(r, SBP_PART_INTRO, *at == 'S' ? at : at - sbp_min(at - r->line, 3));
    if (!block->has_names)
        block->intro_line = r->number;
    block->incident.mismatch.rows_are_1d = *at == 'S';
}

static void read_arrow(sbp_log_reader *r, const char *at)
{
    const char *start = sbp_scan_opening(sbp_log_earliest(r, at), at);
    sbp_scanned_row row;
    if (start && sbp_row_scan(&row, start)) {
        sbp_block *block = sbp_log_block_for(r, SBP_PART_ROW, start);
        if (sbp_block_takes_row(block, &row))
            sbp_block_add_row(block, &r->tally, &row);
    } else if (start && sbp_names_follow(at)) {
        sbp_block_read_names(sbp_log_block_for(r, SBP_PART_NAMES, start), start, r->number);
    }
}

static void read_tail(sbp_log_reader *r, const char *at)
{
    const char *start = sbp_scan_back(sbp_log_earliest(r, at), at, "], but");
    sbp_block *block = sbp_log_block_for(r, SBP_PART_TAIL, start ? start - strlen("], but") : at);
    block->tails++;
    sbp_log_read_text(r, block, at);
}

static void read_choice(sbp_log_reader *r, const char *at)
{
    const char *next = past(r, at);
    int index = 0;
    if (sbp_scan_integer(&next, &index))
        sbp_block_read_choice(sbp_log_block_for(r, SBP_PART_CHOICE, at), index);
    r->crash.has_failed |= index < 0;
}

/* "(SHAPE vs SHAPE)" may stand some lines before or after the message that it belongs to. */
static void read_comparison(sbp_log_reader *r, const char *at)
{
    const char *next = sbp_scan_opening(sbp_log_earliest(r, at), at);
    sbp_shape pair[2];
    if (!sbp_scan_shape(&next, &pair[0]) || !sbp_scan_word(&next, "vs") ||
        !sbp_scan_shape(&next, &pair[1]))
        return;
    memcpy(r->compared, pair, sizeof pair);
    r->compared_at = r->number;
    for (int b = 0; b < r->open.count; b++) {
        sbp_incident *in = &r->open.at[b]->incident;
        if (in->kind == SBP_INCIDENT_LOCAL_SHAPE && in->local[0].dims < 0 &&
            r->number - in->line <= SBP_LOG_NEAR)
            memcpy(in->local, pair, sizeof pair);
    }
}

/* "oneflow version: 0.8.0", "OneFlow 0.9.1", "oneflow==0.8.0", "oneflow.__version__ = '0.7.0'" */
static void read_version(sbp_log_reader *r, const char *at)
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

/* The message that a name belongs to may come only on the next line. */
static void read_name(sbp_log_reader *r, const char *at)
{
    (void)at;
    r->joins_next = true;
}

const sbp_phrase sbp_oneflow_phrases[] = {
    {.words = "Producer (", .read = read_producer},
    {.words = "Shape: (", .read = read_shape},
    {.words = "idx: ", .read = read_tried},
    {.words = "op: `", .read = read_name},
    {.words = "op_name: ", .read = read_name},
    {.words = "find available sbp signature", .read = read_head},
    {.words = "didate nd sbp signature are", .read = read_intro},
    {.words = "Supported SBP signatures are", .read = read_intro},
    {.words = ") -> (", .read = read_arrow},
    {.words = "inputs sbp are", .read = read_tail},
    {.words = "SBP of inputs are", .read = read_tail},
    {.words = "select idx:", .read = read_choice},
    {.words = ") vs (", .read = read_comparison},
    {.words = "oneflow", .read = read_version},
    {.words = "OneFlow", .read = read_version},
    {0}};
