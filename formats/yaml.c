/* YAML, through libyaml's events. */
#include <string.h>
#include <yaml.h>

#include "formats/value.h"
#include "libsbp/map.h"

enum { DEEPEST = 64, MOST_MERGED = 1 << 16 };

typedef struct {
    sbp_arena *arena, *scratch;
    const char *name;
    sbp_bytes text;
    yaml_parser_t parser;
    yaml_event_t event; /* the current one */
    sbp_map anchors;
    int merged; /* members that merge keys have copied */
} reader;

static void close_reader(void *resource)
{
    reader *r = resource;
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

static sbp_status advance(reader *r, sbp_error *err)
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
    for (size_t i = 0;
         parser->error == YAML_READER_ERROR && i < parser->problem_offset && i < r->text.size; i++)
        line += r->text.data[i] == '\n';
    const char *pasted = sbp_paste_advice(r->text, line + 1);
    return SBP_BAD_INPUT(err, "%s:%zu: not valid YAML: %s; %s", r->name, line + 1, parser->problem,
                         pasted ? pasted : advice(parser));
}

static int line_of(const reader *r)
{
    return (int)r->event.start_mark.line + 1;
}

static sbp_status read_value(const sbp_value **out, reader *r, int depth, sbp_error *err);

/* `<<: *other` brings in the keys that this map does not have itself. */
static sbp_status merge(sbp_value *map, sbp_map *keys, const sbp_member *from, reader *r,
                        sbp_error *err)
{
    const sbp_value *source = from->value;
    for (int i = 0; i < source->members.count; i++) {
        const sbp_member *member = &source->members.at[i];
        if (++r->merged > MOST_MERGED)
            return SBP_BAD_INPUT(err, "%s:%d: merge keys expand to more than %d entries", r->name,
                                 from->line, MOST_MERGED);
        if (source->kind == SBP_VALUE_LIST) {
            SBP_TRY(merge(map, keys, member, r, err));
        } else if (!sbp_map_find(keys, member->key, strlen(member->key))) {
            *sbp_map_slot(keys, member->key, strlen(member->key)) = (void *)member;
            *SBP_PUSH(r->arena, map->members) = *member;
        }
    }
    if (source->kind != SBP_VALUE_MAP && source->kind != SBP_VALUE_LIST)
        return SBP_BAD_INPUT(err, "%s:%d: << takes a map, or a list of maps", r->name, from->line);
    return SBP_OK;
}

static sbp_status read_map(sbp_value *map, reader *r, int depth, sbp_error *err)
{
    sbp_map keys = {.arena = r->scratch};
    for (;;) {
        SBP_TRY(advance(r, err));
        if (r->event.type == YAML_MAPPING_END_EVENT)
            break;
        sbp_member member = {.line = line_of(r)};
        const sbp_value *key = NULL;
        SBP_TRY(read_value(&key, r, depth, err));
        if (key->kind != SBP_VALUE_SCALAR)
            return SBP_BAD_INPUT(err, "%s:%d: a key must be plain text; put it in quotes", r->name,
                                 member.line);
        member.key = key->text;
        void **earlier = sbp_map_slot(&keys, member.key, strlen(member.key));
        if (*earlier)
            return SBP_BAD_INPUT(err, "%s:%d: %s is given twice, first on line %d; keep one",
                                 r->name, member.line, member.key,
                                 ((const sbp_member *)*earlier)->line);
        SBP_TRY(advance(r, err));
        SBP_TRY(read_value(&member.value, r, depth, err));
        *earlier = sbp_copy(r->scratch, &member, sizeof member);
        if (strcmp(member.key, "<<") != 0)
            *SBP_PUSH(r->arena, map->members) = member;
    }
    const sbp_member *merged = sbp_map_find(&keys, "<<", 2);
    return merged ? merge(map, &keys, merged, r, err) : SBP_OK;
}

static sbp_status read_list(sbp_value *list, reader *r, int depth, sbp_error *err)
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

static sbp_status read_scalar(sbp_value *value, const reader *r, sbp_error *err)
{
    static const char *const nulls[] = {"", "~", "null", "Null", "NULL"};
    const char *text = (const char *)r->event.data.scalar.value;
    if (strlen(text) != r->event.data.scalar.length)
        return SBP_BAD_INPUT(err, "%s:%d: this value holds a NUL character; remove it", r->name,
                             line_of(r));
    for (int i = 0; i < SBP_COUNT(nulls); i++)
        if (r->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE && strcmp(text, nulls[i]) == 0)
            return SBP_OK;
    value->kind = SBP_VALUE_SCALAR;
    value->text = sbp_print(r->arena, "%s", text);
    return SBP_OK;
}

/* An anchor is known only once its value is complete, so the tree has no cycles. */
static sbp_status read_value(const sbp_value **out, reader *r, int depth, sbp_error *err)
{
    const yaml_event_t *event = &r->event;
    if (depth > DEEPEST)
        return SBP_BAD_INPUT(err, "%s:%d: nested more than %d deep", r->name, line_of(r), DEEPEST);
    if (event->type == YAML_ALIAS_EVENT) {
        const char *alias = (const char *)event->data.alias.anchor;
        *out = sbp_map_find(&r->anchors, alias, strlen(alias));
        return *out ? SBP_OK
                    : SBP_BAD_INPUT(err, "%s:%d: *%s names no earlier anchor; %s", r->name,
                                    line_of(r), alias, quote_globs);
    }
    bool is_scalar = event->type == YAML_SCALAR_EVENT;
    bool is_map = event->type == YAML_MAPPING_START_EVENT;
    const char *anchor = (const char *)(is_scalar ? event->data.scalar.anchor
                                        : is_map  ? event->data.mapping_start.anchor
                                                  : event->data.sequence_start.anchor);
    void **anchored = anchor ? sbp_map_slot(&r->anchors, anchor, strlen(anchor)) : NULL;
    sbp_value *value = SBP_NEW(r->arena, sbp_value, 1);
    *value = (sbp_value){is_scalar ? SBP_VALUE_NULL
                         : is_map  ? SBP_VALUE_MAP
                                   : SBP_VALUE_LIST,
                         .text = ""};
    SBP_TRY(is_scalar ? read_scalar(value, r, err)
            : is_map  ? read_map(value, r, depth + 1, err)
                      : read_list(value, r, depth + 1, err));
    if (anchored)
        *anchored = value;
    *out = value;
    return SBP_OK;
}

static sbp_status read_stream(const sbp_value **out, reader *r, sbp_error *err)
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

sbp_status sbp_yaml_parse(const sbp_value **out, sbp_arena *arena, sbp_bytes text, const char *name,
                          sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    reader *r = SBP_NEW(scratch, reader, 1);
    *r = (reader){arena, scratch, name, text, .anchors.arena = scratch};
    if (!yaml_parser_initialize(&r->parser))
        return SBP_OUT_OF_MEMORY(err);
    sbp_arena_defer(scratch, close_reader, r);
    yaml_parser_set_input_string(&r->parser, (const unsigned char *)text.data, text.size);
    sbp_status status = read_stream(out, r, err);
    sbp_arena_free(scratch);
    return status;
}
