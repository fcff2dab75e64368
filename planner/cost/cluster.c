#include "planner/cost/cluster.h"

#include <string.h>
#include <strings.h>

#include "libsbp/base/arena.h"

#define TERA 1e12
#define GIGA 1e9
#define MICRO 1e-6
#define GIB (INT64_C(1) << 30)
#define MIB (INT64_C(1) << 20)

/* Peak rates are the data sheets', as collected by stas00/ml-engineering and
 * ai-dynamo/aiconfigurator. Products reach the best share seen there (A100 271 of 312, B200 1745 of
 * 2250), or 0.8. The H100's best, 795 of 989, makes nearly all its published runs too fast, so it
 * has 700. The four constants of a link are fitted to aiconfigurator's nccl-tests timings for A100,
 * H100 with H200, and B200; bench/nccl_model.py replays them. The V100 has the A100's, at half the
 * bandwidth. Other latencies lie inside the ranges of NCCL 2.28's own model
 * (src/graph/tuning.cc): 6.6 to 14 us a collective, and a hop 1 to 5.7 us on PCIe and 2.7 to 14 on
 * a network. Assumed, not measured: 0.85 of memory bandwidth, 0.6 for attention, 0.85 of overlap,
 * and 4 us a kernel. The memory is the total that CUDA reports, less than the name says. */
#define GPU(id, fp32, half, product_share, gib, memory)                                            \
    .rates = {.name = (id),                                                                        \
              .fp32_flops = (fp32) * (product_share)*TERA,                                         \
              .half_flops = (half) * (product_share)*TERA,                                         \
              .attention_share = 0.6,                                                              \
              .overlap = 0.85,                                                                     \
              .memory_bytes_per_s = (memory)*0.85 * GIGA,                                          \
              .launch_s = 4 * MICRO},                                                              \
    .memory_bytes = (int64_t)((gib)*1024) * MIB
/* sbp's own attention is bound by the instructions that a GPU can issue, four a clock on each
 * processor. With dropout it takes 16.3 for each 4,096 operations that are priced
 * (bench/attention_loop.py). */
#define OWN_ATTENTION(processors, gigahertz)                                                       \
    .own_attention_flops = ((processors) * (gigahertz)*GIGA * 4 * 4096 / 16.3)
#define LINK(devices, gigabytes, collective_us, hop_us, ramp_megabytes)                            \
    .rates.collective_s = (collective_us)*MICRO,                                                   \
    .link = {devices, (gigabytes)*GIGA, (hop_us)*MICRO, (ramp_megabytes)*1e6}
#define NVLINK_3 LINK(8, 232, 8, 0.9, 8)
#define NVLINK_4 LINK(8, 355, 4.5, 0.8, 4)
#define NVLINK_5 LINK(8, 650, 7.5, 1.2, 8)
#define NETWORK(gigabytes) .network = {1, (gigabytes)*SBP_NETWORK_EFFICIENCY * GIGA, 6 * MICRO, 0}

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
     .link = {.size = 64, .bytes_per_s = 2 * GIGA, .latency_s = 1 * MICRO},
     .network = {.size = 1,
                 .bytes_per_s = 0.25 * SBP_NETWORK_EFFICIENCY * GIGA,
                 .latency_s = 20 * MICRO},
     .precision = SBP_FP32},
    /* PCIe 4 without peer access: each byte crosses the bus twice, so half of 0.7 of 31 GB/s. */
    {GPU("rtx3080ti", 34.1, 68.2, 0.8, 11.61, 912), LINK(4, 31 * 0.35, 8, 3, 0), NETWORK(3.125),
     OWN_ATTENTION(80, 1.67), .gpu = "GeForce RTX 3080 Ti", .precision = SBP_BF16},
    {GPU("v100", 15.7, 125, 0.8, 31.73, 900), LINK(8, 116, 8, 0.9, 8), NETWORK(6.25),
     OWN_ATTENTION(80, 1.53), .gpu = "V100-SXM2-32GB", .precision = SBP_FP16, .lacks_bf16 = true},
    {GPU("a100-40gb", 19.5, 312, 271.0 / 312, 39.38, 1555), NVLINK_3, NETWORK(25),
     OWN_ATTENTION(108, 1.41), .gpu = "A100-SXM4-40GB", .precision = SBP_BF16},
    {GPU("a100-80gb", 19.5, 312, 271.0 / 312, 79.14, 2039), NVLINK_3, NETWORK(25),
     OWN_ATTENTION(108, 1.41), .gpu = "A100-SXM4-80GB", .precision = SBP_BF16},
    {GPU("h100", 67, 989, 700.0 / 989, 79.1, 3350), NVLINK_4, NETWORK(50), OWN_ATTENTION(132, 1.76),
     .gpu = "H100 80GB HBM3", .precision = SBP_BF16},
    {GPU("h200", 67, 989, 700.0 / 989, 139.7, 4800), NVLINK_4, NETWORK(50),
     OWN_ATTENTION(132, 1.76), .gpu = "H200", .precision = SBP_BF16},
    {GPU("b200", 80, 2250, 1745.0 / 2250, 178.3, 8000), NVLINK_5, NETWORK(50),
     OWN_ATTENTION(148, 1.85), .gpu = "B200", .precision = SBP_BF16},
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

const sbp_preset *sbp_preset_of_gpu(const char *model)
{
    for (const char *words = model; words; words = strchr(words, ' ')) {
        words += *words == ' ';
        for (int i = 0; i < SBP_COUNT(presets); i++)
            if (presets[i].gpu && strcmp(words, presets[i].gpu) == 0)
                return &presets[i];
    }
    return NULL;
}

/* Kernels load at their first use. NCCL takes buffers as it connects: about 0.6 GB for the
 * collectives of each of two streams, and more for each neighbour that it sends to. All three sizes
 * are assumed. */
int64_t sbp_gpu_margin_bytes(int devices, int devices_per_node)
{
    enum { KERNELS_MIB = 512, COLLECTIVES_MIB = 640, NEIGHBOUR_MIB = 384, MOST_NEIGHBOURS = 15 };
    const int64_t streams = 2;
    int64_t neighbours = sbp_max(1, sbp_min(devices_per_node - 1, MOST_NEIGHBOURS));
    return (KERNELS_MIB +
            (devices > 1 ? streams * COLLECTIVES_MIB + NEIGHBOUR_MIB * neighbours : 0)) *
           MIB;
}

int64_t sbp_gpu_reserved_bytes(int devices, int devices_per_node)
{
    enum { CONTEXT_MIB = 768 }; /* assumed, with cuBLAS and its workspace */
    return CONTEXT_MIB * MIB + sbp_gpu_margin_bytes(devices, devices_per_node);
}

sbp_cluster sbp_cluster_of(const sbp_preset *preset, int nodes, int devices_per_node)
{
    sbp_cluster cluster = {.device = preset->rates,
                           .memory_bytes = preset->memory_bytes,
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

sbp_text sbp_cluster_text(const sbp_cluster *cluster)
{
    sbp_text text = {0};
    if (cluster->levels == 2)
        sbp_text_add(&text, "%d node%s of ", cluster->level[0].size,
                     cluster->level[0].size == 1 ? "" : "s");
    sbp_text_add(&text, "%d %s",
                 cluster->levels == 2 ? cluster->level[1].size : sbp_cluster_devices(cluster),
                 cluster->device.name);
    return text;
}
