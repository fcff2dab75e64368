/* From a config to a request, and on to a plan. */
#ifndef SBP_DRIVER_REQUEST_H
#define SBP_DRIVER_REQUEST_H

#include "driver/cluster.h"
#include "driver/model/model.h"

/* What a plan is made from. All but the config may be left zero. */
typedef struct {
    const sbp_config *config;
    const sbp_graph *graph; /* in place of the config's model */
    const sbp_host *host;
    /* The name of a plan file that settles the layouts, and what it has in place of the keys. */
    const char *plan_file;
    sbp_parallel parallel;
    sbp_pipeline pipeline; /* without its cuts */
    bool tries_fewer_nodes;
    bool is_own_plan; /* that file was just made from this config */
    bool is_applied;  /* sbp.torch.apply runs that file, also on a graph that it was not made for */
} sbp_plan_input;

/* Keeps no pointer to the input. On failure `*out` is filled in as far as it got. */
sbp_status sbp_resolve_request(sbp_request *out, sbp_warnings *warnings, sbp_arena *arena,
                               const sbp_plan_input *input, sbp_error *err);

/* software.c: sets the request's framework and software. */
sbp_status sbp_resolve_software(sbp_request *request, sbp_warnings *warnings,
                                const sbp_plan_input *input, sbp_error *err);
extern const sbp_key *const sbp_constant_keys[SBP_CONSTANTS];

/* pipeline.c. The first sets the schedules and the accumulation to start from, in a request that
 * has its stages. The second checks those against its graph. */
sbp_status sbp_resolve_pipeline(sbp_request *request, sbp_warnings *warnings,
                                const sbp_plan_input *input, sbp_error *err);
sbp_status sbp_check_pipeline(const sbp_request *request, const sbp_plan_input *input,
                              sbp_error *err);

/* degrees.c: the request has its model, strategy, ZeRO stage and framework. */
sbp_status sbp_resolve_degrees(sbp_request *request, sbp_arena *arena, const sbp_config *config,
                               sbp_error *err);

/* The memory that a device would need, where nothing fits. */
typedef struct {
    const char *cause; /* NULL if memory is not the trouble */
    int64_t need_bytes;
    bool is_bound; /* no plan needs less, and none was tried; else it is the smallest plan's */
    double times_too_large; /* by that bound; else 0 */
} sbp_shortfall;

/* Searches for a plan that fits. */
sbp_status sbp_plan_find(sbp_plan **out, sbp_shortfall *shortfall, sbp_arena *arena,
                         const sbp_request *request, sbp_error *err);

/* Both steps. The plan gets the warnings, and frees `arena`. */
sbp_status sbp_plan_of(sbp_plan **out, sbp_arena *arena, const sbp_plan_input *input,
                       sbp_error *err);

#endif
