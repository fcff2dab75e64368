/* The products of many small experts, in one launch. cuBLAS takes over 100 us to choose a kernel
 * for each number of rows that it has not seen, which is longer than such a product. */
#include "device/cuda/tiles.cuh"

namespace
{

constexpr int SIDE = 128; /* of a block's tile of the result */
constexpr int STEP = 64;  /* along the sum */
constexpr int MOST_GROUPS = 256;

struct groups {
    sbp_gemm all;
    int count, tiles_across;
    int first_row[MOST_GROUPS + 1];
    int first_band[MOST_GROUPS + 1]; /* of tiles of the result */
};

/* SIDE rows or columns of an operand, for a step. Turned, its rows are the step's. */
template <typename T, bool TURNED> struct slab {
    tile<T, TURNED ? STEP : SIDE, TURNED ? SIDE : STEP> values;

    __device__ void fill(const T *from, int stride, int sides, int steps, int first)
    {
        const strided matrix = {stride, TURNED ? sides : steps - first, true};
        tile_reader<T, TURNED ? STEP : SIDE, TURNED ? SIDE : STEP, THREADS>(
            from + int64_t{first} * (TURNED ? stride : 1), matrix, TURNED ? steps - first : sides)
            .fill(values, 0);
    }
};

template <typename T, bool A_TURNED, bool B_TURNED> struct slabs {
    slab<T, A_TURNED> a[2];
    slab<T, B_TURNED> b[2];
};

__device__ int group_of(const groups &g, int band)
{
    int low = 0;
    for (int high = g.count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (g.first_band[middle] <= band ? low : high) = middle;
    }
    return low;
}

/* If `a` is turned, the groups divide the sum, and otherwise the result's rows. */
template <typename T, bool A_TURNED, bool B_TURNED>
__global__ void __launch_bounds__(THREADS, 2) grouped_kernel(const __grid_constant__ groups g)
{
    auto &memory = *static_cast<slabs<T, A_TURNED, B_TURNED> *>(dynamic_shared_memory());
    const sbp_gemm &all = g.all;
    const int number = static_cast<int>(blockIdx.x);
    const int group = group_of(g, number / g.tiles_across);
    const int row = (number / g.tiles_across - g.first_band[group]) * SIDE;
    const int column = number % g.tiles_across * SIDE;
    const int64_t first = g.first_row[group];
    const int own = g.first_row[group + 1] - g.first_row[group];
    const int rows = (A_TURNED ? static_cast<int>(all.m) : own) - row;
    const int columns = static_cast<int>(all.n) - column;
    const int steps = A_TURNED ? own : static_cast<int>(all.k);
    const T *a = static_cast<const T *>(all.a.data) + first * all.a.stride +
                 row * (A_TURNED ? 1 : all.a.stride);
    const T *b = static_cast<const T *>(all.b.data) +
                 (A_TURNED ? first * all.b.stride : group * all.k * all.n) +
                 column * (B_TURNED ? 1 : all.b.stride);
    auto fill = [&](int turn, int step) {
        memory.a[turn].fill(a, static_cast<int>(all.a.stride), rows, steps, step);
        memory.b[turn].fill(b, static_cast<int>(all.b.stride), columns, steps, step);
    };
    band<SIDE> sums;
    if (steps > 0)
        fill(0, 0);
#pragma unroll 1
    for (int step = 0, turn = 0; step < steps; step += STEP, turn ^= 1) {
        await_tiles();
        if (step + STEP < steps)
            fill(turn ^ 1, step + STEP);
        add_tiles_product<A_TURNED, B_TURNED, false>(sums, memory.a[turn].values,
                                                     memory.b[turn].values, STEP);
        await_products<T, SIDE>(sums);
    }
    const int64_t corner = ((A_TURNED ? group * all.m : first) + row) * all.c.stride + column;
    sums.each([&](float x, int side, int at) {
        if (at % 2 || lane_row(side) >= rows)
            return;
        float pair[2] = {x * all.scale, sums(side, at + 1) * all.scale};
        at += lane_column();
        deliver<2, T>({all.c.data, all.adds, all.c_is_fp32},
                      corner + lane_row(side) * all.c.stride + at, pair, columns - at);
    });
}

template <typename T, bool A_TURNED, bool B_TURNED>
void run(const sbp_device *dev, const sbp_gemm *all)
{
    for (int64_t first = 0; first < all->groups; first += MOST_GROUPS) {
        groups g = {sbp_gemm_of_group(all, first),
                    static_cast<int>(least<int64_t>(MOST_GROUPS, all->groups - first)),
                    static_cast<int>(ceiling(all->n, SIDE)),
                    {},
                    {}};
        for (int i = 0; i < g.count; i++) {
            g.first_row[i + 1] =
                static_cast<int>(all->first_row[first + i + 1] - all->first_row[first]);
            g.first_band[i + 1] =
                g.first_band[i] +
                static_cast<int>(
                    ceiling(A_TURNED ? all->m : g.first_row[i + 1] - g.first_row[i], SIDE));
        }
        launch(dev, "the experts' products", grouped_kernel<T, A_TURNED, B_TURNED>,
               grid{int64_t{g.first_band[g.count]} * g.tiles_across, THREADS,
                    sizeof(slabs<T, A_TURNED, B_TURNED>)},
               g);
    }
}

/* Its operands' names are cuBLAS's: a `b` that is transposed has the sum along its rows. */
template <typename T> void run_any(const sbp_device *dev, const sbp_gemm *all)
{
    (all->a.transposed   ? run<T, true, true>
     : all->b.transposed ? run<T, false, false>
                         : run<T, false, true>)(dev, all);
}

bool is_in_packs(const sbp_gemm_operand &operand)
{
    return operand.stride % WIDTH<__half> == 0 &&
           reinterpret_cast<uintptr_t>(operand.data) % 16 == 0;
}

} // namespace

/* cuBLAS is faster on a product that lasts as long as its choice. */
bool sbp_cuda_gemm_groups(const sbp_device *dev, const sbp_gemm *all)
{
    constexpr double most_flops_each = 50e9;
    if (all->dtype == SBP_FP32 || !is_in_packs(all->a) || !is_in_packs(all->b) ||
        2.0 * static_cast<double>(all->m * all->n) * static_cast<double>(all->k) >
            most_flops_each * static_cast<double>(all->groups))
        return false;
    (all->dtype == SBP_FP16 ? run_any<__half> : run_any<__nv_bfloat16>)(dev, all);
    return true;
}
