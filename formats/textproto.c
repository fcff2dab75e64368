/* Protobuf's text format, read without a schema. */
#include <ctype.h>
#include <string.h>

#include "formats/encoding.h"
#include "formats/tree.h"

typedef struct {
    sbp_arena *arena;
    const char *at, *end, *path;
    int line;
    sbp_error *err;
} proto_reader;

/* The next character that counts, or -1 at the end. */
static int peek(proto_reader *p)
{
    for (bool in_comment = false; p->at < p->end; p->at++) {
        in_comment = *p->at != '\n' && (in_comment || *p->at == '#');
        if (!in_comment && !isspace((unsigned char)*p->at))
            return (unsigned char)*p->at;
        p->line += *p->at == '\n';
    }
    return -1;
}

static bool take(proto_reader *p, int wanted)
{
    bool is_next = peek(p) == wanted;
    p->at += is_next;
    return is_next;
}

static sbp_status expected(proto_reader *p, const char *what)
{
    int found = peek(p);
    if (found < 0)
        return SBP_BAD_INPUT(p->err, "%s:%d: the file is cut short: it ends where %s should follow",
                             p->path, p->line, what);
    if (found < ' ' || found > '~')
        return SBP_BAD_INPUT(p->err,
                             "%s:%d: expected %s, and found the byte 0x%02x; the file must be "
                             "text in UTF-8, as tf.io.write_graph writes it with as_text=True",
                             p->path, p->line, what, (unsigned)found);
    return SBP_BAD_INPUT(p->err, "%s:%d: expected %s, and found '%c'", p->path, p->line, what,
                         found);
}

static const char *read_word(proto_reader *p, const char *punctuation)
{
    peek(p);
    const char *start = p->at;
    while (p->at < p->end && *p->at &&
           (isalnum((unsigned char)*p->at) || strchr(punctuation, *p->at)))
        p->at++;
    char *word = sbp_alloc(p->arena, (size_t)(p->at - start) + 1, 1);
    return memcpy(word, start, (size_t)(p->at - start));
}

/* After the backslash. */
static char read_escape(proto_reader *p, const char *end)
{
    static const char letters[] = "abfnrtv";
    static const char digits[] = "0123456789abcdef";
    bool is_hex = *p->at == 'x';
    unsigned base = is_hex ? 16 : 8;
    unsigned value = 0;
    if (!is_hex && (*p->at < '0' || *p->at > '7')) {
        const char *letter = *p->at ? strchr(letters, *p->at) : NULL;
        p->at++;
        return *(letter ? &"\a\b\f\n\r\t\v"[letter - letters] : p->at - 1);
    }
    p->at += is_hex;
    for (int left = is_hex ? 2 : 3; left && p->at < end; left--, p->at++) {
        const char *digit = memchr(digits, tolower((unsigned char)*p->at), base);
        if (!digit)
            break;
        value = value * base + (unsigned)(digit - digits);
    }
    return (char)value;
}

/* Passes over one string, and appends it to `out` unless that is NULL. */
static sbp_status read_string(proto_reader *p, char *out, size_t *size)
{
    const char *end = p->at + 1;
    while (end < p->end && *end != *p->at && *end != '\n')
        end += *end == '\\' && end + 1 < p->end ? 2 : 1;
    if (end == p->end || *end == '\n')
        return SBP_BAD_INPUT(p->err, "%s:%d: a string has no closing quote%s", p->path, p->line,
                             end == p->end ? ", so the file is cut short" : "");
    for (p->at++; out && p->at < end; ++*size)
        if ((out[*size] = *p->at++) == '\\')
            out[*size] = read_escape(p, end);
    p->at = end + 1;
    return SBP_OK;
}

static bool is_quote(int c)
{
    return c == '"' || c == '\'';
}

/* Strings that follow each other are one. */
static sbp_status read_strings(proto_reader *p, sbp_tree *field)
{
    proto_reader ahead = *p;
    while (is_quote(peek(&ahead)))
        SBP_TRY(read_string(&ahead, NULL, NULL));
    char *text = sbp_alloc(p->arena, (size_t)(ahead.at - p->at), 1);
    field->text = text;
    while (is_quote(peek(p)))
        SBP_TRY(read_string(p, text, &field->size));
    return SBP_OK;
}

static sbp_status read_fields(proto_reader *p, sbp_tree *message, int closer, int depth);

static sbp_status read_value(proto_reader *p, sbp_tree *field, int depth)
{
    if (take(p, '{') || take(p, '<'))
        return read_fields(p, field, p->at[-1] == '{' ? '}' : '>', depth + 1);
    if (is_quote(peek(p)))
        return read_strings(p, field);
    field->text = read_word(p, "_.+-");
    field->size = strlen(field->text);
    return field->size ? SBP_OK : expected(p, "a value");
}

static sbp_status read_field(proto_reader *p, sbp_tree *message, int depth)
{
    bool is_extension = take(p, '[');
    const char *name = read_word(p, is_extension ? "_./" : "_");
    if (!*name || (is_extension && !take(p, ']')))
        return expected(p, depth ? "a field or a closing brace" : "a field");
    if (!take(p, ':') && peek(p) != '{' && peek(p) != '<' && peek(p) != '[')
        return expected(p, sbp_print(p->arena, "a colon or a brace after %.40s", name));
    if (!take(p, '['))
        return read_value(p, sbp_tree_add(p->arena, message, name, p->line), depth);
    for (bool is_first = true; !take(p, ']'); is_first = false) {
        if (!is_first && !take(p, ','))
            return expected(p, "a comma or a closing bracket");
        SBP_TRY(read_value(p, sbp_tree_add(p->arena, message, name, p->line), depth));
    }
    return SBP_OK;
}

static sbp_status read_fields(proto_reader *p, sbp_tree *message, int closer, int depth)
{
    if (depth > SBP_DEEPEST_TREE)
        return SBP_BAD_INPUT(p->err, "%s:%d: messages nest more than %d deep", p->path, p->line,
                             SBP_DEEPEST_TREE);
    while (peek(p) != closer) {
        SBP_TRY(read_field(p, message, depth));
        if (!take(p, ','))
            take(p, ';');
    }
    p->at += closer >= 0;
    return SBP_OK;
}

sbp_status sbp_textproto_parse(const sbp_tree **out, sbp_arena *arena, sbp_bytes text,
                               const char *path, sbp_error *err)
{
    sbp_tree *root = SBP_NEW(arena, sbp_tree, 1);
    SBP_TRY(sbp_text_decode(&text, arena, path, err));
    proto_reader p = {.arena = arena,
                      .at = text.data,
                      .end = text.data + text.size,
                      .path = path,
                      .line = 1,
                      .err = err};
    *out = root;
    return read_fields(&p, root, -1, 0);
}
