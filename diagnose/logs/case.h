/* An incident under diagnosis: what the log and the flags say together, and the finding so far. */
#ifndef SBP_DIAGNOSE_LOGS_CASE_H
#define SBP_DIAGNOSE_LOGS_CASE_H

#include "diagnose/logs/incident.h"
#include "libsbp/base/map.h"

typedef struct {
    sbp_arena *arena, *scratch; /* of the findings; of this case */
    sbp_map *routes;            /* shared by all cases */
    const sbp_incident *incident;
    sbp_finding *finding;
    const char *type;   /* OneFlow's name for the op's kind; "" if it is unknown */
    bool has_one_shape; /* that kind has, for all inputs but the scalars */
    sbp_mesh mesh;
    const sbp_shape *shapes; /* of all inputs, or of a sibling error's one tensor; or NULL */
    const sbp_shape *to;     /* or NULL */
    const sbp_dtype *dtype;  /* or NULL */
    const char *misfit;      /* why the flags cannot be about this op; or NULL */
    bool skips_audit, is_audited;
} sbp_case;

void sbp_diagnose_mismatch(sbp_case *c);
void sbp_diagnose_sibling(sbp_case *c);

void sbp_case_note(sbp_case *c, const char *format, ...) SBP_PRINTF(2);
void sbp_case_cause(sbp_case *c, const char *format, ...) SBP_PRINTF(2);
sbp_fix *sbp_case_fix(sbp_case *c, const char *format, ...) SBP_PRINTF(2);

/* Notes which flags would settle `what`, if the shapes or the mesh are unknown. */
void sbp_case_ask(sbp_case *c, const char *what);

/* Whether two layouts differ on an axis. On one of a single device, none do. */
bool sbp_case_differs(const sbp_case *c, const sbp_layout *a, const sbp_layout *b, int axis);

/* The op's type, from a name such as "model.fc-matmul-12" or "model.fc-matmul_41_grad_b". */
const char *sbp_oneflow_type(sbp_arena *arena, const char *name);

/* Fills in the finding's unsound and missing candidates, or notes what that would take. `rows` are
 * for the whole mesh. */
void sbp_case_audit(sbp_case *c, const sbp_row_list *rows, bool rows_are_whole);
bool sbp_audit_knows(const char *type);

/* OneFlow allows none. */
bool sbp_has_empty_shard(const sbp_shape *shape, const sbp_mesh *mesh, const sbp_layout *layout);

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

/* "no traffic", "18.0 MiB a device", or "some traffic" if it was not measured. */
const char *sbp_traffic_text(sbp_case *c, sbp_traffic traffic);

/* "x = x.to_global(placement=..., sbp=[...])"; `placement` and `layout` may be NULL. */
const char *sbp_to_global(sbp_arena *arena, const char *name, const char *placement,
                          const sbp_layout *layout);

#endif
