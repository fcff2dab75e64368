/* Most changes of bytes only break a file's syntax. These keep it, and so reach what lies behind:
 * another number in a text, or another field in a protobuf, with the lengths around it put right.
 */
#include <ctype.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/readers.h"

enum { VARINT = 0, FIXED_64 = 1, DELIMITED = 2, FIXED_32 = 5, LONGEST_VARINT = 10 };

typedef struct {
    uint8_t *data;
    size_t size, room;
} buffer;

typedef struct {
    size_t start, value, content, end; /* a delimited field has its length at `value` */
    int type;
} field;

static int64_t pick_number(unsigned *seed)
{
    static const int powers[] = {7, 8, 15, 16, 20, 24, 30, 31, 32, 40, 48, 53, 62, 63};
    if (rand_r(seed) % 2)
        return rand_r(seed) % 14 - 4;
    uint64_t edge = (UINT64_C(1) << powers[rand_r(seed) % 14]) + (uint64_t)(rand_r(seed) % 3 - 1);
    return (int64_t)(rand_r(seed) % 4 ? edge : -edge);
}

static bool splice(buffer *b, size_t start, size_t end, const void *with, size_t size)
{
    if (b->size - (end - start) + size > b->room)
        return false;
    memmove(b->data + start + size, b->data + end, b->size - end);
    memmove(b->data + start, with, size);
    b->size += size - (end - start);
    return true;
}

static bool change_number(buffer *b, unsigned *seed)
{
    char text[32];
    size_t start = b->size;
    for (size_t i = 0, seen = 0; i < b->size; i++)
        if (isdigit(b->data[i]) && (i == 0 || !isalnum(b->data[i - 1])) &&
            (size_t)rand_r(seed) % ++seen == 0)
            start = i;
    size_t end = start;
    while (end < b->size && isdigit(b->data[end]))
        end++;
    int size = snprintf(text, sizeof text, "%" PRId64, pick_number(seed));
    return end > start && splice(b, start, end, text, (size_t)size);
}

static bool read_varint(uint64_t *out, const buffer *b, size_t *at, size_t end)
{
    *out = 0;
    for (int shift = 0; *at < end && shift < 64; shift += 7) {
        *out |= (uint64_t)(b->data[*at] & 127) << shift;
        if (b->data[(*at)++] < 128)
            return true;
    }
    return false;
}

static bool write_varint(buffer *b, size_t start, size_t end, uint64_t value)
{
    uint8_t bytes[LONGEST_VARINT];
    size_t size = 0;
    for (; value > 127; value >>= 7)
        bytes[size++] = (uint8_t)(value | 128);
    bytes[size++] = (uint8_t)value;
    return splice(b, start, end, bytes, size);
}

/* Long fields are likelier. Returns false if the range is no message. */
static bool pick_field(field *out, const buffer *b, size_t at, size_t end, unsigned *seed)
{
    const size_t first = at;
    while (at < end) {
        field f = {.start = at};
        uint64_t number = 0;
        if (!read_varint(&number, b, &at, end) || number < 8)
            return false;
        f.type = (int)(number % 8);
        f.value = at;
        if (f.type != FIXED_64 && f.type != FIXED_32 &&
            (f.type > DELIMITED || !read_varint(&number, b, &at, end)))
            return false;
        f.content = at;
        uint64_t size = f.type == DELIMITED ? number : f.type == FIXED_64 ? 8 : f.type ? 4 : 0;
        if (size > end - at)
            return false;
        f.end = at += size;
        if ((size_t)rand_r(seed) % (at - first) < at - f.start)
            *out = f;
    }
    return at > first;
}

static void change_content(buffer *b, size_t start, size_t end, unsigned *seed)
{
    uint8_t bytes[256];
    size_t size = end - start;
    int64_t number = pick_number(seed);
    if (size && size % sizeof number == 0 && rand_r(seed) % 2) {
        size_t index = (size_t)rand_r(seed) % (size / sizeof number);
        memcpy(b->data + start + index * sizeof number, &number, sizeof number);
    } else if (size < sizeof bytes) {
        memcpy(bytes, b->data + start, size);
        splice(b, start, end, bytes, LLVMFuzzerMutate(bytes, size, sizeof bytes));
    }
}

static bool change_field(buffer *b, size_t start, size_t end, unsigned *seed)
{
    field f = {0};
    size_t before = b->size;
    int way = rand_r(seed) % 24;
    if (!pick_field(&f, b, start, end, seed))
        return false;
    if (way < 2) { /* it goes, or comes twice */
        splice(b, way ? f.start : f.end, f.end, b->data + f.start, way ? 0 : f.end - f.start);
    } else if (f.type == VARINT) {
        write_varint(b, f.value, f.end, (uint64_t)pick_number(seed));
    } else if (f.type != DELIMITED) {
        b->data[f.end - 1] = (uint8_t)rand_r(seed);
    } else {
        if (!change_field(b, f.content, f.end, seed))
            change_content(b, f.content, f.end, seed);
        write_varint(b, f.value, f.content, f.end - f.content + b->size - before);
    }
    return true;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
    buffer b = {.data = data, .size = size, .room = room};
    bool is_protobuf = size && data[0] == 8;
    bool changed = size <= room && (is_protobuf ? seed % 8 && change_field(&b, 0, size, &seed)
                                                : seed % 3 == 0 && change_number(&b, &seed));
    return changed ? b.size : LLVMFuzzerMutate(data, size, room);
}
