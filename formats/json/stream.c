#include "formats/json/stream.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "formats/file.h"

enum { BUFFER_BYTES = 1 << 16, END = -1 };

struct sbp_json_stream {
    gzFile file;
    const char *path;
    int at, size;
    int64_t passed;           /* bytes before the buffer */
    int64_t line, line_start; /* the latter in bytes */
    int fault, fault_errno;   /* zlib's */
    unsigned char buffer[BUFFER_BYTES];
};

static int refill(sbp_json_stream *s)
{
    s->passed += s->size;
    s->at = 0;
    s->size = s->fault ? 0 : gzread(s->file, s->buffer, sizeof s->buffer);
    if (s->size > 0)
        return s->buffer[0];
    s->size = 0;
    if (!s->fault) {
        s->fault_errno = errno;
        gzerror(s->file, &s->fault);
    }
    return END;
}

static inline int current(sbp_json_stream *s)
{
    return s->at < s->size ? s->buffer[s->at] : refill(s);
}

static inline bool take(sbp_json_stream *s, int character)
{
    bool is_there = current(s) == character;
    s->at += is_there;
    return is_there;
}

int sbp_stream_peek(sbp_json_stream *s)
{
    for (;; s->at++) {
        int c = current(s);
        if (c == '\n') {
            s->line++;
            s->line_start = s->passed + s->at + 1;
        } else if (c != ' ' && c != '\t' && c != '\r') {
            return c;
        }
    }
}

static void close_file(void *file)
{
    gzclose(file);
}

sbp_status sbp_stream_open(sbp_json_stream **out, sbp_arena *arena, const char *path,
                           sbp_error *err)
{
    FILE *plain = NULL;
    SBP_TRY(sbp_file_open(&plain, arena, path, err));
    sbp_json_stream *s = *out = SBP_NEW(arena, sbp_json_stream, 1);
    s->path = path;
    s->line = 1;
    int descriptor = dup(fileno(plain));
    if (descriptor < 0)
        return sbp_file_unreadable(path, err);
    s->file = gzdopen(descriptor, "rb");
    if (!s->file) {
        close(descriptor);
        return SBP_OUT_OF_MEMORY(err);
    }
    sbp_arena_defer(arena, close_file, s->file);
    gzbuffer(s->file, BUFFER_BYTES);
    refill(s);
    if (s->size >= 3 && memcmp(s->buffer, "\xef\xbb\xbf", 3) == 0)
        s->at = 3;
    bool is_marked = s->buffer[0] >= 0xfe && s->buffer[1] >= 0xfe;
    if (s->size >= 2 && (is_marked || !s->buffer[0] != !s->buffer[1]))
        return SBP_BAD_INPUT(err, "%s looks like UTF-16; save it as UTF-8", sbp_path_name(path));
    return SBP_OK;
}

sbp_status sbp_stream_blame(sbp_json_stream *s, sbp_status status, sbp_error *err)
{
    enum { MOST_BUFFERS = 1 << 13 };
    const char *name = sbp_path_name(s->path);
    char place[512];
    snprintf(place, sizeof place, "%s:%" PRId64 ":%" PRId64, name, s->line,
             s->passed + s->at - s->line_start + 1);
    /* Damage to packed data may show only in the checksum at its end. */
    for (int left = MOST_BUFFERS; left && !gzdirect(s->file) && refill(s) != END;)
        left--;
    errno = s->fault == Z_MEM_ERROR ? ENOMEM : s->fault_errno;
    if (s->fault == Z_ERRNO || s->fault == Z_MEM_ERROR)
        return sbp_file_unreadable(s->path, err);
    if (s->fault)
        return SBP_BAD_INPUT(err, "%s: its gzip data is %s", name,
                             s->fault == Z_BUF_ERROR ? "cut short" : "damaged");
    return sbp_error_at(place, status, err);
}

static sbp_status expected(sbp_json_stream *s, const char *what, sbp_error *err)
{
    int c = current(s);
    if (c == END)
        return SBP_BAD_INPUT(err, "expected %s, but the file ends", what);
    return c >= ' ' && c < 0x7f ? SBP_BAD_INPUT(err, "expected %s, not '%c'", what, c)
                                : SBP_BAD_INPUT(err, "expected %s, not the byte 0x%02x", what, c);
}

sbp_status sbp_stream_member(bool *more, sbp_json_stream *s, char bracket, int64_t index,
                             sbp_error *err)
{
    bool is_list = bracket == '[';
    sbp_stream_peek(s);
    *more = index > 0 && take(s, ',');
    if (*more)
        return SBP_OK;
    if (index == 0 && !take(s, bracket))
        return expected(s, is_list ? "a list" : "an object", err);
    sbp_stream_peek(s);
    *more = !take(s, is_list ? ']' : '}');
    return *more && index > 0 ? expected(s, is_list ? "',' or ']'" : "',' or '}'", err) : SBP_OK;
}

sbp_status sbp_stream_string(char *out, size_t size_bytes, sbp_json_stream *s, sbp_error *err)
{
    sbp_stream_peek(s);
    if (!take(s, '"'))
        return expected(s, "text in double quotes", err);
    size_t length = 0;
    for (bool is_escaped = false; is_escaped || !take(s, '"'); s->at++) {
        int c = current(s);
        if (c < ' ')
            return expected(s, "the closing quote", err);
        is_escaped = !is_escaped && c == '\\';
        if (length + 1 < size_bytes)
            out[length++] = (char)c;
    }
    out[length] = '\0';
    return SBP_OK;
}

sbp_status sbp_stream_word(sbp_json_stream *s, const char *word, sbp_error *err)
{
    char quoted[16];
    snprintf(quoted, sizeof quoted, "'%s'", word);
    sbp_stream_peek(s);
    for (; *word; word++)
        if (!take(s, *word))
            return expected(s, quoted, err);
    return SBP_OK;
}

/* digits * 10^exponent, and a little more if digits other than 0 were dropped. */
typedef struct {
    uint64_t digits;
    int64_t exponent;
    bool has_more;
} decimal;

static inline sbp_status read_digits(decimal *d, sbp_json_stream *s, bool is_fraction,
                                     sbp_error *err)
{
    int digit = current(s) - '0';
    if (digit < 0 || digit > 9)
        return expected(s, "a number", err);
    for (; digit >= 0 && digit <= 9; s->at++, digit = current(s) - '0') {
        bool fits = d->digits < UINT64_MAX / 10;
        if (fits)
            d->digits = 10 * d->digits + (uint64_t)digit;
        d->exponent += !fits - is_fraction;
        d->has_more |= !fits && digit;
    }
    return SBP_OK;
}

sbp_status sbp_stream_integer(int64_t *out, sbp_json_stream *s, sbp_error *err)
{
    const uint64_t largest_power = UINT64_C(1) << 60;
    decimal d = {0};
    sbp_stream_peek(s);
    bool is_negative = take(s, '-');
    SBP_TRY(read_digits(&d, s, false, err));
    if (take(s, '.'))
        SBP_TRY(read_digits(&d, s, true, err));
    if (take(s, 'e') || take(s, 'E')) {
        decimal power = {0};
        int64_t sign = !take(s, '+') && take(s, '-') ? -1 : 1;
        SBP_TRY(read_digits(&power, s, false, err));
        d.exponent += sign * (int64_t)(power.digits < largest_power ? power.digits : largest_power);
    }
    for (; d.exponent < 0 && d.digits; d.exponent++, d.digits /= 10)
        d.has_more |= d.digits % 10 != 0;
    for (; d.exponent > 0 && d.digits && d.digits < INT64_MAX; d.exponent--)
        d.digits = d.digits > INT64_MAX / 10 ? INT64_MAX : 10 * d.digits;
    if (d.has_more && d.digits < INT64_MAX)
        return SBP_BAD_INPUT(err, "a number is not whole; scale all of its kind up and round them");
    *out = (is_negative ? -1 : 1) * (int64_t)(d.digits < INT64_MAX ? d.digits : INT64_MAX);
    return SBP_OK;
}

sbp_status sbp_stream_end(sbp_json_stream *s, sbp_error *err)
{
    return sbp_stream_peek(s) == END && !s->fault ? SBP_OK
                                                  : expected(s, "the end of the file", err);
}
