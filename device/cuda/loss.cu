/* The parts of the loss. A block takes a row of logits at a time. */
#include "device/cuda/rows.cuh"

namespace
{

template <typename T> grid grid_for(const sbp_device *dev, sbp_rows rows)
{
    return grid_over(dev, rows.rows, block_for<T>(rows.columns));
}

/* This thread's part of each of its block's rows starts at these columns. */
template <typename T> __device__ int64_t first_column()
{
    return int64_t{threadIdx.x} * WIDTH<T>;
}

template <typename T> __device__ int64_t column_stride()
{
    return int64_t{blockDim.x} * WIDTH<T>;
}

/* Without `shift`, each row's maximum; with it, the sum of its shifted exponentials. */
template <typename T, typename Reduction>
__global__ void __launch_bounds__(MOST_THREADS)
    reduce_rows_kernel(float *out, const T *x, const float *shift, sbp_rows rows)
{
    constexpr int N = WIDTH<T>;
    const int64_t n = rows.columns;
    for (int64_t r = blockIdx.x; r < rows.rows; r += gridDim.x) {
        float by = shift ? shift[r] : 0;
        float result = Reduction::nothing;
        for (int64_t c = first_column<T>(); c < n; c += column_stride<T>()) {
            float values[N];
            load<N>(values, x + r * n + c, n - c, -INFINITY);
#pragma unroll
            for (int j = 0; j < N; j++)
                result = Reduction::join(result, shift ? expf(values[j] - by) : values[j]);
        }
        result = reduce_block<Reduction>(result);
        if (threadIdx.x == 0)
            out[r] = result;
    }
}

template <typename T> void row_max(const sbp_device *dev, float *out, const void *x, sbp_rows rows)
{
    launch(dev, "row_max", reduce_rows_kernel<T, maximising>, grid_for<T>(dev, rows), out, x,
           nullptr, rows);
}

template <typename T>
void sum_exp(const sbp_device *dev, float *out, const void *x, const float *shift, sbp_rows rows)
{
    launch(dev, "sum_exp", reduce_rows_kernel<T, summing>, grid_for<T>(dev, rows), out, x, shift,
           rows);
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS)
    logits_backward_kernel(T *dx, const float *dsum, const float *dpicked, const T *x,
                           const float *shift, const int32_t *labels, sbp_rows rows)
{
    constexpr int N = WIDTH<T>;
    const int64_t n = rows.columns;
    for (int64_t r = blockIdx.x; r < rows.rows; r += gridDim.x) {
        float factor = dsum[r];
        float at_label = dpicked[r];
        int64_t label = labels[r] - rows.first_column;
        float by = shift[r];
        for (int64_t c = first_column<T>(); c < n; c += column_stride<T>()) {
            float values[N];
            load<N>(values, x + r * n + c, n - c);
#pragma unroll
            for (int j = 0; j < N; j++)
                values[j] = factor * expf(values[j] - by) + (label - c == j ? at_label : 0);
            store<N>(dx + r * n + c, values, n - c);
        }
    }
}

template <typename T>
void logits_backward(const sbp_device *dev, void *dx, const float *dsum, const float *dpicked,
                     const void *x, const float *shift, const int32_t *labels, sbp_rows rows)
{
    launch(dev, "the logits' gradient", logits_backward_kernel<T>, grid_for<T>(dev, rows), dx, dsum,
           dpicked, x, shift, labels, rows);
}

/* The rest take a thread for each row. */

template <typename T>
__global__ void pick_kernel(float *out, const T *x, const int32_t *labels, sbp_rows rows)
{
    for (int64_t r = thread_in_grid(); r < rows.rows; r += threads_in_grid()) {
        int64_t j = labels[r] - rows.first_column;
        out[r] = j >= 0 && j < rows.columns ? static_cast<float>(x[r * rows.columns + j]) : 0;
    }
}

template <typename T>
void pick(const sbp_device *dev, float *out, const void *x, const int32_t *labels, sbp_rows rows)
{
    launch(dev, "label_pick", pick_kernel<T>, grid_over(dev, ceiling(rows.rows, THREADS)), out, x,
           labels, rows);
}

/* One block, since there are only as many terms as labels. */
__global__ void cross_entropy_kernel(float *loss, const float *picked, sbp_loss_terms terms)
{
    float total = 0;
    for (int64_t i = threadIdx.x; i < terms.rows; i += blockDim.x) {
        const float shifted = logf(terms.sum[i]);
        const float log_sum = terms.shift[i] + shifted;
        if (terms.labels[i] >= 0)
            total += terms.shift[i] - picked[i] + shifted + terms.z_loss * log_sum * log_sum;
    }
    total = reduce_block<summing>(total);
    if (threadIdx.x == 0)
        *loss = total / static_cast<float>(*terms.count);
}

void cross_entropy(const sbp_device *dev, float *loss, const float *picked,
                   const sbp_loss_terms *terms)
{
    launch(dev, "cross_entropy", cross_entropy_kernel, grid{1}, loss, picked, *terms);
}

__global__ void cross_entropy_backward_kernel(float *dsum, float *dpicked, const float *dloss,
                                              sbp_loss_terms terms)
{
    float weight = *dloss / static_cast<float>(*terms.count);
    for (int64_t i = thread_in_grid(); i < terms.rows; i += threads_in_grid()) {
        const bool counts = terms.labels[i] >= 0;
        const float slope = 1 + 2 * terms.z_loss * (terms.shift[i] + logf(terms.sum[i]));
        if (dsum)
            dsum[i] = counts ? weight * slope / terms.sum[i] : 0;
        if (dpicked)
            dpicked[i] = counts ? -weight : 0;
    }
}

void cross_entropy_backward(const sbp_device *dev, float *dsum, float *dpicked, const float *dloss,
                            const sbp_loss_terms *terms)
{
    launch(dev, "cross_entropy's gradient", cross_entropy_backward_kernel,
           grid_over(dev, ceiling(terms->rows, THREADS)), dsum, dpicked, dloss, *terms);
}

template <typename T> void bind(sbp_device *table)
{
    table->row_max = row_max<T>;
    table->sum_exp = sum_exp<T>;
    table->pick = pick<T>;
    table->logits_backward = logits_backward<T>;
    table->cross_entropy = cross_entropy;
    table->cross_entropy_backward = cross_entropy_backward;
}

} // namespace

void sbp_cuda_bind_loss(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
