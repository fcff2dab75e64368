/* Elementwise primitives. A thread takes 16 bytes of each operand at a time. */
#include "device/cuda/kernel.cuh"

namespace
{

/* out = f(a, b). Without `b`, f gets 0 for it. */
template <typename T, typename Function>
__global__ void map_kernel(T *out, const T *a, const T *b, int64_t n, Function f)
{
    constexpr int N = WIDTH<T>;
    for (int64_t i = thread_in_grid() * N; i < n; i += threads_in_grid() * N) {
        float x[N];
        float y[N] = {};
        load<N>(x, a + i, n - i);
        if (b)
            load<N>(y, b + i, n - i);
#pragma unroll
        for (int j = 0; j < N; j++)
            x[j] = f(x[j], y[j]);
        store<N>(out + i, x, n - i);
    }
}

template <typename T> grid grid_for(const sbp_device *dev, int64_t n)
{
    return grid_over(dev, ceiling(n, int64_t{THREADS} * WIDTH<T>));
}

template <typename T, typename Function>
void map(const sbp_device *dev, void *out, const void *a, const void *b, int64_t n, Function f)
{
    launch(dev, "an elementwise kernel", map_kernel<T, Function>, grid_for<T>(dev, n), out, a, b, n,
           f);
}

struct adding {
    __device__ float operator()(float a, float b) const
    {
        return a + b;
    }
};

struct multiplying {
    __device__ float operator()(float a, float b) const
    {
        return a * b;
    }
};

struct scaling {
    float factor;
    __device__ float operator()(float x, float /*unused*/) const
    {
        return factor * x;
    }
};

template <sbp_activation F> struct activating {
    bool is_backward;
    __device__ float operator()(float x, float dy) const
    {
        float slope = 0;
        float open = sbp_gate(F, x, &slope);
        return is_backward ? dy * (open + x * slope) : x * open;
    }
};

template <typename T>
void add(const sbp_device *dev, void *out, const void *a, const void *b, int64_t n)
{
    map<T>(dev, out, a, b, n, adding{});
}

template <typename T>
void multiply(const sbp_device *dev, void *out, const void *a, const void *b, int64_t n)
{
    map<T>(dev, out, a, b, n, multiplying{});
}

template <typename T>
void scale(const sbp_device *dev, void *out, const void *x, float factor, int64_t n)
{
    map<T>(dev, out, x, nullptr, n, scaling{factor});
}

template <typename T>
void activate(const sbp_device *dev, void *out, const void *x, const void *dy, sbp_activation f,
              int64_t n)
{
    if (f == SBP_RELU)
        map<T>(dev, out, x, dy, n, activating<SBP_RELU>{dy != nullptr});
    else if (f == SBP_GELU)
        map<T>(dev, out, x, dy, n, activating<SBP_GELU>{dy != nullptr});
    else if (f == SBP_GELU_TANH)
        map<T>(dev, out, x, dy, n, activating<SBP_GELU_TANH>{dy != nullptr});
    else
        map<T>(dev, out, x, dy, n, activating<SBP_SILU>{dy != nullptr});
}

/* Where a shard's elements lie in the whole tensor. Dimensions go from the innermost, and the
 * outermost needs no division, so a shard that is one range takes none. */
struct placing {
    int dims;
    int64_t start, extent[SBP_MAX_DIMS], stride[SBP_MAX_DIMS];

    __device__ int64_t operator()(int64_t index) const
    {
        int64_t place = start;
#pragma unroll
        for (int d = 0; d < SBP_MAX_DIMS; d++) {
            if (d + 1 >= dims)
                return place + index * stride[d];
            int64_t outer = index / extent[d];
            place += (index - outer * extent[d]) * stride[d];
            index = outer;
        }
        return place;
    }
};

placing placing_of(const sbp_shard *shard, const sbp_shard *whole)
{
    const sbp_region_copy copy = {shard, whole, shard, 1};
    sbp_flat_copy flat = sbp_copy_flatten(&copy);
    placing p = {flat.region.shape.dims, 0, {}, {}};
    int64_t stride = 1;
    for (int d = 0, own = p.dims - 1; own >= 0; d++, own--) {
        p.extent[d] = flat.region.shape.extent[own];
        p.stride[d] = stride;
        p.start += (flat.region.start[own] - flat.to.start[own]) * stride;
        stride *= flat.to.shape.extent[own];
    }
    return p;
}

template <typename T>
__global__ void dropout_kernel(T *out, const T *x, int64_t first, int64_t n, placing place,
                               dropping d)
{
    constexpr int N = WIDTH<T>;
    for (int64_t i = thread_in_grid() * N; i < n; i += threads_in_grid() * N) {
        int64_t start = place(first + i);
        if (n - i < N || place(first + i + N - 1) != start + N - 1) { /* a row ends here */
#pragma unroll 1
            for (int64_t j = i; j < least(i + N, n); j++)
                out[j] = static_cast<T>(static_cast<float>(x[j]) *
                                        draws_from(d, place(first + j), 1).factor(d, 0));
            continue;
        }
        float values[N];
        draws run = draws_from(d, start, N);
        load<N>(values, x + i, N);
#pragma unroll
        for (int j = 0; j < N; j++)
            values[j] *= run.factor(d, j);
        store<N>(out + i, values, N);
    }
}

template <typename T>
void dropout(const sbp_device *dev, void *out, const void *x, const sbp_shard *shard,
             const sbp_shard *whole, sbp_dropout settings, int64_t first, int64_t n)
{
    launch(dev, "dropout", dropout_kernel<T>, grid_for<T>(dev, n), out, x, first, n,
           placing_of(shard, whole), dropping_of(settings));
}

template <typename T> __global__ void set_kernel(T *out, float value)
{
    if (threadIdx.x == 0)
        *out = static_cast<T>(value);
}

template <typename T> void set(const sbp_device *dev, void *out, float value)
{
    launch(dev, "setting a value", set_kernel<T>, grid{1, WARP}, out, value);
}

template <typename T> void bind(sbp_device *table)
{
    table->add = add<T>;
    table->multiply = multiply<T>;
    table->scale = scale<T>;
    table->activate = activate<T>;
    table->dropout = dropout<T>;
    table->set = set<T>;
}

} // namespace

void sbp_cuda_bind_elementwise(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
