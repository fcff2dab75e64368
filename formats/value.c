#include "formats/value.h"

#include <string.h>

#include "libsbp/base/text.h"

const char *sbp_paste_advice(sbp_bytes text, size_t line)
{
    static const char *const marks[][2] = {
        {"```", "remove the Markdown fence (```)"},
        {"\xc2\xa0", "replace the no-break space on this line or the one above with a plain space"},
        {"\xe2\x80\x9c", "replace the curly quotes with plain ones"}};
    size_t current = 1;
    for (size_t i = 0; i < text.size && current <= line; current += text.data[i++] == '\n')
        for (int m = 0; m < SBP_COUNT(marks) && current + 1 >= line; m++)
            if (sbp_bytes_begin((sbp_bytes){text.data + i, text.size - i}, marks[m][0]))
                return marks[m][1];
    return NULL;
}

const sbp_value *sbp_value_get(const sbp_value *map, const char *key)
{
    static const sbp_value absent = {.text = ""};
    for (int i = 0; map->kind == SBP_VALUE_MAP && i < map->members.count; i++)
        if (strcmp(map->members.at[i].key, key) == 0)
            return map->members.at[i].value;
    return &absent;
}

bool sbp_value_is(const sbp_value *map, const char *key, const char *text)
{
    return strcmp(sbp_value_get(map, key)->text, text) == 0;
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
