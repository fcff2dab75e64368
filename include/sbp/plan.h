/* Planning: signatures of one op, the route of one reshard, and the plan of a whole step. */
#ifndef SBP_PLAN_H
#define SBP_PLAN_H

#include <stdio.h>

#include "sbp/config.h"
#include "sbp/graph.h"

typedef struct sbp_plan sbp_plan;
typedef struct sbp_route sbp_route;

typedef enum { SBP_FORMAT_TEXT, SBP_FORMAT_JSON } sbp_format;

/* Chooses a layout for every tensor of `graph`, or of the config's model if `graph` is NULL. A
 * graph of your own is one micro-batch. Keeps no pointer to either argument.
 * Returns SBP_ERR_INFEASIBLE if the constraints leave no plan, or the plan does not fit in memory;
 * sbp/diagnose.h then finds fixes. On failure `*out` is NULL. */
SBP_API sbp_status sbp_plan_create(sbp_plan **out, const sbp_config *config, const sbp_graph *graph,
                                   sbp_error *err);
SBP_API void sbp_plan_free(sbp_plan *plan); /* accepts NULL */

SBP_API double sbp_plan_step_seconds(const sbp_plan *plan);
SBP_API int64_t sbp_plan_peak_bytes(const sbp_plan *plan); /* on the fullest device */

/* The layout in which the named tensor is stored or produced. */
SBP_API sbp_status sbp_plan_layout(sbp_layout *out, const sbp_plan *plan, const char *tensor,
                                   sbp_error *err);

/* A plan as data. Stage s has the ranks from s times the mesh's devices on. Texts are borrowed. */
typedef struct {
    sbp_mesh mesh; /* of one stage */
    int stages, interleave;
    const char *schedule; /* "1f1b", "interleaved" or "zero_bubble" */
    int64_t micro_batches;
    int ops, reshards; /* how many the two functions below have */
} sbp_plan_outline;

SBP_API sbp_plan_outline sbp_plan_outline_of(const sbp_plan *plan);

typedef struct {
    const char *name;
    sbp_dtype dtype;
    sbp_shape shape; /* in one micro-batch */
    sbp_layout layout;
} sbp_planned_tensor;

/* An op with its signature. They are numbered from 0, in the order of the forward pass. */
typedef struct {
    const char *name, *type;
    int stage, layer; /* the latter is -1 outside all layers */
    int inputs, outputs;
    sbp_planned_tensor input[SBP_MAX_INPUTS], output[SBP_MAX_OUTPUTS];
} sbp_planned_op;

SBP_API sbp_status sbp_plan_op(sbp_planned_op *out, const sbp_plan *plan, int index,
                               sbp_error *err);

/* A tensor's way from one layout to another in a stage, or from one stage to another. */
typedef struct {
    sbp_planned_tensor from, to;
    int from_stage, to_stage;
    const char *purpose; /* "forward", "backward", "gradient", "reduce" or "update" */
    int64_t count;       /* in a step */
} sbp_planned_reshard;

/* `route` may be NULL. Else it gets the plan's steps for that tensor, dense, on those stages'
 * ranks. It is yours to run with sbp/run.h, and to free. */
SBP_API sbp_status sbp_plan_reshard(sbp_planned_reshard *out, sbp_route **route,
                                    const sbp_plan *plan, int index, sbp_error *err);

/* What the user should know about the input, a line each; "" if nothing. Borrowed. */
SBP_API const char *sbp_plan_warnings(const sbp_plan *plan);

/* TEXT is one screen for people. JSON is the plan file, which training can run. */
SBP_API sbp_status sbp_plan_write(FILE *out, const sbp_plan *plan, sbp_format format,
                                  sbp_error *err);

/* Writes one HTML page that shows the plan, and needs no network. */
SBP_API sbp_status sbp_plan_write_html(FILE *out, const sbp_plan *plan, sbp_error *err);

/* Writes the problem that the solver solved, as IOPDDL JSON with costs in nanoseconds. */
SBP_API sbp_status sbp_plan_write_problem(FILE *out, const sbp_plan *plan, sbp_error *err);

/* On 3 or more mesh axes, or under a binding memory limit, BEST plans again only for the most
 * promising alternatives. In text it also lists only those. */
typedef enum { SBP_EXPLAIN_BEST, SBP_EXPLAIN_ALL } sbp_explain_scope;

/* Writes why an op or a tensor has its layout, and what a step would take with each other. */
SBP_API sbp_status sbp_plan_explain(FILE *out, const sbp_plan *plan, const char *name,
                                    sbp_explain_scope scope, sbp_format format, sbp_error *err);

enum { SBP_INSPECT_NAMES = 1, SBP_INSPECT_FUSION = 2 };

/* Summarises the config's model, with its warnings. `parts` is 0, or a sum of the lists above:
 * every tensor, and the ops that run as one kernel. */
SBP_API sbp_status sbp_inspect_write(FILE *out, const sbp_config *config, unsigned parts,
                                     sbp_format format, sbp_error *err);

/* Lists the valid signatures of an op on `mesh`, and the rejected ones with reasons.
 * `op` is a name or a rule, with settings after it: "transpose perm=0,2,1", "mk,kn->mn sum=k".
 * `to` is as in sbp_op_spec. */
SBP_API sbp_status sbp_signatures_write(FILE *out, const char *op, const sbp_shape *inputs,
                                        int input_count, const sbp_shape *to, const sbp_mesh *mesh,
                                        sbp_format format, sbp_error *err);

/* The cheapest sequence of collectives from one layout to another, on the cluster that `config`
 * describes; with NULL, on CPUs in one machine. A NULL `target` is the source. Keeps no pointer to
 * its arguments. sbp/run.h executes it. */
SBP_API sbp_status sbp_route_create(sbp_route **out, const sbp_config *config,
                                    const sbp_shape *shape, sbp_dtype dtype,
                                    const sbp_placement *source, const sbp_layout *from,
                                    const sbp_placement *target, const sbp_layout *to,
                                    sbp_error *err);
SBP_API void sbp_route_free(sbp_route *route); /* accepts NULL */

/* What sbp_route_try() found. */
typedef struct {
    int64_t wrong_elements;
    double seconds;
} sbp_trial;

/* Writes the steps, their cost, and each rank's slices. `trial` may be NULL. */
SBP_API sbp_status sbp_route_write(FILE *out, const sbp_route *route, const sbp_trial *trial,
                                   sbp_format format, sbp_error *err);

#endif
