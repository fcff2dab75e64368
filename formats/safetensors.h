/* safetensors files. They are read by mapping, so a rank touches only the parts that it needs. */
#ifndef SBP_FORMATS_SAFETENSORS_H
#define SBP_FORMATS_SAFETENSORS_H

#include "formats/file.h"
#include "libsbp/base/map.h"
#include "libsbp/layout.h"

typedef struct {
    const char *name, *path, *type_name;
    const struct sbp_stored_type *type; /* NULL if it is not read */
    bool is_integer;
    sbp_shape shape;
    const unsigned char *data;
    int64_t size_bytes;
} sbp_stored;

typedef struct {
    const char *path;
    sbp_bytes header; /* with its length; none for an index */
    SBP_LIST(sbp_stored) tensors;
    sbp_map places; /* in that list, by name */
} sbp_safetensors;

/* Checks that every tensor lies inside the file. The result lives as long as `arena`. */
sbp_status sbp_safetensors_open(sbp_safetensors *out, sbp_arena *arena, const char *path,
                                sbp_error *err);

/* The weights beside a config.json: model.safetensors, or all the files that its index lists.
 * Leaves `out->path` NULL if there are none. */
sbp_status sbp_safetensors_open_model(sbp_safetensors *out, sbp_arena *arena,
                                      const char *config_path, sbp_error *err);

const sbp_stored *sbp_safetensors_find(const sbp_safetensors *file, const char *name); /* or NULL */

/* Call it before reading a tensor; one that goes unread may be of any kind. Accepts NULL. */
sbp_status sbp_stored_check(const sbp_stored *tensor, sbp_error *err);

/* By a sample of their values, which tells trained tensors apart. */
bool sbp_stored_look_alike(const sbp_stored *a, const sbp_stored *b);

double sbp_stored_value(const sbp_stored *tensor, int64_t index);
void sbp_stored_read(float *out, const sbp_stored *tensor, int64_t first, int64_t count);

/* An fp32 tensor in a file that is to be written. */
typedef struct {
    const char *name;
    sbp_shape shape;
    int64_t offset_bytes; /* in the file */
} sbp_slot;

/* What the file starts with. Sets the slots' offsets, and the file's size. */
sbp_bytes sbp_safetensors_header(int64_t *size_bytes, sbp_arena *arena, sbp_slot *slots, int count);

#endif
