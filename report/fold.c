#include "report/fold.h"

#include <string.h>

#include "libsbp/base/map.h"

typedef struct {
    const void *label; /* of the first name that the glob matches */
    int matches;
    bool mixed;
} coverage;

enum { LONGEST_SUFFIX = 5, FORMS = 2 * LONGEST_SUFFIX };

/* Glob number `form` of a name, shortest first; NULL if the name has too few parts. */
static const char *glob_of(sbp_arena *arena, const char *name, int form)
{
    const char *first_dot = strchr(name, '.');
    const char *suffix = name + strlen(name);
    for (int parts = form / 2 + 1; parts > 0 && suffix > name;)
        parts -= *--suffix == '.';
    if (*suffix != '.' || (form % 2 && suffix == first_dot))
        return NULL;
    return sbp_print(arena, "%.*s*%s", form % 2 ? (int)(first_dot + 1 - name) : 0, name, suffix);
}

const char **sbp_fold_names(sbp_arena *arena, const char *const *names, const void *const *labels,
                            int count)
{
    sbp_map globs = {.arena = arena};
    for (int i = 0; i < count; i++)
        for (int form = 0; form < FORMS; form++) {
            const char *glob = glob_of(arena, names[i], form);
            if (!glob)
                continue;
            void **slot = sbp_name_slot(&globs, glob);
            if (!*slot)
                *slot = sbp_copy(arena, &(coverage){.label = labels[i]}, sizeof(coverage));
            coverage *c = *slot;
            c->matches++;
            c->mixed |= c->label != labels[i];
        }
    const char **folded = SBP_NEW(arena, const char *, count);
    for (int i = 0; i < count; i++) {
        folded[i] = names[i];
        for (int form = 0; form < FORMS; form++) {
            const char *glob = glob_of(arena, names[i], form);
            const coverage *c = glob ? sbp_name_find(&globs, glob) : NULL;
            if (c && !c->mixed) {
                folded[i] = c->matches > 1 || strlen(glob) + 8 < strlen(names[i]) ? glob : names[i];
                break;
            }
        }
    }
    return folded;
}
