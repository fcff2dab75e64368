/* What the user should know about input that was accepted. */
#ifndef SBP_LIBSBP_BASE_WARNINGS_H
#define SBP_LIBSBP_BASE_WARNINGS_H

#include "libsbp/base/text.h"

typedef struct {
    sbp_arena *arena;
    sbp_words lines;
    const char *text; /* the same, each with its newline */
} sbp_warnings;

static inline sbp_warnings sbp_warnings_in(sbp_arena *arena)
{
    return (sbp_warnings){.arena = arena, .text = ""};
}

void sbp_warn(sbp_warnings *warnings, const char *format, ...) SBP_PRINTF(2);
void sbp_warn_of_all(sbp_warnings *warnings, sbp_words lines);

#endif
