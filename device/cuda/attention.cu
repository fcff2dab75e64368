/* Fused attention, by FlashAttention-2's method: scores exist only in registers, a tile at a time,
 * and softmax keeps a running maximum and sum. Backward computes them again in two kernels, one by
 * queries and one by keys, so that every gradient has a single writer.
 *
 * cuDNN's fused attention would not serve. It wants the bias spread out to (queries, keys), and its
 * dropout masks depend on the layout. */
#include <initializer_list>

#include "device/cuda/scores.cuh"

extern "C" {
#include "libsbp/ops/attention.h"
}

namespace
{

constexpr int DEEPEST = 256;

/* The blocks that a processor is to hold, which limits their registers. */
template <typename T, int DEPTH>
constexpr int RESIDENT_BLOCKS = sizeof(T) == 2 && DEPTH <= 64 ? 3 : 2;

/* Dropout is a parameter, so that the loop without it is as short as it can be. */
template <typename T, int DEPTH, bool DROPS> struct forward {
    using along = sweep<T, DEPTH, FORWARD, DROPS>;
    using memory = typename along::memory;
    static constexpr int RESIDENT = RESIDENT_BLOCKS<T, DEPTH>;

    band<DEPTH> out;
    float max[2] = {-INFINITY, -INFINITY};
    float sum[2] = {}; /* the lane's share */

    /* Softmax over one more tile of keys. */
    __device__ void soften(band<along::COLUMNS> &s)
    {
        float shift[2] = {max[0], max[1]};
        float fade[2];
        s.each([&](float x, int side, int) { shift[side] = fmaxf(shift[side], x); });
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float largest = reduce_lanes<maximising, 4>(shift[side]);
            shift[side] = largest == -INFINITY ? 0 : largest; /* it has seen no key yet */
            fade[side] = fast_exp2(max[side] - shift[side]);
            max[side] = largest;
            sum[side] *= fade[side];
        }
        out.each([&](float &x, int side, int) { x *= fade[side]; });
        s.each([&](float &x, int side, int) {
            x = fast_exp2(x - shift[side]);
            sum[side] += x;
        });
    }

    __device__ void run(memory &m, const problem &p, const head &h, int first_query)
    {
        along a(m, p, h, first_query);
        a.run([&](const typename along::columns &keys, int first_key, int count) {
            if (!a.warp_has_rows())
                return;
            auto s = a.scores(keys, count);
            soften(s);
            if constexpr (DROPS)
                a.each_dropping(s, keys.about, first_key,
                                [](float &x, int, int, bool keeps) { x = masked(x, keeps, 0); });
            add_product(out, s, keys.operand[1], count);
        });
#pragma unroll
        for (int side = 0; side < 2; side++) {
            sum[side] = reduce_lanes<summing, 4>(sum[side]);
            if (lane_row(side) < a.rows && lane_column() == 0)
                p.log_sum[h.first_statistic + first_query + lane_row(side)] =
                    sum[side] == 0 ? 0 : (max[side] + log2f(sum[side])) / LOG2_E;
            if (sum[side] == 0)
                sum[side] = 1;
        }
        a.store(p.output, 0, out, p.drop.kept / sum[0], p.drop.kept / sum[1]);
    }
};

/* Turns a band's scores into the weights that dropout leaves, without its factor, and the weights'
 * gradients into the scores'. The two functions give a query's statistics. */
template <typename Sweep, typename Band, typename LogSum, typename Delta>
__device__ void differentiate(const Sweep &a, const typename Sweep::tile_facts &about,
                              int first_column, Band &scores, Band &gradients, LogSum log_sum,
                              Delta delta)
{
    scores.each([&](float &x, int side, int column) { x = fast_exp2(x - log_sum(side, column)); });
    if (a.drops())
        a.each_dropping(
            scores, about, first_column, [&](float &x, int side, int column, bool keeps) {
                float &gradient = gradients(side, column);
                gradient = x * (masked(gradient, keeps, 0) * a.p.drop.kept - delta(side, column));
                x = masked(x, keeps, 0);
            });
    else
        gradients.each([&](float &gradient, int side, int column) {
            gradient = scores(side, column) * (gradient - delta(side, column));
        });
}

template <typename T, int DEPTH> struct by_queries {
    using along = sweep<T, DEPTH, BY_QUERIES, true>;
    static constexpr int RESIDENT = RESIDENT_BLOCKS<T, DEPTH>;
    static constexpr int ROWS = along::ROWS;
    static constexpr int COLUMNS = along::COLUMNS;

    struct memory : along::memory {
        /* For the bias: the terms of each diagonal, from each group of four lanes. The padding
         * spreads the groups over the banks. */
        float terms[ROWS / 2][ROWS + COLUMNS + 9];
    };

    float log_sum[2], delta[2];

    /* Two lanes take each of the warp's queries. */
    __device__ void find_statistics(const along &a)
    {
        constexpr int N = WIDTH<T>;
        const problem &p = a.p;
        const int row = static_cast<int>(threadIdx.x) / 2;
        const int64_t start = a.template start_of<false>(a.first_row + row);
        const int64_t first_statistic = a.h.first_statistic + a.first_row;
        float sum = 0;
#pragma unroll 4
        for (int d = static_cast<int>(threadIdx.x) % 2 * N; d < DEPTH; d += 2 * N) {
            const int count = row < a.rows ? p.matrix.depth - d : 0;
            float x[N];
            float y[N];
            load<N>(x, static_cast<const T *>(p.output) + start + d, count);
            load<N>(y, static_cast<const T *>(p.output_gradient) + start + d, count);
#pragma unroll
            for (int j = 0; j < N; j++)
                sum += x[j] * y[j];
        }
        sum = reduce_lanes<summing, 2>(sum);
        if (threadIdx.x % 2 == 0 && row < a.rows)
            p.deltas[first_statistic + row] = sum;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            delta[side] = __shfl_sync(ALL_LANES, sum, lane_row(side) % BAND_ROWS * 2);
            log_sum[side] = lane_row(side) < a.rows
                                ? p.log_sum[first_statistic + lane_row(side)] * LOG2_E
                                : INFINITY;
        }
    }

    /* A lane's lower row lies on the diagonals of its upper one, a group of columns later. */
    __device__ static void leave_terms(memory &m, const band<COLUMNS> &gradients)
    {
        float *own = &m.terms[threadIdx.x / 4][lane_column() - lane_row(0) + ROWS - 1];
#pragma unroll
        for (int g = -1; g < COLUMNS / 8; g++)
#pragma unroll
            for (int e = 0; e < 2; e++)
                own[g * 8 + e] =
                    (g >= 0 ? gradients.at[g < 0 ? 0 : g][e] : 0) +
                    (g + 1 < COLUMNS / 8 ? gradients.at[(g + 1) % (COLUMNS / 8)][2 + e] : 0);
    }

    __device__ static float sum_terms(const memory &m)
    {
        float sum = 0;
#pragma unroll
        for (int group = 0; group < ROWS / 2; group++)
            sum += m.terms[group][threadIdx.x];
        return sum;
    }

    /* The block's own sums of the bias's gradient. Its first tile clears them. */
    __device__ static float *begin_bias(memory &m, const along &a)
    {
        const problem &p = a.p;
        float *partials =
            p.bias_partials +
            ((a.h.sample * p.blocks + a.h.block) * p.heads + a.h.index) * p.biased_offsets;
        for (unsigned i = threadIdx.x; a.first_row == a.h.block * ROWS && i < p.biased_offsets;
             i += along::BLOCK)
            partials[i] = 0;
        for (int group = 0; group < ROWS / 2 && threadIdx.x < along::DIAGONALS; group++)
            m.terms[group][threadIdx.x] = 0;
        return partials;
    }

    __device__ void run(memory &m, const problem &p, const head &h, int first_query)
    {
        along a(m, p, h, first_query);
        float *partials = p.bias_partials ? begin_bias(m, a) : nullptr;
        band<DEPTH> dq;
        find_statistics(a);
        a.run([&](const typename along::columns &keys, int first_key, int count) {
            const int offset = a.offset(first_key);
            const bool sums = partials && threadIdx.x < along::DIAGONALS && a.has_bias(offset);
            const float earlier = sums ? partials[offset] : 0;
            if (a.warp_has_rows()) {
                auto s = a.scores(keys, count);
                band<COLUMNS> gradients;
                add_product_transposed(gradients, m.own[1], keys.operand[1], count);
                differentiate(
                    a, keys.about, first_key, s, gradients,
                    [&](int side, int) { return log_sum[side]; },
                    [&](int side, int) { return delta[side]; });
                if (partials)
                    leave_terms(m, gradients);
                add_product(dq, gradients, keys.operand[0], count);
            }
            if (partials)
                __syncthreads();
            if (sums)
                partials[offset] = earlier + sum_terms(m);
        });
        a.store(p.q_gradient, 0, dq, p.scale, p.scale);
    }
};

/* The tile of scores is transposed here: a warp's rows are keys. */
template <typename T, int DEPTH> struct by_keys {
    using along = sweep<T, DEPTH, BY_KEYS, true>;
    using memory = typename along::memory;
    static constexpr int RESIDENT = 2;

    __device__ void run(memory &m, const problem &p, const head &h, int first_key)
    {
        along a(m, p, h, first_key);
        band<DEPTH> dk;
        band<DEPTH> dv;
        a.run([&](const typename along::columns &queries, int first_query, int count) {
            if (!a.warp_has_rows())
                return;
            const auto &about = queries.about;
            auto weights = a.scores(queries, count);
            band<along::COLUMNS> gradients;
            add_product_transposed(gradients, m.own[1], queries.operand[1], count);
            differentiate(
                a, about, first_query, weights, gradients,
                [&](int, int column) { return about.log_sum[lane_column() + column]; },
                [&](int, int column) { return about.delta[lane_column() + column]; });
            add_product(dv, weights, queries.operand[1], count);
            add_product(dk, gradients, queries.operand[0], count);
        });
        a.store(p.k_gradient, 0, dk, p.scale, p.scale);
        a.store(p.v_gradient, 1, dv, p.drop.kept, p.drop.kept);
    }
};

template <typename Pass>
__global__ void __launch_bounds__(Pass::along::BLOCK, Pass::RESIDENT)
    attention_kernel(const __grid_constant__ problem p)
{
    auto &memory = *static_cast<typename Pass::memory *>(dynamic_shared_memory());
    for (int64_t task = blockIdx.x; task < p.samples * p.heads * p.blocks; task += gridDim.x) {
        const head h(p, task);
        for (int t = h.block; t < p.tiles; t += p.blocks)
            Pass{}.run(memory, p, h, t * Pass::along::ROWS);
    }
}

template <typename Pass> void run(const sbp_device *dev, const problem &p)
{
    static_assert(sizeof(typename Pass::memory) <= 99 << 10);
    launch(dev, "attention", attention_kernel<Pass>,
           grid{least<int64_t>(p.samples * p.heads * p.blocks, INT32_MAX), Pass::along::BLOCK,
                sizeof(typename Pass::memory)},
           p);
}

template <typename T> strided matrix_of(const sbp_attention *a)
{
    uintptr_t addresses = 0;
    for (const void *operand : {a->q, a->k, a->v, a->output_gradient})
        addresses |= reinterpret_cast<uintptr_t>(operand);
    return {static_cast<int>(a->heads * a->depth), static_cast<int>(a->depth),
            a->depth % WIDTH<T> == 0 && addresses % 16 == 0};
}

template <typename T, int DEPTH> void attend(const sbp_device *dev, const sbp_attention *a)
{
    constexpr int ROWS = tiling<T, DEPTH>::ROWS;
    const int tiles = static_cast<int>(ceiling(a->queries, ROWS));
    problem p = {*a,
                 dropping_of(a->dropout),
                 matrix_of<T>(a),
                 tiles,
                 tiles,
                 a->scratch,
                 nullptr,
                 a->bias ? static_cast<unsigned>(a->all_queries + a->keys - 1) : 0,
                 a->causal ? static_cast<int>(a->all_queries) : INT32_MAX};
    if (!a->output_gradient) {
        (p.drop.threshold ? run<forward<T, DEPTH, true>> : run<forward<T, DEPTH, false>>)(dev, p);
        return;
    }
    if (a->bias_gradient.data) {
        p.blocks = static_cast<int>(least<int64_t>(tiles, sbp_attention_bias_parts(a->queries)));
        p.bias_partials = p.deltas + a->samples * a->heads * a->queries;
    }
    run<by_queries<T, DEPTH>>(dev, p);
    if (a->bias_gradient.data)
        sum_parts<T>(dev, a->bias_gradient, p.bias_partials, a->samples * p.blocks,
                     a->heads * p.biased_offsets);
    p.tiles = p.blocks = static_cast<int>(ceiling(a->keys, ROWS));
    run<by_keys<T, DEPTH>>(dev, p);
}

/* Other depths are filled up with zeros. */
template <typename T> void attention(const sbp_device *dev, const sbp_attention *a)
{
    if (a->depth <= 32)
        attend<T, 32>(dev, a);
    else if (a->depth > 128 || !matrix_of<T>(a).is_packed)
        attend<T, DEEPEST>(dev, a);
    else
        (a->depth <= 64 ? attend<T, 64> : attend<T, 128>)(dev, a);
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
