/* A vector spread over a tensor, and a tensor summed to a vector. Where the vector is too short to
 * give every processor work, each sum is cut into parts, which a second kernel adds up. */
#include "device/cuda/rows.cuh"

namespace
{

/* The vector's values for N elements of the tensor, from `first` on. */
template <int N, typename V>
__device__ void read_vector(float (&values)[N], const V *vector, sbp_folding shape, int64_t first)
{
    const int64_t run = shape.inner == 1 ? first : first / shape.inner;
    int64_t in_run = first - run * shape.inner;
    int64_t at = run % shape.middle;
    if (shape.inner == 1 && at + N <= shape.middle) {
        load<N>(values, vector + at, N);
    } else if (in_run + N <= shape.inner) {
        const auto value = static_cast<float>(vector[at]);
#pragma unroll
        for (int j = 0; j < N; j++)
            values[j] = value;
    } else {
#pragma unroll
        for (int j = 0; j < N; j++) {
            values[j] = static_cast<float>(vector[at]);
            if (++in_run < shape.inner)
                continue;
            in_run = 0;
            at = at + 1 < shape.middle ? at + 1 : 0;
        }
    }
}

template <typename T, typename V>
__global__ void broadcast_kernel(T *out, const T *x, const V *vector, bool multiplies,
                                 sbp_folding shape)
{
    constexpr int N = WIDTH<T>;
    const int64_t elements = shape.outer * shape.middle * shape.inner;
    for (int64_t first = thread_in_grid() * N; first < elements; first += threads_in_grid() * N) {
        float values[N];
        read_vector(values, vector, shape, first);
        if (x) {
            float own[N];
            load<N>(own, x + first, elements - first);
#pragma unroll
            for (int j = 0; j < N; j++)
                values[j] = multiplies ? own[j] * values[j] : own[j] + values[j];
        }
        store<N>(out + first, values, elements - first);
    }
}

/* Against a single number, all elements are one run. */
sbp_folding simplified(sbp_folding shape)
{
    if (shape.middle == 1) {
        shape.inner *= shape.outer;
        shape.outer = 1;
    }
    return shape;
}

template <typename T>
void broadcast(const sbp_device *dev, void *out, const void *x, const void *vector, bool multiplies,
               sbp_folding shape)
{
    const grid g = grid_over(
        dev, ceiling(shape.outer * shape.middle * shape.inner, int64_t{THREADS} * WIDTH<T>));
    if (shape.vector_is_fp32)
        launch(dev, "a broadcast", broadcast_kernel<T, float>, g, out, x, vector, multiplies,
               simplified(shape));
    else
        launch(dev, "a broadcast", broadcast_kernel<T, T>, g, out, x, vector, multiplies,
               simplified(shape));
}

/* A sum's parts: bands of the outer dimension, each cut into pieces of the inner one. */
struct cuts {
    int64_t bands, pieces;
    int64_t band, piece; /* their lengths */
};

template <int N, typename T>
__device__ void add_terms(float (&sums)[N], const T *x, const T *factor, int64_t at, int64_t count)
{
    float values[N];
    float factors[N];
    load<N>(values, x + at, count);
    if (factor)
        load<N>(factors, factor + at, count);
#pragma unroll
    for (int j = 0; j < N; j++)
        sums[j] += factor ? values[j] * factors[j] : values[j];
}

template <int N> __device__ void divide(float (&sums)[N], const sbp_folding &shape)
{
#pragma unroll
    for (int j = 0; j < N && shape.divisor > 0; j++)
        sums[j] /= shape.divisor;
}

/* These two leave (parts, middle). This one is for an inner dimension of 1. A block takes a strip
 * of a band, which is `across` threads wide, and its groups of so many take the rows in turn. */
template <typename T>
__global__ void fold_columns_kernel(sbp_gradient out, const T *x, const T *factor,
                                    sbp_folding shape, cuts cut, int across)
{
    constexpr int N = WIDTH<T>;
    const int group = static_cast<int>(threadIdx.x) / across;
    const int64_t strips = ceiling(shape.middle, int64_t{across} * N);
    for (int64_t task = blockIdx.x; task < cut.bands * strips; task += gridDim.x) {
        const int64_t band = task / strips;
        const int64_t c = (task % strips * across + threadIdx.x % across) * N;
        const int64_t stop = c < shape.middle ? least(shape.outer, (band + 1) * cut.band) : 0;
        float sums[N] = {};
        for (int64_t r = band * cut.band + group; r < stop; r += THREADS / across)
            add_terms(sums, x, factor, r * shape.middle + c, shape.middle - c);
        sum_groups(sums, across);
        divide(sums, shape);
        if (group == 0 && c < shape.middle)
            deliver<N, T>(out, band * shape.middle + c, sums, shape.middle - c);
    }
}

/* A team takes a part of one sum. */
template <typename T>
__global__ void __launch_bounds__(MOST_THREADS)
    fold_runs_kernel(sbp_gradient out, const T *x, const T *factor, sbp_folding shape, cuts cut,
                     const team<T> all)
{
    constexpr int N = WIDTH<T>;
    all.each_row(cut.bands * cut.pieces * shape.middle, [&](int64_t task, bool exists) {
        const int64_t part = task / shape.middle;
        const int64_t first_outer = part / cut.pieces * cut.band;
        const int64_t stop_outer = exists ? least(shape.outer, first_outer + cut.band) : 0;
        const int64_t first = part % cut.pieces * cut.piece;
        const int64_t stop = least(shape.inner, first + cut.piece);
        float sums[N] = {};
        for (int64_t o = first_outer; o < stop_outer; o++)
            for (int64_t c = first + all.first_column(); c < stop; c += all.stride())
                add_terms(sums, x, factor,
                          (o * shape.middle + task % shape.middle) * shape.inner + c, stop - c);
#pragma unroll
        for (int j = 1; j < N; j++)
            sums[0] += sums[j];
        sums[0] = all.sum(sums[0]);
        divide(sums, shape);
        if (exists && all.first_column() == 0)
            deliver<1, T>(out, task, sums, 1);
    });
}

/* One part of all the sums takes `threads` threads, of which each would make `turns` reads. */
cuts cuts_for(const sbp_device *dev, sbp_folding shape, int64_t threads, int64_t turns)
{
    constexpr int THREADS_PER_PROCESSOR = 2048;
    constexpr int FEWEST_TURNS = 8; /* which take about as long as a second launch */
    const int64_t room = SBP_CUDA_PARTIAL_FLOATS / shape.middle;
    const int64_t useful = int64_t{sbp_cuda_of(dev)->processors} * THREADS_PER_PROCESSOR / threads;
    const int64_t parts = most<int64_t>(least(turns / FEWEST_TURNS, least(room, useful)), 1);
    const int64_t bands = within<int64_t>(shape.outer, 1, parts);
    const int64_t pieces = parts / bands;
    constexpr int PACK = WIDTH<__half>; /* so that pieces are as aligned as their run */
    return {bands, pieces, ceiling(shape.outer, bands), ceiling(shape.inner, pieces * PACK) * PACK};
}

template <typename T>
void fold(const sbp_device *dev, sbp_gradient out, const void *x, const void *factor,
          sbp_folding given)
{
    const sbp_folding shape = simplified(given);
    if (!out.data || shape.middle == 0)
        return;
    float *partials = sbp_cuda_of(dev)->partials;
    auto target = [&](const cuts &cut) {
        return cut.bands * cut.pieces > 1 ? sbp_gradient{partials, false, true} : out;
    };
    cuts cut = {};
    if (shape.inner == 1) {
        const int across = power_of_two_for(ceiling(shape.middle, WIDTH<T>), WARP);
        const int64_t strips = ceiling(shape.middle, int64_t{across} * WIDTH<T>);
        cut = cuts_for(dev, shape, strips * THREADS, shape.outer * across / THREADS);
        launch(dev, "a sum", fold_columns_kernel<T>, grid_over(dev, cut.bands * strips),
               target(cut), x, factor, shape, cut, across);
    } else {
        const team<T> all(shape.inner);
        cut = cuts_for(dev, shape, shape.middle * all.size,
                       shape.outer * ceiling(shape.inner, int64_t{all.size} * WIDTH<T>));
        launch(dev, "a sum", fold_runs_kernel<T>,
               all.grid_for(dev, cut.bands * cut.pieces * shape.middle), target(cut), x, factor,
               shape, cut, all);
    }
    if (cut.bands * cut.pieces > 1)
        sum_parts<T>(dev, out, partials, cut.bands * cut.pieces, shape.middle);
}

template <typename T> void bind(sbp_device *table)
{
    table->broadcast = broadcast<T>;
    table->fold = fold<T>;
}

} // namespace

void sbp_cuda_bind_broadcast(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
