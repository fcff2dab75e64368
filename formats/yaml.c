/* YAML, through libyaml's events. */
#include <string.h>
#include <yaml.h>

#include "formats/encoding.h"
#include "formats/value.h"
#include "libsbp/base/map.h"

enum { MOST_TEXT_BYTES = 4 * SBP_MOST_CONFIG_BYTES, MOST_DIRECTIVES = 64 };

/* Of a tree, with each alias in it written out. */
typedef struct {
    int64_t values, text_bytes;
    int depth;
} extent;

typedef struct {
    const sbp_value *value; /* NULL until it is complete */
    extent size;
} anchor;

typedef struct {
    sbp_arena *arena, *scratch;
    const char *name;
    sbp_bytes text;
    yaml_parser_t parser;
    yaml_event_t event; /* the current one */
    bool is_at_key;
    sbp_map anchors;
    extent read; /* so far; the depth is the greatest inside the value that is being read */
} yaml_reader;

static void close_reader(void *resource)
{
    yaml_reader *r = resource;
    yaml_event_delete(&r->event);
    yaml_parser_delete(&r->parser);
}

static const char quote_globs[] =
    "a glob that starts with * must be in quotes, as in \"*.q.weight\"";

static const char *advice(const yaml_parser_t *parser)
{
    const char *context = parser->context ? parser->context : "";
    if (parser->error == YAML_READER_ERROR)
        return "save the file as UTF-8 text";
    if (strstr(context, "alias"))
        return quote_globs;
    if (strstr(parser->problem, "tab") || strstr(parser->problem, "cannot start any token"))
        return "indent with spaces, not tabs, and quote a value that starts with @, ` or %";
    if (strstr(context, "flow") || strstr(context, "quoted"))
        return "close every bracket and quote";
    return "check the indentation, and that each key has a colon and a space after it";
}

static sbp_status advance(yaml_reader *r, sbp_error *err)
{
    const yaml_parser_t *parser = &r->parser;
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event))
        return SBP_OK;
    if (parser->error == YAML_MEMORY_ERROR || !parser->problem)
        return SBP_OUT_OF_MEMORY(err);
    /* What was opened and never closed is the fault, and not where that was noticed. */
    bool unclosed = parser->context && !strstr(parser->context, "block");
    size_t line = (unclosed ? parser->context_mark : parser->problem_mark).line;
    if (parser->error == YAML_READER_ERROR)
        line += sbp_line_at(r->text, parser->problem_offset) - 1;
    const char *pasted = sbp_paste_advice(r->text, line + 1);
    return SBP_BAD_INPUT(err, "%s:%zu: not valid YAML: %s; %s", r->name, line + 1, parser->problem,
                         pasted ? pasted : advice(parser));
}

static int line_of(const yaml_reader *r)
{
    return (int)r->event.start_mark.line + 1;
}

/* Neither quotes nor a tag say that it is text. */
static bool is_plain(const yaml_event_t *event)
{
    if (event->type != YAML_SCALAR_EVENT)
        return false;
    const char *tag = (const char *)event->data.scalar.tag;
    return tag ? strcmp(tag, YAML_STR_TAG) != 0 && strcmp(tag, "!") != 0
               : event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static sbp_status read_value(const sbp_value **out, yaml_reader *r, int depth, sbp_error *err);

/* Adds the members of a map to `map`. One whose key is there already takes that place. Of a list of
 * maps, the first has the last word. */
static sbp_status overlay(sbp_value *map, sbp_map *places, const sbp_member *from, yaml_reader *r,
                          sbp_error *err)
{
    const sbp_value *source = from->value;
    if (source->kind != SBP_VALUE_MAP && source->kind != SBP_VALUE_LIST)
        return SBP_BAD_INPUT(err, "%s:%d: << takes a map, or a list of maps", r->name, from->line);
    for (int i = source->members.count - 1; i >= 0 && source->kind == SBP_VALUE_LIST; i--)
        SBP_TRY(overlay(map, places, &source->members.at[i], r, err));
    for (int i = 0; i < source->members.count && source->kind == SBP_VALUE_MAP; i++) {
        const sbp_member *member = &source->members.at[i];
        void **place = sbp_name_slot(places, member->key);
        if (*place) {
            map->members.at[*(int *)*place] = *member;
        } else {
            *place = sbp_copy(r->scratch, &map->members.count, sizeof(int));
            *SBP_PUSH(r->arena, map->members) = *member;
        }
    }
    return SBP_OK;
}

/* What `<<: *other` brings in goes first, since later pins override earlier ones. */
static sbp_status merge(sbp_value *map, const sbp_member *other, yaml_reader *r, sbp_error *err)
{
    const sbp_value own = *map;
    sbp_map places = {.arena = r->scratch};
    *map = (sbp_value){.kind = SBP_VALUE_MAP, .text = ""};
    SBP_TRY(overlay(map, &places, other, r, err));
    return overlay(map, &places, &(sbp_member){.value = &own}, r, err);
}

static sbp_status read_map(sbp_value *map, yaml_reader *r, int depth, sbp_error *err)
{
    sbp_map keys = {.arena = r->scratch};
    const sbp_member *merged = NULL;
    for (;;) {
        SBP_TRY(advance(r, err));
        if (r->event.type == YAML_MAPPING_END_EVENT)
            break;
        sbp_member member = {.line = line_of(r)};
        const sbp_value *key = NULL;
        bool may_merge = is_plain(&r->event);
        r->is_at_key = true;
        SBP_TRY(read_value(&key, r, depth, err));
        r->is_at_key = false;
        if (key->kind != SBP_VALUE_SCALAR)
            return SBP_BAD_INPUT(err, "%s:%d: a key must be plain text; put it in quotes", r->name,
                                 member.line);
        member.key = key->text;
        void **earlier = sbp_name_slot(&keys, member.key);
        if (*earlier)
            return SBP_BAD_INPUT(err, "%s:%d: %s is given twice, first on line %d; keep one",
                                 r->name, member.line, member.key,
                                 ((const sbp_member *)*earlier)->line);
        SBP_TRY(advance(r, err));
        SBP_TRY(read_value(&member.value, r, depth, err));
        *earlier = sbp_copy(r->scratch, &member, sizeof member);
        if (may_merge && strcmp(member.key, "<<") == 0)
            merged = *earlier;
        else
            *SBP_PUSH(r->arena, map->members) = member;
    }
    return merged ? merge(map, merged, r, err) : SBP_OK;
}

static sbp_status read_list(sbp_value *list, yaml_reader *r, int depth, sbp_error *err)
{
    for (;;) {
        SBP_TRY(advance(r, err));
        if (r->event.type == YAML_SEQUENCE_END_EVENT)
            return SBP_OK;
        sbp_member member = {.line = line_of(r)};
        SBP_TRY(read_value(&member.value, r, depth, err));
        *SBP_PUSH(r->arena, list->members) = member;
    }
}

/* As 010 is, and 007 and 09 are not. */
static bool is_octal_or_decimal(const char *text)
{
    const char *digits = text + (*text == '-' || *text == '+');
    return *digits == '0' && !digits[strspn(digits, "01234567_")] &&
           strlen(digits + strspn(digits, "0_")) > 1;
}

static sbp_status read_scalar(sbp_value *value, const yaml_reader *r, sbp_error *err)
{
    static const char *const nulls[] = {"", "~", "null", "Null", "NULL"};
    const char *text = (const char *)r->event.data.scalar.value;
    if (strlen(text) != r->event.data.scalar.length)
        return SBP_BAD_INPUT(err, "%s:%d: this value holds a NUL character; remove it", r->name,
                             line_of(r));
    if (!r->is_at_key && is_plain(&r->event) && is_octal_or_decimal(text))
        return SBP_BAD_INPUT(
            err, "%s:%d: some YAML readers take %s as octal; remove its leading zero, or quote it",
            r->name, line_of(r), text);
    for (int i = 0; i < SBP_COUNT(nulls); i++)
        if (is_plain(&r->event) && strcmp(text, nulls[i]) == 0)
            return SBP_OK;
    value->kind = SBP_VALUE_SCALAR;
    value->text = sbp_print(r->arena, "%s", text);
    return SBP_OK;
}

static sbp_status count(yaml_reader *r, extent more, int depth, sbp_error *err)
{
    r->read.values += more.values;
    r->read.text_bytes += more.text_bytes;
    if (depth + more.depth > r->read.depth)
        r->read.depth = depth + more.depth;
    if (r->read.depth > SBP_DEEPEST_VALUE)
        return SBP_BAD_INPUT(err, "%s:%d: nested more than %d deep", r->name, line_of(r),
                             SBP_DEEPEST_VALUE);
    if (r->read.values > SBP_MOST_VALUES || r->read.text_bytes > MOST_TEXT_BYTES)
        return SBP_BAD_INPUT(
            err, "%s:%d: with its aliases written out, the file has more than %d values or %d MiB",
            r->name, line_of(r), SBP_MOST_VALUES, MOST_TEXT_BYTES >> 20);
    return SBP_OK;
}

/* A value cannot hold itself, so the tree has no cycles. */
static sbp_status read_alias(const sbp_value **out, yaml_reader *r, int depth, sbp_error *err)
{
    const char *name = (const char *)r->event.data.alias.anchor;
    const anchor *found = sbp_name_find(&r->anchors, name);
    if (!found)
        return SBP_BAD_INPUT(err, "%s:%d: *%s names no earlier anchor; %s", r->name, line_of(r),
                             name, quote_globs);
    if (!found->value)
        return SBP_BAD_INPUT(err, "%s:%d: *%s lies inside its own anchor", r->name, line_of(r),
                             name);
    *out = found->value;
    return count(r, found->size, depth, err);
}

static sbp_status read_value(const sbp_value **out, yaml_reader *r, int depth, sbp_error *err)
{
    const yaml_event_t *event = &r->event;
    if (event->type == YAML_ALIAS_EVENT)
        return read_alias(out, r, depth, err);
    bool is_scalar = event->type == YAML_SCALAR_EVENT;
    bool is_map = event->type == YAML_MAPPING_START_EVENT;
    const char *name = (const char *)(is_scalar ? event->data.scalar.anchor
                                      : is_map  ? event->data.mapping_start.anchor
                                                : event->data.sequence_start.anchor);
    const char *tag = (const char *)(is_scalar ? event->data.scalar.tag
                                     : is_map  ? event->data.mapping_start.tag
                                               : event->data.sequence_start.tag);
    if (tag && tag[0] == '!' && tag[1])
        return SBP_BAD_INPUT(err, "%s:%d: the tag %s is another program's; write out its value",
                             r->name, line_of(r), tag);
    anchor *own = name ? SBP_NEW(r->scratch, anchor, 1) : &(anchor){0};
    if (name)
        *sbp_name_slot(&r->anchors, name) = own;
    const extent before = r->read;
    int64_t text_bytes = is_scalar ? (int64_t)event->data.scalar.length : 0;
    r->read.depth = 0;
    SBP_TRY(count(r, (extent){.values = 1, .text_bytes = text_bytes}, depth, err));
    sbp_value *value = SBP_NEW(r->arena, sbp_value, 1);
    *value = (sbp_value){.kind = is_scalar ? SBP_VALUE_NULL
                                 : is_map  ? SBP_VALUE_MAP
                                           : SBP_VALUE_LIST,
                         .text = ""};
    SBP_TRY(is_scalar ? read_scalar(value, r, err)
            : is_map  ? read_map(value, r, depth + 1, err)
                      : read_list(value, r, depth + 1, err));
    *own = (anchor){value,
                    {.values = r->read.values - before.values,
                     .text_bytes = r->read.text_bytes - before.text_bytes,
                     .depth = r->read.depth - depth}};
    *out = value;
    return count(r, (extent){0}, before.depth, err);
}

static sbp_status read_stream(const sbp_value **out, yaml_reader *r, sbp_error *err)
{
    *out = sbp_copy(r->arena, &(sbp_value){.text = ""}, sizeof(sbp_value));
    while (r->event.type != YAML_STREAM_END_EVENT) {
        bool starts = r->event.type == YAML_DOCUMENT_START_EVENT;
        SBP_TRY(advance(r, err));
        if (!starts)
            continue;
        const sbp_value *document = NULL;
        int line = line_of(r);
        SBP_TRY(read_value(&document, r, 0, err));
        if (document->kind != SBP_VALUE_NULL && (*out)->kind != SBP_VALUE_NULL)
            return SBP_BAD_INPUT(
                err, "%s:%d: a second YAML document starts here; remove the --- above it", r->name,
                line);
        if (document->kind != SBP_VALUE_NULL)
            *out = document;
    }
    return SBP_OK;
}

/* libyaml compares each with all before it. */
static sbp_status check_directives(sbp_bytes text, const char *name, sbp_error *err)
{
    int count = 0;
    for (size_t i = 0; i + 4 <= text.size; i++)
        count += memcmp(text.data + i, "%TAG", 4) == 0;
    if (count <= MOST_DIRECTIVES)
        return SBP_OK;
    return SBP_BAD_INPUT(err, "%s has more than %d %%TAG lines; sbp needs none", name,
                         MOST_DIRECTIVES);
}

sbp_status sbp_yaml_parse(const sbp_value **out, sbp_arena *arena, sbp_bytes text, const char *name,
                          sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    SBP_TRY(sbp_text_decode(&text, scratch, name, err));
    SBP_TRY(check_directives(text, name, err));
    yaml_reader *r = SBP_NEW(scratch, yaml_reader, 1);
    *r = (yaml_reader){
        .arena = arena, .scratch = scratch, .name = name, .text = text, .anchors.arena = scratch};
    if (!yaml_parser_initialize(&r->parser))
        return SBP_OUT_OF_MEMORY(err);
    sbp_arena_defer(scratch, close_reader, r);
    yaml_parser_set_input_string(&r->parser, (const unsigned char *)text.data, text.size);
    sbp_status status = read_stream(out, r, err);
    sbp_arena_free(scratch);
    return status;
}
