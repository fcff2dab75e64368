/* JSON, through yajl, which takes an allocator for each parser. So it allocates from an arena, and
 * running out of memory unwinds. */
#include <stdalign.h>
#include <string.h>
#include <yajl/yajl_parse.h>

#include "formats/encoding.h"
#include "formats/value.h"
#include "libsbp/base/map.h"
#include "libsbp/base/text.h"

enum { BYTES_PER_FURTHER_VALUE = 12 }; /* a plan file has about 25 */

/* Python's json writes these words, which JSON forbids. yajl is given a number for each. */
static const struct {
    const char *word, *number;
} stand_ins[] = {{"NaN", "0e99999"}, {"Infinity", "1e99999"}, {"-Infinity", "-1e99999"}};

static bool is_surrogate(const char *at, const char *end, const char *second_digits)
{
    return end - at >= 6 && at[0] == '\\' && at[1] == 'u' && (at[2] == 'd' || at[2] == 'D') &&
           at[3] && strchr(second_digits, at[3]);
}

/* What stands for the `*taken` bytes at `at`, or NULL if they stay. Python also writes halves of
 * surrogate pairs, which become U+FFFD. */
static const char *replacement(size_t *taken, const char *at, const char *end, bool is_quoted)
{
    *taken = 1;
    for (int i = 0; !is_quoted && i < SBP_COUNT(stand_ins); i++)
        if (*at == *stand_ins[i].word &&
            sbp_bytes_begin((sbp_bytes){at, (size_t)(end - at)}, stand_ins[i].word)) {
            *taken = strlen(stand_ins[i].word);
            return stand_ins[i].number;
        }
    if (*at != '\\' || at + 1 == end)
        return NULL;
    if (is_surrogate(at, end, "89abAB") && is_surrogate(at + 6, end, "cdefCDEF")) {
        *taken = 12;
        return NULL;
    }
    bool is_half = is_surrogate(at, end, "89abcdefABCDEF");
    *taken = is_half ? 6 : 2;
    return is_half ? "\\ufffd" : NULL;
}

static sbp_bytes from_python(sbp_arena *arena, sbp_bytes text)
{
    const char *end = text.data + text.size;
    const char *copied = text.data;
    char *copy = NULL;
    size_t size = 0;
    size_t taken = 0;
    bool is_quoted = false;
    for (const char *at = text.data; at < end; at += taken) {
        const char *other = replacement(&taken, at, end, is_quoted);
        is_quoted ^= *at == '"';
        if (!other)
            continue;
        if (!copy)
            copy = sbp_alloc(arena, text.size, 3);
        memcpy(copy + size, copied, (size_t)(at - copied));
        size = (size_t)(stpcpy(copy + size + (at - copied), other) - copy);
        copied = at + taken;
    }
    if (!copy)
        return text;
    memcpy(copy + size, copied, (size_t)(end - copied));
    return (sbp_bytes){copy, size + (size_t)(end - copied)};
}

typedef struct {
    size_t size_bytes;
    alignas(max_align_t) char data[];
} allocation;

static void *allocate(void *arena, size_t size_bytes)
{
    allocation *fresh = sbp_alloc(arena, 1, sizeof *fresh + size_bytes);
    fresh->size_bytes = size_bytes;
    return fresh->data;
}

static void *reallocate(void *arena, void *memory, size_t size_bytes)
{
    void *fresh = allocate(arena, size_bytes);
    if (memory) {
        size_t old = ((allocation *)((char *)memory - offsetof(allocation, data)))->size_bytes;
        memcpy(fresh, memory, old < size_bytes ? old : size_bytes);
    }
    return fresh;
}

static void keep(void *arena, void *memory)
{
    (void)arena;
    (void)memory;
}

typedef struct {
    sbp_arena *arena;
    bool takes_nul;
    size_t values, most_values;
    sbp_map keys; /* a map's address, and then a key that it has */
    const sbp_value *root;
    sbp_value *open[SBP_DEEPEST_VALUE];
    int depth;
    const char *refusal;
} json_reader;

static int refuse(json_reader *b, const char *refusal)
{
    b->refusal = refusal;
    return 0;
}

static const char *text_of(json_reader *b, const void *data, size_t size)
{
    return memcpy(sbp_alloc(b->arena, size + 1, 1), data, size);
}

static int add(json_reader *b, sbp_value content)
{
    sbp_value *value = sbp_copy(b->arena, &content, sizeof content);
    sbp_value *parent = b->depth ? b->open[b->depth - 1] : NULL;
    if (++b->values > b->most_values)
        return refuse(b, sbp_print(b->keys.arena,
                                   "it holds more than %zu values; is it the right file?",
                                   b->most_values));
    if (!parent)
        b->root = value;
    else if (parent->kind == SBP_VALUE_LIST)
        SBP_PUSH(b->arena, parent->members)->value = value;
    else
        parent->members.at[parent->members.count - 1].value = value;
    if (value->kind != SBP_VALUE_LIST && value->kind != SBP_VALUE_MAP)
        return 1;
    if (b->depth == SBP_DEEPEST_VALUE)
        return refuse(b, sbp_print(b->keys.arena, "nested more than %d deep", SBP_DEEPEST_VALUE));
    b->open[b->depth++] = value;
    return 1;
}

static int on_null(void *b)
{
    return add(b, (sbp_value){.kind = SBP_VALUE_NULL, .text = ""});
}

static int on_boolean(void *b, int truth)
{
    return add(b, (sbp_value){.kind = SBP_VALUE_SCALAR, .text = truth ? "true" : "false"});
}

static int on_number(void *b, const char *digits, size_t size)
{
    const char *text = text_of(b, digits, size);
    for (int i = 0; i < SBP_COUNT(stand_ins); i++)
        if (strcmp(text, stand_ins[i].number) == 0)
            text = stand_ins[i].word;
    return add(b, (sbp_value){.kind = SBP_VALUE_SCALAR, .text = text});
}

static int on_string(void *context, const unsigned char *text, size_t size)
{
    json_reader *b = context;
    if (!b->takes_nul && memchr(text, 0, size))
        return refuse(b, "a string holds \\u0000; remove that");
    return add(b, (sbp_value){.kind = SBP_VALUE_SCALAR,
                              .text = text_of(b, text, size),
                              .is_string = true,
                              .size_bytes = size});
}

static int on_key(void *context, const unsigned char *text, size_t size)
{
    json_reader *b = context;
    sbp_value *map = b->open[b->depth - 1];
    const uintptr_t owner = (uintptr_t)map;
    const char *key = text_of(b, text, size);
    char *place = sbp_alloc(b->keys.arena, sizeof owner + size, 1);
    memcpy(place, &owner, sizeof owner);
    memcpy(place + sizeof owner, text, size);
    void **known = sbp_map_slot(&b->keys, place, sizeof owner + size);
    if (*known)
        return refuse(b,
                      sbp_print(b->keys.arena, "the key \"%.100s\" is given twice; keep one", key));
    if (!b->takes_nul && strlen(key) < size)
        return refuse(b, "a key holds \\u0000; remove that");
    *known = map;
    SBP_PUSH(b->arena, map->members)->key = key;
    return 1;
}

static int on_map(void *b)
{
    return add(b, (sbp_value){.kind = SBP_VALUE_MAP, .text = ""});
}

static int on_list(void *b)
{
    return add(b, (sbp_value){.kind = SBP_VALUE_LIST, .text = ""});
}

static int on_end(void *b)
{
    ((json_reader *)b)->depth--;
    return 1;
}

/* A failure leaves its `line`. */
static sbp_status build(json_reader *b, int *line, sbp_bytes text, const char *advice,
                        sbp_error *err)
{
    static const yajl_callbacks callbacks = {.yajl_null = on_null,
                                             .yajl_boolean = on_boolean,
                                             .yajl_number = on_number,
                                             .yajl_string = on_string,
                                             .yajl_start_map = on_map,
                                             .yajl_map_key = on_key,
                                             .yajl_end_map = on_end,
                                             .yajl_start_array = on_list,
                                             .yajl_end_array = on_end};
    sbp_arena *scratch = b->keys.arena;
    yajl_handle parser =
        yajl_alloc(&callbacks,
                   &(yajl_alloc_funcs){
                       .malloc = allocate, .realloc = reallocate, .free = keep, .ctx = scratch},
                   b);
    b->most_values = SBP_MOST_VALUES + text.size / BYTES_PER_FURTHER_VALUE;
    text = from_python(scratch, text);
    bool is_read =
        yajl_parse(parser, (const unsigned char *)text.data, text.size) == yajl_status_ok;
    size_t read_bytes = is_read ? text.size : yajl_get_bytes_consumed(parser);
    if (is_read && yajl_complete_parse(parser) == yajl_status_ok) {
        *line = 0;
        return sbp_is_utf8(text.data, text.size)
                   ? SBP_OK
                   : SBP_BAD_INPUT(err, "not valid JSON: it is not UTF-8; save it as UTF-8");
    }
    *line = (int)sbp_line_at(text, read_bytes);
    if (b->refusal)
        return SBP_BAD_INPUT(err, "%s", b->refusal);
    const char *problem = (const char *)yajl_get_error(parser, 0, NULL, 0);
    const char *pasted = sbp_paste_advice(text, (size_t)*line);
    if (strstr(problem, ": "))
        problem = strstr(problem, ": ") + 2;
    if (is_read)
        return SBP_BAD_INPUT(err, "not valid JSON: the text is empty or cut short");
    return SBP_BAD_INPUT(err, "not valid JSON: %.*s; %s", (int)strcspn(problem, ".\n"), problem,
                         pasted ? pasted : advice);
}

sbp_status sbp_json_parse(const sbp_value **out, sbp_arena *arena, sbp_bytes text, const char *name,
                          sbp_error *err)
{
    json_reader b = {.arena = arena, .keys.arena = sbp_arena_child(arena)};
    int line = 0;
    SBP_TRY(sbp_text_decode(&text, b.keys.arena, name, err));
    if (text.size >= 4 && memchr(text.data, 0, 4))
        return SBP_BAD_INPUT(
            err, "%s is binary, or UTF-16 without a byte-order mark; save it as UTF-8", name);
    sbp_status status = build(&b, &line, text, "JSON has no comments or trailing commas", err);
    sbp_arena_free(b.keys.arena);
    *out = b.root;
    return status == SBP_OK ? SBP_OK : sbp_error_at(sbp_where(arena, name, line), status, err);
}

sbp_status sbp_json_parse_record(const sbp_value **out, sbp_arena *arena, sbp_bytes line,
                                 sbp_error *err)
{
    json_reader b = {.arena = arena, .takes_nul = true, .keys.arena = arena};
    SBP_TRY(build(&b, &(int){0}, line, "JSON Lines has one whole record on each line", err));
    *out = b.root;
    return SBP_OK;
}
