/* The machines that a plan is for. Their presets are in cluster.c. */
#ifndef SBP_PLANNER_COST_CLUSTER_H
#define SBP_PLANNER_COST_CLUSTER_H

#include "libsbp/mesh.h"

#define SBP_MAX_LEVELS 8

/* Rates are those that large kernels sustain, and not the data sheet's. */
typedef struct {
    double usual, dropping,
        deep; /* the last is for heads of over 128, or values of another depth */
} sbp_attention_rates;

typedef struct {
    const char *name;
    double fp32_flops, half_flops; /* of matrix products, a second */
    double fp8_flops;              /* 0 if it has none */
    struct {
        double fp32, half, fp8;
    } peak_flops;       /* the data sheet's, for MFU; 0 if there is none */
    bool scales_blocks; /* its fp8 recipe is MXFP8, and not a scale for each tensor */
    /* A product's last tiles leave processors idle, as if it had so many more outputs. And a share
     * of the time that writing its output takes is not hidden under its arithmetic. */
    double idle_outputs, shown_writing;
    /* Of its rate in half precision, what a product reaches if an operand's rows have an odd
     * length, or an even one that is no multiple of 8. Both are 0 where that was not measured. */
    double unaligned_share[2];
    /* Of a product's rate, what fused attention nears on long sequences, forward and backward. It
     * reaches half of that where a query sees so many keys. */
    double attention_share[2], attention_ramp;
    sbp_attention_rates most_attention_share; /* of sbp's own kernel; else zeros */
    double memory_bytes_per_s;
    double launch_s;     /* added to every kernel, which is what makes small ones inefficient */
    double collective_s; /* added to every collective */
    double overlap;      /* the share of a background transfer's time in which kernels get on */
} sbp_device_rates;

/* One tier of links: `size` members (devices, nodes, racks). */
typedef struct {
    int size;
    double bytes_per_s; /* out of one member, shared by all the devices inside it */
    double latency_s;   /* of one hop */
    double ramp_bytes;  /* the transfer that reaches half of the bandwidth, latency apart */
    bool has_protocols; /* NCCL's rings trade latency for bandwidth across it (topology.c) */
    int peers; /* 0 for a switch; else that bandwidth is of a link to each of so many members */
} sbp_level;

typedef struct {
    sbp_device_rates device;
    int64_t memory_bytes, reserved_bytes; /* of one device */
    double slack; /* what the allocator holds beyond the tensors, as a share of them */
    /* The innermost level is an NVLink domain, which may have several nodes. */
    int devices_per_node;
    int domain; /* the most devices that one could have; 0 for a node */
    int levels;
    sbp_level level[SBP_MAX_LEVELS]; /* outermost first */
} sbp_cluster;

typedef struct {
    sbp_device_rates rates;
    sbp_attention_rates own_attention; /* FLOP/s of sbp's kernel; `rates` is for cuDNN's */
    int64_t memory_bytes;
    const char *gpu;   /* the driver's name for it; NULL for a CPU */
    sbp_level link;    /* inside a node, whose usual number of devices is its `size` */
    int domain;        /* the most devices that such links join across nodes; or 0 */
    sbp_level network; /* its bandwidth is for each device of a node */
    sbp_dtype precision;
    bool lacks_bf16;
} sbp_preset;

/* What a run or sbp calibrate has timed. Each link's bandwidth is one device's. */
typedef struct {
    sbp_device_rates device;
    sbp_level link, network;
} sbp_measured;

/* The share of a network's line rate that collectives reach. */
#define SBP_NETWORK_EFFICIENCY 0.9

const sbp_preset *sbp_preset_at(int index);          /* NULL past the last */
const sbp_preset *sbp_preset_find(const char *name); /* in any letter case; NULL if unknown */

/* By the name that the driver gives, such as "NVIDIA A100-SXM4-80GB"; NULL if there is none. A
 * laptop's card and a MIG slice are other devices. */
const sbp_preset *sbp_preset_of_gpu(const char *model);

/* What a GPU loses after a run has started on it, among so many devices in all and in its node. */
int64_t sbp_gpu_margin_bytes(int devices, int devices_per_node);

/* That, and what it has lost by then. A run measures the latter. */
int64_t sbp_gpu_reserved_bytes(int devices, int devices_per_node);

/* The nodes are shared out evenly over as few domains as that allows. */
sbp_cluster sbp_cluster_of(const sbp_preset *preset, int nodes, int devices_per_node);
int sbp_cluster_devices(const sbp_cluster *cluster);
int sbp_cluster_nodes(const sbp_cluster *cluster);
sbp_text sbp_cluster_text(const sbp_cluster *cluster); /* "2 nodes of 8 h100" */

/* For tensors. */
static inline int64_t sbp_cluster_usable_bytes(const sbp_cluster *cluster)
{
    int64_t unreserved = cluster->memory_bytes - cluster->reserved_bytes;
    return cluster->slack > 0 ? (int64_t)((double)unreserved / (1 + cluster->slack)) : unreserved;
}

/* Of a device's physical memory, for so many bytes in tensors. */
static inline int64_t sbp_cluster_needed_bytes(const sbp_cluster *cluster, int64_t tensor_bytes)
{
    return tensor_bytes + (int64_t)(cluster->slack * (double)tensor_bytes) +
           cluster->reserved_bytes;
}

#endif
