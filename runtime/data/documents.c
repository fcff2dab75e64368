#include "runtime/data/documents.h"

#include <string.h>

#include "formats/encoding.h"
#include "formats/value.h"
#include "libsbp/base/text.h"

enum {
    NEARBY_BYTES = 4096,
    LONG_LINE_BYTES = 1 << 20,
    LONGEST_RECORD_BYTES = 128 << 20,
    MOST_COUNTED_BYTES = 1 << 30
};

sbp_status sbp_documents_clean(sbp_bytes *out, sbp_arena *arena, sbp_bytes file, const char *path,
                               size_t most_bytes, sbp_error *err)
{
    sbp_bytes text = file;
    const char *encoding = sbp_encoding_take(&text);
    size_t head = text.size < LONG_LINE_BYTES ? text.size : LONG_LINE_BYTES;
    const char *end = memchr(text.data, '\n', head);
    bool has_only_returns = !end && memchr(text.data, '\r', head);
    bool has_returns = has_only_returns || (end && end > text.data && end[-1] == '\r');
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
            clean[size++] = (char)(has_only_returns && file.data[i] == '\r' ? '\n' : file.data[i]);
    *out = (sbp_bytes){clean, size};
    return SBP_OK;
}

size_t sbp_documents_boundary(const sbp_text_file *text, size_t at)
{
    const sbp_bytes file = text->bytes;
    bool records = text->has_records;
    if (at >= file.size)
        return file.size;
    if (at == 0)
        return sbp_bytes_begin(file, "\xef\xbb\xbf") ? 3 : 0;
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

const char *sbp_documents_where(sbp_arena *arena, const sbp_text_file *file, size_t offset)
{
    if (offset > MOST_COUNTED_BYTES)
        return sbp_print(arena, "%s, byte %zu", file->path, offset);
    return sbp_where(arena, file->path, (int)sbp_line_at(file->bytes, offset));
}

sbp_status sbp_documents_check_lengths(const sbp_text_file *file, sbp_arena *scratch,
                                       sbp_error *err)
{
    const sbp_bytes bytes = file->bytes;
    for (size_t probe = LONGEST_RECORD_BYTES; file->has_records && probe < bytes.size;
         probe += LONGEST_RECORD_BYTES) {
        size_t start = probe;
        while (start > probe - LONGEST_RECORD_BYTES && bytes.data[start - 1] != '\n')
            start--;
        size_t last = start + LONGEST_RECORD_BYTES;
        if (last < bytes.size && !memchr(bytes.data + probe, '\n', last + 1 - probe))
            return SBP_BAD_INPUT(
                err,
                "%s: this record is longer than %d MiB; JSON Lines has one record on each line",
                sbp_documents_where(scratch, file, start), LONGEST_RECORD_BYTES >> 20);
    }
    return SBP_OK;
}

static sbp_status read_record(sbp_documents *out, sbp_arena *arena, sbp_arena *scratch,
                              sbp_bytes line, sbp_error *err)
{
    const sbp_value *record = NULL;
    SBP_TRY(sbp_json_parse_record(&record, scratch, line, err));
    const sbp_value *text = NULL;
    for (int i = 0; record->kind == SBP_VALUE_MAP && i < record->members.count; i++)
        if (strcmp(record->members.at[i].key, "text") == 0)
            text = record->members.at[i].value;
    if (!text || (!text->is_string && text->kind != SBP_VALUE_NULL))
        return SBP_BAD_INPUT(
            err, "this record has no \"text\" that is a string; write each as {\"text\": \"...\"}");
    if (text->size_bytes)
        *SBP_PUSH(arena, out->texts) =
            (sbp_bytes){sbp_copy(arena, text->text, text->size_bytes), text->size_bytes};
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

sbp_documents sbp_documents_read(sbp_arena *arena, const sbp_text_file *file, size_t start,
                                 size_t stop)
{
    bool records = file->has_records;
    const char *at = file->bytes.data + start;
    const char *end = file->bytes.data + stop;
    char *text = sbp_alloc(arena, records || end < at ? 0 : (size_t)(end - at), 1);
    size_t size = 0;
    sbp_documents documents = {0};
    while (at < end) {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        sbp_bytes line = {at, (size_t)((newline ? newline : end) - at)};
        line.size -= line.size && at[line.size - 1] == '\r';
        while (records && line.size && (at[line.size - 1] == ' ' || at[line.size - 1] == '\t'))
            line.size--;
        sbp_error fault;
        sbp_status status = SBP_OK;
        if (!records) {
            status = add_line(text, &size, line, newline != NULL, &fault);
        } else if (line.size) {
            sbp_arena *scratch = sbp_arena_child(arena);
            status = read_record(&documents, arena, scratch, line, &fault);
            sbp_arena_free(scratch);
        }
        if (status != SBP_OK)
            *SBP_PUSH(arena, documents.bad_lines) =
                (sbp_bad_line){.offset = (size_t)(at - file->bytes.data),
                               .cause = sbp_print(arena, "%s", fault.message)};
        documents.lines += line.size > 0;
        at = newline ? newline + 1 : end;
    }
    if (size)
        *SBP_PUSH(arena, documents.texts) = (sbp_bytes){text, size};
    return documents;
}
