/* Attention's scores, a tile at a time. A block holds some rows, which are queries or keys, and the
 * other side passes by as columns: while one tile of those is at work, the next is on its way. */
#ifndef SBP_DEVICE_CUDA_SCORES_CUH
#define SBP_DEVICE_CUDA_SCORES_CUH

#include "device/cuda/dropout.cuh"
#include "device/cuda/tiles.cuh"

__device__ inline float masked(float x, bool is_kept, float otherwise)
{
    return is_kept ? x : otherwise;
}

enum pass { FORWARD, BY_QUERIES, BY_KEYS };

struct problem : sbp_attention {
    dropping drop;
    strided matrix;       /* one head's part of any operand */
    int tiles;            /* of rows, that a head's blocks share out */
    int blocks;           /* for each head */
    float *deltas;        /* (samples, heads, queries): each query's output times its gradient */
    float *bias_partials; /* (samples, blocks, heads, offsets); or NULL */
    /* An offset is a place in a head's bias. There are this many, or without a bias none; and the
     * causal mask hides them from this one on. */
    unsigned biased_offsets;
    int hidden_offset;
};

/* One head of one sample. */
struct head {
    int64_t sample, index;
    int block;
    int64_t first_query, first_key; /* elements */
    int64_t first_statistic;        /* in `log_sum` and `deltas` */
    int64_t first_row;              /* for dropout */

    __device__ head(const problem &p, int64_t task)
        : sample(task / p.blocks / p.heads), index(task / p.blocks % p.heads),
          block(static_cast<int>(task % p.blocks)),
          first_query(sample * p.queries * p.matrix.stride + index * p.depth),
          first_key(sample * p.keys * p.matrix.stride + index * p.depth),
          first_statistic((sample * p.heads + index) * p.queries),
          first_row(((p.first_sample + sample) * p.all_heads + p.first_head + index) *
                        p.all_queries +
                    p.first_query)
    {
    }
};

/* A block's tiles stay within the 99 KiB of shared memory that every GPU from Ampere on has. */
template <typename T, int DEPTH> struct tiling {
    static constexpr int ROW_BYTES = DEPTH * sizeof(T);
    static constexpr int ROWS = ROW_BYTES <= 256 ? 64 : ROW_BYTES <= 512 ? 32 : 16;
    static constexpr int COLUMNS = ROW_BYTES <= 128 ? ROWS : ROWS / 2;
    static constexpr int BLOCK = ROWS / BAND_ROWS * WARP; /* at least a thread for each diagonal */
};

/* A block's way along its rows. Scores are kept in base 2, which the hardware has. */
template <typename T, int DEPTH, pass PASS, bool MAY_DROP> struct sweep : tiling<T, DEPTH> {
    using tiling<T, DEPTH>::ROWS;
    using tiling<T, DEPTH>::COLUMNS;
    using tiling<T, DEPTH>::BLOCK;
    static constexpr bool ROWS_ARE_KEYS = PASS == BY_KEYS;
    static constexpr int QUERIES = ROWS_ARE_KEYS ? COLUMNS : ROWS; /* of a tile */
    static constexpr int DIAGONALS = ROWS + COLUMNS - 1; /* numbered column - row + ROWS - 1 */

    static constexpr int32_t NO_SEGMENT = INT32_MIN; /* for a row of padding; no column has it */

    /* All that a tile of scores needs besides the products. */
    struct tile_facts {
        alignas(8) int32_t segment[COLUMNS]; /* past the end it is 0, like padding's */
        draws run[QUERIES];                  /* along each query's keys in the tile, */
        bool is_one_block[QUERIES];          /* if this holds */
        alignas(8) float log_sum[COLUMNS];
        alignas(8) float delta[COLUMNS];
        float bias[BLOCK]; /* by diagonal; -inf where the causal mask hides the key */
    };

    struct columns {
        tile<T, COLUMNS, DEPTH> operand[2]; /* keys and values, or queries and outputs' gradients */
        tile_facts about;
    };

    struct memory {
        columns turn[2];
        tile<T, ROWS, DEPTH> own[PASS == FORWARD ? 1 : 2]; /* as for the other side */
    };

    /* A thread's part of the facts, on its way from memory. */
    struct fetched {
        int32_t segment;
        float log_sum, delta;
        T bias;
    };

    memory &m;
    const problem &p;
    const head &h;
    const int first_row, rows, all_columns;
    const int32_t *next_segment; /* of this thread's column, in the tile that is fetched next */
    const unsigned first_bias;
    int first_offset;
    int32_t segment[2]; /* of the lane's rows */
    int32_t common;     /* that of all the warp's rows, or none */

    __device__ sweep(memory &shared, const problem &whole, const head &own, int first)
        : m(shared), p(whole), h(own), first_row(first),
          rows(least(ROWS, static_cast<int>(ROWS_ARE_KEYS ? p.keys : p.queries) - first)),
          all_columns(static_cast<int>(ROWS_ARE_KEYS ? p.queries : p.keys)),
          next_segment((ROWS_ARE_KEYS ? p.query_segments : p.key_segments) +
                       h.sample * all_columns + threadIdx.x),
          first_bias(static_cast<unsigned>(h.index) * p.biased_offsets)
    {
        __syncthreads(); /* the last sweep is over */
        reader<ROWS_ARE_KEYS, ROWS, PASS == FORWARD ? 1 : 2>(first_row, rows).fill(m.own);
        const int column_lead = static_cast<int>(threadIdx.x) - (ROWS - 1) - first_row;
        first_offset = (ROWS_ARE_KEYS ? -column_lead : column_lead) +
                       static_cast<int>(p.all_queries - 1 - p.first_query);
        const int32_t *segments = ROWS_ARE_KEYS ? p.key_segments + h.sample * p.keys
                                                : p.query_segments + h.sample * p.queries;
        /* Rows past the end are never stored, and ask for no mask. */
#pragma unroll
        for (int side = 0; side < 2; side++) {
            segment[side] = segments[first_row + least(lane_row(side), rows - 1)];
            if (!segment[side])
                segment[side] = NO_SEGMENT;
        }
    }

    __device__ bool drops() const
    {
        return MAY_DROP && p.drop.threshold;
    }

    /* A score's place among all, for dropout. `row` is one of the tile's. */
    __device__ int64_t index_of(int row, int column) const
    {
        row += first_row;
        return (h.first_row + (ROWS_ARE_KEYS ? column : row)) * p.keys +
               (ROWS_ARE_KEYS ? row : column);
    }

    template <bool OF_KEYS> __device__ int64_t start_of(int position) const
    {
        return (OF_KEYS ? h.first_key : h.first_query) + int64_t{position} * p.matrix.stride;
    }

    template <bool OF_KEYS, int HEIGHT, int COUNT>
    __device__ tile_reader<T, HEIGHT, DEPTH, BLOCK, COUNT> reader(int first, int count) const
    {
        return {p.matrix, OF_KEYS ? p.k : p.q, OF_KEYS ? p.v : p.output_gradient,
                start_of<OF_KEYS>(first), count};
    }

    /* This thread's diagonal of a tile, as a place in the bias. */
    __device__ int offset(int first_column) const
    {
        return ROWS_ARE_KEYS ? first_offset - first_column : first_offset + first_column;
    }

    __device__ bool has_bias(int at) const
    {
        return static_cast<unsigned>(at) < p.biased_offsets;
    }

    __device__ fetched fetch(int first_column)
    {
        const int column = first_column + static_cast<int>(threadIdx.x);
        fetched f = {0, INFINITY, 0, static_cast<T>(0.0F)};
        if (threadIdx.x < COLUMNS && column < all_columns) {
            f.segment = *next_segment;
            if constexpr (ROWS_ARE_KEYS) {
                f.log_sum = p.log_sum[h.first_statistic + column];
                f.delta = p.deltas[h.first_statistic + column];
            }
        }
        if (has_bias(offset(first_column)))
            f.bias = static_cast<const T *>(p.bias)[first_bias + offset(first_column)];
        next_segment += COLUMNS;
        return f;
    }

    __device__ void keep(tile_facts &about, const fetched &f, int first_column) const
    {
        const unsigned i = threadIdx.x;
        about.bias[i] = offset(first_column) >= p.hidden_offset
                            ? -INFINITY
                            : static_cast<float>(f.bias) * LOG2_E;
        if (const int query = BLOCK - 1 - static_cast<int>(i); drops() && query < QUERIES) {
            const int64_t first =
                ROWS_ARE_KEYS ? index_of(0, first_column + query) : index_of(query, first_column);
            about.run[query] = p.drop.from(first);
            about.is_one_block[query] = dropping::is_one_block(first, ROWS + COLUMNS - QUERIES);
        }
        if (i >= COLUMNS)
            return;
        about.segment[i] = f.segment;
        if constexpr (ROWS_ARE_KEYS) {
            about.log_sum[i] = f.log_sum * LOG2_E;
            about.delta[i] = f.delta;
        }
    }

    __device__ bool warp_has_rows() const
    {
        return warp_in_block() * BAND_ROWS < rows;
    }

    /* Calls `visit(columns, first_column, count)` for each tile that the causal mask leaves. */
    template <typename Visit> __device__ void run(Visit visit)
    {
        const int first_query = static_cast<int>(p.first_query);
        const int start =
            p.causal && ROWS_ARE_KEYS && first_row > first_query ? first_row - first_query : 0;
        const int stop = p.causal && !ROWS_ARE_KEYS
                             ? least(all_columns, first_query + first_row + rows)
                             : all_columns;
        auto passing = reader<!ROWS_ARE_KEYS, COLUMNS, 2>(start, all_columns - start);
        next_segment += start;
        passing.fill(m.turn[0].operand);
        keep(m.turn[0].about, fetch(start), start);
        common = __shfl_sync(ALL_LANES, segment[0], 0);
        if (!__all_sync(ALL_LANES, segment[0] == common && segment[1] == common))
            common = NO_SEGMENT;
#pragma unroll 1
        for (int first = start, turn = 0; first < stop; first += COLUMNS, turn ^= 1) {
            const int next = first + COLUMNS;
            await_tiles();
            const fetched coming = fetch(next);
            if (next < stop)
                passing.fill(m.turn[turn ^ 1].operand);
            visit(m.turn[turn], first, all_columns - first);
            keep(m.turn[turn ^ 1].about, coming, next);
        }
        if (start >= stop)
            await_tiles();
    }

    /* Hides other segments and padding. Inside a segment there is nothing to do. */
    __device__ void mask(band<COLUMNS> &scores, const tile_facts &about) const
    {
        const int32_t *pair = &about.segment[lane_in_warp() * 2 % COLUMNS];
        if (__all_sync(ALL_LANES, (pair[0] == common) & (pair[1] == common)))
            return;
        scores.each([&](float &x, int side, int column) {
            x = masked(x, about.segment[lane_column() + column] == segment[side], -INFINITY);
        });
    }

    /* What is hidden is -inf. */
    __device__ band<COLUMNS> scores(const columns &c, int count) const
    {
        const float scale = p.scale * LOG2_E;
        const float *diagonal = &c.about.bias[lane_column() - lane_row(0) + ROWS - 1];
        band<COLUMNS> s;
        add_product_transposed(s, m.own[0], c.operand[0], count);
        s.each(
            [&](float &x, int side, int column) { x = x * scale + diagonal[column - side * 8]; });
        mask(s, c.about);
        return s;
    }

    /* As band::each(), and tells `visit` also whether dropout keeps the element. */
    template <typename Visit>
    __device__ void each_dropping(band<COLUMNS> &scores, const tile_facts &about, int first_column,
                                  Visit visit) const
    {
        const int one = ROWS_ARE_KEYS ? lane_in_warp() * 2 % COLUMNS : lane_row(0);
        const int other = ROWS_ARE_KEYS ? one + 1 : lane_row(1);
        if (__all_sync(ALL_LANES, about.is_one_block[one] & about.is_one_block[other])) {
            scores.each([&](float &x, int side, int column) {
                const draws run =
                    ROWS_ARE_KEYS ? about.run[lane_column() + column].after(lane_row(side))
                                  : about.run[lane_row(side)].after(lane_column()).after(column);
                visit(x, side, column, p.drop.keeps(run));
            });
            return;
        }
        const uint32_t bits = p.drop.kept_apart(COLUMNS / 2, [&](int i) {
            return index_of(lane_row(i % 2), first_column + lane_column() + i / 4 * 8 + i / 2 % 2);
        });
        scores.each([&](float &x, int side, int column) {
            visit(x, side, column, (bits >> (column / 8 * 4 + column % 2 * 2 + side) & 1) != 0);
        });
    }

    /* Writes the warp's band of a result, through one of the tiles of the block's own rows. */
    __device__ void store(void *to, int through, band<DEPTH> &values, float upper_factor,
                          float lower_factor) const
    {
        if (to)
            m.own[through].store(static_cast<T *>(to) + start_of<ROWS_ARE_KEYS>(first_row),
                                 p.matrix, rows, values, upper_factor, lower_factor);
    }
};

#endif
