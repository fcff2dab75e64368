/* What differs between frameworks in a finding: their words, the splits that they allow, and how a
 * fix is written. Their messages are rows of phrases (reader.h). The judging is shared. */
#ifndef SBP_DIAGNOSE_LOGS_DIALECT_H
#define SBP_DIAGNOSE_LOGS_DIALECT_H

#include "libsbp/layout.h"

typedef struct sbp_case sbp_case;

typedef enum {
    SBP_SPLITS_ANY,    /* also those that leave a shard empty */
    SBP_SPLITS_FILLED, /* no empty shard, and none that is uneven on a mesh of several axes */
    SBP_SPLITS_EVEN
} sbp_split_rule;

/* What a PartitionSpec says besides a layout. All zero is the order of the mesh. */
typedef struct {
    int depth[SBP_MAX_AXES]; /* of the axes that split one dimension, the deeper splits later */
    int dims;                /* 0 if that is unknown */
    bool may_be_promoted;    /* leading dimensions may come from broadcasting alone */
} sbp_spec_order;

typedef enum {
    SBP_DEGREE_TENSOR,
    SBP_DEGREE_PIPELINE,
    SBP_DEGREE_EXPERT,
    SBP_DEGREE_SEQUENCE,
    SBP_DEGREE_DATA,
    SBP_DEGREE_MODEL, /* all but the last together */
    SBP_DEGREES
} sbp_logged_degree;

typedef enum {
    SBP_QUANTITY_UNNAMED,
    SBP_QUANTITY_HEADS,
    SBP_QUANTITY_KEY_VALUE_HEADS,
    SBP_QUANTITY_EXPERTS,
    SBP_QUANTITY_LAYERS,
    SBP_QUANTITY_VOCABULARY,
    SBP_QUANTITY_FEED_FORWARD,
    SBP_QUANTITY_SEQUENCE,
    SBP_QUANTITY_BATCH,
    SBP_QUANTITY_DEVICES,
    SBP_QUANTITIES
} sbp_logged_quantity;

/* Every function gives code, in the arena of the findings. One that the framework's messages never
 * call for is NULL. */
typedef struct {
    const char *name, *title; /* the name is NULL where the log does not tell the framework */
    const char *axis, *axes;  /* its words for those of a mesh */
    sbp_split_rule splits;

    const char *(*layout)(const sbp_case *c, const sbp_layout *layout, const sbp_spec_order *order);
    const char *(*reshard)(const sbp_case *c, const char *tensor, const sbp_layout *layout,
                           const sbp_spec_order *order);
    /* In place of the layout that was refused. */
    const char *(*declare)(const sbp_case *c, const sbp_layout *layout);
    const char *(*pad)(const sbp_case *c, const sbp_shape *from, const sbp_shape *to);
    /* The case's mesh with other sizes. Without `mesh`, one of all devices, on which `axis` has
     * `ways` and a first axis has the rest. */
    const char *(*resize)(const sbp_case *c, const sbp_mesh *mesh, int axis, int64_t ways);
    const char *(*name_axes)(const sbp_case *c); /* makes a mesh, where the log names no axes */
    const char *replicate;                       /* x, on any mesh */

    /* Flags or arguments, with a $ for the number; or NULL. */
    const char *degree_flag[SBP_DEGREES], *size_flag[SBP_QUANTITIES];
    bool repeats_key_value_heads, pads_vocabulary, has_uneven_stages;
} sbp_log_dialect;

extern const sbp_log_dialect sbp_oneflow_log, sbp_torch_log, sbp_jax_log, sbp_xla_log,
    sbp_megatron_log, sbp_deepspeed_log, sbp_autotp_log, sbp_vllm_log, sbp_sglang_log, sbp_tgi_log,
    sbp_torchtitan_log, sbp_flagless_log;

/* The finding for a message that leaves nothing to work out. In each text $op stands for the op,
 * and $0 to $2 for the incident's details. A fix is left out if the log lacks one that it needs,
 * and so is the part of a cause that stands in braces. */
typedef struct {
    const char *cause;
    struct {
        const char *text, *code;
    } fixes[2];
    const char *note;
    bool is_unknown;
} sbp_advice;

#endif
