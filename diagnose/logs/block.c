#include "diagnose/logs/block.h"

#include <string.h>

#include "diagnose/logs/scan.h"

static bool scan_side(sbp_scanned_row *row, const char **at)
{
    if (!sbp_scan_word(at, "("))
        return false;
    while (!sbp_scan_word(at, ")")) {
        row->is_1d |= (*at)[strspn(*at, " ")] != '(';
        sbp_layout *layout = &row->layout[row->operands];
        if (row->operands++ == SBP_MAX_LOGGED_OPERANDS || !sbp_scan_layout(at, layout) ||
            layout->axes != row->layout[0].axes)
            return false;
        sbp_scan_word(at, ",");
    }
    return true;
}

bool sbp_row_scan(sbp_scanned_row *out, const char *at)
{
    out->operands = 0;
    out->is_1d = false;
    if (!scan_side(out, &at))
        return false;
    out->inputs = out->operands;
    return out->inputs && sbp_scan_word(&at, "->") && scan_side(out, &at);
}

bool sbp_names_follow(const char *arrow)
{
    const char *at = arrow + strcspn(arrow + 1, ")") + 1;
    return sbp_scan_word(&at, "):") && sbp_scan_word(&at, "[");
}

bool sbp_block_takes_row(const sbp_block *block, const sbp_scanned_row *row)
{
    const sbp_mismatch *m = &block->incident.mismatch;
    const sbp_row *first = m->rows.count ? m->rows.at[0] : NULL;
    return (!block->has_names || row->inputs == m->inputs.count) &&
           (!first || (row->inputs == first->inputs && row->operands == first->operands &&
                       row->layout[0].axes == first->layout[0].axes));
}

void sbp_block_add_row(sbp_block *block, sbp_tally *tally, const sbp_scanned_row *row)
{
    sbp_mismatch *m = &block->incident.mismatch;
    const sbp_row *interned = sbp_tally_row(tally, row->layout, row->inputs, row->operands);
    void **listed = sbp_map_slot(&block->listed, &interned, sizeof interned);
    if (!*listed)
        *SBP_PUSH(block->arena, m->rows) = interned;
    *listed = block;
    m->rows_are_1d |= row->is_1d;
}

static sbp_logged_input *add_input(sbp_block *block, const char *name)
{
    sbp_logged_input *input = SBP_PUSH(block->arena, block->incident.mismatch.inputs);
    *input = (sbp_logged_input){.name = name, .shape = SBP_NO_SHAPE};
    return input;
}

void sbp_block_read_names(sbp_block *block, const char *at, int64_t line)
{
    sbp_mismatch *m = &block->incident.mismatch;
    const char *name = NULL;
    if (block->has_names)
        return;
    for (at++; m->inputs.count < SBP_MAX_LOGGED_OPERANDS && sbp_scan_name(&at, &name, block->arena);
         sbp_scan_word(&at, ","))
        add_input(block, name);
    block->has_names = true;
    m->has_old_header = line == block->intro_line;
}

static sbp_logged_input *find_input(sbp_block *block, const char *name)
{
    sbp_mismatch *m = &block->incident.mismatch;
    for (int i = 0; i < m->inputs.count; i++)
        if (strcmp(m->inputs.at[i].name, name) == 0)
            return &m->inputs.at[i];
    return block->has_names || m->inputs.count == SBP_MAX_LOGGED_OPERANDS ? NULL
                                                                          : add_input(block, name);
}

static bool has_all_layouts(const sbp_mismatch *m)
{
    bool all = m->inputs.count > 0 && (!m->rows.count || m->rows.at[0]->inputs == m->inputs.count);
    for (int i = 0; i < m->inputs.count; i++)
        all &= m->inputs.at[i].layout.axes > 0;
    return all;
}

/* "name: layout [ transfer disabled ];" for each input. 0.6 has commas between them. */
bool sbp_block_read_tail(sbp_block *block, const char *text)
{
    sbp_mismatch *m = &block->incident.mismatch;
    bool has_ended = false;
    for (const char *colon = text; (colon = strchr(colon, ':')) && !has_ended; colon++) {
        const char *start = colon;
        const char *at = colon + 1;
        const char *name = NULL;
        sbp_layout layout;
        while (start > text && !strchr(" ,;:", start[-1]))
            start--;
        sbp_logged_input *input =
            sbp_scan_layout(&at, &layout) && sbp_scan_name(&start, &name, block->arena)
                ? find_input(block, name)
                : NULL;
        if (!input)
            continue;
        input->layout = layout;
        input->is_marked = sbp_scan_word(&at, "[") && sbp_scan_word(&at, "transfer");
        has_ended = input == &m->inputs.at[m->inputs.count - 1] && has_all_layouts(m) &&
                    (block->has_names || m->rows.count) &&
                    (input->is_marked || m->rows_are_1d || sbp_scan_word(&at, ";"));
    }
    return m->has_ending = has_ended;
}

void sbp_block_mark_gap(sbp_block *block)
{
    block->rows_in_order = (int)sbp_min(block->rows_in_order, block->incident.mismatch.rows.count);
}

void sbp_block_read_choice(sbp_block *block, int index)
{
    sbp_mismatch *m = &block->incident.mismatch;
    m->is_debug_print = true;
    m->choice = index < 0 ? SBP_CHOICE_NONE : SBP_CHOICE_MADE;
    bool was_tried = index == block->tried_index && block->tried.axes && m->inputs.count == 1;
    m->chose_its_input = was_tried && sbp_layout_equal(&block->tried, &m->inputs.at[0].layout);
    if (was_tried && index < m->rows.count &&
        !sbp_layout_equal(&block->tried, m->rows.at[index]->layout))
        block->rows_in_order = 0;
    if (index >= m->rows.count)
        sbp_block_mark_gap(block);
    if (index >= 0 && block->has_names && index < block->rows_in_order)
        m->chosen = m->rows.at[index];
}

/* The debug print names each input's layout and shape before the message. */
static void use_producers(sbp_block *block)
{
    sbp_mismatch *m = &block->incident.mismatch;
    int first = block->producers.count - m->inputs.count;
    for (int i = 0; first >= 0 && i < m->inputs.count; i++) {
        const sbp_logged_input *producer = &block->producers.at[first + i];
        sbp_logged_input *input = &m->inputs.at[i];
        if (!input->layout.axes && m->inputs.count == 1)
            input->layout = producer->layout;
        if (sbp_layout_equal(&input->layout, &producer->layout))
            input->shape = producer->shape;
    }
}

/* An optimizer's scalars are listed as (B) on any mesh. */
static void widen_scalars(sbp_mismatch *m)
{
    int axes = m->rows.count && !m->rows_are_1d ? m->rows.at[0]->layout[0].axes : 0;
    for (int i = 0; i < m->inputs.count && axes > 1; i++) {
        sbp_layout *layout = &m->inputs.at[i].layout;
        while (layout->axes && layout->axes < axes &&
               sbp_layout_axes(layout, SBP_BROADCAST) == (1U << layout->axes) - 1)
            layout->on[layout->axes++] = SBP_BROADCAST;
    }
}

void sbp_block_close(sbp_block *block, sbp_tally *tally)
{
    sbp_mismatch *m = &block->incident.mismatch;
    if (block->is_dropped)
        return;
    if (block->incident.kind == SBP_INCIDENT_MISMATCH) {
        if (!m->has_head && !block->intro_line && !block->text)
            return;
        if (m->rows.count && m->rows.at[0]->inputs != m->inputs.count)
            for (m->inputs.count = 0; m->inputs.count < m->rows.at[0]->inputs;)
                add_input(block, sbp_print(block->arena, "input_%d", m->inputs.count));
        use_producers(block);
        widen_scalars(m);
        m->has_tail = has_all_layouts(m);
        m->rows_are_whole = block->has_names && block->text && block->rows_in_order == INT32_MAX;
        if (block->tails)
            block->incident.cut_count = block->incident.count - block->tails;
    }
    sbp_tally_add(tally, &block->incident, block->arena);
}
