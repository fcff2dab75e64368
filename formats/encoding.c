#include "formats/encoding.h"

#include <errno.h>
#include <iconv.h>
#include <stdint.h>
#include <string.h>

const char *sbp_encoding_take(sbp_bytes *text)
{
    static const struct {
        sbp_bytes mark;
        const char *name;
    } encodings[] = {{{"\xef\xbb\xbf", 3}, NULL},
                     {{"\xff\xfe\0\0", 4}, "UTF-32LE"},
                     {{"\0\0\xfe\xff", 4}, "UTF-32BE"},
                     {{"\xff\xfe", 2}, "UTF-16LE"},
                     {{"\xfe\xff", 2}, "UTF-16BE"}};
    for (int e = 0; e < SBP_COUNT(encodings); e++) {
        const sbp_bytes mark = encodings[e].mark;
        if (text->size >= mark.size && memcmp(text->data, mark.data, mark.size) == 0) {
            *text = (sbp_bytes){text->data + mark.size, text->size - mark.size};
            return encodings[e].name;
        }
    }
    return NULL;
}

/* Leaves in `rest` what it could not convert, and in errno the reason. */
static size_t convert(char *out, const char *encoding, sbp_bytes *rest, bool skips)
{
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return 0;
    char *at = out;
    size_t room = 2 * rest->size;
    while (iconv(converter, (char **)&rest->data, &rest->size, &at, &room) == (size_t)-1 && skips &&
           rest->size > 2)
        *rest = (sbp_bytes){rest->data + 2, rest->size - 2};
    iconv_close(converter);
    errno = EILSEQ;
    return (size_t)(at - out);
}

sbp_status sbp_text_decode(sbp_bytes *text, sbp_arena *arena, const char *name, sbp_error *err)
{
    const char *encoding = sbp_encoding_take(text);
    if (!encoding)
        return SBP_OK;
    sbp_bytes rest = *text;
    char *out = sbp_alloc(arena, rest.size + 1, 2);
    *text = (sbp_bytes){out, convert(out, encoding, &rest, false)};
    if (!rest.size)
        return SBP_OK;
    if (errno == ENOMEM)
        return SBP_OUT_OF_MEMORY(err);
    return SBP_BAD_INPUT(
        err, "%s:%zu: this cannot be read as %s, which the file says it is; save it as UTF-8", name,
        sbp_line_at(*text, text->size), encoding);
}

size_t sbp_text_decode_part(char *out, const char *encoding, sbp_bytes part)
{
    return convert(out, encoding, &part, true);
}

size_t sbp_line_at(sbp_bytes text, size_t offset)
{
    size_t stop = offset < text.size ? offset : text.size;
    size_t line = 1;
    for (size_t at = 0; at < stop; line++) {
        const char *newline = memchr(text.data + at, '\n', stop - at);
        if (!newline)
            break;
        at = (size_t)(newline - text.data) + 1;
    }
    return line;
}
