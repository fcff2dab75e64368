/* Products of tiles in shared memory, for attention and for experts. A warp holds a band of 16 rows
 * of a result in registers. Half types multiply on tensor cores, and fp32 with plain arithmetic in
 * the same layout. */
#ifndef SBP_DEVICE_CUDA_TILES_CUH
#define SBP_DEVICE_CUDA_TILES_CUH

#include "device/cuda/kernel.cuh"
#include "device/cuda/warp_groups.cuh"

constexpr int BAND_ROWS = 16;

/* A lane holds four elements of each group of 8 columns, where mma.m16n8k16 puts them: two
 * neighbours, in an upper and in a lower row. */
template <int COLUMNS> struct band {
    static constexpr int GROUPS = COLUMNS / 8;
    float at[GROUPS][4] = {};

    /* Calls `visit(element, side, column)`. Side 0 is the upper row, and columns count from the
     * lane's first. */
    template <typename Visit> __device__ void each(Visit visit)
    {
#pragma unroll
        for (int i = 0; i < GROUPS * 4; i++)
            visit(at[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + i % 2);
    }

    __device__ float &operator()(int side, int column)
    {
        return at[column / 8][2 * side + column % 2];
    }
};

/* In the block's tile. */
__device__ inline int lane_row(int side)
{
    return warp_in_block() * BAND_ROWS + lane_in_warp() / 4 + side * 8;
}

__device__ inline int lane_column()
{
    return lane_in_warp() % 4 * 2;
}

/* Rows of a matrix in the device's memory. */
struct strided {
    int stride, depth;
    bool is_packed; /* every row is made of whole, aligned packs */
};

/* The kernels for the usual depths have no code for other rows, nor for values of another depth
 * than the keys'. */
template <int DEPTH> constexpr bool IS_USUAL = DEPTH == 64 || DEPTH == 128;

/* The deepest kernels take all that others do not, so their products stop where only zeros are
 * left. They look seldom, since loads cannot move past a branch. */
template <int DEPTH> __device__ inline bool is_past(int column, int depth)
{
    return DEPTH > 128 && column > 0 && column % 64 == 0 && column >= depth;
}

/* Whether four warps multiply together. All of them must then take part in every product. */
template <typename T, int DEPTH>
constexpr bool IS_IN_PANELS = HAS_WARP_GROUPS && sizeof(T) == 2 && IS_USUAL<DEPTH>;

/* ROWS by DEPTH. Rows are 16 bytes longer than that, so eight of them lie in different banks.
 * Panels need no such room, and have it so that the host knows one size. */
template <typename T, int ROWS, int DEPTH> struct tile {
    static constexpr int N = WIDTH<T>;
    alignas(sizeof(T) == 2 && IS_USUAL<DEPTH> ? 1024 : 16) T at[ROWS][DEPTH + N];

    __device__ T *place(int row, int column)
    {
        if constexpr (IS_IN_PANELS<T, DEPTH>)
            return &at[0][0] + ((column >> 6) * ROWS + row) * PANEL_COLUMNS +
                   ((column & 63) ^ (row & 7) << 3);
        else
            return &at[row][column];
    }

    /* For a product that begins at `side` of the result and at `step` of the sum. */
    template <bool TURNED> __device__ uint64_t describe(int side, int step) const
    {
        constexpr int PANEL_BYTES = ROWS * PANEL_COLUMNS * int{sizeof(T)};
        auto offset = [](int row, int column) {
            return static_cast<uint32_t>(((column >> 6) * ROWS + row) * PANEL_COLUMNS +
                                         (column & 63)) /
                   N;
        };
        return describe_panels(at, PANEL_BYTES) +
               (TURNED ? offset(step, side) : offset(side, step));
    }

    /* Writes this warp's band, times a factor for each of a lane's rows. It passes through the
     * warp's own rows of the tile, so that it leaves in packs. */
    __device__ void store(T *to, const strided &matrix, int rows, band<DEPTH> &values,
                          float upper_factor, float lower_factor)
    {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < DEPTH / 4; i++) {
            int side = i % 2;
            int column = i / 2 * 8;
            float factor = side ? lower_factor : upper_factor;
            const float pair[2] = {values(side, column) * factor,
                                   values(side, column + 1) * factor};
            *reinterpret_cast<pack<T, 2> *>(place(lane_row(side), lane_column() + column)) =
                narrow<2, T>(pair);
        }
        __syncwarp();
#pragma unroll 4
        for (int i = lane_in_warp(); i < BAND_ROWS * DEPTH / N; i += WARP) {
            int r = warp_in_block() * BAND_ROWS + i / (DEPTH / N);
            int c = i % (DEPTH / N) * N;
            if (r < rows)
                put_pack(to + int64_t{r} * matrix.stride + c, place(r, c), matrix.depth - c);
        }
    }
};

/* Reads a matrix into tiles, ROWS rows after ROWS rows, with the BLOCK threads. */
template <typename T, int ROWS, int DEPTH, int BLOCK> struct tile_reader {
    static constexpr int N = WIDTH<T>;
    static constexpr int ACROSS = DEPTH / N < BLOCK ? DEPTH / N : BLOCK; /* threads on a row */
    static constexpr int DOWN = BLOCK / ACROSS;

    const strided &matrix;
    const int row = static_cast<int>(threadIdx.x / ACROSS);
    const int column = static_cast<int>(threadIdx.x % ACROSS) * N;
    const T *next; /* the thread's first pack */
    const int end; /* a tile that begins here or later has nothing for the thread */

    /* `from` is the first row to read, and the matrix has `rows` in all. */
    __device__ tile_reader(const T *from, const strided &all, int rows)
        : matrix(all), next(from + int64_t{row} * matrix.stride + column),
          end(column < matrix.depth ? rows - row : 0)
    {
    }

    __device__ void fill_unpacked(tile<T, ROWS, DEPTH> &to, int rows_left) const
    {
        constexpr unsigned EACH_ROW = DEPTH / ACROSS; /* elements of the thread's */
#pragma unroll 1
        for (unsigned i = 0; i < ROWS / DOWN * EACH_ROW; i++) {
            const int r = static_cast<int>(i / EACH_ROW) * DOWN;
            const int c = static_cast<int>(i % EACH_ROW / N * ACROSS * N + i % N);
            to.at[row + r][column + c] = r < rows_left && column + c < matrix.depth
                                             ? next[int64_t{r} * matrix.stride + c]
                                             : static_cast<T>(0.0F);
        }
    }

    /* The next rows, which begin with number `first`. What does not exist is zeros. Reads of packs
     * are all under way at once, until await_tiles(). */
    __device__ void fill(tile<T, ROWS, DEPTH> &to, int first)
    {
        const int rows_left = end - first;
        if (IS_USUAL<DEPTH> || matrix.is_packed) {
#pragma unroll
            for (int c = 0; c < DEPTH; c += ACROSS * N) {
                const int rows = c == 0 || column + c < matrix.depth ? rows_left : 0;
#pragma unroll
                for (int r = 0; r < ROWS; r += DOWN)
                    start_copy(to.place(row + r, column + c), next + int64_t{r} * matrix.stride + c,
                               r < rows);
            }
        } else {
            fill_unpacked(to, rows_left);
        }
        next += int64_t{ROWS} * matrix.stride;
    }
};

__device__ inline void await_tiles()
{
    finish_copies();
    publish_to_groups();
    __syncthreads();
}

/* The products below may only have begun, until this. */
template <typename T, int DEPTH, typename... Bands>
__device__ inline void await_products(Bands &...sums)
{
    if constexpr (IS_IN_PANELS<T, DEPTH>) {
        finish_group_products();
        (pin(sums.at), ...);
    }
}

/* out += this warp's band of a b, in a half type. Unless it is turned, a tile's rows run along the
 * sum, of which only `depth` steps are not zeros. A fresh `out` is zeros. */
template <bool A_TURNED, bool B_TURNED, bool IS_FRESH, int COLUMNS, typename T, int A_ROWS,
          int A_DEPTH, typename Tile>
__device__ inline void add_tiles_product(band<COLUMNS> &out, const tile<T, A_ROWS, A_DEPTH> &a,
                                         const Tile &b, int depth)
{
    // NOLINTNEXTLINE(bugprone-branch-clone): they are equal in square tiles
    constexpr int STEPS = A_TURNED ? A_ROWS : A_DEPTH;
    const T *type = nullptr;
    const int first = warp_in_block() * BAND_ROWS;
    const int lane = lane_in_warp();
    if constexpr (IS_IN_PANELS<T, A_DEPTH>) {
        const int of_group = (A_TURNED ? A_DEPTH : A_ROWS) > 64 ? first & ~63 : 0;
        if (!IS_FRESH)
            pin(out.at);
        begin_group_products();
        start_multiply_add<A_TURNED, B_TURNED, !IS_FRESH>(
            out.at, a.template describe<A_TURNED>(of_group, 0), b.template describe<B_TURNED>(0, 0),
            type);
#pragma unroll
        for (int d = 16; d < STEPS; d += 16)
            start_multiply_add<A_TURNED, B_TURNED, true>(out.at,
                                                         a.template describe<A_TURNED>(of_group, d),
                                                         b.template describe<B_TURNED>(0, d), type);
        end_group_products();
    } else {
#pragma unroll
        for (int d = 0; d < STEPS; d += 16) {
            if (is_past<STEPS>(d, depth))
                break;
            uint32_t x[4];
            load_matrices<A_TURNED>(
                x, A_TURNED ? &a.at[d + lane % 8 + lane / 16 * 8][first + lane / 8 % 2 * 8]
                            : &a.at[first + lane % 16][d + lane / 16 * 8]);
#pragma unroll
            for (int g = 0; g < COLUMNS / 8; g += 2) {
                uint32_t y[4];
                load_matrices<B_TURNED>(
                    y, B_TURNED ? &b.at[d + lane % 16][g * 8 + lane / 16 * 8]
                                : &b.at[g * 8 + lane % 8 + lane / 16 * 8][d + lane / 8 % 2 * 8]);
                multiply_add(out.at[g], x, y[0], y[1], type);
                multiply_add(out.at[g + 1], x, y[2], y[3], type);
            }
        }
    }
}

/* A fresh `out` gets this warp's band of `a`, times the transpose of `b`, of which only `rows` by
 * `depth` are not zeros. */
template <typename T, int ROWS, int COLUMNS, int DEPTH>
__device__ inline void add_product_transposed(band<COLUMNS> &out, const tile<T, ROWS, DEPTH> &a,
                                              const tile<T, COLUMNS, DEPTH> &b, int rows, int depth)
{
    if constexpr (sizeof(T) == 4) {
#pragma unroll 1
        for (int d = 0; d < depth; d += 4)
            out.each([&](float &sum, int side, int column) {
                if (column >= rows)
                    return;
                const auto x = *reinterpret_cast<const pack<T, 4> *>(&a.at[lane_row(side)][d]);
                const auto y =
                    *reinterpret_cast<const pack<T, 4> *>(&b.at[lane_column() + column][d]);
#pragma unroll
                for (int j = 0; j < 4; j++)
                    sum += x.at[j] * y.at[j];
            });
    } else {
        add_tiles_product<false, false, true>(out, a, b, depth);
    }
}

/* Two groups of a band's columns, from `first` on. */
template <typename T, int COLUMNS>
__device__ inline void round_to_operand(uint32_t (&out)[4], const band<COLUMNS> &a, int first,
                                        const T *type)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        out[i] = pair_of(a.at[first + i / 2][i % 2 * 2], a.at[first + i / 2][i % 2 * 2 + 1], type);
}

/* out += a b, of which only `rows` by `depth` are not zeros. `a` is rounded to T. */
template <typename T, int COLUMNS, int DEPTH>
__device__ inline void add_product(band<DEPTH> &out, const band<COLUMNS> &a,
                                   const tile<T, COLUMNS, DEPTH> &b, int rows, int depth)
{
    const int lane = lane_in_warp();
    if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int k = 0; k < COLUMNS / 8; k++)
#pragma unroll 1
            for (int j = 0; j < 8 && k * 8 + j < rows; j++) {
                int holder = lane / 4 * 4 + j / 2;
                float upper = __shfl_sync(ALL_LANES, j % 2 ? a.at[k][1] : a.at[k][0], holder);
                float lower = __shfl_sync(ALL_LANES, j % 2 ? a.at[k][3] : a.at[k][2], holder);
#pragma unroll
                for (int g = 0; g < DEPTH / 8; g++) {
                    if (is_past<DEPTH>(g * 8, depth))
                        break;
                    const auto y = *reinterpret_cast<const pack<T, 2> *>(
                        &b.at[k * 8 + j][g * 8 + lane_column()]);
#pragma unroll
                    for (int e = 0; e < 4; e++)
                        out.at[g][e] += (e < 2 ? upper : lower) * y.at[e % 2];
                }
            }
    } else if constexpr (IS_IN_PANELS<T, DEPTH>) {
        const T *type = nullptr;
        uint32_t x[COLUMNS / 16][4];
#pragma unroll
        for (int k = 0; k < COLUMNS / 16; k++)
            round_to_operand(x[k], a, 2 * k, type);
        pin(out.at);
        begin_group_products();
#pragma unroll
        for (int k = 0; k < COLUMNS / 16; k++)
            start_multiply_add(out.at, x[k], b.template describe<true>(0, 16 * k), type);
        end_group_products();
    } else {
        const T *type = nullptr;
#pragma unroll
        for (int k = 0; k < COLUMNS / 8; k += 2) {
            uint32_t x[4];
            round_to_operand(x, a, k, type);
#pragma unroll
            for (int g = 0; g < DEPTH / 8; g += 2) {
                if (is_past<DEPTH>(g * 8, depth))
                    break;
                uint32_t y[4];
                load_matrices<true>(y, &b.at[k * 8 + lane % 16][g * 8 + lane / 16 * 8]);
                multiply_add(out.at[g], x, y[0], y[1], type);
                multiply_add(out.at[g + 1], x, y[2], y[3], type);
            }
        }
    }
}

#endif
