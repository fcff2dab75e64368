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
 * ai-dynamo/aiconfigurator. The share that products reach, and the constants of their shapes and of
 * attention, are fitted to the kernel timings that bench/kernel_model.py replays. A device without
 * any has its architecture's constants, and the best share in stas00/ml-engineering, or 0.8. The
 * four constants of a link are fitted to aiconfigurator's nccl-tests timings for A100, H100 with
 * H200, and B200; bench/nccl_model.py replays them. The V100 has the A100's, at half the bandwidth.
 * Other latencies lie inside the ranges of NCCL 2.28's own model (src/graph/tuning.cc): 6.6 to 14
 * us a collective, and a hop 1 to 5.7 us on PCIe and 2.7 to 14 on a network. Assumed, not measured:
 * 0.85 of memory bandwidth, 0.85 of overlap, and 4 us a kernel. The memory is the total that CUDA
 * reports, less than the name says. */
/* From Hopper on, a GPU that trains is at its power limit, and slower than in a kernel's short
 * timing. This share is set by the published runs. */
#define SUSTAINED 0.89
#define FP8_SHARE 0.92 /* of the share that half precision reaches */
#define GPU(id, fp32, half, fp8, product_share, gib, memory)                                       \
    .rates = {.name = (id),                                                                        \
              .fp32_flops = (fp32) * (product_share)*TERA,                                         \
              .half_flops = (half) * (product_share)*TERA,                                         \
              .fp8_flops = (fp8) * (product_share)*FP8_SHARE * TERA,                               \
              .peak_flops = {(fp32)*TERA, (half)*TERA, (fp8)*TERA},                                \
              .overlap = 0.85,                                                                     \
              .memory_bytes_per_s = (memory)*0.85 * GIGA,                                          \
              .launch_s = 4 * MICRO},                                                              \
    .memory_bytes = (int64_t)((gib)*1024) * MIB
#define SHAPES(idle_millions, writing, forward, backward, keys)                                    \
    .rates.idle_outputs = (idle_millions)*1e6, .rates.shown_writing = (writing),                   \
    .rates.attention_share = {(forward), (backward)}, .rates.attention_ramp = (keys)
#define AMPERE_SHAPES SHAPES(0.11, 0.75, 0.81, 0.72, 320)
#define HOPPER_SHAPES SHAPES(0.1, 0.45, 0.95, 0.83, 450)
#define BLACKWELL_SHAPES SHAPES(0.32, 0.3, 1.05, 0.85, 550)
/* The operations of sbp's own attention in a clock of one processor, as an H100 does them with the
 * code for sm_80, and with Hopper's own (docs/gpus.md). */
#define OWN_RATES(clocks, usual, dropping)                                                         \
    .own_attention = {(clocks) * (usual), (clocks) * (dropping), (clocks)*330}
#define OWN_ATTENTION(processors, gigahertz) OWN_RATES((processors) * (gigahertz)*GIGA, 690, 520)
#define HOPPER_ATTENTION(processors, gigahertz)                                                    \
    OWN_RATES((processors) * (gigahertz)*GIGA, 1290, 600)
#define LINK(devices, gigabytes, collective_us, hop_us, ramp_megabytes)                            \
    .rates.collective_s = (collective_us)*MICRO, .link.size = (devices),                           \
    .link.bytes_per_s = (gigabytes)*GIGA, .link.latency_s = (hop_us)*MICRO,                        \
    .link.ramp_bytes = (ramp_megabytes)*1e6
#define NVLINK_3 LINK(8, 232, 8, 0.9, 8)
#define NVLINK_4 LINK(8, 355, 4.5, 0.8, 4)
#define NVLINK_5(devices) LINK(devices, 650, 7.5, 1.2, 8), .rates.scales_blocks = true
/* Without peer access each byte crosses the bus twice, so half of 0.7 of its peak. */
#define PCIE(devices, gigabytes) LINK(devices, (gigabytes)*0.35, 8, 3, 0)
/* A link to each of the 7 others. It is taken to reach NVLink 3's share of its peak. */
#define XGMI(gigabytes) LINK(8, (gigabytes)*232 / 300, 8, 0.9, 8), .link.peers = 7
#define NETWORK(gigabytes)                                                                         \
    .network = {.size = 1,                                                                         \
                .bytes_per_s = (gigabytes)*SBP_NETWORK_EFFICIENCY * GIGA,                          \
                .latency_s = 6 * MICRO,                                                            \
                .has_protocols = true}
#define DRIVER_NAME(name) .gpu = (name), .precision = SBP_BF16
#define A100(id, gib, memory)                                                                      \
    GPU(id, 19.5, 312, 0, 0.81, gib, memory), AMPERE_SHAPES, OWN_ATTENTION(108, 1.41)
/* Hopper's own kernels need rows of a multiple of 16 bytes, so for others cuBLAS takes an older
 * GPU's. On an H100, heads of 50,257 and 30,522 ids ran at 123 and 247 TFLOP/s over both passes. */
#define HOPPER_UNALIGNED .rates.unaligned_share = {0.2, 0.4}
#define HOPPER(id, gib, memory)                                                                    \
    GPU(id, 67, 989, 1979, 0.71 * SUSTAINED, gib, memory), HOPPER_SHAPES, HOPPER_UNALIGNED,        \
        HOPPER_ATTENTION(132, 1.76)
#define NVL72(id, share, gib)                                                                      \
    GPU(id, 80, 2500, 5000, (share)*SUSTAINED, gib, 8000), BLACKWELL_SHAPES,                       \
        OWN_ATTENTION(152, 2.06), NVLINK_5(4), .domain = 72

static const sbp_preset presets[] = {
    /* One core: products reach 70 GFLOP/s with AVX2 at 2.5 GHz, and Open MPI reduce-scatters 16 MB
     * between two ranks in about 8 ms. The rest is assumed. */
    {.rates = {.name = "cpu",
               .fp32_flops = 70 * GIGA,
               .half_flops = 70 * GIGA,
               .shown_writing = 1,
               .attention_share = {0.5, 0.5},
               .memory_bytes_per_s = 10 * GIGA,
               .launch_s = 0.5 * MICRO,
               .collective_s = 3 * MICRO},
     .memory_bytes = 16 * GIB,
     .link = {.size = 64, .bytes_per_s = 2 * GIGA, .latency_s = 1 * MICRO},
     .network = {.size = 1,
                 .bytes_per_s = 0.25 * SBP_NETWORK_EFFICIENCY * GIGA,
                 .latency_s = 20 * MICRO},
     .precision = SBP_FP32},
    {GPU("v100", 15.7, 125, 0, 0.8, 31.73, 900), AMPERE_SHAPES, LINK(8, 116, 8, 0.9, 8),
     NETWORK(6.25), OWN_ATTENTION(80, 1.53), .gpu = "V100-SXM2-32GB", .precision = SBP_FP16,
     .lacks_bf16 = true},
    {A100("a100-40gb", 39.38, 1555), NVLINK_3, NETWORK(25), DRIVER_NAME("A100-SXM4-40GB")},
    {A100("a100-80gb", 79.14, 2039), NVLINK_3, NETWORK(25), DRIVER_NAME("A100-SXM4-80GB")},
    {A100("a100-pcie", 79.14, 1935), PCIE(8, 31), NETWORK(3.125), DRIVER_NAME("A100 80GB PCIe")},
    {A100("a800", 79.14, 2039), LINK(8, 232.0 * 200 / 300, 8, 0.9, 8), NETWORK(25),
     DRIVER_NAME("A800-SXM4-80GB")},
    {HOPPER("h100", 79.1, 3350), NVLINK_4, NETWORK(50), DRIVER_NAME("H100 80GB HBM3")},
    {GPU("h100-pcie", 51, 756, 1513, 0.71 * SUSTAINED, 79.1, 2000), HOPPER_SHAPES,
     HOPPER_ATTENTION(114, 1.62), PCIE(8, 64), NETWORK(6.25), DRIVER_NAME("H100 PCIe")},
    {HOPPER("h200", 139.7, 4800), NVLINK_4, NETWORK(50), DRIVER_NAME("H200")},
    {HOPPER("h800", 79.1, 3350), LINK(8, 160, 4.5, 0.8, 4), NETWORK(50), DRIVER_NAME("H800")},
    {GPU("h20", 44, 148, 296, 0.9, 95, 4022), HOPPER_SHAPES, HOPPER_ATTENTION(78, 1.83), NVLINK_4,
     NETWORK(25), DRIVER_NAME("H20")},
    {GPU("b200", 80, 2250, 4500, 0.52 * SUSTAINED, 178.3, 8000), SHAPES(0.32, 0.3, 1.1, 0.85, 550),
     OWN_ATTENTION(148, 1.85), NVLINK_5(8), NETWORK(50), DRIVER_NAME("B200")},
    {GPU("b300", 80, 2250, 4500, 0.68 * SUSTAINED, 267.6, 7750), BLACKWELL_SHAPES,
     OWN_ATTENTION(148, 1.85), NVLINK_5(8), NETWORK(100), DRIVER_NAME("B300 SXM6 AC")},
    {NVL72("gb200", 0.62, 184), NETWORK(50), DRIVER_NAME("GB200")},
    {NVL72("gb300", 0.72, 276.5), NETWORK(100), DRIVER_NAME("GB300")},
    {GPU("a10", 31.2, 125, 0, 0.8, 21.98, 600), AMPERE_SHAPES, OWN_ATTENTION(72, 1.70), PCIE(4, 31),
     NETWORK(3.125), DRIVER_NAME("A10")},
    {GPU("l4", 30.3, 121, 242, 0.56, 21.95, 300), AMPERE_SHAPES, OWN_ATTENTION(58, 2.04),
     PCIE(4, 31), NETWORK(3.125), DRIVER_NAME("L4")},
    {GPU("l40s", 91.6, 362, 733, 0.56, 44.3, 864), AMPERE_SHAPES, OWN_ATTENTION(142, 2.52),
     PCIE(8, 31), NETWORK(6.25), DRIVER_NAME("L40S")},
    {GPU("rtx3080ti", 34.1, 68.2, 0, 0.8, 11.61, 912), AMPERE_SHAPES, OWN_ATTENTION(80, 1.67),
     PCIE(4, 31), NETWORK(3.125), DRIVER_NAME("GeForce RTX 3080 Ti")},
    {GPU("rtx3090", 35.6, 71, 0, 0.8, 23.56, 936), AMPERE_SHAPES, OWN_ATTENTION(82, 1.70),
     PCIE(4, 31), NETWORK(3.125), DRIVER_NAME("GeForce RTX 3090")},
    {GPU("rtx4090", 82.6, 165.2, 330.3, 0.8, 23.5, 1008), AMPERE_SHAPES, OWN_ATTENTION(128, 2.52),
     PCIE(4, 31), NETWORK(3.125), DRIVER_NAME("GeForce RTX 4090")},
    {GPU("rtx-pro-6000", 117, 467.8, 935.6, 0.85, 94.9, 1792), AMPERE_SHAPES,
     OWN_ATTENTION(188, 2.43), PCIE(8, 64), NETWORK(25), .rates.scales_blocks = true,
     DRIVER_NAME("RTX PRO 6000 Blackwell Server Edition")},
    /* sbp has no kernels for these, so their attention is a framework's. */
    {GPU("mi300x", 163, 1307, 2614, 668.4 / 1307, 191.9, 5300), SHAPES(0.32, 0.45, 0.6, 0.5, 450),
     XGMI(448.0), NETWORK(50), DRIVER_NAME("Instinct MI300X")},
    {GPU("mi325x", 163, 1307, 2614, 784.9 / 1307, 255.9, 6000), SHAPES(0.32, 0.45, 0.6, 0.5, 450),
     XGMI(448.0), NETWORK(50), DRIVER_NAME("Instinct MI325X")},
    {GPU("mi355x", 157, 2500, 5000, 1565.0 / 2500, 287.9, 8000), SHAPES(0.32, 0.45, 0.6, 0.5, 450),
     XGMI(535.5), NETWORK(50), .rates.scales_blocks = true, DRIVER_NAME("Instinct MI355X")},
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
                           .devices_per_node = devices_per_node,
                           .domain = preset->domain,
                           .levels = 2,
                           .level = {preset->network, preset->link}};
    int together = (int)sbp_max(1, preset->domain / devices_per_node);
    while (nodes % together != 0)
        together--;
    cluster.level[0].size = nodes / together;
    cluster.level[1].size = together * devices_per_node;
    cluster.level[0].bytes_per_s *= cluster.level[1].size;
    return cluster;
}

int sbp_cluster_devices(const sbp_cluster *cluster)
{
    int devices = 1;
    for (int l = 0; l < cluster->levels; l++)
        devices *= cluster->level[l].size;
    return devices;
}

int sbp_cluster_nodes(const sbp_cluster *cluster)
{
    return sbp_cluster_devices(cluster) / cluster->devices_per_node;
}

sbp_text sbp_cluster_text(const sbp_cluster *cluster)
{
    int devices = sbp_cluster_devices(cluster);
    int nodes = sbp_cluster_nodes(cluster);
    if (cluster->levels != 2)
        return sbp_text_of("%d %s", devices, cluster->device.name);
    sbp_text text = sbp_text_of("%d node%s of %d %s", nodes, nodes == 1 ? "" : "s",
                                cluster->devices_per_node, cluster->device.name);
    if (cluster->level[0].size != nodes)
        sbp_text_add(&text, ", in %d NVLink domain%s of %d", cluster->level[0].size,
                     cluster->level[0].size == 1 ? "" : "s", cluster->level[1].size);
    return text;
}
