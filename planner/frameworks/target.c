#include "planner/frameworks/target.h"

#include <inttypes.h>

sbp_degrees sbp_degrees_of(sbp_strategy strategy, const sbp_mesh *mesh)
{
    bool is_data = strategy == SBP_STRATEGY_DATA || strategy == SBP_STRATEGY_FSDP;
    int tensor = is_data ? 1 : mesh->size[mesh->axes - 1];
    int context = strategy == SBP_STRATEGY_CONTEXT ? mesh->size[mesh->axes - 2] : 1;
    return (sbp_degrees){
        .data = sbp_mesh_devices(mesh) / context / tensor, .context = context, .tensor = tensor};
}

static sbp_status check_even(int64_t count, const char *things, int parts, sbp_error *err)
{
    if (count % parts == 0)
        return SBP_OK;
    return SBP_BAD_INPUT(err,
                         "Megatron-LM needs even shards, and %" PRId64
                         " %s do not split over %d devices; they split over %s",
                         count, things, parts, sbp_divisors_text(count, 1).text);
}

static sbp_status check_kind(const sbp_request *request, const sbp_parallel *frame,
                             sbp_strategy strategy, sbp_error *err)
{
    const sbp_target *target = &request->target;
    if (frame->stages > 1 && target->encoder_layers)
        return SBP_BAD_INPUT(err, "Megatron-LM has no pipelines for T5; use one stage");
    if (frame->stages > 1 && (strategy == SBP_STRATEGY_FSDP || request->zero >= 2))
        return SBP_BAD_INPUT(err, "Megatron-LM's FSDP, which ZeRO 2 and 3 need, is not for "
                                  "pipelines; use one stage, or ZeRO 1");
    if (request->interleave > 1 && !target->is_gpt)
        return SBP_BAD_INPUT(
            err, "Megatron-LM interleaves only decoder-only models; use parallel.interleave=1");
    if (strategy == SBP_STRATEGY_CONTEXT && !target->splits_context)
        return SBP_BAD_INPUT(err, "Megatron-LM cannot split this model's context");
    return SBP_OK;
}

sbp_status sbp_target_check(const sbp_request *request, const sbp_parallel *frame,
                            sbp_strategy strategy, sbp_error *err)
{
    const sbp_target *target = &request->target;
    if (!target->is_megatron)
        return SBP_OK;
    const sbp_degrees parts = sbp_degrees_of(strategy, &frame->mesh);
    SBP_TRY(check_kind(request, frame, strategy, err));
    SBP_TRY(
        check_even(target->heads, target->is_gpt ? "key-value heads" : "heads", parts.tensor, err));
    SBP_TRY(check_even(target->feed_forward, "feed-forward units", parts.tensor, err));
    SBP_TRY(check_even(target->samples / frame->accumulation, "samples a micro-batch", parts.data,
                       err));
    /* To balance a causal mask, a device takes two pieces of the context. */
    int pieces = strategy == SBP_STRATEGY_CONTEXT    ? 2 * parts.context * parts.tensor
                 : strategy == SBP_STRATEGY_SEQUENCE ? parts.tensor
                                                     : 1;
    for (int i = 0; i < SBP_COUNT(target->lengths); i++)
        SBP_TRY(check_even(target->lengths[i], "positions", pieces, err));
    return SBP_OK;
}

sbp_status sbp_target_refuse(const sbp_request *request, sbp_strategy strategy, bool is_mesh_open,
                             sbp_error *err)
{
    const sbp_target *target = &request->target;
    const sbp_parallel frame = sbp_parallel_of(request);
    if (!target->is_megatron || !is_mesh_open)
        return sbp_target_check(request, &frame, strategy, err);
    SBP_TRY(check_kind(request, &frame, strategy, err));
    return SBP_BAD_INPUT(err,
                         "no mesh%s of the %d devices gives Megatron-LM even shards of the %" PRId64
                         " samples, %" PRId64 " heads and %" PRId64 " positions",
                         request->interleave > 1 ? " and interleaved pipeline" : "",
                         sbp_cluster_devices(&request->cluster), target->samples, target->heads,
                         target->lengths[0]);
}

int sbp_target_most_zero(const sbp_request *request, const sbp_parallel *frame,
                         sbp_strategy strategy)
{
    if (!request->target.is_megatron)
        return 3;
    const sbp_degrees parts = sbp_degrees_of(strategy, &frame->mesh);
    return parts.data * parts.context == 1 ? 0 : frame->stages > 1 ? 1 : 3;
}

static int place_in_block(const sbp_pipeline *pipeline, int encoder_layers, int layer)
{
    int low = 0;
    for (int high = sbp_pipeline_chunks(pipeline); high - low > 1;) {
        int chunk = (low + high) / 2;
        *(pipeline->first_block[chunk] <= layer ? &low : &high) = chunk;
    }
    return layer - (int)sbp_max(low ? pipeline->first_block[low] : 0,
                                layer >= encoder_layers ? encoder_layers : 0);
}

int sbp_target_top_rung(const sbp_pipeline *pipeline, int layers, int encoder_layers)
{
    int top = 0;
    for (int layer = 0; layer < layers; layer++)
        top = (int)sbp_max(top, place_in_block(pipeline, encoder_layers, layer) + 1);
    return top;
}

sbp_recompute sbp_target_mode(const sbp_pipeline *pipeline, int encoder_layers, int rung, int layer)
{
    return rung == SBP_RUNG_OF_SCORES                               ? SBP_RECOMPUTE_SELECTIVE
           : place_in_block(pipeline, encoder_layers, layer) < rung ? SBP_RECOMPUTE_FULL
                                                                    : SBP_RECOMPUTE_NONE;
}
