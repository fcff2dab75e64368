/* Rotary position embedding. A block takes a batch of tokens, and keeps their sines in shared
 * memory for all their heads. */
#include "device/cuda/rows.cuh"

namespace
{

constexpr int MOST_TOKENS = 64; /* of a batch */
constexpr int MOST_ANGLES = 2048;

/* A head's tasks. Each turns as many pairs as a pack has elements, or copies a pack of what lies
 * before or after them. These are the tasks up to the end of each kind. */
struct head_tasks {
    int turning, before, all;
};

template <typename T> head_tasks tasks_of(const sbp_rotary &r)
{
    const int64_t turning = ceiling(r.pairs, WIDTH<T>);
    const int64_t before = turning + ceiling(r.first, WIDTH<T>);
    const int64_t all = before + ceiling(r.depth - r.first - 2 * r.pairs, WIDTH<T>);
    return {static_cast<int>(turning), static_cast<int>(before), static_cast<int>(all)};
}

/* From pair `first` on, of a head's `pairs`. */
template <typename T, bool IS_INTERLEAVED>
__device__ void turn(T *out, const T *x, const float *sines, const float *cosines, int first,
                     int pairs)
{
    constexpr int N = WIDTH<T>;
    const int count = pairs - first;
    /* The two packs that hold them. */
    const int start[2] = {IS_INTERLEAVED ? 2 * first : first,
                          IS_INTERLEAVED ? 2 * first + N : first + pairs};
    const int length[2] = {IS_INTERLEAVED ? 2 * count : count,
                           IS_INTERLEAVED ? 2 * count - N : count};
    float values[2 * N];
    float sine[N];
    float cosine[N];
    load<N>(values, x + start[0], length[0]);
    load<N>(values + N, x + start[1], length[1]);
    load<N>(sine, sines + first, count);
    load<N>(cosine, cosines + first, count);
#pragma unroll
    for (int j = 0; j < N; j++) {
        float &a = values[IS_INTERLEAVED ? 2 * j : j];
        float &b = values[IS_INTERLEAVED ? 2 * j + 1 : j + N];
        const float turned = a * cosine[j] - b * sine[j];
        b = b * cosine[j] + a * sine[j];
        a = turned;
    }
    store<N>(out + start[0], values, length[0]);
    store<N>(out + start[1], values + N, length[1]);
}

struct angle_table {
    float frequency[SBP_MOST_ROTARY_PAIRS], position[MOST_TOKENS];
    alignas(16) float sine[MOST_ANGLES]; /* (tokens, pairs), times the gain */
    alignas(16) float cosine[MOST_ANGLES];

    __device__ void fill(const sbp_rotary &r, const int32_t *order, int64_t first_token, int count)
    {
        const int thread = static_cast<int>(threadIdx.x);
        const int pairs = static_cast<int>(r.pairs);
        if (thread < count) {
            const int64_t number = r.first_position + (first_token + thread) % r.positions;
            const auto own = static_cast<float>(order ? order[number] : number);
            position[thread] = r.turns_back ? -own : own;
        }
        __syncthreads();
        for (int i = thread; i < count * pairs; i += THREADS) {
            float s = 0;
            float c = 0;
            sincosf(position[i / pairs] * frequency[i % pairs], &s, &c);
            sine[i] = r.gain * s;
            cosine[i] = r.gain * c;
        }
        __syncthreads();
    }
};

template <typename T, bool IS_INTERLEAVED>
__global__ void rotary_kernel(T *out, const T *x, staged_list order,
                              const __grid_constant__ sbp_rotary r, head_tasks tasks, int batch)
{
    constexpr int N = WIDTH<T>;
    __shared__ angle_table table;
    const int pairs = static_cast<int>(r.pairs);
    const int heads = static_cast<int>(r.heads);
    for (int p = static_cast<int>(threadIdx.x); p < pairs; p += THREADS)
        table.frequency[p] = r.frequency[p];
    each_batch(r.samples * r.positions, batch, [&](int64_t first, int count) {
        table.fill(r, order.at, first, count);
        for (int i = static_cast<int>(threadIdx.x); i < count * heads * tasks.all; i += THREADS) {
            const int head = i / tasks.all; /* of the batch's */
            const int task = i % tasks.all;
            const int64_t start = (first * heads + head) * r.depth;
            if (task < tasks.turning) {
                const int angles = head / heads * pairs;
                turn<T, IS_INTERLEAVED>(out + start + r.first, x + start + r.first,
                                        table.sine + angles, table.cosine + angles, task * N,
                                        pairs);
                continue;
            }
            const bool is_before = task < tasks.before;
            const int64_t c = is_before ? int64_t{task - tasks.turning} * N
                                        : r.first + 2 * r.pairs + int64_t{task - tasks.before} * N;
            const int64_t length = (is_before ? r.first : r.depth) - c;
            float values[N];
            load<N>(values, x + start + c, length);
            store<N>(out + start + c, values, length);
        }
    });
}

template <typename T>
void rotary(const sbp_device *dev, void *out, const void *x, const sbp_rotary *r)
{
    const head_tasks tasks = tasks_of<T>(*r);
    const int64_t tokens = r->samples * r->positions;
    if (r->heads * tasks.all == 0)
        return;
    const int batch =
        batch_for(dev, tokens, ceiling(THREADS, r->heads * tasks.all),
                  least<int64_t>(MOST_TOKENS, MOST_ANGLES / most<int64_t>(r->pairs, 1)));
    launch(dev, "rotary", r->is_interleaved ? rotary_kernel<T, true> : rotary_kernel<T, false>,
           grid_over(dev, ceiling(tokens, batch)), out, x, staged_list{r->order}, *r, tasks, batch);
}

template <typename T> void bind(sbp_device *table)
{
    table->rotary = rotary<T>;
}

} // namespace

void sbp_cuda_bind_rotary(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
