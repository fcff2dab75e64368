/* A plan file, read without its model. Each entry is checked against the mesh, and not against the
 * others. */
#ifndef SBP_REPORT_PLAN_FILE_SAVED_H
#define SBP_REPORT_PLAN_FILE_SAVED_H

#include "report/plan_file/plan_file.h"
#include "sbp/saved.h"

/* A tensor, with the op that has its name. */
typedef struct {
    const char *name;
    sbp_tensor_kind kind;
    sbp_shape shape;
    bool has[SBP_STATIONS];
    sbp_layout layout[SBP_STATIONS];
    int stage;          /* of a parameter */
    sbp_row signature;  /* without operands if no op has the name */
    sbp_recompute mode; /* of the layer that makes it */
    sbp_words reshards; /* each as "purpose: from -> to by steps" */
    int64_t compute_ns, reshard_ns, held_bytes;
} sbp_saved_tensor;

struct sbp_saved_plan {
    sbp_arena *arena;
    const char *name; /* for messages */
    const sbp_value *root;
    sbp_parallel parallel;
    sbp_pipeline pipeline;
    int layers;
    sbp_recompute *recompute;
    int64_t step_ns, compute_ns, reshard_ns, bubble_ns, peak_bytes;
    int inner_reshards; /* of the forward pass */
    SBP_LIST(sbp_saved_tensor) tensors;
    sbp_map names;
};

const sbp_saved_tensor *sbp_saved_plan_find(const sbp_saved_plan *plan, const char *name);

/* Of `section`.`key`; "" if it is absent. */
const char *sbp_saved_plan_text(const sbp_saved_plan *plan, const char *section, const char *key);

sbp_text sbp_saved_plan_recompute_text(const sbp_saved_plan *plan); /* "3 full, 21 selective" */

#endif
