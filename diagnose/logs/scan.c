#include "diagnose/logs/scan.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "libsbp/base/map.h"

enum { LONGEST_NAME = 1024, LONGEST_IDENTIFIER = 128, MOST_NAMED_AXES = 32 };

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

bool sbp_has_any(const char *text, const char *const *words)
{
    for (; *words; words++)
        if (strstr(text, *words))
            return true;
    return false;
}

bool sbp_scan_word(const char **at, const char *word)
{
    const char *next = *at ? past_label(*at + strspn(*at, " "), word) : NULL;
    if (next)
        *at = next;
    return next != NULL;
}

bool sbp_scan_size(const char **at, int64_t *out)
{
    char *end = NULL;
    int64_t value = *at ? strtoll(*at, &end, 10) : 0;
    if (!*at || end == *at || value < -1 || value > SBP_MAX_ELEMENTS)
        return false;
    *out = value;
    *at = end;
    return true;
}

bool sbp_scan_integer(const char **at, int *out)
{
    const char *next = *at;
    int64_t value = 0;
    if (!sbp_scan_size(&next, &value) || value > INT32_MAX)
        return false;
    *out = (int)value;
    *at = next;
    return true;
}

bool sbp_scan_digits(const char **at, const char **out, sbp_arena *arena)
{
    int64_t value = 0;
    if (!sbp_scan_size(at, &value))
        return false;
    *out = sbp_digits(arena, value);
    return true;
}

const char *sbp_digits(sbp_arena *arena, int64_t number)
{
    return sbp_print(arena, "%" PRId64, number);
}

void sbp_make_printable(char *text)
{
    bool is_text = sbp_is_utf8(text, strlen(text));
    for (char *c = text; *c; c++)
        if ((unsigned char)*c < ' ' || *c == '\x7f' || (!is_text && (unsigned char)*c > '~'))
            *c = '?';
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
    sbp_make_printable(name);
    *out = name;
    *at = start + length;
    return true;
}

bool sbp_is_identifier_part(char c)
{
    return (isascii(c) && isalnum((unsigned char)c)) || c == '_' || c == '.';
}

bool sbp_scan_identifier(const char **at, const char **out, sbp_arena *arena)
{
    const char *start = *at ? *at + strspn(*at, " ") : "";
    bool is_quoted = *start && strchr("'\"`", *start);
    const char *end = start + is_quoted;
    while (sbp_is_identifier_part(*end) || (is_quoted && *end == '-'))
        end++;
    while (!is_quoted && end > start && end[-1] == '.')
        end--;
    int64_t length = end - start - is_quoted;
    if (!length || length > LONGEST_IDENTIFIER || (is_quoted && *end != *start))
        return false;
    *out = sbp_print(arena, "%.*s", (int)length, start + is_quoted);
    *at = end + is_quoted;
    return true;
}

const char *sbp_scan_word_before(const char *text, const char *end)
{
    while (end > text && (end[-1] == ' ' || end[-1] == ':'))
        end--;
    while (end > text && sbp_is_identifier_part(end[-1]))
        end--;
    return end;
}

bool sbp_scan_op_before(sbp_incident *out, const sbp_message *m)
{
    const char *start = sbp_scan_word_before(m->text, m->phrase);
    const char *name = sbp_print(m->arena, "%.*s", (int)(m->phrase - start), start);
    return sbp_scan_identifier(&name, &out->op, m->arena);
}

const char *sbp_scan_before(const sbp_message *m, const char *label)
{
    return sbp_scan_back(m->before, m->before + strlen(m->before), label);
}

const char *sbp_scan_last_frame(const sbp_message *m)
{
    return sbp_scan_before(m, "File \"");
}

bool sbp_scan_dim(const char *at, sbp_incident *out)
{
    int dim = -1;
    if (!sbp_scan_integer(&at, &dim) || dim >= SBP_MAX_DIMS)
        return false;
    out->dim = dim;
    return true;
}

bool sbp_scan_dtype(const char **at, const sbp_dtype **out)
{
    static const sbp_dtype of_size[] = {SBP_BYTES, SBP_BF16, SBP_FP32, SBP_INT64};
    const char *start = *at ? *at + strspn(*at, " ") : "";
    const char *end = start;
    while (isalnum((unsigned char)*end) || *end == '_')
        end++;
    if (end == start || *end != '[')
        return false;
    const char *digits = start + strcspn(start, "0123456789[");
    long bits = strtol(digits, NULL, 10);
    *out = &of_size[(bits > 8) + (bits > 16) + (bits > 32)];
    *at = end;
    return true;
}

bool sbp_scan_extents(const char **at, sbp_shape *out)
{
    const char *next = *at;
    sbp_shape shape = {0};
    if (!sbp_scan_word(&next, "(") && !sbp_scan_word(&next, "["))
        return false;
    while (shape.dims < SBP_MAX_DIMS && sbp_scan_size(&next, &shape.extent[shape.dims])) {
        shape.dims++;
        sbp_scan_word(&next, ",");
    }
    sbp_shape filled = shape;
    for (int d = 0; d < shape.dims; d++)
        filled.extent[d] = shape.extent[d] < 0 ? 1 : shape.extent[d];
    if ((!sbp_scan_word(&next, ")") && !sbp_scan_word(&next, "]")) ||
        sbp_shape_check(&filled, NULL) != SBP_OK)
        return false;
    *out = shape;
    *at = next;
    return true;
}

bool sbp_scan_shape(const char **at, sbp_shape *out)
{
    const char *next = *at;
    sbp_shape shape;
    if (!sbp_scan_extents(&next, &shape) || sbp_shape_check(&shape, NULL) != SBP_OK)
        return false;
    *out = shape;
    *at = next;
    return true;
}

bool sbp_scan_target(const char **at, const sbp_shape *input, sbp_shape *out)
{
    sbp_shape shape;
    if (input->dims < 0 || !sbp_scan_extents(at, &shape))
        return false;
    int64_t rest = sbp_shape_elements(input);
    for (int d = 0; d < shape.dims; d++)
        rest /= sbp_max(1, shape.extent[d]);
    for (int d = 0; d < shape.dims; d++)
        if (shape.extent[d] < 0)
            shape.extent[d] = rest;
    if (sbp_shape_check(&shape, NULL) != SBP_OK ||
        sbp_shape_elements(&shape) != sbp_shape_elements(input))
        return false;
    *out = shape;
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
        mesh.size[a] = (int)sbp_min(sizes.extent[a], INT32_MAX);
    if (sbp_mesh_check(&mesh, NULL) != SBP_OK)
        return false;
    *out = mesh;
    *at = next;
    return true;
}

bool sbp_scan_named_mesh(const char **at, sbp_incident *out, sbp_arena *arena)
{
    const char *next = *at;
    const char *listed[MOST_NAMED_AXES];
    int sizes[MOST_NAMED_AXES];
    int count = 0;
    for (const char *entry = next; count < MOST_NAMED_AXES; sbp_scan_word(&entry, ",")) {
        if (!sbp_scan_identifier(&entry, &listed[count], arena) ||
            !(sbp_scan_word(&entry, "=") || sbp_scan_word(&entry, ":")) ||
            !sbp_scan_integer(&entry, &sizes[count]))
            break;
        count++;
        next = entry;
    }
    const char *names[SBP_MAX_AXES] = {0};
    const char *idle = NULL;
    sbp_mesh mesh = {0};
    for (int a = 0; a < count; a++) {
        if (count > SBP_MAX_AXES && sizes[a] == 1) {
            idle = sbp_print(arena, "%s%s ", idle ? idle : " ", listed[a]);
        } else if (mesh.axes == SBP_MAX_AXES) {
            return false;
        } else {
            names[mesh.axes] = listed[a];
            mesh.size[mesh.axes++] = sizes[a];
        }
    }
    if (sbp_mesh_check(&mesh, NULL) != SBP_OK)
        return false;
    out->mesh = mesh;
    out->idle_axes = idle;
    memcpy((void *)out->axis_name, (const void *)names, sizeof names);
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

bool sbp_scan_ranks(const char *at, sbp_placement *out, sbp_arena *arena)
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
