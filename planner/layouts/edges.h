/* Prices an edge of the solver's problem: a step's reshards between each pair of layouts. */
#ifndef SBP_PLANNER_LAYOUTS_EDGES_H
#define SBP_PLANNER_LAYOUTS_EDGES_H

#include "planner/layouts/space.h"

/* What the solver charges of each stream's traffic, in these parts. */
#define SBP_EXPOSURE_PARTS 32

typedef struct {
    int parts[SBP_STREAMS];
    /* A step takes as long as the network is busy, too. So many parts of the objective are that,
     * and the others are the kernels and the exposed traffic. */
    int network;
} sbp_exposure;

sbp_exposure sbp_exposure_of(int parts); /* of every background stream */
bool sbp_exposure_equal(const sbp_exposure *a, const sbp_exposure *b);

/* That of a device on which all background traffic finds kernels to run under. */
sbp_exposure sbp_least_exposure(const sbp_device_rates *device);

/* What may not happen on an edge. */
enum { SBP_BAN_NOTHING, SBP_BAN_GATHERING, SBP_BAN_MOVING };

/* How often a step moves a tensor between the two ends of an edge. */
typedef struct {
    int64_t forward;  /* from the first to the second */
    int64_t reverse;  /* and back */
    int64_t gradient; /* from the dual of the second to the dual of the first */
    int64_t ban;
    sbp_stream stream; /* of all but the gradient */
    bool is_at_edge;   /* so one pass has no kernels to run it under */
    int64_t unfusing;  /* how often a move cuts a fused kernel */
    int64_t bubble;    /* the parts that are added to all of that, as a pipeline fills and drains */
} sbp_edge_traffic;

/* A cost in the objective, of which `network_ns` are on the network. */
int64_t sbp_weighted_ns(int64_t ns, int64_t network_ns, int64_t bubble,
                        const sbp_exposure *exposure);

/* Its rows and columns are the router's layouts. The space keeps it, for edges that are alike. */
const sbp_table *sbp_edge_table(sbp_space *space, sbp_router *router, sbp_edge_traffic t,
                                const sbp_exposure *exposure);

#endif
