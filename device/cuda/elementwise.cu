/* Elementwise chains. One kernel runs any chain: a thread takes 16 bytes of each input through all
 * the links. Registers cannot be chosen by a number, so it keeps its values in shared memory, which
 * is some ten times faster than the memory that bounds the kernel. */
#include "device/cuda/dropout.cuh"

namespace
{

constexpr int CHAIN_THREADS = 128;

/* Where a shard's elements lie in the whole tensor. Dimensions go from the innermost, and the
 * outermost needs no division, so a shard that is one range takes none. */
struct shard_map {
    int dims;
    int64_t start, extent[SBP_MAX_DIMS], stride[SBP_MAX_DIMS];

    __device__ int64_t operator()(int64_t index) const
    {
        int64_t place = start;
#pragma unroll
        for (int d = 0; d < SBP_MAX_DIMS; d++) {
            if (d + 1 >= dims)
                return place + index * stride[d];
            int64_t outer = index / extent[d];
            place += (index - outer * extent[d]) * stride[d];
            index = outer;
        }
        return place;
    }
};

shard_map shard_map_of(const sbp_shard *shard, const sbp_shard *whole)
{
    sbp_flat_copy flat = sbp_copy_flatten(shard, whole, shard);
    shard_map p = {flat.region.shape.dims, 0, {}, {}};
    int64_t stride = 1;
    for (int d = 0, own = p.dims - 1; own >= 0; d++, own--) {
        p.extent[d] = flat.region.shape.extent[own];
        p.stride[d] = stride;
        p.start += (flat.region.start[own] - flat.to.start[own]) * stride;
        stride *= flat.to.shape.extent[own];
    }
    return p;
}

/* A chain as the kernel reads it. The slots of shared memory are its inputs, and then its links. */
struct program {
    int64_t elements;
    int inputs, links;
    const void *input[SBP_MOST_CHAIN_INPUTS];
    struct step {
        sbp_link_kind kind;
        sbp_activation activation;
        int a, b;  /* slots */
        void *out; /* or NULL */
        float factor, per_factor;
        dropping drop;
    } link[SBP_MOST_LINKS];
    shard_map place;
};

template <sbp_activation F, int N>
__device__ void activate_as(float (&x)[N], const float (&dy)[N], bool is_backward)
{
    float slope = 0;
    if (is_backward) {
#pragma unroll
        for (int j = 0; j < N; j++) {
            float open = sbp_gate(F, x[j], &slope);
            x[j] = dy[j] * (open + x[j] * slope);
        }
    } else {
#pragma unroll
        for (int j = 0; j < N; j++)
            x[j] *= sbp_gate(F, x[j], &slope);
    }
}

template <int N>
__device__ void activate(sbp_activation f, float (&x)[N], const float (&dy)[N], bool is_backward)
{
    with_activation(f, [&](auto own) { activate_as<decltype(own)::VALUE>(x, dy, is_backward); });
}

template <sbp_link_kind KIND, int N>
__device__ void squash(float (&x)[N], const float (&dy)[N], const program::step &link)
{
#pragma unroll
    for (int j = 0; j < N; j++)
        x[j] = sbp_squash(KIND, x[j], dy[j], link.factor, link.per_factor);
}

template <int N>
__device__ void drop(float (&x)[N], const dropping &d, const shard_map &place, int64_t first)
{
    const int64_t start = place(first);
    if ((place.dims <= 1 || place(first + N - 1) == start + N - 1) &&
        dropping::is_one_block(start, N)) {
        const draws run = d.from(start);
#pragma unroll
        for (int j = 0; j < N; j++)
            x[j] *= d.keeps(run.after(j)) ? d.kept : 0;
    } else {
        const uint32_t bits = d.kept_apart(N, [&](int j) { return place(first + j); });
#pragma unroll
        for (int j = 0; j < N; j++)
            x[j] *= bits >> j & 1 ? d.kept : 0;
    }
}

/* The links of two operands. */
template <int N> __device__ void join(float (&x)[N], const float (&y)[N], const program::step &link)
{
    if (link.kind == SBP_LINK_ADD || link.kind == SBP_LINK_MULTIPLY) {
#pragma unroll
        for (int j = 0; j < N; j++)
            x[j] = link.kind == SBP_LINK_ADD ? x[j] + y[j] : x[j] * y[j];
    } else if (link.kind == SBP_LINK_ACTIVATE_BACKWARD) {
        activate(link.activation, x, y, true);
    } else if (link.kind == SBP_LINK_CAP_BACKWARD) {
        squash<SBP_LINK_CAP_BACKWARD>(x, y, link);
    } else {
        squash<SBP_LINK_SIGMOID_BACKWARD>(x, y, link);
    }
}

template <typename T> using slot = pack<T, WIDTH<T>>[CHAIN_THREADS]; /* a value of each thread */

/* Leaves the result in `x`. */
template <typename T, int N>
__device__ void run_link(float (&x)[N], const slot<T> *slots, const program::step &link,
                         const shard_map &place, int64_t first)
{
    float y[N] = {};
    widen(x, slots[link.a][threadIdx.x]);
    if (link.kind == SBP_LINK_DROPOUT) {
        drop(x, link.drop, place, first);
    } else if (link.kind == SBP_LINK_ACTIVATE) {
        activate(link.activation, x, y, false);
    } else if (link.kind == SBP_LINK_SCALE) {
#pragma unroll
        for (int j = 0; j < N; j++)
            x[j] *= link.factor;
    } else if (link.kind == SBP_LINK_CAP) {
        squash<SBP_LINK_CAP>(x, y, link);
    } else if (link.kind == SBP_LINK_SIGMOID) {
        squash<SBP_LINK_SIGMOID>(x, y, link);
    } else {
        widen(y, slots[link.b][threadIdx.x]);
        join(x, y, link);
    }
}

template <typename T>
__global__ void __launch_bounds__(CHAIN_THREADS, 10) chain_kernel(const __grid_constant__ program p)
{
    constexpr int N = WIDTH<T>;
    auto *slots = static_cast<slot<T> *>(dynamic_shared_memory());
    for (int64_t first = thread_in_grid() * N; first < p.elements; first += threads_in_grid() * N) {
        const int count = static_cast<int>(least<int64_t>(N, p.elements - first));
#pragma unroll 1
        for (int i = 0; i < p.inputs; i++)
            fetch_pack(slots[i][threadIdx.x].at, static_cast<const T *>(p.input[i]) + first, count);
        finish_copies();
#pragma unroll 1
        for (int l = 0; l < p.links; l++) {
            float x[N];
            run_link<T>(x, slots, p.link[l], p.place, first);
            pack<T, N> &result = slots[p.inputs + l][threadIdx.x];
            result = narrow<N, T>(x);
            if (p.link[l].out)
                put_pack(static_cast<T *>(p.link[l].out) + first, result.at, count);
        }
    }
}

template <typename T> void chain(const sbp_device *dev, const sbp_chain *c)
{
    auto slot_of = [c](int operand) { return operand < 0 ? ~operand : c->inputs + operand; };
    program p = {c->elements, c->inputs, c->links, {}, {}, {}};
    for (int i = 0; i < c->inputs; i++)
        p.input[i] = c->input[i];
    for (int l = 0; l < c->links; l++) {
        const sbp_link &link = c->link[l];
        p.link[l] = {link.kind,
                     link.activation,
                     slot_of(link.a),
                     slot_of(link.b),
                     link.is_stored ? link.out : nullptr,
                     link.factor,
                     link.factor != 0 ? 1 / link.factor : 0,
                     dropping_of(link.dropout)};
    }
    if (c->shard)
        p.place = shard_map_of(c->shard, c->whole);
    grid g = grid_over(dev, ceiling(c->elements, int64_t{CHAIN_THREADS} * WIDTH<T>), CHAIN_THREADS);
    g.shared_bytes = sizeof(slot<T>) * (c->inputs + c->links);
    launch(dev, "an elementwise chain", chain_kernel<T>, g, p);
}

template <typename T> __global__ void set_kernel(T *out, float value)
{
    if (threadIdx.x == 0)
        *out = static_cast<T>(value);
}

template <typename T> void set(const sbp_device *dev, void *out, float value)
{
    launch(dev, "setting a value", set_kernel<T>, grid{1, WARP}, out, value);
}

template <typename T> void bind(sbp_device *table)
{
    table->chain = chain<T>;
    table->set = set<T>;
}

} // namespace

void sbp_cuda_bind_elementwise(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
