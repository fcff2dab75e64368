/* Products of tiles in shared memory, for attention. A warp holds a band of 16 rows of a result in
 * registers. Half types multiply on tensor cores, and fp32 with plain arithmetic in the same
 * layout. */
#ifndef SBP_DEVICE_CUDA_TILES_CUH
#define SBP_DEVICE_CUDA_TILES_CUH

#include "device/cuda/kernel.cuh"

constexpr int BAND_ROWS = 16;

/* A lane holds four elements of each group of 8 columns, where mma.m16n8k16 puts them: two
 * neighbours, in an upper and in a lower row. */
template <int COLUMNS> struct band {
    static constexpr int GROUPS = COLUMNS / 8;
    float at[GROUPS][4] = {};
};

__device__ inline int band_row(int element)
{
    return lane_in_warp() / 4 + element / 2 * 8;
}

__device__ inline int band_column(int group, int element)
{
    return group * 8 + lane_in_warp() % 4 * 2 + element % 2;
}

/* ROWS by DEPTH. Rows are 16 bytes longer than that, so eight of them lie in different banks. */
template <typename T, int ROWS, int DEPTH> struct tile {
    alignas(16) T at[ROWS][DEPTH + WIDTH<T>];

    /* The block reads `rows` by `depth` elements, and makes the rest zeros. All its reads are under
     * way at once, until await_tiles(). */
    __device__ void fill(const T *from, int64_t stride, int rows, int depth)
    {
        constexpr int N = WIDTH<T>;
        for (int i = static_cast<int>(threadIdx.x); i < ROWS * DEPTH / N;
             i += static_cast<int>(blockDim.x)) {
            int r = i / (DEPTH / N);
            int c = i % (DEPTH / N) * N;
            int count = r < rows ? depth - c : 0;
            const T *source = count > 0 ? from + r * stride + c : from;
            auto *target = reinterpret_cast<pack<T, N> *>(&at[r][c]);
            if (is_packed<N>(source, count)) {
                start_copy(target, source);
                continue;
            }
            *target = pack<T, N>{};
#pragma unroll 1
            for (int j = 0; j < least(count, N); j++)
                at[r][c + j] = source[j];
        }
    }
};

__device__ inline void await_tiles()
{
    finish_copies();
    __syncthreads();
}

/* out += this warp's band of `a`, times the transpose of `b`, of which only `rows` are not zeros.
 */
template <typename T, int ROWS, int DEPTH>
__device__ inline void add_product_transposed(band<ROWS> &out, const tile<T, ROWS, DEPTH> &a,
                                              const tile<T, ROWS, DEPTH> &b, int rows)
{
    const int first = warp_in_block() * BAND_ROWS;
    const int lane = lane_in_warp();
    if constexpr (sizeof(T) == 4) {
#pragma unroll 1
        for (int d = 0; d < DEPTH; d += 4)
#pragma unroll
            for (int g = 0; g < ROWS / 8; g++)
#pragma unroll
                for (int e = 0; e < 4 && g * 8 < rows; e++) {
                    const auto x =
                        *reinterpret_cast<const pack<T, 4> *>(&a.at[first + band_row(e)][d]);
                    const auto y =
                        *reinterpret_cast<const pack<T, 4> *>(&b.at[band_column(g, e)][d]);
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        out.at[g][e] += x.at[j] * y.at[j];
                }
    } else {
#pragma unroll
        for (int d = 0; d < DEPTH; d += 16) {
            uint32_t x[4];
            load_matrices<false>(x, &a.at[first + lane % 16][d + lane / 16 * 8]);
#pragma unroll
            for (int g = 0; g < ROWS / 8; g += 2) {
                if (g * 8 >= rows)
                    continue;
                uint32_t y[4];
                load_matrices<false>(y,
                                     &b.at[g * 8 + lane % 8 + lane / 16 * 8][d + lane / 8 % 2 * 8]);
                multiply_add(out.at[g], x, y[0], y[1], &b.at[0][0]);
                multiply_add(out.at[g + 1], x, y[2], y[3], &b.at[0][0]);
            }
        }
    }
}

template <typename T> __device__ inline uint32_t pair_of(float low, float high)
{
    const pack<T, 2> pair = {{static_cast<T>(low), static_cast<T>(high)}};
    uint32_t bits = 0;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
}

/* out += a b, of which only `rows` are not zeros. `a` is rounded to T. */
template <typename T, int ROWS, int DEPTH>
__device__ inline void add_product(band<DEPTH> &out, const band<ROWS> &a,
                                   const tile<T, ROWS, DEPTH> &b, int rows)
{
    const int lane = lane_in_warp();
    if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int k = 0; k < ROWS / 8; k++)
#pragma unroll 1
            for (int j = 0; j < 8 && k * 8 + j < rows; j++) {
                int holder = lane / 4 * 4 + j / 2;
                float upper = __shfl_sync(ALL_LANES, j % 2 ? a.at[k][1] : a.at[k][0], holder);
                float lower = __shfl_sync(ALL_LANES, j % 2 ? a.at[k][3] : a.at[k][2], holder);
#pragma unroll
                for (int g = 0; g < DEPTH / 8; g++) {
                    const auto y =
                        *reinterpret_cast<const pack<T, 2> *>(&b.at[k * 8 + j][band_column(g, 0)]);
#pragma unroll
                    for (int e = 0; e < 4; e++)
                        out.at[g][e] += (e < 2 ? upper : lower) * y.at[e % 2];
                }
            }
    } else {
#pragma unroll
        for (int k = 0; k < ROWS / 8; k += 2) {
            if (k * 8 >= rows)
                continue;
            const uint32_t x[4] = {pair_of<T>(a.at[k][0], a.at[k][1]),
                                   pair_of<T>(a.at[k][2], a.at[k][3]),
                                   pair_of<T>(a.at[k + 1][0], a.at[k + 1][1]),
                                   pair_of<T>(a.at[k + 1][2], a.at[k + 1][3])};
#pragma unroll
            for (int g = 0; g < DEPTH / 8; g += 2) {
                uint32_t y[4];
                load_matrices<true>(y, &b.at[k * 8 + lane % 16][g * 8 + lane / 16 * 8]);
                multiply_add(out.at[g], x, y[0], y[1], &b.at[0][0]);
                multiply_add(out.at[g + 1], x, y[2], y[3], &b.at[0][0]);
            }
        }
    }
}

/* Writes this warp's band of a tile of `rows` by `depth`, times a factor for each of a lane's rows.
 */
template <typename T, int DEPTH>
__device__ inline void store_band(T *to, int64_t stride, int rows, int depth,
                                  const band<DEPTH> &values, float upper_factor, float lower_factor)
{
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
        int r = warp_in_block() * BAND_ROWS + band_row(e);
        float factor = e ? lower_factor : upper_factor;
#pragma unroll
        for (int g = 0; g < DEPTH / 8; g++) {
            const float pair[2] = {values.at[g][e] * factor, values.at[g][e + 1] * factor};
            int c = band_column(g, e);
            if (r < rows && c < depth)
                store<2>(to + r * stride + c, pair, depth - c);
        }
    }
}

#endif
