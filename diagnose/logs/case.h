/* An incident under diagnosis: what the log and the flags say together, and the finding so far. */
#ifndef SBP_DIAGNOSE_LOGS_CASE_H
#define SBP_DIAGNOSE_LOGS_CASE_H

#include "diagnose/logs/incident.h"
#include "libsbp/base/map.h"

struct sbp_case {
    sbp_arena *arena, *scratch; /* of the findings; of this case */
    sbp_map *routes;            /* shared by all cases */
    const sbp_incident *incident;
    const sbp_log_dialect *dialect;
    const sbp_model_facts *model; /* or NULL */
    sbp_finding *finding;
    const char *name;   /* of the op, in short; or NULL */
    const char *type;   /* OneFlow's name for the op's kind; "" if it is unknown */
    bool has_one_shape; /* that kind has, for all inputs but the scalars */
    sbp_mesh mesh;
    const sbp_shape *shapes; /* of all inputs, or of another kind's one tensor; or NULL */
    const sbp_shape *to;     /* or NULL */
    const sbp_dtype *dtype;  /* or NULL */
    const char *misfit;      /* why the flags cannot be about this op; or NULL */
    bool skips_audit, is_audited;
};

void sbp_case_note(sbp_case *c, const char *format, ...) SBP_PRINTF(2);
void sbp_case_cause(sbp_case *c, const char *format, ...) SBP_PRINTF(2);
sbp_fix *sbp_case_fix(sbp_case *c, const char *format, ...) SBP_PRINTF(2);

/* Notes which flags would settle `what`, if the shapes or the mesh are unknown. */
void sbp_case_ask(sbp_case *c, const char *what);

/* Whether two layouts differ on an axis. On one of a single device, none do. */
bool sbp_case_differs(const sbp_case *c, const sbp_layout *a, const sbp_layout *b, int axis);

/* "mesh axis 0", "mesh dimensions 'dp' and 'tp'" */
const char *sbp_case_axes_text(const sbp_case *c, unsigned axes);

/* The layout as the framework writes it. */
const char *sbp_case_layout_text(const sbp_case *c, const sbp_layout *layout);

/* How many ways the case's mesh splits a dimension; 0 if the log does not say. */
int64_t sbp_case_ways(const sbp_case *c, const sbp_layout *layout, int dim);

bool sbp_has_empty_shard(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout);

/* Whether the framework can be relied on to run a tensor that lies so on `mesh`. */
bool sbp_split_is_allowed(sbp_split_rule rule, const sbp_shape *shape, const sbp_mesh *mesh,
                          const sbp_layout *layout);

/* `layout` with `state` on these axes. */
sbp_layout sbp_layout_with(sbp_layout layout, unsigned axes, int state);
sbp_layout sbp_layout_everywhere(int axes, int state);

/* One reshard. A log names no network, so routes are ranked by bytes. Without the shape or the
 * mesh, those are for stand-ins: they rank routes, and are never shown. */
typedef struct {
    int64_t bytes; /* sent per device */
    bool is_measured;
    bool makes_partial; /* which costs nothing now, and a sum later */
    const char *how;    /* "slice", "all_reduce on mesh axis 0, then all_gather on mesh axis 1" */
} sbp_traffic;

/* `shape` may be NULL. `ends` are the two placements; NULL for the case's mesh. */
sbp_traffic sbp_case_traffic(sbp_case *c, const sbp_shape *shape, const sbp_layout *from,
                             const sbp_layout *to, const sbp_placement *ends);

/* "no traffic", "18.0 MiB per device", or "some traffic" if it was not measured. */
const char *sbp_traffic_text(sbp_case *c, sbp_traffic traffic);

/* Adds the fix that reshards `tensor` before the op. Its text starts with `purpose`. */
void sbp_case_offer_reshard(sbp_case *c, const char *purpose, const char *tensor,
                            const sbp_shape *shape, const sbp_layout *from, const sbp_layout *to,
                            const sbp_spec_order *order);

#endif
