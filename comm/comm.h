/* The ranks of a run, with their device, their transport and their groups. */
#ifndef SBP_COMM_COMM_H
#define SBP_COMM_COMM_H

#include "comm/transport.h"
#include "device/device.h"
#include "libsbp/map.h"
#include "sbp/run.h"

struct sbp_comm {
    sbp_arena *arena;
    MPI_Comm world;
    int rank, ranks;
    int neighbours; /* the ranks on this machine, this one included */
    const sbp_device *device;
    const sbp_transport *transport;
    sbp_map groups;
};

/* This rank's group along `axes`. Each is made once, and is not connected yet. */
sbp_status sbp_comm_group(sbp_group **out, sbp_comm *comm, const sbp_mesh *mesh, unsigned axes,
                          sbp_error *err);

sbp_status sbp_comm_broadcast(sbp_comm *comm, void *host, size_t size_bytes,
                              sbp_error *err); /* from rank 0 */

/* Device memory that lives as long as `arena`. */
sbp_status sbp_comm_alloc(void **out, const sbp_comm *comm, sbp_arena *arena, int64_t size_bytes,
                          sbp_error *err);

#endif
