#include "formats/documents.h"

#include <string.h>

#include "formats/encoding.h"
#include "formats/json_memory.h"
#include "formats/value.h"
#include "libsbp/text.h"

enum { NEARBY_BYTES = 4096, LONG_LINE_BYTES = 1 << 20, LONGEST_RECORD_BYTES = 128 << 20 };

static bool has_records(const char *path)
{
    return sbp_path_ends_with(path, ".jsonl") || sbp_path_ends_with(path, ".ndjson") ||
           sbp_path_ends_with(path, ".json");
}

static bool starts_with(sbp_bytes file, const char *magic)
{
    return file.size >= strlen(magic) && memcmp(file.data, magic, strlen(magic)) == 0;
}

sbp_status sbp_documents_check(sbp_bytes file, const char *path, sbp_error *err)
{
    static const char *const kinds[][2] = {
        {"\x1f\x8b", "compressed; unpack it"},
        {"\x28\xb5\x2f\xfd", "compressed; unpack it"},
        {"PK\x03\x04", "an archive; unpack it"},
        {"PAR1", "Parquet; export it as JSON Lines"},
        {"\x93NUMPY", "an array; give it as data.tokens"},
        {"version https://git-lfs", "a Git LFS pointer; run git lfs pull"}};
    for (int k = 0; k < SBP_COUNT(kinds); k++)
        if (starts_with(file, kinds[k][0]))
            return SBP_BAD_INPUT(err, "%s is %s", path, kinds[k][1]);
    if (!sbp_encoding_take(&file) && memchr(file.data, 0, file.size < 64 ? file.size : 64))
        return SBP_BAD_INPUT(
            err, "%s is binary, or UTF-16 without a byte-order mark; save it as UTF-8", path);
    return SBP_OK;
}

sbp_status sbp_documents_clean(sbp_bytes *out, sbp_arena *arena, sbp_bytes file, const char *path,
                               size_t most_bytes, sbp_error *err)
{
    sbp_bytes text = file;
    const char *encoding = sbp_encoding_take(&text);
    const char *end =
        memchr(text.data, '\n', text.size < LONG_LINE_BYTES ? text.size : LONG_LINE_BYTES);
    bool has_returns = end && end > text.data && end[-1] == '\r';
    *out = (sbp_bytes){0};
    if (encoding && file.size > most_bytes)
        return SBP_BAD_INPUT(
            err,
            "%s is %s, of which a corpus may hold %d MiB; convert it with iconv -f %.6s -t UTF-8",
            path, encoding, SBP_MOST_FILE_BYTES >> 20, encoding);
    if ((text.data == file.data && !has_returns) || file.size > most_bytes)
        return SBP_OK;
    SBP_TRY(sbp_text_decode(&file, arena, path, err));
    char *clean = encoding ? (char *)file.data : sbp_alloc(arena, file.size, 1);
    size_t size = 0;
    for (size_t i = 0; i < file.size; i++)
        if (file.data[i] != '\r' || i + 1 == file.size || file.data[i + 1] != '\n')
            clean[size++] = file.data[i];
    *out = (sbp_bytes){clean, size};
    return SBP_OK;
}

size_t sbp_documents_boundary(sbp_bytes file, const char *path, size_t at)
{
    bool records = has_records(path);
    if (at == 0 || at >= file.size)
        return at ? file.size : starts_with(file, "\xef\xbb\xbf") ? 3 : 0;
    size_t reach = file.size - at;
    bool bounded = !records && reach > NEARBY_BYTES;
    const char *found = memchr(file.data + at, '\n', bounded ? NEARBY_BYTES : reach);
    if (!found && !records)
        found = memchr(file.data + at, ' ', bounded ? NEARBY_BYTES : reach);
    if (found || records)
        return found ? (size_t)(found + 1 - file.data) : file.size;
    while (at < file.size && (file.data[at] & 0xc0) == 0x80)
        at++;
    return at;
}

/* Only errors need it, so it is counted late. */
static long line_of(sbp_bytes file, const char *place)
{
    long line = 1;
    for (const char *at = file.data; (at = memchr(at, '\n', (size_t)(place - at))); at++)
        line++;
    return line;
}

static bool is_surrogate(const char *at, const char *second_digits)
{
    return at[0] == '\\' && at[1] == 'u' && at[2] && strchr("dD", at[2]) && at[3] &&
           strchr(second_digits, at[3]) && at[4] && at[5];
}

/* Python's json.dumps writes NaN, Infinity and halves of surrogate pairs, which JSON forbids. They
 * become a zero and U+FFFD, in a copy. */
static const char *mend(sbp_arena *arena, sbp_bytes line)
{
    char *text = memcpy(sbp_alloc(arena, line.size + 1, 1), line.data, line.size);
    bool quoted = false;
    for (char *at = text; *at; at++) {
        size_t word = quoted                            ? 0
                      : strncmp(at, "NaN", 3) == 0      ? 3
                      : strncmp(at, "Infinity", 8) == 0 ? 8
                                                        : 0;
        if (word)
            *(char *)memset(at, ' ', word) = '0';
        else if (is_surrogate(at, "89abAB") && is_surrogate(at + 6, "cdefCDEF"))
            at += 11;
        else if (is_surrogate(at, "89abcdefABCDEF"))
            ((char *)memset(at + 2, 'f', 4))[3] = 'd';
        else if (*at == '\\' && at[1])
            at++;
        else
            quoted ^= *at == '"';
    }
    return text;
}

static sbp_status read_record(sbp_documents *out, sbp_arena *arena, sbp_bytes line, sbp_error *err)
{
    sbp_arena *holder = sbp_arena_child(arena);
    const size_t flags = JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL | JSON_REJECT_DUPLICATES;
    json_error_t problem;
    if (line.size > LONGEST_RECORD_BYTES)
        return SBP_BAD_INPUT(
            err, "this record is longer than %d MiB; JSON Lines has one record on each line",
            LONGEST_RECORD_BYTES >> 20);
    SBP_TRY(sbp_json_check_size(line, "this record", err));
    json_t *record = sbp_json_load(holder, line, flags, &problem);
    if (!record)
        record = sbp_json_load(holder, (sbp_bytes){mend(holder, line), line.size}, flags, &problem);
    if (!record)
        return SBP_BAD_INPUT(
            err, "not valid JSON: %s; JSON Lines has one whole record on each line", problem.text);
    const json_t *text = json_object_get(record, "text");
    if (!json_is_string(text) && !json_is_null(text))
        return SBP_BAD_INPUT(
            err, "this record has no \"text\" that is a string; write each as {\"text\": \"...\"}");
    size_t size = json_string_length(text);
    if (size)
        *SBP_PUSH(arena, *out) = (sbp_bytes){sbp_copy(arena, json_string_value(text), size), size};
    sbp_arena_free(holder);
    return SBP_OK;
}

/* Lines end in "\n" whatever system wrote them. */
static sbp_status add_line(char *text, size_t *size, sbp_bytes line, bool ended, sbp_error *err)
{
    if (!sbp_is_utf8(line.data, line.size))
        return SBP_BAD_INPUT(
            err, "this line is not UTF-8; convert the file, as with iconv -f cp1252 -t utf-8");
    memcpy(text + *size, line.data, line.size);
    *size += line.size;
    if (ended)
        text[(*size)++] = '\n';
    return SBP_OK;
}

sbp_status sbp_documents_read(sbp_documents *out, sbp_arena *arena, sbp_bytes file,
                              const char *path, size_t start, size_t stop, sbp_error *err)
{
    bool records = has_records(path);
    const char *at = file.data + start;
    const char *end = file.data + stop;
    char *text = sbp_alloc(arena, records || end < at ? 0 : (size_t)(end - at), 1);
    size_t size = 0;
    *out = (sbp_documents){0};
    while (at < end) {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        sbp_bytes line = {at, (size_t)((newline ? newline : end) - at)};
        line.size -= line.size && at[line.size - 1] == '\r';
        while (records && line.size && (at[line.size - 1] == ' ' || at[line.size - 1] == '\t'))
            line.size--;
        sbp_status status = !records    ? add_line(text, &size, line, newline != NULL, err)
                            : line.size ? read_record(out, arena, line, err)
                                        : SBP_OK;
        if (status != SBP_OK)
            return sbp_error_at(sbp_print(arena, "%s:%ld", path, line_of(file, at)), status, err);
        at = newline ? newline + 1 : end;
    }
    if (size)
        *SBP_PUSH(arena, *out) = (sbp_bytes){text, size};
    return SBP_OK;
}
