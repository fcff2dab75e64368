/* The frameworks that take a layout for each parameter and input. They differ in how they spell it,
 * and in what they make of an uneven split. */
#ifndef SBP_REPORT_EXPORT_DIALECT_H
#define SBP_REPORT_EXPORT_DIALECT_H

#include "report/export/placed.h"

/* One mesh axis splits a dimension, or what the earlier axes left of it. */
typedef struct {
    int64_t extent;
    int parts;
    const sbp_mesh *mesh;
} sbp_split;

typedef struct {
    const char *text; /* what the framework does in place of our split; NULL if it does the same */
    bool is_refusal;
} sbp_split_objection;

typedef struct sbp_dialect {
    const char *name;
    sbp_split_objection (*objection)(sbp_arena *arena, sbp_split split);
    bool places_stages;
    void (*write_preamble)(const sbp_export *e);
    void (*write_layout)(const sbp_export *e, const sbp_sharding *sharding); /* as Python */
    void (*write_member)(sbp_json *json, const sbp_sharding *sharding);
} sbp_dialect;

extern const sbp_dialect sbp_torch_dialect, sbp_jax_dialect, sbp_oneflow_dialect;

/* Python's: (4,) or (4, 2). */
void sbp_write_tuple_item(FILE *out, int index, int count, const char *item);
void sbp_write_mesh_shape(const sbp_export *e);

const char *sbp_device_kind(const sbp_export *e); /* "cpu" or "cuda" */

#endif
