/* What all kernels share: launching, wide accesses, and reductions. A kernel is a template over its
 * storage type T, and computes in fp32. */
#ifndef SBP_DEVICE_CUDA_KERNEL_CUH
#define SBP_DEVICE_CUDA_KERNEL_CUH

#include <math.h>

#include "device/cuda/platform.cuh"

#define SBP_PURE static __host__ __device__ inline

constexpr float LOG2_E = 1.4426950409F;

__device__ inline float sbp_exp(float x)
{
    return fast_exp2(x * LOG2_E);
}

__device__ inline float sbp_reciprocal(float x)
{
    return fast_reciprocal(x);
}

extern "C" {
#include "device/cuda/cuda.h"
#include "libsbp/base/random.h"
#undef SBP_PURE
#define SBP_PURE static __device__ inline
#include "device/formulas.h"
}

/* Calls `function<T>(table)`, with the table's type for T. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a template takes none */
#define SBP_FOR_TYPE(function, table)                                                              \
    ((table)->dtype == SBP_FP32   ? function<float>(table)                                         \
     : (table)->dtype == SBP_FP16 ? function<__half>(table)                                        \
                                  : function<__nv_bfloat16>(table))
/* NOLINTEND(bugprone-macro-parentheses) */

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr int THREADS = 256;             /* of a block, unless a kernel says otherwise */
constexpr int BLOCKS_PER_PROCESSOR = 16; /* twice what one holds; kernels stride over the rest */

template <typename T> constexpr int WIDTH = 16 / sizeof(T); /* the elements of the widest access */

__host__ __device__ inline int64_t ceiling(int64_t n, int64_t each)
{
    return (n + each - 1) / each;
}

template <typename T> __host__ __device__ inline T least(T a, T b)
{
    return a < b ? a : b;
}

template <typename T> __host__ __device__ inline T most(T a, T b)
{
    return a > b ? a : b;
}

template <typename T> __host__ __device__ inline T within(T value, T low, T high)
{
    return least(most(value, low), high);
}

struct grid {
    int64_t blocks;
    int threads = THREADS;
    size_t shared_bytes = 0;
};

/* For a kernel whose blocks stride over `tasks`. */
inline grid grid_over(const sbp_device *dev, int64_t tasks, int threads = THREADS)
{
    int64_t limit =
        int64_t{sbp_cuda_of(dev)->processors} * BLOCKS_PER_PROCESSOR * THREADS / threads;
    return {least(tasks, limit), threads};
}

/* Arguments are converted as by a cast, so the table's void pointers get their types here. An empty
 * grid, which CUDA refuses, does nothing. */
template <typename... Parameters, typename... Arguments>
void launch(const sbp_device *dev, const char *what, void (*kernel)(Parameters...), grid g,
            Arguments... arguments)
{
    constexpr size_t shared_by_default = 48 << 10;
    if (g.blocks == 0)
        return;
    if (g.shared_bytes > shared_by_default)
        sbp_cuda_note(dev,
                      cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel),
                                           cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           static_cast<int>(g.shared_bytes)),
                      what);
    sbp_cuda_queued(dev,
                    queue_kernel(kernel, static_cast<unsigned>(g.blocks), g.threads, g.shared_bytes,
                                 sbp_cuda_of(dev)->compute.stream,
                                 static_cast<Parameters>(arguments)...),
                    what);
}

__device__ inline int64_t thread_in_grid()
{
    return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ inline int64_t threads_in_grid()
{
    return int64_t{gridDim.x} * blockDim.x;
}

__device__ inline int lane_in_warp()
{
    return static_cast<int>(threadIdx.x) % WARP;
}

__device__ inline int warp_in_block()
{
    return static_cast<int>(threadIdx.x) / WARP;
}

template <typename T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) pack {
    T at[N];
};

template <int N, typename T> __device__ inline bool is_packed(const T *at, int64_t count)
{
    return count >= N && reinterpret_cast<uintptr_t>(at) % alignof(pack<T, N>) == 0;
}

template <int N, typename T> __device__ inline void widen(float *out, const pack<T, N> packed)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        out[i] = static_cast<float>(packed.at[i]);
}

/* Reads N elements, of which `count` exist; the others are `fill`. They come in one access where
 * their address allows it, and else in halves. */
template <int N, typename T>
__device__ inline void load(float *out, const T *from, int64_t count, float fill = 0)
{
    if constexpr (N == 1) {
        *out = count > 0 ? static_cast<float>(*from) : fill;
    } else if (is_packed<N>(from, count)) {
        widen(out, *reinterpret_cast<const pack<T, N> *>(from));
    } else {
        load<N / 2>(out, from, count, fill);
        load<N / 2>(out + N / 2, from + N / 2, count - N / 2, fill);
    }
}

template <int N, typename T> __device__ inline pack<T, N> narrow(const float *values)
{
    pack<T, N> packed = {};
#pragma unroll
    for (int i = 0; i < N; i += sizeof(T) == 2 ? 2 : 1)
        if constexpr (sizeof(T) == 2) {
            const uint32_t pair = pair_of(values[i], values[i + 1], packed.at);
            memcpy(static_cast<void *>(&packed.at[i]), &pair, sizeof pair);
        } else {
            packed.at[i] = values[i];
        }
    return packed;
}

template <int N, typename T> __device__ inline void store(T *to, const float *values, int64_t count)
{
    if constexpr (N == 1) {
        if (count > 0)
            *to = static_cast<T>(*values);
    } else if (is_packed<N>(to, count)) {
        *reinterpret_cast<pack<T, N> *>(to) = narrow<N, T>(values);
    } else {
        store<N / 2>(to, values, count);
        store<N / 2>(to + N / 2, values + N / 2, count - N / 2);
    }
}

/* These two move 16 aligned bytes of shared memory, of whose elements `count` exist outside it. The
 * first makes the others zeros, and is complete after finish_copies(). */
template <typename T> __device__ inline void fetch_pack(T *shared, const T *from, int count)
{
    if (is_packed<WIDTH<T>>(from, count)) {
        start_copy(shared, from);
        return;
    }
#pragma unroll 1
    for (int j = 0; j < WIDTH<T>; j++)
        shared[j] = j < count ? from[j] : static_cast<T>(0.0F);
}

template <typename T> __device__ inline void put_pack(T *to, const T *shared, int count)
{
    using bytes = pack<T, WIDTH<T>>;
    if (is_packed<WIDTH<T>>(to, count)) {
        *reinterpret_cast<bytes *>(to) = *reinterpret_cast<const bytes *>(shared);
        return;
    }
#pragma unroll 1
    for (int j = 0; j < least(count, WIDTH<T>); j++)
        to[j] = shared[j];
}

template <int N, typename T>
__device__ inline void add_to(float *values, const T *from, int64_t count)
{
    float terms[N];
    load<N>(terms, from, count);
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] += terms[i];
}

template <int N, typename T>
__device__ inline void store_or_add(T *to, float *values, int64_t count, bool adds)
{
    if (adds)
        add_to<N>(values, to, count);
    store<N>(to, values, count);
}

/* Leaves `values` from element `first` of a gradient on. They may be changed. */
template <int N, typename T>
__device__ inline void deliver(sbp_gradient to, int64_t first, float *values, int64_t count)
{
    if (to.is_fp32)
        store_or_add<N>(static_cast<float *>(to.data) + first, values, count, to.adds);
    else
        store_or_add<N>(static_cast<T *>(to.data) + first, values, count, to.adds);
}

template <sbp_activation F> struct activation {
    static constexpr sbp_activation VALUE = F;
};

/* Calls `visit` with the function as a type, so that each has code of its own. */
template <typename Visit> __device__ inline void with_activation(sbp_activation f, Visit visit)
{
    if (f == SBP_GELU_TANH)
        visit(activation<SBP_GELU_TANH>{});
    else if (f == SBP_SILU)
        visit(activation<SBP_SILU>{});
    else if (f == SBP_RELU)
        visit(activation<SBP_RELU>{});
    else if (f == SBP_RELU2)
        visit(activation<SBP_RELU2>{});
    else
        visit(activation<SBP_GELU>{});
}

struct summing {
    static constexpr float nothing = 0;
    __device__ static float join(float a, float b)
    {
        return a + b;
    }
};

struct maximising {
    static constexpr float nothing = -INFINITY;
    __device__ static float join(float a, float b)
    {
        return fmaxf(a, b);
    }
};

/* Over each group of LANES neighbours, all of which get the result. */
template <typename Reduction, int LANES = WARP> __device__ inline float reduce_lanes(float value)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = Reduction::join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Every thread of the block calls it, and gets the result. */
template <typename Reduction> __device__ inline float reduce_block(float value)
{
    __shared__ float of_warp[WARP];
    int warps = static_cast<int>(blockDim.x) / WARP;
    value = reduce_lanes<Reduction>(value);
    if (warps == 1)
        return value;
    __syncthreads(); /* the last call's readers are done */
    if (lane_in_warp() == 0)
        of_warp[warp_in_block()] = value;
    __syncthreads();
    return reduce_lanes<Reduction>(lane_in_warp() < warps ? of_warp[lane_in_warp()]
                                                          : Reduction::nothing);
}

constexpr int SUMMED_COLUMNS = 8; /* a block's: the least that memory gives at once */

/* out (columns) gets the sum of the rows of `partials` (parts, columns), in a fixed order. */
template <typename T>
static __global__ void sum_parts_kernel(sbp_gradient out, const float *partials, int64_t parts,
                                        int64_t columns)
{
    constexpr int SHARES = THREADS / SUMMED_COLUMNS; /* of the rows */
    __shared__ float of_share[SHARES][SUMMED_COLUMNS];
    const int share = static_cast<int>(threadIdx.x) / SUMMED_COLUMNS;
    const int own = static_cast<int>(threadIdx.x) % SUMMED_COLUMNS;
    for (int64_t first = int64_t{blockIdx.x} * SUMMED_COLUMNS; first < columns;
         first += int64_t{gridDim.x} * SUMMED_COLUMNS) {
        const int64_t column = first + own;
        const int64_t rows = column < columns ? parts : 0;
        float sum = 0;
#pragma unroll 8
        for (int64_t part = share; part < rows; part += SHARES)
            sum += partials[part * columns + column];
        of_share[share][own] = sum;
        __syncthreads();
        if (share == 0 && column < columns) {
            for (int other = 1; other < SHARES; other++)
                sum += of_share[other][own];
            deliver<1, T>(out, column, &sum, 1);
        }
        __syncthreads();
    }
}

template <typename T>
void sum_parts(const sbp_device *dev, sbp_gradient out, const float *partials, int64_t parts,
               int64_t columns)
{
    launch(dev, "summing parts", sum_parts_kernel<T>,
           grid_over(dev, ceiling(columns, SUMMED_COLUMNS)), out, partials, parts, columns);
}

#endif
