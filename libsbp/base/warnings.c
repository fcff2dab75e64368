#include "libsbp/base/warnings.h"

void sbp_warn(sbp_warnings *warnings, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const char *line = sbp_vprint(warnings->arena, format, args);
    va_end(args);
    *SBP_PUSH(warnings->arena, warnings->lines) = line;
    warnings->text = sbp_print(warnings->arena, "%s%s\n", warnings->text, line);
}

void sbp_warn_of_all(sbp_warnings *warnings, sbp_words lines)
{
    for (int i = 0; i < lines.count; i++)
        sbp_warn(warnings, "%s", lines.at[i]);
}
