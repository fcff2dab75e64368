/* Protocol Buffers' wire format, for the few fields that are read without a decoder. */
#ifndef SBP_FORMATS_PROTOBUF_H
#define SBP_FORMATS_PROTOBUF_H

#include <stdint.h>

#include "formats/file.h"

/* A field's tag is its number times 8, plus one of these. */
enum { SBP_WIRE_VARINT = 0, SBP_WIRE_FIXED64 = 1, SBP_WIRE_SIZED = 2, SBP_WIRE_FIXED32 = 5 };

/* Moves `rest` past a field; false if none is whole. A varint has no `content`. */
bool sbp_wire_read(uint64_t *tag, sbp_bytes *content, sbp_bytes *rest);

/* Moves it past the next field that has this number and type. */
bool sbp_wire_find(sbp_bytes *content, sbp_bytes *rest, unsigned number, unsigned type);

#endif
