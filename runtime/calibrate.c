/* Writes a measured cluster, as the keys that cluster.from reads. */
#include <inttypes.h>
#include <math.h>

#include "formats/file.h"
#include "runtime/host.h"

/* Whole numbers only, so that the locale does not matter. */
static void write_cluster(FILE *out, const sbp_measured *f, const sbp_host *host,
                          const sbp_comm *comm)
{
    int per_node = comm->ranks / comm->nodes;
    fprintf(out, "# Measured by sbp calibrate on %d rank%s. Use it with cluster.from.\n",
            comm->ranks, comm->ranks == 1 ? "" : "s");
    fprintf(out, "device:\n  fp32_flops: %.0f MFLOP/s\n", ceil(f->device.fp32_flops / 1e6));
    if (f->device.half_flops > 0)
        fprintf(out, "  half_flops: %.0f MFLOP/s\n", ceil(f->device.half_flops / 1e6));
    fprintf(out, "  memory_bandwidth: %.0f MB/s\n  launch_latency: %.0f ns\n",
            ceil(f->device.memory_bytes_per_s / 1e6), f->device.launch_s * 1e9);
    fprintf(out, "  link_bandwidth: %.0f MB/s%s\n", ceil(f->link.bytes_per_s / 1e6),
            per_node == 1 ? " # not measured: a node had one rank" : "");
    fprintf(out, "  link_ramp: %.0f kB\n", f->link.ramp_bytes / 1e3);
    fprintf(out, "  link_latency: %.0f ns\n  collective_latency: 0 # it is part of the hops'\n",
            f->link.latency_s * 1e9);
    if (!comm->device->gpu)
        fputs("  overlap: 0 # the cores that compute also move the data\n", out);
    fprintf(out,
            "nodes: %d\ndevices_per_node: %d\nmemory: %" PRId64 " MiB\nreserved: %" PRId64 " MiB\n",
            comm->nodes, per_node, host->memory_bytes >> 20, host->reserved_bytes >> 20);
    if (comm->nodes > 1)
        fprintf(out, "network: %.0f MB/s\nnetwork_latency: %.0f ns\n",
                ceil(f->network.bytes_per_s * per_node / SBP_NETWORK_EFFICIENCY / 1e6),
                f->network.latency_s * 1e9);
    else
        fputs("# The network was not measured. Set `network` before planning for several nodes.\n",
              out);
}

sbp_status sbp_calibrate(FILE *out, sbp_comm *comm, sbp_error *err)
{
    sbp_host host;
    sbp_measured measured;
    SBP_TRY(sbp_host_survey(&host, comm, NULL, false, err));
    SBP_TRY(sbp_host_measure(&measured, comm, err));
    if (comm->rank == 0)
        write_cluster(out, &measured, &host, comm);
    return sbp_comm_agree(comm, comm->rank == 0 ? sbp_file_finish(out, err) : SBP_OK, err);
}
