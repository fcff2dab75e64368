/* The fields of OneFlow's errors that fit in a line. Each is found by its label, so what a version
 * adds between them does no harm. */
#include <string.h>

#include "diagnose/logs/oneflow/scan.h"

/* A position that a scanner may move. */
#define AT(position) (&(const char *){position})
#define AFTER(text, label) AT(sbp_scan_after(text, label))

/* A name may have run into the label that follows it, where a line was wrapped. */
static void scan_name_before(const char **out, const char *at, const char *label, sbp_arena *arena)
{
    const char *end = at ? strstr(at, label) : NULL;
    sbp_scan_name(AT(end ? sbp_print(arena, "%.*s", (int)(end - at), at) : at), out, arena);
}

static bool scan_too_small(sbp_incident *out, sbp_arena *arena, const char *text,
                           const char *phrase)
{
    bool is_whole = false;
    if (strncmp(phrase, "Expected", strlen("Expected")) == 0) {
        sbp_scan_integer(AFTER(phrase, "split axis ("), &out->dim);
        sbp_scan_shape(AFTER(phrase, "logical_shape:"), &out->shape);
        sbp_scan_placement(AT(phrase), &out->placement[0], arena);
        out->mesh = out->placement[0].placement.mesh;
        is_whole = sbp_scan_layout(AFTER(phrase, "nd_sbp:"), &out->layout[0]);
    } else {
        sbp_mesh line = {.axes = 1};
        scan_name_before(&out->op, sbp_scan_back(text, phrase, "op_name:"), "blob_name:", arena);
        scan_name_before(&out->tensor, sbp_scan_back(text, phrase, "blob_name:"), "shape:", arena);
        sbp_scan_shape(AT(sbp_scan_back(text, phrase, "shape:")), &out->shape);
        sbp_scan_layout(AFTER(phrase, "nd sbp:"), &out->layout[0]);
        sbp_scan_mesh(AFTER(phrase, "parallel_hierarchy:"), &out->mesh);
        if (sbp_scan_integer(AFTER(phrase, "parallel_num:"), &line.size[0]) &&
            sbp_mesh_check(&line, NULL) == SBP_OK)
            out->mesh = line;
        is_whole = sbp_scan_integer(AFTER(phrase, "at axis"), &out->dim) && out->mesh.axes;
    }
    if (out->dim >= SBP_MAX_DIMS)
        out->dim = -1;
    return is_whole;
}

static bool scan_no_route(sbp_incident *out, sbp_arena *arena, const char *phrase)
{
    const char *at = phrase;
    if (sbp_scan_word(&at, "Boxing does not support")) {
        if (sbp_scan_word(&at, "a hierarchy")) {
            out->kind = SBP_INCIDENT_DEEP_MESH;
            return true;
        }
        return sbp_scan_layout(&at, &out->layout[0]) &&
               sbp_scan_layout(AFTER(at, "->"), &out->layout[1]);
    }
    sbp_scan_layout(AFTER(phrase, "from_nd_sbp:"), &out->layout[0]);
    sbp_scan_layout(AFTER(phrase, "to_nd_sbp:"), &out->layout[1]);
    sbp_scan_placement(AFTER(phrase, "from_placement:"), &out->placement[0], arena);
    out->mesh = out->placement[0].placement.mesh;
    return sbp_scan_placement(AFTER(phrase, "to_placement:"), &out->placement[1], arena);
}

static bool scan_reshape(sbp_incident *out, sbp_arena *arena, const char *phrase)
{
    scan_name_before(&out->op, sbp_scan_after(phrase, "op_name:"), "input shape", arena);
    sbp_scan_shape(AFTER(phrase, "input shape is :"), &out->local[0]);
    sbp_scan_shape(AFTER(phrase, "output shape is :"), &out->local[1]);
    const char *at = sbp_scan_after(phrase, "logical shape is");
    sbp_scan_word(&at, ":");
    return sbp_scan_shape(&at, &out->shape);
}

bool sbp_scan_sibling(sbp_incident *out, sbp_arena *arena, const char *text, const char *phrase)
{
    const char *at = phrase;
    switch (out->kind) {
    case SBP_INCIDENT_BARE_CHECK:
        at = sbp_scan_after(phrase, "op_name");
        sbp_scan_word(&at, ":");
        return sbp_scan_name(&at, &out->op, arena);
    case SBP_INCIDENT_FILTERED:
        if (sbp_scan_word(&at, "Empty sbp signature after filtering for"))
            return sbp_scan_name(&at, &out->op, arena);
        at = sbp_scan_back(text, phrase > text ? phrase - 1 : text, " ");
        if (!at)
            at = text;
        return at == phrase || sbp_scan_name(&at, &out->op, arena);
    case SBP_INCIDENT_TOO_SMALL:
        return scan_too_small(out, arena, text, phrase);
    case SBP_INCIDENT_NO_ROUTE:
        return scan_no_route(out, arena, phrase);
    case SBP_INCIDENT_TWO_PLACEMENTS:
        return sbp_scan_placement(&at, &out->placement[0], arena) &&
               sbp_scan_placement(&at, &out->placement[1], arena);
    case SBP_INCIDENT_IN_PLACE:
        at = sbp_scan_after(phrase, "non-inplace.");
        return sbp_scan_layout(&at, &out->layout[0]) &&
               sbp_scan_layout(AFTER(at, "vs"), &out->layout[1]);
    case SBP_INCIDENT_RESHAPE:
        return scan_reshape(out, arena, phrase);
    case SBP_INCIDENT_LOCAL_SHAPE:
        at = sbp_scan_after(phrase, "op name");
        if (!sbp_scan_word(&at, "Python Stack")) /* some versions print the caller there */
            sbp_scan_name(&at, &out->op, arena);
        return out->local[0].dims >= 0;
    default:
        return true;
    }
}
