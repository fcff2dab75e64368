#include "models/import/file.h"

#include "formats/encoding.h"
#include "libsbp/number.h"

static const struct {
    int size_bytes;
    sbp_dtype type;
    bool is_signed; /* of integers */
} items[] = {
    [SBP_ITEM_FP32] = {.size_bytes = 4, .type = SBP_FP32},
    [SBP_ITEM_FP16] = {.size_bytes = 2, .type = SBP_FP16},
    [SBP_ITEM_BF16] = {.size_bytes = 2, .type = SBP_BF16},
    [SBP_ITEM_FP64] = {.size_bytes = 8, .type = SBP_FP32},
    [SBP_ITEM_BOOL] = {.size_bytes = 1, .type = SBP_BYTES},
    [SBP_ITEM_INT8] = {.size_bytes = 1, .type = SBP_BYTES, .is_signed = true},
    [SBP_ITEM_UINT8] = {.size_bytes = 1, .type = SBP_BYTES},
    [SBP_ITEM_INT16] = {.size_bytes = 2, .type = SBP_INT32, .is_signed = true},
    [SBP_ITEM_UINT16] = {.size_bytes = 2, .type = SBP_INT32},
    [SBP_ITEM_INT32] = {.size_bytes = 4, .type = SBP_INT32, .is_signed = true},
    [SBP_ITEM_UINT32] = {.size_bytes = 4, .type = SBP_INT32},
    [SBP_ITEM_INT64] = {.size_bytes = 8, .type = SBP_INT64, .is_signed = true},
    [SBP_ITEM_UINT64] = {.size_bytes = 8, .type = SBP_INT64},
    [SBP_ITEM_PACKED] = {.size_bytes = 1, .type = SBP_BYTES},
    [SBP_ITEM_OTHER] = {.size_bytes = 1, .type = SBP_BYTES},
};

int sbp_item_bytes(sbp_item item)
{
    return items[item].size_bytes;
}

sbp_dtype sbp_item_type(sbp_item item)
{
    return items[item].type;
}

double sbp_file_tensor_at(const sbp_file_tensor *stored, int64_t index)
{
    int size = sbp_item_bytes(stored->encoding);
    uint64_t bits = 0;
    double wide = 0;
    if (stored->count == 0)
        return 0;
    const unsigned char *bytes =
        (const unsigned char *)stored->data + sbp_min(index, stored->count - 1) * size;
    bool is_negative = items[stored->encoding].is_signed && bytes[size - 1] >> 7;
    for (int b = 7; b >= 0; b--)
        bits = bits << 8 | (b < size ? bytes[b] : is_negative ? 0xff : 0);
    switch (stored->encoding) {
    case SBP_ITEM_FP32:
        return sbp_float_of_bits((uint32_t)bits);
    case SBP_ITEM_FP64:
        memcpy(&wide, &bits, sizeof wide);
        return wide;
    default: /* halves may be stored as wider integers */
        return stored->item == SBP_ITEM_FP16   ? sbp_from_fp16((uint16_t)bits)
               : stored->item == SBP_ITEM_BF16 ? sbp_from_bf16((uint16_t)bits)
               : is_negative                   ? (double)(int64_t)bits
                                               : (double)bits;
    }
}

sbp_file_node *sbp_file_add_node(sbp_arena *arena, sbp_file_graph *graph, sbp_file_kind kind,
                                 const char *type, const char *name)
{
    sbp_file_node *node = SBP_PUSH(arena, graph->nodes);
    *node = (sbp_file_node){.kind = kind, .name = name, .type = type};
    return node;
}

sbp_attribute *sbp_file_add_attribute(sbp_arena *arena, sbp_file_node *node, const char *name)
{
    sbp_attribute *attribute = SBP_PUSH(arena, node->attributes);
    attribute->name = name;
    return attribute;
}

sbp_record *sbp_file_add_record(sbp_arena *arena, sbp_file_graph *graph, const char *tensor)
{
    graph->records.arena = arena;
    return *sbp_name_slot(&graph->records, tensor) = SBP_NEW(arena, sbp_record, 1);
}

const sbp_record *sbp_file_record(const sbp_file_graph *graph, const char *tensor)
{
    static const sbp_record none;
    const sbp_record *record = sbp_name_find(&graph->records, tensor);
    return record ? record : &none;
}

const sbp_attribute *sbp_file_attribute(const sbp_file_node *node, const char *name)
{
    for (int a = 0; a < node->attributes.count; a++)
        if (strcmp(node->attributes.at[a].name, name) == 0)
            return &node->attributes.at[a];
    return NULL;
}

sbp_numbers sbp_numbers_new(sbp_arena *arena, int64_t count)
{
    return (sbp_numbers){(int)count, SBP_NEW(arena, double, count)};
}

const char *sbp_name_copy(sbp_arena *arena, const char *name)
{
    char *copy = sbp_copy(arena, name, strlen(name) + 1);
    bool is_utf8 = sbp_is_utf8(name, strlen(name));
    for (unsigned char *c = (unsigned char *)copy; *c; c++)
        if (*c < ' ' || *c == 0x7f || (*c > 0x7f && !is_utf8))
            *c = '?';
    return copy;
}

/* An ONNX file begins with the tag of its field 1. */
const char *sbp_content_ending(sbp_bytes bytes)
{
    char start[32];
    const char *encoding = sbp_encoding_take(&bytes);
    if (encoding) {
        bytes.size = (size_t)sbp_min((int64_t)bytes.size, sizeof start / 2);
        bytes = (sbp_bytes){start, sbp_text_decode_part(start, encoding, bytes)};
    }
    if (sbp_bytes_begin(bytes, "<?xml") || sbp_bytes_begin(bytes, "<net"))
        return ".xml";
    return sbp_bytes_begin(bytes, "\x08")     ? ".onnx"
           : sbp_bytes_begin(bytes, "node {") ? ".pbtxt"
                                              : "";
}

int64_t sbp_whole(double number)
{
    return isnan(number) ? 0 : (int64_t)fmax(-0x1p61, fmin(number, 0x1p61));
}
