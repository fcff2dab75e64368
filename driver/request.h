/* From a config to what the planner takes: a cluster, a mesh, a model's graph, a request. */
#ifndef SBP_DRIVER_REQUEST_H
#define SBP_DRIVER_REQUEST_H

#include "driver/config/config.h"
#include "models/families/t5.h"
#include "models/families/transformer.h"
#include "planner/plan.h"
#include "sbp/diagnose.h"

/* The devices that a run was started on. They replace the config's device. */
typedef struct {
    int nodes, ranks_per_node;
    int64_t memory_bytes; /* a rank's share */
    int64_t reserved_bytes;
    char gpu[128]; /* the model; "" for CPUs */
    bool is_measured;
    sbp_measured measured;
} sbp_host;

/* What a plan is made from. All but the config may be left zero. */
typedef struct {
    const sbp_config *config;
    const sbp_graph *graph; /* in place of the config's model */
    const sbp_host *host;
    int64_t accumulation; /* in place of the config's */
    const char
        *plan_file; /* its name, if one settles the layouts in place of the `parallel` keys, */
    sbp_mesh mesh;  /* with its mesh, */
    int stages, interleave;
    bool is_own_plan; /* that file was just made from this config */
} sbp_plan_input;

/* `host` is NULL when only planning. `mesh` may be NULL; if given, it supplies the number of
 * devices where the config does not, with `stages` unless that is 0. `precision` gets the config's,
 * or the device's usual one. */
sbp_status sbp_resolve_cluster(sbp_cluster *out, sbp_dtype *precision, const sbp_config *config,
                               const sbp_host *host, const sbp_mesh *mesh, int stages,
                               const char *mesh_where, sbp_error *err);

/* The config's cluster; where its size is open, the fewest whole nodes that hold `devices`. */
sbp_status sbp_resolve_cluster_around(sbp_cluster *out, const sbp_config *config, int devices,
                                      sbp_error *err);

sbp_status sbp_resolve_t5(sbp_t5 *out, sbp_arena *arena, const sbp_config *config, sbp_error *err);

/* For a config whose model is not a T5. */
sbp_status sbp_resolve_transformer(sbp_transformer *out, sbp_architecture **architecture,
                                   const sbp_config *config, sbp_error *err);

/* Gives the plan its graph. The plan has its mesh and accumulation. */
sbp_status sbp_resolve_model(sbp_plan *plan, const sbp_config *config, sbp_dtype precision,
                             const char *accumulation_where, sbp_error *err);

/* The same for a model file or model.graph. `precision` is for a graph that has no types. */
sbp_status sbp_resolve_import(sbp_plan *plan, const sbp_config *config, sbp_dtype precision,
                              sbp_error *err);
void sbp_plan_warn_of_unknown_ops(sbp_plan *plan); /* with their cost, so it needs the schedule */

/* Expects the plan's graph, strategy and constraints. */
sbp_status sbp_resolve_target(sbp_plan *plan, const sbp_config *config, sbp_error *err);

const char *sbp_activation_op(const char *name);     /* for one of transformers' names */
const char *sbp_heads_key(const sbp_config *config); /* what its model calls their number */

/* Makes a plan that has its request and nothing else yet. It lives in `arena`, and frees it. */
sbp_status sbp_resolve_plan(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                            sbp_error *err);

/* The same, searched over all that the config leaves open.
 * On failure `*out` is the attempt that failed. */
sbp_status sbp_plan_find(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                         sbp_error *err);

/* sbp_diagnose_config(), with the findings in `arena`. */
sbp_status sbp_find_conflicts(sbp_findings **out, sbp_arena *arena, const sbp_plan_input *input,
                              sbp_error *err);

/* A failure's text, as much of it as a message holds. */
sbp_status sbp_findings_raise(const sbp_findings *findings, sbp_error *err);

void sbp_plan_warn(sbp_plan *plan, const char *line);
void sbp_plan_warn_if_set(sbp_plan *plan, const sbp_config *config, const char *key,
                          const char *reason);

#endif
