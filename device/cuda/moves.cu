/* Rows that lists pick out. The lists are in the host's memory, so a block first copies those of a
 * batch of rows into shared memory. */
#include "device/cuda/rows.cuh"

namespace
{

constexpr int MOST_ROWS = THREADS; /* of a batch */
constexpr int MOST_SOURCES = 1024; /* a row with more reads them where they are */

/* One target, and the part of it that a thread takes: `stride` columns apart, from `first` on. */
template <typename T> struct moved_row {
    static constexpr int N = WIDTH<T>;
    const sbp_row_move &move;
    T *to;
    const T *from;
    int64_t row, target;
    const int32_t *sources; /* the row's; or NULL */
    int first, stride;

    __device__ int64_t source(int64_t term) const
    {
        if (sources)
            return sources[term];
        const int64_t number = row * move.terms + term;
        return move.repeats > 1 ? number / move.repeats : number;
    }

    __device__ void copy(const T *own) const
    {
        for (int64_t c = first; c < move.width; c += stride) {
            const int64_t count = move.width - c;
            if (is_packed<N>(to + c, count) && is_packed<N>(own + c, count)) {
                *reinterpret_cast<pack<T, N> *>(to + c) =
                    *reinterpret_cast<const pack<T, N> *>(own + c);
                continue;
            }
#pragma unroll
            for (int j = 0; j < N; j++)
                if (j < count)
                    to[c + j] = own[c + j];
        }
    }

    __device__ void sum(const T *weights) const
    {
        for (int64_t c = first; c < move.width; c += stride) {
            float sums[N] = {};
            if (move.adds)
                load<N>(sums, to + c, move.width - c);
            for (int64_t term = 0; term < move.terms; term++) {
                const int64_t own = source(term);
                if (own < 0)
                    continue;
                const float weight =
                    weights ? static_cast<float>(weights[move.weighs_targets ? target : own]) : 1;
                float values[N];
                load<N>(values, from + own * move.from_stride + c, move.width - c);
#pragma unroll
                for (int j = 0; j < N; j++)
                    sums[j] += weight * values[j];
            }
            store<N>(to + c, sums, move.width - c);
        }
    }
};

/* `across` threads take a row. */
template <typename T, bool COPIES>
__global__ void move_rows_kernel(T *to, const T *from, const T *weights, staged_list targets,
                                 staged_list sources, const sbp_row_move move, int batch,
                                 int across)
{
    __shared__ int32_t own_targets[MOST_ROWS];
    __shared__ int32_t own_sources[MOST_SOURCES];
    const int thread = static_cast<int>(threadIdx.x);
    each_batch(move.rows, batch, [&](int64_t first, int count) {
        const int32_t *listed = sources.at ? sources.at + first * move.terms : nullptr;
        if (targets.at)
            copy_list(own_targets, targets.at + first, count);
        if (listed && move.terms <= MOST_SOURCES) {
            copy_list(own_sources, listed, count * static_cast<int>(move.terms));
            listed = own_sources;
        }
        __syncthreads();
        for (int r = thread / across; r < count; r += THREADS / across) {
            const int64_t target = targets.at ? own_targets[r] : first + r;
            const moved_row<T> row = {move,
                                      to + target * move.to_stride,
                                      from,
                                      first + r,
                                      target,
                                      listed ? listed + r * move.terms : nullptr,
                                      thread % across * WIDTH<T>,
                                      across * WIDTH<T>};
            if (const int64_t source = COPIES ? row.source(0) : -1; source >= 0)
                row.copy(from + source * move.from_stride);
            else
                row.sum(weights);
        }
    });
}

template <typename T> void move_rows(const sbp_device *dev, const sbp_row_move *move)
{
    if (move->width == 0)
        return;
    /* With several turns for each thread, few are idle in the last. */
    const int64_t packs = ceiling(move->width, WIDTH<T>);
    const int across = power_of_two_for(most(least<int64_t>(packs, WARP), packs / 4), THREADS);
    const int64_t listed = move->sources ? most<int64_t>(move->terms, 1) : 1;
    const int batch = batch_for(dev, move->rows, THREADS / across,
                                within<int64_t>(MOST_SOURCES / listed, 1, MOST_ROWS));
    const bool copies = move->terms == 1 && !move->weights && !move->adds;
    launch(dev, "moving rows", copies ? move_rows_kernel<T, true> : move_rows_kernel<T, false>,
           grid_over(dev, ceiling(move->rows, batch)), move->to, move->from, move->weights,
           staged_list{move->targets}, staged_list{move->sources}, *move, batch, across);
}

/* A warp takes a row. */
template <typename T>
__global__ void row_products_kernel(T *out, const T *a, const T *b, staged_list partners,
                                    sbp_rows rows, int batch)
{
    constexpr int N = WIDTH<T>;
    __shared__ int32_t own_partners[MOST_ROWS];
    const int64_t n = rows.columns;
    each_batch(rows.rows, batch, [&](int64_t first, int count) {
        copy_list(own_partners, partners.at + first, count);
        __syncthreads();
        for (int r = warp_in_block(); r < count; r += THREADS / WARP) {
            float sum = 0;
            for (int64_t c = int64_t{lane_in_warp()} * N; c < n; c += int64_t{WARP} * N) {
                float x[N];
                float y[N];
                load<N>(x, a + (first + r) * n + c, n - c);
                load<N>(y, b + own_partners[r] * n + c, n - c);
#pragma unroll
                for (int j = 0; j < N; j++)
                    sum += x[j] * y[j];
            }
            sum = reduce_lanes<summing>(sum);
            if (lane_in_warp() == 0)
                out[first + r] = static_cast<T>(sum);
        }
    });
}

template <typename T>
void row_products(const sbp_device *dev, void *out, const void *a, const void *b,
                  const int32_t *staged, sbp_rows rows)
{
    constexpr int WARPS = THREADS / WARP;
    const int batch = batch_for(dev, rows.rows, WARPS, MOST_ROWS) / WARPS * WARPS;
    launch(dev, "products of rows", row_products_kernel<T>,
           grid_over(dev, ceiling(rows.rows, batch)), out, a, b, staged_list{staged}, rows, batch);
}

template <typename T> void bind(sbp_device *table)
{
    table->move_rows = move_rows<T>;
    table->row_products = row_products<T>;
}

} // namespace

void sbp_cuda_bind_moves(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
