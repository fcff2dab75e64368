/* Gradient buffers, their norm, and the update. All of these are fp32. */
#include "device/cuda/kernel.cuh"

namespace
{

constexpr int N = WIDTH<float>;

grid grid_for(const sbp_device *dev, int64_t n)
{
    return grid_over(dev, ceiling(n, int64_t{THREADS} * N));
}

template <typename T>
__global__ void accumulate_kernel(float *total, const T *x, bool adds, int64_t n)
{
    for (int64_t i = thread_in_grid() * N; i < n; i += threads_in_grid() * N) {
        float sum[N] = {};
        float values[N];
        load<N>(values, x + i, n - i);
        if (adds)
            load<N>(sum, total + i, n - i);
#pragma unroll
        for (int j = 0; j < N; j++)
            sum[j] += values[j];
        store<N>(total + i, sum, n - i);
    }
}

template <typename T>
void accumulate(const sbp_device *dev, float *total, const void *x, bool adds, int64_t n)
{
    launch(dev, "adding up gradients", accumulate_kernel<T>, grid_for(dev, n), total, x, adds, n);
}

/* A grid of one block adds its sum to `out`. A larger one leaves a sum for each block there. */
template <bool SQUARES> __global__ void sum_kernel(float *out, const float *x, int64_t n)
{
    float sum = 0;
    for (int64_t i = thread_in_grid() * N; i < n; i += threads_in_grid() * N) {
        float values[N];
        load<N>(values, x + i, n - i);
#pragma unroll
        for (int j = 0; j < N; j++)
            sum += SQUARES ? values[j] * values[j] : values[j];
    }
    sum = reduce_block<summing>(sum);
    if (threadIdx.x == 0)
        out[blockIdx.x] = gridDim.x == 1 ? *out + sum : sum;
}

void add_squares(const sbp_device *dev, float *total, const float *x, int64_t n)
{
    constexpr int ROUNDS = 8; /* for each thread, so that a small tensor takes one launch */
    float *partials = sbp_cuda_of(dev)->partials;
    grid g = grid_for(dev, ceiling(n, ROUNDS));
    launch(dev, "the gradient's norm", sum_kernel<true>, g, g.blocks == 1 ? total : partials, x, n);
    if (g.blocks > 1)
        launch(dev, "the gradient's norm", sum_kernel<false>, grid{1}, total, partials, g.blocks);
}

template <typename T>
__global__ void adamw_kernel(float *weights, float *moments, T *narrow, const float *gradient,
                             int64_t n, sbp_adam_step step)
{
    for (int64_t i = thread_in_grid() * N; i < n; i += threads_in_grid() * N) {
        float w[N];
        float first[N];
        float second[N];
        float g[N];
        load<N>(w, weights + i, n - i);
        load<N>(first, moments + i, n - i);
        load<N>(second, moments + n + i, n - i);
        load<N>(g, gradient + i, n - i);
#pragma unroll
        for (int j = 0; j < N; j++)
            sbp_adam_update(&w[j], &first[j], &second[j], g[j], &step);
        store<N>(weights + i, w, n - i);
        store<N>(moments + i, first, n - i);
        store<N>(moments + n + i, second, n - i);
        if (narrow)
            store<N>(narrow + i, w, n - i);
    }
}

template <typename T>
void adamw(const sbp_device *dev, float *weights, float *moments, void *narrow,
           const float *gradient, int64_t n, const sbp_adamw *settings)
{
    launch(dev, "the optimizer", adamw_kernel<T>, grid_for(dev, n), weights, moments, narrow,
           gradient, n, sbp_adam_step_of(settings));
}

template <typename T> void bind(sbp_device *table)
{
    table->accumulate = accumulate<T>;
    table->add_squares = add_squares;
    table->adamw = adamw<T>;
}

} // namespace

void sbp_cuda_bind_optimizer(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
