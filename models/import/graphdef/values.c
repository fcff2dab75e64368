/* TensorFlow's types, shapes, tensors and attributes. */
#include <string.h>

#include "models/import/graphdef/graphdef.h"

sbp_item sbp_graphdef_item(const char *type)
{
    static const char *const names[] = {/* in the order of sbp_item */
                                        "FLOAT",  "HALF",  "BFLOAT16", "DOUBLE", "BOOL",
                                        "INT8",   "UINT8", "INT16",    "UINT16", "INT32",
                                        "UINT32", "INT64", "UINT64"};
    for (int i = 0; i < SBP_COUNT(names) && strncmp(type, "DT_", 3) == 0; i++) {
        const char *rest =
            strncmp(type + 3, names[i], strlen(names[i])) ? "?" : type + 3 + strlen(names[i]);
        if (!*rest || strcmp(rest, "_REF") == 0)
            return (sbp_item)i;
    }
    return SBP_ITEM_OTHER;
}

static sbp_status read_number(double *out, const sbp_tree *field, sbp_error *err)
{
    if (field->name[0] == 't' && strcmp(field->name, "type") == 0)
        *out = sbp_graphdef_item(field->text);
    else if (!sbp_tree_number(out, field->text, field->size))
        return SBP_BAD_INPUT(err, "%s is \"%.40s\", which is not a number", field->name,
                             field->text);
    return SBP_OK;
}

sbp_status sbp_graphdef_shape(sbp_record *out, const sbp_tree *shape, sbp_error *err)
{
    out->has_shape = shape && strcmp(sbp_tree_text(shape, "unknown_rank"), "true") != 0;
    out->shape = (sbp_shape){0};
    if (sbp_tree_count(shape, "dim") > SBP_MAX_DIMS)
        return SBP_BAD_INPUT(err, "a tensor has at most %d dimensions", SBP_MAX_DIMS);
    SBP_EACH_CHILD (dim, shape, "dim") {
        double extent = 0;
        if (sbp_tree_child(dim, "size"))
            SBP_TRY(read_number(&extent, sbp_tree_child(dim, "size"), err));
        out->shape.extent[out->shape.dims++] = sbp_max(-1, sbp_whole(extent));
    }
    return SBP_OK;
}

/* The children that have one of the `names`, which NULL ends. */
static sbp_status read_numbers(sbp_numbers *out, sbp_arena *arena, const sbp_tree *message,
                               const char *const *names, sbp_error *err)
{
    for (; *names && !out->count; names++) {
        int count = sbp_tree_count(message, *names);
        double *next = count ? (*out = sbp_numbers_new(arena, count)).at : NULL;
        for (const sbp_tree *field = sbp_tree_child(message, *names); field && next;
             field = sbp_tree_again(field))
            SBP_TRY(read_number(next++, field, err));
    }
    return SBP_OK;
}

static sbp_status read_tensor(sbp_file_tensor *out, sbp_arena *arena, const sbp_tree *tensor,
                              sbp_error *err)
{
    static const char *const names[] = {"float_val",  "int_val",    "int64_val",
                                        "bool_val",   "double_val", "half_val",
                                        "uint32_val", "uint64_val", NULL};
    const sbp_tree *content = sbp_tree_child(tensor, "tensor_content");
    sbp_record record;
    sbp_numbers numbers = {0};
    SBP_TRY(sbp_graphdef_shape(&record, sbp_tree_child(tensor, "tensor_shape"), err));
    SBP_TRY(read_numbers(&numbers, arena, tensor, names, err));
    *out = (sbp_file_tensor){.shape = record.shape,
                             .item = sbp_graphdef_item(sbp_tree_text(tensor, "dtype")),
                             .encoding = SBP_ITEM_FP64,
                             .data = numbers.at,
                             .count = numbers.count};
    if (sbp_tree_child(tensor, "half_val")) { /* their bits */
        uint16_t *bits = SBP_NEW(arena, uint16_t, numbers.count);
        for (int i = 0; i < numbers.count; i++)
            bits[i] = (uint16_t)sbp_whole(numbers.at[i]);
        out->data = bits;
        out->encoding = SBP_ITEM_UINT16;
    }
    if (!content)
        return SBP_OK;
    double elements = 1;
    for (int d = 0; d < out->shape.dims; d++)
        elements *= (double)out->shape.extent[d];
    out->data = content->text;
    out->encoding = out->item;
    out->count = (int64_t)content->size / sbp_item_bytes(out->item);
    out->absence = (double)out->count == elements ? NULL : "they were stripped from the file";
    return SBP_OK;
}

sbp_status sbp_graphdef_attribute(sbp_attribute *out, sbp_arena *arena, const sbp_tree *value,
                                  sbp_error *err)
{
    static const char *const names[] = {"i", "f", "b", "type", NULL};
    const sbp_tree *list = sbp_tree_child(value, "list");
    const sbp_tree *tensor = sbp_tree_child(value, "tensor");
    const sbp_tree *function = sbp_tree_child(value, "func");
    out->text = function ? sbp_tree_text(function, "name") : sbp_tree_text(value, "s");
    out->reference =
        sbp_tree_child(value, "placeholder") ? sbp_tree_text(value, "placeholder") : NULL;
    if (!tensor)
        return read_numbers(&out->numbers, arena, list ? list : value, names, err);
    sbp_file_tensor *stored = SBP_NEW(arena, sbp_file_tensor, 1);
    out->tensor = stored;
    return read_tensor(stored, arena, tensor, err);
}
