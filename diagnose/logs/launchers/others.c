/* The launchers' checks that are not a sentence about one size. */
#include <string.h>

#include "diagnose/logs/launchers/sentences.h"
#include "diagnose/logs/reader.h"

static const sbp_advice quantized_shard = {
    .cause = "tensor parallelism leaves a device a shard of a quantized weight that does not hold "
             "whole groups, or whole tiles of its kernel",
    .fixes = {{"use a smaller tensor parallel size, down to this", "--tensor-parallel-size 1"}},
    .note =
        "--pipeline-parallel-size spreads the model over the other devices, and splits no weight"};

static const sbp_advice micro_batch = {
    .cause = "a rank's batch does not split into whole micro-batches for the pipeline",
    .fixes = {{"use a micro-batch that divides it; 1 always does",
               "--parallelism.pipeline_parallel_microbatch_size 1"}}};

static const sbp_advice degrees_product = {
    .cause = "the degrees of parallelism multiply to $0, and the job has $1 devices",
    .fixes = {{"shard the data over the devices that the other degrees leave",
               "--parallelism.data_parallel_shard_degree $2"}}};

/* "dp_replicate(1) * dp_shard(4) * cp(1) * tp(2) * pp(2) != WORLD_SIZE(8)" */
static bool scan_degrees_product(sbp_incident *out, const sbp_message *m)
{
    const char *end = strstr(m->past, "!=");
    int shards = 0;
    int world = 0;
    if (!end || !sbp_scan_integer(SBP_AFTER(m->past, "dp_shard("), &shards) ||
        !sbp_scan_integer(SBP_AFTER(end, "("), &world) || world < 1)
        return false;
    int64_t product = sbp_max(1, sbp_clause_of(m->past, end, m->arena).total);
    int64_t others = sbp_max(1, product / sbp_max(1, shards));
    if (world % others) {
        out->kind = SBP_INCIDENT_INDIVISIBLE;
        out->quantity = SBP_QUANTITY_DEVICES;
        out->degree = SBP_DEGREE_MODEL;
        out->size = world;
        out->ways = others;
    }
    out->detail[0] = sbp_digits(m->arena, product);
    out->detail[1] = sbp_digits(m->arena, world);
    out->detail[2] = sbp_digits(m->arena, world / others);
    return true;
}

static const sbp_advice batch_product = {
    .cause =
        "train_batch_size is $0, and must be the micro-batch times the accumulation steps times "
        "the devices, which is $1",
    .fixes = {
        {"set that in DeepSpeed's config, or leave the key out", "\"train_batch_size\": $1"}}};

static bool scan_batch_product(sbp_incident *out, const sbp_message *m)
{
    const char *at = sbp_scan_after(m->past, "world_size");
    int64_t product = 1;
    if (!sbp_scan_digits(&at, &out->detail[0], m->arena))
        return false;
    for (int factor = 0, value = 0; factor < 3; factor++) {
        if (!sbp_scan_word(&at, factor ? "*" : "!=") || !sbp_scan_integer(&at, &value) || value < 1)
            return false;
        product = sbp_min(product * value, INT32_MAX);
    }
    out->detail[1] = sbp_digits(m->arena, product);
    return true;
}

const sbp_phrase sbp_vllm_phrases[] = {
    SBP_ADVISED("Consider reducing tensor_parallel_size", quantized_shard, NULL),
    SBP_ADVISED("is not aligned with the quantized", quantized_shard, NULL),
    {0}};

const sbp_phrase sbp_torchtitan_phrases[] = {
    SBP_ADVISED("evenly divisible by parallelism.pipeline_parallel_microbatch", micro_batch, NULL),
    SBP_ADVISED("Invalid parallel dims:", degrees_product, scan_degrees_product),
    {0}};

const sbp_phrase sbp_deepspeed_phrases[] = {
    SBP_ADVISED("train_batch_size is not equal to", batch_product, scan_batch_product), {0}};
