/* The decoder copies every field, and nearly all of a model is weights that no plan reads. So they
 * are taken out first, and stay where the file is mapped. */
#include <string.h>

#include "formats/protobuf.h"
#include "models/import/onnx/onnx.h"

enum { SIZE_BYTES = 5 }; /* the longest that the decoder reads */

/* The tags of a model's graph, of its initializers, and of their raw data. */
static const uint64_t path[] = {7 << 3 | SBP_WIRE_SIZED, 5 << 3 | SBP_WIRE_SIZED,
                                9 << 3 | SBP_WIRE_SIZED};

typedef struct {
    sbp_arena *arena;
    sbp_onnx_parts *parts;
    char *out; /* NULL while it only measures */
    size_t size;
} splitter;

static void put(splitter *s, const void *data, size_t size)
{
    if (s->out)
        memcpy(s->out + s->size, data, size);
    s->size += size;
}

static bool split(splitter *s, sbp_bytes rest, int depth)
{
    sbp_bytes raw = {0};
    for (const char *start = rest.data; rest.size; start = rest.data) {
        uint64_t tag = 0;
        sbp_bytes content = {0};
        if (!sbp_wire_read(&tag, &content, &rest))
            return false;
        if (tag != path[depth]) {
            put(s, start, (size_t)(rest.data - start));
        } else if (depth + 1 == SBP_COUNT(path)) {
            raw = content;
        } else {
            put(s, (unsigned char[1 + SIZE_BYTES]){(unsigned char)tag}, 1 + SIZE_BYTES);
            size_t first = s->size;
            if (!split(s, content, depth + 1))
                return false;
            for (int b = 0; s->out && b < SIZE_BYTES; b++)
                s->out[first - SIZE_BYTES + b] =
                    (char)(((s->size - first) >> 7 * b & 0x7f) | (b + 1 < SIZE_BYTES) << 7);
        }
    }
    if (s->out && depth + 1 == SBP_COUNT(path))
        *SBP_PUSH(s->arena, s->parts->raw_data) = raw;
    return true;
}

bool sbp_onnx_split(sbp_onnx_parts *out, sbp_arena *arena, sbp_bytes model)
{
    splitter s = {.arena = arena, .parts = out};
    *out = (sbp_onnx_parts){0};
    if (!split(&s, model, 0))
        return false;
    s = (splitter){.arena = arena, .parts = out, .out = sbp_alloc(arena, s.size + 1, 1)};
    split(&s, model, 0);
    out->model = (sbp_bytes){s.out, s.size};
    return true;
}
