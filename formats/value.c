#include "formats/value.h"

#include <string.h>

#include "libsbp/text.h"

const sbp_value *sbp_value_get(const sbp_value *map, const char *key)
{
    static const sbp_value absent = {.text = ""};
    for (int i = 0; map->kind == SBP_VALUE_MAP && i < map->members.count; i++)
        if (strcmp(map->members.at[i].key, key) == 0)
            return map->members.at[i].value;
    return &absent;
}

const char *sbp_value_flat(sbp_arena *arena, const sbp_value *value)
{
    if (value->kind != SBP_VALUE_LIST)
        return value->kind == SBP_VALUE_MAP ? "{...}" : value->text;
    sbp_text text = {0};
    for (int i = 0; i < value->members.count; i++) {
        const sbp_value *item = value->members.at[i].value;
        sbp_text_add(&text, "%s%s", i ? ", " : "",
                     item->kind == SBP_VALUE_SCALAR ? item->text : "...");
    }
    return sbp_print(arena, "[%s]", text.text);
}

const char *sbp_where(sbp_arena *arena, const char *name, int line)
{
    return line ? sbp_print(arena, "%s:%d", name, line) : name;
}
