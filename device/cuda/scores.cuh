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
    /* One head's part of the queries and the outputs, and of the keys and the values. */
    strided of_queries[2], of_keys[2];
    int own_heads;        /* of the rows: queries' or keys' */
    int tiles;            /* of rows, that a head's blocks share out */
    int blocks;           /* for each head */
    float *deltas;        /* (samples, heads, queries): each query's output times its gradient */
    float *bias_partials; /* (samples, blocks, heads, offsets); or NULL */
    /* An offset is a place in a head's bias. There are this many, or without a bias none. */
    unsigned biased_offsets;
    int behind, ahead; /* a query sees keys up to so far from its own position */
    unsigned span;     /* their sum */
    /* A score in base 2 is the first times a product, or under a cap times tanh(the second times
     * it). */
    float score_scale, capped_scale;
    float even_heads; /* the largest power of two among all heads' numbers from 1, for ALiBi */
};

/* A block's share of the work: some tiles of one head's rows. Under a causal mask the last queries
 * and the first keys have the most, so those begin first. Keys have so much more than their mean,
 * with all the heads of their group, that they begin first in every head. */
struct task {
    int64_t sample;
    int head, block;

    __device__ task(const problem &p, int64_t number, bool of_keys)
    {
        const int64_t heads = p.samples * p.own_heads;
        const bool is_by_tiles = of_keys && p.causal;
        const int64_t of_all = is_by_tiles ? number % heads : number / p.blocks;
        sample = of_all / p.own_heads;
        head = static_cast<int>(of_all % p.own_heads);
        block = static_cast<int>(is_by_tiles ? number / heads : p.blocks - 1 - number % p.blocks);
    }
};

/* One query head of one sample. */
struct head {
    int index;
    int64_t first_statistic; /* in `log_sum` and `deltas` */
    int64_t first_row;       /* for dropout */
    float slope;             /* ALiBi's, as sbp_alibi_slope() has it, and in base 2 */

    __device__ head(const problem &p, int64_t sample, int own)
        : index(own), first_statistic((sample * p.heads + own) * p.queries),
          first_row(((p.first_sample + sample) * p.all_heads + p.first_head + own) * p.all_queries +
                    p.first_query),
          slope(p.alibi * LOG2_E)
    {
        const auto number = static_cast<float>(static_cast<int>(p.first_head) + own);
        const float step = number < p.even_heads ? number + 1 : number - p.even_heads + 0.5F;
        slope *= fast_exp2(-8 * step * fast_reciprocal(p.even_heads));
    }
};

/* A block's tiles stay within the 99 KiB of shared memory that every GPU from Ampere on has. */
template <typename T, int DEPTH, pass PASS> struct tiling {
    static constexpr int ROW_BYTES = DEPTH * sizeof(T);
    static constexpr int ROWS = ROW_BYTES <= 256 ? 64 : ROW_BYTES <= 512 ? 32 : 16;
    static constexpr int COLUMNS =
        ROW_BYTES <= (PASS == FORWARD && sizeof(T) == 2 ? 256 : 128) ? ROWS : ROWS / 2;
    static constexpr int BLOCK = ROWS / BAND_ROWS * WARP; /* at least a thread for each diagonal */
};

/* A block's way along its rows. Scores are kept in base 2, which the hardware has. */
template <typename T, int DEPTH, pass PASS, bool MAY_DROP, bool MAY_CAP>
struct sweep : tiling<T, DEPTH, PASS> {
    using tiling<T, DEPTH, PASS>::ROWS;
    using tiling<T, DEPTH, PASS>::COLUMNS;
    using tiling<T, DEPTH, PASS>::BLOCK;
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
        float bias[BLOCK]; /* by diagonal; with ALiBi, and -inf where the key is out of reach */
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
    const int64_t sample;
    const int key_head;
    head h; /* where rows are keys, it may change between runs */
    const int first_row, rows, all_columns;
    const int32_t *next_segment = nullptr; /* of this thread's column, in the next tile to fetch */
    int first_offset;
    int32_t segment[2];          /* of the lane's rows */
    int32_t common = NO_SEGMENT; /* that of all the warp's rows, or none */

    __device__ static int key_head_of(const problem &p, int query_head)
    {
        return (static_cast<int>(p.first_head) + query_head) / static_cast<int>(p.group) -
               static_cast<int>(p.first_key_head);
    }

    __device__ sweep(memory &shared, const problem &whole, const task &own, int first)
        : m(shared), p(whole), sample(own.sample),
          key_head(ROWS_ARE_KEYS ? own.head : key_head_of(p, own.head)), h(p, sample, own.head),
          first_row(first),
          rows(least(ROWS, static_cast<int>(ROWS_ARE_KEYS ? p.keys : p.queries) - first)),
          all_columns(static_cast<int>(ROWS_ARE_KEYS ? p.queries : p.keys))
    {
        __syncthreads(); /* the last sweep is over */
#pragma unroll
        for (int i = 0; i < (PASS == FORWARD ? 1 : 2); i++)
            reader<ROWS_ARE_KEYS, ROWS>(i, first_row).fill(m.own[i], first_row);
        const int column_lead = static_cast<int>(threadIdx.x) - (ROWS - 1) - first_row;
        first_offset = (ROWS_ARE_KEYS ? -column_lead : column_lead) +
                       static_cast<int>(p.all_queries - 1 - p.first_query);
        const int32_t *segments = ROWS_ARE_KEYS ? p.key_segments + sample * p.keys
                                                : p.query_segments + sample * p.queries;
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

    __device__ bool caps() const
    {
        return MAY_CAP && p.cap > 0;
    }

    /* A score's place among all, for dropout. `row` is one of the tile's. */
    __device__ int64_t index_of(int row, int column) const
    {
        row += first_row;
        return (h.first_row + (ROWS_ARE_KEYS ? column : row)) * p.keys +
               (ROWS_ARE_KEYS ? row : column);
    }

    /* Operand 0 of a side is its queries or keys, and 1 its outputs or values. */
    template <bool OF_KEYS> __device__ const strided &matrix(int operand) const
    {
        return (OF_KEYS ? p.of_keys : p.of_queries)[IS_USUAL<DEPTH> ? 0 : operand];
    }

    __device__ int depth(int operand) const
    {
        return matrix<true>(operand).depth;
    }

    template <bool OF_KEYS> __device__ int64_t start_of(int operand, int position) const
    {
        const strided &own = matrix<OF_KEYS>(operand);
        return (sample * (OF_KEYS ? p.keys : p.queries) + position) * own.stride +
               int64_t{OF_KEYS ? key_head : h.index} * own.depth;
    }

    template <bool OF_KEYS, int HEIGHT>
    __device__ tile_reader<T, HEIGHT, DEPTH, BLOCK> reader(int operand, int first) const
    {
        const void *data[2] = {OF_KEYS ? p.k : p.q, OF_KEYS ? p.v : p.output_gradient};
        return {static_cast<const T *>(data[operand]) + start_of<OF_KEYS>(operand, first),
                matrix<OF_KEYS>(operand), static_cast<int>(OF_KEYS ? p.keys : p.queries)};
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
            f.bias =
                static_cast<const T *>(p.bias)[h.index * p.biased_offsets + offset(first_column)];
        next_segment += COLUMNS;
        return f;
    }

    __device__ void keep(tile_facts &about, const fetched &f, int first_column) const
    {
        const unsigned i = threadIdx.x;
        const int distance = offset(first_column) - static_cast<int>(p.all_queries - 1);
        const bool is_seen = static_cast<unsigned>(distance + p.behind) <= p.span;
        about.bias[i] =
            masked(static_cast<float>(f.bias) * LOG2_E + h.slope * static_cast<float>(distance),
                   is_seen, -INFINITY);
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

    __device__ bool warp_works() const
    {
        return IS_IN_PANELS<T, DEPTH> || warp_in_block() * BAND_ROWS < rows;
    }

    /* Calls `visit(columns, first_column, count)` for each tile that is in the rows' reach. */
    template <typename Visit> __device__ void run(Visit visit)
    {
        const int first_query = static_cast<int>(p.first_query);
        const int level =
            first_row + (ROWS_ARE_KEYS ? -first_query : first_query); /* as a column */
        const int start = most(0, level - (ROWS_ARE_KEYS ? p.ahead : p.behind));
        const int stop = least(all_columns, level + rows + (ROWS_ARE_KEYS ? p.behind : p.ahead));
        auto paired = reader<!ROWS_ARE_KEYS, COLUMNS>(0, start);
        auto weighed = reader<!ROWS_ARE_KEYS, COLUMNS>(1, start);
        auto fill = [&](columns &c, int first) {
            paired.fill(c.operand[0], first);
            weighed.fill(c.operand[1], first);
        };
        next_segment = (ROWS_ARE_KEYS ? p.query_segments : p.key_segments) + sample * all_columns +
                       start + threadIdx.x;
        fill(m.turn[0], start);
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
                fill(m.turn[turn ^ 1], next);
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

    /* What is hidden is -inf. Under a cap, `slopes` gets that function's. It ends the products that
     * are under way, into `others`. */
    template <typename... Bands>
    __device__ band<COLUMNS> scores(const columns &c, int count, band<COLUMNS> &slopes,
                                    Bands &...others) const
    {
        const float *diagonal = &c.about.bias[lane_column() - lane_row(0) + ROWS - 1];
        band<COLUMNS> s;
        add_product_transposed(s, m.own[0], c.operand[0], count, depth(0));
        await_products<T, DEPTH>(s, others...);
        if (caps())
            s.each([&](float &x, int side, int column) {
                x = sbp_tanh(x * p.capped_scale);
                slopes(side, column) = 1 - x * x;
            });
        s.each([&](float &x, int side, int column) {
            x = x * p.score_scale + diagonal[column - side * 8];
        });
        mask(s, c.about);
        return s;
    }

    /* Takes the scores' gradients back through the cap. */
    __device__ void uncap(band<COLUMNS> &gradients, band<COLUMNS> &slopes) const
    {
        if (caps())
            gradients.each([&](float &x, int side, int column) { x *= slopes(side, column); });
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

    /* Writes the warp's band of a result that is shaped like `operand`, through one of the tiles of
     * the block's own rows. */
    __device__ void store(void *to, int operand, band<DEPTH> &values, float upper_factor,
                          float lower_factor) const
    {
        if (to)
            m.own[PASS == FORWARD ? 0 : operand].store(
                static_cast<T *>(to) + start_of<ROWS_ARE_KEYS>(operand, first_row),
                matrix<ROWS_ARE_KEYS>(operand), rows, values, upper_factor, lower_factor);
    }
};

#endif
