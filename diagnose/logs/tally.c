#include "diagnose/logs/tally.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "libsbp/base/random.h"

enum { MOST_PEERS = 256 }; /* that a message which is cut short is compared with */

const sbp_row *sbp_tally_row(sbp_tally *tally, const sbp_layout *layouts, int inputs, int operands)
{
    signed char key[1 + SBP_MAX_LOGGED_OPERANDS * (1 + SBP_MAX_AXES)];
    size_t size = 0;
    key[size++] = (signed char)inputs;
    for (int o = 0; o < operands; o++) {
        key[size++] = (signed char)layouts[o].axes;
        for (int a = 0; a < layouts[o].axes; a++)
            key[size++] = (signed char)layouts[o].on[a];
    }
    void **row = sbp_map_slot(&tally->interned, key, size);
    if (!*row) {
        const sbp_row own = {.inputs = inputs,
                             .operands = operands,
                             .layout = SBP_COPY(tally->arena, layouts, operands)};
        *row = sbp_copy(tally->arena, &own, sizeof own);
    }
    return *row;
}

static const char *or_empty(const char *text)
{
    return text ? text : "";
}

/* An input counts by its name, and an output by its place. */
static uint64_t hash_row(const sbp_row *row, const uint64_t *names)
{
    uint64_t sum = 0;
    for (int o = 0; row && o < row->operands; o++) {
        uint64_t states = 1;
        for (int a = 0; a < row->layout[o].axes; a++)
            states = states << 7U | ((unsigned)row->layout[o].on[a] & 0x7fU);
        sum += sbp_random(o < row->inputs ? names[o] : (uint64_t)o, states);
    }
    return sbp_random(0, sum);
}

/* Ranks list the inputs and the candidates in different orders, and hold shards of different
 * shapes. */
static const char *key_of(const sbp_incident *in, sbp_arena *arena)
{
    const sbp_mismatch *m = &in->mismatch;
    uint64_t names[SBP_MAX_LOGGED_OPERANDS] = {0};
    uint64_t listed = 0;
    for (int i = 0; i < m->inputs.count; i++) {
        const sbp_logged_input *input = &m->inputs.at[i];
        names[i] = sbp_random_key(0, 0, input->name);
        listed += sbp_random_key(names[i], input->is_marked, sbp_layout_text(&input->layout).text) ^
                  sbp_random_key(names[i], 2, sbp_shape_text(&input->shape).text);
    }
    for (int r = 0; r < m->rows.count; r++)
        listed += hash_row(m->rows.at[r], names);
    const char *key = sbp_print(
        arena, "%d %s %s %d %s %d%s %s %s %s %s %" PRIx64 " %d %" PRIx64 " %d%d", in->kind,
        or_empty(in->op), or_empty(in->tensor), in->dim, sbp_mesh_text(&in->mesh).text,
        in->shape.dims, sbp_shape_text(&in->shape).text, sbp_layout_text(&in->layout[0]).text,
        sbp_layout_text(&in->layout[1]).text, or_empty(in->placement[0].code),
        or_empty(in->placement[1].code), listed, m->choice, hash_row(m->chosen, names),
        m->rows_are_whole, m->has_tail + m->has_ending);
    if (in->kind != SBP_INCIDENT_MISMATCH)
        key = sbp_print(arena, "%s %p %p %p %s %" PRId64 " %" PRId64 " %d %d %s %s %s", key,
                        (const void *)in->dialect, (const void *)in->advice,
                        (const void *)in->dtype, sbp_shape_text(&in->other_shape).text, in->size,
                        in->ways, in->quantity, in->degree, or_empty(in->detail[0]),
                        or_empty(in->detail[1]), or_empty(in->detail[2]));
    for (int a = 0; a < SBP_MAX_AXES && in->axis_name[a]; a++)
        key = sbp_print(arena, "%s %s%d%d", key, in->axis_name[a], in->order[0].depth[a],
                        in->order[1].depth[a]);
    return key;
}

static const char *keep_text(sbp_arena *arena, const char *text)
{
    return text ? sbp_print(arena, "%s", text) : NULL;
}

static sbp_incident *keep(sbp_arena *arena, const sbp_incident *incident)
{
    sbp_incident *in = sbp_copy(arena, incident, sizeof *incident);
    sbp_mismatch *m = &in->mismatch;
    in->op = keep_text(arena, in->op);
    in->tensor = keep_text(arena, in->tensor);
    in->idle_axes = keep_text(arena, in->idle_axes);
    in->device = keep_text(arena, in->device);
    for (int a = 0; a < SBP_MAX_AXES; a++)
        in->axis_name[a] = keep_text(arena, in->axis_name[a]);
    for (int d = 0; d < SBP_COUNT(in->detail); d++)
        in->detail[d] = keep_text(arena, in->detail[d]);
    for (sbp_logged_placement *p = in->placement; p < in->placement + 2; p++) {
        p->code = keep_text(arena, p->code);
        if (p->placement.ranks)
            p->placement.ranks =
                SBP_COPY(arena, p->placement.ranks, sbp_mesh_devices(&p->placement.mesh));
    }
    m->rows.at = SBP_COPY(arena, m->rows.at, m->rows.count);
    m->inputs.at = SBP_COPY(arena, m->inputs.at, m->inputs.count);
    for (int i = 0; i < m->inputs.count; i++)
        m->inputs.at[i].name = keep_text(arena, m->inputs.at[i].name);
    return in;
}

static void merge(sbp_incident *into, const sbp_incident *repeat, int64_t cut_count)
{
    into->count += repeat->count;
    into->cut_count += cut_count;
    into->line = sbp_min(into->line, repeat->line);
    into->mismatch.is_raised |= repeat->mismatch.is_raised;
}

void sbp_tally_add(sbp_tally *tally, const sbp_incident *incident, sbp_arena *scratch)
{
    const char *key = key_of(incident, scratch);
    void **known = sbp_name_slot(&tally->known, key);
    if (*known)
        merge(*known, incident, incident->cut_count);
    else
        *known = *SBP_PUSH(tally->arena, tally->incidents) = keep(tally->arena, incident);
}

/* How much of its message an incident has. */
static int64_t parts_of(const sbp_incident *in)
{
    const sbp_mismatch *m = &in->mismatch;
    int64_t parts = (in->op != NULL) + (in->mesh.axes > 0) + (in->shape.dims >= 0) + m->has_tail +
                    m->has_ending + (m->choice != SBP_CHOICE_UNSAID) + (m->chosen != NULL) +
                    m->rows_are_whole;
    for (int side = 0; side < 2; side++)
        parts += (in->layout[side].axes > 0) + (in->placement[side].code != NULL);
    for (int d = 0; d < SBP_COUNT(in->detail); d++)
        parts += in->detail[d] != NULL;
    parts += (in->other_shape.dims >= 0) + (in->size > 0) + (in->ways > 0);
    return parts + m->rows.count;
}

static bool text_agrees(const char *part, const char *whole)
{
    return !part || (whole && strcmp(part, whole) == 0);
}

static bool layout_agrees(const sbp_layout *part, const sbp_layout *whole)
{
    return !part->axes || sbp_layout_equal(part, whole);
}

static bool shape_agrees(const sbp_shape *part, const sbp_shape *whole)
{
    return part->dims < 0 || sbp_shape_equal(part, whole);
}

static bool mismatch_agrees(const sbp_mismatch *part, const sbp_mismatch *whole)
{
    if ((part->choice && part->choice != whole->choice) ||
        (part->chosen && part->chosen != whole->chosen) ||
        (part->is_raised && whole->choice == SBP_CHOICE_MADE) ||
        (part->inputs.count && part->inputs.count != whole->inputs.count))
        return false;
    for (int i = 0; i < part->inputs.count; i++)
        if (!layout_agrees(&part->inputs.at[i].layout, &whole->inputs.at[i].layout) ||
            !shape_agrees(&part->inputs.at[i].shape, &whole->inputs.at[i].shape))
            return false;
    for (int r = 0; r < part->rows.count; r++) {
        int w = 0;
        while (w < whole->rows.count && whole->rows.at[w] != part->rows.at[r])
            w++;
        if (w == whole->rows.count)
            return false;
    }
    return true;
}

static bool agrees(const sbp_incident *part, const sbp_incident *whole)
{
    bool same = part->kind == whole->kind && part->dialect == whole->dialect &&
                part->advice == whole->advice && (!part->size || part->size == whole->size) &&
                (!part->ways || part->ways == whole->ways) &&
                shape_agrees(&part->other_shape, &whole->other_shape) &&
                text_agrees(part->op, whole->op) && shape_agrees(&part->shape, &whole->shape) &&
                (part->dim < 0 || part->dim == whole->dim) &&
                (!part->mesh.axes || memcmp(&part->mesh, &whole->mesh, sizeof part->mesh) == 0);
    for (int side = 0; side < 2 && same; side++)
        same = layout_agrees(&part->layout[side], &whole->layout[side]) &&
               text_agrees(part->placement[side].code, whole->placement[side].code);
    for (int d = 0; d < SBP_COUNT(part->detail) && same; d++)
        same = text_agrees(part->detail[d], whole->detail[d]);
    return same && mismatch_agrees(&part->mismatch, &whole->mismatch);
}

static int by_line(const void *left, const void *right)
{
    const sbp_incident *a = left;
    const sbp_incident *b = right;
    return a->line != b->line ? (a->line > b->line) - (a->line < b->line)
                              : strcmp(or_empty(a->op), or_empty(b->op));
}

static int fullest_first(const void *left, const void *right)
{
    const sbp_incident *a = *(sbp_incident *const *)left;
    const sbp_incident *b = *(sbp_incident *const *)right;
    return parts_of(a) != parts_of(b) ? (parts_of(a) < parts_of(b) ? 1 : -1) : by_line(a, b);
}

/* The incidents of one op, or of all, that were not folded into another. */
typedef SBP_LIST(sbp_incident *) peers;

static peers *peers_of(sbp_map *by_op, const char *op)
{
    void **slot = sbp_name_slot(by_op, or_empty(op));
    if (!*slot)
        *slot = SBP_NEW(by_op->arena, peers, 1);
    return *slot;
}

sbp_incidents sbp_tally_finish(sbp_tally *tally)
{
    sbp_map by_op = {.arena = tally->arena};
    peers *all = peers_of(&by_op, NULL);
    if (tally->incidents.count)
        qsort(tally->incidents.at, (size_t)tally->incidents.count, sizeof(void *), fullest_first);
    for (int i = 0; i < tally->incidents.count; i++) {
        sbp_incident *in = tally->incidents.at[i];
        peers *same = peers_of(&by_op, in->op);
        int p = 0;
        int count = (int)sbp_min(same->count, MOST_PEERS);
        while (p < count && (parts_of(in) == parts_of(same->at[p]) || !agrees(in, same->at[p])))
            p++;
        if (p < count) {
            merge(same->at[p], in, in->wording == same->at[p]->wording ? in->count : 0);
            continue;
        }
        *SBP_PUSH(tally->arena, *all) = in;
        if (in->op)
            *SBP_PUSH(tally->arena, *same) = in;
    }
    sbp_incidents list = {.at = SBP_NEW(tally->arena, sbp_incident, all->count),
                          .count = all->count,
                          .capacity = all->count};
    for (int i = 0; i < all->count; i++)
        list.at[i] = *all->at[i];
    qsort(list.at, (size_t)list.count, sizeof *list.at, by_line);
    return list;
}
