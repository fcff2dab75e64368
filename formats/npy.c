/* The format: a magic word, a version, the header's length, and the header, which is a Python dict
 * of descr, fortran_order and shape. The data follows. */
#include "formats/npy.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_HEADER = 4096 };

static const char *value_of(const char *header, const char *key)
{
    const char *at = strstr(header, key);
    at = at ? strchr(at, ':') : NULL;
    return at ? at + 1 + strspn(at + 1, " ") : "";
}

static sbp_status read_type(sbp_npy *out, const char *type, sbp_error *err)
{
    if (strlen(type) < 5 || !strchr("<>|=", type[1]) || !strchr("iu", type[2]) ||
        !strchr("1248", type[3]) || type[4] != type[0])
        return SBP_BAD_INPUT(
            err, "its type is %.*s, and ids are integers; save it with astype(np.int32)",
            (int)strcspn(type, ",}"), type);
    out->is_big_endian = type[1] == '>';
    out->is_signed = type[2] == 'i';
    out->width_bytes = type[3] - '0';
    return SBP_OK;
}

/* Returns the number of dimensions that are longer than 1, or -1 if the shape is malformed. */
static int read_shape(int64_t *count, const char *shape)
{
    int long_ones = 0;
    *count = 1;
    if (*shape++ != '(')
        return -1;
    while (isdigit((unsigned char)*shape)) {
        char *end = NULL;
        int64_t extent = strtoll(shape, &end, 10);
        if (__builtin_mul_overflow(*count, extent, count))
            return -1;
        long_ones += extent > 1;
        shape = end + strspn(end, "L, ");
    }
    return *shape == ')' ? long_ones : -1;
}

sbp_status sbp_npy_parse(sbp_npy *out, sbp_bytes file, sbp_error *err)
{
    const unsigned char *start = (const unsigned char *)file.data;
    if (file.size < 12 || memcmp(start, "\x93NUMPY", 6) != 0)
        return SBP_BAD_INPUT(err, "this is not a .npy file; write it with numpy.save");
    size_t width = start[6] == 1 ? 2 : 4;
    size_t length = 0;
    for (size_t i = 0; i < width; i++)
        length |= (size_t)start[8 + i] << 8 * i;
    char header[LONGEST_HEADER + 1] = "";
    if (length > LONGEST_HEADER || length > file.size - 8 - width)
        return SBP_BAD_INPUT(err, "its header is damaged; write it again with numpy.save");
    memcpy(header, start + 8 + width, length);
    out->offset_bytes = (int64_t)(8 + width + length);
    SBP_TRY(read_type(out, value_of(header, "descr"), err));
    int long_ones = read_shape(&out->count, value_of(header, "shape"));
    if (long_ones < 0)
        return SBP_BAD_INPUT(err, "its shape is malformed; write it again with numpy.save");
    if (long_ones > 1 && *value_of(header, "fortran_order") == 'T')
        return SBP_BAD_INPUT(err, "it is in Fortran order; save np.ascontiguousarray(ids)");
    if (out->count > ((int64_t)file.size - out->offset_bytes) / out->width_bytes)
        return SBP_BAD_INPUT(err, "the file ends before its ids do; copy it again");
    if (out->offset_bytes + out->count * out->width_bytes < (int64_t)file.size)
        return SBP_BAD_INPUT(err, "more follows its array; save each array in a file of its own");
    return SBP_OK;
}

int64_t sbp_npy_at(const sbp_npy *npy, sbp_bytes file, int64_t index)
{
    const unsigned char *at =
        (const unsigned char *)file.data + npy->offset_bytes + index * npy->width_bytes;
    uint64_t value = 0;
    for (int i = 0; i < npy->width_bytes; i++) {
        unsigned byte = at[npy->is_big_endian ? i : npy->width_bytes - 1 - i];
        value = (i == 0 && npy->is_signed && byte > 127 ? UINT64_MAX : value) << 8 | byte;
    }
    return (int64_t)value;
}
