#include "planner/cluster.h"

#include <strings.h>

#include "libsbp/arena.h"

#define TERA 1e12
#define GIGA 1e9
#define MICRO 1e-6
#define GIB (INT64_C(1) << 30)

/* Peak rates are the data sheets', as collected by stas00/ml-engineering and
 * ai-dynamo/aiconfigurator. Each is multiplied by the share that is reached:
 *   products   the best seen there (A100 271 of 312, H100 795 of 989, B200 1745 of 2250), or 0.8;
 *   NVLink     nccl-tests' all-gather on 8 GPUs (A100 205 of 300 GB/s, H100 335 of 450), or 0.7.
 * Latencies lie inside the ranges of NCCL 2.28's own model (src/graph/tuning.cc): 6.6 to 14 us a
 * collective, and a hop 0.6 to 3.4 us on NVLink, 1 to 5.7 on PCIe and 2.7 to 14 on a network.
 * Assumed, not measured: 0.85 of memory bandwidth, 0.6 for attention, 4 us a kernel, and 1 GiB for
 * the CUDA context and NCCL, of which NCCL keeps about 0.4 GB. */
#define GPU(id, fp32, half, product_share, gib, memory)                                            \
    .rates = {.name = (id),                                                                        \
              .fp32_flops = (fp32) * (product_share)*TERA,                                         \
              .half_flops = (half) * (product_share)*TERA,                                         \
              .attention_share = 0.6,                                                              \
              .memory_bytes_per_s = (memory)*0.85 * GIGA,                                          \
              .launch_s = 4 * MICRO,                                                               \
              .collective_s = 8 * MICRO},                                                          \
    .memory_bytes = (gib)*GIB, .reserved_bytes = GIB
#define NVLINK(gigabytes) .link = {8, (gigabytes)*GIGA, 1.5 * MICRO}
#define NETWORK(gigabytes) .network = {1, (gigabytes)*SBP_NETWORK_EFFICIENCY * GIGA, 6 * MICRO}

static const sbp_preset presets[] = {
    /* One core: OpenBLAS's sgemm reaches 65 to 75 GFLOP/s, and Open MPI reduce-scatters 16 MB
     * between two ranks in about 8 ms. The rest is assumed. */
    {.rates = {.name = "cpu",
               .fp32_flops = 70 * GIGA,
               .half_flops = 70 * GIGA,
               .attention_share = 0.5,
               .memory_bytes_per_s = 10 * GIGA,
               .launch_s = 0.5 * MICRO,
               .collective_s = 3 * MICRO},
     .memory_bytes = 16 * GIB,
     .link = {64, 2 * GIGA, 1 * MICRO},
     .network = {1, 0.25 * SBP_NETWORK_EFFICIENCY *GIGA, 20 * MICRO},
     .precision = SBP_FP32},
    /* PCIe 4 without peer access: each byte crosses the bus twice, so half of 0.7 of 31 GB/s. */
    {GPU("rtx3080ti", 34.1, 68.2, 0.8, 12, 912), .link = {4, 31 * 0.35 * GIGA, 3 * MICRO},
     NETWORK(3.125), .precision = SBP_BF16},
    {GPU("v100", 15.7, 125, 0.8, 32, 900), NVLINK(150 * 0.7), NETWORK(6.25), .precision = SBP_FP16,
     .lacks_bf16 = true},
    {GPU("a100-40gb", 19.5, 312, 271.0 / 312, 40, 1555), NVLINK(205), NETWORK(25),
     .precision = SBP_BF16},
    {GPU("a100-80gb", 19.5, 312, 271.0 / 312, 80, 2039), NVLINK(205), NETWORK(25),
     .precision = SBP_BF16},
    {GPU("h100", 67, 989, 795.0 / 989, 80, 3350), NVLINK(335), NETWORK(50), .precision = SBP_BF16},
    {GPU("h200", 67, 989, 795.0 / 989, 141, 4800), NVLINK(335), NETWORK(50), .precision = SBP_BF16},
    {GPU("b200", 80, 2250, 1745.0 / 2250, 180, 8000), NVLINK(900 * 0.7), NETWORK(50),
     .precision = SBP_BF16},
};

const sbp_preset *sbp_preset_at(int index)
{
    return index < SBP_COUNT(presets) ? &presets[index] : NULL;
}

const sbp_preset *sbp_preset_find(const char *name)
{
    for (int i = 0; i < SBP_COUNT(presets); i++)
        if (strcasecmp(presets[i].rates.name, name) == 0)
            return &presets[i];
    return NULL;
}

sbp_cluster sbp_cluster_of(const sbp_preset *preset, int nodes, int devices_per_node)
{
    sbp_cluster cluster = {.device = preset->rates,
                           .memory_bytes = preset->memory_bytes,
                           .reserved_bytes = preset->reserved_bytes,
                           .levels = 2,
                           .level = {preset->network, preset->link}};
    cluster.level[0].size = nodes;
    cluster.level[0].bytes_per_s *= devices_per_node;
    cluster.level[1].size = devices_per_node;
    return cluster;
}

int sbp_cluster_devices(const sbp_cluster *cluster)
{
    int devices = 1;
    for (int l = 0; l < cluster->levels; l++)
        devices *= cluster->level[l].size;
    return devices;
}
