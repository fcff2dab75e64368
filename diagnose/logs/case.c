#include "diagnose/logs/case.h"

#include <string.h>

void sbp_case_note(sbp_case *c, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const char *note = sbp_vprint(c->arena, format, args);
    va_end(args);
    for (int i = 0; i < c->finding->notes.count; i++)
        if (strcmp(c->finding->notes.at[i], note) == 0)
            return;
    *SBP_PUSH(c->arena, c->finding->notes) = note;
}

void sbp_case_cause(sbp_case *c, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    c->finding->cause = sbp_vprint(c->arena, format, args);
    va_end(args);
}

sbp_fix *sbp_case_fix(sbp_case *c, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const char *text = sbp_vprint(c->arena, format, args);
    va_end(args);
    sbp_fix *fix = SBP_PUSH(c->arena, c->finding->fixes);
    *fix = (sbp_fix){.text = text, .traffic_bytes = -1};
    return fix;
}

void sbp_case_ask(sbp_case *c, const char *what)
{
    const sbp_mismatch *mismatch = &c->incident->mismatch;
    const char *flags = c->mesh.axes ? "" : "--mesh";
    const char *names = "";
    for (int i = 0; i < mismatch->inputs.count; i++)
        names = sbp_join(c->scratch, names, ", ", mismatch->inputs.at[i].name);
    if (!c->shapes)
        flags = sbp_join(c->scratch, flags, " and ",
                         mismatch->inputs.count > 1 && !c->has_one_shape
                             ? sbp_print(c->scratch, "a --shape for each of %s", names)
                             : "--shape");
    if (*flags)
        sbp_case_note(c, "the log lacks %s: give %s %s",
                      c->shapes      ? "the mesh"
                      : c->mesh.axes ? "the shapes"
                                     : "the mesh and the shapes",
                      flags, what);
}

bool sbp_case_differs(const sbp_case *c, const sbp_layout *a, const sbp_layout *b, int axis)
{
    return a->on[axis] != b->on[axis] && (c->mesh.axes != a->axes || c->mesh.size[axis] > 1);
}
