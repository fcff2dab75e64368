#include "driver/cluster.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "planner/frameworks/framework.h"

/* A preset in the config would replace the rates of its cluster.from, but not its memory. */
static sbp_status check_one_device(const sbp_config *config, sbp_error *err)
{
    const sbp_assignment *named = sbp_if_own(config->given.preset);
    const sbp_assignment *file = config->given.cluster_from;
    if (named && file && sbp_assignments_have_rates(file->imported))
        return SBP_BAD_INPUT(
            err,
            "%s: cluster.device is %s, and cluster.from has a device's rates too; remove one, "
            "or for those rates end with --set cluster.from=%s",
            named->where, named->text, file->text);
    return SBP_OK;
}

/* For a GPU that has no preset: what is not given is an A100's, but for an H100's limit on
 * attention. */
static sbp_preset unknown_gpu(void)
{
    sbp_preset preset = *sbp_preset_find("a100-80gb");
    preset.own_attention = sbp_preset_find("h100")->own_attention;
    return preset;
}

/* A device of the user's own, on which nothing overlaps. */
static void make_cpu(sbp_preset *preset)
{
    const sbp_device_rates *cpu = &sbp_preset_find("cpu")->rates;
    preset->gpu = NULL;
    preset->rates.idle_outputs = cpu->idle_outputs;
    preset->rates.shown_writing = cpu->shown_writing;
    preset->rates.attention_ramp = cpu->attention_ramp;
    memcpy(preset->rates.attention_share, cpu->attention_share, sizeof cpu->attention_share);
}

static sbp_preset preset_of_host(const sbp_host *host)
{
    const sbp_preset *known = host->gpu[0] ? sbp_preset_of_gpu(host->gpu) : sbp_preset_find("cpu");
    if (known)
        return *known;
    sbp_preset preset = unknown_gpu();
    const sbp_measured *m = &host->measured;
    preset.rates.name = "gpu";
    if (!host->is_measured)
        return preset;
    preset.rates.fp32_flops = m->device.fp32_flops;
    preset.rates.half_flops = m->device.half_flops;
    memset(&preset.rates.peak_flops, 0, sizeof preset.rates.peak_flops);
    preset.rates.memory_bytes_per_s = m->device.memory_bytes_per_s;
    preset.rates.launch_s = m->device.launch_s;
    preset.rates.collective_s = 0; /* it is part of the hops' */
    preset.link = m->link;
    preset.link.size = host->ranks_per_node;
    if (host->nodes > 1)
        preset.network = m->network;
    return preset;
}

/* A model that sbp does not train meets a framework's kernel, whatever its target. */
static bool runs_own_attention(const sbp_config *config, const sbp_host *host)
{
    return host || (sbp_framework_of(config)->has_own_attention && config->family &&
                    config->family->trained_as);
}

/* One share stands for all shapes and both passes. */
static void read_attention(sbp_preset *preset, const sbp_config *config, const sbp_host *host)
{
    sbp_device_rates *rates = &preset->rates;
    double most = sbp_framework_of(config)->most_attention_share;
    double share = config->settings.attention_share;
    const sbp_attention_rates *own = &preset->own_attention;
    if (!share && preset->gpu && own->usual > 0 && runs_own_attention(config, host)) {
        share = rates->attention_share[1];
        rates->most_attention_share =
            (sbp_attention_rates){own->usual / rates->half_flops, own->dropping / rates->half_flops,
                                  own->deep / rates->half_flops};
    }
    for (int pass = 0; pass < 2; pass++)
        if (share > 0)
            rates->attention_share[pass] = share;
        else if (most > 0)
            rates->attention_share[pass] = fmin(rates->attention_share[pass], most);
    if (share > 0)
        rates->attention_ramp = 0;
}

/* A map of rates starts from a named preset, if there is one. Otherwise it must be complete, and
 * only latencies come from a preset. */
static sbp_status read_device(sbp_preset *out, const sbp_config *config, const sbp_host *host,
                              sbp_error *err)
{
    static const sbp_key *const needed[] = {SBP_KEY(fp32_flops), SBP_KEY(memory_bandwidth),
                                            SBP_KEY(link_bandwidth), SBP_KEY(memory)};
    const sbp_assignment *named = config->given.preset;
    const sbp_assignment *own = sbp_config_any_rate(config);
    SBP_TRY(check_one_device(config, err));
    if (!host && !named && !own)
        return SBP_BAD_INPUT(err,
                             "%s: cluster.device is missing; name the device to plan for, as in "
                             "--set cluster.device=a100-80gb",
                             config->name);
    for (int k = 0; k < SBP_COUNT(needed) && !host && !named; k++)
        if (!config->given.at[needed[k] - sbp_keys])
            return SBP_BAD_INPUT(err, "%s: a device of your own also needs %s", own->where,
                                 needed[k]->name);

    *out = host ? preset_of_host(host) : named ? *sbp_preset_find(named->text) : unknown_gpu();
    sbp_device_rates *rates = &out->rates;
    SBP_OVERRIDE(rates->fp32_flops, config, fp32_flops);
    if (!host && !named) {
        rates->name = "custom";
        rates->half_flops = rates->fp32_flops;
        memset(&rates->peak_flops, 0, sizeof rates->peak_flops);
        if (config->given.overlap && config->settings.overlap == 0 && !config->given.half_flops)
            make_cpu(out);
        out->network.bytes_per_s = 0;
        out->link.ramp_bytes = 0;
        out->precision = config->given.half_flops ? SBP_BF16 : SBP_FP32;
    }
    SBP_OVERRIDE(rates->half_flops, config, half_flops);
    SBP_OVERRIDE(rates->fp8_flops, config, fp8_flops);
    read_attention(out, config, host);
    SBP_OVERRIDE(rates->memory_bytes_per_s, config, memory_bandwidth);
    SBP_OVERRIDE(rates->launch_s, config, launch_latency);
    SBP_OVERRIDE(out->link.bytes_per_s, config, link_bandwidth);
    SBP_OVERRIDE(out->link.latency_s, config, link_latency);
    SBP_OVERRIDE(out->link.ramp_bytes, config, link_ramp);
    SBP_OVERRIDE(out->link.peers, config, link_peers);
    SBP_OVERRIDE(out->domain, config, domain);
    SBP_OVERRIDE(rates->collective_s, config, collective_latency);
    SBP_OVERRIDE(rates->overlap, config, overlap);
    SBP_OVERRIDE(out->network.latency_s, config, network_latency);
    out->network.has_protocols &= !config->given.network_latency;
    return SBP_OK;
}

/* Fills in whichever of the two counts is 0. */
static void complete_counts(int64_t *nodes, int64_t *per_node, const sbp_preset *preset,
                            const sbp_host *host, int64_t wanted)
{
    int64_t devices = host ? (int64_t)host->nodes * host->ranks_per_node : wanted;
    int64_t usual = host ? host->ranks_per_node : preset->link.size;
    if (!*per_node && *nodes)
        *per_node = devices ? sbp_max(1, devices / *nodes) : usual;
    if (!*per_node)
        for (*per_node = devices ? usual : 1; devices % *per_node != 0;)
            --*per_node;
    if (!*nodes)
        *nodes = sbp_max(1, devices / *per_node);
}

static sbp_status read_levels(sbp_cluster *out, const sbp_config *config, const sbp_preset *preset,
                              int64_t nodes, int64_t per_node, sbp_error *err)
{
    const sbp_assignment *levels = config->given.levels;
    const sbp_assignment *network = config->given.network;
    if (levels && (network || config->given.nodes || config->given.devices_per_node))
        return SBP_BAD_INPUT(
            err,
            "%s: cluster.levels describes the whole cluster; remove it, or remove nodes, "
            "devices_per_node and network",
            levels->where);
    if (nodes > 1 && !levels && !network && preset->network.bytes_per_s == 0)
        return SBP_BAD_INPUT(
            err, "%s: several nodes of a device of your own need cluster.network, as in 100Gb/s",
            SBP_WHERE(config, nodes));
    if (nodes * per_node > SBP_MAX_DEVICES)
        return SBP_BAD_INPUT(err, "%s: a cluster has at most %d devices", SBP_WHERE(config, nodes),
                             SBP_MAX_DEVICES);
    if (config->given.domain && preset->domain % per_node != 0)
        return SBP_BAD_INPUT(err,
                             "%s: a domain of %d is not whole nodes of %" PRId64
                             "; change cluster.domain or cluster.devices_per_node",
                             SBP_WHERE(config, domain), preset->domain, per_node);
    *out = sbp_cluster_of(preset, (int)nodes, (int)per_node);
    if (network)
        out->level[0].bytes_per_s =
            network->number[0] * SBP_NETWORK_EFFICIENCY * out->level[1].size / (double)per_node;
    if (levels) {
        out->levels = (int)levels->integer;
        memcpy(out->level, levels->level, sizeof out->level);
        out->devices_per_node = out->level[out->levels - 1].size;
    }
    return SBP_OK;
}

/* Without a number of stages, they are as many as the mesh fits into the cluster. */
static sbp_status check_counts(const sbp_cluster *cluster, const sbp_config *config,
                               const sbp_host *host, const sbp_mesh *mesh, int stages,
                               const char *mesh_where, sbp_error *err)
{
    int devices = sbp_cluster_devices(cluster);
    int ranks = host ? host->nodes * host->ranks_per_node : devices;
    int each = mesh ? sbp_mesh_devices(mesh) : (int)sbp_max(1, ranks / sbp_max(1, stages));
    int64_t wanted = stages ? (int64_t)each * stages : ranks % each ? each : ranks;
    sbp_text what = {0};
    if (stages > 1)
        sbp_text_add(&what, "a pipeline of %d stages on ", stages);
    sbp_text_add(&what, "mesh %s", mesh ? sbp_mesh_text(mesh).text : "");
    if (!mesh && wanted != ranks)
        return SBP_BAD_INPUT(err, "%s: %d device%s do not make %d equal stages; use %s",
                             SBP_WHERE(config, stages), ranks, ranks == 1 ? "" : "s", stages,
                             sbp_divisors_text(ranks, 1).text);
    if (host && wanted != ranks)
        return SBP_BAD_INPUT(err,
                             "%s: %s needs %" PRId64 " rank%s, and this run has %d; "
                             "start it with mpirun -n %" PRId64 ", or change the mesh",
                             mesh_where, what.text, wanted, wanted == 1 ? "" : "s", ranks, wanted);
    if (devices != ranks)
        return SBP_BAD_INPUT(err,
                             "%s: the cluster has %d devices, and this run has %d rank%s; "
                             "start it with mpirun -n %d, or leave the cluster's size out",
                             config->name, devices, ranks, ranks == 1 ? "" : "s", devices);
    if (wanted != devices)
        return SBP_BAD_INPUT(
            err,
            "%s: %s has %" PRId64 " devices, and the cluster has %d; make the mesh's sizes%s "
            "%d, or change cluster.nodes and cluster.devices_per_node",
            mesh_where, what.text, wanted, devices,
            stages ? " and the stages multiply to" : " multiply to a divisor of", devices);
    return SBP_OK;
}

/* A run cannot have more than its GPUs do, whatever the config was written for. */
static void read_memory(sbp_cluster *out, const sbp_config *config, const sbp_preset *preset,
                        const sbp_host *host)
{
    int64_t total_bytes = host ? host->memory_bytes : preset->memory_bytes;
    int64_t reserved_bytes = host ? host->reserved_bytes : 0;
    int devices = sbp_cluster_devices(out);
    int per_node = out->level[out->levels - 1].size;
    if (config->given.levels) /* which do not say where a node ends */
        per_node = (int)sbp_min(devices, sbp_max(per_node, preset->link.size));
    if (!host && preset->gpu)
        reserved_bytes = sbp_gpu_reserved_bytes(devices, per_node);
    out->memory_bytes = (int64_t)SBP_GIVEN_OR(config, memory, (double)total_bytes);
    out->reserved_bytes = (int64_t)SBP_GIVEN_OR(config, reserved, (double)reserved_bytes);
    if (host && host->gpu[0])
        out->memory_bytes = sbp_min(out->memory_bytes, total_bytes);
}

sbp_text sbp_no_room_text(const sbp_cluster *cluster)
{
    if (sbp_cluster_usable_bytes(cluster) > 0)
        return (sbp_text){0};
    return sbp_text_of("no plan fits: %s of memory leaves nothing once %s is reserved",
                       sbp_bytes_text(cluster->memory_bytes).text,
                       sbp_bytes_text(cluster->reserved_bytes).text);
}

int64_t sbp_devices_of_degrees(const sbp_settings *s)
{
    int64_t dense = sbp_max(1, s->tp) * sbp_max(1, s->cp) * sbp_max(1, s->dp_shard);
    return sbp_min(sbp_max(dense, sbp_max(1, s->ep) * sbp_max(1, s->etp)), SBP_MAX_DEVICES);
}

void sbp_warn_of_small_domains(sbp_warnings *warnings, const sbp_cluster *cluster,
                               const sbp_config *config)
{
    int nodes = sbp_cluster_nodes(cluster);
    int most = cluster->domain / cluster->devices_per_node;
    int own = cluster->level[cluster->levels - 1].size / cluster->devices_per_node;
    if (!config->given.levels && 2 * own <= most && nodes > most)
        sbp_warn(warnings,
                 "%s: sbp's NVLink domains are equal, so %d nodes are priced in domains of only %d "
                 "devices; %d nodes would fill theirs",
                 SBP_WHERE(config, nodes), nodes, own * cluster->devices_per_node,
                 nodes - nodes % most);
}

sbp_status sbp_resolve_cluster(sbp_cluster *out, sbp_dtype *precision, const sbp_config *config,
                               const sbp_host *host, const sbp_mesh *mesh, int stages,
                               const char *mesh_where, sbp_error *err)
{
    sbp_preset preset;
    SBP_TRY(read_device(&preset, config, host, err));
    int64_t nodes = config->settings.nodes;
    int64_t per_node = config->settings.devices_per_node;
    int64_t stage = mesh ? sbp_mesh_devices(mesh) : sbp_devices_of_degrees(&config->settings);
    int64_t wanted = !mesh && (nodes || (!stages && stage == 1)) ? 0 : stage * sbp_max(1, stages);
    complete_counts(&nodes, &per_node, &preset, host, wanted);
    SBP_TRY(read_levels(out, config, &preset, nodes, per_node, err));
    SBP_TRY(check_counts(out, config, host, mesh, stages, mesh_where, err));
    read_memory(out, config, &preset, host);
    if (out->reserved_bytes >= out->memory_bytes)
        return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s: %s; %s", SBP_WHERE(config, memory),
                        sbp_no_room_text(out).text,
                        host && host->gpu[0] ? "see what else nvidia-smi shows on the GPUs"
                                             : "raise cluster.memory or lower cluster.reserved");

    bool is_fp8 = config->settings.precision == SBP_PRECISION_FP8;
    *precision =
        is_fp8 ? SBP_BF16 : (sbp_dtype)SBP_GIVEN_OR(config, precision, (int)preset.precision);
    if ((host && !host->gpu[0] && *precision != SBP_FP32) ||
        (is_fp8 && preset.rates.fp8_flops == 0) || (preset.lacks_bf16 && *precision == SBP_BF16))
        return SBP_BAD_INPUT(
            err, "%s: %s cannot train in %s; use train.precision: %s%s",
            SBP_WHERE(config, precision), preset.rates.name,
            config->given.precision ? config->given.precision->text : sbp_dtype_name(*precision),
            sbp_dtype_name(preset.precision),
            is_fp8 && !config->given.preset && !host ? ", or set cluster.device.fp8_flops" : "");
    return SBP_OK;
}

sbp_status sbp_resolve_cluster_around(sbp_cluster *out, const sbp_config *config, int devices,
                                      sbp_error *err)
{
    sbp_preset preset;
    SBP_TRY(read_device(&preset, config, NULL, err));
    int64_t nodes = config->settings.nodes;
    int64_t per_node =
        SBP_GIVEN_OR(config, devices_per_node,
                     nodes ? (devices + nodes - 1) / nodes : sbp_min(devices, preset.link.size));
    SBP_TRY(read_levels(out, config, &preset, nodes ? nodes : (devices + per_node - 1) / per_node,
                        per_node, err));
    if (sbp_cluster_devices(out) < devices)
        return SBP_BAD_INPUT(err,
                             "the reshard needs %d devices, and the cluster has %d; raise "
                             "cluster.nodes or cluster.devices_per_node",
                             devices, sbp_cluster_devices(out));
    return SBP_OK;
}
