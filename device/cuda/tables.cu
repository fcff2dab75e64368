/* Lookups in tables: embeddings, and the position bias. */
#include <utility>

#include "device/cuda/kernel.cuh"

extern "C" {
#include "libsbp/ops/attention.h"
}

namespace
{

/* A warp's task is one lookup, in as many columns as it reads at once. */
template <typename T> struct lookup_tasks {
    int64_t each; /* lookup */

    __host__ __device__ explicit lookup_tasks(sbp_lookup lookup)
        : each(ceiling(lookup.width, int64_t{WARP} * WIDTH<T>))
    {
    }

    __device__ int64_t column(int64_t task) const
    {
        return (task % each * WARP + lane_in_warp()) * WIDTH<T>;
    }
};

template <typename T> grid grid_for(const sbp_device *dev, sbp_lookup lookup)
{
    return grid_over(dev, ceiling(lookup.count * lookup_tasks<T>(lookup).each, THREADS / WARP));
}

template <typename T>
__global__ void lookup_kernel(T *out, const T *table, const int32_t *ids, sbp_lookup lookup)
{
    constexpr int N = WIDTH<T>;
    const lookup_tasks<T> s(lookup);
    for (int64_t task = thread_in_grid() / WARP; task < lookup.count * s.each;
         task += threads_in_grid() / WARP) {
        int64_t i = task / s.each;
        int64_t c = s.column(task);
        int64_t row = ids[i] - lookup.first_row;
        float values[N] = {};
        if (row >= 0 && row < lookup.rows)
            load<N>(values, table + row * lookup.width + c, lookup.width - c);
        store<N>(out + i * lookup.width + c, values, lookup.width - c);
    }
}

template <typename T>
void lookup(const sbp_device *dev, void *out, const void *table, const int32_t *ids,
            sbp_lookup range)
{
    launch(dev, "embedding", lookup_kernel<T>, grid_for<T>(dev, range), out, table, ids, range);
}

/* Backward sorts the lookups by their ids. The first of each id then sums the gradients of all, in
 * their order and in fp32, so it needs no atomics. A lookup is its id above its position, which
 * makes all of them differ. */
constexpr int SORTED_BY_A_BLOCK = 1024;
constexpr int64_t MOST_SORTED = SBP_CUDA_PARTIAL_FLOATS * sizeof(float) / sizeof(uint64_t) / 2;

/* Where lookup `i` goes when sorted runs of `run` are merged in pairs. */
__device__ int merged_place(const uint64_t *lookups, int count, int run, int i)
{
    const int other = (i / run ^ 1) * run;
    int low = least(other, count);
    for (int high = least(other + run, count); low < high;) {
        int middle = (low + high) / 2;
        if (lookups[middle] < lookups[i])
            low = middle + 1;
        else
            high = middle;
    }
    return i / (2 * run) * 2 * run + i % run + low - least(other, count);
}

__global__ void sort_runs_kernel(uint64_t *out, const int32_t *ids, int count)
{
    __shared__ uint64_t lookups[2][SORTED_BY_A_BLOCK];
    const int first = static_cast<int>(blockIdx.x) * SORTED_BY_A_BLOCK;
    const int length = least(SORTED_BY_A_BLOCK, count - first);
    int side = 0;
    for (int i = static_cast<int>(threadIdx.x); i < length; i += THREADS)
        lookups[side][i] = uint64_t{static_cast<uint32_t>(ids[first + i])} << 32 | (first + i);
    for (int run = 1; run < length; run *= 2, side ^= 1) {
        __syncthreads();
        for (int i = static_cast<int>(threadIdx.x); i < length; i += THREADS)
            lookups[side ^ 1][merged_place(lookups[side], length, run, i)] = lookups[side][i];
    }
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x); i < length; i += THREADS)
        out[first + i] = lookups[side][i];
}

__global__ void merge_runs_kernel(uint64_t *out, const uint64_t *lookups, int count, int run)
{
    const int i = static_cast<int>(thread_in_grid());
    if (i < count)
        out[merged_place(lookups, count, run, i)] = lookups[i];
}

const uint64_t *sort_lookups(const sbp_device *dev, const int32_t *ids, int count)
{
    auto *sorted = reinterpret_cast<uint64_t *>(sbp_cuda_of(dev)->partials);
    uint64_t *spare = sorted + MOST_SORTED;
    launch(dev, "sorting ids", sort_runs_kernel, grid{ceiling(count, SORTED_BY_A_BLOCK)}, sorted,
           ids, count);
    for (int run = SORTED_BY_A_BLOCK; run < count; run *= 2) {
        launch(dev, "sorting ids", merge_runs_kernel, grid{ceiling(count, THREADS)}, spare, sorted,
               count, run);
        std::swap(sorted, spare);
    }
    return sorted;
}

__device__ int32_t id_of(uint64_t lookup)
{
    return static_cast<int32_t>(lookup >> 32);
}

template <typename T>
__global__ void lookup_backward_kernel(sbp_gradient dtable, const T *dy, const uint64_t *sorted,
                                       sbp_lookup lookup)
{
    constexpr int N = WIDTH<T>;
    /* A common id has thousands of lookups, and one warp waits for each. */
    constexpr int AT_ONCE = 8;
    const lookup_tasks<T> s(lookup);
    for (int64_t task = thread_in_grid() / WARP; task < lookup.count * s.each;
         task += threads_in_grid() / WARP) {
        int64_t i = task / s.each;
        const int64_t c = s.column(task);
        const int32_t id = id_of(sorted[i]);
        const int64_t row = id - lookup.first_row;
        if (row < 0 || row >= lookup.rows || c >= lookup.width ||
            (lookup.has_padding && id == lookup.padding) || (i > 0 && id_of(sorted[i - 1]) == id))
            continue;
        float sum[N] = {};
        auto is_same = [&](int64_t other) {
            return other < lookup.count && id_of(sorted[other]) == id;
        };
        auto row_of = [&](int64_t other) {
            return dy + static_cast<uint32_t>(sorted[other]) * lookup.width + c;
        };
        const bool is_whole = lookup.width % N == 0 && is_packed<N>(dy, N);
        for (; is_whole && is_same(i + AT_ONCE - 1); i += AT_ONCE) {
            pack<T, N> rows[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                rows[k] = *reinterpret_cast<const pack<T, N> *>(row_of(i + k));
#pragma unroll
            for (int k = 0; k < AT_ONCE * N; k++)
                sum[k % N] += static_cast<float>(rows[k / N].at[k % N]);
        }
        for (; is_same(i); i++) {
            float values[N];
            load<N>(values, row_of(i), lookup.width - c);
#pragma unroll
            for (int j = 0; j < N; j++)
                sum[j] += values[j];
        }
        deliver<N, T>(dtable, row * lookup.width + c, sum, lookup.width - c);
    }
}

template <typename T>
void lookup_backward(const sbp_device *dev, sbp_gradient dtable, const void *dy, const int32_t *ids,
                     sbp_lookup range)
{
    if (!dtable.adds)
        dev->zero(dev, dtable.data,
                  range.rows * range.width * (dtable.is_fp32 ? sizeof(float) : sizeof(T)));
    for (int64_t first = 0, all = range.count; first < all; first += MOST_SORTED) {
        range.count = least(MOST_SORTED, all - first);
        dtable.adds |= first > 0;
        const uint64_t *sorted = sort_lookups(dev, ids + first, static_cast<int>(range.count));
        launch(dev, "embedding's gradient", lookup_backward_kernel<T>, grid_for<T>(dev, range),
               dtable, static_cast<const T *>(dy) + first * range.width, sorted, range);
    }
}

/* A bucket is one run of offsets. The host finds the runs, since a GPU's logarithm may round the
 * other way at a bucket's edge. */
struct bucket_runs {
    static constexpr int MOST = 64;
    int count;
    struct {
        int64_t row, start, stop;
    } at[MOST];
};

/* Forward fills each run from its bucket, and backward sums it there. A warp takes one head's. */
template <typename T, bool IS_BACKWARD>
__global__ void position_bias_kernel(T *out, const T *in, int64_t heads, int64_t offsets,
                                     const __grid_constant__ bucket_runs runs)
{
    for (int64_t task = thread_in_grid() / WARP; task < runs.count * heads;
         task += threads_in_grid() / WARP) {
        const auto &run = runs.at[task / heads];
        int64_t h = task % heads;
        float sum = 0;
        for (int64_t j = run.start + lane_in_warp(); j < run.stop; j += WARP)
            if constexpr (IS_BACKWARD)
                sum += static_cast<float>(in[h * offsets + j]);
            else
                out[h * offsets + j] = in[run.row * heads + h];
        if constexpr (IS_BACKWARD) {
            sum = reduce_lanes<summing>(sum);
            if (lane_in_warp() == 0)
                out[run.row * heads + h] = static_cast<T>(sum);
        }
    }
}

template <typename T, bool IS_BACKWARD>
void position_bias(const sbp_device *dev, void *out, const void *in, const sbp_position_bias *range)
{
    auto bucket = [range](int64_t j) {
        return sbp_relative_bucket(range->first_offset + j, range->bidirectional,
                                   range->all_buckets, range->max_distance);
    };
    dev->zero(dev, out, range->heads * (IS_BACKWARD ? range->buckets : range->offsets) * sizeof(T));
    bucket_runs runs = {};
    for (int64_t start = 0, stop = 0; start < range->offsets; start = stop) {
        int64_t own = bucket(start);
        while (stop < range->offsets && bucket(stop) == own)
            stop++;
        int64_t row = own - range->first_bucket;
        if (row >= 0 && row < range->buckets)
            runs.at[runs.count++] = {row, start, stop};
        if (runs.count < bucket_runs::MOST && stop < range->offsets)
            continue;
        launch(dev, "relative_bias", position_bias_kernel<T, IS_BACKWARD>,
               grid_over(dev, ceiling(runs.count * range->heads, THREADS / WARP)), out, in,
               range->heads, range->offsets, runs);
        runs.count = 0;
    }
}

template <typename T> void bind(sbp_device *table)
{
    table->lookup = lookup<T>;
    table->lookup_backward = lookup_backward<T>;
    table->position_bias = position_bias<T, false>;
    table->position_bias_backward = position_bias<T, true>;
}

} // namespace

void sbp_cuda_bind_tables(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
