/* Fused attention, by FlashAttention-2's method: scores exist only in registers, a tile at a time,
 * and softmax keeps a running maximum and sum. Backward computes them again in two kernels, one by
 * queries and one by keys, so that every gradient has a single writer.
 *
 * cuDNN's fused attention would not serve. It wants the bias spread out to (queries, keys), and its
 * dropout masks depend on the layout. */
#include "device/cuda/tiles.cuh"

extern "C" {
#include "libsbp/ops/attention.h"
}

namespace
{

constexpr int DEEPEST = 256;
constexpr float LOG2_E = 1.4426950409F; /* scores are kept in base 2, which the hardware has */

/* The side of a tile, such that backward's shared memory stays below the 99 KiB that every GPU from
 * Ampere on gives a block. A warp takes 16 rows of it. */
template <typename T, int DEPTH>
constexpr int SIDE = DEPTH * sizeof(T) <= 256   ? 64
                     : DEPTH * sizeof(T) <= 512 ? 32
                                                : 16;

struct problem : sbp_attention {
    dropping drop;
    int64_t tiles;        /* that a head's blocks share out, of queries or of keys */
    int64_t blocks;       /* for each head */
    float *deltas;        /* (samples, heads, queries): each query's output times its gradient */
    float *bias_partials; /* (samples, blocks, heads, offsets); or NULL */

    __host__ __device__ int64_t offsets() const
    {
        return all_queries + keys - 1;
    }
};

/* One head of one sample. Its rows lie `stride` apart in the operands. */
struct head {
    int64_t sample, index, block, stride;
    int64_t first_query, first_key; /* elements */
    int64_t first_statistic;        /* in `log_sum` and `deltas` */

    __device__ head(const problem &p, int64_t task)
        : sample(task / p.blocks / p.heads), index(task / p.blocks % p.heads),
          block(task % p.blocks), stride(p.heads * p.depth),
          first_query(sample * p.queries * stride + index * p.depth),
          first_key(sample * p.keys * stride + index * p.depth),
          first_statistic((sample * p.heads + index) * p.queries)
    {
    }
};

__device__ inline int own_row(int element)
{
    return warp_in_block() * BAND_ROWS + band_row(element);
}

/* All that a tile of scores needs besides the products. Queries and keys past the end get segment
 * 0, and so are masked like padding. */
template <int ROWS> struct surroundings {
    int32_t query_segment[ROWS], key_segment[ROWS];
    float log_sum[ROWS], delta[ROWS];
    float bias[2 * ROWS]; /* by key - query + ROWS - 1 */
    draws draw[ROWS];

    /* The block has a thread for each query and each key. */
    template <typename T>
    __device__ void fill(const problem &p, const head &h, int64_t q0, int64_t k0, bool is_backward)
    {
        int i = static_cast<int>(threadIdx.x) % ROWS;
        int64_t q = q0 + i;
        if (threadIdx.x >= ROWS) {
            key_segment[i] = k0 + i < p.keys ? p.key_segments[h.sample * p.keys + k0 + i] : 0;
        } else {
            bool exists = q < p.queries;
            query_segment[i] = exists ? p.query_segments[h.sample * p.queries + q] : 0;
            log_sum[i] = exists && is_backward ? p.log_sum[h.first_statistic + q] * LOG2_E : 0;
            delta[i] = exists && is_backward ? p.deltas[h.first_statistic + q] : 0;
            int64_t row = ((p.first_sample + h.sample) * p.all_heads + p.first_head + h.index) *
                              p.all_queries +
                          p.first_query + q;
            draw[i] = p.drop.threshold ? draws_from(p.drop, row * p.keys + k0, ROWS) : draws{};
        }
        int64_t offset = offset_of(p, q0, k0);
        bias[threadIdx.x] = p.bias && offset >= 0 && offset < p.offsets()
                                ? static_cast<float>(static_cast<const T *>(
                                      p.bias)[h.index * p.offsets() + offset]) *
                                      LOG2_E
                                : 0;
    }

    /* The bias's column for this thread's diagonal of the tile. */
    __device__ static int64_t offset_of(const problem &p, int64_t q0, int64_t k0)
    {
        return k0 - p.first_query - q0 + p.all_queries - ROWS + threadIdx.x;
    }

    /* `reach` is the most that a key's number in the tile may exceed its query's. It reads
     * before it tests, so that it compiles to selects and no branches. */
    __device__ float score(const problem &p, float product, int q, int k, int reach) const
    {
        int32_t segment = query_segment[q];
        int32_t other = key_segment[k];
        float seen = product * (p.scale * LOG2_E) + bias[k - q + ROWS - 1];
        return segment != 0 && segment == other && k - q <= reach ? seen : -INFINITY;
    }

    /* A bit for each of this lane's elements of a band, set if dropout keeps it. */
    template <bool ROWS_ARE_KEYS> __device__ uint32_t kept(const problem &p) const
    {
        uint32_t bits = 0;
        if (!p.drop.threshold)
            return ~bits;
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            int row = own_row(i % 4);
            int column = band_column(i / 4, i);
            bool keeps =
                ROWS_ARE_KEYS ? draw[column].keeps(p.drop, row) : draw[row].keeps(p.drop, column);
            bits |= static_cast<uint32_t>(keeps) << i;
        }
        return bits;
    }

    /* Turns a band's products into weights, and the weights' gradients into the scores'. */
    template <bool ROWS_ARE_KEYS>
    __device__ void differentiate(const problem &p, band<ROWS> &products, band<ROWS> &gradients,
                                  int reach) const
    {
        const uint32_t bits = kept<ROWS_ARE_KEYS>(p);
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            int q = ROWS_ARE_KEYS ? band_column(i / 4, i) : own_row(i % 4);
            int k = ROWS_ARE_KEYS ? own_row(i % 4) : band_column(i / 4, i);
            float &x = products.at[i / 4][i % 4];
            float &gradient = gradients.at[i / 4][i % 4];
            float probability = exp2f(score(p, x, q, k, reach) - log_sum[q]);
            x = bits >> i & 1 ? probability * p.drop.kept : 0;
            float change = x * gradient - probability * delta[q];
            gradient = probability > 0 ? change : 0;
        }
    }
};

template <typename T, int DEPTH> struct kernels {
    static constexpr int ROWS = SIDE<T, DEPTH>;
    static constexpr int BLOCK = 2 * ROWS;
    using rows_tile = tile<T, ROWS, DEPTH>;

    struct forward_memory {
        rows_tile q, k, v;
        surroundings<ROWS> around;
    };
    struct keys_memory : forward_memory {
        rows_tile output_gradient;
    };
    struct queries_memory : keys_memory {
        float score_gradients[ROWS][ROWS + 8]; /* for the bias */
    };
    static_assert(sizeof(queries_memory) <= 99 << 10);

    __device__ static int rows_from(int64_t first, int64_t count)
    {
        return static_cast<int>(least<int64_t>(ROWS, count - first));
    }

    __device__ static int reach(const problem &p, int64_t q0, int64_t k0)
    {
        return p.causal ? static_cast<int>(least<int64_t>(ROWS, p.first_query + q0 - k0)) : ROWS;
    }

    __device__ static int64_t keys_seen(const problem &p, int64_t q0)
    {
        return p.causal ? least(p.keys, p.first_query + q0 + ROWS) : p.keys;
    }

    __device__ static void fill_queries(rows_tile &out, const void *from, const problem &p,
                                        const head &h, int64_t q0)
    {
        out.fill(static_cast<const T *>(from) + h.first_query + q0 * h.stride, h.stride,
                 rows_from(q0, p.queries), static_cast<int>(p.depth));
    }

    __device__ static void fill_keys(forward_memory &m, const problem &p, const head &h, int64_t k0)
    {
        int64_t first = h.first_key + k0 * h.stride;
        int rows = rows_from(k0, p.keys);
        m.k.fill(static_cast<const T *>(p.k) + first, h.stride, rows, static_cast<int>(p.depth));
        m.v.fill(static_cast<const T *>(p.v) + first, h.stride, rows, static_cast<int>(p.depth));
    }

    /* Softmax over one more tile of keys, for one of a lane's two rows. `sum` is the lane's share.
     */
    __device__ static void soften(band<ROWS> &s, band<DEPTH> &out, float &max, float &sum, int half,
                                  const problem &p, const surroundings<ROWS> &around, int most)
    {
        int q = own_row(2 * half);
        float largest = max;
#pragma unroll
        for (int i = 0; i < ROWS / 4; i++) {
            float &x = s.at[i / 2][2 * half + i % 2];
            x = around.score(p, x, q, band_column(i / 2, i), most);
            largest = fmaxf(largest, x);
        }
        largest = reduce_lanes<maximising, 4>(largest);
        float shift = largest == -INFINITY ? 0 : largest; /* it has seen no key yet */
        float fade = exp2f(max - shift);
        max = largest;
        sum *= fade;
#pragma unroll
        for (int i = 0; i < DEPTH / 4; i++)
            out.at[i / 2][2 * half + i % 2] *= fade;
#pragma unroll
        for (int i = 0; i < ROWS / 4; i++) {
            float &x = s.at[i / 2][2 * half + i % 2];
            x = exp2f(x - shift);
            sum += x;
        }
    }

    __device__ static void forward(forward_memory &m, const problem &p, const head &h, int64_t q0)
    {
        const int queries = rows_from(q0, p.queries);
        band<DEPTH> out;
        float max[2] = {-INFINITY, -INFINITY};
        float sum[2] = {};
        __syncthreads();
        fill_queries(m.q, p.q, p, h, q0);
        for (int64_t k0 = 0; k0 < keys_seen(p, q0); k0 += ROWS) {
            __syncthreads();
            fill_keys(m, p, h, k0);
            m.around.template fill<T>(p, h, q0, k0, false);
            await_tiles();
            if (warp_in_block() * BAND_ROWS >= queries)
                continue;
            band<ROWS> s;
            add_product_transposed(s, m.q, m.k, rows_from(k0, p.keys));
            soften(s, out, max[0], sum[0], 0, p, m.around, reach(p, q0, k0));
            soften(s, out, max[1], sum[1], 1, p, m.around, reach(p, q0, k0));
            const uint32_t bits = m.around.template kept<false>(p);
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++)
                s.at[i / 4][i % 4] *= bits >> i & 1 ? p.drop.kept : 0;
            add_product(out, s, m.v, rows_from(k0, p.keys));
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            sum[half] = reduce_lanes<summing, 4>(sum[half]);
            if (own_row(2 * half) < queries && lane_in_warp() % 4 == 0)
                p.log_sum[h.first_statistic + q0 + own_row(2 * half)] =
                    sum[half] == 0 ? 0 : (max[half] + log2f(sum[half])) / LOG2_E;
            sum[half] = sum[half] == 0 ? 1 : sum[half];
        }
        store_band(static_cast<T *>(p.output) + h.first_query + q0 * h.stride, h.stride, queries,
                   static_cast<int>(p.depth), out, 1 / sum[0], 1 / sum[1]);
    }

    /* Two threads take a query. The output passes through the tile of the keys. */
    __device__ static void find_deltas(queries_memory &m, const problem &p, const head &h,
                                       int64_t q0)
    {
        constexpr int N = WIDTH<T>;
        fill_queries(m.k, p.output, p, h, q0);
        await_tiles();
        int q = static_cast<int>(threadIdx.x) / 2;
        float sum = 0;
        for (int d = static_cast<int>(threadIdx.x) % 2 * N; d < p.depth; d += 2 * N) {
            const auto x = *reinterpret_cast<const pack<T, N> *>(&m.k.at[q][d]);
            const auto y = *reinterpret_cast<const pack<T, N> *>(&m.output_gradient.at[q][d]);
#pragma unroll
            for (int j = 0; j < N; j++)
                sum += static_cast<float>(x.at[j]) * static_cast<float>(y.at[j]);
        }
        sum = reduce_lanes<summing, 2>(sum);
        if (threadIdx.x % 2 == 0 && q0 + q < p.queries)
            p.deltas[h.first_statistic + q0 + q] = sum;
    }

    /* A thread sums one diagonal of the tile, and adds it to the block's own partial sums. */
    __device__ static void add_to_bias(queries_memory &m, const band<ROWS> &gradients,
                                       const problem &p, const head &h, int64_t q0, int64_t k0)
    {
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++)
            m.score_gradients[own_row(i % 4)][band_column(i / 4, i)] = gradients.at[i / 4][i % 4];
        __syncthreads();
        int lead = static_cast<int>(threadIdx.x) - (ROWS - 1); /* of the key over the query */
        int stop = least(rows_from(q0, p.queries), rows_from(k0, p.keys) - lead);
        int start = lead < 0 ? -lead : 0;
        float sum = 0;
        for (int q = start; q < stop; q++)
            sum += m.score_gradients[q][q + lead];
        if (start < stop)
            p.bias_partials[((h.sample * p.blocks + h.block) * p.heads + h.index) * p.offsets() +
                            surroundings<ROWS>::offset_of(p, q0, k0)] += sum;
    }

    __device__ static void by_queries(queries_memory &m, const problem &p, const head &h,
                                      int64_t q0)
    {
        const int queries = rows_from(q0, p.queries);
        band<DEPTH> dq;
        __syncthreads();
        fill_queries(m.q, p.q, p, h, q0);
        fill_queries(m.output_gradient, p.output_gradient, p, h, q0);
        find_deltas(m, p, h, q0);
        for (int64_t k0 = 0; k0 < keys_seen(p, q0); k0 += ROWS) {
            const int keys = rows_from(k0, p.keys);
            __syncthreads();
            fill_keys(m, p, h, k0);
            m.around.template fill<T>(p, h, q0, k0, true);
            await_tiles();
            band<ROWS> gradients;
            if (warp_in_block() * BAND_ROWS < queries) {
                band<ROWS> s;
                add_product_transposed(s, m.q, m.k, keys);
                add_product_transposed(gradients, m.output_gradient, m.v, keys);
                m.around.template differentiate<false>(p, s, gradients, reach(p, q0, k0));
                add_product(dq, gradients, m.k, keys);
            }
            if (p.bias_partials)
                add_to_bias(m, gradients, p, h, q0, k0);
        }
        if (p.q_gradient)
            store_band(static_cast<T *>(p.q_gradient) + h.first_query + q0 * h.stride, h.stride,
                       queries, static_cast<int>(p.depth), dq, p.scale, p.scale);
    }

    /* The tile of scores is transposed here: a warp's rows are keys. */
    __device__ static void by_keys(keys_memory &m, const problem &p, const head &h, int64_t k0)
    {
        const int keys = rows_from(k0, p.keys);
        band<DEPTH> dk;
        band<DEPTH> dv;
        __syncthreads();
        fill_keys(m, p, h, k0);
        for (int64_t q0 = p.causal && k0 > p.first_query ? k0 - p.first_query : 0; q0 < p.queries;
             q0 += ROWS) {
            const int queries = rows_from(q0, p.queries);
            __syncthreads();
            fill_queries(m.q, p.q, p, h, q0);
            fill_queries(m.output_gradient, p.output_gradient, p, h, q0);
            m.around.template fill<T>(p, h, q0, k0, true);
            await_tiles();
            if (warp_in_block() * BAND_ROWS >= keys)
                continue;
            band<ROWS> weights;
            band<ROWS> gradients;
            add_product_transposed(weights, m.k, m.q, queries);
            add_product_transposed(gradients, m.v, m.output_gradient, queries);
            m.around.template differentiate<true>(p, weights, gradients, reach(p, q0, k0));
            add_product(dv, weights, m.output_gradient, queries);
            add_product(dk, gradients, m.q, queries);
        }
        finish_copies(); /* if no query sees these keys */
        int64_t first = h.first_key + k0 * h.stride;
        if (p.k_gradient)
            store_band(static_cast<T *>(p.k_gradient) + first, h.stride, keys,
                       static_cast<int>(p.depth), dk, p.scale, p.scale);
        if (p.v_gradient)
            store_band(static_cast<T *>(p.v_gradient) + first, h.stride, keys,
                       static_cast<int>(p.depth), dv, 1, 1);
    }
};

enum pass { FORWARD, BY_QUERIES, BY_KEYS };

template <typename K, pass PASS>
__global__ void __launch_bounds__(K::BLOCK, 2) attention_kernel(const __grid_constant__ problem p)
{
    void *memory = dynamic_shared_memory();
    for (int64_t task = blockIdx.x; task < p.samples * p.heads * p.blocks; task += gridDim.x) {
        const head h(p, task);
        for (int64_t t = h.block; t < p.tiles; t += p.blocks)
            if constexpr (PASS == FORWARD)
                K::forward(*static_cast<typename K::forward_memory *>(memory), p, h, t * K::ROWS);
            else if constexpr (PASS == BY_QUERIES)
                K::by_queries(*static_cast<typename K::queries_memory *>(memory), p, h,
                              t * K::ROWS);
            else
                K::by_keys(*static_cast<typename K::keys_memory *>(memory), p, h, t * K::ROWS);
    }
}

template <typename K, pass PASS>
void run(const sbp_device *dev, const problem &p, size_t shared_bytes)
{
    launch(dev, "attention", attention_kernel<K, PASS>,
           grid{least<int64_t>(p.samples * p.heads * p.blocks, INT32_MAX), K::BLOCK, shared_bytes},
           p);
}

template <typename T, int DEPTH> void attend(const sbp_device *dev, const sbp_attention *a)
{
    using K = kernels<T, DEPTH>;
    int64_t tiles = ceiling(a->queries, K::ROWS);
    problem p = {*a, dropping_of(a->dropout), tiles, tiles, a->scratch, nullptr};
    if (!a->output_gradient) {
        run<K, FORWARD>(dev, p, sizeof(typename K::forward_memory));
        return;
    }
    if (a->bias_gradient) {
        p.blocks = least<int64_t>(tiles, sbp_attention_bias_parts(a->queries));
        p.bias_partials = p.deltas + a->samples * a->heads * a->queries;
        dev->zero(dev, p.bias_partials,
                  a->samples * p.blocks * a->heads * p.offsets() * sizeof(float));
    }
    run<K, BY_QUERIES>(dev, p, sizeof(typename K::queries_memory));
    if (a->bias_gradient)
        sum_parts<T>(dev, a->bias_gradient, p.bias_partials, a->samples * p.blocks,
                     a->heads * p.offsets());
    p.tiles = p.blocks = ceiling(a->keys, K::ROWS);
    run<K, BY_KEYS>(dev, p, sizeof(typename K::keys_memory));
}

/* Other depths are filled up with zeros. */
template <typename T> void attention(const sbp_device *dev, const sbp_attention *a)
{
    (a->depth <= 32    ? attend<T, 32>
     : a->depth <= 64  ? attend<T, 64>
     : a->depth <= 128 ? attend<T, 128>
                       : attend<T, DEEPEST>)(dev, a);
}

template <typename T> void bind(sbp_device *table)
{
    table->attention = attention<T>;
    table->deepest_head = DEEPEST;
}

} // namespace

void sbp_cuda_bind_attention(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
