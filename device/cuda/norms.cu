/* Normalisations of rows. A row is read several times, and after the first it comes from the cache.
 * Centring is a parameter, so that a root mean square pays nothing for it. */
#include "device/cuda/rows.cuh"

namespace
{

/* One row, which has no columns if it is past the last. */
template <typename T, bool CENTERS> struct norm_row {
    static constexpr int N = WIDTH<T>;
    const sbp_norm &norm;
    const team<T> &all;
    const int64_t start;
    const int columns;
    const T *x;
    float mean = 0;

    __device__ norm_row(const sbp_norm &whole, const team<T> &own, const T *rows, int64_t row,
                        bool exists)
        : norm(whole), all(own), start(exists ? row * whole.rows.columns : 0),
          columns(exists ? static_cast<int>(whole.rows.columns) : 0), x(rows + start)
    {
        if constexpr (CENTERS) {
            float sum = 0;
            each_part([&](int c) {
                float values[N];
                load<N>(values, x + c, columns - c);
#pragma unroll
                for (int j = 0; j < N; j++)
                    sum += values[j];
            });
            mean = average(sum);
        }
    }

    template <typename Visit> __device__ void each_part(Visit visit) const
    {
        for (int c = all.first_column(); c < columns; c += all.stride())
            visit(c);
    }

    __device__ float average(float own_sum) const
    {
        return all.sum(own_sum) / static_cast<float>(norm.rows.columns);
    }

    __device__ float scale(float own_squares) const
    {
        return 1 / sqrtf(average(own_squares) + norm.epsilon);
    }

    /* Less the mean, and zeros past the end. */
    __device__ void read(float (&values)[N], int c) const
    {
        load<N>(values, x + c, columns - c, mean);
#pragma unroll
        for (int j = 0; CENTERS && j < N; j++)
            values[j] -= mean;
    }

    __device__ void read_gains(float (&gains)[N], int c) const
    {
        if (norm.gain)
            load<N>(gains, static_cast<const T *>(norm.gain) + c, columns - c);
#pragma unroll
        for (int j = 0; j < N; j++)
            gains[j] = norm.gain ? gains[j] + norm.offset : 1;
    }
};

template <typename T, bool CENTERS>
__global__ void __launch_bounds__(MOST_THREADS, CENTERS ? 3 : 4)
    norm_kernel(T *out, const T *x, const sbp_norm norm, const team<T> all)
{
    constexpr int N = WIDTH<T>;
    all.each_row(norm.rows.rows, [&](int64_t r, bool exists) {
        const norm_row<T, CENTERS> row(norm, all, x, r, exists);
        float values[N];
        float squares = 0;
        row.each_part([&](int c) {
            row.read(values, c);
#pragma unroll
            for (int j = 0; j < N; j++)
                squares += values[j] * values[j];
        });
        const float scale = row.scale(squares);
        row.each_part([&](int c) {
            float gains[N];
            row.read(values, c);
            row.read_gains(gains, c);
#pragma unroll
            for (int j = 0; j < N; j++)
                values[j] = gains[j] * (values[j] * scale);
            if (norm.bias)
                add_to<N>(values, static_cast<const T *>(norm.bias) + c, row.columns - c);
            store<N>(out + row.start + c, values, row.columns - c);
        });
    });
}

/* A row of the gain's gradient must fit in the partials. */
bool takes(const sbp_device *dev, const sbp_norm *norm)
{
    if (norm->rows.columns <= SBP_CUDA_PARTIAL_FLOATS)
        return true;
    sbp_cuda_note(dev, cudaErrorInvalidValue, "a norm, whose rows have over 4 million elements");
    return false;
}

template <typename T> void normalise(const sbp_device *dev, void *out, const sbp_norm *norm)
{
    if (!takes(dev, norm))
        return;
    const team<T> all(norm->rows.columns);
    launch(dev, "a norm", norm->centers ? norm_kernel<T, true> : norm_kernel<T, false>,
           all.grid_for(dev, norm->rows.rows), out, norm->x, *norm, all);
}

template <typename T> struct norm_operands {
    float x[WIDTH<T>], dy[WIDTH<T>], gain[WIDTH<T>];

    template <typename Row> __device__ norm_operands(const Row &row, const T *dys, int c)
    {
        row.read(x, c);
        load<WIDTH<T>>(dy, dys + row.start + c, row.columns - c);
        row.read_gains(gain, c);
    }
};

/* The input's gradient is scale (dy gain - shift - x pull). */
struct norm_slopes {
    float scale, pull, shift;
};

template <typename T, bool CENTERS>
__device__ norm_slopes slopes_of(const norm_row<T, CENTERS> &row, const T *dy)
{
    float squares = 0;
    float along = 0;
    float across = 0;
    row.each_part([&](int c) {
        const norm_operands<T> in(row, dy, c);
#pragma unroll
        for (int j = 0; j < WIDTH<T>; j++) {
            squares += in.x[j] * in.x[j];
            along += in.dy[j] * in.gain[j] * in.x[j];
            across += in.dy[j] * in.gain[j];
        }
    });
    const float scale = row.scale(squares);
    const float pull = row.average(along) * scale * scale;
    return {scale, pull, CENTERS ? row.average(across) : 0};
}

/* Each block adds its rows' terms of the gain's gradient to its own row of `partials`, unless that
 * is NULL. A thread keeps those of its first columns in registers, and in most models it has no
 * others. If it has, its team is the block. */
template <typename T, bool CENTERS>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    norm_backward_kernel(sbp_gradient dx, float *partials, const T *dy, const T *x,
                         const sbp_norm norm, const team<T> all)
{
    constexpr int N = WIDTH<T>;
    const int64_t n = norm.rows.columns;
    const int64_t own = blockIdx.x * n;
    const int first = all.first_column();
    float first_terms[N] = {};
    all.each_row(norm.rows.rows, [&](int64_t r, bool exists) {
        const norm_row<T, CENTERS> row(norm, all, x, r, exists);
        const norm_slopes s = slopes_of(row, dy);
        row.each_part([&](int c) {
            const norm_operands<T> in(row, dy, c);
            float result[N];
            float terms[N];
#pragma unroll
            for (int j = 0; j < N; j++) {
                result[j] = s.scale * (in.dy[j] * in.gain[j] - s.shift - in.x[j] * s.pull);
                terms[j] = in.dy[j] * in.x[j] * s.scale;
                first_terms[j] += c == first ? terms[j] : 0;
            }
            if (partials && c != first)
                store_or_add<N>(partials + own + c, terms, n - c, r != blockIdx.x);
            if (dx.data)
                deliver<N, T>(dx, row.start + c, result, n - c);
        });
    });
    if (!partials)
        return;
    if (all.in_block > 1)
        sum_groups(first_terms, all.size);
    if (all.number() == 0)
        store<N>(partials + own + first, first_terms, n - first);
}

template <typename T>
void norm_backward(const sbp_device *dev, sbp_gradient dx, sbp_gradient dgain, const void *dy,
                   const sbp_norm *norm)
{
    constexpr int PARTS_PER_PROCESSOR = 8; /* more would make summing them the longer kernel */
    if (!takes(dev, norm))
        return;
    const sbp_cuda *cuda = sbp_cuda_of(dev);
    const int64_t columns = norm->rows.columns;
    const team<T> all(columns);
    grid g = all.grid_for(dev, norm->rows.rows);
    if (dgain.data) {
        const int64_t room = SBP_CUDA_PARTIAL_FLOATS / most<int64_t>(columns, 1);
        g.blocks = least(g.blocks, least(room, int64_t{cuda->processors} * PARTS_PER_PROCESSOR));
    }
    launch(dev, "a norm's gradient",
           norm->centers ? norm_backward_kernel<T, true> : norm_backward_kernel<T, false>, g, dx,
           dgain.data ? cuda->partials : nullptr, dy, norm->x, *norm, all);
    if (dgain.data)
        sum_parts<T>(dev, dgain, cuda->partials, g.blocks, columns);
}

template <typename T> void bind(sbp_device *table)
{
    table->norm = normalise<T>;
    table->norm_backward = norm_backward<T>;
}

} // namespace

void sbp_cuda_bind_norms(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
