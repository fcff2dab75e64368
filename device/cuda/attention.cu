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

/* Dropout and the cap are parameters, so that the loop without them is as short as it can be. */
template <typename T, int DEPTH, bool MAY_DROP, bool MAY_CAP> struct forward {
    using along = sweep<T, DEPTH, FORWARD, MAY_DROP, MAY_CAP>;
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

    /* A sink is one more score, without a value. */
    __device__ void begin_with(float sink)
    {
        max[0] = max[1] = sink * LOG2_E;
        sum[0] = sum[1] = lane_column() == 0 && sink > -INFINITY ? 1 : 0;
    }

    __device__ void run(memory &m, const problem &p, const task &own, int first_query)
    {
        along a(m, p, own, first_query);
        if (p.sinks)
            begin_with(static_cast<float>(static_cast<const T *>(p.sinks)[own.head]));
        a.run([&](const typename along::columns &keys, int first_key, int count) {
            if (!a.warp_works())
                return;
            band<along::COLUMNS> unused;
            auto s = a.scores(keys, count, unused);
            soften(s);
            if (MAY_CAP ? a.drops() : MAY_DROP)
                a.each_dropping(s, keys.about, first_key,
                                [](float &x, int, int, bool keeps) { x = masked(x, keeps, 0); });
            add_product(out, s, keys.operand[1], count, a.depth(1));
            await_products<T, DEPTH>(out);
        });
#pragma unroll
        for (int side = 0; side < 2; side++) {
            sum[side] = reduce_lanes<summing, 4>(sum[side]);
            if (lane_row(side) < a.rows && lane_column() == 0)
                p.log_sum[a.h.first_statistic + first_query + lane_row(side)] =
                    sum[side] == 0 ? 0 : (max[side] + log2f(sum[side])) / LOG2_E;
            if (sum[side] == 0)
                sum[side] = 1;
        }
        a.store(p.output, 1, out, p.drop.kept / sum[0], p.drop.kept / sum[1]);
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

template <typename T, int DEPTH, bool MAY_CAP> struct by_queries {
    using along = sweep<T, DEPTH, BY_QUERIES, true, MAY_CAP>;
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
        const int64_t start = a.template start_of<false>(1, a.first_row + row);
        const int64_t first_statistic = a.h.first_statistic + a.first_row;
        float sum = 0;
#pragma unroll 4
        for (int d = static_cast<int>(threadIdx.x) % 2 * N; d < DEPTH; d += 2 * N) {
            const int count = row < a.rows ? a.depth(1) - d : 0;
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
    __device__ static float *begin_bias(memory &m, const along &a, int block)
    {
        const problem &p = a.p;
        float *partials = p.bias_partials +
                          ((a.sample * p.blocks + block) * p.heads + a.h.index) * p.biased_offsets;
        for (unsigned i = threadIdx.x; a.first_row == block * ROWS && i < p.biased_offsets;
             i += along::BLOCK)
            partials[i] = 0;
        for (int group = 0; group < ROWS / 2 && threadIdx.x < along::DIAGONALS; group++)
            m.terms[group][threadIdx.x] = 0;
        return partials;
    }

    __device__ void run(memory &m, const problem &p, const task &own, int first_query)
    {
        along a(m, p, own, first_query);
        float *partials = p.bias_partials ? begin_bias(m, a, own.block) : nullptr;
        band<DEPTH> dq;
        find_statistics(a);
        if (!p.q_gradient && !partials) { /* the other kernels need only the deltas */
            await_tiles();
            return;
        }
        a.run([&](const typename along::columns &keys, int first_key, int count) {
            const int offset = a.offset(first_key);
            const bool sums = partials && threadIdx.x < along::DIAGONALS && a.has_bias(offset);
            const float earlier = sums ? partials[offset] : 0;
            if (a.warp_works()) {
                band<COLUMNS> slopes;
                band<COLUMNS> gradients;
                add_product_transposed(gradients, m.own[1], keys.operand[1], count, a.depth(1));
                auto s = a.scores(keys, count, slopes, gradients);
                differentiate(
                    a, keys.about, first_key, s, gradients,
                    [&](int side, int) { return log_sum[side]; },
                    [&](int side, int) { return delta[side]; });
                if (partials)
                    leave_terms(m, gradients);
                a.uncap(gradients, slopes);
                add_product(dq, gradients, keys.operand[0], count, a.depth(0));
                await_products<T, DEPTH>(dq);
            }
            if (partials)
                __syncthreads();
            if (sums)
                partials[offset] = earlier + sum_terms(m);
        });
        a.store(p.q_gradient, 0, dq, p.scale, p.scale);
    }
};

/* The tile of scores is transposed here: a warp's rows are keys. They meet each query head of their
 * group that this rank has. */
template <typename T, int DEPTH, bool MAY_CAP> struct by_keys {
    using along = sweep<T, DEPTH, BY_KEYS, true, MAY_CAP>;
    using memory = typename along::memory;
    static constexpr int RESIDENT = 2;

    band<DEPTH> dk, dv;

    __device__ void add_head(along &a)
    {
        a.run([&](const typename along::columns &queries, int first_query, int count) {
            if (!a.warp_works())
                return;
            const auto &about = queries.about;
            band<along::COLUMNS> slopes;
            band<along::COLUMNS> gradients;
            add_product_transposed(gradients, a.m.own[1], queries.operand[1], count, a.depth(1));
            auto weights = a.scores(queries, count, slopes, gradients);
            differentiate(
                a, about, first_query, weights, gradients,
                [&](int, int column) { return about.log_sum[lane_column() + column]; },
                [&](int, int column) { return about.delta[lane_column() + column]; });
            a.uncap(gradients, slopes);
            add_product(dv, weights, queries.operand[1], count, a.depth(1));
            add_product(dk, gradients, queries.operand[0], count, a.depth(0));
            await_products<T, DEPTH>(dv, dk);
        });
    }

    __device__ void run(memory &m, const problem &p, const task &own, int first_key)
    {
        along a(m, p, own, first_key);
        const int first = static_cast<int>((p.first_key_head + own.head) * p.group - p.first_head);
        const int stop = static_cast<int>(least(p.heads, first + p.group));
#pragma unroll 1
        for (int index = most(first, 0); index < stop; index++) {
            a.h = head(p, own.sample, index);
            add_head(a);
            __syncthreads(); /* the next head's tiles take the place of these */
        }
        await_tiles(); /* its own, if there was no head */
        a.store(p.k_gradient, 0, dk, p.scale, p.scale);
        a.store(p.v_gradient, 1, dv, p.drop.kept, p.drop.kept);
    }
};

template <typename Pass>
__global__ void __launch_bounds__(Pass::along::BLOCK, Pass::RESIDENT)
    attention_kernel(const __grid_constant__ problem p)
{
    auto &memory = *static_cast<typename Pass::memory *>(dynamic_shared_memory());
    for (int64_t i = blockIdx.x; i < p.samples * p.own_heads * p.blocks; i += gridDim.x) {
        const task own(p, i, Pass::along::ROWS_ARE_KEYS);
        for (int t = own.block; t < p.tiles; t += p.blocks)
            Pass{}.run(memory, p, own, t * Pass::along::ROWS);
    }
}

template <typename Pass> void run(const sbp_device *dev, const problem &p)
{
    static_assert(sizeof(typename Pass::memory) <= 99 << 10);
    launch(dev, "attention", attention_kernel<Pass>,
           grid{least<int64_t>(p.samples * p.own_heads * p.blocks, INT32_MAX), Pass::along::BLOCK,
                p.bias_partials ? sizeof(typename Pass::memory)
                                : sizeof(typename Pass::along::memory)},
           p);
}

/* A sink's gradient is its weight times -delta, over all queries. A block takes a head. */
template <typename T>
__global__ void sinks_gradient_kernel(sbp_gradient out, const T *sinks, const float *log_sum,
                                      const float *deltas, int64_t samples, int64_t queries)
{
    const auto sink = static_cast<float>(sinks[blockIdx.x]);
    float sum = 0;
    for (int64_t s = 0; s < samples; s++) {
        const int64_t first = (s * gridDim.x + blockIdx.x) * queries;
#pragma unroll 4
        for (int64_t i = first + threadIdx.x; i < first + queries; i += THREADS)
            sum -= deltas[i] * sbp_exp(sink - log_sum[i]);
    }
    sum = reduce_block<summing>(sum);
    if (threadIdx.x == 0)
        deliver<1, T>(out, blockIdx.x, &sum, 1);
}

template <typename T> strided matrix_of(const void *data, int64_t heads, int64_t depth)
{
    return {static_cast<int>(heads * depth), static_cast<int>(depth),
            depth % WIDTH<T> == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0};
}

/* All but how it is shared out. */
template <typename T> problem problem_of(const sbp_attention *a)
{
    const int64_t farthest = a->all_queries + a->keys;
    const int reach = static_cast<int>(a->window ? least(a->window - 1, farthest) : farthest);
    problem p = {};
    static_cast<sbp_attention &>(p) = *a;
    p.drop = dropping_of(a->dropout);
    p.of_queries[0] = matrix_of<T>(a->q, a->heads, a->depth);
    p.of_queries[1] = matrix_of<T>(a->output_gradient, a->heads, a->value_depth);
    p.of_keys[0] = matrix_of<T>(a->k, a->key_heads, a->depth);
    p.of_keys[1] = matrix_of<T>(a->v, a->key_heads, a->value_depth);
    p.deltas = a->scratch;
    p.biased_offsets = a->bias ? static_cast<unsigned>(farthest - 1) : 0;
    p.behind = reach;
    p.ahead = a->causal ? 0 : reach;
    p.span = p.behind + p.ahead;
    p.score_scale = (a->cap > 0 ? a->cap : a->scale) * LOG2_E;
    p.capped_scale = a->cap > 0 ? a->scale / a->cap : 0;
    p.even_heads = exp2f(floorf(log2f(static_cast<float>(a->all_heads))));
    return p;
}

template <typename T, int DEPTH, bool MAY_CAP>
void attend_backward(const sbp_device *dev, problem p)
{
    if (p.bias_gradient.data) {
        p.blocks = static_cast<int>(least<int64_t>(p.tiles, sbp_attention_bias_parts(p.queries)));
        p.bias_partials = p.deltas + p.samples * p.heads * p.queries;
    }
    run<by_queries<T, DEPTH, MAY_CAP>>(dev, p);
    if (p.bias_gradient.data)
        sum_parts<T>(dev, p.bias_gradient, p.bias_partials, p.samples * p.blocks,
                     p.heads * p.biased_offsets);
    if (p.sinks_gradient.data)
        launch(dev, "the sinks' gradient", sinks_gradient_kernel<T>, grid{p.heads},
               p.sinks_gradient, p.sinks, p.log_sum, p.deltas, p.samples, p.queries);
    p.own_heads = static_cast<int>(p.key_heads);
    p.tiles = p.blocks = static_cast<int>(ceiling(p.keys, tiling<T, DEPTH, FORWARD>::ROWS));
    if (p.k_gradient || p.v_gradient)
        run<by_keys<T, DEPTH, MAY_CAP>>(dev, p);
}

template <typename T, int DEPTH, bool MAY_CAP> void attend(const sbp_device *dev, problem p)
{
    p.own_heads = static_cast<int>(p.heads);
    p.tiles = p.blocks = static_cast<int>(ceiling(p.queries, tiling<T, DEPTH, FORWARD>::ROWS));
    if (p.output_gradient)
        attend_backward<T, DEPTH, MAY_CAP>(dev, p);
    else if (p.drop.threshold || p.cap > 0)
        run<forward<T, DEPTH, true, MAY_CAP>>(dev, p);
    else
        run<forward<T, DEPTH, false, false>>(dev, p);
}

/* Other depths are filled up with zeros. The deepest kernels take anything, and only one other
 * depth has kernels for a cap, since the models that have one have deep heads. */
template <typename T> void attention(const sbp_device *dev, const sbp_attention *a)
{
    const problem p = problem_of<T>(a);
    const int64_t depth = most(a->depth, a->value_depth);
    bool is_usual = depth <= 128 && a->depth == a->value_depth;
    for (const strided &matrix : {p.of_queries[0], p.of_queries[1], p.of_keys[0], p.of_keys[1]})
        is_usual &= matrix.is_packed;
    if (depth <= 32 && a->cap == 0)
        attend<T, 32, false>(dev, p);
    else if (!is_usual)
        attend<T, DEEPEST, true>(dev, p);
    else if (a->cap > 0)
        attend<T, 128, true>(dev, p);
    else
        (depth <= 64 ? attend<T, 64, false> : attend<T, 128, false>)(dev, p);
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
