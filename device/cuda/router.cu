/* A router, with a thread for each token. A block is one warp, so that a few thousand tokens reach
 * every processor. */
#include "device/cuda/rows.cuh"

__device__ inline float sbp_load(const void *data, sbp_dtype dtype, int64_t index)
{
    if (dtype == SBP_FP32)
        return static_cast<const float *>(data)[index];
    if (dtype == SBP_FP16)
        return static_cast<float>(static_cast<const __half *>(data)[index]);
    return static_cast<float>(static_cast<const __nv_bfloat16 *>(data)[index]);
}

__device__ inline void sbp_store(void *data, sbp_dtype dtype, int64_t index, float value)
{
    if (dtype == SBP_FP32)
        static_cast<float *>(data)[index] = value;
    else if (dtype == SBP_FP16)
        static_cast<__half *>(data)[index] = static_cast<__half>(value);
    else
        static_cast<__nv_bfloat16 *>(data)[index] = static_cast<__nv_bfloat16>(value);
}

#include "device/router.h"

namespace
{

constexpr int MOST_LISTED = 64; /* choices of a token; with more, each crosses the bus by itself */

/* The passes that have lists, which go through shared memory. */
template <sbp_dtype DTYPE>
__global__ void __launch_bounds__(WARP, 1)
    listing_kernel(staged_list choices, staged_list rows,
                   const __grid_constant__ sbp_router_work work)
{
    auto *own_choices = static_cast<int32_t *>(dynamic_shared_memory());
    int32_t *own_rows = own_choices + ptrdiff_t{WARP} * work.top_k;
    const int own = lane_in_warp() * work.top_k;
    each_batch(work.tokens, WARP, [&](int64_t first, int count) {
        if (work.pass != SBP_ROUTER_CHOOSE) {
            copy_list(own_choices, choices.at + first * work.top_k, count * work.top_k);
            copy_list(own_rows, rows.at + first * work.top_k, count * work.top_k);
        }
        __syncthreads();
        if (lane_in_warp() < count) {
            const sbp_token token = sbp_token_of(&work, DTYPE, first + lane_in_warp());
            if (work.pass == SBP_ROUTER_CHOOSE)
                sbp_token_choose(token, own_choices + own);
            else if (work.pass == SBP_ROUTER_GATES)
                sbp_token_gates(&token, own_choices + own, own_rows + own);
            else
                sbp_token_gates_backward(&token, own_choices + own, own_rows + own);
        }
        __syncthreads();
        if (work.pass == SBP_ROUTER_CHOOSE)
            copy_list(work.choices + first * work.top_k, own_choices, count * work.top_k);
    });
}

template <sbp_dtype DTYPE>
__global__ void __launch_bounds__(WARP, 1)
    router_kernel(const __grid_constant__ sbp_router_work work)
{
    for (int64_t token = thread_in_grid(); token < work.tokens; token += threads_in_grid())
        sbp_router_run(&work, DTYPE, token);
}

template <sbp_dtype DTYPE> void router(const sbp_device *dev, const sbp_router_work *work)
{
    grid g = grid_over(dev, ceiling(work->tokens, WARP), WARP);
    if (work->pass > SBP_ROUTER_GATES_BACKWARD || work->top_k > MOST_LISTED) {
        launch(dev, "a router", router_kernel<DTYPE>, g, *work);
        return;
    }
    g.shared_bytes = sizeof(int32_t) * 2 * WARP * work->top_k;
    launch(dev, "a router", listing_kernel<DTYPE>, g, staged_list{work->choices},
           staged_list{work->rows}, *work);
}

} // namespace

void sbp_cuda_bind_router(sbp_device *table)
{
    table->router = table->dtype == SBP_FP32   ? router<SBP_FP32>
                    : table->dtype == SBP_FP16 ? router<SBP_FP16>
                                               : router<SBP_BF16>;
}
