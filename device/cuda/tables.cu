/* Lookups in tables: embeddings, and the position bias. */
#include "device/cuda/kernel.cuh"

extern "C" {
#include "libsbp/ops/attention.h"
}

namespace
{

/* A warp's task is one lookup, in as many columns as it reads at once. */
template <typename T> struct slices {
    int64_t each; /* lookup */

    __host__ __device__ explicit slices(sbp_lookup lookup)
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
    return grid_over(dev, ceiling(lookup.count * slices<T>(lookup).each, THREADS / WARP));
}

template <typename T>
__global__ void lookup_kernel(T *out, const T *table, const int32_t *ids, sbp_lookup lookup)
{
    constexpr int N = WIDTH<T>;
    const slices<T> s(lookup);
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

/* A bit for each of the warp's width of ids from `first` on that equals `id`. */
__device__ unsigned find_id(const int32_t *ids, int64_t first, int64_t stop, int32_t id)
{
    int64_t at = first + lane_in_warp();
    return __ballot_sync(ALL_LANES, at < stop && ids[at] == id);
}

/* The first lookup of a row sums the gradients of all its lookups, in order and in fp32. Finding
 * them compares every pair of ids, a warp's width at a time; in return there are no atomics, no
 * sort and no fp32 copy of the table. */
template <typename T>
__global__ void lookup_backward_kernel(T *dtable, const T *dy, const int32_t *ids,
                                       sbp_lookup lookup)
{
    constexpr int N = WIDTH<T>;
    const slices<T> s(lookup);
    for (int64_t task = thread_in_grid() / WARP; task < lookup.count * s.each;
         task += threads_in_grid() / WARP) {
        int64_t i = task / s.each;
        int64_t c = s.column(task);
        int32_t id = ids[i];
        int64_t row = id - lookup.first_row;
        bool is_own = row >= 0 && row < lookup.rows;
        for (int64_t first = 0; first < i && is_own; first += WARP)
            is_own = !find_id(ids, first, i, id);
        if (!is_own)
            continue;
        float sum[N] = {};
        for (int64_t first = i; first < lookup.count; first += WARP)
            for (unsigned same = find_id(ids, first, lookup.count, id); same; same &= same - 1) {
                float values[N];
                load<N>(values, dy + (first + __ffs(static_cast<int>(same)) - 1) * lookup.width + c,
                        lookup.width - c);
#pragma unroll
                for (int j = 0; j < N; j++)
                    sum[j] += values[j];
            }
        store<N>(dtable + row * lookup.width + c, sum, lookup.width - c);
    }
}

template <typename T>
void lookup_backward(const sbp_device *dev, void *dtable, const void *dy, const int32_t *ids,
                     sbp_lookup range)
{
    dev->zero(dev, dtable, range.rows * range.width * sizeof(T));
    launch(dev, "embedding's gradient", lookup_backward_kernel<T>, grid_for<T>(dev, range), dtable,
           dy, ids, range);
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

/* Forward fills each run from its bucket, and backward sums it there. A warp takes one of one head.
 */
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
