/* How kernels share out the rows of a matrix. A team of threads takes a row at a time, with about a
 * thread for each 16 bytes of it. It is a whole block, or for a short row some lanes of a warp. */
#ifndef SBP_DEVICE_CUDA_ROWS_CUH
#define SBP_DEVICE_CUDA_ROWS_CUH

#include "device/cuda/kernel.cuh"

constexpr int MOST_THREADS = 512;

/* The least power of two that covers `count`, up to `limit`. */
inline int power_of_two_for(int64_t count, int limit)
{
    int power = 1;
    while (power < count && power < limit)
        power *= 2;
    return power;
}

template <typename T> int block_for(int64_t columns)
{
    const int64_t warps = ceiling(columns, int64_t{WARP} * WIDTH<T>);
    return static_cast<int>(within<int64_t>(warps * WARP, WARP, MOST_THREADS));
}

template <typename T> struct team {
    int size, in_block;

    explicit team(int64_t columns)
        : size(columns > int64_t{WARP} * WIDTH<T>
                   ? block_for<T>(columns)
                   : power_of_two_for(ceiling(columns, WIDTH<T>), WARP)),
          in_block(size > WARP ? 1 : THREADS / size)
    {
    }

    grid grid_for(const sbp_device *dev, int64_t rows) const
    {
        return grid_over(dev, ceiling(rows, in_block), size * in_block);
    }

    __device__ int number() const
    {
        return static_cast<int>(threadIdx.x) / size;
    }

    /* This thread's parts of a row start here, and `stride()` columns apart. */
    __device__ int first_column() const
    {
        return static_cast<int>(threadIdx.x) % size * WIDTH<T>;
    }

    __device__ int stride() const
    {
        return size * WIDTH<T>;
    }

    /* Calls `visit(row, exists)`, as often in every team of a block, so that it may take sums. */
    template <typename Visit> __device__ void each_row(int64_t rows, Visit visit) const
    {
        const int own = number();
        for (int64_t first = int64_t{blockIdx.x} * in_block; first < rows;
             first += int64_t{gridDim.x} * in_block)
            visit(first + own, first + own < rows);
    }

    /* Every thread of the block calls it, and gets its team's. */
    __device__ float sum(float value) const
    {
        if (size >= WARP)
            return size > WARP ? reduce_block<summing>(value) : reduce_lanes<summing>(value);
        for (int distance = size / 2; distance > 0; distance /= 2)
            value += __shfl_xor_sync(ALL_LANES, value, distance);
        return value;
    }
};

/* A block of THREADS is groups of `size`, and the first group gets the sums of all groups' values,
 * place by place. Every thread calls it. */
template <int N> __device__ inline void sum_groups(float (&values)[N], int size)
{
    __shared__ float of_thread[N][THREADS];
    const int own = static_cast<int>(threadIdx.x);
    __syncthreads(); /* the last call's readers are done */
#pragma unroll
    for (int j = 0; j < N; j++)
        of_thread[j][own] = values[j];
    __syncthreads();
    for (int other = own + size; own < size && other < THREADS; other += size)
#pragma unroll
        for (int j = 0; j < N; j++)
            values[j] += of_thread[j][other];
}

/* For a kernel that has something to prepare for each row, such as reading a list over the bus: the
 * rows that a block takes at a time. They are as many as leave work for a full grid. */
inline int batch_for(const sbp_device *dev, int64_t rows, int64_t fewest, int64_t limit)
{
    const int64_t even =
        ceiling(rows, int64_t{sbp_cuda_of(dev)->processors} * BLOCKS_PER_PROCESSOR);
    return static_cast<int>(within<int64_t>(even, least(fewest, limit), limit));
}

/* Calls `visit(first, count)` for each of this block's batches, once all are done with the last. */
template <typename Visit> __device__ inline void each_batch(int64_t rows, int batch, Visit visit)
{
    for (int64_t first = int64_t{blockIdx.x} * batch; first < rows;
         first += int64_t{gridDim.x} * batch) {
        visit(first, static_cast<int>(least<int64_t>(batch, rows - first)));
        __syncthreads();
    }
}

/* By the whole block, so that the bus carries few and wide accesses. */
__device__ inline void copy_list(int32_t *to, const int32_t *from, int count)
{
    for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x))
        to[i] = from[i];
}

#endif
