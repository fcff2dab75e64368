/* The format: the header's length as 8 little-endian bytes; the header, a JSON map from names to
 * {dtype, shape, data_offsets}; then the data, row-major and little-endian. */
#include "formats/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "formats/quantity.h"
#include "formats/value.h"
#include "libsbp/number.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored numbers are read as they lie");

typedef struct sbp_stored_type {
    const char *name;
    int64_t size_bytes;
    bool is_integer;
    double (*read)(const unsigned char *bytes);
} stored_type;

#define READER(name, type)                                                                         \
    static double name(const unsigned char *bytes)                                                 \
    {                                                                                              \
        type value;                                                                                \
        memcpy(&value, bytes, sizeof value);                                                       \
        return (double)value;                                                                      \
    }

READER(read_f64, double)
READER(read_f32, float)
READER(read_i64, int64_t)
READER(read_i32, int32_t)
READER(read_i16, int16_t)
READER(read_i8, int8_t)
READER(read_u32, uint32_t)
READER(read_u16, uint16_t)
READER(read_u8, uint8_t)

static double read_bf16(const unsigned char *bytes)
{
    return sbp_from_bf16((uint16_t)read_u16(bytes));
}

static double read_f16(const unsigned char *bytes)
{
    return sbp_from_fp16((uint16_t)read_u16(bytes));
}

static const stored_type types[] = {
    {.name = "F64", .size_bytes = 8, .read = read_f64},
    {.name = "F32", .size_bytes = 4, .read = read_f32},
    {.name = "F16", .size_bytes = 2, .read = read_f16},
    {.name = "BF16", .size_bytes = 2, .read = read_bf16},
    {.name = "I64", .size_bytes = 8, .is_integer = true, .read = read_i64},
    {.name = "I32", .size_bytes = 4, .is_integer = true, .read = read_i32},
    {.name = "I16", .size_bytes = 2, .is_integer = true, .read = read_i16},
    {.name = "I8", .size_bytes = 1, .is_integer = true, .read = read_i8},
    {.name = "U32", .size_bytes = 4, .is_integer = true, .read = read_u32},
    {.name = "U16", .size_bytes = 2, .is_integer = true, .read = read_u16},
    {.name = "U8", .size_bytes = 1, .is_integer = true, .read = read_u8},
    {.name = "BOOL", .size_bytes = 1, .is_integer = true, .read = read_u8}};

static bool read_integers(int64_t *out, const sbp_value *list, int most)
{
    bool read = list->kind == SBP_VALUE_LIST && list->members.count <= most;
    for (int i = 0; read && i < list->members.count; i++)
        read = sbp_integer_parse(&out[i], list->members.at[i].value->text) && out[i] >= 0;
    return read;
}

static sbp_status read_entry(sbp_stored *out, const sbp_value *entry, sbp_bytes data,
                             sbp_error *err)
{
    const char *type = sbp_value_get(entry, "dtype")->text;
    const sbp_value *shape = sbp_value_get(entry, "shape");
    int64_t offsets[2] = {0, -1};
    for (int t = 0; t < SBP_COUNT(types); t++)
        if (strcmp(types[t].name, type) == 0)
            out->type = &types[t];
    if (!read_integers(out->shape.extent, shape, SBP_MAX_DIMS) ||
        !read_integers(offsets, sbp_value_get(entry, "data_offsets"), 2) || offsets[1] < offsets[0])
        return SBP_BAD_INPUT(err, "its shape or data_offsets are malformed");
    out->shape.dims = shape->members.count;
    out->type_name = type;
    out->size_bytes = offsets[1] - offsets[0];
    bool is_empty = false;
    for (int d = 0; d < out->shape.dims; d++)
        is_empty |= out->shape.extent[d] == 0;
    if (!is_empty)
        SBP_TRY(sbp_shape_check(&out->shape, err));
    if (out->type &&
        out->size_bytes != (is_empty ? 0 : sbp_shape_elements(&out->shape) * out->type->size_bytes))
        return SBP_BAD_INPUT(err, "its data_offsets do not match its shape, %s",
                             sbp_shape_text(&out->shape).text);
    if ((size_t)offsets[1] > data.size)
        return SBP_BAD_INPUT(err,
                             "the file ends before this tensor does; copy or download it again");
    out->is_integer = out->type && out->type->is_integer;
    out->data = (const unsigned char *)data.data + offsets[0];
    return SBP_OK;
}

static int by_place(const void *a, const void *b)
{
    const sbp_stored *x = a;
    const sbp_stored *y = b;
    int64_t gap = x->data == y->data ? x->size_bytes - y->size_bytes : x->data - y->data;
    return (gap > 0) - (gap < 0);
}

/* The format allows no byte that belongs to no tensor, or to two. */
static sbp_status check_tiling(const sbp_safetensors *file, sbp_arena *arena, sbp_bytes data,
                               sbp_error *err)
{
    size_t count = (size_t)file->tensors.count;
    sbp_stored *sorted = SBP_COPY(arena, file->tensors.at, count);
    const unsigned char *at = (const unsigned char *)data.data;
    size_t tiled = 0;
    qsort(sorted, count, sizeof *sorted, by_place);
    for (; tiled < count && sorted[tiled].data == at; tiled++)
        at += sorted[tiled].size_bytes;
    if (tiled == count && (const char *)at == data.data + data.size)
        return SBP_OK;
    return SBP_BAD_INPUT(err, "%s is damaged: its tensors overlap, or leave a gap; save it again",
                         file->path);
}

static void add_tensor(sbp_safetensors *file, sbp_arena *arena, const sbp_stored *tensor)
{
    file->places.arena = arena;
    *sbp_name_slot(&file->places, tensor->name) =
        sbp_copy(arena, &file->tensors.count, sizeof(int));
    *SBP_PUSH(arena, file->tensors) = *tensor;
}

sbp_status sbp_safetensors_open(sbp_safetensors *out, sbp_arena *arena, const char *path,
                                sbp_error *err)
{
    enum { LENGTH_BYTES = 8, LONGEST_HEADER = 100000000 }; /* the format's own limit */
    sbp_bytes file;
    uint64_t length = 0;
    SBP_TRY(sbp_file_map(&file, arena, path, err));
    if (file.size > LENGTH_BYTES)
        memcpy(&length, file.data, LENGTH_BYTES);
    if (length == 0 || length > LONGEST_HEADER || length > file.size - LENGTH_BYTES ||
        file.data[LENGTH_BYTES] != '{')
        return SBP_BAD_INPUT(err, "%s is not a safetensors file, or is cut short%s", path,
                             file.size > 7 && memcmp(file.data, "version", 7) == 0
                                 ? "; it looks like a Git LFS pointer, so run git lfs pull"
                                 : "");
    const sbp_value *header = NULL;
    SBP_TRY(
        sbp_json_parse(&header, arena, (sbp_bytes){file.data + LENGTH_BYTES, length}, path, err));
    sbp_bytes data = {file.data + LENGTH_BYTES + length, file.size - LENGTH_BYTES - length};
    *out = (sbp_safetensors){.path = path, .header = {file.data, LENGTH_BYTES + length}};
    for (int i = 0; i < header->members.count; i++) {
        const sbp_member *member = &header->members.at[i];
        if (strcmp(member->key, "__metadata__") == 0)
            continue;
        sbp_stored tensor = {.name = member->key, .path = path};
        SBP_TRY_AT(path,
                   sbp_error_at(member->key, read_entry(&tensor, member->value, data, err), err),
                   err);
        add_tensor(out, arena, &tensor);
    }
    return check_tiling(out, arena, data, err);
}

static sbp_status add_listed(sbp_safetensors *out, sbp_arena *arena, sbp_map *opened,
                             const sbp_member *entry, sbp_error *err)
{
    const char *name = entry->value->text;
    const char *path = sbp_path_inside(arena, out->path, name);
    if (!entry->key || !*name || !path)
        return SBP_BAD_INPUT(err, "%s: \"%s\" is not a file in its folder", out->path, name);
    sbp_safetensors **file = (sbp_safetensors **)sbp_name_slot(opened, name);
    if (!*file) {
        *file = SBP_NEW(arena, sbp_safetensors, 1);
        SBP_TRY(sbp_safetensors_open(*file, arena, path, err));
    }
    const sbp_stored *tensor = sbp_safetensors_find(*file, entry->key);
    if (!tensor)
        return SBP_BAD_INPUT(err, "%s has no %s, which %s says it has; download both again",
                             (*file)->path, entry->key, out->path);
    add_tensor(out, arena, tensor);
    return SBP_OK;
}

sbp_status sbp_safetensors_open_model(sbp_safetensors *out, sbp_arena *arena,
                                      const char *config_path, sbp_error *err)
{
    const char *single = sbp_path_beside(arena, config_path, "model.safetensors");
    const char *index = sbp_print(arena, "%s.index.json", single);
    *out = (sbp_safetensors){0};
    if (sbp_path_is_taken(single))
        return sbp_safetensors_open(out, arena, single, err);
    if (!sbp_path_is_taken(index))
        return SBP_OK;
    const sbp_value *root = NULL;
    sbp_map opened = {.arena = arena};
    sbp_bytes text;
    out->path = index;
    SBP_TRY(sbp_file_read(&text, arena, index, SBP_MOST_FILE_BYTES, err));
    SBP_TRY(sbp_json_parse(&root, arena, text, index, err));
    const sbp_value *entries = sbp_value_get(root, "weight_map");
    for (int i = 0; i < entries->members.count; i++)
        SBP_TRY(add_listed(out, arena, &opened, &entries->members.at[i], err));
    return SBP_OK;
}

const sbp_stored *sbp_safetensors_find(const sbp_safetensors *file, const char *name)
{
    const int *place = sbp_name_find(&file->places, name);
    return place ? &file->tensors.at[*place] : NULL;
}

sbp_status sbp_stored_check(const sbp_stored *tensor, sbp_error *err)
{
    if (tensor && !tensor->type)
        return SBP_BAD_INPUT(
            err, "%s: %s: type \"%s\" is not supported; save it as F32, F16, BF16 or I64",
            tensor->path, tensor->name, tensor->type_name);
    return tensor && !tensor->size_bytes
               ? SBP_BAD_INPUT(err, "%s: %s is empty", tensor->path, tensor->name)
               : SBP_OK;
}

double sbp_stored_value(const sbp_stored *tensor, int64_t index)
{
    return tensor->type->read(tensor->data + index * tensor->type->size_bytes);
}

bool sbp_stored_look_alike(const sbp_stored *a, const sbp_stored *b)
{
    if (sbp_stored_check(a, NULL) != SBP_OK || sbp_stored_check(b, NULL) != SBP_OK ||
        !sbp_shape_equal(&a->shape, &b->shape))
        return false;
    int64_t count = sbp_shape_elements(&a->shape);
    for (int64_t i = 0; i < count; i += count / 1024 + 1)
        if (sbp_stored_value(a, i) != sbp_stored_value(b, i))
            return false;
    return true;
}

void sbp_stored_read(float *out, const sbp_stored *tensor, int64_t first, int64_t count)
{
    if (tensor->type->read == read_f32)
        memcpy(out, tensor->data + first * tensor->type->size_bytes, (size_t)count * sizeof *out);
    else
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)sbp_stored_value(tensor, first + i);
}

/* transformers wants the format in the metadata. Spaces pad the header, so that the data is
 * aligned. */
sbp_bytes sbp_safetensors_header(int64_t *size_bytes, sbp_arena *arena, sbp_slot *slots, int count)
{
    enum { ALIGNMENT = 64, MOST_BESIDES_NAME = 256 };
    size_t room = MOST_BESIDES_NAME;
    for (int i = 0; i < count; i++)
        room += strlen(slots[i].name) * strlen("\\u0000") + MOST_BESIDES_NAME;
    char *header = sbp_alloc(arena, room, 1);
    char *at = stpcpy(header + sizeof(uint64_t), "{\"__metadata__\":{\"format\":\"pt\"}");
    int64_t used = 0;
    for (int i = 0; i < count; i++) {
        sbp_text extents = {0};
        for (int d = 0; d < slots[i].shape.dims; d++)
            sbp_text_add(&extents, "%s%" PRId64, d ? "," : "", slots[i].shape.extent[d]);
        slots[i].offset_bytes = used;
        used += sbp_shape_elements(&slots[i].shape) * (int64_t)sizeof(float);
        at = stpcpy(at, ",\"");
        for (const unsigned char *c = (const unsigned char *)slots[i].name; *c; c++)
            at += sprintf(at, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
        at += snprintf(at, (size_t)(header + room - at),
                       "\":{\"dtype\":\"F32\",\"shape\":[%s],\"data_offsets\":[%" PRId64 ",%" PRId64
                       "]}",
                       extents.text, slots[i].offset_bytes, used);
    }
    for (*at++ = '}'; (at - header) % ALIGNMENT != 0;)
        *at++ = ' ';
    uint64_t length = (uint64_t)(at - header) - sizeof length;
    memcpy(header, &length, sizeof length);
    for (int i = 0; i < count; i++)
        slots[i].offset_bytes += at - header;
    *size_bytes = used + (at - header);
    return (sbp_bytes){header, (size_t)(at - header)};
}
