/* From a config, and the devices that a run has, to a cluster. */
#ifndef SBP_DRIVER_CLUSTER_H
#define SBP_DRIVER_CLUSTER_H

#include "driver/config/config.h"
#include "planner/request.h"

/* The devices that a run was started on. They replace the config's device. */
typedef struct {
    int nodes, ranks_per_node;
    int64_t memory_bytes; /* a rank's share */
    int64_t reserved_bytes;
    char gpu[128]; /* the model; "" for CPUs */
    bool is_measured;
    sbp_measured measured;
} sbp_host;

/* The fewest that hold those that are given. */
int64_t sbp_devices_of_degrees(const sbp_settings *s);

/* `host` is NULL when only planning. `mesh` may be NULL; if given, it supplies the number of
 * devices where the config does not, with `stages` unless that is 0. `precision` gets the config's,
 * or the device's usual one. */
sbp_status sbp_resolve_cluster(sbp_cluster *out, sbp_dtype *precision, const sbp_config *config,
                               const sbp_host *host, const sbp_mesh *mesh, int stages,
                               const char *mesh_where, sbp_error *err);
void sbp_warn_of_small_domains(sbp_warnings *warnings, const sbp_cluster *cluster,
                               const sbp_config *config);

/* The config's cluster; where its size is open, the fewest whole nodes that hold `devices`. */
sbp_status sbp_resolve_cluster_around(sbp_cluster *out, const sbp_config *config, int devices,
                                      sbp_error *err);

/* Why nothing fits where all memory is reserved; else "". */
sbp_text sbp_no_room_text(const sbp_cluster *cluster);

/* software.c: parallel.target, or else the one that software.from was fitted for. */
const sbp_framework *sbp_framework_of(const sbp_config *config);

#endif
