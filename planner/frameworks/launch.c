#include "planner/frameworks/launch.h"

#include <inttypes.h>

void sbp_launch_add(sbp_launch *l, const char *name, const char *value)
{
    *SBP_PUSH(l->arena, l->flags) = (sbp_launch_flag){name, value};
}

void sbp_launch_add_if(sbp_launch *l, bool condition, const char *name)
{
    if (condition)
        sbp_launch_add(l, name, NULL);
}

void sbp_launch_add_count(sbp_launch *l, const char *name, int64_t count)
{
    sbp_launch_add(l, name, sbp_print(l->arena, "%" PRId64, count));
}

void sbp_launch_add_number(sbp_launch *l, const char *name, double number)
{
    sbp_launch_add(l, name, sbp_print(l->arena, "%s", sbp_number_text(number).text));
}
