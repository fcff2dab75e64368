#include "diagnose/logs/oneflow/scan.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "libsbp/base/map.h"

enum { LONGEST_NAME = 1024 };

static const char *past_label(const char *at, const char *label)
{
    for (; *label; label++)
        if (*at == *label)
            at++;
        else if (*label != ' ')
            return NULL;
    return at;
}

const char *sbp_scan_after(const char *text, const char *label)
{
    for (; text && (text = strchr(text, *label)); text++)
        if (past_label(text, label))
            return past_label(text, label);
    return NULL;
}

const char *sbp_scan_back(const char *text, const char *end, const char *label)
{
    for (const char *at = end; at > text; at--)
        if (at[-1] == *label && past_label(at - 1, label))
            return past_label(at - 1, label);
    return NULL;
}

bool sbp_scan_word(const char **at, const char *word)
{
    const char *next = *at ? *at + strspn(*at, " ") : NULL;
    if (!next || strncmp(next, word, strlen(word)) != 0)
        return false;
    *at = next + strlen(word);
    return true;
}

bool sbp_scan_integer(const char **at, int *out)
{
    char *end = NULL;
    long value = *at ? strtol(*at, &end, 10) : 0;
    if (!*at || end == *at || value < -1 || value > INT32_MAX)
        return false;
    *out = (int)value;
    *at = end;
    return true;
}

bool sbp_scan_name(const char **at, const char **out, sbp_arena *arena)
{
    const char *start = *at ? *at + strspn(*at, " `'\"*") : "";
    size_t length = strcspn(start, " `'\"*,;:()");
    while (length && start[length - 1] == '.')
        length--;
    if (!length || length > LONGEST_NAME)
        return false;
    char *name = sbp_print(arena, "%.*s", (int)length, start);
    bool is_text = sbp_is_utf8(name, length);
    for (char *c = name; *c; c++)
        if ((unsigned char)*c < ' ' || (!is_text && (unsigned char)*c > '~'))
            *c = '?';
    *out = name;
    *at = start + length;
    return true;
}

bool sbp_scan_shape(const char **at, sbp_shape *out)
{
    const char *next = *at;
    sbp_shape shape = {0};
    int extent = 0;
    if (!sbp_scan_word(&next, "(") && !sbp_scan_word(&next, "["))
        return false;
    while (shape.dims < SBP_MAX_DIMS && sbp_scan_integer(&next, &extent)) {
        shape.extent[shape.dims++] = extent;
        sbp_scan_word(&next, ",");
    }
    if ((!sbp_scan_word(&next, ")") && !sbp_scan_word(&next, "]")) ||
        sbp_shape_check(&shape, NULL) != SBP_OK)
        return false;
    *out = shape;
    *at = next;
    return true;
}

bool sbp_scan_mesh(const char **at, sbp_mesh *out)
{
    const char *next = *at;
    sbp_shape sizes;
    if (!sbp_scan_shape(&next, &sizes))
        return false;
    sbp_mesh mesh = {.axes = sizes.dims};
    for (int a = 0; a < mesh.axes; a++)
        mesh.size[a] = (int)sizes.extent[a];
    if (sbp_mesh_check(&mesh, NULL) != SBP_OK)
        return false;
    *out = mesh;
    *at = next;
    return true;
}

bool sbp_scan_layout(const char **at, sbp_layout *out)
{
    const char *next = *at;
    sbp_layout layout;
    if (!next || !sbp_layout_take(&next, &layout) || sbp_layout_dims(&layout) > SBP_MAX_DIMS ||
        sbp_layout_axes(&layout, SBP_PARTIAL_MAX) ||
        (isalnum((unsigned char)next[-1]) && (isalnum((unsigned char)*next) || *next == '_')))
        return false;
    *out = layout;
    *at = next;
    return true;
}

const char *sbp_scan_opening(const char *text, const char *close)
{
    int depth = 0;
    for (const char *at = close + 1; at > text; at--) {
        depth += (at[-1] == ')') - (at[-1] == '(');
        if (depth == 0)
            return at - 1;
    }
    return NULL;
}

/* "[[0, 1], [2, 3]]": the nesting gives the mesh. */
static bool scan_ranks(const char *at, sbp_placement *out, sbp_arena *arena)
{
    SBP_LIST(int) ranks = {0};
    sbp_map seen = {.arena = arena};
    int lists[SBP_MAX_AXES + 1] = {0}; /* at each depth */
    sbp_mesh mesh = {0};
    int depth = 0;
    do {
        int rank = 0;
        if (depth < SBP_MAX_AXES && sbp_scan_word(&at, "[")) {
            lists[depth++]++;
            mesh.axes = (int)sbp_max(mesh.axes, depth);
        } else if (depth && sbp_scan_word(&at, "]")) {
            depth--;
        } else if (depth && sbp_scan_integer(&at, &rank) && rank >= 0 && rank < SBP_MAX_DEVICES &&
                   !sbp_map_find(&seen, &rank, sizeof rank)) {
            *sbp_map_slot(&seen, &rank, sizeof rank) = out;
            *SBP_PUSH(arena, ranks) = rank;
        } else if (!depth || !sbp_scan_word(&at, ",")) {
            return false;
        }
    } while (depth);
    lists[mesh.axes] = ranks.count;
    for (int a = 0; a < mesh.axes; a++)
        mesh.size[a] = lists[a + 1] / lists[a];
    if (sbp_mesh_check(&mesh, NULL) != SBP_OK || sbp_mesh_devices(&mesh) != ranks.count)
        return false;
    *out = (sbp_placement){mesh, ranks.at};
    return true;
}

bool sbp_scan_placement(const char **at, sbp_logged_placement *out, sbp_arena *arena)
{
    const char *start = sbp_scan_after(*at, "placement(");
    const char *end = start;
    for (int depth = 1; depth; end++) {
        if (!end || *end < ' ' || *end > '~')
            return false;
        depth += (*end == '(') - (*end == ')');
    }
    *out = (sbp_logged_placement){
        .code = sbp_print(arena, "flow.placement(%.*s", (int)(end - start), start), .position = -1};
    const char *ranks = sbp_scan_after(out->code, "ranks=");
    const char *hierarchy = sbp_scan_after(out->code, "hierarchy=");
    if (!ranks || !scan_ranks(ranks, &out->placement, arena))
        sbp_scan_mesh(&hierarchy, &out->placement.mesh);
    *at = end;
    if (sbp_scan_word(&end, "(positional"))
        sbp_scan_integer(&end, &out->position);
    return true;
}
