#include "planner/software.h"

#include <math.h>
#include <string.h>

#define GLOO_COLLECTIVE_S 400e-6 /* timed on 2 ranks; the cpu preset has MPI's */

const char *const sbp_overlap_names[] = {"tp", "grad", "param", "pp", "ep", NULL};

void sbp_software_apply(sbp_cluster *cluster, const sbp_software *software)
{
    const double *constant = software->constant;
    sbp_device_rates *device = &cluster->device;
    device->fp32_flops /= constant[SBP_KERNEL_FACTOR];
    device->half_flops /= constant[SBP_KERNEL_FACTOR];
    device->fp8_flops /= constant[SBP_KERNEL_FACTOR];
    device->memory_bytes_per_s /= constant[SBP_KERNEL_FACTOR];
    device->launch_s *= constant[SBP_KERNEL_FACTOR];
    if (software->is_eager && strcmp(device->name, "cpu") == 0)
        device->collective_s = GLOO_COLLECTIVE_S;
    device->collective_s *= constant[SBP_LINK_FACTOR];
    for (int l = 0; l < cluster->levels; l++) {
        double factor = constant[l + 1 == cluster->levels ? SBP_LINK_FACTOR : SBP_NETWORK_FACTOR];
        cluster->level[l].bytes_per_s /= factor;
        cluster->level[l].latency_s *= factor;
    }
    cluster->slack = constant[SBP_SLACK];
}

int64_t sbp_with_host_ns(int64_t ns, int64_t host_ns)
{
    double both = sqrt((double)ns * (double)ns + (double)host_ns * (double)host_ns);
    return host_ns ? sbp_max(ns, (int64_t)fmin(both, 1e18)) : ns;
}

/* Only an interleaved pipeline has another chunk's kernels to run meanwhile. */
int64_t sbp_handover_ns(const sbp_software *software, const sbp_device_rates *device,
                        int interleave, int64_t ns)
{
    if (interleave > 1 && sbp_has(software->overlap, SBP_OVERLAP_PP))
        ns -= (int64_t)(device->overlap * (double)ns);
    return ns + (int64_t)(software->constant[SBP_HANDOVER_TIME] * 1e9);
}
