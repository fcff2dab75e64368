#include "formats/protobuf.h"

static bool skip(sbp_bytes *rest, uint64_t size)
{
    if (size > rest->size)
        return false;
    *rest = (sbp_bytes){rest->data + size, rest->size - size};
    return true;
}

static bool read_varint(uint64_t *out, sbp_bytes *rest)
{
    *out = 0;
    for (int shift = 0; shift < 64 && skip(rest, 1); shift += 7) {
        *out |= (uint64_t)(rest->data[-1] & 0x7f) << shift;
        if (!(rest->data[-1] & 0x80))
            return true;
    }
    return false;
}

bool sbp_wire_read(uint64_t *tag, sbp_bytes *content, sbp_bytes *rest)
{
    if (!read_varint(tag, rest))
        return false;
    unsigned type = *tag & 7;
    uint64_t size = type == SBP_WIRE_FIXED64 ? 8 : 4;
    if (type == SBP_WIRE_VARINT)
        return read_varint(&size, rest);
    if (type != SBP_WIRE_FIXED64 && type != SBP_WIRE_FIXED32 &&
        (type != SBP_WIRE_SIZED || !read_varint(&size, rest)))
        return false;
    *content = (sbp_bytes){rest->data, size};
    return skip(rest, size);
}

bool sbp_wire_find(sbp_bytes *content, sbp_bytes *rest, unsigned number, unsigned type)
{
    for (uint64_t tag = 0; sbp_wire_read(&tag, content, rest);)
        if (tag == (number << 3 | type))
            return true;
    return false;
}
