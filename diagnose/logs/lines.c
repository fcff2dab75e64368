#include "diagnose/logs/lines.h"

#include <ctype.h>
#include <string.h>

#include "formats/encoding.h"
#include "libsbp/mesh.h"

enum { CHUNK = 1 << 17, LONGEST = SBP_LONGEST_LINE - CHUNK };

/* What a byte does to a line. */
enum { PLAIN, SPACE, ESCAPES, DROPPED, ENDS };

typedef struct {
    sbp_line_visitor *visit;
    void *context;
    unsigned char kind[256];
    char *line;
    size_t length;
    bool has_escapes;
    int64_t number;
} line_reader;

/* The length of the colour code at `at`, which may be written out; 0 if there is none. */
static size_t colour_code(const char *at)
{
    static const char *const starts[] = {"\033[",    "\\033[", "\\x1b[", "\\u001b[",
                                         "\\u001B[", "\\e[",   "^[[",    "\u241b["};
    for (int s = 0; s < SBP_COUNT(starts); s++) {
        size_t length = strlen(starts[s]);
        if (strncmp(at, starts[s], length) != 0)
            continue;
        length += strspn(at + length, "0123456789;?");
        return length + (isalpha((unsigned char)at[length]) != 0);
    }
    return 0;
}

/* Reads one character, or what stands for one. Gives '\0' for what stands for nothing. */
static char unescape(const char **at)
{
    static const struct {
        const char *written;
        char meant;
    } forms[] = {{"\\n", '\n'},    {"\\t", ' '},    {"\\r", ' '},    {"\\u003e", '>'},
                 {"&gt;", '>'},    {"&lt;", '<'},   {"&quot;", '"'}, {"&#39;", '\''},
                 {"&#x27;", '\''}, {"&nbsp;", ' '}, {"\u00a0", ' '}, {"\u2019", '\''},
                 {"\u201c", '"'},  {"\u201d", '"'}};
    size_t length = colour_code(*at);
    if (length) {
        *at += length;
        return '\0';
    }
    for (int f = 0; f < SBP_COUNT(forms); f++)
        if (strncmp(*at, forms[f].written, strlen(forms[f].written)) == 0) {
            *at += strlen(forms[f].written);
            return forms[f].meant;
        }
    *at += **at == '\\' && ispunct((unsigned char)(*at)[1]);
    return *(*at)++;
}

static void unescape_line(const line_reader *r)
{
    char *out = r->line;
    for (const char *at = r->line; *at;) {
        char c = *at;
        if (r->kind[(unsigned char)c] == ESCAPES)
            c = unescape(&at);
        else
            at++;
        if (c && (c != ' ' || (out > r->line && out[-1] != ' ' && out[-1] != '\n')))
            *out++ = c;
    }
    *out = '\0';
}

static void end_line(line_reader *r)
{
    r->line[r->length] = '\0';
    if (r->has_escapes)
        unescape_line(r);
    for (char *line = r->line, *end = NULL; line; line = end ? end + 1 : NULL) {
        end = r->has_escapes ? strchr(line, '\n') : NULL;
        if (end)
            *end = '\0';
        if (*line)
            r->visit(r->context, line, r->number);
    }
    r->length = 0;
    r->has_escapes = false;
}

static void take_chunk(line_reader *r, const unsigned char *at, const unsigned char *end)
{
    while (at < end) {
        char *out = r->line + r->length;
        int kind = PLAIN;
        for (; at < end && (kind = r->kind[*at]) != ENDS; at++) {
            r->has_escapes |= kind == ESCAPES;
            *out = (char)(kind == SPACE ? ' ' : *at);
            out += kind == SPACE ? out > r->line && out[-1] != ' ' : kind != DROPPED;
        }
        r->length = (size_t)(out - r->line);
        if (kind == ENDS || r->length >= LONGEST)
            end_line(r);
        if (kind == ENDS)
            r->number += *at++ == '\n';
    }
}

static sbp_status check_unpacked(sbp_bytes start, const char *path, sbp_error *err)
{
    static const char *const packers[][2] = {{"\x1f\x8b", "zcat"},
                                             {"\xfd\x37zXZ", "xzcat"},
                                             {"\x28\xb5\x2f\xfd", "zstdcat"},
                                             {"BZh91AY", "bzcat"},
                                             {"PK\x03\x04", "unzip -p"}};
    for (int p = 0; p < SBP_COUNT(packers); p++)
        if (sbp_bytes_begin(start, packers[p][0]))
            return SBP_BAD_INPUT(err, "%s is compressed; use %s FILE | sbp diagnose -", path,
                                 packers[p][1]);
    return SBP_OK;
}

/* Binary output may begin as a byte-order mark does. */
static bool has_wide_letters(sbp_bytes start)
{
    size_t zeros = 0;
    for (size_t i = 0; i < start.size; i++)
        zeros += !start.data[i];
    return zeros > start.size / 16;
}

static sbp_status take_file(line_reader *r, sbp_arena *arena, const char *path, sbp_error *err)
{
    FILE *file = NULL;
    SBP_TRY(sbp_file_open(&file, arena, path, err));
    char *chunk = sbp_alloc(arena, CHUNK / 2, 1);
    char *decoded = sbp_alloc(arena, CHUNK, 1);
    const char *encoding = NULL;
    bool is_first = true;
    for (size_t size = 0; (size = fread(chunk, 1, CHUNK / 2, file)); is_first = false) {
        sbp_bytes part = {chunk, size};
        if (is_first) {
            SBP_TRY(check_unpacked(part, sbp_path_name(path), err));
            const char *marked = sbp_encoding_take(&part);
            encoding = has_wide_letters(part) ? marked : NULL;
        }
        if (encoding)
            part = (sbp_bytes){decoded, sbp_text_decode_part(decoded, encoding, part)};
        take_chunk(r, (const unsigned char *)part.data,
                   (const unsigned char *)part.data + part.size);
    }
    return ferror(file) ? sbp_file_unreadable(path, err) : SBP_OK;
}

sbp_status sbp_lines_visit(sbp_arena *arena, const char *path, sbp_bytes text,
                           sbp_line_visitor *visit, void *context, sbp_error *err)
{
    line_reader r = {.visit = visit,
                     .context = context,
                     .line = sbp_alloc(arena, SBP_LONGEST_LINE + 1, 1),
                     .number = 1};
    memset(r.kind, SPACE, ' ' + 1);
    for (const char *c = "\033\\^&\xc2\xe2"; *c; c++)
        r.kind[(unsigned char)*c] = ESCAPES;
    r.kind['\0'] = DROPPED;
    r.kind['\n'] = r.kind['\r'] = ENDS;
    if (path)
        SBP_TRY(take_file(&r, arena, path, err));
    for (size_t done = 0; !path && done < text.size; done += CHUNK) {
        const unsigned char *at = (const unsigned char *)text.data + done;
        take_chunk(&r, at, at + sbp_min(CHUNK, (int64_t)(text.size - done)));
    }
    end_line(&r);
    return SBP_OK;
}
