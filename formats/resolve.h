/* From a config to what the planner takes: a cluster, a mesh, a model's graph, a request. */
#ifndef SBP_FORMATS_RESOLVE_H
#define SBP_FORMATS_RESOLVE_H

#include "formats/config.h"
#include "models/t5.h"
#include "planner/plan.h"

/* The CPUs that a run was started on. They replace the config's device. */
typedef struct {
    int nodes, ranks_per_node;
    int64_t memory_bytes; /* a rank's share */
} sbp_host;

/* What a plan file has settled, in place of the config's `parallel` keys. */
typedef struct {
    const char *name;
    sbp_mesh mesh;
    int64_t accumulation;
} sbp_settled;

/* `host` is NULL when only planning. `mesh` may be NULL; if given, it supplies the number of
 * devices where the config does not. `precision` gets the config's, or the device's usual one. */
sbp_status sbp_resolve_cluster(sbp_cluster *out, sbp_dtype *precision, const sbp_config *config,
                               const sbp_host *host, const sbp_mesh *mesh, const char *mesh_where,
                               sbp_error *err);

sbp_status sbp_resolve_t5(sbp_t5 *out, const sbp_config *config, sbp_error *err);

/* Makes a plan, in `arena`, that has its request and nothing else yet. All but the first three
 * arguments may be NULL. */
sbp_status sbp_resolve_plan(sbp_plan **out, sbp_arena *arena, const sbp_config *config,
                            const sbp_graph *graph, const sbp_host *host,
                            const sbp_settled *settled, sbp_error *err);

void sbp_plan_warn(sbp_plan *plan, const char *line);

#endif
